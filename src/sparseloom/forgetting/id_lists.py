"""The list of ids that `forget` is given: a file with one a line, a table that has the column, or Python's values."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data import pipes
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.formats import detect
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.pipe_reader import PipeReader
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.forgetting.people import People
from sparseloom.fs import files
from sparseloom.own_loop import as_column
from sparseloom.tools import id_files, npy

_DELIMITER = r"[,;\t]"
"""Not the bar, which is in many ids, such as auth0|42."""
_BLANK_COLUMNS = r"[,;]+$"
_QUOTED = r'^"((?:[^"]|"")*)"$'


def from_file(uri: files.Uri, column: str, encoding: str | None = None) -> People:
    """Read the ids of a file, or of standard input for `-`."""
    options = Options(encoding=encoding, known=[column])
    if isinstance(uri, str) and pipes.is_pipe(uri):
        data: Any = pipes.Pipe(uri)
        file: FileReader = PipeReader(data, options)
    else:
        data = files.locate(uri)
        if not data.is_file():
            raise InputError(f"There is no file {data}. IDS is a file with an id a line, or - for standard input.")
        file = FileReader(data, options)

    doubt = None
    if npy.is_npy(file):
        names = _as_one([pa.array(ids.astype(np.uint64)) for ids in npy.read(file, ndim=1)])
    elif detect.is_binary(file):
        names = _column_of(Source([data], options), column)
    else:
        lines = _as_one(lines for lines, _ in id_files.read_lines(file))
        lines = pc.replace_substring_regex(lines, _BLANK_COLUMNS, "")
        if len(lines) and _heads_a_table(lines[0].as_py(), column):
            names = _column_of(Source([data], options), column)
        else:
            names = _bare_ids(lines, column)
            doubt = _doubt_about(lines, file.name, column)

    if not len(names):
        raise InputError(f"{file.name} has no ids. Write one a line.")
    return People(names, file.name, doubt)


def from_values(values: Any) -> People:
    """Take a list, a set, an array or a column of ids."""
    if isinstance(values, str | bytes):
        raise InputError(f"ids must be a list, such as [{values!r}], or the pathlib.Path of a file with one a line.")
    cells, _ = as_column(list(values) if isinstance(values, set | frozenset) else values)
    if not len(cells):
        return People(_as_one([]), "ids")
    reader = FrameReader({"ids": cells})
    if reader.readable_columns != ["ids"]:
        raise InputError("ids must be text and numbers, or else all of one type, such as bytes.")
    return People(_column_of(Source(reader), "ids"), "ids")


def _heads_a_table(first_line: str, column: str) -> bool:
    """Return whether a file's first line is a JSON record, or a header that has the column among others."""
    fields = [field.strip(' "').casefold() for field in re.split(rf"{_DELIMITER}|\|", first_line)]
    return first_line.startswith('{"') or (len(fields) > 1 and column.casefold() in fields)


def _bare_ids(lines: pa.Array, column: str) -> pa.Array:
    """Return the lines without what spreadsheets and databases add: a header and quotes."""
    unquoted = pc.replace_substring(pc.replace_substring_regex(lines, _QUOTED, r"\1"), '""', '"')
    lines = pc.if_else(pc.match_substring_regex(lines, _QUOTED), unquoted, lines)
    lines = lines.filter(np.asarray(pc.binary_length(lines)) > 0)
    has_header = len(lines) > 1 and lines[0].as_py().casefold() == column.casefold()
    return lines[1:] if has_header else lines


def _doubt_about(lines: pa.Array, file_name: str, column: str) -> str | None:
    """Return the error for lines that each look like several values. An id that is found shows that they aren't."""
    has_several = pc.and_not(pc.match_substring_regex(lines, _DELIMITER), pc.match_substring_regex(lines, _QUOTED))
    if not pc.all(has_several).as_py():
        return None
    return (
        f"No id of {file_name} was found, and each of its lines seems to have several values. Write one id a line, "
        f'or give it a header with the column "{column}". If these are single ids, put each in double quotes.'
    )


def _column_of(source: Source, column: str) -> pa.Array:
    source.discover()
    if len(source.columns) == 1:
        [column] = source.columns
    source.require([column], "which --column names")
    return _as_one(chunk.batch.column(0) for chunk in source.chunks([column])).drop_null()


def _as_one(parts: Iterable[pa.Array]) -> pa.Array:
    """Return the parts as one array. Different types meet as text, which has the same ids."""
    arrays = list(parts) or [pa.array([], pa.string())]
    if len({array.type for array in arrays}) > 1:
        arrays = [as_large_text(array) for array in arrays]
    return pa.concat_arrays(arrays)
