"""Delimited text. Every cell is read as text, so no guess about a column's type can change an id."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Indices
from sparseloom.data.formats import decoding
from sparseloom.data.formats.base import UNNAMED
from sparseloom.data.formats.blocks import UNDECODABLE_LINE, Block, BlockReader, most_lines, undecodable_lines
from sparseloom.data.formats.csv_dialect import ALIGNED, DELIMITERS, find_layout
from sparseloom.data.formats.file_reader import LONGEST_RECORD, FileReader, LongLine
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import csv
from sparseloom.kernels.parse.lexing import QUOTE, RECORD

_HEADER_AGAIN = 100
"""A fault beside the kernel's own."""


class _Cells(NamedTuple):
    text: Array
    starts: Indices  # [rows, columns]
    sizes: Indices  # [rows, columns]
    quoted: Array  # [columns]
    backslashes: bool
    misquoted: int
    """How many cells start with a quote but aren't quoted."""


class CsvReader(BlockReader[_Cells]):
    _block_size = 4 << 20

    def __init__(self, content: FileReader, options: Options, head: str) -> None:
        super().__init__(content, options)
        self._layout = layout = find_layout(self.name, head, options)
        if any(decoding.is_undecodable(name) for name in layout.columns):
            raise InputError(f"{self._place(layout.lines_before_rows)}{decoding.undecodable(content.encoding)}.")
        self.stored_columns, self._first_line = layout.columns, layout.lines_before_rows + 1
        self._numbers = {name: number for number, name in enumerate(self.stored_columns)}
        named = self._numbers.items() if layout.has_header else ()
        self._header = {number: name.encode() for name, number in named if not name.startswith(UNNAMED)}
        self.format = f"text separated by {DELIMITERS[layout.delimiter]}, {layout.remark}"
        if not content.compression:
            self.estimated_rows = content.size * head.count("\n") // (len(head) or 1)

    def _data(self, size: int) -> Iterator[bytes]:
        left = self._layout.lines_before_rows
        for block in super()._data(size) if self.stored_columns else ():
            *before, rows = block.split(b"\n", left)
            left -= len(before)
            yield rows

    def _parse(self, data: bytes, final: bool) -> Block[_Cells]:
        backslashes = b"\\" in data and b'"' in data and self._has_backslash_escapes
        block = self._split(data, final, backslashes)
        undecodable = undecodable_lines(data)
        undecodable = undecodable[undecodable < block.lines]
        if len(undecodable):
            records = np.searchsorted(block.records["line"], undecodable, side="right") - 1
            block = _with_fault(block, records, UNDECODABLE_LINE)
        if len(again := self._headers_among(block.found)):
            block = _with_fault(block, np.flatnonzero(block.records["fault"] == 0)[again], _HEADER_AGAIN)
        return block

    def _split(self, data: bytes, final: bool, backslashes: bool) -> Block[_Cells]:
        text = np.frombuffer(data, np.uint8)
        width = len(self.stored_columns)
        delimiter = self._layout.delimiter
        dialect = csv.Dialect(
            delimiter=ord(delimiter[0]),
            doubled=delimiter == "::",
            aligned=delimiter == ALIGNED,
            backslashes=backslashes,
            multiline=self._layout.multiline,
            keep_empty=self._layout.keeps_empty_rows,
        )
        marks = memory.empty(len(text) + csv.SPARE_MARKS, np.uint32)
        marks = marks[: csv.mark(text, dialect.delimiter, marks)]

        most_records = min(most_lines(data), len(marks))
        most_rows = min(most_records, len(marks) // width)
        starts, sizes = (memory.empty((most_rows + 1, width), np.uint32) for _ in range(2))
        quoted = np.zeros(width, bool)
        records = memory.empty(most_records, RECORD)
        has_blanks = b" " in data or b"\r" in data
        settled = len(data) if final else len(data) - LONGEST_RECORD
        count, used, lines, misquoted = csv.split(
            text, marks, dialect, has_blanks, settled, starts, sizes, quoted, records
        )
        records = records[:count]
        rows = count - np.count_nonzero(records["fault"])
        return Block(_Cells(text, starts[:rows], sizes[:rows], quoted, backslashes, misquoted), records, used, lines)

    @cached_property
    def _has_backslash_escapes(self) -> bool:
        """Whether quotes in cells are escaped as Spark does it. The first block that fits one way better decides.

        That block may be anywhere, as few cells have a quote.
        """
        if self._options.escape is not None:
            return self._options.escape == "backslash"

        def misfits(data: bytes, backslashes: bool) -> int:
            block = self._split(data, True, backslashes)
            return block.found.misquoted + int(np.count_nonzero(block.records["fault"]))

        with suppress(LongLine):  # The pass that meets it says where.
            for data in self._data(self._block_size):
                if b'\\"' in data and (gain := misfits(data, False) - misfits(data, True)):
                    return gain > 0
        return False

    def _headers_among(self, found: _Cells) -> Array:
        """Files joined by `cat` have several, and among ids without a label nothing else would give them away."""
        rows = np.arange(len(found.starts) if len(self._header) > 1 else 0)
        for number, name in self._header.items():
            rows = rows[found.sizes[rows, number] == len(name)]
            if not len(rows):
                break
            cells = found.text[found.starts[rows, number, None] + np.arange(len(name))]
            rows = rows[(cells == np.frombuffer(name, np.uint8)).all(axis=1)]
        return np.asarray(rows)

    def _columns(self, found: _Cells, names: Sequence[str]) -> list[pa.Array]:
        wanted, totals = (
            np.array([self._numbers[name] for name in names]),
            np.zeros(len(self.stored_columns), np.uint32),
        )
        csv.measure(found.sizes, totals)
        rows, ends = len(found.starts), np.append(0, np.cumsum(totals[wanted] + 8, dtype=np.int64))
        offsets, text = memory.empty((len(names), rows + 1), np.int32), memory.empty(int(ends[-1]), np.uint8)
        csv.gather(found.text, found.starts, found.sizes, wanted, ends, offsets, text)
        arrays = []
        for number, bounds, first, last in zip(wanted, offsets, ends, ends[1:], strict=False):
            cells = pa.Array.from_buffers(pa.string(), rows, [None, *map(pa.py_buffer, (bounds, text[first:last]))])
            if found.quoted[number]:
                in_quotes = found.text[found.starts[:, number].astype(np.int64) - 1] == QUOTE
                cells = pc.if_else(in_quotes, _unescaped(cells, found.backslashes), cells)
            arrays.append(cells)
        return arrays

    def _explain(self, found: _Cells, fault: int, detail: int) -> str:
        if fault == _HEADER_AGAIN:
            return " repeats the header, as when files are joined. Remove it, or give the files separately"
        if fault == csv.OPEN_QUOTE:
            return f" has a quote that is never closed, or a cell of over {LONGEST_RECORD:,} bytes. Fix the row"
        if fault == csv.STRAY_QUOTE:
            return (
                f" has a stray quote, which takes in the next {detail} line(s). Remove it, or put the cell in quotes "
                "and double those inside"
            )
        missing = f'ends before the column "{self.stored_columns[detail]}"' if detail < len(self.stored_columns) else ""
        where = missing or f'goes on after the column "{self.stored_columns[-1]}"'
        fix = "Fix or remove the row"
        if not found.backslashes and self._options.escape and b'\\"' in found.text.tobytes():
            fix += ', or if \\" stands for a quote, pass --escape backslash'
        return f" has {detail} cells, not {len(self.stored_columns)}: it {where}. {fix}"


def _with_fault(block: Block[_Cells], records: Array, fault: int) -> Block[_Cells]:
    """Give the records with these numbers a fault, and take their cells out."""
    were_rows = block.records["fault"] == 0
    block.records["fault"][records] = fault
    kept = block.records["fault"][were_rows] == 0
    cells = block.found
    return block._replace(found=cells._replace(starts=cells.starts[kept], sizes=cells.sizes[kept]))


def _unescaped(cells: pa.Array, backslashes: bool) -> pa.Array:
    if backslashes:
        return pc.replace_substring_regex(cells, r'\\(["\\])|"(")', r"\1\2")
    return pc.replace_substring(cells, '""', '"')
