"""Reads, durable writes and checksums: all that is asked of a file system, local or remote."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import xxhash

from sparseloom.checkpoint.remote_path import RemotePath
from sparseloom.errors import InputError

Location: TypeAlias = Path | RemotePath
Uri: TypeAlias = str | os.PathLike[str] | RemotePath


def locate(uri: Uri) -> Location:
    if isinstance(uri, RemotePath):
        return uri
    if not isinstance(uri, str | os.PathLike):
        raise InputError(f"Expected a path, not {type(uri).__name__}.")
    text = os.fspath(uri).removeprefix("file://")
    if not text:
        raise InputError("The path is empty.")
    return RemotePath.parse(text) if re.match(r"[a-z][a-z0-9+]+://", text) else Path(text).expanduser()


def local_path(uri: Uri) -> Path:
    if isinstance(path := locate(uri), RemotePath):
        raise InputError(f"{path} must be a local path.")
    return path


def matches(pattern: Location) -> list[Location]:
    """The paths that a glob matches, in order of name."""
    if isinstance(pattern, Path):
        return [Path(each) for each in sorted(glob.glob(str(pattern)))]  # noqa: PTH207
    if not re.search(r"[*?[]", pattern.key):
        return [pattern] if pattern.exists() else []
    found = (child for folder in matches(pattern.parent) for child in children(folder))
    return sorted((child for child in found if fnmatch.fnmatchcase(child.name, pattern.name)), key=str)


def children(path: Location) -> list[Location]:
    """None, unless it is a folder."""
    try:
        return list(path.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def open_input(path: Location) -> pa.NativeFile:
    """For reading, at any position."""
    return pa.OSFile(os.fsencode(path)) if isinstance(path, Path) else path.open_input()


def remove_tree(path: Location) -> None:
    """As far as it can be."""
    if isinstance(path, Path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.remove_tree()


def require_empty(folder: Location) -> None:
    """Or not there at all."""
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
            for path in children(folder) if existed else [folder]:
                path.unlink() if path.is_file() else remove_tree(path)
        raise


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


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
        os.fsync(file.fileno())


@contextmanager
def replace(path: Location) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    if isinstance(path, RemotePath):
        with path.replace() as stream:
            yield stream
        return
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with create(unfinished) as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Location) -> None:
    """Make the names in a folder durable."""
    if os.name == "posix" and isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
