"""A table's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from sparseloom.arrays import Array, Ids
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels.table.hash_index import IDLE, stride_for
from sparseloom.store.initializers import Constant, Initializer
from sparseloom.store.optimizers import SGD, Optimizer, OptimizerKernelSpec
from sparseloom.store.settings import check_int, from_dict, to_dict

DENSE = "dense:"
"""A dense parameter is a table under this prefix, with its rows' numbers for ids. So it needs no code of its own to be
updated, saved, fingerprinted or spread over shards."""
WAITING = "waiting:"
"""The ids that wait for admission to a table are another table, under this prefix. Its one weight is their count."""
COUNTS = "counts:"
"""Pulling a table's name under this prefix gives its rows' show, click and idle days, as float64s."""
COUNTS_DIM = 6
WIDE = ":wide"
"""After the name of a column or a table, that of its twin in a model's wide part."""
RESERVED = (DENSE, WAITING, COUNTS)


def checked_name(name: str) -> str:
    if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
        raise InputError(f"A name must be text and not empty, not {name!r}.")
    return name


def check_table_name(name: str) -> None:
    if checked_name(name).startswith(RESERVED):
        raise InputError(f"A table's name can't start with \"{name.partition(':')[0]}:\".")


def describe(name: str) -> str:
    return f'dense parameter "{name.removeprefix(DENSE)}"' if name.startswith(DENSE) else f'table "{name}"'


@dataclass(frozen=True)
class TableSpec:
    dim: int
    optimizer: Optimizer
    init: Initializer
    shape: tuple[int, ...] | None = None  # Of a dense parameter.
    dtype: str = "float32"
    admit_after: int = 1
    max_rows: int | None = None
    frozen: bool = False
    average: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", check_int("dim", self.dim, 1, 1 << (16 if self.shape is None else 28)))
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer must be from sl.optim, such as sl.optim.Adagrad(), not {self.optimizer!r}.")
        if not isinstance(self.init, Initializer):
            raise InputError(f"init must be from sl.init, such as sl.init.Normal(), not {self.init!r}.")
        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")
        if dtype not in ("float32", "float16"):
            raise InputError(f'dtype must be "float32" or "float16", not {self.dtype!r}.')
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "admit_after", check_int("admit_after", self.admit_after, 1, 2**24))
        if self.max_rows is not None:
            object.__setattr__(self, "max_rows", check_int("max_rows", self.max_rows, 1, 2**63 - 1))
        for flag in ("frozen", "average"):
            if not isinstance(getattr(self, flag), bool):
                raise InputError(f"{flag} must be True or False, not {getattr(self, flag)!r}.")

    @property
    def rule(self) -> OptimizerKernelSpec:
        return self.optimizer._rule(self.dim)

    @property
    def state_at(self) -> int:
        """Bytes from a row's start."""
        return -(-self.dim * np.dtype(self.dtype).itemsize // 4) * 4

    @property
    def stride(self) -> int:
        """Bytes a row in memory, before the index."""
        return stride_for(self.state_at + 4 * self.rule.state_size, self.average)

    def same_rows(self, other: Self) -> bool:
        """Whether the two have rows of the same size and meaning, whatever their learning rates."""
        mine, theirs = ((each.dim, each.shape, each.rule.code, each.dtype, each.average) for each in (self, other))
        return mine == theirs

    @property
    def waiting(self) -> "TableSpec":
        return TableSpec(1, SGD(), Constant(0), average=self.average)

    @property
    def columns(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The type of each array of `Rows`, and its shape for one row."""
        return {
            "ids": (np.dtype(np.uint64), ()),
            "counts": (np.dtype(np.float64), (4 if self.average else 2,)),
            "idle times": (np.dtype(np.uint32), ()),
            "weights": (np.dtype(self.dtype), (self.dim,)),
            "optimizer state": (np.dtype(np.float32), (self.rule.state_size,)),
        }

    def new_rows(self, ids: Ids, weights: Array) -> Rows:
        """With these weights, and no history."""
        rows = Rows(*(np.zeros((len(ids), *shape), dtype) for dtype, shape in self.columns.values()))
        with np.errstate(over="ignore"):  # `check` refuses what overflows.
            rows.ids[:], rows.weights[:], rows.state[:] = ids, weights, self.rule.state_start
        return rows

    def no_rows(self) -> Rows:
        return self.new_rows(np.zeros(0, np.uint64), np.zeros((0, self.dim)))

    def check(self, name: str, rows: Rows) -> None:
        """Refuse rows that aren't whole rows of such a table."""
        for array, (what, (dtype, each)) in zip(rows.arrays, self.columns.items(), strict=True):
            if array.shape != (shape := (rows.ids.size, *each)) or array.dtype != dtype:
                raise InputError(
                    f"The {what} of {describe(name)} must be {np.dtype(dtype)} {list(shape)}, "
                    f"not {array.dtype} {list(array.shape)}."
                )
            if dtype.kind == "f" and not np.isfinite(array).all():
                raise NonFiniteError(f"The {what} of {describe(name)} must be finite in {dtype}.")
        if np.signbit(rows.counts).any() or (rows.idle > IDLE).any():
            raise InputError(f"The counts of {describe(name)} are out of range.")

    def differences(self, other: Self) -> str:
        pairs = ((field.name, getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return "; ".join(f"{name} {mine}, not {theirs}" for name, mine, theirs in pairs if mine != theirs)

    def to_dict(self) -> dict[str, Any]:
        plain = {"dim": self.dim, "optimizer": to_dict(self.optimizer), "init": to_dict(self.init)}
        others = {each.name: getattr(self, each.name) for each in fields(self)[3:]}
        plain |= {key: value for key, value in others.items() if value != getattr(TableSpec, key)}
        return plain if self.shape is None else {**plain, "shape": list(self.shape)}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> Self:
        optimizer, init = from_dict(Optimizer, plain["optimizer"]), from_dict(Initializer, plain["init"])
        shape = tuple(check_int("shape", size, 1, 2**32) for size in plain["shape"]) if "shape" in plain else None
        return cls(**{**plain, "optimizer": optimizer, "init": init, "shape": shape})


def with_waiting(specs: Mapping[str, TableSpec]) -> dict[str, TableSpec]:
    """The tables, and those of the ids that wait for admission to them."""
    return {**specs, **{WAITING + name: spec.waiting for name, spec in specs.items() if spec.admit_after > 1}}
