"""libsvm and libffm lines. The text ends with a line end. A fault's detail is its word's position in the text."""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.jit import inline, kernel, u64
from sparseloom.kernels.parse.lexing import COLON, COMMA, NEWLINE, NO_FAULT, NO_NUMBER, decimal, digits, find, line_end
from sparseloom.kernels.parse.records import (
    FIRST_FAULT,
    INTEGER,
    LIST,
    NO_PARENT,
    Output,
    add,
    add_text,
    column_of,
    finish,
)

FIXED_COLUMNS = ("label", "weight", "base", "tag", "qid", "features")
"""The columns that a line has without naming them, here and in Vowpal Wabbit. They are the first of an `Output`."""
LABEL = FIXED_COLUMNS.index("label")
WEIGHT = FIXED_COLUMNS.index("weight")
TAG = FIXED_COLUMNS.index("tag")
QID = FIXED_COLUMNS.index("qid")
FEATURES = FIXED_COLUMNS.index("features")

BAD_PAIR = FIRST_FAULT
BAD_VALUE = FIRST_FAULT + 1
BAD_LABEL = FIRST_FAULT + 2

LARGEST_VALUE = 1e19

SEPARATORS = " \t\r,;|\x01\x02"
"""What may come between pairs."""
_IS_SEPARATOR = np.array([chr(byte) in SEPARATORS for byte in range(256)])
_ENDS_PAIR = np.array([chr(byte) in SEPARATORS + "#\n" for byte in range(256)])
_COMMENT = ord("#")
_QID_PREFIX = tuple(b"qid:")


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
def _ends_line(byte: int) -> bool:
    return (byte == NEWLINE) | (byte == _COMMENT)


@inline
def _is_qid(data: Array, start: int, stop: int) -> bool:
    """Tell whether a word is `qid:` and something more."""
    if stop - start <= len(_QID_PREFIX):
        return False
    matches = True
    for k, byte in enumerate(_QID_PREFIX):
        matches &= data[u64(start + k)] == byte
    return matches


@inline
def _label(data: Array, at: int, has_weights: bool, out: Output) -> tuple[int, int]:
    """Add the label and weight at a line's start, if it has them. Return any fault, and how far it was read."""
    stop = _pair_end(data, at)
    colon = find(data, at, stop, COLON)
    if colon < stop and not has_weights:  # The first pair of a line without a label.
        return NO_FAULT, at

    next_start = _past_separators(data, stop)
    next_stop = _pair_end(data, next_start)
    if data[u64(stop)] == COMMA and next_stop > next_start and find(data, next_start, next_stop, COLON) == next_stop:
        return BAD_LABEL, at  # Several labels, as in `1,4 7:0.5`.
    add_text(out, LABEL, at, colon)
    if colon < stop:
        add_text(out, WEIGHT, colon + 1, stop)
    return NO_FAULT, next_start


@inline
def _pairs(data: Array, at: int, has_fields: bool, out: Output) -> tuple[int, int]:
    """Add the pairs in the rest of a line. Return any fault, and how far it was read."""
    while not _ends_line(data[u64(at)]):
        column = FEATURES
        index_start = at
        colon, index = digits(data, index_start, len(data))
        if has_fields and colon > index_start and data[u64(colon)] == COLON:
            column, _ = column_of(out, data, at, colon, NO_PARENT)
            index_start = colon + 1
            colon, index = digits(data, index_start, len(data))

        stop = _pair_end(data, colon)
        if colon > index_start and data[u64(colon)] == COLON:
            verdict, value = decimal(data, colon + 1, stop)
            if verdict == NO_NUMBER or abs(value) > LARGEST_VALUE:
                return BAD_VALUE, at
            add(out, column, INTEGER | LIST, index, 0, value)
        elif _is_qid(data, at, stop):
            add_text(out, QID, at + len(_QID_PREFIX), stop)
        else:
            return BAD_PAIR, at
        at = _past_separators(data, stop)
    return NO_FAULT, at


@kernel
def parse(data: Array, has_fields: bool, has_weights: bool, out: Output) -> int:
    """Add a record to `out` for each line of `label index:value ...`, and return the number of lines.

    With `has_fields`, each pair is `field:index:value`. With `has_weights`, the label may be `label:weight`.
    """
    at = 0
    line = 0
    while at < len(data):
        at = _past_separators(data, at)
        if not _ends_line(data[u64(at)]):
            fault, at = _label(data, at, has_weights, out)
            if not fault:
                fault, at = _pairs(data, at, has_fields, out)
            finish(out, line, fault, at)
        at = line_end(data, at) + 1
        line += 1
    return line
