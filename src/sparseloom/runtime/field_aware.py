"""`ffm` as a `ModelRuntime`. One kernel computes a slice, and PyTorch is never loaded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, Ints
from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import field_aware
from sparseloom.kernels.dense.matrix import in_whole_lines
from sparseloom.kernels.embedding.gradient_sums import BagGradients
from sparseloom.kernels.embedding.slice_ids import SliceIds
from sparseloom.models.shapes import common_dim
from sparseloom.runtime.base import Gradients, Slices, check_gradients_fit
from sparseloom.runtime.bias_only import BiasOnlyRuntime
from sparseloom.runtime.objectives import Outputs

_EMPTY: Floats = np.zeros(0, np.float32)
_SCRATCH_GAP = 16  # Words between two threads' scratch.
_FLOATS_PER_ID = 16
"""So many of an example's floats are about as much work as one id is to other kernels."""


class _Plan(NamedTuple):
    """Where each slice's examples, rows and gradients are."""

    slice_offsets: Ints  # [slices + 1]
    ids: SliceIds
    bag_tables: Ints
    gradient_starts: Ints  # [slices, fields]
    gradient_floats: int


class FieldAwareRuntime(BiasOnlyRuntime):
    """A field-aware factorization machine. It adds up each id's gradients within a slice, as rows are wide."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._num_fields = len(config.inputs.shapes)
        self._width = common_dim(config.inputs.shapes, "ffm")
        self._stride = in_whole_lines(self._width)

    def plan(self, slices: Slices) -> _Plan:
        lookup = slices.lookup
        if lookup.unique_ids.size >= 2**32:
            raise InputError(
                f"A batch's rows can be at most 2**32 values, not {lookup.unique_ids.size:,}. Lower --batch-size."
            )
        slice_offsets = np.array([0, *(stop for _, stop in slices.ranges)], np.int64)
        ids = lookup.by_slice(slice_offsets)

        num_gradients = np.where(lookup.is_bag, np.diff(slice_offsets)[:, None], ids.num_distinct)
        ends = 1 + num_gradients.cumsum().reshape(num_gradients.shape)  # After the one of zeros.
        return _Plan(
            slice_offsets=slice_offsets,
            ids=ids,
            bag_tables=np.flatnonzero(np.bincount(lookup.layout.table_of_field, lookup.is_bag)),
            gradient_starts=(ends - num_gradients) * self._stride,
            gradient_floats=(1 + int(num_gradients.sum())) * self._stride,
        )

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        plan: _Plan = slices.model_plan
        check_gradients_fit(plan.gradient_floats)
        results = field_aware.Results(
            outputs=np.zeros((0, 0), np.float32),
            stats=np.empty((len(slices.ranges), field_aware.NUM_STATS)),
            gradients=memory.empty(plan.gradient_floats, np.float32),
            gradient_starts=plan.gradient_starts,
            vector_offsets=memory.empty(plan.ids.numbers.shape, np.uint32),
        )
        results.gradients[: self._stride] = 0
        self._compute(rows, slices, slices.examples.labels.reshape(-1), slices.loss_weights, results)

        stats = results.stats
        self._write_grad_bias(stats[:, field_aware.GRAD_BIAS], grad_dense)
        max_abs = 2 * sum(stats[:, field_aware.MAX_ABS_GRADIENT].tolist())  # Twice, for whatever rounding has lost.
        return Gradients(
            bags=BagGradients(results.gradients, results.vector_offsets, max_abs),
            losses=stats[:, field_aware.LOSS].tolist(),
            sum_abs_outputs=stats[:, field_aware.SUM_ABS_OUTPUT].tolist(),
            moments=[],
        )

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        results = field_aware.Results(
            outputs=np.empty((2, len(slices.examples)), np.float32),
            stats=np.empty((len(slices.ranges), field_aware.NUM_STATS)),
            gradients=_EMPTY,
            gradient_starts=slices.model_plan.gradient_starts,
            vector_offsets=np.zeros((0, 0), np.uint32),
        )
        self._compute(rows, slices, labels=_EMPTY, loss_weights=_EMPTY, results=results)
        raw, predictions = results.outputs
        return Outputs(raw[:, None], predictions[:, None])

    def _compute(
        self, rows: Floats, slices: Slices, labels: Floats, loss_weights: Floats, results: field_aware.Results
    ) -> None:
        """Run the kernel on each slice. Without `loss_weights`, it only goes forwards."""
        plan: _Plan = slices.model_plan
        lookup = slices.lookup
        num_fields = self._num_fields
        num_slices = len(slices.ranges)
        num_floats = len(slices.examples) * num_fields * self._width
        num_threads = min(parallel.threads_for(num_floats // _FLOATS_PER_ID), num_slices)

        model = field_aware.Model(
            bias=self._bias,
            target=self._target,
            num_fields=num_fields,
            dim=(self._width - 1) // num_fields,
            width=self._width,
            stride=self._stride,
        )
        batch = field_aware.Batch(
            ids=plan.ids,
            bags=lookup.bag_index,
            is_bag=lookup.is_bag,
            bag_tables=plan.bag_tables,
            id_weights=_EMPTY if lookup.weights is None else lookup.weights,
            rows=rows,
            slice_offsets=plan.slice_offsets,
            labels=labels,
            loss_weights=loss_weights,
            shifts=slices.shifts.reshape(-1),
        )
        scratch = field_aware.Scratch(
            words=np.empty((num_threads, 3 * num_fields + _SCRATCH_GAP), np.int64),
            floats=memory.empty((num_threads, (2 * num_fields + 1) * self._stride), np.float32),
        )
        parallel.parallel_for(field_aware.compute, num_threads, num_slices, model, batch, results, scratch)
