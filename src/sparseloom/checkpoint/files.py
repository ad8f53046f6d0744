"""Durable writes and checksums: all that checkpoints ask of a file system."""

import fnmatch
import glob
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import xxhash

from sparseloom.checkpoint.remote_path import SCHEMES, RemotePath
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
    if not (match := re.fullmatch(r"(([a-z][a-z0-9+]+)://[^/]*)(.*)", text, re.DOTALL)):
        return Path(text).expanduser()
    if match[2] not in SCHEMES:
        raise InputError(f"{text}: {match[2]}:// isn't supported. Use a local path, s3:// or hdfs://.")
    return RemotePath(match[1], "") / match[3]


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
    found = (child for folder in matches(pattern.parent) if folder.is_dir() for child in folder.iterdir())
    return sorted((child for child in found if fnmatch.fnmatchcase(child.name, pattern.name)), key=str)


def open_input(path: Location) -> pa.NativeFile:
    """For reading, at any position."""
    return pa.OSFile(os.fsencode(path)) if isinstance(path, Path) else path.open_input()


def remove_tree(path: Location) -> None:
    """As far as it can be."""
    shutil.rmtree(local_path(path), ignore_errors=True)


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


@contextmanager
def create(path: Location) -> Iterator[BinaryIO]:
    """Write a file that is on the disk when the block ends."""
    with local_path(path).open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replace(path: Location) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    path = local_path(path)
    unfinished = path.with_name(f".{path.name}.part")
    try:
        with create(unfinished) as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    """Make the names in a folder durable."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
