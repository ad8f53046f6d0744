"""Keeps a run's report.html, metrics.jsonl and drift folder up to date."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, StorageError, reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.report import drift, page
from sparseloom.report.trials import SearchSection, section_of
from sparseloom.tools.rollback import RollbackResult
from sparseloom.training.callbacks import Callback, CheckpointEvent, RefusalEvent, Timing
from sparseloom.training.daily import archive
from sparseloom.training.history import Event, events_of
from sparseloom.training.state import Day, RunState
from sparseloom.training.trials import SearchLog

_METRICS = "metrics.jsonl"


class Reporter(Callback):
    """Writes the files at every checkpoint, and when a day is refused, unless the job has --no-report."""

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        if event.state.job.no_report:
            return
        if event.manifest.day:
            with _warning_of_failure():
                _write_drift(event.folder.path, event.state.days[-2:])
        _write(event)

    def on_refusal(self, event: RefusalEvent) -> None:
        if event.state.job.no_report:
            return
        with _warning_of_failure():
            _write_drift(event.folder.path, [event.day], event.reason)
            if event.folder.head().latest:
                latest = event.folder.manifest("latest")
                _write(_as_saved(RunState.of(latest, event.folder.path), event.folder, latest), event)


def rewrite_report(state: RunState, folder: CheckpointDirectory, latest: Manifest) -> None:
    """Write both files for a run that was trained elsewhere, or whose search has gone on."""
    _write(_as_saved(state, folder, latest))


def rewrite_after_rollback(folder: CheckpointDirectory, rollback: RollbackResult) -> None:
    """Have a daily run's files describe the days that it now has, and mark those that it has lost as undone."""
    manifest = rollback.manifest
    try:
        state = RunState.of(manifest, folder.path) if manifest.run else None
        if state is None or not state.days or state.job.no_report:
            return
        _take_drift_back(state, rollback.last_common_day, folder.path)
        with writing(f"to {folder.path}"):
            files.erase(folder.path / _METRICS)  # Or its older lines would be taken over.
        rewrite_report(state, folder, manifest)
    except (CheckpointError, StorageError) as error:
        notices.warn(f"The rollback is done, but the report or the drift files are still as they were. {error}")


def _take_drift_back(state: RunState, since: str, run_folder: Location) -> None:
    days = [day for day in archive.with_days_since(state, since, run_folder).days if day.day >= since]
    kept = {day.day for day in days}
    with reading(str(run_folder / drift.FOLDER)):
        for path in files.children(run_folder / drift.FOLDER):
            day = path.name.removesuffix(".json")
            if day > since and day not in kept and (text := drift.as_undone(day, path)):
                _replace(path, text)
    _write_drift(run_folder, days)


def _as_saved(state: RunState, folder: CheckpointDirectory, latest: Manifest) -> CheckpointEvent:
    return CheckpointEvent(state, folder, latest, sample=None, timing=Timing(0, {}, {}, {}))


def _write(event: CheckpointEvent, refusal: RefusalEvent | None = None) -> None:
    with _warning_of_failure():
        texts = {
            _METRICS: _metrics(event.state, event.folder.path),
            "report.html": page.render(event, _published_manifest(event), _search(event), refusal),
        }
        for name, text in texts.items():
            _replace(event.folder.path / name, text)


def _write_drift(run_folder: Location, days: Sequence[Day], refusal: str | None = None) -> None:
    """Write the files of some days. With the day before, a crash just after that one's checkpoint leaves no gap."""
    folder = run_folder / drift.FOLDER
    with writing(f"to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    for day in days:
        _replace(folder / f"{day.day}.json", drift.as_json(day, refusal))
    _replace(folder / drift.LATEST, drift.as_json(days[-1], refusal))


def _replace(path: Location, text: str) -> None:
    with writing(str(path)), files.replace(path) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def _warning_of_failure() -> Iterator[None]:
    try:
        yield
    except StorageError as error:  # The checkpoint is safe by now, so this is no reason to stop.
        notices.warn(str(error))


def _search(event: CheckpointEvent) -> SearchSection | None:
    try:
        log = None if event.state.job.days else SearchLog.of(event.folder.path)
    except CheckpointError as error:
        notices.warn(f"The report leaves out the trials. {error}")
        return None
    return None if log is None else section_of(log)


def _metrics(state: RunState, folder: Location) -> str:
    """Return the text of metrics.jsonl. The lines up to the archive's last day are taken over as they stand."""
    if state.archive is None:
        return _as_lines(events_of(state))
    path = folder / _METRICS
    with reading(str(path)):
        old_text = path.read_bytes().decode(errors="replace") if path.exists() else ""
    before, last_day, after = old_text.partition(f'"day": "{state.archive.last_day}"')
    rest_of_line, line_end, _ = after.partition("\n")
    if not line_end:
        return _as_lines(events_of(archive.with_days_since(state, "", folder)))

    last_step = state.archive.last_step
    later = [event for event in events_of(state) if event["kind"] != "train" or event["step"] > last_step]
    return before + last_day + rest_of_line + line_end + _as_lines(later)


def _as_lines(events: list[Event]) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)


def _published_manifest(event: CheckpointEvent) -> Manifest | None:
    try:
        if event.folder.head().best == event.manifest.id:
            return event.manifest
        return event.folder.manifest("best")
    except (OSError, CheckpointError):
        return None
