"""Going back to an earlier checkpoint."""

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.checkpoint.row_files import read_verified
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, Uri


def rollback(uri: Uri) -> tuple[Manifest, list[str]]:
    """Make the checkpoint DIR@SELECTOR the latest and the best, once its files have passed their checksums.

    Returns it and those that it undoes. Nothing is deleted, so a rollback to one of those takes it back.
    """
    pinned = CheckpointDirectory(uri)
    if pinned.pin is None:
        head = pinned.head()
        kept = ", ".join(map(head.describe, head.checkpoints)) or "none"
        raise InputError(f"Say where to go back to, as {pinned.path}@STEP, @DAY or @ID. Its checkpoints: {kept}.")
    folder = CheckpointDirectory(pinned.path)
    with folder.locked():
        manifest, before = pinned.read(pinned.pin, _verified), folder.head()
        folder.replace_head(after := before.rolled_back_to(manifest.id))
    undone = sorted(after.undone - before.undone)
    return manifest, list(map(after.describe, undone))


def _verified(manifest: Manifest, path: Location) -> Manifest:
    for link, folder in read_chain(manifest, path):
        for part in link.parts:
            read_verified(folder, part)
    return manifest
