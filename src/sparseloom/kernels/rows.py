"""A step's reads and writes of rows, over many tables at once.

The call's table t is `tables[which[t]]`. Its distinct ids are `ids[bounds[t] : bounds[t + 1]]`, and their rows of
values lie one after another from `values[starts[t]]`. `found` holds each id's row number.
"""

from sparseloom.kernels import index
from sparseloom.kernels.dedupe import share
from sparseloom.kernels.index import ABSENT, AHEAD, id_of, prefetch_row, prefetch_slot, show_of, weights_of
from sparseloom.kernels.jit import Array, Floats, Ids, Indices, Ints, Native, inline, kernel, u64
from sparseloom.kernels.pool import copy_row
from sparseloom.kernels.rules import apply_rule
from sparseloom.kernels.widths import Width


@inline
def _own(bounds: Ints, t: int, part: int, parts: int) -> tuple[int, int]:
    first, last = share(bounds[t + 1] - bounds[t], part, parts)
    return bounds[t] + first, bounds[t] + last


@kernel
def gather(
    width: Width,
    tables: Array,
    which: Ints,
    ids: Ids,
    bounds: Ints,
    starts: Ints,
    train: bool,
    found: Ints,
    values: Floats,
    part: int,
    parts: int,
) -> None:
    """Read the ids' weights. An absent id reads as its initial row in training, and otherwise as zeros."""
    for t in range(len(which)):
        table = index.snapshot(tables[which[t]], width)
        dim, origin = table.dim, starts[t] - table.dim * bounds[t]
        first, last = _own(bounds, t, part, parts)
        # A pipeline, since an id misses the cache twice: ask for its slot, later for its row, and later still read it.
        for lead in range(first, last + 2 * AHEAD):
            if lead < last:
                prefetch_slot(table, ids[u64(lead)])
            i = lead - AHEAD
            if first <= i < last:
                found[u64(i)] = index.guess(table, ids[u64(i)])
                prefetch_row(table, max(found[u64(i)], 0))
            i -= AHEAD
            if i < first:
                continue
            key, row, at = ids[u64(i)], found[u64(i)], origin + dim * i
            if row != ABSENT and id_of(table, row)[0] != key:
                row = found[u64(i)] = index.find(table, key)
            if row != ABSENT:
                copy_row(values, at, weights_of(table, row), 0, dim)
            elif train:
                index.initial_weights(tables[which[t]], key, values, at)
            else:
                for k in range(dim):
                    values[u64(at + k)] = 0


@kernel
def count_absent(found: Ints, bounds: Ints, absent: Ints) -> int:
    """How many ids of each table have no row, and how many in all."""
    everywhere = 0
    for t in range(len(absent)):
        count = 0
        for i in range(bounds[t], bounds[t + 1]):
            count += found[u64(i)] == ABSENT
        absent[t] = count
        everywhere += count
    return everywhere


@inline
def _start_row(table: Native, key: Native, row: int) -> None:
    floats = weights_of(table, row)
    index.initial_weights(table, key, floats, 0)
    for k in range(table.state_size):
        floats[table.dim + k] = table.state_start
    show_of(table, row)[0] = 0


@kernel
def claim(tables: Array, which: Ints, ids: Ids, bounds: Ints, found: Ints, part: int, parts: int) -> None:
    """Find or make the rows that `found` lacks. There must be room. A thread takes whole tables."""
    first_table, last_table = share(len(which), part, parts)
    for t in range(first_table, last_table):
        table, last = tables[which[t]], bounds[t + 1] - 1
        for i in range(bounds[t], last + 1):
            ahead = u64(min(i + AHEAD, last))
            if found[ahead] == ABSENT:
                prefetch_slot(table, ids[ahead])
            if found[u64(i)] == ABSENT:
                before = table.count
                found[u64(i)] = index.find_or_add(table, ids[u64(i)])
                if table.count > before:
                    _start_row(table, ids[u64(i)], before)


@kernel
def update(
    width: Width,
    tables: Array,
    which: Ints,
    found: Ints,
    counts: Indices,
    bounds: Ints,
    starts: Ints,
    rates: Floats,
    gradients: Floats,
    part: int,
    parts: int,
) -> None:
    """One optimizer step for each row, and its occurrences added to its show count."""
    for t in range(len(which)):
        table = index.snapshot(tables[which[t]], width)
        rate, origin = rates[t], starts[t] - table.dim * bounds[t]
        first, last = _own(bounds, t, part, parts)
        for lead in range(first, last + AHEAD):
            if lead < last:
                prefetch_row(table, found[u64(lead)])
            i = lead - AHEAD
            if i >= first:
                row = found[u64(i)]
                apply_rule(table, rate, weights_of(table, row), gradients, origin + table.dim * i)
                show_of(table, row)[0] += counts[u64(i)]


@kernel
def overwrite(tables: Array, which: Ints, found: Ints, bounds: Ints, starts: Ints, values: Floats) -> None:
    """Set the rows' weights, leaving their optimizer state and counts."""
    for t in range(len(which)):
        table = tables[which[t]]
        for i in range(bounds[t], bounds[t + 1]):
            copy_row(weights_of(table, found[i]), 0, values, starts[t] + table.dim * (i - bounds[t]), table.dim)
