"""The matrix product of the fused models.

Each element is one chain of fused multiply-adds, in the order of the inner index. So, unlike a BLAS's, its bits don't
depend on the number of rows, on how they are blocked or on the processor's vector width. It also needs no GIL.
A target without fused multiply-add rounds each product, so the target is recorded with a checkpoint's environment.

The right matrix is copied a *panel* at a time, of `_TILE_COLUMNS` columns and up to `_MAX_DEPTH` rows, which stays in
the nearest cache. Against it, the result is updated a *tile* at a time, which stays in three quarters of the vector
registers.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparseloom.kernels.jit import Native, inline, target
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import clear_row, copy_row, floats_at, prefetch, splat

TILE_ROWS = 6
if target().has("avx512f"):
    _TILE_COLUMNS = 64
    _MAX_DEPTH = 132
else:
    _TILE_COLUMNS = 16
    _MAX_DEPTH = 320
_HALF_TILE_COLUMNS = _TILE_COLUMNS // 2

SCRATCH_FLOATS = (_MAX_DEPTH + TILE_ROWS) * _TILE_COLUMNS
"""What a product needs for a panel, and then for a tile that is cut off by the result's edge."""


class Matrix(NamedTuple):
    """A float32 matrix whose element (i, j) lies `i * row_stride + j * column_stride` floats after the address."""

    address: int
    row_stride: int
    column_stride: int


@inline
def row_of(matrix: Matrix, i: int) -> Native:
    """Return a pointer to the start of row i."""
    return floats_at(matrix.address + 4 * i * matrix.row_stride)


@inline
def submatrix(matrix: Matrix, i: int, j: int) -> Matrix:
    """Return `matrix[i:, j:]`."""
    address = matrix.address + 4 * (i * matrix.row_stride + j * matrix.column_stride)
    return Matrix(address, matrix.row_stride, matrix.column_stride)


@inline
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.address, matrix.column_stride, matrix.row_stride)


def _define_add_to_tile(_: Any, tile: Any, left: Any, num_rows: Any, panel: Any, depth: Any, num_columns: Any) -> Any:
    """Add `left[:TILE_ROWS, :depth] @ panel[:depth, :num_columns]` to a tile.

    `panel` is an address, and `num_columns` a constant. If `left` has only `num_rows`, its last one repeats.
    """
    width = num_columns.literal_value
    float_type = ir.FloatType()
    vector_type = ir.VectorType(float_type, width)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile, left, num_rows, panel, depth, _ = values
        tile_address, tile_row_stride, _ = cgutils.unpack_tuple(builder, tile)
        left_address, left_row_stride, left_column_stride = cgutils.unpack_tuple(builder, left)
        int64 = num_rows.type
        multiply_add_type = ir.FunctionType(vector_type, [vector_type] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, multiply_add_type, f"llvm.fmuladd.v{width}f32")

        def pointer(address: Any, index: Any, stride: Any, element_type: Any) -> Any:
            floats = builder.inttoptr(address, float_type.as_pointer())
            return builder.bitcast(builder.gep(floats, [builder.mul(index, stride)]), element_type.as_pointer())

        left_rows = []
        tile_rows = []
        sums = []
        for i in map(int64, range(TILE_ROWS)):
            existing_i = builder.select(builder.icmp_signed("<", i, num_rows), i, builder.sub(num_rows, int64(1)))
            left_rows.append(builder.ptrtoint(pointer(left_address, existing_i, left_row_stride, float_type), int64))
            tile_rows.append(pointer(tile_address, i, tile_row_stride, vector_type))
            sums.append(cgutils.alloca_once_value(builder, builder.load(tile_rows[-1], align=4)))

        with cgutils.for_range(builder, depth) as loop:
            panel_row = builder.load(pointer(panel, loop.index, int64(_TILE_COLUMNS), vector_type), align=4)
            for left_row, row_sum in zip(left_rows, sums, strict=True):
                factor = builder.load(pointer(left_row, loop.index, left_column_stride, float_type))
                operands = [splat(builder, factor, width), panel_row, builder.load(row_sum)]
                builder.store(builder.call(multiply_add, operands), row_sum)

        for tile_row, row_sum in zip(tile_rows, sums, strict=True):
            builder.store(builder.load(row_sum), tile_row, align=4)

    return types.none(tile, left, types.int64, types.int64, types.int64, num_columns), generate


_add_to_tile: Native = intrinsic(prefer_literal=True)(_define_add_to_tile)


@inline
def _copy(target: Matrix, source: Matrix, num_rows: int, num_columns: int) -> None:
    for i in range(num_rows):
        copy_row(row_of(target, i), 0, row_of(source, i), 0, num_columns)


@inline
def _fill_panel(panel: Matrix, right: Matrix, depth: int, width: int) -> None:
    """Copy `right[:depth, :width]` into the panel, padded with zeros to its whole width."""
    if width == _TILE_COLUMNS:
        _copy(panel, right, depth, _TILE_COLUMNS)  # With a constant width, the copy is unrolled.
    else:
        clear_row(floats_at(panel.address), 0, depth * _TILE_COLUMNS)
        _copy(panel, right, depth, width)


@inline
def _update_tile(result: Matrix, left: Matrix, panel: Matrix, height: int, depth: int, width: int) -> None:
    """Add `left[:height, :depth] @ panel[:depth, :width]` to `result[:height, :width]`."""
    tile = result
    is_cut_off = height != TILE_ROWS or width not in (_TILE_COLUMNS, _HALF_TILE_COLUMNS)
    if is_cut_off:  # So work on a whole tile, in the scratch that follows the panel.
        tile = submatrix(panel, _MAX_DEPTH, 0)
        clear_row(floats_at(tile.address), 0, TILE_ROWS * _TILE_COLUMNS)
        _copy(tile, result, height, width)

    for i in range(TILE_ROWS, 2 * TILE_ROWS):  # The next tile can't start until it has been fetched.
        for j in range(0, _TILE_COLUMNS, FLOATS_PER_LINE):
            prefetch(row_of(result, i), j)

    if width > _HALF_TILE_COLUMNS:
        _add_to_tile(tile, left, height, panel.address, depth, _TILE_COLUMNS)
    else:
        _add_to_tile(tile, left, height, panel.address, depth, _HALF_TILE_COLUMNS)
    if is_cut_off:
        _copy(result, tile, height, width)


@inline
def add_product(
    result: Matrix, left: Matrix, right: Matrix, num_rows: int, num_inner: int, num_columns: int, scratch: int
) -> None:
    """Add `left @ right` to `result`.

    Args:
        result: [num_rows, num_columns]
        left: [num_rows, num_inner]. Only this one may have a column stride other than 1.
        right: [num_inner, num_columns]
        scratch: The address of `SCRATCH_FLOATS` floats.
    """
    panel = Matrix(scratch, _TILE_COLUMNS, 1)
    num_passes = (num_inner + _MAX_DEPTH - 1) // _MAX_DEPTH
    for n in range(num_passes):
        k = num_inner * n // num_passes
        depth = num_inner * (n + 1) // num_passes - k
        for j in range(0, num_columns, _TILE_COLUMNS):
            width = min(_TILE_COLUMNS, num_columns - j)
            _fill_panel(panel, submatrix(right, k, j), depth, width)
            for i in range(0, num_rows, TILE_ROWS):
                height = min(TILE_ROWS, num_rows - i)
                _update_tile(submatrix(result, i, j), submatrix(left, i, k), panel, height, depth, width)
