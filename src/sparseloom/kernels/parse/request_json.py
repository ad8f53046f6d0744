"""A request's list of instances, when they hold only single values written without escapes.

The kernel only finds where each column's values are. At anything else, good or bad, it gives up, and the request is
left to a full parser. The text ends with a zero byte, at which every loop stops.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import COLON, COMMA, NEWLINE, QUOTE, SPACE, eight_bytes, is_blank

PADDING = bytes(8)
_OBJECT, _OBJECT_END, _ARRAY_END, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO, _E = b"{}]\\-+.0e"
_NULL, _TRUE, _FALSE = (u64(int.from_bytes(word, "little")) for word in (b"null", b"true", b"false"))
_SEED, _PRIME = 0xCBF29CE484222325, 0x100000001B3  # FNV-1a's.
_CASE = 0x20


class Names(NamedTuple):
    """A hash table that finds a column whatever the case of its letters, and the names to check that against."""

    hashes: Ids
    columns: Ints
    text: Array
    bounds: Ints

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        size, encoded = 8 << len(names).bit_length(), [name.encode() for name in names]
        hashes, columns = np.zeros(size, np.uint64), np.full(size, -1, np.int64)
        for column, spelling in (*enumerate(encoded), *enumerate(name.casefold().encode() for name in names)):
            hashed = _SEED
            for byte in spelling:
                hashed = (hashed ^ (byte | _CASE)) * _PRIME % 2**64
            slot = hashed % size
            while columns[slot] >= 0:
                slot = (slot + 1) % size
            hashes[slot], columns[slot] = hashed, column
        return cls(hashes, columns, np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)]))


_STRANGER, _UNCLEAR = -1, -2


@inline
def _skip(data: Array, at: int) -> int:
    while is_blank(data[u64(at)]) or data[u64(at)] == NEWLINE:
        at += 1
    return at


@inline
def _is_plain(byte: Native) -> bool:
    return bool((byte != QUOTE) & (byte != _BACKSLASH) & (byte >= SPACE))


@inline
def _key(data: Array, start: int, names: Names) -> tuple[int, int]:
    """Where it ends, and its column. It is unclear if it may be another spelling of one."""
    at, hashed, bits = start, u64(_SEED), 0
    while _is_plain(data[u64(at)]):
        hashed, bits, at = (hashed ^ u64(data[u64(at)] | _CASE)) * u64(_PRIME), bits | data[u64(at)], at + 1
    mask = u64(len(names.hashes) - 1)
    slot, found = hashed & mask, _UNCLEAR if bits >= 0x80 else _STRANGER
    while names.columns[slot] >= 0:
        if names.hashes[slot] == hashed:
            column, found = names.columns[slot], _UNCLEAR
            first, same = names.bounds[u64(column)], 0
            if names.bounds[u64(column + 1)] - first == at - start:
                while same < at - start and names.text[u64(first + same)] == data[u64(start + same)]:
                    same += 1
                if same == at - start:
                    return at, column
        slot = (slot + u64(1)) & mask
    return at, found


@inline
def _digits(data: Array, start: int) -> int:
    """Where they end, or -1 if there are none."""
    at = start
    while u64(data[u64(at)]) - u64(_ZERO) <= u64(9):
        at += 1
    return at if at > start else -1


@inline
def _number(data: Array, at: int) -> int:
    at += data[u64(at)] == _MINUS
    at = at + 1 if data[u64(at)] == _ZERO else _digits(data, at)
    if at >= 0 and data[u64(at)] == _POINT:
        at = _digits(data, at + 1)
    if at >= 0 and data[u64(at)] | _CASE == _E:
        at = _digits(data, at + 1 + ((data[u64(at + 1)] == _MINUS) | (data[u64(at + 1)] == _PLUS)))
    return at


@inline
def _value(data: Array, start: int) -> tuple[int, int, int]:
    """Where its text starts and stops, and where it ends itself, or -1."""
    if data[u64(start)] == QUOTE:
        at = start + 1
        while _is_plain(data[u64(at)]):
            at += 1
        return start + 1, at, at + 1 if data[u64(at)] == QUOTE else -1
    word = eight_bytes(data, start)
    if word & u64(0xFFFFFFFF) == _NULL:
        return start, start, start + 4
    if word & u64(0xFFFFFFFF) == _TRUE:
        return start, start + 4, start + 4
    end = start + 5 if word & u64(0xFFFFFFFFFF) == _FALSE else _number(data, start)
    return start, end, end


@kernel
def scan(data: Array, at: int, names: Names, starts: Array, sizes: Array) -> tuple[int, int]:
    """From just inside a list of objects: their number, or 0 to give up, and where the list ends.

    `starts` and `sizes` are [columns, most rows] and begin as zeros, so a value that is left out starts at 0.
    """
    for row in range(starts.shape[1]):
        at = _skip(data, at)
        if data[u64(at)] != _OBJECT:
            break
        at = _skip(data, at + 1)
        more = data[u64(at)] != _OBJECT_END
        while more:
            if data[u64(at)] != QUOTE:
                return 0, at
            at, column = _key(data, at + 1, names)
            if column == _UNCLEAR or data[u64(at)] != QUOTE:
                return 0, at
            at = _skip(data, at + 1)
            if data[u64(at)] != COLON:
                return 0, at
            start, stop, at = _value(data, _skip(data, at + 1))
            if at < 0:
                return 0, at
            if column >= 0:
                starts[u64(column), u64(row)], sizes[u64(column), u64(row)] = start, stop - start
            at = _skip(data, at)
            more = data[u64(at)] == COMMA
            if more:
                at = _skip(data, at + 1)
        if data[u64(at)] != _OBJECT_END:
            break
        at = _skip(data, at + 1)
        if data[u64(at)] != COMMA:
            return row + 1 if data[u64(at)] == _ARRAY_END else 0, i64(at + 1)
        at += 1
    return 0, at
