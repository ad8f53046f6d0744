"""`lr` and `fm` as a `ModelRuntime`. One kernel computes a slice, and PyTorch is never loaded."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.config.resolved import ModelConfig
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import factorization
from sparseloom.kernels.embedding.gradient_sums import BagGradients
from sparseloom.models.shapes import common_dim
from sparseloom.runtime.base import Gradients, Slices, check_gradients_fit
from sparseloom.runtime.bias_only import BiasOnlyRuntime
from sparseloom.runtime.objectives import Outputs
from sparseloom.store.lookup import FieldLayout

_EMPTY: Floats = np.zeros(0, np.float32)
_SCRATCH_GAP = 16  # Words between two threads' scratch.


class _Pooling(NamedTuple):
    """Which fields are pooled, and where each bag's gradient will lie. See `kernels.dense.factorization`."""

    pairwise: Array  # [tables] of bool
    column_offsets: Ints  # [fields + 1]
    vector_offsets: Indices  # [fields, examples]


class FactorizationRuntime(BiasOnlyRuntime):
    """A factorization machine, of which logistic regression is the case without factors."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._dim = 1 if config.name == "lr" else common_dim(config.inputs.shapes, "A factorization machine")

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        labels = slices.examples.labels.reshape(-1)
        results, vectors, pooling = self._compute(rows, slices, labels, slices.loss_weights)
        stats = results.stats

        self._write_grad_bias(stats[:, factorization.GRAD_BIAS], grad_dense)
        max_abs = sum(stats[:, factorization.SUM_ABS_GRADIENT].tolist())
        pairwise = pooling.pairwise if self._dim > 1 else None  # Without factors, a row is no part of its gradient.
        return Gradients(
            bags=BagGradients(vectors, pooling.vector_offsets, max_abs, pairwise),
            losses=stats[:, factorization.LOSS].tolist(),
            sum_abs_outputs=stats[:, factorization.SUM_ABS_OUTPUT].tolist(),
            moments=[],
        )

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        results, _, _ = self._compute(rows, slices, labels=_EMPTY, loss_weights=_EMPTY)
        raw, predictions = results.outputs
        return Outputs(raw[:, None], predictions[:, None])

    def _compute(
        self, rows: Floats, slices: Slices, labels: Floats, loss_weights: Floats
    ) -> tuple[factorization.Results, Floats, _Pooling]:
        """Run the kernel on each slice, and also return the array that has the results' vectors, and its layout.

        Without `loss_weights`, it only goes forwards.
        """
        lookup = slices.lookup
        layout = lookup.layout
        num_examples = len(slices.examples)
        num_slices = len(slices.ranges)
        num_threads = min(parallel.threads_for(len(lookup.inverse_indices)), num_slices)
        pooling = _pooling(layout, lookup.is_bag.tobytes(), num_examples)

        shared_floats = num_examples * self._dim
        num_floats = shared_floats + num_examples * int(pooling.column_offsets[-1])
        if len(loss_weights):
            check_gradients_fit(num_floats)
        vectors = memory.empty(num_floats, np.float32)
        model = factorization.Model(
            bias=self._bias,
            target=self._target,
            static_dim=lookup.unique_ids.static_dim,
            pairwise=pooling.pairwise,
        )
        batch = factorization.Batch(
            bags=lookup.bag_index._replace(column_offsets=pooling.column_offsets),
            id_weights=_EMPTY if lookup.weights is None else lookup.weights,
            rows=rows,
            slice_offsets=np.array([0, *(stop for _, stop in slices.ranges)]),
            labels=labels,
            loss_weights=loss_weights,
            shifts=slices.shifts.reshape(-1),
        )
        results = factorization.Results(
            shared=vectors[:shared_floats],
            pooled=vectors[shared_floats:],
            stats=np.empty((num_slices, factorization.NUM_STATS)),
            outputs=np.empty((2, num_examples), np.float32),
        )
        scratch = factorization.Scratch(
            cursors=np.empty((num_threads, len(layout.tables) + _SCRATCH_GAP), np.int64),
            squares=memory.empty((num_threads, factorization.block_floats(self._dim)), np.float32),
        )
        parallel.parallel_for(factorization.compute, num_threads, num_slices, model, batch, results, scratch)
        return results, vectors, pooling


@lru_cache(maxsize=8)
def _pooling(layout: FieldLayout, is_bag: bytes, num_examples: int) -> _Pooling:
    """Lay out a batch's vectors: one that each example's fields share, and then a matrix of the pooled fields'."""
    dim = layout.dims[0]
    pairwise = np.ones(len(layout.tables), np.bool_)
    pairwise[layout.table_of_field[np.frombuffer(is_bag, np.bool_)]] = False
    is_pooled = ~pairwise[layout.table_of_field]
    column_offsets = np.append(0, np.cumsum(dim * is_pooled))

    starts = np.where(is_pooled, num_examples * dim + column_offsets[:-1], 0).astype(np.uint32)
    strides = np.where(is_pooled, column_offsets[-1], dim).astype(np.uint32)
    vector_offsets = starts[:, None] + strides[:, None] * np.arange(num_examples, dtype=np.uint32)
    return _Pooling(pairwise, column_offsets, vector_offsets)
