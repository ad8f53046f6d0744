"""Pooling straight from this process's tables, which spares the copy of the rows that `gather_update.gather` makes.

The arrays are those of `gather_update` and `pool`, and so are the bits. The tables hold whole cache lines of float32.
"""

from typing import NamedTuple

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.kernels.embedding.packed_rows import task_range
from sparseloom.kernels.embedding.pool import BagIndex, add_weighted_row, clear_bags, first_occurrence, pooled_offset
from sparseloom.kernels.jit import Native, i64, inline, u64
from sparseloom.kernels.memory import STREAMING_FLOATS
from sparseloom.kernels.simd import copy_row, floats_at, prefetch_far, stack_words, stream_row
from sparseloom.kernels.static_dims import StaticDim
from sparseloom.kernels.table import hash_index
from sparseloom.kernels.table.gather_update import guess_rows, list_absent, read_absent
from sparseloom.kernels.table.hash_index import ABSENT, id_of, prefetch_row, weights_of
from sparseloom.kernels.work_queue import atomic_add, parallel_kernel

_BLOCK = 128  # Occurrences whose rows are fetched together.
_UNCONFIRMED = 0


class RowSearch(NamedTuple):
    """The distinct ids of some tables, and what is known of their rows. `guess` fills that in, and `pool` mends it."""

    tables: Array
    table_indices: Ints
    ids: Ids
    id_offsets: Ints
    tasks_per_table: int
    row_indices: Ints  # [distinct ids]
    num_absent: Ints  # [tasks]
    train: bool
    value_offsets: Ints
    absent_rows: Floats  # The ids' flat array. Only the rows of those that are absent are written.
    addresses: Ints  # [distinct ids]: where each one's weights are, or _UNCONFIRMED while its row is a guess.


@inline
def _read_absent(search: RowSearch, t: int, i: int) -> int:
    """Write what id i of table t reads without a row, and return its address."""
    descriptor = search.tables[search.table_indices[t]]
    at = search.value_offsets[t] + descriptor.dim * (i - search.id_offsets[t])
    read_absent(descriptor, search.ids[u64(i)], search.train, search.absent_rows, at)
    return int(i64(search.absent_rows.ctypes.data) + 4 * at)


@parallel_kernel
def guess(task: int, thread_id: int, search: RowSearch) -> None:
    """Guess each id's row from the index alone, and write what those without one read. A task is a range of ids."""
    t, first, last = task_range(task, search.tasks_per_table, search.id_offsets)
    table = hash_index.view_of(search.tables[search.table_indices[t]], None)
    search.num_absent[task] = guess_rows(table, search.ids, first, last, search.row_indices)
    for i in range(first, last):
        search.addresses[u64(i)] = _UNCONFIRMED
    if search.num_absent[task]:
        absent = stack_words(_BLOCK)
        for start in range(first, last, _BLOCK):
            for n in range(list_absent(search.row_indices, start, min(start + _BLOCK, last), absent)):
                i = start + absent[n]
                search.addresses[u64(i)] = _read_absent(search, t, i)


@inline
def _fetch(search: RowSearch, table: Native, bags: BagIndex, t: int, occurrences: range, listed: Native) -> int:
    """List a block's ids whose rows are yet to be confirmed, fetch their first lines, and return their number."""
    first_id = search.id_offsets[t]
    num_listed = 0
    for occurrence in occurrences:
        i = u64(first_id + bags.inverse_indices[u64(occurrence)])
        listed[num_listed] = i
        num_listed += search.addresses[i] == _UNCONFIRMED
    for n in range(num_listed):  # With many prefetches in a row, the processor looks up their pages at the same time.
        prefetch_far(weights_of(table, search.row_indices[listed[n]]), 0)
    return num_listed


@inline
def _confirm(search: RowSearch, table: Native, task: int, t: int, i: int) -> None:
    """Check the guess of id i's row against the id in that row, put it right if need be, and give it its address.

    Two threads may both do this, with the same results. `num_absent` then counts too many, which does no harm.
    """
    key = search.ids[u64(i)]
    row = search.row_indices[u64(i)]
    if row != ABSENT and id_of(table, row)[0] != key:
        row = hash_index.find(table, key)
        search.row_indices[u64(i)] = row
    address = table.rows + row * table.stride
    if row == ABSENT:
        address = _read_absent(search, t, i)
        atomic_add(search.num_absent, task, 1)  # So no thread sees the address before what it points to.
    search.addresses[u64(i)] = address


@parallel_kernel
def pool(
    task: int,
    thread_id: int,
    search: RowSearch,
    static_dim: StaticDim,
    bags: BagIndex,
    weights: Floats | None,
    one_hot: bool,
    pooled: Floats,
) -> None:
    """Fill `pooled`. A task is one table's bags in a range of examples."""
    t, part = divmod(task, search.tasks_per_table)
    num_examples, row_stride = pooled.shape
    first_example = num_examples * part // search.tasks_per_table
    last_example = num_examples * (part + 1) // search.tasks_per_table
    first = first_occurrence(bags, t, first_example)
    last = first_occurrence(bags, t, last_example)

    first_id = search.id_offsets[t]
    table = hash_index.view_of(search.tables[search.table_indices[t]], static_dim)
    is_streamed = num_examples * row_stride >= STREAMING_FLOATS
    if not one_hot:
        clear_bags(bags, t, table.dim, last_example - first_example, pooled[first_example:])

    listed = stack_words(_BLOCK)
    num_listed = 0
    for start in range(first - _BLOCK, last, _BLOCK):
        for n in range(num_listed):
            _confirm(search, table, task, t, i64(listed[n]))
        num_listed = _fetch(search, table, bags, t, range(start + _BLOCK, min(start + 2 * _BLOCK, last)), listed)

        for occurrence in range(max(start, first), min(start + _BLOCK, last)):
            if occurrence - start < num_listed:  # The rest of those rows arrives while this block is added up.
                prefetch_row(table, search.row_indices[listed[occurrence - start]])
            source = floats_at(search.addresses[u64(first_id + bags.inverse_indices[u64(occurrence)])])
            to = pooled_offset(bags, row_stride, occurrence)
            if not one_hot:
                add_weighted_row(pooled, to, source, 0, table.dim, weights, occurrence)
            elif is_streamed:
                stream_row(pooled, to, source, 0, table.dim)
            else:
                copy_row(pooled, to, source, 0, table.dim)
