"""Ids from outside, some thousands at a time: lists of them, and maps from old to new.

Their text follows the rules for cells of data, so "sku-1" here is the id that "sku-1" is in a log.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.ids import Bags, to_id
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.formats import decoding
from sparseloom.data.formats.blocks import too_long, undecodable_lines
from sparseloom.data.formats.file_reader import FileReader, LongLine
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.tools import npy

_BLOCK_BYTES = 8 << 20
_MAP_LINE = r"^(?:(?P<table>[^,:]*),)?\s*(?P<old>[^,:]*?)\s*:\s*(?P<new>[^,:]*)$"

Locate: TypeAlias = Callable[[int], str]
"""Names the file and the line of a row, given its number from 0. It may have to read the file again."""


class IdReading(NamedTuple):
    """How the text in a file becomes ids."""

    encoding: str | None = None
    rules: CellRules = DEFAULT_RULES


class Origins(NamedTuple):
    """Where in a file some rows are, for messages about them."""

    row_numbers: Ints
    """From 0."""
    locate: Locate

    def name(self, position: int) -> str:
        """Return the file and the line of the row at this position among these."""
        return self.locate(int(self.row_numbers[position]))

    def raise_if_any(self, is_bad: Array | np.bool_, fault: str) -> None:
        """Refuse the first of the rows that `is_bad` marks. `fault` goes on from its name, as "has no id" does."""
        if is_bad.any():
            raise InputError(f"{self.name(int(is_bad.argmax()))} {fault}. Nothing was written.")


def to_bags(cells: pa.Array, origins: Origins, rules: CellRules) -> Bags:
    """Return the id of each cell, or none for a blank one."""
    try:
        return to_id(cells, rules)
    except BadCell as error:
        first_sentence = error.fault.split(".")[0]
        raise InputError(f"{origins.name(error.position)} has an id that is {first_sentence}.") from None


def read_list(path: Location, reading: IdReading) -> Iterator[Ids]:
    """Yield the ids of an npy file, or of text with one a line."""
    file = FileReader(path, Options(encoding=reading.encoding))
    if npy.is_npy(file):
        for ids in npy.read(file, ndim=1):
            yield ids.astype(np.uint64)
    else:
        for lines, origins in read_lines(file):
            yield _to_ids(lines, origins, reading.rules)


class MapLines(NamedTuple):
    """Some of a map's lines for one table."""

    table: str
    old_ids: Ids
    new_ids: Ids
    line_numbers: Ints


def read_map(
    path: Location, default_table: str | None, encoding: str | None, rules_of: Callable[[str], CellRules]
) -> Iterator[MapLines]:
    """Yield the lines of a map: TABLE,OLD:NEW, or OLD:NEW for the default table. `rules_of` may refuse a table."""
    for lines, origins in read_lines(FileReader(path, Options(encoding=encoding))):
        matches = pc.extract_regex(lines, _MAP_LINE)
        origins.raise_if_any(np.asarray(matches.is_null()), "isn't OLD:NEW")

        tables = pc.utf8_trim_whitespace(matches.field("table"))
        is_unnamed = pc.equal(tables, "")
        if default_table is None:
            origins.raise_if_any(np.asarray(is_unnamed), "names no table: write TABLE,OLD:NEW, or give --table")
        else:
            tables = pc.if_else(is_unnamed, default_table, tables)

        for table in pc.unique(tables).to_pylist():
            is_for_table = np.asarray(pc.equal(tables, table))
            kept = Origins(origins.row_numbers[is_for_table], origins.locate)
            try:
                rules = rules_of(table)
            except InputError as error:
                raise InputError(f"{kept.name(0)}: {error}") from None
            old_ids = _to_ids(matches.field("old").filter(is_for_table), kept, rules)
            new_ids = _to_ids(matches.field("new").filter(is_for_table), kept, rules)
            yield MapLines(table, old_ids, new_ids, kept.row_numbers + 1)


def _to_ids(cells: pa.Array, origins: Origins, rules: CellRules) -> Ids:
    bags = to_bags(cells, origins, rules)
    origins.raise_if_any(bags.lengths == 0, "has no id")
    return bags.ids


def read_lines(file: FileReader) -> Iterator[tuple[pa.Array, Origins]]:
    """Yield the lines that aren't blank, trimmed, a block at a time."""

    def locate(row: int) -> str:
        return f"{file.path} line {row + 1}"

    file.note_encoding()
    lines_read = 0
    try:
        for block in file.lines(_BLOCK_BYTES):
            undecodable = undecodable_lines(block)
            if len(undecodable):
                raise InputError(f"{locate(lines_read + int(undecodable[0]))}{decoding.undecodable(file.encoding)}.")
            text = pa.array([block[:-1]]).cast(pa.string())  # Without its last line feed.
            lines = pc.ascii_trim_whitespace(pc.split_pattern(text, "\n").flatten())
            filled = np.flatnonzero(np.asarray(pc.binary_length(lines)))
            if len(filled):
                yield lines.take(filled), Origins(lines_read + filled, locate)
            lines_read += len(lines)
    except LongLine:
        raise too_long(locate(lines_read)) from None
