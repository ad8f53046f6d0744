"""A set of the catalogue's items for each of some queries, such as those that each user has seen."""

from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Ints

NO_ITEM = -1
"""In place of an item's index: one that the catalogue lacks, or the end of a list that is short."""

_INDEX_BITS = 32


class ItemSets(NamedTuple):
    """Distinct, ascending indices for each query. The sets {3, 9}, {} and {4} are:

    offsets  [0, 2, 2, 3]
    indices  [3, 9, 4]
    """

    offsets: Ints  # [queries + 1]
    indices: Ints

    @classmethod
    def of(cls, lengths: Array, indices: Ints) -> Self:
        """Return the sets of some lists, which may have repeats and `NO_ITEM`."""
        queries = np.repeat(np.arange(len(lengths)), lengths)
        is_item = indices != NO_ITEM
        pairs = np.sort(queries[is_item] << _INDEX_BITS | indices[is_item])
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        offsets = np.searchsorted(pairs, np.arange(len(lengths) + 1) << _INDEX_BITS)
        return cls(offsets, pairs & ((1 << _INDEX_BITS) - 1))

    @classmethod
    def empty(cls, num_queries: int) -> Self:
        return cls(np.zeros(num_queries + 1, np.int64), np.zeros(0, np.int64))

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def queries(self) -> Ints:
        """The query to which each of the `indices` belongs."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def count_marked(self, is_counted: Array) -> Ints:
        """Return for each query how many of its `indices` are marked."""
        return np.bincount(self.queries[is_counted], minlength=len(self.offsets) - 1)

    def contains(self, items: Ints) -> Array:
        """Mark the items that are in their query's set. `items` is [queries, any number]."""
        if not len(self.indices):
            return np.zeros(items.shape, bool)
        pairs = self.queries << _INDEX_BITS | self.indices
        wanted = np.arange(len(items))[:, None] << _INDEX_BITS | items
        return np.asarray(pairs.take(np.searchsorted(pairs, wanted), mode="clip") == wanted)

    def of_query(self, query: int) -> "ItemSets":
        """Return one query's set, as the only one."""
        indices = self.indices[self.offsets[query] : self.offsets[query + 1]]
        return ItemSets(np.array([0, len(indices)]), indices)

    def take(self, is_taken: Array) -> "ItemSets":
        """Return the sets of the marked queries."""
        offsets = np.append(0, np.cumsum(self.lengths[is_taken]))
        return ItemSets(offsets, self.indices[is_taken[self.queries]])

    def among(self, subset: Ints) -> "ItemSets":
        """Return the sets as places in some ascending indices, without the items that aren't there."""
        return ItemSets.of(self.lengths, places_in(subset, self.indices))


def places_in(ascending: Array, values: Array) -> Ints:
    """Return where each value is among some distinct ones, or `NO_ITEM`."""
    if not len(ascending):
        return np.full(len(values), NO_ITEM)
    places = np.searchsorted(ascending, values)
    return np.where(ascending.take(places, mode="clip") == values, places, NO_ITEM)
