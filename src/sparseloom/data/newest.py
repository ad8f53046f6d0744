"""The newest examples of a dataset, which --time holds out. They may lie anywhere in it."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.joins import apply_joins, source_columns
from sparseloom.data.schema import Schema

_SPANS_AT_ONCE = 64


class _Timed(NamedTuple):
    """Some examples' numbers, ascending, and their times."""

    numbers: Ints
    instants: Ints


class _Search(NamedTuple):
    dataset: IndexedDataset
    schema: Schema
    num_wanted: int
    oldest_wanted: int
    """No example before this instant can be among the newest."""


def newest_examples(dataset: IndexedDataset, schema: Schema, count: int) -> Ints:
    """Return the numbers of the `count` newest examples, ascending. Of two at one time, the later one is the newer.

    The spans are read from the end, where most logs have their newest rows, so workers seldom send any others.
    """
    newest = _Timed(np.empty(0, np.int64), np.empty(0, np.int64))
    spans = dataset.spans()
    for stop in range(len(spans), 0, -_SPANS_AT_ONCE):
        oldest_wanted = newest.instants.min() if len(newest.numbers) == count else np.iinfo(np.int64).min
        search = _Search(dataset, schema, count, int(oldest_wanted))
        of_spans = dataset.map(_newest_in, search, spans[max(stop - _SPANS_AT_ONCE, 0) : stop])
        newest = _newest_of([*of_spans, newest], count)
    return newest.numbers


@spread.task
def _newest_in(search: _Search, span: range) -> _Timed:
    dataset, schema, count, oldest_wanted = search
    assert schema.time is not None
    locate = dataset.source.locate
    candidates = []
    first_number = span.start
    for chunk in dataset.scan(span, source_columns(schema.joins, [schema.time.name])):
        instants = schema.instants(apply_joins(schema.joins, chunk, locate), locate)
        wanted = np.flatnonzero(instants >= oldest_wanted)
        candidates.append(_Timed(first_number + wanted, instants[wanted]))
        first_number += len(instants)
        if sum(len(part.numbers) for part in candidates) > 4 * count:
            candidates = [_newest_of(candidates, count)]
    return _newest_of(candidates, count)


def _newest_of(parts: list[_Timed], count: int) -> _Timed:
    """Return the newest examples of some parts, which are in the order of their numbers."""
    numbers = np.concatenate([part.numbers for part in parts])
    instants = np.concatenate([part.instants for part in parts])
    kept = np.sort(np.argsort(instants, kind="stable")[-count:])
    return _Timed(numbers[kept], instants[kept])
