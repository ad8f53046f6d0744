"""A model's checkpoint, between when it is chosen and when its rows are first needed."""

import os
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from sparseloom.checkpoint import attachments
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head_files import HeadFile
from sparseloom.checkpoint.manifest import Manifest, read_chain
from sparseloom.checkpoint.row_files import check_size
from sparseloom.errors import CheckpointError, writing
from sparseloom.fs.files import Location
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend

_MOST_OPEN_FILES = 256
_COPIED_AT_ONCE = 1 << 20


class HeldCheckpoint:
    """A folder's best checkpoint, or the one that it pins.

    Training may go on and delete it, or the user the whole folder. So on a disk its files are held open until
    `release`, which keeps their bytes.
    """

    def __init__(self, folder: CheckpointDirectory) -> None:
        self.folder = CheckpointDirectory(folder.path.absolute())
        self._files: dict[Path, BinaryIO] = {}
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)
        self.manifest = folder.read("best", self._hold)

    def _hold(self, manifest: Manifest, path: Location) -> Manifest:
        chain = read_chain(manifest, path)
        self.size = sum(link.manifest.size for link in chain)
        """The bytes of its rows, with those of the checkpoints that it rests on."""
        for link in chain:
            for part in link.manifest.parts:
                check_size(link.folder, part)
        if isinstance(path, Path):
            for shared in attachments.shared_files_of(manifest):
                shared.open()

        self.release()
        self._head = self.folder.head()
        if isinstance(path, Path) and sum(len(link.manifest.parts) + 1 for link in chain) <= _MOST_OPEN_FILES:
            try:
                for file in [file for link in chain for file in Path(str(link.folder)).iterdir()]:
                    self._files[file.relative_to(path.parent.parent)] = self._closing.enter_context(file.open("rb"))
            except OSError:  # It may have been retired just now, which loading will say.
                self.release()
        return manifest

    @property
    def is_in_folder(self) -> bool:
        """Whether the folder still has it."""
        try:
            return self.manifest.id in self.folder.head().checkpoints
        except CheckpointError:
            return False

    @property
    def is_held(self) -> bool:
        """Whether its files are open, so that it outlives its folder."""
        return bool(self._files)

    def restore_from_folder(self, backend: Backend) -> bool:
        """Give a backend its rows. Return False if the folder no longer has it, or loses it during the reading."""
        if not self.is_in_folder:
            return False
        try:
            checkpointing.restore(backend, self.folder, self.manifest.id)
        except CheckpointError:
            if self.is_in_folder:
                raise
            return False
        return True

    def restore(self, backend: Backend, scratch: Location) -> None:
        """Give a backend its rows: from its folder, or else from a copy that is made at `scratch` and left there."""
        if self.restore_from_folder(backend):
            return
        if not scratch.exists():
            if not self.is_held:
                raise CheckpointError(
                    f"{self.folder.path} no longer has checkpoint {self.manifest.id}, which this model had yet to "
                    "load. Load the run again. To have a model read its rows at once, use its `store`."
                )
            assert isinstance(scratch, Path)
            with writing(f"a temporary copy of the model to {scratch}"):
                self._copy_to(scratch)
        checkpointing.restore(backend, CheckpointDirectory(scratch), self.manifest.id)

    def release(self) -> None:
        """Close the files."""
        self._files = {}
        self._closing.close()

    def _copy_to(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / HeadFile().name).write_bytes(self._head.encode())
        for name, file in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as copy:
                offset = 0
                while block := os.pread(file.fileno(), _COPIED_AT_ONCE, offset):  # Forks share its position.
                    offset += copy.write(block)
