"""How a bad cell, found in a bare column, comes to be reported with its file, line, column and value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from sparseloom.data.base import MAY_SKIP, Chunk, is_list
from sparseloom.errors import InputError
from sparseloom.kernels.jit import Array, Ints
from sparseloom.notices import printable

Locate: TypeAlias = Callable[[int], str]


class BadCell(Exception):
    """`wrong` marks the cells with this fault. Unless it `may_be_skipped`, the fault is really the column's."""

    def __init__(self, wrong: Array, fault: str, may_be_skipped: bool = True) -> None:
        self.wrong, self.fault, self.may_be_skipped = wrong, fault, may_be_skipped

    @property
    def position(self) -> int:
        return int(self.wrong.argmax()) if len(self.wrong) else 0

    def of_lists(self, lengths: Ints) -> "BadCell":
        """From items to the lists that hold them."""
        wrong = np.zeros(len(lengths), bool)
        wrong[np.repeat(np.arange(len(lengths)), lengths)[self.wrong]] = True
        return BadCell(wrong, self.fault, self.may_be_skipped)


class BadRows(InputError):
    """The rows of a chunk that are `wrong` could be left out. `cause` is about the first of them."""

    def __init__(self, cause: str, wrong: Array | None = None) -> None:
        super().__init__(cause if wrong is None else f"{cause} {MAY_SKIP}")
        self.cause, self.wrong = cause, wrong


def refuse(wrong: Array, fault: str) -> None:
    if wrong.any():
        raise BadCell(wrong, fault)


@contextmanager
def reading(kind: str, name: str, chunk: Chunk, locate: Locate) -> Iterator[pa.Array]:
    """One column of a chunk. A bad cell met in the block is reported with its file, line and value."""
    array = chunk.batch.column(name)
    try:
        yield array
    except BadCell as error:
        where, value = locate(int(chunk.rows[error.position])), shown(array[error.position])
        cause = f"""{where}: {kind} "{name}" is {f'"{value}"' if value else "blank"}, {error.fault}."""
        raise BadRows(cause, error.wrong if error.may_be_skipped else None) from None


def shown(cell: pa.Scalar, width: int = 60) -> str:
    """A cell on one line, with nothing in it that a terminal would act on."""
    if not cell.is_valid:
        return ""
    if is_list(cell.type):
        text = " ".join(shown(item, width) for item in cell.values[:width])
    elif pa.types.is_struct(cell.type):
        text = ":".join(shown(part, width) for part in cell.values())
    elif pa.types.is_floating(cell.type):
        text = cell.cast(pa.string()).as_py()
    else:
        value = cell.as_py()
        text = printable(value[: width + 1].decode(errors="replace") if isinstance(value, bytes) else str(value))
    return text if len(text) <= width else text[: width - 3] + "..."
