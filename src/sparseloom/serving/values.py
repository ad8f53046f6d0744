"""A request's JSON values as the cells that a file would have: text, or lists of text."""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.schema import Feature
from sparseloom.serving.limits import BadRequest, bad_cell

TEXT = pa.string()
LISTS = pa.list_(TEXT)
NOT_TEXT = (pa.ArrowException, UnicodeError)
"""What Arrow raises for a value that isn't plain text. Such a column is then read a value at a time."""

_BYTES_SPLIT_AT_ONCE = 1 << 20


def as_text(value: Any, field: str) -> str | None:
    """Return a single value. Numbers are text already, as they were parsed."""
    if isinstance(value, list) and len(value) <= 1 and not (value and isinstance(value[0], list)):
        value = value[0] if value else None
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | None):
        raise BadRequest(field, f"is {'a list' if isinstance(value, list) else 'an object'}, where one value is needed")
    if value and not value.isascii() and value != value.encode(errors="replace").decode():
        raise BadRequest(field, "has half of a surrogate pair, which is not Unicode")
    return value


def choose(is_first: Array, first: pa.Array, second: pa.Array) -> pa.Array:
    """Return each row's cell from one of two arrays. A `second` of one cell stands for every row."""
    rows = np.arange(len(first))
    return pa.concat_arrays([first, second]).take(np.where(is_first, rows, len(first) + rows % len(second)))


class ListReader:
    """Reads a column that has several values a cell. A blank cell becomes a null or an empty list."""

    def __init__(self, feature: Feature, field: Callable[[int], str], count_ids: Callable[[int], None]) -> None:
        """`field` names a row's cell in a refusal, and `count_ids` is told how many items have been read."""
        self._feature = feature
        self._field = field
        self._count_ids = count_ids

    def of_values(self, values: list[Any]) -> pa.Array:
        kinds = set(map(type, values)) - {NoneType}
        with suppress(*NOT_TEXT):
            if kinds <= {list}:
                return self._counted(pa.array(values, LISTS))
            if kinds == {str}:
                return self.of_text(pa.array(values, TEXT))

        cells = [self._cell(value, self._field(row)) for row, value in enumerate(values)]
        lists = self._counted(pa.array([cell if isinstance(cell, list) else None for cell in cells], LISTS))
        texts = pa.array([cell if isinstance(cell, str) else None for cell in cells], TEXT)
        if texts.null_count == len(texts):
            return lists
        return choose(np.asarray(lists.is_valid()), lists, self.of_text(texts))

    def of_text(self, texts: pa.Array) -> pa.Array:
        """Split text by training's rules. That is done in parts, so that counting can stop it early."""
        sizes = np.asarray(pc.binary_length(texts).fill_null(0))
        cuts = np.flatnonzero(np.diff(sizes.cumsum() // _BYTES_SPLIT_AT_ONCE)) + 1
        parts = []
        for start, stop in pairwise([0, *cuts.tolist(), len(texts)]):
            try:
                lists = self._feature.split(texts[start:stop]).cast(LISTS)
            except BadCell as error:
                raise bad_cell(error, texts[start:stop], self._field(start + error.position)) from None
            if not sizes[start:stop].all():
                lists = lists.take(pa.array(np.arange(stop - start), mask=sizes[start:stop] == 0))
            parts.append(self._counted(lists))
        return pa.concat_arrays(parts)

    def _counted(self, lists: pa.Array) -> pa.Array:
        self._count_ids(len(lists.values))
        return lists

    def _cell(self, value: Any, field: str) -> list[str | None] | str | None:
        weighted = self._feature.role == "weighted"
        if isinstance(value, dict):
            if not weighted:
                raise BadRequest(field, "is an object, where a list of ids is needed")
            value = [[key, weight] for key, weight in value.items()]
        if not isinstance(value, list):
            return as_text(value, field)
        return [_pair(item, field) if weighted else as_text(item, field) for item in value]


def _pair(item: Any, field: str) -> str | None:
    if isinstance(item, dict) and item.keys() == {"id", "weight"}:
        item = [item["id"], item["weight"]]
    if not (isinstance(item, list) and len(item) == 2):
        return as_text(item, field)
    key, weight = (as_text(each, field) or "" for each in item)
    return f"{key}:{weight.replace(':', ';')}"  # A colon in the weight would make part of it the id.
