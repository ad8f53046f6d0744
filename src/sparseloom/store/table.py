"""An embedding table, as users see it."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparseloom.arrays import Floats
from sparseloom.errors import InputError
from sparseloom.store import guards
from sparseloom.store.arguments import as_clicks, as_floats, as_ids
from sparseloom.store.eviction import EvictionThreshold, ageing, imported_show
from sparseloom.store.initializers import Initializer
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.spec import WAITING

if TYPE_CHECKING:
    from sparseloom.store.store import Store


class Counts(NamedTuple):
    show: NDArray[np.float64]
    click: NDArray[np.float64]
    idle_days: NDArray[np.float64]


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
        self.store._backend.push([lookup.update(gradients)])

    @guards.uninterrupted
    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Set rows, as for pretrained vectors. An existing row keeps its optimizer state and its counts.

        A new row starts with one show, so that it is no sooner evicted than one that has just been trained. In a table
        with `max_rows` it starts with about the median show, and finding that reads the whole table.
        """
        checked = as_ids(ids)
        given = as_floats(rows, (*checked.shape, self.dim), f'Rows for table "{self.name}"').reshape(-1, self.dim)
        lookup = Lookup(self._layout, checked.reshape(-1))
        values, positions = lookup.keys.new_values(), lookup.numbers
        distinct = lookup.keys.rows(values, 0)
        distinct[positions] = given
        if len(distinct) < len(given):
            conflicts = (distinct[positions].view(np.uint32) != given.view(np.uint32)).any(axis=1)
            for key in checked.reshape(-1)[conflicts][:1]:
                raise InputError(f'The id {key} is given twice, with different rows, for table "{self.name}".')
        backend = self.store._backend
        spread = backend.digest(self.name).spread if self.store._spec(self.name).max_rows else []
        lookup.keys.counts[:] = imported_show(spread)
        backend.assign(lookup.keys, values)

    def counts(self, ids: ArrayLike) -> Counts:
        """The rows' `show`, `click` and `idle_days`, each float64 in the ids' shape. Zeros for an id without a row."""
        checked = as_ids(ids)
        lookup = Lookup(self._layout, checked.reshape(-1))
        [values] = self.store._backend.pull([keys := lookup.keys.for_counts()], False)
        counts = keys.rows(values, 0).view(np.float64)[lookup.numbers]
        return Counts(*(column.reshape(checked.shape) for column in counts.T))

    @guards.uninterrupted
    def age(self, days: float = 1.0, decay: float = 1.0) -> None:
        """Let time pass, to the minute: idle days += days, and show and click are multiplied by f = decay ** days.

        In a table made with `average=True` they are moving averages of their daily rates instead. With n for what was
        counted since the last call, each becomes f * (what it was after that call) + (1 - f) * n / days.
        """
        self.store._backend.age(self._with_waiting(), ageing(days, decay))

    @guards.uninterrupted
    def evict(self, min_show: float | None = None, max_idle_days: float | None = None, *, both: bool = False) -> int:
        """Drop the rows below `min_show` or beyond `max_idle_days`, or only those that are `both`. Returns how many.

        Ids that wait for admission expire by the same test. An id that comes back starts afresh.
        """
        return self.store._backend.evict(self._with_waiting(), EvictionThreshold.of(min_show, max_idle_days, both))[0]

    def _with_waiting(self) -> list[str]:
        return [self.name, *{WAITING + self.name} & self.store._backend.specs.keys()]

    def __len__(self) -> int:
        return self.store._backend.size(self.name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.dim})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return deepcopy(self.store, memo)[self.name]
