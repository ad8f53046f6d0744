"""Predictions to CSV or Parquet."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparseloom.checkpoint import files
from sparseloom.data.source import find_files
from sparseloom.errors import InputError, writing
from sparseloom.kernels.jit import Floats

# A spreadsheet runs a cell that starts so. A number or a key such as -Ab3 can do nothing, and must stay as it is.
_FORMULA, _HARMLESS = r"^[=+\-@\t\r]", r"^[+-][\w.+-]*$"


def prediction_names(labels: Sequence[str]) -> list[str]:
    return ["prediction"] if len(labels) == 1 else [f"prediction_{label}" for label in labels]


def write_predictions(
    parts: Iterable[tuple[Floats, pa.Table | None]],
    labels: Sequence[str],
    keep: Sequence[str],
    out: str | None,
    inputs: Sequence[str],
) -> None:
    """Write to standard output, or to a file that appears only when it is whole. `parts` may bring `keep` columns."""
    names = [*keep, *prediction_names(labels)]
    if len(set(names)) < len(names):
        raise InputError(f"The output would have a column twice: {', '.join(names)}. Change --keep.")
    path = None if out is None else files.locate(out)
    if path and path.exists() and any(_same(path, each) for each in find_files(inputs)):
        raise InputError(f"{path} is the input. Choose another --out.")
    if path and path.suffix.lower() in (".gz", ".zst", ".bz2", ".xz", ".zip"):
        raise InputError(f"{path}: predictions aren't written compressed. Use .parquet, or pipe them to a compressor.")
    tables = (
        pa.table([*(kept.columns if kept else ()), *np.ascontiguousarray(values.T)], names) for values, kept in parts
    )
    # The first rows are scored before anything is written, so that most errors leave no output.
    empty = pa.table([pa.array([], pa.string() if name in keep else pa.float32()) for name in names], names)
    first = next(tables, empty)
    with writing(out or "the predictions"), _opened(path) as file:
        if path and path.suffix.lower() in (".parquet", ".pq"):
            with pq.ParquetWriter(file, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)
        else:
            _write_csv(file, names, chain([first], tables))
        file.flush()


def _same(one: files.Location, other: files.Location) -> bool:
    return one.samefile(other) if isinstance(one, Path) and isinstance(other, Path) else one == other


def _opened(path: files.Location | None) -> AbstractContextManager[BinaryIO]:
    if path is None:
        return nullcontext(sys.stdout.buffer)
    if isinstance(path, Path) and path.exists() and not path.is_file():  # A pipe or device isn't replaced.
        return path.open("wb")
    path.parent.mkdir(parents=True, exist_ok=True)
    return files.replace(path.resolve())


def _write_csv(file: BinaryIO, names: Sequence[str], tables: Iterator[pa.Table]) -> None:
    """Arrow's own writer quotes either all text or none, so ids would come out in quotes."""
    for table in chain([pa.table([[name] for name in names], names)], tables):
        cells = [_cells(name, column.combine_chunks()) for name, column in zip(names, table.columns, strict=True)]
        lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, ","), "", "\n")
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())


def _cells(name: str, values: pa.Array) -> pa.Array:
    try:
        text = values.cast(pa.string()).fill_null("")  # Of a float32, the fewest digits that read back the same.
    except pa.ArrowException:
        raise InputError(
            f'The column "{name}" is {values.type}, which CSV can\'t hold. Use --out FILE.parquet.'
        ) from None
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return text
    formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
    text = pc.if_else(formula, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, r'[",\r\n]'), quoted, text)
