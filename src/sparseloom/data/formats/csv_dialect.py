"""How a delimited file is laid out, told from its first lines: the delimiter, any title, and the columns.

`csv_head` cuts the lines by each delimiter, and `csv_tables` or `csv_vectors` chooses among the results.
"""

from typing import NamedTuple

from sparseloom.data.formats import csv_tables, csv_vectors
from sparseloom.data.formats.base import UNNAMED, check_names
from sparseloom.data.formats.csv_head import MOST_COLUMNS, Candidate, allows_multiline, split_head, too_wide
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError


class CsvDialect(NamedTuple):
    """The layout of one file.

    The lines `Clicks in May`, `label;user` and `1;7` have the delimiter ";", the columns ["label", "user"], 2 lines
    before the examples, and the description "with a header on line 2".
    """

    delimiter: str
    columns: list[str]
    lines_before_examples: int
    has_header: bool
    keeps_empty_records: bool
    """Whether a line of bare delimiters is an example."""
    multiline: bool
    """Whether a quoted cell may go on over several lines."""
    description: str


def find_dialect(file_name: str, head: str, options: Options) -> CsvDialect:
    """Return the layout of the file whose first whole lines are `head`."""
    splits = split_head(file_name, head, options)
    if not splits:
        return CsvDialect(
            delimiter=",",
            columns=[],
            lines_before_examples=0,
            has_header=False,
            keeps_empty_records=False,
            multiline=True,
            description="empty",
        )

    choose = csv_vectors.choose if options.vectors else csv_tables.choose
    chosen = choose(splits, options)
    first = chosen.records[0]
    if first.width > MOST_COLUMNS:
        raise too_wide(file_name, first.first_line + 1)
    columns = _columns(file_name, chosen, options)

    titles = splits[chosen.delimiter][: -len(chosen.records)]
    if chosen.has_header:
        lines_before_examples = first.next_line
        description = f"with a header on line {first.first_line + 1}" if titles else "with a header"
    elif titles:
        lines_before_examples = titles[-1].next_line
        description = f"without a header, from line {first.first_line + 1}"
    else:
        lines_before_examples = 0
        description = "without a header"

    return CsvDialect(
        delimiter=chosen.delimiter,
        columns=columns,
        lines_before_examples=lines_before_examples,
        has_header=chosen.has_header,
        keeps_empty_records=_keeps_empty_records(chosen, columns, options),
        multiline=chosen.has_header or allows_multiline(chosen.delimiter, options),
        description=description,
    )


def _keeps_empty_records(chosen: Candidate, columns: list[str], options: Options) -> bool:
    """Tell whether a line of bare delimiters wants its prediction. Among labelled examples it is only a leftover."""
    if len(columns) == 1:
        return True
    targets = {name.casefold() for name in options.targets}
    for record in chosen.examples:
        for column, cell in zip(columns, record.cells, strict=False):
            if cell and column.casefold() in targets:
                return False
    return bool(targets)


def _columns(file_name: str, chosen: Candidate, options: Options) -> list[str]:
    """Return a name for each of the columns that most examples have."""
    first = chosen.records[0]
    width = chosen.width
    if chosen.names is not None:
        choices = csv_tables.possible_names(chosen.names, options)
    elif any(first.cells[width:]):
        choices = [first.cells]
    else:  # The header may end with spare delimiters.
        choices = [first.cells[:width]]

    names = _fitting_names(choices, chosen)
    if names is None:
        if options.names and chosen.names:
            raise InputError(
                f"{file_name} line {first.first_line + 1} has {first.width} cells, but --columns gives "
                f"{len(chosen.names)} names."
            )
        names = choices[0]

    columns = [name or f"{UNNAMED}{number}" for number, name in enumerate(names, 1)]
    check_names(file_name, columns, ", or if the file has no header, name its columns with --columns")
    return columns


def _fitting_names(choices: list[list[str]], chosen: Candidate) -> list[str] | None:
    """Return the first choice with a name for each cell, or else one that only lacks those after spare delimiters."""
    width = chosen.width
    for names in choices:
        if len(names) == width:
            return names

    records = [record for record in chosen.records if record.width == width]
    for names in choices:
        if 1 < len(names) < width and not any(any(record.cells[len(names) :]) for record in records):
            return names + [""] * (width - len(names))
    return None
