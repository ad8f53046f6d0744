"""An Arrow column to ids. The rules go by value, so a cell means the same in every format."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.data.bad_rows import BadCell, item_errors, raise_if_any
from sparseloom.data.cells.arrow_text import (
    as_text,
    buffers,
    is_text,
    list_items,
    list_lengths,
    stored_numbers,
    validity,
)
from sparseloom.data.cells.lists import plain_number_lists, split_text
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.cells.spellings import is_among, respelled
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator
from sparseloom.kernels.parse import encode
from sparseloom.kernels.parse.encode import Use
from sparseloom.kernels.parse.lexing import ROUNDED
from sparseloom.kernels.parse.records import LONGEST_LIST

SEPARATOR = "|"
"""What joins the items of a list that is written as text, unless the column has another."""

_ID_AND_WEIGHT = r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$"


class Bags(NamedTuple):
    """A column's ids. The three cells `4|8`, `` and `2` give the lengths [2, 0, 1] and the ids [4, 8, 2]."""

    lengths: Indices  # [cells]
    ids: Ids  # [sum of the lengths]

    def newest(self, count: int) -> "Bags":
        """Return the last `count` ids of each bag."""
        if self.lengths.max(initial=0) <= count:
            return self
        bag_ends = np.repeat(np.cumsum(self.lengths, dtype=np.int64), self.lengths)
        distance_from_end = bag_ends - np.arange(len(self.ids))
        return Bags(np.minimum(self.lengths, count), self.ids[distance_from_end <= count])


class IdColumn(NamedTuple):
    """One id a cell, or none. The three cells `4`, `` and `2` give the ids [4, 0, 2]."""

    ids: Ids  # [cells], 0 for a blank
    present: Array  # [cells] bool

    def as_bags(self) -> Bags:
        """Return a bag for each cell."""
        return Bags(self.present.astype(np.uint32), self.ids if self.present.all() else self.ids[self.present])

    def drop(self, is_dropped: Array) -> None:
        """Make the marked cells blank."""
        self.present[is_dropped] = False
        self.ids[is_dropped] = 0


def write_ids(cells: pa.Array, rules: CellRules, out: IdColumn) -> None:
    """Write what `to_id` returns, as a column that keeps a place for each blank."""
    if is_list(cells.type):
        bags = to_id(cells, rules)
        out.present[:] = bags.lengths
        out.ids[:] = 0
        out.ids[out.present] = bags.ids
    else:
        _write_single_ids(cells, rules, out)


def to_id(cells: pa.Array, rules: CellRules = DEFAULT_RULES) -> Bags:
    """Return one id a cell, or none for a blank. `7`, `7.0` and `"7"` are all the id 7, and other text is hashed."""
    if not is_list(cells.type):
        return _single_ids(cells, rules)
    bags = to_bags(cells, rules=rules)
    advice = "name the column in --multi or --ignore"
    raise_if_any(bags.lengths > 1, "a list, where one id is needed. Fix the row", advice)
    return bags


def to_bags(cells: pa.Array, separator: str = SEPARATOR, rules: CellRules = DEFAULT_RULES) -> Bags:
    """Return the ids in lists, whether those are stored as lists or as text such as `4|8` or `[4, 8]`."""
    lengths, items = items_of(cells, separator, rules)
    with item_errors(lengths):
        item_ids = _single_ids(items, rules)
    return _group_items(item_ids, lengths)


def to_weighted(
    cells: pa.Array,
    separator: str = SEPARATOR,
    decimal_separator: DecimalSeparator | None = None,
    rules: CellRules = DEFAULT_RULES,
) -> tuple[Bags, Floats]:
    """Return the ids in lists, and their weights. An item is a pair, text such as `red:0.5`, or an id of weight 1."""
    lengths, items = items_of(cells, separator, rules)
    id_cells, weight_cells = _split_pairs(items)
    with item_errors(lengths):
        item_ids = _single_ids(id_cells, rules)
        fault = "in which a weight is not a number. Write each as id:weight"
        weights = numbers(weight_cells, fault, decimal_separator=decimal_separator, rules=rules)

    weights[np.isnan(weights)] = 1
    if len(item_ids.ids) < len(weights):
        weights = weights[item_ids.lengths > 0]
    return _group_items(item_ids, lengths), weights


def to_vectors(
    cells: pa.Array, size: int, separator: str, decimal_separator: DecimalSeparator | None, rules: CellRules
) -> Floats:
    """Return lists of `size` numbers as a matrix, [cells, size]. A blank cell is all NaN."""
    lists = plain_number_lists(cells, rules.brackets) if is_text(cells.type) else None
    lengths, items = items_of(cells if lists is None else lists, separator, rules)
    with item_errors(lengths):
        fault = "in which an item is not a number. Fix the row"
        values = numbers(items, fault, decimal_separator=decimal_separator, rules=rules)

    has_size = lengths == size
    if has_size.all():
        return values.reshape(-1, size)
    list_indices = np.repeat(np.arange(len(lengths)), lengths)
    has_numbers = np.bincount(list_indices, weights=~np.isnan(values), minlength=len(lengths)) > 0
    raise_if_any(has_numbers & ~has_size, f"not a list of {size} numbers as the others are. Fix the row")

    vectors = np.full((len(lengths), size), np.nan, np.float32)
    vectors[has_size] = values[np.repeat(has_size, lengths)].reshape(-1, size)
    return vectors


def items_of(cells: pa.Array, separator: str, rules: CellRules = DEFAULT_RULES) -> tuple[Ints, pa.Array]:
    """Return how many items each cell has, and all the items one after another. A single value is one item."""
    if is_text(cells.type):
        cells = split_text(cells, separator, rules.brackets, LONGEST_LIST)
    if not is_list(cells.type):
        return np.ones(len(cells), np.int64), cells
    lengths = list_lengths(cells)
    raise_if_any(lengths > LONGEST_LIST, f"which has more than the limit of {LONGEST_LIST:,} ids. Shorten the list")
    return lengths, list_items(cells)


def _split_pairs(items: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the items' ids and their weights, which are null where there are none."""
    if is_text(items.type):
        ids, weights = pc.extract_regex(as_text(items), _ID_AND_WEIGHT).flatten()
        return pc.coalesce(ids, items), weights
    if pa.types.is_struct(items.type) and items.type.num_fields == 2:
        ids, weights = items.flatten()
        return ids, weights
    return items, pa.nulls(len(items), pa.float32())


def _group_items(item_ids: Bags, items_per_list: Ints) -> Bags:
    """Gather items, of one id or none, into the bags of their lists."""
    lengths = items_per_list
    if len(item_ids.ids) < len(item_ids.lengths):
        ids_before_item = np.append(0, np.cumsum(item_ids.lengths, dtype=np.int64))
        first_items = np.append(0, np.cumsum(items_per_list))
        lengths = np.diff(ids_before_item[first_items])
    return Bags(lengths.astype(np.uint32), item_ids.ids)


def _single_ids(cells: pa.Array, rules: CellRules) -> Bags:
    """Return a bag of one id, or of none, for each cell that is no list."""
    column = _empty_column(len(cells))
    _write_single_ids(cells, rules, column)
    return column.as_bags()


def _empty_column(size: int) -> IdColumn:
    return IdColumn(np.empty(size, np.uint64), np.empty(size, bool))


def _write_single_ids(cells: pa.Array, rules: CellRules, out: IdColumn) -> None:
    if pa.types.is_integer(cells.type):
        _write_integer_ids(cells, out)
    elif pa.types.is_floating(cells.type):
        _write_float_ids(cells, out)
    elif not (rules.whole_numbers and _write_if_integers(cells, out)):
        _write_text_ids(respelled(cells, rules), out)
        if rules.missing_ids:
            out.drop(is_among(as_text(cells), rules.missing_ids))

    if rules.pad is not None or numbers_among(rules.missing_ids):
        out.drop(np.isin(out.ids, _ids_to_drop(rules)))


@cache
def _ids_to_drop(rules: CellRules) -> Ids:
    """Return the ids of padding and of numbers that mean "missing". As ids, they match however they are stored."""
    words = [*numbers_among(rules.missing_ids), rules.pad or ""]
    column = _empty_column(len(words))
    counts = column.present.view(np.uint8)
    _hash_text(respelled(pa.array(words), rules), column.ids, counts)
    return np.compress(counts == 1, column.ids)


def _write_integer_ids(cells: pa.Array, out: IdColumn) -> None:
    values = stored_numbers(cells)
    if values.itemsize == out.ids.itemsize:
        values = values.view(np.uint64)
    if cells.null_count:
        out.present[:] = validity(cells)
        np.multiply(values, out.present, out=out.ids, dtype=np.uint64, casting="unsafe")
    else:
        out.present[:] = True
        out.ids[:] = values


def _write_if_integers(cells: pa.Array, out: IdColumn) -> bool:
    """Write a column of text and return True if it has only integers, and so no word or other spelling to look for."""
    if not is_text(cells.type):
        return False
    content, offsets = buffers(as_text(cells))
    return encode.text_to_ids(content, offsets, int(Use.DIGITS), out.ids, out.present.view(np.uint8))


def _write_text_ids(text: pa.Array, out: IdColumn) -> None:
    counts = out.present.view(np.uint8)
    if not _hash_text(text, out.ids, counts):
        fault = "an id that a spreadsheet or a float has rounded. Export the column again as text"
        raise BadCell(counts == ROUNDED, fault, advice="name it in --numeric or --ignore")


def _hash_text(text: pa.Array, ids: Ids, counts: Array) -> bool:
    """Write each cell's id and its number of ids. Return whether none has lost digits, and has the count `ROUNDED`."""
    content, offsets = buffers(text)
    return encode.text_to_ids(content, offsets, int(Use.RESPELLED_ID), ids, counts)


def _write_float_ids(cells: pa.Array, out: IdColumn) -> None:
    """Read whole floats as integers, since pandas makes floats of an integer column that has blanks."""
    values = np.asarray(cells)
    largest_exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
    fault = "too large for a float to hold as an id. Store the column as integers or text"
    raise_if_any(np.abs(values) > largest_exact, fault, advice="name it in --numeric")

    out.present[:] = ~np.isnan(values)
    is_whole = values == np.floor(values)
    out.ids[:] = np.where(is_whole, values, 0).astype(np.int64).view(np.uint64)
    fractions = np.flatnonzero(out.present & ~is_whole)
    if len(fractions):
        hashed = _empty_column(len(fractions))
        _write_text_ids(as_text(cells.take(fractions)), hashed)
        out.ids[fractions] = hashed.ids
