"""Embeddings and id maps from outside, some thousands at a time. Ids follow the rules for cells of data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparseloom.checkpoint import files
from sparseloom.checkpoint.files import Location
from sparseloom.data.base import is_list
from sparseloom.data.cells import BadCell, Bags, to_id
from sparseloom.data.content import Content, LongLine
from sparseloom.errors import InputError, choices
from sparseloom.kernels.jit import Array, Ids, Ints

_BYTES_AT_ONCE = 8 << 20


class Lot(NamedTuple):
    bags: Bags
    """One id for each vector, or none."""
    vectors: Array
    unit: str
    numbers: Ints
    """Of the lines or rows that they are on."""


def read_vectors(path: Location, ids_path: Location | None) -> Iterator[Lot]:
    """An npy file's ids are in `ids_path`, or else are its rows' numbers."""
    with _opened(path) as file:
        magic = file.read(6)
        file.seek(0)
        if magic == b"\x93NUMPY":
            yield from _with_ids(path, _npy(path, file, 2), ids_path)
        elif ids_path is not None:
            raise InputError(f"--ids goes with an npy file, and {path} isn't one.")
        else:
            yield from _parquet(path, file) if magic.startswith(b"PAR1") else _text(path)


def read_map(path: Location, table: str) -> Iterator[tuple[Ids, Ids, Ints]]:
    """Old ids, new ones and line numbers, from lines of OLD:NEW, or TABLE,OLD:NEW for this table."""
    with _opened(path):
        for lines, numbers in _lines(path):
            found = pc.extract_regex(lines, r"^(?:(?P<table>[^,:]*),)?\s*(?P<old>[^,:]*?)\s*:\s*(?P<new>[^,:]*)$")
            _refuse(path, "line", numbers, np.asarray(found.is_null()), "isn't OLD:NEW")
            ours = np.asarray(pc.is_in(found.field("table"), pa.array(["", table])))
            old, new = (_ids(path, "line", numbers[ours], found.field(side).filter(ours)) for side in ("old", "new"))
            yield old, new, numbers[ours]


@contextmanager
def _opened(path: Location) -> Iterator[pa.NativeFile]:
    try:
        with files.open_input(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Can't read {path}: {' '.join(str(error).split())}") from None


def _rows_at_once(width: int) -> int:
    return max(_BYTES_AT_ONCE // (4 * width + 64), 1)


def _refuse(path: Location, unit: str, numbers: Ints, wrong: Any, fault: str) -> None:
    if wrong.any():
        raise InputError(f"{path} {unit} {numbers[wrong.argmax()]} {fault}. Nothing was written.")


def _ids(path: Location, unit: str, numbers: Ints, cells: pa.Array) -> Ids:
    bags = _bags(path, unit, numbers, cells)
    _refuse(path, unit, numbers, bags.lengths == 0, "has no id")
    return bags.ids


def _bags(path: Location, unit: str, numbers: Ints, cells: pa.Array) -> Bags:
    try:
        return to_id(cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells)
    except BadCell as error:
        raise InputError(
            f"{path} {unit} {numbers[error.position]} has an id that is {error.fault.split('.')[0]}."
        ) from None


def _matrix(path: Location, unit: str, numbers: Ints, lists: pa.Array, dim: int) -> Array:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    wrong = (lengths != dim) | (lengths == 0)
    _refuse(path, unit, numbers, wrong, f"has {lengths[wrong.argmax()]} values" + (f", not {dim}" if dim else ""))
    values = lists.flatten()
    try:
        matrix = np.asarray(values.cast(pa.float32(), safe=False)).reshape(len(lists), dim)
    except pa.ArrowInvalid:
        bad = ~np.asarray(pc.match_substring_regex(values, r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"))
        _refuse(path, unit, numbers, bad.reshape(-1, dim).any(axis=1), "has a value that isn't a number")
        raise
    _refuse(path, unit, numbers, ~np.isfinite(matrix).all(axis=1), "has a value that isn't finite")
    return matrix


def _parquet(path: Location, file: pa.NativeFile) -> Iterator[Lot]:
    reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    schema, done, dim = reader.schema_arrow, 0, 0
    for name in {"id", "embedding"} - set(schema.names):
        raise InputError(f'{path} has no column "{name}". {choices(name, schema.names)}')
    if not is_list(schema.field("embedding").type):
        raise InputError(f'In {path}, "embedding" must be lists of numbers, not {schema.field("embedding").type}.')
    group = reader.metadata.row_group(0) if reader.num_row_groups else None
    width = max(group.column(n).num_values for n in range(group.num_columns)) // max(group.num_rows, 1) if group else 1
    for batch in reader.iter_batches(_rows_at_once(width), columns=["id", "embedding"], use_threads=False):
        numbers, done = np.arange(done, done + len(batch)) + 1, done + len(batch)
        dim = dim or len(batch["embedding"][0].as_py() or ())
        bags = _bags(path, "row", numbers, batch["id"])
        yield Lot(bags, _matrix(path, "row", numbers, batch["embedding"], dim), "row", numbers)


def _lines(path: Location) -> Iterator[tuple[pa.Array, Ints]]:
    """Those that aren't blank, trimmed, with their numbers."""
    done = 0
    try:
        for block in Content(path).lines(_BYTES_AT_ONCE):
            lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([block[:-1]]).cast(pa.string()), "\n").flatten())
            if len(filled := np.flatnonzero(np.asarray(pc.binary_length(lines)))):
                yield lines.take(filled), done + filled + 1
            done += len(lines)
    except LongLine:
        raise InputError(f"{path} has a line that is too long to be one row.") from None


def _text(path: Location) -> Iterator[Lot]:
    """An id and then its values, parted by tabs, commas or spaces, with any brackets or quotes around the values."""
    separator, dim, only_second = "", 0, False
    for lines, numbers in _lines(path):
        if not separator:
            first, second = (lines[min(n, len(lines) - 1)].as_py() for n in (0, 1))
            word2vec = re.fullmatch(r"\d+ (\d+)", first)
            titles = re.split(r"\s*[\t,]\s*", first.replace('"', "").lower())
            titled = len(titles) > 1 and titles[0] in ("id", "")
            if titled or (word2vec and len(second.split()) == int(word2vec[1]) + 1 > 2):
                lines, numbers = lines[1:], numbers[1:]
                only_second = titled and "embedding" in titles and len(titles) > 2
            if only_second and (titles[1] != "embedding" or "\t" not in first):
                raise InputError(
                    f"{path} has other columns than id and embedding. Save it as Parquet, or without them."
                )
            if not len(lines):
                continue
            first = lines[0].as_py()
            separator = "\t" if "\t" in first else "," if re.match(r"[^\s,]+,\s*[\"\[\d.+-]", first) else " "
        halves = pc.split_pattern(lines, separator, max_splits=2 if only_second else 1)
        _refuse(path, "line", numbers, np.asarray(pc.list_value_length(halves)) < 2, "has no values")
        values = pc.list_element(halves, 1)
        gaps = np.asarray(pc.match_substring_regex(values, r"(^|[,\t]) *[,\t]|,$"))
        _refuse(path, "line", numbers, gaps, "has a blank value")
        for mark in ',[]"':
            values = pc.replace_substring(values, mark, " ")
        lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(values))
        dim, ids = dim or len(lists[0]), pc.list_element(halves, 0)
        if separator == ",":
            ids = pc.ascii_trim(ids, '"')
        yield Lot(_bags(path, "line", numbers, ids), _matrix(path, "line", numbers, lists, dim), "line", numbers)


def _npy(path: Location, file: BinaryIO, axes: int) -> Iterator[Array]:
    try:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_column, kind = header(file)
    except ValueError as error:
        raise InputError(f"{path} isn't a whole npy file ({error}).") from None
    if len(shape) != axes or kind.kind not in ("iu" if axes == 1 else "fiu") or 0 in shape[1:]:
        wanted = "a flat array of integers" if axes == 1 else "a matrix of numbers, [ids, dim]"
        raise InputError(f"{path} must hold {wanted}, not {kind} {list(shape)}.")
    start, width = file.tell(), shape[1] if axes == 2 else 1

    def values(at: int, size: int) -> Array:
        file.seek(start + at * kind.itemsize)
        if len(data := file.read(size * kind.itemsize)) < size * kind.itemsize:
            raise InputError(f"{path} is cut off. Fetch or write it again.")
        return np.frombuffer(data, kind)

    for row in range(0, shape[0], _rows_at_once(width)):
        rows = min(_rows_at_once(width), shape[0] - row)
        if by_column and axes == 2:
            yield np.stack([values(column * shape[0] + row, rows) for column in range(width)], axis=1)
        else:
            yield values(row * width, rows * width).reshape(rows, *shape[1:])


def _with_ids(path: Location, vectors: Iterator[Array], ids_path: Location | None) -> Iterator[Lot]:
    lots = _listed_ids(ids_path) if ids_path else (np.arange(n, n + 16384, dtype=np.uint64) for n in count(0, 16384))
    ids, done = np.zeros(0, np.uint64), 0
    for matrix in vectors:
        while len(ids) < len(matrix) and (more := next(lots, None)) is not None:
            ids = np.concatenate([ids, more])
        if len(ids) < len(matrix):
            raise InputError(f"{ids_path} has {done + len(ids):,} ids, and {path} has more rows.")
        numbers = np.arange(done, done := done + len(matrix)) + 1
        _refuse(path, "row", numbers, ~np.isfinite(matrix).all(axis=1), "has a value that isn't finite")
        yield Lot(Bags(np.ones(len(matrix), np.uint32), ids[: len(matrix)]), matrix, "row", numbers)
        ids = ids[len(matrix) :]
    if ids_path and (len(ids) or next(lots, None) is not None):
        raise InputError(f"{path} has {done:,} rows, and {ids_path} has more ids.")


def _listed_ids(path: Location) -> Iterator[Ids]:
    """From an npy file, or text with one a line."""
    with _opened(path) as file:
        magic = file.read(6)
        file.seek(0)
        if magic == b"\x93NUMPY":
            yield from (each.astype(np.uint64) for each in _npy(path, file, 1))
        else:
            yield from (_ids(path, "line", numbers, lines) for lines, numbers in _lines(path))
