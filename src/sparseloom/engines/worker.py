"""A worker: it reads its examples, pulls, computes and pushes, and keeps no state that a checkpoint would need."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import metadata
from itertools import count
from typing import Any, NamedTuple

from pydantic import BaseModel

from sparseloom.arrays import ceil_div
from sparseloom.config.job import Job
from sparseloom.config.resolved import ModelConfig, StepConfig
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.loader import SampledLoader
from sparseloom.data.sampler import Sampler
from sparseloom.data.schema import Schema
from sparseloom.data.spill import SpillFile
from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.coordinator import CoordinatorClient
from sparseloom.engines.layout import slices_of
from sparseloom.errors import InputError
from sparseloom.fs.files import locate
from sparseloom.kernels import parallel
from sparseloom.models import catalog
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.wire import Header
from sparseloom.repro import environment
from sparseloom.runtime import factory
from sparseloom.training.step import PulledBatch, StepGradients, TrainStep

_NO_TIMEOUT = 1e9  # It is the driver that notices a lost worker.


class Task(BaseModel):
    """A segment of training, as the driver sends it to every worker. A run is one, and a daily run one a day."""

    job: Job
    data_schema: Schema
    sampler: Sampler
    dataset: list[dict[str, Any]]
    """The `descriptor` from which a worker reopens the dataset."""
    folder: str
    shards: list[str]
    num_workers: int
    nominal_batch_size: int
    first_step: int
    """The store's step now."""
    segment_start_step: int
    """The store's step that has the sampler's first batch."""


def work(spec: LaunchSpec, coordinator: CoordinatorClient) -> None:
    """Do the driver's tasks one after another, for as long as this process lives."""
    # PyTorch's version is read without importing it, as the task may not need it.
    versions = {"torch": metadata.version("torch"), **environment.describe()}
    assignment = coordinator.call("task", done=0, environment=versions)
    task = Task.model_validate(assignment["task"])
    if not locate(task.folder).is_dir():
        raise InputError(f"{spec.name} can't see {task.folder}. All machines must share --out and the data.")
    backend = ShardedBackend(Cluster(StaticDiscovery(task.shards), spec.secret.client, seed=None, timeout=spec.timeout))
    train_step = _new_train_step(task, backend, spec.number)

    while True:
        call = partial(coordinator.call, task=assignment["number"])
        try:
            _TaskRun(task, spec.number, call, train_step, backend).run()
        except Exception:
            if not call("watch").get("over"):  # A slow async worker may find a finished day's files gone.
                raise

        previous = assignment["task"]
        assignment = coordinator.call("task", done=assignment["number"])
        task = Task.model_validate(assignment["task"])
        # A daily run may settle these late.
        if any(assignment["task"][key] != previous[key] for key in ("job", "data_schema")):
            train_step = _new_train_step(task, backend, spec.number)


def _new_train_step(task: Task, backend: ShardedBackend, worker: int) -> TrainStep:
    model = factory.on_device(ModelConfig.of(task.job, task.data_schema), catalog.find(task.job.model), worker)
    return TrainStep(StepConfig.of(task.job, task.data_schema), model, backend)


class _ClaimedBatch(NamedTuple):
    """A batch that an async worker has been given, and has pulled the rows for."""

    pulled: PulledBatch
    updates_seen: int


class _TaskRun:
    """One worker's steps in one task, which go on until the coordinator says that the task is over."""

    def __init__(
        self, task: Task, worker: int, call: Callable[..., Header], train_step: TrainStep, backend: ShardedBackend
    ) -> None:
        self._task = task
        self._worker = worker
        self._call = call
        self._train_step = train_step
        self._clock = train_step.clock
        self._backend = backend

    def run(self) -> None:
        task = self._task
        if task.job.mode == "sync":
            self._run_sync(slices_of(self._worker, task.num_workers, task.sampler.slices))
        else:
            self._run_async()

    def _open_loader(self, slices: range | None) -> SampledLoader:
        """Return a loader of these slices of each batch or, for None, of whole batches."""
        task = self._task
        dataset = IndexedDataset.reopen(task.dataset, SpillFile(locate(task.folder), print, shared=True))
        return SampledLoader(_name_example, dataset, task.data_schema, task.sampler, slices)

    def _run_sync(self, slices: range) -> None:
        """Compute this worker's slices of every batch. The shards apply a step once every worker's part has come."""
        task = self._task
        loader = self._open_loader(slices)
        last_stats = None
        with closing(loader.iter_steps(task.first_step - task.segment_start_step)) as batches:
            for step in count(task.first_step):
                reply = self._call(
                    "begin_step", step=step, stats=last_stats, first_slice=slices.start, seconds=self._clock.seconds
                )
                if reply.get("over"):
                    return
                with self._clock("read"):
                    examples = next(batches)
                gradients = self._compute_slices(examples, step, slices)
                with self._clock("wait and update"):
                    self._backend.push_part(gradients.leaves, self._worker, task.num_workers, _NO_TIMEOUT)
                last_stats = gradients.stats

    def _compute_slices(self, examples: Examples | None, step: int, slices: range) -> StepGradients:
        if examples is None:  # The batch ends before this worker's slices, or it has none.
            return StepGradients(leaves=[], stats=[])
        task = self._task
        batch_size = task.sampler.batch_size_at(step - task.segment_start_step)
        ends_batch = slices.stop >= ceil_div(batch_size, task.sampler.slice_size)
        pulled = self._train_step.pull(
            examples, step, task.nominal_batch_size, first_slice=slices.start, ends_batch=ends_batch
        )
        return self._train_step.compute(pulled)

    def _run_async(self) -> None:
        """Compute whole batches as the driver hands them out, the next being pulled while this one is computed."""
        claim_batch = partial(self._claim_batch, self._open_loader(None))
        prefetcher = ThreadPoolExecutor(1)
        next_batch = prefetcher.submit(claim_batch)
        while batch := next_batch.result():
            next_batch = prefetcher.submit(claim_batch)
            gradients = self._train_step.compute(batch.pulled)
            step = batch.pulled.step
            if self._call("commit", step=step, seen=batch.updates_seen).get("granted"):
                with self._clock("update"):
                    self._backend.push(gradients.updates)
                # A copy of the seconds, as the prefetcher adds to them meanwhile.
                self._call("pushed", step=step, stats=gradients.stats, seconds=dict(self._clock.seconds))

    def _claim_batch(self, loader: SampledLoader) -> _ClaimedBatch | None:
        """Ask for a step, and read and pull its batch. Return None when the task is over."""
        claim = self._call("claim")
        if claim.get("over"):
            return None
        with self._clock("read"):
            examples = loader.examples_at(claim["step"] - self._task.segment_start_step)
        assert examples is not None
        with parallel.limit(1):
            pulled = self._train_step.pull(examples, claim["step"], self._task.nominal_batch_size)
        return _ClaimedBatch(pulled, updates_seen=claim["seen"])


def _name_example(number: int) -> str:
    return f"Row {number + 1:,} of the data"
