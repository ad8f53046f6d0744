"""Between a batch's bags of ids and the distinct rows that they need. None of this touches a store.

A PyTorch layer goes this way:

    lookup = Lookup(layout, ids, offsets)
    [rows] = backend.pull([lookup.unique_ids], train=True)
    pooled = lookup.pool(rows)
    backend.push([lookup.backward(grad_pooled)])

`TrainStep` calls `group` ahead of time, and then `gradients` in place of `backward`.
"""

import math
from collections.abc import Sequence
from copy import copy as shallow_copy
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import (
    dedupe_columns,
    gradient_sums,
    pool,
    pool_one_hot,
    scalar_sums,
    slice_ids,
    unique,
)
from sparseloom.kernels.embedding.dedupe_columns import Columns
from sparseloom.kernels.embedding.gradient_sums import BagGradients, Groups
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

_EXAMPLES_PER_TASK = 256
_SCRATCH_GAP = 16  # Words between two threads' scratch.
_SHORT_SLOTS = np.zeros(0, np.uint16)
_LONG_SLOTS = np.zeros(0, np.uint32)
_NO_FLOATS: Floats = np.zeros(0, np.float32)


class FieldLayout:
    """Which table each field of a batch reads, and where its vector goes in the pooled matrix.

    The fields [("item", 4), ("user", 2), ("item", 4)], each a table and that table's dim, give:

        tables           ("item", "user")
        dims             [4, 2]
        table_of_field   [0, 1, 0]
        fields_by_table  [0, 2,  1]
        field_offsets    [0, 2, 3]       table t is read by fields_by_table[field_offsets[t] : field_offsets[t + 1]]
        column_offsets   [0, 4, 6, 10]   each field's columns in the pooled matrix, whose row_stride is 10
    """

    def __init__(self, fields: Sequence[tuple[str, int]]) -> None:
        dims = dict(fields)
        table_indices = {name: t for t, name in enumerate(dims)}
        self.tables = tuple(dims)
        self.dims: Ints = np.array(list(dims.values()), np.int64)
        self.table_of_field: Ints = np.array([table_indices[name] for name, _ in fields], np.int64)
        self.fields_by_table: Ints = np.argsort(self.table_of_field, kind="stable")
        self.field_offsets = _offsets_of(np.bincount(self.table_of_field))
        self.column_offsets = _offsets_of(self.dims[self.table_of_field])
        self.row_stride = int(self.column_offsets[-1])
        self.num_fields = len(fields)
        self.field_bits = (self.num_fields - 1).bit_length()
        self.max_fields_per_table = int(np.diff(self.field_offsets).max(initial=0))

        self.has_table_per_field = len(dims) == self.num_fields
        has_one_dim = len(set(dims.values())) == 1
        self.uniform_one_hot = self.has_table_per_field and has_one_dim and 1 < len(dims) <= pool_one_hot.MAX_FIELDS
        """Whether a one-hot batch can use the kernels of `pool_one_hot`."""
        self.has_scalar_rows = set(dims.values()) == {1}
        """Whether gradients are added up by `scalar_sums`."""
        self.cache_line_aligned = not (self.dims % memory.FLOATS_PER_LINE).any()
        """Whether threads can write different tables' columns without sharing a cache line."""


class Lookup:
    """A batch's ids, deduplicated. `UniqueIds` and `pool.BagIndex` show its two halves with numbers.

    Args:
        layout: The batch's fields.
        ids: [occurrences]. Bag `example * fields + field` is `ids[offsets[bag] : offsets[bag + 1]]`. Or the whole
            batch a field at a time, with no `offsets` or `weights`.
        offsets: [bags + 1], or None for one id a bag. The caller vouches that they ascend from 0 to `len(ids)`.
        weights: [occurrences], or None for all ones.
    """

    def __init__(
        self, layout: FieldLayout, ids: Ids | Columns, offsets: Indices | None = None, weights: Floats | None = None
    ) -> None:
        if isinstance(ids, Columns):
            num_bags = ids.ids.shape[1] * layout.num_fields
            max_ids = ids.ids.size + len(ids.bag_ids)
        else:
            num_bags = len(ids) if offsets is None else len(offsets) - 1
            max_ids = len(ids)
        num_examples = num_bags // layout.num_fields
        if max_ids >= 2**31 or num_examples << layout.field_bits >= 2**32:
            raise InputError(f"{max_ids:,} ids in {num_bags:,} bags are too many for one call. Split it.")
        self.layout = layout
        self.shape = (num_examples, layout.row_stride)
        """That of the pooled matrix."""
        self.num_threads = parallel.threads_for(max_ids)
        self.weights: Floats | None = None
        """[occurrences], grouped by table."""
        self.is_bag: Array
        """[fields] of bool. A field that isn't has at most one id an example, and no weights."""
        self._slice_sizes: tuple[int, ...] = (num_examples,)
        self._groups: Groups | None = None

        if isinstance(ids, Columns):
            self.is_bag = ids.is_bag
            work = self._dedupe_columns(ids)
            self.one_hot = self.weights is None and int(work.occurrence_offsets[-1]) == num_bags
        else:
            self.one_hot = offsets is None and weights is None
            self.is_bag = np.full(layout.num_fields, not self.one_hot)
            work = self._dedupe(ids, offsets, weights)

        occurrence_offsets = work.occurrence_offsets
        id_offsets, deduped = self._close_gaps(work)
        self.inverse_indices = deduped.inverse_indices
        """[occurrences], grouped by table: each one's place among its table's distinct ids."""
        self.unique_ids = UniqueIds(layout.tables, layout.dims, id_offsets, deduped.ids, deduped.counts)

        bag_positions = deduped.bag_positions
        if self.one_hot and layout.has_table_per_field and not isinstance(ids, Columns):
            bag_positions = _one_hot_positions(num_examples, layout.num_fields, layout.field_bits)
        self.bag_index = pool.BagIndex(
            inverse_indices=self.inverse_indices,
            bag_positions=bag_positions,
            occurrence_offsets=occurrence_offsets,
            field_bits=layout.field_bits,
            column_offsets=layout.column_offsets,
            fields_by_table=layout.fields_by_table,
            field_offsets=layout.field_offsets,
            dims=layout.dims,
            value_offsets=self.unique_ids.value_offsets,
        )

    def _dedupe_columns(self, columns: Columns) -> unique.Work:
        layout = self.layout
        num_tables = len(layout.tables)
        occurrence_offsets = np.zeros(num_tables + 1, np.int64)
        places = np.empty(layout.num_fields, np.int64)
        max_occurrences = dedupe_columns.count_occurrences(columns, layout.table_of_field, places, occurrence_offsets)
        if len(columns.ids) < layout.num_fields:
            self.weights = memory.empty(int(occurrence_offsets[-1]), np.float32)
            self.weights.fill(1)

        work = self._new_work(occurrence_offsets, max_occurrences)
        arguments = dedupe_columns.Arguments(
            columns=columns,
            places=places,
            field_bits=layout.field_bits,
            fields_by_table=layout.fields_by_table,
            field_offsets=layout.field_offsets,
            grouped_weights=_NO_FLOATS if self.weights is None else self.weights,
        )
        parallel.parallel_for(dedupe_columns.dedupe, self.num_threads, num_tables, arguments, work)
        return work

    def _dedupe(self, ids: Ids, offsets: Indices | None, weights: Floats | None) -> unique.Work:
        layout = self.layout
        num_examples = self.shape[0]
        num_tables = len(layout.tables)
        if offsets is None:
            occurrence_offsets = layout.field_offsets * num_examples
            max_occurrences = layout.max_fields_per_table * num_examples
        else:
            occurrence_offsets = np.zeros(num_tables + 1, np.int64)
            field_sizes = np.zeros(layout.num_fields, np.uint32)
            max_occurrences = unique.count_occurrences(offsets, layout.table_of_field, field_sizes, occurrence_offsets)

        num_threads = min(self.num_threads, num_tables)
        if weights is not None:
            self.weights = memory.empty(len(ids), np.float32)
        work = self._new_work(occurrence_offsets, max_occurrences)
        arguments = unique.DedupeArguments(
            ids=ids,
            offsets=offsets,
            weights=weights,
            num_examples=num_examples,
            field_bits=layout.field_bits,
            table_of_field=layout.table_of_field,
            fields_by_table=layout.fields_by_table,
            field_offsets=layout.field_offsets,
            occurrence_offsets=occurrence_offsets,
            num_tasks=num_threads,
            cursors=np.empty((num_threads, num_tables + _SCRATCH_GAP), np.int64),
            grouped_weights=self.weights,
        )
        parallel.parallel_for(unique.dedupe, num_threads, num_threads, arguments, work)
        return work

    def _new_work(self, occurrence_offsets: Ints, max_occurrences: int) -> unique.Work:
        num_tables = len(self.layout.tables)
        size = unique.workspace_size(int(occurrence_offsets[-1]), min(self.num_threads, num_tables), max_occurrences)
        return unique.Work(
            occurrence_offsets=occurrence_offsets,
            max_occurrences=max_occurrences,
            slot_type=_SHORT_SLOTS if max_occurrences < 2**16 else _LONG_SLOTS,
            workspace=memory.empty(size, np.uint64),
            num_distinct=np.empty(num_tables, np.int64),
        )

    def _close_gaps(self, work: unique.Work) -> tuple[Ints, unique.Deduped]:
        """Return the offsets of each table's distinct ids, and a dedupe's results."""
        num_tables = len(self.layout.tables)
        id_offsets = np.empty(num_tables + 1, np.int64)
        parallel.parallel_for(
            unique.close_gaps,
            self.num_threads,
            num_tables,
            work.occurrence_offsets,
            work.num_distinct,
            work.workspace,
            id_offsets,
        )
        return id_offsets, unique.results(work.workspace, int(work.occurrence_offsets[-1]), int(id_offsets[-1]))

    def for_layout(self, layout: FieldLayout) -> "Lookup":
        """Return a lookup of the same ids in other tables, without deduplicating or grouping them again."""
        if not np.array_equal(layout.table_of_field, self.layout.table_of_field):
            raise InputError("The fields must share tables in the same way in both layouts.")
        ours = self.unique_ids
        other = shallow_copy(self)
        other.layout = layout
        other.shape = (self.shape[0], layout.row_stride)
        other.unique_ids = UniqueIds(layout.tables, layout.dims, ours.id_offsets, ours.ids, ours.counts)
        other.bag_index = self.bag_index._replace(
            column_offsets=layout.column_offsets, dims=layout.dims, value_offsets=other.unique_ids.value_offsets
        )
        return other

    def count_clicks(self, clicked: NDArray[np.bool_]) -> None:
        """Have a push of these ids add to their click counts, for their occurrences in `clicked` [examples]."""
        if clicked.shape != self.shape[:1]:
            raise InputError(f"Expected a click or none for each of {self.shape[0]} rows, not {list(clicked.shape)}.")
        unique_ids = self.unique_ids
        clicks = memory.empty(len(unique_ids.ids), np.uint32)
        parallel.parallel_for(
            unique.count_clicks,
            self.num_threads,
            len(unique_ids.tables),
            self.bag_index,
            clicked.astype(np.uint8),
            unique_ids.id_offsets,
            clicks,
        )
        unique_ids.clicks = clicks
        unique_ids.lookup_cache = None  # A route to shards has copies of the counts.

    def by_slice(self, slice_offsets: Ints) -> slice_ids.SliceIds:
        """Number the distinct ids of each slice and field. `slice_offsets` ascend from 0 to the number of examples."""
        num_fields = self.layout.num_fields
        numbers, row_offsets = memory.empty((2, num_fields, self.shape[0]), np.uint32)
        result = slice_ids.SliceIds(np.empty((len(slice_offsets) - 1, num_fields), np.int64), numbers, row_offsets)
        parallel.parallel_for(
            slice_ids.number_ids,
            self.num_threads,
            len(self.layout.tables),
            self.bag_index,
            self.is_bag,
            self.unique_ids.id_offsets,
            slice_offsets,
            np.empty(len(self.unique_ids.ids), np.uint32),
            result,
        )
        return result

    def pool(self, values: Floats, examples: tuple[int, int] | None = None) -> Floats:
        """Return each bag's weighted sum of its ids' rows, as [examples, the fields' dims added up].

        Args:
            values: The flat array of the distinct ids' rows.
            examples: A (start, end) range to pool on this thread alone. By default, all are pooled on several.
        """
        first_example, last_example = (0, self.shape[0]) if examples is None else examples
        num_threads = self.num_threads if examples is None else 1
        pooled = memory.empty((last_example - first_example, self.layout.row_stride), np.float32)
        if self.one_hot and self.layout.uniform_one_hot:
            self._pool_one_hot(values, first_example, num_threads, pooled)
        else:
            self._pool_bags(values, first_example, num_threads, pooled)
        return pooled

    def _pool_one_hot(self, values: Floats, first_example: int, num_threads: int, pooled: Floats) -> None:
        num_tasks = max(len(pooled) // _EXAMPLES_PER_TASK, 1)
        parallel.parallel_for(
            pool_one_hot.pool,
            num_threads,
            num_tasks,
            num_tasks,
            self.unique_ids.static_dim,
            self.inverse_indices,
            self.unique_ids.value_offsets,
            values,
            first_example,
            pooled,
        )

    def _pool_bags(self, values: Floats, first_example: int, num_threads: int, pooled: Floats) -> None:
        num_tables = len(self.layout.tables)
        tables_per_task = 1 if self.layout.cache_line_aligned else num_tables
        num_blocks = len(pooled) // _EXAMPLES_PER_TASK + 1
        parallel.parallel_for(
            pool.pool,
            num_threads,
            num_tables // tables_per_task * num_blocks,
            self.unique_ids.static_dim,
            self.bag_index,
            self.weights,
            self.one_hot,
            values,
            first_example,
            num_blocks,
            tables_per_task,
            pooled,
        )

    def backward(self, grad_pooled: Floats) -> SparseGradients:
        """Return the distinct ids' gradients, from that of the whole pooled matrix as one slice."""
        grad_pooled = _for_kernels(grad_pooled.reshape(self.shape))
        if self.one_hot and self.layout.uniform_one_hot:
            return self._backward_one_hot(grad_pooled)
        if grad_pooled.size >= self.unique_ids.size:
            return SparseGradients(self.unique_ids, self.gradients(self.gradients_of(grad_pooled)).gradients)

        # Long bags have fewer vectors than their ids would. They are copied, as the caller may reuse its matrix.
        copy = memory.empty(self.shape, np.float32)
        abs_sums = np.empty(self.num_threads, np.float32)
        parallel.parallel_for(
            gradient_sums.copy_vectors, self.num_threads, len(abs_sums), grad_pooled.ravel(), copy.ravel(), abs_sums
        )
        return self.gradients(self.gradients_of(copy)._replace(max_abs=sum(abs_sums.tolist())))

    def _backward_one_hot(self, grad_pooled: Floats) -> SparseGradients:
        unique_ids = self.unique_ids
        num_tasks = min(self.num_threads, len(unique_ids.tables))
        sums = unique_ids.new_values()
        abs_sums = np.empty(num_tasks, np.float32)
        parallel.parallel_for(
            pool_one_hot.sum_gradients,
            self.num_threads,
            num_tasks,
            unique_ids.static_dim,
            self.inverse_indices,
            unique_ids.value_offsets,
            grad_pooled,
            sums,
            abs_sums,
        )
        return SparseGradients(unique_ids, sums, max_abs_gradient=self._gradient_bound(sum(abs_sums.tolist())))

    def _gradient_bound(self, max_abs_term: float) -> float:
        """Return a bound on any id's gradient. An occurrence is one term, which rounding at most doubles."""
        return 2 * max_abs_term * len(self.inverse_indices)

    def group(self, slice_sizes: Sequence[int] | None = None) -> None:
        """Do the part of `gradients` that needs none: list each id's occurrences. By default, there is one slice."""
        if slice_sizes is None:
            slice_sizes = self.shape[:1]
        if sum(slice_sizes) != self.shape[0]:
            raise InputError(f"Expected slices of {self.shape[0]} examples in all, not {sum(slice_sizes)}.")
        self._slice_sizes = tuple(slice_sizes)
        self._groups = None if self.layout.has_scalar_rows else self._grouped()

    def _grouped(self) -> Groups:
        slice_of_example, slice_ends = _slice_positions(self._slice_sizes, self.layout.field_bits)
        unique_ids = self.unique_ids
        weights = _NO_FLOATS if self.weights is None else self.weights
        groups = Groups(
            offsets=memory.empty(len(unique_ids.ids) + 1, np.uint32),
            bag_positions=memory.empty(len(self.inverse_indices), np.uint32),
            weights=memory.empty(len(weights), np.float32),
            field_bits=self.layout.field_bits,
            slice_of_example=slice_of_example,
            slice_ends=slice_ends,
        )
        groups.offsets[0] = 0
        parallel.parallel_for(
            gradient_sums.group,
            self.num_threads,
            len(unique_ids.tables),
            self.bag_index,
            weights,
            unique_ids.id_offsets,
            unique_ids.counts,
            groups,
        )
        return groups

    def gradients_of(self, grad_pooled: Floats) -> BagGradients:
        """Return the bags' gradients that lie in that of the pooled matrix, which is contiguous and float32."""
        if grad_pooled.shape != self.shape:
            raise InputError(f"Expected gradients of the shape {list(self.shape)}, not {list(grad_pooled.shape)}.")
        if grad_pooled.size >= 2**32:
            raise InputError(f"One call can take at most 2**32 values, not {grad_pooled.size:,}. Split it.")
        return BagGradients(grad_pooled.reshape(-1), _matrix_offsets(self.layout, self.shape[0]))

    def gradients(
        self, bags: BagGradients, rows: Floats = _NO_FLOATS, l2_factors: Floats | None = None
    ) -> SparseGradients:
        """Return the distinct ids' gradients, as terms that will be added up in the tree over the slices of `group`.

        Args:
            bags: The bags' gradients. They must not change until they have been pushed.
            rows: The flat array of the ids' rows, which `l2_factors` and pairwise tables need.
            l2_factors: [tables]. Each occurrence adds its row times its table's factor.
        """
        num_tables = len(self.layout.tables)
        uses_rows = bags.pairwise is not None or l2_factors is not None
        if bags.offsets.shape != (self.layout.num_fields, self.shape[0]):
            raise InputError(f"Expected gradients for each field of {self.shape[0]} examples.")
        if uses_rows and len(rows) != self.unique_ids.size:
            raise InputError(f"Expected {self.unique_ids.size} values of rows, not {len(rows)}.")
        if l2_factors is None:
            l2_factors = np.zeros(num_tables, np.float32)

        max_abs_term = bags.max_abs
        if math.isfinite(max_abs_term) and self.weights is not None:
            max_abs_term *= float(np.abs(self.weights).max(initial=0))
        if math.isfinite(max_abs_term) and uses_rows:
            max_abs_term += (bags.max_abs + float(l2_factors.max())) * self.unique_ids.max_abs(rows)
        bound = self._gradient_bound(max_abs_term)

        if self.layout.has_scalar_rows:
            return SparseGradients(self.unique_ids, self._scalar_sums(bags, rows, l2_factors), max_abs_gradient=bound)
        terms = gradient_sums.Terms(
            groups=self._groups or self._grouped(),
            vectors=bags.vectors,
            vector_offsets=bags.offsets,
            pairwise=np.zeros(num_tables, np.bool_) if bags.pairwise is None else bags.pairwise,
            l2_factors=l2_factors,
            rows=rows,
        )
        return SparseGradients(self.unique_ids, terms, max_abs_gradient=bound)

    def _scalar_sums(self, bags: BagGradients, rows: Floats, l2_factors: Floats) -> Floats:
        unique_ids = self.unique_ids
        num_threads = min(self.num_threads, len(unique_ids.tables))
        most_ids = int(np.diff(unique_ids.id_offsets).max())
        scratch_shape = (num_threads, scalar_sums.scratch_rows(len(self._slice_sizes)), most_ids + _SCRATCH_GAP)
        arguments = scalar_sums.Arguments(
            bags=self.bag_index,
            weights=_NO_FLOATS if self.weights is None else self.weights,
            id_offsets=unique_ids.id_offsets,
            slice_offsets=_offsets_of(self._slice_sizes),
            vectors=bags.vectors,
            vector_offsets=bags.offsets,
            l2_factors=l2_factors,
            rows=rows,
            sums=unique_ids.new_values(),
            scratch=memory.empty(scratch_shape, np.float32),
        )
        parallel.parallel_for(scalar_sums.write_sums, num_threads, len(unique_ids.tables), arguments)
        return arguments.sums


def _for_kernels(array: Floats) -> Floats:
    """Return the array if it is contiguous, aligned, writable and float32, and else a copy that is."""
    if array.flags.carray and array.dtype == np.float32:
        return array
    return np.array(array, np.float32, order="C")


@lru_cache(maxsize=8)
def _one_hot_positions(num_examples: int, num_fields: int, field_bits: int) -> Indices:
    """Return the bag positions of a batch with one id a bag and a table for each field."""
    positions = np.arange(num_examples) << field_bits | np.arange(num_fields)[:, None]
    return np.array(positions, np.uint32).reshape(-1)


@lru_cache(maxsize=8)
def _matrix_offsets(layout: FieldLayout, num_examples: int) -> Indices:
    """Return where each bag's vector starts in the flattened pooled matrix, as [fields, examples]."""
    example_offsets = np.arange(num_examples, dtype=np.uint32) * np.uint32(layout.row_stride)
    return layout.column_offsets[:-1, None].astype(np.uint32) + example_offsets


@lru_cache(maxsize=8)
def _slice_positions(sizes: tuple[int, ...], field_bits: int) -> tuple[Indices, Indices]:
    """Return the `slice_of_example` and `slice_ends` of `Groups`."""
    return np.arange(len(sizes), dtype=np.uint32).repeat(sizes), (np.cumsum(sizes) << field_bits).astype(np.uint32)


def _offsets_of(sizes: Sequence[int] | Ints) -> Ints:
    """Return 0 and then the running totals."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets
