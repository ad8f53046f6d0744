"""Reads, durable writes and checksums: all that is asked of a file system, local or remote."""

import fnmatch
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import pyarrow as pa
import xxhash

from sparseloom.errors import InputError
from sparseloom.fs.remote import RemotePath
from sparseloom.fs.server import in_parallel

Location: TypeAlias = Path | RemotePath
"""A file or a folder, on a disk or on a file server."""
Uri: TypeAlias = str | os.PathLike[str] | RemotePath
"""A location as a user may give it."""
Result = TypeVar("Result")

_WILDCARD = re.compile(r"[*?[]")
_SCHEME = re.compile(r"[a-z][a-z0-9+]+://")
_HASHED_AT_ONCE = 1 << 20

_temporary_folders: set[Path] = set()


def locate(uri: Uri) -> Location:
    """Return the location that a path, or a file://, s3:// or hdfs:// URI, names. It needn't exist."""
    if isinstance(uri, RemotePath):
        return uri
    if not isinstance(uri, str | os.PathLike):
        raise InputError(f"Expected a path, not {type(uri).__name__}.")
    text = os.fspath(uri).removeprefix("file://")
    if not text:
        raise InputError("The path is empty.")
    if _SCHEME.match(text):
        return RemotePath.parse(text)
    return Path(text).expanduser()


def local_path(uri: Uri) -> Path:
    """Return the path on a disk that `uri` names, and refuse one on a file server."""
    path = locate(uri)
    if isinstance(path, RemotePath):
        raise InputError(f"{path} must be a local path.")
    return path


def matches(pattern: Location) -> list[Location]:
    """Return the paths that a glob matches, in order of name. As in a shell, only a dot matches a leading dot.

    A folder that can't be listed is an error, where `glob.glob` would take it for an empty one.
    """
    without_query = pattern.key if isinstance(pattern, RemotePath) else str(pattern)
    if not _WILDCARD.search(without_query):
        return [pattern] if _is_there(pattern) else []

    folders = matches(pattern.parent)
    if not _WILDCARD.search(pattern.name):
        paths = [folder / pattern.name for folder in folders]
        return list(compress(paths, map_paths(_is_there, paths)))

    candidates = [path for listing in map_paths(children, folders) for path in listing]
    if not pattern.name.startswith("."):
        candidates = [path for path in candidates if not path.name.startswith(".")]
    return sorted((path for path in candidates if fnmatch.fnmatchcase(path.name, pattern.name)), key=str)


def map_paths(function: Callable[[Location], Result], paths: Sequence[Location]) -> list[Result]:
    """Return `function(path)` for each. Where that means waiting for a file server, several run at once."""
    if any(isinstance(path, RemotePath) for path in paths):
        return in_parallel(function, paths)
    return [function(path) for path in paths]


def _is_there(path: Location) -> bool:
    """Return whether a path exists or is a broken link. Reading that fails, instead of leaving its examples out."""
    return path.exists() or (isinstance(path, Path) and path.is_symlink())


def children(path: Location) -> list[Location]:
    """Return what a folder holds, or nothing if there is no such folder. Any other failure is an error."""
    try:
        return list(path.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def open_input(path: Location) -> pa.NativeFile:
    """Open a file for reading at any position."""
    if isinstance(path, RemotePath):
        return path.open_input()
    return pa.OSFile(os.fsencode(path))


def remove_tree(path: Location) -> None:
    """Remove as much of a folder as can be removed."""
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.remove_tree()


def erase(path: Location) -> None:
    """Remove a file or a folder, if it is there, and raise if any of it stays."""
    if path.is_file():
        path.unlink()
    elif path.exists() and isinstance(path, Path):
        shutil.rmtree(path)
    elif path.exists() and isinstance(path, RemotePath):
        path.remove_tree()


def require_empty(folder: Location) -> None:
    """Refuse a path that is neither an empty folder nor absent."""
    if folder.is_file() or children(folder):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")


@contextmanager
def filling(folder: Location) -> Iterator[None]:
    """Make a folder, unless it is there and empty. If the block fails, nothing is left of what it wrote."""
    require_empty(folder)
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        with suppress(OSError):
            written = children(folder) if existed else [folder]
            for path in written:
                if path.is_file():
                    path.unlink()
                else:
                    remove_tree(path)
        raise


def checksum(data: Any) -> str:
    """Return the 128-bit XXH3 of bytes or of an array, in hexadecimal, as manifests hold it."""
    return xxhash.xxh3_128_hexdigest(data)


def checksum_of_file(file: pa.NativeFile) -> str:
    """Return the `checksum` of the rest of a file, without holding it in memory."""
    digest = xxhash.xxh3_128()
    while block := file.read(_HASHED_AT_ONCE):
        digest.update(block)
    return digest.hexdigest()


@contextmanager
def create(path: Location) -> Iterator[BinaryIO]:
    """Write a file that is on the disk when the block ends."""
    if isinstance(path, RemotePath):
        with path.create() as stream:
            yield stream
        return
    with path.open("wb") as file:
        yield file
        file.flush()
        if _must_be_durable(path):
            os.fsync(file.fileno())


@contextmanager
def replace(path: Location) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. Of several writers at once, the last to finish wins."""
    if isinstance(path, RemotePath):
        with path.replace() as stream:
            yield stream
        return
    unfinished = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        with create(unfinished) as file:
            with suppress(OSError):  # A private file stays private, where there is one and the disk has modes.
                shutil.copymode(path, unfinished)
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def not_durable(folder: Uri) -> Iterator[None]:
    """Don't wait for the disk in a temporary folder. Its files outlast the process, but not a power cut."""
    path = local_path(folder)
    _temporary_folders.add(path)
    try:
        yield
    finally:
        _temporary_folders.discard(path)


def _must_be_durable(path: Path) -> bool:
    return not any(path.is_relative_to(folder) for folder in _temporary_folders.copy())


def sync_folder(path: Location) -> None:
    """Make the names in a folder durable."""
    if os.name == "posix" and isinstance(path, Path) and _must_be_durable(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
