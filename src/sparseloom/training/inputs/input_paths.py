"""The paths of a run's input, as one command stores them for the next."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data import discovery
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.training.daily.calendar import as_texts, for_any_day


def absolute(path: str) -> str:
    """Return a path that means the same from any working folder."""
    return path if "://" in path else str(files.locate(path).absolute())


def is_temporary_copy(path: str, folder: CheckpointDirectory) -> bool:
    """Return whether a path is that of an engine's copy of a table in memory."""
    return path.startswith(str(folder.scratch))


def paths_of(data: Any, folder: CheckpointDirectory) -> list[str]:
    """Return the data's paths as they were written, globs and all, but absolute. A table or a pipe has none."""
    paths = as_texts(data)
    if not all(paths) or any(is_temporary_copy(path, folder) for path in paths):
        return []
    return [absolute(path) for path in paths]


def files_of(source: Source | None, folder: CheckpointDirectory) -> list[str]:
    """Return the absolute path of each file that a source has opened."""
    if source is None or source.has_pipes or is_temporary_copy(source.name, folder):
        return []
    names = [reader.name for reader in source.readers if not isinstance(reader, FrameReader)]
    return [str(files.locate(name).absolute()) for name in names]


def from_run_folder(paths: Iterable[str], folder: CheckpointDirectory) -> dict[str, str]:
    """Return the way from the run's folder to each path that is written as relative, by its absolute form.

    In /project, the run `runs/a` and the path `logs/*.csv` give `{"/project/logs/*.csv": "../../logs/*.csv"}`.
    """
    if not isinstance(folder.path, Path):
        return {}
    relative = [path for path in paths if path and "://" not in path and absolute(path) != str(files.locate(path))]
    return {absolute(path): os.path.relpath(absolute(path), folder.path) for path in relative}


class StoredPaths:
    """A resumed run's stored paths. A relative one goes with the run when a project is moved or copied.

    Args:
        ways: What `from_run_folder` returned when the run was saved.
        folder: Where the run is now.
    """

    def __init__(self, ways: Mapping[str, str], folder: CheckpointDirectory) -> None:
        self._stored_ways = ways
        self._folder = folder
        self.ways: dict[str, str] = {}
        """The same for the paths that `follow` has returned, from where the run is now."""

    def follow(self, path: str) -> str:
        """Return the path beside the run if that has files, and otherwise the stored one: the run has moved alone."""
        way = self._stored_ways.get(path)
        folder = self._folder.path
        if way is None or not isinstance(folder, Path):
            return path
        beside_the_run = os.path.normpath(folder.absolute() / way)
        if os.path.realpath(beside_the_run) != os.path.realpath(path) and _has_files(beside_the_run):
            notices.note(f"The run has moved, so it reads {beside_the_run} in place of {path}.")
            path = beside_the_run
        self.ways[path] = os.path.relpath(path, folder)
        return path

    def follow_join(self, join: str) -> str:
        """Return a stored FILE:KEY with its file followed."""
        for path in self._stored_ways:
            if join.startswith(f"{path}:"):
                return self.follow(path) + join.removeprefix(path)
        return join


def _has_files(path: str) -> bool:
    """Return whether a path or a glob has any file, on any day if it holds `{day}`."""
    try:
        discovery.find([for_any_day(path)])
    except InputError:
        return False
    return True
