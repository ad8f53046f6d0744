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
from sparseloom.kernels.static_dims import Width, width_of
from sparseloom.store.spec import COUNTS, COUNTS_DIM, DENSE, TableSpec, describe

GRADIENT_LIMIT = 1e18
"""Optimizers square gradients, and float32 ends at 3.4e38."""

_NONE: Indices = np.zeros(0, np.uint32)
_PIECES = 64


@dataclass(eq=False)
class UniqueIds:
    """Table t has the ids `ids[bounds[t] : bounds[t + 1]]`, each once, and `counts` says how often each occurred.

    Their rows or gradients travel as one flat float32 array, in which table t's begin at `starts[t]`, on a 64-byte
    boundary.
    """

    tables: tuple[str, ...]
    dims: Ints
    bounds: Ints
    ids: Ids
    counts: Indices
    clicks: Indices = field(default_factory=lambda: _NONE)
    """How many of each id's occurrences were clicks. Empty if none were counted."""
    starts: Ints = field(init=False)
    size: int = field(init=False)
    """The length of the flat array."""
    width: Width = field(init=False)
    memo: Any = None
    """What the backend learnt in a pull that saves it work in the push."""

    def __post_init__(self) -> None:
        self.starts, self.width = np.empty(len(self.bounds), np.int64), width_of(self.dims)
        self.size = packed_rows.lay_out(self.bounds, self.dims, memory.FLOATS_A_LINE, self.starts)
        if self.size >= 2**32:
            raise InputError(f"One call can take at most 2**32 values, and this one needs {self.size:,}. Split it.")

    @property
    def threads(self) -> int:
        """How many a pass over their rows is worth."""
        return parallel.threads_for(max(len(self.ids), self.size // memory.FLOATS_A_LINE))

    @property
    def lanes(self) -> int:
        """How many pieces such a pass cuts each table into."""
        return _PIECES // (len(self.tables) + 1) + 1

    @property
    def asks_for_counts(self) -> bool:
        return bool(self.tables) and self.tables[0].startswith(COUNTS)

    def for_counts(self) -> "UniqueIds":
        """The same ids, to pull their rows' counts with. Those are `rows(values, t).view(np.float64)`."""
        dims = np.full(len(self.tables), COUNTS_DIM, np.int64)
        return UniqueIds(tuple(COUNTS + name for name in self.tables), dims, self.bounds, self.ids, self.counts)

    def new_values(self) -> Floats:
        return memory.empty(self.size, np.float32)

    def rows(self, values: Floats, t: int) -> Floats:
        """Table t's part of the flat array, as [ids, dim]."""
        count, dim = self.bounds[t + 1] - self.bounds[t], self.dims[t]
        return values[self.starts[t] : self.starts[t] + count * dim].reshape(count, dim)

    def without_leftovers(self, values: Floats) -> Floats:
        """Zero the padding between tables, which holds whatever was in that memory before."""
        ends = self.starts[:-1] + np.diff(self.bounds) * self.dims
        for t in np.flatnonzero(ends < self.starts[1:]):
            values[ends[t] : self.starts[t + 1]] = 0
        return values

    def check_values(self, values: Floats, specs: Mapping[str, TableSpec]) -> None:
        half = any(name in specs and specs[name].dtype == "float16" for name in self.tables)
        self.check(values, "value", float(np.finfo(np.float16 if half else np.float32).max))

    def check(self, values: Floats, what: str, limit: float) -> None:
        """Refuse a flat array of the wrong kind, or one with a value that is NaN or beyond the limit."""
        if values.dtype != np.float32 or values.shape != (self.size,) or not values.flags.c_contiguous:
            raise InputError(f"Expected {self.size} float32 values, not {values.shape} of {values.dtype}.")
        lanes, bits = self.lanes, _bits_of(limit)
        beyond = np.empty(len(self.tables) * lanes, np.bool_)
        arguments = (lanes, values.view(np.uint32), bits, self.bounds, self.dims, self.starts, beyond)
        parallel.parallel_for(packed_rows.find_beyond, self.threads, len(beyond), *arguments)
        if not np.count_nonzero(beyond):
            return
        t = int(beyond.argmax()) // lanes
        rows, name = self.rows(values, t), self.tables[t]
        number = (np.abs(rows) <= limit).all(axis=1).argmin()
        row, position = rows[number], self.bounds[t] + number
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

    keys: UniqueIds
    values: Floats
    rates: Floats | None = None
    """Each table's learning rate for this step, in place of its optimizer's."""
    places: Indices = field(default_factory=lambda: _NONE)
    """If any, there is one table, whose ids may share gradients: this says which vector of `values` is each one's."""
    ceiling: float = math.inf
    """No gradient is larger in size. Knowing a low one spares `check` a pass over them."""
    # Not a cached_property, whose lock a forked child may find held for good in Python 3.11.
    _gradients: Floats | None = field(default=None, init=False)

    @property
    def gradients(self) -> Floats:
        """As the keys' flat array."""
        if not len(self.places):
            return self.values
        if self._gradients is None:
            gradients = self.keys.new_values()
            vectors = self.values.reshape(-1, self.keys.dims[0])
            vectors.take(self.places, axis=0, out=self.keys.rows(gradients, 0), mode="clip")  # Others copy twice.
            self._gradients = gradients
        return self._gradients

    def check(self) -> None:
        if not self.ceiling <= GRADIENT_LIMIT:
            self.keys.check(self.gradients, "gradient", GRADIENT_LIMIT)
