"""What a backend is asked with: the distinct ids of several tables at once, and their gradients."""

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

_EMPTY: Indices = np.zeros(0, np.uint32)
_TASKS_PER_PASS = 64


@dataclass(eq=False)
class UniqueIds:
    """The distinct ids of one batch, grouped by table. Every pull and push is addressed by one.

    Their rows or gradients travel as one flat float32 array. Three examples with user (dim 2) = 7, 7, 8 and item
    (dim 4) = 3, 9, 3 give:

        tables         ("user", "item")
        ids            [7, 8,   3, 9]     in order of first occurrence
        counts         [2, 1,   2, 1]     occurrences in the batch
        id_offsets     [0, 2, 4]          table t has ids[id_offsets[t] : id_offsets[t + 1]]
        value_offsets  [0, 16, 32]        where its rows start in the flat array

    Each table's rows start on a 64-byte boundary, so user's 4 floats are padded to 16.
    """

    tables: tuple[str, ...]
    dims: Ints  # [tables]
    id_offsets: Ints  # [tables + 1]
    ids: Ids  # [distinct ids]
    counts: Indices  # [distinct ids]
    clicks: Indices = field(default_factory=lambda: _EMPTY)
    """[distinct ids]: how many of each id's occurrences were clicks. Empty if none were counted."""
    value_offsets: Ints = field(init=False)  # [tables + 1]
    size: int = field(init=False)
    """The length of the flat array."""
    static_dim: StaticDim = field(init=False)
    lookup_cache: Any = None
    """What the backend learnt in a pull that saves it work in the push."""

    def __post_init__(self) -> None:
        self.static_dim = static_dim_of(self.dims)
        self.value_offsets = np.empty(len(self.id_offsets), np.int64)
        self.size = packed_rows.lay_out(self.id_offsets, self.dims, memory.FLOATS_PER_LINE, self.value_offsets)
        if self.size >= 2**32:
            raise InputError(f"One call can take at most 2**32 values, and this one needs {self.size:,}. Split it.")

    @property
    def num_threads(self) -> int:
        """How many threads a pass over their rows is worth."""
        return parallel.threads_for(max(len(self.ids), self.size // memory.FLOATS_PER_LINE))

    @property
    def tasks_per_table(self) -> int:
        """How many tasks such a pass cuts each table into."""
        return _TASKS_PER_PASS // (len(self.tables) + 1) + 1

    @property
    def asks_for_counts(self) -> bool:
        """Whether this came from `for_counts`."""
        return bool(self.tables) and self.tables[0].startswith(COUNTS)

    def for_counts(self) -> "UniqueIds":
        """Return the same ids, to pull their rows' counts with. Those are `rows(values, t).view(np.float64)`."""
        return UniqueIds(
            tables=tuple(COUNTS + name for name in self.tables),
            dims=np.full(len(self.tables), COUNTS_DIM, np.int64),
            id_offsets=self.id_offsets,
            ids=self.ids,
            counts=self.counts,
        )

    def new_values(self) -> Floats:
        """Return a flat array for these ids, uninitialised."""
        return memory.empty(self.size, np.float32)

    def rows(self, values: Floats, t: int) -> Floats:
        """Return a view of table t's part of the flat array, as [ids, dim]."""
        num_ids = self.id_offsets[t + 1] - self.id_offsets[t]
        dim = self.dims[t]
        start = self.value_offsets[t]
        return values[start : start + num_ids * dim].reshape(num_ids, dim)

    def zero_padding(self, values: Floats) -> Floats:
        """Zero the padding between tables, which holds whatever was in that memory before. Return `values`."""
        ends = self.value_offsets[:-1] + np.diff(self.id_offsets) * self.dims
        for t in np.flatnonzero(ends < self.value_offsets[1:]):
            values[ends[t] : self.value_offsets[t + 1]] = 0
        return values

    def check_values(self, values: Floats, specs: Mapping[str, TableSpec]) -> None:
        """Refuse weights that the tables can't hold."""
        any_float16 = any(name in specs and specs[name].dtype == "float16" for name in self.tables)
        self.check(values, "value", float(np.finfo(np.float16 if any_float16 else np.float32).max))

    def check(self, values: Floats, what: str, limit: float) -> None:
        """Refuse a flat array of the wrong kind, or one with a value that is NaN or beyond the limit."""
        if values.dtype != np.float32 or values.shape != (self.size,) or not values.flags.c_contiguous:
            raise InputError(f"Expected {self.size} float32 values, not {values.shape} of {values.dtype}.")
        tasks_per_table = self.tasks_per_table
        num_tasks = len(self.tables) * tasks_per_table
        is_beyond = np.empty(num_tasks, np.bool_)
        parallel.parallel_for(
            packed_rows.find_beyond,
            self.num_threads,
            num_tasks,
            tasks_per_table,
            values.view(np.uint32),
            _float32_bits(limit),
            self.id_offsets,
            self.dims,
            self.value_offsets,
            is_beyond,
        )
        if np.count_nonzero(is_beyond):
            raise self._beyond_limit(values, int(is_beyond.argmax()) // tasks_per_table, what, limit)

    def _beyond_limit(self, values: Floats, t: int, what: str, limit: float) -> NonFiniteError:
        """Return the error that names table t's first value that is NaN or beyond the limit."""
        rows = self.rows(values, t)
        row, column = np.unravel_index((np.abs(rows) <= limit).argmin(), rows.shape)
        value = rows[row, column]
        where = describe(self.tables[t])
        if not self.tables[t].startswith(DENSE):
            where = f"id {self.ids[self.id_offsets[t] + row]} in {where}"
        fault = f"too large (the limit is {limit:g})" if np.isfinite(value) else "not finite"
        return NonFiniteError(f"The {what} of {where} is {value:g}, which is {fault}. Nothing was changed.")


@cache
def _float32_bits(value: float) -> int:
    return int(np.float32(value).view(np.uint32))


@dataclass(eq=False)
class SparseGradients:
    """One summed gradient for each of some distinct ids. A push takes a few of these."""

    unique_ids: UniqueIds
    values: Floats
    """The ids' flat array, or with `gradient_indices` a flat [vectors, dim]."""
    learning_rates: Floats | None = None
    """[tables]: each one's learning rate for this step, in place of its optimizer's."""
    gradient_indices: Indices = field(default_factory=lambda: _EMPTY)
    """Empty, or [distinct ids] for one table whose ids may share gradients: which vector of `values` is each one's."""
    max_abs_gradient: float = math.inf
    """No gradient is larger in size. Knowing a low one spares `check` a pass over them."""
    # Not a cached_property, whose lock a forked child may find held for good in Python 3.11.
    _expanded: Floats | None = field(default=None, init=False)

    @property
    def gradients(self) -> Floats:
        """The gradients as the ids' flat array, with any that are shared copied out."""
        if not len(self.gradient_indices):
            return self.values
        if self._expanded is None:
            expanded = self.unique_ids.new_values()
            vectors = self.values.reshape(-1, self.unique_ids.dims[0])
            rows = self.unique_ids.rows(expanded, 0)
            vectors.take(self.gradient_indices, axis=0, out=rows, mode="clip")  # The other modes copy twice.
            self._expanded = expanded
        return self._expanded

    def check(self) -> None:
        """Refuse a gradient that is NaN or beyond `GRADIENT_LIMIT`."""
        if not self.max_abs_gradient <= GRADIENT_LIMIT:  # Also if it is NaN.
            self.unique_ids.check(self.gradients, "gradient", GRADIENT_LIMIT)
