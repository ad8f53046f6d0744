"""Durable writes and checksums: all that checkpoints ask of a file system."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from sparseloom.errors import InputError


def local_path(uri: str | os.PathLike[str]) -> Path:
    if not isinstance(uri, str | os.PathLike):
        raise InputError(f"Expected a path, not {type(uri).__name__}.")
    text = os.fspath(uri).removeprefix("file://")
    if not text:
        raise InputError("The path is empty.")
    if scheme := re.match(r"[a-z][a-z0-9+]+://", text):
        raise InputError(f"{text}: {scheme.group()} isn't supported. Use a local or mounted path.")
    return Path(text).expanduser()


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


@contextmanager
def create(path: Path) -> Iterator[BinaryIO]:
    """Write a file that is on the disk when the block ends."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replace(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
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
