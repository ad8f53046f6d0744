"""One step of training, cut into slices so that its bits don't depend on who computes them.

`TrainStep.run` is the whole way of a batch: pull its rows, compute their gradients, push those. A worker takes the same
three calls one by one, for its own slices of each batch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, ceil_div
from sparseloom.config.resolved import StepConfig
from sparseloom.config.schedules import LearningRates
from sparseloom.data.examples import Examples, concatenate
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import memory
from sparseloom.repro import seeds
from sparseloom.runtime import counts
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices
from sparseloom.runtime.inputs import Inputs, slice_sizes
from sparseloom.runtime.tree_sum import TreeSum, subtrees, sum_of_rows
from sparseloom.store.backend import Backend
from sparseloom.store.dense import DenseGroup
from sparseloom.store.running_stats import Statistics
from sparseloom.store.statistics import Moments, StatisticsLayout
from sparseloom.store.store import declare_dense, store_over
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.training import negatives
from sparseloom.training.clock import Clock

_DIVERGED = 1000
"""A mean output this large, in logits or in the label's standard deviations, is no longer learning anything."""


class Subtree(NamedTuple):
    """Slices whose gradients can be added up before they are sent, as they are a whole subtree of `TreeSum`'s tree.

    A whole batch is one subtree. A worker with slices 1 to 3 of eight has two: slice 1, and slices 2 and 3.
    """

    first_slice: int
    slices: Slices
    sizes_before_sampling: list[int]  # Each slice's examples, before --negative-rate dropped any.


class PulledBatch(NamedTuple):
    """Some consecutive slices of a batch, with all that they need from the store."""

    step: int
    nominal_batch_size: int
    subtrees: list[Subtree]
    rows: list[Floats]  # For each subtree, the embeddings of its distinct ids.
    dense: Floats  # All the dense parameters, in one flat array.
    moments: list[Moments]  # For each `GlobalNorm`, its running statistics.


class SliceStats(NamedTuple):
    """What one slice adds to a step's totals."""

    loss: float
    sum_abs_output: float
    examples: int
    examples_before_sampling: int


class StepGradients(NamedTuple):
    """What some slices bring to a step."""

    leaves: list[tuple[int, SparseGradients]]  # Each subtree's gradients, under the number of its first slice.
    stats: list[SliceStats]

    @property
    def updates(self) -> list[SparseGradients]:
        """The gradients of a whole batch, as `Backend.push` takes them."""
        return [gradients for _, gradients in self.leaves]


class StepTotals(NamedTuple):
    """How many examples a step trained on, and their mean loss."""

    examples: int
    loss: float


class TrainStep:
    """Trains a model whose parameters are in a backend, a batch at a time."""

    def __init__(self, config: StepConfig, model: ModelRuntime, backend: Backend) -> None:
        self.clock = Clock()
        self._config = config
        self._model = model
        self._backend = backend
        self._inputs = Inputs(model.config.inputs)
        self._slice_size = model.config.slice_size
        self._dense, self._statistics = declare_parameters(config, model, backend)

        tables = model.config.inputs.tables.values()
        self._table_rates = LearningRates([(table.optimizer.lr, table.schedule) for table in tables])
        dense_rate = (config.dense_optimizer.lr, config.dense_schedule)
        self._dense_rates = LearningRates([dense_rate] * len(self._dense.unique_ids.tables))
        l2 = np.array([table.l2 for table in tables]) / config.kept_share  # It is paid by each example that is kept.
        self._l2 = l2 if l2.any() else None

    def run(self, batch: Examples, step: int, nominal_batch_size: int) -> StepTotals:
        """Train on a batch, as step number `step`, from 0. A short batch's examples count as in a full one."""
        pulled = self.pull(batch, step, nominal_batch_size)
        gradients = self.compute(pulled)
        # This raises if training has diverged, and so comes before any row changes.
        totals = totals_of(gradients.stats, nominal_batch_size, len(self._model.config.labels))
        with self.clock("update"):
            self._backend.push(gradients.updates)  # Each table's optimizer moves the rows.
        return totals

    def pull(
        self, examples: Examples, step: int, nominal_batch_size: int, first_slice: int = 0, ends_batch: bool = True
    ) -> PulledBatch:
        """Dedupe the examples' ids, and fetch their rows and the dense parameters in one call.

        A worker's examples begin at the batch's `first_slice`, and `ends_batch` says whether they run to its end.
        """
        with self.clock("dedupe"):
            examples = counts.with_count_features(examples, self._model.config.inputs.counted, self._backend)
            parts = self._cut_into_subtrees(examples, step, nominal_batch_size, first_slice, ends_batch)

        requests = [self._dense.unique_ids]
        requests += [layout.unique_ids for layout in self._statistics]
        requests += [part.slices.lookup.unique_ids for part in parts]
        with self.clock("look up"):
            dense, *values = self._backend.pull(requests, train=True)

        moments = [layout.unpack(values[index]) for index, layout in enumerate(self._statistics)]
        return PulledBatch(step, nominal_batch_size, parts, values[len(moments) :], dense, moments)

    def compute(self, pulled: PulledBatch) -> StepGradients:
        """Run the model forwards and backwards on each slice, and add up each subtree's gradients."""
        self._model.load(self._dense.split(pulled.dense), pulled.moments, training=True)
        result = StepGradients(leaves=[], stats=[])
        for subtree, rows in zip(pulled.subtrees, pulled.rows, strict=True):
            with self.clock("model"):
                grad_dense = memory.empty((len(subtree.slices.ranges), self._dense.unique_ids.size), np.float32)
                by_slice = self._model.gradients(rows, subtree.slices, self._dense.split(grad_dense))
            with self.clock("add up"):
                summed = self._sum_slices(pulled, subtree, rows, by_slice, grad_dense)
            result.leaves.extend((subtree.first_slice, gradients) for gradients in summed)
            result.stats.extend(_slice_stats(subtree, by_slice))
        return result

    def _sum_slices(
        self, pulled: PulledBatch, subtree: Subtree, rows: Floats, by_slice: Gradients, grad_dense: Floats
    ) -> list[SparseGradients]:
        """Return one gradient for each distinct id and each dense parameter, with this step's learning rates."""
        lookup = subtree.slices.lookup
        penalty = None
        if self._l2 is not None:
            # The gradient of l2 * |row|^2, in a mean over the batch, is the row times this.
            l2_factors = (2 * self._l2 / pulled.nominal_batch_size).astype(np.float32)
            penalty = (l2_factors, rows)
        grad_rows = lookup.sum_slices(by_slice.pooled, penalty)

        summed = [
            SparseGradients(lookup.unique_ids, grad_rows, self._table_rates.at(pulled.step)),
            SparseGradients(self._dense.unique_ids, sum_of_rows(grad_dense), self._dense_rates.at(pulled.step)),
        ]
        for layout, moments in zip(self._statistics, by_slice.moments, strict=True):
            summed.append(layout.pack(moments, subtree.first_slice))
        return summed

    def _cut_into_subtrees(
        self, examples: Examples, step: int, nominal_batch_size: int, first_slice: int, ends_batch: bool
    ) -> list[Subtree]:
        stop_slice = first_slice + ceil_div(len(examples), self._slice_size)
        parts = []
        for slice_numbers in subtrees(first_slice, stop_slice, ends_batch):
            start = (slice_numbers.start - first_slice) * self._slice_size
            stop = (slice_numbers.stop - first_slice) * self._slice_size
            parts.append(self._subtree(examples.part(start, stop), step, nominal_batch_size, slice_numbers.start))
        return parts

    def _subtree(self, examples: Examples, step: int, nominal_batch_size: int, first_slice: int) -> Subtree:
        """Sample a subtree's negatives, weight its examples and dedupe their ids."""

        def stream(purpose: str, index: int) -> np.uint64:
            return seeds.stream(self._model.config.seed, purpose, step, first_slice + index)

        sizes_before_sampling = slice_sizes(len(examples), self._slice_size)
        sizes = sizes_before_sampling
        if self._config.negative_rate < 1:
            kept = [
                negatives.downsample(part, self._config.negative_rate, stream("negatives", index))
                for index, part in enumerate(examples.split(self._slice_size))
            ]
            sizes = [len(part) for part in kept]
            examples = concatenate(kept)

        batch_weight = self._config.mean_weight * nominal_batch_size
        loss_weights = (examples.weights.astype(np.float64) / batch_weight).astype(np.float32)
        slices = self._inputs.slices(examples, sizes, loss_weights, seed=lambda index: int(stream("slice", index)))
        clicks = self._model.objective.clicks(examples.labels)
        if clicks is not None:
            slices.lookup.count_clicks(clicks)
        return Subtree(first_slice, slices, sizes_before_sampling)


def declare_parameters(
    config: StepConfig, model: ModelRuntime, backend: Backend
) -> tuple[DenseGroup, list[StatisticsLayout]]:
    """Make the model's tables, dense parameters and statistics, unless the backend has them. Return the last two."""
    store = store_over(backend)
    for name, table in model.config.inputs.tables.items():
        store.table(
            name,
            table.dim,
            table.optimizer,
            table.init,
            dtype=table.dtype,
            admit_after=table.admit_after,
            max_rows=table.max_rows,
            frozen=table.frozen,
            average=table.average,
        )
    parameters, _ = declare_dense(store, model.weights(), config.dense_optimizer)
    statistics = [
        Statistics(store, name, spec.features, spec.max_count, slots=config.max_slices).layout
        for name, spec in model.statistics().items()
    ]
    return DenseGroup(parameters), statistics


def totals_of(stats: Sequence[SliceStats], nominal_batch_size: int, num_labels: int) -> StepTotals:
    """Add up all the slices of a step. Raise `NonFiniteError` if training has diverged."""
    examples = sum(slice_stats.examples for slice_stats in stats)
    examples_before_sampling = sum(slice_stats.examples_before_sampling for slice_stats in stats)
    weighted_loss = TreeSum(slice_stats.loss for slice_stats in stats).total()
    sum_abs_output = TreeSum(slice_stats.sum_abs_output for slice_stats in stats).total()

    loss = weighted_loss * nominal_batch_size / examples_before_sampling
    check_not_diverged(loss, sum_abs_output / (max(examples, 1) * num_labels))
    return StepTotals(examples, loss)


def check_not_diverged(loss: float, mean_abs_output: float) -> None:
    """Raise `NonFiniteError` for a loss that has overflowed, or for outputs that are on their way to that."""
    if not (math.isfinite(loss) and mean_abs_output < _DIVERGED):
        raise NonFiniteError(f"The loss is {loss:g}, and the model's outputs average {mean_abs_output:g} in size.")


def _slice_stats(subtree: Subtree, by_slice: Gradients) -> list[SliceStats]:
    return [
        SliceStats(
            loss=by_slice.losses[index],
            sum_abs_output=by_slice.sum_abs_outputs[index],
            examples=stop - start,
            examples_before_sampling=subtree.sizes_before_sampling[index],
        )
        for index, (start, stop) in enumerate(subtree.slices.ranges)
    ]
