"""A table's settings, and the names of the tables that the store makes for itself."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from sparseloom.arrays import Array, Ids, ceil_div
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels.table.hash_index import IDLE, stride_for
from sparseloom.store.initializers import Constant, Initializer
from sparseloom.store.optimizers import SGD
from sparseloom.store.optimizers.base import Optimizer, OptimizerKernelSpec, kernel_spec
from sparseloom.store.settings import check_int, from_dict, to_dict

DENSE = "dense:"
"""A dense parameter is a table under this prefix, with its rows' numbers for ids. So it needs no code of its own to be
updated, saved, fingerprinted or spread over shards."""
WAITING = "waiting:"
"""The ids that wait for admission to a table are another table, under this prefix. Its one weight is their count."""
COUNTS = "counts:"
"""Pulling a table's name under this prefix gives its rows' show, click and idle days, as float64s."""
COUNTS_DIM = 6
"""The float32s that those three take."""
WIDE = ":wide"
"""After the name of a column or a table, this makes that of its twin in a model's wide part."""
RESERVED = (DENSE, WAITING, COUNTS)

_MAX_TABLE_DIM = 1 << 16
_MAX_DENSE_DIM = 1 << 28
_MAX_ADMIT_AFTER = 1 << 24  # A waiting id's count is a float32, which is exact up to here.


def checked_name(name: str) -> str:
    """Return a name, or refuse one that is empty or can't be written as UTF-8."""
    if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
        raise InputError(f"A name must be text and not empty, not {name!r}.")
    return name


def check_table_name(name: str) -> None:
    if checked_name(name).startswith(RESERVED):
        prefix, _, _ = name.partition(":")
        raise InputError(f"A table's name can't start with \"{prefix}:\".")


def describe(name: str) -> str:
    """Return what messages call a table, such as `table "user"` or `dense parameter "bias"`."""
    if name.startswith(DENSE):
        return f'dense parameter "{name.removeprefix(DENSE)}"'
    return f'table "{name}"'


@dataclass(frozen=True)
class TableSpec:
    """The checked settings of a table or a dense parameter. `Store.table` says what they mean."""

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
        self._check_count("dim", _MAX_TABLE_DIM if self.shape is None else _MAX_DENSE_DIM)
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer must be from sl.optim, such as sl.optim.Adagrad(), not {self.optimizer!r}.")
        if not isinstance(self.init, Initializer):
            raise InputError(f"init must be from sl.init, such as sl.init.Normal(), not {self.init!r}.")

        dtype = getattr(self.dtype, "__name__", str(self.dtype)).removeprefix("torch.")  # NumPy's and PyTorch's too.
        if dtype not in ("float32", "float16"):
            raise InputError(f'dtype must be "float32" or "float16", not {self.dtype!r}.')
        object.__setattr__(self, "dtype", dtype)

        self._check_count("admit_after", _MAX_ADMIT_AFTER)
        if self.max_rows is not None:
            self._check_count("max_rows", 2**63 - 1)
        for flag in ("frozen", "average"):
            if not isinstance(getattr(self, flag), bool):
                raise InputError(f"{flag} must be True or False, not {getattr(self, flag)!r}.")

    def _check_count(self, field: str, most: int) -> None:
        object.__setattr__(self, field, check_int(field, getattr(self, field), 1, most))

    @property
    def rule(self) -> OptimizerKernelSpec:
        """The optimizer's update rule, with the size of its state."""
        return kernel_spec(self.optimizer, self.dim)

    @property
    def weight_bytes(self) -> int:
        return self.dim * np.dtype(self.dtype).itemsize

    @property
    def state_offset(self) -> int:
        """The bytes from a row's start to its optimizer state."""
        return 4 * ceil_div(self.weight_bytes, 4)

    @property
    def stride(self) -> int:
        """The bytes that a row takes in memory, apart from the index."""
        return stride_for(self.state_offset + 4 * self.rule.state_size, self.average)

    def same_rows(self, other: Self) -> bool:
        """Return whether the two have rows of the same size and meaning, whatever their learning rates."""
        return (
            self.dim == other.dim
            and self.shape == other.shape
            and self.rule.code == other.rule.code
            and self.dtype == other.dtype
            and self.average == other.average
        )

    @property
    def waiting(self) -> "TableSpec":
        """The settings of the table of ids that wait for admission to this one."""
        return TableSpec(dim=1, optimizer=SGD(), init=Constant(0), average=self.average)

    @property
    def columns(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The type of each array of `Rows`, and its shape for one row, by what messages call it."""
        return {
            "ids": (np.dtype(np.uint64), ()),
            "counts": (np.dtype(np.float64), (4 if self.average else 2,)),
            "idle times": (np.dtype(np.uint32), ()),
            "weights": (np.dtype(self.dtype), (self.dim,)),
            "optimizer state": (np.dtype(np.float32), (self.rule.state_size,)),
        }

    def new_rows(self, ids: Ids, weights: Array) -> Rows:
        """Return rows with these weights [ids, dim], a new optimizer state and no counts."""
        rows = Rows(*(np.zeros((len(ids), *shape), dtype) for dtype, shape in self.columns.values()))
        rows.ids[:] = ids
        with np.errstate(over="ignore"):  # `check` refuses what overflows.
            rows.weights[:] = weights
            rows.state[:] = self.rule.initial_state
        return rows

    def no_rows(self) -> Rows:
        return self.new_rows(np.zeros(0, np.uint64), np.zeros((0, self.dim)))

    def check(self, name: str, rows: Rows) -> None:
        """Refuse rows that aren't whole rows of such a table."""
        for array, (what, (dtype, row_shape)) in zip(rows.arrays, self.columns.items(), strict=True):
            shape = (rows.ids.size, *row_shape)
            if array.shape != shape or array.dtype != dtype:
                raise InputError(
                    f"The {what} of {describe(name)} must be {dtype} {list(shape)}, "
                    f"not {array.dtype} {list(array.shape)}."
                )
            if dtype.kind == "f" and not np.isfinite(array).all():
                raise NonFiniteError(f"The {what} of {describe(name)} must be finite in {dtype}.")
        if np.signbit(rows.counts).any() or (rows.idle > IDLE).any():
            raise InputError(f"The counts of {describe(name)} are out of range.")

    def differences(self, other: Self) -> str:
        """Say how this differs from the other, as in "dim 8, not 16; frozen True, not False"."""
        phrases = []
        for field in fields(self):
            mine = getattr(self, field.name)
            theirs = getattr(other, field.name)
            if mine != theirs:
                phrases.append(f"{field.name} {mine}, not {theirs}")
        return "; ".join(phrases)

    def to_dict(self) -> dict[str, Any]:
        """Return the form that manifests store and shards are sent. Settings at their defaults are left out."""
        content: dict[str, Any] = {"dim": self.dim, "optimizer": to_dict(self.optimizer), "init": to_dict(self.init)}
        if self.shape is not None:
            content["shape"] = list(self.shape)
        for field in fields(self):
            if field.name not in content and getattr(self, field.name) != field.default:
                content[field.name] = getattr(self, field.name)
        return content

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        settings = dict(content)
        settings["optimizer"] = from_dict(Optimizer, content["optimizer"])
        settings["init"] = from_dict(Initializer, content["init"])
        if "shape" in content:
            settings["shape"] = tuple(check_int("shape", size, 1, 2**32) for size in content["shape"])
        return cls(**settings)


def with_waiting(specs: Mapping[str, TableSpec]) -> dict[str, TableSpec]:
    """Return the tables, followed by those of the ids that wait for admission to them."""
    waiting = {WAITING + name: spec.waiting for name, spec in specs.items() if spec.admit_after > 1}
    return {**specs, **waiting}
