"""How a bad cell, found in a bare column, comes to be reported with its file, line, column and value."""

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
Result = TypeVar("Result")


class BadCell(Exception):
    """`wrong` marks the cells with this fault. Unless it `may_be_skipped`, the fault is really the column's.

    `fault` ends with what anyone can do about it. `advice` is another way out, by a flag that only a new run takes.
    """

    def __init__(self, wrong: Array, fault: str, may_be_skipped: bool = True, advice: str = "") -> None:
        self.wrong = wrong
        self.fault = fault
        self.may_be_skipped = may_be_skipped
        self.advice = advice

    @property
    def position(self) -> int:
        return int(self.wrong.argmax()) if len(self.wrong) else 0

    def of_lists(self, lengths: Ints) -> "BadCell":
        """From items to the lists that hold them."""
        wrong = np.zeros(len(lengths), bool)
        wrong[np.repeat(np.arange(len(lengths)), lengths)[self.wrong]] = True
        return BadCell(wrong, self.fault, self.may_be_skipped, self.advice)


class BadRows(InputError):
    """The rows of a chunk that are `wrong` could be left out. `cause` is about the first of them."""

    def __init__(self, fault: str, wrong: Array | None = None, advice: str = "") -> None:
        self._fault = fault
        self.cause = f"{fault}, or {advice}." if advice else f"{fault}."
        self.wrong = wrong
        super().__init__(self.cause if wrong is None else f"{self.cause} {MAY_SKIP}")

    def without_advice(self) -> "BadRows":
        """Return the error as it reads once the columns' roles can no longer be changed."""
        return BadRows(self._fault, self.wrong)


def raise_if_any(wrong: Array, fault: str, advice: str = "") -> None:
    if wrong.any():
        raise BadCell(wrong, fault, advice=advice)


def without_bad_cells(read: Callable[[pa.Array], Result], array: pa.Array) -> Result:
    """Return what `read` makes of the cells that it doesn't refuse. The others are reported once there is a schema."""
    while True:
        try:
            return read(array)
        except BadCell as error:
            if not error.may_be_skipped:
                raise
            array = array.filter(~error.wrong)


@contextmanager
def column_errors(kind: str, name: str, chunk: Chunk, locate: Locate) -> Iterator[pa.Array]:
    """One column of a chunk. A bad cell met in the block is reported with its file, line and value."""
    array = chunk.batch.column(name)
    try:
        yield array
    except BadCell as error:
        where, value = locate(int(chunk.rows[error.position])), shown(array[error.position])
        cause = f"""{where}: {kind} "{name}" is {f'"{value}"' if value else "blank"}, {error.fault}"""
        raise BadRows(cause, error.wrong if error.may_be_skipped else None, error.advice) from None


def shown(cell: pa.Scalar, width: int = 60) -> str:
    """A cell on one line, with nothing in it that a terminal would act on."""
    if not cell.is_valid:
        return ""
    if is_list(cell.type):
        text = " ".join(shown(item, width) for item in cell.values[:width])
    elif pa.types.is_struct(cell.type):
        text = ":".join(shown(part, width) for part in cell.values())
    else:
        text = printable(_as_bytes(cell)[: 4 * (width + 1)].decode(errors="replace"))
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
