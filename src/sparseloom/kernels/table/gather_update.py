"""A step's reads and writes of rows, over many tables at once.

The call's table t is `tables[which[t]]`. Its distinct ids are `ids[bounds[t] : bounds[t + 1]]`, and their rows of
values lie one after another from `values[starts[t]]`. `found` holds each id's row number.

A table's ids are cut into `lanes` pieces.
"""

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.embedding.packed_rows import piece_of
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.memory import PREFETCH_FLOATS
from sparseloom.kernels.simd import clear_row, copy_row, floats_at, prefetch
from sparseloom.kernels.static_dims import StaticDim
from sparseloom.kernels.table import float16, hash_index
from sparseloom.kernels.table.hash_index import (
    ABSENT,
    AHEAD,
    CHANGED,
    burst,
    bursts,
    click_of,
    halves_of,
    id_of,
    idle_of,
    prefetch_row,
    prefetch_slot,
    show_of,
    state_of,
    weights_of,
)
from sparseloom.kernels.table.hashing import draw
from sparseloom.kernels.table.optimizers import apply_rule
from sparseloom.kernels.work_queue import parallel_kernel

MINUTES_A_DAY = 1440


@inline
def _widen_row(table: Native, row: int, values: Native, at: int) -> None:
    for k in range(table.dim):
        values[u64(at + k)] = float16.widen(halves_of(table, row)[k])


@inline
def guess_rows(table: Native, ids: Ids, first: int, last: int, found: Ints) -> int:
    """See `index.guess`. Returns how many of the ids are certain to be absent.

    An id misses the cache in the index and again in the rows. A pass for each overlaps the most misses.
    """
    missing = 0
    for top in bursts(first, last):
        coming, due = burst(top, first, last)
        for i in coming:
            prefetch_slot(table, ids[u64(i)])
        for i in due:
            row = found[u64(i)] = hash_index.guess(table, ids[u64(i)])
            missing += row == ABSENT
    return missing


@inline
def read_absent(record: Native, key: Native, train: bool, values: Native, at: int) -> None:
    """An id without a row reads as its initial row if training is about to make that, else as zeros."""
    if train and record.admit_after == 1 and not record.frozen:
        hash_index.initial_weights(record, key, values, at, None)
    else:
        clear_row(values, at, record.dim)


@parallel_kernel
def gather(
    piece: int,
    seat: int,
    lanes: int,
    width: StaticDim,
    tables: Array,
    which: Ints,
    ids: Ids,
    bounds: Ints,
    starts: Ints,
    train: bool,
    found: Ints,
    absent: Ints,
    values: Floats,
) -> None:
    """Read the ids' weights, and count those that are absent in `absent[piece]`."""
    t, first, last = piece_of(piece, lanes, bounds)
    absent[piece] = 0
    if first == last:
        return
    record = tables[which[t]]
    table, missing = hash_index.snapshot(record, width), 0
    dim, origin = table.dim, starts[t] - table.dim * bounds[t]
    half = record.half
    guess_rows(table, ids, first, last, found)
    for top in bursts(first, last):
        coming, due = burst(top, first, last)
        for i in coming:
            prefetch_row(table, found[u64(i)])
        for i in due:
            key, row, at = ids[u64(i)], found[u64(i)], origin + dim * i
            if row != ABSENT and id_of(table, row)[0] != key:
                row = found[u64(i)] = hash_index.find(table, key)
            missing += row == ABSENT
            if row != ABSENT and half:
                _widen_row(table, row, values, at)
            elif row != ABSENT:
                copy_row(values, at, weights_of(table, row), 0, dim)
            else:
                read_absent(record, key, train, values, at)
    absent[piece] = missing


@kernel
def gather_counts(tables: Array, which: Ints, ids: Ids, bounds: Ints, starts: Ints, counts: Array) -> None:
    """Each id's show, click and idle days, as float64, in which `starts` still counts float32s. Zeros without a row."""
    for t in range(len(which)):
        table, last = tables[which[t]], bounds[t + 1] - 1
        for i in range(bounds[t], last + 1):
            prefetch_slot(table, ids[min(i + AHEAD, last)])
            row, at = hash_index.find(table, ids[i]), starts[t] // 2 + 3 * (i - bounds[t])
            counts[at] = counts[at + 1] = counts[at + 2] = 0
            if row != ABSENT:
                counts[at], counts[at + 1] = show_of(table, row)[0], click_of(table, row)[0]
                counts[at + 2] = (idle_of(table, row)[0] & hash_index.MINUTES) / MINUTES_A_DAY


@inline
def _find_or_start(table: Native, key: Native) -> int:
    before = table.count
    row = hash_index.find_or_add(table, key)
    if row == before:
        floats = weights_of(table, row)
        for k in range(table.state_at // 4 - 1, table.stride // 4 - 2):
            floats[k] = 0
        hash_index.initial_weights(table, key, floats, 0, halves_of(table, row))
        for k in range(table.state_size):
            state_of(table, row)[k] = table.state_start
    return row


@inline
def _admit(table: Native, waiting: Native, key: Native, shows: int, clicks: int, force: bool) -> int:
    """The id's row, or ABSENT if it must wait on. A waiting id's one weight is its exact number of occurrences."""
    row = hash_index.find(table, key)
    if row != ABSENT:
        return row
    place = _find_or_start(waiting, key)
    if not force and i64(weights_of(waiting, place)[0]) + shows < table.admit_after:
        weights_of(waiting, place)[0] += shows
        _count(waiting, place, shows, clicks)
        return ABSENT
    row = _find_or_start(table, key)
    show_of(table, row)[0], click_of(table, row)[0] = show_of(waiting, place)[0], click_of(waiting, place)[0]
    for k in range(2 * table.averaged):
        hash_index.past_of(table, row)[k] = hash_index.past_of(waiting, place)[k]
    hash_index.remove(waiting, key)
    return row


@inline
def _count(table: Native, row: int, shows: int, clicks: int) -> None:
    show_of(table, row)[0] += shows
    click_of(table, row)[0] += clicks
    idle_of(table, row)[0] = CHANGED


@inline
def _clicks_at(clicks: Indices, i: int) -> int:
    return int(i64(clicks[u64(i)])) if len(clicks) else 0


@parallel_kernel
def claim(
    t: int,
    seat: int,
    tables: Array,
    which: Ints,
    ids: Ids,
    counts: Indices,
    clicks: Indices,
    bounds: Ints,
    force: bool,
    found: Ints,
) -> None:
    """Find or make the rows of one table that `found` lacks. There must be room.

    Unless by `force`, a frozen table gets none, and ids that aren't yet admitted are only counted.
    """
    table, last = tables[which[t]], bounds[t + 1] - 1
    if table.frozen and not force:
        return
    for i in range(bounds[t], last + 1):
        ahead, key = u64(min(i + AHEAD, last)), ids[u64(i)]
        if found[ahead] == ABSENT:
            prefetch_slot(table, ids[ahead])
        if found[u64(i)] != ABSENT:
            continue
        if table.waiting == ABSENT:
            found[u64(i)] = _find_or_start(table, key)
        else:
            prefetch_slot(tables[table.waiting], ids[ahead])
            shows = 0 if force else i64(counts[u64(i)])
            found[u64(i)] = _admit(table, tables[table.waiting], key, shows, _clicks_at(clicks, i), force)


@parallel_kernel
def update(
    piece: int,
    seat: int,
    lanes: int,
    width: StaticDim,
    tables: Array,
    which: Ints,
    found: Ints,
    counts: Indices,
    clicks: Indices,
    bounds: Ints,
    starts: Ints,
    rates: Floats,
    gradients: Floats,
    places: Indices,
    step: int,
    scratch: Floats,
) -> None:
    """One optimizer step for each row, and its occurrences and any clicks added to its counts.

    Any `places` say which vector of `gradients` is each id's. A float16 row is updated in `scratch[seat]`.
    """
    t, first, last = piece_of(piece, lanes, bounds)
    record = tables[which[t]]
    if record.frozen or first == last:
        return
    table, half, wide = hash_index.snapshot(record, width), record.half, floats_at(i64(scratch[seat].ctypes.data))
    rate, origin = rates[t], starts[t] - table.dim * bounds[t]
    for top in bursts(first, last):
        coming, due = burst(top, first, last)
        for i in coming:
            prefetch_row(table, found[u64(i)])
        for i in due:
            if found[u64(i)] == ABSENT:
                continue
            row, at = found[u64(i)], table.dim * i64(places[u64(i)]) if len(places) else origin + table.dim * i
            prefetch(gradients, at + PREFETCH_FLOATS)
            if half:
                _widen_row(table, row, wide, 0)
                copy_row(wide, table.dim, state_of(record, row), 0, record.state_size)
            apply_rule(table, rate, wide if half else weights_of(table, row), gradients, at)
            if half:
                stream = draw(~hash_index.row_stream(record, id_of(table, row)[0]), step)
                float16.round_row(wide, halves_of(table, row), table.dim, stream)
                copy_row(state_of(record, row), 0, wide, table.dim, record.state_size)
            _count(table, row, i64(counts[u64(i)]), _clicks_at(clicks, i))


@kernel
def overwrite(
    tables: Array, which: Ints, found: Ints, shows: Indices, bounds: Ints, starts: Ints, values: Floats
) -> None:
    """Set the rows' weights and end their idle time. A row that has no shows yet is given its id's `shows`."""
    for t in range(len(which)):
        table = tables[which[t]]
        for i in range(bounds[t], bounds[t + 1]):
            row, at = found[i], starts[t] + table.dim * (i - bounds[t])
            if table.half:
                for k in range(table.dim):
                    halves_of(table, row)[k] = float16.nearest(values[at + k])
            else:
                copy_row(weights_of(table, row), 0, values, at, table.dim)
            if show_of(table, row)[0] == 0:
                show_of(table, row)[0] = shows[i]
            idle_of(table, row)[0] = CHANGED
