"""A request's JSON as Arrow columns of text. As in JSON Lines, a number keeps its digits and never meets a float."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.data.features.feature import Feature
from sparseloom.errors import choices
from sparseloom.serving.limits import TOO_LARGE, BadRequest, IdBudget, Limits, RepeatedBudget
from sparseloom.serving.values import ListReader, as_cells, choose

CONTEXT_FACTOR = 8
"""A context, repeated for each instance, may come to this many times the limit on a body."""
CONTEXT_BYTES_PER_ID = 32
"""A context may also come to at most this many bytes for each id allowed, since a long id takes the room of several."""
MAX_QUOTED_LENGTH = 60
"""How much of a name that a client made up is repeated in a refusal."""

PREDICT_FIELDS = ("instances", "context", "include_unknown")

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_NOT_AN_OBJECT = "must be an object of columns and their values"


def parse_body(body: bytes, fields: Sequence[str], limits: Limits) -> dict[str, Any]:
    """Return the body's object, which may have only these fields. Its numbers are left as text."""
    # Each key and value becomes a Python object of up to 90 bytes, and no other thread runs meanwhile. One of these
    # marks comes before each of them.
    if len(body) > limits.ids and sum(map(body.count, b"[{,:")) > limits.ids:
        raise BadRequest("body", f"has more keys and values than the limit of {limits.ids:,}. Split it", TOO_LARGE)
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
            quoted = key[:MAX_QUOTED_LENGTH]
            raise BadRequest(quoted, f"is no field of this request. {choices(quoted, fields)}")
    return content


def list_field(content: dict[str, Any], field: str, item_kind: str, limits: Limits) -> list[Any]:
    """Return a field that must be a list of at most `limits.instances` items. `item_kind` is for its refusal."""
    if field not in content:
        raise BadRequest(field, f"is missing. It must be a list of {item_kind}")
    items = content[field]
    if not isinstance(items, list):
        raise BadRequest(field, f"must be a list of {item_kind}")
    if len(items) > limits.instances:
        fault = f"has {len(items):,} items, and the limit is {limits.instances:,}. Split it"
        raise BadRequest(field, fault, TOO_LARGE)
    return items


def switch(content: dict[str, Any], field: str) -> bool:
    """Return a field that must be true or false, and is false if it is left out."""
    value = content.get(field)
    if not isinstance(value, bool | None):
        raise BadRequest(field, "must be true or false")
    return bool(value)


def check_context(context: dict[str, Any], body_bytes: int, num_instances: int, limits: Limits) -> None:
    """Refuse a context that would take too much memory once it is repeated for each instance."""
    max_bytes = min(CONTEXT_FACTOR * limits.body_bytes, CONTEXT_BYTES_PER_ID * limits.ids)
    if body_bytes * num_instances <= max_bytes:  # The usual case, which needs no measuring.
        return
    try:
        context_bytes = len(json.dumps(context))
    except RecursionError:
        raise BadRequest("context", "is nested too deeply") from None
    if context_bytes * num_instances > max_bytes:
        fault = f"comes to over {max_bytes:,} bytes for all instances, the limit. Send fewer"
        raise BadRequest("context", fault, TOO_LARGE)


class Instances(ABC):
    """A request for predictions, read by column.

    An instance's own value comes before the context's, and one that neither has is blank:

        {"context": {"user": 7}, "instances": [{"item": "a"}, {"user": 8}]}

        cells(["user", "item"])   ["7", "8", "a", ""]

    Args:
        context: The context's values, by column.
        instance_columns: The names that any instance has.
        model_columns: The columns that the model reads.
        id_budget: What its ids are counted against.
    """

    include_unknown = False
    """Whether the request asks which of its ids are unknown."""

    def __init__(
        self, context: dict[str, Any], instance_columns: set[str], model_columns: frozenset[str], id_budget: IdBudget
    ) -> None:
        self._context = context
        self._instance_columns = instance_columns
        self._model_columns = model_columns
        self.id_budget = id_budget

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of instances."""

    @abstractmethod
    def cells(self, names: Sequence[str]) -> pa.Array:
        """Return columns of single values as text, one column after another."""

    @abstractmethod
    def instance_has(self, name: str, instance: int) -> bool:
        """Return whether an instance has its own value for a column."""

    @abstractmethod
    def instances_having(self, name: str) -> Array:
        """Return `instance_has` for every instance."""

    @abstractmethod
    def lists_in_instances(self, name: str, reader: ListReader) -> pa.Array:
        """Return the instances' own lists for a column, with blanks where they have none."""

    @property
    def varying_columns(self) -> frozenset[str]:
        """The model's columns for which any instance has a value of its own."""
        return self._model_columns.intersection(self._instance_columns)

    def context_alone(self) -> "Instances":
        """Return the context as a single instance, from which to read once what no instance has a value for."""
        return _ContextInstance(self._context, set(), self._model_columns, RepeatedBudget(self.id_budget, len(self)))

    def has(self, name: str) -> bool:
        """Return whether any instance or the context has this column, even as a blank."""
        return name in self._instance_columns or name in self._context

    def field(self, name: str, instance: int) -> str:
        """Return the place in the request that an instance's value comes from, for a refusal."""
        if self.instance_has(name, instance):
            return f"instances[{instance}].{name}"
        return f"context.{name}"

    def require(self, columns: Sequence[str]) -> None:
        """Refuse a request that has one of these nowhere: it has more likely been forgotten or misspelt than blank."""
        if self._instance_columns.union(self._context).issuperset(columns):
            return
        for name in columns:
            if not self.has(name):
                hint = self._spelling_hint(name)
                fault = f"is missing, and no other instance has it, nor the context.{hint} For a blank, send null"
                raise BadRequest(f"instances[0].{name}", fault)

    def _spelling_hint(self, name: str) -> str:
        suggestion = choices(name, sorted(self.unknown_columns())[:100])
        if not suggestion.startswith("Did you mean "):
            return ""
        return f" Is it {suggestion.removeprefix('Did you mean ')}"

    def unknown_columns(self) -> set[str]:
        """Return the names in the request that the model doesn't read."""
        return self._instance_columns.union(self._context) - self._model_columns

    def lists(self, feature: Feature) -> pa.Array:
        """Return a column that has several values a cell, and count them against the budget."""
        name = feature.name
        if name not in self._instance_columns:
            [shared] = self._list_in_context(feature, repeats=len(self))
            return pa.repeat(shared, len(self))

        reader = ListReader(feature, field_of=partial(self.field, name), count_ids=self.id_budget.spend)
        lists = self.lists_in_instances(name, reader)
        if self._context.get(name) is None:
            return lists
        has_own_list = self.instances_having(name)
        num_without = int(np.count_nonzero(~has_own_list))
        if not num_without:
            return lists
        return choose(has_own_list, lists, self._list_in_context(feature, repeats=num_without))

    def _list_in_context(self, feature: Feature, repeats: int) -> pa.Array:
        """Return an array of the context's one cell, which is read once however many instances take it."""
        reader = ListReader(
            feature,
            field_of=lambda _: f"context.{feature.name}",
            count_ids=lambda count: self.id_budget.spend(count * repeats),
        )
        return reader.from_values([self._context.get(feature.name)])


class _ContextInstance(Instances):
    """One instance that has no value of its own."""

    def __len__(self) -> int:
        return 1

    def cells(self, names: Sequence[str]) -> pa.Array:
        return as_cells(list(map(self._context.get, names)), (f"context.{name}" for name in names))

    def instance_has(self, name: str, instance: int) -> bool:
        return False

    def instances_having(self, name: str) -> Array:
        return np.zeros(1, np.bool_)

    def lists_in_instances(self, name: str, reader: ListReader) -> pa.Array:
        return reader.from_values([None])


class ParsedInstances(Instances):
    """Instances as Python's JSON parser gives them. This reads any request, and finds every fault of a bad one."""

    def __init__(self, body: bytes, model_columns: frozenset[str], limits: Limits) -> None:
        content = parse_body(body, PREDICT_FIELDS, limits)
        self._objects = list_field(content, "instances", "objects", limits)
        if not set(map(type, self._objects)) <= {dict}:
            number = [type(instance) is dict for instance in self._objects].index(False)
            raise BadRequest(f"instances[{number}]", _NOT_AN_OBJECT)
        context = content.get("context")
        if not isinstance(context, dict | None):
            raise BadRequest("context", _NOT_AN_OBJECT)
        super().__init__(context or {}, set().union(*self._objects), model_columns, IdBudget(limits))
        self.include_unknown = switch(content, "include_unknown")

        self._unknown_as_sent = super().unknown_columns()
        if self._unknown_as_sent and needs_respelling(self._unknown_as_sent, model_columns):
            self._context = respell(self._context, model_columns)
            self._objects = [respell(instance, model_columns) for instance in self._objects]
            self._instance_columns = set().union(*self._objects)
        check_context(self._context, len(body), len(self._objects), limits)

    def __len__(self) -> int:
        return len(self._objects)

    def unknown_columns(self) -> set[str]:
        return self._unknown_as_sent

    def cells(self, names: Sequence[str]) -> pa.Array:
        fields = (self.field(name, instance) for name in names for instance in range(len(self)))
        return as_cells(self._values(names), fields)

    def _values(self, names: Sequence[str]) -> list[Any]:
        # `map` keeps both loops out of Python.
        if len(self._objects) == 1:
            merged = self._context | self._objects[0]
            return list(map(merged.get, names))
        values: list[Any] = []
        for name in names:
            default = self._context.get(name)
            values += map(dict.get, self._objects, repeat(name), repeat(default))
        return values

    def instance_has(self, name: str, instance: int) -> bool:
        return name in self._objects[instance]

    def instances_having(self, name: str) -> Array:
        return np.array([name in instance for instance in self._objects])

    def lists_in_instances(self, name: str, reader: ListReader) -> pa.Array:
        return reader.from_values([instance.get(name) for instance in self._objects])


def needs_respelling(unknown_columns: set[str], model_columns: frozenset[str]) -> bool:
    """Return whether any of a request's unknown names is a column in another letter case, or an object with some."""
    spellings = _spellings(model_columns)
    return any(name.casefold() in spellings for name in unknown_columns)


@lru_cache(maxsize=4)
def _spellings(model_columns: frozenset[str]) -> dict[str, str]:
    """Return the columns and the objects that hold some, by their folded names: User.Id gives User and User.Id."""
    spellings = {}
    for column in sorted(model_columns):
        parts = column.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            spellings[name.casefold()] = name
    return spellings


def respell(values: dict[str, Any], model_columns: frozenset[str], prefix: str = "") -> dict[str, Any]:
    """Return an object's values under the model's own names.

    As in files, letter case doesn't matter, and {"user": {"id": 7}} has the column user.id.
    """
    spellings = _spellings(model_columns)
    respelt = {}
    for key, value in values.items():
        path = prefix + key
        if path in model_columns:  # The exact spelling wins over any other.
            respelt[path] = value
            continue
        name = spellings.get(path.casefold())
        if name in model_columns:
            respelt.setdefault(name, value)
        elif name and isinstance(value, dict):
            respelt |= respell(value, model_columns, name + ".")
    return respelt
