"""Whole tables in and out, for checkpoints and fingerprints."""

from sparseloom.kernels.hashing import GOLDEN, mix
from sparseloom.kernels.index import AHEAD, find_or_add, id_of, prefetch_row, prefetch_slot, show_of, weights_of
from sparseloom.kernels.jit import Array, Floats, Ids, Indices, Ints, Native, i64, inline, kernel, u64
from sparseloom.kernels.pool import copy_row
from sparseloom.kernels.simd import uint32s_at, uint64s_at


@inline
def _range_of(key: Native, ranges: int) -> int:
    """Which of `ranges` equal hash ranges holds the id. These are the hash's high bits; an index uses the low ones."""
    return int(i64(((mix(key) >> u64(32)) * u64(ranges)) >> u64(32)))


@kernel
def find_ranges(ids: Ids, ranges: int, numbers: Array) -> None:
    for i in range(len(ids)):
        numbers[i] = _range_of(ids[i], ranges)


@kernel
def sort_by_range(tables: Array, number: int, bounds: Ints, order: Indices) -> None:
    """Put the numbers of the rows in hash range r into `order[bounds[r] : bounds[r + 1]]`. `bounds` starts as zeros."""
    table, ranges = tables[number], len(bounds) - 1
    for row in range(table.count):
        bounds[_range_of(id_of(table, row)[0], ranges)] += 1
    for r in range(ranges):
        bounds[r + 1] += bounds[r]
    for row in range(table.count - 1, -1, -1):
        r = _range_of(id_of(table, row)[0], ranges)
        bounds[r] -= 1
        order[bounds[r]] = row


@kernel
def read_rows(
    tables: Array, number: int, rows: Indices, ids: Ids, shows: Array, weights: Floats, state: Floats
) -> None:
    table = tables[number]
    for i in range(len(rows)):
        prefetch_row(table, i64(rows[min(i + AHEAD, len(rows) - 1)]))
        row = i64(rows[i])
        ids[i], shows[i] = id_of(table, row)[0], show_of(table, row)[0]
        copy_row(weights, i * table.dim, weights_of(table, row), 0, table.dim)
        copy_row(state, i * table.state_size, weights_of(table, row), table.dim, table.state_size)


@kernel
def write_rows(tables: Array, number: int, ids: Ids, shows: Array, weights: Floats, state: Floats) -> None:
    """Add whole rows, replacing any with the same id. There must be room."""
    table = tables[number]
    for i in range(len(ids)):
        prefetch_slot(table, ids[min(i + AHEAD, len(ids) - 1)])
        row = find_or_add(table, ids[i])
        show_of(table, row)[0] = shows[i]
        copy_row(weights_of(table, row), 0, weights, i * table.dim, table.dim)
        copy_row(weights_of(table, row), table.dim, state, i * table.state_size, table.state_size)


@kernel
def digest(tables: Array, number: int, sums: Ids) -> None:
    """Two 64-bit sums of row hashes. Sums, so that neither the rows' order nor their division among shards shows."""
    table = tables[number]
    first, second = u64(0), u64(0)
    for row in range(table.count):
        start = table.rows + row * table.stride
        bits, show = uint32s_at(start), uint64s_at(start + table.stride - 16)[0]
        key = mix(id_of(table, row)[0])
        hashed = mix(key ^ show)
        for k in range(table.dim + table.state_size):
            hashed += mix((key + u64(k + 1) * GOLDEN) ^ u64(bits[k]))
        first += mix(hashed)
        second += mix(hashed ^ key)
    sums[0], sums[1] = first, second
