"""The most popular items: what an unknown user gets, and what a model is compared with."""

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.retrieval.item_sets import NO_ITEM, ItemSets
from sparseloom.retrieval.search import NOT_RANKED, Top


class Popularity:
    """Ranks items by their numbers of events, and ties by rising index. An item's score is its share of all events.

    Args:
        counts: [items]
        total: The number of all events, if these are only some of the items.
    """

    def __init__(self, counts: Array, total: float | None = None) -> None:
        self._order = np.argsort(-counts, kind="stable")
        self._places = np.empty_like(self._order)
        self._places[self._order] = np.arange(len(counts))
        self._shares = (counts / (total or counts.sum() or 1)).astype(np.float32)

    def top(self, k: int, excluded: ItemSets) -> Top:
        """Return the `k` most popular items for each query, or all if there are fewer, without its excluded ones."""
        num_items = len(self._order)
        num_queries = len(excluded.lengths)
        k = min(k, num_items)

        # The j-th excluded place, p, has p - j free places before it. So it pushes back the list from there on.
        taken = ItemSets.of(excluded.lengths, self._places[excluded.indices])
        owners = taken.queries
        free_before = taken.indices - (np.arange(len(owners)) - taken.offsets[owners])
        is_near = free_before < k
        pushes = np.bincount(owners[is_near] * k + free_before[is_near], minlength=num_queries * k)
        places = np.arange(k) + pushes.reshape(num_queries, k).cumsum(axis=1)

        is_item = places < num_items
        indices = self._order.take(places, mode="clip")
        return Top(np.where(is_item, indices, NO_ITEM), np.where(is_item, self._shares[indices], np.float32(-np.inf)))

    def ranks(self, excluded: ItemSets, targets: Ints) -> Ints:
        """Return the place from 1 that each query's target item has in its full list."""
        is_ranked = (targets != NO_ITEM) & ~excluded.contains(targets[:, None])[:, 0]
        places = self._places[targets]
        excluded_ahead = excluded.count_marked(self._places[excluded.indices] < places[excluded.queries])
        return np.where(is_ranked, 1 + places - excluded_ahead, NOT_RANKED)
