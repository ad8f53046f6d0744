"""The delimiter and the header of a delimited file of ids and their vectors, such as word2vec and GloVe write."""

import re
from typing import NamedTuple

from sparseloom.data.formats.csv_head import Candidate, Record, is_number, is_spaces, usual_width
from sparseloom.data.formats.options import Options

FRACTION = r"[-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?|[-+]?\d+[eE]-\d+"
ENDS_WITH_VALUE = rf"[\s,;|:\[](?:{FRACTION})$"
"""Matches what a wrong delimiter takes for an id: the id and the first of its vector's values."""

_ONE_VALUE = re.compile(r"[\[\]]|\[?\s*(?:[-+.,\deE]*\d[.,]?|-?nan|-?inf)\s*\]?|", re.IGNORECASE)
_VALUES = re.compile(r"(?=.*\d)[-+.,;|\deE\s\[\]]+", re.DOTALL)

_SURELY_COUNTING = 8
"""No vector goes 1, 2, 3 for this long."""


class _Fit(NamedTuple):
    """How well a delimiter suits a file. Fits compare as tuples, so an earlier field counts for more."""

    known_names: int
    vectors: int
    is_table: bool


def choose(splits: dict[str, list[Record]], options: Options) -> Candidate:
    """Return the best way to read a head, from its records under each delimiter."""
    known_names = set(options.known)
    candidates = [_find_vectors(delimiter, records, known_names) for delimiter, records in splits.items()]
    return max(candidates, key=lambda candidate: _fit(candidate, known_names))


def _find_vectors(delimiter: str, records: list[Record], known_names: set[str]) -> Candidate:
    """Find where the vectors begin: below any title, word2vec's line of counts, and a header."""
    width = usual_width(records)
    nameless = [""] * width
    for number, record in enumerate(records):
        from_here = records[number:]
        with_header = Candidate(delimiter, None, from_here)
        without_header = Candidate(delimiter, nameless, from_here)
        first_cell, *other_cells = record.cells
        if _has_fractions(record):
            return without_header

        is_full = record.width >= width - 1 and record.width > 1
        if is_full and record.count_names(known_names):
            return with_header
        if is_full and not is_spaces(delimiter) and any(map(_has_fractions, from_here)) and _numbers_columns(record):
            return with_header

        has_no_gaps = all(other_cells[:-1]) and any(other_cells)
        if record.width == width and width > 1 and has_no_gaps:
            has_values = any(map(_VALUES.fullmatch, other_cells))
            return without_header if has_values else with_header

        is_line_of_counts = first_cell.isdecimal() and other_cells == [str(width - 1)]
        if is_number(first_cell) and not is_line_of_counts:
            return without_header
    return Candidate(delimiter, nameless, records)


def _has_fractions(record: Record) -> bool:
    return any(re.search(r"\d\.\d", cell) or re.fullmatch(FRACTION, cell) for cell in record.cells)


def _numbers_columns(record: Record) -> bool:
    """Tell whether a record is a header such as `word,0,1,2`, and not a vector of whole numbers."""
    numerals = [cell for cell in record.cells if re.search(r"\d", cell)]
    if len(numerals) <= 1 or is_number(record.cells[0]):
        return False
    from_zero = [str(number) for number in range(len(numerals))]
    from_one = [str(number + 1) for number in range(len(numerals))]
    return numerals == from_zero or (numerals == from_one and len(numerals) >= _SURELY_COUNTING)


def _fit(candidate: Candidate, known_names: set[str]) -> _Fit:
    width = candidate.width
    return _Fit(
        known_names=candidate.records[0].count_names(known_names) if candidate.has_header else 0,
        vectors=sum(_is_vector(record, candidate.delimiter, width) for record in candidate.examples),
        is_table=candidate.is_table,
    )


def _is_vector(record: Record, delimiter: str, width: int) -> bool:
    """Tell whether a record is an id and numbers, which may be in a cell each or all in one."""
    id_cell, *value_cells = record.cells
    if not value_cells or record.width != width:
        return False
    if delimiter != "\t" and re.search(ENDS_WITH_VALUE, id_cell[-64:]):
        return False
    if len(value_cells) == 1:
        return bool(_VALUES.fullmatch(value_cells[0]))
    return all(map(_ONE_VALUE.fullmatch, value_cells))
