"""Going back to an earlier checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

from sparseloom.checkpoint import attachments
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Head
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.checkpoint.row_files import read_verified
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, Uri


class RollbackResult(NamedTuple):
    manifest: Manifest
    """Of the checkpoint that is now the latest."""
    undone: list[str]
    """A description of each checkpoint that this rollback has left aside."""
    last_common_day: str
    """The last day that the run has kept as it was, or "" if there is none."""


def rollback(uri: Uri, then: Callable[[CheckpointDirectory, RollbackResult], None] | None = None) -> RollbackResult:
    """Make a checkpoint the latest and the best, once its files have passed their checksums.

    It is DIR@SELECTOR, or for DIR alone, the one that was published before. Nothing is deleted, so a rollback to one
    of those that it undoes takes it back. `then` is called while the folder is still locked.
    """
    pinned = CheckpointDirectory(uri)
    folder = CheckpointDirectory(pinned.path)
    if not folder.head().checkpoints:
        folder.manifest("latest")  # It says why there is none, before the lock makes a folder.
    with folder.locked():
        before = folder.head()
        manifest = folder.read(pinned.pin or _published_before(before, folder), _verified)
        after = before.rolled_back_to(manifest.id).publishing(manifest.id, before)
        folder.replace_head(after)

        undone = [after.describe(name) for name in sorted(after.undone - before.undone)]
        common = after.checkpoints.keys() - after.undone - before.undone
        last_common_day = max((after.checkpoints[name].day or "" for name in common), default="")
        result = RollbackResult(manifest, undone, last_common_day)
        if then:
            then(folder, result)
    return result


def _published_before(head: Head, folder: CheckpointDirectory) -> str:
    if head.published_before is None:
        kept = ", ".join(map(head.describe, head.checkpoints))
        raise InputError(
            f"{folder.path} keeps no model that was published before this one, and --keep says how many it keeps. Say "
            f"where to go back to, as {folder.path}@STEP, @DAY or @ID. Its checkpoints: {kept}."
        )
    return head.published_before


def _verified(manifest: Manifest, path: Location) -> Manifest:
    for link in read_chain(manifest, path):
        for part in link.manifest.parts:
            read_verified(link.folder, part)
    for shared in attachments.shared_files_of(manifest):
        shared.verify()
    return manifest
