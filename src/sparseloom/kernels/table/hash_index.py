"""A table's memory, and how an id finds its row in it.

Rows lie one after another, each `[weights, optimizer state, padding, idle time, click, show, id]`; a table of moving
averages has the two counts' past values before the idle time. The index over the rows is an open-addressing table of
32-bit slots, with 0 for an empty one. A slot's low bits hold the row's number plus one, and the bits that the number
doesn't need hold more of the id's hash, so that a probe seldom visits a wrong row. The id in the row has the last word:
no two ids ever collide, and no id is reserved.

Kernels reach any number of tables in one call through an array of `TABLE` records.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import Native, i64, inline, kernel, u32, u64
from sparseloom.kernels.simd import (
    LANES,
    broadcast,
    copy_bytes,
    doubles_at,
    first_candidate,
    floats_at,
    load,
    prefetch_far,
    save,
    stack_floats,
    uint16s_at,
    uint32s_at,
    uint64s_at,
)
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.table import float16
from sparseloom.kernels.table.hashing import AT_ONCE, draw, mix, normals, uniform

TABLE = np.dtype(
    [
        ("rows", np.int64),  # The address of row 0.
        ("slots", np.int64),  # The address of the index.
        ("mask", np.int64),  # The number of slots, less one.
        ("count", np.int64),
        ("stride", np.int64),  # Bytes a row.
        ("dim", np.int64),
        ("weight_bytes", np.int64),
        ("state_at", np.int64),  # Bytes from a row's start.
        ("state_size", np.int64),  # Floats of optimizer state a row.
        ("stream", np.uint64),  # From the seed and the table's name.
        ("init", np.int32),
        ("init_shift", np.float32),
        ("init_scale", np.float32),
        ("state_start", np.float32),
        ("rule", np.int32),
        ("settings", np.float32, (5,)),  # The rule's own, in the order that it reads them.
        ("admit_after", np.int32),
        ("waiting", np.int32),  # The table of ids that wait to be admitted, or ABSENT.
        ("half", np.bool_),
        ("frozen", np.bool_),
        ("averaged", np.bool_),
    ],
    align=True,
)
CONSTANT, UNIFORM, NORMAL = range(3)
ABSENT = -1
# A row's idle word has its idle minutes, then its fading (see `life`), and last whether it has changed since a save.
FADING_SHIFT = 23
MINUTES = (1 << FADING_SHIFT) - 1
CHANGED = 1 << 31
IDLE = CHANGED - 1  # The bits that are saved.
AHEAD = 64  # Ids between asking for a cache line and using it.


class TableView(NamedTuple):
    """What a hot loop needs of a record. Held in registers, where the record would be read again after each store."""

    rows: int
    slots: int
    mask: int
    stride: int
    dim: int
    rule: int
    settings: Native


@inline
def snapshot(record: Native, width: StaticDim) -> TableView:
    each = record.settings
    settings = (each[0], each[1], each[2], each[3], each[4])
    return TableView(
        record.rows, record.slots, record.mask, record.stride, known_dim(width, record.dim), record.rule, settings
    )


def stride_for(values: int, averaged: bool) -> int:
    """Bytes a row, from those of its values. Wide rows are padded so that no vector straddles two cache lines."""
    size = values + (48 if averaged else 28)
    unit = 32 if size > 64 else 8
    return -(-size // unit) * unit


@inline
def weights_of(table: Native, row: int) -> Native:
    """The row's weights, followed by its optimizer state."""
    return floats_at(table.rows + row * table.stride)


@inline
def halves_of(table: Native, row: int) -> Native:
    return uint16s_at(table.rows + row * table.stride)


@inline
def state_of(table: Native, row: int) -> Native:
    return floats_at(table.rows + row * table.stride + table.state_at)


@inline
def past_of(table: Native, row: int) -> Native:
    """The show and the click as they were after the last ageing."""
    return doubles_at(table.rows + (row + 1) * table.stride - 48)


@inline
def idle_of(table: Native, row: int) -> Native:
    return uint32s_at(table.rows + (row + 1) * table.stride - 28)


@inline
def click_of(table: Native, row: int) -> Native:
    return doubles_at(table.rows + (row + 1) * table.stride - 24)


@inline
def show_bits(table: Native, row: int) -> Native:
    return uint64s_at(table.rows + (row + 1) * table.stride - 16)[0]


@inline
def show_of(table: Native, row: int) -> Native:
    return doubles_at(table.rows + (row + 1) * table.stride - 16)


@inline
def id_of(table: Native, row: int) -> Native:
    return uint64s_at(table.rows + (row + 1) * table.stride - 8)


@inline
def bursts(first: int, last: int) -> range:
    """The tops for `burst`. With many prefetches in a row, the processor looks up their pages at the same time."""
    return range(first - AHEAD, last, AHEAD)


@inline
def burst(top: int, first: int, last: int) -> tuple[range, range]:
    """The ids to prefetch for, and then those to work on."""
    return range(top + AHEAD, min(top + 2 * AHEAD, last)), range(max(top, first), min(top + AHEAD, last))


@inline
def prefetch_slot(table: Native, key: Native) -> None:
    prefetch_far(uint32s_at(table.slots), i64(mix(key)) & table.mask)


@inline
def prefetch_row(table: Native, row: int) -> None:
    floats = table.stride >> 2
    prefetch_far(weights_of(table, row), 0)
    prefetch_far(weights_of(table, row), floats - 1)
    k = 16
    while k < min(floats - 8, 128):  # The processor's own prefetcher takes over on longer rows.
        prefetch_far(weights_of(table, row), k)
        k += 16


@inline
def _probe(table: Native, hashed: int, at: int) -> int:
    """The first slot from `at` on that is empty or agrees with the hash. Eight at a time, to spare the branches."""
    while True:
        group = at & table.mask & -LANES
        lane = first_candidate(uint32s_at(table.slots), group, at & (LANES - 1), hashed, table.mask)
        if lane < LANES:
            return int(group + lane)
        at = group + LANES


@inline
def _row_in(table: Native, slot: int) -> int:
    return int((uint32s_at(table.slots)[slot] & table.mask) - 1)


@inline
def guess(table: Native, key: Native) -> int:
    """The first row whose slot matches the id, without touching any row. ABSENT is certain; a row is very likely."""
    hashed = i64(mix(key))
    return _row_in(table, _probe(table, hashed, hashed))


@inline
def _slot_for(table: Native, key: Native) -> int:
    """The slot that holds the id, or else the empty one where it belongs."""
    hashed = i64(mix(key))
    slot = _probe(table, hashed, hashed)
    while _row_in(table, slot) != ABSENT and id_of(table, _row_in(table, slot))[0] != key:
        slot = _probe(table, hashed, slot + 1)
    return slot


@inline
def _point(table: Native, slot: int, key: Native, row: int) -> None:
    uint32s_at(table.slots)[slot] = (i64(u32(mix(key))) & ~table.mask) | (row + 1)


@inline
def find(table: Native, key: Native) -> int:
    return _row_in(table, _slot_for(table, key))


@inline
def find_or_add(table: Native, key: Native) -> int:
    """The id's row. A new one has only its id set, and there must be room for it."""
    slot = _slot_for(table, key)
    row = _row_in(table, slot)
    if row == ABSENT:
        row = table.count
        table.count = row + 1
        _point(table, slot, key, row)
        id_of(table, row)[0] = key
    return row


@inline
def move_row(table: Native, to: int, row: int) -> None:
    if to != row:
        copy_bytes(table.rows + to * table.stride, table.rows + row * table.stride, table.stride)


@inline
def remove(table: Native, key: Native) -> None:
    """Take out the id's row, if it has one. The last row takes its number."""
    hole, slots = _slot_for(table, key), uint32s_at(table.slots)
    row = _row_in(table, hole)
    if row == ABSENT:
        return
    at = (hole + 1) & table.mask
    while slots[at] != 0:  # A slot moves into the hole if its probe passes there, so no probe stops short.
        home = i64(mix(id_of(table, _row_in(table, at))[0]))
        if (at - home) & table.mask >= (at - hole) & table.mask:
            slots[hole], hole = slots[at], at
        at = (at + 1) & table.mask
    slots[hole] = 0
    table.count -= 1
    if row != table.count:
        last = id_of(table, table.count)[0]
        _point(table, _slot_for(table, last), last, row)
        move_row(table, row, table.count)


@inline
def row_stream(table: Native, key: Native) -> Native:
    return mix(mix(key) ^ table.stream)


@inline
def initial_weights(table: Native, key: Native, out: Native, at: int, packed: Native) -> None:
    """A new row's weights: a function of the table's stream and the id alone.

    They go to `out[at:]`, but a float16 table's go to `packed` if there is one.
    """
    stream, drawn, shift, scale = row_stream(table, key), stack_floats(AT_ONCE), table.init_shift, table.init_scale
    for first in range(0, table.dim, AT_ONCE):
        count = min(AT_ONCE, table.dim - first)
        if table.init == NORMAL:
            normals(stream, first, count, drawn)
        for k in range(count * (table.init == UNIFORM)):
            drawn[k] = uniform(draw(stream, first + k))
        for k in range(0, count, LANES):
            value = broadcast(shift) if table.init == CONSTANT else shift + scale * load(drawn, k, count - k)
            if table.half:
                save(drawn, k, LANES, value)
            else:
                save(out, at + first + k, count - k, value)
        for k in range(count * table.half):
            if packed is None:
                out[u64(at + first + k)] = float16.widen(float16.nearest(drawn[k]))
            else:
                packed[first + k] = float16.nearest(drawn[k])


@kernel
def reindex(tables: Array, number: int, address: int, size: int) -> None:
    """Move to a new, empty index of `size` slots, and fill it from the rows."""
    table = tables[number]
    table.slots, table.mask = address, size - 1
    slots = uint32s_at(address)
    for row in range(table.count):
        prefetch_slot(table, id_of(table, min(row + AHEAD, table.count - 1))[0])
        key = id_of(table, row)[0]
        at = i64(mix(key)) & table.mask
        while slots[at] != 0:
            at = (at + 1) & table.mask
        _point(table, at, key, row)
