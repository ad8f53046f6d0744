"""Between a batch's bags of ids and the distinct rows that they need. None of this touches a store."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sparseloom.errors import InputError
from sparseloom.kernels import dedupe, memory, pool, threads
from sparseloom.kernels.jit import Floats, Ids, Indices, Ints
from sparseloom.store.keys import Keys


class Layout:
    """Which table each field of a batch reads, and where its values go in the pooled matrix."""

    def __init__(self, fields: Sequence[tuple[str, int]]) -> None:
        """`fields` has each field's table and that table's dim."""
        dims = dict(fields)
        numbers = {name: t for t, name in enumerate(dims)}
        self.tables = tuple(dims)
        self.dims: Ints = np.array(list(dims.values()), np.int64)
        self.table_of: Ints = np.array([numbers[name] for name, _ in fields], np.int64)
        self.by_table: Ints = np.argsort(self.table_of, kind="stable")
        self.table_bounds: Ints = _running_total(np.bincount(self.table_of))
        self.columns: Ints = _running_total(self.dims[self.table_of])


class Lookup:
    """A grid of bags, deduplicated: bag `row * fields + field` is `ids[offsets[bag] : offsets[bag + 1]]`.

    Without offsets, every bag holds one id. The caller vouches that offsets ascend from 0 to `len(ids)`.
    """

    def __init__(self, layout: Layout, ids: Ids, offsets: Indices | None = None, weights: Floats | None = None) -> None:
        self._layout, self._offsets, self._weights = layout, offsets, weights
        self._rows = (len(ids) if offsets is None else len(offsets) - 1) // len(layout.table_of)
        self.keys, numbers, firsts = _distinct(layout, ids, offsets, None, self._rows)
        self.places: Indices = memory.empty(len(ids), np.uint32)
        """Where each id's row starts in the keys' flat array."""
        dedupe.place(numbers, offsets, self._rows, layout.table_of, firsts, self.keys.starts, layout.dims, self.places)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the pooled matrix: [rows, the fields' dims added up]."""
        return self._rows, int(self._layout.columns[-1])

    def count_clicks(self, clicked: NDArray[np.bool_]) -> None:
        """Have a push of these keys add to the click counts of the ids in some rows of the grid."""
        if clicked.shape != (self._rows,):
            raise InputError(f"Expected a click or none for each of {self._rows} rows, not {list(clicked.shape)}.")
        keys, clicks = self.keys, np.zeros(len(self.keys.ids), np.uint32)
        tables = (self._layout.table_of, keys.bounds, keys.starts, keys.dims)
        dedupe.tally_clicks(self.places, self._offsets, clicked.astype(np.uint8), *tables, clicks)
        keys.clicks, keys.memo = clicks, None

    def pool(self, values: Floats) -> Floats:
        """Each bag's weighted sum of the keys' rows."""
        pooled = memory.empty(self.shape, np.float32)
        grid = (self.places, self._offsets, self._weights, self._rows, self._layout.columns)
        threads.split(pool.pool, len(self.places), self.keys.width, values, *grid, pooled.reshape(-1))
        return pooled

    def sum(self, pooled: Floats) -> Floats:
        """From the gradient of the pooled matrix to that of the keys' rows."""
        sums = self.keys.new_values()
        flat = np.require(pooled, np.float32, ("C", "A", "W")).reshape(self.shape).reshape(-1)
        grid = (self.places, self._offsets, self._weights, self._rows, self._layout.columns)
        work = len(self.places) if len(self._layout.tables) > 1 else 0
        threads.split(
            pool.sum_gradients, work, self.keys.width, flat, *grid, self._layout.table_of, self.keys.starts, sums
        )
        return sums


class Union:
    """The ids of several `Keys` together, such as those of a batch's slices.

    The parts are the leaves of a fixed binary tree, numbered from 0 unless `leaves` gives ascending numbers. Gradients
    are added in that tree, so the sum of a whole subtree, under the number of its first leaf, can stand in for its
    leaves without changing a bit.
    """

    def __init__(self, parts: Sequence[Keys], leaves: Sequence[int] | None = None) -> None:
        self._parts = parts
        self._leaves = np.arange(len(parts)) if leaves is None else np.array(leaves, np.int64)
        if len(parts) == 1:
            self.keys = parts[0]
            return
        # Each part's ids for each of its tables are one run, and the runs are the bags of a grid with a single row.
        self._runs = _layout_of(tuple((part.tables, part.dims.tobytes()) for part in parts))
        self._first_run = _running_total([len(part.tables) for part in parts])
        self._offsets = _running_total(np.concatenate([np.diff(part.bounds) for part in parts])).astype(np.uint32)
        ids, counts = np.concatenate([part.ids for part in parts]), np.concatenate([part.counts for part in parts])
        self.keys, numbers, firsts = _distinct(self._runs, ids, self._offsets, counts, 1)
        self._positions = memory.empty(len(ids), np.uint32)
        ones = np.ones_like(self.keys.dims)
        dedupe.place(numbers, self._offsets, 1, self._runs.table_of, firsts, self.keys.bounds, ones, self._positions)
        if any(len(part.clicks) for part in parts):
            clicks = np.concatenate([part.clicks if len(part.clicks) else np.zeros_like(part.counts) for part in parts])
            self.keys.clicks = np.bincount(self._positions, clicks, len(self.keys.ids)).astype(np.uint32)

    def select(self, values: Floats, number: int) -> Floats:
        """One part's rows, out of the union's."""
        if len(self._parts) == 1:
            return values
        part, first = self._parts[number], self._first_run[number]
        tables = self._runs.table_of[first : first + len(part.tables)]
        origins = self.keys.starts[tables] - self.keys.bounds[tables] * part.dims
        chosen = part.new_values()
        positions = self._positions[self._offsets[first] :]
        pool.move_rows(part.width, values, positions, part.bounds, part.dims, origins, part.starts, chosen, False)
        return chosen

    def sum(self, gradients: Sequence[Floats]) -> Floats:
        """The parts' gradients, added up for each id of the union."""
        if [len(each) for each in gradients] != [part.size for part in self._parts]:
            raise InputError("Each part needs one gradient for each of its keys.")
        if len(self._parts) == 1:
            return gradients[0]
        origins = _running_total([part.size for part in self._parts])
        terms = np.concatenate(gradients, out=memory.empty(int(origins[-1]), np.float32))
        run_starts = np.concatenate(
            [origin + part.starts[:-1] for origin, part in zip(origins, self._parts, strict=False)]
        )
        run_leaves = np.repeat(self._leaves, np.diff(self._first_run))
        keys, entries = self.keys, len(self._positions)
        runs = (self._offsets, run_starts, run_leaves, self._runs.by_table, self._runs.table_bounds)
        scratch = (memory.empty(len(keys.ids), np.int64), memory.empty(3 * entries, np.int64))
        sums = keys.new_values()
        tables = (keys.bounds, keys.dims, keys.starts)
        threads.split(pool.tree_sum, entries, keys.width, terms, self._positions, *runs, *tables, *scratch, sums)
        return sums


def _distinct(
    layout: Layout, ids: Ids, offsets: Indices | None, repeats: Indices | None, rows: int
) -> tuple[Keys, Indices, Ints]:
    """The keys of a grid, with each occurrence's number and each field's first one, as `dedupe.place` takes them."""
    count, tables, fields = len(ids), len(layout.tables), len(layout.table_of)
    if count >= 2**31:
        raise InputError(f"One call can take at most 2**31 ids, and this one has {count:,}. Split it.")
    regions, firsts, sizes, bounds = (np.empty(size, np.int64) for size in (fields + 1, fields, tables, tables + 1))
    most = dedupe.measure(offsets, rows, layout.by_table, layout.table_bounds, regions, firsts)
    distinct, counts, numbers = (memory.empty(count, kind) for kind in (np.uint64, np.uint32, np.uint32))
    slots = memory.empty(dedupe.SLOTS_PER_ID * count, np.uint16 if most < 2**16 else np.uint32)
    grid = (ids, offsets, repeats, rows, layout.by_table, layout.table_bounds, regions)
    threads.split(dedupe.dedupe, count if tables > 1 else 0, *grid, slots, distinct, counts, numbers, sizes)
    dedupe.close_gaps(distinct, counts, layout.table_bounds, regions, sizes, bounds)
    return Keys(layout.tables, layout.dims, bounds, distinct[: bounds[-1]], counts[: bounds[-1]]), numbers, firsts


@lru_cache(maxsize=64)
def _layout_of(parts: tuple[tuple[tuple[str, ...], bytes], ...]) -> Layout:
    fields = [pair for tables, dims in parts for pair in zip(tables, np.frombuffer(dims, np.int64), strict=True)]
    if len(set(fields)) != len(dict(fields)):
        raise InputError("Gradients of two different dims were given for one table.")
    return Layout(fields)


def _running_total(sizes: Sequence[int] | Ints) -> Ints:
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals
