"""The usual large request, read in a fraction of the time that making a Python object of every value takes."""

import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.data.formats.blocks import gather
from sparseloom.kernels.parse.request_json import PADDING, Names, scan
from sparseloom.serving.limits import BadRequest, IdBudget, Limits
from sparseloom.serving.requests import (
    PREDICT_FIELDS,
    Instances,
    ParsedInstances,
    check_context,
    needs_respelling,
    parse_body,
    switch,
)
from sparseloom.serving.values import ListReader, as_text

MIN_SCANNED_BYTES = 3000
"""Below this size, the full parser is quicker."""

_START_OF_INSTANCES = re.compile(rb'"instances"[ \t\r\n]*:[ \t\r\n]*\[')
_PLACEHOLDER = secrets.token_hex(16)
"""It takes the list's place while the rest is parsed, which shows that the list was the request's own."""


class _UnusualRequest(Exception):
    """The request may be good or bad, but only the full parser can tell."""


class RequestReader:
    """Reads the bodies of one model's requests for predictions.

    Args:
        required: The columns that a request must have.
        optional: Those that it may have too.
    """

    def __init__(self, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        columns = [*required, *optional]
        self.required = frozenset(required)
        self.columns = frozenset(columns)
        self.column_numbers = {name: number for number, name in enumerate(columns)}
        self.name_table = Names.of(columns)

    def read(self, body: bytes, limits: Limits) -> Instances:
        """Return a body's instances. Every refusal is left to the full parser, so that it is worded in one way."""
        if len(body) >= MIN_SCANNED_BYTES:
            with suppress(_UnusualRequest, BadRequest, UnicodeError):
                return ScannedInstances(body, self, limits)
        return ParsedInstances(body, self.columns, limits)


class ScannedInstances(Instances):
    """Instances whose values are left where they are in the body.

    A kernel finds them: column c of instance i is the `_sizes[c, i]` bytes of `_text` from `_starts[c, i]`.
    """

    def __init__(self, body: bytes, reader: RequestReader, limits: Limits) -> None:
        self._column_numbers = reader.column_numbers
        self._text = np.frombuffer(body + PADDING, np.uint8)
        list_start, list_end = self._scan(body, reader, limits)

        content = _parse_the_rest(body, list_start, list_end, limits)
        context = content.get("context", {})
        self.include_unknown = switch(content, "include_unknown")
        if needs_respelling(context.keys() - reader.columns, reader.columns):
            raise _UnusualRequest
        check_context(context, len(body), len(self), limits)

        self._is_in_instance = self._starts > 0  # [columns, instances]. No value starts at the body's first byte.
        instance_columns = set(compress(self._column_numbers, np.ravel(self._is_in_instance.any(axis=1)).tolist()))
        if not reader.required <= instance_columns.union(context):
            raise _UnusualRequest
        super().__init__(context, instance_columns, reader.columns, IdBudget(limits))

        in_both = instance_columns.intersection(context)
        if any(isinstance(context[name], list | dict) for name in in_both):
            raise _UnusualRequest
        self._unfilled = set(context)
        self._fill_from_context(in_both)

    def _scan(self, body: bytes, reader: RequestReader, limits: Limits) -> tuple[int, int]:
        """Find every instance's values, and return where the list of instances starts and ends in the body."""
        match = _START_OF_INSTANCES.search(body)
        if not match:
            raise _UnusualRequest
        num_columns = len(self._column_numbers)
        num_objects = int(np.count_nonzero(self._text == ord("{")))
        capacity = min(num_objects, limits.instances, limits.ids // num_columns)
        starts, sizes = np.zeros((2, num_columns, capacity), np.uint32)

        num_instances, list_end = scan(self._text, match.end(), reader.name_table, starts, sizes)
        if not num_instances:
            raise _UnusualRequest
        if not body.isascii():
            body.decode()  # The kernel doesn't check that it is UTF-8.
        self._starts = starts[:, :num_instances]
        self._sizes = sizes[:, :num_instances]
        return match.end() - 1, list_end

    def _fill_from_context(self, names: Iterable[str]) -> None:
        """Point the values that instances leave out of some columns at the context's, which go after the body."""
        added = bytearray()
        for name in filter(self._unfilled.__contains__, names):
            self._unfilled.remove(name)
            text = (as_text(self._context[name], f"context.{name}") or "").encode()
            column = self._column_numbers[name]
            left_out = ~self._is_in_instance[column]
            self._starts[column, left_out] = len(self._text) + len(added)
            self._sizes[column, left_out] = len(text)
            added += text
        if added:
            self._text = np.frombuffer(self._text.tobytes() + added, np.uint8)

    def __len__(self) -> int:
        return int(self._starts.shape[1])

    def cells(self, names: Sequence[str]) -> pa.Array:
        self._fill_from_context(names)
        columns = [self._column_numbers[name] for name in names]
        starts = self._starts[columns].reshape(-1)
        sizes = self._sizes[columns].reshape(-1)
        return gather(self._text, starts, sizes, pa.string())

    def instance_has(self, name: str, instance: int) -> bool:
        return bool(self._is_in_instance[self._column_numbers[name], instance])

    def instances_having(self, name: str) -> Array:
        return np.asarray(self._is_in_instance[self._column_numbers[name]])

    def lists_in_instances(self, name: str, reader: ListReader) -> pa.Array:
        column = self._column_numbers[name]
        starts = np.ascontiguousarray(self._starts[column])
        sizes = self._sizes[column] * self._is_in_instance[column]  # Without those that the context filled in.
        return reader.from_text(gather(self._text, starts, sizes, pa.string()))


def _parse_the_rest(body: bytes, list_start: int, list_end: int, limits: Limits) -> dict[str, Any]:
    """Parse what is around the list of instances."""
    rest = body[:list_start] + f'"{_PLACEHOLDER}"'.encode() + body[list_end:]
    content = parse_body(rest, PREDICT_FIELDS, limits)
    context = content.get("context", {})
    if content.get("instances") != _PLACEHOLDER or not isinstance(context, dict):
        raise _UnusualRequest
    return content
