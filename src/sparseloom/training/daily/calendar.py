"""The days or hours of a run, and where each one's files are."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from sparseloom import notices
from sparseloom.config.job import Job
from sparseloom.data import discovery
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.training.state import Day, RunState

_PLACEHOLDER = re.compile(r"\{(day|hour)(?::([^{}]*))?\}")
_DEFAULT_LAYOUTS = {"day": "%Y-%m-%d", "hour": "%H"}
_MOST_PERIODS = 100_000


class Period(NamedTuple):
    """One day, written 2026-01-31, or one hour, written 2026-01-31T23."""

    start: datetime
    hourly: bool

    @classmethod
    def parse(cls, text: str) -> "Period":
        try:
            if not re.fullmatch(r"\d{4}-\d\d-\d\d(T\d\d)?", text):
                raise ValueError("write a day as 2026-01-31, or an hour as 2026-01-31T23")
            return cls(datetime.fromisoformat(text), "T" in text)
        except ValueError as error:
            raise InputError(f'"{text}" is not a day: {error}.') from None

    @classmethod
    def containing(cls, moment: datetime, hourly: bool) -> "Period":
        return cls(moment.replace(hour=moment.hour if hourly else 0, minute=0, second=0, microsecond=0), hourly)

    def __str__(self) -> str:
        return self.start.isoformat(timespec="hours") if self.hourly else self.start.date().isoformat()

    @property
    def days(self) -> float:
        """The period's length, in days."""
        return 1 / 24 if self.hourly else 1.0

    def plus(self, periods: int) -> "Period":
        return self._replace(start=self.start + periods * timedelta(days=self.days))

    def following(self) -> "Period":
        return self.plus(1)

    def preceding(self) -> "Period":
        return self.plus(-1)

    def up_to(self, last: "Period") -> Iterator["Period"]:
        period = self
        while period <= last:
            yield period
            period = period.following()

    def fill(self, patterns: Sequence[str]) -> list[str]:
        """Return the paths with this period in place of `{day}` and `{hour}`."""

        def value(match: re.Match[str]) -> str:
            kind, layout = match.groups()
            return self.start.strftime(layout or _DEFAULT_LAYOUTS[kind])

        return [_PLACEHOLDER.sub(value, pattern) for pattern in patterns]


def span(text: str, hourly: bool) -> tuple[Period, Period]:
    """Return the ends of FIRST..LAST, or of a single period. In an hourly run, a day stands for all its hours."""
    first = Period.parse(text.partition("..")[0].strip())
    last = Period.parse(text.rpartition("..")[2].strip())
    if not hourly and (first.hourly or last.hourly):
        raise InputError(f'"{text}" names hours, so the data\'s path needs {{hour}} as well as {{day}}.')
    if hourly:
        last_hour = last.start if last.hourly else last.start + timedelta(hours=23)
        first = Period(first.start, hourly=True)
        last = Period(last_hour, hourly=True)
    periods = (last.start - first.start) / timedelta(days=first.days)
    if not 0 <= periods < _MOST_PERIODS:
        raise InputError(f'"{text}" must go forwards, over at most {_MOST_PERIODS:,} days or hours.')
    return first, last


def as_texts(data: Any) -> list[str]:
    """Return the data's paths, with an empty text for whatever isn't one."""
    given = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(path) if isinstance(path, str | os.PathLike) else "" for path in given]


def for_any_day(pattern: str) -> str:
    """Return the glob that matches a path on every day: `logs/{day:%Y/%m%d}/a.csv` gives `logs/*/*/a.csv`."""

    def wildcards(placeholder: re.Match[str]) -> str:
        layout = placeholder[2]
        return re.sub(r"(%-?.)+", "*", layout) if layout else "*"

    return _PLACEHOLDER.sub(wildcards, pattern)


def names_days(data: Any) -> bool:
    """Return whether any of the data's paths holds `{day}`."""
    return any("{day}" in path or "{day:" in path for path in as_texts(data))


class PlannedDay(NamedTuple):
    """A day that lies ahead of a run. The fields are those of `Day`."""

    period: Period
    skipped: bool = False
    missing: bool = False
    marked: tuple[int, ...] = ()


class Listing(NamedTuple):
    """What one of the data's paths holds for a day."""

    path: str
    files: list[Location]
    unmarked: Location | None
    """A folder of those files that has no `_SUCCESS`."""
    has_own_folder: bool
    """Whether the day has a folder to itself. In one that days share, `_SUCCESS` says nothing of any one."""


class Calendar:
    """The days that a command names, and which of them are ready to be trained on."""

    def __init__(self, job: Job, data: Any, valid: Any = None) -> None:
        self.patterns = as_texts(data)
        self.valid_patterns = as_texts(valid) if names_days(valid) else []
        """The paths of --valid, if it is other data for each day."""
        self._job = job
        hourly = _is_hourly(self.patterns)
        if not hourly and any(map(_names_hours, self.valid_patterns)):
            raise InputError("--valid names hours, but the data goes by the day. For all of a day's hours, write *.")
        self._first, self._last = span(job.days or "", hourly)
        if job.max_idle_days is not None and job.max_idle_days < self._first.days and not job.evict_both:
            raise InputError(
                f"Rows are aged before they are evicted, so --max-idle-days {job.max_idle_days:g} would leave none."
            )
        self._skipped = [span(days, hourly) for days in job.skip_days]

    @property
    def first_named(self) -> Period:
        """The day that `--days` starts with."""
        return self._first

    def earliest_named(self, skip_days: Sequence[str]) -> Period:
        """Return the first day that `--days` or these `--skip-days` take in."""
        return min([self._first, *(span(days, self._first.hourly)[0] for days in skip_days)])

    def ahead(self, previous: RunState | None) -> list[PlannedDay]:
        """Return the days after those that a run has done, up to the last that the command names.

        Days that are missing at the end aren't skipped but left, as they may yet arrive.
        """
        first = self.first_ahead(previous)
        expected = self.markers_before(first, previous.days if previous else [])
        days: list[PlannedDay] = []
        trailing = 0  # The last planned days, from the first missing one on.
        unfinished_fault = None
        for period in first.up_to(self._last):
            if self.is_skipped(period):
                days.append(PlannedDay(period, skipped=True))
                if trailing:
                    trailing += 1
                continue

            listings = self.listings(period)
            has_files = all(listing.files for listing in listings)
            if has_files and period < self._first:
                raise InputError(
                    f"{period} hasn't been trained on to its end. Start --days there, or name it in --skip-days."
                )
            if fault := self._fault(period, listings, expected):
                if not self._job.skip_missing:
                    raise InputError(fault)
                if has_files and self._job.require_success is None:
                    unfinished_fault = unfinished_fault or fault
                days.append(PlannedDay(period, skipped=True, missing=True))
                trailing += 1
                continue

            if unfinished_fault:  # Days go in order, so this one can't pass a day that is still being written.
                raise InputError(unfinished_fault)
            self._check_valid(period, listings)
            expected = marked(listings)
            days.append(PlannedDay(period, marked=expected))
            trailing = 0

        if trailing:
            notices.note(f"{days[-trailing].period} is missing or unfinished, so it is left for a later command.")
        return days[: len(days) - trailing]

    def first_ahead(self, previous: RunState | None) -> Period:
        """Return the day that a run is to train on next, or has half done."""
        if previous is None or not (previous.days or previous.today):
            return self._first
        last = Period.parse((previous.today or previous.days[-1]).day)
        self._check_against(previous.first_day)
        return last if previous.today else last.following()

    def names(self, period: Period) -> bool:
        """Return whether the command's `--days` takes in this one."""
        return self._first <= period <= self._last

    def is_skipped(self, period: Period) -> bool:
        return any(first <= period <= last for first, last in self._skipped)

    def files(self, period: Period) -> list[list[Location]]:
        """Return the day's files, for each of the data's paths."""
        return [_files_at(path) for path in period.fill(self.patterns)]

    def valid_files(self, period: Period) -> list[list[Location]]:
        """Return the day's own validation files, for each path of --valid."""
        return [_files_at(path) for path in period.fill(self.valid_patterns)]

    def absent_valid(self, period: Period) -> str | None:
        """Return a path of the day's own validation data that has no files."""
        return next((path for path in period.fill(self.valid_patterns) if not _files_at(path)), None)

    def lacking_marker(self, listings: Sequence[Listing], expected: Collection[int]) -> Location | None:
        """Return a folder of the day that must have `_SUCCESS`, and has none."""
        required = self._job.require_success
        for place, listing in enumerate(listings):
            if listing.unmarked is not None and (place in expected if required is None else required):
                return listing.unmarked
        return None

    def _check_valid(self, period: Period, listings: Sequence[Listing]) -> None:
        """Refuse a day whose own validation data isn't there, or would be trained on."""
        if absent := self.absent_valid(period):
            raise InputError(
                f"{period} has no validation data: nothing matches {absent}. Run this again once it is written, or "
                "go on without it by --unset valid."
            )
        held_out = {file.absolute() for of_path in self.valid_files(period) for file in of_path}
        in_both = [file for listing in listings for file in listing.files if file.absolute() in held_out]
        if in_both:
            raise InputError(f"{in_both[0]} is in both the data and --valid. Give paths that keep the two apart.")

    def _check_against(self, first_day: str) -> None:
        """Refuse a command that asks for what the run's past days rule out."""
        start = Period.parse(first_day)
        if start.hourly != self._first.hourly:
            raise InputError(f"This run goes by the {'hour' if start.hourly else 'day'}, as {start} did.")
        for period in self._first.up_to(min(start.preceding(), self._last)):
            if not self.is_skipped(period) and (not self._job.skip_missing or all(self.files(period))):
                raise InputError(
                    f"This run began with {start}, and days go in order, so it can't train on {period}. To replay from "
                    f"there, give --backfill {period}. To go on without it, start --days at {start} or later."
                )

    def markers_before(self, first: Period, done: Sequence[Day]) -> Collection[int]:
        """Return the places of the paths that have, or had, `_SUCCESS` on the last day with data before `first`."""
        trained = next((day for day in reversed(done) if not day.skipped), None)
        if trained is None:
            return marked(self.listings(first.preceding()))
        return {*trained.marked, *marked(self.listings(Period.parse(trained.day)))}

    def _fault(self, period: Period, listings: Sequence[Listing], expected: Collection[int]) -> str | None:
        """Return why the day can't be trained on yet, and the ways on."""
        for listing in listings:
            if not listing.files:
                ways_on = f"Pass --skip-days {period}, or --skip-missing."
                return f"{period} is missing: nothing matches {listing.path}. {ways_on}"

        if unmarked := self.lacking_marker(listings, expected):
            why = "--require-success asks for" if self._job.require_success else "the day before had"
            return (
                f"{period} is unfinished: {unmarked} has no _SUCCESS, which {why}. Run this again once it is "
                f"written, or pass --skip-days {period} or --no-require-success."
            )
        return None

    def listings(self, period: Period) -> list[Listing]:
        """Return what each of the data's paths holds for a day."""
        return [_listing(pattern, period) for pattern in self.patterns]


def _is_hourly(patterns: Sequence[str]) -> bool:
    """Return whether the paths go by the hour. Refuse any without `{day}`, or a mix of the two kinds."""
    answers = set()
    for pattern in patterns:
        placeholders = _PLACEHOLDER.findall(pattern)
        if not any(kind == "day" for kind, _ in placeholders):
            raise InputError("With --days, each path of the data must hold {day}, as in 'logs/{day}/part-*'.")
        answers.add(_names_hours(pattern))
    if len(answers) > 1:
        raise InputError("Either every path of the data holds {hour}, or none does.")
    return answers.pop()


def _names_hours(pattern: str) -> bool:
    return any(kind == "hour" or "%H" in layout for kind, layout in _PLACEHOLDER.findall(pattern))


def _files_at(path: str) -> list[Location]:
    try:
        return [file.path for file in discovery.find(path)]
    except discovery.NoFilesError:
        return []


def marked(listings: Sequence[Listing]) -> tuple[int, ...]:
    """Return the places of the paths whose day has a folder of its own with `_SUCCESS`."""
    return tuple(place for place, listing in enumerate(listings) if listing.has_own_folder and listing.unmarked is None)


def _listing(pattern: str, period: Period) -> Listing:
    """List a day's files. A `_SUCCESS` covers its folder and those below, as far up as the day's own folder."""
    dated_end = [*_PLACEHOLDER.finditer(pattern)][-1].end()
    dated_prefix = pattern[:dated_end] + re.split(r"[/?]", pattern[dated_end:])[0]
    path, own_path = period.fill([pattern, dated_prefix])
    own_name = own_path.rpartition("/")[2]

    files = _files_at(path)
    has_own_folder = False
    for folder in dict.fromkeys(file.parent for file in files):
        covering = _folders_up_to(folder, own_name)
        has_own_folder = bool(covering)
        if not any((parent / "_SUCCESS").exists() for parent in covering or [folder]):
            return Listing(path, files, folder, has_own_folder)
    return Listing(path, files, None, has_own_folder)


def _folders_up_to(folder: Location, name: str) -> list[Location]:
    """Return a folder and its parents up to the one with this name, or nothing if none has it."""
    folders = [folder]
    while not fnmatchcase(folders[-1].name, name):
        if folders[-1].parent == folders[-1]:
            return []
        folders.append(folders[-1].parent)
    return folders
