"""What the text and the binary blocks of a TensorNet table have in common: a header, and rows with counts."""

import re
from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.row_files import Rows
from sparseloom.fs.files import Location
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.kernels.table.hash_index import MINUTES
from sparseloom.tools.tensornet import layout
from sparseloom.tools.tensornet.layout import Block
from sparseloom.tools.tensornet.optimizers import NAMES

BINARY_HEADER_BYTES = 4

_MAX_DIM = 1 << 16
_TEXT_HEADER = re.compile(rb"opt_name:(\w+)\r?\ndim:([0-9]{1,5})\r?\n")

BlockRows: TypeAlias = Generator[tuple[Block, Rows], None, bool]
"""Yields a block's rows, some at a time, and then returns whether the block ends in a spare newline."""


class Header(NamedTuple):
    """What the start of a block shows."""

    is_binary: bool
    kind: str | None
    """None where the block doesn't name its optimizer."""
    dim: int
    """0 for an empty block without a header."""
    size: int
    """The bytes before the first row."""
    is_empty: bool

    def matches(self, other: "Header") -> bool:
        """Return whether both blocks can belong to one table."""
        return self.is_binary == other.is_binary and self.kind == other.kind and self.dim == other.dim


def read_header(path: Location) -> Header:
    """Tell a block's layout from its first bytes."""
    with layout.unzipped(path) as file:
        data = file.read(64)
        match = _TEXT_HEADER.match(data)
        if match:
            name = match[1].decode()
            dim = int(match[2])
            if name.lower() not in NAMES or not 0 < dim <= _MAX_DIM:
                raise damaged(path, f"names the optimizer {name} and the dim {dim}")
            is_empty = not data[match.end() :].strip()
            return Header(is_binary=False, kind=name.lower(), dim=dim, size=match.end(), is_empty=is_empty)

        dim = int.from_bytes(data[:BINARY_HEADER_BYTES], "little")
        if len(data) >= BINARY_HEADER_BYTES and 0 < dim <= _MAX_DIM:
            is_empty = len(data) <= BINARY_HEADER_BYTES + 1  # With the spare newline.
            return Header(is_binary=True, kind=None, dim=dim, size=BINARY_HEADER_BYTES, is_empty=is_empty)

        # The oldest blocks are text without a header.
        if data == b"\n":
            return Header(is_binary=False, kind=None, dim=0, size=0, is_empty=True)
        if re.match(rb"[0-9]+\t", data):
            first_line = (data + file.readline()).partition(b"\n")[0]
            return Header(is_binary=False, kind=None, dim=_dim_of_row(first_line.split()), size=0, is_empty=False)
    raise damaged(path, "doesn't begin as a block of rows does" if data else "is empty")


def _dim_of_row(fields: list[bytes]) -> int:
    """Return the dim of a text row of AdaGrad's: its second field, if that leaves room for the other fields.

    Otherwise the row is an id, the weights, their sum of squares and a show.
    """
    if len(fields) > 1 and fields[1].isdigit():
        stated_dim = int(fields[1])
        if 4 <= len(fields) - stated_dim <= 6:
            return max(stated_dim, 1)
    return max(len(fields) - 3, 1)


def sums_of_squares(state: Array, kind: str) -> Array:
    """Return the part of the optimizer's state that can't be negative: all of AdaGrad's, or else its second half."""
    return state if kind == "adagrad" else state[:, state.shape[1] // 2 :]


def make_rows(ids: Array, weights: Array, state: Array, show: Array, idle_days: Any = 0, click: Any = 0) -> Rows:
    """Return TensorNet's fields as the store's rows. Not every layout has idle days and clicks."""
    counts = np.empty((len(ids), 2))
    counts[:, 0] = show + 0.0  # Adding takes the sign off a zero.
    counts[:, 1] = click + 0.0
    idle = np.empty(len(ids), np.uint32)
    idle[:] = np.clip(np.float64(MINUTES_A_DAY) * idle_days, 0, MINUTES)
    return Rows(ids=np.ascontiguousarray(ids), counts=counts, idle=idle, weights=weights, state=state)
