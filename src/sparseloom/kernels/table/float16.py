"""float16 weights, converted by integer arithmetic so that every processor gives the same bits.

A "half" is the 16 bits of a float16, as an integer.
"""

from sparseloom.kernels.jit import Native, f32, i64, inline, u32, u64
from sparseloom.kernels.table.hashing import draw

_SIGN = 0x8000
_LEAST_NORMAL_HALF = 0x400
_LARGEST_BITS = 0x477FE000  # 65504, as a float32.
_LEAST_NORMAL_BITS = 0x38800000  # 2 ** -14, as a float32.
_DROPPED_BITS = 13  # Of a float32's fraction.
_DROPPED_MASK = (1 << _DROPPED_BITS) - 1
_REBIAS = (127 - 15) << 10  # The difference between the two exponents' biases, where a half has its exponent.


@inline
def widen(half: Native) -> Native:
    """Return the float32 of the same value."""
    magnitude = i64(half) & 0x7FFF
    if magnitude < _LEAST_NORMAL_HALF:
        value = f32(magnitude) * f32(2.0**-24)
    else:
        value = u32((magnitude + _REBIAS) << _DROPPED_BITS).view(f32)
    return -value if half & _SIGN else value


@inline
def _unrounded(value: Native) -> tuple[int, int]:
    """Return a half's sign bit, and its other bits with `_DROPPED_BITS` more below them. It saturates at 65504."""
    bits = i64(f32(value).view(u32))
    sign = (bits >> 16) & _SIGN
    magnitude = min(bits & 0x7FFFFFFF, _LARGEST_BITS)
    if magnitude >= _LEAST_NORMAL_BITS:
        return sign, magnitude - (_REBIAS << _DROPPED_BITS)
    scaled = abs(value) * 2.0**37  # A subnormal half counts in units of 2 ** -24.
    inexact = scaled != i64(scaled)  # Kept in the last bit, so that it breaks a tie.
    return sign, i64(scaled) | inexact


@inline
def nearest(value: Native) -> int:
    """Return the nearest half. Ties go to even, as in NumPy."""
    sign, unrounded = _unrounded(value)
    is_odd = (unrounded >> _DROPPED_BITS) & 1
    return int(sign | (unrounded + (_DROPPED_MASK >> 1) + is_odd) >> _DROPPED_BITS)


@inline
def round_row(floats: Native, halves: Native, dim: int, stream: Native) -> None:
    """Round `floats` [dim] into `halves` [dim], up with the probability of the part that is lost.

    That way, steps too small for float16 still add up.
    """
    for k in range(dim):
        sign, unrounded = _unrounded(floats[k])
        noise = i64(draw(stream, k >> 2) >> u64(16 * (k & 3))) & _DROPPED_MASK  # One draw serves four weights.
        halves[k] = sign | (unrounded + noise) >> _DROPPED_BITS
