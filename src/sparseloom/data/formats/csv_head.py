"""A delimited file's first lines, cut into records by each delimiter that it might have.

Python's own parser does this, as it needs no number of columns in advance and the lines are few.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from sparseloom.data.formats.file_reader import LONGEST_RECORD
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError

ALIGNED = "  "
"""The delimiter of columns that are lined up: any number of spaces."""
DOUBLED = "::"
DELIMITERS = {
    "\t": "tabs",
    ";": "semicolons",
    DOUBLED: "::",
    ",": "commas",
    "|": "|",
    "\x01": "Ctrl-A",
    ALIGNED: "spaces",
    " ": "single spaces",
}
"""Each delimiter in a user's words. Of two that fit a file equally well, the earlier is taken."""

MOST_COLUMNS = 100_000

_SNIFFED_RECORDS = 64
_DOUBLED_AS_ONE = "\x1f"
"""Python's parser takes only a delimiter of one character, so this stands for `DOUBLED`."""


class Record(NamedTuple):
    """One line, or several that a quoted cell joins. Lines are counted from 0."""

    first_line: int
    next_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return len(self.cells)

    @property
    def num_filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def has_numbers(self) -> bool:
        return any(map(is_number, self.cells))

    def count_names(self, names: set[str]) -> int:
        """Return how many of these case-folded names are among the cells."""
        return len({cell.casefold() for cell in self.cells} & names)


class Candidate(NamedTuple):
    """One way to read the head: a delimiter, and the record at which the table begins."""

    delimiter: str
    names: list[str] | None
    """The columns, of which any may be blank; or None if the first record is a header."""
    records: list[Record]
    """The records below any title."""

    @property
    def has_header(self) -> bool:
        return self.names is None

    @property
    def examples(self) -> list[Record]:
        return self.records[1:] if self.has_header else self.records

    @property
    def width(self) -> int:
        """The number of cells that most examples have."""
        return usual_width(self.examples or self.records)

    @property
    def is_table(self) -> bool:
        """Whether the first record has several cells, and most have as many or one more."""
        width = self.records[0].width
        num_alike = sum(record.width in (width, width + 1) for record in self.records)
        return width > 1 and 2 * num_alike > len(self.records)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+", cell))


def is_spaces(delimiter: str) -> bool:
    return delimiter in (ALIGNED, " ")


def usual_width(records: list[Record]) -> int:
    """Return the commonest number of cells. Any number beats 1, which titles and comments have."""
    counts = Counter(record.width for record in records)
    return max(counts, key=lambda width: (width > 1, counts[width]))


def allows_multiline(delimiter: str, options: Options) -> bool:
    """Tell whether a quoted cell may go on over several lines.

    Word vectors are written without a header or quoting, and a lone quote is one of the words.
    """
    return not (options.vectors and delimiter.isspace())


def too_wide(file_name: str, line: int) -> InputError:
    return InputError(
        f"{file_name} line {line} has more than the limit of {MOST_COLUMNS:,} cells. Check its line ends."
    )


def split_head(file_name: str, head: str, options: Options) -> dict[str, list[Record]]:
    """Return the first records that aren't empty, for each delimiter that is worth trying and gives any."""
    splits = {}
    for delimiter in _delimiters_to_try(head, options):
        if records := _split(file_name, head, delimiter, options):
            splits[delimiter] = records
    return splits


def _delimiters_to_try(head: str, options: Options) -> list[str]:
    if options.format == "tsv":
        return ["\t"]
    # A file of one column counts as separated by commas.
    return [
        delimiter
        for delimiter in DELIMITERS
        if delimiter in head or delimiter == "," or (delimiter == ALIGNED and " " in head)
    ]


def _split(file_name: str, head: str, delimiter: str, options: Options) -> list[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    text = head.replace("\r", " ")
    if delimiter == DOUBLED:
        text = text.replace(DOUBLED, _DOUBLED_AS_ONE)
    if not is_spaces(delimiter) and text.count(_one_character(delimiter), 0, text.find("\n")) >= MOST_COLUMNS:
        raise too_wide(file_name, line=1)

    escapes: list[str | None] = [None]
    if '\\"' in text and options.escape != "quote":
        escapes.append("\\")
    readings = [list(islice(_records(text, delimiter, escape, options), _SNIFFED_RECORDS)) for escape in escapes]
    return max(readings, key=_most_of_one_width)


def _one_character(delimiter: str) -> str:
    return _DOUBLED_AS_ONE if delimiter == DOUBLED else delimiter[0]


def _most_of_one_width(records: list[Record]) -> int:
    counts = Counter(record.width for record in records)
    return max(counts.values(), default=0)


def _records(text: str, delimiter: str, escape: str | None, options: Options) -> Iterator[Record]:
    """Yield the records that aren't empty, as far as they can be parsed."""
    reader = csv.reader(
        _lines(text, delimiter, options),
        delimiter=_one_character(delimiter),
        skipinitialspace=delimiter != " ",
        escapechar=escape,
    )
    first_line = 0
    with suppress(csv.Error):
        for cells in reader:
            trimmed = [cell.strip() for cell in cells[: MOST_COLUMNS + 1]]
            if any(trimmed):
                yield Record(first_line=first_line, next_line=reader.line_num, cells=trimmed)
            first_line = reader.line_num


def _lines(text: str, delimiter: str, options: Options) -> Iterator[str]:
    """Yield the lines, changed so that Python's parser cuts them as the kernel will."""
    for line in io.StringIO(text):
        if delimiter == ALIGNED:
            line = line.strip(" \n") + "\n"
        if not allows_multiline(delimiter, options) and line.count('"') % 2:
            line = line.replace('"', "'")
        yield line
