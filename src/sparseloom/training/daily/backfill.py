"""`train --backfill DAY`: replay a run's days beside its published model, and publish once, at the end.

The head's `latest` goes back to before the day, and its `best` stays. So the replay is made of ordinary commands, which
resume as ever. There is one for each stretch of days that the run trained under the same flags.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Backfill, Head
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import NOT_REMEMBERED, Job
from sparseloom.errors import InputError, SparseloomError
from sparseloom.training import input_paths
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import archive, past_days
from sparseloom.training.daily.calendar import Calendar, Period, span
from sparseloom.training.request import check_is_same_run
from sparseloom.training.state import Day, RunState

ONCE = frozenset({"add_columns", "drop_columns", "refit_buckets"})
"""The flags that change a run on one day, and so aren't to be given again on the next."""

_OF_ONE_COMMAND = NOT_REMEMBERED - ONCE - {"backfill", "unset"}
"""The flags that say where and how far a command runs. Whichever command is replaying gives its own."""
_NOT_REPLAYED = frozenset({"days", "skip_days", "join", "keep"})

Train = Callable[[TrainCommand], RunState]


class _Stretch(NamedTuple):
    """Days that were trained under the same flags."""

    last: Period
    flags: dict[str, Any]
    """Those that changed as it began."""


def carry_out(command: TrainCommand, train: Train, callbacks: Callbacks) -> RunState:
    """Begin the command's backfill, or finish the folder's. Then train on any further days that the command names."""
    folder = command.folder
    if not folder.head().checkpoints:
        raise InputError(f"{folder.path} holds no run, so there is nothing to --backfill.")

    with folder.locked():
        before = folder.head()
        if command.flags.backfill is None and before.backfill is None:  # Another command has just finished it.
            return train(command)
        published = _published(command)
        backfill = before.backfill if command.flags.backfill is None else _asked_for(command, published)
        assert backfill is not None
        replay = _Replay(command, published, backfill)

        goes_on = command.flags.backfill is None or (backfill == before.backfill and replay.has_seen_no_change())
        replay.check_days_are_there(goes_on)
        begun = before if goes_on else replay.begin()
        callbacks.on_message(
            f"{'Going on with the backfill' if goes_on else 'Backfilling'} from {replay.first} to {replay.last}. "
            "The published model stays until then."
        )
        try:
            state = replay.run(train, callbacks)
        except SparseloomError as error:
            if folder.head().checkpoints == before.checkpoints and begun != before:  # Refused, with nothing done.
                folder.replace_head(before)
            else:
                notices.note(_unfinished(folder))
            raise error

        if folder.head().backfill:
            notices.note(_unfinished(folder))
            return state
        further = _after(command, replay.last)
        return state if further is None else train(further)


def _unfinished(folder: CheckpointDirectory) -> str:
    return (
        "The backfill hasn't caught up, so the published model is as it was. The next train goes on with it. To give "
        f"it up, run `sparseloom rollback {folder.pinned_uri('best')}`."
    )


def _published(command: TrainCommand) -> RunState:
    folder = command.folder
    published = RunState.of(folder.manifest("best"), folder.path) if folder.head().best else None
    if published is None or not published.days:
        raise InputError(f"{folder.path} has published no day, so there is nothing to --backfill.")
    check_is_same_run(command, published.job)
    return published


def _asked_for(command: TrainCommand, published: RunState) -> Backfill:
    """Return the backfill that a command asks for, with all that another would need to finish it."""
    folder = command.folder
    head = folder.head()
    last = Period.parse(published.days[-1].day)
    first, named_last = span(command.flags.backfill or "", last.hourly)
    command.flags.check_unset()
    flags = {name: value for name, value in command.flags.given().items() if name not in _OF_ONE_COMMAND}
    del flags["backfill"]
    flags.pop("days", None)

    if first > last:
        begun = RunState.of(folder.manifest("latest"), folder.path) if head.latest else None
        is_under_way = head.backfill is not None and head.backfill.first_day == str(first)
        if begun is None or not (is_under_way or (begun.today and begun.today.day == str(first))):
            raise InputError(f"The run has come to {last}, so {first} needs no --backfill. Give it as --days.")
        flags = _overlaid(_changes(published.given, begun.given), flags)
        last = first

    unset = flags.pop("unset", [])
    skipped = set()
    if "skip_days" not in unset:
        skipped = {day for day in _skipped_by_name(published, first, folder) if not first <= day <= named_last}
    flags["skip_days"] = _as_spans(skipped | _periods(command.flags.skip_days, last.hourly))
    flags["accept_days"] = _as_spans(
        {day for day in _accepted(published, first, folder) if not first <= day <= named_last}
    )
    flags["unset"] = [name for name in unset if name != "skip_days"]

    stored = input_paths.StoredPaths(published.relative_paths, folder)
    for name, given in (("data", command.data), ("valid", command.valid)):
        if given is not None:
            flags[name] = input_paths.paths_of(given, folder)
        elif name not in unset:
            flags[name] = [stored.follow(path) for path in published.paths.get(name, ())]
    if published.job.join:
        joins = command.flags.join or map(stored.follow_join, published.job.join)
        flags["join"] = [input_paths.absolute(join) for join in joins]
    return Backfill(first_day=str(first), last_day=str(last), flags=flags)


def _skipped_by_name(published: RunState, first: Period, folder: CheckpointDirectory) -> set[Period]:
    """Return the days that any of the run's commands has skipped. Its settings have only the last one's."""
    days = _days_to_replay(published, first, folder)
    passed = {Period.parse(day.day) for day in days if day.skipped and not day.missing}
    return passed | _periods(published.job.skip_days, first.hourly)


def _accepted(published: RunState, first: Period, folder: CheckpointDirectory) -> set[Period]:
    """Return the days whose checks were overruled, which needn't be asked about again."""
    return {Period.parse(day.day) for day in _days_to_replay(published, first, folder) if day.accepted}


def _days_to_replay(published: RunState, first: Period, folder: CheckpointDirectory) -> list[Day]:
    """Return at least those of the run's days that a backfill from `first` goes over."""
    is_kept = _checkpoint_before(folder.head(), first) is not None
    since = str(Period.parse(min(_kept_days(folder.head()).values()))) if is_kept else ""
    return archive.with_days_since(published, since, folder.path).days


class _Replay:
    """One command's part in a backfill. The folder must be locked."""

    def __init__(self, command: TrainCommand, published: RunState, backfill: Backfill) -> None:
        self._command = command
        self._folder = command.folder
        self._published = published
        self._backfill = backfill

        self.last = Period.parse(backfill.last_day)
        head = self._folder.head()
        self._base = _checkpoint_before(head, Period.parse(backfill.first_day))
        if self._base is None:
            self.first = Period.parse(min(backfill.first_day, published.first_day))
        else:
            self.first = Period.parse(_kept_days(head)[self._base]).following()

        self._flags = {name: value for name, value in backfill.flags.items() if name not in ("data", "valid")}
        skipped = _periods([*self._flags["skip_days"], *command.flags.skip_days], self.last.hourly)
        self._flags["skip_days"] = _as_spans(skipped)
        days = Job.of({"days": f"{self.first}..{self.last}", "skip_days": self._flags["skip_days"]})
        self._calendar = Calendar(days, backfill.flags["data"])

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
            listed = self._calendar.files(period)
            stamp = past_days.stamp_of(listed) if all(listed) else None
            if stamp != replayed.stamps.get(day.day):
                return False
        return True

    def check_days_are_there(self, goes_on: bool) -> None:
        """Refuse to replace a model by one that lacks days whose logs have been deleted."""
        first = self._next_day() if goes_on else self.first
        for day in archive.with_days_since(self._published, str(first), self._folder.path).days:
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
        first = self.first
        for stretch in self._stretches():
            upcoming = self._next_day()
            if upcoming <= stretch.last:
                flags = _overlaid(stretch.flags, self._flags if first == self.first else _without(self._flags, ONCE))
                if upcoming > first:
                    flags = _without(flags, ONCE)
                state = train(self._command_for(f"{upcoming}..{stretch.last}", flags))
                if self._next_day() <= stretch.last or callbacks.should_stop():
                    break
            first = stretch.last.following()
        assert state is not None
        return state

    def _stretches(self) -> list[_Stretch]:
        """Return the days to replay, cut wherever the published model's checkpoints show a change of flags."""
        given = self._state_of(self._base).given if self._base else {}
        stretches: list[_Stretch] = []
        for name, day in _kept_days(self._folder.head()).items():
            period = Period.parse(day)
            if period < self.first:
                continue
            earlier, given = given, self._state_of(name).given
            changes = _changes(earlier, given)
            if stretches and not changes:
                changes = stretches.pop().flags
            stretches.append(_Stretch(period, changes))
        last_flags = stretches.pop().flags if stretches else {}
        return [*stretches, _Stretch(self.last, last_flags)]

    def _command_for(self, days: str, flags: Mapping[str, Any]) -> TrainCommand:
        command = self._command
        own = {name: value for name, value in command.flags.given().items() if name in _OF_ONE_COMMAND}
        settings = {**flags, **own, "days": days}
        settings["accept_days"] = [*flags.get("accept_days", ()), *command.flags.accept_days]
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

    def _next_day(self) -> Period:
        latest = self._latest()
        return Period.parse(latest.days[-1].day).following() if latest and latest.days else self.first

    def _latest(self) -> RunState | None:
        return self._state_of("latest") if self._folder.head().latest else None

    def _state_of(self, checkpoint: str) -> RunState:
        return RunState.of(self._folder.manifest(checkpoint), self._folder.path)


def _after(command: TrainCommand, last: Period) -> TrainCommand | None:
    """Return what is left of a command once the backfill has ended on its `last` day."""
    flags = command.flags
    if flags.backfill is None:
        return command
    if flags.days is None:
        return None
    _, named_last = span(flags.days, last.hourly)
    if named_last <= last:
        return None
    settings = _without(flags.given(), {"backfill", "skip_days", *ONCE})
    return replace(command, flags=Job.of({**settings, "days": f"{last.following()}..{named_last}"}))


def _kept_days(head: Head) -> dict[str, str]:
    """Return the days that the published model and its ancestors end, by their checkpoints, oldest first."""
    oldest_first = reversed(list(head.lineage(head.best)))
    return {name: day for name in oldest_first if (day := head.checkpoints[name].day)}


def _checkpoint_before(head: Head, period: Period) -> str | None:
    earlier = [name for name, day in _kept_days(head).items() if day < str(period)]
    return earlier[-1] if earlier else None


def _changes(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that take a run from one `RunState.given` to the next."""
    changes = {name: value for name, value in _without(later, _NOT_REPLAYED).items() if value != earlier.get(name)}
    unset = [name for name in _without(earlier, _NOT_REPLAYED) if name not in later]
    return {**changes, "unset": unset} if unset else changes


def _overlaid(flags: Mapping[str, Any], newer: Mapping[str, Any]) -> dict[str, Any]:
    """Return some flags with others laid over them. Either may unset what the other gives."""
    newly_unset = newer.get("unset", [])
    still_unset = [name for name in flags.get("unset", ()) if name not in newer]
    return {**_without(flags, newly_unset), **newer, "unset": [*still_unset, *newly_unset]}


def _without(flags: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    left_out = set(names)
    return {name: value for name, value in flags.items() if name not in left_out}


def _periods(spans: Iterable[str], hourly: bool) -> set[Period]:
    ends = [span(text, hourly) for text in spans]
    return {period for first, last in ends for period in first.up_to(last)}


def _as_spans(periods: set[Period]) -> list[str]:
    """Return days as --skip-days takes them, such as ["2026-01-02..2026-01-04", "2026-01-09"]."""
    firsts = sorted(period for period in periods if period.preceding() not in periods)
    lasts = sorted(period for period in periods if period.following() not in periods)
    return [str(first) if first == last else f"{first}..{last}" for first, last in zip(firsts, lasts, strict=True)]
