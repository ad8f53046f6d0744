"""The days or hours of a run, and where each one's files are."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sparseloom.checkpoint import files
from sparseloom.data.paths import is_visible
from sparseloom.errors import InputError
from sparseloom.training.job import Job

_PLACEHOLDER = re.compile(r"\{(day|hour)(?::([^{}]*))?\}")
_MOST = 100_000


class Period(NamedTuple):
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

    def __str__(self) -> str:
        return self.start.isoformat()[: 13 if self.hourly else 10]

    @property
    def days(self) -> float:
        return 1 / 24 if self.hourly else 1.0

    def following(self) -> "Period":
        return self._replace(start=self.start + (timedelta(hours=1) if self.hourly else timedelta(days=1)))

    def up_to(self, last: "Period") -> Iterator["Period"]:
        period = self
        while period <= last:
            yield period
            period = period.following()

    def fill(self, patterns: Sequence[str]) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return self.start.strftime(match[2] or ("%Y-%m-%d" if match[1] == "day" else "%H"))

        return [_PLACEHOLDER.sub(value, pattern) for pattern in patterns]


def span(text: str, hourly: bool) -> tuple[Period, Period]:
    """Of FIRST..LAST or a single one. Where the files are by the hour, a day stands for all its hours."""
    first, last = (Period.parse(each.strip()) for each in (text.partition("..")[0], text.rpartition("..")[2]))
    if not hourly and (first.hourly or last.hourly):
        raise InputError(f'"{text}" names hours, so the data\'s path needs {{hour}} as well as {{day}}.')
    if hourly:
        first, last = first._replace(hourly=True), Period(last.start + timedelta(hours=23 * (not last.hourly)), True)
    if not 0 <= (last.start - first.start).total_seconds() / 86400 / first.days < _MOST:
        raise InputError(f'"{text}" must go forwards, over at most {_MOST:,} days or hours.')
    return first, last


def as_texts(data: Any) -> list[str]:
    """The paths, with nothing for whatever isn't one."""
    given = data if isinstance(data, list | tuple) else [data]
    return [os.fspath(each) if isinstance(each, str | os.PathLike) else "" for each in given]


class Calendar:
    def __init__(self, job: Job, data: Any) -> None:
        self.patterns = as_texts(data)
        found = [_PLACEHOLDER.findall(pattern) for pattern in self.patterns]
        if not all(any(kind == "day" for kind, _ in each) for each in found):
            raise InputError("With --days, each path of the data must hold {day}, as in 'logs/{day}/part-*'.")
        hourly, *others = {any(kind == "hour" or "%H" in form for kind, form in each) for each in found}
        if others:
            raise InputError("Either every path of the data holds {hour}, or none does.")
        self._job, (self._first, self._last) = job, span(job.days or "", hourly)
        if job.max_idle_days is not None and job.max_idle_days < self._first.days and not job.evict_both:
            raise InputError(
                f"Rows are aged before they are evicted, so --max-idle-days {job.max_idle_days:g} would leave none."
            )
        self._skipped = [span(each, hourly) for each in job.skip_days]

    def ahead(self, done: Iterable[tuple[str, bool]], begun: str | None) -> list[tuple[Period, bool]]:
        """The days after those that are done, to the last asked for, and whether each is skipped.

        Days that are missing at the end aren't skipped but left, as they may yet arrive.
        """
        first = self._first if begun is None else Period.parse(begun)
        for name, was_skipped in done:
            period = Period.parse(name)
            if period.hourly != first.hourly:
                raise InputError(f"This run goes by the {'hour' if period.hourly else 'day'}, as {name} did.")
            if self._is_skipped(period) and not was_skipped:
                raise InputError(
                    f"{name} has been trained on, so --skip-days can't skip it. To undo it, first run: "
                    "sparseloom rollback DIR@THE-DAY-BEFORE"
                )
            first = period.following()
        days, sure = [], 0
        for period in first.up_to(self._last):
            fault = None if self._is_skipped(period) else self._fault(period)
            if fault and not self._job.skip_missing:
                raise InputError(f"{period} is missing: {fault}. Pass --skip-days {period}, or --skip-missing.")
            days.append((period, self._is_skipped(period) or fault is not None))
            if period < self._first and not days[-1][1]:
                raise InputError(
                    f"{period} hasn't been trained on to its end. Start --days there, or name it in --skip-days."
                )
            sure = sure if fault else len(days)
        return days[:sure]

    def late(self, skipped: Iterable[str]) -> list[str]:
        """Those of the days asked for that were passed over, and are here now."""
        asked = [each for each in map(Period.parse, skipped) if self._first <= each <= self._last]
        return [str(each) for each in asked[-30:] if not self._is_skipped(each) and self._fault(each) is None]

    def _is_skipped(self, period: Period) -> bool:
        return any(first <= period <= last for first, last in self._skipped)

    def _fault(self, period: Period) -> str | None:
        for pattern in map(files.locate, period.fill(self.patterns)):
            found = [pattern] if pattern.exists() else files.matches(pattern)
            found = [path for path in found if path == pattern or is_visible(path)]
            if not any(path.is_file() or any(map(is_visible, files.children(path))) for path in found):
                return f"nothing matches {pattern}"
            if self._job.require_success:
                for folder in dict.fromkeys(path if path.is_dir() else path.parent for path in found):
                    if not (folder / "_SUCCESS").exists():
                        return f"{folder} has no _SUCCESS"
        return None
