"""Scoring labelled examples, in this process or on a job's workers, with the same bits either way.

Whoever takes a share of the examples computes their outputs. One process then adds the metrics up, batch after batch in
the examples' order. Shares begin at multiples of a batch, so every slice and sum is what it would be without them.
"""

import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Floats
from sparseloom.config.job import Job
from sparseloom.config.resolved import ModelConfig
from sparseloom.data import spread
from sparseloom.data.contents import Contents
from sparseloom.data.examples import Examples, PartlyEncoded, rebatch
from sparseloom.data.packing import Portable
from sparseloom.data.schema import Schema
from sparseloom.data.selection import Selection, Share
from sparseloom.errors import NonFiniteError
from sparseloom.kernels import parallel
from sparseloom.models import catalog
from sparseloom.runtime import factory
from sparseloom.runtime.base import ModelRuntime, Slices
from sparseloom.runtime.diagnostics import Diagnostics, UnseenIds
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.objectives import LossEstimate, Outputs
from sparseloom.runtime.predictor import Predictor
from sparseloom.store.backend import Backend
from sparseloom.store.local import LocalReader
from sparseloom.store.store import Store, backend_of, store_over

_SLICES_PER_BATCH = 32
_BATCHES_AHEAD = 2
_UNSEEN_SAMPLING = 16
"""Ids without a row are counted in this many batches, and from then on in one batch in this many."""

_connect_to_shards: ContextVar[Callable[[], Backend]] = ContextVar("connect_to_shards")
_building = threading.RLock()


class Examination(NamedTuple):
    """All that training wants to know of a model on some labelled examples."""

    estimate: LossEstimate
    scores: Scores
    diagnostics: Diagnostics
    mean_abs_output: float
    """In logits, or in standard deviations, from the constant's output."""
    contents: Contents | None = None


class Examiner(Protocol):
    """What the trainer needs of a `Scorer`, and of the `RankingScorer` of a two-tower model."""

    def examine(self, selection: Selection, *, with_contents: bool = False) -> Examination:
        """Score the model, as it is now, on some examples."""


class Scored(NamedTuple):
    """One batch's outputs, and what else has been asked of it."""

    targets: Examples
    """The examples without their features."""
    outputs: Outputs
    unseen: UnseenIds | None
    contents: Contents | None
    added: pa.RecordBatch | None = None


class AddedColumns(ABC, Portable):
    """Columns that `predict` writes after the predictions. Whoever scores a batch computes them."""

    @abstractmethod
    def fields(self) -> list[pa.Field]:
        """Return the columns' names and types."""

    @abstractmethod
    def compute(self, scorer: "Scorer", examples: Examples, outputs: Outputs) -> list[pa.Array]:
        """Return each column's values for one batch."""


def fields_of(added: Sequence[AddedColumns]) -> list[pa.Field]:
    """Return the names and types of all added columns."""
    return [field for columns in added for field in columns.fields()]


class Wanted(NamedTuple):
    """What a pass gives besides the outputs."""

    diagnostics: bool = False
    contents: bool = False
    added: Sequence[AddedColumns] = ()


@contextmanager
def rows_from(connect: Callable[[], Backend]) -> Iterator[None]:
    """Say how the tasks of a worker, whose threads begin in the block, reach the job's shards."""
    token = _connect_to_shards.set(connect)
    try:
        yield
    finally:
        _connect_to_shards.reset(token)


class Scorer(Portable):
    """A run's model over its rows, which any number of threads may use at once.

    A worker's copy builds the model anew, and reads the job's shards. No row changes for as long as that copy lives.

    Args:
        job: The run's settings.
        schema: Its encoding.
        runtime: Its model, on the CPU.
        store: Its rows. None will do for a scorer that only workers use.
    """

    local = ("_runtime", "_store", "_predictor", "_locks")
    _runtime: ModelRuntime | None = None
    _store: Store | None = None
    _predictor: Predictor | None = None
    _locks: dict[int, threading.Lock] | None = None
    """By process, as a fork may copy a lock that is held. Loading replaces the weights that others compute with."""

    def __init__(self, job: Job, schema: Schema, runtime: ModelRuntime, store: Store | None) -> None:
        self.job = job
        self.schema = schema
        self.batch_size = _SLICES_PER_BATCH * job.slice_size
        self._runtime = runtime
        self._store = store
        self._locks = {}
        if store is not None and not spread.num_workers():
            self._predictor = Predictor(runtime, backend_of(store))

    @property
    def runtime(self) -> ModelRuntime:
        if self._runtime is None:
            with _building:
                if self._runtime is None:
                    self._runtime = factory.on_cpu(ModelConfig.of(self.job, self.schema), catalog.find(self.job.model))
        return self._runtime

    @property
    def store(self) -> Store:
        if self._store is None:
            with _building:
                if self._store is None:
                    backend = _connect_to_shards.get()()
                    weakref.finalize(self, backend.close)
                    self._store = store_over(backend)
        return self._store

    @property
    def predictor(self) -> Predictor:
        if self._predictor is None:
            with _building:
                if self._predictor is None:
                    predictor = Predictor(self.runtime, backend_of(self.store))
                    predictor.load_weights()
                    self._predictor = predictor
        return self._predictor

    def score(
        self,
        chunks: Iterable[Examples | PartlyEncoded],
        first_number: int = 0,
        wanted: Wanted = Wanted(),  # noqa: B008
    ) -> Iterator[Scored]:
        """Yield the batches of some examples, which begin at a multiple of `batch_size`. Another thread reads ahead."""
        self.load_weights()
        planned = self._plan(chunks, first_number, wanted)
        ahead: Generator[object, None, None]
        if isinstance(backend_of(self.store), LocalReader):  # Its pulls can use all threads, but only from this one.
            ahead = planned = parallel.prefetch(planned, _BATCHES_AHEAD)
            looked_up: Iterator[_LookedUp] = map(self._look_up, planned)
        else:
            ahead = looked_up = parallel.prefetch(map(self._look_up, planned), _BATCHES_AHEAD)
        with closing(ahead):
            for batch in looked_up:
                outputs = self._outputs(batch.rows, batch.slices, wanted.diagnostics)
                added = self._added(wanted.added, batch.examples, outputs) if wanted.added else None
                yield Scored(_without_features(batch.examples), outputs, batch.unseen, batch.contents, added)

    def load_weights(self) -> None:
        """Give the model the dense parameters that the store has now. A worker's copy has them from the start."""
        predictor = self.predictor
        if self._locks is not None:
            with self._alone():
                predictor.load_weights()

    def outputs(self, examples: Examples, with_losses: bool = False) -> Outputs:
        """Score one batch, with the weights as they were last loaded."""
        slices = self.predictor.plan(examples)
        return self._outputs(self.predictor.pull(slices), slices, with_losses)

    def _outputs(self, rows: Floats, slices: Slices, with_losses: bool) -> Outputs:
        with self._alone():
            outputs = self.predictor.model.outputs(rows, slices, with_losses)
        if not np.isfinite(outputs.raw).all():
            raise NonFiniteError("The model gives an output that is not finite.")
        return outputs

    def _added(self, added: Sequence[AddedColumns], examples: Examples, outputs: Outputs) -> pa.RecordBatch:
        arrays = [array for columns in added for array in columns.compute(self, examples, outputs)]
        return pa.record_batch(arrays, schema=pa.schema(fields_of(added)))

    def _alone(self) -> AbstractContextManager[object]:
        return nullcontext() if self._locks is None else self._locks.setdefault(os.getpid(), threading.Lock())

    def _plan(
        self, chunks: Iterable[Examples | PartlyEncoded], first_number: int, wanted: Wanted
    ) -> Iterator["_Planned"]:
        number = first_number
        for examples in rebatch(chunks, self.batch_size, self.job.slice_size):
            index = number // self.batch_size
            yield _Planned(
                examples=examples,
                slices=self.predictor.plan(examples),
                counts_unseen=wanted.diagnostics and (index < _UNSEEN_SAMPLING or index % _UNSEEN_SAMPLING == 0),
                contents=Contents.of(examples, number, self.schema) if wanted.contents else None,
            )
            number += len(examples)

    def _look_up(self, batch: "_Planned") -> "_LookedUp":
        rows = self.predictor.pull(batch.slices)
        unseen = None
        if batch.counts_unseen:
            unseen = UnseenIds.among(batch.slices.lookup.unique_ids, rows, backend_of(self.store))
        return _LookedUp(batch.examples, rows, batch.slices, unseen, batch.contents)

    def score_all(self, selection: Selection, wanted: Wanted = Wanted()) -> Iterator[Scored]:  # noqa: B008
        """Yield the batches of a selection in order, whoever computes them."""
        shares = selection.shares(self.batch_size)
        if spread.num_workers():
            return spread.stream(_score_share, _Pass(self, selection, wanted), shares)
        # As one run, so that reading ahead doesn't begin anew with each share.
        return self.score((examples for share in shares for examples in selection.read(share)), wanted=wanted)

    def scores_of(self, batches: Iterable[Scored]) -> Scores:
        """Add up the objective's metrics."""
        metrics = self.runtime.objective.new_metrics()
        for batch in batches:
            metrics.add(batch.targets, batch.outputs)
        return metrics.scores()

    def examine(self, selection: Selection, *, with_contents: bool = False) -> Examination:
        """Evaluate, and in the same pass take the loss and the report's curves. Raise if the loss isn't finite."""
        return spread.run(_examine, self, selection, with_contents)


class _Planned(NamedTuple):
    examples: Examples
    slices: Slices
    counts_unseen: bool
    contents: Contents | None


class _LookedUp(NamedTuple):
    examples: Examples
    rows: Floats
    slices: Slices
    unseen: UnseenIds | None
    contents: Contents | None


class _Pass(NamedTuple):
    scorer: Scorer
    selection: Selection
    wanted: Wanted


@spread.task
def _score_share(scoring: _Pass, share: Share) -> Iterator[Scored]:
    return scoring.scorer.score(scoring.selection.read(share), share.first_number, scoring.wanted)


@spread.task
def _examine(scorer: Scorer, selection: Selection, with_contents: bool) -> Examination:
    objective = scorer.runtime.objective
    metrics = objective.new_metrics()
    loss_meter = objective.new_loss_meter()
    curves = objective.new_curves()
    unseen = UnseenIds.none()
    contents = Contents.total([], scorer.schema)
    sum_abs_output = 0.0

    for batch in scorer.score_all(selection, Wanted(diagnostics=True, contents=with_contents)):
        metrics.add(batch.targets, batch.outputs)
        loss_meter.add(batch.outputs, batch.targets.labels, batch.targets.weights)
        curves.add(batch.targets, batch.outputs)
        sum_abs_output += objective.sum_abs_output(batch.outputs)
        if batch.unseen:
            unseen.add(batch.unseen)
        if batch.contents:
            contents = Contents.total([contents, batch.contents], scorer.schema)

    estimate = loss_meter.result()
    if not math.isfinite(estimate.loss):
        raise NonFiniteError(f"The model's loss is {estimate.loss:g}.")
    return Examination(
        estimate=estimate,
        scores=metrics.scores(),
        diagnostics=Diagnostics(labels=curves.result(), unseen=unseen.shares()),
        mean_abs_output=sum_abs_output / metrics.examples,
        contents=contents if with_contents else None,
    )


def _without_features(examples: Examples) -> Examples:
    return replace(
        examples,
        is_bag=np.zeros(0, bool),
        ids=np.zeros((0, len(examples)), np.uint64),
        present=np.zeros((0, len(examples)), bool),
        bag_offsets=np.zeros(1, np.uint32),
        bag_ids=np.zeros(0, np.uint64),
        bag_weights=np.zeros(0, np.float32),
    )
