"""Exact search: every item is scored, a tile at a time, so memory doesn't grow with the catalogue."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ints
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import top_items
from sparseloom.kernels.dense.matrix import Matrix
from sparseloom.kernels.dense.product import multiply
from sparseloom.kernels.dense.top_items import BLOCK_QUERIES, TILE_ITEMS, Best, Product, Targets
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets

NOT_RANKED = 0
"""The rank of an item that can't be recommended: the catalogue lacks it, or it is excluded."""


class Top(NamedTuple):
    """Each query's best items, best first. A list that runs out of items ends in `NO_ITEM`, with the score -inf."""

    indices: Ints  # [queries, k]
    scores: Floats  # [queries, k]

    @classmethod
    def in_order(cls, indices: Ints, scores: Floats) -> "Top":
        """Sort each query's items by falling score, and ties by rising index."""
        order = np.lexsort((indices, -scores))
        return cls(np.take_along_axis(indices, order, axis=1), np.take_along_axis(scores, order, axis=1))


class ExactSearch:
    """Finds the items whose vectors have the highest dot products with a query's. Any thread may use it.

    Of two items with one score, that with the lower index comes first. A query's answer has the same bits whatever
    other queries come with it, and on any number of threads.

    Args:
        vectors: [items, dim]
    """

    def __init__(self, vectors: Floats) -> None:
        self.vectors: Floats = np.require(vectors, np.float32, ("C", "A"))
        self._largest_value = _largest_magnitude(self.vectors)

    def top(self, queries: Floats, k: int, excluded: ItemSets) -> Top:
        """Return each query's `k` best items, or all if there are fewer, without its excluded ones."""
        top, _ = self.top_and_ranks(queries, k, excluded, np.full(len(queries), NO_ITEM))
        return top

    def top_and_ranks(self, queries: Floats, k: int, excluded: ItemSets, targets: Ints) -> tuple[Top, Ints]:
        """Return the `top`, and the place from 1 that each query's target item has in its full list."""
        self._check_queries(queries)
        assert len(excluded.offsets) - 1 == len(targets) == len(queries)
        is_ranked = (targets != NO_ITEM) & ~excluded.contains(targets[:, None])[:, 0]
        target_scores = np.full(len(queries), np.inf, np.float32)
        target_scores[is_ranked] = self.scores(queries, np.flatnonzero(is_ranked), targets[is_ranked])

        shape = (len(queries), max(min(k, len(self.vectors)), 1))
        best = Best(
            scores=np.full(shape, -np.inf, np.float32),
            indices=np.full(shape, NO_ITEM),
            thresholds=np.full(len(queries), -np.inf, np.float32),
            excluded_offsets=excluded.offsets,
            excluded=excluded.indices,
        )
        ranks = np.full(len(queries), NOT_RANKED)
        if len(queries) == 1 and not is_ranked.any():
            self._scan_for_one(queries, best)
            return Top.in_order(best.indices, best.scores), ranks

        counted = Targets(target_scores, targets.astype(np.int32), num_ahead=np.zeros(len(queries), np.int32))
        starts = range(0, len(queries), BLOCK_QUERIES)
        parallel.parallel_map(lambda start: self._scan_block(queries, best, counted, start), starts)

        if is_ranked.any():
            places = 1 + counted.num_ahead - self._count_ahead(queries, excluded, counted)
            ranks[is_ranked] = places[is_ranked]
        return Top.in_order(best.indices, best.scores), ranks

    def scores(self, queries: Floats, query_indices: Ints, item_indices: Ints) -> Floats:
        """Return the scores of some pairs of a query and an item, with the bits that `top` gives them."""
        scores = np.empty(len(item_indices), np.float32)
        if not len(scores):
            return scores
        self._check_queries(queries)
        assert len(query_indices) == len(item_indices)
        assert 0 <= query_indices.min() <= query_indices.max() < len(queries)
        assert 0 <= item_indices.min() <= item_indices.max() < len(self.vectors)

        padded = _with_spare_line(queries)
        tile = _new_tile()
        product = self._product(_as_matrix(padded), tile)
        top_items.score_pairs(product, np.ascontiguousarray(query_indices), np.ascontiguousarray(item_indices), scores)
        return scores

    def _scan_for_one(self, query: Floats, best: Best) -> None:
        # However a dot product is added up, each of its steps errs by at most half an epsilon of the terms' sizes.
        sum_of_sizes = float(np.abs(query).sum(dtype=np.float64)) * self._largest_value
        most_error = (query.size + 2) * float(np.finfo(np.float32).eps) * sum_of_sizes
        padded = _with_spare_line(query)
        tile = _new_tile()
        top_items.scan_for_one(self._product(_as_matrix(padded), tile), best, most_error)

    def _scan_block(self, queries: Floats, best: Best, targets: Targets, start: int) -> None:
        block = slice(start, start + BLOCK_QUERIES)
        columns = memory.empty((queries.shape[1], BLOCK_QUERIES), np.float32)
        columns[:] = 0
        columns[:, : len(queries[block])] = queries[block].T
        tile = _new_tile()
        top_items.scan_items(
            self._product(_as_matrix(columns), tile),
            Best(
                scores=best.scores[block],
                indices=best.indices[block],
                thresholds=best.thresholds[block],
                excluded_offsets=best.excluded_offsets[start : block.stop + 1],
                excluded=best.excluded,
            ),
            Targets(targets.scores[block], targets.indices[block], targets.num_ahead[block]),
        )

    def _count_ahead(self, queries: Floats, items: ItemSets, targets: Targets) -> Ints:
        """Return how many of each query's items are ahead of its target."""
        owners = items.queries
        scores = self.scores(queries, owners, items.indices)
        wins_tie = (scores == targets.scores[owners]) & (items.indices < targets.indices[owners])
        return items.count_marked((scores > targets.scores[owners]) | wins_tie)

    def _product(self, queries: Matrix, tile: Floats) -> Product:
        num_items, dim = self.vectors.shape
        return Product(multiply.address, _as_matrix(self.vectors), queries, _as_matrix(tile), num_items, dim)

    def _check_queries(self, queries: Floats) -> None:
        assert queries.dtype == np.float32
        assert queries.shape[1:] == self.vectors.shape[1:]
        _largest_magnitude(queries)


def _new_tile() -> Floats:
    return memory.empty((TILE_ITEMS, BLOCK_QUERIES), np.float32)


def _with_spare_line(queries: Floats) -> Floats:
    """Return a copy that may be read a little beyond its end."""
    return np.append(queries, np.zeros(BLOCK_QUERIES, np.float32))[: queries.size].reshape(queries.shape)


def _as_matrix(array: Floats) -> Matrix:
    return Matrix(array.ctypes.data, array.shape[1], 1)


def _largest_magnitude(vectors: Floats) -> float:
    """Return the size of the largest value, or raise if one isn't finite."""
    largest = float(np.abs([vectors.min(initial=0), vectors.max(initial=0)]).max())
    if not np.isfinite(largest):
        raise NonFiniteError("The model gives a vector that is not finite.")
    return largest
