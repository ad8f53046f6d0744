"""The store: named tables and dense parameters, saved and restored as one."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn, Self

from numpy.typing import ArrayLike

from sparseloom.checkpoint.folder import KEEP, Folder
from sparseloom.errors import InputError, choices
from sparseloom.store import saving
from sparseloom.store.arguments import as_array, as_floats
from sparseloom.store.backend import Backend
from sparseloom.store.dense import DenseParameter, as_rows
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.local import LocalBackend
from sparseloom.store.optimizers import Adagrad, Adam, Optimizer
from sparseloom.store.settings import checked_seed, whole
from sparseloom.store.spec import DENSE, RESERVED, TableSpec, check_table_name, checked_name, describe
from sparseloom.store.statistics import Statistics, Summary
from sparseloom.store.table import Table


class Store:
    """Embedding tables and dense parameters, in this process or, from `connect`, on shards. It is thread-safe.

    >>> import sparseloom as sl
    >>> store = sl.Store(seed=0)
    >>> users = store.table("user", dim=2, optimizer=sl.optim.SGD(lr=1), init=sl.init.Constant(0))
    >>> users.push([2**64 - 1, 5, 5], [[1, 1], [1, 2], [1, 2]])
    >>> users.pull([-1, 5])
    array([[-1., -1.],
           [-2., -4.]], dtype=float32)
    """

    def __init__(self, seed: int = 0) -> None:
        self._backend: Backend = LocalBackend(checked_seed(seed))
        self._tables: dict[tuple[str, int], Table] = {}

    @classmethod
    def _over(cls, backend: Backend) -> Self:
        store = cls()
        store._backend = backend
        return store

    @property
    def seed(self) -> int:
        return self._backend.seed

    def table(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer | None = None,
        init: Initializer | None = None,
        *,
        dtype: Literal["float32", "float16"] | None = None,
        admit_after: int | None = None,
        max_rows: int | None = None,
        frozen: bool | None = None,
        average: bool | None = None,
    ) -> Table:
        """Make a table, or return the one with this name if the settings given are its own.

        By default it has `Adagrad()`, `Normal()` and float32 weights, and admits every id. With `admit_after`, an id
        has no row and reads as zeros until the push that brings its occurrences to that number. Beyond `max_rows`,
        the rows with the lowest (show, id) are dropped. See `Table.frozen`, and `Table.age` for `average`.
        """
        check_table_name(name)
        given: dict[str, Any] = {"optimizer": optimizer, "init": init, "dtype": dtype, "admit_after": admit_after}
        given |= {"max_rows": max_rows, "frozen": frozen, "average": average}
        default = self._backend.specs.get(name) or TableSpec(dim, Adagrad(), Normal())
        spec = replace(default, dim=dim, **{key: value for key, value in given.items() if value is not None})
        self._backend.create({name: spec}, {})
        return self[name]

    def dense(self, name: str, value: ArrayLike | None = None, optimizer: Optimizer | None = None) -> DenseParameter:
        """Make a dense parameter that starts at `value`, with `Adam()` by default.

        One that exists, as after `restore`, keeps its present value, and can be had by its name alone.
        """
        return self._make_dense({name: value}, optimizer)[0][0]

    def _make_dense(
        self, values: Mapping[str, ArrayLike | None], optimizer: Optimizer | None
    ) -> tuple[list[DenseParameter], bool]:
        """The parameters, and whether this call made any. Of callers that race, one gives all the first values."""
        known, specs, starts, parameters = self._backend.specs, {}, {}, []
        for name, value in values.items():
            key = DENSE + checked_name(name)
            existing = known.get(key)
            if value is None:
                shape = (existing and existing.shape) or ()
            else:
                shape = as_array(value, f"The value of {describe(key)}").shape
                if 0 in shape:
                    raise InputError(f"The value of {describe(key)} is empty.")
                starts[key] = as_floats(value, shape, f"The value of {describe(key)}").reshape(as_rows(shape))
            default = existing.optimizer if existing else Adam()
            specs[key] = TableSpec(as_rows(shape)[1], default if optimizer is None else optimizer, Constant(), shape)
            parameters.append(DenseParameter(self, name, shape))
        return parameters, bool(self._backend.create(specs, starts))

    def statistics(self, name: str) -> Summary:
        """The `examples`, `mean` and `variance` that a `GlobalNorm` layer keeps here, as they are now."""
        return Summary(*Statistics(self, name).read())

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
        return isinstance(name, str) and name in self._backend.specs and not name.startswith(RESERVED)

    def __iter__(self) -> Iterator[str]:
        """The tables' names."""
        return iter([name for name in self._backend.specs if not name.startswith(RESERVED)])

    def save(self, uri: str | os.PathLike[str], *, incremental: bool = False, keep: int = KEEP) -> str:
        """Write a new checkpoint in the folder `uri` and return its id. Once it is durable, all but the last `keep` go.

        An `incremental` one holds only what has changed since this store last saved or restored. It is a full one all
        the same if that wasn't in this folder, or if the increments have grown many or large.
        """
        return saving.save(self._backend, Folder(uri), keep=whole("keep", keep, 1, 2**31), incremental=incremental).id

    def restore(self, uri: str | os.PathLike[str]) -> None:
        """Become the latest checkpoint in `uri`: its tables, dense parameters and seed, and nothing else.

        For an earlier one, add @ and its step, day or id to the folder's name.
        Tables and layers in hand go on working. If this raises, the store is as it was.
        """
        saving.restore(self._backend, Folder(uri), "latest")

    def fingerprint(self) -> str:
        """A digest of every row's id, weights, optimizer state and counts, whatever order they arrived in."""
        specs = dict(self._backend.specs)
        return saving.fingerprint(specs, {name: self._backend.digest(name) for name in specs})

    def close(self) -> None:
        """Let go of a connected store's shards, which keep their rows. Leaving a `with` block does the same."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store(seed={self.seed}, tables={list(self)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        copy = Store(self.seed)
        for name, spec in self._backend.specs.items():
            rows = self._backend.export(name)
            copy._backend.create({name: spec}, {name: rows.weights})
            copy._backend.replace(name, rows)
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A store can't be pickled. Use store.save(folder), or torch.save(model.state_dict(), file).")
