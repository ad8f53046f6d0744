"""TensorNet's dense table: all trainable variables in order of name, flat, with their optimizer's state.

Each rank has a text file with its share, in eight blocks of a line for each element:

    total_elements:161
    rank_num:2
    opt_name:Adam           or AdaGrad, which has no powers
    array_size:11
    beta1_power:0.9
    beta2_power:0.999
    0.25 0.01 0.0001        the weight, m and v; for AdaGrad the weight, D, G and m

In a store, each variable's value is a dense parameter under its own name. What an optimizer trains is another, under
`trained_name`, so a model can change its optimizer.
"""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Floats, ceil_div
from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.checkpoint.row_files import Rows
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.store.dense import as_rows, first_rows
from sparseloom.store.initializers import Constant
from sparseloom.store.optimizers import SGD, Optimizer
from sparseloom.store.spec import DENSE, TableSpec
from sparseloom.tools.tensornet import layout, text
from sparseloom.tools.tensornet.layout import BLOCKS, DENSE_TABLE
from sparseloom.tools.tensornet.optimizers import NAMES

Shape = tuple[int, ...]
Parameter = tuple[TableSpec, Rows]
"""A dense parameter as a store holds it."""

TRAINED = f"{DENSE}{DENSE_TABLE}/"
"""What every `trained_name` starts with."""
UNNAMED = "all"
"""In place of a variable's name, for a whole table whose variables aren't known."""
ITERATIONS = "optimizer/iterations"
"""The name of the parameter that holds Keras's count of steps."""

_FILE_HEADER = re.compile(rb"total_elements:([0-9]+)\s+rank_num:([0-9]+)\s")
_BLOCK = re.compile(
    rb"(?P<optimizer>Adam|AdaGrad)\s+array_size:(?P<size>[0-9]+)\n"
    rb"(?:beta1_power:(?P<power1>\S+)\s+beta2_power:(?P<power2>\S+)\n)?(?P<lines>.*)",
    re.DOTALL,
)
_FIELD_ORDER = {"adam": (0, 1, 2), "adagrad": (0, 3, 2, 1)}
"""The column of `DenseTable.values` that each field of a line is. Each order is its own inverse."""


def trained_name(kind: str, name: str) -> str:
    """Return the store's name for the copy of a variable that an optimizer of this kind trains."""
    return f"{TRAINED}{kind}/{name}"


def in_table_order(names: Iterable[str]) -> list[str]:
    """Sort variables' names as TensorNet does, which sees them with TensorFlow's ":0" at the end."""
    return sorted(names, key=lambda name: name + ":0")


def unique_name(name: str, taken: Container[str]) -> str:
    """Return `name`, or if that is taken "name#2", "name#3" and so on. TensorFlow lets variables share a name."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}#{number}"
    return candidate


def as_floats(value: Array) -> Floats:
    """Return a variable as a store holds it. Other types than float32 go as their bits, sixteen to a float."""
    if value.dtype == np.float32:
        return value
    even_length = value.nbytes + value.nbytes % 2
    return np.frombuffer(value.tobytes().ljust(even_length, b"\0"), np.uint16).astype(np.float32)


def from_floats(stored: Floats, like: Array) -> Array:
    """Undo `as_floats`, for a variable of the type and shape of `like`."""
    if like.dtype == np.float32:
        return stored.reshape(like.shape)
    bits = stored.astype(np.uint16).tobytes()
    return np.frombuffer(bits, like.dtype, like.size).reshape(like.shape)


def make_parameter(name: str, value: Floats, optimizer: Optimizer | None = None) -> Parameter:
    """Return a dense parameter with this value. Without an optimizer it gets SGD, which keeps no state."""
    num_rows, dim = as_rows(value.shape)
    spec = TableSpec(dim, optimizer or SGD(), Constant(), value.shape)
    return spec, first_rows(name, spec, value.reshape(num_rows, dim))


def latest_table_folder(folder: Location) -> Location | None:
    """Return the folder of a day's dense table. A process numbers its optimizers, and it is the last that trained."""
    by_number = layout.numbered(folder / DENSE_TABLE)
    return by_number[max(by_number)] if by_number else None


class DenseTable(NamedTuple):
    """All ranks' shares of a dense table, end to end."""

    kind: str
    values: Floats
    """[elements, weight and state]. The state is Adam's m, v and two corrections, or AdaGrad's m, G and D."""

    @classmethod
    def read(cls, folder: Location) -> tuple[Self, int]:
        """Return the table in a folder, and the number of ranks that saved it."""
        first = _read_rank(folder / "0")
        ranks = max(first.ranks, 1)
        share_size = ceil_div(first.total_elements, ranks)
        kinds = set()
        blocks = []
        for rank in range(ranks):
            path = folder / str(rank)
            saved = _read_rank(path) if rank else first
            for kind, values in _parse_blocks(path, saved.data):
                kinds.add(kind)
                blocks.append(values)
            if saved.total_elements != first.total_elements or saved.ranks != first.ranks or len(kinds) > 1:
                raise damaged(path, f"isn't from the same save as {folder / '0'}")
            if sum(map(len, blocks)) != min(first.total_elements, (rank + 1) * share_size):
                raise damaged(path, f"doesn't have its share of {first.total_elements:,} values")

        if not blocks:
            return cls("adam", np.zeros((0, 5), np.float32)), first.ranks
        return cls(kinds.pop(), np.concatenate(blocks)), first.ranks

    def write(self, folder: Location, ranks: int) -> None:
        """Write a file for each rank."""
        folder.mkdir(parents=True, exist_ok=True)
        for rank, share in enumerate(_cut(self.values, ranks)):
            with files.create(folder / str(rank)) as file:
                file.write(f"total_elements:{len(self.values)}\nrank_num:{ranks}\n".encode())
                for block in _cut(share, BLOCKS):
                    self._write_block(file, block)

    def _write_block(self, file: BinaryIO, block: Floats) -> None:
        file.write(f"opt_name:{NAMES[self.kind]}\narray_size:{len(block)}\n".encode())
        if self.kind == "adam":
            element = block[0] if len(block) else self.values[0]  # An empty block must state the powers too.
            power1, power2 = 1 - element[3:].astype(np.float64)
            file.write(f"beta1_power:{power1}\nbeta2_power:{power2}\n".encode())
        file.write(text.format_lines([block[:, column] for column in _FIELD_ORDER[self.kind]]) + b"\n\n")

    @classmethod
    def join(cls, kind: str, parameters: Sequence[Rows]) -> Self:
        """Return the table of some trained parameters, which are in the table's order."""
        parts = []
        for unordered in parameters:
            rows = unordered[np.argsort(unordered.ids)]
            dim = rows.weights.shape[1]
            # A row's state has two values for each element, and then what all its elements share.
            first_state = rows.state[:, :dim].reshape(-1)
            second_state = rows.state[:, dim : 2 * dim].reshape(-1)
            shared_state = np.repeat(rows.state[:, 2 * dim :], dim, axis=0)
            parts.append(np.column_stack([rows.weights.reshape(-1), first_state, second_state, shared_state]))
        return cls(kind, np.concatenate(parts))

    def split(self, shapes: Mapping[str, Shape], optimizer: Optimizer) -> dict[str, Parameter]:
        """Undo `join`. The shapes are in the table's order, and add up to its size."""
        parameters = {}
        start = 0
        for name, shape in shapes.items():
            stop = start + math.prod(shape)
            num_rows, dim = as_rows(shape)
            values = self.values[start:stop].reshape(num_rows, dim, -1)
            spec, rows = make_parameter(name, values[..., 0].reshape(shape), optimizer)
            rows.state[:] = np.hstack([values[..., 1], values[..., 2], values[:, 0, 3:]])
            parameters[name] = (spec, rows)
            start = stop
        return parameters


class _RankFile(NamedTuple):
    total_elements: int
    ranks: int
    data: bytes


def _read_rank(path: Location) -> _RankFile:
    with reading(path):
        data = path.read_bytes().replace(b"\r", b"")
    header = _FILE_HEADER.match(data)
    if header is None or not data.endswith(b"\n"):
        raise damaged(path, "is cut off, or isn't a dense table")
    return _RankFile(total_elements=int(header[1]), ranks=int(header[2]), data=data)


def _parse_blocks(path: Location, data: bytes) -> Iterator[tuple[str, Floats]]:
    """Yield the kind of each block in a rank's file, and its part of `DenseTable.values`."""
    header, *blocks = data.split(b"opt_name:")
    line = header.count(b"\n") + 1
    for block in blocks:
        yield _parse_block(path, block, line)
        line += block.count(b"\n")


def _parse_block(path: Location, block: bytes, line: int) -> tuple[str, Floats]:
    match = _BLOCK.match(block)
    if match is None or (match["optimizer"] == b"Adam") != bool(match["power1"]):
        raise damaged(path, f"has neither Adam's nor AdaGrad's header on line {line:,}")
    kind = match["optimizer"].decode().lower()
    header_lines = 4 if kind == "adam" else 2

    fields = text.parse(match["lines"], [np.float32] * len(_FIELD_ORDER[kind]), path, line + header_lines)
    size = len(fields[0])
    if size != int(match["size"]):
        raise damaged(path, f"has {size:,} of the {int(match['size']):,} values from line {line:,} on")
    columns = [fields[field] for field in _FIELD_ORDER[kind]]
    if kind == "adam":
        powers = text.parse(match["power1"] + b"\t" + match["power2"], [np.float64] * 2, path, line + 2)
        columns += [np.full(size, 1 - power[0], np.float32) for power in powers]

    values = np.stack(columns, axis=1)
    if (values[:, 2:] < 0).any():
        raise damaged(path, f"has optimizer state out of range from line {line:,} on")
    return kind, values


def _cut(values: Floats, parts: int) -> list[Floats]:
    """Cut as TensorNet does: every part is full until the values run out, so the last may be short or empty."""
    size = ceil_div(len(values), parts)
    return [values[part * size : (part + 1) * size] for part in range(parts)]
