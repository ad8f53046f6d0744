"""A source's rows by number, in bounded memory."""

import base64
import math
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints
from sparseloom.data.formats.arrow import ParquetReader
from sparseloom.data.formats.base import RowGroup
from sparseloom.data.formats.chunks import Chunk, regroup
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.formats.detect import open_file
from sparseloom.data.formats.options import Options
from sparseloom.data.sampler import BLOCK_ROWS, WINDOW_IDS
from sparseloom.data.source import Source
from sparseloom.data.spill import SpillFile
from sparseloom.fs import files

MOST_REREADS = 4
_MOST_HEAD_BYTES = 256 << 20

Origin = ParquetReader | dict[str, Any]
"""Where an input's rows are: in its own file, or at these places in the spool."""


class IndexedDataset:
    """Rows that are skipped have no number, so the others are dealt out as they would be from a clean file."""

    def __init__(self, pieces: Sequence[RowGroup], origins: Sequence[Origin] = (), gaps: Ints | None = None) -> None:
        """`gaps` has, for each row that is skipped, the number of rows before it that aren't."""
        self._pieces, self._origins = pieces, origins
        self._gaps = np.empty(0, np.int64) if gaps is None else gaps
        self._starts = np.cumsum([0, *(piece.rows for piece in pieces)])

    @classmethod
    def from_source(cls, source: Source, columns: Sequence[str], spool: SpillFile, window_rows: int | None) -> Self:
        """All of a source, in place where that is cheap and otherwise through the spool.

        `window_rows` is None if the rows won't be shuffled.
        """
        long_cell_bytes = [each.long_cell_bytes(columns) for each in source.readers]
        windows = 1
        if window_rows:
            windows_by_rows = math.ceil((source.estimated_rows or 0) / window_rows)
            windows = max(windows_by_rows, _windows_for(sum(map(sum, long_cell_bytes))))

        pieces: list[RowGroup] = []
        origins: list[Origin] = []
        rows = 0
        source.starts = []
        for each, sizes in zip(source.readers, long_cell_bytes, strict=True):
            source.starts.append(rows)
            own = each.row_groups()
            if isinstance(each, FrameReader):
                in_place = not spool.shared
            else:
                in_place = _rereads(own or (), max(windows, _windows_for(max(sizes, default=0)))) <= MOST_REREADS
            if own is not None and in_place:
                origins.append(each if isinstance(each, ParquetReader) else {})
            else:
                copy = spool.add(each, columns)
                origins.append(copy)
                own = spool.pieces(copy)
            pieces += own
            rows += sum(piece.rows for piece in own)
        spool.seal()
        return cls(pieces, origins)

    @property
    def descriptor(self) -> list[dict[str, Any]]:
        """With a shared spool, how another process can `reopen` this, as JSON."""
        steps = np.diff(self._gaps, prepend=0).astype("<i8")
        origins = [each.origin() if isinstance(each, ParquetReader) else each for each in self._origins]
        return [*origins, {"gaps": base64.b64encode(zlib.compress(steps.tobytes())).decode()}]

    @classmethod
    def reopen(cls, recipe: Sequence[dict[str, Any]], spool: SpillFile) -> Self:
        *origins, last = recipe
        pieces: list[RowGroup] = []
        for each in origins:
            pieces += _reopened(each) if "path" in each else spool.pieces(each)
        return cls(pieces, origins, np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(last["gaps"])), "<i8")))

    @classmethod
    def head(cls, source: Source, columns: Sequence[str], rows: int) -> Self:
        """The first rows of a source that it doesn't skip: in memory, and what doesn't fit in a temporary file."""
        overflow = SpillFile(tempfile.gettempdir(), lambda rows: None)
        pieces, kept = [], []
        size = 0
        for whole in source.unsifted(columns):
            sound = [chunk.rows for chunk in source.sift([whole])]
            kept += [numbers[:rows] for numbers in sound]
            size += whole.batch.nbytes
            if size <= _MOST_HEAD_BYTES:
                pieces.append(RowGroup(len(whole.rows), partial(_select, whole.batch)))
            else:
                pieces.append(overflow.keep(whole.batch))
            if (rows := rows - sum(map(len, sound))) <= 0:
                break
        overflow.seal()
        return cls(pieces)._only(kept)

    def without_bad_rows(self, source: Source, columns: Sequence[str]) -> Self:
        """Without the rows that the source skips."""
        return self._only(chunk.rows for chunk in source.sift(regroup(self._everything(lambda: columns))))

    def _only(self, kept: Iterable[Ints]) -> Self:
        skipped, end = [], 0
        for rows in kept:
            skipped.append(np.setdiff1d(np.arange(end, rows[-1] + 1), rows, assume_unique=True))
            end = rows[-1] + 1
        numbers = np.concatenate([*skipped, np.arange(end, self._starts[-1])])
        return type(self)(self._pieces, self._origins, numbers - np.arange(len(numbers)))

    def has_same_rows(self, other: Self) -> bool:
        """Of the same source."""
        return len(self) == len(other) and np.array_equal(self._gaps, other._gaps)

    def __len__(self) -> int:
        return int(self._starts[-1]) - len(self._gaps)

    def take(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """The rows with these numbers, which ascend. The chunks have the source's numbers for them."""
        return self.take_by_source_row(rows + np.searchsorted(self._gaps, rows, side="right"), columns)

    def take_by_source_row(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """Likewise, but by the source's numbers."""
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
        return regroup(self._kept(self._everything(columns)))

    def _everything(self, columns: Callable[[], Sequence[str]]) -> Iterator[Chunk]:
        for piece, start in zip(self._pieces, self._starts, strict=False):
            for batch in piece.read(columns()):
                if batch.num_rows:
                    yield Chunk(batch, np.arange(start, start + batch.num_rows))
                    start += batch.num_rows

    def _kept(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        skipped = self._gaps + np.arange(len(self._gaps))
        for batch, rows in chunks:
            kept = np.ones(len(rows), bool)
            kept[skipped[slice(*np.searchsorted(skipped, [rows[0], rows[-1] + 1]))] - rows[0]] = False
            if kept.any():
                yield Chunk(batch, rows) if kept.all() else Chunk(batch.filter(kept), rows[kept])


def _windows_for(list_bytes: int) -> int:
    return math.ceil(list_bytes / (8 * WINDOW_IDS))


def _rereads(pieces: Sequence[RowGroup], windows: int) -> int:
    """Return how often an epoch would decode the largest of a file's row groups.

    Each window takes a few blocks from everywhere, and a row group can only be decoded from its start.
    """
    return min(windows, max((piece.rows for piece in pieces), default=0) // BLOCK_ROWS)


def _reopened(origin: dict[str, Any]) -> list[RowGroup]:
    opened = open_file(files.locate(origin["path"]), Options(int96_unit=origin["int96_unit"]), origin["version"])
    opened.constants = origin["constants"]
    return opened.row_groups() or []


def _select(batch: pa.RecordBatch, columns: Sequence[str]) -> list[pa.RecordBatch]:
    return [batch.select(columns)]
