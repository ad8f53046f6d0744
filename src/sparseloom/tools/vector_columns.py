"""Finding the id and the vector among a file's columns, and parsing the vector in the forms that people write.

id,embedding             id,d0,d1,d2              word 0.1 0.2 0.3
7,"[0.1, 0.2, 0.3]"      7,0.1,0.2,0.3            (no header)
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import shown
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.base import UNNAMED, Reader
from sparseloom.data.formats.csv_vectors import ENDS_WITH_VALUE, FRACTION
from sparseloom.errors import InputError, choices
from sparseloom.tools.id_files import Origins

ID = "id"
EMBEDDING = "embedding"

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf(inity)?)$"
_PART_OF_A_VECTOR = rf"^\[?(?:{FRACTION}),?$|{ENDS_WITH_VALUE}"
_BLANK_VALUE = r"(^|[,;|])\s*[,;|]|[,;|]$|^$"


class VectorColumns(NamedTuple):
    id: str
    values: list[str]
    """One column with whole vectors, or one for each value."""


def choose(reader: Reader) -> VectorColumns:
    """Return the columns of the id and of the vector, or refuse a header that leaves them in doubt."""
    if reader.is_nameless:
        first, *others = reader.stored_columns
        if not others:
            raise InputError(f"{reader.locate(0)} has no values. Put a tab, a comma or a space after the id.")
        return VectorColumns(first, others)

    named = [name for name in reader.stored_columns if not name.startswith(UNNAMED)]
    spellings = {name.casefold(): name for name in named}
    series = _longest_series(named)
    if EMBEDDING in spellings:
        values = [spellings[EMBEDDING]]
    elif series:
        values = series
    else:
        values = named[-1:]

    has_id = ID in spellings
    id_column = spellings[ID] if has_id else _guess_id_column(reader, named, values)
    unused = [name for name in named if name not in values and name != id_column]
    if EMBEDDING in spellings:
        is_clear = has_id or not unused
    elif series:
        is_clear = not unused or (has_id and len(values) > 1)
    else:  # Such as id,x,y,z.
        values = [name for name in named if name != id_column]
        is_clear = bool(values) and (has_id or len(values) == 1 or id_column == reader.stored_columns[0])
    if not is_clear:
        raise InputError(
            f'{reader.name} doesn\'t show which columns are the id and the vector. Call them "{ID}" and '
            f'"{EMBEDDING}", or leave the others out. {choices("", named)}'
        )
    return VectorColumns(id_column, values)


def _guess_id_column(reader: Reader, named: list[str], values: list[str]) -> str:
    # pandas writes its index first, without a name. That holds the ids only if no other column can.
    for name in (*named, reader.stored_columns[0]):
        if name not in values:
            return name
    raise InputError(f'{reader.name} has no column "{ID}". {choices(ID, named)}')


def _longest_series(names: list[str]) -> list[str]:
    """Return the most names that differ only in a final number, such as d0, d1 and d2, in that number's order."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        stem = name.rstrip("0123456789")
        if stem != name:
            by_stem.setdefault(stem, []).append(name)
    longest = max(by_stem.values(), key=len, default=[])
    return sorted(longest, key=lambda name: (len(name), name))


def check_ids_are_not_values(reader: Reader, ids: pa.Array) -> None:
    """Refuse a first column that is mostly fractions, or ends in them. A few are fine, as words include "1.5"."""
    if is_list(ids.type):
        return
    text = ids.cast(pa.string())
    is_suspect = np.asarray(pc.match_substring_regex(text, _PART_OF_A_VECTOR).fill_null(False))
    if 2 * is_suspect.sum() > len(is_suspect):
        row = int(is_suspect.argmax())
        raise InputError(
            f'{reader.locate(row)} would have the id "{shown(text[row])}", which looks like part of '
            f'its vector. Start each line with an id and a delimiter, or if that is the id, call its column "{ID}".'
        )


def to_lists(columns: list[pa.Array], origins: Origins, file_name: str) -> pa.Array:
    """Return each row's values as a list, of numbers or of their text."""
    if len(columns) == 1 and is_list(columns[0].type):
        return columns[0]
    if any(pa.types.is_nested(column.type) for column in columns):
        raise InputError(f'{file_name} has lists among other columns. Call the vector\'s column "{EMBEDDING}".')

    texts = [pc.ascii_trim_whitespace(column.cast(pa.string()).fill_null("")) for column in columns]
    is_blank = np.stack([np.asarray(pc.binary_length(text)) == 0 for text in texts], axis=1)  # [rows, columns]
    origins.raise_if_any(is_blank.all(axis=1), "has no values")
    if len(texts) == 1:
        return _split_cells(texts[0], origins)

    if is_blank[:, -1].all():  # Every line ends with a delimiter.
        is_blank = is_blank[:, :-1]
    origins.raise_if_any(is_blank.any(axis=1), "has a blank value")
    return _join_columns(texts, origins)


def _split_cells(cells: pa.Array, origins: Origins) -> pa.Array:
    """Return the lists in cells such as "[0.1, 0.2]", "0.1|0.2" and "0.1 0.2"."""
    text = pc.ascii_trim(cells, "[]{}() \n")
    origins.raise_if_any(np.asarray(pc.match_substring_regex(text, _BLANK_VALUE)), "has a blank value")
    for separator in ",;|":
        text = pc.replace_substring(text, separator, " ")
    return pc.ascii_split_whitespace(text)


def _join_columns(columns: list[pa.Array], origins: Origins) -> pa.Array:
    """Return lists of one value from each column, also where the delimiter has cut "[0.1, 0.2]" into cells."""
    text = pc.binary_join_element_wise(*columns, " ")
    text = pc.replace_substring(text, ", ", " ")
    text = pc.replace_substring(text, ",", ".")  # The other commas are decimal ones.
    lists = pc.ascii_split_whitespace(pc.ascii_trim(text, "[] "))
    has_cell_with_space = np.asarray(pc.list_value_length(lists)) > len(columns)
    origins.raise_if_any(has_cell_with_space, "has a value that isn't a number")
    return lists


def to_matrix(lists: pa.Array, origins: Origins, dim: int) -> Array:
    """Return the lists as finite float32 [rows, dim]."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    has_wrong_length = (lengths != dim) | (lengths == 0)
    expected = f", not {dim}" if dim else ""
    origins.raise_if_any(has_wrong_length, f"has {lengths[has_wrong_length.argmax()]} values{expected}")

    values = lists.flatten()
    try:
        matrix = np.asarray(values.cast(pa.float32(), safe=False)).reshape(len(lists), dim)
    except pa.ArrowInvalid:
        is_bad = ~np.asarray(pc.match_substring_regex(values, _NUMBER).fill_null(False))
        first_bad = shown(values[int(is_bad.argmax())])
        origins.raise_if_any(is_bad.reshape(-1, dim).any(axis=1), f'has a value that isn\'t a number, "{first_bad}"')
        raise
    except pa.ArrowNotImplementedError:
        raise InputError(f"{origins.name(0)} has values of the type {values.type}, not numbers.") from None
    require_finite(matrix, origins)
    return matrix


def require_finite(matrix: Array, origins: Origins) -> None:
    """Refuse the first row with a NaN or an infinity."""
    origins.raise_if_any(~np.isfinite(matrix).all(axis=1), "has a value that isn't finite")
