"""JSON Lines. Every value is kept as its text, so that no id passes through a float.

The text ends with a line end. Strings are unescaped in place. A fault's detail is its position in the line.
"""

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import (
    BACKSLASH,
    COLON,
    COMMA,
    NEWLINE,
    NO_FAULT,
    NO_NUMBER,
    QUOTE,
    decimal,
    line_end,
    past_blanks,
)
from sparseloom.kernels.parse.records import (
    FIRST_FAULT,
    GAP,
    LIST,
    NO_PARENT,
    NOTHING,
    REPEATED_NAME,
    TEXT,
    Output,
    add,
    column_of,
    finish,
)

DEEPEST = 64

NOT_JSON = FIRST_FAULT
NOT_AN_OBJECT = FIRST_FAULT + 1
TOO_DEEP = FIRST_FAULT + 2

_OPEN_OBJECT = ord("{")
_OPEN_ARRAY = ord("[")
_TO_CLOSING = 2
"""In ASCII, } and ] come this far after { and [."""
_SMALL_U = ord("u")

_HIGH_SURROGATES = 0xD800
_LOW_SURROGATES = 0xDC00
_SURROGATES_END = 0xE000
_REPLACEMENT_CHARACTER = 0xFFFD


def _byte_table(values: dict[int, int]) -> Array:
    """Return a value for each of the 256 bytes, which is -1 unless it is given."""
    return np.array([values.get(byte, -1) for byte in range(256)], np.int16)


_ESCAPES = _byte_table(dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)))
_HEX_DIGITS = _byte_table({ord(digit): int(digit, 16) for digit in "0123456789abcdefABCDEF"})
_IN_WORD = _byte_table({byte: 1 for byte in range(128) if chr(byte).isalnum() or byte in b"+-."})

# Words are known by their last eight bytes, so Infinity also stands for -Infinity. Python writes those two and NaN.
_NULL = u64(int.from_bytes(b"null"))
_OTHER_WORDS = tuple(u64(int.from_bytes(word)) for word in (b"true", b"false", b"NaN", b"Infinity"))
_LONGEST_WORD = len("-Infinity")


@inline
def _code_unit(data: Array, at: int) -> int:
    """Return the value of the \\uXXXX at this position, or -1."""
    if data[u64(at)] != BACKSLASH or data[u64(at + 1)] != _SMALL_U:
        return -1
    unit = 0
    for k in range(at + 2, at + 6):
        digit = i64(_HEX_DIGITS[data[u64(k)]])
        if digit < 0:
            return -1
        unit = 16 * unit + digit
    return unit


@inline
def _code_point(data: Array, at: int) -> tuple[int, int]:
    """Return the character of a \\uXXXX or of a pair of surrogates, or -1; and how far it was read."""
    code = _code_unit(data, at)
    if code < 0:
        return -1, at
    low = _code_unit(data, at + 6)
    if _HIGH_SURROGATES <= code < _LOW_SURROGATES and _LOW_SURROGATES <= low < _SURROGATES_END:
        return 0x10000 + ((code - _HIGH_SURROGATES) << 10) + low - _LOW_SURROGATES, at + 12
    if _HIGH_SURROGATES <= code < _SURROGATES_END:
        return _REPLACEMENT_CHARACTER, at + 6
    return code, at + 6


@inline
def _write_utf8(data: Array, at: int, code: int) -> int:
    """Write a character, and return the position after it."""
    continuations = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    length_bits = (0xFF80 >> continuations) & 0xFF if continuations else 0
    data[u64(at)] = length_bits | (code >> 6 * continuations)
    for k in range(1, continuations + 1):
        data[u64(at + k)] = 0x80 | ((code >> 6 * (continuations - k)) & 0x3F)
    return at + continuations + 1


@inline
def _string(data: Array, at: int) -> tuple[int, int]:
    """Unescape a string from its first byte. Return where its text now stops, or -1; and how far it was read."""
    stop = at
    while data[u64(at)] != QUOTE:
        byte = data[u64(at)]
        if byte == NEWLINE:
            return -1, at
        if byte != BACKSLASH:
            data[u64(stop)] = byte
            stop += 1
            at += 1
        elif _ESCAPES[data[u64(at + 1)]] >= 0:
            data[u64(stop)] = _ESCAPES[data[u64(at + 1)]]
            stop += 1
            at += 2
        else:
            code, at = _code_point(data, at)
            if code < 0:
                return -1, at
            stop = _write_utf8(data, stop, code)
    return stop, at + 1


@inline
def _scalar(data: Array, start: int, column: int, list_bit: int, is_item: bool, out: Output) -> tuple[bool, int]:
    """Add a string, number or word to a column. Return whether it is valid, and how far it was read."""
    if data[u64(start)] == QUOTE:
        stop, at = _string(data, start + 1)
        if stop < 0:
            return False, at
        add(out, column, TEXT | list_bit, u64(start + 1), stop - start - 1, 1.0)
        return True, at

    at = start
    word = u64(0)
    while _IN_WORD[data[u64(at)]] > 0:
        word = word << u64(8) | u64(data[u64(at)])
        at += 1
    is_word = word == _NULL
    for other in _OTHER_WORDS:
        is_word |= word == other
    if not (is_word and at - start <= _LONGEST_WORD):
        verdict, _ = decimal(data, start, at)
        if verdict == NO_NUMBER:
            return False, start
    if word == _NULL:
        add(out, column, (GAP if is_item else NOTHING) | list_bit, u64(start), 0, 1.0)
    else:
        add(out, column, TEXT | list_bit, u64(start), at - start, 1.0)
    return True, at


@inline
def _key(data: Array, at: int) -> tuple[int, int]:
    """Read `"name":` from its first quote. Return where the name stops, or -1; and the colon's or fault's position."""
    if data[u64(at)] != QUOTE:
        return -1, at
    stop, at = _string(data, at + 1)
    at = past_blanks(data, at)
    if data[u64(at)] != COLON:
        return -1, at
    return stop, at


@inline
def _innermost(stack: Ints, depth: int) -> tuple[int, int]:
    """Return the innermost open bracket, and the column that it belongs to."""
    packed = stack[u64(depth - 1)]
    return packed & 0xFF, packed >> 8


@inline
def _object(data: Array, at: int, stack: Ints, out: Output) -> tuple[int, int]:
    """Add the values of one line's object. Return its fault, and how far it was read."""
    if data[u64(at)] != _OPEN_OBJECT:
        return NOT_AN_OBJECT, at
    depth = 0
    open_arrays = 0
    column = NO_PARENT
    while True:  # Each round starts at a value.
        byte = i64(data[u64(at)])
        if byte in (_OPEN_OBJECT, _OPEN_ARRAY):
            if depth == DEEPEST:
                return TOO_DEEP, at
            stack[u64(depth)] = column << 8 | byte
            depth += 1
            if byte == _OPEN_ARRAY:
                open_arrays += 1
                add(out, column, LIST, u64(0), 0, 1.0)
            at = past_blanks(data, at + 1)
            has_ended = data[u64(at)] == byte + _TO_CLOSING
        else:
            bracket, _ = _innermost(stack, depth)
            is_valid, at = _scalar(data, at, column, LIST if open_arrays else 0, bracket == _OPEN_ARRAY, out)
            if not is_valid:
                return NOT_JSON, at
            at = past_blanks(data, at)
            has_ended = True

        # After a value come any closing brackets, and then a comma or the line's end.
        bracket, column = _innermost(stack, depth)
        if has_ended:
            while data[u64(at)] == bracket + _TO_CLOSING:
                depth -= 1
                open_arrays -= bracket == _OPEN_ARRAY
                at = past_blanks(data, at + 1)
                if depth == 0:
                    fault = NO_FAULT if data[u64(at)] == NEWLINE else NOT_JSON
                    return fault, at
                bracket, column = _innermost(stack, depth)
            if data[u64(at)] != COMMA:
                return NOT_JSON, at
            at = past_blanks(data, at + 1)

        if bracket == _OPEN_OBJECT:
            name_start = at + 1
            name_stop, at = _key(data, at)
            if name_stop < 0:
                return NOT_JSON, at
            column, is_repeated = column_of(out, data, name_start, name_stop, column)
            if is_repeated and not open_arrays:
                return REPEATED_NAME, at
            at = past_blanks(data, at + 1)


@kernel
def parse(data: Array, stack: Ints, out: Output) -> int:
    """Add a record to `out` for each line that isn't blank, and return the number of lines.

    stack: [DEEPEST], scratch for the open brackets and their columns.
    """
    at = 0
    line = 0
    while at < len(data):
        line_start = at
        at = past_blanks(data, at)
        if data[u64(at)] != NEWLINE:
            fault, at = _object(data, at, stack, out)
            finish(out, line, fault, at - line_start)
        at = line_end(data, at) + 1
        line += 1
    return line
