"""The usual large request, read in a fraction of the time that making a Python object of every value takes."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.data.formats.blocks import gather
from sparseloom.kernels.parse.request_json import PADDING, Names, scan
from sparseloom.serving.limits import BadRequest, IdCount, Limits
from sparseloom.serving.requests import Instances, check_context, parse, spellings_of
from sparseloom.serving.values import ListReader, as_text

SMALLEST = 3000
"""Bytes. Below this, the full parser is quicker."""
_LIST = re.compile(rb'"instances"[ \t\r\n]*:[ \t\r\n]*\[')
_MARK = secrets.token_hex(16)
"""It takes the list's place while the rest is parsed, which shows that the list was the request's own."""


class _Unusual(Exception):
    pass


class Reader:
    def __init__(self, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        columns = [*required, *optional]
        self.required = frozenset(required)
        self.columns = frozenset(columns)
        self.names = Names.of(columns)
        self.numbers = {name: number for number, name in enumerate(columns)}

    def read(self, body: bytes, limits: Limits) -> Instances:
        if len(body) >= SMALLEST:
            with suppress(_Unusual, BadRequest, UnicodeError):
                return Scanned(body, self, limits)
        return Instances(body, self.columns, limits)


class Scanned(Instances):
    def __init__(self, body: bytes, reader: Reader, limits: Limits) -> None:
        numbers, match = reader.numbers, _LIST.search(body)
        self._data, self._numbers = np.frombuffer(body + PADDING, np.uint8), numbers
        most = min(int(np.count_nonzero(self._data == ord("{"))), limits.instances, limits.ids // len(numbers))
        starts, sizes = np.zeros((2, len(numbers), most), np.uint32)
        rows, end = scan(self._data, match.end(), reader.names, starts, sizes) if match else (0, 0)
        if not (match and rows and (body.isascii() or body.decode())):
            raise _Unusual
        content = parse(body[: match.end() - 1] + f'"{_MARK}"'.encode() + body[end:], ("instances", "context"), limits)
        context = content.get("context", {})
        if content.get("instances") != _MARK or not isinstance(context, dict):
            raise _Unusual
        if spellings_of(context.keys() - reader.columns, reader.columns):
            raise _Unusual
        check_context(context, len(body), rows, limits)
        self._starts, self._sizes, self._context = starts[:, :rows], sizes[:, :rows], context
        self.ids = IdCount(limits)
        self._own = self._starts > 0
        self._named = set(compress(numbers, np.ravel(self._own.any(axis=1))))
        if not reader.required <= self._named.union(context):
            raise _Unusual
        self._fill()

    def _fill(self) -> None:
        """Point the values that instances leave out at the context's, which go after the body."""
        added, self._listed = bytearray(), set[str]()
        for name in self._context.keys() & self._numbers:
            value, number = self._context[name], self._numbers[name]
            if isinstance(value, list | dict):
                if name in self._named:
                    raise _Unusual
                self._listed.add(name)
            else:
                text, absent = (as_text(value, name) or "").encode(), ~self._own[number]
                self._starts[number, absent], self._sizes[number, absent] = len(self._data) + len(added), len(text)
                added += text
        if added:
            self._data = np.frombuffer(self._data.tobytes() + added, np.uint8)

    def __len__(self) -> int:
        return int(self._starts.shape[1])

    def field(self, name: str, row: int) -> str:
        return f"instances[{row}].{name}" if self._own[self._numbers[name], row] else f"context.{name}"

    def cells(self, names: Sequence[str]) -> pa.Array:
        if listed := [name for name in names if name in self._listed]:  # A list of one value will do.
            self._context = self._context | {name: as_text(self._context[name], f"context.{name}") for name in listed}
            self._fill()
        numbers = [self._numbers[name] for name in names]
        return gather(self._data, self._starts[numbers].reshape(-1), self._sizes[numbers].reshape(-1), pa.string())

    def _own_lists(self, name: str, reader: ListReader) -> pa.Array:
        number = self._numbers[name]
        sizes = self._sizes[number] * self._own[number]
        return reader.of_text(gather(self._data, np.ascontiguousarray(self._starts[number]), sizes, pa.string()))

    def _has_own(self, name: str) -> Array:
        return np.asarray(self._own[self._numbers[name]])
