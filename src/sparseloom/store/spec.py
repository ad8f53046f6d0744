"""A table's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from sparseloom.checkpoint.parts import Rows
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels.jit import Array
from sparseloom.store.initializers import Initializer
from sparseloom.store.optimizers import Optimizer, Rule
from sparseloom.store.settings import whole

DENSE = "dense:"
"""A dense parameter is a table under this prefix, with its rows' numbers for ids. So it needs no code of its own to be
updated, saved, fingerprinted or spread over shards."""


def describe(name: str) -> str:
    return f'dense parameter "{name.removeprefix(DENSE)}"' if name.startswith(DENSE) else f'table "{name}"'


@dataclass(frozen=True)
class TableSpec:
    dim: int
    optimizer: Optimizer
    init: Initializer
    shape: tuple[int, ...] | None = None  # Of a dense parameter.

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", whole("dim", self.dim, 1, 1 << (16 if self.shape is None else 28)))
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer must be from sl.optim, such as sl.optim.Adagrad(), not {self.optimizer!r}.")
        if not isinstance(self.init, Initializer):
            raise InputError(f"init must be from sl.init, such as sl.init.Normal(), not {self.init!r}.")

    @property
    def rule(self) -> Rule:
        return self.optimizer._rule(self.dim)

    def same_rows(self, other: Self) -> bool:
        """Whether the two have rows of the same size and meaning, whatever their learning rates."""
        return (self.dim, self.shape, self.rule.code) == (other.dim, other.shape, other.rule.code)

    def check(self, name: str, rows: Rows) -> None:
        """Refuse rows that aren't whole rows of such a table."""
        count = rows.ids.size
        expected: dict[str, tuple[Array, type, tuple[int, ...]]] = {
            "ids": (rows.ids, np.uint64, (count,)),
            "counts": (rows.shows, np.float64, (count,)),
            "weights": (rows.weights, np.float32, (count, self.dim)),
            "optimizer state": (rows.state, np.float32, (count, self.rule.state_size)),
        }
        for what, (array, dtype, shape) in expected.items():
            if array.dtype != dtype or array.shape != shape:
                raise InputError(
                    f"The {what} of {describe(name)} must be {np.dtype(dtype)} {list(shape)}, "
                    f"not {array.dtype} {list(array.shape)}."
                )
            if not np.isfinite(array).all():
                raise NonFiniteError(f"The {what} of {describe(name)} must be finite.")

    def differences(self, other: Self) -> str:
        pairs = ((field.name, getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return "; ".join(f"{name} {mine}, not {theirs}" for name, mine, theirs in pairs if mine != theirs)

    def to_plain(self) -> dict[str, Any]:
        plain = {"dim": self.dim, "optimizer": self.optimizer._to_plain(), "init": self.init._to_plain()}
        return plain if self.shape is None else {**plain, "shape": list(self.shape)}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        shape = tuple(plain["shape"]) if "shape" in plain else None
        return cls(
            plain["dim"], Optimizer._from_plain(plain["optimizer"]), Initializer._from_plain(plain["init"]), shape
        )
