"""Rows growing old and leaving. A kernel works on `tables[table_index]`, a `hash_index.TABLE` descriptor.

A full table drops the rows of lowest rank. A row's rank is the 128 bits of its faded show and its id; shows aren't
negative, so they sort as their bits do. Every `FADINGS_PER_HALVING` steps of fading halve a show, for the rank alone.
A row's next occurrence ends its fading.
"""

from typing import NamedTuple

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

# A rank is searched for a digit at a time.
DIGIT_BITS = 16
DIGITS = 8
_DIGITS_PER_WORD = 4

FADINGS_PER_HALVING = 4
MAX_FADING = IDLE >> FADING_SHIFT
_FADING_STEP = (1 << 52) // FADINGS_PER_HALVING  # Taking 1 << 52 from a float64's bits halves it.


class ColdTest(NamedTuple):
    """A row is cold if it ranks below (`show_bits`, `key`), or has been idle for more than `idle_minutes`."""

    show_bits: Native  # uint64
    key: Native  # uint64
    idle_minutes: int
    both: bool  # Whether it must fail both tests.
    faded: bool  # Whether it ranks by its faded show.


@kernel
def age(tables: Array, table_index: int, minutes: int, old: float, new: float) -> None:
    """Multiply the counts by `old`. In a table of averages, what came since last time is multiplied by `new` instead.

    No row is marked as changed: an increment records the arguments instead.
    """
    table = tables[table_index]
    for row in range(table.num_rows):
        show = show_of(table, row)
        click = click_of(table, row)
        if table.averaged:
            past = past_of(table, row)
            past[0] = show[0] = old * past[0] + new * (show[0] - past[0])
            past[1] = click[0] = old * past[1] + new * (click[0] - past[1])
        else:
            show[0] *= old
            click[0] *= old

        idle = idle_of(table, row)
        idle_minutes = min((idle[0] & MINUTES) + minutes, MINUTES)
        idle[0] = (idle[0] & ~MINUTES) | idle_minutes


@inline
def _fading_of(table: Native, row: int) -> int:
    return int((i64(idle_of(table, row)[0]) & IDLE) >> FADING_SHIFT)


@inline
def _fade_row(table: Native, row: int, steps: int) -> None:
    idle = idle_of(table, row)
    fading = min(_fading_of(table, row) + steps, MAX_FADING)
    idle[0] = (idle[0] & (CHANGED | MINUTES)) | fading << FADING_SHIFT


@kernel
def fade(tables: Array, table_index: int, steps: int) -> None:
    """Add to every row's fading. As in `age`, no row is marked as changed."""
    table = tables[table_index]
    for row in range(table.num_rows):
        _fade_row(table, row, steps)


@inline
def _faded_show_bits(table: Native, row: int) -> Native:
    return u64(max(i64(show_bits(table, row)) - _fading_of(table, row) * _FADING_STEP, 0))


@inline
def _is_cold(table: Native, row: int, test: ColdTest) -> bool:
    show = _faded_show_bits(table, row) if test.faded else show_bits(table, row)
    rare = show < test.show_bits or (show == test.show_bits and id_of(table, row)[0] < test.key)
    stale = (idle_of(table, row)[0] & MINUTES) > test.idle_minutes
    if test.both:
        return bool(rare and stale)
    return bool(rare or stale)


@kernel
def list_cold(tables: Array, table_index: int, test: ColdTest, ids: Ids) -> int:
    """Return how many rows are cold, and write as many of their ids to `ids` as fit."""
    table = tables[table_index]
    num_cold = 0
    for row in range(table.num_rows):
        if _is_cold(table, row, test):
            if num_cold < len(ids):
                ids[num_cold] = id_of(table, row)[0]
            num_cold += 1
    return num_cold


@kernel
def drop_cold(tables: Array, table_index: int, test: ColdTest, fading: int, slots_address: int, num_slots: int) -> None:
    """Close the rows up over the cold ones, add to their fading, and move to a new index as `reindex` does."""
    table = tables[table_index]
    num_kept = 0
    for row in range(table.num_rows):
        if not _is_cold(table, row, test):
            hash_index.move_row(table, num_kept, row)
            _fade_row(table, num_kept, fading)
            num_kept += 1
    table.num_rows = num_kept
    hash_index.reindex(tables, table_index, slots_address, num_slots)


@kernel
def remove(tables: Array, table_index: int, ids: Ids) -> None:
    """Take out the rows that these ids have."""
    table = tables[table_index]
    for i in range(len(ids)):
        hash_index.prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        hash_index.remove(table, ids[i])


@kernel
def rank_histogram(tables: Array, table_index: int, prefix: Ids, mask: Ids, digit: int, bins: Ints, ranks: Ids) -> int:
    """Return how many rows have a rank that, under `mask` [2], is `prefix` [2].

    `bins` [2 ** DIGIT_BITS, or empty] counts those rows by their digit number `digit`. `ranks` gets as many of their
    ranks as fit, as pairs of show bits and id.
    """
    table = tables[table_index]
    shift = u64(64 - DIGIT_BITS * (digit % _DIGITS_PER_WORD + 1))
    num_matches = 0
    for row in range(table.num_rows):
        show = _faded_show_bits(table, row)
        key = id_of(table, row)[0]
        if show & mask[0] != prefix[0] or key & mask[1] != prefix[1]:
            continue
        if len(bins):
            word = show if digit < _DIGITS_PER_WORD else key
            bins[i64(word >> shift) & (len(bins) - 1)] += 1
        if 2 * num_matches < len(ranks):
            ranks[2 * num_matches] = show
            ranks[2 * num_matches + 1] = key
        num_matches += 1
    return num_matches
