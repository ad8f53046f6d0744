"""Exact search, popularity and the ranking metrics, against plain NumPy."""

import math

import numpy as np
import pyarrow as pa
import pytest

from sparseloom.data.cells.ids import Bags
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import parallel
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets
from sparseloom.retrieval.metrics import RankingMetrics
from sparseloom.retrieval.popularity import Popularity
from sparseloom.retrieval.ranking import Ranker
from sparseloom.retrieval.search import ExactSearch


def random_lists(rng, num_lists, num_items, longest):
    return [rng.integers(num_items, size=rng.integers(longest + 1)).tolist() for _ in range(num_lists)]


def sets_of(lists):
    return ItemSets.of(np.array([len(items) for items in lists]), np.array([i for items in lists for i in items], int))


def bags_of(lists):
    ids = np.array([i for items in lists for i in items], np.uint64)
    return Bags(np.array([len(items) for items in lists], np.uint32), ids)


def full_list(scores, excluded):
    return [item for item in np.argsort(-scores, kind="stable").tolist() if item not in excluded]


def rank_in(items, target):
    return items.index(target) + 1 if target in items else 0


@pytest.mark.parametrize(("num_items", "dim", "k"), [(1, 1, 3), (97, 5, 200), (500, 16, 10), (300, 130, 1)])
def test_lists_and_ranks_are_those_of_a_full_sort(num_items, dim, k):
    rng = np.random.default_rng(dim)
    # Small whole numbers have exact products, and many ties.
    items = rng.integers(-2, 3, (num_items, dim)).astype(np.float32)
    queries = rng.integers(-2, 3, (150, dim)).astype(np.float32)
    counts = rng.integers(4, size=num_items).astype(float)
    excluded = random_lists(rng, len(queries), num_items, 40)
    targets = rng.integers(NO_ITEM, num_items, len(queries))

    top, ranks = ExactSearch(items).top_and_ranks(queries, k, sets_of(excluded), targets)
    popular = Popularity(counts).top(k, sets_of(excluded))
    popularity_ranks = Popularity(counts).ranks(sets_of(excluded), targets)

    for query, scores in enumerate(queries @ items.T):
        for found, found_ranks, by in ((top, ranks, scores), (popular, popularity_ranks, counts)):
            expected = full_list(by, excluded[query])
            assert found.indices[query].tolist() == (expected + [NO_ITEM] * k)[: min(k, num_items)]
            assert found_ranks[query] == rank_in(expected, targets[query])
        listed = top.indices[query] != NO_ITEM
        assert top.scores[query][listed].tolist() == scores[top.indices[query][listed]].tolist()


def test_an_answer_has_the_same_bits_alone_in_a_batch_and_as_pairs():
    rng = np.random.default_rng(0)
    search = ExactSearch(rng.normal(size=(1000, 200)).astype(np.float32))
    queries = rng.normal(size=(100, 200)).astype(np.float32)
    with parallel.limit(2):
        together = search.top(queries, 20, ItemSets.empty(100))

    for size in (1, 17, 40):
        with parallel.limit(1):
            alone = search.top(queries[-size:], 20, ItemSets.empty(size))
        assert np.array_equal(alone.indices, together.indices[-size:])
        assert np.array_equal(alone.scores, together.scores[-size:])
    pairs = search.scores(queries, np.repeat(np.arange(100), 20), together.indices.ravel())
    assert np.array_equal(pairs, together.scores.ravel())
    np.testing.assert_allclose(together.scores, -np.sort(-queries @ search.vectors.T)[:, :20], rtol=1e-5)


@pytest.mark.parametrize("dim", [3, 16, 43, 128])
def test_a_single_query_tells_apart_items_that_differ_only_in_their_last_bits(dim):
    rng = np.random.default_rng(dim)
    search = ExactSearch((rng.normal(size=dim) + 1e-7 * rng.normal(size=(2000, dim))).astype(np.float32))
    queries = rng.normal(size=(30, dim)).astype(np.float32)
    excluded = sets_of(random_lists(rng, len(queries), 2000, 1000))
    together = search.top(queries, 10, excluded)

    for query in range(len(queries)):
        alone = search.top(queries[query : query + 1], 10, excluded.of_query(query))
        assert np.array_equal(alone.indices[0], together.indices[query])
        assert np.array_equal(alone.scores[0], together.scores[query])


def test_a_vector_that_is_not_finite_is_refused():
    with pytest.raises(NonFiniteError):
        ExactSearch(np.array([[1, np.nan]], np.float32))
    with pytest.raises(NonFiniteError):
        ExactSearch(np.ones((2, 2), np.float32)).top(np.array([[np.inf, 0]], np.float32), 1, ItemSets.empty(1))


def test_metrics_count_every_event_however_they_are_divided():
    rng = np.random.default_rng(1)
    vectors = rng.integers(-3, 4, (60, 8)).astype(np.float32)
    counts = rng.integers(1, 50, 60).astype(float)
    catalogue = Catalogue.of(np.arange(60, dtype=np.uint64), counts, pa.record_batch({"item": np.arange(60)}))
    users = rng.integers(-3, 4, (400, 8)).astype(np.float32)
    users[::9] = 0  # These are unknown.
    seen = random_lists(rng, 400, 66, 12)  # The ids from 60 on aren't in the catalogue.
    targets = rng.integers(66, size=400).astype(np.uint64)

    def measured(batch_size):
        ranker = Ranker(catalogue, vectors, top=5)
        metrics = RankingMetrics(catalogue, top=5)
        for start in range(0, 400, batch_size):
            part = slice(start, start + batch_size)
            metrics.add(ranker.rank(users[part], targets[part], bags_of(seen[part]), bags_of(seen[part])))
        return metrics.scores(), metrics.diagnostics()

    popular = [full_list(counts, items) for items in seen]
    given = [
        full_list(vectors @ user, items) if user.any() else fallback
        for user, items, fallback in zip(users, seen, popular, strict=True)
    ]
    expected = {"examples": 400, "coverage@5": len({item for items in given for item in items[:5]}) / 60}
    for prefix, lists in (("", given), ("popularity_", popular)):
        ranks = [rank for rank in map(rank_in, lists, targets.tolist()) if rank]
        expected[f"{prefix}recall@5"] = sum(rank <= 5 for rank in ranks) / 400
        expected[f"{prefix}ndcg@5"] = sum(1 / math.log2(rank + 1) for rank in ranks if rank <= 5) / 400
        expected[f"{prefix}mrr"] = sum(1 / rank for rank in ranks) / 400

    scores, diagnostics = measured(400)
    assert scores == pytest.approx(expected)
    assert measured(37) == (scores, diagnostics)
    assert diagnostics.unknown_items == np.count_nonzero(targets >= 60)
    assert diagnostics.seen_items == sum(t < 60 and t in items for t, items in zip(targets.tolist(), seen, strict=True))
    assert sum(group.examples * group.recall for group in diagnostics.by_history) == pytest.approx(
        400 * scores["recall@5"]
    )
