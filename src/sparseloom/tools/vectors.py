"""Embeddings and id maps from outside, some thousands at a time. Ids follow the rules for cells of data."""

import os
from collections.abc import Callable, Iterator
from itertools import count
from typing import BinaryIO, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import shown
from sparseloom.data.cells.ids import BadCell, Bags, to_id
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.discovery import DataFile
from sparseloom.data.formats import decoding
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.base import MAY_SKIP, UNNAMED, Reader
from sparseloom.data.formats.blocks import too_long, undecodable_lines
from sparseloom.data.formats.csv_dialect import ENDS_WITH_VALUE, FRACTION
from sparseloom.data.formats.detect import open_file
from sparseloom.data.formats.file_reader import FileReader, LongLine
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError, choices
from sparseloom.fs.files import Location

_BYTES_AT_ONCE = 8 << 20
_NPY = b"\x93NUMPY"
_ID, _EMBEDDING = "id", "embedding"
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)$"

Locate: TypeAlias = Callable[[int], str]
"""Names the file and the line of a row, given its number from 0. It may have to read the file again."""


class IdReading(NamedTuple):
    """How the text in a file becomes ids."""

    encoding: str | None = None
    rules: CellRules = DEFAULT_RULES


class Lot(NamedTuple):
    """Consecutive rows of a file of vectors."""

    bags: Bags
    """One id for each vector, or none."""
    vectors: Array  # [rows, dim]
    rows: Ints
    """Their numbers in the file, from 0."""
    locate: Locate


def read_vectors(file: DataFile, ids_path: Location | None, reading: IdReading) -> Iterator[Lot]:
    """Yield a file's ids and vectors. An npy file's ids are in `ids_path`, or else are its rows' numbers."""
    path = file.path
    content = FileReader(path)
    if content.start().startswith(_NPY):
        yield from _with_ids(path, _npy(content, axes=2), ids_path, reading)
        return
    if ids_path is not None:
        raise InputError(f"--ids goes with an npy file, and {path} isn't one.")
    options = Options(known=(_ID, _EMBEDDING), encoding=reading.encoding, vectors=True)
    try:
        source = open_file(path, options, content.version)
        yield from _table(source if file.delta is None else file.delta.apply(source), reading.rules)
    except InputError as error:  # Without the advice that only training can follow.
        raise InputError(str(error).removesuffix(MAY_SKIP).rstrip()) from None


def read_map(path: Location, table: str, reading: IdReading) -> Iterator[tuple[Ids, Ids, Ints]]:
    """Yield old ids, new ones and line numbers, from lines of OLD:NEW, or TABLE,OLD:NEW for this table."""
    locate = _by_line(path)
    for lines, rows in _lines(FileReader(path, Options(encoding=reading.encoding))):
        found = pc.extract_regex(lines, r"^(?:(?P<table>[^,:]*),)?\s*(?P<old>[^,:]*?)\s*:\s*(?P<new>[^,:]*)$")
        _refuse(locate, rows, np.asarray(found.is_null()), "isn't OLD:NEW")
        ours = np.asarray(pc.is_in(pc.utf8_trim_whitespace(found.field("table")), pa.array(["", table])))
        old, new = (_ids(locate, rows[ours], found.field(side).filter(ours), reading.rules) for side in ("old", "new"))
        yield old, new, rows[ours] + 1


def _table(source: Reader, rules: CellRules) -> Iterator[Lot]:
    """Read ids and vectors from any format that training reads."""
    if not source.stored_columns:
        return
    key, value_columns = _choose_columns(source)
    if not source.is_nameless and (key.casefold(), value_columns[0].casefold()) != (_ID, _EMBEDDING):
        vector = " to ".join(f'"{name}"' for name in dict.fromkeys([value_columns[0], value_columns[-1]]))
        notices.note(f'By its header, {source.name} has the ids in the column "{key}" and the vectors in {vector}.')
    dim = done = 0
    for batch in source.batches([key, *value_columns]):
        if not len(batch):
            continue
        ids, *values = batch.columns
        rows = np.arange(done, done + len(batch))
        if not done and key.casefold() != _ID:
            _check_ids_are_not_values(source, ids)
        done += len(batch)
        bags = _bags(source.locate, rows, ids, rules)
        lists = _lists(source, rows, values)
        dim = dim or len(lists[0].values or ())
        yield Lot(bags, _matrix(source.locate, rows, lists, dim), rows, source.locate)


def _choose_columns(source: Reader) -> tuple[str, list[str]]:
    """Return the column of the ids, and those of the vector: one with lists, or one for each value."""
    if source.is_nameless:
        key, *others = source.stored_columns
        if not others:
            raise InputError(f"{source.locate(0)} has no values. Put a tab, a comma or a space after the id.")
        return key, others

    # pandas writes its index first, without a name. That holds the ids only if no other column can.
    named = [name for name in source.stored_columns if not name.startswith(UNNAMED)]
    spelled = {name.casefold(): name for name in named}
    values = [spelled[_EMBEDDING]] if _EMBEDDING in spelled else _numbered(named) or named[-1:]
    others = [name for name in named if name not in values]
    if _ID in spelled:
        key = spelled[_ID]
    elif others:
        key = others[0]
    elif source.stored_columns[0] not in values:
        key = source.stored_columns[0]
    else:
        raise InputError(f'{source.name} has no column "{_ID}". {choices(_ID, named)}')

    others = [name for name in others if name != key]
    if _EMBEDDING in spelled:
        is_clear = _ID in spelled or not others
    elif _numbered(named):
        is_clear = not others or (_ID in spelled and len(values) > 1)
    else:  # Such as id,x,y,z.
        values = [name for name in named if name != key]
        is_clear = bool(values) and (_ID in spelled or len(values) == 1 or key == source.stored_columns[0])
    if not is_clear:
        raise InputError(
            f'{source.name} doesn\'t show which columns are the id and the vector. Call them "{_ID}" and '
            f'"{_EMBEDDING}", or leave the others out. {choices("", named)}'
        )
    return key, values


def _numbered(names: list[str]) -> list[str]:
    """Return the most names that differ only in a final number, such as d0, d1 and d2, in that number's order."""
    series: dict[str, list[str]] = {}
    for name in names:
        stem = name.rstrip("0123456789")
        if stem != name:
            series.setdefault(stem, []).append(name)
    longest = max(series.values(), key=len, default=[])
    return sorted(longest, key=lambda name: (len(name), name))


def _check_ids_are_not_values(source: Reader, ids: pa.Array) -> None:
    """Refuse a first column that is mostly fractions, or ends in them. A few are fine, as words include "1.5"."""
    if is_list(ids.type):
        return
    text = ids.cast(pa.string())
    suspect = np.asarray(pc.match_substring_regex(text, rf"^\[?(?:{FRACTION}),?$|{ENDS_WITH_VALUE}").fill_null(False))
    if 2 * suspect.sum() > len(suspect):
        row = int(suspect.argmax())
        raise InputError(
            f'{source.locate(row)} would have the id "{shown(text[row])}", which looks like part of '
            f'its vector. Start each line with an id and a delimiter, or if that is the id, call its column "{_ID}".'
        )


def _lists(source: Reader, rows: Ints, columns: list[pa.Array]) -> pa.Array:
    """Return each row's values as a list, of numbers or of their text."""
    if len(columns) == 1 and is_list(columns[0].type):
        return columns[0]
    if any(pa.types.is_nested(column.type) for column in columns):
        raise InputError(f'{source.name} has lists among other columns. Call the vector\'s column "{_EMBEDDING}".')
    cells = [pc.ascii_trim_whitespace(column.cast(pa.string()).fill_null("")) for column in columns]
    blank = np.stack([np.asarray(pc.binary_length(column)) == 0 for column in cells], axis=1)
    _refuse(source.locate, rows, blank.all(axis=1), "has no values")
    if len(cells) == 1:
        text = pc.ascii_trim(cells[0], "[]{}() \n")
        gaps = pc.match_substring_regex(text, r"(^|[,;|])\s*[,;|]|[,;|]$|^$")
        _refuse(source.locate, rows, np.asarray(gaps), "has a blank value")
        for separator in ",;|":
            text = pc.replace_substring(text, separator, " ")
        return pc.ascii_split_whitespace(text)

    if blank[:, -1].all():  # Every line ends with a delimiter.
        blank = blank[:, :-1]
    _refuse(source.locate, rows, blank.any(axis=1), "has a blank value")
    text = pc.binary_join_element_wise(*cells, " ")
    text = pc.replace_substring(pc.replace_substring(text, ", ", " "), ",", ".")  # The others are decimal commas.
    lists = pc.ascii_split_whitespace(pc.ascii_trim(text, "[] "))
    _refuse(
        source.locate, rows, np.asarray(pc.list_value_length(lists)) > len(cells), "has a value that isn't a number"
    )
    return lists


def _rows_at_once(width: int) -> int:
    return max(_BYTES_AT_ONCE // (4 * width + 64), 1)


def _by_line(path: Location) -> Locate:
    return lambda row: f"{path} line {row + 1}"


def _refuse(locate: Locate, rows: Ints, wrong: Array | np.bool_, fault: str) -> None:
    if wrong.any():
        raise InputError(f"{locate(int(rows[wrong.argmax()]))} {fault}. Nothing was written.")


def _ids(locate: Locate, rows: Ints, cells: pa.Array, rules: CellRules) -> Ids:
    bags = _bags(locate, rows, cells, rules)
    _refuse(locate, rows, bags.lengths == 0, "has no id")
    return bags.ids


def _bags(locate: Locate, rows: Ints, cells: pa.Array, rules: CellRules) -> Bags:
    try:
        return to_id(cells, rules)
    except BadCell as error:
        raise InputError(
            f"{locate(int(rows[error.position]))} has an id that is {error.fault.split('.')[0]}."
        ) from None


def _matrix(locate: Locate, rows: Ints, lists: pa.Array, dim: int) -> Array:
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    wrong = (lengths != dim) | (lengths == 0)
    _refuse(locate, rows, wrong, f"has {lengths[wrong.argmax()]} values" + (f", not {dim}" if dim else ""))
    values = lists.flatten()
    try:
        matrix = np.asarray(values.cast(pa.float32(), safe=False)).reshape(len(lists), dim)
    except pa.ArrowInvalid:
        bad = ~np.asarray(pc.match_substring_regex(values, _NUMBER).fill_null(False))
        fault = f'has a value that isn\'t a number, "{shown(values[int(bad.argmax())])}"'
        _refuse(locate, rows, bad.reshape(-1, dim).any(axis=1), fault)
        raise
    except pa.ArrowNotImplementedError:
        raise InputError(f"{locate(int(rows[0]))} has values of the type {values.type}, not numbers.") from None
    _refuse(locate, rows, ~np.isfinite(matrix).all(axis=1), "has a value that isn't finite")
    return matrix


def _lines(content: FileReader) -> Iterator[tuple[pa.Array, Ints]]:
    """Yield the lines that aren't blank, trimmed, with their numbers from 0."""
    content.note_encoding()
    locate = _by_line(content.path)
    done = 0
    try:
        for block in content.lines(_BYTES_AT_ONCE):
            if len(undecodable := undecodable_lines(block)):
                raise InputError(f"{locate(done + int(undecodable[0]))}{decoding.undecodable(content.encoding)}.")
            lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([block[:-1]]).cast(pa.string()), "\n").flatten())
            if len(filled := np.flatnonzero(np.asarray(pc.binary_length(lines)))):
                yield lines.take(filled), done + filled
            done += len(lines)
    except LongLine:
        raise too_long(locate(done)) from None


def _npy(content: FileReader, axes: int) -> Iterator[Array]:
    with content.seekable() as file:
        yield from content.unchanged(_npy_rows(content.name, file, axes))


def _npy_rows(name: str, file: BinaryIO, axes: int) -> Iterator[Array]:
    try:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, by_column, kind = header(file)
    except ValueError as error:
        raise InputError(f"{name} isn't a whole npy file ({error}).") from None
    if len(shape) != axes or kind.kind not in ("iu" if axes == 1 else "fiu") or 0 in shape[1:]:
        wanted = "a flat array of integers" if axes == 1 else "a matrix of numbers, [ids, dim]"
        raise InputError(f"{name} must hold {wanted}, not {kind} {list(shape)}.")
    start = file.tell()
    width = shape[1] if axes == 2 else 1
    if file.seek(0, os.SEEK_END) < start + shape[0] * width * kind.itemsize:
        raise InputError(f"{name} is cut off. Fetch or write it again.")

    def values(at: int, size: int) -> Array:
        file.seek(start + at * kind.itemsize)
        if len(data := file.read(size * kind.itemsize)) < size * kind.itemsize:
            raise OSError("it ends early")
        return np.frombuffer(data, kind)

    for row in range(0, shape[0], _rows_at_once(width)):
        rows = min(_rows_at_once(width), shape[0] - row)
        if by_column and axes == 2:
            yield np.stack([values(column * shape[0] + row, rows) for column in range(width)], axis=1)
        else:
            yield values(row * width, rows * width).reshape(rows, *shape[1:])


def _with_ids(path: Location, vectors: Iterator[Array], ids_path: Location | None, reading: IdReading) -> Iterator[Lot]:
    def locate(row: int) -> str:
        return f"{path} row {row + 1}"

    row_numbers = (np.arange(first, first + 16384, dtype=np.uint64) for first in count(0, 16384))
    lots = _listed_ids(ids_path, reading) if ids_path else row_numbers
    ids = np.zeros(0, np.uint64)
    done = 0
    for matrix in vectors:
        while len(ids) < len(matrix) and (more := next(lots, None)) is not None:
            ids = np.concatenate([ids, more])
        if len(ids) < len(matrix):
            raise InputError(f"{ids_path} has {done + len(ids):,} ids, and {path} has more rows.")
        rows = np.arange(done, done + len(matrix))
        done += len(matrix)
        _refuse(locate, rows, ~np.isfinite(matrix).all(axis=1), "has a value that isn't finite")
        yield Lot(Bags(np.ones(len(matrix), np.uint32), ids[: len(matrix)]), matrix, rows, locate)
        ids = ids[len(matrix) :]
    if ids_path and (len(ids) or next(lots, None) is not None):
        raise InputError(f"{path} has {done:,} rows, and {ids_path} has more ids.")


def _listed_ids(path: Location, reading: IdReading) -> Iterator[Ids]:
    """Yield the ids of an npy file, or of text with one a line."""
    content = FileReader(path, Options(encoding=reading.encoding))
    if content.start().startswith(_NPY):
        yield from (each.astype(np.uint64) for each in _npy(content, axes=1))
    else:
        yield from (_ids(_by_line(path), rows, lines, reading.rules) for lines, rows in _lines(content))
