"""`train --backfill DAY`: replay a run's days beside its published model, and publish once, at the end.

The head's `latest` goes back to before the day, and its `best` stays. So the replay is made of ordinary commands, which
resume as ever.
"""

from dataclasses import replace

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Backfill
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.errors import InputError, SparseloomError
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import archive
from sparseloom.training.daily.calendar import Period, span
from sparseloom.training.daily.replay import (
    OF_ONE_COMMAND,
    Replay,
    Train,
    as_spans,
    changed_flags,
    checkpoint_before,
    kept_days,
    overlaid,
    periods_in,
    without,
)
from sparseloom.training.inputs import input_paths
from sparseloom.training.request import check_is_same_run
from sparseloom.training.state import RunState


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
        replay = Replay(command, published, backfill)

        goes_on = command.flags.backfill is None or (backfill == before.backfill and replay.has_seen_no_change())
        replay.check_days_are_there(goes_on)
        begun = before if goes_on else replay.begin()
        callbacks.on_message(
            f"{'Going on with the backfill' if goes_on else 'Backfilling'} from {replay.first} to {replay.last}. "
            "The published model stays until then."
        )
        try:
            state = replay.run(train, callbacks)
        except SparseloomError:
            if folder.head().checkpoints == before.checkpoints and begun != before:  # Refused, with nothing done.
                folder.replace_head(before)
            else:
                notices.note(_unfinished(folder))
            raise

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
    flags = {name: value for name, value in command.flags.given().items() if name not in OF_ONE_COMMAND}
    del flags["backfill"]
    flags.pop("days", None)

    if first > last:
        begun = RunState.of(folder.manifest("latest"), folder.path) if head.latest else None
        is_under_way = head.backfill is not None and head.backfill.first_day == str(first)
        if begun is None or not (is_under_way or (begun.today and begun.today.day == str(first))):
            raise InputError(f"The run has come to {last}, so {first} needs no --backfill. Give it as --days.")
        flags = overlaid(changed_flags(published.given, begun.given), flags)
        last = first

    unset = flags.pop("unset", [])
    skipped = set()
    if "skip_days" not in unset:
        skipped = {day for day in _skipped_by_name(published, first, folder) if not first <= day <= named_last}
    flags["skip_days"] = as_spans(skipped | periods_in(command.flags.skip_days, last.hourly))
    flags["unset"] = [name for name in unset if name != "skip_days"]

    stored = input_paths.StoredPaths(published.relative_paths, folder)
    for name, given in (("data", command.data), ("valid", command.valid)):
        if given is not None:
            flags[name] = input_paths.paths_of(given, folder)
        elif name not in unset:
            flags[name] = [stored.follow(path) for path in published.paths.get(name, ())]
    if not flags["data"]:
        raise InputError("Give the data to train on, as paths that hold {day}.")
    if published.job.join:
        joins = command.flags.join or map(stored.follow_join, published.job.join)
        flags["join"] = [input_paths.absolute(join) for join in joins]
    return Backfill(first_day=str(first), last_day=str(last), flags=flags)


def _skipped_by_name(published: RunState, first: Period, folder: CheckpointDirectory) -> set[Period]:
    """Return the days that any of the run's commands has skipped. Its settings have only the last one's."""
    head = folder.head()
    base = checkpoint_before(head, first)
    days = archive.with_days_since(published, kept_days(head)[base] if base else "", folder.path).days
    passed = {Period.parse(day.day) for day in days if day.skipped and not day.missing}
    return passed | periods_in(published.job.skip_days, first.hourly)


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
    settings = without(flags.given(), {"backfill", "skip_days"})
    return replace(command, flags=Job.of({**settings, "days": f"{last.following()}..{named_last}"}))
