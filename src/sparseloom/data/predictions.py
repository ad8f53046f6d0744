"""Predictions, or lists of items, to standard output or to a file."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.data import output_checks, writers
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location


class Predictions(NamedTuple):
    """Those of some thousands of consecutive examples."""

    values: Floats  # [examples, labels]
    kept: pa.RecordBatch | None = None
    """Their --keep columns."""
    added: pa.RecordBatch | None = None
    """What else has been asked for, such as the contributions of --explain."""

    def part(self, start: int, stop: int | None = None) -> "Predictions":
        """Return those from `start` up to `stop`."""
        kept, added = (None if batch is None else batch[start:stop] for batch in (self.kept, self.added))
        return Predictions(self.values[start:stop], kept, added)


def prediction_names(labels: Sequence[str]) -> list[str]:
    """Return the names of the columns that hold a model's predictions."""
    return ["prediction"] if len(labels) == 1 else [f"prediction_{label}" for label in labels]


def as_tables(
    parts: Iterable[Predictions], labels: Sequence[str], keep: Sequence[str], added: Sequence[pa.Field]
) -> Iterator[pa.Table]:
    """Yield predictions as one or more tables.

    Args:
        parts: The predictions.
        labels: The model's labels.
        keep: The columns that are copied through, before the predictions.
        added: The columns that come after them.
    """
    fields = [pa.field(name, pa.string()) for name in keep]
    fields += [pa.field(name, pa.float32()) for name in prediction_names(labels)]
    schema = pa.schema([*fields, *added])
    repeated = [name for name, count in Counter(schema.names).items() if count > 1]
    if repeated:
        raise InputError(f'The output would have a column twice: "{repeated[0]}". Change --keep.')

    is_empty = True
    for values, kept, more in parts:
        columns = [] if kept is None else kept.columns
        columns += list(np.ascontiguousarray(values.T))
        columns += [] if more is None else more.columns
        yield pa.table(columns, schema.names)
        is_empty = False
    if is_empty:
        yield schema.empty_table()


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


def _check_destination(path: Location, inputs: Sequence[str]) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file in --out.")
    if path.exists() and output_checks.is_among_files(path, inputs):
        raise InputError(f"{path} is the input. Choose another --out.")
    output_checks.require_outside_checkpoints(path)
