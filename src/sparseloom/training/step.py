"""One step of training, cut into slices so that its bits don't depend on who computes them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.config.job import Job
from sparseloom.config.schedules import LearningRates
from sparseloom.data.examples import Examples, join
from sparseloom.data.schema import Schema
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import memory
from sparseloom.repro import seeds
from sparseloom.runtime import lifecycle
from sparseloom.runtime.base import ModelRuntime, Slices
from sparseloom.runtime.inputs import Inputs, slice_sizes
from sparseloom.runtime.tree_sum import TreeSum, subtrees, sum_of_rows
from sparseloom.store.dense import DenseGroup
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.running_stats import Statistics
from sparseloom.store.settings import from_dict
from sparseloom.store.spec import WIDE
from sparseloom.store.statistics import Moments
from sparseloom.store.store import Store, backend_of, declare_dense
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.training import negatives
from sparseloom.training.clock import Clock

DIVERGED = 1000
"""A mean output this large, in logits or in the label's standard deviations, is no longer learning anything."""
_DAILY_SLOTS = 32
"""Statistics have room for a fixed number of slices, and a later day may have larger batches."""


class Subtree(NamedTuple):
    """Slices whose gradients can be added up before they are sent."""

    first: int
    """The first one's number."""
    slices: Slices
    offered: list[int]
    """Each one's rows before any negatives were dropped."""


class PulledBatch(NamedTuple):
    """Some consecutive slices of a batch, with all that they need from the store."""

    subtrees: list[Subtree]
    rows: list[Floats]
    dense: Floats
    moments: list[Moments]
    step: int


class SliceStats(NamedTuple):
    """Of one slice."""

    loss: float
    magnitude: float
    rows: int
    """Those that --negative-rate left."""
    offered: int


def totals(reports: Sequence[SliceStats], full_size: int, labels: int) -> tuple[int, float]:
    """The rows that a step trained on and their mean loss, from all its slices. Raises if training has diverged."""
    rows = sum(report.rows for report in reports)
    loss = TreeSum(report.loss for report in reports).total() * full_size / sum(each.offered for each in reports)
    magnitude = TreeSum(report.magnitude for report in reports).total() / (max(rows, 1) * labels)
    if not (math.isfinite(loss) and magnitude < DIVERGED):
        raise diverged(loss, magnitude)
    return rows, loss


def diverged(loss: float, magnitude: float) -> NonFiniteError:
    return NonFiniteError(f"The loss is {loss:g}, and the model's outputs average {magnitude:g} in size.")


class TrainStep:
    def __init__(self, job: Job, schema: Schema, model: ModelRuntime, store: Store) -> None:
        """Makes the job's tables and dense parameters in the store, unless it has them."""
        self._job, self._schema, self._model, self._backend = job, schema, model, backend_of(store)
        self._store, self._inputs, self.clock = store, Inputs(job), Clock()
        for name, table in self._inputs.tables.items():
            readers = [column.removesuffix(WIDE) for column, own in self._inputs.table_of.items() if own == name]
            store.table(name, table.dim, table.optimizer, table.init, **lifecycle.settings_of(job, readers))
        # The penalty is for each example that is kept.
        l2 = np.array([table.l2 for table in self._inputs.tables.values()]) / negatives.kept_share(job, schema)
        self._l2 = l2 if l2.any() else None
        dense_optimizer = from_dict(Optimizer, job.dense_optimizer or {})
        self._dense = DenseGroup(declare_dense(store, model.weights(), dense_optimizer)[0])
        slots = max(-(-(job.batch_size or 1) // job.slice_size), _DAILY_SLOTS if job.days else 1)
        self._statistics = [Statistics(store, name, *each, slots=slots) for name, each in model.statistics().items()]
        self._table_rates = LearningRates(
            [(table.optimizer.lr, table.schedule) for table in self._inputs.tables.values()]
        )
        self._dense_rates = LearningRates(
            [(dense_optimizer.lr, job.dense_schedule)] * len(self._dense.unique_ids.tables)
        )

    def step(self, batch: Examples, full_size: int, step: int) -> tuple[int, float]:
        """Train on a batch, as the store's step number `step`, counting from 0. Returns `totals`.

        A short batch's examples count as they would in a full one.
        """
        leaves, reports = self.compute(self.fetch(batch, full_size, step), full_size)
        result = totals(reports, full_size, len(self._schema.labels))
        with self.clock("update"):
            self._backend.push([update for _, update in leaves])
        return result

    def fetch(
        self, examples: Examples, full_size: int, step: int, first: int = 0, to_the_end: bool = True
    ) -> PulledBatch:
        """Look up what a step's slices need, from number `first` on. They may go `to_the_end` of the batch."""
        job, clock = self._job, self.clock
        with clock("dedupe"):
            examples = lifecycle.add_counts(examples, job, self._backend) if job.counts else examples
            own = []
            for numbers in subtrees(first, first + -(-len(examples) // job.slice_size), to_the_end):
                rows = [(number - first) * job.slice_size for number in (numbers.start, numbers.stop)]
                own.append(self._subtree(examples.part(*rows), numbers.start, full_size, step))
        requests = [self._dense.unique_ids, *(each.layout.unique_ids for each in self._statistics)]
        with clock("look up"):
            dense, *pulled = self._backend.pull(requests + [each.slices.lookup.unique_ids for each in own], True)
        moments = [each.layout.unpack(values) for each, values in zip(self._statistics, pulled, strict=False)]
        return PulledBatch(own, pulled[len(moments) :], dense, moments, step)

    def _subtree(self, examples: Examples, first: int, full_size: int, step: int) -> Subtree:
        job = self._job

        def stream(purpose: str, number: int) -> np.uint64:
            return seeds.stream(job.seed, purpose, step, first + number)

        sizes = offered = slice_sizes(len(examples), job.slice_size)
        if job.negative_rate:
            parts = enumerate(examples.split(job.slice_size))
            kept = [negatives.downsample(part, job.negative_rate, stream("negatives", n)) for n, part in parts]
            sizes, examples = list(map(len, kept)), join(kept)
        shares = (examples.weights.astype(np.float64) / (self._schema.mean_weight * full_size)).astype(np.float32)
        slices = self._inputs.slices(examples, sizes, shares, lambda number: int(stream("slice", number)))
        if self._schema.labels[0].task == "binary":
            slices.lookup.count_clicks(examples.labels[:, 0] == 1)
        return Subtree(first, slices, offered)

    def compute(
        self, fetched: PulledBatch, full_size: int
    ) -> tuple[list[tuple[int, SparseGradients]], list[SliceStats]]:
        """Each subtree's gradients and statistics, under its first slice's number; and each slice's report."""
        leaves, reports, step = list[tuple[int, SparseGradients]](), list[SliceStats](), fetched.step
        self._model.load(self._dense.split(fetched.dense), fetched.moments, True)
        for (first, slices, offered), rows in zip(fetched.subtrees, fetched.rows, strict=True):
            with self.clock("model"):
                dense = memory.empty((len(offered), self._dense.unique_ids.size), np.float32)
                found = self._model.gradients(rows, slices, self._dense.split(dense))
            with self.clock("add up"):
                penalty = None if self._l2 is None else ((2 * self._l2 / full_size).astype(np.float32), rows)
                of_rows = slices.lookup.sum_slices(found.pooled, penalty)
                updates = [
                    SparseGradients(slices.lookup.unique_ids, of_rows, self._table_rates.at(step)),
                    SparseGradients(self._dense.unique_ids, sum_of_rows(dense), self._dense_rates.at(step)),
                    *(
                        each.layout.pack(seen, first)
                        for each, seen in zip(self._statistics, found.moments, strict=True)
                    ),
                ]
            leaves += [(first, update) for update in updates]
            reports += map(
                SliceStats, found.losses, found.magnitudes, [last - top for top, last in slices.ranges], offered
            )
        return leaves, reports
