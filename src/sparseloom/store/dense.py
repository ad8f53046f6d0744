"""Dense parameters: arrays of a fixed shape that the store holds and updates as tables of their rows."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError
from sparseloom.store.backend import RowReader
from sparseloom.store.spec import DENSE, TableSpec, describe
from sparseloom.store.unique_ids import UniqueIds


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


class DenseShape(NamedTuple):
    name: str
    shape: tuple[int, ...]


class _Shaped(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


class DenseGroup:
    """Several dense parameters as one request, with their values in one flat array."""

    def __init__(self, parameters: Sequence[_Shaped]) -> None:
        self._shapes = [parameter.shape for parameter in parameters]
        counts, dims = np.array([as_rows(shape) for shape in self._shapes], np.int64).reshape(-1, 2).T.copy()
        bounds = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        ids = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)).astype(np.uint64)
        names = tuple(DENSE + parameter.name for parameter in parameters)
        self.unique_ids = UniqueIds(
            names, dims, bounds, ids, np.zeros(len(ids), np.uint32)
        )  # Nothing counts their shows.
        starts = zip(self.unique_ids.value_offsets.tolist(), self._shapes, strict=False)
        self._places = [(slice(start, start + math.prod(shape)), shape) for start, shape in starts]

    @classmethod
    def stored(cls, rows: RowReader, names: Iterable[str]) -> Self:
        """Return the group of parameters that exist already."""
        specs = rows.specs
        shapes = []
        for name in names:
            if DENSE + name not in specs:
                raise InputError(f"The store has no {describe(DENSE + name)}. Give its first value to make it.")
            shapes.append(DenseShape(name, specs[DENSE + name].shape or ()))
        return cls(shapes)

    def split(self, values: Floats) -> list[Floats]:
        """Views of the flat array, or of several that are stacked."""
        return [values[..., own].reshape(values.shape[:-1] + shape) for own, shape in self._places]

    def join(self, arrays: Sequence[Floats]) -> Floats:
        """The flat array of the parameters' values."""
        values = self.unique_ids.new_values()
        for (own, _), array in zip(self._places, arrays, strict=True):
            values[own] = array.reshape(-1)
        return self.unique_ids.zero_padding(values)
