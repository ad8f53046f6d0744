"""libsvm, libffm and Vowpal Wabbit lines. The text ends with a line end. A fault's detail is its word's position."""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import inline, kernel, u64
from sparseloom.kernels.parse.lexing import COLON, COMMA, NEWLINE, decimal, digits, is_blank, line_end, past_blanks
from sparseloom.kernels.parse.records import FIRST_FAULT, INTEGER, LIST, TEXT, Output, add, add_text, column_of, finish

FIXED_COLUMNS = ("label", "weight", "base", "tag", "qid", "features")
_LABEL, _WEIGHT, _BASE, _TAG, _QID, _FEATURES = range(6)

BAD_PAIR, BAD_VALUE, BAD_LABEL, NO_BAR = range(FIRST_FAULT, FIRST_FAULT + 4)

_HASH, _BAR, _APOSTROPHE, _PLUS, _MINUS, _Q, _I, _D = b"#|'+-qid"
_LARGEST = 1e19

SEPARATORS = " \t\r,;|\x01\x02"
"""What may come between the pairs of libsvm and libffm."""
_IS_SEPARATOR = np.array([chr(byte) in SEPARATORS for byte in range(256)])
_ENDS_PAIR = np.array([chr(byte) in SEPARATORS + "#\n" for byte in range(256)])
_NOT_FINITE = tuple(u64(int.from_bytes(word)) for word in (b"nan", b"inf", b"infinity"))


@inline
def _pair_end(data: Array, at: int) -> int:
    while not _ENDS_PAIR[data[u64(at)]]:
        at += 1
    return at


@inline
def _past_separators(data: Array, at: int) -> int:
    while _IS_SEPARATOR[data[u64(at)]]:
        at += 1
    return at


@inline
def _word_end(data: Array, at: int, other: int) -> int:
    """The next blank, line end or `other`."""
    while not (is_blank(data[u64(at)]) | (data[u64(at)] == NEWLINE) | (data[u64(at)] == other)):
        at += 1
    return at


@inline
def _find(data: Array, at: int, stop: int, byte: int) -> int:
    while at < stop and data[u64(at)] != byte:
        at += 1
    return at


@inline
def _is_qid(data: Array, start: int, colon: int) -> bool:
    return bool(
        colon - start == 3 and data[u64(start)] == _Q and data[u64(start + 1)] == _I and data[u64(start + 2)] == _D
    )


@inline
def _pairs(data: Array, at: int, fields: bool, weights: bool, out: Output) -> tuple[int, int]:
    """A line's fault and how far it was read."""
    stop = _pair_end(data, at)
    colon = _find(data, at, stop, COLON)
    if weights or colon == stop:  # Else there is no label.
        after = _past_separators(data, stop)
        following = _pair_end(data, after)
        if data[u64(stop)] == COMMA and following > after and _find(data, after, following, COLON) == following:
            return BAD_LABEL, at
        add_text(out, _LABEL, at, colon)
        if colon < stop:
            add_text(out, _WEIGHT, colon + 1, stop)
        at = after
    while data[u64(at)] != NEWLINE and data[u64(at)] != _HASH:
        column, first = _FEATURES, at
        colon, index = digits(data, first, len(data))
        if fields and colon > first and data[u64(colon)] == COLON:
            column, first = column_of(out, data, first, colon, -1)[0], colon + 1
            colon, index = digits(data, first, len(data))
        stop = _pair_end(data, colon)
        if colon > first and data[u64(colon)] == COLON:
            verdict, value = decimal(data, colon + 1, stop)
            if not verdict or abs(value) > _LARGEST:
                return BAD_VALUE, at
            add(out, column, INTEGER | LIST, index, 0, value)
        elif at + 4 < stop and _is_qid(data, at, _find(data, at, stop, COLON)):
            add_text(out, _QID, at + 4, stop)
        else:
            return BAD_PAIR, at
        at = _past_separators(data, stop)
    return 0, at


@kernel
def parse_pairs(data: Array, fields: bool, weights: bool, out: Output) -> int:
    """Read lines of `label index:value ...`, and return their number.

    With `fields`, each pair is `field:index:value`. With `weights`, the label may be `label:weight`.
    """
    at = line = 0
    while at < len(data):
        at = _past_separators(data, at)
        if data[u64(at)] != NEWLINE and data[u64(at)] != _HASH:
            fault, at = _pairs(data, at, fields, weights, out)
            finish(out, line, fault, at)
        at, line = line_end(data, at) + 1, line + 1
    return line


@inline
def _is_word(data: Array, start: int, stop: int) -> bool:
    """Whether a value that isn't a number is meant as text: it isn't blank, NaN, infinite or a number such as 0,5."""
    start += (data[u64(start)] == _MINUS) | (data[u64(start)] == _PLUS)
    if start >= stop:
        return False
    comma = digits(data, start, stop)[0]
    if start < comma < stop and data[u64(comma)] == COMMA and digits(data, comma + 1, stop)[0] == stop:
        return False
    lower_case = u64(0)
    for at in range(start, stop):
        lower_case = lower_case << u64(8) | u64(data[u64(at)] | 0x20)
    return stop - start > 8 or lower_case not in _NOT_FINITE


@inline
def _wabbit(data: Array, at: int, out: Output) -> tuple[int, int]:
    begin, column = at, _LABEL
    while data[u64(at)] != _BAR:
        if data[u64(at)] == NEWLINE:
            return NO_BAR, begin
        stop = _word_end(data, at, _BAR)
        quoted, last = data[u64(at)] == _APOSTROPHE, data[u64(past_blanks(data, stop))] == _BAR
        numeric = decimal(data, at, stop)[0] > 0
        if quoted or (data[u64(stop)] == _BAR and not (numeric and column == _LABEL)):
            add_text(out, _TAG, at + quoted, stop)
        elif column == _LABEL and _find(data, at, stop, COMMA) == stop and _find(data, at, stop, COLON) == stop:
            add_text(out, _LABEL, at, stop)
        elif numeric and column < _TAG:
            add_text(out, column, at, stop)
        elif last and column > _LABEL:
            add_text(out, _TAG, at, stop)
        else:
            return BAD_LABEL, at
        at, column = past_blanks(data, stop), column + 1

    scale = 1.0
    nameless = 0  # As in Vowpal Wabbit, the features without a name are numbered within their namespace.
    while data[u64(at)] != NEWLINE:
        opens = data[u64(at)] == _BAR
        start = at + opens
        stop = _word_end(data, start, _BAR)
        colon, value = _find(data, start, stop, COLON), 1.0
        if colon < stop:
            verdict, value = decimal(data, colon + 1, stop)
            if not verdict and not opens and colon > start and _is_word(data, colon + 1, stop):
                colon, value = stop, 1.0  # All of `city:Paris` is the id.
            elif not verdict or abs(value * (1.0 if opens else scale)) > _LARGEST:
                return BAD_VALUE, at
        if opens:
            column, scale = column_of(out, data, start, colon, -1)[0] if colon > start else _FEATURES, value
            nameless = 0
        elif colon == start:
            add(out, column, INTEGER | LIST, u64(nameless), 0, scale * value)
            nameless += 1
        else:
            add(out, column, TEXT | LIST, u64(start), colon - start, scale * value)
        at = past_blanks(data, stop)
    return 0, at


@kernel
def parse_wabbit(data: Array, out: Output) -> int:
    """`label weight base 'tag|namespace:scale feature:value ... |...`. Returns the number of lines."""
    at = line = 0
    while at < len(data):
        at = past_blanks(data, at)
        if data[u64(at)] != NEWLINE:
            fault, at = _wabbit(data, at, out)
            finish(out, line, fault, at)
        at, line = line_end(data, at) + 1, line + 1
    return line
