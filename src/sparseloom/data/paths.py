"""From the paths that a user gives to the files that they mean."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import unquote

from sparseloom.checkpoint import files
from sparseloom.checkpoint.files import Location
from sparseloom.checkpoint.remote_path import RemotePath
from sparseloom.errors import InputError

_MARK_OF_A_RUN = re.compile(r"head(\.\d+)?\.json|settings\.toml")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Found(NamedTuple):
    path: Location
    partitions: list[str]
    """The `constants` that lie below the folder, or within the glob, that was given."""


def find(data: Any) -> list[Found]:
    given = list(data) if isinstance(data, list | tuple) else [data]
    if not all(isinstance(each, str | os.PathLike | RemotePath) for each in given):
        raise InputError(f"Data must be paths, or a pandas, Polars or Arrow table, not {type(data).__name__}.")
    if not given:
        raise InputError("No data was given.")
    found = []
    for path in map(files.locate, given):
        try:
            found += _expand(path)
        except OSError as error:
            raise InputError(f"Can't read {error.filename or path}: {error.strerror or error}.") from None
    return found


def _expand(path: Location) -> list[Found]:
    root, matches = _without_options(str(path)), [path]
    if not path.exists():
        root = re.split(r"[^/]*[*?[]", root)[0]
        if not (matches := files.matches(path)):
            raise InputError(f"{path}: no such file or folder.")
        matches = list(filter(is_visible, matches))
    elif path.is_dir() and _is_run(files.children(path)):
        raise InputError(f"{path} is a run's folder, not data. Name the files to read.")
    found = [
        Found(file, list(constants(_without_options(str(file)).removeprefix(root))))
        for match in matches
        for file in _walk(match)
    ]
    if not found:
        raise InputError(f"There are no data files in {path}.")
    return found


def _without_options(path: str) -> str:
    return (
        str(replace(found, query="")) if "://" in path and isinstance(found := files.locate(path), RemotePath) else path
    )


def constants(path: str) -> dict[str, str]:
    """The columns in a path's folders, as Hive and Spark write them: `day=2026-01-01/`."""
    pairs = (folder.partition("=") for folder in re.split(r"[/\\]", _without_options(path))[:-1])
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, sign, value in pairs if key and sign}


def is_visible(path: Location) -> bool:
    """Hadoop's rule, which passes over _SUCCESS and .crc files, and the marks that its S3 tools leave."""
    hidden = path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name)
    return not hidden and not path.name.endswith(("_$folder$", "._COPYING_"))


def _is_run(children: list[Location]) -> bool:
    """A run's own folder may lie among its data."""
    return any(_MARK_OF_A_RUN.fullmatch(each.name) for each in children)


def _walk(path: Location) -> Iterator[Location]:
    if not path.is_dir():
        yield path
    elif not _is_run(children := files.children(path)):
        for child in sorted(filter(is_visible, children), key=lambda each: each.name):
            yield from _walk(child)
