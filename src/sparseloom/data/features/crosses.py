"""--cross: an id for each combination of some fields' ids. It needs only examples that are already encoded."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Indices
from sparseloom.data.cells.ids import Bags, IdColumn
from sparseloom.data.examples import Examples, check_offsets_fit

MOST_PAIRS = 256
"""The ids that the product of two bags may have."""
SIDE = 16
"""What each of two bags keeps if both are longer."""


class _WeightedBags(NamedTuple):
    bags: Bags
    weights: Floats


def cross_name(parts: Sequence[str]) -> str:
    """Return the name of a cross and of its table, such as `user*item`."""
    return "*".join(parts)


def append_crosses(examples: Examples, crosses: Sequence[Sequence[int]]) -> Examples:
    """Return the examples with one more field for each cross, which is given by the numbers of its fields.

    A cross of one-hot fields is one-hot, and blank where any of them is. Any other is a bag of all the combinations,
    each with the product of its ids' weights.
    """
    columns = []
    bag_fields = []
    is_bag = [bool(examples.is_bag[list(fields)].any()) for fields in crosses]
    for fields, is_bag_field in zip(crosses, is_bag, strict=True):
        if is_bag_field:
            bag_fields.append(reduce(_cross_bags, (_weighted_bags(examples, field) for field in fields)))
        else:
            columns.append(reduce(_cross_columns, (_column(examples, field) for field in fields)))

    crossed = replace(examples, is_bag=np.append(examples.is_bag, np.array(is_bag, bool)))
    if columns:
        ids = np.vstack([examples.ids, *(column.ids for column in columns)])
        present = np.vstack([examples.present, *(column.present for column in columns)])
        crossed = replace(crossed, ids=ids, present=present)
    return _with_bags(crossed, bag_fields) if bag_fields else crossed


def count_pairs(examples: Examples, fields: Sequence[int]) -> int:
    """Return the number of ids that a cross's bags would have, or 0 if it is one-hot."""
    if not examples.is_bag[list(fields)].any():
        return 0
    lengths, *others = (examples.field(field).lengths for field in fields)
    for other in others:
        lengths = _kept(lengths, other) * _kept(other, lengths)
    return int(lengths.sum(dtype=np.int64))


def _with_bags(examples: Examples, fields: Sequence[_WeightedBags]) -> Examples:
    ids = np.concatenate([examples.bag_ids, *(field.bags.ids for field in fields)])
    check_offsets_fit(len(ids))
    ends = np.concatenate([field.bags.lengths for field in fields]).cumsum(dtype=np.uint32)
    return replace(
        examples,
        bag_offsets=np.concatenate([examples.bag_offsets, examples.bag_offsets[-1] + ends]),
        bag_ids=ids,
        bag_weights=np.concatenate([examples.bag_weights, *(field.weights for field in fields)]),
    )


def _column(examples: Examples, field: int) -> IdColumn:
    place = int(np.count_nonzero(~examples.is_bag[:field]))
    return IdColumn(examples.ids[place], examples.present[place])


def _weighted_bags(examples: Examples, field: int) -> _WeightedBags:
    return _WeightedBags(examples.field(field), examples.id_weights(field))


def _cross_columns(left: IdColumn, right: IdColumn) -> IdColumn:
    from sparseloom.kernels.features.crosses import pair_columns

    crossed = IdColumn(np.empty_like(left.ids), left.present & right.present)
    pair_columns(left.ids, right.ids, crossed.ids)
    crossed.ids[~crossed.present] = 0
    return crossed


def _cross_bags(left: _WeightedBags, right: _WeightedBags) -> _WeightedBags:
    from sparseloom.kernels.features.crosses import WeightedBags, pair_bags

    left_kept = _kept(left.bags.lengths, right.bags.lengths)
    right_kept = _kept(right.bags.lengths, left.bags.lengths)
    lengths = left_kept * right_kept
    num_ids = int(lengths.sum(dtype=np.int64))
    check_offsets_fit(num_ids)

    crossed = _WeightedBags(Bags(lengths, np.empty(num_ids, np.uint64)), np.empty(num_ids, np.float32))
    pair_bags(
        WeightedBags(left.bags.lengths, left_kept, left.bags.ids, left.weights),
        WeightedBags(right.bags.lengths, right_kept, right.bags.ids, right.weights),
        crossed.bags.ids,
        crossed.weights,
    )
    return crossed


def _kept(lengths: Indices, other_lengths: Indices) -> Indices:
    """Return how many of its last ids each bag brings: 128 beside a bag of 2, and 16 beside a long one."""
    return np.asarray(np.minimum(lengths, MOST_PAIRS // np.clip(other_lengths, 1, SIDE)), np.uint32)
