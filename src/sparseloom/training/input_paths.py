"""The paths of a run's input, as one command stores them for the next."""

from typing import Any

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.fs import files
from sparseloom.training.daily.calendar import as_texts


def absolute(path: str) -> str:
    """Return a path that means the same from any working folder."""
    return path if "://" in path else str(files.locate(path).absolute())


def is_temporary_copy(path: str, folder: CheckpointDirectory) -> bool:
    """Return whether a path is that of an engine's copy of a table in memory."""
    return path.startswith(str(folder.scratch))


def paths_of(data: Any, folder: CheckpointDirectory) -> list[str]:
    """Return the data's paths as they were written, globs and all, but absolute. A table in memory has none."""
    paths = as_texts(data)
    if not all(paths) or any(is_temporary_copy(path, folder) for path in paths):
        return []
    return [absolute(path) for path in paths]


def files_of(source: Source | None, folder: CheckpointDirectory) -> list[str]:
    """Return the absolute path of each file that a source has opened."""
    if source is None or is_temporary_copy(source.name, folder):
        return []
    names = [reader.name for reader in source.readers if not isinstance(reader, FrameReader)]
    return [str(files.locate(name).absolute()) for name in names]
