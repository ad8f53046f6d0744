"""Keeps a run's report.html and metrics.jsonl up to date."""

import json

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, StorageError, reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.report import page
from sparseloom.report.trials import SearchSection, section_of
from sparseloom.training.callbacks import Callback, CheckpointEvent, Timing
from sparseloom.training.daily import archive
from sparseloom.training.history import Event, events_of
from sparseloom.training.state import RunState
from sparseloom.training.trials import SearchLog


class Reporter(Callback):
    """Writes both files afresh at every checkpoint, unless the job has --no-report."""

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        if not event.state.job.no_report:
            _write(event)


def rewrite_report(state: RunState, folder: CheckpointDirectory, latest: Manifest) -> None:
    """Write both files for a run that was trained elsewhere, or whose search has gone on."""
    _write(CheckpointEvent(state, folder, latest, sample=None, timing=Timing(0, {}, {}, {})))


def _write(event: CheckpointEvent) -> None:
    try:
        texts = {
            "metrics.jsonl": _metrics(event.state, event.folder.path),
            "report.html": page.render(event, _published_manifest(event), _search(event)),
        }
        for name, text in texts.items():
            path = event.folder.path / name
            with writing(str(path)), files.replace(path) as file:
                file.write(text.encode(errors="replace"))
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
    path = folder / "metrics.jsonl"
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
