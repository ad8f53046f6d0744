"""The formats that kernels parse, a block at a time: their places, their bad rows and their text."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Indices, Ints
from sparseloom.data.formats import decoding
from sparseloom.data.formats.base import MAY_SKIP, Reader
from sparseloom.data.formats.file_reader import LONGEST_RECORD, FileReader, LongLine
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.kernels.parse import encode
from sparseloom.kernels.parse.lexing import NEWLINE

Found = TypeVar("Found")

_LARGE_RECORD = 2 << 20

UNDECODABLE_LINE = 101
"""A fault beside the kernels' own."""


class Block(NamedTuple, Generic[Found]):
    found: Found
    records: Array
    used: int
    """The bytes that were read. The others start the next block."""
    lines: int
    fatal: tuple[int, str] | None = None
    """For what can't be passed over: its line in the block, and what follows its place in a message."""


class BlockReader(Reader, Generic[Found]):
    _unit = "line"
    _block_size = 2 << 20
    _first_line = 1

    def __init__(self, content: FileReader, options: Options) -> None:
        super().__init__(content.name)
        self._content, self._options = content, options

    @abstractmethod
    def _parse(self, data: bytes, final: bool) -> Block[Found]: ...

    @abstractmethod
    def _columns(self, found: Found, names: Sequence[str]) -> list[pa.Array]: ...

    @abstractmethod
    def _explain(self, found: Found, fault: int, detail: int) -> str:
        """What follows a bad record's place in a message."""

    def _data(self, size: int) -> Iterator[bytes]:
        return self._content.lines(size)

    def _blocks(self, size: int) -> Iterator[tuple[int, Block[Found]]]:
        """Yield each block with the number of its first line."""
        line = self._first_line
        rest = b""
        try:
            for more in chain(filter(None, self._data(size)), [b""]):
                data = rest + more
                # A record that is already large, as after an open quote, is next tried at the limit of its length.
                if more and len(rest) > _LARGE_RECORD and len(data) <= LONGEST_RECORD:
                    rest = data
                elif data:
                    block = self._parse(data, final=not more)
                    yield line, block
                    line += block.lines
                    rest = data[block.used :]
        except LongLine:
            raise too_long(self._place(line + rest.count(b"\n"))) from None

    def _checked(self) -> Iterator[Block[Found]]:
        """One pass, which stops at a bad row or counts it."""
        skipped = 0
        for line, block in self._blocks(self._block_size):
            faults = block.records[block.records["fault"] != 0]
            if block.fatal and (self._options.skip_bad_rows or not len(faults) or block.fatal[0] <= faults[0]["line"]):
                raise InputError(f"{self._place(line + block.fatal[0])}{block.fatal[1]}.")
            if len(faults):
                first = partial(self._fault, line, block, *faults[0].item())
                if not self._options.skip_bad_rows:
                    raise InputError(f"{first()} {MAY_SKIP}")
                skipped += len(faults)
                self.skipped.note(skipped, first)
            yield block

    def _fault(self, first_line: int, block: Block[Found], line: int, fault: int, detail: int) -> str:
        if fault == UNDECODABLE_LINE:
            reason = decoding.undecodable(self._content.encoding)
        else:
            reason = self._explain(block.found, fault, detail)
        return f"{self._place(first_line + line)}{reason}."

    def _place(self, line: int) -> str:
        return f"{self.name} {self._unit} {line}"

    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for block in self._checked():
            yield pa.record_batch(self._columns(block.found, columns), list(columns))

    def locate(self, row: int) -> str:
        """By reading the file again, so that no pass has to remember lines."""
        left = row
        for line, block in self._blocks(self._block_size):
            lines = block.records["line"][block.records["fault"] == 0]
            if left < len(lines):
                return self._place(line + int(lines[left]))
            left -= len(lines)
        return super().locate(row)

    def digest(self) -> str:
        return self._content.digest()


def most_lines(data: bytes) -> int:
    """Return a bound on a block's lines. Counting them pays only where a long record has swollen the block."""
    return (data.count(b"\n") if len(data) > LONGEST_RECORD // 3 else len(data)) + 1


def undecodable_lines(data: bytes) -> Ints:
    """Return the numbers, from 0, of the lines with bytes that didn't fit the file's encoding."""
    if decoding.UNDECODABLE not in data:
        return np.empty(0, np.int64)
    text = np.frombuffer(data, np.uint8)
    starts = np.append(0, np.flatnonzero(text[:-1] == NEWLINE) + 1)
    return np.flatnonzero(np.logical_or.reduceat(text == ord(decoding.UNDECODABLE), starts))


def too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {LONGEST_RECORD:,} bytes. Shorten or remove it.")


def gather(data: Array, starts: Indices, sizes: Indices, kind: pa.DataType) -> pa.Array:
    """The pieces of `data` that a parser has found, as strings or binary."""
    offsets, text = np.empty(len(starts) + 1, np.int32), np.empty(int(sizes.sum(dtype=np.uint32)) + 8, np.uint8)
    encode.gather(data, starts, sizes, offsets, text)
    return pa.Array.from_buffers(kind, len(starts), [None, pa.py_buffer(offsets), pa.py_buffer(text)])
