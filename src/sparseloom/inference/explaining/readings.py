"""`eval --by COL`: the ways to read a column as the names of segments, and which of them suits a column."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ints
from sparseloom.data.bad_rows import BadRows, Locate, column_errors, item_errors
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.cells.ids import SEPARATOR, items_of, to_id
from sparseloom.data.cells.numbers import to_numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.cells.times import BLANK, DAY, HOUR
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn, TimePart, part_name
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.options import DecimalSeparator
from sparseloom.data.packing import Portable
from sparseloom.data.profiling.quantity_names import named_as
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError

_RANGES = 10
_TIME_PARTS: tuple[TimePart, ...] = ("hour", "weekday")
_HOURS = [str(hour) for hour in range(24)]
_DAYS_FROM_1970 = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"]
_WEEKDAYS = _DAYS_FROM_1970[4:] + _DAYS_FROM_1970[:4]
_PERIODS: tuple[Literal["h", "D", "M", "Y"], ...] = ("h", "D", "M", "Y")


class Values(NamedTuple):
    """What some examples have in a column. With lists, `[a, b]`, `[]` and `[a]` give [0, 0, 2] and [a, b, a]."""

    examples: Ints
    cells: pa.Array
    """Two that give the same id are one segment, and one that gives none is a blank."""


class Reading(ABC, Portable):
    """One way to read a column."""

    rules: CellRules = DEFAULT_RULES

    def __init__(self, column: str) -> None:
        self.column = column

    def read(self, chunk: Chunk, locate: Locate) -> Values:
        """Return the values of a chunk that has been through the joins and histories."""
        with column_errors("column", self.column, chunk, locate) as cells:
            return self._values(cells)

    @abstractmethod
    def _values(self, cells: pa.Array) -> Values: ...

    def in_order(self, names: Sequence[str]) -> list[str] | None:
        """Return some of its segments' names in their natural order, if they have one."""
        try:
            return sorted(names, key=float)
        except ValueError:
            return None


class _Written(Reading):
    """Each value is a segment."""

    def __init__(self, column: str, rules: CellRules) -> None:
        super().__init__(column)
        self.rules = rules

    def _values(self, cells: pa.Array) -> Values:
        to_id(cells, self.rules)  # So that a bad cell is reported with its line.
        return _one_each(cells)


class _Items(Reading):
    """Each item of a list is a segment, so an example may be in several."""

    def __init__(self, column: str, rules: CellRules, separator: str) -> None:
        super().__init__(column)
        self.rules = rules
        self._separator = separator

    def _values(self, cells: pa.Array) -> Values:
        lengths, items = items_of(cells, self._separator, self.rules)
        with item_errors(lengths):
            to_id(items, self.rules)
        return Values(np.repeat(np.arange(len(cells)), lengths), items)


class _Numbers(Reading):
    """Each number is a segment, or with `edges`, each range."""

    edges: Array | None = None

    def __init__(self, column: str, feature: Feature | None, decimal: DecimalSeparator | None) -> None:
        super().__init__(column)
        self._feature = feature
        self._decimal = decimal

    def numbers(self, cells: pa.Array) -> tuple[Array, Array]:
        """Return the numbers, with NaN for a cell that has none, and mark the cells that have other text."""
        if self._feature is not None:
            return self._feature.numbers(cells, self._decimal), np.zeros(len(cells), bool)
        values, styles = to_numbers(cells)
        return values, np.zeros(len(cells), bool) if styles is None else np.isnan(values) & (styles != 0)

    def _written(self, cells: pa.Array, numbers: Array) -> pa.Array:
        return as_large_text(cells)

    def _values(self, cells: pa.Array) -> Values:
        numbers, is_text = self.numbers(cells)
        names = self._written(cells, numbers)
        if self.edges is not None:
            ranges = _named(_range_names(self.edges), np.searchsorted(self.edges, numbers, side="right"))
            names = pc.if_else(is_text, names, ranges) if is_text.any() else ranges
        return _one_each(pc.if_else(np.isnan(numbers) & ~is_text, pa.scalar(None, names.type), names))

    def in_order(self, names: Sequence[str]) -> list[str] | None:
        if self.edges is None:
            return super().in_order(names)
        return _in_order_of(_range_names(self.edges), names)


class _Lengths(_Numbers):
    """The number of ids in a history or a sequence."""

    def numbers(self, cells: pa.Array) -> tuple[Array, Array]:
        assert self._feature is not None
        bags, _ = self._feature.encode(cells, self._decimal)
        return bags.lengths.astype(np.float64), np.zeros(len(cells), bool)

    def _written(self, cells: pa.Array, numbers: Array) -> pa.Array:
        return as_large_text(pa.array(numbers.astype(np.int64)))


class _Times(Reading):
    """A time's hour or weekday, or the period that it is in. All are in UTC."""

    def __init__(self, time: TimeColumn, unit: str) -> None:
        super().__init__(time.name)
        self._time = time
        self._unit = unit

    def _values(self, cells: pa.Array) -> Values:
        instants = self._time.instants(cells)
        if self._unit == "hour":
            names = _named(_HOURS, instants // HOUR % 24)
        elif self._unit == "weekday":
            names = _named(_DAYS_FROM_1970, instants // DAY % 7)
        else:
            periods, indices = np.unique(_periods(instants, self._unit), return_inverse=True)
            names = _named([str(period) for period in periods], indices)
        return _one_each(pc.if_else(instants == BLANK, pa.scalar(None, names.type), names))

    def in_order(self, names: Sequence[str]) -> list[str] | None:
        return _in_order_of({"hour": _HOURS, "weekday": _WEEKDAYS}.get(self._unit) or sorted(names), names)


class _Cross(Reading):
    """Each combination of some columns' segments. It is blank where one of them is."""

    def __init__(self, name: str, parts: Sequence[Reading]) -> None:
        super().__init__(name)
        self._parts = parts

    def read(self, chunk: Chunk, locate: Locate) -> Values:
        names = []
        for part in self._parts:
            cells = part.read(chunk, locate).cells
            is_blank = to_id(cells, part.rules).lengths == 0
            names.append(pc.if_else(is_blank, pa.scalar(None, pa.large_string()), as_large_text(cells)))
        return self._values(pc.binary_join_element_wise(*names, pa.scalar(" * ", pa.large_string())))

    def _values(self, cells: pa.Array) -> Values:
        return _one_each(cells)


def columns_read(name: str, schema: Schema) -> list[str]:
    """Return the columns, of the data or joined to it, that the segments of `name` are read from.

    A history needs none but those that the model reads anyway.
    """
    feature = _feature(name, schema)
    if feature and feature.crossed:
        return [column for part in feature.crossed for column in columns_read(part, schema)]
    if schema.time and _time_part(name, schema):
        return [schema.time.name]
    if any(history.name == name for history in schema.histories):
        return []
    return [feature.column if feature else name]


def reading_of(name: str, schema: Schema, sample: Sequence[Chunk], locate: Locate, most: int) -> Reading:
    """Return the way to read a column of a model with this schema. Numbers and times get at most `most` segments."""
    feature = _feature(name, schema)
    if feature and feature.crossed:
        parts = [reading_of(part, schema, sample, locate, most) for part in feature.crossed]
        if any(isinstance(part, _Items) for part in parts):
            raise InputError(f'--by names "{name}", which crosses a list. Name one of its columns.')
        return _Cross(name, parts)
    if schema.time and (part := _time_part(name, schema)):
        return _Times(schema.time, part)
    if schema.time and name == schema.time.name and not schema.time.is_ordinal:
        return _by_period(schema.time, sample, locate, most)
    if feature is None:
        return _reading_of_other_column(name, schema, sample, locate, most)

    if feature.vector_size:
        raise InputError(f'--by names "{name}", whose cells are vectors. Name a column of ids or single numbers.')
    is_history = any(history.name == name for history in schema.histories)
    if feature.role in ("sequence", "weighted") or is_history:
        return _with_ranges(_Lengths(feature.column, feature, schema.decimal), sample, locate, most)
    if feature.role == "multi":
        return _Items(feature.column, feature.rules, feature.separator)
    if feature.dates is not None:  # A daily run may have renamed the column.
        return _by_period(feature.dates.model_copy(update={"name": feature.column}), sample, locate, most)
    if feature.role == "numeric":
        return _with_ranges(_Numbers(feature.column, feature, schema.decimal), sample, locate, most)

    buckets = next((each for each in schema.features if each.is_second_reading and each.column == name), None)
    if buckets is not None and buckets.dates is None:
        numbers = _with_ranges(_Numbers(name, buckets, schema.decimal), sample, locate, most)
        if numbers.edges is not None:
            return numbers
    return _Written(feature.column, feature.rules)


def _reading_of_other_column(name: str, schema: Schema, sample: Sequence[Chunk], locate: Locate, most: int) -> Reading:
    """Tell from its cells and its name how to read a column that is no feature."""
    types = [chunk.batch.column(name).type for chunk in sample]
    if any(map(is_list, types)):
        return _Items(name, DEFAULT_RULES, SEPARATOR)
    if all(pa.types.is_timestamp(each) or pa.types.is_date(each) for each in types):
        return _by_period(TimeColumn(name=name), sample, locate, most)

    written = _Written(name, schema.rules_of(name))
    is_an_id = named_as(name) == "id" or name in (schema.group, *(history.user for history in schema.histories))
    if is_an_id or any(join.key == name for join in schema.joins):
        return written
    numbers = _Numbers(name, None, schema.decimal)
    with suppress(BadRows):
        values, is_text = _sampled(numbers, sample, locate)
        if not is_text.any() and not np.isnan(values).all():
            return _with_ranges(numbers, sample, locate, most)
    return written


def _feature(name: str, schema: Schema) -> Feature | None:
    return next((feature for feature in schema.features if feature.name == name), None)


def _time_part(name: str, schema: Schema) -> TimePart | None:
    if schema.time is None or schema.time.is_ordinal:
        return None
    return next((part for part in _TIME_PARTS if name == part_name(schema.time.name, part)), None)


def _sampled(reading: _Numbers, sample: Sequence[Chunk], locate: Locate) -> tuple[Array, Array]:
    parts = []
    for chunk in sample:
        with column_errors("column", reading.column, chunk, locate) as cells:
            parts.append(reading.numbers(cells))
    return np.concatenate([numbers for numbers, _ in parts]), np.concatenate([is_text for _, is_text in parts])


def _with_ranges(reading: _Numbers, sample: Sequence[Chunk], locate: Locate, most: int) -> _Numbers:
    """If there are too many numbers, cut them into ranges of about equal size. A very common one gets its own."""
    numbers, _ = _sampled(reading, sample, locate)
    distinct, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    if len(distinct) <= most:
        return reading

    ends = counts.cumsum()
    cuts = []
    done = 0
    for remaining in range(min(_RANGES, most), 1, -1):
        size = (ends[-1] - done) / remaining
        last = int(np.searchsorted(ends, done + size))
        is_too_common_to_join = counts[last] >= size and ends[last] - counts[last] > done
        cut = last if is_too_common_to_join else last + 1
        if cut < len(distinct):
            cuts.append(cut)
            done = ends[cut - 1]
    reading.edges = distinct[cuts or [len(distinct) - 1]]
    return reading


def _by_period(time: TimeColumn, sample: Sequence[Chunk], locate: Locate, most: int) -> _Times:
    """Go by the shortest of hours, days, months and years that doesn't give too many segments."""
    parts = []
    for chunk in sample:
        with column_errors("time", time.name, chunk, locate) as cells:
            parts.append(time.instants(cells))
    instants = np.concatenate(parts)
    instants = instants[instants != BLANK]
    units = _PERIODS if (instants % DAY).any() else _PERIODS[1:]
    return _Times(time, next((unit for unit in units if len(np.unique(_periods(instants, unit))) <= most), "Y"))


def _periods(instants: Ints, unit: str) -> Array:
    return instants.astype("datetime64[ns]").astype(f"datetime64[{unit}]")


def _range_names(edges: Array) -> list[str]:
    texts = [str(edge).removesuffix(".0") for edge in edges]
    return [f"< {texts[0]}", *(f"[{low}, {high})" for low, high in pairwise(texts)), f">= {texts[-1]}"]


def _named(names: Sequence[str], indices: Array) -> pa.Array:
    return pa.array(names, pa.large_string()).take(indices)


def _one_each(cells: pa.Array) -> Values:
    return Values(np.arange(len(cells)), cells)


def _in_order_of(known: Sequence[str], names: Sequence[str]) -> list[str]:
    places = {name: place for place, name in enumerate(known)}
    return sorted(names, key=lambda name: places.get(name, len(places)))
