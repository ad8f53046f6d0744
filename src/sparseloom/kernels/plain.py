"""`pool`'s two kernels for the commonest grid: one id a bag, no weights, and a table of one dim for each field.

Then a row's entries are known without their spots, so the matrix can be gone through in the order that it lies in
memory, which is half as fast again as a column at a time.
"""

from sparseloom.kernels.crew import parallel
from sparseloom.kernels.jit import Floats, Indices, Ints, Native, i64, inline, kernel, u64
from sparseloom.kernels.memory import BEYOND_THE_CACHE, FLOATS_AHEAD
from sparseloom.kernels.simd import LANES, add_row, clear_row, copy_row, load, prefetch, stack_words, stream
from sparseloom.kernels.widths import Width, known_dim

MOST_FIELDS = 4096


@inline
def _transpose(numbers: Indices, starts: Ints, dim: int, top: int, bottom: int, places: Native) -> None:
    """Where the ids' rows start, for some rows of the grid. Taking the fields in turn would thrash the cache."""
    fields = len(starts) - 1
    rows = len(numbers) // fields
    for field in range(fields):
        start = starts[field]
        for row in range(top, bottom):
            places[(row - top) * fields + field] = start + dim * numbers[u64(field * rows + row)]


@parallel
def pool(
    piece: int,
    seat: int,
    pieces: int,
    width: Width,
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
        _transpose(numbers, starts, dim, first + top, first + min(top + height, last), places)
        for n in range(min(height, last - top) * fields):
            to, at = top * pitch + n * dim, i64(places[n])
            if dim % LANES == 0 and rows * pitch >= BEYOND_THE_CACHE:
                for k in range(0, dim, LANES):
                    stream(pooled, to + k, load(values, at + k, LANES))
            else:
                prefetch(pooled, to + FLOATS_AHEAD)
                copy_row(pooled, to, values, at, dim)


@kernel
def sum_gradients(width: Width, numbers: Indices, starts: Ints, pooled: Floats, sums: Floats) -> None:
    """For one thread. Several would each fetch whole rows to use a part, so they go by columns."""
    (rows, pitch), fields, places = pooled.shape, len(starts) - 1, stack_words(MOST_FIELDS)
    dim, height = known_dim(width, pitch // fields), MOST_FIELDS // fields
    clear_row(sums, 0, len(sums))
    for top in range(0, rows, height):
        _transpose(numbers, starts, dim, top, min(top + height, rows), places)
        for n in range(min(height, rows - top) * fields):
            prefetch(pooled, top * pitch + n * dim + FLOATS_AHEAD)
            add_row(sums, i64(places[n]), pooled, top * pitch + n * dim, dim)
