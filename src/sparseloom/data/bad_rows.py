"""How a bad cell, found in a bare column, comes to be reported with its file, line, column and value.

Code that reads an array knows none of those, and raises `BadCell`. `column_errors` turns that into `BadRows`, which is
either shown to the user or, under --on-bad-rows skip, says which rows to drop.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Ints
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.base import MAY_SKIP
from sparseloom.data.formats.chunks import Chunk
from sparseloom.errors import InputError
from sparseloom.notices import printable

Locate: TypeAlias = Callable[[int], str]
"""Returns where a user would find the source's row with this number, such as "a.csv line 12"."""
Result = TypeVar("Result")

_MAX_BYTES_PER_CHARACTER = 4


class BadCell(Exception):
    """Some cells of an array have one fault.

    Args:
        wrong: Marks those cells.
        fault: Follows the cell's value in the message, and ends with what anyone can do: "not 0 or 1. Fix the row".
        may_be_skipped: False if the fault is really the whole column's.
        advice: Another way out, by a flag that only a new run takes.
    """

    def __init__(self, wrong: Array, fault: str, may_be_skipped: bool = True, advice: str = "") -> None:
        self.wrong = wrong
        self.fault = fault
        self.may_be_skipped = may_be_skipped
        self.advice = advice

    @property
    def position(self) -> int:
        """The index of the first bad cell."""
        return int(self.wrong.argmax()) if len(self.wrong) else 0


class BadRows(InputError):
    """Some rows of a chunk are bad. `cause` is about the first, and `wrong` marks all unless they can't be skipped."""

    def __init__(self, fault: str, wrong: Array | None = None, advice: str = "") -> None:
        self._fault = fault
        self.cause = f"{fault}, or {advice}." if advice else f"{fault}."
        self.wrong = wrong
        super().__init__(self.cause if wrong is None else f"{self.cause} {MAY_SKIP}")

    def without_advice(self) -> "BadRows":
        """Return the error as it reads once the columns' roles can no longer be changed."""
        return BadRows(self._fault, self.wrong)

    def without_them(self, chunk: Chunk) -> Chunk:
        """Return the chunk that the error is about, less its bad rows."""
        assert self.wrong is not None
        is_valid = ~self.wrong
        return Chunk(chunk.batch.filter(is_valid), chunk.rows[is_valid])


def raise_if_any(wrong: Array, fault: str, advice: str = "") -> None:
    """Raise a `BadCell` if any cell is marked."""
    if wrong.any():
        raise BadCell(wrong, fault, advice=advice)


def without_bad_cells(read: Callable[[pa.Array], Result], cells: pa.Array) -> Result:
    """Return what `read` makes of the cells that it doesn't refuse. The others are reported once there is a schema."""
    while True:
        try:
            return read(cells)
        except BadCell as error:
            if not error.may_be_skipped:
                raise
            cells = cells.filter(~error.wrong)


@contextmanager
def item_errors(lengths: Ints) -> Iterator[None]:
    """Blame a bad item that is met in the block on the list that holds it. The lists have these lengths."""
    try:
        yield
    except BadCell as error:
        list_indices = np.repeat(np.arange(len(lengths)), lengths)
        wrong_lists = np.zeros(len(lengths), bool)
        wrong_lists[list_indices[error.wrong]] = True
        raise BadCell(wrong_lists, error.fault, error.may_be_skipped, error.advice) from None


@contextmanager
def column_errors(kind: str, name: str, chunk: Chunk, locate: Locate) -> Iterator[pa.Array]:
    """Give one column of a chunk, and report a bad cell that is met in the block with its file, line and value.

    `kind` is the message's word for the column, as in: a.csv line 12: label "click" is "2", not 0 or 1.
    """
    cells = chunk.batch.column(name)
    try:
        yield cells
    except BadCell as error:
        where = locate(int(chunk.rows[error.position]))
        text = shown(cells[error.position])
        value = f'"{text}"' if text else "blank"
        wrong = error.wrong if error.may_be_skipped else None
        raise BadRows(f'{where}: {kind} "{name}" is {value}, {error.fault}', wrong, error.advice) from None


def shown(cell: pa.Scalar, width: int = 60) -> str:
    """Return a cell on one line of at most this width, with nothing in it that a terminal would act on."""
    if not cell.is_valid:
        return ""
    if is_list(cell.type):
        text = " ".join(shown(item, width) for item in cell.values[:width])
    elif pa.types.is_struct(cell.type):
        text = ":".join(shown(field, width) for field in cell.values())
    else:
        start = _as_bytes(cell)[: _MAX_BYTES_PER_CHARACTER * (width + 1)]
        text = printable(start.decode(errors="replace"))
    return text if len(text) <= width else text[: width - 3] + "..."


def _as_bytes(cell: pa.Scalar) -> bytes:
    """Let Arrow write the value, as Python has none for a date after the year 9999, or for text that isn't UTF-8."""
    if isinstance(cell, pa.ExtensionScalar):
        return str(cell.as_py()).encode()
    try:
        text = cell if isinstance(cell, pa.BinaryScalar) else cell.cast(pa.string())
    except pa.ArrowException:
        return f"<{cell.type}>".encode()
    return bytes(text.as_buffer())
