"""Searching a sorted file of events where it lies.

Pages are read with `pread`, and not mapped: mapped pages would count as the process's memory, and a failing disk would
end it with a signal. A kernel returns False if a read fails.
"""

from typing import NamedTuple

from numba import types

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.kernels.jit import Native, i64, inline, kernel
from sparseloom.kernels.table.hashing import mix

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.intp, types.int64))
_MOST_PAGES_OF_TIES = 32
"""A query looks through no more, or a user whose events all have one time would take quadratic time."""


class Pages(NamedTuple):
    """A file of events in the order of their keys, which are `mix(user)`, and then of their times."""

    descriptor: int
    num_events: int
    page_events: int
    first_keys: Ids  # [pages]
    first_times: Ints  # [pages]
    last_key: Native


class Newest(NamedTuple):
    """The newest events that have been found for some queries, newest first."""

    lengths: Ints  # [queries]
    times: Ints  # [queries, most events]
    items: Ids  # [queries, most events]


@inline
def _read(descriptor: int, start: int, stop: int, out: Native) -> bool:
    done = 0
    size = (stop - start) * out.itemsize
    while done < size:
        count = _pread(descriptor, i64(out.ctypes.data) + done, size - done, start * out.itemsize + done)
        if count <= 0:
            return False
        done += count
    return True


@inline
def _is_before(key: Native, time: int, other_key: Native, other_time: int) -> Native:
    return key < other_key or (key == other_key and time < other_time)


@inline
def _page_before(pages: Pages, key: Native, time: int) -> int:
    """Return the page of the last event that comes before a key and a time, or -1 if none does."""
    low = 0
    high = len(pages.first_keys)
    while low < high:
        middle = (low + high) >> 1
        if _is_before(pages.first_keys[middle], pages.first_times[middle], key, time):
            low = middle + 1
        else:
            high = middle
    return low - 1


@inline
def _count_before(events: Native, num_events: int, key: Native, time: int) -> int:
    low = 0
    high = num_events
    while low < high:
        middle = (low + high) >> 1
        if _is_before(mix(events[middle].user), events[middle].time, key, time):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def find(pages: Pages, keys: Ids, times: Ints, buffer: Array, positions: Ints) -> bool:
    """Write how many events come before each key and time. `buffer` has room for a page."""
    loaded = -1
    for query in range(len(keys)):
        if keys[query] > pages.last_key:
            positions[query] = pages.num_events
            continue
        page = _page_before(pages, keys[query], times[query])
        if page < 0:
            positions[query] = 0
            continue

        start = page * pages.page_events
        stop = min(start + pages.page_events, pages.num_events)
        if page != loaded and not _read(pages.descriptor, start, stop, buffer):
            return False
        loaded = page
        positions[query] = start + _count_before(buffer, stop - start, keys[query], times[query])
    return True


@kernel
def read_runs(descriptor: int, starts: Ints, stops: Ints, out_starts: Ints, out: Array) -> bool:
    """Copy the events from each start up to its stop to their place in `out`."""
    for run in range(len(starts)):  # noqa: SIM110
        if not _read(descriptor, starts[run], stops[run], out[out_starts[run] :]):
            return False
    return True


@inline
def _merge(events: Native, end: int, count: int, newest: Newest, query: int) -> None:
    """Merge the `count` events before `end` into a query's newest, in place. Of two at one time, these are newer."""
    times = newest.times[query]
    items = newest.items[query]
    total = min(newest.lengths[query] + count, len(times))
    old = 0
    new = 0
    while old + new < total:
        if old == newest.lengths[query] or (new < count and events[end - 1 - new].time >= times[old]):
            new += 1
        else:
            old += 1

    while new:  # From the oldest that stays, so that nothing is overwritten before it has moved.
        place = old + new - 1
        if old and times[old - 1] <= events[end - new].time:
            times[place] = times[old - 1]
            items[place] = items[old - 1]
            old -= 1
        else:
            times[place] = events[end - new].time
            items[place] = events[end - new].item
            new -= 1
    newest.lengths[query] = total


@inline
def _past_ties(events: Native, start: int, stop: int, user: Native, time: int, item: Native) -> int:
    """Return the first place from `start` on that has no event of this user and time, or has this item too."""
    place = start
    while place < stop and events[place].user == user and events[place].time == time and events[place].item != item:
        place += 1
    return place


@kernel
def merge_newest(pages: Pages, users: Ids, times: Ints, items: Ids, buffer: Array, newest: Newest) -> bool:
    """Add each user's newest events before a time to `newest`. `buffer` has room for a page and a query's events.

    Unless `items` is empty, the events at that very time count too, as far as the first with the query's item.
    """
    most = newest.times.shape[1]
    loaded = -1
    for query in range(len(users)):
        key = mix(users[query])
        if key < pages.first_keys[0] or key > pages.last_key:
            continue
        first_page = max(_page_before(pages, key, times[query]), 0)

        end = 0
        for page in range(first_page, min(first_page + _MOST_PAGES_OF_TIES, len(pages.first_keys))):
            start = max(page * pages.page_events - most, 0)
            stop = min((page + 1) * pages.page_events, pages.num_events)
            if page != loaded and not _read(pages.descriptor, start, stop, buffer):
                return False
            loaded = page

            end = _count_before(buffer, stop - start, key, times[query])
            if not len(items):
                break
            end = _past_ties(buffer, end, stop - start, users[query], times[query], items[query])
            if end < stop - start:
                break

        count = 0
        while count < min(most, end) and buffer[end - 1 - count].user == users[query]:
            count += 1
        _merge(buffer, end, count, newest, query)
    return True


@kernel
def write_oldest_first(newest: Newest, out: Ids) -> None:
    """Write the items of one query after those of another."""
    done = 0
    for query in range(len(newest.lengths)):
        length = newest.lengths[query]
        for age in range(length):
            out[done + length - 1 - age] = newest.items[query, age]
        done += length
