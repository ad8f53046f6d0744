"""One step of training or scoring, cut into slices so that its bits don't depend on who computes them."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain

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
from sparseloom.training.tree import TreeSum

_DIVERGED = 1000
"""A mean output this large, in logits or in the label's standard deviations, is no longer learning anything."""
_SLICES_SCORED_AT_ONCE = 32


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
        self._dense = DenseGroup([store.dense(*pair, dense_optimizer) for pair in model.parameters().items()])

    def step(self, batch: Examples, full_size: int) -> float:
        """Train on a batch and return its mean loss. A short batch's examples count as they would in a full one."""
        slices, union, rows = self._pull(batch, full_size, train=True)
        results = threads.each(
            lambda n: self._gradients(union.select(rows, n), slices[n], full_size), range(len(slices))
        )
        loss = TreeSum(result.loss for result, _ in results).total() * full_size / len(batch)
        magnitude = TreeSum(result.magnitude for result, _ in results).total() / batch.labels.size
        if not (math.isfinite(loss) and magnitude < _DIVERGED):
            raise NonFiniteError(f"The loss is {loss:g}, and the model's outputs average {magnitude:g} in size.")
        sparse = union.sum([result.rows for result, _ in results])
        with np.errstate(all="ignore"):  # The push refuses what isn't finite, by name.
            dense = TreeSum(flat for _, flat in results).total()
        self._backend.push([Update(union.keys, sparse), Update(self._dense.keys, dense)])
        return loss

    def _gradients(self, rows: Floats, part: Slice, full_size: int) -> tuple[Gradients, Floats]:
        result, keys = self._model.gradients(rows, part), part.lookup.keys
        factors = (2 * self._l2 / full_size).astype(np.float32)
        pool.add_l2(rows, keys.counts, keys.bounds, keys.dims, keys.starts, factors, result.rows)
        return result, self._dense.join(result.dense)

    def _pull(self, batch: Examples, full_size: int, train: bool) -> tuple[list[Slice], Union, Floats]:
        def prepare(part: Examples) -> Slice:
            shares = (part.weights.astype(np.float64) / (self._schema.mean_weight * full_size)).astype(np.float32)
            return Slice(part, Lookup(self._layout, part.ids, part.offsets, part.id_weights), shares)

        slices = threads.each(prepare, batch.split(self._job.slice_size))
        union = Union([part.lookup.keys for part in slices])
        rows, dense = self._backend.pull([union.keys, self._dense.keys], train)
        self._model.load(self._dense.split(dense), train)
        return slices, union, rows

    def score(self, chunks: Iterable[Examples]) -> Iterator[list[tuple[Examples, Outputs]]]:
        """The rows' slices with their outputs, some at a time. They are cut by row number, however the rows arrive."""
        return map(self._score, rebatch(chunks, _SLICES_SCORED_AT_ONCE * self._job.slice_size))

    def _score(self, batch: Examples) -> list[tuple[Examples, Outputs]]:
        slices, union, rows = self._pull(batch, len(batch), train=False)
        outputs = threads.each(lambda n: self._model.outputs(union.select(rows, n), slices[n]), range(len(slices)))
        if not all(np.isfinite(each.raw).all() for each in outputs):
            raise NonFiniteError("The model gives an output that is not finite.")
        return [(part.examples, each) for part, each in zip(slices, outputs, strict=True)]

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
