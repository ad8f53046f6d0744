"""The replay of a backfill: which checkpoint it starts from, and the ordinary commands that it comes to.

There is one command for each stretch of days that the published run trained under the same flags.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Backfill, Head
from sparseloom.config.column_changes import CHANGE_FLAGS
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import NOT_REMEMBERED, Job
from sparseloom.errors import InputError
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import archive, past_days
from sparseloom.training.daily.calendar import Calendar, Period, span
from sparseloom.training.state import RunState, Validation

OF_ONE_COMMAND = NOT_REMEMBERED - {"backfill", "unset", *CHANGE_FLAGS}
"""The flags that say where and how far a command runs. Whichever command is replaying gives its own."""
_NOT_REPLAYED = frozenset({"days", "skip_days", "join", "keep"})

Train = Callable[[TrainCommand], RunState]


class _Stretch(NamedTuple):
    """Days that were trained under the same flags."""

    last: Period
    flags: dict[str, Any]
    """Those that changed as it began."""


class Replay:
    """One command's part in a backfill. The folder must be locked."""

    def __init__(self, command: TrainCommand, published: RunState, backfill: Backfill) -> None:
        self._command = command
        self._folder = command.folder
        self._published = published
        self._backfill = backfill

        self.last = Period.parse(backfill.last_day)
        head = self._folder.head()
        self._base = checkpoint_before(head, Period.parse(backfill.first_day))
        if self._base is None:
            self.first = Period.parse(min(backfill.first_day, published.first_day))
        else:
            self.first = Period.parse(kept_days(head)[self._base]).following()

        self._flags = {name: value for name, value in backfill.flags.items() if name not in ("data", "valid")}
        skipped = periods_in([*self._flags["skip_days"], *command.flags.skip_days], self.last.hourly)
        self._flags["skip_days"] = as_spans(skipped)
        days = Job.of({"days": f"{self.first}..{self.last}", "skip_days": self._flags["skip_days"]})
        self._calendar = Calendar(days, backfill.flags["data"])
        self._recalled = archive.with_days_since(published, str(self.first), self._folder.path)
        """The published run, with all the days that are to be replayed."""

    def has_seen_no_change(self) -> bool:
        """Return whether the days that have been replayed so far still have the files that they were replayed with."""
        latest = self._latest()
        if latest is None:
            return True
        replayed = archive.with_days_since(latest, str(self.first), self._folder.path)
        for day in [*replayed.days, latest.today] if latest.today else replayed.days:
            period = Period.parse(day.day)
            if period < self.first or self._calendar.is_skipped(period):
                continue
            if self._stamp_now(period) != replayed.stamps.get(day.day):
                return False
        return True

    def check_days_are_there(self, goes_on: bool) -> None:
        """Refuse to replace a model by one that lacks days whose logs have been deleted."""
        first = self._next_day() if goes_on else self.first
        for day in self._recalled.days:
            period = Period.parse(day.day)
            if period < first or day.skipped or self._calendar.is_skipped(period) or all(self._calendar.files(period)):
                continue
            why = ""
            if period < Period.parse(self._backfill.first_day):
                why = f" The replay begins at {self.first}, as no later checkpoint is kept from before the day."
            raise InputError(
                f"The backfill needs {period}, whose files are gone.{why} Put them back, or to replay without the "
                f"day, pass --skip-days {period}."
            )

    def begin(self) -> Head:
        """Take the run back to before the first day, and return the new head."""
        began_from = self._published.job.init_from
        if self._base is None and began_from and "init_from" not in self._flags:
            raise InputError(
                f"No checkpoint is kept from before {self._backfill.first_day}, so the replay begins as the run did, "
                f"from {began_from}. That may have moved on since, so give --init-from again."
            )
        head = self._folder.head().replaying_from(self._base, self._backfill)
        self._folder.replace_head(head)
        return head

    def run(self, train: Train, callbacks: Callbacks) -> RunState:
        """Replay the days that are left, or as many as the command's limits allow."""
        state = None
        for stretch in self._stretches():
            first = self._next_day()
            if first > stretch.last:
                continue
            state = train(self._command_for(f"{first}..{stretch.last}", overlaid(stretch.flags, self._flags)))
            if self._next_day() <= stretch.last or callbacks.should_stop():
                break
        assert state is not None
        return state

    def _stretches(self) -> list[_Stretch]:
        """Return the days to replay, cut wherever the published model's checkpoints show a change of flags."""
        given = self._state_of(self._base).given if self._base else {}
        stretches: list[_Stretch] = []
        for name, day in kept_days(self._folder.head()).items():
            period = Period.parse(day)
            if period < self.first:
                continue
            earlier, given = given, self._state_of(name).given
            changes = changed_flags(earlier, given)
            if stretches and not changes:
                changes = stretches.pop().flags
            stretches.append(_Stretch(period, changes))
        last_flags = stretches.pop().flags if stretches else {}
        return [*stretches, _Stretch(self.last, last_flags)]

    def _command_for(self, days: str, flags: Mapping[str, Any]) -> TrainCommand:
        command = self._command
        own = {name: value for name, value in command.flags.given().items() if name in OF_ONE_COMMAND}
        settings = {**flags, **own, "days": days, "accept_days": [*command.flags.accept_days, *self._still_accepted()]}
        if command.model_fn is not None:
            settings["model"] = command.flags.model

        data = self._backfill.flags["data"]
        valid = self._backfill.flags.get("valid") or None
        if valid is None and "valid" not in settings["unset"]:
            valid = command.valid  # A table in memory.
            if valid is None and not self._published.valid:
                settings["unset"] = [*settings["unset"], "valid"]

        latest = self._latest()
        if latest is None:
            settings.setdefault("keep", self._published.job.keep)
        else:  # Paths that are left out stay relative to the run.
            data = None if data == latest.paths.get("data") else data
            valid = None if isinstance(valid, list) and valid == latest.paths.get("valid") else valid
        column_changes = tuple(self._published.column_changes)
        return replace(command, flags=Job.of(settings), data=data, valid=valid, column_changes=column_changes)

    def _still_accepted(self) -> list[str]:
        """Return the days that --accept-days let past the checks, and that have the same files as then."""
        accepted = [day.day for day in self._recalled.days if day.accepted]
        return [day for day in accepted if self._stamp_now(Period.parse(day)) == self._recalled.stamps.get(day)]

    def _stamp_now(self, period: Period) -> str | None:
        listed = self._calendar.files(period)
        return past_days.stamp_of(listed) if all(listed) else None

    def _next_day(self) -> Period:
        latest = self._latest()
        return Period.parse(latest.days[-1].day).following() if latest and latest.days else self.first

    def _latest(self) -> RunState | None:
        return self._state_of("latest") if self._folder.head().latest else None

    def _state_of(self, checkpoint: str) -> RunState:
        return RunState.of(self._folder.manifest(checkpoint), self._folder.path)


def validation_to_replace(state: RunState, day: str, folder: CheckpointDirectory) -> Validation | None:
    """Return the published model's validation, if it had the same rows and a backfill trains last on this day."""
    backfill = folder.head().backfill
    if backfill is None:
        return None
    last = Period.parse(backfill.last_day)
    days_left = set(Period.parse(day).following().up_to(last))
    if days_left - periods_in(state.job.skip_days, last.hourly):
        return None
    published = RunState.of(folder.manifest("best"), folder.path)
    return published.position.best if published.has_same_valid(state) else None


def kept_days(head: Head) -> dict[str, str]:
    """Return the days that the published model and its ancestors end, by their checkpoints, oldest first."""
    oldest_first = reversed(list(head.lineage(head.best)))
    return {name: day for name in oldest_first if (day := head.checkpoints[name].day)}


def checkpoint_before(head: Head, period: Period) -> str | None:
    earlier = [name for name, day in kept_days(head).items() if day < str(period)]
    return earlier[-1] if earlier else None


def changed_flags(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that take a run from one `RunState.given` to the next."""
    changes = {name: value for name, value in without(later, _NOT_REPLAYED).items() if value != earlier.get(name)}
    unset = [name for name in without(earlier, _NOT_REPLAYED) if name not in later]
    return {**changes, "unset": unset} if unset else changes


def overlaid(flags: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Return some flags with others laid over them. Either may unset what the other gives."""
    newly_unset = newer.get("unset", [])
    still_unset = [name for name in flags.get("unset", ()) if name not in newer]
    return {**without(flags, newly_unset), **newer, "unset": [*still_unset, *newly_unset]}


def without(flags: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    left_out = set(names)
    return {name: value for name, value in flags.items() if name not in left_out}


def periods_in(spans: Iterable[str], hourly: bool) -> set[Period]:
    ends = [span(text, hourly) for text in spans]
    return {period for first, last in ends for period in first.up_to(last)}


def as_spans(periods: set[Period]) -> list[str]:
    """Return days as --skip-days takes them, such as ["2026-01-02..2026-01-04", "2026-01-09"]."""
    firsts = sorted(period for period in periods if period.preceding() not in periods)
    lasts = sorted(period for period in periods if period.following() not in periods)
    return [str(first) if first == last else f"{first}..{last}" for first, last in zip(firsts, lasts, strict=True)]
