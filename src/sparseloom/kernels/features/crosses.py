"""The ids of pairs of ids."""

from typing import NamedTuple

from sparseloom.arrays import Floats, Ids, Indices
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.table.hashing import GOLDEN, mix


class WeightedBags(NamedTuple):
    """One field's bags, of which only the last `kept` ids count."""

    lengths: Indices  # [examples]
    kept: Indices  # [examples]
    ids: Ids
    weights: Floats  # Like `ids`.


@inline
def pair_id(left: Native, right: Native) -> Native:
    """Return the id of an ordered pair. It is part of the stored format."""
    return mix(mix(left + GOLDEN) + right)


@kernel
def pair_columns(left: Ids, right: Ids, out: Ids) -> None:
    """Write the id of each example's pair. All three are [examples]."""
    for example in range(len(out)):
        out[example] = pair_id(left[example], right[example])


@kernel
def pair_bags(left: WeightedBags, right: WeightedBags, ids: Ids, weights: Floats) -> None:
    """Write every pair of a left and a right id, with the product of their weights, one example after another."""
    left_stop = 0
    right_stop = 0
    written = u64(0)
    for example in range(len(left.lengths)):
        left_stop += i64(left.lengths[example])
        right_stop += i64(right.lengths[example])
        for i in range(left_stop - i64(left.kept[example]), left_stop):
            for j in range(right_stop - i64(right.kept[example]), right_stop):
                ids[written] = pair_id(left.ids[i], right.ids[j])
                weights[written] = left.weights[i] * right.weights[j]
                written += u64(1)
