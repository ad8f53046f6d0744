"""What a backend is asked with: the distinct ids of several tables at once, and their gradients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import gradient_sums, packed_rows, route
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
            tables=_names_of_counts(self.tables),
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
        route.zero_padding(self.dims, self.id_offsets[None], self.value_offsets[None], values)
        return values

    def check_values(self, values: Floats, specs: Mapping[str, TableSpec]) -> None:
        """Refuse weights that the tables can't hold."""
        any_float16 = any(name in specs and specs[name].dtype == "float16" for name in self.tables)
        self.check(values, "value", float(np.finfo(np.float16 if any_float16 else np.float32).max))

    def check(self, values: Floats, what: str, limit: float) -> None:
        """Refuse a flat array of the wrong kind, or one with a value that is NaN or beyond the limit."""
        if values.dtype != np.float32 or values.shape != (self.size,) or not values.flags.c_contiguous:
            raise InputError(f"Expected {self.size} float32 values, not {values.shape} of {values.dtype}.")
        largest = self._largest_by_task(values)
        if not largest.max(initial=0) <= np.float32(limit):  # Also if it is NaN.
            first_task = int((largest <= np.float32(limit)).argmin())
            raise self._beyond_limit(values, first_task // self.tasks_per_table, what, limit)

    def max_abs(self, values: Floats) -> float:
        """Return the largest size of a value in a flat array, or NaN if it has one."""
        return float(self._largest_by_task(values).max(initial=0))

    def _largest_by_task(self, values: Floats) -> Floats:
        tasks_per_table = self.tasks_per_table
        num_tasks = len(self.tables) * tasks_per_table
        largest_bits = np.empty(num_tasks, np.uint32)
        parallel.parallel_for(
            packed_rows.find_largest,
            self.num_threads,
            num_tasks,
            tasks_per_table,
            values.view(np.uint32),
            self.id_offsets,
            self.dims,
            self.value_offsets,
            largest_bits,
        )
        return largest_bits.view(np.float32)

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


@lru_cache(maxsize=8)
def _names_of_counts(tables: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(COUNTS + name for name in tables)


class SparseGradients:
    """One gradient for each of some distinct ids. A push takes a few of these.

    Args:
        unique_ids: The ids.
        gradients: Their flat array, or the terms that it is the sums of. A table in this process adds those up as it
            updates each row, and the array is then never made.
        learning_rates: [tables]. Each one's learning rate for this step, in place of its optimizer's.
        max_abs_gradient: No gradient is larger in size. Knowing a low one spares `check` a pass over them.
    """

    def __init__(
        self,
        unique_ids: UniqueIds,
        gradients: Floats | gradient_sums.Terms,
        learning_rates: Floats | None = None,
        max_abs_gradient: float = math.inf,
    ) -> None:
        self.unique_ids = unique_ids
        self.learning_rates = learning_rates
        self.max_abs_gradient = max_abs_gradient
        self._gradients = gradients

    @property
    def terms(self) -> gradient_sums.Terms | None:
        """The terms, unless they have been added up."""
        return self._gradients if isinstance(self._gradients, gradient_sums.Terms) else None

    @property
    def scratch_floats(self) -> int:
        """How much scratch a thread needs to add up the terms."""
        return 0 if self.terms is None else gradient_sums.IDS_AT_ONCE * max(self.unique_ids.dims.tolist())

    @property
    def gradients(self) -> Floats:
        """The ids' flat array. Any terms are added up now."""
        if isinstance(self._gradients, gradient_sums.Terms):
            sums = self.unique_ids.new_values()
            self._write_sums(self._gradients, sums, _EMPTY)
            self._gradients = sums
        return self._gradients

    def _write_sums(self, terms: gradient_sums.Terms, sums: Floats, sum_offsets: Indices) -> None:
        unique_ids = self.unique_ids
        num_threads = parallel.threads_for(
            max(len(terms.groups.bag_positions), unique_ids.size // memory.FLOATS_PER_LINE)
        )
        arguments = gradient_sums.SumArguments(
            id_offsets=unique_ids.id_offsets,
            dims=unique_ids.dims,
            value_offsets=unique_ids.value_offsets,
            static_dim=unique_ids.static_dim,
            tasks_per_table=unique_ids.tasks_per_table,
            sum_offsets=sum_offsets,
            sums=sums,
            scratch=memory.empty((num_threads, self.scratch_floats), np.float32),
        )
        num_tasks = len(unique_ids.tables) * unique_ids.tasks_per_table
        parallel.parallel_for(gradient_sums.write_sums, num_threads, num_tasks, terms, arguments)

    def write_sums(self, out: Floats, offsets: Indices) -> None:
        """Add up the `terms` of id i into `out[offsets[i] :][:dim]`. The caller vouches that each has its own room."""
        assert self.terms is not None
        self._write_sums(self.terms, out, offsets)

    def check(self) -> None:
        """Refuse a gradient that is NaN or beyond `GRADIENT_LIMIT`."""
        if not self.max_abs_gradient <= GRADIENT_LIMIT:  # Also if it is NaN.
            self.unique_ids.check(self.gradients, "gradient", GRADIENT_LIMIT)
