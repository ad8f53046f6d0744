"""The formats that kernels parse, a block at a time: the loop over blocks, bad records, and their places."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Indices, Ints
from sparseloom.data.formats import decoding
from sparseloom.data.formats.base import MAY_SKIP, Skipped
from sparseloom.data.formats.file_reader import LONGEST_RECORD, LongLine
from sparseloom.data.formats.format_reader import FormatReader
from sparseloom.errors import InputError
from sparseloom.kernels.parse import encode
from sparseloom.kernels.parse.lexing import NEWLINE, NO_FAULT, SPARE_BYTES

Parsed = TypeVar("Parsed")

_LARGE_RECORD = 2 << 20

UNDECODABLE_LINE = 101
"""A fault beside the kernels' own: a line has bytes that don't fit the file's encoding."""


class FatalFault(NamedTuple):
    """Damage that can't be passed over, as nothing after it can be read."""

    line: int
    """Its line, counted from the start of the block."""
    reason: str
    """What follows its place in a message."""


class Stretch(NamedTuple):
    """Some whole lines of a file of plain text."""

    extent: range
    """Their bytes."""
    lines_before: int


class Block(NamedTuple, Generic[Parsed]):
    """What a parser made of some bytes."""

    parsed: Parsed
    """The values of the good records, in the parser's own form."""
    records: Array  # [records] of lexing.RECORD, good and bad
    num_bytes: int
    """The bytes that were read. The others start the next block."""
    num_lines: int
    fatal: FatalFault | None = None


class BlockReader(FormatReader, Generic[Parsed]):
    """A format whose subclass parses a block of bytes, turns that into columns, and explains its own faults."""

    _line_word = "line"
    """What messages call a place in the file."""
    _block_size = 2 << 20
    header_lines = 0
    """The lines before the first example."""
    _whole: Self | None = None
    """The reader of the whole file, if this one reads a `Stretch` of it."""
    _lines_before = 0
    _ends_file = True

    @abstractmethod
    def _parse(self, data: bytes, is_last: bool) -> Block[Parsed]:
        """Parse the whole records among these bytes. After the last block, no more bytes can complete one."""

    @abstractmethod
    def _columns(self, parsed: Parsed, names: Sequence[str]) -> list[pa.Array]:
        """Return these columns of a block's good records."""

    @abstractmethod
    def _explain(self, parsed: Parsed, fault: int, detail: int) -> str:
        """Return what follows a bad record's place in a message."""

    def _data(self, size: int) -> Iterator[bytes]:
        """Yield the bytes to parse, about `size` at a time."""
        return self._file.lines(size)

    @property
    def plain_text_bytes(self) -> int:
        """The file's size if it can be read in stretches, and otherwise 0."""
        return self._file.size if not self.is_binary and self._file.is_plain_text else 0

    def lines_begun_in(self, extent: range) -> tuple[range, int]:
        """Return the bytes and the number of the lines that begin among these bytes of plain text."""
        return self._file.lines_begun_in(extent)

    def only(self, stretch: Stretch) -> Self:
        """Return a reader of some lines. The first must begin a record, and it raises unless the last ends one."""
        part = copy.copy(self)
        part._whole = self
        part._file = self._file.only(stretch.extent)
        part._lines_before = stretch.lines_before
        part._ends_file = stretch.extent.stop == self._file.size
        part.header_lines = max(self.header_lines - stretch.lines_before, 0)
        part.skipped = Skipped()
        return part

    def _read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for block in self._checked_blocks():
            yield pa.record_batch(self._columns(block.parsed, columns), list(columns))

    def locate(self, row: int) -> str:
        """Find an example's line by reading the file again, so that no pass has to remember lines."""
        if not self._file.can_be_read_again:
            return super().locate(row)
        remaining = row
        for first_line, block in self._blocks(self._block_size):
            lines = block.records["line"][block.records["fault"] == NO_FAULT]
            if remaining < len(lines):
                return self._place(first_line + int(lines[remaining]))
            remaining -= len(lines)
        return super().locate(row)

    def _blocks(self, size: int) -> Iterator[tuple[int, Block[Parsed]]]:
        """Yield each block after the number of its first line."""
        line = self._lines_before + self.header_lines + 1
        unparsed = b""
        try:
            for new_bytes in chain(filter(None, self._data(size)), [b""]):
                is_last = not new_bytes
                if is_last and unparsed and not self._ends_file:
                    raise InputError(f"{self._place(line)} goes on beyond the lines that were read.")
                data = unparsed + new_bytes
                # A record that is already large, as after an open quote, is next tried at the limit of its length.
                if not is_last and len(unparsed) > _LARGE_RECORD and len(data) <= LONGEST_RECORD:
                    unparsed = data
                elif data:
                    block = self._parse(data, is_last)
                    yield line, block
                    line += block.num_lines
                    unparsed = data[block.num_bytes :]
        except LongLine:
            raise too_long(self._place(line + unparsed.count(b"\n"))) from None

    def _checked_blocks(self) -> Iterator[Block[Parsed]]:
        """Yield the blocks of one pass, which stops at a bad record, or counts it if those are skipped."""
        skips = self._options.skip_bad_rows
        num_skipped = 0
        for first_line, block in self._blocks(self._block_size):
            bad_records = block.records[block.records["fault"] != NO_FAULT]
            fatal = block.fatal
            if fatal and (skips or not len(bad_records) or fatal.line <= bad_records[0]["line"]):
                raise InputError(f"{self._place(first_line + fatal.line)}{fatal.reason}.")
            if len(bad_records):
                describe_first = partial(self._describe, bad_records[0], block.parsed, first_line)
                if not skips:
                    raise InputError(f"{describe_first()} {MAY_SKIP}")
                num_skipped += len(bad_records)
                self.skipped.note(num_skipped, describe_first)
            yield block

    def _describe(self, bad_record: np.void, parsed: Parsed, first_line: int) -> str:
        """Return a sentence that says where a bad record is, and what is wrong with it."""
        fault = int(bad_record["fault"])
        if fault == UNDECODABLE_LINE:
            reason = decoding.undecodable(self._file.encoding)
        else:
            reason = self._explain(parsed, fault, int(bad_record["detail"]))
        place = self._place(first_line + int(bad_record["line"]))
        return f"{place}{reason}."

    def _place(self, line: int) -> str:
        return f"{self.name} {self._line_word} {line}"


def undecodable_lines(data: bytes) -> Ints:
    """Return the numbers, from 0, of the lines with bytes that didn't fit the file's encoding."""
    if decoding.UNDECODABLE not in data:
        return np.empty(0, np.int64)
    text = np.frombuffer(data, np.uint8)
    line_starts = np.append(0, np.flatnonzero(text[:-1] == NEWLINE) + 1)
    return np.flatnonzero(np.logical_or.reduceat(text == ord(decoding.UNDECODABLE), line_starts))


def too_long(place: str) -> InputError:
    """Return the error for a line beyond `LONGEST_RECORD`."""
    return InputError(f"{place} is longer than the limit of {LONGEST_RECORD:,} bytes. Shorten or remove it.")


def gather(data: Array, starts: Indices, sizes: Indices, text_type: pa.DataType) -> pa.Array:
    """Return the cells that a parser has found in `data`, as an array of `pa.string()` or `pa.binary()`."""
    offsets = np.empty(len(starts) + 1, np.int32)
    text = np.empty(int(sizes.sum(dtype=np.uint32)) + SPARE_BYTES, np.uint8)
    encode.gather(data, starts, sizes, offsets, text)
    return pa.Array.from_buffers(text_type, len(starts), [None, pa.py_buffer(offsets), pa.py_buffer(text)])
