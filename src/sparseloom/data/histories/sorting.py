"""Sorting any number of events in bounded memory, on threads or workers.

The keys are cut into 4,096 equal *cells*. A *run* is a file of events that are grouped by cell. The cells of all runs
are then read a few at a time, sorted, and written one after another. The result follows from the events and their order
alone, however they were divided among runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Indices, Ints, ceil_div
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.data import spread
from sparseloom.data.histories import reading
from sparseloom.data.histories.events import EARLIEST, EVENT, SortedLog, in_order, join, keys_of
from sparseloom.errors import reading as reading_errors
from sparseloom.fs import files
from sparseloom.fs.files import Location

RUN_EVENTS = 1 << 19
SORTED_AT_ONCE = 1 << 18
"""In events. Only a user who has more makes it more."""
SORTS_PER_FILE = 32

_CELL_BITS = 12
_CELLS = 1 << _CELL_BITS
_KEYS_PER_CELL = 1 << (64 - _CELL_BITS)


class Run(NamedTuple):
    """A temporary file of events. In place of its `hour`, each has the number of its example."""

    file: SharedFile
    offsets: Indices  # [cells + 1]

    def read(self, cells: range) -> Array:
        start = int(self.offsets[cells.start]) * EVENT.itemsize
        stop = int(self.offsets[cells.stop]) * EVENT.itemsize
        with reading_errors(f"the temporary file {self.file.path}"), files.open_input(self.file.path) as file:
            return np.frombuffer(file.read_at(stop - start, start) if stop > start else b"", EVENT)


class Limits(NamedTuple):
    """Which events a merge keeps."""

    newest: int
    """How many of each user's."""
    each_item: bool
    """Whether the last event with each of a user's items stays too."""
    active_since: int
    """The hour from which a user must have an event, or else loses all."""


class _Sort(NamedTuple):
    runs: Sequence[Run]
    known: Sequence[SortedLog]
    hour: int
    finds_newest: bool
    folder: Location


class _Merge(NamedTuple):
    logs: Sequence[SortedLog]
    limits: Limits
    folder: Location


class _Written(NamedTuple):
    file: SharedFile
    newest_time: int
    newest_examples: list[Ints]


def write_runs(chunks: Iterable[Array], folder: Location) -> list[Run]:
    """Write consecutive arrays of events as runs."""
    runs = []
    waiting: list[Array] = []
    for events in chunks:
        waiting.append(events)
        if sum(map(len, waiting)) >= RUN_EVENTS:
            runs.append(_write_run(join(waiting), folder))
            waiting = []
    if any(map(len, waiting)):
        runs.append(_write_run(join(waiting), folder))
    return runs


def _write_run(events: Array, folder: Location) -> Run:
    cells = (keys_of(events["user"]) // np.uint64(_KEYS_PER_CELL)).astype(np.uint16)
    offsets = np.append(0, np.cumsum(np.bincount(cells, minlength=_CELLS))).astype(np.uint32)
    grouped = events.take(np.argsort(cells, kind="stable"))
    return Run(SharedFile.write(folder, [grouped.view(np.uint8)]), offsets)


def sort(
    runs: Sequence[Run], known: Sequence[SortedLog], folder: Location, *, hour: int, finds_newest: bool
) -> tuple[SortedLog, Ints]:
    """Sort the runs' events, and remove the runs.

    Args:
        runs: In the order of their examples.
        known: Events that these logs have already are left out.
        folder: Takes the new files.
        hour: What the events are stamped with.
        finds_newest: Whether the second result is wanted.

    Returns:
        The sorted log, and the ascending numbers of the examples that are a user's newest event and not the oldest.
    """
    num_events = sum(int(run.offsets[-1]) for run in runs)
    written = spread.map(_sort_file, _Sort(runs, known, hour, finds_newest, folder), _plan_files(num_events))
    for run in runs:
        run.file.path.unlink(missing_ok=True)
    newest = np.concatenate([np.empty(0, np.int64), *(part for file in written for part in file.newest_examples)])
    return _as_log(written), np.sort(newest)


def merge(logs: Sequence[SortedLog], limits: Limits, folder: Location) -> SortedLog:
    """Return some logs, oldest first, as one that is within the limits."""
    plan = _plan_files(sum(log.num_events for log in logs))
    return _as_log(spread.map(_merge_file, _Merge(logs, limits, folder), plan))


def ranges_to_sort(num_events: int) -> list[range]:
    """Cut the cells into ranges whose share of so many events fits in memory."""
    num_sorts = min(ceil_div(num_events, SORTED_AT_ONCE), _CELLS)
    cuts = [_CELLS * number // num_sorts for number in range(num_sorts)]
    return [range(start, stop) for start, stop in pairwise([*cuts, _CELLS])]


def keys_in(cells: range) -> tuple[int, int]:
    """Return the first key and the last of some cells."""
    return cells.start * _KEYS_PER_CELL, cells.stop * _KEYS_PER_CELL - 1


def _plan_files(num_events: int) -> list[list[range]]:
    """Return the cells of each file, in the ranges that are sorted at once."""
    ranges = ranges_to_sort(num_events)
    return [ranges[start : start + SORTS_PER_FILE] for start in range(0, len(ranges), SORTS_PER_FILE)]


def _as_log(written: Sequence[_Written]) -> SortedLog:
    return SortedLog(
        files=tuple(each.file for each in written if each.file.size),
        newest_time=max((each.newest_time for each in written), default=EARLIEST),
    )


@spread.task
def _sort_file(job: _Sort, ranges: list[range]) -> _Written:
    newest_examples = []

    def sorted_ranges() -> Iterator[Array]:
        for cells in ranges:
            events = in_order(join([run.read(cells) for run in job.runs]))
            if job.finds_newest:
                starts, stops = _runs_of_users(events)
                oldest = events[starts]
                newest = events[stops - 1]
                has_history = (oldest["time"] < newest["time"]) | (oldest["item"] != newest["item"])
                newest_examples.append(newest["hour"][has_history])
            events["hour"] = job.hour
            yield _without_known(events, job.known)

    return _write(sorted_ranges(), job.folder)._replace(newest_examples=newest_examples)


@spread.task
def _merge_file(job: _Merge, ranges: list[range]) -> _Written:
    def merged(cells: range) -> Array:
        events = in_order(reading.events_with_keys(job.logs, *keys_in(cells)))
        return _within_limits(events, job.limits)

    return _write(map(merged, ranges), job.folder)


def _write(parts: Iterable[Array], folder: Location) -> _Written:
    newest_times = []

    def as_bytes(events: Array) -> Array:
        newest_times.append(int(events["time"].max(initial=EARLIEST)))
        return events.view(np.uint8)

    file = SharedFile.write(folder, map(as_bytes, parts))
    return _Written(file, max(newest_times), newest_examples=[])


def _runs_of_users(events: Array) -> tuple[Ints, Ints]:
    """Return where each user's events start and stop among sorted ones."""
    changes = np.flatnonzero(events["user"][1:] != events["user"][:-1]) + 1
    if not len(events):
        return changes, changes
    return np.append(0, changes), np.append(changes, len(events))


def _without_known(events: Array, known: Sequence[SortedLog]) -> Array:
    """Return sorted events without those whose user, time and item some log has, as when a file is read again."""
    may_be_known = np.flatnonzero(events["time"] <= max((log.newest_time for log in known), default=EARLIEST))
    if not len(may_be_known):
        return events

    suspects = events.take(may_be_known)
    users = suspects["user"]
    times = suspects["time"]
    is_first = np.append(True, (users[1:] != users[:-1]) | (times[1:] != times[:-1]))
    _, stored = reading.events_between(known, users[is_first], times[is_first], times[is_first] + 1)
    return np.delete(events, may_be_known[np.isin(_hashes(suspects), _hashes(stored))])


def _hashes(events: Array) -> Array:
    return keys_of(keys_of(keys_of(events["user"]) + events["item"]) + events["time"].astype(np.uint64))


def _within_limits(events: Array, limits: Limits) -> Array:
    if not len(events):
        return events
    starts, stops = _runs_of_users(events)
    counts = stops - starts
    is_kept = np.repeat(stops, counts) - np.arange(len(events)) <= limits.newest

    if limits.each_item:
        pairs = keys_of(events["user"]) + events["item"]
        _, from_the_end = np.unique(pairs[::-1], return_index=True)
        is_kept[len(events) - 1 - from_the_end] = True

    is_active = np.maximum.reduceat(events["hour"], starts) >= limits.active_since
    return events.compress(is_kept & np.repeat(is_active, counts))
