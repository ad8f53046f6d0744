"""Delimited text. Every cell is read as text, so no guess about a column's type can change an id."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.base import UNNAMED, Options
from sparseloom.data.content import LONGEST_RECORD, Content
from sparseloom.data.layout import DELIMITERS, find_layout
from sparseloom.data.parsed import Block, ParsedInput, gather
from sparseloom.kernels import delimited, memory
from sparseloom.kernels.jit import Array, Indices
from sparseloom.kernels.scanning import QUOTE, RECORD

_HEADER_AGAIN = 100
"""A fault beside the kernel's own."""


class _Cells(NamedTuple):
    text: Array
    starts: Indices  # [columns, rows]
    sizes: Indices
    quoted: Array  # [columns]


class TextInput(ParsedInput[_Cells]):
    _block_size = 4 << 20

    def __init__(self, content: Content, options: Options, head: str) -> None:
        super().__init__(content, options)
        self._layout = layout = find_layout(self.name, head, options)
        self.stored, self._first_line = layout.columns, layout.lines_before_rows + 1
        self._numbers = {name: number for number, name in enumerate(self.stored)}
        named = self._numbers.items() if layout.has_header else ()
        self._header = {number: name.encode() for name, number in named if not name.startswith(UNNAMED)}
        self.format = f"text separated by {DELIMITERS[layout.delimiter]}, {layout.remark}"
        if not content.compression:
            self.estimated_rows = content.size * head.count("\n") // (len(head) or 1)

    def _data(self, size: int) -> Iterator[bytes]:
        left = self._layout.lines_before_rows
        for block in super()._data(size) if self.stored else ():
            *before, rows = block.split(b"\n", left)
            left -= len(before)
            yield rows

    def _parse(self, data: bytes, final: bool) -> Block[_Cells]:
        text, width, delimiter = np.frombuffer(data, np.uint8), len(self.stored), self._layout.delimiter
        marks = memory.empty(len(text), np.uint32)
        marks = marks[: delimited.mark(text, ord(delimiter[0]), marks)]
        # Odd, or the columns could all fall on the same lines of the cache.
        starts, sizes = (memory.empty((width, (len(marks) // width + 1) | 1), np.uint32) for _ in range(2))
        quoted, records = np.zeros(width, bool), memory.empty(len(marks), RECORD)
        dialect = (ord(delimiter[0]), len(delimiter) == 2, self._layout.keeps_empty_rows, b" " in data or b"\r" in data)
        settled = len(data) if final else len(data) - LONGEST_RECORD
        found, used, lines = delimited.split(text, marks, *dialect, settled, starts, sizes, quoted, records)
        rows = found - np.count_nonzero(records["fault"][:found])
        cells, records = _Cells(text, starts[:, :rows], sizes[:, :rows], quoted), records[:found]
        if len(again := self._headers_among(cells)):
            records["fault"][np.flatnonzero(records["fault"] == 0)[again]] = _HEADER_AGAIN
            cells = _Cells(text, np.delete(cells.starts, again, 1), np.delete(cells.sizes, again, 1), quoted)
        return Block(cells, records, used, lines)

    def _headers_among(self, found: _Cells) -> Array:
        """Files joined by `cat` have several, and among ids without a label nothing else would give them away."""
        rows = np.arange(found.starts.shape[1] if len(self._header) > 1 else 0)
        for number, name in self._header.items():
            rows = rows[found.sizes[number, rows] == len(name)]
            for place, byte in enumerate(name):
                rows = rows[found.text[found.starts[number, rows] + place] == byte]
            if not len(rows):
                break
        return np.asarray(rows)

    def _column(self, found: _Cells, name: str) -> pa.Array:
        number = self._numbers[name]
        cells = gather(found.text, found.starts[number], found.sizes[number], pa.string())
        if not found.quoted[number]:
            return cells
        in_quotes = found.text[found.starts[number].astype(np.int64) - 1] == QUOTE
        return pc.if_else(in_quotes, pc.replace_substring(cells, '""', '"'), cells)

    def _explain(self, found: _Cells, fault: int, detail: int) -> str:
        if fault == _HEADER_AGAIN:
            return " repeats the header, as when files are joined. Remove it, or give the files separately"
        if fault == delimited.OPEN_QUOTE:
            return f" has a quote that is never closed, or a cell of over {LONGEST_RECORD:,} bytes. Fix the row"
        if fault == delimited.STRAY_QUOTE:
            return (
                f" has a stray quote, which takes in the next {detail} line(s). Remove it, or put the cell in quotes "
                "and double those inside"
            )
        missing = f'ends before the column "{self.stored[detail]}"' if detail < len(self.stored) else ""
        where = missing or f'goes on after the column "{self.stored[-1]}"'
        return f" has {detail} cells, not {len(self.stored)}: it {where}. Fix or remove the row"
