"""The flat arrays in which several tables' rows travel.

Table t has `bounds[t + 1] - bounds[t]` rows, from `starts[t]` on.
"""

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.kernels.jit import inline, kernel, u32, u64
from sparseloom.kernels.simd import add_row, copy_row
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel


@inline
def piece_of(piece: int, lanes: int, bounds: Ints) -> tuple[int, int, int]:
    """With each table cut into `lanes` pieces: a piece's table, and its range within `bounds`."""
    t, lane = divmod(piece, lanes)
    count = bounds[t + 1] - bounds[t]
    return t, bounds[t] + count * lane // lanes, bounds[t] + count * (lane + 1) // lanes


@kernel
def lay_out(bounds: Ints, dims: Ints, line: int, starts: Ints) -> int:
    """Start each table's rows on a multiple of `line`. Returns the array's length."""
    starts[0] = 0
    for t in range(len(dims)):
        starts[t + 1] = starts[t] + -(-(bounds[t + 1] - bounds[t]) * dims[t] // line) * line
    return int(starts[len(dims)])


@kernel
def move_rows(
    width: StaticDim,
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


@parallel_kernel
def find_beyond(
    piece: int, seat: int, lanes: int, bits: Indices, limit: int, bounds: Ints, dims: Ints, starts: Ints, found: Array
) -> None:
    """Whether a piece has a value that is NaN or larger in size than a limit. Floats are given as their bits."""
    t, first, last = piece_of(piece, lanes, bounds)
    at, largest = starts[t] + dims[t] * (first - bounds[t]), u32(0)
    for i in range(dims[t] * (last - first)):
        largest = max(largest, u32(bits[u64(at + i)] & u32(0x7FFFFFFF)))
    found[piece] = largest > limit


@parallel_kernel
def fold(piece: int, seat: int, size: int, arrays: Floats) -> None:
    """Add `size` values of some stacked arrays into the first, in the binary tree over their numbers."""
    (count, length), span = arrays.shape, 1
    first, size = piece * size, min(size, length - piece * size)
    while span < count:
        for left in range(0, count - span, 2 * span):
            add_row(arrays, left * length + first, arrays, (left + span) * length + first, size)
        span *= 2
