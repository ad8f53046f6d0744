"""The store: named tables and dense parameters, saved and restored as one."""

import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal, NoReturn, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from sparseloom.arrays import Floats
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError, choices
from sparseloom.store import checkpointing, guards
from sparseloom.store.arguments import as_array, as_clicks, as_floats, as_ids
from sparseloom.store.backend import Backend
from sparseloom.store.dense import DenseGroup, as_rows
from sparseloom.store.eviction import EvictionThreshold, ageing, imported_show
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.local import LocalBackend
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.optimizers import Adagrad, Adam, Optimizer
from sparseloom.store.reading import Counts, read_counts, with_waiting_table
from sparseloom.store.settings import check_int, checked_seed
from sparseloom.store.spec import DENSE, RESERVED, TableSpec, check_table_name, checked_name, describe
from sparseloom.store.statistics import StatisticsLayout, Summary
from sparseloom.store.unique_ids import SparseGradients


class StoreListener(Protocol):
    def flush(self) -> None: ...

    def reload(self, restored: Collection[str]) -> None: ...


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
        # Tables and tallies refer to their store. Strong references back would keep its rows after its last use.
        self._tables: dict[tuple[str, int], weakref.ref[Table]] = {}
        self._tallies = weakref.WeakSet[StoreListener]()
        self._declared: dict[str, dict[str, Any]] = {}
        """By table, the settings that the program has given. They hold against a checkpoint's."""
        self._restored: set[str] = set()
        """The tables that came from a checkpoint, and have not been declared."""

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
    ) -> "Table":
        """Make a table, or return the one with this name if the settings given are its own.

        By default it has `Adagrad()`, `Normal()` and float32 weights, and admits every id. With `admit_after`, an id
        has no row and reads as zeros until the push that brings its occurrences to that number. Beyond `max_rows`,
        the rows with the fewest recent shows are dropped. See `Table.frozen`, and `Table.age` for `average`.
        """
        check_table_name(name)
        given: dict[str, Any] = {"optimizer": optimizer, "init": init, "dtype": dtype, "admit_after": admit_after}
        given |= {"max_rows": max_rows, "frozen": frozen, "average": average}
        given = {key: value for key, value in given.items() if value is not None}
        self._declare({name: {"dim": dim, **given}}, TableSpec(1, Adagrad(), Normal()), {})
        return self[name]

    def dense(self, name: str, value: ArrayLike | None = None, optimizer: Optimizer | None = None) -> "DenseParameter":
        """Make a dense parameter that starts at `value`, with `Adam()` by default.

        One that exists, as after `restore`, keeps its present value, and can be had by its name alone.
        """
        return self._make_dense({name: value}, optimizer)[0][0]

    def _make_dense(
        self, values: Mapping[str, ArrayLike | None], optimizer: Optimizer | None
    ) -> tuple[list["DenseParameter"], bool]:
        """The parameters, and whether this call made any. Of callers that race, one gives all the first values."""
        known = self._backend.specs
        given: dict[str, dict[str, Any]] = {}
        starts, parameters = {}, []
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
            given[key] = {"dim": as_rows(shape)[1], "shape": shape}
            if optimizer is not None:
                given[key]["optimizer"] = optimizer
            parameters.append(DenseParameter(self, name, shape))
        made = self._declare(given, TableSpec(1, Adam(), Constant()), starts)
        return parameters, bool(made)

    @guards.uninterrupted
    def _declare(
        self, given: Mapping[str, dict[str, Any]], default: TableSpec, values: Mapping[str, Floats]
    ) -> list[str]:
        """Make the tables that don't exist with the given settings, and return their names.

        One that has been restored takes the settings. Any other must have them already.
        """
        backend = self._backend
        with backend.lock:
            known = backend.specs
            specs = {name: replace(known.get(name, default), **settings) for name, settings in given.items()}
            revised = {
                name: spec
                for name, spec in specs.items()
                if name in self._restored and spec != known.get(name, spec) and spec.same_rows(known[name])
            }
            others = {name: spec for name, spec in specs.items() if name not in revised}
            made = backend.create(others, {name: values[name] for name in others if name in values})
            checkpointing.revise(backend, revised)
            for name, settings in given.items():
                self._declared[name] = self._declared.get(name, {}) | settings
                self._restored.discard(name)
            return made

    @guards.uninterrupted
    def _freeze(self, name: str, frozen: bool) -> None:
        with self._backend.lock:
            self._backend.configure({name: replace(self._spec(name), frozen=frozen)})
            self._declared.setdefault(name, {})["frozen"] = frozen

    def statistics(self, name: str) -> Summary:
        """The `examples`, `mean` and `variance` that a `GlobalNorm` layer keeps here, as they are now."""
        return Summary(*StatisticsLayout.stored(self._backend, name).read(self._backend))

    def _spec(self, name: str) -> TableSpec:
        self._backend.size(name)  # Raises if a restore has dropped it.
        return self._backend.specs[name]

    def __getitem__(self, name: str) -> "Table":
        spec = self._backend.specs.get(name) if isinstance(name, str) and not name.startswith(RESERVED) else None
        if spec is None:
            raise KeyError(f'The store has no table "{name}". {choices(str(name), self)}')
        reference = self._tables.get((name, spec.dim))
        table = reference() if reference else None
        if table is None:
            table = Table(self, name, spec.dim)
            self._tables[name, spec.dim] = weakref.ref(table)
        return table

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._backend.specs and not name.startswith(RESERVED)

    def __iter__(self) -> Iterator[str]:
        """The tables' names."""
        return iter([name for name in self._backend.specs if not name.startswith(RESERVED)])

    @guards.uninterrupted
    def save(
        self,
        uri: str | os.PathLike[str],
        *,
        incremental: bool = False,
        keep: int | None = None,
        overwrite: bool = False,
    ) -> str:
        """Write a new checkpoint in the folder `uri` and return its id. Once it is durable, all but the last `keep` go.

        The folder remembers `keep`: left out, it is the last that was given there, or else 2.

        An `incremental` one holds only what has changed since this store last saved or restored. It is a full one all
        the same if that wasn't in this folder, or if the increments have grown many or large.

        A folder that another store has saved to, before this one or since, is refused unless `overwrite` is set.
        """
        if keep is not None:
            keep = check_int("keep", keep, 1, 2**31)
        with self._backend.lock:
            self._flush_tallies()
            return checkpointing.save(
                self._backend, CheckpointDirectory(uri), keep=keep, incremental=incremental, overwrite=overwrite
            ).id

    def _flush_tallies(self) -> None:
        for tally in self._tallies:
            tally.flush()

    @guards.uninterrupted
    def restore(self, uri: str | os.PathLike[str]) -> None:
        """Become the latest checkpoint in `uri`: its tables, dense parameters and seed, and nothing else.

        For an earlier one, add @ and its step, day or id to the folder's name.
        Tables and layers in hand go on working. Settings that the program declares, such as a learning rate, hold in
        place of the checkpoint's. If this raises an error, the store is as it was.
        """
        with self._backend.lock:
            manifest = checkpointing.restore(self._backend, CheckpointDirectory(uri), "latest", self._declared)
            self._declared = {name: settings for name, settings in self._declared.items() if name in manifest.tables}
            self._restored = manifest.tables.keys() - self._declared.keys()
            for tally in self._tallies:
                tally.reload(manifest.tables)

    def fingerprint(self) -> str:
        """A digest of every row's id, weights, optimizer state and counts, whatever order they arrived in."""
        with self._backend.lock:
            specs = self._backend.specs
            return checkpointing.fingerprint(specs, {name: self._backend.digest(name) for name in specs})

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
        source = self._backend
        copy = Store()
        with source.lock:
            self._flush_tallies()
            copy._backend.set_clock(source.seed, source.step)
            for name, spec in source.specs.items():
                rows = source.export(name)
                copy._backend.create({name: spec}, {name: rows.weights})
                copy._backend.replace(name, rows)
            history = source.lineage
            for folder, latest in history.seen.items():
                copy._backend.remember(folder, latest, history.parent)
            copy._declared = {name: dict(settings) for name, settings in self._declared.items()}
            copy._restored = set(self._restored)
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A store can't be pickled. Use store.save(folder), or torch.save(model.state_dict(), file).")


class Table:
    """Rows of `dim` weights, keyed by any 64-bit id. Made by `Store.table`.

    Ids are arrays, tensors or lists of integers, of any shape.
    """

    def __init__(self, store: "Store", name: str, dim: int) -> None:
        self.store, self.name, self.dim = store, name, dim
        self._layout = FieldLayout([(name, dim)])

    @property
    def optimizer(self) -> Optimizer:
        return self.store._spec(self.name).optimizer

    @property
    def init(self) -> Initializer:
        return self.store._spec(self.name).init

    @property
    def frozen(self) -> bool:
        """While this is set, pushes leave the table as it is, and an id without a row reads as zeros."""
        return self.store._spec(self.name).frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.store._freeze(self.name, frozen)

    def pull(self, ids: ArrayLike, *, train: bool = True) -> Floats:
        """The rows, as [*ids.shape, dim]. Reading never adds a row.

        An id without a row reads as the row that it would start with, or with `train=False` as zeros.
        """
        checked = as_ids(ids)
        lookup = Lookup(self._layout, checked.reshape(-1))
        return self.store._backend.pool(lookup, train).reshape(*checked.shape, self.dim)

    def push(self, ids: ArrayLike, grads: ArrayLike, *, clicks: ArrayLike | None = None) -> None:
        """One optimizer step, from gradients of the shape [*ids.shape, dim].

        A repeated id gets one update, from the sum of its gradients in input order. Each occurrence adds 1 to its
        show, and to its click if `clicks`, in the ids' shape or its first axes, is 1 there.
        """
        checked = as_ids(ids)
        gradients = as_floats(grads, (*checked.shape, self.dim), f'Gradients for table "{self.name}"')
        lookup = Lookup(self._layout, checked.reshape(-1))
        if clicks is not None:
            lookup.count_clicks(as_clicks(clicks, checked.shape))
        self.store._backend.push([lookup.backward(gradients)])

    @guards.uninterrupted
    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Set rows, as for pretrained vectors. An existing row keeps its optimizer state and its counts.

        A new row starts with one show, so that it is no sooner evicted than one that has just been trained. In a table
        with `max_rows` it starts with about the median show, and finding that reads the whole table.
        """
        checked = as_ids(ids)
        given = as_floats(rows, (*checked.shape, self.dim), f'Rows for table "{self.name}"').reshape(-1, self.dim)
        lookup = Lookup(self._layout, checked.reshape(-1))
        values, positions = lookup.unique_ids.new_values(), lookup.inverse_indices
        distinct = lookup.unique_ids.rows(values, 0)
        distinct[positions] = given
        if len(distinct) < len(given):
            conflicts = (distinct[positions].view(np.uint32) != given.view(np.uint32)).any(axis=1)
            for key in checked.reshape(-1)[conflicts][:1]:
                raise InputError(f'The id {key} is given twice, with different rows, for table "{self.name}".')
        backend = self.store._backend
        spread = backend.digest(self.name).spread if self.store._spec(self.name).max_rows else []
        lookup.unique_ids.counts[:] = imported_show(spread)
        backend.assign(lookup.unique_ids, values)

    def counts(self, ids: ArrayLike) -> Counts:
        """The rows' `show`, `click` and `idle_days`, each float64 in the ids' shape. Zeros for an id without a row."""
        return read_counts(self.store._backend, self.name, as_ids(ids))

    @guards.uninterrupted
    def age(self, days: float = 1.0, decay: float = 1.0) -> None:
        """Let time pass, to the minute: idle days += days, and show and click are multiplied by f = decay ** days.

        In a table made with `average=True` they are moving averages of their daily rates instead. With n for what was
        counted since the last call, each becomes f * (what it was after that call) + (1 - f) * n / days.
        """
        self.store._backend.age(with_waiting_table(self.store._backend, self.name), ageing(days, decay))

    @guards.uninterrupted
    def evict(self, min_show: float | None = None, max_idle_days: float | None = None, *, both: bool = False) -> int:
        """Drop the rows below `min_show` or beyond `max_idle_days`, or only those that are `both`. Returns how many.

        Ids that wait for admission expire by the same test. An id that comes back starts afresh.
        """
        return self.store._backend.evict(
            with_waiting_table(self.store._backend, self.name), EvictionThreshold.of(min_show, max_idle_days, both)
        )[0]

    def __len__(self) -> int:
        return self.store._backend.size(self.name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.dim})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return deepcopy(self.store, memo)[self.name]


class DenseParameter:
    """A named float32 array with an optimizer. Made by `Store.dense`."""

    def __init__(self, store: "Store", name: str, shape: tuple[int, ...]) -> None:
        self.store, self.name, self.shape = store, name, shape
        self._group = DenseGroup([self])

    def pull(self) -> Floats:
        """A copy of its value."""
        [values] = self.store._backend.pull([self._group.unique_ids], True)
        return self._group.split(values)[0]

    def push(self, grad: ArrayLike) -> None:
        """One optimizer step."""
        self.store._backend.push([SparseGradients(self._group.unique_ids, self._flat(grad, "The gradient"))])

    def assign(self, value: ArrayLike) -> None:
        """Set its value, keeping its optimizer state."""
        self.store._backend.assign(self._group.unique_ids, self._flat(value, "The value"))

    def _flat(self, array: ArrayLike, what: str) -> Floats:
        return self._group.join([as_floats(array, self.shape, f'{what} of dense parameter "{self.name}"')])

    def __repr__(self) -> str:
        return f"DenseParameter({self.name!r}, shape={self.shape})"


def store_over(backend: Backend) -> Store:
    """Return a store whose rows are the backend's."""
    store = Store()
    store._backend = backend
    return store


def backend_of(store: Store) -> Backend:
    """Return the backend that holds a store's rows."""
    return store._backend


def table_spec(store: Store, name: str) -> TableSpec:
    """Return a table's present settings."""
    return store._spec(name)


def declare_dense(
    store: Store, values: Mapping[str, ArrayLike | None], optimizer: Optimizer | None
) -> tuple[list[DenseParameter], bool]:
    """Do `Store.dense` for several parameters at once. Also return whether this call made any."""
    return store._make_dense(values, optimizer)


def add_listener(store: Store, listener: StoreListener) -> None:
    """Have the store flush a listener before it saves, and reload it when it has restored."""
    store._tallies.add(listener)
