"""What one request may cost, and the refusal of a request."""

from typing import NamedTuple

import pyarrow as pa

from sparseloom.data.bad_rows import BadCell, shown
from sparseloom.errors import InputError

TOO_LARGE = 413
"""The HTTP status of a request that is beyond a limit."""


class Limits(NamedTuple):
    """The most that one request may have. /v1/model publishes these."""

    body_bytes: int = 16 << 20
    instances: int = 10_000
    ids: int = 2_000_000
    """In all of a request's cells, with its context repeated for each instance. Memory grows with this number."""


class BadRequest(InputError):
    """A fault of a request, which is answered with an HTTP status of 4xx.

    Args:
        field: The part of the request that is at fault, such as "instances[3].price".
        fault: The rest of a sentence that begins with the field, such as "is missing".
        status: The HTTP status.
    """

    def __init__(self, field: str, fault: str, status: int = 422) -> None:
        sentence = f"{field} {fault}"
        if not fault.endswith((".", "?")):
            sentence += "."
        super().__init__(without_surrogates(sentence))
        self.field = without_surrogates(field)
        self.status = status


def without_surrogates(text: str) -> str:
    """Return the text with "?" for each half of a surrogate pair, which JSON can hold and UTF-8 can't."""
    return text.encode(errors="replace").decode()


def bad_cell(error: BadCell, cells: pa.Array, field: str) -> BadRequest:
    """Return a cell's fault without the advice that follows it, which is about files and flags."""
    fault, _, _ = error.fault.partition(". ")
    return BadRequest(field, f'is "{shown(cells[error.position])}", {fault}')


class IdBudget:
    """A request's ids so far. They are counted before they are made, so too many are refused before they take room."""

    def __init__(self, limits: Limits, field: str = "instances") -> None:
        self._field = field
        self._max_ids = limits.ids
        self._spent = 0

    def spend(self, num_ids: int) -> None:
        """Count some more ids, and refuse the request if it now has too many."""
        self._spent += num_ids
        if self._spent > self._max_ids:
            fault = f"has more than the limit of {self._max_ids:,} ids"
            if self._field == "instances":
                fault = f"come to more than the limit of {self._max_ids:,} ids, with the context counted for each"
            raise BadRequest(self._field, f"{fault}. Send fewer in one request", TOO_LARGE)


class RepeatedBudget(IdBudget):
    """The budget of ids that every instance shares. Each counts against the request's once for each instance."""

    def __init__(self, whole: IdBudget, repeats: int) -> None:
        self._whole = whole
        self._repeats = repeats

    def spend(self, num_ids: int) -> None:
        self._whole.spend(num_ids * self._repeats)
