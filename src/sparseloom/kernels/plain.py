"""`pool`'s two kernels for the commonest grid: one id a bag, no weights, and a table of one dim for each field.

Then a row's entries are known without their spots, so the matrix can be gone through in the order that it lies in
memory, which is half as fast again as a column at a time. A thread pools some rows, and sums some fields.
"""

from sparseloom.kernels.crew import parallel
from sparseloom.kernels.jit import Floats, Indices, Ints, Native, i64, inline, u64
from sparseloom.kernels.simd import add_row, clear_row, copy_row, prefetch, stack_words
from sparseloom.kernels.widths import Width, known_dim

MOST_FIELDS = 4096
_FLOATS_AHEAD = 512  # The processor's own prefetcher stops at each page's end.


@inline
def _transpose(numbers: Indices, starts: Ints, dim: int, rows: int, tile: Native, places: Native) -> None:
    """Where the rows of a tile's ids start, row by row. Reading a number from each field in turn would thrash the cache."""
    top, bottom, left, right = tile
    for field in range(left, right):
        start = starts[u64(field)]
        for row in range(top, bottom):
            places[(row - top) * (right - left) + field - left] = start + dim * numbers[u64(field * rows + row)]


@parallel
def pool(
    piece: int, seat: int, pieces: int, width: Width, numbers: Indices, starts: Ints, values: Floats, pooled: Floats
) -> None:
    (rows, pitch), fields, places = pooled.shape, len(starts) - 1, stack_words(MOST_FIELDS)
    dim, height, last = known_dim(width, pitch // fields), MOST_FIELDS // fields, rows * (piece + 1) // pieces
    for top in range(rows * piece // pieces, last, height):
        _transpose(numbers, starts, dim, rows, (top, min(top + height, last), 0, fields), places)
        for n in range(min(height, last - top) * fields):
            prefetch(pooled, top * pitch + n * dim + _FLOATS_AHEAD)
            copy_row(pooled, top * pitch + n * dim, values, i64(places[n]), dim)


@parallel
def sum_gradients(
    piece: int, seat: int, pieces: int, width: Width, numbers: Indices, starts: Ints, pooled: Floats, sums: Floats
) -> None:
    (rows, pitch), fields, places = pooled.shape, len(starts) - 1, stack_words(MOST_FIELDS)
    dim, left, right = known_dim(width, pitch // fields), fields * piece // pieces, fields * (piece + 1) // pieces
    height, ahead = MOST_FIELDS // (right - left), -(-_FLOATS_AHEAD // pitch) * pitch
    clear_row(sums, starts[left], starts[right] - starts[left])
    for top in range(0, rows, height):
        _transpose(numbers, starts, dim, rows, (top, min(top + height, rows), left, right), places)
        for row in range(min(height, rows - top)):
            for n in range(right - left):
                at = (top + row) * pitch + (left + n) * dim
                prefetch(pooled, at + ahead)
                add_row(sums, i64(places[row * (right - left) + n]), pooled, at, dim)
