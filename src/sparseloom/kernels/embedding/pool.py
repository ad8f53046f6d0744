"""Between distinct rows and a batch's bags: pooling forwards, summing gradients backwards.

The entries are those of `dedupe`. Table t's distinct rows lie one after another from `values[starts[t]]`. In the pooled
matrix, field f has the columns `columns[f]` to `columns[f + 1]`.
"""

from typing import NamedTuple

from sparseloom.arrays import Floats, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, u64
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import LANES, add_row, clear_row, copy_row, floats_at, load, prefetch, save
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

_AHEAD = 24  # Entries. No processor's own prefetcher follows a column of a matrix.


class BagIndex(NamedTuple):
    numbers: Indices
    spots: Indices
    regions: Ints
    shift: int
    columns: Ints
    by_table: Ints
    table_bounds: Ints
    dims: Ints
    starts: Ints


@inline
def first_entry(grid: BagIndex, t: int, row: int) -> int:
    """Of a table, in this row or a later one."""
    low, high = grid.regions[t], grid.regions[t + 1]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if grid.spots[u64(middle)] >> grid.shift < row else (low, middle)
    return int(low)


@inline
def cell_of(grid: BagIndex, pitch: int, e: int) -> int:
    """Where an entry's bag starts in the pooled matrix."""
    spot = i64(grid.spots[u64(e)])
    return int((spot >> grid.shift) * pitch + grid.columns[u64(spot & ((1 << grid.shift) - 1))])


@inline
def prefetch_values(source: Native, at: int, dim: int) -> None:
    if dim >= LANES:
        for k in range(0, min(dim, 8 * FLOATS_PER_LINE), FLOATS_PER_LINE):
            prefetch(source, at + k)


@inline
def _scaled(vector: Native, weights: Floats | None, e: int) -> Native:
    if weights is None:
        return vector
    return vector * weights[u64(e)]


@inline
def clear_bags(grid: BagIndex, t: int, dim: int, rows: int, pooled: Native) -> None:
    pitch = grid.columns[len(grid.columns) - 1]
    for field in grid.by_table[grid.table_bounds[t] : grid.table_bounds[t + 1]]:
        for to in range(grid.columns[field], rows * pitch, pitch):
            clear_row(pooled, to, dim)


@inline
def add_entry(pooled: Native, to: int, source: Native, at: int, dim: int, weights: Floats | None, e: int) -> None:
    for k in range(0, dim, LANES):
        term = _scaled(load(source, at + k, dim - k), weights, e)
        save(pooled, to + k, dim - k, load(pooled, to + k, dim - k) + term)


@inline
def pool_table(
    width: StaticDim,
    grid: BagIndex,
    weights: Floats | None,
    single: bool,
    values: Floats,
    t: int,
    rows: Native,
    pooled: Native,
) -> None:
    """Each of a table's bags in the rows from `rows[0]` to `rows[1]`: the weighted sum of its rows, in input order.

    `pooled` starts at the first of those rows. If `single`, every bag has one id and there are no weights. If not,
    the bags must have been cleared.
    """
    dim, pitch, origin = known_dim(width, grid.dims[t]), grid.columns[len(grid.columns) - 1], grid.starts[t]
    first, last, corner = first_entry(grid, t, rows[0]), first_entry(grid, t, rows[1]), rows[0] * pitch
    if single:
        for e in range(first, last):
            to = cell_of(grid, pitch, e) - corner
            prefetch_values(pooled, to + _AHEAD * pitch, dim)
            copy_row(pooled, to, values, origin + dim * i64(grid.numbers[u64(e)]), dim)
        return
    for e in range(first, last):
        prefetch_values(values, origin + dim * i64(grid.numbers[u64(min(e + _AHEAD, last - 1))]), dim)
        to, at = cell_of(grid, pitch, e) - corner, origin + dim * i64(grid.numbers[u64(e)])
        add_entry(pooled, to, values, at, dim, weights, e)


@parallel_kernel
def pool(
    piece: int,
    seat: int,
    width: StaticDim,
    grid: BagIndex,
    weights: Floats | None,
    single: bool,
    values: Floats,
    rows: Native,
    blocks: int,
    together: int,
    pooled: Floats,
) -> None:
    """A piece is one of the `blocks` into which the rows are cut, of so many tables `together`."""
    group, block = divmod(piece, blocks)
    first, last = (rows[1] - rows[0]) * block // blocks, (rows[1] - rows[0]) * (block + 1) // blocks
    own = floats_at(i64(pooled.ctypes.data) + 4 * first * grid.columns[len(grid.columns) - 1])
    for t in range(group * together, (group + 1) * together):
        if not single:
            clear_bags(grid, t, known_dim(width, grid.dims[t]), last - first, own)
        pool_table(width, grid, weights, single, values, t, (rows[0] + first, rows[0] + last), own)


@inline
def _penalised(term: Native, penalty: Native, t: int, at: int, left: int) -> Native:
    if penalty is None:
        return term
    factors, values = penalty
    return term + load(values, at, left) * factors[t]


@inline
def _merge(numbers: Indices, first: int, last: int, lane: Native, dim: int, left: Native, right: Native) -> None:
    """Add the sums of the entries from `first` to `last` into those before them, and leave zeros in their place."""
    low, high = lane
    if high - low <= last - first:
        add_row(left, dim * low, right, dim * low, dim * (high - low))
        clear_row(right, dim * low, dim * (high - low))
        return
    for e in range(first, last):
        number = i64(numbers[u64(e)])
        if low <= number < high:  # A second occurrence adds zeros.
            add_row(left, dim * number, right, dim * number, dim)
            clear_row(right, dim * number, dim)


@parallel_kernel
def sum_gradients(
    piece: int,
    seat: int,
    width: StaticDim,
    grid: BagIndex,
    weights: Floats | None,
    penalty: Native,
    sources: Ints,
    cuts: Ints,
    lanes: int,
    bounds: Ints,
    scratch: Floats,
    sums: Floats,
) -> None:
    """The transpose of `pool`, for one of the `lanes` into which a table's distinct ids are cut.

    Slice s has the rows from `cuts[s]` to `cuts[s + 1]`, and its gradient is at the address `sources[s]`. Terms are
    added in input order within a slice, and the slices in their binary tree. A sum that starts from zero is never -0,
    so adding a slice that lacks an id changes no bit. `scratch[seat]` holds a table's sums for each level of the tree
    but the first.

    With a `penalty` of (factors, values), each occurrence also adds its row times `factors[t]`.
    """
    t, lane = divmod(piece, lanes)
    dim, pitch, origin = known_dim(width, grid.dims[t]), grid.columns[len(grid.columns) - 1], grid.starts[t]
    count, slices = bounds[t + 1] - bounds[t], len(sources)
    low, high = count * lane // lanes, count * (lane + 1) // lanes
    base, spare, size = (
        i64(sums.ctypes.data) + 4 * origin,
        i64(scratch[seat].ctypes.data),
        4 * grid.starts[t + 1] - 4 * origin,
    )
    depth = cleared = 0
    last = grid.regions[t]
    for s in range(slices):
        own = floats_at(spare + size * (depth - 1) if depth else base)
        if depth == cleared:
            clear_row(own, dim * low, dim * (high - low))
            cleared += 1
        first, last = last, first_entry(grid, t, cuts[s + 1])
        gradient = floats_at(sources[s] - 4 * pitch * cuts[s])
        for e in range(first, last):
            number, at = i64(grid.numbers[u64(e)]), cell_of(grid, pitch, e)
            if low <= number < high:
                prefetch_values(gradient, at + _AHEAD * pitch, dim)
                prefetch_values(own, dim * i64(grid.numbers[u64(min(e + _AHEAD, last - 1))]), dim)
                to = dim * number
                for k in range(0, dim, LANES):
                    term = _scaled(load(gradient, at + k, dim - k), weights, e)
                    term = _penalised(term, penalty, t, origin + to + k, dim - k)
                    save(own, to + k, dim - k, load(own, to + k, dim - k) + term)
        # The stack has a subtree for each bit of s. Join those that this slice completes, and at the end all.
        begun, span = s, 1
        while begun and (begun & span or s == slices - 1):
            if begun & span:
                right = floats_at(spare + size * (depth - 1))
                depth -= 1
                left = floats_at(spare + size * (depth - 1) if depth else base)
                _merge(grid.numbers, first_entry(grid, t, cuts[begun]), last, (low, high), dim, left, right)
                begun -= span
            span <<= 1
        depth += 1
