"""Files that a run's checkpoints share, such as its users' histories. Each is written once, and read only if needed.

    run/attachments/CHECKSUM-TOKEN

The head lists those that each checkpoint needs, and the others are removed. A name is never used twice, so that a
writer who has stalled can't remove a file that a later one has written again.
"""

import os
import re
import secrets
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import xxhash
from pydantic_core import core_schema

from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

FOLDER = "attachments"
NAME = r"^[0-9a-f]{32}-[0-9a-f]{8}$"

_COPIED_AT_ONCE = 1 << 20


class OpenFile:
    """A file on a disk, or the nameless copy of a remote one. Its bytes stay for as long as this object does."""

    def __init__(self, file: IO[bytes]) -> None:
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)


_open_files = weakref.WeakValueDictionary[tuple[Location, str], OpenFile]()


class SharedFile:
    """A file that never changes. It may be a field anywhere in a run's state, and is then saved with the run.

    Args:
        path: Where it is now, which needn't be in a run's folder.
        size: Its number of bytes.
        checksum: Of its content. Two files with the same are equal.
    """

    def __init__(self, path: Location, size: int, checksum: str) -> None:
        self.path = path
        self.size = size
        self.checksum = checksum
        self._open: OpenFile | None = None

    @classmethod
    def write(cls, folder: Location, blocks: Iterable[Any]) -> Self:
        """Write some buffers to a new file in a temporary folder."""
        path = folder / secrets.token_hex(8)
        digest = xxhash.xxh3_128()
        size = 0
        with (
            writing(f"a temporary file to {folder}"),
            path.open("wb") if isinstance(path, Path) else files.create(path) as file,  # It needn't be durable.
        ):
            for block in blocks:
                file.write(block)
                digest.update(block)
                size += memoryview(block).nbytes
        return cls(path, size, digest.hexdigest())

    def open(self) -> OpenFile:
        """Return the file, opened. From now on it can be read even if it is deleted."""
        if self._open is None:
            key = (self.path, self.checksum)
            self._open = _open_files.get(key) or _open_files.setdefault(key, self._open_anew())
        return self._open

    def _open_anew(self) -> OpenFile:
        with reading(self.path):
            opened = OpenFile(self.path.open("rb") if isinstance(self.path, Path) else self._download())
            size = os.fstat(opened.descriptor).st_size
        self._require_size(size)
        return opened

    def check_size(self) -> None:
        """Raise if the file is missing or has another size. That reads none of it."""
        with reading(self.path):
            self._require_size(self.path.stat().st_size)

    def _require_size(self, size: int) -> None:
        if size != self.size:
            raise damaged(self.path, f"has {size:,} of its {self.size:,} bytes")

    def _download(self) -> IO[bytes]:
        with files.open_input(self.path) as remote:
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            while block := remote.read(16 * _COPIED_AT_ONCE):
                with writing(f"a temporary copy of {self.path}"):
                    copy.write(block)
                    copy.flush()
        return copy

    def blocks(self, block_size: int = _COPIED_AT_ONCE) -> Iterator[bytes]:
        """Yield the content in blocks of this size, and then raise if it doesn't match the checksum."""
        descriptor = self.open().descriptor
        digest = xxhash.xxh3_128()
        for offset in range(0, self.size, block_size):
            with reading(self.path):
                block = os.pread(descriptor, block_size, offset)
            if len(block) != min(block_size, self.size - offset):
                break
            digest.update(block)
            yield block
        if digest.hexdigest() != self.checksum:
            raise damaged(self.path, "doesn't match its checksum")

    def verify(self) -> None:
        """Read the file, and raise if it is damaged."""
        for _ in self.blocks():
            pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SharedFile) and self.checksum == other.checksum

    def __hash__(self) -> int:
        return hash(self.checksum)

    def __repr__(self) -> str:
        return f"SharedFile({self.checksum})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.is_instance_schema(cls)


def save(file: SharedFile, run_folder: Location, kept: Collection[str]) -> str:
    """Return a file's name in a run's folder, which must be locked. It is written unless it is among those `kept`."""
    folder = run_folder / FOLDER
    for name in kept:
        if name.startswith(file.checksum) and _has_size(folder / name, file.size):
            return name

    name = f"{file.checksum}-{secrets.token_hex(4)}"
    folder.mkdir(parents=True, exist_ok=True)
    if not _link(file.path, folder / name):
        with files.create(folder / name) as copy:
            for block in file.blocks():
                copy.write(block)
    files.sync_folder(folder)
    return name


def _has_size(path: Location, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _link(source: Location, target: Location) -> bool:
    """Give a temporary file of the same run a second name, if the disk can. Another run's file is better copied."""
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return False
    if source.parent.parent.absolute() != target.parent.parent.absolute() or not source.exists():
        return False
    with source.open("rb") as file:
        os.fsync(file.fileno())
    try:
        target.hardlink_to(source)
    except OSError:
        return False
    return True


def on_disk(run_folder: Location) -> list[Location]:
    """Return a run's shared files, whether or not a checkpoint needs them."""
    return [path for path in files.children(run_folder / FOLDER) if re.match(NAME, path.name)]
