"""A joined column, where the data to be scored has values of its own. Those are the newer ones, and they win."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.base import is_list
from sparseloom.data.cells import items_of
from sparseloom.data.numerals import as_text, is_text
from sparseloom.kernels.jit import Array


def overlay(sent: pa.Array, joined: pa.Array, separator: str | None) -> pa.Array:
    """Return the cells that were sent, and the joined file's where those are blank.

    `separator` is the column's if it holds lists. Cells of two types meet as text, which means the same.
    """
    is_given = _is_given(sent)
    if is_given.all():
        return sent
    if not is_given.any():
        return joined
    if sent.type != joined.type and (is_list(sent.type) or is_list(joined.type)):
        sent, joined = _as_lists_of_text(sent, separator), _as_lists_of_text(joined, separator)
    elif sent.type != joined.type:
        sent, joined = _as_large_text(sent), _as_large_text(joined)
    rows = np.arange(len(sent))
    return pa.concat_arrays([sent, joined]).take(np.where(is_given, rows, len(sent) + rows))


def _is_given(cells: pa.Array) -> Array:
    if is_list(cells.type):
        return np.asarray(pc.list_value_length(cells).fill_null(0)) > 0
    if is_text(cells.type):
        return np.asarray(pc.binary_length(cells).fill_null(0)) > 0
    return ~np.asarray(cells.is_null(nan_is_null=True))


def _as_large_text(cells: pa.Array) -> pa.Array:
    return as_text(cells).cast(pa.large_binary()).view(pa.large_string())


def _as_lists_of_text(cells: pa.Array, separator: str | None) -> pa.Array:
    if separator is None and not is_list(cells.type):
        lengths, items = np.ones(len(cells), np.int64), cells
    else:
        lengths, items = items_of(cells, separator or "|")
    if pa.types.is_struct(items.type) and items.type.num_fields == 2:
        colon = pa.scalar(":", pa.large_string())
        items = pc.binary_join_element_wise(*map(_as_large_text, items.flatten()), colon)
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), _as_large_text(items))
