"""`table export`, which writes one table to files of Parquet, Arrow or text."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import takewhile

import numpy as np
import pyarrow as pa

from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.row_files import Rows, as_arrow
from sparseloom.data import output_checks, writers
from sparseloom.errors import InputError, choices, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.store.settings import check_int
from sparseloom.tools.ranges import Checkpoint

_MAX_FILES = 65536
_PARQUET_OPTIONS = {"use_dictionary": False, "compression": "none", "write_page_checksum": True}


def export(uri: Uri, table: str, out: Uri, file_format: str | None, num_files: int, with_counts: bool) -> int:
    """Write a table as the columns id and embedding, and return its number of rows.

    Args:
        uri: The checkpoint.
        table: The table's name.
        out: A file, if it ends in a format's name and one file is asked for. Otherwise a new folder.
        file_format: One of `writers.FORMATS`. None is the one that `out` names, or else Parquet.
        num_files: How many files to divide the rows among.
        with_counts: Add the columns show, click and idle_days.
    """
    path = files.locate(out)
    named_format = _format_named_by(path)
    file_format = _choose_format(path, named_format, file_format)
    num_files = check_int("--files", num_files, 1, _MAX_FILES)
    is_one_file = num_files == 1 and named_format is not None
    if is_one_file and path.is_dir():
        raise InputError(f"{path} is a folder. Choose another --out.")
    output_checks.require_outside_checkpoints(path)
    targets = [path] if is_one_file else [path / f"part-{number:05d}.{file_format}" for number in range(num_files)]

    source = Checkpoint.open(uri)
    output_checks.require_outside_run_data(path, source.manifest.run)
    schema = _as_table(source.require(table).no_rows(), with_counts).schema
    num_rows = source.manifest.tables[table].rows
    chunks = _with_file_breaks(source.read_table(table), rows_per_file=ceil_div(num_rows, num_files))
    with writing(str(path)), nullcontext() if is_one_file else files.filling(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for target in targets:
            up_to_next_break = takewhile(len, chunks)
            tables = (_as_table(rows, with_counts) for rows in up_to_next_break)
            with files.replace(target) as file:
                writers.write(file, file_format, schema, tables, **_PARQUET_OPTIONS)
    return num_rows


def _format_named_by(path: Location) -> str | None:
    """Return the format that the path ends in, if any. A folder that is already there may have any name."""
    try:
        return writers.format_named_by(path)
    except InputError:
        if path.is_dir():
            return None
        raise


def _choose_format(path: Location, named: str | None, given: str | None) -> str:
    if given is not None and given not in writers.FORMATS:
        raise InputError(f'There is no format "{given}". {choices(given, writers.FORMATS)}')
    if given and named and given != named:
        raise InputError(f"{path} is named as {named}, but --format is {given}. Leave --format out, or rename --out.")
    return given or named or "parquet"


def _with_file_breaks(chunks: Iterable[Rows], rows_per_file: int) -> Iterator[Rows]:
    """Yield the same rows, with an empty chunk between each file's and the next's."""
    room = rows_per_file
    for rest in chunks:
        while len(rest):
            if not room:
                yield rest[:0]
                room = rows_per_file
            chunk = rest[:room]
            rest = rest[room:]
            room -= len(chunk)
            yield chunk


def _as_table(rows: Rows, with_counts: bool) -> pa.Table:
    dim = rows.weights.shape[1]
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * dim
    values = rows.weights.astype(np.float32).reshape(-1)
    columns = {"id": as_arrow(rows.ids), "embedding": pa.ListArray.from_arrays(as_arrow(offsets), as_arrow(values))}
    if with_counts:
        columns["show"] = as_arrow(np.ascontiguousarray(rows.shows))
        columns["click"] = as_arrow(np.ascontiguousarray(rows.clicks))
        columns["idle_days"] = as_arrow(rows.idle_minutes / MINUTES_A_DAY)
    return pa.table(columns)
