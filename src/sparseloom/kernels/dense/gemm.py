"""The matrix product of the fused models.

Each element is one chain of fused multiply-adds, in the order of the inner index. So, unlike a BLAS's, its bits don't
depend on the number of rows, on how they are blocked or on the processor's vector width. It also needs no GIL.
A target without fused multiply-add rounds each product, so the target is recorded with a checkpoint's environment.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparseloom.kernels.jit import Native, inline, target
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import clear_row, copy_row, floats_at, prefetch, splat

# A tile of the result stays in three quarters of the vector registers, and the panel that it is multiplied by in the
# nearest cache.
TILE_ROWS = 6
_TILE_COLUMNS, _DEEPEST = (64, 132) if target().has("avx512f") else (16, 320)
_NARROW = _TILE_COLUMNS // 2
SCRATCH = (_DEEPEST + TILE_ROWS) * _TILE_COLUMNS
"""Floats."""


class Matrix(NamedTuple):
    """Element (i, j) is the float number `i * pitch + j * step` from the address."""

    address: int
    pitch: int
    step: int


def _add_to_tile(_: Any, tile: Any, pitch: Any, left: Any, rows: Any, panel: Any, depth: Any, columns: Any) -> Any:
    """tile += left @ panel, for a constant number of columns. If `left` has too few `rows`, its last repeats."""
    width = columns.literal_value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile, pitch, left, rows, panel, depth, _ = values
        word, vector = rows.type, ir.VectorType(ir.FloatType(), width)
        address, left_pitch, left_step = cgutils.unpack_tuple(builder, left)
        name, kind = f"llvm.fmuladd.v{width}f32", ir.FunctionType(vector, [vector] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)

        def at(start: Any, count: Any, step: Any, kind: Any) -> Any:
            floats = builder.inttoptr(start, ir.FloatType().as_pointer())
            return builder.bitcast(builder.gep(floats, [builder.mul(count, step)]), kind.as_pointer())

        targets, sources, sums = [], [], []
        for r in map(word, range(TILE_ROWS)):
            own = builder.select(builder.icmp_signed("<", r, rows), r, builder.sub(rows, word(1)))
            sources.append(builder.ptrtoint(at(address, own, left_pitch, ir.FloatType()), word))
            targets.append(at(tile, r, pitch, vector))
            sums.append(cgutils.alloca_once_value(builder, builder.load(targets[-1], align=4)))
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(at(panel, loop.index, word(_TILE_COLUMNS), vector), align=4)
            for source, total in zip(sources, sums, strict=True):
                factor = splat(builder, builder.load(at(source, loop.index, left_step, ir.FloatType())), width)
                builder.store(builder.call(multiply_add, [factor, right, builder.load(total)]), total)
        for row, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), row, align=4)

    return types.none(types.int64, types.int64, left, *[types.int64] * 3, columns), generate


_tile: Native = intrinsic(prefer_literal=True)(_add_to_tile)


@inline
def _from(matrix: Matrix, i: int, j: int) -> Matrix:
    return Matrix(matrix.address + 4 * (i * matrix.pitch + j * matrix.step), matrix.pitch, matrix.step)


@inline
def _copy(to: int, to_pitch: int, at: int, at_pitch: int, rows: int, columns: int) -> None:
    for r in range(rows):
        copy_row(floats_at(to), r * to_pitch, floats_at(at), r * at_pitch, columns)


@inline
def add_product(result: Matrix, left: Matrix, right: Matrix, rows: int, inner: int, columns: int, scratch: int) -> None:
    """result += left @ right. Only `left` may have a step other than 1. `scratch` is an address."""
    panel, edge = scratch, scratch + 4 * _DEEPEST * _TILE_COLUMNS
    passes = -(-inner // _DEEPEST)
    for n in range(passes):
        k = inner * n // passes
        depth = inner * (n + 1) // passes - k
        for j in range(0, columns, _TILE_COLUMNS):
            width, source = min(_TILE_COLUMNS, columns - j), _from(right, k, j).address
            if width == _TILE_COLUMNS:
                _copy(panel, _TILE_COLUMNS, source, right.pitch, depth, _TILE_COLUMNS)
            else:
                clear_row(floats_at(panel), 0, depth * _TILE_COLUMNS)
                _copy(panel, _TILE_COLUMNS, source, right.pitch, depth, width)
            for i in range(0, rows, TILE_ROWS):
                height, corner = min(TILE_ROWS, rows - i), _from(result, i, j).address
                whole = height == TILE_ROWS and width in (_TILE_COLUMNS, _NARROW)
                tile, pitch = (corner, result.pitch) if whole else (edge, _TILE_COLUMNS)
                if not whole:
                    clear_row(floats_at(edge), 0, TILE_ROWS * _TILE_COLUMNS)
                    _copy(edge, pitch, corner, result.pitch, height, width)
                for r in range(TILE_ROWS, 2 * TILE_ROWS):  # The next tile can't start until it has been fetched.
                    for c in range(0, _TILE_COLUMNS, FLOATS_PER_LINE):
                        prefetch(floats_at(corner), r * result.pitch + c)
                if width > _NARROW:
                    _tile(tile, pitch, _from(left, i, k), height, panel, depth, _TILE_COLUMNS)
                else:
                    _tile(tile, pitch, _from(left, i, k), height, panel, depth, _NARROW)
                if not whole:
                    _copy(corner, result.pitch, edge, pitch, height, width)
