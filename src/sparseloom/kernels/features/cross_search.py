"""Finding the rows of a cross that some ids have a part in. A cross's id is a hash, so every combination is tried."""

from typing import NamedTuple

from sparseloom.arrays import Ids, Ints
from sparseloom.kernels.features.crosses import pair_id
from sparseloom.kernels.jit import Native, inline, kernel, u64


class Combinations(NamedTuple):
    """Every choice of one id from each of two or more parts."""

    ids: Ids  # One part's after another's.
    offsets: Ints  # [parts + 1]
    part: int  # The one whose choice is reported.


class RowSet(NamedTuple):
    """The ids of a cross's rows."""

    ids: Ids  # Ascending, and at least one.
    bits: Ids  # [a power of two]: a Bloom filter of them, from `fill_filter`, which rules most others out at once.


@inline
def _word_of(bits: Native, key: Native) -> Native:
    return key & u64(len(bits) - 1)


@inline
def _mask_of(key: Native) -> Native:
    """Return an id's three bits in its word of the filter. The id is a hash already."""
    mask = u64(0)
    for shift in (u64(46), u64(52), u64(58)):
        mask |= u64(1) << ((key >> shift) & u64(63))
    return mask


@kernel
def fill_filter(rows: RowSet) -> None:
    """Set the `bits` of the rows' ids. They start as zeros."""
    for key in rows.ids:
        rows.bits[_word_of(rows.bits, key)] |= _mask_of(key)


@inline
def _row_of(rows: Native, key: Native) -> Native:
    """Return an id's index among the rows, or -1."""
    mask = _mask_of(key)
    if rows.bits[_word_of(rows.bits, key)] & mask != mask:
        return -1
    low = 0
    high = len(rows.ids) - 1
    while low < high:
        middle = (low + high) // 2
        if rows.ids[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low if rows.ids[low] == key else -1


@kernel
def find_combinations(combinations: Combinations, rows: RowSet, places: Ints, prefixes: Ids, choices: Ints) -> None:
    """For each row that is one of the combinations, write to `choices` [rows] which id of the reported part it has.

    `places` and `prefixes` are scratch, [parts]: the id that each part is at, and the cross of the ids up to there.
    """
    ids = combinations.ids
    offsets = combinations.offsets
    last = len(offsets) - 2
    depth = 0
    places[0] = 0
    while depth >= 0:
        if depth == last:
            prefix = prefixes[last - 1]
            for place in range(offsets[last], offsets[last + 1]):
                row = _row_of(rows, pair_id(prefix, ids[place]))
                if row >= 0:
                    places[last] = place
                    choices[row] = places[combinations.part] - offsets[combinations.part]
        elif places[depth] < offsets[depth + 1]:
            key = ids[places[depth]]
            prefixes[depth] = pair_id(prefixes[depth - 1], key) if depth else key
            depth += 1
            places[depth] = offsets[depth]
            continue
        depth -= 1
        if depth >= 0:
            places[depth] += 1
