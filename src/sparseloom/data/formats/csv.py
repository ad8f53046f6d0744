"""Delimited text. No column's type is guessed, as that could change an id: a cell is text unless its use is known."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Ints
from sparseloom.data.formats import csv_columns, decoding
from sparseloom.data.formats.base import UNNAMED
from sparseloom.data.formats.blocks import UNDECODABLE_LINE, Block, BlockReader, undecodable_lines
from sparseloom.data.formats.csv_dialect import find_dialect
from sparseloom.data.formats.csv_head import ALIGNED, DELIMITERS, DOUBLED
from sparseloom.data.formats.file_reader import LONGEST_RECORD, FileReader, LongLine
from sparseloom.data.formats.format_reader import FileHead
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.projection import uses_of
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import csv
from sparseloom.kernels.parse.lexing import NO_FAULT, RECORD

_REPEATED_HEADER = 100
"""A fault beside the kernel's own."""


class _Marks(NamedTuple):
    """One block's text, and what `csv.find_marks` has found in it."""

    data: bytes
    positions: Array
    """-1, and then the marks."""
    num_lines: int
    is_bare: bool


class _ParsedCells(NamedTuple):
    """One block's text, and where the cells of its good records are."""

    data: Array
    cells: csv.Cells
    backslashes: bool
    """Whether it was read with backslashes as escapes."""
    misquoted: int
    """How many cells start with a quote but aren't quoted."""


class CsvReader(BlockReader[_ParsedCells]):
    """Text with any of the `DELIMITERS`. `find_dialect` tells which, and where the header is."""

    _block_size = 4 << 20

    @classmethod
    def recognizes(cls, head: FileHead, options: Options) -> bool:
        return True

    def __init__(self, file: FileReader, options: Options, head: FileHead) -> None:
        super().__init__(file, options, head)
        dialect = find_dialect(self.name, head.text, options)
        if any(decoding.is_undecodable(name) for name in dialect.columns):
            raise InputError(f"{self._place(dialect.lines_before_examples)}{decoding.undecodable(file.encoding)}.")

        self._dialect = dialect
        self._backslashes = None if options.escape is None else options.escape == "backslash"
        self.header_lines = dialect.lines_before_examples
        self._column_numbers = {name: number for number, name in enumerate(dialect.columns)}
        self._header_cells = {
            number: name.encode()
            for number, name in enumerate(dialect.columns)
            if dialect.has_header and not name.startswith(UNNAMED)
        }
        self.stored_columns = dialect.columns
        self.format = f"text separated by {DELIMITERS[dialect.delimiter]}, {dialect.description}"
        if not file.compression:
            self.estimated_rows = file.size * head.text.count("\n") // max(len(head.text), 1)

    def _data(self, size: int) -> Iterator[bytes]:
        """Yield the lines below the title and the header."""
        if not self.stored_columns:
            return
        lines_to_skip = self.header_lines
        for block in super()._data(size):
            *skipped, rest = block.split(b"\n", lines_to_skip)
            lines_to_skip -= len(skipped)
            yield rest

    def _parse(self, data: bytes, is_last: bool) -> Block[_ParsedCells]:
        marks = self._find_marks(data)
        block = self._as_grid(marks)
        if block is None:
            backslashes = b'"' in data and b"\\" in data and self._has_backslash_escapes(data)
            block = self._split(marks, is_last=is_last, backslashes=backslashes)

            bad_lines = undecodable_lines(data)
            bad_lines = bad_lines[bad_lines < block.num_lines]
            if len(bad_lines):
                bad_records = np.searchsorted(block.records["line"], bad_lines, side="right") - 1
                block = _with_fault(block, bad_records, UNDECODABLE_LINE)

        headers = self._repeated_headers(block.parsed)
        if len(headers):
            good_records = np.flatnonzero(block.records["fault"] == NO_FAULT)
            block = _with_fault(block, good_records[headers], _REPEATED_HEADER)
        return block

    def _find_marks(self, data: bytes) -> _Marks:
        positions = memory.empty(1 + len(data) + csv.SPARE_MARKS, np.int32)
        positions[0] = -1
        delimiter = ord(self._dialect.delimiter[0])
        num_marks, num_lines, is_bare = csv.find_marks(np.frombuffer(data, np.uint8), delimiter, positions[1:])
        return _Marks(data, positions[: 1 + num_marks], num_lines, is_bare)

    def _as_grid(self, marks: _Marks) -> Block[_ParsedCells] | None:
        """Return the block if each line is an example and each mark ends a cell, so that nothing needs splitting."""
        shape = (marks.num_lines, len(self.stored_columns))
        stops = marks.positions[1:]
        if not marks.is_bare or self._dialect.delimiter in (DOUBLED, ALIGNED) or len(stops) != math.prod(shape):
            return None
        text = np.frombuffer(marks.data, np.uint8)
        cells = csv.Cells(
            befores=marks.positions[:-1].reshape(shape),
            stops=stops.reshape(shape),
            may_have_escapes=np.zeros(len(self.stored_columns), bool),
        )
        if not csv.is_grid(text, cells.stops):
            return None
        records = np.zeros(marks.num_lines, RECORD)
        records["line"] = np.arange(marks.num_lines)
        return Block(_ParsedCells(text, cells, backslashes=False, misquoted=0), records, len(text), marks.num_lines)

    def _split(self, marks: _Marks, *, is_last: bool, backslashes: bool) -> Block[_ParsedCells]:
        data = marks.data
        text = np.frombuffer(data, np.uint8)
        width = len(self.stored_columns)
        syntax = csv.Syntax(
            delimiter=ord(self._dialect.delimiter[0]),
            doubled=self._dialect.delimiter == DOUBLED,
            aligned=self._dialect.delimiter == ALIGNED,
            backslashes=backslashes,
            multiline=self._dialect.multiline,
            keep_empty=self._dialect.keeps_empty_records,
        )
        most_records = marks.num_lines
        most_examples = min(most_records, len(marks.positions) // width)
        records = memory.empty(most_records, RECORD)
        cells = csv.Cells(
            befores=memory.empty((most_examples + 1, width), np.int32),
            stops=memory.empty((most_examples + 1, width), np.int32),
            may_have_escapes=np.zeros(width, bool),
        )
        num_records, num_bytes, num_lines, misquoted = csv.split(
            data=text,
            marks=marks.positions[1:],
            syntax=syntax,
            has_blanks=b" " in data or b"\r" in data,
            settle_before=len(data) if is_last else len(data) - LONGEST_RECORD,
            cells=cells,
            records=records,
        )

        records = records[:num_records]
        num_examples = num_records - np.count_nonzero(records["fault"])
        parsed = _ParsedCells(text, _take(cells, slice(num_examples)), backslashes, misquoted)
        return Block(parsed, records, num_bytes, num_lines)

    def _has_backslash_escapes(self, block: bytes) -> bool:
        """Tell whether quotes in cells are escaped as Spark does it. The first block that fits one way better decides.

        That block may be anywhere, as few cells have a quote. A stream can't look beyond the `block` in hand.
        """
        if self._whole is not None:
            return self._whole._has_backslash_escapes(block)
        if self._backslashes is None and self._file.can_be_read_again:
            self._backslashes = bool(self._fits_backslashes_better(self._data(self._block_size)))
        elif self._backslashes is None:
            self._backslashes = self._fits_backslashes_better([block])
        return bool(self._backslashes)

    def _fits_backslashes_better(self, blocks: Iterable[bytes]) -> bool | None:
        with suppress(LongLine):  # The pass that meets it says where.
            for data in blocks:
                if b'\\"' not in data:
                    continue
                misfits_without = self._count_misfits(data, backslashes=False)
                misfits_with = self._count_misfits(data, backslashes=True)
                if misfits_with != misfits_without:
                    return misfits_with < misfits_without
        return None

    def _count_misfits(self, data: bytes, *, backslashes: bool) -> int:
        block = self._split(self._find_marks(data), is_last=True, backslashes=backslashes)
        return block.parsed.misquoted + int(np.count_nonzero(block.records["fault"]))

    def _repeated_headers(self, parsed: _ParsedCells) -> Ints:
        """Return the examples that are the header again.

        Files joined by `cat` have several, and among ids without a label nothing else would give them away.
        """
        if len(self._header_cells) <= 1:
            return np.empty(0, np.int64)
        cells = parsed.cells
        candidates: Ints = np.arange(len(cells.stops))
        for column, name in self._header_cells.items():
            sizes = cells.stops[candidates, column] - cells.befores[candidates, column] - 1
            candidates = candidates[sizes == len(name)]
            if not len(candidates):
                break
            positions = cells.befores[candidates, column, None] + 1 + np.arange(len(name))
            is_name = (parsed.data[positions] == np.frombuffer(name, np.uint8)).all(axis=1)
            candidates = candidates[is_name]
        return candidates

    def _columns(self, parsed: _ParsedCells, names: Sequence[str]) -> list[pa.Array]:
        columns = [self._column_numbers[name] for name in names]
        uses = {self._column_numbers[name]: use for name, use in uses_of(names).items()}
        arrays = csv_columns.converted(parsed.data, parsed.cells, uses)
        others = [column for column in columns if column not in arrays]
        arrays |= csv_columns.as_text(parsed.data, parsed.cells, others, parsed.backslashes)
        return [arrays[column] for column in columns]

    def _explain(self, parsed: _ParsedCells, fault: int, detail: int) -> str:
        if fault == _REPEATED_HEADER:
            return " repeats the header, as when files are joined. Remove it, or give the files separately"
        if fault == csv.OPEN_QUOTE:
            return f" has a quote that is never closed, or a cell of over {LONGEST_RECORD:,} bytes. Fix the row"
        if fault == csv.STRAY_QUOTE:
            return (
                f" has a stray quote, which takes in the next {detail} line(s). Remove it, or put the cell in quotes "
                "and double those inside"
            )
        return self._explain_width(parsed, num_cells=detail)

    def _explain_width(self, parsed: _ParsedCells, num_cells: int) -> str:
        columns = self.stored_columns
        if num_cells < len(columns):
            where = f'ends before the column "{columns[num_cells]}"'
        else:
            where = f'goes on after the column "{columns[-1]}"'
        advice = "Fix or remove the row"
        if not parsed.backslashes and self._options.escape and b'\\"' in parsed.data.tobytes():
            advice += ', or if \\" stands for a quote, pass --escape backslash'
        return f" has {num_cells} cells, not {len(columns)}: it {where}. {advice}"


def _take(cells: csv.Cells, examples: slice | Array) -> csv.Cells:
    return cells._replace(befores=cells.befores[examples], stops=cells.stops[examples])


def _with_fault(block: Block[_ParsedCells], records: Array, fault: int) -> Block[_ParsedCells]:
    """Give the records with these numbers a fault, and take their cells out."""
    faults = block.records["fault"]
    were_good = faults == NO_FAULT
    faults[records] = fault
    cells = _take(block.parsed.cells, faults[were_good] == NO_FAULT)
    return block._replace(parsed=block.parsed._replace(cells=cells))
