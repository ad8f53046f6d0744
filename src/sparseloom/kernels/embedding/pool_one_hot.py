"""`pool`'s two kernels for the commonest grid: one id a bag, no weights, and a table of one dim for each field.

Then a row's entries are known without their spots, so the matrix can be gone through in the order that it lies in
memory, which is half as fast again as a column at a time.
"""

from sparseloom.arrays import Floats, Indices, Ints
from sparseloom.kernels.jit import Native, i64, inline, u32, u64
from sparseloom.kernels.memory import PREFETCH_FLOATS, STREAMING_FLOATS
from sparseloom.kernels.simd import (
    LANES,
    absolute,
    broadcast,
    copy_row,
    if_positive,
    load,
    prefetch,
    save,
    stack_words,
    stream_row,
    sum_lanes,
)
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

MOST_FIELDS = 4096
_AHEAD = 32


@inline
def _transpose(numbers: Indices, starts: Ints, dim: int, own: range, top: int, bottom: int, places: Native) -> None:
    """Where the ids' rows start, for some fields and rows of the grid. Taking fields in turn would thrash the cache."""
    rows = len(numbers) // (len(starts) - 1)
    for field in own:
        start = starts[field]
        for row in range(top, bottom):
            places[(row - top) * len(own) + field - own.start] = start + dim * numbers[u64(field * rows + row)]


@parallel_kernel
def pool(
    piece: int,
    seat: int,
    pieces: int,
    width: StaticDim,
    numbers: Indices,
    starts: Ints,
    values: Floats,
    first: int,
    pooled: Floats,
) -> None:
    """`pooled` is aligned, and has the grid's rows from number `first` on. A piece is a range of them."""
    (rows, pitch), fields, places = pooled.shape, len(starts) - 1, stack_words(MOST_FIELDS)
    dim, height, last = known_dim(width, pitch // fields), MOST_FIELDS // fields, rows * (piece + 1) // pieces
    for top in range(rows * piece // pieces, last, height):
        _transpose(numbers, starts, dim, range(fields), first + top, first + min(top + height, last), places)
        for n in range(min(height, last - top) * fields):
            to, at = top * pitch + n * dim, i64(places[n])
            if dim % LANES == 0 and rows * pitch >= STREAMING_FLOATS:
                stream_row(pooled, to, values, at, dim)
            else:
                prefetch(pooled, to + PREFETCH_FLOATS)
                copy_row(pooled, to, values, at, dim)


@inline
def _mark_repeats(numbers: Indices, rows: int, own: range, top: int, bottom: int, seen: Native, marks: Native) -> None:
    """Which of the same ids have occurred before. `seen` counts each field's distinct ids so far."""
    for field in own:
        known = seen[field] if top else u32(0)
        for row in range(top, bottom):
            number = numbers[u64(field * rows + row)]
            marks[(row - top) * len(own) + field - own.start] = number < known
            known = max(known, u32(number + 1))
        seen[field] = known


@parallel_kernel
def sum_gradients(
    piece: int, seat: int, width: StaticDim, numbers: Indices, starts: Ints, pooled: Floats, sums: Floats, sizes: Floats
) -> None:
    """A piece is a range of fields, and `sizes[piece]` gets the total size of its terms.

    A sum starts at its id's first occurrence, so no pass has to clear them.
    """
    (rows, pitch), fields, places = pooled.shape, len(starts) - 1, stack_words(MOST_FIELDS)
    own = range(fields * piece // len(sizes), fields * (piece + 1) // len(sizes))
    dim, height, own_sizes = known_dim(width, pitch // fields), MOST_FIELDS // len(own), broadcast(0)
    seen, repeats = stack_words(MOST_FIELDS), stack_words(MOST_FIELDS)
    ahead = (PREFETCH_FLOATS // (len(own) * dim) + 1) * pitch
    for top in range(0, rows, height):
        bottom = min(top + height, rows)
        _transpose(numbers, starts, dim, own, top, bottom, places)
        _mark_repeats(numbers, rows, own, top, bottom, seen, repeats)
        n, last = 0, (bottom - top) * len(own) - 1
        for row in range(top, bottom):
            for field in own:
                to, at, repeat, size = i64(places[n]), row * pitch + field * dim, repeats[n], broadcast(0)
                prefetch(pooled, at + ahead)
                prefetch(sums, places[min(n + _AHEAD, last)])
                for k in range(0, dim, LANES):
                    term = load(pooled, at + k, dim - k)
                    save(sums, to + k, dim - k, if_positive(repeat, load(sums, to + k, dim - k)) + term)
                    size = size + absolute(term)
                n, own_sizes = n + 1, own_sizes + size
    sizes[piece] = sum_lanes(own_sizes)
