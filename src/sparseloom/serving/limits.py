"""What one request may cost, and the refusal of a request."""

from typing import NamedTuple

import pyarrow as pa

from sparseloom.data.bad_rows import BadCell, shown
from sparseloom.errors import InputError


class Limits(NamedTuple):
    body_bytes: int = 16 << 20
    instances: int = 10_000
    ids: int = 2_000_000
    """In all of a request's cells, with its context repeated for each instance. Memory grows with this number."""


class BadRequest(InputError):
    def __init__(self, field: str, fault: str, status: int = 422) -> None:
        sentence = f"{field} {fault}" + "." * (not fault.endswith((".", "?")))
        super().__init__(sentence.encode(errors="replace").decode())
        self.field, self.status = field.encode(errors="replace").decode(), status


def bad_cell(error: BadCell, array: pa.Array, field: str) -> BadRequest:
    """Return a cell's fault without the advice that follows it, which is about files and flags."""
    return BadRequest(field, f'is "{shown(array[error.position])}", {error.fault.partition(". ")[0]}')


class IdCount:
    """A request's ids so far. They are counted before they are made, so too many are refused before they take room."""

    def __init__(self, limits: Limits) -> None:
        self._most = limits.ids
        self._count = 0

    def add(self, count: int) -> None:
        self._count += count
        if self._count > self._most:
            fault = f"come to more than the limit of {self._most:,} ids, with the context counted for each"
            raise BadRequest("instances", f"{fault}. Send fewer in one request", 413)
