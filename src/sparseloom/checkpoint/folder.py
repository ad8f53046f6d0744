"""A folder of checkpoints: which one is current, and how a new one replaces it with no moment of danger."""

import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import filelock

from sparseloom.checkpoint import files
from sparseloom.checkpoint.manifest import CHECKPOINT_ID, FORMAT_VERSION, Head, Kept, Manifest, damaged
from sparseloom.errors import CheckpointError, writing

Result = TypeVar("Result")

_NO_CHECKPOINTS = Head(format_version=FORMAT_VERSION, latest=None, best=None, checkpoints={})


@dataclass(frozen=True)
class Draft:
    """A checkpoint being written. No reader sees it until it is published."""

    id: str
    path: Path


def is_draft(path: Path) -> bool:
    """Whether this is the folder of a checkpoint that has been begun and not finished."""
    return bool(re.match(CHECKPOINT_ID, path.name)) and path.is_dir() and not (path / "manifest.json").exists()


class Folder:
    def __init__(self, uri: files.Uri) -> None:
        self.path = files.local_path(uri)
        self.scratch = self.path.absolute() / ".scratch"
        """For the holder of the lock to use as it likes."""
        self._head_path = self.path / "head.json"
        self._checkpoints = self.path / "checkpoints"
        self._lock: filelock.BaseFileLock | None = None

    def head(self) -> Head:
        # The head is written before the first checkpoint is begun, so checkpoints without one are damage.
        return Head.read(self._head_path) if self._on_disk() or self._head_path.is_file() else _NO_CHECKPOINTS

    def read(self, which: Literal["latest", "best"], reader: Callable[[Manifest, Path], Result]) -> Result:
        """Call `reader` with a checkpoint's manifest and folder; and again if a running job retires it meanwhile."""
        while True:
            head = self.head()
            name = head.latest if which == "latest" else head.best
            if name is None:
                cause = "holds no checkpoint" if self.path.exists() else "doesn't exist"
                raise CheckpointError(f"{self.path} {cause}. Give the folder that was trained or saved to.")
            path = self._checkpoints / name
            try:
                return reader(Manifest.read(path / "manifest.json", head.checkpoints[name].checksum), path)
            except CheckpointError:
                if name in self.head().checkpoints:
                    raise

    def manifest(self, which: Literal["latest", "best"]) -> Manifest:
        return self.read(which, lambda manifest, _: manifest)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The lock can be nested, and it ends with the process however that ends."""
        if self.path.exists() and not self.path.is_dir():
            raise CheckpointError(f"{self.path} is a file. Checkpoints need a folder.")
        with writing(f"to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._lock = self._lock or filelock.FileLock(self.path / ".lock")
            with suppress(filelock.Timeout):
                lock.acquire(blocking=False)
        if not lock.is_locked:
            raise CheckpointError(f"{self.path} is in use by another run. Wait for it, or choose another folder.")
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def draft(self, expected_latest: str | None) -> Iterator[Draft]:
        """Begin a checkpoint. A writer that last saw `expected_latest` here is refused if another has saved since."""
        with self.locked():
            head = self.head()
            if head.latest and expected_latest not in (None, head.latest):
                raise CheckpointError(
                    f"Another writer has saved checkpoint {head.latest} to {self.path} since this one saw "
                    f"{expected_latest}. Restore it first, or save to another folder."
                )
            number = int(head.latest.split("-")[0]) + 1 if head.latest else 1
            name = f"{number:06d}-{secrets.token_hex(4)}"
            self._sweep()
            try:
                with writing(f"a checkpoint to {self.path}"):
                    if head.latest is None:
                        self._write_head(head)
                    (self._checkpoints / name).mkdir(parents=True)
                    yield Draft(name, self._checkpoints / name)
            finally:
                self._sweep()

    def publish(self, draft: Draft, manifest: Manifest, best_step: int | None, keep_steps: Collection[int]) -> None:
        """Make the draft `latest`, and the newest checkpoint of `best_step` (by default, the draft) `best`."""
        data = manifest.encode()
        with files.create(draft.path / "manifest.json") as file:
            file.write(data)
        for folder in (draft.path, self._checkpoints, self.path):
            files.sync_folder(folder)
        known = self.head().checkpoints | {draft.id: Kept(step=manifest.step, checksum=files.checksum(data))}
        by_step = {kept.step: name for name, kept in known.items()}
        best = draft.id if best_step is None else by_step.get(best_step)
        if best is None:
            raise damaged(self._head_path, f"has lost the checkpoint of step {best_step}")
        keep = {draft.id, best, *(by_step.get(step) for step in keep_steps)}
        checkpoints = {name: kept for name, kept in known.items() if name in keep}
        self._write_head(Head(format_version=FORMAT_VERSION, latest=draft.id, best=best, checkpoints=checkpoints))

    def _write_head(self, head: Head) -> None:
        with files.replace(self._head_path) as file:
            file.write(head.encode())

    def _on_disk(self) -> list[Path]:
        found = self._checkpoints.iterdir() if self._checkpoints.is_dir() else ()
        return [path for path in found if re.match(CHECKPOINT_ID, path.name)]

    def _sweep(self) -> None:
        """Remove what the head doesn't name: retired checkpoints, and drafts that failed or were killed."""
        kept = self.head().checkpoints
        for path in self._on_disk():
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)
