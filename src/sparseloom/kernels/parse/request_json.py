"""A request's list of instances, when they hold only single values written without escapes.

The kernel only finds where each column's values are. At anything else, good or bad, it gives up, and the request is
left to a full parser. The text ends with `PADDING`, at whose first zero byte every loop stops.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.kernels.jit import Native, inline, kernel, u64
from sparseloom.kernels.parse.lexing import (
    BACKSLASH,
    COLON,
    COMMA,
    LOWER_CASE_BIT,
    MINUS,
    NEWLINE,
    POINT,
    QUOTE,
    SPACE,
    ZERO,
    eight_bytes,
    is_blank,
    is_sign,
)

PADDING = bytes(8)

_OPEN_OBJECT = ord("{")
_CLOSE_OBJECT = ord("}")
_CLOSE_ARRAY = ord("]")
_SMALL_E = ord("e")
_NULL = u64(int.from_bytes(b"null", "little"))
_TRUE = u64(int.from_bytes(b"true", "little"))
_FALSE = u64(int.from_bytes(b"false", "little"))

_FNV_SEED = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3

_GIVE_UP = -1
"""Stands for a position."""

# These stand for a key's column.
_UNKNOWN = -1
_UNCLEAR = -2


class Names(NamedTuple):
    """A hash table that finds a column whatever the case of its letters, and the names to check that against."""

    hashes: Ids  # [slots]
    columns: Ints  # [slots], or -1 in a free slot
    text: Array  # The names in UTF-8, one after another.
    text_offsets: Ints  # [columns + 1]

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        """Return the table for the columns with these names."""
        encoded = [name.encode() for name in names]
        folded = [name.casefold().encode() for name in names]
        num_slots = 8 << len(names).bit_length()
        hashes = np.zeros(num_slots, np.uint64)
        columns = np.full(num_slots, -1, np.int64)
        for column, spelling in (*enumerate(encoded), *enumerate(folded)):
            hashed = _hash_without_case(spelling)
            slot = hashed % num_slots
            while columns[slot] >= 0:
                slot = (slot + 1) % num_slots
            hashes[slot] = hashed
            columns[slot] = column
        return cls(
            hashes=hashes,
            columns=columns,
            text=np.frombuffer(b"".join(encoded), np.uint8),
            text_offsets=np.cumsum([0, *map(len, encoded)]),
        )


def _hash_without_case(name: bytes) -> int:
    """Return the FNV-1a hash that `_key` computes."""
    hashed = _FNV_SEED
    for byte in name:
        hashed = (hashed ^ (byte | LOWER_CASE_BIT)) * _FNV_PRIME % 2**64
    return hashed


@inline
def _past_whitespace(data: Array, at: int) -> int:
    while is_blank(data[u64(at)]) or data[u64(at)] == NEWLINE:
        at += 1
    return at


@inline
def _is_plain(byte: Native) -> bool:
    """Tell whether a byte of a string stands for itself."""
    return bool((byte != QUOTE) & (byte != BACKSLASH) & (byte >= SPACE))


@inline
def _is_name_of(names: Names, column: int, data: Array, start: int, stop: int) -> bool:
    """Tell whether the text is this column's name, byte for byte."""
    name_start = names.text_offsets[u64(column)]
    size = stop - start
    if names.text_offsets[u64(column + 1)] - name_start != size:
        return False
    same = 0
    while same < size and names.text[u64(name_start + same)] == data[u64(start + same)]:
        same += 1
    return same == size


@inline
def _key(data: Array, start: int, names: Names) -> tuple[int, int]:
    """Return where a key stops, and its column. That is _UNCLEAR if it may be another spelling of a column's name."""
    at = start
    hashed = u64(_FNV_SEED)
    all_bits = 0
    while _is_plain(data[u64(at)]):
        hashed = (hashed ^ u64(data[u64(at)] | LOWER_CASE_BIT)) * u64(_FNV_PRIME)
        all_bits |= data[u64(at)]
        at += 1

    # Beyond ASCII, the hash doesn't bring a letter's two cases together.
    verdict = _UNCLEAR if all_bits >= 0x80 else _UNKNOWN
    mask = u64(len(names.hashes) - 1)
    slot = hashed & mask
    while names.columns[slot] >= 0:
        if names.hashes[slot] == hashed:
            column = names.columns[slot]
            if _is_name_of(names, column, data, start, at):
                return at, column
            verdict = _UNCLEAR
        slot = (slot + u64(1)) & mask
    return at, verdict


@inline
def _digits_end(data: Array, start: int) -> int:
    """Return where a run of digits ends, or _GIVE_UP if there are none."""
    at = start
    while u64(data[u64(at)]) - u64(ZERO) <= u64(9):
        at += 1
    return at if at > start else _GIVE_UP


@inline
def _number_end(data: Array, at: int) -> int:
    """Return where a number in JSON's form ends, or _GIVE_UP."""
    at += data[u64(at)] == MINUS
    at = at + 1 if data[u64(at)] == ZERO else _digits_end(data, at)
    if at >= 0 and data[u64(at)] == POINT:
        at = _digits_end(data, at + 1)
    if at >= 0 and data[u64(at)] | LOWER_CASE_BIT == _SMALL_E:
        at = _digits_end(data, at + 1 + is_sign(data[u64(at + 1)]))
    return at


@inline
def _value(data: Array, start: int) -> tuple[int, int, int]:
    """Return where a value's text starts and stops, and the position after the value or _GIVE_UP. null has no text."""
    if data[u64(start)] == QUOTE:
        stop = start + 1
        while _is_plain(data[u64(stop)]):
            stop += 1
        end = stop + 1 if data[u64(stop)] == QUOTE else _GIVE_UP
        return start + 1, stop, end

    word = eight_bytes(data, start)
    if word & u64(0xFFFFFFFF) == _NULL:
        return start, start, start + 4
    if word & u64(0xFFFFFFFF) == _TRUE:
        return start, start + 4, start + 4
    if word & u64(0xFFFFFFFFFF) == _FALSE:
        return start, start + 5, start + 5
    end = _number_end(data, start)
    return start, end, end


@inline
def _instance(data: Array, at: int, names: Names, starts: Array, sizes: Array, instance: int) -> int:
    """Note where one object's values are, and return the position after it or _GIVE_UP."""
    if data[u64(at)] != _OPEN_OBJECT:
        return _GIVE_UP
    at = _past_whitespace(data, at + 1)
    has_more = data[u64(at)] != _CLOSE_OBJECT
    while has_more:
        if data[u64(at)] != QUOTE:
            return _GIVE_UP
        at, column = _key(data, at + 1, names)
        if column == _UNCLEAR or data[u64(at)] != QUOTE:
            return _GIVE_UP
        at = _past_whitespace(data, at + 1)
        if data[u64(at)] != COLON:
            return _GIVE_UP

        start, stop, at = _value(data, _past_whitespace(data, at + 1))
        if at < 0:
            return _GIVE_UP
        if column >= 0:
            starts[u64(column), u64(instance)] = start
            sizes[u64(column), u64(instance)] = stop - start

        at = _past_whitespace(data, at)
        has_more = data[u64(at)] == COMMA
        if has_more:
            at = _past_whitespace(data, at + 1)
    if data[u64(at)] != _CLOSE_OBJECT:
        return _GIVE_UP
    return at + 1


@kernel
def scan(data: Array, at: int, names: Names, starts: Array, sizes: Array) -> tuple[int, int]:
    """Find the values in a list of objects, from just inside its bracket.

    starts, sizes: [columns, most instances] uint32, zeros that are written over. A value that is left out starts at 0.

    Returns the number of instances and the position after the list, or 0 and 0 if it gives up.
    """
    for instance in range(starts.shape[1]):
        at = _instance(data, _past_whitespace(data, at), names, starts, sizes, instance)
        if at < 0:
            break
        at = _past_whitespace(data, at)
        if data[u64(at)] == _CLOSE_ARRAY:
            return instance + 1, at + 1
        if data[u64(at)] != COMMA:
            break
        at += 1
    return 0, 0
