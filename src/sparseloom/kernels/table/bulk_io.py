"""Whole tables in and out, for checkpoints and fingerprints."""

from sparseloom.arrays import Array, Ids, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.simd import copy_bytes, uint32s_at, uint64s_at
from sparseloom.kernels.table.hash_index import (
    AHEAD,
    CHANGED,
    IDLE,
    click_of,
    find,
    find_or_add,
    id_of,
    idle_of,
    past_of,
    prefetch_row,
    prefetch_slot,
    show_bits,
    show_of,
)
from sparseloom.kernels.table.hashing import GOLDEN, mix
from sparseloom.kernels.work_queue import parallel_kernel

SHOW_BINS = 64


@inline
def _range_of(key: Native, ranges: int) -> int:
    """Which of `ranges` equal hash ranges holds the id. These are the hash's high bits; an index uses the low ones."""
    return int(i64(((mix(key) >> u64(32)) * u64(ranges)) >> u64(32)))


@kernel
def find_ranges(ids: Ids, ranges: int, numbers: Array) -> None:
    for i in range(len(ids)):
        numbers[i] = _range_of(ids[i], ranges)


@kernel
def mix_ids(ids: Ids, hashes: Ids) -> None:
    for i in range(len(ids)):
        hashes[i] = mix(ids[i])


@kernel
def list_ids(tables: Array, number: int, ids: Ids) -> None:
    for row in range(len(ids)):
        ids[row] = id_of(tables[number], row)[0]


@kernel
def find_rows(tables: Array, number: int, ids: Ids, rows: Ints) -> None:
    table = tables[number]
    for i in range(len(ids)):
        prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        rows[i] = find(table, ids[i])


@kernel
def label_rows(tables: Array, number: int, ranges: int, changed_only: bool, labels: Indices, sizes: Ints) -> None:
    """Give each row its hash range, or `ranges` if it is left out, and count them. This clears CHANGED."""
    table = tables[number]
    for row in range(table.count):
        prefetch_row(table, row + AHEAD)
        idle = idle_of(table, row)
        labels[row] = _range_of(id_of(table, row)[0], ranges) if idle[0] & CHANGED or not changed_only else ranges
        sizes[labels[row]] += 1
        if idle[0] & CHANGED:
            idle[0] &= IDLE


@kernel
def sort_by_label(labels: Indices, cursors: Ints, order: Indices) -> None:
    """Put the numbers of the rows with label n into `order` from `cursors[n]` on, for the labels that have a cursor."""
    for row in range(len(labels)):
        if labels[row] < len(cursors):
            order[cursors[labels[row]]] = row
            cursors[labels[row]] += 1


@kernel
def read_rows(
    tables: Array, number: int, rows: Indices, ids: Ids, counts: Array, idle: Indices, weights: Array, state: Array
) -> None:
    """`weights` and `state` are bytes."""
    table = tables[number]
    size, state_size, width = table.weight_bytes, 4 * table.state_size, 2 + 2 * table.averaged
    for i in range(len(rows)):
        prefetch_row(table, i64(rows[min(i + AHEAD, len(rows) - 1)]))
        row = i64(rows[i])
        ids[i], idle[i] = id_of(table, row)[0], idle_of(table, row)[0] & IDLE
        counts[i * width], counts[i * width + 1] = show_of(table, row)[0], click_of(table, row)[0]
        for k in range(width - 2):
            counts[i * width + 2 + k] = past_of(table, row)[k]
        start = table.rows + row * table.stride
        copy_bytes(i64(weights.ctypes.data) + i * size, start, size)
        copy_bytes(i64(state.ctypes.data) + i * state_size, start + table.state_at, state_size)


@kernel
def write_rows(
    tables: Array, number: int, mark: int, ids: Ids, counts: Array, idle: Indices, weights: Array, state: Array
) -> None:
    """Add whole rows, replacing any with the same id. There must be room. `mark` is CHANGED or 0."""
    table = tables[number]
    size, state_size, width = table.weight_bytes, 4 * table.state_size, 2 + 2 * table.averaged
    for i in range(len(ids)):
        prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        row = find_or_add(table, ids[i])
        show_of(table, row)[0], click_of(table, row)[0] = counts[i * width], counts[i * width + 1]
        for k in range(width - 2):
            past_of(table, row)[k] = counts[i * width + 2 + k]
        idle_of(table, row)[0] = idle[i] | mark
        start = table.rows + row * table.stride
        uint32s_at(start + table.state_at)[-1] = 0  # An odd number of halves leaves a gap, which the digest reads.
        copy_bytes(start, i64(weights.ctypes.data) + i * size, size)
        copy_bytes(start + table.state_at, i64(state.ctypes.data) + i * state_size, state_size)


@parallel_kernel
def digest(part: int, seat: int, tables: Array, number: int, sums: Ids) -> None:
    """Two 64-bit sums of row hashes. Sums, so that neither the rows' order nor their division among shards shows.

    They go to `sums[part]`, followed by the number of rows with a show below 1, 2, 4 and so on.
    """
    table = tables[number]
    first, second, size = u64(0), u64(0), table.state_at // 4 + table.state_size
    for row in range(table.count * part // len(sums), table.count * (part + 1) // len(sums)):
        prefetch_row(table, row + AHEAD)
        start, show = table.rows + row * table.stride, show_bits(table, row)
        key, tail = mix(id_of(table, row)[0]), uint64s_at(start + table.stride)
        hashed = mix(key ^ show) + mix(mix(key ^ tail[-3]) + u64(idle_of(table, row)[0] & IDLE))
        if table.averaged:
            hashed += mix(mix(~key ^ tail[-6]) + tail[-5])
        for k in range(size // 2):
            hashed += mix((key + u64(k + 1) * GOLDEN) ^ uint64s_at(start)[k])
        if size & 1:
            hashed += mix((key - GOLDEN) ^ u64(uint32s_at(start)[size - 1]))
        first += mix(hashed)
        second += mix(hashed ^ key)
        sums[part, 2 + min(max(i64(show >> u64(52)) - 1022, 0), SHOW_BINS - 1)] += u64(1)
    sums[part, 0], sums[part, 1] = first, second
