"""Approximate search, for single requests over a large catalogue. It needs Faiss, from the extra `ann`.

Faiss scans codes of 4 bits for every two dimensions, which are a sixteenth of the vectors. Its best candidates are then
scored exactly. Unlike a graph, such an index takes seconds to build, which a server does for every checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sparseloom.arrays import Floats, Ints, ceil_div
from sparseloom.errors import missing_extra
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets
from sparseloom.retrieval.search import ExactSearch, Top

try:
    import faiss
except ImportError:
    raise missing_extra("An index of a large catalogue", "ann") from None

LEAST_AGREEMENT = 0.98
"""The share of the exact top 10 that an index must find for a sample of real queries."""

_CODE_BITS = 4
_DIMS_PER_CODE = 2
_TRAINING_ITEMS = 4096
"""Faiss uses at most 256 for each of a code's 16 centroids."""
_FEWEST_CODED = 1024
_CANDIDATES_PER_RESULT = (20, 40, 80, 160, 320, 640)
_SEEN_GUESSED_AHEAD = 50
_SEEN_PER_RESULT = 4
"""Seen items tend to be among the best, so the list lies deeper. Deep results each need fewer candidates."""
_ITEMS_PER_CANDIDATE = 16
"""With fewer, it costs less to score every item."""
_ITEMS_AT_ONCE = 1 << 15


class ApproximateSearch:
    """Finds most of what an `ExactSearch` does, with the same scores and order. Any thread may use it.

    Args:
        exact: The search to stand in for.
        sample: [queries, dim]: some like those that will come. They decide how many candidates are scored.
    """

    def __init__(self, exact: ExactSearch, sample: Floats) -> None:
        self._exact = exact
        self._twins = _Twins(exact.vectors)
        self._index = _build_index(exact.vectors, self._twins.firsts)

        nothing = ItemSets.empty(len(sample))
        truth = exact.top(sample, DEFAULT_TOP, nothing).indices
        for candidates_per_result in _CANDIDATES_PER_RESULT:
            self._candidates_per_result = candidates_per_result
            found = self.top(sample, DEFAULT_TOP, nothing).indices
            self.agreement = float((truth[:, :, None] == found[:, None, :]).any(axis=2).mean())
            """The share of the sample's exact top 10 that it finds."""
            if self.agreement >= LEAST_AGREEMENT:
                break

    def top(self, queries: Floats, k: int, excluded: ItemSets) -> Top:
        """Return each query's `k` best items, or all if there are fewer, without its excluded ones."""
        shape = (len(queries), min(k, len(self._exact.vectors)))
        top = Top(np.full(shape, NO_ITEM), np.full(shape, -np.inf, np.float32))
        for row in range(len(queries)):  # One at a time, so that none depends on another.
            indices, scores = self._top_of_one(queries[row : row + 1], k, excluded.of_query(row))
            top.indices[row, : len(indices)] = indices
            top.scores[row, : len(scores)] = scores
        return top

    def _top_of_one(self, query: Floats, k: int, excluded: ItemSets) -> tuple[Ints, Floats]:
        """Search on a guess of how many excluded items are ahead of the list's last, and again if there are more."""
        num_excluded = len(excluded.indices)
        items, scores = self._search(query, k, excluded, num_ahead=min(num_excluded, _SEEN_GUESSED_AHEAD))
        if num_excluded <= _SEEN_GUESSED_AHEAD:
            return items, scores
        lowest = scores[-1] if len(scores) == k else -np.inf
        num_ahead = int(np.count_nonzero(self._exact.scores(query, excluded.queries, excluded.indices) >= lowest))
        return (items, scores) if num_ahead <= _SEEN_GUESSED_AHEAD else self._search(query, k, excluded, num_ahead)

    def _search(self, query: Floats, k: int, excluded: ItemSets, num_ahead: int) -> tuple[Ints, Floats]:
        num_wanted = k + num_ahead
        depth = max(k, DEFAULT_TOP) + num_ahead // _SEEN_PER_RESULT
        num_candidates = self._candidates_per_result * depth + num_ahead
        if num_candidates * _ITEMS_PER_CANDIDATE > len(self._exact.vectors):
            indices, scores = self._exact.top(query, k, excluded)
            return indices[0], scores[0]

        groups = self._candidate_groups(query, num_candidates)
        best_groups, _ = self._best(query, self._twins.firsts[groups], num_wanted)
        items = self._twins.members(groups[best_groups], num_wanted)
        items = items[~excluded.contains(items[None, :])[0]]
        best_items, scores = self._best(query, items, k)
        return items[best_items], scores

    def _candidate_groups(self, query: Floats, count: int) -> Ints:
        if self._index is None or count >= self._index.ntotal:
            return np.arange(len(self._twins.firsts))
        with _one_thread():
            _, [groups] = self._index.search(_in_whole_codes(query), count)
        return np.asarray(groups[groups >= 0])

    def _best(self, query: Floats, items: Ints, count: int) -> tuple[Ints, Floats]:
        """Return the places of the best among some items, and their exact scores."""
        scores = self._exact.scores(query, np.zeros(len(items), np.int64), items)
        places = np.lexsort((items, -scores))[:count]
        return places, scores[places]


class _Twins:
    """The items in groups that share a vector, as new items with the same features do.

    Only one of each group is indexed, or a large one would crowd all other candidates out.
    """

    def __init__(self, vectors: Floats) -> None:
        factors = np.random.default_rng(0).integers(2**64, size=vectors.shape[1], dtype=np.uint64)
        hashes = np.concatenate([part.view(np.uint32) @ factors for part in _in_parts(vectors)])
        self._by_group = np.argsort(hashes, kind="stable")
        _, self._starts, self._sizes = np.unique(hashes[self._by_group], return_index=True, return_counts=True)
        self.firsts: Ints = self._by_group[self._starts]
        """Each group's lowest index."""

    def members(self, groups: Ints, most: int) -> Ints:
        """Return the lowest indices of each of some groups, up to a number."""
        sizes = np.minimum(self._sizes[groups], most)
        places_in_group = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        return np.asarray(self._by_group[np.repeat(self._starts[groups], sizes) + places_in_group])


def _build_index(vectors: Floats, items: Ints) -> "faiss.Index | None":
    """Return an index of some of the items, or None if they are too few to need one. They come in a random order."""
    if len(items) < _FEWEST_CODED:
        return None
    num_codes = ceil_div(vectors.shape[1], _DIMS_PER_CODE)
    index = faiss.IndexPQFastScan(num_codes * _DIMS_PER_CODE, num_codes, _CODE_BITS, faiss.METRIC_INNER_PRODUCT)
    with _one_thread():
        index.train(_in_whole_codes(vectors[items[:_TRAINING_ITEMS]]))
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            index.add(_in_whole_codes(vectors[items[start : start + _ITEMS_AT_ONCE]]))
    return index


def _in_parts(vectors: Floats) -> Iterator[Floats]:
    return (vectors[start : start + _ITEMS_AT_ONCE] for start in range(0, len(vectors), _ITEMS_AT_ONCE))


def _in_whole_codes(vectors: Floats) -> Floats:
    padding = -vectors.shape[1] % _DIMS_PER_CODE
    return np.pad(vectors, [(0, 0), (0, padding)]) if padding else vectors


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keep Faiss to this thread. Its results then don't depend on the cores, and a reload leaves requests theirs."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)
