"""Finding users' events in sorted logs. Only the first event of each page is kept in memory."""

import weakref
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.shared_files import OpenFile, SharedFile
from sparseloom.data.cells.ids import Bags
from sparseloom.data.histories.events import EARLIEST, EVENT, NOW, SortedLog, join, keys_of
from sparseloom.kernels import event_files
from sparseloom.kernels.event_files import Newest, Pages

_PAGE_EVENTS = 128
_BLOCK_BYTES = 256 * _PAGE_EVENTS * EVENT.itemsize
_MERGED_AT_ONCE = 1 << 16
"""In events. They then stay in the processor's cache."""
_MOST_READ_AT_ONCE = 1 << 18
_NO_ITEMS = np.empty(0, np.uint64)

_pages = weakref.WeakKeyDictionary[OpenFile, Pages]()


def newest_items(
    logs: Sequence[SortedLog], users: Ids, before: Ints, length: int, own_items: Ids = _NO_ITEMS, tied_logs: int = 0
) -> Bags:
    """Return the items of each user's last `length` events before a time, oldest first.

    In the first `tied_logs`, the events at that very time count too, as far as the first with the query's own item.
    """
    assert len(own_items) == len(users) or not tied_logs
    files = [(file, pages_of(file), number < tied_logs) for number, log in enumerate(logs) for file in log.files]
    buffer = np.empty(_PAGE_EVENTS + length, EVENT)
    lengths = np.zeros(len(users), np.int64)
    items = np.empty(len(users) * length, np.uint64)
    num_items = 0

    step = max(min(_MERGED_AT_ONCE // length, len(users)), 1)
    found_times = np.empty((step, length), np.int64)
    found_items = np.empty((step, length), np.uint64)
    for start in range(0, len(users), step):
        some = slice(start, start + step)
        newest = Newest(lengths[some], found_times, found_items)
        for file, pages, counts_ties in files:
            ends_of_ties = own_items[some] if counts_ties else _NO_ITEMS
            _check(file, event_files.merge_newest(pages, users[some], before[some], ends_of_ties, buffer, newest))
        event_files.write_oldest_first(newest, items[num_items:])
        num_items += int(newest.lengths.sum())
    return Bags(lengths.astype(np.uint32), items[:num_items])


def count_events(logs: Sequence[SortedLog], users: Ids) -> Ints:
    """Return how many events each user has."""
    keys = keys_of(users)
    counts = np.zeros(len(users), np.int64)
    for file in _files_of(logs):
        counts += _find(file, keys, np.full(len(users), NOW)) - _find(file, keys, np.full(len(users), EARLIEST))
    return counts


def bounded_runs(counts: Ints) -> list[slice]:
    """Divide some users, who have so many events each, into runs whose events fit in memory."""
    _, starts = np.unique((np.cumsum(counts) - counts) // _MOST_READ_AT_ONCE, return_index=True)
    return [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(counts)])]


def distinct_items(logs: Sequence[SortedLog], users: Ids, before: Ints) -> Bags:
    """Return the items that each user has had before a time, each once.

    A user's events are read once, however often the user is asked for. Half of a shop's log may be of one "guest".
    """
    distinct_users, inverse_indices = np.unique(users, return_inverse=True)
    runs = bounded_runs(count_events(logs, distinct_users)) if len(distinct_users) > 1 else [slice(None)]
    firsts = join([_first_with_each_item(logs, distinct_users[run]) for run in runs])

    starts = np.searchsorted(firsts["user"], distinct_users)
    lengths = np.diff(starts, append=len(firsts))[inverse_indices]
    queries = np.repeat(np.arange(len(users)), lengths)
    places = np.arange(len(queries)) + (starts[inverse_indices] - (np.cumsum(lengths) - lengths))[queries]
    is_before = firsts["time"][places] < before[queries]
    lengths = np.bincount(queries[is_before], minlength=len(users))
    return Bags(lengths.astype(np.uint32), firsts["item"][places[is_before]])


def _first_with_each_item(logs: Sequence[SortedLog], users: Ids) -> Array:
    """Return an event for each of some users and each of their items, at its first time. The users keep their order."""
    _, events = all_events(logs, users)
    if not len(events):
        return events
    pairs = keys_of(events["user"]) + events["item"]
    order = np.argsort(pairs)
    starts = np.flatnonzero(np.append(True, np.diff(pairs[order]) != 0))
    chosen = np.minimum.reduceat(order, starts)
    events["time"][chosen] = np.minimum.reduceat(events["time"][order], starts)
    return events.take(np.sort(chosen))


def all_events(logs: Sequence[SortedLog], users: Ids) -> tuple[Ints, Array]:
    """Do as `events_between` does, for all time."""
    return events_between(logs, users, np.full(len(users), EARLIEST), np.full(len(users), NOW))


def events_between(logs: Sequence[SortedLog], users: Ids, since: Ints, before: Ints) -> tuple[Ints, Array]:
    """Return how many events each user has from one time up to another, and the events, one log's after another's."""
    keys = keys_of(users)
    files = _files_of(logs)
    runs = [(_find(file, keys, since), _find(file, keys, before)) for file in files]
    counts = np.zeros(len(users), np.int64)
    for starts, stops in runs:
        counts += stops - starts

    events = np.empty(counts.sum(), EVENT)
    out_starts = np.cumsum(counts) - counts
    for file, (starts, stops) in zip(files, runs, strict=True):
        _check(file, event_files.read_runs(pages_of(file).descriptor, starts, stops, out_starts, events))
        out_starts += stops - starts
    return counts, events


def events_with_keys(logs: Sequence[SortedLog], first_key: int, last_key: int) -> Array:
    """Return the events from one key up to and including another, one log's after another's."""
    keys = np.array([first_key, last_key], np.uint64)
    parts = []
    for file in _files_of(logs):
        start, stop = np.split(_find(file, keys, np.array([EARLIEST, NOW])), 2)
        parts.append(np.empty(stop[0] - start[0], EVENT))
        _check(file, event_files.read_runs(pages_of(file).descriptor, start, stop, np.zeros(1, np.int64), parts[-1]))
    return join(parts)


def first_users(logs: Sequence[SortedLog], most: int) -> Ids:
    """Return the users with the lowest keys."""
    found = [np.empty(0, np.uint64)]
    for log in logs:
        users = np.empty(0, np.uint64)
        for block in chain.from_iterable(file.blocks(_BLOCK_BYTES) for file in log.files):
            users = np.union1d(users, np.frombuffer(block, EVENT)["user"])
            if len(users) >= most:
                break
        found.append(users)
    users = np.unique(np.concatenate(found))
    return users[np.argsort(keys_of(users))[:most]]


def pages_of(file: SharedFile) -> Pages:
    """Return a file's index. The first call reads the file through, which also verifies it."""
    opened = file.open()
    pages = _pages.get(opened)
    if pages is None:
        if not file.size or file.size % EVENT.itemsize:
            raise damaged(file.path, "is no file of events")
        firsts = []
        for block in file.blocks(_BLOCK_BYTES):
            events = np.frombuffer(block, EVENT)
            firsts.append(events[::_PAGE_EVENTS].copy())
        first_events = join(firsts)
        pages = _pages[opened] = Pages(
            descriptor=opened.descriptor,
            num_events=file.size // EVENT.itemsize,
            page_events=_PAGE_EVENTS,
            first_keys=keys_of(first_events["user"]),
            first_times=first_events["time"].copy(),
            last_key=keys_of(events["user"][-1:])[0],
        )
    return pages


def _files_of(logs: Sequence[SortedLog]) -> list[SharedFile]:
    return [file for log in logs for file in log.files]


def _find(file: SharedFile, keys: Ids, times: Ints) -> Ints:
    positions = np.empty(len(keys), np.int64)
    _check(file, event_files.find(pages_of(file), keys, times, np.empty(_PAGE_EVENTS, EVENT), positions))
    return positions


def _check(file: SharedFile, has_read: bool) -> None:
    if not has_read:
        file.verify()  # It says what is wrong, if that lasts.
        raise damaged(file.path, "couldn't be read")
