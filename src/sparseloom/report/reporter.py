"""Keeps a run's report.html and metrics.jsonl up to date."""

import json

from sparseloom import notices
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, StorageError, writing
from sparseloom.fs import files
from sparseloom.report import page
from sparseloom.report.events import events_of
from sparseloom.training.callbacks import Callback, CheckpointEvent


class Reporter(Callback):
    """Writes both files afresh at every checkpoint, unless the job has --no-report."""

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        if event.state.job.no_report:
            return
        texts = {
            "metrics.jsonl": "".join(json.dumps(line) + "\n" for line in events_of(event.state)),
            "report.html": page.render(event, _published_manifest(event)),
        }
        try:
            for name, text in texts.items():
                path = event.folder.path / name
                with writing(str(path)), files.replace(path) as file:
                    file.write(text.encode(errors="replace"))
        except StorageError as error:  # The checkpoint is safe by now, so this is no reason to stop.
            notices.warn(str(error))


def _published_manifest(event: CheckpointEvent) -> Manifest | None:
    try:
        if event.folder.head().best == event.manifest.id:
            return event.manifest
        return event.folder.manifest("best")
    except (OSError, CheckpointError):
        return None
