"""The items with the highest dot products with some queries, in one pass that never holds more than a tile of scores.

Every score comes from `product.multiply`, so its bits depend on nothing but the two vectors. An item is *ahead* of
another if its score is higher, or the same and its index lower.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats, Ints
from sparseloom.kernels.dense.lines import LINE, STRIP, line_of, load_line, sum_line
from sparseloom.kernels.dense.matrix import ZEROS, Matrix, row_of, submatrix
from sparseloom.kernels.dense.operation import invoke
from sparseloom.kernels.jit import Native, inline, kernel
from sparseloom.kernels.simd import LANES, broadcast, load, sum_lanes

BLOCK_QUERIES = STRIP
TILE_ITEMS = 96
"""With a block of queries, their scores fill about half of the nearest cache."""


class Product(NamedTuple):
    """The two sides of the scores, and where a tile of them is written."""

    multiply: int  # The address of `product.multiply`.
    items: Matrix  # [items, dim]
    queries: Matrix
    tile: Matrix  # [TILE_ITEMS, BLOCK_QUERIES]
    num_items: int
    dim: int


class Best(NamedTuple):
    """For each query, a heap of its best items so far, with the last of them on top. It starts full of -inf."""

    scores: Floats  # [queries, k]
    indices: Ints  # [queries, k]
    thresholds: Floats  # [queries]: each heap's top, side by side so that they are compared at once.
    excluded_offsets: Ints  # [queries + 1]
    excluded: Ints  # For each query, the items that may not enter, ascending.


class Targets(NamedTuple):
    """One item for each query, whose rank is wanted."""

    scores: Floats  # [queries]
    indices: NDArray[np.int32]  # [queries]
    num_ahead: NDArray[np.int32]  # [queries]: of all items, even the excluded.


@inline
def _is_excluded(best: Best, query: int, item: int) -> bool:
    low = best.excluded_offsets[query]
    high = best.excluded_offsets[query + 1]
    while low < high:
        middle = (low + high) // 2
        if best.excluded[middle] == item:
            return True
        if best.excluded[middle] < item:
            low = middle + 1
        else:
            high = middle
    return False


@inline
def _is_ahead(score: float, item: int, other_score: float, other_item: int) -> bool:
    return (score > other_score) | ((score == other_score) & (item < other_item))


@inline
def _replace_last(best: Best, query: int, score: float, item: int) -> None:
    """Put an item in place of the heap's top, and sift it down."""
    scores = best.scores[query]
    indices = best.indices[query]
    size = len(scores)
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and _is_ahead(scores[child], indices[child], scores[child + 1], indices[child + 1]):
            child += 1
        if _is_ahead(scores[child], indices[child], score, item):
            break
        scores[place] = scores[child]
        indices[place] = indices[child]
        place = child
    scores[place] = score
    indices[place] = item
    best.thresholds[query] = scores[0]


@inline
def _take_item(best: Best, targets: Targets, item: int, scores: Native) -> None:
    """Count one item against each query's target, and offer it to the heaps."""
    num_queries = len(best.thresholds)
    is_wanted = False
    for query in range(num_queries):  # No branch, so that it is vectorised.
        score = scores[query]
        targets.num_ahead[query] += _is_ahead(score, item, targets.scores[query], targets.indices[query])
        is_wanted |= score > best.thresholds[query]
    if is_wanted:
        for query in range(num_queries):
            if scores[query] > best.thresholds[query] and not _is_excluded(best, query, item):
                _replace_last(best, query, scores[query], item)


@kernel
def scan_items(product: Product, best: Best, targets: Targets) -> None:
    """Score every item for a block of queries. `product.queries` is [dim, BLOCK_QUERIES]."""
    num_queries = len(best.thresholds)
    for first in range(0, product.num_items, TILE_ITEMS):
        size = min(TILE_ITEMS, product.num_items - first)
        items = submatrix(product.items, first, 0)
        invoke(product.multiply, (product.tile, ZEROS, items, product.queries, size, product.dim, num_queries))
        for i in range(size):
            _take_item(best, targets, first + i, row_of(product.tile, i))


@inline
def _score_pair(product: Product, query: int, item: int) -> Native:
    """Return what `scan_items` would. `product.queries` is [queries, dim], with a line to spare after it."""
    address = submatrix(product.queries, query, 0).address
    as_column = Matrix(address, 1, 1)  # The product takes whole lines, of which only the first lane counts.
    invoke(product.multiply, (product.tile, ZEROS, submatrix(product.items, item, 0), as_column, 1, product.dim, 1))
    return row_of(product.tile, 0)[0]


@kernel
def score_pairs(product: Product, query_indices: Ints, item_indices: Ints, scores: Floats) -> None:
    """Score some pairs of a query and an item."""
    for pair in range(len(scores)):
        scores[pair] = _score_pair(product, query_indices[pair], item_indices[pair])


@inline
def _quick_score(query: Native, vector: Native, dim: int) -> Native:
    """Return a dot product whose terms are added lane by lane, so that its last bits may differ from the score's."""
    in_lines = dim - dim % LINE
    sums = line_of(0)
    for k in range(0, in_lines, LINE):
        sums = sums + load_line(query, k) * load_line(vector, k)
    if in_lines == dim:
        return sum_line(sums)
    rest = broadcast(0)
    for k in range(in_lines, dim, LANES):
        rest = rest + load(query, k, dim - k) * load(vector, k, dim - k)
    return sum_line(sums) + sum_lanes(rest)


@kernel
def scan_for_one(product: Product, best: Best, most_error: float) -> None:
    """Find the same best items for a single query, which would leave all but one of a block's lanes idle.

    Only an item whose quick score comes within `most_error` of entering the heap is scored in earnest.
    """
    query = row_of(product.queries, 0)
    for item in range(product.num_items):
        if _quick_score(query, row_of(product.items, item), product.dim) + most_error < best.thresholds[0]:
            continue
        score = _score_pair(product, 0, item)
        if score > best.thresholds[0] and not _is_excluded(best, 0, item):
            _replace_last(best, 0, score, item)
