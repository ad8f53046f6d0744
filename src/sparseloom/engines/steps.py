"""A worker's steps in one segment of training."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import Base64Bytes, BaseModel

from sparseloom.arrays import Floats, ceil_div
from sparseloom.config.job import Job
from sparseloom.data import packing
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.loader import SampledLoader
from sparseloom.data.retrieval import ItemCounts
from sparseloom.data.sampler import Sampler
from sparseloom.data.schema import Schema
from sparseloom.engines.lanes import Lanes
from sparseloom.engines.layout import slices_of
from sparseloom.kernels import parallel
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.exchange import Exchange, Received, Routed
from sparseloom.remote.wire import Header
from sparseloom.training.clock import EXCHANGE, WAITING
from sparseloom.training.step import SliceStats, StepGradients, StepPlan, TrainStep

_SECONDS_PER_REPORT = 0.1


class SegmentOrder(BaseModel):
    """A segment of training, as the driver sends it to every worker. A run is one, and a daily run one a day."""

    job: Job
    data_schema: Schema
    sampler: Sampler
    dataset: Base64Bytes
    """The `IndexedDataset`, packed."""
    histories: Base64Bytes
    """The schema's, packed. They are apart from it, as they change with each day and the model doesn't."""
    item_counts: ItemCounts | None
    folder: str
    num_workers: int
    nominal_batch_size: int
    first_step: int
    """The store's step now."""
    segment_start_step: int
    """The store's step that has the sampler's first batch."""

    @cached_property
    def _unpacked_dataset(self) -> IndexedDataset:
        dataset: IndexedDataset = packing.unpack(self.dataset)
        return dataset

    def open_loader(self, sampler: Sampler, slices: range) -> SampledLoader:
        """Return a loader of these slices of each of a sampler's batches."""
        dataset = self._unpacked_dataset
        schema = self.data_schema.with_histories(packing.unpack(self.histories))
        return SampledLoader(dataset.source.locate, dataset, schema, sampler, slices)


class _Steps:
    """What both modes hold. `call` reaches the coordinator, about the segment with this `number`."""

    def __init__(
        self,
        order: SegmentOrder,
        number: int,
        worker: int,
        call: Callable[..., Header],
        train_step: TrainStep,
        backend: ShardedBackend,
    ) -> None:
        self.number = number
        self.step = order.first_step
        self._order = order
        self._worker = worker
        self._call = call
        train_step.item_counts = order.item_counts
        self._train_step = train_step
        self._clock = train_step.clock
        self._backend = backend


class _PlannedStep(NamedTuple):
    """This worker's part of a step, ready for its rows."""

    plan: StepPlan | None
    """None if the batch ends before this worker's slices, or it has none."""
    routed: Routed


class SyncSteps(_Steps):
    """Computes this worker's slices of every batch. The shards apply a step once every worker's part has come.

    A worker sends step t's gradients with step t + 1's ids. While the shards work, it plans step t + 2 and reports to
    the driver. So it needs no second thread, and nothing but the shards' answer stands between two steps.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        order = self._order
        self._slices = slices_of(self._worker, order.num_workers, order.sampler.slices)
        loader = order.open_loader(order.sampler, self._slices)
        self._batches = loader.iter_steps(order.first_step - order.segment_start_step)
        self._exchange = Exchange(self._backend, self._worker, order.num_workers)
        self._limit = order.first_step
        self._planned: deque[_PlannedStep] = deque()  # From `step` on.
        self._unreported: list[list[SliceStats]] = []  # Up to `step`.
        self._reported_at = 0.0

    def advance(self, limit: int) -> None:
        """Take the steps below a limit, which the driver raises as they are reported."""
        self._limit = limit
        values = None
        while self.step < self._limit:
            if values is None:
                self._plan_through(self.step)
                with self._clock(EXCHANGE):
                    values = self._exchange.pull(self._planned[0].routed)
            values = self._take_step(values)
        self._report()

    def _take_step(self, values: list[Floats]) -> list[Floats] | None:
        """Take a step with its rows. Return the next one's, if it may be asked for yet."""
        plan = self._planned[0].plan
        gradients = self._train_step.compute(plan, values) if plan else StepGradients(leaves=[], stats=[])
        plans_ahead = self._train_step.plans_ahead
        if plans_ahead:
            self._plan_through(self.step + 1)
        wanted = self._planned[1].routed if len(self._planned) > 1 else None
        with self._clock("add up"):
            outgoing = self._exchange.lay_out(gradients.leaves)
        with self._clock(EXCHANGE):
            self._exchange.send(outgoing, wanted)

        sent_at = time.perf_counter()
        is_near_limit = self.step + 2 >= self._limit
        if is_near_limit or sent_at - self._reported_at > _SECONDS_PER_REPORT:
            self._report()
        if plans_ahead:
            self._plan_through(self.step + 2)
        received = self._receive(sent_at)

        self._planned.popleft()
        self._unreported.append(gradients.stats)
        self.step += 1
        return received.values if wanted else None

    def _receive(self, sent_at: float) -> Received:
        """Wait for the shards. Of the time for which they lacked another worker's part, only what is left counts."""
        idle_from = time.perf_counter()
        received = self._exchange.receive()
        idle = time.perf_counter() - idle_from
        waiting = min(max(sent_at + received.seconds_waited - idle_from, 0), idle)
        self._clock.seconds[WAITING] += waiting
        self._clock.seconds[EXCHANGE] += idle - waiting
        return received

    def _plan_through(self, last_step: int) -> None:
        """Plan the steps up to this one, but none at or beyond the limit, where the driver may change the rows."""
        order = self._order
        for step in range(self.step + len(self._planned), min(last_step + 1, self._limit)):
            with self._clock("read"):
                examples = next(self._batches)
            with self._clock("plan"):
                plan = None
                if examples is not None:
                    batch_size = order.sampler.batch_size_at(step - order.segment_start_step)
                    ends_batch = self._slices.stop >= ceil_div(batch_size, order.sampler.slice_size)
                    plan = self._train_step.plan(
                        examples, step, order.nominal_batch_size, first_slice=self._slices.start, ends_batch=ends_batch
                    )
                self._planned.append(_PlannedStep(plan, self._exchange.route(plan.requests if plan else [])))

    def _report(self) -> None:
        """Tell the driver of the steps that have been applied, and hear how far it lets this worker go."""
        with self._clock(EXCHANGE):
            self._limit = self._call(
                "report",
                step=self.step - len(self._unreported),
                stats=self._unreported,
                first_slice=self._slices.start,
                seconds=self._clock.seconds,
            )["limit"]
        if self._unreported:
            self._reported_at = time.perf_counter()
        self._unreported = []

    def close(self) -> None:
        self._batches.close()


class _ClaimedBatch(NamedTuple):
    """A batch that an async worker has been given, and has pulled the rows for."""

    plan: StepPlan
    values: list[Floats]
    updates_seen: int


class AsyncSteps(_Steps):
    """Computes whole batches as the driver hands them out, the next being pulled while this one is computed."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lanes = Lanes(self._order.sampler, self._order.num_workers)
        self._loaders: dict[int, SampledLoader] = {}  # By lane: its own, and any that it has helped with.
        self._prefetcher = ThreadPoolExecutor(1)

    def advance(self, limit: int) -> None:
        """Take steps until the segment is over."""
        next_batch = self._prefetcher.submit(self._claim_batch)
        while batch := self._wait_for(next_batch):
            next_batch = self._prefetcher.submit(self._claim_batch)
            gradients = self._train_step.compute(batch.plan, batch.values)
            step = batch.plan.step
            if self._call("commit", step=step, seen=batch.updates_seen)["granted"]:
                with self._clock(EXCHANGE):
                    self._backend.push(gradients.updates)
                self._call("report", step=step, stats=[gradients.stats], first_slice=0, seconds=self._clock.seconds)

    def _wait_for(self, next_batch: Future[_ClaimedBatch | None]) -> _ClaimedBatch | None:
        with self._clock(WAITING):
            return next_batch.result()

    def _claim_batch(self) -> _ClaimedBatch | None:
        """Ask for a step, and read and pull its batch. Return None if the segment is over."""
        claim = self._call("claim")
        if claim["step"] is None:
            return None
        try:
            examples = self._examples_at(claim["step"] - self._order.segment_start_step)
        except Exception:
            if self._call("segment")["is_over"]:  # A slow worker may find a past day's files gone.
                return None
            raise
        assert examples is not None
        with parallel.limit(1):
            plan = self._train_step.plan(examples, claim["step"], self._order.nominal_batch_size)
            values = self._backend.pull(plan.requests, train=True)
        return _ClaimedBatch(plan, values, updates_seen=claim["seen"])

    def _examples_at(self, step: int) -> Examples | None:
        lane = self._lanes.of_step(step)
        if lane not in self._loaders:
            self._loaders[lane] = self._order.open_loader(self._lanes.sampler, self._lanes.slices_of(lane))
        return self._loaders[lane].examples_at(self._lanes.round_of(step))

    def close(self) -> None:
        self._prefetcher.shutdown(wait=False)
