"""Standard normal numbers from a stream of `hashing`, a vector at a time. They are part of the stored format.

Each lies evenly between two of the distribution's quantiles, which takes no call to a maths library. A draw's highest
12 bits choose the interval, and its next 24 the place within it.
"""

from statistics import NormalDist
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sparseloom.arrays import Floats
from sparseloom.kernels.jit import Native, inline, u64
from sparseloom.kernels.simd import LANES, splat, vector_type
from sparseloom.kernels.table.hashing import GOLDEN, MIX_FACTORS, MIX_SHIFTS

# Rounded so that no maths library's last bit shows. Ending at 4 gives the outermost intervals the mean of the tails
# that they stand for.
_QUANTILES: Floats = np.array(
    [-4.0, *(round(NormalDist().inv_cdf(k / 4096) * 65536) / 65536 for k in range(1, 4096)), 4.0], np.float32
)

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_WORDS = ir.VectorType(_I64, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


def _each(number: int) -> Any:
    return ir.Constant(_WORDS, [int(number)] * LANES)


def _draws(builder: Any, state: Any) -> Any:
    """Generate `hashing.draw` of the counters from 0 to LANES. LLVM doesn't vectorise so short a loop well."""
    steps = ir.Constant(_WORDS, [int(GOLDEN) * (lane + 1) % 2**64 for lane in range(LANES)])
    words = builder.add(splat(builder, state), steps)
    for shift, factor in zip(MIX_SHIFTS, (*MIX_FACTORS, 1), strict=True):
        words = builder.mul(builder.xor(words, builder.lshr(words, _each(shift))), _each(factor))
    return words


def _interval_ends(builder: Any, quantiles: Any, intervals: Any) -> list[Any]:
    """Generate the vectors `quantiles[intervals]` and `quantiles[intervals + 1]`. Loading pairs beats a gather."""
    pairs = _each(0)
    for lane in map(_I32, range(LANES)):
        low = builder.gep(quantiles, [builder.extract_element(intervals, lane)])
        pairs = builder.insert_element(pairs, builder.load(builder.bitcast(low, _I64.as_pointer()), align=4), lane)
    ends = builder.bitcast(pairs, ir.VectorType(ir.FloatType(), 2 * LANES))
    lanes = [ir.Constant(ir.VectorType(_I32, LANES), list(range(end, 2 * LANES, 2))) for end in (0, 1)]
    return [builder.shuffle_vector(ends, ends, chosen) for chosen in lanes]


def _first_normals(_: Any, quantiles: Any, stream: Any) -> Any:
    """Return the vector of a stream's first normals."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = context.make_array(signature.args[0])(context, builder, values[0]).data
        bits = _draws(builder, values[1])
        low, high = _interval_ends(builder, table, builder.lshr(bits, _each(52)))
        place = builder.trunc(builder.lshr(builder.shl(bits, _each(12)), _each(40)), ir.VectorType(_I32, LANES))
        fraction = builder.fmul(builder.sitofp(place, _FLOATS), ir.Constant(_FLOATS, [2.0**-24] * LANES))
        return builder.fadd(low, builder.fmul(builder.fsub(high, low), fraction))

    return vector_type(quantiles, types.uint64), generate


_from_quantiles: Native = intrinsic(_first_normals)


@inline
def normals(stream: Native, first: int) -> Native:
    """Return a vector of standard normals, from a stream's draw number `first` on."""
    return _from_quantiles(_QUANTILES, stream + u64(first) * GOLDEN)
