"""One step of training or scoring, cut into slices so that its bits don't depend on who computes them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.schema import Schema
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import pool, threads
from sparseloom.kernels.jit import Floats
from sparseloom.repro import seeds
from sparseloom.store.dense import DenseGroup
from sparseloom.store.keys import Update
from sparseloom.store.lookup import Union
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.spec import WIDE
from sparseloom.store.statistics import Moments, Statistics
from sparseloom.store.store import Store
from sparseloom.training import lifecycle, negatives
from sparseloom.training.clock import Clock
from sparseloom.training.computation import Computation, Gradients, Outputs, Slice
from sparseloom.training.inputs import Inputs
from sparseloom.training.insight import Examiner
from sparseloom.training.job import Job
from sparseloom.training.metrics import Metrics
from sparseloom.training.schedules import Rates
from sparseloom.training.tree import TreeSum, subtrees

_DIVERGED = 1000
"""A mean output this large, in logits or in the label's standard deviations, is no longer learning anything."""
_USELESS = 10
_SLICES_SCORED_AT_ONCE = 32
_DAILY_SLOTS = 32
"""Statistics have room for a fixed number of slices, and a later day may have larger batches."""


class Fetched(NamedTuple):
    """Some consecutive slices of a batch, with all that they need from the store."""

    slices: list[Slice]
    union: Union
    rows: Floats
    dense: Floats
    moments: list[Moments]
    step: int
    first: int
    """The first slice's number."""
    offered: list[int]
    """Each slice's rows before any negatives were dropped."""


class Report(NamedTuple):
    """Of one slice."""

    loss: float
    magnitude: float
    rows: int
    """Those that --negative-rate left."""
    offered: int


def totals(reports: Sequence[Report], full_size: int, labels: int) -> tuple[int, float]:
    """The rows that a step trained on and their mean loss, from all its slices. Raises if training has diverged."""
    rows = sum(report.rows for report in reports)
    loss = TreeSum(report.loss for report in reports).total() * full_size / sum(each.offered for each in reports)
    magnitude = TreeSum(report.magnitude for report in reports).total() / (max(rows, 1) * labels)
    if not (math.isfinite(loss) and magnitude < _DIVERGED):
        raise _diverged(loss, magnitude)
    return rows, loss


def _diverged(loss: float, magnitude: float) -> NonFiniteError:
    return NonFiniteError(f"The loss is {loss:g}, and the model's outputs average {magnitude:g} in size.")


class Learner:
    def __init__(self, job: Job, schema: Schema, model: Computation, store: Store) -> None:
        """Makes the job's tables and dense parameters in the store, unless it has them."""
        self._job, self._schema, self._model, self._backend = job, schema, model, store._backend
        self._store, self._inputs, self.clock = store, Inputs(job), Clock()
        for name, table in self._inputs.tables.items():
            readers = [column.removesuffix(WIDE) for column, own in self._inputs.table_of.items() if own == name]
            store.table(name, table.dim, table.optimizer, table.init, **lifecycle.settings_of(job, readers))
        self._l2 = np.array([table.l2 for table in self._inputs.tables.values()])
        self._l2 /= negatives.kept_share(job, schema)  # The penalty is for each example that is kept.
        dense_optimizer = Optimizer._from_plain(job.dense_optimizer or {})
        self._dense = DenseGroup(store._make_dense(model.weights(), dense_optimizer)[0])
        slots = max(-(-(job.batch_size or 1) // job.slice_size), _DAILY_SLOTS if job.days else 1)
        self._statistics = [Statistics(store, name, *each, slots=slots) for name, each in model.statistics().items()]
        self._table_rates = Rates([(table.optimizer.lr, table.schedule) for table in self._inputs.tables.values()])
        self._dense_rates = Rates([(dense_optimizer.lr, job.dense_schedule)] * len(self._dense.keys.tables))

    def step(self, batch: Examples, full_size: int, step: int) -> tuple[int, float]:
        """Train on a batch, as the store's step number `step`, counting from 0. Returns `totals`.

        A short batch's examples count as they would in a full one.
        """
        leaves, reports = self.compute(self.fetch(batch, full_size, step), full_size)
        result = totals(reports, full_size, len(self._schema.labels))
        with self.clock("update"):
            self._backend.push([update for _, update in leaves])
        return result

    def fetch(self, examples: Examples, full_size: int, step: int | None, first: int = 0) -> Fetched:
        """For the slices of a step from number `first` on; or without a step, for scoring."""
        job = self._job
        parts = (lifecycle.add_counts(examples, job, self._store) if job.counts else examples).split(job.slice_size)

        def prepare(n: int) -> Slice:
            part, place = parts[n], () if step is None else (step, first + n)
            if step is not None and job.negative_rate:
                part = negatives.thin(part, job.negative_rate, seeds.stream(job.seed, "negatives", *place))
            shares = (part.weights.astype(np.float64) / (self._schema.mean_weight * full_size)).astype(np.float32)
            lookup, lengths = self._inputs.look_up(part)
            if step is not None and self._schema.labels[0].task == "binary":
                lookup.count_clicks(part.labels[:, 0] == 1)
            return Slice(part, lookup, lengths, shares, int(seeds.stream(job.seed, "slice", *place)))

        clock = Clock() if step is None else self.clock
        with clock("dedupe"):
            slices = threads.each(prepare, range(len(parts)))
            union = Union([part.lookup.keys for part in slices])
        requests = [union.keys, self._dense.keys, *(each._keys for each in self._statistics)]
        with clock("look up"):
            rows, dense, *packed = self._backend.pull(requests, step is not None)
        moments = [each._unpack(values) for each, values in zip(self._statistics, packed, strict=True)]
        return Fetched(slices, union, rows, dense, moments, step or 0, first, list(map(len, parts)))

    def compute(
        self, fetched: Fetched, full_size: int, to_the_end: bool = True
    ) -> tuple[list[tuple[int, Update]], list[Report]]:
        """The slices' gradients and statistics, added up as far as whole subtrees go."""
        slices, union, rows, dense, moments, *_ = fetched
        with self.clock("model"):
            self._model.load(self._dense.split(dense), moments, True)
            results = threads.each(
                lambda n: self._gradients(union.select(rows, n), slices[n], full_size), range(len(slices))
            )
        with self.clock("add up"):
            leaves = self._add_up(fetched, results, to_the_end)
        by_slice = zip(results, slices, fetched.offered, strict=True)
        return leaves, [
            Report(result.loss, result.magnitude, len(part.examples), n) for (result, _), part, n in by_slice
        ]

    def _add_up(
        self, fetched: Fetched, results: list[tuple[Gradients, Floats]], to_the_end: bool
    ) -> list[tuple[int, Update]]:
        slices, union, step, first = fetched.slices, fetched.union, fetched.step, fetched.first
        leaves = []
        for subtree in subtrees(first, first + len(slices), to_the_end):
            own = slice(subtree.start - first, subtree.stop - first)
            joint = union if len(subtree) == len(slices) else Union([part.lookup.keys for part in slices[own]])
            with np.errstate(all="ignore"):  # The push refuses what isn't finite, by name.
                of_dense = TreeSum(flat for _, flat in results[own]).total()
            updates = [
                Update(joint.keys, joint.sum([result.rows for result, _ in results[own]]), self._table_rates.at(step)),
                Update(self._dense.keys, of_dense, self._dense_rates.at(step)),
            ]
            for n, statistics in enumerate(self._statistics):
                updates.append(statistics._update([result.moments[n] for result, _ in results[own]], subtree.start))
            leaves += [(subtree.start, update) for update in updates]
        return leaves

    def _gradients(self, rows: Floats, part: Slice, full_size: int) -> tuple[Gradients, Floats]:
        keys = part.lookup.keys
        if len(part.examples):
            result = self._model.gradients(rows, part)
        else:  # It had only negatives, and none was kept.
            nothing = [None] * len(self._dense.keys.tables)
            result = Gradients(keys.new_values(), nothing, 0.0, 0.0, [None] * len(self._statistics))
        factors = (2 * self._l2 / full_size).astype(np.float32)
        pool.add_l2(rows, keys.counts, keys.bounds, keys.dims, keys.starts, factors, result.rows)
        return result, self._dense.join(result.dense)

    def score(
        self, chunks: Iterable[Examples], examiner: Examiner | None = None
    ) -> Iterator[list[tuple[Examples, Outputs]]]:
        """The rows' slices with their outputs, some at a time. They are cut by row number, however the rows arrive."""
        for number, batch in enumerate(rebatch(chunks, _SLICES_SCORED_AT_ONCE * self._job.slice_size)):
            fetched = self.fetch(batch, len(batch), None)
            if examiner and (number < 16 or number % 16 == 0):  # A share is enough to tell how many ids are unseen.
                keys = fetched.union.keys
                examiner.add_rows(keys, fetched.rows, self._backend.pull([keys.for_counts()], False)[0])
            yield self._score(fetched)

    def _score(self, fetched: Fetched) -> list[tuple[Examples, Outputs]]:
        slices, union, rows, dense, moments, *_ = fetched
        self._model.load(self._dense.split(dense), moments, False)
        outputs = threads.each(lambda n: self._model.outputs(union.select(rows, n), slices[n]), range(len(slices)))
        if not all(np.isfinite(each.raw).all() for each in outputs):
            raise NonFiniteError("The model gives an output that is not finite.")
        return [(part.examples, each) for part, each in zip(slices, outputs, strict=True)]

    def check(self, probe: Sequence[Examples], finished: bool) -> None:
        """Refuse a model that its last step has blown up, or that ends far worse than a constant would be."""
        metrics, sizes = Metrics(self._schema.labels), []
        offsets, scales = np.array([(label.offset, label.scale) for label in self._schema.labels]).T
        for part, outputs in chain.from_iterable(self.score(probe)):
            metrics.add(outputs.raw, outputs.predictions, part.labels, part.weights)
            sizes.append(np.abs(outputs.raw - offsets) / scales)
        loss, magnitude = metrics.loss([1.0] * len(scales)), float(np.concatenate(sizes).mean())
        if magnitude >= _DIVERGED or (finished and min(loss, magnitude) >= _USELESS):
            raise _diverged(loss, magnitude)

    def evaluate(self, chunks: Iterable[Examples], examiner: Examiner | None = None) -> Metrics:
        metrics = Metrics(self._schema.labels)
        for part, outputs in chain.from_iterable(self.score(chunks, examiner)):
            if examiner:
                examiner.add(part, outputs)
            metrics.add(outputs.raw, outputs.predictions, part.labels, part.weights, part.groups)
        return metrics
