"""What a backend is asked for: the distinct ids of several tables at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import packed_rows
from sparseloom.kernels.static_dims import StaticDim, static_dim_of
from sparseloom.store.spec import COUNTS, COUNTS_DIM, DENSE, TableSpec, describe

GRADIENT_LIMIT = 1e18
"""Optimizers square gradients, and float32 ends at 3.4e38."""

_NONE: Indices = np.zeros(0, np.uint32)
_PIECES = 64


@dataclass(eq=False)
class UniqueIds:
    """Table t has the ids `ids[id_offsets[t] : id_offsets[t + 1]]`, each once.

    Their rows or gradients travel as one flat float32 array, in which table t's begin at `value_offsets[t]`, on a
    64-byte boundary.
    """

    tables: tuple[str, ...]
    dims: Ints
    id_offsets: Ints
    ids: Ids
    counts: Indices
    clicks: Indices = field(default_factory=lambda: _NONE)
    """How many of each id's occurrences were clicks. Empty if none were counted."""
    value_offsets: Ints = field(init=False)
    size: int = field(init=False)
    """The length of the flat array."""
    static_dim: StaticDim = field(init=False)
    lookup_cache: Any = None
    """What the backend learnt in a pull that saves it work in the push."""

    def __post_init__(self) -> None:
        self.value_offsets, self.static_dim = np.empty(len(self.id_offsets), np.int64), static_dim_of(self.dims)
        self.size = packed_rows.lay_out(self.id_offsets, self.dims, memory.FLOATS_PER_LINE, self.value_offsets)
        if self.size >= 2**32:
            raise InputError(f"One call can take at most 2**32 values, and this one needs {self.size:,}. Split it.")

    @property
    def num_threads(self) -> int:
        """How many a pass over their rows is worth."""
        return parallel.threads_for(max(len(self.ids), self.size // memory.FLOATS_PER_LINE))

    @property
    def tasks_per_table(self) -> int:
        """How many pieces such a pass cuts each table into."""
        return _PIECES // (len(self.tables) + 1) + 1

    @property
    def asks_for_counts(self) -> bool:
        return bool(self.tables) and self.tables[0].startswith(COUNTS)

    def for_counts(self) -> "UniqueIds":
        """The same ids, to pull their rows' counts with. Those are `rows(values, t).view(np.float64)`."""
        dims = np.full(len(self.tables), COUNTS_DIM, np.int64)
        return UniqueIds(tuple(COUNTS + name for name in self.tables), dims, self.id_offsets, self.ids, self.counts)

    def new_values(self) -> Floats:
        return memory.empty(self.size, np.float32)

    def rows(self, values: Floats, t: int) -> Floats:
        """Table t's part of the flat array, as [ids, dim]."""
        count, dim = self.id_offsets[t + 1] - self.id_offsets[t], self.dims[t]
        return values[self.value_offsets[t] : self.value_offsets[t] + count * dim].reshape(count, dim)

    def zero_padding(self, values: Floats) -> Floats:
        """Zero the padding between tables, which holds whatever was in that memory before."""
        ends = self.value_offsets[:-1] + np.diff(self.id_offsets) * self.dims
        for t in np.flatnonzero(ends < self.value_offsets[1:]):
            values[ends[t] : self.value_offsets[t + 1]] = 0
        return values

    def check_values(self, values: Floats, specs: Mapping[str, TableSpec]) -> None:
        half = any(name in specs and specs[name].dtype == "float16" for name in self.tables)
        self.check(values, "value", float(np.finfo(np.float16 if half else np.float32).max))

    def check(self, values: Floats, what: str, limit: float) -> None:
        """Refuse a flat array of the wrong kind, or one with a value that is NaN or beyond the limit."""
        if values.dtype != np.float32 or values.shape != (self.size,) or not values.flags.c_contiguous:
            raise InputError(f"Expected {self.size} float32 values, not {values.shape} of {values.dtype}.")
        lanes, bits = self.tasks_per_table, _bits_of(limit)
        beyond = np.empty(len(self.tables) * lanes, np.bool_)
        arguments = (lanes, values.view(np.uint32), bits, self.id_offsets, self.dims, self.value_offsets, beyond)
        parallel.parallel_for(packed_rows.find_beyond, self.num_threads, len(beyond), *arguments)
        if not np.count_nonzero(beyond):
            return
        t = int(beyond.argmax()) // lanes
        rows, name = self.rows(values, t), self.tables[t]
        number = (np.abs(rows) <= limit).all(axis=1).argmin()
        row, position = rows[number], self.id_offsets[t] + number
        value = row[~(np.abs(row) <= limit)][0]
        where = describe(name) if name.startswith(DENSE) else f"id {self.ids[position]} in {describe(name)}"
        fault = f"too large (the limit is {limit:g})" if np.isfinite(value) else "not finite"
        raise NonFiniteError(f"The {what} of {where} is {value:g}, which is {fault}. Nothing was changed.")


@cache
def _bits_of(limit: float) -> int:
    return int(np.float32(limit).view(np.uint32))


@dataclass(eq=False)
class SparseGradients:
    """One summed gradient for each of the keys."""

    unique_ids: UniqueIds
    values: Floats
    learning_rates: Floats | None = None
    """Each table's learning rate for this step, in place of its optimizer's."""
    gradient_indices: Indices = field(default_factory=lambda: _NONE)
    """If any, there is one table, whose ids may share gradients: this says which vector of `values` is each one's."""
    max_abs_gradient: float = math.inf
    """No gradient is larger in size. Knowing a low one spares `check` a pass over them."""
    # Not a cached_property, whose lock a forked child may find held for good in Python 3.11.
    _gradients: Floats | None = field(default=None, init=False)

    @property
    def gradients(self) -> Floats:
        """As the keys' flat array."""
        if not len(self.gradient_indices):
            return self.values
        if self._gradients is None:
            gradients = self.unique_ids.new_values()
            vectors = self.values.reshape(-1, self.unique_ids.dims[0])
            vectors.take(
                self.gradient_indices, axis=0, out=self.unique_ids.rows(gradients, 0), mode="clip"
            )  # Others copy twice.
            self._gradients = gradients
        return self._gradients

    def check(self) -> None:
        if not self.max_abs_gradient <= GRADIENT_LIMIT:
            self.unique_ids.check(self.gradients, "gradient", GRADIENT_LIMIT)
