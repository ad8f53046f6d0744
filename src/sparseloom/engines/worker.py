"""A worker: it reads its rows, pulls, computes and pushes, and keeps no state that a checkpoint would need."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import metadata
from itertools import count
from typing import Any

from pydantic import BaseModel

from sparseloom.config.job import Job
from sparseloom.config.resolved import ModelConfig, StepConfig
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.loader import SampledLoader
from sparseloom.data.sampler import Sampler
from sparseloom.data.schema import Schema
from sparseloom.data.spill import SpillFile
from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.process import CoordinatorClient
from sparseloom.errors import InputError
from sparseloom.fs.files import locate
from sparseloom.kernels import parallel
from sparseloom.models import catalog
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.repro import environment
from sparseloom.runtime import factory
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.training.step import PulledBatch, SliceStats, TrainStep

Ask = Callable[..., dict[str, Any]]

_FOR_EVER = 1e9  # It is the driver that notices a lost worker.


class Task(BaseModel):
    job: Job
    encoding: Schema
    order: Sampler
    recipe: list[dict[str, Any]]
    folder: str
    shards: list[str]
    workers: int
    full_size: int
    first_step: int
    origin: int
    """The store's step that has the order's first batch."""


def slices_of(worker: int, workers: int, slices: int) -> range:
    """Consecutive ones, so that a worker reads few blocks and can add up whole subtrees before sending."""
    return range(slices * worker // workers, slices * (worker + 1) // workers)


def work(ticket: LaunchSpec, line: CoordinatorClient) -> None:
    versions = {"torch": metadata.version("torch"), **environment.describe()}  # The task says whether to load it.
    given = line.call("task", done=0, environment=versions)
    task = Task.model_validate(given["task"])
    if not locate(task.folder).is_dir():
        raise InputError(f"{ticket.name} can't see {task.folder}. All machines must share --out and the data.")
    backend = ShardedBackend(Cluster(StaticDiscovery(task.shards), ticket.secret.client, None, ticket.timeout), None)

    def new_learner(task: Task) -> TrainStep:
        model = factory.on_device(ModelConfig.of(task.job, task.encoding), catalog.find(task.job.model), ticket.number)
        return TrainStep(StepConfig.of(task.job, task.encoding), model, backend)

    learner = new_learner(task)
    while True:
        ask = partial(line.call, task=given["number"])
        try:
            _work_on(task, ask, learner, backend, ticket.number)
        except Exception:
            if not ask("watch").get("over"):  # A slow async worker may find a finished day's files gone.
                raise
        before = given["task"]
        given = line.call("task", done=given["number"])
        task = Task.model_validate(given["task"])
        if any(given["task"][key] != before[key] for key in ("job", "encoding")):  # A daily run may settle these late.
            learner = new_learner(task)


def _work_on(task: Task, ask: Ask, learner: TrainStep, backend: ShardedBackend, number: int) -> None:
    shelf = IndexedDataset.reopen(task.recipe, SpillFile(locate(task.folder), print, shared=True))
    own = slices_of(number, task.workers, task.order.slices) if task.job.mode == "sync" else None
    feed = SampledLoader(lambda row: f"Row {row + 1:,} of the data", shelf, task.encoding, task.order, own)
    if own is None:
        _run_async(task, ask, feed, learner, backend)
    else:
        with closing(feed.iter_steps(task.first_step - task.origin)) as batches:
            _run_sync(task, ask, batches, learner, backend, number, own)


def _run_sync(
    task: Task,
    ask: Ask,
    batches: Iterator[Examples | None],
    learner: TrainStep,
    backend: ShardedBackend,
    number: int,
    own: range,
) -> None:
    """Sync mode: this worker's slices of every batch."""
    reports: list[SliceStats] | None = None
    for step in count(task.first_step):
        if ask("turn", step=step, reports=reports, first=own.start, seconds=learner.clock.seconds).get("over"):
            return
        with learner.clock("read"):
            examples = next(batches)
        slices = -(-task.order.batch_size_at(step - task.origin) // task.order.slice_size)
        leaves: list[tuple[int, SparseGradients]] = []
        reports = []
        if examples is not None:
            fetched = learner.pull(examples, step, task.full_size, own.start, ends_batch=own.stop >= slices)
            leaves, reports = learner.compute(fetched)
        with learner.clock("wait and update"):
            backend.push_part(leaves, number, task.workers, _FOR_EVER)


def _run_async(task: Task, ask: Ask, feed: SampledLoader, learner: TrainStep, backend: ShardedBackend) -> None:
    """Async mode: whole batches as the driver hands them out, the next being pulled while this one is computed."""

    def fetch() -> tuple[dict[str, Any], PulledBatch] | None:
        if (claim := ask("claim")).get("over"):
            return None
        with learner.clock("read"):
            examples = feed.examples_at(claim["step"] - task.origin)
        assert examples is not None
        with parallel.limit(1):
            return claim, learner.pull(examples, claim["step"], task.full_size)

    helper = ThreadPoolExecutor(1)
    ahead = helper.submit(fetch)
    while found := ahead.result():
        (claim, fetched), ahead = found, helper.submit(fetch)
        leaves, reports = learner.compute(fetched)
        if ask("commit", **claim).get("granted"):
            with learner.clock("update"):
                backend.push([update for _, update in leaves])
            ask("pushed", step=claim["step"], reports=reports, seconds=dict(learner.clock.seconds))
