"""A distributed run: start the processes, train with them, and after a loss start them all again."""

import importlib.util
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.engines.base import Engine, LaunchSpec
from sparseloom.engines.coordinator import Coordinator, ProcessLostError
from sparseloom.engines.local import Local
from sparseloom.engines.scheduler import AsyncSchedule, Schedule
from sparseloom.engines.worker import Task, slices_of
from sparseloom.errors import InputError, JobError, ShardError, missing_extra, writing
from sparseloom.fs import files
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.server import Server
from sparseloom.repro import environment
from sparseloom.store.store import store_over
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.plan import Plan
from sparseloom.training.runner import StepResult
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.setup import plan
from sparseloom.training.state import RunState
from sparseloom.training.step import SliceStats, totals_of


def train(command: TrainCommand, callbacks: Callbacks) -> RunState:
    job, own, data, valid, folder = command.flags, command.model_fn, command.data, command.valid, command.folder
    if own is not None:
        _check_importable(job.model, own)
    engine = _open_engine(job.engine)
    with ExitStack() as stack:
        if job.engine != "local":
            stack.enter_context(folder.locked())
            clear = partial(files.remove_tree, folder.scratch)
            clear()
            stack.callback(clear)
            with writing(f"a temporary copy of the data to {folder.path}"):
                data = folder.scratch / "data" if engine.write_frame(data, folder.scratch / "data") else data
                valid = folder.scratch / "valid" if engine.write_frame(valid, folder.scratch / "valid") else valid
        planned = stack.enter_context(plan(replace(command, data=data, valid=valid), callbacks))
        restarts = 0
        while True:
            try:
                return _attempt(planned, engine)
            except ProcessLostError as loss:
                if restarts == job.max_restarts:
                    raise JobError(
                        f"Gave up after {restarts} restart(s): {loss}. The last checkpoint is whole, and the same "
                        "command resumes."
                    ) from None
                restarts += 1
                notices.note(f"{loss}. Restart {restarts} of {job.max_restarts}, from the last checkpoint.")


def _open_engine(name: str) -> Engine:
    if name != "local" and importlib.util.find_spec({"spark": "pyspark"}.get(name, name)) is None:
        raise missing_extra(f"--engine {name}", name)
    if name == "ray":
        from sparseloom.engines.ray import Ray

        return Ray()
    if name == "spark":
        from sparseloom.engines.spark import Spark

        return Spark()
    return Local()


def _check_importable(name: str, own: ModelFn) -> None:
    """Code is never sent to a worker, only its name."""
    try:
        found = not name.startswith("__main__:") and catalog.find(name) is own
    except InputError:
        found = False
    if not found:
        raise InputError(f"Workers can't import the model {name}. Define it at the top level of a module of its own.")


def _layout(job: Job, slices: int) -> str:
    workers = job.workers or 1
    text = f"{'layout':12}{workers} worker(s) and {job.shards or 1} shard(s), {job.engine}, {job.mode}"
    if job.mode == "sync":
        text += "; slices a worker: " + ", ".join(str(len(slices_of(n, workers, slices))) for n in range(workers))
    return text


def _attempt(planned: Plan, engine: Engine) -> RunState:
    job = planned.start.job
    with _supervised(job, engine, planned.folder) as (control, secret):
        try:
            cluster = Cluster(_Shards(control), secret.client, job.seed, job.timeout)
            with closing(store_over(ShardedBackend(cluster, None))) as store:
                return planned.train(store, partial(DistributedRunner, planned, control))
        except ShardError as error:
            control.fail(ProcessLostError(str(error).rstrip(".")))
            raise control.failure or error from None


@contextmanager
def _supervised(job: Job, engine: Engine, folder: CheckpointDirectory) -> Iterator[tuple[Coordinator, JobSecret]]:
    """The job's processes. They are all stopped at the first failure, which also ends any call that waits on one."""
    counts = {"shard": job.shards or 1, "worker": job.workers or 1}
    places: list[Any] = [(role, n) for role, count in counts.items() for n in range(count)]
    secret, control = JobSecret.make(engine.tls), Coordinator([f"{role} {n}" for role, n in places], job.timeout)
    with ExitStack() as stack:
        server = Server(control.answer, Address(engine.host, 0), secret.server)
        stack.callback(server.stop)
        ticket = partial(
            LaunchSpec,
            control=str(server.address),
            secret=secret,
            timeout=job.timeout,
            threads=job.threads,
            gpu=job.device == "cuda",
            roots=[str((folder.path / "checkpoints").resolve())],
        )
        processes = engine.start([ticket(role, n) for role, n in places])
        over = threading.Event()

        def watch() -> None:
            try:
                while control.failure is None and not over.wait(0.1):
                    control.check_pulses()
                    if how := processes.ended():
                        control.fail(ProcessLostError(how))
            finally:
                control.fail(ProcessLostError("the job is over"))
                processes.stop()

        watchdog = threading.Thread(target=watch, daemon=True)
        watchdog.start()
        stack.callback(watchdog.join)
        stack.callback(over.set)
        yield control, secret


class _Shards(StaticDiscovery):
    """Those of one attempt. Once it has failed, a call to them is not tried again."""

    def __init__(self, control: Coordinator) -> None:
        super().__init__([str(address) for address in control.shards()])
        self._control = control

    def addresses(self) -> list[Address]:
        return self._control.shards()


class DistributedRunner:
    """See `Steps`."""

    def __init__(self, planned: Plan, control: Coordinator, segment: TrainingSegment, first: int, origin: int) -> None:
        assert segment.sampler is not None
        assert segment.dataset is not None
        job, workers = planned.start.job, planned.start.job.workers or 1
        self._plan, self._order, self._control, self._step = planned, segment.sampler, control, first
        self._origin, self._full_size = origin, segment.nominal_batch_size
        if not control.tasks:
            planned.callbacks.on_message(_layout(job, segment.sampler.slices))
            if job.mode == "sync" and (idle := workers - segment.sampler.slices) > 0:
                notices.warn(f"{idle} worker(s) will be idle. Raise --batch-size or lower --slice-size.")
        self._lookahead = 4 if job.mode == "sync" else 8 * workers
        task = Task(
            job=job,
            encoding=planned.start.encoding,
            order=segment.sampler,
            recipe=list(segment.dataset.descriptor),
            folder=str(planned.folder.path.absolute()),
            shards=[str(address) for address in control.shards()],
            workers=workers,
            full_size=segment.nominal_batch_size,
            first_step=first,
            origin=origin,
        )
        staleness = 4 * workers if job.staleness is None else job.staleness
        schedule = Schedule(first, workers) if job.mode == "sync" else AsyncSchedule(first, staleness)
        control.hand_out(task.model_dump(mode="json"), schedule)

    def close(self) -> None:
        """The workers wait for the next segment, or end with the job."""

    def take(self, next_sync_step: int) -> StepResult:
        step, self._step = self._step, self._step + 1
        reports, settled = self._control.finish(step, min(next_sync_step, step + self._lookahead))
        for name in list(self._control.environments):
            if changes := environment.changes(self._control.environments.pop(name)):
                notices.warn(f"From {name} to here, {', '.join(changes)}. The bits may depend on the layout.")
        labels = len(self._plan.start.encoding.labels)
        rows, loss = totals_of([SliceStats(*each) for each in reports], self._full_size, labels)
        return StepResult(rows, loss, (self._step - self._origin) % self._order.steps_per_epoch == 0, settled)

    def seconds(self) -> Mapping[str, float]:
        clocks = list(self._control.clocks.values())
        return {
            phase: sum(each.get(phase, 0) for each in clocks) / len(clocks)
            for phase in max(clocks, key=len, default={})
        }
