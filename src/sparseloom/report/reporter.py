"""Keeps a run's report and its metrics up to date."""

import json
from contextlib import suppress

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import CheckpointError, StorageError, writing
from sparseloom.fs import files
from sparseloom.report.events import events
from sparseloom.report.page import HeadlineScores, Timing, render
from sparseloom.training.state import RunState


def publish(
    folder: CheckpointDirectory, latest: Manifest, record: RunState, judged: HeadlineScores | None, timing: Timing
) -> None:
    """The checkpoint is safe by now, so a report that can't be written is no reason to stop."""
    published = None
    with suppress(OSError, CheckpointError):
        published = latest if folder.head().best == latest.id else folder.manifest("best")
    texts = {
        "metrics.jsonl": "".join(json.dumps(each) + "\n" for each in events(record)),
        "report.html": render(folder.path.absolute().name, latest, published, record, judged, timing),
    }
    try:
        for name, text in texts.items():
            with writing(str(folder.path / name)), files.replace(folder.path / name) as file:
                file.write(text.encode(errors="replace"))
    except StorageError as error:
        notices.warn(str(error))
