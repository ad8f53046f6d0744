"""Hashes and counter-based random numbers. All of them are part of the stored format.

A stream is a uint64 key. Its draws are a function of that key and their number alone, so any thread can make any one.
"""

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.kernels.jit import Native, f32, i64, inline, kernel, u64

GOLDEN = u64(0x9E3779B97F4A7C15)
MIX_SHIFTS = (u64(30), u64(27), u64(31))
MIX_FACTORS = (u64(0xBF58476D1CE4E5B9), u64(0x94D049BB133111EB))

# XXH64's primes.
_P1 = u64(0x9E3779B185EBCA87)
_P2 = u64(0xC2B2AE3D27D4EB4F)
_P3 = u64(0x165667B19E3779F9)
_P4 = u64(0x85EBCA77C2B2AE63)
_P5 = u64(0x27D4EB2F165667C5)


@inline
def mix(word: Native) -> Native:
    """Apply SplitMix64's finaliser, a bijection in which every bit of the input reaches every bit of the output."""
    word = (word ^ (word >> MIX_SHIFTS[0])) * MIX_FACTORS[0]
    word = (word ^ (word >> MIX_SHIFTS[1])) * MIX_FACTORS[1]
    return word ^ (word >> MIX_SHIFTS[2])


@inline
def draw(stream: Native, counter: int) -> Native:
    """Return the 64 random bits of a stream's draw number `counter`."""
    return mix(stream + u64(counter + 1) * GOLDEN)


@inline
def uniform(bits: Native) -> Native:
    """Return a float32 in [0, 1) from 64 random bits."""
    return f32(np.int32(bits >> u64(40))) * f32(2.0**-24)


@kernel
def draws(stream: Native, out: Ids) -> None:
    """Fill `out` with a stream's first draws."""
    for i in range(len(out)):
        out[i] = draw(stream, i)


@kernel
def shuffle(stream: Native, values: Ints) -> None:
    """Shuffle `values` in place, by Fisher and Yates's method."""
    for i in range(1, len(values)):
        j = i64(draw(stream, i) % u64(i + 1))
        values[i], values[j] = values[j], values[i]


@inline
def _rotate(word: Native, bits: int) -> Native:
    return (word << u64(bits)) | (word >> u64(64 - bits))


@inline
def _little_endian(data: Array, at: int, size: int) -> Native:
    word = u64(0)
    for k in range(size):
        word |= u64(data[u64(at + k)]) << u64(8 * k)
    return word


@inline
def _absorb(state: Native, word: Native) -> Native:
    return _rotate(state + word * _P2, 31) * _P1


@inline
def xxh64(data: Array, start: int, stop: int) -> Native:
    """Return XXH64 of the bytes `data[start:stop]`, with seed 0."""
    at = start
    state = _P5
    if stop - start >= 32:
        a = _P1 + _P2
        b = _P2
        c = u64(0)
        d = u64(0) - _P1
        while at + 32 <= stop:
            a = _absorb(a, _little_endian(data, at, 8))
            b = _absorb(b, _little_endian(data, at + 8, 8))
            c = _absorb(c, _little_endian(data, at + 16, 8))
            d = _absorb(d, _little_endian(data, at + 24, 8))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        for accumulator in (a, b, c, d):
            state = (state ^ _absorb(u64(0), accumulator)) * _P1 + _P4
    state += u64(stop - start)

    while at + 8 <= stop:
        state = _rotate(state ^ _absorb(u64(0), _little_endian(data, at, 8)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= stop:
        state = _rotate(state ^ (_little_endian(data, at, 4) * _P1), 23) * _P2 + _P3
        at += 4
    while at < stop:
        state = _rotate(state ^ (_little_endian(data, at, 1) * _P5), 11) * _P1
        at += 1

    state = (state ^ (state >> u64(33))) * _P2
    state = (state ^ (state >> u64(29))) * _P3
    return state ^ (state >> u64(32))
