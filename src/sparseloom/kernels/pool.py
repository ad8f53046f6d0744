"""Between distinct rows and a batch's bags: pooling forwards, summing gradients backwards.

The bags are laid out as in `dedupe`. The row of id i starts at `values[places[i]]`. In the pooled matrix, field f has
the columns `columns[f]` to `columns[f + 1]`.
"""

from sparseloom.kernels.dedupe import bag_range, share
from sparseloom.kernels.jit import Floats, Indices, Ints, Native, f32, i64, inline, kernel, u32, u64
from sparseloom.kernels.simd import LANES, load, prefetch, save, spread
from sparseloom.kernels.widths import Width, known_dim

_STREAM_AHEAD = 512  # Floats. The processor's own prefetcher stops at each page's end.


@inline
def _scaled(vector: Native, weights: Floats | None, i: int) -> Native:
    if weights is None:
        return vector
    return vector * weights[u64(i)]


@inline
def copy_row(target: Native, to: int, source: Native, at: int, dim: int) -> None:
    for k in range(0, dim, LANES):
        save(target, to + k, dim - k, load(source, at + k, dim - k))


@inline
def _add_row(values: Floats, to: int, at: int, dim: int) -> None:
    for k in range(0, dim, LANES):
        save(values, to + k, dim - k, load(values, to + k, dim - k) + load(values, at + k, dim - k))


@kernel
def pool(
    width: Width,
    values: Floats,
    places: Indices,
    offsets: Indices | None,
    weights: Floats | None,
    rows: int,
    columns: Ints,
    pooled: Floats,
    part: int,
    parts: int,
) -> None:
    """Each bag's weighted sum of rows, added in input order. A thread takes a range of the batch's rows."""
    fields = len(columns) - 1
    first_row, last_row = share(rows, part, parts)
    to = first_row * columns[fields]
    for row in range(first_row, last_row):
        for field in range(fields):
            start, stop = bag_range(offsets, row * fields + field)
            dim = known_dim(width, columns[field + 1] - columns[field])
            prefetch(pooled, to + _STREAM_AHEAD)
            if offsets is None and weights is None:
                copy_row(pooled, to, values, i64(places[u64(start)]), dim)
            else:
                for k in range(0, dim, LANES):
                    bag, i = spread(0), start
                    while i < stop:  # LLVM would unroll a for loop, at a cost to short bags.
                        bag = bag + _scaled(load(values, i64(places[u64(i)]) + k, dim - k), weights, i)
                        i += 1
                    save(pooled, to + k, dim - k, bag)
            to += dim


@kernel
def sum_gradients(
    width: Width,
    pooled: Floats,
    places: Indices,
    offsets: Indices | None,
    weights: Floats | None,
    rows: int,
    columns: Ints,
    table_of: Ints,
    starts: Ints,
    sums: Floats,
    part: int,
    parts: int,
) -> None:
    """The transpose of `pool`: each row's gradient, added in input order. A thread takes whole tables."""
    fields, at = len(columns) - 1, 0
    first_table, last_table = share(len(starts) - 1, part, parts)
    own = sums[starts[first_table] : starts[last_table]]
    for i in range(len(own)):
        own[i] = 0
    for row in range(rows):
        for field in range(fields):
            dim = known_dim(width, columns[field + 1] - columns[field])
            if parts == 1 or first_table <= table_of[field] < last_table:
                start, stop = bag_range(offsets, row * fields + field)
                prefetch(pooled, at + _STREAM_AHEAD)
                for i in range(stop - start):
                    to = i64(places[u64(start + i)])
                    for k in range(0, dim, LANES):
                        term = _scaled(load(pooled, at + k, dim - k), weights, start + i)
                        save(sums, to + k, dim - k, load(sums, to + k, dim - k) + term)
            at += dim


@kernel
def move_rows(
    width: Width,
    whole: Floats,
    positions: Indices,
    bounds: Ints,
    dims: Ints,
    origins: Ints,
    starts: Ints,
    part: Floats,
    back: bool,
) -> None:
    """Copy some rows out of `whole` into `part`, or back.

    Table t's lie one after another from `part[starts[t]]`, and each at `whole[origins[t] + dims[t] * position]`.
    """
    for t in range(len(dims)):
        dim, origin, at = known_dim(width, dims[t]), origins[t], starts[t]
        for position in positions[bounds[t] : bounds[t + 1]]:
            if back:
                copy_row(whole, origin + dim * position, part, at, dim)
            else:
                copy_row(part, at, whole, origin + dim * position, dim)
            at += dim


@kernel
def tree_sum(
    width: Width,
    terms: Floats,
    positions: Indices,
    offsets: Indices,
    run_starts: Ints,
    run_leaves: Ints,
    runs: Ints,
    run_bounds: Ints,
    bounds: Ints,
    dims: Ints,
    starts: Ints,
    tops: Ints,
    stacks: Ints,
    sums: Floats,
    part: int,
    parts: int,
) -> None:
    """Add up each id's terms in the binary tree over leaf numbers, skipping the leaves that lack the id.

    Run r is one leaf's rows for one table: entries `offsets[r]` to `offsets[r + 1]`, from `terms[run_starts[r]]` on.
    Table t has the runs `runs[run_bounds[t] : run_bounds[t + 1]]`, in ascending order of leaf. Entry e is a term of
    distinct id `positions[e]`. Each id keeps a stack of unfinished subtrees, linked from `tops` through `stacks`, which
    has three words an entry: the entry below, its leaf and its place in `terms`. `terms` is overwritten.
    """
    first_table, last_table = share(len(dims), part, parts)
    for t in range(first_table, last_table):
        dim = known_dim(width, dims[t])
        for position in range(bounds[t], bounds[t + 1]):
            tops[position] = -1
        for r in runs[run_bounds[t] : run_bounds[t + 1]]:
            leaf = run_leaves[r]
            for e in range(i64(offsets[r]), i64(offsets[r + 1])):
                top = _collapse(terms, stacks, tops[positions[e]], leaf, dim)
                stacks[3 * e], stacks[3 * e + 1] = top, leaf
                stacks[3 * e + 2] = run_starts[r] + dim * (e - offsets[r])
                tops[positions[e]] = 3 * e
        for position in range(bounds[t], bounds[t + 1]):
            root = _collapse(terms, stacks, tops[position], 1 << 62, dim)
            copy_row(sums, starts[t] + dim * (position - bounds[t]), terms, stacks[root + 2], dim)


@inline
def _collapse(terms: Floats, stacks: Ints, top: int, leaf: int, dim: int) -> int:
    """Join the subtrees on a stack that are closer kin to each other than to `leaf`, and return the new top."""
    while top >= 0 and stacks[u64(top)] >= 0:
        below, own = stacks[u64(top)], stacks[u64(top + 1)]
        if own ^ stacks[u64(below + 1)] > own ^ leaf:
            break
        _add_row(terms, stacks[u64(below + 2)], stacks[u64(top + 2)], dim)
        top = below
    return top


@kernel
def add_l2(
    values: Floats, counts: Indices, bounds: Ints, dims: Ints, starts: Ints, factors: Floats, gradients: Floats
) -> None:
    """Add `factors[t] * count * row` to the gradient of each row of table t."""
    for t in range(len(dims)):
        dim = dims[t]
        if factors[t] == 0:
            continue
        for i in range(bounds[t], bounds[t + 1]):
            at, factor = starts[t] + dim * (i - bounds[t]), factors[t] * f32(counts[u64(i)])
            for k in range(0, dim, LANES):
                pull = load(values, at + k, dim - k) * factor
                save(gradients, at + k, dim - k, load(gradients, at + k, dim - k) + pull)


@kernel
def first_beyond(bits: Indices, limit: Native, bounds: Ints, dims: Ints, starts: Ints) -> int:
    """The first id with a value that is NaN or larger in size than a limit, or -1. Floats are given as their bits."""
    size = u32(0x7FFFFFFF)
    for t in range(len(dims)):
        count, largest = dims[t] * (bounds[t + 1] - bounds[t]), u32(0)
        for i in range(count):
            largest = max(largest, u32(bits[u64(starts[t] + i)] & size))
        if largest > limit:
            for i in range(count):
                if bits[starts[t] + i] & size > limit:
                    return int(bounds[t] + i // dims[t])
    return -1
