"""Pooling straight from this process's tables, which spares the copy of the rows that `gather_update.gather` makes.

The arrays are those of `gather_update` and `pool`, and so are the bits. The tables hold whole cache lines of float32.
"""

from typing import NamedTuple

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.kernels.embedding.packed_rows import task_range
from sparseloom.kernels.embedding.pool import BagIndex, add_weighted_row, clear_bags, first_occurrence, pooled_offset
from sparseloom.kernels.jit import i64, u64
from sparseloom.kernels.memory import STREAMING_FLOATS
from sparseloom.kernels.simd import copy_row, floats_at, stream_row
from sparseloom.kernels.static_dims import StaticDim
from sparseloom.kernels.table import hash_index
from sparseloom.kernels.table.gather_update import guess_rows, read_absent
from sparseloom.kernels.table.hash_index import ABSENT, burst, bursts, id_of, prefetch_row, weights_of
from sparseloom.kernels.work_queue import parallel_kernel


class RowSearch(NamedTuple):
    """The distinct ids of some tables, and what is known of their rows. `guess` fills that in, and `pool` mends it."""

    tables: Array
    table_indices: Ints
    ids: Ids
    id_offsets: Ints
    tasks_per_table: int
    row_indices: Ints  # [distinct ids]
    num_absent: Ints  # [tasks]


@parallel_kernel
def guess(task: int, thread_id: int, search: RowSearch) -> None:
    """Guess each id's row from the index alone. A task is a range of one table's distinct ids."""
    t, first, last = task_range(task, search.tasks_per_table, search.id_offsets)
    table = hash_index.view_of(search.tables[search.table_indices[t]], None)
    search.num_absent[task] = guess_rows(table, search.ids, first, last, search.row_indices)


@parallel_kernel
def pool(
    task: int,
    thread_id: int,
    search: RowSearch,
    static_dim: StaticDim,
    bags: BagIndex,
    weights: Floats | None,
    one_hot: bool,
    train: bool,
    scratch: Floats,
    pooled: Floats,
) -> None:
    """Fill `pooled`. A task is one table's bags in a range of examples. `scratch` [threads, dim or more] holds a row.

    It puts right the guesses that it finds wrong. Two threads may both do that, with the same row, and then
    `num_absent` counts too many, which does no harm.
    """
    t, part = divmod(task, search.tasks_per_table)
    num_examples, row_stride = pooled.shape
    first_example = num_examples * part // search.tasks_per_table
    last_example = num_examples * (part + 1) // search.tasks_per_table
    first = first_occurrence(bags, t, first_example)
    last = first_occurrence(bags, t, last_example)

    ids = search.ids
    row_indices = search.row_indices
    first_id = search.id_offsets[t]
    descriptor = search.tables[search.table_indices[t]]
    table = hash_index.view_of(descriptor, static_dim)
    absent_row = floats_at(i64(scratch[thread_id].ctypes.data))
    if not one_hot:
        clear_bags(bags, t, table.dim, last_example - first_example, pooled[first_example:])

    for start in bursts(first, last):
        upcoming, current = burst(start, first, last)
        for occurrence in upcoming:
            prefetch_row(table, row_indices[u64(first_id + bags.inverse_indices[u64(occurrence)])])
        for occurrence in current:
            i = u64(first_id + bags.inverse_indices[u64(occurrence)])
            to = pooled_offset(bags, row_stride, occurrence)
            row = row_indices[i]
            if row != ABSENT and id_of(table, row)[0] != ids[i]:
                row = hash_index.find(table, ids[i])
                row_indices[i] = row
                search.num_absent[task] += row == ABSENT

            source = weights_of(table, row)
            if row == ABSENT:
                source = absent_row
                read_absent(descriptor, ids[i], train, absent_row, 0)

            if not one_hot:
                add_weighted_row(pooled, to, source, 0, table.dim, weights, occurrence)
            elif num_examples * row_stride >= STREAMING_FLOATS:
                stream_row(pooled, to, source, 0, table.dim)
            else:
                copy_row(pooled, to, source, 0, table.dim)
