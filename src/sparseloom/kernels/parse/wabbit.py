"""Vowpal Wabbit's lines: `label weight base 'tag|namespace:scale feature:value ... |...`.

The text ends with a line end. The fixed columns and most faults are libsvm's, and a fault's detail is its word's
position in the text.
"""

from sparseloom.arrays import Array
from sparseloom.kernels.jit import inline, kernel, u64
from sparseloom.kernels.parse.lexing import (
    COLON,
    COMMA,
    LOWER_CASE_BIT,
    NEWLINE,
    NO_FAULT,
    NO_NUMBER,
    decimal,
    digits,
    find,
    is_blank,
    is_sign,
    line_end,
    past_blanks,
)
from sparseloom.kernels.parse.libsvm import BAD_LABEL, BAD_VALUE, FEATURES, LABEL, LARGEST_VALUE, TAG
from sparseloom.kernels.parse.records import INTEGER, LIST, NO_PARENT, TEXT, Output, add, add_text, column_of, finish

NO_BAR = BAD_LABEL + 1

_BAR = ord("|")
_APOSTROPHE = ord("'")
_NOT_FINITE = tuple(u64(int.from_bytes(word)) for word in (b"nan", b"inf", b"infinity"))


@inline
def _word_end(data: Array, at: int) -> int:
    """Return the position of the next blank, line end or bar."""
    while not (is_blank(data[u64(at)]) | (data[u64(at)] == NEWLINE) | (data[u64(at)] == _BAR)):
        at += 1
    return at


@inline
def _is_meant_as_text(data: Array, start: int, stop: int) -> bool:
    """Tell whether a value that isn't a number is text: not blank, NaN, infinite or a number such as 0,5."""
    start += is_sign(data[u64(start)])
    if start >= stop:
        return False

    comma, _ = digits(data, start, stop)
    if start < comma < stop and data[u64(comma)] == COMMA:
        fraction_stop, _ = digits(data, comma + 1, stop)
        if fraction_stop == stop:
            return False

    lower_case = u64(0)
    for at in range(start, stop):
        lower_case = lower_case << u64(8) | u64(data[u64(at)] | LOWER_CASE_BIT)
    return stop - start > 8 or lower_case not in _NOT_FINITE


@inline
def _before_bar(data: Array, at: int, out: Output) -> tuple[int, int]:
    """Add a line's label, weight, base and tag. Return any fault, and how far it was read."""
    line_start = at
    column = LABEL  # The words come in the order of the fixed columns.
    while data[u64(at)] != _BAR:
        if data[u64(at)] == NEWLINE:
            return NO_BAR, line_start
        stop = _word_end(data, at)
        next_start = past_blanks(data, stop)
        is_quoted = data[u64(at)] == _APOSTROPHE
        touches_bar = data[u64(stop)] == _BAR
        is_last = data[u64(next_start)] == _BAR
        verdict, _ = decimal(data, at, stop)
        is_number = verdict != NO_NUMBER

        if is_quoted or (touches_bar and not (is_number and column == LABEL)):
            add_text(out, TAG, at + is_quoted, stop)
        elif column == LABEL and find(data, at, stop, COMMA) == stop and find(data, at, stop, COLON) == stop:
            add_text(out, LABEL, at, stop)
        elif is_number and column < TAG:
            add_text(out, column, at, stop)
        elif is_last and column > LABEL:
            add_text(out, TAG, at, stop)
        else:
            return BAD_LABEL, at
        at = next_start
        column += 1
    return NO_FAULT, at


@inline
def _namespaces(data: Array, at: int, out: Output) -> tuple[int, int]:
    """Add a line's features, from its first bar. Return any fault, and how far it was read."""
    column = FEATURES
    scale = 1.0
    num_nameless = 0  # As in Vowpal Wabbit, the features without a name are numbered within their namespace.
    while data[u64(at)] != NEWLINE:
        is_namespace = data[u64(at)] == _BAR
        if is_namespace:
            scale = 1.0
        start = at + is_namespace
        stop = _word_end(data, start)

        name_stop = find(data, start, stop, COLON)
        value = 1.0
        if name_stop < stop:
            verdict, value = decimal(data, name_stop + 1, stop)
            if verdict == NO_NUMBER:
                if is_namespace or name_stop == start or not _is_meant_as_text(data, name_stop + 1, stop):
                    return BAD_VALUE, at
                name_stop = stop  # All of `city:Paris` is the id.
                value = 1.0
            elif abs(value * scale) > LARGEST_VALUE:
                return BAD_VALUE, at

        if is_namespace:
            column = FEATURES
            if name_stop > start:
                column, _ = column_of(out, data, start, name_stop, NO_PARENT)
            scale = value
            num_nameless = 0
        elif name_stop == start:
            add(out, column, INTEGER | LIST, u64(num_nameless), 0, scale * value)
            num_nameless += 1
        else:
            add(out, column, TEXT | LIST, u64(start), name_stop - start, scale * value)
        at = past_blanks(data, stop)
    return NO_FAULT, at


@kernel
def parse(data: Array, out: Output) -> int:
    """Add a record to `out` for each line that isn't blank, and return the number of lines."""
    at = 0
    line = 0
    while at < len(data):
        at = past_blanks(data, at)
        if data[u64(at)] != NEWLINE:
            fault, at = _before_bar(data, at, out)
            if not fault:
                fault, at = _namespaces(data, at, out)
            finish(out, line, fault, at)
        at = line_end(data, at) + 1
        line += 1
    return line
