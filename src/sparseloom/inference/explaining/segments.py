"""Dividing examples into segments that are each scored by themselves: by a column's values, or at random."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ids, Ints
from sparseloom.data import sampler, spread
from sparseloom.data.bad_rows import Locate
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.cells.ids import to_id
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import apply_joins, source_columns
from sparseloom.data.packing import Portable
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.inference.explaining.readings import Reading, columns_read, reading_of
from sparseloom.kernels.parse import example_hashes

_SAMPLED_EXAMPLES = 100_000
_EXAMPLES_PER_COUNT = 1 << 18
"""Fixed, as what is counted at once decides which rare values are forgotten, and that mustn't depend on the layout."""
_MOST_VALUES_COUNTED = 1 << 19


class Segment(NamedTuple):
    name: str
    """As the data first has it."""
    kind: Literal["value", "blank", "other"] = "value"


class Members(NamedTuple):
    """Pairs of an example and a segment that it is in, in the order of the examples."""

    examples: Ints
    segments: Ints


class Segmentation(ABC, Portable):
    """Some segments, and what puts examples in them."""

    segments: list[Segment]
    columns: Sequence[str] = ()
    """The data's columns that it needs as they are stored."""

    @abstractmethod
    def assign(self, chunk: Chunk, examples: Examples, locate: Locate) -> Members:
        """Return the segments of a chunk's examples."""


class Folds(Segmentation):
    """Random parts of the data. A row is in the same one for any model, and with `by_group`, so is a whole group."""

    def __init__(self, count: int, by_group: bool) -> None:
        self.segments = [Segment(str(number)) for number in range(count)]
        self._by_group = by_group

    def assign(self, chunk: Chunk, examples: Examples, locate: Locate) -> Members:
        keys = chunk.rows.astype(np.uint64)
        if self._by_group and examples.groups is not None:
            keys = np.where(examples.groups["given"], examples.groups["id"], keys)
        hashes = np.zeros(len(keys), np.uint64)
        example_hashes.absorb_one_hot(keys[None], np.ones((1, len(keys)), bool), hashes)
        folds = hashes % np.uint64(len(self.segments))
        return Members(np.arange(len(keys)), folds.astype(np.int64))


class _Column(NamedTuple):
    """One column of some data, which may have to be joined or looked up."""

    name: str
    schema: Schema
    """That of the data."""
    needs: list[str]
    """The data's own columns that it follows from."""

    def added_to(self, chunk: Chunk, locate: Locate) -> Chunk:
        chunk = apply_joins(self.schema.joins, chunk, locate)
        for history in self.schema.histories:
            if history.name in self.name:  # A cross's name has those of its parts.
                chunk = history.apply(chunk, locate)
        return chunk


class _Counts(NamedTuple):
    """Distinct values, by ascending id."""

    ids: Ids
    counts: Ints
    names: pa.Array


class ByColumn(Segmentation):
    """A segment for each of a column's commonest values, one for all its other values, and one for blanks.

    Args:
        name: The column, or a feature such as `ts:hour`.
        model_schema: The model's own schema, which has features that the data's may lack.
        selection: The data, which is read to find the values.
        most: How many values get a segment.
    """

    def __init__(self, name: str, model_schema: Schema, selection: AllExamples, most: int) -> None:
        dataset = selection.dataset
        locate = dataset.source.locate
        self.columns = _stored_columns(name, model_schema, selection.schema)
        self._column = _Column(name, selection.schema, self.columns)

        numbers = sampler.stratified_sample(len(dataset), min(len(dataset), _SAMPLED_EXAMPLES), 0, "segments")
        sample = [self._column.added_to(chunk, locate) for chunk in dataset.gather(numbers, self.columns)]
        self._reading = reading_of(name, model_schema, sample, locate, most)

        everything = range(len(dataset))
        spans = [everything[start : start + _EXAMPLES_PER_COUNT] for start in everything[::_EXAMPLES_PER_COUNT]]
        counting = _Counting(selection, self._column, self._reading)
        values = reduce(_merged_in_bounds, spread.stream(_count_span, counting, spans))
        commonest = np.argsort(-values.counts, kind="stable")[:most]

        ids = values.ids[commonest]
        names = [text.decode(errors="replace") for text in values.names.take(commonest).to_pylist()]
        ordered = self._reading.in_order(names) if len(values.ids) <= most else None
        if ordered is not None:
            places = {name: place for place, name in enumerate(ordered)}
            ids = ids[np.argsort([places[name] for name in names], kind="stable")]
            names = ordered

        self._segment_of_id = np.argsort(ids)
        self._ids = ids[self._segment_of_id]
        self.segments = [*map(Segment, names), Segment("", "other"), Segment("", "blank")]

    def assign(self, chunk: Chunk, examples: Examples, locate: Locate) -> Members:
        owners, ids, _ = _values_in(chunk, self._column, self._reading, locate)
        other = len(self._ids)
        segments = np.full(len(ids), other)
        is_named = np.isin(ids, self._ids)
        segments[is_named] = self._segment_of_id[np.searchsorted(self._ids, ids[is_named])]

        blanks = np.flatnonzero(np.bincount(owners, minlength=len(examples)) == 0)
        pairs = np.append(owners * len(self.segments) + segments, blanks * len(self.segments) + other + 1)
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # A list may have two items of one segment.
        return Members(*np.divmod(pairs, len(self.segments)))


def require_columns(names: Sequence[str], model_schema: Schema, schema: Schema, source: Source) -> list[str]:
    """Return the data's columns that some segmentations will need, and refuse data that lacks one."""
    columns = [column for name in names for column in _stored_columns(name, model_schema, schema)]
    source.require(columns, "which --by names")
    return list(dict.fromkeys(columns))


def _stored_columns(name: str, model_schema: Schema, schema: Schema) -> list[str]:
    columns = columns_read(name, model_schema)
    columns += [column for history in schema.histories if history.name in name for column in history.columns]
    return source_columns(schema.joins, columns)


def _values_in(chunk: Chunk, column: _Column, reading: Reading, locate: Locate) -> tuple[Ints, Ids, pa.Array]:
    """Return the example, the id and the cell of each value that isn't blank."""
    stored = Chunk(chunk.batch.select(column.needs), chunk.rows)
    owners, cells = reading.read(column.added_to(stored, locate), locate)
    lengths, ids = to_id(cells, reading.rules)
    return owners[lengths > 0], ids, cells.filter(lengths > 0)


class _Counting(NamedTuple):
    selection: AllExamples
    column: _Column
    reading: Reading


@spread.task
def _count_span(counting: _Counting, span: range) -> Iterator[_Counts]:
    selection, column, reading = counting
    parts = []
    for chunk in selection.dataset.scan(span, column.needs):
        _, ids, cells = _values_in(chunk, column, reading, selection.dataset.source.locate)
        distinct, firsts, counts = np.unique(ids, return_index=True, return_counts=True)
        parts.append(_Counts(distinct, counts, as_large_text(cells.take(firsts)).view(pa.large_binary())))
    yield _merged(parts)


def _merged(parts: Sequence[_Counts]) -> _Counts:
    ids, firsts, inverse = np.unique(np.concatenate([part.ids for part in parts]), True, True)
    counts = np.bincount(inverse, np.concatenate([part.counts for part in parts]), len(ids)).astype(np.int64)
    return _Counts(ids, counts, pa.concat_arrays([part.names for part in parts]).take(firsts))


def _merged_in_bounds(earlier: _Counts, later: _Counts) -> _Counts:
    """Add up two spans' counts, and forget the rarest values if there are too many. Only the choice needs these."""
    ids, counts, names = _merged([earlier, later])
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_VALUES_COUNTED])
    return _Counts(ids[kept], counts[kept], names.take(kept))
