"""A step's reads and writes of rows, over many tables at once.

The kernels share these arrays, most of which are those of a `UniqueIds`:

    tables         [all tables]    the `hash_index.TABLE` descriptors of the whole store
    table_indices  [tables]        the call's table t is `tables[table_indices[t]]`
    ids            [distinct ids]  table t has `ids[id_offsets[t] : id_offsets[t + 1]]`
    id_offsets     [tables + 1]
    value_offsets  [tables + 1]    table t's vectors lie one after another from `values[value_offsets[t]]`
    row_indices    [distinct ids]  each id's row in its table, or ABSENT

Most cut each table's ids into `tasks_per_table` tasks.
"""

from typing import NamedTuple

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.embedding.gradient_sums import IDS_AT_ONCE, Terms, add_up
from sparseloom.kernels.embedding.packed_rows import task_range
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.memory import PREFETCH_FLOATS
from sparseloom.kernels.simd import LANES, broadcast, clear_row, copy_row, floats_at, prefetch, save, stack_words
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
    past_of,
    prefetch_row,
    prefetch_slot,
    show_of,
    state_of,
    weights_of,
)
from sparseloom.kernels.table.hashing import draw
from sparseloom.kernels.work_queue import parallel_kernel

MINUTES_A_DAY = 1440
_ABSENT_AT_ONCE = 512
_SLOTS_AHEAD = 16


@inline
def _widen_row(table: Native, row: int, floats: Native, at: int) -> None:
    """Write a float16 row's weights to `floats[at : at + dim]`."""
    for k in range(table.dim):
        floats[u64(at + k)] = float16.widen(halves_of(table, row)[k])


@inline
def guess_rows(table: Native, ids: Ids, first: int, last: int, row_indices: Ints) -> int:
    """Fill `row_indices[first:last]` by `hash_index.guess`, and return how many of those ids are certainly absent.

    An id misses the cache in the index and again in the rows. A pass for each overlaps the most misses.
    """
    num_absent = 0
    for start in bursts(first, last):
        upcoming, current = burst(start, first, last)
        for i in upcoming:
            prefetch_slot(table, ids[u64(i)])  # Unsigned, or Numba tests every index for a negative value.
        for i in current:
            row = hash_index.guess(table, ids[u64(i)])
            row_indices[u64(i)] = row
            num_absent += row == ABSENT
    return num_absent


@inline
def list_absent(row_indices: Ints, start: int, stop: int, absent: Native) -> int:
    """List how far from `start` each id without a row is, and return their number. No branch could predict them."""
    num_absent = 0
    for i in range(start, stop):
        absent[num_absent] = i - start
        num_absent += row_indices[u64(i)] == ABSENT
    return num_absent


@inline
def read_absent(descriptor: Native, key: Native, train: bool, values: Native, at: int) -> None:
    """Write what an id without a row reads as: its initial row if training is about to make that, else zeros."""
    if train and descriptor.admit_after == 1 and not descriptor.frozen:
        hash_index.initial_weights(descriptor, key, values, at, None)
    else:
        clear_row(values, at, descriptor.dim)


class GatherArguments(NamedTuple):
    tables: Array
    table_indices: Ints
    ids: Ids
    id_offsets: Ints
    value_offsets: Ints
    static_dim: StaticDim
    tasks_per_table: int
    train: bool
    row_indices: Ints  # Written.
    num_absent: Ints  # [tasks], written: how many of a task's ids have no row.
    values: Floats  # [value_offsets[-1]], written: the weights.


@parallel_kernel
def gather(task: int, thread_id: int, args: GatherArguments) -> None:
    """Copy the ids' weights out of their tables."""
    t, first, last = task_range(task, args.tasks_per_table, args.id_offsets)
    args.num_absent[task] = 0
    if first == last:
        return
    ids = args.ids
    row_indices = args.row_indices
    descriptor = args.tables[args.table_indices[t]]
    table = hash_index.view_of(descriptor, args.static_dim)
    is_float16 = descriptor.is_float16
    origin = args.value_offsets[t] - table.dim * args.id_offsets[t]

    guess_rows(table, ids, first, last, row_indices)
    num_absent = 0
    for start in bursts(first, last):
        upcoming, current = burst(start, first, last)
        for i in upcoming:
            prefetch_row(table, row_indices[u64(i)])
        for i in current:
            key = ids[u64(i)]
            row = row_indices[u64(i)]
            if row != ABSENT and id_of(table, row)[0] != key:  # The guess was wrong.
                row = hash_index.find(table, key)
                row_indices[u64(i)] = row
            num_absent += row == ABSENT

            at = origin + table.dim * i
            if row != ABSENT and is_float16:
                _widen_row(table, row, args.values, at)
            elif row != ABSENT:
                copy_row(args.values, at, weights_of(table, row), 0, table.dim)
            else:
                read_absent(descriptor, key, args.train, args.values, at)
    args.num_absent[task] = num_absent


@kernel
def gather_counts(
    tables: Array, table_indices: Ints, ids: Ids, id_offsets: Ints, value_offsets: Ints, counts: Array
) -> None:
    """Write each id's show, click and idle days, or zeros if it has no row.

    `counts` is the flat array viewed as float64, while `value_offsets` still counts float32s.
    """
    for t in range(len(table_indices)):
        table = tables[table_indices[t]]
        last = id_offsets[t + 1] - 1
        for i in range(id_offsets[t], last + 1):
            prefetch_slot(table, ids[min(i + AHEAD, last)])
            row = hash_index.find(table, ids[i])
            at = value_offsets[t] // 2 + 3 * (i - id_offsets[t])
            if row == ABSENT:
                counts[at] = counts[at + 1] = counts[at + 2] = 0
            else:
                counts[at] = show_of(table, row)[0]
                counts[at + 1] = click_of(table, row)[0]
                counts[at + 2] = (idle_of(table, row)[0] & hash_index.MINUTES) / MINUTES_A_DAY


@inline
def _find_or_initialize(table: Native, key: Native, weights_address: int) -> int:
    """Return the id's row. A new one gets its initial weights and state, and zeros for its counts.

    Unless `weights_address` is 0, those weights have been drawn already, and the table is of float32.
    """
    num_rows_before = table.num_rows
    row = hash_index.find_or_add(table, key)
    if row == num_rows_before:
        floats = weights_of(table, row)
        state = state_of(table, row)
        state_size = table.state_size
        initial_state = broadcast(table.initial_state)
        # From the weights' last word, which an odd number of float16s only half fills, up to the id.
        last_word = table.state_offset // 4 - 1
        clear_row(floats, last_word, table.stride // 4 - 2 - last_word)
        if weights_address:
            copy_row(floats, 0, floats_at(weights_address), 0, table.dim)
        else:
            hash_index.initial_weights(table, key, floats, 0, halves_of(table, row))
        for k in range(0, state_size, LANES):
            save(state, k, state_size - k, initial_state)
    return row


@inline
def _add_counts(table: Native, row: int, shows: int, clicks: int) -> None:
    """Count a row's occurrences, which ends its idle time and its fading."""
    show_of(table, row)[0] += shows
    click_of(table, row)[0] += clicks
    idle_of(table, row)[0] = CHANGED


@inline
def _admit(table: Native, waiting: Native, key: Native, shows: int, clicks: int, force: bool) -> int:
    """Return the id's row, or ABSENT if it must wait on. A waiting id's one weight is its number of occurrences."""
    row = hash_index.find(table, key)
    if row != ABSENT:
        return row

    waiting_row = _find_or_initialize(waiting, key, 0)
    occurrences = weights_of(waiting, waiting_row)
    if not force and i64(occurrences[0]) + shows < table.admit_after:
        occurrences[0] += shows
        _add_counts(waiting, waiting_row, shows, clicks)
        return ABSENT

    row = _find_or_initialize(table, key, 0)
    show_of(table, row)[0] = show_of(waiting, waiting_row)[0]
    click_of(table, row)[0] = click_of(waiting, waiting_row)[0]
    if table.averaged:
        past_of(table, row)[0] = past_of(waiting, waiting_row)[0]
        past_of(table, row)[1] = past_of(waiting, waiting_row)[1]
    hash_index.remove(waiting, key)
    return row


@inline
def _clicks_at(clicks: Indices, i: int) -> int:
    return int(i64(clicks[u64(i)])) if len(clicks) else 0


class InsertArguments(NamedTuple):
    tables: Array
    table_indices: Ints
    ids: Ids
    id_offsets: Ints
    counts: Indices  # [distinct ids]: occurrences.
    clicks: Indices  # [distinct ids], or empty.
    force: bool
    value_offsets: Ints
    pulled: Floats  # What a pull for training gave for these ids, which has the new rows' weights. Or empty.
    row_indices: Ints  # Those that are ABSENT are filled in.


@parallel_kernel
def find_or_insert(t: int, thread_id: int, args: InsertArguments) -> None:
    """Find or make the rows of table t that `row_indices` lacks. There must be room for them.

    Unless by `force`, a frozen table gets none, and ids that aren't yet admitted are only counted.
    """
    table = args.tables[args.table_indices[t]]
    if table.frozen and not args.force:
        return
    ids = args.ids
    row_indices = args.row_indices
    first = args.id_offsets[t]
    last = args.id_offsets[t + 1]
    has_weights = len(args.pulled) > 0 and table.admit_after == 1 and not table.frozen and not table.is_float16
    first_weights = i64(args.pulled.ctypes.data) + 4 * args.value_offsets[t]
    absent = stack_words(_ABSENT_AT_ONCE)

    for start in range(first, last, _ABSENT_AT_ONCE):
        num_absent = list_absent(row_indices, start, min(start + _ABSENT_AT_ONCE, last), absent)
        for n in range(min(_SLOTS_AHEAD, num_absent)):
            prefetch_slot(table, ids[u64(start + absent[n])])

        for n in range(num_absent):
            upcoming = ids[u64(start + absent[min(n + _SLOTS_AHEAD, num_absent - 1)])]
            prefetch_slot(table, upcoming)
            i = start + absent[n]
            key = ids[u64(i)]
            if table.waiting_table == ABSENT:
                weights_address = first_weights + 4 * table.dim * (i - first) if has_weights else 0
                row_indices[u64(i)] = _find_or_initialize(table, key, weights_address)
            else:
                waiting = args.tables[table.waiting_table]
                prefetch_slot(waiting, upcoming)
                shows = 0 if args.force else i64(args.counts[u64(i)])
                row_indices[u64(i)] = _admit(table, waiting, key, shows, _clicks_at(args.clicks, i), args.force)


class UpdateArguments(NamedTuple):
    tables: Array
    table_indices: Ints
    row_indices: Ints  # An id that is ABSENT is skipped.
    id_offsets: Ints
    value_offsets: Ints
    static_dim: StaticDim
    tasks_per_table: int
    counts: Indices  # [distinct ids]: occurrences.
    clicks: Indices  # [distinct ids], or empty.
    gradients: Floats  # [value_offsets[-1]], or empty if there are `terms`.
    terms: Terms | None  # Each id's gradient is added up from these when its row's turn comes.
    learning_rates: Floats  # [tables]
    step: int  # Seeds float16's stochastic rounding.
    sums: Floats  # [threads, IDS_AT_ONCE * dim or more], with `terms`: scratch.
    scratch: Floats  # [threads, dim + state_size or more]: a float16 row is updated here, as float32.


@inline
def _gradients_of(
    args: UpdateArguments, terms: Terms | None, thread_id: int, t: int, ids: range, at: int, dim: int
) -> int:
    """Return the address of some ids' gradients, which are `at` in a flat array.

    `terms` is an argument so that Numba compiles only one of the two ways.
    """
    if terms is None:
        return int(i64(args.gradients.ctypes.data) + 4 * at)
    address = i64(args.sums[thread_id].ctypes.data)
    add_up(terms, t, ids.start, len(ids), at, dim, floats_at(address))
    return int(address)


@inline
def update_rows(task: int, thread_id: int, args: UpdateArguments, apply_rule: Native) -> None:
    """Take one optimizer step on each row, and add the id's occurrences and clicks to its counts.

    `store.optimizer_step` makes the kernel of this, with an `apply_rule` that knows every optimizer.
    """
    t, first, last = task_range(task, args.tasks_per_table, args.id_offsets)
    descriptor = args.tables[args.table_indices[t]]
    if descriptor.frozen or first == last:
        return
    row_indices = args.row_indices
    table = hash_index.view_of(descriptor, args.static_dim)
    is_float16 = descriptor.is_float16
    widened = floats_at(i64(args.scratch[thread_id].ctypes.data))
    lr = args.learning_rates[t]
    origin = args.value_offsets[t] - table.dim * args.id_offsets[t]

    for i in range(first, min(first + IDS_AT_ONCE, last)):
        prefetch_row(table, row_indices[u64(i)])
    for start in range(first, last, IDS_AT_ONCE):
        ids = range(start, min(start + IDS_AT_ONCE, last))
        gradients = _gradients_of(args, args.terms, thread_id, t, ids, origin + table.dim * start, table.dim)
        for i in ids:
            prefetch_row(table, row_indices[u64(min(i + IDS_AT_ONCE, last - 1))])
            row = row_indices[u64(i)]
            if row == ABSENT:
                continue
            gradient = floats_at(gradients + 4 * table.dim * (i - start))
            if len(args.gradients):
                prefetch(gradient, PREFETCH_FLOATS)

            if is_float16:
                _widen_row(table, row, widened, 0)
                copy_row(widened, table.dim, state_of(descriptor, row), 0, descriptor.state_size)
            floats = widened if is_float16 else weights_of(table, row)
            apply_rule(table.rule, floats, gradient, table.dim, lr, table.settings)
            if is_float16:
                stream = draw(~hash_index.row_stream(descriptor, id_of(table, row)[0]), args.step)
                float16.round_row(widened, halves_of(table, row), table.dim, stream)
                copy_row(state_of(descriptor, row), 0, widened, table.dim, descriptor.state_size)
            _add_counts(table, row, i64(args.counts[u64(i)]), _clicks_at(args.clicks, i))


@kernel
def overwrite(
    tables: Array,
    table_indices: Ints,
    row_indices: Ints,
    shows: Indices,
    id_offsets: Ints,
    value_offsets: Ints,
    values: Floats,
) -> None:
    """Set the rows' weights and end their idle time. A row with no shows yet gets its id's `shows` [distinct ids]."""
    for t in range(len(table_indices)):
        table = tables[table_indices[t]]
        for i in range(id_offsets[t], id_offsets[t + 1]):
            row = row_indices[i]
            at = value_offsets[t] + table.dim * (i - id_offsets[t])
            if table.is_float16:
                for k in range(table.dim):
                    halves_of(table, row)[k] = float16.nearest(values[at + k])
            else:
                copy_row(weights_of(table, row), 0, values, at, table.dim)
            if show_of(table, row)[0] == 0:
                show_of(table, row)[0] = shows[i]
            idle_of(table, row)[0] = CHANGED
