"""float16 weights, converted by integer arithmetic so that every processor gives the same bits."""

from sparseloom.kernels.jit import Native, f32, i64, inline, u32, u64
from sparseloom.kernels.table.hashing import draw

LARGEST = 65504.0

_LARGEST_BITS, _LEAST_NORMAL_BITS = 0x477FE000, 0x38800000  # As float32.
_DROPPED = 13  # Bits of a float32's fraction.
_NOISE = (1 << _DROPPED) - 1
_REBIAS = (127 - 15) << 10


@inline
def widen(half: Native) -> Native:
    size = i64(half) & 0x7FFF
    value = f32(size) * f32(2.0**-24) if size < 0x400 else u32((size + _REBIAS) << _DROPPED).view(f32)
    return -value if half & 0x8000 else value


@inline
def _fixed(value: Native) -> tuple[int, int]:
    """The sign bit of a half, and the rest with `_DROPPED` more bits. It saturates at `LARGEST`."""
    bits = i64(f32(value).view(u32))
    sign, size = bits >> 16 & 0x8000, min(bits & 0x7FFFFFFF, _LARGEST_BITS)
    if size >= _LEAST_NORMAL_BITS:
        return sign, size - (_REBIAS << _DROPPED)
    scaled = abs(value) * 2.0**37
    return sign, i64(scaled) | (scaled != i64(scaled))


@inline
def nearest(value: Native) -> int:
    """Ties go to even, as in NumPy."""
    sign, fixed = _fixed(value)
    return int(sign | (fixed + (_NOISE >> 1) + (fixed >> _DROPPED & 1)) >> _DROPPED)


@inline
def round_row(floats: Native, halves: Native, dim: int, stream: Native) -> None:
    """Round up with the probability of the part that is lost, so that steps too small for float16 still add up."""
    for k in range(dim):
        sign, fixed = _fixed(floats[k])
        noise = i64(draw(stream, k >> 2) >> u64(16 * (k & 3))) & _NOISE
        halves[k] = sign | (fixed + noise) >> _DROPPED
