"""One step of training or scoring, cut into slices so that its bits don't depend on who computes them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.kernels import pool, threads
from sparseloom.kernels.jit import Floats
from sparseloom.store.dense import DenseGroup
from sparseloom.store.initializers import Constant, Normal
from sparseloom.store.keys import Update
from sparseloom.store.lookup import Layout, Lookup, Union
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.store import Store
from sparseloom.training.computation import Computation, Gradients, Outputs, Slice
from sparseloom.training.job import Job
from sparseloom.training.metrics import Metrics
from sparseloom.training.tree import TreeSum, subtrees

_DIVERGED = 1000
"""A mean output this large, in logits or in the label's standard deviations, is no longer learning anything."""
_USELESS = 10
_SLICES_SCORED_AT_ONCE = 32


class Fetched(NamedTuple):
    """Some consecutive slices of a batch, with all that they need from the store."""

    slices: list[Slice]
    union: Union
    rows: Floats
    dense: Floats


class Report(NamedTuple):
    """Of one slice."""

    loss: float
    magnitude: float


def mean_loss(reports: Sequence[Report], rows: int, full_size: int, labels: int) -> float:
    """Of a batch, from all its slices' reports. Raises if training has diverged."""
    loss = TreeSum(report.loss for report in reports).total() * full_size / rows
    magnitude = TreeSum(report.magnitude for report in reports).total() / (rows * labels)
    if not (math.isfinite(loss) and magnitude < _DIVERGED):
        raise _diverged(loss, magnitude)
    return loss


def _diverged(loss: float, magnitude: float) -> NonFiniteError:
    return NonFiniteError(f"The loss is {loss:g}, and the model's outputs average {magnitude:g} in size.")


class Learner:
    def __init__(self, job: Job, schema: Schema, model: Computation, store: Store) -> None:
        """Makes the job's tables and dense parameters in the store, unless it has them."""
        self._job, self._schema, self._model, self._backend = job, schema, model, store._backend
        tables = _table_settings(job)
        for name, (dim, optimizer, _) in tables.items():
            store.table(name, dim, optimizer, Constant(0) if dim == 1 else Normal(0.01))
        fields = [column.table or name for name, column in job.columns.items()]
        self._layout = Layout([(name, tables[name][0]) for name in fields])
        self._l2 = np.array([tables[name][2] for name in self._layout.tables])
        dense_optimizer = Optimizer._from_plain(job.dense_optimizer or {})
        self._dense = DenseGroup(store._make_dense(model.parameters(), dense_optimizer)[0])

    def step(self, batch: Examples, full_size: int) -> float:
        """Train on a batch and return its mean loss. A short batch's examples count as they would in a full one."""
        leaves, reports = self.compute(self.fetch(batch, full_size, train=True), full_size)
        loss = mean_loss(reports, len(batch), full_size, len(self._schema.labels))
        self._backend.push([update for _, update in leaves])
        return loss

    def fetch(self, examples: Examples, full_size: int, train: bool) -> Fetched:
        def prepare(part: Examples) -> Slice:
            shares = (part.weights.astype(np.float64) / (self._schema.mean_weight * full_size)).astype(np.float32)
            return Slice(part, Lookup(self._layout, part.ids, part.offsets, part.id_weights), shares)

        slices = threads.each(prepare, examples.split(self._job.slice_size))
        union = Union([part.lookup.keys for part in slices])
        return Fetched(slices, union, *self._backend.pull([union.keys, self._dense.keys], train))

    def compute(
        self, fetched: Fetched, full_size: int, first: int = 0, to_the_end: bool = True
    ) -> tuple[list[tuple[int, Update]], list[Report]]:
        """The gradients of a batch's slices from number `first` on, added up as far as whole subtrees go."""
        slices, union, rows, dense = fetched
        self._model.load(self._dense.split(dense), True)
        results = threads.each(
            lambda n: self._gradients(union.select(rows, n), slices[n], full_size), range(len(slices))
        )
        leaves = []
        for subtree in subtrees(first, first + len(slices), to_the_end):
            own = slice(subtree.start - first, subtree.stop - first)
            joint = union if len(subtree) == len(slices) else Union([part.lookup.keys for part in slices[own]])
            with np.errstate(all="ignore"):  # The push refuses what isn't finite, by name.
                of_dense = TreeSum(flat for _, flat in results[own]).total()
            of_rows = joint.sum([result.rows for result, _ in results[own]])
            leaves += [
                (subtree.start, Update(joint.keys, of_rows)),
                (subtree.start, Update(self._dense.keys, of_dense)),
            ]
        return leaves, [Report(result.loss, result.magnitude) for result, _ in results]

    def _gradients(self, rows: Floats, part: Slice, full_size: int) -> tuple[Gradients, Floats]:
        result, keys = self._model.gradients(rows, part), part.lookup.keys
        factors = (2 * self._l2 / full_size).astype(np.float32)
        pool.add_l2(rows, keys.counts, keys.bounds, keys.dims, keys.starts, factors, result.rows)
        return result, self._dense.join(result.dense)

    def score(self, chunks: Iterable[Examples]) -> Iterator[list[tuple[Examples, Outputs]]]:
        """The rows' slices with their outputs, some at a time. They are cut by row number, however the rows arrive."""
        return map(self._score, rebatch(chunks, _SLICES_SCORED_AT_ONCE * self._job.slice_size))

    def _score(self, batch: Examples) -> list[tuple[Examples, Outputs]]:
        slices, union, rows, dense = self.fetch(batch, len(batch), train=False)
        self._model.load(self._dense.split(dense), False)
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

    def evaluate(self, chunks: Iterable[Examples]) -> Metrics:
        metrics = Metrics(self._schema.labels)
        for part, outputs in chain.from_iterable(self.score(chunks)):
            metrics.add(outputs.raw, outputs.predictions, part.labels, part.weights)
        return metrics


def _table_settings(job: Job) -> dict[str, tuple[int, Optimizer, float]]:
    """Each table's dim, optimizer and L2."""
    tables: dict[str, tuple[int, Optimizer, float]] = {}
    for name, column in job.columns.items():
        l2 = job.l2 if column.l2 is None else column.l2
        settings = (column.dim or job.dim, Optimizer._from_plain(column.optimizer or job.optimizer or {}), l2 or 0.0)
        if tables.setdefault(column.table or name, settings) != settings:
            raise InputError(
                f'The columns that share the table "{column.table or name}" need one dim, optimizer and l2.'
            )
    return tables
