"""Pooling straight from this process's tables, which spares the copy of the rows that `rows.gather` makes.

The arguments are those of `rows` and `pool`, and so are the bits. The tables hold whole cache lines of float32.
"""

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.kernels.embedding.packed_rows import piece_of
from sparseloom.kernels.embedding.pool import BagIndex, add_entry, cell_of, clear_bags, first_entry
from sparseloom.kernels.jit import i64, u64
from sparseloom.kernels.memory import STREAMING_FLOATS
from sparseloom.kernels.simd import copy_row, floats_at, stream_row
from sparseloom.kernels.static_dims import StaticDim
from sparseloom.kernels.table import hash_index
from sparseloom.kernels.table.gather_update import guess_rows, read_absent
from sparseloom.kernels.table.hash_index import ABSENT, burst, bursts, id_of, prefetch_row, weights_of
from sparseloom.kernels.work_queue import parallel_kernel


@parallel_kernel
def guess(
    piece: int, seat: int, lanes: int, tables: Array, which: Ints, ids: Ids, bounds: Ints, found: Ints, absent: Ints
) -> None:
    t, first, last = piece_of(piece, lanes, bounds)
    absent[piece] = guess_rows(hash_index.snapshot(tables[which[t]], None), ids, first, last, found)


@parallel_kernel
def pool(
    piece: int,
    seat: int,
    lanes: int,
    tables: Array,
    which: Ints,
    ids: Ids,
    bounds: Ints,
    found: Ints,
    absent: Ints,
    width: StaticDim,
    grid: BagIndex,
    weights: Floats | None,
    single: bool,
    train: bool,
    scratch: Floats,
    pooled: Floats,
) -> None:
    """A piece is a range of one table's bags. It puts right the guesses that it finds wrong.

    Two threads may both do that, with the same row, and then `absent` counts too many, which does no harm.
    """
    (t, lane), (height, pitch) = divmod(piece, lanes), pooled.shape
    low, high, record = height * lane // lanes, height * (lane + 1) // lanes, tables[which[t]]
    table, spare, origin = hash_index.snapshot(record, width), floats_at(i64(scratch[seat].ctypes.data)), bounds[t]
    first, last, dim = first_entry(grid, t, low), first_entry(grid, t, high), table.dim
    if not single:
        clear_bags(grid, t, dim, high - low, pooled[low:])
    for top in bursts(first, last):
        coming, due = burst(top, first, last)
        for e in coming:
            prefetch_row(table, found[u64(origin + grid.numbers[u64(e)])])
        for e in due:
            i, to = u64(origin + grid.numbers[u64(e)]), cell_of(grid, pitch, e)
            row = found[i]
            if row != ABSENT and id_of(table, row)[0] != ids[i]:
                row = found[i] = hash_index.find(table, ids[i])
                absent[piece] += row == ABSENT
            source = weights_of(table, row)
            if row == ABSENT:
                source = spare
                read_absent(record, ids[i], train, spare, 0)
            if not single:
                add_entry(pooled, to, source, 0, dim, weights, e)
            elif height * pitch >= STREAMING_FLOATS:
                stream_row(pooled, to, source, 0, dim)
            else:
                copy_row(pooled, to, source, 0, dim)
