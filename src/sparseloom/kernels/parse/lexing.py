"""What the parsers share: blanks, numerals, and the form in which they report each record.

Positions are cast to unsigned where they index, or Numba would test each for a negative value.
"""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import Native, i64, inline, u64

RECORD = np.dtype([("line", np.uint32), ("fault", np.uint32), ("detail", np.uint32)])
"""`line` counts from the start of the block. A record whose `fault` is 0 is a row."""

NEWLINE, SPACE, QUOTE, COLON, COMMA = b'\n ":,'
_TAB, _RETURN, _PLUS, _MINUS, _POINT, _ZERO, _SMALL_E, _CAPITAL_E = b"\t\r+-.0eE"

EVERY_BYTE = u64(0x0101010101010101)

NO_NUMBER, EXACT, CLOSE = range(3)
ROUNDED = 2
_POWERS = np.array([float(10**n) for n in range(309)])


@inline
def report(records: Array, number: int, line: int, fault: int, detail: int) -> None:
    record = records[u64(number)]
    record["line"], record["fault"], record["detail"] = line, fault, detail


@inline
def eight_bytes(data: Array, at: int) -> Native:
    """Little-endian. LLVM makes one load of it."""
    word = u64(0)
    for k in range(8):
        word |= u64(data[u64(at + k)]) << u64(8 * k)
    return word


@inline
def copy_cell(data: Array, start: int, size: int, text: Array, to: int) -> None:
    """It may write eight bytes, however few the cell has."""
    if size <= 8 and start + 8 <= len(data):  # One move, where a loop's end would be mispredicted.
        word = eight_bytes(data, start)
        for k in range(8):
            text[u64(to + k)] = (word >> u64(8 * k)) & u64(0xFF)
    else:
        for k in range(size):
            text[u64(to + k)] = data[u64(start + k)]


@inline
def short_integer(word: Native, size: int) -> tuple[bool, Native]:
    """Whether the first `size` of eight bytes are all digits, and if so their value. It takes no branch."""
    spare = u64(32 - 4 * size)  # In two shifts, as one of 64 bits is undefined.
    value = ((word ^ EVERY_BYTE * u64(_ZERO)) << spare) << spare
    all_digits = (value | (value + EVERY_BYTE * u64(6))) & (EVERY_BYTE * u64(0xF0)) == 0
    value = (value * u64(10) + (value >> u64(8))) & u64(0x00FF00FF00FF00FF)
    value = (value * u64(100) + (value >> u64(16))) & u64(0x0000FFFF0000FFFF)
    return all_digits, (value * u64(10000) + (value >> u64(32))) & u64(0xFFFFFFFF)


@inline
def is_blank(byte: Native) -> bool:
    return bool((byte == SPACE) | (byte == _TAB) | (byte == _RETURN))


@inline
def past_blanks(data: Array, at: int) -> int:
    """In text that ends with a line end."""
    while is_blank(data[u64(at)]):
        at += 1
    return at


@inline
def line_end(data: Array, at: int) -> int:
    while data[u64(at)] != NEWLINE:
        at += 1
    return at


@inline
def trim(data: Array, start: int, stop: int) -> tuple[int, int]:
    while start < stop and is_blank(data[u64(start)]):
        start += 1
    while start < stop and is_blank(data[u64(stop - 1)]):
        stop -= 1
    return start, stop


@inline
def _digit(data: Array, at: int, stop: int) -> int:
    """Its value, or -1 for any other byte and at the end."""
    value = i64(data[u64(at)]) - _ZERO if at < stop else -1
    return value if 0 <= value <= 9 else -1


@inline
def digits(data: Array, at: int, stop: int) -> tuple[int, Native]:
    """Where a run of digits ends, and its value. It ends early at a digit that would take it past 64 bits."""
    first, value = at, u64(0)
    while at < stop:
        digit = u64(data[u64(at)]) - u64(_ZERO)
        if digit > u64(9) or (at - first >= 19 and value > (~u64(0) - digit) // u64(10)):
            break
        value = value * u64(10) + digit
        at += 1
    return at, value


@inline
def plain_integer(data: Array, start: int, stop: int) -> tuple[bool, Native]:
    """Whether the text is `-?(0|[1-9][0-9]*)(\\.0+|,00?)?` and fits in 64 bits, signed or not; and if so, its bits."""
    negative = data[u64(start)] == _MINUS
    first = start + negative
    at, size = digits(data, first, stop)
    if at == first or (at - first > 1 and data[u64(first)] == _ZERO) or (negative and size > u64(1) << u64(63)):
        return False, size
    if at < stop:
        if at + 1 == stop or not (data[u64(at)] == _POINT or (data[u64(at)] == COMMA and stop - at <= 3)):
            return False, size
        for k in range(at + 1, stop):
            if data[u64(k)] != _ZERO:
                return False, size
    return True, u64(0) - size if negative else size


@inline
def scientific(data: Array, start: int, stop: int) -> tuple[int, Native]:
    """1 and the bits of a whole number such as 1e+10 or 1.5E7; ROUNDED if it has lost digits; else 0.

    It needs a point or a plus, since 1e10 may be hexadecimal. A spreadsheet writes E+ from twelve digits on.
    """
    negative = data[u64(start)] == _MINUS
    first = start + negative
    at = first + 1
    if at >= stop or _digit(data, first, stop) < 0:
        return 0, u64(0)
    written = needed = 0
    if data[u64(at)] == _POINT or data[u64(at)] == COMMA:
        at += 1
        while _digit(data, at, stop) >= 0:
            needed = needed if data[u64(at)] == _ZERO else written + 1
            at, written = at + 1, written + 1
    if at + 1 >= stop or (data[u64(at)] != _SMALL_E and data[u64(at)] != _CAPITAL_E):
        return 0, u64(0)
    plus = data[u64(at + 1)] == _PLUS
    end, power = digits(data, at + 1 + plus, stop)
    if end != stop or not 1 <= stop - (at + 1 + plus) <= 3 or not (plus or written):
        return 0, u64(0)
    exponent = i64(power)
    if exponent > 15 or (plus and data[u64(at)] == _CAPITAL_E and exponent >= 11 and written < exponent):
        return ROUNDED, u64(0)
    if needed > exponent:
        return 0, u64(0)
    size = _digit(data, first, stop)
    for k in range(exponent):
        size = 10 * size + (_digit(data, first + 2 + k, stop) if k < needed else 0)
    return ROUNDED if size > 2**53 else 1, u64(-size if negative else size)


@inline
def decimal(data: Array, start: int, stop: int) -> tuple[int, float]:
    """A number as JSON or C writes it: EXACT if it is the nearest float64, CLOSE if its last bits may be off."""
    if start == stop:
        return NO_NUMBER, 0.0
    negative = data[u64(start)] == _MINUS
    at = start + (negative | (data[u64(start)] == _PLUS))
    size = power = count = 0
    fractional = False
    while at < stop:
        digit = _digit(data, at, stop)
        if digit < 0:
            if fractional or data[u64(at)] != _POINT:
                break
            fractional = True
        elif size < 10**17:
            size, power, count = 10 * size + digit, power - fractional, count + 1
        else:
            power += not fractional
        at += 1
    if count == 0:
        return NO_NUMBER, 0.0
    if at < stop:
        if at + 1 == stop or (data[u64(at)] != _SMALL_E and data[u64(at)] != _CAPITAL_E):
            return NO_NUMBER, 0.0
        sign = data[u64(at + 1)]
        first = at + 1 + ((sign == _MINUS) | (sign == _PLUS))
        at, exponent = digits(data, first, stop)
        if at == first or at < stop:
            return NO_NUMBER, 0.0
        power += i64(min(exponent, u64(1 << 30))) * (-1 if sign == _MINUS else 1)
    value = float(size)
    if power:
        scale = _POWERS[u64(min(abs(power), len(_POWERS) - 1))]
        value = value * scale if power > 0 else value / scale
    return EXACT if size <= 2**53 and abs(power) <= 22 else CLOSE, -value if negative else value
