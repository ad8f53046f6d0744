"""One step of training, cut into slices so that its bits don't depend on who computes them.

    plan     dedupe the ids and group their occurrences. This needs no weights, so another thread does it ahead
    pull     fetch the distinct ids' rows and the dense parameters
    compute  run the model forwards and backwards, a slice a thread
    push     an id at a time, add up its gradient and apply the optimizer

`TrainStep.run` does the last three. A worker takes them one by one, for its own slices of each batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats, ceil_div
from sparseloom.config.resolved import StepConfig
from sparseloom.config.schedules import LearningRates
from sparseloom.data.examples import Examples, concatenate
from sparseloom.data.retrieval import ItemCounts
from sparseloom.errors import NonFiniteError
from sparseloom.repro import seeds
from sparseloom.runtime import counts
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices
from sparseloom.runtime.inputs import Inputs, slice_sizes
from sparseloom.runtime.tree_sum import TreeSum, subtrees
from sparseloom.store.backend import Backend
from sparseloom.store.dense import DenseGroup
from sparseloom.store.running_stats import Statistics
from sparseloom.store.statistics import StatisticsLayout
from sparseloom.store.store import declare_dense, store_over
from sparseloom.store.unique_ids import SparseGradients, UniqueIds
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


class StepPlan(NamedTuple):
    """All that can be known of some consecutive slices of a batch without the model's weights."""

    step: int
    nominal_batch_size: int
    subtrees: list[Subtree]
    requests: list[UniqueIds]
    """What to pull: the dense parameters, each `GlobalNorm`'s statistics, and then each subtree's distinct ids."""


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
        self.item_counts: ItemCounts | None = None
        """For a two-tower model, those of the segment in hand. Whoever takes its steps sets them."""
        self._config = config
        self._model = model
        self._backend = backend
        self._inputs = Inputs(model.config.inputs)
        self._slice_size = model.config.slice_size
        self._dense, self._statistics = declare_parameters(config, model, backend)

        tables = model.config.inputs.tables.values()
        self._table_rates = LearningRates([(table.optimizer.lr, table.schedule) for table in tables])
        bias_rates = [(config.position_optimizer.lr, None)] * len(model.config.positions)
        num_weights = len(self._dense.unique_ids.tables) - len(bias_rates)
        dense_rates = [(config.dense_optimizer.lr, config.dense_schedule)] * num_weights
        self._dense_rates = LearningRates([*dense_rates, *bias_rates])
        l2 = np.array([table.l2 for table in tables]) / config.kept_share  # It is paid by each example that is kept.
        self._l2 = l2 if l2.any() else None

    @property
    def plans_ahead(self) -> bool:
        """Whether a step can be planned before those before it have been taken. --counts makes ids of their results."""
        return not self._model.config.inputs.counted

    def plan(
        self, examples: Examples, step: int, nominal_batch_size: int, first_slice: int = 0, ends_batch: bool = True
    ) -> StepPlan:
        """Plan step number `step`, from 0, on any thread. A short batch's examples count as in a full one.

        A worker's examples begin at the batch's `first_slice`, and `ends_batch` says whether they run to its end.
        """
        examples = counts.with_count_features(examples, self._model.config.inputs.counted, self._backend)
        parts = self._cut_into_subtrees(examples, step, nominal_batch_size, first_slice, ends_batch)
        requests = [self._dense.unique_ids]
        requests += [layout.unique_ids for layout in self._statistics]
        requests += [part.slices.lookup.unique_ids for part in parts]
        return StepPlan(step, nominal_batch_size, parts, requests)

    def run(self, plan: StepPlan, before_push: Callable[[], None] = lambda: None) -> StepTotals:
        """Train on a whole batch."""
        gradients = self.compute(plan, self.pull(plan))
        # This raises if training has diverged, and so comes before any row changes.
        totals = totals_of(gradients.stats, plan.nominal_batch_size, len(self._model.config.labels))
        before_push()
        with self.clock("update"):
            self._backend.push(gradients.updates)  # Each table's optimizer moves the rows.
        return totals

    def pull(self, plan: StepPlan) -> list[Floats]:
        """Return a flat array for each of a plan's requests."""
        with self.clock("look up"):
            return self._backend.pull(plan.requests, train=True)

    def compute(self, plan: StepPlan, values: Sequence[Floats]) -> StepGradients:
        """Run the model forwards and backwards on each slice. `values` answer the plan's requests."""
        dense, *others = values
        moments = [layout.unpack(others[index]) for index, layout in enumerate(self._statistics)]
        result = StepGradients(leaves=[], stats=[])
        with self.clock("model"):
            self._model.load(self._dense.split(dense), moments, training=True)
            for subtree, rows in zip(plan.subtrees, others[len(moments) :], strict=True):
                grad_dense = self._dense.unique_ids.new_values()
                by_slice = self._model.gradients(rows, subtree.slices, self._dense.split(grad_dense))
                updates = self._updates(plan, subtree, rows, by_slice, grad_dense)
                result.leaves.extend((subtree.first_slice, gradients) for gradients in updates)
                result.stats.extend(_slice_stats(subtree, by_slice))
        return result

    def _updates(
        self, plan: StepPlan, subtree: Subtree, rows: Floats, by_slice: Gradients, grad_dense: Floats
    ) -> list[SparseGradients]:
        """Return the gradients of the distinct ids and of the dense parameters, with this step's learning rates."""
        l2_factors = None
        if self._l2 is not None:
            # The gradient of l2 * |row|^2, in a mean over the batch, is the row times this.
            l2_factors = (2 * self._l2 / plan.nominal_batch_size).astype(np.float32)
        grad_rows = subtree.slices.lookup.gradients(by_slice.bags, rows, l2_factors)
        grad_rows.learning_rates = self._table_rates.at(plan.step)

        updates = [grad_rows, SparseGradients(self._dense.unique_ids, grad_dense, self._dense_rates.at(plan.step))]
        for layout, moments in zip(self._statistics, by_slice.moments, strict=True):
            updates.append(layout.pack(moments, subtree.first_slice))
        return updates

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
        """Sample a subtree's negatives, weight its examples, and dedupe and group their ids."""

        def stream(purpose: str, index: int) -> np.uint64:
            return seeds.stream(self._model.config.seed, purpose, step, first_slice + index)

        def kept_of(part: Examples, index: int) -> Examples:
            if self.item_counts is not None:
                return self.item_counts.events_among(part)
            return negatives.downsample(part, self._config.negative_rate, stream("negatives", index))

        sizes_before_sampling = slice_sizes(len(examples), self._slice_size)
        sizes = sizes_before_sampling
        if self._config.negative_rate < 1 or self.item_counts is not None:
            kept = [kept_of(part, index) for index, part in enumerate(examples.split(self._slice_size))]
            sizes = [len(part) for part in kept]
            examples = concatenate(kept)

        batch_weight = self._config.mean_weight * nominal_batch_size
        loss_weights = (examples.weights.astype(np.float64) / batch_weight).astype(np.float32)
        slices = self._inputs.slices(examples, sizes, loss_weights, seed=lambda index: int(stream("slice", index)))
        slices.lookup.group(sizes)
        clicks = self._model.objective.clicks(examples.labels)
        if clicks is not None:
            slices.lookup.count_clicks(clicks)
        return Subtree(first_slice, slices._replace(model_plan=self._model.plan(slices)), sizes_before_sampling)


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
    weights = dict(model.weights())
    biases = {column.parameter: weights.pop(column.parameter) for column in model.config.positions}
    parameters, _ = declare_dense(store, weights, config.dense_optimizer)
    if biases:
        parameters += declare_dense(store, biases, config.position_optimizer)[0]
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
    check_not_diverged(loss, sum_abs_output / max(examples * num_labels, 1))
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
