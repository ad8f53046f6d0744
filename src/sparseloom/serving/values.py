"""A request's JSON values as the cells that a file would have: text, or lists of text."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.features.feature import Feature
from sparseloom.serving.limits import BadRequest, bad_cell, without_surrogates

TEXT = pa.string()
LISTS = pa.list_(TEXT)
NOT_TEXT = (pa.ArrowException, UnicodeError)
"""What Arrow raises for a value that isn't plain text. Such a column is then read a value at a time."""

_BYTES_SPLIT_AT_ONCE = 1 << 20


def as_text(value: Any, field: str) -> str | None:
    """Return a single value as a cell, or refuse it under the name `field`.

    Numbers are text already, as they were parsed. A list of one value stands for that value, and an empty one is blank.
    """
    if isinstance(value, list):
        if not value:
            return None
        if len(value) > 1 or isinstance(value[0], list):
            raise BadRequest(field, "is a list, where one value is needed")
        value = value[0]

    if value is None:
        return None
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        raise BadRequest(field, "is an object, where one value is needed")
    if not value.isascii() and value != without_surrogates(value):
        raise BadRequest(field, "has half of a surrogate pair, which is not Unicode")
    return value


def as_cells(values: list[Any], fields: Iterable[str]) -> pa.Array:
    """Return single values as a column of text. `fields` names each, and is read only if some aren't plain text."""
    try:
        _, offsets, text = pa.array(values, TEXT).buffers()
    except NOT_TEXT:
        return pa.array(list(map(as_text, values, fields)), TEXT)
    # A null's text is empty, which means the same, and without the bitmap Arrow needn't fill it in.
    return pa.Array.from_buffers(TEXT, len(values), [None, offsets, text])


def choose(takes_first: Array, first: pa.Array, second: pa.Array) -> pa.Array:
    """Return each instance's cell from one of two arrays. A `second` of one cell stands for every instance."""
    first_positions = np.arange(len(first))
    second_positions = len(first) + first_positions % len(second)
    return pa.concat_arrays([first, second]).take(np.where(takes_first, first_positions, second_positions))


class ListReader:
    """Reads a column that has several values a cell. A blank cell becomes a null or an empty list.

    Args:
        feature: The column's feature, which has the rules for splitting text.
        field_of: Returns the name of an instance's cell, for a refusal.
        count_ids: Is told how many items have been read, and may refuse the request.
    """

    def __init__(self, feature: Feature, field_of: Callable[[int], str], count_ids: Callable[[int], None]) -> None:
        self._feature = feature
        self._field_of = field_of
        self._count_ids = count_ids

    def from_values(self, values: list[Any]) -> pa.Array:
        """Return the lists in parsed JSON values, each of which may be a list or text to split."""
        types = set(map(type, values)) - {NoneType}
        with suppress(*NOT_TEXT):
            if types <= {list}:
                return self._counted(pa.array(values, LISTS))
            if types == {str}:
                return self.from_text(pa.array(values, TEXT))
        return self._from_mixed_values(values)

    def _from_mixed_values(self, values: list[Any]) -> pa.Array:
        cells = [self._as_cell(value, self._field_of(instance)) for instance, value in enumerate(values)]
        lists = self._counted(pa.array([cell if isinstance(cell, list) else None for cell in cells], LISTS))
        texts = pa.array([cell if isinstance(cell, str) else None for cell in cells], TEXT)
        if texts.null_count == len(texts):
            return lists
        return choose(np.asarray(lists.is_valid()), lists, self.from_text(texts))

    def from_text(self, texts: pa.Array) -> pa.Array:
        """Split text by training's rules. That is done in parts, so that counting can stop it early."""
        sizes = np.asarray(pc.binary_length(texts).fill_null(0))
        part_numbers = sizes.cumsum() // _BYTES_SPLIT_AT_ONCE
        part_starts = np.flatnonzero(np.diff(part_numbers)) + 1
        parts = []
        for start, stop in pairwise([0, *part_starts.tolist(), len(texts)]):
            part = texts[start:stop]
            try:
                lists = self._feature.split(part).cast(LISTS)
            except BadCell as error:
                raise bad_cell(error, part, self._field_of(start + error.position)) from None
            is_blank = sizes[start:stop] == 0
            if is_blank.any():
                lists = lists.take(pa.array(np.arange(len(part)), mask=is_blank))
            parts.append(self._counted(lists))
        return pa.concat_arrays(parts)

    def _counted(self, lists: pa.Array) -> pa.Array:
        self._count_ids(len(lists.values))
        return lists

    def _as_cell(self, value: Any, field: str) -> list[str | None] | str | None:
        is_weighted = self._feature.role == "weighted"
        if isinstance(value, dict):
            if not is_weighted:
                raise BadRequest(field, "is an object, where a list of ids is needed")
            value = [[key, weight] for key, weight in value.items()]
        if not isinstance(value, list):
            return as_text(value, field)
        read_item = _weighted_item if is_weighted else as_text
        return [read_item(item, field) for item in value]


def _weighted_item(item: Any, field: str) -> str | None:
    """Return "id:weight" for an item that is ["id", weight], {"id": ..., "weight": ...} or such text already."""
    if isinstance(item, dict) and item.keys() == {"id", "weight"}:
        item = [item["id"], item["weight"]]
    is_pair = isinstance(item, list) and len(item) == 2
    if not is_pair:
        return as_text(item, field)
    key = as_text(item[0], field) or ""
    weight = as_text(item[1], field) or ""
    return f"{key}:{weight.replace(':', ';')}"  # A colon in the weight would make part of it the id.
