"""Which tower each of a log's other columns feeds.

A column that follows from the item, such as its brand, would tell the user's tower the answer. Training would look
splendid, and the model would be useless. So a column feeds that tower only if it is shown not to do so.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.cells.ids import IdColumn
from sparseloom.data.examples import Examples
from sparseloom.data.features.feature import Feature

Tower = Literal["user", "item"]

_FEWEST_PAIRS = 5
_DETERMINED = 0.95
_TELLS_THE_ITEM = 0.3
_TYPICAL_OF_THE_USER = 0.5
_MOSTLY = 0.5
_FEWEST_PERSONAL_VALUES = 50
_MOST_USERS_PER_PERSONAL_VALUE = 1.05
_FEWEST_SORTED_PAIRS = 200
_MOST_CONTEXT_VALUES = 256
_EVENTS_PER_CONTEXT_VALUE = 20
_SMALLEST_HASH = 1 << 48
"""A whole number is its own id, and any word's hash is all but sure to be above this."""
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)


class Agreement(NamedTuple):
    """How alike a column is in two events of one item, and in two of one user: 1 if always, and 0 if as by chance.

    None if the sample has too few such pairs to tell.
    """

    by_item: float | None
    by_user: float | None


class Events:
    """A sample of a log's events, in which columns are compared.

    Args:
        examples: The events, with their users as groups. Each has an item.
        item_field: The item's place among their fields.
    """

    def __init__(self, examples: Examples, item_field: int) -> None:
        assert examples.groups is not None
        self._examples = examples
        self._item_ids = examples.field(item_field).ids
        self._items = _cell_hashes(examples, item_field)
        self._users = IdColumn(examples.groups["id"], examples.groups["given"])

    def tower_of(self, feature: Feature, field: int) -> Tower | None:
        """Return the tower that a feature may feed, or None for one that says how an event went, or might."""
        values = self._values(feature, field)
        by_item, by_user = self.agreement(feature, field)
        if by_user is not None and by_user >= _DETERMINED and by_user > (by_item or 0):
            return "user"
        if by_item is not None and by_item >= _TELLS_THE_ITEM:
            return "item"
        if by_item is None:  # Nothing shows that it doesn't tell the item.
            return None
        if by_user is not None and by_user >= _TYPICAL_OF_THE_USER:
            return "user"
        return "user" if feature.role == "categorical" and _is_context(values) else None

    def is_personal(self, feature: Feature, field: int) -> bool:
        """Return whether a column's ids each belong to one user, as sessions, orders and email addresses do."""
        if feature.role != "categorical":
            return False
        values = self._values(feature, field)
        is_given = values.present & self._users.present
        num_values = len(np.unique(values.ids[is_given]))
        num_pairs = len(np.unique(values.ids[is_given] * _ODD_CONSTANT + self._users.ids[is_given]))
        return num_values >= _FEWEST_PERSONAL_VALUES and num_pairs <= _MOST_USERS_PER_PERSONAL_VALUE * num_values

    def are_sorted_by_item(self) -> bool:
        """Return whether each user's rows are in the order of their items' numbers."""
        first, second = _pairs(np.flatnonzero(self._users.present), self._users.ids, self._item_ids)
        return len(first) >= _FEWEST_SORTED_PAIRS and bool((self._item_ids[first] < self._item_ids[second]).all())

    def lists_the_item(self, field: int) -> bool:
        """Return whether a field mostly has the event's own item among its ids, as a list of all purchases would."""
        bags = self._examples.field(field)
        owners = np.repeat(np.arange(len(bags.lengths)), bags.lengths)
        with_item = np.unique(owners[bags.ids == self._item_ids[owners]])
        return len(with_item) > _MOSTLY * int(np.count_nonzero(bags.lengths))

    def agreement(self, feature: Feature, field: int) -> Agreement:
        values = self._values(feature, field)
        is_ordered = _is_bucketed(feature)
        return Agreement(
            by_item=_agreement(values, is_ordered, same=self._items, different=self._users),
            by_user=_agreement(values, is_ordered, same=self._users, different=self._items),
        )

    def _values(self, feature: Feature, field: int) -> IdColumn:
        if _is_bucketed(feature) or feature.role == "categorical":
            bags = self._examples.field(field)
            values = IdColumn(np.zeros(len(bags.lengths), np.uint64), bags.lengths > 0)
            values.ids[values.present] = bags.ids
            return IdColumn(values.ids, values.ids > 0) if _is_bucketed(feature) else values  # Bucket 0 is a blank.
        return _cell_hashes(self._examples, field)


def _is_bucketed(feature: Feature) -> bool:
    return feature.role == "numeric" and not feature.weighted


def _is_context(values: IdColumn) -> bool:
    """Return whether a column has a few words, as a device or a page does. Numbers are mostly ratings or amounts."""
    distinct = np.unique(values.ids[values.present])
    most = min(_MOST_CONTEXT_VALUES, int(np.count_nonzero(values.present)) // _EVENTS_PER_CONTEXT_VALUE)
    return len(distinct) <= most and bool((distinct >= _SMALLEST_HASH).any())


def _cell_hashes(examples: Examples, field: int) -> IdColumn:
    """Return a hash of each example's ids in a field, with their weights and in any order."""
    bags = examples.field(field)
    terms = (bags.ids + np.uint64(1)) * _ODD_CONSTANT
    if examples.is_bag[field]:
        start = examples.bag_offsets[np.count_nonzero(examples.is_bag[:field]) * len(examples)]
        terms = (terms ^ examples.bag_weights[start : start + len(terms)].view(np.uint32)) * _ODD_CONSTANT
    terms ^= terms >> np.uint64(32)
    sums = np.append(np.uint64(0), np.cumsum(terms))
    ends = np.cumsum(bags.lengths, dtype=np.int64)
    return IdColumn(sums[ends] - sums[ends - bags.lengths], bags.lengths > 0)


def _agreement(values: IdColumn, is_ordered: bool, same: IdColumn, different: IdColumn) -> float | None:
    """Compare the values in pairs of events that share one key and not the other."""
    events = np.flatnonzero(values.present & same.present)
    first, second = _pairs(events, same.ids, different.ids)
    if len(first) < _FEWEST_PAIRS:
        return None

    if is_ordered:
        buckets = values.ids.astype(np.float64)
        disagreement = float(np.mean((buckets[first] - buckets[second]) ** 2))
        by_chance = 2 * float(buckets[events].var())
    else:
        disagreement = float(np.mean(values.ids[first] != values.ids[second]))
        by_chance = 1 - _chance_of_a_match(values.ids[events])
    return 1 - disagreement / by_chance if by_chance else None


def _pairs(events: Ints, same: Ids, different: Ids) -> Sequence[Ints]:
    """Pair each event with the next that has the same key, unless it has the same other key too."""
    ordered = events[np.argsort(same[events], kind="stable")]
    first = ordered[:-1]
    second = ordered[1:]
    is_pair = (same[first] == same[second]) & (different[first] != different[second])
    return first[is_pair], second[is_pair]


def _chance_of_a_match(ids: Array) -> float:
    _, counts = np.unique(ids, return_counts=True)
    return int((counts**2).sum()) / len(ids) ** 2
