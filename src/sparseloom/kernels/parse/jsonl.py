"""JSON Lines. Every value is kept as its text, so that no id passes through a float.

The text ends with a line end. Strings are unescaped in place. A fault's detail is its position in the line.
"""

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import COLON, COMMA, NEWLINE, QUOTE, decimal, line_end, past_blanks
from sparseloom.kernels.parse.records import (
    FIRST_FAULT,
    LIST,
    NOTHING,
    REPEATED_NAME,
    TEXT,
    Output,
    add,
    column_of,
    finish,
)

DEEPEST = 64
NOT_JSON, NOT_AN_OBJECT, TOO_DEEP = range(FIRST_FAULT, FIRST_FAULT + 3)

_OBJECT, _ARRAY, _BACKSLASH, _U = b"{[\\u"
_CLOSES = 2  # } and ] come this far after { and [.


def _table(pairs: dict[int, int]) -> Array:
    return np.array([pairs.get(byte, -1) for byte in range(256)], np.int16)


_ESCAPES = _table(dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)))
_HEX = _table({ord(digit): int(digit, 16) for digit in "0123456789abcdefABCDEF"})
_IN_WORD = _table({byte: 1 for byte in range(128) if chr(byte).isalnum() or byte in b"+-."})
# By their last eight bytes. Python writes the last three.
_NULL, *_OTHERS = (u64(int.from_bytes(word)) for word in (b"null", b"true", b"false", b"NaN", b"Infinity"))
_WORDS = tuple(_OTHERS)


@inline
def _code_unit(data: Array, at: int) -> int:
    """The value of the \\uXXXX at this place, or -1."""
    if data[u64(at)] != _BACKSLASH or data[u64(at + 1)] != _U:
        return -1
    unit = 0
    for k in range(at + 2, at + 6):
        if _HEX[data[u64(k)]] < 0:
            return -1
        unit = 16 * unit + i64(_HEX[data[u64(k)]])
    return unit


@inline
def _write_utf8(data: Array, at: int, code: int) -> int:
    more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    data[u64(at)] = ((0xFF80 >> more) & 0xFF if more else 0) | code >> 6 * more
    for k in range(1, more + 1):
        data[u64(at + k)] = 0x80 | (code >> 6 * (more - k)) & 0x3F
    return at + more + 1


@inline
def _string(data: Array, at: int) -> tuple[int, int]:
    """From a string's first byte: where its text now ends, or -1 at a fault, and how far it was read."""
    end = at
    while data[u64(at)] != QUOTE:
        byte = data[u64(at)]
        if byte == NEWLINE:
            return -1, at
        if byte != _BACKSLASH:
            data[u64(end)], end, at = byte, end + 1, at + 1
        elif _ESCAPES[data[u64(at + 1)]] >= 0:
            data[u64(end)], end, at = _ESCAPES[data[u64(at + 1)]], end + 1, at + 2
        else:
            code = _code_unit(data, at)
            if code < 0:
                return -1, at
            at += 6
            low = _code_unit(data, at)
            if 0xD800 <= code < 0xDC00 and 0xDC00 <= low < 0xE000:
                code, at = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00, at + 6
            end = _write_utf8(data, end, 0xFFFD if 0xD800 <= code < 0xE000 else code)
    return end, at + 1


@inline
def _scalar(data: Array, start: int, column: int, in_list: int, out: Output) -> tuple[bool, int]:
    if data[u64(start)] == QUOTE:
        end, at = _string(data, start + 1)
        if end >= 0:
            add(out, column, TEXT | in_list, u64(start + 1), end - start - 1, 1.0)
        return end >= 0, at
    at, word = start, u64(0)
    while _IN_WORD[data[u64(at)]] > 0:
        word, at = word << u64(8) | u64(data[u64(at)]), at + 1
    known = word == _NULL
    for each in _WORDS:
        known |= word == each
    if not ((known and at - start <= 9) or decimal(data, start, at)[0]):
        return False, start
    add(out, column, (NOTHING if word == _NULL else TEXT) | in_list, u64(start), at - start, 1.0)
    return True, at


@inline
def _object(data: Array, at: int, stack: Ints, out: Output) -> tuple[int, int]:
    """A line's fault and how far it was read. `stack` has each open bracket, and the column that it belongs to."""
    if data[u64(at)] != _OBJECT:
        return NOT_AN_OBJECT, at
    depth, arrays, column = 0, 0, -1
    while True:  # At a value.
        byte, opened = i64(data[u64(at)]), False
        if byte in (_OBJECT, _ARRAY):
            if depth == DEEPEST:
                return TOO_DEEP, at
            stack[u64(depth)], depth = column << 8 | byte, depth + 1
            if byte == _ARRAY:
                arrays += 1
                add(out, column, LIST, u64(0), 0, 1.0)
            at = past_blanks(data, at + 1)
            opened = data[u64(at)] != byte + _CLOSES
        else:
            good, at = _scalar(data, at, column, LIST if arrays else 0, out)
            if not good:
                return NOT_JSON, at
        if not opened:
            at = past_blanks(data, at)
            while data[u64(at)] == (stack[u64(depth - 1)] & 0xFF) + _CLOSES:
                depth, at = depth - 1, past_blanks(data, at + 1)
                arrays -= stack[u64(depth)] & 0xFF == _ARRAY
                if depth == 0:
                    return 0 if data[u64(at)] == NEWLINE else NOT_JSON, at
            if data[u64(at)] != COMMA:
                return NOT_JSON, at
            at = past_blanks(data, at + 1)
        column = stack[u64(depth - 1)] >> 8
        if stack[u64(depth - 1)] & 0xFF == _OBJECT:
            if data[u64(at)] != QUOTE:
                return NOT_JSON, at
            start = at + 1
            end, at = _string(data, start)
            at = past_blanks(data, at)
            if end < 0 or data[u64(at)] != COLON:
                return NOT_JSON, at
            column, repeated = column_of(out, data, start, end, column)
            if repeated and not arrays:
                return REPEATED_NAME, at
            at = past_blanks(data, at + 1)


@kernel
def parse(data: Array, stack: Ints, out: Output) -> int:
    """Returns the number of lines."""
    at = line = 0
    while at < len(data):
        begin, at = at, past_blanks(data, at)
        if data[u64(at)] != NEWLINE:
            fault, at = _object(data, at, stack, out)
            finish(out, line, fault, at - begin)
        at, line = line_end(data, at) + 1, line + 1
    return line
