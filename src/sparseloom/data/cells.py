"""An Arrow column to ids. The rules go by value, so a cell means the same in every format."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.base import is_list
from sparseloom.data.faults import BadCell as BadCell
from sparseloom.data.faults import refuse
from sparseloom.data.numerals import Mark, as_text, buffers, is_text, numbers
from sparseloom.kernels import cells
from sparseloom.kernels.entries import LONGEST_LIST
from sparseloom.kernels.jit import Array, Floats, Ids, Indices, Ints
from sparseloom.kernels.scanning import ROUNDED

SEPARATOR = "|"


class Bags(NamedTuple):
    lengths: Indices
    ids: Ids

    def newest(self, count: int) -> "Bags":
        """The last `count` ids of each bag."""
        from_end = np.repeat(np.cumsum(self.lengths, dtype=np.int64), self.lengths) - np.arange(len(self.ids))
        return Bags(np.minimum(self.lengths, count), self.ids[from_end <= count])


def to_id(array: pa.Array) -> Bags:
    """One id a cell, or none for a blank."""
    if not is_list(array.type):
        return _ids(array)
    bags = to_bags(array)
    refuse(bags.lengths > 1, "a list. Name the column in --multi or --ignore")
    return bags


def to_bags(array: pa.Array, separator: str = SEPARATOR) -> Bags:
    """The ids in lists, or in text joined by a separator."""
    lengths, items = items_of(array, separator)
    try:
        found = _ids(items)
    except BadCell as error:
        raise error.of_lists(lengths) from None
    return _regrouped(found, lengths)


def to_weighted(array: pa.Array, separator: str = SEPARATOR, mark: Mark | None = None) -> tuple[Bags, Floats]:
    """The same, where each item is a pair of an id and its weight, or text such as `red:0.5`. The default is 1."""
    lengths, items = items_of(array, separator)
    if is_text(items.type):
        pairs = pc.extract_regex(as_text(items), r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$")
        keys, weights = pc.coalesce(pairs.flatten()[0], items), pairs.flatten()[1]
    elif pa.types.is_struct(items.type) and items.type.num_fields == 2:
        keys, weights = items.flatten()
    else:
        keys, weights = items, pa.nulls(len(items), pa.float32())
    try:
        found = _ids(keys)
        values = numbers(weights, "in which a weight is not a number. Write each as id:weight", mark=mark)
    except BadCell as error:
        raise error.of_lists(lengths) from None
    values[np.isnan(values)] = 1
    return _regrouped(found, lengths), values if len(found.ids) == len(values) else values[found.lengths > 0]


def items_of(array: pa.Array, separator: str) -> tuple[Ints, pa.Array]:
    """How many items each cell has, and all of them in a row."""
    if is_text(array.type):
        array = pc.split_pattern(array, separator, max_splits=LONGEST_LIST)
    if not is_list(array.type):
        return np.ones(len(array), np.int64), array
    lengths = _filled(pc.list_value_length(array)).astype(np.int64)
    refuse(lengths > LONGEST_LIST, f"which has more than the limit of {LONGEST_LIST:,} ids. Shorten the list")
    return lengths, array.flatten()


def _regrouped(items: Bags, lengths: Ints) -> Bags:
    if len(items.ids) < len(items.lengths):
        before = np.append(0, np.cumsum(items.lengths, dtype=np.int64))
        lengths = np.diff(before[np.append(0, np.cumsum(lengths))])
    return Bags(lengths.astype(np.uint32), items.ids)


def _ids(array: pa.Array) -> Bags:
    if pa.types.is_integer(array.type):
        if not array.null_count:
            return Bags(np.ones(len(array), np.uint32), np.asarray(array).astype(np.uint64))
        return Bags(np.asarray(array.is_valid()).astype(np.uint32), np.asarray(array.drop_null()).astype(np.uint64))
    if pa.types.is_floating(array.type):
        return _float_ids(array)
    lengths, ids = np.empty(len(array), np.uint32), np.empty(len(array), np.uint64)
    count, rounded = cells.text_to_ids(*buffers(as_text(array)), ids, lengths)
    if rounded:
        fault = (
            "an id that a spreadsheet or a float has rounded. Export the column again as text, or name it in "
            "--numeric or --ignore"
        )
        raise BadCell(lengths == ROUNDED, fault)
    return Bags(lengths, ids[:count])


def _float_ids(array: pa.Array) -> Bags:
    """pandas makes floats of an integer column that has blanks."""
    values = np.asarray(array)
    present, whole = ~np.isnan(values), values == np.floor(values)
    fault = "too large for a float to hold as an id. Store the column as integers or text, or name it in --numeric"
    refuse(np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1), fault)
    ids = np.where(whole, values, 0).astype(np.int64).view(np.uint64)
    if len(fractional := np.flatnonzero(present & ~whole)):
        ids[fractional] = _ids(as_text(array.take(fractional))).ids
    return Bags(present.astype(np.uint32), ids[present])


def _filled(integers: pa.Array) -> Array:
    return np.asarray(integers.fill_null(0) if integers.null_count else integers)
