"""A table's memory, and how an id finds its row in it.

Rows lie one after another, `stride` bytes apart. A row's values are at its start and its counts at its end:

    [weights | optimizer state | padding | past show, past click | idle word | click | show | id]
     dim       state_size                  2 float64s, only in     uint32      float64s       uint64
     floats    float32s                    a table of averages

The index over the rows is an open-addressing table of 32-bit slots, with 0 for an empty one. A slot's low bits hold the
row's index plus one, and the bits that this doesn't need hold more of the id's hash, so that a probe seldom visits a
wrong row. The id in the row has the last word: no two ids ever collide, and no id is reserved.

Kernels reach any number of tables in one call through `tables`, an array of `TABLE` descriptors. An id is called `key`
here, as `id` is Python's.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, ceil_div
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
from sparseloom.kernels.table.hashing import draw, mix, uniform
from sparseloom.kernels.table.normals import normals

NUM_SETTINGS = 5
"""How many numbers, beside the learning rate, an optimizer can pass to its update rule."""

TABLE = np.dtype(
    [
        ("rows", np.int64),  # The address of row 0.
        ("slots", np.int64),  # The address of the index.
        ("slot_mask", np.int64),  # The number of slots, less one.
        ("num_rows", np.int64),
        ("stride", np.int64),  # Bytes a row.
        ("dim", np.int64),
        ("weight_bytes", np.int64),
        ("state_offset", np.int64),  # Bytes from a row's start to its optimizer state.
        ("state_size", np.int64),  # Floats of optimizer state a row.
        ("stream", np.uint64),  # The key of its random numbers, from the seed and the table's name.
        ("init", np.int32),  # CONSTANT, UNIFORM or NORMAL.
        ("init_shift", np.float32),
        ("init_scale", np.float32),
        ("initial_state", np.float32),  # Every float of a new row's optimizer state.
        ("rule", np.int32),  # The code of the optimizer's update rule.
        ("settings", np.float32, (NUM_SETTINGS,)),  # The rule's own, in the order that it reads them.
        ("admit_after", np.int32),
        ("waiting_table", np.int32),  # The index of the table of ids that wait to be admitted, or ABSENT.
        ("is_float16", np.bool_),
        ("frozen", np.bool_),
        ("averaged", np.bool_),
    ],
    align=True,
)
CONSTANT, UNIFORM, NORMAL = range(3)
ABSENT = -1
AHEAD = 64
"""Ids between asking for a cache line and using it."""

# From its low bits up, a row's idle word has its idle minutes, its fading (see `eviction`), and whether the row has
# changed since the last save.
FADING_SHIFT = 23
MINUTES = (1 << FADING_SHIFT) - 1
CHANGED = 1 << 31
IDLE = CHANGED - 1  # The bits that are saved.

# Bytes from each field to its row's end.
_ID_FROM_END = 8
_SHOW_FROM_END = 16
_CLICK_FROM_END = 24
_IDLE_FROM_END = 28
_PAST_FROM_END = 48


class TableView(NamedTuple):
    """What a hot loop needs of a descriptor. It stays in registers, where the descriptor is reread after each store."""

    rows: int
    slots: int
    slot_mask: int
    stride: int
    dim: int
    rule: int
    settings: Native


@inline
def view_of(descriptor: Native, static_dim: StaticDim) -> TableView:
    settings = descriptor.settings
    return TableView(
        descriptor.rows,
        descriptor.slots,
        descriptor.slot_mask,
        descriptor.stride,
        known_dim(static_dim, descriptor.dim),
        descriptor.rule,
        (settings[0], settings[1], settings[2], settings[3], settings[4]),
    )


def stride_for(value_bytes: int, averaged: bool) -> int:
    """Return the bytes of a whole row, from those of its weights and optimizer state."""
    count_bytes = _PAST_FROM_END if averaged else _IDLE_FROM_END
    size = value_bytes + count_bytes
    unit = 32 if size > 64 else 8  # Wide rows are padded so that no vector straddles two cache lines.
    return ceil_div(size, unit) * unit


@inline
def weights_of(table: Native, row: int) -> Native:
    """Point to a float32 row's weights, which its optimizer state follows."""
    return floats_at(table.rows + row * table.stride)


@inline
def halves_of(table: Native, row: int) -> Native:
    """Point to the bits of a float16 row's weights."""
    return uint16s_at(table.rows + row * table.stride)


@inline
def state_of(table: Native, row: int) -> Native:
    return floats_at(table.rows + row * table.stride + table.state_offset)


@inline
def _end_of(table: Native, row: int) -> Native:
    return table.rows + (row + 1) * table.stride


@inline
def past_of(table: Native, row: int) -> Native:
    """Point to the show and the click as they were after the last ageing."""
    return doubles_at(_end_of(table, row) - _PAST_FROM_END)


@inline
def idle_of(table: Native, row: int) -> Native:
    return uint32s_at(_end_of(table, row) - _IDLE_FROM_END)


@inline
def click_of(table: Native, row: int) -> Native:
    return doubles_at(_end_of(table, row) - _CLICK_FROM_END)


@inline
def show_of(table: Native, row: int) -> Native:
    return doubles_at(_end_of(table, row) - _SHOW_FROM_END)


@inline
def show_bits(table: Native, row: int) -> Native:
    """Return the bits of a row's show. No show is negative, so shows sort as their bits do."""
    return uint64s_at(_end_of(table, row) - _SHOW_FROM_END)[0]


@inline
def id_of(table: Native, row: int) -> Native:
    return uint64s_at(_end_of(table, row) - _ID_FROM_END)


@inline
def bursts(first: int, last: int) -> range:
    """Return the starts to give `burst`, for the ids from `first` to `last`.

    With many prefetches in a row, the processor looks up their pages at the same time.
    """
    return range(first - AHEAD, last, AHEAD)


@inline
def burst(start: int, first: int, last: int) -> tuple[range, range]:
    """Return the ids to prefetch for, and then those to work on."""
    upcoming = range(start + AHEAD, min(start + 2 * AHEAD, last))
    current = range(max(start, first), min(start + AHEAD, last))
    return upcoming, current


@inline
def prefetch_slot(table: Native, key: Native) -> None:
    prefetch_far(uint32s_at(table.slots), i64(mix(key)) & table.slot_mask)


@inline
def prefetch_row(table: Native, row: int) -> None:
    num_floats = table.stride >> 2
    prefetch_far(weights_of(table, row), 0)
    prefetch_far(weights_of(table, row), num_floats - 1)
    k = 16
    while k < min(num_floats - 8, 128):  # The processor's own prefetcher takes over on longer rows.
        prefetch_far(weights_of(table, row), k)
        k += 16


@inline
def _probe(table: Native, hashed: int, slot: int) -> int:
    """Return the first slot from `slot` on that is empty or agrees with the hash."""
    while True:
        group = slot & table.slot_mask & -LANES  # Eight slots are tested at a time, to spare the branches.
        lane = first_candidate(uint32s_at(table.slots), group, slot & (LANES - 1), hashed, table.slot_mask)
        if lane < LANES:
            return int(group + lane)
        slot = group + LANES


@inline
def _row_in(table: Native, slot: int) -> int:
    """Return the row that a slot points to, or ABSENT if it is empty."""
    return int((uint32s_at(table.slots)[slot] & table.slot_mask) - 1)


@inline
def guess(table: Native, key: Native) -> int:
    """Return the first row whose slot matches the id, without touching a row. ABSENT is certain; a row is likely."""
    hashed = i64(mix(key))
    return _row_in(table, _probe(table, hashed, hashed))


@inline
def _slot_for(table: Native, key: Native) -> int:
    """Return the slot that holds the id, or else the empty one where it belongs."""
    hashed = i64(mix(key))
    slot = _probe(table, hashed, hashed)
    while _row_in(table, slot) != ABSENT and id_of(table, _row_in(table, slot))[0] != key:
        slot = _probe(table, hashed, slot + 1)
    return slot


@inline
def _set_slot(table: Native, slot: int, key: Native, row: int) -> None:
    hash_bits = i64(u32(mix(key))) & ~table.slot_mask
    uint32s_at(table.slots)[slot] = hash_bits | (row + 1)


@inline
def find(table: Native, key: Native) -> int:
    """Return the id's row, or ABSENT."""
    return _row_in(table, _slot_for(table, key))


@inline
def find_or_add(table: Native, key: Native) -> int:
    """Return the id's row. A new one has only its id set, and there must be room for it."""
    slot = _slot_for(table, key)
    row = _row_in(table, slot)
    if row == ABSENT:
        row = table.num_rows
        table.num_rows = row + 1
        _set_slot(table, slot, key, row)
        id_of(table, row)[0] = key
    return row


@inline
def move_row(table: Native, target: int, source: int) -> None:
    """Copy one row over another. The index is the caller's to mend."""
    if target != source:
        copy_bytes(table.rows + target * table.stride, table.rows + source * table.stride, table.stride)


@inline
def _empty_slot(table: Native, hole: int) -> None:
    """Empty a slot. A later one moves into the hole if its probe passes there, so that no probe stops short."""
    slots = uint32s_at(table.slots)
    slot = (hole + 1) & table.slot_mask
    while slots[slot] != 0:
        home = i64(mix(id_of(table, _row_in(table, slot))[0]))
        if (slot - home) & table.slot_mask >= (slot - hole) & table.slot_mask:
            slots[hole] = slots[slot]
            hole = slot
        slot = (slot + 1) & table.slot_mask
    slots[hole] = 0


@inline
def remove(table: Native, key: Native) -> None:
    """Take out the id's row, if it has one. The table's last row moves into its place."""
    slot = _slot_for(table, key)
    row = _row_in(table, slot)
    if row == ABSENT:
        return
    _empty_slot(table, slot)
    table.num_rows -= 1
    if row != table.num_rows:
        last_key = id_of(table, table.num_rows)[0]
        _set_slot(table, _slot_for(table, last_key), last_key, row)
        move_row(table, row, table.num_rows)


@inline
def row_stream(table: Native, key: Native) -> Native:
    """Return the key of one row's random numbers."""
    return mix(mix(key) ^ table.stream)


@inline
def initial_weights(table: Native, key: Native, floats: Native, at: int, halves: Native) -> None:
    """Write a new row's weights, which are a function of the table's stream and the id alone.

    They go to `floats[at : at + dim]`. A float16 table's go to `halves[:dim]` instead, unless that is None.
    """
    stream = row_stream(table, key)
    lanes = stack_floats(LANES)
    dim = table.dim
    for k in range(0, dim, LANES):
        weights = broadcast(table.init_shift)
        if table.init == NORMAL:
            weights = weights + table.init_scale * normals(stream, k)
        elif table.init == UNIFORM:
            for lane in range(LANES):
                lanes[lane] = uniform(draw(stream, k + lane))
            weights = weights + table.init_scale * load(lanes, 0, LANES)

        if not table.is_float16:
            save(floats, at + k, dim - k, weights)
            continue
        save(lanes, 0, LANES, weights)
        for lane in range(min(dim - k, LANES)):
            if halves is None:
                floats[u64(at + k + lane)] = float16.widen(float16.nearest(lanes[lane]))
            else:
                halves[k + lane] = float16.nearest(lanes[lane])


@kernel
def reindex(tables: Array, table_index: int, slots_address: int, num_slots: int) -> None:
    """Move a table to a new, empty index, and fill that from the rows. `num_slots` is a power of two."""
    table = tables[table_index]
    table.slots = slots_address
    table.slot_mask = num_slots - 1
    slots = uint32s_at(slots_address)
    for row in range(table.num_rows):
        prefetch_slot(table, id_of(table, min(row + AHEAD, table.num_rows - 1))[0])
        key = id_of(table, row)[0]
        slot = i64(mix(key)) & table.slot_mask
        while slots[slot] != 0:
            slot = (slot + 1) & table.slot_mask
        _set_slot(table, slot, key, row)
