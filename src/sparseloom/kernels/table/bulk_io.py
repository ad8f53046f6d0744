"""Whole tables in and out, for checkpoints and fingerprints.

A kernel works on `tables[table_index]`, a `hash_index.TABLE` descriptor. `read_rows` and `write_rows` take the columns
of some rows, each flattened:

    ids      [rows]                uint64
    counts   [rows, 2 or 4]        float64: show and click, and in a table of averages their past values
    idle     [rows]                uint32: the idle words
    weights  [rows, weight bytes]  uint8
    state    [rows, state bytes]   uint8
"""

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
def _range_of(key: Native, num_ranges: int) -> int:
    """Return which of some equal hash ranges holds the id. This takes the hash's high bits; an index uses the low."""
    high_bits = mix(key) >> u64(32)
    return int(i64((high_bits * u64(num_ranges)) >> u64(32)))


@kernel
def find_ranges(ids: Ids, num_ranges: int, ranges: Array) -> None:
    """Write each id's hash range to `ranges` [ids]."""
    for i in range(len(ids)):
        ranges[i] = _range_of(ids[i], num_ranges)


@kernel
def mix_ids(ids: Ids, hashes: Ids) -> None:
    """Write each id's hash to `hashes` [ids], which may be the same array."""
    for i in range(len(ids)):
        hashes[i] = mix(ids[i])


@kernel
def list_ids(tables: Array, table_index: int, ids: Ids) -> None:
    """Write each row's id to `ids` [rows]."""
    for row in range(len(ids)):
        ids[row] = id_of(tables[table_index], row)[0]


@kernel
def find_rows(tables: Array, table_index: int, ids: Ids, row_indices: Ints) -> None:
    """Write each id's row, or ABSENT, to `row_indices` [ids]."""
    table = tables[table_index]
    for i in range(len(ids)):
        prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        row_indices[i] = find(table, ids[i])


@kernel
def label_rows(
    tables: Array, table_index: int, num_ranges: int, changed_only: bool, labels: Indices, label_counts: Ints
) -> None:
    """Label each row with its hash range, or with `num_ranges` if it is left out. This clears CHANGED.

    `labels` is [rows], and `label_counts` is [num_ranges + 1] and starts as zeros.
    """
    table = tables[table_index]
    for row in range(table.num_rows):
        prefetch_row(table, row + AHEAD)
        idle = idle_of(table, row)
        changed = idle[0] & CHANGED
        if changed or not changed_only:
            labels[row] = _range_of(id_of(table, row)[0], num_ranges)
        else:
            labels[row] = num_ranges
        label_counts[labels[row]] += 1
        if changed:
            idle[0] &= IDLE


@kernel
def sort_by_label(labels: Indices, cursors: Ints, row_indices: Indices) -> None:
    """Put the rows with label n into `row_indices` from `cursors[n]` on. A label without a cursor is left out."""
    for row in range(len(labels)):
        label = labels[row]
        if label < len(cursors):
            row_indices[cursors[label]] = row
            cursors[label] += 1


@kernel
def read_rows(
    tables: Array,
    table_index: int,
    row_indices: Indices,
    ids: Ids,
    counts: Array,
    idle: Indices,
    weights: Array,
    state: Array,
) -> None:
    """Copy some whole rows into their columns."""
    table = tables[table_index]
    weight_bytes = table.weight_bytes
    state_bytes = 4 * table.state_size
    counts_per_row = 4 if table.averaged else 2
    for i in range(len(row_indices)):
        prefetch_row(table, i64(row_indices[min(i + AHEAD, len(row_indices) - 1)]))
        row = i64(row_indices[i])
        ids[i] = id_of(table, row)[0]
        idle[i] = idle_of(table, row)[0] & IDLE
        counts[i * counts_per_row] = show_of(table, row)[0]
        counts[i * counts_per_row + 1] = click_of(table, row)[0]
        for k in range(counts_per_row - 2):
            counts[i * counts_per_row + 2 + k] = past_of(table, row)[k]

        address = table.rows + row * table.stride
        copy_bytes(i64(weights.ctypes.data) + i * weight_bytes, address, weight_bytes)
        copy_bytes(i64(state.ctypes.data) + i * state_bytes, address + table.state_offset, state_bytes)


@kernel
def write_rows(
    tables: Array, table_index: int, mark: int, ids: Ids, counts: Array, idle: Indices, weights: Array, state: Array
) -> None:
    """Add whole rows, replacing any with the same id. There must be room. `mark` is CHANGED or 0."""
    table = tables[table_index]
    weight_bytes = table.weight_bytes
    state_bytes = 4 * table.state_size
    counts_per_row = 4 if table.averaged else 2
    for i in range(len(ids)):
        prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        row = find_or_add(table, ids[i])
        show_of(table, row)[0] = counts[i * counts_per_row]
        click_of(table, row)[0] = counts[i * counts_per_row + 1]
        for k in range(counts_per_row - 2):
            past_of(table, row)[k] = counts[i * counts_per_row + 2 + k]
        idle_of(table, row)[0] = idle[i] | mark

        address = table.rows + row * table.stride
        uint32s_at(address + table.state_offset)[-1] = 0  # An odd number of float16s leaves a gap, which is digested.
        copy_bytes(address, i64(weights.ctypes.data) + i * weight_bytes, weight_bytes)
        copy_bytes(address + table.state_offset, i64(state.ctypes.data) + i * state_bytes, state_bytes)


@inline
def _hash_row(table: Native, row: int, id_hash: Native, num_words: int) -> Native:
    """Hash a row's counts and the `num_words` 32-bit words of its weights and state. This is in the stored format."""
    address = table.rows + row * table.stride
    end = uint64s_at(address + table.stride)
    click_bits = end[-3]
    idle = u64(idle_of(table, row)[0] & IDLE)
    hashed = mix(id_hash ^ show_bits(table, row)) + mix(mix(id_hash ^ click_bits) + idle)
    if table.averaged:
        past_show_bits = end[-6]
        past_click_bits = end[-5]
        hashed += mix(mix(~id_hash ^ past_show_bits) + past_click_bits)

    for k in range(num_words // 2):
        hashed += mix((id_hash + u64(k + 1) * GOLDEN) ^ uint64s_at(address)[k])
    if num_words & 1:
        hashed += mix((id_hash - GOLDEN) ^ u64(uint32s_at(address)[num_words - 1]))
    return hashed


@parallel_kernel
def digest(task: int, thread_id: int, tables: Array, table_index: int, sums: Ids) -> None:
    """Add up the rows' hashes in two ways. In a sum, neither their order nor their division among shards shows.

    `sums` is [tasks, 2 + SHOW_BINS] and starts as zeros. A task writes its two sums, and then how many of its rows have
    a show below 1, 2, 4 and so on.
    """
    table = tables[table_index]
    num_tasks = len(sums)
    num_words = table.state_offset // 4 + table.state_size
    first_sum = u64(0)
    second_sum = u64(0)
    for row in range(table.num_rows * task // num_tasks, table.num_rows * (task + 1) // num_tasks):
        prefetch_row(table, row + AHEAD)
        id_hash = mix(id_of(table, row)[0])
        hashed = _hash_row(table, row, id_hash, num_words)
        first_sum += mix(hashed)
        second_sum += mix(hashed ^ id_hash)

        exponent = i64(show_bits(table, row) >> u64(52)) - 1022  # Of the float64: 1 for a show from 1 to 2.
        sums[task, 2 + min(max(exponent, 0), SHOW_BINS - 1)] += u64(1)
    sums[task, 0] = first_sum
    sums[task, 1] = second_sum
