"""A folder of checkpoints: which one is current, and how a new one replaces it with no moment of danger."""

import re
import secrets
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar

from sparseloom.checkpoint import attachments, files
from sparseloom.checkpoint.files import Location
from sparseloom.checkpoint.head import NO_CHECKPOINTS, SELECTOR, Head, Kept
from sparseloom.checkpoint.lock import Lease, SystemLock
from sparseloom.checkpoint.manifest import CHECKPOINT_ID, DAMAGED, Manifest, damaged, reading
from sparseloom.errors import CheckpointError, writing

Result = TypeVar("Result")

KEEP = 2


@dataclass(frozen=True)
class Draft:
    """A checkpoint being written. No reader sees it until it is published."""

    id: str
    path: Location


class Retention(NamedTuple):
    last: int = KEEP
    best: str | int | None = None
    """The day or step of the checkpoint to publish. None publishes the new one, and "best" publishes nothing: the
    previous best stays, or the folder goes on without one."""
    others: Collection[str | int] = ()


def is_draft(path: Location) -> bool:
    """Whether this is the folder of a checkpoint that has been begun and not finished."""
    return bool(re.match(CHECKPOINT_ID, path.name)) and path.is_dir() and not (path / "manifest.json").exists()


class Folder:
    """A remote folder's lock can be taken from a writer that is only slow. So each writer there begins a term, with a
    head file of its own, and readers go by the highest term: a late write by an earlier writer changes nothing."""

    def __init__(self, uri: files.Uri) -> None:
        """`uri` may be DIR@SELECTOR, which pins every read to that checkpoint."""
        self.path, self.pin = files.locate(uri), None
        if match := re.fullmatch(rf"(.+)@({SELECTOR})", self.path.name):
            with reading(self.path):
                if not self.path.exists() and Folder(self.path.parent / match[1])._terms():
                    self.path, self.pin = self.path.parent / match[1], match[2]
        self.scratch = self.path.absolute() / ".scratch"
        """For the holder of the lock to use as it likes."""
        self._checkpoints = self.path / "checkpoints"
        self._lock: SystemLock | Lease | None = None
        self._term = 0

    # Reading

    def head(self) -> Head:
        while True:
            with reading(self.path):
                term = max(self._terms(), default=None)
                # The head is written before the first checkpoint is begun, so checkpoints without one are damage.
                if term is None and not self._on_disk():
                    return NO_CHECKPOINTS
            try:
                return Head.read(self._head_path(term or 0))
            except CheckpointError:
                if max(self._terms(), default=None) == term:
                    raise

    def read(self, which: str | int, reader: Callable[[Manifest, Location], Result]) -> Result:
        """Call `reader` with a checkpoint's manifest and folder; and again if a running job retires it meanwhile."""
        while True:
            head = self.head()
            name = self._find(head, self.pin or which)
            path = self._checkpoints / name
            try:
                with self.advising(name):
                    manifest = Manifest.read(path / "manifest.json", head.checkpoints[name].checksum)
                    return reader(attachments.read(manifest, path), path)
            except CheckpointError:
                if name in self.head().checkpoints:
                    raise

    def manifest(self, which: str | int) -> Manifest:
        return self.read(which, lambda manifest, _: manifest)

    def naming(self, selector: str) -> str:
        """DIR@SELECTOR, for a command line."""
        folder = self.path if self.path.name not in ("", "..") else self.path.resolve()
        return shlex.quote(str(folder.parent / f"{folder.name}@{selector}"))

    def _find(self, head: Head, selector: str | int) -> str:
        if head.latest is None:
            if (self.path / "_checkpoint").is_file():
                raise CheckpointError(f"{self.path} has a folder for each day, as TensorNet saves. Give one of those.")
            cause = "holds no checkpoint" if self.path.exists() else "doesn't exist"
            raise CheckpointError(f"{self.path} {cause}. Give the folder that was trained or saved to.")
        if selector == "best" and head.best is None:
            latest = self.naming("latest")
            raise CheckpointError(
                f"{self.path} has no published model, as none of its checkpoints has passed the run's checks. "
                f"To use the latest anyway, give {latest} as the folder; to publish it, run: "
                f"sparseloom rollback {latest}"
            )
        if (name := head.find(selector)) is None:
            kept = ", ".join(map(head.describe, list(head.checkpoints)[-12:]))
            raise CheckpointError(f"{self.path} has no checkpoint for @{selector}. It keeps {kept}.")
        return name

    @contextmanager
    def advising(self, name: str) -> Iterator[None]:
        """If the checkpoint is found damaged, say how to use the last one before it that doesn't need that file."""
        try:
            yield
        except CheckpointError as error:
            head, message = self.head(), str(error)
            earlier = (
                takewhile(name.__ne__, head.checkpoints) if DAMAGED in message and name in head.checkpoints else ()
            )
            for each in reversed(list(earlier)):
                if each not in head.undone and not any(base in message for base in head.with_bases([each])):
                    raise CheckpointError(
                        f"{message} The one before is {head.describe(each)}: to read it, give {self.naming(each)} as "
                        f"the folder; to go on from it, run: sparseloom rollback {self.naming(each)}"
                    ) from None
            raise

    def _head_path(self, term: int) -> Location:
        return self.path / (f"head.{term}.json" if term else "head.json")

    def _terms(self) -> list[int]:
        found = (re.fullmatch(r"head(?:\.([1-9]\d*))?\.json", path.name) for path in files.children(self.path))
        return [int(match[1] or 0) for match in found if match]

    def _on_disk(self) -> list[Location]:
        return [path for path in files.children(self._checkpoints) if re.match(CHECKPOINT_ID, path.name)]

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The lock can be nested."""
        if self._lock is not None:
            yield
            return
        if self.pin:
            raise CheckpointError(f"{self.path}@{self.pin} names one checkpoint. To write, give the folder alone.")
        with writing(f"to {self.path}"):
            if self.path.is_file():
                raise CheckpointError(f"{self.path} is a file. Checkpoints need a folder.")
            self.path.mkdir(parents=True, exist_ok=True)
            path = self.path / ".lock"
            lock = SystemLock(path) if isinstance(path, Path) else Lease(path)
            if not lock.acquire():
                raise CheckpointError(f"{self.path} is in use by another run. Wait for it, or choose another folder.")
        self._lock = lock
        try:
            with writing(f"to {self.path}"):
                self._term = max(self._terms(), default=0)
                if isinstance(lock, Lease):
                    head, self._term = self.head(), self._term + 1
                    self._write_head(head)
            yield
        finally:
            self._lock = None
            lock.release()

    @contextmanager
    def draft(self, expected_latest: str | None = None) -> Iterator[Draft]:
        """Begin a checkpoint. A writer that last saw `expected_latest` here is refused if another has saved since."""
        with self.locked():
            head = self.head()
            if head.latest and expected_latest not in (None, head.latest):
                raise CheckpointError(
                    f"Another writer has saved checkpoint {head.latest} to {self.path} since this one saw "
                    f"{expected_latest}. Restore it first, or save to another folder."
                )
            name = f"{head.next_number:06d}-{secrets.token_hex(4)}"
            try:
                with writing(f"a checkpoint to {self.path}"):
                    self._sweep()
                    if head.latest is None:
                        self._write_head(head)
                    (self._checkpoints / name).mkdir(parents=True)
                    yield Draft(name, self._checkpoints / name)
            finally:
                with suppress(OSError, CheckpointError):  # The next save clears up.
                    self._sweep()

    def publish(self, draft: Draft, manifest: Manifest, retention: Retention) -> None:
        """Make the draft `latest`. If its parent is an older checkpoint, those in between count as undone."""
        data = attachments.write(manifest, draft.path).encode()
        with files.create(draft.path / "manifest.json") as file:
            file.write(data)
        for folder in (draft.path, self._checkpoints, self.path):
            files.sync_folder(folder)
        head = self.head()
        previous_best = head.best
        if manifest.parent in head.checkpoints:
            head = head.back_to(manifest.parent)
        base = manifest.base.id if manifest.base else None
        head = head.adding(
            draft.id,
            Kept(parent=head.latest, step=manifest.step, day=manifest.day, base=base, checksum=files.checksum(data)),
        )
        if retention.best is None:
            best: str | None = draft.id
        elif retention.best == "best":
            best = previous_best
        elif (best := head.find(retention.best)) is None:
            raise damaged(self._head_path(self._term), f"has lost the checkpoint @{retention.best}")
        self.replace_head(head.retaining(best, retention.last, retention.others))

    def replace_head(self, head: Head) -> None:
        self._check_lock()
        self._write_head(head)
        self._check_lock()

    def _check_lock(self) -> None:
        if self._lock is None or not self._lock.is_held() or max(self._terms(), default=0) != self._term:
            raise CheckpointError(f"Another writer has taken over {self.path}, so this one has stopped.")

    def _write_head(self, head: Head) -> None:
        with files.replace(self._head_path(self._term)) as file:
            file.write(head.encode())

    def _sweep(self) -> None:
        """Remove what the head doesn't name: retired checkpoints, and drafts that failed or were killed."""
        kept = self.head().checkpoints
        unwanted = [path for path in self._on_disk() if path.name not in kept]
        self._check_lock()  # After the listing, so nothing in it can be a later writer's.
        for path in unwanted:
            files.remove_tree(path)
        for term in self._terms():
            if term < self._term:
                self._head_path(term).unlink(missing_ok=True)
