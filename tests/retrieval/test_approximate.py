"""Faiss's index, against exact search."""

import numpy as np
import pytest

from sparseloom.retrieval.approximate import LEAST_AGREEMENT, ApproximateSearch
from sparseloom.retrieval.item_sets import ItemSets
from sparseloom.retrieval.search import ExactSearch


def unit_vectors(rng, count, dim):
    vectors = rng.normal(size=(count, dim)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("dim", [32, 33])
def test_it_finds_the_exact_items_with_their_exact_scores(dim):
    rng = np.random.default_rng(0)
    exact = ExactSearch(unit_vectors(rng, 20_000, dim))
    queries = unit_vectors(rng, 100, dim)
    search = ApproximateSearch(exact, sample=unit_vectors(rng, 32, dim))
    seen = ItemSets.of(np.full(100, 70), exact.top(queries, 70, ItemSets.empty(100)).indices.ravel())

    far_off = ItemSets.of(np.full(100, 3000), rng.integers(20_000, size=300_000))

    for excluded in (ItemSets.empty(100), seen, far_off):
        found = search.top(queries, 10, excluded)
        truth = exact.top(queries, 10, excluded)
        assert np.mean([np.isin(*lists).mean() for lists in zip(truth.indices, found.indices, strict=True)]) > 0.95
        assert not excluded.contains(found.indices).any()
        assert np.array_equal(found.scores.ravel(), exact.scores(queries, np.arange(1000) // 10, found.indices.ravel()))
        assert (np.diff(found.scores) <= 0).all()
    assert search.agreement >= LEAST_AGREEMENT


@pytest.mark.parametrize("num_distinct", [20, 5000])
def test_items_that_share_a_vector_tie_as_in_exact_search(num_distinct):
    rng = np.random.default_rng(1)
    distinct = unit_vectors(rng, num_distinct, 32)
    exact = ExactSearch(rng.permutation(np.concatenate([distinct, distinct[rng.integers(20, size=20_000)]])))
    queries = distinct[:20]
    seen = ItemSets.of(np.full(20, 3), exact.top(queries, 3, ItemSets.empty(20)).indices.ravel())

    found = ApproximateSearch(exact, sample=queries).top(queries, 10, seen)
    assert np.array_equal(found.indices, exact.top(queries, 10, seen).indices)


def test_it_takes_more_candidates_where_the_codes_tell_too_little():
    rng = np.random.default_rng(2)
    centres = unit_vectors(rng, 40, 32)
    exact = ExactSearch(centres[rng.integers(40, size=30_000)] + unit_vectors(rng, 30_000, 32) / 1000)
    queries = unit_vectors(rng, 40, 32)

    found = ApproximateSearch(exact, sample=queries[:20]).top(queries[20:], 10, ItemSets.empty(20))
    assert (found.indices == exact.top(queries[20:], 10, ItemSets.empty(20)).indices).mean() > 0.9
