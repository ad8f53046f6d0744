"""Putting one folder's run in the place of another's, while that is being read."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from sparseloom.checkpoint.directory import CheckpointDirectory, Retention
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.fs import files
from sparseloom.fs.files import Location

_COPIED_AT_ONCE = 1 << 20


def replace_run(folder: CheckpointDirectory, source: CheckpointDirectory) -> None:
    """Give a folder the source's published checkpoint and then its latest, in place of all that it has.

    At every moment the folder holds one run or the other. The source's checkpoints mustn't be increments.
    """
    head = source.head()
    with folder.locked():
        best = source.read("best", partial(_append, folder, Retention(last=1)))
        if head.latest != head.best:
            source.read("latest", partial(_append, folder, Retention(last=2, best=best)))


def _append(folder: CheckpointDirectory, retention: Retention, manifest: Manifest, path: Location) -> str:
    """Save a copy of a checkpoint, and return the copy's id."""
    assert manifest.base is None
    with folder.begin_checkpoint() as pending:
        for part in manifest.parts:
            copy_file(path / part.name, pending.path / part.name)
        folder.publish(pending, manifest.model_copy(update={"id": pending.id, "parent": None}), retention)
    return pending.id


def copy_file(source: Location, target: Location) -> None:
    """Copy a file that never changes. On a disk that has hard links, one will do."""
    if isinstance(source, Path) and isinstance(target, Path):
        with suppress(OSError):
            os.link(source, target)
            return
    with files.open_input(source) as original, files.create(target) as copy:
        shutil.copyfileobj(original, copy, _COPIED_AT_ONCE)
