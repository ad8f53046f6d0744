"""A user's data, of any number of files, as one run of numbered rows."""

import glob
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparseloom.checkpoint.files import local_path
from sparseloom.data import parquet
from sparseloom.data.base import Chunk, Input, regroup
from sparseloom.data.frame import FrameInput, is_frame
from sparseloom.data.text import TextInput
from sparseloom.errors import InputError, choices


class Source:
    def __init__(self, data: Any, names: Sequence[str] | None = None, optional: Sequence[str] = ()) -> None:
        """`data` is a frame, or paths of files, folders or globs. `names` and `optional` are as in `TextInput`."""
        inputs: list[Input] = (
            [FrameInput(data)] if is_frame(data) else [open_file(p, names, optional) for p in find_files(data)]
        )
        self.name = inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
        self.inputs = [each for each in inputs if each.columns]
        self.starts = [0]
        """The number of each input's first row, as far as reading has got."""
        if not self.inputs:
            raise self.empty()

    @property
    def columns(self) -> list[str]:
        return self.inputs[0].columns

    @property
    def estimated_rows(self) -> int | None:
        estimates = [each.estimated_rows for each in self.inputs]
        return None if None in estimates else sum(filter(None, estimates))

    def empty(self) -> InputError:
        return InputError(f"There are no rows in {self.name}.")

    def has(self, column: str) -> bool:
        return any(column in each.columns for each in self.inputs)

    def require(self, columns: Sequence[str], why: str) -> None:
        for each in self.inputs:
            for column in columns:
                if column not in each.columns:
                    raise InputError(f'{each.name} has no column "{column}", {why}. {choices(column, each.columns)}')

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Every row, in order."""
        return regroup(self._chunks(columns))

    def _chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        end = 0
        for number, each in enumerate(self.inputs):
            self.starts[number : number + 1] = [end]
            for batch in each.batches(columns):
                if batch.num_rows:
                    yield Chunk(batch, np.arange(end, end + batch.num_rows))
                    end += batch.num_rows

    def locate(self, row: int) -> str:
        number = bisect_right(self.starts, row) - 1
        return self.inputs[number].locate(row - self.starts[number])

    def identity(self) -> list[dict[str, str]]:
        return [{"name": each.name, "digest": each.digest()} for each in self.inputs]


def open_file(path: Path, names: Sequence[str] | None = None, optional: Sequence[str] = ()) -> Input:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file. Save a pipe's content to a file first.")
    try:
        with path.open("rb") as file:
            magic = file.read(len(parquet.MAGIC))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    return parquet.ParquetInput(path) if magic == parquet.MAGIC else TextInput(path, names, optional)


def find_files(data: Any) -> list[Path]:
    given = [data] if isinstance(data, str | os.PathLike) else data
    if not isinstance(given, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in given):
        raise InputError(f"Data must be paths, or a pandas, Polars or Arrow table, not {type(data).__name__}.")
    if not given:
        raise InputError("No data was given.")
    files = []
    for path in map(local_path, given):
        matches = [path] if path.exists() else [Path(each) for each in sorted(glob.glob(str(path)))]  # noqa: PTH207
        if not matches:
            raise InputError(f"{path}: no such file or folder.")
        found = [file for match in matches if match == path or _is_data(match) for file in _walk(match)]
        if not found:
            raise InputError(f"There are no data files in {path}.")
        files += found
    return files


def _is_data(path: Path) -> bool:
    """Hadoop's rule, which passes over _SUCCESS and .crc files; and a run's own folder may lie among its data."""
    return not path.name.startswith(("_", ".")) and not any(
        (path / name).is_file() for name in ("head.json", "settings.toml")
    )


def _walk(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for child in sorted(path.iterdir()) if _is_data(child) for file in _walk(child)]
