"""The store: named tables and dense parameters, saved and restored as one."""

import os
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from sparseloom.checkpoint.folder import Folder
from sparseloom.errors import InputError, NonFiniteError, choices
from sparseloom.store import saving
from sparseloom.store.arguments import as_floats
from sparseloom.store.backend import Backend
from sparseloom.store.dense import DenseParameter, as_rows
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.local import LocalBackend
from sparseloom.store.optimizers import Adagrad, Adam, Optimizer
from sparseloom.store.settings import whole
from sparseloom.store.spec import DENSE, TableSpec, describe
from sparseloom.store.table import Table


class Store:
    """Embedding tables and dense parameters in this process. Its methods may be called from several threads.

    >>> import sparseloom as sl
    >>> store = sl.Store(seed=0)
    >>> users = store.table("user", dim=2, optimizer=sl.optim.SGD(lr=1), init=sl.init.Constant(0))
    >>> users.push([2**64 - 1, 5, 5], [[1, 1], [1, 2], [1, 2]])
    >>> users.pull([-1, 5])
    array([[-1., -1.],
           [-2., -4.]], dtype=float32)
    """

    def __init__(self, seed: int = 0) -> None:
        self._backend: Backend = LocalBackend(whole("seed", seed, -(2**63), 2**64 - 1))
        self._history = saving.History(self._backend)
        self._tables: dict[tuple[str, int], Table] = {}

    @property
    def seed(self) -> int:
        return self._backend.seed

    def table(self, name: str, dim: int, optimizer: Optimizer | None = None, init: Initializer | None = None) -> Table:
        """Make a table, or return the one with this name if its settings are the same.

        The defaults are `Adagrad()` and `Normal()`, or what an existing table has.
        """
        if _checked(name).startswith(DENSE):
            raise InputError(f"A table's name can't start with \"{DENSE}\".")
        default = self._backend.specs.get(name) or TableSpec(dim, Adagrad(), Normal())
        optimizer, init = default.optimizer if optimizer is None else optimizer, default.init if init is None else init
        self._create(name, TableSpec(dim, optimizer, init))
        return self[name]

    def dense(self, name: str, value: ArrayLike | None = None, optimizer: Optimizer | None = None) -> DenseParameter:
        """Make a dense parameter that starts at `value`, with `Adam()` by default.

        One that exists, as after `restore`, keeps its present value, and can be had by its name alone.
        """
        key = DENSE + _checked(name)
        existing = self._backend.specs.get(key)
        if optimizer is None:
            optimizer = existing.optimizer if existing else Adam()
        if value is None:
            if existing is None or existing.shape is None:
                raise InputError(f"The store has no {describe(key)}. Give its first value to make it.")
            shape, start = existing.shape, None
        else:
            shape = tuple(np.shape(value))
            start = as_floats(value, shape, f"The value of {describe(key)}")
            if start.size == 0:
                raise InputError(f"The value of {describe(key)} is empty.")
            if not np.isfinite(start).all():
                raise NonFiniteError(f"The value of {describe(key)} is not finite.")
        self._create(key, TableSpec(as_rows(shape)[1], optimizer, Constant(), shape))
        parameter = DenseParameter(self, name, shape)
        if existing is None and start is not None:
            parameter.assign(start)
        return parameter

    def _create(self, name: str, spec: TableSpec) -> None:
        if (existing := self._backend.create(name, spec)) != spec:
            raise InputError(f"The {describe(name)} exists with {existing.differences(spec)}.")

    def _spec(self, name: str) -> TableSpec:
        self._backend.size(name)  # Raises if a restore has dropped it.
        return self._backend.specs[name]

    def __getitem__(self, name: str) -> Table:
        if name not in self:
            raise KeyError(f'The store has no table "{name}". {choices(str(name), self)}')
        dim = self._backend.specs[name].dim
        if (name, dim) not in self._tables:
            self._tables[name, dim] = Table(self, name, dim)
        return self._tables[name, dim]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._backend.specs and not name.startswith(DENSE)

    def __iter__(self) -> Iterator[str]:
        """The tables' names."""
        return iter([name for name in self._backend.specs if name in self])

    def save(self, uri: str | os.PathLike[str]) -> str:
        """Write a new checkpoint in the folder `uri` and return its id. The last one goes once this is durable."""
        return self._history.save(Folder(uri)).id

    def restore(self, uri: str | os.PathLike[str]) -> None:
        """Become the latest checkpoint in `uri`: its tables, dense parameters and seed, and nothing else.

        Tables and layers in hand go on working. If this raises, the store is as it was.
        """
        self._history.restore(Folder(uri), "latest")

    def fingerprint(self) -> str:
        """A digest of every row's id, weights, optimizer state and count, whatever order they arrived in."""
        specs = dict(self._backend.specs)
        return saving.fingerprint(specs, {name: self._backend.digest(name) for name in specs})

    def __repr__(self) -> str:
        return f"Store(seed={self.seed}, tables={list(self)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        copy = Store(self.seed)
        for name, spec in self._backend.specs.items():
            copy._backend.create(name, spec)
            copy._backend.replace(name, self._backend.export(name))
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A store can't be pickled. Use store.save(folder), or torch.save(model.state_dict(), file).")


def _checked(name: str) -> str:
    if not isinstance(name, str) or not name or name != name.encode(errors="replace").decode():
        raise InputError(f"A name must be text and not empty, not {name!r}.")
    return name
