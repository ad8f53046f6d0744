"""Predictions, or lists of items, to standard output or to a file."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.data import output_checks, writers
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location


def prediction_names(labels: Sequence[str]) -> list[str]:
    """Return the names of the columns that hold a model's predictions."""
    return ["prediction"] if len(labels) == 1 else [f"prediction_{label}" for label in labels]


class PredictionWriter:
    """Writes to standard output, or to a file that appears only when it is whole."""

    def __init__(self, out: str | None, inputs: Sequence[str]) -> None:
        """Refuse an `out` that can't be written, or that is one of the `inputs`, before any work is done."""
        self._path = None if out is None else files.locate(out)
        self._format = "csv"
        if self._path is not None:
            self._format = writers.format_named_by(self._path) or "csv"
            with writing(str(self._path)):
                _check_destination(self._path, inputs)

    def spare_data_of(self, run: Mapping[str, Any]) -> None:
        """Refuse to write over the data of a run, which is as its manifest holds it."""
        if self._path is not None:
            output_checks.require_outside_run_data(self._path, run)

    def write(
        self, parts: Iterable[tuple[Floats, pa.Table | None]], labels: Sequence[str], keep: Sequence[str]
    ) -> None:
        """Write all predictions.

        Args:
            parts: Each has some examples' predictions, [examples, labels], and their `keep` columns if there are any.
            labels: The model's labels.
            keep: The columns that are copied through, before the predictions.
        """
        names = [*keep, *prediction_names(labels)]
        if len(set(names)) < len(names):
            raise InputError(f"The output would have a column twice: {', '.join(names)}. Change --keep.")
        tables = (_as_table(predictions, kept, names) for predictions, kept in parts)
        first = next(tables, None)
        if first is None:
            first = pa.schema([(name, pa.string() if name in keep else pa.float32()) for name in names]).empty_table()
        self.write_tables(chain([first], tables))

    def write_tables(self, tables: Iterator[pa.Table]) -> None:
        """Write one or more tables. The first is made before anything is written, so most errors leave no output."""
        first = next(tables)
        with writing(str(self._path or "the predictions")), self._open() as file:
            writers.write(file, self._format, first.schema, chain([first], tables))
            file.flush()

    def _open(self) -> AbstractContextManager[BinaryIO]:
        path = self._path
        if path is None:
            return nullcontext(sys.stdout.buffer)
        if isinstance(path, Path) and path.exists() and not path.is_file():  # A pipe or device isn't replaced.
            return path.open("wb")
        path.parent.mkdir(parents=True, exist_ok=True)
        return files.replace(path.resolve())


def _as_table(predictions: Floats, kept: pa.Table | None, names: list[str]) -> pa.Table:
    kept_columns = [] if kept is None else kept.columns
    by_label = np.ascontiguousarray(predictions.T)
    return pa.table([*kept_columns, *by_label], names)


def _check_destination(path: Location, inputs: Sequence[str]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in --out.")
    if path.exists() and output_checks.is_among_files(path, inputs):
        raise InputError(f"{path} is the input. Choose another --out.")
    output_checks.require_outside_checkpoints(path)
