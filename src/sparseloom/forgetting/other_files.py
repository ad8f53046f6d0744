"""What a run's folder holds beside its checkpoints, as far as a person can be in it.

metrics.jsonl, settings.toml, trials.json and TensorBoard's events have only settings and sums over many people.
"""

import html
import json
import re

from sparseloom.checkpoint import history
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import reading, writing
from sparseloom.forgetting.people import People
from sparseloom.forgetting.run_values import without_sample_lists
from sparseloom.fs import files
from sparseloom.report import drift
from sparseloom.report.reporter import rewrite_report
from sparseloom.training.inputs import histories
from sparseloom.training.inputs.prepare import SPOOL
from sparseloom.training.state import RunState

_REPORT = "report.html"
_TAG = re.compile(r"<[^>]*>")
_ERASED_REASON = "The reason has been erased, as it quoted someone who is forgotten."


def remove_leftovers(folder: CheckpointDirectory) -> None:
    """Remove what a killed command has left: its copies of the data, and files that it was writing."""
    with writing(f"to {folder.path}"):
        copies = [folder.scratch, *(folder.path / name for name in (SPOOL, histories.TRAINING, histories.VALIDATION))]
        reports = [path for path in files.children(folder.path) if path.name.startswith(f".{_REPORT}.")]
        by_day = [*files.children(folder.path / history.FOLDER), *files.children(folder.path / drift.FOLDER)]
        unfinished = [path for path in by_day if path.name.endswith(".part")]
        for path in (*copies, *reports, *unfinished):
            files.erase(path)


def erase_sample_lists(folder: CheckpointDirectory) -> None:
    """Take the users' items out of the pages that hold a daily run's older days."""
    for name, page in history.all_pages(folder.path):
        erased = without_sample_lists(page)
        if erased != page:
            history.write_page(folder.path, name, erased)


def erase_reasons(folder: CheckpointDirectory, people: People) -> None:
    """Take the reason out of a refused day's drift file, if it quotes one of them."""
    with writing(f"to {folder.path}"):
        for path in files.children(folder.path / drift.FOLDER):
            try:
                content = json.loads(path.read_bytes())
                reason = content["reason"]
            except (ValueError, LookupError, TypeError, IsADirectoryError):  # Someone else has put it there.
                continue
            if reason and people.are_quoted_in(str(reason)):
                content["reason"] = _ERASED_REASON
                with files.replace(path) as file:
                    file.write(json.dumps(content, indent=1).encode() + b"\n")


def renew_report(folder: CheckpointDirectory, people: People) -> None:
    """Write the report afresh if it is of a checkpoint that has been rewritten, or if a warning quotes one of them."""
    path = folder.path / _REPORT
    with reading(str(path)):
        if not path.is_file():
            return
        text = html.unescape(_TAG.sub("\n", path.read_bytes().decode(errors="replace")))

    head = folder.head()
    is_outdated = any(name in text for entry in head.checkpoints.values() for name in entry.former_ids)
    if not (is_outdated or people.are_quoted_in(text)):
        return

    with writing(f"to {folder.path}"):
        path.unlink()  # First, as a report that can't be written is only a warning.
    newest = head.latest or head.best
    manifest = folder.manifest(newest) if newest else None
    if manifest is not None and manifest.run is not None:
        rewrite_report(RunState.of(manifest, folder.path), folder, manifest)
