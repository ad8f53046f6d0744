"""Dense parameters: arrays of a fixed shape that the store holds and updates as tables of their rows."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sparseloom.arrays import Floats
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError
from sparseloom.store.arguments import as_floats
from sparseloom.store.spec import DENSE, TableSpec, describe
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

if TYPE_CHECKING:
    from sparseloom.store.store import Store


def as_rows(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many rows a dense parameter is held as, and their dim."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def first_rows(name: str, spec: TableSpec, values: Floats | None) -> Rows:
    """A new dense parameter's rows."""
    count, dim = as_rows(spec.shape or ())
    if values is None or dim != spec.dim or values.shape != (count, dim):
        raise InputError(f"The store has no {describe(name)}. Give its first value to make it.")
    rows = spec.new_rows(np.arange(count, dtype=np.uint64), values)
    spec.check(name, rows)
    return rows


class DenseParameter:
    """A named float32 array with an optimizer. Made by `Store.dense`."""

    def __init__(self, store: "Store", name: str, shape: tuple[int, ...]) -> None:
        self.store, self.name, self.shape = store, name, shape
        self._group = DenseGroup([self])

    def pull(self) -> Floats:
        """A copy of its value."""
        [values] = self.store._backend.pull([self._group.keys], True)
        return self._group.split(values)[0]

    def push(self, grad: ArrayLike) -> None:
        """One optimizer step."""
        self.store._backend.push([SparseGradients(self._group.keys, self._flat(grad, "The gradient"))])

    def assign(self, value: ArrayLike) -> None:
        """Set its value, keeping its optimizer state."""
        self.store._backend.assign(self._group.keys, self._flat(value, "The value"))

    def _flat(self, array: ArrayLike, what: str) -> Floats:
        return self._group.join([as_floats(array, self.shape, f'{what} of dense parameter "{self.name}"')])

    def __repr__(self) -> str:
        return f"DenseParameter({self.name!r}, shape={self.shape})"


class DenseGroup:
    """Several dense parameters as one request, with their values in one flat array."""

    def __init__(self, parameters: Sequence[DenseParameter]) -> None:
        self._shapes = [parameter.shape for parameter in parameters]
        counts, dims = np.array([as_rows(shape) for shape in self._shapes], np.int64).reshape(-1, 2).T.copy()
        bounds = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        ids = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)).astype(np.uint64)
        names = tuple(DENSE + parameter.name for parameter in parameters)
        self.keys = UniqueIds(names, dims, bounds, ids, np.zeros(len(ids), np.uint32))  # Nothing counts their shows.
        starts = zip(self.keys.starts.tolist(), self._shapes, strict=False)
        self._places = [(slice(start, start + math.prod(shape)), shape) for start, shape in starts]

    def split(self, values: Floats) -> list[Floats]:
        """Views of the flat array, or of several that are stacked."""
        return [values[..., own].reshape(values.shape[:-1] + shape) for own, shape in self._places]

    def join(self, arrays: Sequence[Floats]) -> Floats:
        """The flat array of the parameters' values."""
        values = self.keys.new_values()
        for (own, _), array in zip(self._places, arrays, strict=True):
            values[own] = array.reshape(-1)
        return self.keys.without_leftovers(values)
