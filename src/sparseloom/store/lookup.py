"""Between a batch's bags of ids and the distinct rows that they need. None of this touches a store."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import merge_gradients, pool, pool_one_hot, shared_gradients, unique
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

_ROWS_A_BLOCK = 256
_GAP = 16  # Words between two threads' scratch.
_SHORT, _LONG = np.zeros(0, np.uint16), np.zeros(0, np.uint32)


class FieldLayout:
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
        self.row_stride, self.shift = int(self.columns[-1]), (len(fields) - 1).bit_length()
        self.most_fields = int(np.diff(self.table_bounds).max(initial=0))
        self.uniform_one_hot = 1 < len(dims) == len(fields) <= pool_one_hot.MOST_FIELDS and len(set(dims.values())) == 1
        self.cache_line_aligned = not (4 * self.dims % memory.ALIGNMENT).any()
        """Whether threads can write different tables' columns without sharing a cache line."""


class Lookup:
    """A grid of bags, deduplicated: bag `row * fields + field` is `ids[offsets[bag] : offsets[bag + 1]]`.

    Without offsets, every bag holds one id. The caller vouches that offsets ascend from 0 to `len(ids)`.
    """

    inverse_indices: Indices
    """Each id's place among its table's keys, table by table in input order."""

    def __init__(
        self, layout: FieldLayout, ids: Ids, offsets: Indices | None = None, weights: Floats | None = None
    ) -> None:
        count, tables, fields = len(ids), len(layout.tables), len(layout.table_of)
        rows = (count if offsets is None else len(offsets) - 1) // fields
        if max(count, rows << layout.shift >> 1) >= 2**31:
            raise InputError(f"{count:,} ids in {rows * fields:,} bags are too many for one call. Split it.")
        if offsets is None:
            regions, most = layout.table_bounds * rows, layout.most_fields * rows
        else:
            regions = np.zeros(tables + 1, np.int64)
            most = unique.measure(offsets, layout.table_of, np.zeros(fields, np.uint32), regions)
        self.layout, self.shape, self.num_threads = layout, (rows, layout.row_stride), parallel.threads_for(count)
        self.one_hot = offsets is None and weights is None
        self.weights = None if weights is None else memory.empty(count, np.float32)

        seats, sizes, bounds = min(self.num_threads, tables), np.empty(tables, np.int64), np.empty(tables + 1, np.int64)
        work = memory.empty(unique.workspace(count, seats, most), np.uint64)
        grid = (
            ids,
            offsets,
            weights,
            rows,
            layout.shift,
            layout.table_of,
            layout.by_table,
            layout.table_bounds,
            regions,
        )
        scratch = (most, _SHORT if most < 2**16 else _LONG, np.empty((seats, tables + _GAP), np.int64), work)
        parallel.parallel_for(unique.dedupe, seats, seats, seats, *grid, *scratch, self.weights, sizes)
        parallel.parallel_for(unique.close_gaps, seats, tables, regions, sizes, work, bounds)
        self.inverse_indices, spots, own_ids, counts = unique.results(work, count, int(bounds[-1]))
        self.unique_ids = UniqueIds(layout.tables, layout.dims, bounds, own_ids, counts)
        if self.one_hot and tables == fields:
            spots = _spots_of_columns(rows, fields, layout.shift)
        fixed = (layout.shift, layout.columns, layout.by_table, layout.table_bounds, layout.dims)
        self.bag_index = pool.BagIndex(self.inverse_indices, spots, regions, *fixed, self.unique_ids.value_offsets)

    def count_clicks(self, clicked: NDArray[np.bool_]) -> None:
        """Have a push of these keys add to the click counts of the ids in some rows of the grid."""
        if clicked.shape != self.shape[:1]:
            raise InputError(f"Expected a click or none for each of {self.shape[0]} rows, not {list(clicked.shape)}.")
        keys, clicks = self.unique_ids, memory.empty(len(self.unique_ids.ids), np.uint32)
        arguments = (*self.bag_index[:4], clicked.astype(np.uint8), keys.id_offsets, clicks)
        parallel.parallel_for(unique.tally_clicks, self.num_threads, len(keys.tables), *arguments)
        keys.clicks, keys.lookup_cache = clicks, None

    def pool(self, values: Floats, rows: tuple[int, int] | None = None) -> Floats:
        """Each bag's weighted sum of the keys' rows, as [rows, the fields' dims added up]. For all rows, or a range."""
        layout, tables = self.layout, len(self.layout.tables)
        own, seats = ((0, self.shape[0]), self.num_threads) if rows is None else (rows, 1)
        pooled = memory.empty((own[1] - own[0], layout.row_stride), np.float32)
        if self.one_hot and layout.uniform_one_hot:
            source = (self.unique_ids.static_dim, self.inverse_indices, self.unique_ids.value_offsets, values, own[0])
            pieces = len(pooled) // _ROWS_A_BLOCK or 1
            parallel.parallel_for(pool_one_hot.pool, seats, pieces, pieces, *source, pooled)
            return pooled
        together, blocks = 1 if layout.cache_line_aligned else tables, len(pooled) // _ROWS_A_BLOCK + 1
        arguments = (
            self.unique_ids.static_dim,
            self.bag_index,
            self.weights,
            self.one_hot,
            values,
            own,
            blocks,
            together,
            pooled,
        )
        parallel.parallel_for(pool.pool, seats, tables // together * blocks, *arguments)
        return pooled

    def backward(self, pooled: Floats) -> SparseGradients:
        """With the keys' gradients, from that of the pooled matrix."""
        keys, bags = self.unique_ids, self.shape[0] * len(self.layout.table_of)
        matrix = _ready(pooled.reshape(self.shape))
        if self.one_hot and self.layout.uniform_one_hot:
            sums, sizes = keys.new_values(), np.empty(min(self.num_threads, len(keys.tables)), np.float32)
            arguments = (keys.static_dim, self.inverse_indices, keys.value_offsets, matrix, sums, sizes)
            parallel.parallel_for(pool_one_hot.sum_gradients, self.num_threads, len(sizes), *arguments)
            return SparseGradients(keys, sums, max_abs_gradient=self._ceiling(sizes))
        if len(keys.tables) > 1 or self.weights is not None or len(keys.ids) <= 2 * bags:
            return SparseGradients(keys, self.sum_slices([matrix]))
        lanes = 1 << self.num_threads.bit_length() - 1
        places, sizes = memory.empty(len(keys.ids) + lanes * memory.FLOATS_PER_LINE, np.uint32), np.empty(lanes, "f4")
        values = memory.empty(shared_gradients.place(keys.counts, bags, places) * int(keys.dims[0]), np.float32)
        given = (keys.static_dim, self.bag_index, keys.counts, matrix)
        parallel.parallel_for(shared_gradients.sum_gradients, lanes, lanes, lanes, *given, places, values, sizes)
        return SparseGradients(keys, values, None, places[: len(keys.ids)], self._ceiling(sizes))

    def _ceiling(self, sizes: Floats) -> float:
        """Of a sum of terms, none larger than all these. Rounding can at most double what a term adds."""
        return float(2 * sum(sizes.tolist()) * len(self.inverse_indices))

    def sum_slices(self, slices: Sequence[Floats], penalty: tuple[Floats, Floats] | None = None) -> Floats:
        """The keys' gradients from consecutive slices of the pooled matrix's, added in the tree over their numbers.

        A `penalty` is a factor for each table and the keys' rows. Each occurrence of an id adds their product.
        """
        keys, tables, cuts = self.unique_ids, len(self.unique_ids.tables), [0]
        slices = list(map(_ready, slices))
        for each in slices:
            if each.shape[1:] != self.shape[1:]:
                raise InputError(f"Expected gradients of {self.shape[1]} columns, not {list(each.shape)}.")
            cuts.append(cuts[-1] + len(each))
        if cuts[-1] != self.shape[0] or not slices:
            raise InputError(f"Expected gradients for {self.shape[0]} rows, not {cuts[-1]}.")
        levels, lanes = len(slices).bit_length() - 1, -(-self.num_threads // tables)
        largest = int((keys.value_offsets[1:] - keys.value_offsets[:-1]).max()) if levels else 0
        scratch, sums = memory.empty((self.num_threads, levels * largest), np.float32), keys.new_values()
        sources = np.array(list(map(memory.address, slices))), np.array(cuts)
        arguments = (
            keys.static_dim,
            self.bag_index,
            self.weights,
            penalty,
            *sources,
            lanes,
            keys.id_offsets,
            scratch,
            sums,
        )
        parallel.parallel_for(pool.sum_gradients, self.num_threads, tables * lanes, *arguments)
        return sums


class GradientMerger:
    """The ids of several `UniqueIds` together, such as those of several workers.

    The parts are the leaves of a fixed binary tree, numbered from 0 unless `leaves` gives ascending numbers. Gradients
    are added in that tree, so the sum of a whole subtree, under the number of its first leaf, can stand in for its
    leaves without changing a bit.
    """

    def __init__(self, parts: Sequence[UniqueIds], leaves: Sequence[int] | None = None) -> None:
        self._parts = parts
        self._leaves = np.arange(len(parts)) if leaves is None else np.array(leaves, np.int64)
        if len(parts) == 1:
            self.unique_ids = parts[0]
            return
        # Each part's ids for each of its tables are one run, and the runs are the bags of a grid with a single row.
        self._runs = _layout_of(tuple((part.tables, part.dims.tobytes()) for part in parts))
        self._offsets = _running_total(np.concatenate([np.diff(part.id_offsets) for part in parts])).astype(np.uint32)
        self._lookup = Lookup(self._runs, np.concatenate([part.ids for part in parts]), self._offsets)
        self.unique_ids = self._lookup.unique_ids
        self.unique_ids.counts = self._total([part.counts for part in parts])
        if any(len(part.clicks) for part in parts):
            self.unique_ids.clicks = self._total(
                [p.clicks if len(p.clicks) else np.zeros_like(p.counts) for p in parts]
            )

    def _total(self, counts: list[Indices]) -> Indices:
        totals, runs = np.zeros(len(self.unique_ids.ids), np.uint32), (self._runs.by_table, self._runs.table_bounds)
        merge_gradients.add_counts(
            np.concatenate(counts),
            self._lookup.inverse_indices,
            self._offsets,
            *runs,
            self.unique_ids.id_offsets,
            totals,
        )
        return totals

    def sum(self, gradients: Sequence[Floats]) -> Floats:
        """The parts' gradients, added up for each id of the union."""
        if [len(each) for each in gradients] != [part.size for part in self._parts]:
            raise InputError("Each part needs one gradient for each of its keys.")
        if len(self._parts) == 1:
            return gradients[0]
        origins = _running_total([part.size for part in self._parts])
        terms = np.concatenate(gradients, out=memory.empty(int(origins[-1]), np.float32))
        run_starts = np.concatenate(
            [origin + part.value_offsets[:-1] for origin, part in zip(origins, self._parts, strict=False)]
        )
        run_leaves = np.repeat(self._leaves, [len(part.tables) for part in self._parts])
        keys, numbers, sums = self.unique_ids, self._lookup.inverse_indices, self.unique_ids.new_values()
        entries = (terms, numbers, self._lookup.bag_index.regions)
        runs = (self._offsets, run_starts, run_leaves, self._runs.by_table, self._runs.table_bounds)
        scratch = (memory.empty(len(keys.ids), np.int64), memory.empty(3 * len(numbers), np.int64))
        arguments = (keys.static_dim, *entries, *runs, keys.id_offsets, keys.dims, keys.value_offsets, *scratch, sums)
        parallel.parallel_for(
            merge_gradients.tree_sum, parallel.threads_for(len(numbers)), len(keys.tables), *arguments
        )
        return sums


def merged(updates: Sequence[SparseGradients], rates: Floats | None = None) -> SparseGradients:
    """As one, so that an id gets one step however many of them it is in."""
    joint = GradientMerger([update.unique_ids for update in updates])
    return SparseGradients(joint.unique_ids, joint.sum([update.gradients for update in updates]), rates)


def _ready(array: Floats) -> Floats:
    return array if array.flags.carray and array.dtype == np.float32 else np.array(array, np.float32, order="C")


@lru_cache(maxsize=8)
def _spots_of_columns(rows: int, fields: int, shift: int) -> Indices:
    return np.array(np.arange(rows) << shift | np.arange(fields)[:, None], np.uint32).reshape(-1)


@lru_cache(maxsize=64)
def _layout_of(parts: tuple[tuple[tuple[str, ...], bytes], ...]) -> FieldLayout:
    fields = [pair for tables, dims in parts for pair in zip(tables, np.frombuffer(dims, np.int64), strict=True)]
    if len(set(fields)) != len(dict(fields)):
        raise InputError("Gradients of two different dims were given for one table.")
    return FieldLayout(fields)


def _running_total(sizes: Sequence[int] | Ints) -> Ints:
    totals = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=totals[1:])
    return totals
