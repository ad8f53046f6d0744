"""A folder of checkpoints: which one is current, and how a new one replaces it with no moment of danger."""

import re
import secrets
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from sparseloom.checkpoint import attachments
from sparseloom.checkpoint.damage import DAMAGED, damaged, reading
from sparseloom.checkpoint.head import NO_CHECKPOINTS, SELECTOR, Head, HeadEntry, Keep, number_of
from sparseloom.checkpoint.head_files import HeadFile, HeadWriter, Listing, RemoteHeadWriter, in_use
from sparseloom.checkpoint.lock import Lease, SystemLock
from sparseloom.checkpoint.manifest import CHECKPOINT_ID, Manifest
from sparseloom.errors import CheckpointError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

Result = TypeVar("Result")

KEEP = 2


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint being written. No reader sees it until it is published."""

    id: str
    path: Location


class Retention(NamedTuple):
    last: int | None = None
    """How many to keep. None is as many as were last asked for in this folder, or else `KEEP`."""
    best: str | int | None = None
    """The day or step of the checkpoint to publish. None publishes the new one, and "best" publishes nothing: the
    previous best stays, or the folder goes on without one."""
    others: Collection[str | int] = ()


def is_pending(path: Location) -> bool:
    """Whether this is the folder of a checkpoint that has been begun and not finished."""
    return bool(re.match(CHECKPOINT_ID, path.name)) and path.is_dir() and not (path / "manifest.json").exists()


class CheckpointDirectory:
    """The checkpoints in one place, local or remote. Any number may read it while one, who has locked it, writes."""

    def __init__(self, uri: files.Uri) -> None:
        """`uri` may be DIR@SELECTOR, which pins every read to that checkpoint."""
        self.path, self.pin = files.locate(uri), None
        if match := re.fullmatch(rf"(.+)@({SELECTOR})", self.path.name):
            with reading(self.path):
                if not self.path.exists() and Listing.of(self.path.parent / match[1]).heads:
                    self.path, self.pin = self.path.parent / match[1], match[2]
        self.scratch = self.path.absolute() / ".scratch"
        """For the holder of the lock to use as it likes."""
        self._checkpoints = self.path / "checkpoints"
        self._lock: SystemLock | Lease | None = None
        self._writer: HeadWriter | None = None

    # Reading

    def head(self) -> Head:
        while True:
            with reading(self.path):
                current = self._listing().current
                # The head is written before the first checkpoint is begun, so checkpoints without one are damage.
                if current is None and not self._on_disk():
                    return NO_CHECKPOINTS
            try:
                return Head.read(self.path / (current or HeadFile()).name)
            except CheckpointError:
                with reading(self.path):
                    if self._listing().current == current:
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

    def pinned_uri(self, selector: str) -> str:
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
            latest = self.pinned_uri("latest")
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
            if DAMAGED not in message or name not in head.checkpoints:
                raise
            for earlier in head.lineage(head.checkpoints[name].parent):
                if not any(base in message for base in head.with_bases([earlier])):
                    raise CheckpointError(
                        f"{message} The one before is {head.describe(earlier)}: to read it, give "
                        f"{self.pinned_uri(earlier)} as the folder; to go on from it, run: "
                        f"sparseloom rollback {self.pinned_uri(earlier)}"
                    ) from None
            raise

    def _listing(self) -> Listing:
        return self._writer.check() if self._writer else Listing.of(self.path)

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
        try:
            with writing(f"to {self.path}"):
                if not lock.acquire():
                    raise in_use(self.path)
                self._lock = lock
                self._writer = HeadWriter(self.path) if isinstance(lock, SystemLock) else RemoteHeadWriter(self.path)
                self.require_current(self._settled_head() if isinstance(lock, Lease) else self.head())
            yield
        finally:
            self._lock = self._writer = None
            lock.release()

    @contextmanager
    def begin_checkpoint(self) -> Iterator[PendingCheckpoint]:
        """Begin a checkpoint. Unless the block publishes it, it is removed."""
        with self.locked():
            head = self.head()
            name = f"{head.next_number:06d}-{secrets.token_hex(4)}"
            try:
                with writing(f"a checkpoint to {self.path}"):
                    self._sweep()
                    (self._checkpoints / name).mkdir(parents=True)
                    yield PendingCheckpoint(name, self._checkpoints / name)
            finally:
                with suppress(OSError, CheckpointError):  # The next save clears up.
                    self._sweep()

    def publish(self, draft: PendingCheckpoint, manifest: Manifest, retention: Retention) -> None:
        """Make the draft `latest`. If its parent is an older checkpoint, those in between count as undone."""
        data = attachments.write(manifest, draft.path).encode()
        with files.create(draft.path / "manifest.json") as file:
            file.write(data)
        for folder in (draft.path, self._checkpoints, self.path):
            files.sync_folder(folder)
        head = self.head()
        previous_best = head.best
        if manifest.parent in head.checkpoints:
            head = head.rolled_back_to(manifest.parent)
        base = manifest.base.id if manifest.base else None
        head = head.with_checkpoint(
            draft.id,
            HeadEntry(
                parent=head.latest, step=manifest.step, day=manifest.day, base=base, checksum=files.checksum(data)
            ),
        )
        if retention.best is None:
            best: str | None = draft.id
        elif retention.best == "best":
            best = previous_best
        elif (best := head.find(retention.best)) is None:
            raise damaged(self.path, f"has lost the checkpoint @{retention.best}")
        if retention.last is not None and manifest.run is None:  # A run says what was given by `remember_keep`.
            head = head.with_keep(retention.last)
        remembered = head.keep if isinstance(head.keep, int) else KEEP
        self.replace_head(head.pruned(best, retention.last or remembered, retention.others))

    def remember_keep(self, keep: Keep) -> None:
        """Store how many checkpoints the user has asked for, and delete none. The folder must be locked."""
        head = self.head()
        if head.keep != keep:
            self.replace_head(head.with_keep(keep))

    def replace_head(self, head: Head) -> None:
        assert self._writer, "The folder must be locked."
        with writing(f"to {self.path}"):
            self._writer.check()
            self._writer.write(head)
            self._writer.check()

    def remove_if_unused(self, keep_folder: bool) -> None:
        """Take away what locking and a failed first save have left, and nothing that anyone else has put here."""
        with suppress(OSError, CheckpointError):
            if self.head().latest or self._on_disk():
                return
            listing = Listing.of(self.path)
            for name in (*(head.name for head in listing.heads), *listing.claims, ".lock"):
                (self.path / name).unlink(missing_ok=True)
            for folder in [self._checkpoints] if keep_folder else [self._checkpoints, self.path]:
                if not files.children(folder):
                    files.remove_tree(folder)

    def _settled_head(self) -> Head:
        """Return a head that no late write can replace, by writing it anew if need be.

        That is needed in a new folder or term, and after a write that failed, since it may yet land.
        """
        assert self._writer, "The folder must be locked."
        settled = self._writer.is_settled()
        head = self.head()
        if not settled:
            self.replace_head(head)
        return head

    def require_current(self, head: Head, seen: str | None = None) -> None:
        """Refuse a head that is older than the checkpoints beside it, as when it was put back from an earlier copy.

        A writer that was killed leaves at most checkpoints with the head's next number, and the head's latest in place.
        `seen` is a checkpoint that the caller knows to have been the latest. The folder must be locked.
        """
        next_number = head.next_number
        with reading(self.path):
            on_disk = {path.name: path for path in self._on_disk()}
            newer = [name for name in on_disk if number_of(name) >= next_number and not is_pending(on_disk[name])]
        if not newer:
            return
        newest = max(newer, key=number_of)
        if number_of(newest) > next_number or seen in newer or head.latest not in (None, *on_disk):
            raise CheckpointError(
                f"The head of {self.path} is out of date: it leaves out checkpoint {newest}, which a save would "
                f"delete. Restore the head that lists it, or to go on without it, move {', '.join(sorted(newer))} "
                f"out of {self._checkpoints}."
            )

    def _sweep(self) -> None:
        """Remove what the head doesn't name: retired checkpoints, and drafts that failed or were killed."""
        assert self._writer, "The folder must be locked."
        head = self._settled_head()
        self.require_current(head)
        unwanted = [path for path in self._on_disk() if path.name not in head.checkpoints]
        self._writer.remove_superseded()  # It checks the term after that listing, so nothing in it is a later writer's.
        for path in unwanted:
            files.remove_tree(path)
