"""A source's examples by number, in bounded memory. `indexing` makes one, and any worker can read it."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from sparseloom.arrays import Ints, ceil_div
from sparseloom.data import spread
from sparseloom.data.formats.chunks import CHUNK_ROWS, Chunk, regroup
from sparseloom.data.packing import Portable
from sparseloom.data.parts import MemoryPart, Part, Wanted, blocks_holding
from sparseloom.data.source import Refusal, Source
from sparseloom.data.spill import Spill

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_HEAD_BYTES = 256 << 20
_FEWEST_SPAN_ROWS = CHUNK_ROWS


class IndexedDataset(Portable):
    """Random access to a source's examples, without those that are skipped as bad.

    A skipped example has no number, so the others are dealt out as they would be from a clean file. If the source's
    rows 1, 2 and 5 of seven are skipped:

        source rows  [0, 3, 4, 6]
        examples     [0, 1, 2, 3]
        gaps         [1, 1, 3]      for each skipped row, the examples before it

    Args:
        source: The data.
        parts: All its rows, or its first ones.
        gaps: As above.
        is_local: Whether only this process can read the parts.
    """

    def __init__(self, source: Source, parts: Sequence[Part], gaps: Ints | None = None, is_local: bool = False) -> None:
        self.source = source
        self._parts = parts
        self._gaps = np.empty(0, np.int64) if gaps is None else gaps
        self._offsets = np.cumsum([0, *(part.rows for part in parts)])
        self._is_local = is_local

    @classmethod
    def head(cls, source: Source, columns: Sequence[str], count: int) -> Self:
        """Read the first `count` examples that a source doesn't skip. What memory can't hold is spilled."""
        overflow = Spill(Path(tempfile.gettempdir()))
        parts: list[Part] = []
        is_kept = []
        total_bytes = 0
        remaining = count
        for chunk in source.all_chunks(columns):
            is_kept.append(np.zeros(len(chunk.rows), bool))
            for valid in source.drop_bad_rows([chunk]):
                is_kept[-1][valid.rows[:remaining] - chunk.rows[0]] = True
                remaining -= len(valid.rows)

            total_bytes += chunk.batch.nbytes
            parts += [MemoryPart(chunk.batch)] if total_bytes <= _MOST_HEAD_BYTES else overflow.add([chunk.batch])
            if remaining <= 0:
                break
        skipped_rows = np.flatnonzero(~np.concatenate([np.ones(0, bool), *is_kept]))
        return cls(source, parts, _as_gaps(skipped_rows), is_local=True)

    def __len__(self) -> int:
        return int(self._offsets[-1]) - len(self._gaps)

    @property
    def num_source_rows(self) -> int:
        """How many rows the source has, with those that are skipped."""
        return int(self._offsets[-1])

    def has_same_rows(self, other: Self) -> bool:
        """Return whether another dataset of the same source keeps the same rows."""
        return len(self) == len(other) and np.array_equal(self._gaps, other._gaps)

    # Reading

    def take(self, examples: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the examples with these numbers, which ascend. The chunks have the source's row numbers for them."""
        skipped_before = np.searchsorted(self._gaps, examples, side="right")
        return self.take_by_source_row(examples + skipped_before, columns)

    def take_by_source_row(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the examples with these ascending row numbers in the source, as a chunk's `rows` gives them."""
        return regroup(self._read(rows, columns))

    def scan(self, span: range, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the examples with the numbers in a range."""
        if not span:
            return iter(())
        first_gap, last_gap = np.searchsorted(self._gaps, [span[0], span[-1]], side="right").tolist()
        skipped_rows = self._gaps[first_gap:last_gap] + np.arange(first_gap, last_gap)
        chunks = self._read(range(span.start + first_gap, span.stop + last_gap), columns)
        return regroup(_without(skipped_rows, chunks))

    def _read(self, rows: Wanted, columns: Sequence[str]) -> Iterator[Chunk]:
        for index in blocks_holding(rows, self._offsets).tolist():
            part_start, part_stop = self._offsets[index : index + 2].tolist()
            wanted = _within(rows, part_start, part_stop)
            for start, batch in self._parts[index].read(wanted, columns):
                in_batch = _within(wanted, start, start + batch.num_rows)
                if len(in_batch):
                    first = int(in_batch[0])
                    if in_batch[-1] - first + 1 == len(in_batch):
                        in_batch = np.arange(first, first + len(in_batch))
                        taken = batch if len(in_batch) == batch.num_rows else batch.slice(first, len(in_batch))
                    else:
                        taken = batch.take(in_batch)
                    yield Chunk(taken, np.add(in_batch, part_start + start))
                if start + batch.num_rows > wanted[-1]:
                    break

    # Passes over all of it

    def spans(self, start: int = 0, stop: int | None = None, multiple: int = 1) -> list[range]:
        """Cut a range of examples into shares that are worth a task each, and that mostly lie in parts of their own.

        Every cut is at a multiple of `multiple`.
        """
        stop = len(self) if stop is None else stop
        skipped_rows = self._gaps + np.arange(len(self._gaps))
        part_starts = self._offsets - np.searchsorted(skipped_rows, self._offsets)
        cuts = [start]
        for part_start in part_starts.tolist():
            cut = ceil_div(part_start, multiple) * multiple
            if cuts[-1] + _FEWEST_SPAN_ROWS <= cut < stop:
                cuts.append(cut)
        return [range(first, last) for first, last in pairwise([*cuts, stop]) if first < last]

    def split(self, examples: Ints, multiple: int = 1) -> list[Ints]:
        """Cut some ascending numbers of examples at about the ends of the `spans`, after multiples of `multiple`."""
        cuts = np.searchsorted(examples, [span.start for span in self.spans()])
        shares = np.split(examples, np.unique(cuts + -cuts % multiple))
        return [share for share in shares if len(share)]

    def map(self, task: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]) -> list[Result]:
        """Do as `spread.map` does, with a task that reads this dataset. If only this process can, it runs here."""
        if not self._is_local:
            return spread.map(task, shared, items)
        with spread.on(None):
            return spread.map(task, shared, items)

    def gather(self, examples: Ints, columns: Sequence[str]) -> list[Chunk]:
        """Return what `take` does, for a sample that fits in memory. Each worker or thread reads a share."""
        shares = self.map(_take, _Reading(self, list(columns)), self.split(examples))
        return list(regroup(chunk for share in shares for chunk in share))

    def without_bad_rows(self, columns: Sequence[str]) -> Self:
        """Read everything, and return the dataset without the rows that the source skips."""
        whole = type(self)(self.source, self._parts, is_local=self._is_local)
        found = whole.map(_find_bad_rows, _Reading(whole, list(columns)), whole.spans())
        refusals = [refusal for share in found for refusal in share]
        self.source.note_refusals(refusals)
        skipped_rows = np.sort(np.concatenate([np.empty(0, np.int64), *(refusal.rows for refusal in refusals)]))
        return type(self)(self.source, self._parts, _as_gaps(skipped_rows), self._is_local)


class _Reading(NamedTuple):
    dataset: IndexedDataset
    columns: list[str]


@spread.task
def _take(reading: _Reading, examples: Ints) -> list[Chunk]:
    return list(reading.dataset.take(examples, reading.columns))


@spread.task
def _find_bad_rows(reading: _Reading, span: range) -> list[Refusal]:
    dataset, columns = reading
    refusals = []
    for chunk in dataset.scan(span, columns):
        _, of_chunk = dataset.source.check(chunk)
        refusals += of_chunk
    return refusals


def _as_gaps(skipped_rows: Ints) -> Ints:
    return skipped_rows - np.arange(len(skipped_rows))


def _within(rows: Wanted, start: int, stop: int) -> Wanted:
    """Return those of the rows from `start` up to `stop`, counted from `start`."""
    if isinstance(rows, range):
        return range(max(rows.start, start) - start, min(rows.stop, stop) - start)
    first, last = rows.searchsorted((start, stop))
    return rows[first:last] - start


def _without(skipped_rows: Ints, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield chunks of consecutive rows without the skipped ones."""
    for batch, rows in chunks:
        first, stop = np.searchsorted(skipped_rows, [rows[0], rows[-1] + 1])
        if first == stop:
            yield Chunk(batch, rows)
        elif stop - first < len(rows):
            is_kept = np.ones(len(rows), bool)
            is_kept[skipped_rows[first:stop] - rows[0]] = False
            yield Chunk(batch.filter(is_kept), rows[is_kept])
