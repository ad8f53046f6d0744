"""A request's JSON as Arrow columns of text. As in JSON Lines, a number keeps its digits and never meets a float."""

import json
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.data.schema import Feature
from sparseloom.errors import choices
from sparseloom.serving.limits import BadRequest, IdCount, Limits
from sparseloom.serving.values import NOT_TEXT, TEXT, ListReader, as_text, choose

CONTEXT_FACTOR = 8
"""A context, repeated for each instance, may come to this many times the limit on a body."""
CONTEXT_BYTES_PER_ID = 32
"""And to this many bytes for each id that a request may have, since a long id takes the room of several."""

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def parse(body: bytes, fields: Sequence[str], limits: Limits) -> dict[str, Any]:
    """Return the body's object, which may have these fields."""
    # Each key and value becomes a Python object of up to 90 bytes, and no other thread runs meanwhile. One of these
    # marks comes before each of them.
    if len(body) > limits.ids and sum(map(body.count, b"[{,:")) > limits.ids:
        raise BadRequest("body", f"has more keys and values than the limit of {limits.ids:,}. Split it", 413)
    try:
        content = _DECODER.decode(body.decode("utf-8-sig"))
    except ValueError as error:
        raise BadRequest("body", f"is not JSON in UTF-8: {error}", 400) from None
    except RecursionError:
        raise BadRequest("body", "is nested too deeply", 400) from None
    if not isinstance(content, dict):
        raise BadRequest("body", f'must be an object with "{fields[0]}"')
    for key in content:
        if key not in fields:
            raise BadRequest(key[:60], f"is no field of this request. {choices(key[:60], fields)}")
    return content


def listed(content: dict[str, Any], field: str, of: str, limits: Limits) -> list[Any]:
    items = content.get(field)
    if not isinstance(items, list):
        raise BadRequest(field, f"{'must' if field in content else 'is missing. It must'} be a list of {of}")
    if len(items) > limits.instances:
        raise BadRequest(field, f"has {len(items):,} items, and the limit is {limits.instances:,}. Split it", 413)
    return items


class Instances:
    """A prediction request. An instance's own value comes before the context's, and one that neither has is blank."""

    def __init__(self, body: bytes, columns: frozenset[str], limits: Limits) -> None:
        content = parse(body, ("instances", "context"), limits)
        rows, context = listed(content, "instances", "objects", limits), content.get("context")
        if not set(map(type, rows)) <= {dict}:
            number = [type(row) is dict for row in rows].index(False)
            raise BadRequest(f"instances[{number}]", "must be an object of columns and their values")
        if not isinstance(context, dict | None):
            raise BadRequest("context", "must be an object of columns and their values")
        self._rows, self._context = rows, context or {}
        self.ids = IdCount(limits)
        self._named = set().union(*rows)
        self._strangers = self._named.union(self._context) - columns
        if self._strangers and (spellings := spellings_of(self._strangers, columns)):
            self._context, *self._rows = (_respelt(each, spellings, columns) for each in (self._context, *rows))
            self._named = set().union(*self._rows)
        check_context(self._context, len(body), len(rows), limits)

    def __len__(self) -> int:
        return len(self._rows)

    def has(self, name: str) -> bool:
        """Return whether any instance or the context has this column, even as a blank."""
        return name in self._named or name in self._context

    def require(self, columns: Sequence[str]) -> None:
        """A column that is nowhere in a request has more likely been forgotten or misspelt than found blank."""
        for name in columns:
            if not self.has(name):
                near = choices(name, sorted(self._strangers)[:100])
                near = f" Is it {near.removeprefix('Did you mean ')}" if near.startswith("Did") else ""
                fault = f"is missing, and no other instance has it, nor the context.{near} For a blank, send null"
                raise BadRequest(f"instances[0].{name}", fault)

    def field(self, name: str, row: int) -> str:
        return f"instances[{row}].{name}" if name in self._rows[row] else f"context.{name}"

    def _values(self, names: Sequence[str]) -> list[Any]:
        if len(self._rows) == 1:
            return list(map((self._context | self._rows[0]).get, names))
        values: list[Any] = []
        for name in names:
            values += map(dict.get, self._rows, repeat(name), repeat(self._context.get(name)))
        return values

    def cells(self, names: Sequence[str]) -> pa.Array:
        """Columns of single values, one after another."""
        values = self._values(names)
        try:
            # A null's text is empty, which means the same, and without the bitmap Arrow needn't fill it in.
            return pa.Array.from_buffers(TEXT, len(values), [None, *pa.array(values, TEXT).buffers()[1:]])
        except NOT_TEXT:
            fields = (self.field(name, row) for name in names for row in range(len(self)))
            return pa.array(list(map(as_text, values, fields)), TEXT)

    def lists(self, feature: Feature) -> pa.Array:
        """Return a column that has several values a cell, and count them."""
        name = feature.name
        if name not in self._named:
            return pa.repeat(self._list_in_context(feature, len(self))[0], len(self))
        lists = self._own_lists(name, ListReader(feature, partial(self.field, name), self.ids.add))
        if self._context.get(name) is None:
            return lists
        has_own = self._has_own(name)
        if has_own.all():
            return lists
        return choose(has_own, lists, self._list_in_context(feature, int(np.count_nonzero(~has_own))))

    def _list_in_context(self, feature: Feature, repeats: int) -> pa.Array:
        """Return an array of the context's one cell, which is read once however many instances take it."""
        reader = ListReader(feature, lambda _: f"context.{feature.name}", lambda count: self.ids.add(count * repeats))
        return reader.of_values([self._context.get(feature.name)])

    def _own_lists(self, name: str, reader: ListReader) -> pa.Array:
        return reader.of_values([row.get(name) for row in self._rows])

    def _has_own(self, name: str) -> Array:
        return np.array([name in row for row in self._rows])


def spellings_of(strangers: set[str], columns: frozenset[str]) -> dict[str, str]:
    """By their folded names, the columns and the objects that hold some. Empty if no stranger is one of those."""
    folded = _folded(columns)
    return folded if any(name.casefold() in folded for name in strangers) else {}


@lru_cache(maxsize=4)
def _folded(columns: frozenset[str]) -> dict[str, str]:
    names = [name[:end] for name in sorted(columns) for end, letter in enumerate(name + ".") if letter == "."]
    return {name.casefold(): name for name in names}


def _respelt(row: dict[str, Any], spellings: dict[str, str], columns: frozenset[str], at: str = "") -> dict[str, Any]:
    """As in files, letter case doesn't matter, and {"user": {"id": 7}} has the column user.id."""
    found = {}
    for key, value in row.items():
        name = at + key if at + key in columns else spellings.get((at + key).casefold())
        if name in columns and (name == at + key or name not in found):
            found[name] = value
        elif name and name not in columns and isinstance(value, dict):
            found |= _respelt(value, spellings, columns, name + ".")
    return found


def check_context(context: dict[str, Any], body_bytes: int, instances: int, limits: Limits) -> None:
    most = min(CONTEXT_FACTOR * limits.body_bytes, CONTEXT_BYTES_PER_ID * limits.ids)
    try:
        if body_bytes * instances > most and len(json.dumps(context)) * instances > most:
            raise BadRequest("context", f"comes to over {most:,} bytes for all instances, the limit. Send fewer", 413)
    except RecursionError:
        raise BadRequest("context", "is nested too deeply") from None
