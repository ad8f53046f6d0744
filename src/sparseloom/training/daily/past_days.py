"""Days that a run has been through, whose files must still be those that it saw."""

import json
from collections import Counter
from collections.abc import Sequence

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.job import Job
from sparseloom.data import indexing
from sparseloom.data.contents import Contents, contents_of
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.training.daily.archive import RECENT_DAYS
from sparseloom.training.daily.calendar import Calendar, Period
from sparseloom.training.inputs.rereading import open_data, valid_rows
from sparseloom.training.state import Day, Identity, RunState


def stamp_of(listed: Sequence[Sequence[Location]]) -> str:
    """Return a digest of what changes whenever these files do, without reading them."""
    statuses = [(file.name, file.stat()) for of_path in listed for file in of_path]
    stamps = sorted((name, status.st_size, status.st_mtime) for name, status in statuses)
    return files.checksum(json.dumps(stamps).encode())


def digest_of(identity: Identity) -> str:
    """Return one digest for the content of a day's files, in their order."""
    return files.checksum(json.dumps([file["digest"] for file in identity]).encode())


def contents_of_day(dataset: IndexedDataset, schema: Schema) -> Contents:
    """Return what a day is known by. That leaves out its histories, which later days no longer have as they were."""
    return contents_of(AllExamples(dataset, schema.for_training(dataset.source).without_events()))


def contents_of_files(source: Source, job: Job, schema: Schema) -> Contents:
    """Return the same for a day that isn't open."""
    schema = schema.for_training(source)
    return contents_of_day(valid_rows(job, schema, indexing.index(source, schema.columns)), schema)


def check(
    previous: RunState, job: Job, calendar: Calendar, folder: CheckpointDirectory, has_new_days: bool
) -> dict[str, str]:
    """Refuse to go on past a day with files that were never trained on. Return the stamps of those that pass.

    Every command looks at the recent days, and at older ones when `--days` names them.
    """
    stamps = {}
    recent = {day.day for day in previous.days[-RECENT_DAYS:]}
    for day in previous.days:
        period = Period.parse(day.day)
        if calendar.is_skipped(period) and not day.skipped:
            advice = previous.undoing(day.day, folder, "--skip-days", ",".join(job.skip_days))
            raise InputError(f"{day.day} has been trained on, so --skip-days can't skip it. {advice}")
        if day.skipped and (calendar.is_skipped(period) or not day.missing):
            continue
        if not (calendar.names(period) or day.day in recent):
            continue

        listed = calendar.files(period)
        if not all(listed):  # Old logs may be deleted.
            continue
        stamps[day.day] = stamp_of(listed)
        if stamps[day.day] == previous.stamps.get(day.day) or job.ignore_changed_days:
            continue

        if day.missing:
            change: str | None = "was missing when the run passed it, and has arrived since"
        else:
            schema = previous.encoding_on(day.day)
            source = open_data(job, schema, period.fill(calendar.patterns))
            change = _change(day, source.identity(), asked_again=calendar.names(period) and not has_new_days)
            if change and _has_the_same_examples(day, source, job, schema):
                change = None
        if change:
            raise InputError(
                f"{day.day} {change}. {previous.undoing(day.day, folder)} To go on with the model as it is, pass "
                "--ignore-changed-days."
            )
    return stamps


def check_asks_for_more_than_skipped_days(previous: RunState, calendar: Calendar, folder: CheckpointDirectory) -> None:
    """Refuse a command that can only mean to make up for a day which an earlier --skip-days passed over."""
    named = [day for day in previous.days if calendar.names(Period.parse(day.day))]
    if named and all(day.skipped and not day.missing for day in named):
        day = named[0].day
        raise InputError(f"{day} was passed over by --skip-days, and days go in order. {previous.undoing(day, folder)}")


def _change(day: Day, now: Identity, asked_again: bool) -> str | None:
    """Return how a trained day's files differ in a way that matters. A clean-up may have taken some away."""
    if digest_of(now) == day.digest:
        return None

    trained = Counter(file["digest"] for file in day.files)
    for file in now:
        trained[file["digest"]] -= 1
        if day.files and trained[file["digest"]] < 0:  # Only recent days list their files.
            is_known = any(_base_name(file) == _base_name(old) for old in day.files)
            return f"has been trained on, and {file['name']} {'has changed' if is_known else 'has arrived'} since"

    if len(now) < day.file_count:
        return f"was trained on with {day.file_count:,} files, and now has {len(now):,}" if asked_again else None
    return None if day.files else "has been trained on, and its files have changed since"


def _has_the_same_examples(day: Day, source: Source, job: Job, schema: Schema) -> bool:
    """Return whether the day's files have only been compressed, compacted or converted."""
    if not day.examples_digest:
        return False
    try:
        contents = contents_of_files(source, job, schema)
    except InputError:  # What was trained on could be read.
        return False
    return contents.digest_in_any_order == day.examples_digest


def _base_name(file: dict[str, str]) -> str:
    return file["name"].rpartition("/")[2]
