"""TensorNet's dense table: all trainable variables in order of name, flat, with their optimizer's state.

In a store, each variable's value is a dense parameter under its own name. What an optimizer trains is another, under
`trained_name`, so a model can change its optimizer.
"""

import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Floats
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
from sparseloom.tools.tensornet.sparse import NAMES

Shape = tuple[int, ...]
Parameter = tuple[TableSpec, Rows]

TRAINED = f"{DENSE}{DENSE_TABLE}/"
UNNAMED = "all"
"""In place of a variable's name, for a whole table whose variables aren't known."""
ITERATIONS = "optimizer/iterations"

_HEAD = re.compile(rb"total_elements:([0-9]+)\s+rank_num:([0-9]+)\s")
_BLOCK = re.compile(rb"(Adam|AdaGrad)\s+array_size:([0-9]+)\n(?:beta1_power:(\S+)\s+beta2_power:(\S+)\n)?(.*)", re.S)


def trained_name(kind: str, name: str) -> str:
    return f"{TRAINED}{kind}/{name}"


def in_table_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name + ":0")


def unique_name(name: str, taken: Container[str]) -> str:
    """TensorFlow lets variables share a name."""
    return next(each for n in count(1) if (each := name if n == 1 else f"{name}#{n}") not in taken)


def as_floats(value: Array) -> Floats:
    """A variable as a store holds it. Other types than float32 go as their bits, sixteen to a float."""
    if value.dtype == np.float32:
        return value
    return np.frombuffer(value.tobytes().ljust(value.nbytes + value.nbytes % 2, b"\0"), np.uint16).astype(np.float32)


def from_floats(stored: Floats, like: Array) -> Array:
    if like.dtype == np.float32:
        return stored.reshape(like.shape)
    return np.frombuffer(stored.astype(np.uint16).tobytes(), like.dtype, like.size).reshape(like.shape)


def make_parameter(name: str, value: Floats, optimizer: Optimizer | None = None) -> Parameter:
    spec = TableSpec(as_rows(value.shape)[1], optimizer or SGD(), Constant(), value.shape)
    return spec, first_rows(name, spec, value.reshape(as_rows(value.shape)))


class DenseTable(NamedTuple):
    kind: str
    values: Floats
    """[elements, weight and state]. The state is Adam's m, v and two corrections, or AdaGrad's m, G and D."""

    @classmethod
    def read(cls, folder: Location) -> tuple[Self, int]:
        """Also returns the number of ranks."""
        kinds, pieces, heads = set(), [], list[tuple[int, int]]()
        while not heads or len(heads) < heads[0][1]:
            with reading(path := folder / str(len(heads))):
                data = path.read_bytes().replace(b"\r", b"")
            if not (head := _HEAD.match(data)) or not data.endswith(b"\n"):
                raise damaged(path, "is cut off, or isn't a dense table")
            heads.append((int(head[1]), int(head[2])))
            for kind, values in _blocks(path, data):
                kinds.add(kind)
                pieces.append(values)
            if heads[-1] != heads[0] or len(kinds) > 1:
                raise damaged(path, f"isn't from the same save as {folder / '0'}")
            total, ranks = heads[0]
            if sum(map(len, pieces)) != min(total, len(heads) * math.ceil(total / max(ranks, 1))):
                raise damaged(path, f"doesn't have its share of {total:,} values")
        return cls(kinds.pop() if kinds else "adam", np.concatenate(pieces or [np.zeros((0, 5), np.float32)])), ranks

    def write(self, folder: Location, ranks: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for rank, share in enumerate(_cut(self.values, ranks)):
            with files.create(folder / str(rank)) as file:
                file.write(f"total_elements:{len(self.values)}\nrank_num:{ranks}\n".encode())
                for block in _cut(share, BLOCKS):
                    file.write(f"opt_name:{NAMES[self.kind]}\narray_size:{len(block)}\n".encode())
                    if self.kind == "adam":
                        first, second = 1 - (block if len(block) else self.values)[0, 3:].astype(np.float64)
                        file.write(f"beta1_power:{first}\nbeta2_power:{second}\n".encode())
                    columns = (0, 1, 2) if self.kind == "adam" else (0, 3, 2, 1)
                    file.write(text.lines([block[:, n] for n in columns]) + b"\n\n")

    @classmethod
    def join(cls, kind: str, parameters: Sequence[Rows]) -> Self:
        pieces = []
        for rows in (each[np.argsort(each.ids)] for each in parameters):
            dim = rows.weights.shape[1]
            each = (rows.weights, rows.state[:, :dim], rows.state[:, dim : 2 * dim])
            shared = np.repeat(rows.state[:, 2 * dim :], dim, axis=0)
            pieces.append(np.column_stack([*(array.reshape(-1) for array in each), shared]))
        return cls(kind, np.concatenate(pieces))

    def split(self, shapes: Mapping[str, Shape], optimizer: Optimizer) -> dict[str, Parameter]:
        """The shapes are in the table's order, and add up to its size."""
        found, at = {}, 0
        for name, shape in shapes.items():
            own = self.values[at : (at := at + math.prod(shape))].reshape(*as_rows(shape), -1)
            _, rows = found[name] = make_parameter(name, own[..., 0].reshape(shape), optimizer)
            rows.state[:] = np.hstack([own[..., 1], own[..., 2], own[:, 0, 3:]])
        return found


def _blocks(path: Location, data: bytes) -> Iterator[tuple[str, Floats]]:
    head, *blocks = data.split(b"opt_name:")
    line = head.count(b"\n") + 1
    for block in blocks:
        match = _BLOCK.match(block)
        if not match or (adam := match[1] == b"Adam") != bool(match[3]):
            raise damaged(path, f"has neither Adam's nor AdaGrad's header on line {line:,}")
        columns = text.parse(match[5], [np.float32] * (3 if adam else 4), path, line + 2 + 2 * adam)
        if len(columns[0]) != int(match[2]):
            raise damaged(path, f"has {len(columns[0]):,} of the {int(match[2]):,} values from line {line:,} on")
        if adam:
            powers = text.parse(match[3] + b"\t" + match[4], [np.float64] * 2, path, line + 2)
            columns += [np.full(len(columns[0]), 1 - power[0], np.float32) for power in powers]
        values = np.stack(columns if adam else [columns[n] for n in (0, 3, 2, 1)], axis=1)
        if (values[:, 2:] < 0).any():
            raise damaged(path, f"has optimizer state out of range from line {line:,} on")
        yield match[1].decode().lower(), values
        line += block.count(b"\n")


def _cut(values: Floats, parts: int) -> list[Floats]:
    size = math.ceil(len(values) / parts)
    return [values[n * size : (n + 1) * size] for n in range(parts)]


def latest_table_folder(folder: Location) -> Location | None:
    """A process numbers its optimizers, and it is the last that trained."""
    return next(reversed(layout.numbered(folder / DENSE_TABLE).values()), None)
