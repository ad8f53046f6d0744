"""Going back to an earlier checkpoint."""

from typing import NamedTuple

from sparseloom.checkpoint import attachments
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.checkpoint.row_files import read_verified
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, Uri


class RollbackResult(NamedTuple):
    manifest: Manifest
    """Of the checkpoint that is now the latest."""
    undone: list[str]
    """A description of each checkpoint that this rollback has left aside."""


def rollback(uri: Uri) -> RollbackResult:
    """Make the checkpoint DIR@SELECTOR the latest and the best, once its files have passed their checksums.

    Nothing is deleted, so a rollback to one of those that it undoes takes it back.
    """
    pinned = CheckpointDirectory(uri)
    if pinned.pin is None:
        head = pinned.head()
        kept = ", ".join(map(head.describe, head.checkpoints)) or "none"
        raise InputError(f"Say where to go back to, as {pinned.path}@STEP, @DAY or @ID. Its checkpoints: {kept}.")

    folder = CheckpointDirectory(pinned.path)
    with folder.locked():
        manifest = pinned.read(pinned.pin, _verified)
        before = folder.head()
        after = before.rolled_back_to(manifest.id)
        folder.replace_head(after)
    return RollbackResult(manifest, [after.describe(name) for name in sorted(after.undone - before.undone)])


def _verified(manifest: Manifest, path: Location) -> Manifest:
    for link in read_chain(manifest, path):
        for part in link.manifest.parts:
            read_verified(link.folder, part)
    for shared in attachments.shared_files_of(manifest):
        shared.verify()
    return manifest
