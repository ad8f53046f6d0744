"""Embeddings from outside, some thousands at a time: from an npy file, or from any format that training reads."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Array, Ids
from sparseloom.data.cells.ids import Bags
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.discovery import DataFile
from sparseloom.data.formats.base import MAY_SKIP, Reader
from sparseloom.data.formats.detect import open_file
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.tools import id_files, npy, vector_columns
from sparseloom.tools.id_files import IdReading, Origins
from sparseloom.tools.vector_columns import EMBEDDING, ID

_NUMBERED_AT_ONCE = 16384


class VectorBatch(NamedTuple):
    """Consecutive rows of a file of vectors."""

    bags: Bags
    """One id for each vector, or none where that is blank."""
    vectors: Array  # [rows, dim]
    origins: Origins


def read_vectors(file: DataFile, ids_path: Location | None, reading: IdReading) -> Iterator[VectorBatch]:
    """Yield a file's ids and vectors. An npy file's ids are in `ids_path`, or else are its rows' numbers."""
    content = FileReader(file.path)
    if npy.is_npy(content):
        yield from _read_npy(content, ids_path, reading)
        return
    if ids_path is not None:
        raise InputError(f"--ids goes with an npy file, and {file.path} isn't one.")

    options = Options(known=(ID, EMBEDDING), encoding=reading.encoding, vectors=True)
    try:
        reader = open_file(file.path, options, content.version)
        if file.delta is not None:
            reader = file.delta.apply(reader)
        yield from _read_columns(reader, reading.rules)
    except InputError as error:  # Without the advice that only training can follow.
        raise InputError(str(error).removesuffix(MAY_SKIP).rstrip()) from None


def _read_columns(reader: Reader, rules: CellRules) -> Iterator[VectorBatch]:
    if not reader.stored_columns:
        return
    id_column, value_columns = vector_columns.choose(reader)
    has_usual_names = id_column.casefold() == ID and value_columns[0].casefold() == EMBEDDING
    if not reader.is_nameless and not has_usual_names:
        first_and_last = dict.fromkeys([value_columns[0], value_columns[-1]])
        span = " to ".join(f'"{name}"' for name in first_and_last)
        notices.note(f'By its header, {reader.name} has the ids in the column "{id_column}" and the vectors in {span}.')

    dim = 0
    rows_read = 0
    for batch in reader.batches([id_column, *value_columns]):
        if not len(batch):
            continue
        id_cells, *value_cells = batch.columns
        if not rows_read and id_column.casefold() != ID:
            vector_columns.check_ids_are_not_values(reader, id_cells)
        origins = Origins(np.arange(rows_read, rows_read + len(batch)), reader.locate)
        rows_read += len(batch)

        bags = id_files.to_bags(id_cells, origins, rules)
        lists = vector_columns.to_lists(value_cells, origins, reader.name)
        dim = dim or len(lists[0].values or ())  # The first row's.
        yield VectorBatch(bags, vector_columns.to_matrix(lists, origins, dim), origins)


def _read_npy(file: FileReader, ids_path: Location | None, reading: IdReading) -> Iterator[VectorBatch]:
    def locate(row: int) -> str:
        return f"{file.path} row {row + 1}"

    id_chunks = id_files.read_list(ids_path, reading) if ids_path else _row_numbers()
    unused_ids = np.zeros(0, np.uint64)
    rows_read = 0
    for vectors in npy.read(file, ndim=2):
        rows = len(vectors)
        while len(unused_ids) < rows:
            more = next(id_chunks, None)
            if more is None:
                raise InputError(f"{ids_path} has {rows_read + len(unused_ids):,} ids, and {file.path} has more rows.")
            unused_ids = np.concatenate([unused_ids, more])
        origins = Origins(np.arange(rows_read, rows_read + rows), locate)
        rows_read += rows

        vector_columns.require_finite(vectors, origins)
        yield VectorBatch(Bags(np.ones(rows, np.uint32), unused_ids[:rows]), vectors, origins)
        unused_ids = unused_ids[rows:]

    if ids_path and (len(unused_ids) or next(id_chunks, None) is not None):
        raise InputError(f"{file.path} has {rows_read:,} rows, and {ids_path} has more ids.")


def _row_numbers() -> Iterator[Ids]:
    for first in itertools.count(0, _NUMBERED_AT_ONCE):
        yield np.arange(first, first + _NUMBERED_AT_ONCE, dtype=np.uint64)
