"""`Store`, `Table` and `DenseParameter`, as users see them. They check what is passed, and leave the rows to a backend.

The three refer to each other, so they share this file. The functions at its end are the rest of the package's way into
a store, which adds no public names to the classes.
"""

import os
import weakref
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal, NoReturn, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from sparseloom.arrays import Floats, Ids
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError, choices
from sparseloom.store import checkpointing, guards
from sparseloom.store.arguments import as_array, as_clicks, as_floats, as_ids
from sparseloom.store.backend import Backend
from sparseloom.store.declarations import Declarations
from sparseloom.store.dense import DenseGroup, as_rows
from sparseloom.store.eviction import EvictionThreshold, ageing, imported_show
from sparseloom.store.initializers import Constant, Initializer, Normal
from sparseloom.store.local import LocalBackend
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.optimizers import Adagrad, Adam, Optimizer
from sparseloom.store.reading import Counts, read_counts, table_names, with_waiting_table
from sparseloom.store.settings import check_int, checked_seed
from sparseloom.store.spec import DENSE, RESERVED, TableSpec, check_table_name, checked_name, describe
from sparseloom.store.statistics import StatisticsLayout, Summary
from sparseloom.store.unique_ids import SparseGradients

_DEFAULT_TABLE = TableSpec(dim=1, optimizer=Adagrad(), init=Normal())
_DEFAULT_DENSE = TableSpec(dim=1, optimizer=Adam(), init=Constant())


class StoreListener(Protocol):
    """Something that holds part of a store's state outside it for a while, as `RunningStats` does."""

    def flush(self) -> None:
        """Send the store all that it lacks, as it is about to be saved or copied."""

    def reload(self, restored: Collection[str]) -> None:
        """Forget what came before the store restored these tables."""


class Store:
    """Embedding tables and dense parameters, in this process or, from `connect`, on shards. It is thread-safe.

    Args:
        seed: With a table's name and an id, this decides how the id's row starts.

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
        self._declarations = Declarations()
        # Tables and listeners refer to their store. Strong references back would keep its rows after its last use.
        self._tables: dict[tuple[str, int], weakref.ref[Table]] = {}
        self._listeners = weakref.WeakSet[StoreListener]()

    @property
    def seed(self) -> int:
        """The seed of new rows: the one that the store was made with, or that of the checkpoint that it restored."""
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

        Args:
            name: Any text.
            dim: The number of weights in a row.
            optimizer: One of `sl.optim`. By default, `Adagrad()`.
            init: One of `sl.init`. By default, `Normal()`.
            dtype: That of the weights. By default, float32.
            admit_after: An id has no row, and reads as zeros, until the push that brings its occurrences to this
                number. By default, every id is admitted at once.
            max_rows: Beyond this many, the rows with the fewest recent shows are evicted. By default, none are.
            frozen: See `Table.frozen`.
            average: Whether the counts are moving averages. See `Table.age`.

        >>> import sparseloom as sl
        >>> items = sl.Store().table("item", dim=8, admit_after=2)
        >>> items.push([1, 2, 2], [[0.1] * 8] * 3)
        >>> len(items)
        1
        """
        check_table_name(name)
        optional = {
            "optimizer": optimizer,
            "init": init,
            "dtype": dtype,
            "admit_after": admit_after,
            "max_rows": max_rows,
            "frozen": frozen,
            "average": average,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        self._declare({name: {"dim": dim, **given}}, _DEFAULT_TABLE, {})
        return self[name]

    def dense(self, name: str, value: ArrayLike | None = None, optimizer: Optimizer | None = None) -> "DenseParameter":
        """Make a dense parameter. One that exists, as after `restore`, keeps its present value.

        Args:
            name: Any text.
            value: What it starts at, in any shape. One that exists can be had by its name alone.
            optimizer: One of `sl.optim`. By default, `Adam()`.

        >>> import sparseloom as sl
        >>> bias = sl.Store().dense("bias", [1, 2], sl.optim.SGD(lr=0.5))
        >>> bias.push([1, 1])
        >>> bias.pull()
        array([0.5, 1.5], dtype=float32)
        """
        [parameter], _ = declare_dense(self, {name: value}, optimizer)
        return parameter

    @guards.uninterrupted
    def _declare(
        self, given: Mapping[str, dict[str, Any]], default: TableSpec, values: Mapping[str, Floats]
    ) -> list[str]:
        with self._backend.lock:
            return self._declarations.declare(self._backend, given, default, values)

    @guards.uninterrupted
    def _set_frozen(self, name: str, frozen: bool) -> None:
        with self._backend.lock:
            self._backend.configure({name: replace(table_spec(self, name), frozen=frozen)})
            self._declarations.remember(name, {"frozen": frozen})

    def statistics(self, name: str) -> Summary:
        """Return the `examples`, `mean` and `variance` that the `GlobalNorm` layer of this name keeps here."""
        moments = StatisticsLayout.stored(self._backend, name).read(self._backend)
        return Summary(moments.examples, moments.mean, moments.variance)

    def __getitem__(self, name: str) -> "Table":
        """Return the table of this name."""
        is_table_name = isinstance(name, str) and not name.startswith(RESERVED)
        spec = self._backend.specs.get(name) if is_table_name else None
        if spec is None:
            raise KeyError(f'The store has no table "{name}". {choices(str(name), self)}')
        reference = self._tables.get((name, spec.dim))
        table = reference() if reference else None
        if table is None:
            table = Table(self, name, spec.dim)
            self._tables[name, spec.dim] = weakref.ref(table)
        return table

    def __contains__(self, name: object) -> bool:
        """Return whether there is a table of this name."""
        return isinstance(name, str) and name in self._backend.specs and not name.startswith(RESERVED)

    def __iter__(self) -> Iterator[str]:
        """Iterate over the tables' names."""
        return iter(table_names(self._backend))

    @guards.uninterrupted
    def save(
        self,
        uri: str | os.PathLike[str],
        *,
        incremental: bool = False,
        keep: int | None = None,
        overwrite: bool = False,
    ) -> str:
        """Write a new checkpoint, and return its id.

        Args:
            uri: The folder of checkpoints.
            incremental: Whether to write only what has changed since this store last saved or restored. It is a full
                checkpoint all the same if that wasn't in this folder, or if the increments have grown many or large.
            keep: Once the checkpoint is durable, all but this many are deleted. The folder remembers it: left out, it
                is the last that was given there, or else 2.
            overwrite: Whether to go on if another store has saved to the folder, before this one or since.

        >>> import tempfile
        >>> import sparseloom as sl
        >>> store, again = sl.Store(), sl.Store()
        >>> store.table("item", dim=2).push([7], [[1, 1]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     checkpoint_id = store.save(folder)
        ...     again.restore(folder)
        >>> again.fingerprint() == store.fingerprint()
        True
        """
        if keep is not None:
            keep = check_int("keep", keep, 1, 2**31)
        with self._backend.lock:
            self._flush_listeners()
            manifest = checkpointing.save(
                self._backend, CheckpointDirectory(uri), keep=keep, incremental=incremental, overwrite=overwrite
            )
            return manifest.id

    def _flush_listeners(self) -> None:
        for listener in self._listeners:
            listener.flush()

    @guards.uninterrupted
    def restore(self, uri: str | os.PathLike[str]) -> None:
        """Become a checkpoint: take its tables, dense parameters and seed, and keep nothing else.

        Tables and layers in hand go on working. Settings that the program declares, such as a learning rate, hold in
        place of the checkpoint's. If this raises an error, the store is as it was. `save` has an example.

        Args:
            uri: The folder, for its latest checkpoint. For an earlier one, add @ and its step, day or id.
        """
        with self._backend.lock:
            folder = CheckpointDirectory(uri)
            manifest = checkpointing.restore(self._backend, folder, "latest", self._declarations.settings)
            self._declarations.after_restore(manifest.tables)
            for listener in self._listeners:
                listener.reload(manifest.tables)

    def fingerprint(self) -> str:
        """Return a digest of every row's id, weights, optimizer state and counts, whatever order they arrived in."""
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
        copy = Store()
        with self._backend.lock:
            self._flush_listeners()
            _copy_backend(self._backend, copy._backend)
            copy._declarations = deepcopy(self._declarations)
        return copy

    def __reduce__(self) -> NoReturn:
        raise TypeError("A store can't be pickled. Use store.save(folder), or torch.save(model.state_dict(), file).")


def _copy_backend(source: Backend, target: Backend) -> None:
    target.set_clock(source.seed, source.step)
    for name, spec in source.specs.items():
        rows = source.export(name)
        target.create({name: spec}, {name: rows.weights})
        target.replace(name, rows)
    lineage = source.lineage
    for folder, latest in lineage.seen.items():
        target.remember(folder, latest, lineage.parent)


class Table:
    """Rows of `dim` weights, keyed by any 64-bit id. `Store.table` makes one.

    Its methods take ids as arrays, tensors or lists of integers, in any shape.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("item", dim=2, optimizer=sl.optim.SGD(lr=1))
    >>> table.assign([7, 8], [[1, 2], [3, 4]])
    >>> table.push([7], [[0.5, 0.5]], clicks=[1])
    >>> table.pull([7, 9], train=False)
    array([[0.5, 1.5],
           [0. , 0. ]], dtype=float32)
    >>> table.counts([7, 8]).show
    array([2., 1.])
    >>> table.age(days=1, decay=0.5)
    >>> table.evict(min_show=1)
    1
    """

    def __init__(self, store: Store, name: str, dim: int) -> None:
        self.store = store
        self.name = name
        self.dim = dim
        self._layout = FieldLayout([(name, dim)])

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that `push` applies."""
        return table_spec(self.store, self.name).optimizer

    @property
    def init(self) -> Initializer:
        """How new rows start."""
        return table_spec(self.store, self.name).init

    @property
    def frozen(self) -> bool:
        """While this is set, pushes leave the table as it is, and an id without a row reads as zeros."""
        return table_spec(self.store, self.name).frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self.store._set_frozen(self.name, frozen)

    def pull(self, ids: ArrayLike, *, train: bool = True) -> Floats:
        """Return the ids' rows, as [*ids.shape, dim]. Reading never adds a row.

        Args:
            ids: The ids to read.
            train: Whether an id without a row reads as the row that it would start with. If not, it reads as zeros.
        """
        checked_ids = as_ids(ids)
        rows = self.store._backend.pool(self._lookup(checked_ids), train)
        return rows.reshape(*checked_ids.shape, self.dim)

    def push(self, ids: ArrayLike, grads: ArrayLike, *, clicks: ArrayLike | None = None) -> None:
        """Take one optimizer step, and add 1 to an id's show for each of its occurrences.

        Args:
            ids: A repeated id gets one update, from the sum of its gradients in input order.
            grads: [*ids.shape, dim].
            clicks: Zeros and ones, in the ids' shape or its first axes. Each 1 adds to its ids' click counts.
        """
        checked_ids = as_ids(ids)
        gradients = as_floats(grads, (*checked_ids.shape, self.dim), f'Gradients for table "{self.name}"')
        lookup = self._lookup(checked_ids)
        if clicks is not None:
            lookup.count_clicks(as_clicks(clicks, checked_ids.shape))
        self.store._backend.push([lookup.backward(gradients)])

    @guards.uninterrupted
    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Set rows, as for pretrained vectors. An existing row keeps its optimizer state and its counts.

        A new row starts with one show, so that it is no sooner evicted than one that has just been trained. In a table
        with `max_rows` it starts with about the median show, and finding that reads the whole table.

        Args:
            ids: An id may repeat only with the same row.
            rows: [*ids.shape, dim].
        """
        checked_ids = as_ids(ids)
        given = as_floats(rows, (*checked_ids.shape, self.dim), f'Rows for table "{self.name}"').reshape(-1, self.dim)
        lookup = self._lookup(checked_ids)
        unique_ids = lookup.unique_ids
        values = unique_ids.new_values()
        distinct_rows = unique_ids.rows(values, 0)
        distinct_rows[lookup.inverse_indices] = given
        if len(distinct_rows) < len(given):
            self._check_repeats_agree(checked_ids, given, distinct_rows[lookup.inverse_indices])

        backend = self.store._backend
        has_max_rows = table_spec(self.store, self.name).max_rows is not None
        unique_ids.counts[:] = imported_show(backend.digest(self.name).show_histogram if has_max_rows else [])
        backend.assign(unique_ids, values)

    def _check_repeats_agree(self, ids: Ids, given: Floats, kept: Floats) -> None:
        differs = (given.view(np.uint32) != kept.view(np.uint32)).any(axis=1)
        if differs.any():
            repeated = ids.reshape(-1)[differs.argmax()]
            raise InputError(f'The id {repeated} is given twice, with different rows, for table "{self.name}".')

    @guards.uninterrupted
    def delete(self, ids: ArrayLike) -> int:
        """Erase the ids' rows, optimizer state and counts, and return how many rows there were.

        An id that waits for admission is erased too. The next save is a full one, so it has no trace of them. Earlier
        checkpoints keep their rows until they are retired, or until `sl.forget` erases them there.

        >>> import sparseloom as sl
        >>> table = sl.Store().table("user", dim=2)
        >>> table.assign([7, 8], [[1, 2], [3, 4]])
        >>> table.delete([7, 9])
        1
        >>> table.ids().tolist()
        [8]
        """
        return self.store._backend.delete(self.name, as_ids(ids).reshape(-1))

    def ids(self) -> Ids:
        """Return the ids that have a row, ascending, as uint64. Those that wait for admission have none."""
        ids = self.store._backend.ids(self.name)
        ids.sort()
        return ids

    def counts(self, ids: ArrayLike) -> Counts:
        """Return the ids' `show`, `click` and `idle_days`, as float64 in their shape. An id without a row has zeros."""
        return read_counts(self.store._backend, self.name, as_ids(ids))

    @guards.uninterrupted
    def age(self, days: float = 1.0, decay: float = 1.0) -> None:
        """Let time pass: add to every row's idle days, and multiply its show and click by f = decay ** days.

        In a table made with `average=True` they are moving averages of their daily rates instead. With n for what was
        counted since the last call, each becomes f * (what it was after that call) + (1 - f) * n / days.

        Args:
            days: How long. Idle time is kept to the minute.
            decay: The share of the counts that outlasts a day, from 0 to 1.
        """
        backend = self.store._backend
        backend.age(with_waiting_table(backend, self.name), ageing(days, decay))

    @guards.uninterrupted
    def evict(self, min_show: float | None = None, max_idle_days: float | None = None, *, both: bool = False) -> int:
        """Drop the rows that are rare or idle, and return how many.

        Ids that wait for admission expire by the same test. An id that comes back starts afresh.

        Args:
            min_show: Drop the rows whose show is below this.
            max_idle_days: Drop the rows that have been idle for longer than this.
            both: Whether to drop only the rows that fail both tests.
        """
        backend = self.store._backend
        threshold = EvictionThreshold.of(min_show, max_idle_days, both)
        return backend.evict(with_waiting_table(backend, self.name), threshold)[0]

    def _lookup(self, ids: Ids) -> Lookup:
        return Lookup(self._layout, ids.reshape(-1))

    def __len__(self) -> int:
        """Return the number of rows."""
        return self.store._backend.size(self.name)

    def __bool__(self) -> bool:
        return True  # Even without rows.

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.dim})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return deepcopy(self.store, memo)[self.name]


class DenseParameter:
    """A named float32 array with an optimizer. `Store.dense` makes one, and has an example."""

    def __init__(self, store: Store, name: str, shape: tuple[int, ...]) -> None:
        self.store = store
        self.name = name
        self.shape = shape
        self._group = DenseGroup([self])

    def pull(self) -> Floats:
        """Return a copy of its value."""
        [values] = self.store._backend.pull([self._group.unique_ids], train=True)
        return self._group.split(values)[0]

    def push(self, grad: ArrayLike) -> None:
        """Take one optimizer step, from a gradient of its shape."""
        self.store._backend.push([SparseGradients(self._group.unique_ids, self._flatten(grad, "The gradient"))])

    def assign(self, value: ArrayLike) -> None:
        """Set its value, which must have its shape. It keeps its optimizer state."""
        self.store._backend.assign(self._group.unique_ids, self._flatten(value, "The value"))

    def _flatten(self, array: ArrayLike, what: str) -> Floats:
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
    """Return a table's present settings, or raise InputError if a restore has dropped it."""
    store._backend.size(name)  # For its error.
    return store._backend.specs[name]


def declare_dense(
    store: Store, values: Mapping[str, ArrayLike | None], optimizer: Optimizer | None
) -> tuple[list[DenseParameter], bool]:
    """Do `Store.dense` for several parameters at once, and also return whether this call made any.

    Of callers that race, one gives all the first values.
    """
    existing = store._backend.specs
    parameters = []
    given: dict[str, dict[str, Any]] = {}
    first_values = {}
    for name, value in values.items():
        table = DENSE + checked_name(name)
        if value is not None:
            first_value = _checked_first_value(table, value)
            shape = first_value.shape
            first_values[table] = first_value.reshape(as_rows(shape))
        elif table in existing:
            shape = existing[table].shape or ()
        else:
            shape = ()  # The backend will refuse to make it without a value.

        _, dim = as_rows(shape)
        given[table] = {"dim": dim, "shape": shape}
        if optimizer is not None:
            given[table]["optimizer"] = optimizer
        parameters.append(DenseParameter(store, name, shape))

    created = store._declare(given, _DEFAULT_DENSE, first_values)
    return parameters, bool(created)


def _checked_first_value(table: str, value: ArrayLike) -> Floats:
    what = f"The value of {describe(table)}"
    array = as_array(value, what)
    if array.size == 0:
        raise InputError(f"{what} is empty.")
    return as_floats(array, array.shape, what)


def add_listener(store: Store, listener: StoreListener) -> None:
    """Have the store flush a listener before it saves, and reload it when it has restored. It is held weakly."""
    store._listeners.add(listener)
