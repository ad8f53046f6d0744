"""An Arrow column to ids. The rules go by value, so a cell means the same in every format."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.data.bad_rows import BadCell as BadCell
from sparseloom.data.bad_rows import raise_if_any
from sparseloom.data.cells.lists import split_text
from sparseloom.data.cells.numbers import as_text, buffers, is_text, numbers
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules, numbers_among
from sparseloom.data.cells.spellings import has_only_digits, is_among, respelled
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.options import DecimalSeparator
from sparseloom.kernels.parse import encode
from sparseloom.kernels.parse.lexing import ROUNDED
from sparseloom.kernels.parse.records import LONGEST_LIST

SEPARATOR = "|"


class Bags(NamedTuple):
    lengths: Indices
    ids: Ids

    def newest(self, count: int) -> "Bags":
        """The last `count` ids of each bag."""
        from_end = np.repeat(np.cumsum(self.lengths, dtype=np.int64), self.lengths) - np.arange(len(self.ids))
        return Bags(np.minimum(self.lengths, count), self.ids[from_end <= count])


def to_id(array: pa.Array, rules: CellRules = DEFAULT_RULES) -> Bags:
    """Return one id a cell, or none for a blank."""
    if not is_list(array.type):
        return _ids(array, rules)
    bags = to_bags(array, rules=rules)
    raise_if_any(
        bags.lengths > 1, "a list, where one id is needed. Fix the row", "name the column in --multi or --ignore"
    )
    return bags


def to_bags(array: pa.Array, separator: str = SEPARATOR, rules: CellRules = DEFAULT_RULES) -> Bags:
    """Return the ids in lists, whether those are stored as lists or as text."""
    lengths, items = items_of(array, separator, rules)
    try:
        found = _ids(items, rules)
    except BadCell as error:
        raise error.of_lists(lengths) from None
    return _regrouped(found, lengths)


def to_weighted(
    array: pa.Array,
    separator: str = SEPARATOR,
    decimal_separator: DecimalSeparator | None = None,
    rules: CellRules = DEFAULT_RULES,
) -> tuple[Bags, Floats]:
    """Return the ids in lists, and their weights. An item is a pair, text such as `red:0.5`, or an id of weight 1."""
    lengths, items = items_of(array, separator, rules)
    if is_text(items.type):
        pairs = pc.extract_regex(as_text(items), r"(?s)^(?P<id>.*):(?P<weight>[^:]*)$")
        keys, weights = pc.coalesce(pairs.flatten()[0], items), pairs.flatten()[1]
    elif pa.types.is_struct(items.type) and items.type.num_fields == 2:
        keys, weights = items.flatten()
    else:
        keys, weights = items, pa.nulls(len(items), pa.float32())
    try:
        found = _ids(keys, rules)
        values = numbers(
            weights,
            "in which a weight is not a number. Write each as id:weight",
            decimal_separator=decimal_separator,
            rules=rules,
        )
    except BadCell as error:
        raise error.of_lists(lengths) from None
    values[np.isnan(values)] = 1
    return _regrouped(found, lengths), values if len(found.ids) == len(values) else values[found.lengths > 0]


def to_vectors(
    array: pa.Array, size: int, separator: str, decimal_separator: DecimalSeparator | None, rules: CellRules
) -> Floats:
    """Return lists of `size` numbers as a matrix. A blank cell is a row of NaN."""
    lengths, items = items_of(array, separator, rules)
    try:
        values = numbers(
            items, "in which an item is not a number. Fix the row", decimal_separator=decimal_separator, rules=rules
        )
    except BadCell as error:
        raise error.of_lists(lengths) from None
    whole = lengths == size
    has_numbers = np.bincount(np.repeat(np.arange(len(lengths)), lengths), ~np.isnan(values), len(lengths)) > 0
    raise_if_any(has_numbers & ~whole, f"not a list of {size} numbers as the others are. Fix the row")
    vectors = np.full((len(lengths), size), np.nan, np.float32)
    vectors[whole] = values[np.repeat(whole, lengths)].reshape(-1, size)
    return vectors


def items_of(array: pa.Array, separator: str, rules: CellRules = DEFAULT_RULES) -> tuple[Ints, pa.Array]:
    """Return how many items each cell has, and all the items in a row."""
    if is_text(array.type):
        array = split_text(array, separator, rules.brackets, LONGEST_LIST)
    if not is_list(array.type):
        return np.ones(len(array), np.int64), array
    lengths = _filled(pc.list_value_length(array)).astype(np.int64)
    raise_if_any(lengths > LONGEST_LIST, f"which has more than the limit of {LONGEST_LIST:,} ids. Shorten the list")
    return lengths, array.flatten()


def as_lists(lengths: Array, items: pa.Array) -> pa.Array:
    """Return the lists that `items_of` took apart."""
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths, dtype=np.int64)), items)


def _regrouped(items: Bags, lengths: Ints) -> Bags:
    if len(items.ids) < len(items.lengths):
        before = np.append(0, np.cumsum(items.lengths, dtype=np.int64))
        lengths = np.diff(before[np.append(0, np.cumsum(lengths))])
    return Bags(lengths.astype(np.uint32), items.ids)


def _ids(array: pa.Array, rules: CellRules) -> Bags:
    if pa.types.is_integer(array.type):
        bags = _integer_ids(array)
    elif pa.types.is_floating(array.type):
        bags = _float_ids(array)
    elif rules.whole_numbers and has_only_digits(array):
        bags = _text_ids(as_text(array))
    else:
        bags = _text_ids(respelled(array, rules))
        if rules.missing_ids:
            missing = is_among(as_text(array), rules.missing_ids)
            bags = _without(bags, missing[bags.lengths > 0]) if missing.any() else bags
    if rules.pad is not None or numbers_among(rules.missing_ids):
        bags = _without(bags, np.isin(bags.ids, _ids_of_nothing(rules)))
    return bags


@cache
def _ids_of_nothing(rules: CellRules) -> Ids:
    """Return the ids of padding and of numbers that mean "missing". As ids, they match however they are stored."""
    words = [*numbers_among(rules.missing_ids), rules.pad or ""]
    lengths, ids = np.empty(len(words), np.uint32), np.empty(len(words), np.uint64)
    count, _ = encode.text_to_ids(*buffers(respelled(pa.array(words), rules)), ids, lengths)
    return ids[:count]


def _without(bags: Bags, dropped: Array) -> Bags:
    """Return bags of at most one id without the ids that are marked."""
    lengths = bags.lengths.copy()
    lengths[lengths > 0] = ~dropped
    return Bags(lengths, bags.ids[~dropped])


def _integer_ids(array: pa.Array) -> Bags:
    if not array.null_count:
        return Bags(np.ones(len(array), np.uint32), np.asarray(array).astype(np.uint64))
    return Bags(np.asarray(array.is_valid()).astype(np.uint32), np.asarray(array.drop_null()).astype(np.uint64))


def _text_ids(text: pa.Array) -> Bags:
    lengths, ids = np.empty(len(text), np.uint32), np.empty(len(text), np.uint64)
    count, rounded = encode.text_to_ids(*buffers(text), ids, lengths)
    if rounded:
        fault = "an id that a spreadsheet or a float has rounded. Export the column again as text"
        raise BadCell(lengths == ROUNDED, fault, advice="name it in --numeric or --ignore")
    return Bags(lengths, ids[:count])


def _float_ids(array: pa.Array) -> Bags:
    """pandas makes floats of an integer column that has blanks."""
    values = np.asarray(array)
    present, whole = ~np.isnan(values), values == np.floor(values)
    fault = "too large for a float to hold as an id. Store the column as integers or text"
    raise_if_any(np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1), fault, "name it in --numeric")
    ids = np.where(whole, values, 0).astype(np.int64).view(np.uint64)
    if len(fractional := np.flatnonzero(present & ~whole)):
        ids[fractional] = _text_ids(as_text(array.take(fractional))).ids
    return Bags(present.astype(np.uint32), ids[present])


def _filled(integers: pa.Array) -> Array:
    return np.asarray(integers.fill_null(0) if integers.null_count else integers)
