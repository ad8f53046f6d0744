"""The delimiter and the header of a delimited file of examples, chosen by how well each fits the first records."""

from typing import NamedTuple

from sparseloom.data.formats import criteo
from sparseloom.data.formats.base import LABEL_NAMES
from sparseloom.data.formats.csv_head import Candidate, Record, is_number, is_spaces, usual_width
from sparseloom.data.formats.options import Options


class _Fit(NamedTuple):
    """How well a delimiter suits a file. Fits compare as tuples, so an earlier field counts for more."""

    known_names: int
    cuts_first_record: bool
    records_alike: int
    width: int


def choose(splits: dict[str, list[Record]], options: Options) -> Candidate:
    """Return the best way to read a head, from its records under each delimiter."""
    known_names = {name.casefold() for name in (*options.known, *(options.names or ()), *LABEL_NAMES)}
    candidates = [_find_table(delimiter, records, known_names, options) for delimiter, records in splits.items()]
    fits = {candidate.delimiter: _fit(candidate, known_names, options) for candidate in candidates}

    unspaced = [candidate for candidate in candidates if not is_spaces(candidate.delimiter)]
    best = max(unspaced, key=lambda candidate: fits[candidate.delimiter], default=candidates[0])
    known_by_best = fits[best.delimiter].known_names

    # Cells of any file may hold spaces, so spaces count only where no other delimiter makes a convincing table.
    spaced = [candidate for candidate in candidates if is_spaces(candidate.delimiter) and candidate.is_table]
    has_spare_delimiter = not best.records[0].cells[-1]
    is_convincing = best.is_table and (known_by_best or best.has_header or has_spare_delimiter)
    if is_convincing or not spaced:
        return best

    # Single spaces, between which a cell may be blank, must make more records alike than lined-up columns do.
    by_spaces = max(spaced, key=lambda candidate: fits[candidate.delimiter]._replace(width=0))
    if any(cell.endswith(best.delimiter) for cell in by_spaces.records[0].cells):  # As in "1, 2, 3".
        return best
    if fits[by_spaces.delimiter].known_names > known_by_best or not (known_by_best or best.is_table):
        return by_spaces
    return best


def possible_names(names: list[str], options: Options) -> list[list[str]]:
    """Return the columns that a file without a header may have: all of these, or all but the targets."""
    without_targets = [name for name in names if name not in options.targets]
    return [names, without_targets]


def _fit(candidate: Candidate, known_names: set[str], options: Options) -> _Fit:
    first = candidate.records[0]
    if candidate.names is None:
        num_known = first.count_names(known_names)
    else:
        widths = {len(names) for names in possible_names(candidate.names, options)}
        names_fit = first.width in widths or candidate.width in widths
        num_known = sum(map(bool, candidate.names)) if names_fit else 0

    if first.width == 1:  # A file of one column counts as separated by commas.
        return _Fit(num_known, cuts_first_record=False, records_alike=int(candidate.delimiter == ","), width=1)
    records_alike = sum(record.width == first.width for record in candidate.records)
    return _Fit(num_known, cuts_first_record=True, records_alike=records_alike, width=first.width)


def _find_table(delimiter: str, records: list[Record], known_names: set[str], options: Options) -> Candidate:
    """Find the record at which the table begins under one delimiter, and what names its columns."""

    def starting_at(record: Record, names: list[str] | None) -> Candidate:
        return Candidate(delimiter, names, records[records.index(record) :])

    if _starts_with_lone_name(records, options):
        return starting_at(records[0], names=None)

    untitled = _without_title(records, options)
    if options.names is not None:
        names = {name.casefold() for name in options.names}
        for record in records:
            if 2 * record.count_names(names) > min(record.width, len(names)):
                return starting_at(record, names=None)
        return Candidate(delimiter, list(options.names), untitled)

    if criteo_names := criteo.column_names([record.cells for record in untitled]):
        return Candidate(delimiter, criteo_names, untitled)

    width = usual_width(records)
    num_used = _count_used_columns(records, width)
    if header := _known_header(untitled, known_names, width, num_used):
        return starting_at(header, names=None)

    well_filled = [record for record in untitled if record.width == width and 2 * record.num_filled > num_used]
    first = (well_filled or untitled)[0]
    return starting_at(first, names=[""] * width if first.has_numbers else None)


def _starts_with_lone_name(records: list[Record], options: Options) -> bool:
    """Tell whether the first record is one cell that names a column, and isn't a title above a wider header."""
    names = {name.casefold() for name in options.known}
    if records[0].width != 1 or not records[0].count_names(names):
        return False
    has_header_below = len(records) > 1 and records[1].width > 1 and records[1].count_names(names)
    return not has_header_below


def _without_title(records: list[Record], options: Options) -> list[Record]:
    for number, record in enumerate(records):
        if not _is_title(record, records, options):
            return records[number:]
    return records


def _is_title(record: Record, records: list[Record], options: Options) -> bool:
    """Tell whether a record is words alone at the start of a line, and no example."""
    first_cell = record.cells[0]
    width = usual_width(records)
    if width == 1 or record.num_filled > 1 or not first_cell or is_number(first_cell):
        return False
    if record.width != width:
        return True

    # With a spreadsheet's delimiters after it, it might also be an example whose other cells are blank.
    first_column = [other.cells[0] for other in records if other.num_filled > 1]
    if first_cell in first_column:
        return False
    return not options.targets or all(is_number(cell) for cell in first_column if cell)


def _count_used_columns(records: list[Record], width: int) -> int:
    """Return how many of the first `width` columns hold anything."""
    return len({column for record in records for column, cell in enumerate(record.cells[:width]) if cell})


def _known_header(records: list[Record], known_names: set[str], width: int, num_used: int) -> Record | None:
    """Return the header, if it names a known column.

    It should have a name for every column that holds anything, except perhaps pandas' index. If the first record with
    a known name falls short of that, a later one that doesn't is preferred.
    """
    first_of_width = next((record for record in records if record.width == width), None)
    naming = [
        record
        for record in records
        if record.count_names(known_names) and (record == first_of_width or not record.has_numbers)
    ]
    if not naming:
        return None

    first = naming[0]
    allowed_blanks = 1 if first.width >= width else 0
    if first.num_filled >= num_used - allowed_blanks:
        return first
    for record in naming:
        allowed_blanks = 0 if record.cells[0] else 1
        if record.num_filled >= num_used - allowed_blanks and not record.has_numbers:
            return record
    return first
