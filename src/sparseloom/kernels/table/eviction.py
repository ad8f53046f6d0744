"""Rows growing old and leaving.

A full table drops the rows of lowest rank. A row's rank is the 128 bits of its faded show and its id; shows aren't
negative, so they sort as their bits do. Every `FADINGS_A_HALVING` steps of fading halve a show, for the rank alone.
A row's next occurrence ends its fading.
"""

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.table import hash_index
from sparseloom.kernels.table.hash_index import (
    AHEAD,
    CHANGED,
    FADING_SHIFT,
    IDLE,
    MINUTES,
    click_of,
    id_of,
    idle_of,
    past_of,
    show_bits,
    show_of,
)

DIGIT_BITS, DIGITS = 16, 8
FADINGS_A_HALVING = 4
MOST_FADING = IDLE >> FADING_SHIFT
_FADING_STEP = (1 << 52) // FADINGS_A_HALVING  # Taking 1 << 52 from a float64's bits halves it.


@kernel
def age(tables: Array, number: int, minutes: int, old: float, new: float) -> None:
    """Counts become `old` times what they were. In a table of averages, what came since last time is taken `new` times.

    No row is marked as changed: an increment records the arguments instead.
    """
    table = tables[number]
    for row in range(table.count):
        show, click, idle = show_of(table, row), click_of(table, row), idle_of(table, row)
        if table.averaged:
            past = past_of(table, row)
            past[0] = show[0] = old * past[0] + new * (show[0] - past[0])
            past[1] = click[0] = old * past[1] + new * (click[0] - past[1])
        else:
            show[0] *= old
            click[0] *= old
        idle[0] = (idle[0] & ~MINUTES) | min((idle[0] & MINUTES) + minutes, MINUTES)


@kernel
def fade(tables: Array, number: int, steps: int) -> None:
    """Add to every row's fading. As in `age`, no row is marked as changed."""
    table = tables[number]
    for row in range(table.count):
        _fade_row(table, row, steps)


@inline
def _fade_row(table: Native, row: int, steps: int) -> None:
    idle = idle_of(table, row)
    fading = min(_fading(table, row) + steps, MOST_FADING)
    idle[0] = (idle[0] & (CHANGED | MINUTES)) | fading << FADING_SHIFT


@inline
def _fading(table: Native, row: int) -> int:
    return int((i64(idle_of(table, row)[0]) & IDLE) >> FADING_SHIFT)


@inline
def _faded_show_bits(table: Native, row: int) -> Native:
    return u64(max(i64(show_bits(table, row)) - _fading(table, row) * _FADING_STEP, 0))


@inline
def _is_cold(table: Native, row: int, show: Native, key: Native, idle: int, both: bool, faded: bool) -> bool:
    row_show = _faded_show_bits(table, row) if faded else show_bits(table, row)
    rare = row_show < show or (row_show == show and id_of(table, row)[0] < key)
    stale = (idle_of(table, row)[0] & MINUTES) > idle
    return bool((rare and stale) if both else (rare or stale))


@kernel
def list_cold(
    tables: Array, number: int, show: Native, key: Native, idle: int, both: bool, faded: bool, ids: Ids
) -> int:
    """Count the rows that rank below (show, key) or, or with `both` and, are idle for longer. `ids` gets what fits."""
    table, count = tables[number], 0
    for row in range(table.count):
        if _is_cold(table, row, show, key, idle, both, faded):
            if count < len(ids):
                ids[count] = id_of(table, row)[0]
            count += 1
    return count


@kernel
def drop_cold(
    tables: Array,
    number: int,
    show: Native,
    key: Native,
    idle: int,
    both: bool,
    faded: bool,
    fading: int,
    address: int,
    size: int,
) -> None:
    """Close the rows up over the cold ones, add to their fading, and move to a new index as `reindex` does."""
    table, kept = tables[number], 0
    for row in range(table.count):
        if not _is_cold(table, row, show, key, idle, both, faded):
            hash_index.move_row(table, kept, row)
            _fade_row(table, kept, fading)
            kept += 1
    table.count = kept
    hash_index.reindex(tables, number, address, size)


@kernel
def remove(tables: Array, number: int, ids: Ids) -> None:
    table = tables[number]
    for i in range(len(ids)):
        hash_index.prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        hash_index.remove(table, ids[i])


@kernel
def rank_histogram(tables: Array, number: int, prefix: Ids, mask: Ids, digit: int, bins: Ints, ranks: Ids) -> int:
    """Count the rows whose rank has a prefix, in `bins` by a digit. `ranks` gets what fits of theirs, in pairs."""
    table, count = tables[number], 0
    shift = u64(64 - DIGIT_BITS * (digit % 4 + 1))
    for row in range(table.count):
        show, key = _faded_show_bits(table, row), id_of(table, row)[0]
        if show & mask[0] == prefix[0] and key & mask[1] == prefix[1]:
            if len(bins):
                bins[i64((show if digit < 4 else key) >> shift) & (len(bins) - 1)] += 1
            if 2 * count < len(ranks):
                ranks[2 * count], ranks[2 * count + 1] = show, key
            count += 1
    return count
