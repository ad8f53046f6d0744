"""A model's outputs for encoded examples. Validation, `eval`, `predict` and `serve` all get them here."""

import math
import os
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.config.job import Job
from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.schema import Schema
from sparseloom.errors import NonFiniteError
from sparseloom.repro import seeds
from sparseloom.runtime import lifecycle
from sparseloom.runtime.base import ModelRuntime, Outputs, Slices
from sparseloom.runtime.diagnostics import Diagnostics, DiagnosticsCollector
from sparseloom.runtime.inputs import Inputs, slice_sizes
from sparseloom.runtime.metrics import Metrics, Scores
from sparseloom.runtime.objectives import LossEstimate, LossMeter
from sparseloom.store.backend import RowReader
from sparseloom.store.dense import DenseGroup
from sparseloom.store.statistics import StatisticsLayout

_SLICES_PER_BATCH = 32
_UNSEEN_SAMPLING = 16
"""Ids without a row are counted in this many batches, and from then on in one batch in this many."""


class Examination(NamedTuple):
    """All that training wants to know of a model on some labelled examples."""

    estimate: LossEstimate
    scores: Scores
    insight: Diagnostics
    magnitude: float
    """The outputs' mean size, in logits or standard deviations from the constant's."""


class Predictor:
    """A model over the rows of a store, in this process or on shards. It may be used from any number of threads.

    Examples are cut into slices by their number, however they arrive, so their outputs always have the same bits.
    """

    def __init__(self, job: Job, schema: Schema, model: ModelRuntime, rows: RowReader) -> None:
        self._job = job
        self._labels = schema.labels
        self._model = model
        self._rows = rows
        self._inputs = Inputs(job)
        self._seed = int(seeds.stream(job.seed, "slice"))
        self._dense = DenseGroup.stored(rows, model.weights())
        self._statistics = [StatisticsLayout.stored(rows, name) for name in model.statistics()]
        self._model_locks: dict[int, threading.Lock] = {}  # By process, as a fork may copy a lock that is held.

    def load_weights(self) -> None:
        """Give the model the dense parameters and the running statistics that the store has now."""
        [dense] = self._rows.pull([self._dense.unique_ids], False)
        moments = [statistics.read(self._rows) for statistics in self._statistics]
        self._model.load(self._dense.split(dense), moments, False)

    def outputs(self, examples: Examples) -> Outputs:
        """Compute with the weights as they were last loaded. For a store that never changes: no thread waits."""
        return self._model.outputs(*self._look_up(examples))

    def score(self, chunks: Iterable[Examples]) -> Iterator[tuple[Examples, Outputs]]:
        """Yield the examples in batches, each with its outputs from the store as it is then."""
        for batch in self._batches(chunks):
            yield batch, self._compute(*self._look_up(batch), with_losses=False)

    def evaluate(self, chunks: Iterable[Examples]) -> Metrics:
        metrics = Metrics(self._labels)
        for batch, outputs in self.score(chunks):
            metrics.add(outputs.raw, outputs.predictions, batch.labels, batch.weights, batch.groups)
        return metrics

    def examine(self, chunks: Iterable[Examples]) -> Examination:
        metrics = Metrics(self._labels)
        losses = LossMeter(self._labels, [label.weight for label in self._job.labels.values()])
        examiner = DiagnosticsCollector(self._labels)
        offsets, scales = np.array([(label.offset, label.scale) for label in self._labels]).T
        total_magnitude = 0.0

        for number, batch in enumerate(self._batches(chunks)):
            rows, slices = self._look_up(batch)
            if number < _UNSEEN_SAMPLING or number % _UNSEEN_SAMPLING == 0:
                keys = slices.lookup.unique_ids
                [counts] = self._rows.pull([keys.for_counts()], False)
                examiner.add_rows(keys, rows, counts)
            outputs = self._compute(rows, slices, with_losses=True)
            metrics.add(outputs.raw, outputs.predictions, batch.labels, batch.weights, batch.groups)
            losses.add(outputs, batch.labels, batch.weights)
            examiner.add(batch, outputs)
            total_magnitude += float((np.abs(outputs.raw - offsets) / scales).mean(axis=1).sum())

        estimate = losses.result()
        if not math.isfinite(estimate.loss):
            raise NonFiniteError(f"The model's loss is {estimate.loss:g}.")
        return Examination(estimate, metrics.scores(), examiner.result(), total_magnitude / metrics.examples)

    def _batches(self, chunks: Iterable[Examples]) -> Iterator[Examples]:
        return rebatch(chunks, _SLICES_PER_BATCH * self._job.slice_size, self._job.slice_size)

    def _look_up(self, examples: Examples) -> tuple[Floats, Slices]:
        """Return the rows of the examples' ids, and the examples in slices."""
        if self._job.counts:
            examples = lifecycle.add_counts(examples, self._job, self._rows)
        sizes = slice_sizes(len(examples), self._job.slice_size)
        slices = self._inputs.slices(examples, sizes, examples.weights, lambda _: self._seed)
        [rows] = self._rows.pull([slices.lookup.unique_ids], False)
        return rows, slices

    def _compute(self, rows: Floats, slices: Slices, with_losses: bool) -> Outputs:
        # Loading replaces the weights that another thread would be computing with.
        with self._model_locks.setdefault(os.getpid(), threading.Lock()):
            self.load_weights()
            outputs = self._model.outputs(rows, slices, with_losses)
        if not np.isfinite(outputs.raw).all():
            raise NonFiniteError("The model gives an output that is not finite.")
        return outputs
