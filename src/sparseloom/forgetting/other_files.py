"""What a run's folder holds beside its checkpoints, as far as a person can be in it.

metrics.jsonl, settings.toml, trials.json and TensorBoard's events have only settings and sums over many people.
"""

import html
import re

import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.checkpoint import history
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.errors import reading, writing
from sparseloom.forgetting.people import People
from sparseloom.forgetting.run_values import without_sample_lists
from sparseloom.fs import files
from sparseloom.report.reporter import rewrite_report
from sparseloom.training import histories
from sparseloom.training.prepare import SPOOL
from sparseloom.training.state import RunState

_REPORT = "report.html"
_QUOTED = re.compile(r'(?="([^"\n]+)")')


def remove_leftovers(folder: CheckpointDirectory) -> None:
    """Remove what a killed command has left: its copies of the data, and files that it was writing."""
    with writing(f"to {folder.path}"):
        copies = [folder.scratch, *(folder.path / name for name in (SPOOL, histories.TRAINING, histories.VALIDATION))]
        reports = [path for path in files.children(folder.path) if path.name.startswith(f".{_REPORT}.")]
        pages = [path for path in files.children(folder.path / history.FOLDER) if path.name.endswith(".part")]
        for path in (*copies, *reports, *pages):
            files.erase(path)


def erase_sample_lists(folder: CheckpointDirectory) -> None:
    """Take the users' items out of the pages that hold a daily run's older days."""
    for number, page in history.all_pages(folder.path):
        erased = without_sample_lists(page)
        if erased != page:
            history.write_page(folder.path, number, erased)


def renew_report(folder: CheckpointDirectory, people: People) -> None:
    """Write the report afresh if it is of a checkpoint that has been rewritten, or if a warning quotes one of them."""
    path = folder.path / _REPORT
    with reading(str(path)):
        if not path.is_file():
            return
        text = html.unescape(path.read_bytes().decode(errors="replace"))

    head = folder.head()
    is_outdated = any(name in text for entry in head.checkpoints.values() for name in entry.former_ids)
    quoted = pa.array(_QUOTED.findall(text), pa.large_string())
    if not (is_outdated or pc.any(pc.is_in(quoted, as_large_text(people.names))).as_py()):
        return

    with writing(f"to {folder.path}"):
        path.unlink()  # First, as a report that can't be written is only a warning.
    newest = head.latest or head.best
    manifest = folder.manifest(newest) if newest else None
    if manifest is not None and manifest.run is not None:
        rewrite_report(RunState.of(manifest, folder.path), folder, manifest)
