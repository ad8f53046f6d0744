"""How a delimited file is laid out, told from its first lines: the delimiter, any title, and the columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from sparseloom.data.formats import criteo
from sparseloom.data.formats.base import LABEL_NAMES, UNNAMED, check_names
from sparseloom.data.formats.file_reader import LONGEST_RECORD
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError

ALIGNED = "  "
"""The delimiter of columns that are lined up: any number of spaces."""
DELIMITERS = {
    "\t": "tabs",
    ";": "semicolons",
    "::": "::",
    ",": "commas",
    "|": "|",
    "\x01": "Ctrl-A",
    ALIGNED: "spaces",
    " ": "single spaces",
}

_SNIFFED_RECORDS = 64
_MOST_COLUMNS = 100_000
_SURELY_COUNTING = 8
"""No vector goes 1, 2, 3 for this long."""

FRACTION = r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?|[-+]?\d+[eE]-\d+"
ENDS_WITH_VALUE = rf"[\s,;|:\[](?:{FRACTION})$"
"""Matches what a wrong delimiter takes for an id: the id and the first of its vector's values."""
_ONE_VALUE = re.compile(r"[\[\]]|\[?\s*(?:[-+.,\deE]*\d[.,]?|-?nan|-?inf)\s*\]?|", re.IGNORECASE)
_VALUES = re.compile(r"(?=.*\d)[-+.,;|\deE\s\[\]]+", re.DOTALL)


class CsvDialect(NamedTuple):
    delimiter: str
    columns: list[str]
    lines_before_rows: int
    keeps_empty_rows: bool
    remark: str
    has_header: bool = False
    multiline: bool = True
    """Whether a quoted cell may go on over several lines."""


class _Record(NamedTuple):
    first_line: int
    """Counted from 0."""
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_numbers(self) -> bool:
        return any(map(_is_number, self.cells))

    @property
    def has_fractions(self) -> bool:
        return any(re.search(r"\d\.\d", cell) or re.fullmatch(FRACTION, cell) for cell in self.cells)

    def count_of(self, names: set[str]) -> int:
        return len({cell.casefold() for cell in self.cells} & names)


class _Guess(NamedTuple):
    delimiter: str
    names: list[str] | None
    """None if the first record is a header."""
    records: list[_Record]
    """Without any title."""

    @property
    def width(self) -> int:
        """Of most rows."""
        return _usual_width(self.rows or self.records)

    @property
    def rows(self) -> list[_Record]:
        return self.records[self.names is None :]

    @property
    def is_table(self) -> bool:
        """Whether the first line has several cells, and most lines have as many."""
        width = len(self.records[0].cells)
        return width > 1 and 2 * sum(len(record.cells) in (width, width + 1) for record in self.records) > len(
            self.records
        )


def find_layout(name: str, head: str, options: Options) -> CsvDialect:
    """Return the layout of the file with this name, whose first whole lines are `head`."""
    known = {each.casefold() for each in (*options.known, *(options.names or ()), *LABEL_NAMES)}
    tried = ["\t"] if options.format == "tsv" else [each for each in DELIMITERS if each[0] in head or each == ","]
    if "::" in tried and "::" not in head:
        tried.remove("::")
    splits = {delimiter: records for delimiter in tried if (records := _split(name, head, delimiter, options))}
    if not splits:
        return CsvDialect(",", [], 0, False, "empty")
    if options.vectors:
        guesses = [_guess_vectors(delimiter, records, options) for delimiter, records in splits.items()]
        guess = max(guesses, key=lambda each: _fit_vectors(each, options))
    else:
        guesses = [_guess(delimiter, records, known, options) for delimiter, records in splits.items()]
        guess = _best(guesses, known, options)
    first = guess.records[0]
    if len(first.cells) > _MOST_COLUMNS:
        raise _too_wide(name, first.first_line + 1)
    columns = _columns(name, guess, options)

    # A row of bare delimiters is a spreadsheet's leftover where rows have labels. Elsewhere it wants its prediction.
    rows, targets = guess.rows, {each.casefold() for each in options.targets}
    labelled = any(
        cell and column.casefold() in targets for row in rows for column, cell in zip(columns, row.cells, strict=False)
    )
    keeps_empty = len(columns) == 1 or bool(targets and not labelled)
    titles = splits[guess.delimiter][: -len(guess.records)]
    if guess.names is None:
        before, remark = first.next_line, "with a header" + (f" on line {first.first_line + 1}" if titles else "")
    else:
        before = titles[-1].next_line if titles else 0
        remark = "without a header" + (f", from line {first.first_line + 1}" if titles else "")
    multiline = guess.names is None or _is_multiline(guess.delimiter, options)
    return CsvDialect(guess.delimiter, columns, before, keeps_empty, remark, guess.names is None, multiline)


def _too_wide(name: str, line: int) -> InputError:
    return InputError(f"{name} line {line} has more than the limit of {_MOST_COLUMNS:,} cells. Check its line ends.")


def _is_multiline(delimiter: str, options: Options) -> bool:
    """Word vectors are written without a header or quoting, and a lone quote is one of the words."""
    return not (options.vectors and delimiter.isspace())


def _split(name: str, head: str, delimiter: str, options: Options) -> list[_Record]:
    """Return the first records that aren't empty."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    text = head.replace("\r", " ")
    if delimiter == "::":
        text = text.replace(delimiter, "\x1f")
    single = "\x1f" if delimiter == "::" else delimiter[0]
    if single != " " and text.count(single, 0, text.find("\n")) >= _MOST_COLUMNS:
        raise _too_wide(name, line=1)

    def records(escape: str | None) -> Iterator[_Record]:
        lines = (line.strip(" \n") + "\n" if delimiter == ALIGNED else line for line in io.StringIO(text))
        if not _is_multiline(delimiter, options):
            lines = (line.replace('"', "'") if line.count('"') % 2 else line for line in lines)
        reader = csv.reader(lines, delimiter=single, skipinitialspace=delimiter != " ", escapechar=escape)
        first_line = 0
        with suppress(csv.Error):
            for cells in reader:
                record = _Record(first_line, reader.line_num, [cell.strip() for cell in cells[: _MOST_COLUMNS + 1]])
                first_line = reader.line_num
                if record.filled:
                    yield record

    escapes = [None, "\\"] if '\\"' in text and options.escape != "quote" else [None]
    readings = [list(islice(records(escape), _SNIFFED_RECORDS)) for escape in escapes]
    return max(readings, key=lambda found: max(Counter(len(record.cells) for record in found).values(), default=0))


def _best(guesses: list[_Guess], known: set[str], options: Options) -> _Guess:
    """Choose a delimiter. Cells of any file may hold spaces, so spaces count only where no other makes a table."""

    def fit(guess: _Guess) -> tuple[int, ...]:
        return _fit(guess, known, options)

    best = max((each for each in guesses if each.delimiter[0] != " "), key=fit, default=guesses[0])
    spaced = [each for each in guesses if each.delimiter[0] == " " and each.is_table]
    named = fit(best)[0]
    has_spare_delimiter = not best.records[0].cells[-1]
    if not spaced or (best.is_table and (named or best.names is None or has_spare_delimiter)):
        return best
    # Single spaces, between which a cell may be blank, must make more rows alike than lined-up columns do.
    by_spaces = max(spaced, key=lambda each: fit(each)[:3])
    if any(cell.endswith(best.delimiter) for cell in by_spaces.records[0].cells):  # As in "1, 2, 3".
        return best
    return by_spaces if fit(by_spaces)[0] > named or not (named or best.is_table) else best


def _usual_width(records: list[_Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (width > 1, widths[width]))


def _guess(delimiter: str, records: list[_Record], known: set[str], options: Options) -> _Guess:
    def below(record: _Record) -> list[_Record]:
        return records[records.index(record) :]

    named_by_user = {each.casefold() for each in options.known}
    is_titled = any(len(each.cells) > 1 and each.count_of(named_by_user) for each in records[1:2])
    if len(records[0].cells) == 1 and records[0].count_of(named_by_user) and not is_titled:
        return _Guess(delimiter, None, records)
    width = _usual_width(records)
    untitled = records[len(list(takewhile(lambda each: _is_title(each, records, options), records))) :] or records
    if options.names is not None:
        names = {each.casefold() for each in options.names}
        headers = [each for each in records if 2 * each.count_of(names) > min(len(each.cells), len(names))]
        if headers:
            return _Guess(delimiter, None, below(headers[0]))
        return _Guess(delimiter, list(options.names), untitled)
    if names_of_criteo := criteo.column_names([record.cells for record in untitled]):
        return _Guess(delimiter, names_of_criteo, untitled)

    # A header names a known column, and has a name for all that hold anything, except perhaps pandas' index.
    used = len({number for each in records for number, cell in enumerate(each.cells) if cell and number < width})
    wide = [each for each in untitled if len(each.cells) == width]
    named = [each for each in untitled if each.count_of(known) and (each in wide[:1] or not each.has_numbers)]
    full = [each for each in named if each.filled >= used - (not each.cells[0]) and not each.has_numbers]
    doubtful = named and named[0].filled < used - (len(named[0].cells) >= width)
    headers = (full if doubtful else []) or named
    if headers:
        return _Guess(delimiter, None, below(headers[0]))
    first = next((each for each in wide if 2 * each.filled > used), untitled[0])
    return _Guess(delimiter, [""] * width if first.has_numbers else None, below(first))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+", cell))


def _is_title(record: _Record, records: list[_Record], options: Options) -> bool:
    """Words alone at the start of a line. If a spreadsheet's delimiters follow, it might also be a row of blanks."""
    first, width = record.cells[0], _usual_width(records)
    if width == 1 or record.filled > 1 or not first or _is_number(first):
        return False
    below = [each.cells[0] for each in records if each.filled > 1]
    might_be_a_row = first in below or (options.targets and not all(map(_is_number, filter(None, below))))
    return len(record.cells) != width or not might_be_a_row


def _fit(guess: _Guess, known: set[str], options: Options) -> tuple[int, ...]:
    """How well a delimiter suits a file: it gives known names, cuts the first line, and cuts the others alike."""
    first = guess.records[0]
    width = len(first.cells)
    if guess.names is None:
        named = first.count_of(known)
    else:
        offered = {len(names) for names in _offered(guess.names, options)}
        named = sum(map(bool, guess.names)) * (width in offered or guess.width in offered)
    if width == 1:
        return named, False, guess.delimiter == ","
    return named, True, sum(len(record.cells) == width for record in guess.records), width


def _guess_vectors(delimiter: str, records: list[_Record], options: Options) -> _Guess:
    """Find where the rows of ids and vectors begin: below any title, word2vec's line of counts, and a header."""
    width = _usual_width(records)
    for number, record in enumerate(records):
        first, *others = record.cells
        below = records[number:]
        is_full = len(record.cells) >= width - 1 and len(record.cells) > 1
        if record.has_fractions:
            break
        if is_full and record.count_of(set(options.known)):
            return _Guess(delimiter, None, below)
        may_be_header = is_full and delimiter[0] != " " and any(each.has_fractions for each in below)
        if may_be_header and _numbers_columns(record):
            return _Guess(delimiter, None, below)
        if len(record.cells) == width > 1 and all(others[:-1]) and any(others):
            if any(map(_VALUES.fullmatch, others)):
                break
            return _Guess(delimiter, None, below)
        has_counts = first.isdecimal() and others == [str(width - 1)]
        if _is_number(first) and not has_counts:
            break
    else:
        below = records
    return _Guess(delimiter, [""] * width, below)


def _numbers_columns(record: _Record) -> bool:
    """Tell whether a record is a header such as `word,0,1,2`, and not a vector of whole numbers."""
    numerals = [cell for cell in record.cells if re.search(r"\d", cell)]
    firsts = (0, 1) if len(numerals) >= _SURELY_COUNTING else (0,)
    counted = [[str(first + offset) for offset in range(len(numerals))] for first in firsts]
    return len(numerals) > 1 and numerals in counted and not _is_number(record.cells[0])


def _fit_vectors(guess: _Guess, options: Options) -> tuple[int, int, bool]:
    """Score a delimiter by the names that it gives, and by the rows that it cuts into an id and numbers."""
    width = guess.width

    def is_vector(record: _Record) -> bool:
        key, *values = record.cells
        if (
            not values
            or len(record.cells) != width
            or (guess.delimiter != "\t" and re.search(ENDS_WITH_VALUE, key[-64:]))
        ):
            return False
        return bool(_VALUES.fullmatch(values[0])) if len(values) == 1 else all(map(_ONE_VALUE.fullmatch, values))

    named = guess.records[0].count_of(set(options.known)) if guess.names is None else 0
    return named, sum(map(is_vector, guess.rows)), guess.is_table


def _offered(names: list[str], options: Options) -> list[list[str]]:
    return [names, [name for name in names if name not in options.targets]]


def _columns(name: str, guess: _Guess, options: Options) -> list[str]:
    """Rows or the header may end with a spare delimiter."""
    first, width = guess.records[0], guess.width
    if guess.names is None:
        choices = [first.cells if any(first.cells[width:]) else first.cells[:width]]
    else:
        choices = _offered(guess.names, options)
    rows = [each.cells for each in guess.records if len(each.cells) == width]
    fitting = [each for each in choices if len(each) == width] or [
        [*each, *[""] * (width - len(each))]
        for each in choices
        if 1 < len(each) < width and not any(any(cells[len(each) :]) for cells in rows)
    ]
    if not fitting and options.names and guess.names:
        raise InputError(
            f"{name} line {first.first_line + 1} has {len(first.cells)} cells, but --columns gives "
            f"{len(guess.names)} names."
        )
    columns = [cell or f"{UNNAMED}{number}" for number, cell in enumerate((fitting or choices)[0], 1)]
    check_names(name, columns, ", or if the file has no header, name its columns with --columns")
    return columns
