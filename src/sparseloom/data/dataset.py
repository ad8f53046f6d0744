"""A source's examples by number, in bounded memory."""

import base64
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints, ceil_div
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
"""A file whose row groups an epoch would decode more often than this is copied to the spill file."""
_MOST_HEAD_BYTES = 256 << 20
_BYTES_PER_ID = 8

Origin: TypeAlias = ParquetReader | dict[str, Any]
"""Where one reader's examples are: in its own file, or where `SpillFile.add` says."""


class IndexedDataset:
    """Random access to a source's examples, without those that are skipped as bad.

    A skipped example has no number, so the others are dealt out as they would be from a clean file. If the source's
    rows 1, 2 and 5 of seven are skipped:

        source rows  [0, 3, 4, 6]
        examples     [0, 1, 2, 3]
        gaps         [1, 1, 3]      for each skipped row, the examples before it
    """

    def __init__(
        self, row_groups: Sequence[RowGroup], origins: Sequence[Origin] = (), gaps: Ints | None = None
    ) -> None:
        self._row_groups = row_groups
        self._origins = origins
        self._gaps = np.empty(0, np.int64) if gaps is None else gaps
        self._offsets = np.cumsum([0, *(group.rows for group in row_groups)])

    @classmethod
    def from_source(cls, source: Source, columns: Sequence[str], spill: SpillFile, window_rows: int | None) -> Self:
        """Index all of a source: in place where that is cheap, and otherwise through a copy.

        Args:
            source: The data. Its `starts` are filled in.
            columns: Those that will be read.
            spill: Takes the copies, and is sealed.
            window_rows: The examples in a window of the shuffle, or None if they won't be shuffled.
        """
        long_cell_bytes = [reader.long_cell_bytes(columns) for reader in source.readers]
        num_windows = 1
        if window_rows:
            windows_by_rows = ceil_div(source.estimated_rows or 0, window_rows)
            num_windows = max(windows_by_rows, _windows_to_hold(sum(map(sum, long_cell_bytes))))

        row_groups: list[RowGroup] = []
        origins: list[Origin] = []
        total_rows = 0
        source.starts = []
        for reader, group_bytes in zip(source.readers, long_cell_bytes, strict=True):
            source.starts.append(total_rows)
            groups = reader.row_groups()
            if isinstance(reader, FrameReader):
                is_cheap_in_place = not spill.shared  # Other processes can't see a frame.
            else:
                windows = max(num_windows, _windows_to_hold(max(group_bytes, default=0)))
                is_cheap_in_place = _count_rereads(groups or (), windows) <= MOST_REREADS

            if groups is not None and is_cheap_in_place:
                origins.append(reader if isinstance(reader, ParquetReader) else {})
            else:
                copy = spill.add(reader, columns)
                origins.append(copy)
                groups = spill.row_groups(copy)
            row_groups += groups
            total_rows += sum(group.rows for group in groups)
        spill.seal()
        return cls(row_groups, origins)

    @classmethod
    def head(cls, source: Source, columns: Sequence[str], count: int) -> Self:
        """Index the first `count` examples that a source doesn't skip. What memory can't hold is spilled."""
        overflow = SpillFile(tempfile.gettempdir(), report=lambda rows: None)
        row_groups = []
        kept_rows = []
        total_bytes = 0
        remaining = count
        for chunk in source.all_chunks(columns):
            for valid in source.drop_bad_rows([chunk]):
                kept_rows.append(valid.rows[:remaining])
                remaining -= len(valid.rows)

            total_bytes += chunk.batch.nbytes
            if total_bytes <= _MOST_HEAD_BYTES:
                row_groups.append(RowGroup(len(chunk.rows), partial(_select, chunk.batch)))
            else:
                row_groups.append(overflow.add_batch(chunk.batch))
            if remaining <= 0:
                break
        overflow.seal()
        return cls(row_groups)._with_only(kept_rows)

    @property
    def descriptor(self) -> list[dict[str, Any]]:
        """The JSON from which another process can `reopen` the dataset, if the spill file is shared."""
        origins = [origin.origin() if isinstance(origin, ParquetReader) else origin for origin in self._origins]
        gap_steps = np.diff(self._gaps, prepend=0).astype("<i8")
        packed_gaps = base64.b64encode(zlib.compress(gap_steps.tobytes())).decode()
        return [*origins, {"gaps": packed_gaps}]

    @classmethod
    def reopen(cls, descriptor: Sequence[dict[str, Any]], spill: SpillFile) -> Self:
        """Return the dataset that another process has described, whose spill file is in `spill`'s folder."""
        origins = descriptor[:-1]
        row_groups: list[RowGroup] = []
        for origin in origins:
            row_groups += _reopen_parquet(origin) if "path" in origin else spill.row_groups(origin)
        gap_steps = np.frombuffer(zlib.decompress(base64.b64decode(descriptor[-1]["gaps"])), "<i8")
        return cls(row_groups, origins, gaps=np.cumsum(gap_steps))

    def __len__(self) -> int:
        return int(self._offsets[-1]) - len(self._gaps)

    def without_bad_rows(self, source: Source, columns: Sequence[str]) -> Self:
        """Read everything, and return the dataset without the rows that the source skips."""
        chunks = regroup(self._scan_with_skipped(lambda: columns))
        return self._with_only(chunk.rows for chunk in source.drop_bad_rows(chunks))

    def _with_only(self, kept_rows: Iterable[Ints]) -> Self:
        """Return the dataset of these source rows, which ascend."""
        parts = []
        end = 0
        for rows in kept_rows:
            parts.append(np.setdiff1d(np.arange(end, rows[-1] + 1), rows, assume_unique=True))
            end = rows[-1] + 1
        parts.append(np.arange(end, self._offsets[-1]))
        skipped_rows = np.concatenate(parts)
        return type(self)(self._row_groups, self._origins, gaps=skipped_rows - np.arange(len(skipped_rows)))

    def has_same_rows(self, other: Self) -> bool:
        """Return whether another dataset of the same source keeps the same rows."""
        return len(self) == len(other) and np.array_equal(self._gaps, other._gaps)

    def take(self, examples: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the examples with these numbers, which ascend. The chunks have the source's row numbers for them."""
        skipped_before = np.searchsorted(self._gaps, examples, side="right")
        return self.take_by_source_row(examples + skipped_before, columns)

    def take_by_source_row(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the examples with these ascending row numbers in the source, as a chunk's `rows` gives them."""
        return regroup(self._read_rows(rows, columns))

    def _read_rows(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        cuts = np.searchsorted(rows, self._offsets)
        for index in np.flatnonzero(np.diff(cuts)).tolist():
            wanted = rows[cuts[index] : cuts[index + 1]]
            batch_start = self._offsets[index]
            for batch in self._row_groups[index].read(columns):
                count = int(np.searchsorted(wanted, batch_start + batch.num_rows))
                if count:
                    in_batch = wanted[:count]
                    yield Chunk(batch if count == batch.num_rows else batch.take(in_batch - batch_start), in_batch)
                wanted = wanted[count:]
                if not len(wanted):
                    break
                batch_start += batch.num_rows

    def scan(self, columns: Callable[[], Sequence[str]]) -> Iterator[Chunk]:
        """Return every example in order. `columns` is asked before each row group, so a reader can drop some."""
        return regroup(self._drop_skipped(self._scan_with_skipped(columns)))

    def _scan_with_skipped(self, columns: Callable[[], Sequence[str]]) -> Iterator[Chunk]:
        for group, start in zip(self._row_groups, self._offsets[:-1], strict=True):
            for batch in group.read(columns()):
                if batch.num_rows:
                    yield Chunk(batch, np.arange(start, start + batch.num_rows))
                    start += batch.num_rows

    def _drop_skipped(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        skipped_rows = self._gaps + np.arange(len(self._gaps))
        for batch, rows in chunks:
            first, stop = np.searchsorted(skipped_rows, [rows[0], rows[-1] + 1])
            is_kept = np.ones(len(rows), bool)
            is_kept[skipped_rows[first:stop] - rows[0]] = False
            if is_kept.all():
                yield Chunk(batch, rows)
            elif is_kept.any():
                yield Chunk(batch.filter(is_kept), rows[is_kept])


def _windows_to_hold(list_bytes: int) -> int:
    return ceil_div(list_bytes, _BYTES_PER_ID * WINDOW_IDS)


def _count_rereads(row_groups: Sequence[RowGroup], num_windows: int) -> int:
    """Return how often an epoch would decode the largest of a file's row groups.

    Each window takes a few blocks from everywhere, and a row group can only be decoded from its start.
    """
    largest = max((group.rows for group in row_groups), default=0)
    return min(num_windows, largest // BLOCK_ROWS)


def _reopen_parquet(origin: dict[str, Any]) -> list[RowGroup]:
    reader = open_file(files.locate(origin["path"]), Options(int96_unit=origin["int96_unit"]), origin["version"])
    reader.constants = origin["constants"]
    return reader.row_groups() or []


def _select(batch: pa.RecordBatch, columns: Sequence[str]) -> list[pa.RecordBatch]:
    return [batch.select(columns)]
