"""A folder of checkpoints: which one is current, and how a new one replaces it with no moment of danger.

    run/
      .lock
      head.json                  lists the checkpoints; on a file server, head.TERM.NUMBER.json
      checkpoints/
        000002-9c41d2e0/         manifest.json, rows-00000-of-00001.arrow, and any attachments
        000003-51aa07bc/
      attachments/               the files that checkpoints share

A save locks the folder, writes the rows and then the manifest into a new subfolder, replaces the head, and only then
removes what the new head leaves out. Wherever it is killed, the head names whole checkpoints alone.
"""

import re
import secrets
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from sparseloom.checkpoint import attachments, shared_files
from sparseloom.checkpoint.damage import DAMAGED, damaged, reading
from sparseloom.checkpoint.head import NO_CHECKPOINTS, SELECTOR, Head, HeadEntry, Keep, Successor, number_of
from sparseloom.checkpoint.head_files import HeadFile, HeadWriter, Listing, RemoteHeadWriter, in_use
from sparseloom.checkpoint.lock import Lease, SystemLock
from sparseloom.checkpoint.manifest import CHECKPOINT_ID, MANIFEST_FILE, Manifest
from sparseloom.errors import CheckpointError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

Result = TypeVar("Result")

KEEP = 2
"""How many checkpoints a folder keeps, unless it has been told otherwise."""

_LOCK_FILE = ".lock"
_MAX_CHECKPOINTS_LISTED = 12


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint being written. No reader sees it until it is published."""

    id: str
    path: Location


class Retention(NamedTuple):
    """Which checkpoints a save leaves in the folder, and which of them it publishes."""

    last: int | None = None
    """How many to keep. None is as many as were last asked for in this folder, or else `KEEP`."""
    best: str | int | None = None
    """The day or step of the checkpoint to publish. None publishes the new one, and "best" publishes nothing: the
    previous best stays, or the folder goes on without one."""
    others: Collection[str | int] = ()
    """The days or steps of further checkpoints to keep."""


def is_pending(path: Location) -> bool:
    """Return whether this is the folder of a checkpoint that has been begun and not finished."""
    return bool(re.match(CHECKPOINT_ID, path.name)) and path.is_dir() and not (path / MANIFEST_FILE).exists()


class CheckpointDirectory:
    """The checkpoints in one place, local or remote. Any number may read it while one, who has locked it, writes.

    Args:
        uri: The folder; or DIR@SELECTOR, which pins every read to that checkpoint.

    Example:
        ```python
        folder = CheckpointDirectory("runs/first")
        with folder.begin_checkpoint() as pending:
            manifest = write_rows_into(pending.path)
            folder.publish(pending, manifest, Retention())
        assert folder.manifest("latest").id == pending.id
        ```
    """

    def __init__(self, uri: files.Uri) -> None:
        self.path, self.pin = _split_pin(files.locate(uri))
        self.scratch = self.path.absolute() / ".scratch"
        """For the holder of the lock to use as it likes."""
        self._checkpoints = self.path / "checkpoints"
        self._lock: SystemLock | Lease | None = None
        self._writer: HeadWriter | None = None

    # Reading

    def head(self) -> Head:
        """Read the list of checkpoints as it is now; and again if a writer supersedes its file meanwhile."""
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

    def read(self, selector: str | int, reader: Callable[[Manifest, Location], Result]) -> Result:
        """Call `reader` with a checkpoint's manifest and folder; and again if a running job retires it meanwhile.

        `selector` is "latest", "best", a step, a day or an id. The folder's pin takes its place.
        """
        while True:
            head = self.head()
            name = self._find(head, self.pin or selector)
            path = self._checkpoints / name
            try:
                with self.suggesting_earlier(name):
                    manifest = Manifest.read(path / MANIFEST_FILE, head.checkpoints[name].checksum)
                    return reader(attachments.read(manifest, path), path)
            except CheckpointError:
                if name in self.head().checkpoints:
                    raise

    def manifest(self, selector: str | int) -> Manifest:
        """Return the manifest of the checkpoint that `read` would choose."""
        return self.read(selector, lambda manifest, _: manifest)

    def has_been_written_to(self) -> bool:
        """Return whether any writer has begun here, even one that was killed before its first checkpoint."""
        with reading(self.path):
            return bool(self._listing().heads) or (self.path / _LOCK_FILE).is_file()

    def pinned_uri(self, selector: str) -> str:
        """Return DIR@SELECTOR, quoted for a command line."""
        has_name = self.path.name not in ("", "..")
        folder = self.path if has_name else self.path.resolve()
        return shlex.quote(str(folder.parent / f"{folder.name}@{selector}"))

    @contextmanager
    def suggesting_earlier(self, name: str) -> Iterator[None]:
        """If the checkpoint is found damaged, say how to use the last one before it that doesn't need that file."""
        try:
            yield
        except CheckpointError as error:
            head = self.head()
            message = str(error)
            if DAMAGED not in message or name not in head.checkpoints:
                raise
            for earlier in head.lineage(head.checkpoints[name].parent):
                needs_damaged_file = any(base in message for base in head.with_bases([earlier]))
                if not needs_damaged_file:
                    uri = self.pinned_uri(earlier)
                    raise CheckpointError(
                        f"{message} The one before is {head.describe(earlier)}: to read it, give {uri} as the folder; "
                        f"to go on from it, run: sparseloom rollback {uri}"
                    ) from None
            raise

    def _refuse_tensornet_folder(self) -> None:
        """Say what to do with a folder that TensorNet has saved to, or that `sparseloom.tensornet` has."""
        has_days = (self.path / "_checkpoint").is_file()
        folders = [self.path, *files.children(self.path)] if has_days else [self.path]
        if any((folder / "sparse_table").is_dir() for folder in folders):
            raise CheckpointError(
                f"{self.path} is in TensorNet's format. Convert it first: "
                f"sparseloom tensornet import {self.path} --out NEW"
            )
        if has_days:
            raise CheckpointError(
                f"{self.path} has a folder for each day, as TensorNet saves. Give one of those. If TensorNet itself "
                "wrote them, run sparseloom tensornet import first."
            )

    def _find(self, head: Head, selector: str | int) -> str:
        """Return the id of the checkpoint that a selector names, or say why there is none."""
        if not head.checkpoints:
            self._refuse_tensornet_folder()
            cause = "holds no checkpoint" if self.path.exists() else "doesn't exist"
            raise CheckpointError(f"{self.path} {cause}. Give the folder that was trained or saved to.")
        if selector == "best" and head.best is None:
            latest = self.pinned_uri("latest")
            raise CheckpointError(
                f"{self.path} has no published model, as none of its checkpoints has passed the run's checks. "
                f"To use the latest anyway, give {latest} as the folder; to publish it, run: "
                f"sparseloom rollback {latest}"
            )
        name = head.find(selector)
        if name is None:
            newest = list(head.checkpoints)[-_MAX_CHECKPOINTS_LISTED:]
            kept = ", ".join(map(head.describe, newest))
            raise CheckpointError(f"{self.path} has no checkpoint for @{selector}. It keeps {kept}.")
        return name

    def _listing(self) -> Listing:
        """List the heads and claims. For a writer, that also checks that no other has taken over."""
        return self._writer.check() if self._writer else Listing.of(self.path)

    def _on_disk(self) -> list[Location]:
        """Return the checkpoints' folders, whether or not the head names them."""
        return [path for path in files.children(self._checkpoints) if re.match(CHECKPOINT_ID, path.name)]

    # Writing

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer during the block, making the folder if need be. The lock can be nested."""
        if self._lock is not None:
            yield
            return
        if self.pin:
            raise CheckpointError(f"{self.path}@{self.pin} names one checkpoint. To write, give the folder alone.")

        with writing(f"to {self.path}"):
            if self.path.is_file():
                raise CheckpointError(f"{self.path} is a file. Checkpoints need a folder.")
            self.path.mkdir(parents=True, exist_ok=True)
            lock_path = self.path / _LOCK_FILE
            lock = SystemLock(lock_path) if isinstance(lock_path, Path) else Lease(lock_path)
        try:
            with writing(f"to {self.path}"):
                self._become_writer(lock)
            yield
        finally:
            self._lock = None
            self._writer = None
            lock.release()

    @contextmanager
    def begin_checkpoint(self) -> Iterator[PendingCheckpoint]:
        """Make the folder of a new checkpoint. Unless the block publishes it, it is removed."""
        with self.locked():
            name = f"{self.head().next_number:06d}-{secrets.token_hex(4)}"
            pending = PendingCheckpoint(name, self._checkpoints / name)
            try:
                with writing(f"a checkpoint to {self.path}"):
                    self._sweep()
                    pending.path.mkdir(parents=True)
                    yield pending
            finally:
                with suppress(OSError, CheckpointError):  # The next save clears up.
                    self._sweep()

    def publish(self, pending: PendingCheckpoint, manifest: Manifest, retention: Retention) -> None:
        """Write a checkpoint's manifest, and make it `latest`. Its rows must have been written.

        If its parent is an older checkpoint, those in between count as undone. During a backfill, the best stays as it
        is until a checkpoint ends the backfill's last day.
        """
        head = self.head()
        detached, shared_names = attachments.write(manifest, pending.path, head.files)
        checksum = self._write_manifest(pending, detached)

        before = head
        previous_best = head.best
        backfill = head.backfill
        if backfill and manifest.day and manifest.day >= backfill.last_day:
            backfill = None
        if manifest.parent in head.checkpoints:
            head = head.rolled_back_to(manifest.parent)
        entry = HeadEntry(
            parent=head.latest,
            step=manifest.step,
            day=manifest.day,
            base=manifest.base.id if manifest.base else None,
            checksum=checksum,
            files=tuple(shared_names),
            published=0,
        )
        head = head.with_checkpoint(pending.id, entry).with_backfill(backfill)

        if backfill or retention.best == "best":
            best = previous_best
        elif retention.best is None:
            best = pending.id
        else:
            best = head.find(retention.best)
            if best is None:
                raise damaged(self.path, f"has lost the checkpoint @{retention.best}")

        # A run's number may be a default, so a run reports what was given through `remember_keep`.
        if retention.last is not None and manifest.run is None:
            head = head.with_keep(retention.last)
        remembered = head.keep if isinstance(head.keep, int) else KEEP
        head = head.publishing(best, before)
        self.replace_head(head.pruned(best, retention.last or remembered, retention.others))

    def begin_successor(self, name: str) -> PendingCheckpoint:
        """Make the folder of a checkpoint that is to take this one's place and number. The folder must be locked.

        A head made by `Head.with_successors` publishes it. Until then, any sweep removes it.
        """
        successor = f"{number_of(name):06d}-{secrets.token_hex(4)}"
        pending = PendingCheckpoint(successor, self._checkpoints / successor)
        pending.path.mkdir(parents=True)
        return pending

    def finish_successor(self, pending: PendingCheckpoint, manifest: Manifest, kept: Collection[str]) -> Successor:
        """Write a successor's manifest and attachments. `kept` has the shared files that are in the folder already."""
        detached, shared_names = attachments.write(manifest, pending.path, kept)
        return Successor(pending.id, self._write_manifest(pending, detached), tuple(shared_names))

    def sweep(self) -> None:
        """Remove what the head doesn't name, and raise if any of it stays. The folder must be locked."""
        with writing(f"to {self.path}"):
            for path in self._sweep():
                files.erase(path)

    def remember_keep(self, keep: Keep) -> None:
        """Store how many checkpoints the user has asked for, and delete none. The folder must be locked."""
        head = self.head()
        if head.keep != keep:
            self.replace_head(head.with_keep(keep))

    def replace_head(self, head: Head) -> None:
        """Write a new head, unless another writer has taken over. The folder must be locked."""
        assert self._writer, "The folder must be locked."
        with writing(f"to {self.path}"):
            self._writer.check()
            self._writer.write(head)
            self._writer.check()

    def require_current(self, head: Head, seen: str | None = None) -> None:
        """Refuse a head that is older than the checkpoints beside it, as when it was put back from an earlier copy.

        A writer that was killed leaves at most checkpoints with the head's next number, and the head's latest in place.
        `seen` is a checkpoint that the caller knows to have been the latest. The folder must be locked.
        """
        next_number = head.next_number
        with reading(self.path):
            on_disk = {path.name: path for path in self._on_disk()}
            newer = [name for name, path in on_disk.items() if number_of(name) >= next_number and not is_pending(path)]
        if not newer:
            return

        newest = max(newer, key=number_of)
        has_lost_latest = head.latest is not None and head.latest not in on_disk
        if number_of(newest) > next_number or seen in newer or has_lost_latest:
            raise CheckpointError(
                f"The head of {self.path} is out of date: it leaves out checkpoint {newest}, which a save would "
                f"delete. Restore the head that lists it, or to go on without it, move {', '.join(sorted(newer))} "
                f"out of {self._checkpoints}."
            )

    def remove_if_unused(self, keep_folder: bool) -> None:
        """Take away what locking and a failed first save have left, and nothing that anyone else has put here."""
        with suppress(OSError, CheckpointError):
            if self.head().latest or self._on_disk():
                return
            listing = Listing.of(self.path)
            heads = [head.name for head in listing.heads]
            for name in (*heads, *listing.claims, _LOCK_FILE):
                (self.path / name).unlink(missing_ok=True)

            subfolders = [self._checkpoints, self.path / shared_files.FOLDER]
            folders = subfolders if keep_folder else [*subfolders, self.path]
            for folder in folders:
                if not files.children(folder):
                    files.remove_tree(folder)

    def _become_writer(self, lock: SystemLock | Lease) -> None:
        if not lock.acquire():
            raise in_use(self.path)
        self._lock = lock
        if isinstance(lock, Lease):
            self._writer = RemoteHeadWriter(self.path)
            head = self._settled_head()
        else:
            self._writer = HeadWriter(self.path)
            head = self.head()
        self.require_current(head)

    def _write_manifest(self, pending: PendingCheckpoint, manifest: Manifest) -> str:
        """Make the whole checkpoint durable, so that a head may name it. Return its manifest's checksum."""
        data = manifest.encode()
        with files.create(pending.path / MANIFEST_FILE) as file:
            file.write(data)
        for folder in (pending.path, self._checkpoints, self.path):
            files.sync_folder(folder)
        return files.checksum(data)

    def _settled_head(self) -> Head:
        """Return a head that no late write can replace, by writing it anew if need be.

        That is needed in a new folder or term, and after a write that failed, since it may yet land.
        """
        assert self._writer, "The folder must be locked."
        is_settled = self._writer.is_settled()
        head = self.head()
        if not is_settled:
            self.replace_head(head)
        return head

    def _sweep(self) -> list[Location]:
        """Remove what the head doesn't name: retired checkpoints, and those whose saves failed or were killed.

        Return the checkpoints' folders, of which some may have withstood that.
        """
        assert self._writer, "The folder must be locked."
        head = self._settled_head()
        self.require_current(head)
        unwanted = [path for path in self._on_disk() if path.name not in head.checkpoints]
        needed_files = head.files
        unwanted_files = [path for path in shared_files.on_disk(self.path) if path.name not in needed_files]
        self._writer.remove_superseded()  # It checks the term after the listings, so nothing there is a later writer's.
        for path in unwanted:
            files.remove_tree(path)
        for path in unwanted_files:
            path.unlink(missing_ok=True)
        return unwanted


def _split_pin(path: Location) -> tuple[Location, str | None]:
    """Return the folder and the selector of DIR@SELECTOR. A path that exists is taken whole, whatever its name."""
    match = re.fullmatch(rf"(.+)@({SELECTOR})", path.name)
    if match is None:
        return path, None
    folder = path.parent / match[1]
    with reading(path):
        is_pinned = not path.exists() and Listing.of(folder).heads
    return (folder, match[2]) if is_pinned else (path, None)
