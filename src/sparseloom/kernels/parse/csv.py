"""Where the cells of delimited text are. The text ends with a line end, and has no other kind of them."""

from typing import NamedTuple

from numba.cpython.unsafe.numbers import trailing_zeros

from sparseloom.arrays import Array, Indices, Ints
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.parse.lexing import NEWLINE, QUOTE, SPACE, copy_cell, line_end, report, trim
from sparseloom.kernels.simd import matches

WRONG_WIDTH, OPEN_QUOTE, STRAY_QUOTE = range(1, 4)
_RETURN, _BACKSLASH = b"\r\\"
SPARE_MARKS = 8
_ROWS_AT_ONCE = 128


class Dialect(NamedTuple):
    """How cells are separated and quoted."""

    delimiter: int
    doubled: bool
    """Whether the delimiter is its byte twice."""
    aligned: bool
    """Whether any number of spaces is one delimiter, and is none at either end of a line."""
    backslashes: bool
    """Whether a backslash in a quoted cell escapes a quote or another backslash."""
    multiline: bool
    """Whether a quoted cell may hold line ends. If not, a quote that its line doesn't close is text."""
    keep_empty: bool
    """Whether a row of blank cells counts."""


@kernel
def mark(data: Array, delimiter: int, marks: Indices) -> int:
    """List the bytes that may end a cell or quote one, testing 64 at once. Returns their number.

    `marks` needs room for `SPARE_MARKS` more than there are bytes.
    """
    count, whole = 0, len(data) - len(data) % 64
    for at in range(0, whole, 64):
        found = matches(data, at, delimiter, NEWLINE, QUOTE)
        while found:
            for _ in range(SPARE_MARKS):  # Writing some too many costs less than a mispredicted end.
                marks[u64(count)] = at + i64(trailing_zeros(found))
                count, found = count + (found != 0), found & (found - u64(1))
    for at in range(whole, len(data)):
        marks[u64(count)] = at
        count += (data[at] == delimiter) | (data[at] == NEWLINE) | (data[at] == QUOTE)
    return count


@inline
def _ends_cell(data: Array, at: int, delimiter: int, doubled: bool) -> bool:
    byte = data[u64(at)]
    return bool(byte == NEWLINE or (byte == delimiter and (not doubled or data[u64(at + 1)] == delimiter)))


@inline
def _only_blanks(data: Array, start: int, stop: int) -> bool:
    start, stop = trim(data, start, stop)
    return start == stop


@inline
def _is_escaped(data: Array, at: int) -> bool:
    """Whether an odd number of backslashes comes before this byte of a quoted cell."""
    first = at
    while data[u64(first - 1)] == _BACKSLASH:  # The opening quote ends this.
        first -= 1
    return (at - first) % 2 == 1


@inline
def _closing_quote(data: Array, marks: Indices, k: int, dialect: Dialect) -> tuple[int, int]:
    """From the mark after an opening quote: the closing one's mark or else the number of marks, and the line ends."""
    breaks = 0
    while k < len(marks):
        at = i64(marks[u64(k)])
        if data[u64(at)] == QUOTE and not (dialect.backslashes and _is_escaped(data, at)):
            if data[u64(at + 1)] != QUOTE:
                break
            k += 1
        if data[u64(at)] == NEWLINE:
            if not dialect.multiline:
                return len(marks), 0
            breaks += 1
        k += 1
    return k, breaks


@inline
def _past_spaces(data: Array, at: int, k: int) -> tuple[int, int]:
    """Return the position and the mark after a run of spaces, where each space has a mark."""
    while data[u64(at)] == SPACE:
        at += 1
        k += 1
    return at, k


@inline
def _are_rows(data: Array, start: int, stop: int, delimiter: int, per_row: int) -> bool:
    """Whether every line has as many delimiters as a row."""
    count = 0
    for at in range(start, stop):
        count += data[u64(at)] == delimiter
        if data[u64(at)] == NEWLINE:
            if count != per_row:
                return False
            count = 0
    return True


@kernel
def split(
    data: Array,
    marks: Indices,
    dialect: Dialect,
    has_blanks: bool,
    settle_before: int,
    starts: Indices,
    sizes: Indices,
    quoted: Array,
    records: Array,
) -> tuple[int, int, int, int]:
    """Fill in `starts[row, column]` and `sizes`, and note in `quoted[column]` whether any cell may hold an escape.

    A record with an open quote is left for the next block, unless it starts before `settle_before`. Returns the numbers
    of records, bytes and lines that were read, and of cells that start with a quote but aren't quoted.
    """
    width = starts.shape[1]
    delimiter, doubled = dialect.delimiter, dialect.doubled
    is_plain = not (doubled or dialect.aligned or has_blanks)
    at = k = line = found = row = misquoted = 0
    while k < len(marks):
        begin, first_mark = at, k
        if dialect.aligned:
            at, k = _past_spaces(data, at, k)
        cells = filled = breaks = fault = 0
        while is_plain and cells < width and data[u64(marks[u64(k)])] == delimiter:  # For speed.
            stop = i64(marks[u64(k)])
            starts[u64(row), u64(cells)], sizes[u64(row), u64(cells)] = at, stop - at
            cells, filled, at, k = cells + 1, filled + stop - at, stop + 1, k + 1
        while True:
            start, stop = at, i64(marks[u64(k)])
            if data[u64(stop)] == QUOTE or doubled:
                in_quotes = False
                if data[u64(stop)] == QUOTE and _only_blanks(data, start, stop):
                    closing, inside = _closing_quote(data, marks, k + 1, dialect)
                    if closing < len(marks):
                        last, after = i64(marks[u64(closing)]), i64(marks[u64(closing + 1)])
                        in_quotes = _ends_cell(data, after, delimiter, doubled) and _only_blanks(data, last + 1, after)
                        breaks += inside
                        if in_quotes:
                            if cells < width:
                                quoted[u64(cells)] |= dialect.backslashes or closing > k + 1
                            start, stop, k = stop + 1, last, closing + 1
                        elif inside:
                            fault = STRAY_QUOTE
                            break
                    elif dialect.multiline:
                        fault = OPEN_QUOTE
                        break
                    misquoted += not in_quotes
                if not in_quotes:  # Its quotes are part of its text.
                    while not _ends_cell(data, i64(marks[u64(k)]), delimiter, doubled):
                        k += 1
                    start, stop = trim(data, start, i64(marks[u64(k)]))
            else:
                last_byte = data[u64(max(stop - 1, 0))]
                if (data[u64(start)] == SPACE) | (last_byte == SPACE) | (last_byte == _RETURN):
                    start, stop = trim(data, start, stop)
            if cells < width:
                starts[u64(row), u64(cells)], sizes[u64(row), u64(cells)] = start, stop - start
            cells, filled, at = cells + 1, filled + stop - start, i64(marks[u64(k)])
            if dialect.aligned:
                at, k = _past_spaces(data, at, k)
            if data[u64(at)] == NEWLINE:
                at, k = at + 1, k + 1
                break
            if not dialect.aligned:
                at, k = at + 1 + doubled, k + 1 + doubled

        if fault == OPEN_QUOTE and begin >= settle_before:
            return found, begin, line, misquoted
        wide = not fault and breaks > 0 and width > 1 and breaks + width > 3
        if wide and _are_rows(data, begin, at, delimiter, (width - 1) * (1 + doubled)):
            fault = STRAY_QUOTE
        detail = breaks
        if fault:  # Only the line with the quote is lost.
            at, k, breaks = line_end(data, begin) + 1, first_mark, 0
            while k < len(marks) and marks[u64(k)] < at:
                k += 1
        elif cells != width:
            fault, detail = WRONG_WIDTH, cells
        if filled or fault > WRONG_WIDTH or (dialect.keep_empty and not fault):
            report(records, found, line, fault, detail)
            found, row = found + 1, row + (not fault)
        line += 1 + breaks
    return found, at, line, misquoted


@kernel
def measure(sizes: Indices, totals: Indices) -> None:
    """Add each column's bytes to `totals`."""
    for row in range(len(sizes)):
        for column in range(len(totals)):
            totals[column] += sizes[row, column]


@kernel
def gather(
    data: Array, starts: Indices, sizes: Indices, wanted: Ints, firsts: Ints, offsets: Array, text: Array
) -> None:
    """Some columns as Arrow holds them, the nth in `offsets[n]` and from `text[firsts[n]]`, with eight bytes to spare.

    It takes a few rows at a time, so that their text is fetched once for all the columns.
    """
    for n in range(len(wanted)):
        offsets[n, 0] = 0
    for top in range(0, len(starts), _ROWS_AT_ONCE):
        for n in range(len(wanted)):
            column, first, end = u64(wanted[n]), firsts[n], i64(offsets[n, top])
            for row in range(top, min(top + _ROWS_AT_ONCE, len(starts))):
                size = i64(sizes[u64(row), column])
                copy_cell(data, i64(starts[u64(row), column]), size, text, first + end)
                end += size
                offsets[n, u64(row + 1)] = end
