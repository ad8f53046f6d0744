"""Which of the days that a follower waits for have been written to their end.

`_SUCCESS` says so, where the feed has it. Without one, a day must be over, have no temporary files, and stay the same
for a while. Even a marked day is watched briefly, as a copy of its folder may bring the marker first.
"""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from sparseloom.config.job import Job
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.training.daily import past_days
from sparseloom.training.daily.calendar import Calendar, Listing, Period, marked
from sparseloom.training.state import RunState

MARKED_SETTLE_SECS = 2.0
SETTLE_SECS = 10.0
_MOST_SETTLE_SECS = 3600.0
_LOOKS_PER_SEARCH = 10
"""Later days are searched for only at every tenth look, as that takes many requests."""
_PERIODS_SEARCHED = 32
_MOST_PERIODS_AT_ONCE = 256
_AHEAD_OF_UTC = timedelta(hours=14)
"""The most by which any time zone is."""
_TEMPORARY_NAME = re.compile(r"_temporary|.*(\._COPYING_|\.tmp|\.inprogress(\..*)?)")
"""What Spark, Hadoop, Flume and Flink call the output that they are writing."""


class Wait(NamedTuple):
    """Why a day can't be trained on yet."""

    period: Period
    reason: str
    overtaken_by: Period | None = None
    """A later day that has files, if this one shows no sign of being written."""


class _Sighting(NamedTuple):
    stamp: str
    since: float


class Arrivals:
    """Watches the days after those that a run has done. A run that moves on needs a new one.

    Args:
        calendar: Where the days' files are.
        job: The settings in force.
        previous: The run so far, if any.
        settle_secs: The command's --settle-secs.
    """

    def __init__(self, calendar: Calendar, job: Job, previous: RunState | None, settle_secs: float | None) -> None:
        self.first = calendar.first_ahead(previous)
        self._calendar = calendar
        self._job = job
        self._done = previous.days if previous else []
        self._settle_secs = settle_secs
        self._sightings: dict[Period, _Sighting] = {}
        self._later: dict[Period, Period | None] = {}
        self._num_looks = 0

    def look(self) -> Period | Wait:
        """Return the last day up to which the run can go now, or what keeps it from going on at all."""
        if self._num_looks % _LOOKS_PER_SEARCH == 0:
            self._later.clear()
        self._num_looks += 1

        # All are looked at, so that the days of a backlog settle together.
        days = list(self._days())
        num_ready = next((place for place, day in enumerate(days) if isinstance(day, Wait)), len(days))
        return days[max(num_ready - 1, 0)]

    def _days(self) -> Iterator[Period | Wait]:
        """Yield each day to train on, or why it must wait, up to the first that more time alone won't make ready."""
        calendar = self._calendar
        expected = calendar.markers_before(self.first, self._done)
        period = self._not_skipped(self.first)
        for _ in range(_MOST_PERIODS_AT_ONCE):
            listings = calendar.listings(period)
            absent = next((listing.path for listing in listings if not listing.files), None)
            if absent and self._job.skip_missing and (later := self._later_with_files(period)):
                period = later
                continue

            reason = f"nothing matches {absent}" if absent else self._unfinished(period, listings, expected)
            if reason:
                yield Wait(period, reason, self._later_with_files(period))
                return
            reason = self._unsettled(period, listings)
            yield Wait(period, reason) if reason else period
            expected = marked(listings)
            period = self._not_skipped(period.following())

    def _not_skipped(self, period: Period) -> Period:
        while self._calendar.is_skipped(period):
            period = period.following()
        return period

    def _later_with_files(self, period: Period) -> Period | None:
        """Return the first later day with files. The next few are searched, and those near now for a long outage."""
        if period not in self._later:
            self._later[period] = None
            near_now = Period.containing(_utc_now() + _AHEAD_OF_UTC, period.hourly).plus(-_PERIODS_SEARCHED)
            candidates = {start.plus(n + 1) for start in (period, near_now) for n in range(_PERIODS_SEARCHED)}
            found = next((later for later in sorted(candidates) if later > period and self._has_files(later)), None)
            if found:
                self._later[period] = next(filter(self._has_files, period.following().up_to(found)), None)
        return self._later[period]

    def _has_files(self, period: Period) -> bool:
        return not self._calendar.is_skipped(period) and all(self._calendar.files(period))

    def _unfinished(self, period: Period, listings: Sequence[Listing], expected: Collection[int]) -> str | None:
        """Return what shows that more of a day is to come."""
        if unmarked := self._calendar.lacking_marker(listings, expected):
            return f"{unmarked} has no _SUCCESS"
        if absent := self._calendar.absent_valid(period):
            return f"nothing matches --valid {absent}"

        without_marker = [listing for listing in listings if listing.unmarked is not None and listing.has_own_folder]
        for path in _beside(without_marker):
            if _TEMPORARY_NAME.fullmatch(path.name):
                return f"{path} shows that it is being written"

        goes_by_clock = self._settle_secs is None and len(marked(listings)) < len(listings)
        if goes_by_clock and _may_be_now(period) and not self._has_files(period.following()):
            return "it has no _SUCCESS, and may not be over. If its files come all at once, give --settle-secs"
        return None

    def _unsettled(self, period: Period, listings: Sequence[Listing]) -> str | None:
        """Note how a day's files are now, and return why it waits if they haven't been so for long enough."""
        data_files = [file for listing in listings for file in listing.files]
        is_marked = len(marked(listings)) == len(listings)
        watched = [data_files, *self._calendar.valid_files(period)]
        if not is_marked:  # Hidden files too, such as the one that rsync is writing.
            watched.append([path for path in _beside(listings) if path.name.startswith(".")])
        try:
            stamp = past_days.stamp_of(watched)
            needed = self._needed_secs(period, data_files, is_marked)
            idle_secs = time.time() - max(file.stat().st_mtime for file in data_files)
        except FileNotFoundError:
            self._sightings.pop(period, None)
            return "its files are being moved"

        now = time.monotonic()
        sighting = self._sightings.get(period)
        if sighting is None or sighting.stamp != stamp:
            sighting = self._sightings[period] = _Sighting(stamp, now)
        watched_secs = now - sighting.since
        # Times of files may be copied, or come from another clock, so they only shorten a wait that is long.
        is_long_idle = self._settle_secs is None and watched_secs >= SETTLE_SECS and idle_secs >= needed
        if watched_secs >= needed or is_long_idle:
            return None
        return f"its files must stay the same for {needed:,.0f} s"

    def _needed_secs(self, period: Period, data_files: list[Location], is_marked: bool) -> float:
        """Return how long a day must stay the same: by default, twice the longest pause between its feed's files."""
        if is_marked and not self._calendar.valid_patterns:
            return MARKED_SETTLE_SECS
        if self._settle_secs is not None:
            return self._settle_secs
        if is_marked:
            return SETTLE_SECS
        day_before = [file for of_path in self._calendar.files(period.preceding()) for file in of_path]
        pause = max(_longest_pause(data_files), _longest_pause(day_before))
        return min(max(2 * pause, SETTLE_SECS), _MOST_SETTLE_SECS)


def _beside(listings: Sequence[Listing]) -> list[Location]:
    """Return all that is in the folders of a day's files, if those are the day's own."""
    folders = {file.parent: None for listing in listings if listing.has_own_folder for file in listing.files}
    return [path for folder in folders for path in files.children(folder)]


def _longest_pause(data_files: Sequence[Location]) -> float:
    times = sorted(file.stat().st_mtime for file in data_files)
    return max((later - earlier for earlier, later in pairwise(times)), default=0.0)


def _may_be_now(period: Period) -> bool:
    """Return whether a day has begun anywhere, and has yet to end here or in UTC. The feed's time zone isn't known."""
    utc = _utc_now()
    return period.start <= utc + _AHEAD_OF_UTC and min(utc, datetime.now()) < period.following().start


def _utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)
