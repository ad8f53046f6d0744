"""A source's rows by number, in bounded memory."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Self

import numpy as np
import pyarrow as pa

from sparseloom.data.base import Chunk, Input, Piece, regroup
from sparseloom.data.frame import FrameInput
from sparseloom.data.order import BLOCK_ROWS
from sparseloom.data.source import Source
from sparseloom.errors import writing
from sparseloom.kernels.jit import Ints

MOST_REREADS = 4


class Shelf:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._starts = np.cumsum([0, *(piece.rows for piece in pieces)])

    @classmethod
    def of(cls, source: Source, columns: Sequence[str], spool: "Spool", window_rows: int | None) -> Self:
        """All of a source, in place where that is cheap and otherwise through the spool.

        A shuffle with windows of `window_rows` takes a few blocks from everywhere for each window. A Parquet row group
        can only be decoded from its start, so large groups in data of many windows would be decoded again and again.
        """
        windows = -(-(source.estimated_rows or 0) // window_rows) if window_rows else 1
        pieces: list[Piece] = []
        rows, source.starts = 0, []
        for each in source.inputs:
            source.starts.append(rows)
            own = each.pieces()
            largest = max((piece.rows for piece in own or ()), default=0)
            costly = min(windows, largest // BLOCK_ROWS) > MOST_REREADS and not isinstance(each, FrameInput)
            if own is None or costly:
                own = spool.add(each, columns)
            pieces += own
            rows += sum(piece.rows for piece in own)
        return cls(pieces)

    @classmethod
    def head(cls, source: Source, columns: Sequence[str], rows: int) -> Self:
        """The first rows of a source, in memory."""
        pieces = []
        for batch, numbers in source.chunks(columns):
            kept = batch.slice(0, rows - numbers[0])
            pieces.append(Piece(kept.num_rows, partial(_select, kept)))
            if numbers[-1] + 1 >= rows:
                break
        return cls(pieces)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """The rows with these numbers, which ascend."""
        return regroup(self._take(rows, columns))

    def _take(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        cuts = np.searchsorted(rows, self._starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            wanted, start = rows[cuts[number] : cuts[number + 1]], self._starts[number]
            for batch in self._pieces[number].read(columns):
                here, wanted = np.split(wanted, [np.searchsorted(wanted, start + batch.num_rows)])
                if len(here):
                    yield Chunk(batch if len(here) == batch.num_rows else batch.take(here - start), here)
                if not len(wanted):
                    break
                start += batch.num_rows

    def scan(self, columns: Callable[[], Sequence[str]]) -> Iterator[Chunk]:
        """Every row in order, with the columns that are still wanted at each point."""

        def chunks() -> Iterator[Chunk]:
            for piece, start in zip(self._pieces, self._starts, strict=False):
                for batch in piece.read(columns()):
                    if batch.num_rows:
                        yield Chunk(batch, np.arange(start, start + batch.num_rows))
                        start += batch.num_rows

        return regroup(chunks())


def _select(batch: pa.RecordBatch, columns: Sequence[str]) -> list[pa.RecordBatch]:
    return [batch.select(columns)]


class Spool:
    """Arrow batches in a file without a name, which the system reclaims however the process ends."""

    def __init__(self, folder: Path, report: Callable[[int], None]) -> None:
        """`report` is told the number of rows so far."""
        self._folder, self._report = folder, report
        self._file: IO[bytes] | None = None
        self._rows = self._size = 0

    def add(self, source: Input, columns: Sequence[str]) -> list[Piece]:
        pieces, waiting = [], None
        for batch in source.batches(columns):
            waiting = batch if waiting is None else pa.concat_batches([waiting, batch])
            whole = waiting.num_rows - waiting.num_rows % BLOCK_ROWS
            pieces += [self._write(waiting.slice(start, BLOCK_ROWS)) for start in range(0, whole, BLOCK_ROWS)]
            waiting = waiting.slice(whole)
            self._report(self._rows)
        return pieces if waiting is None or not waiting.num_rows else [*pieces, self._write(waiting)]

    def _write(self, batch: pa.RecordBatch) -> Piece:
        data = memoryview(batch.serialize())
        piece = Piece(batch.num_rows, partial(self._read, self._size, len(data), batch.schema))
        self._rows, self._size = self._rows + batch.num_rows, self._size + len(data)
        with writing(f"a temporary copy of the data to {self._folder}"):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            while len(data):
                data = data[self._file.write(data) :]
        return piece

    def _read(self, start: int, size: int, schema: pa.Schema, columns: Sequence[str]) -> list[pa.RecordBatch]:
        assert self._file is not None
        self._file.seek(start)
        return _select(pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), schema), columns)

    def close(self) -> None:
        if self._file:
            self._file.close()
