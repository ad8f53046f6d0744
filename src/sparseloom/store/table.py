"""An embedding table, as users see it."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sparseloom.errors import InputError
from sparseloom.kernels.jit import Floats
from sparseloom.store.arguments import as_floats, as_ids
from sparseloom.store.initializers import Initializer
from sparseloom.store.keys import Update
from sparseloom.store.lookup import Layout, Lookup
from sparseloom.store.optimizers import Optimizer

if TYPE_CHECKING:
    from sparseloom.store.store import Store


class Table:
    """Rows of `dim` float32 weights, keyed by any 64-bit id. Made by `Store.table`.

    Ids are arrays, tensors or lists of integers, of any shape.
    """

    def __init__(self, store: "Store", name: str, dim: int) -> None:
        self.store, self.name, self.dim = store, name, dim
        self._layout = Layout([(name, dim)])

    @property
    def optimizer(self) -> Optimizer:
        return self.store._spec(self.name).optimizer

    @property
    def init(self) -> Initializer:
        return self.store._spec(self.name).init

    def pull(self, ids: ArrayLike, *, train: bool = True) -> Floats:
        """The rows, as [*ids.shape, dim]. Reading never adds a row.

        An id without a row reads as the row that it would start with, or with `train=False` as zeros.
        """
        checked = as_ids(ids)
        lookup = Lookup(self._layout, checked.reshape(-1))
        [values] = self.store._backend.pull([lookup.keys], train)
        return lookup.pool(values).reshape(*checked.shape, self.dim)

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """One optimizer step, from gradients of the shape [*ids.shape, dim].

        A repeated id gets one update, from the sum of its gradients in input order.
        """
        checked = as_ids(ids)
        gradients = as_floats(grads, (*checked.shape, self.dim), f'Gradients for table "{self.name}"')
        lookup = Lookup(self._layout, checked.reshape(-1))
        self.store._backend.push([Update(lookup.keys, lookup.sum(gradients))])

    def assign(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Set rows, as for pretrained vectors. An existing row keeps its optimizer state and its count."""
        checked = as_ids(ids)
        given = as_floats(rows, (*checked.shape, self.dim), f'Rows for table "{self.name}"').reshape(-1, self.dim)
        lookup = Lookup(self._layout, checked.reshape(-1))
        values, positions = lookup.keys.new_values(), lookup.places // self.dim
        distinct = lookup.keys.rows(values, 0)
        distinct[positions] = given
        if len(distinct) < len(given):
            conflicts = (distinct[positions].view(np.uint32) != given.view(np.uint32)).any(axis=1)
            for key in checked.reshape(-1)[conflicts][:1]:
                raise InputError(f'The id {key} is given twice, with different rows, for table "{self.name}".')
        self.store._backend.assign(lookup.keys, values)

    def __len__(self) -> int:
        return self.store._backend.size(self.name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Table({self.name!r}, dim={self.dim})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Table":
        return deepcopy(self.store, memo)[self.name]
