"""A distributed run: start the processes, train with them, and after a loss start them all again."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import tenacity

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.command import TrainCommand
from sparseloom.engines.base import Engine, LaunchSpec, Processes, ProcessRole, process_name
from sparseloom.engines.coordinator import Coordinator, ProcessLostError
from sparseloom.engines.layout import LayoutConfig
from sparseloom.engines.local import LocalEngine
from sparseloom.engines.runner import DistributedRunner
from sparseloom.errors import InputError, JobError, ShardError, missing_extra, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.server import Server
from sparseloom.store.store import store_over
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.plan import Plan
from sparseloom.training.setup import plan
from sparseloom.training.state import RunState

_WATCH_SECONDS = 0.1


def train(command: TrainCommand, callbacks: Callbacks) -> RunState:
    """Carry out a `train` command on workers and shards, and return the run's state at its end."""
    job = command.flags
    if command.model_fn is not None:
        _check_importable(job.model, command.model_fn)
    engine = _open_engine(job.engine)
    with ExitStack() as stack:
        if job.engine != "local":
            stack.enter_context(command.folder.locked())
            command = stack.enter_context(_with_frames_as_files(command, engine))
        planned = stack.enter_context(plan(command, callbacks))
        return _train_with_restarts(planned, engine, job.max_restarts)


def _check_importable(name: str, model_fn: ModelFn) -> None:
    """Refuse a model that a worker couldn't find. Code is never sent to a worker, only its name."""
    try:
        is_importable = not name.startswith("__main__:") and catalog.find(name) is model_fn
    except InputError:
        is_importable = False
    if not is_importable:
        raise InputError(f"Workers can't import the model {name}. Define it at the top level of a module of its own.")


def _open_engine(name: str) -> Engine:
    if name == "ray":
        _require_package("ray", engine=name)
        from sparseloom.engines.ray import RayEngine

        return RayEngine()
    if name == "spark":
        _require_package("pyspark", engine=name)
        from sparseloom.engines.spark import SparkEngine

        return SparkEngine()
    return LocalEngine()


def _require_package(package: str, engine: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise missing_extra(f"--engine {engine}", engine)


@contextmanager
def _with_frames_as_files(command: TrainCommand, engine: Engine) -> Iterator[TrainCommand]:
    """Yield the command with any of the engine's own frames replaced by temporary files, which workers can read."""
    scratch = command.folder.scratch

    def as_files(data: Any, folder: Location) -> Any:
        return folder if engine.write_frame(data, folder) else data

    files.remove_tree(scratch)
    try:
        with writing(f"a temporary copy of the data to {command.folder.path}"):
            data = as_files(command.data, scratch / "data")
            valid = as_files(command.valid, scratch / "valid")
        yield replace(command, data=data, valid=valid)
    finally:
        files.remove_tree(scratch)


def _train_with_restarts(planned: Plan, engine: Engine, max_restarts: int) -> RunState:
    def note_restart(state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        loss = state.outcome.exception()
        notices.note(f"{loss}. Restart {state.attempt_number} of {max_restarts}, from the last checkpoint.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ProcessLostError),
        stop=tenacity.stop_after_attempt(max_restarts + 1),
        before_sleep=note_restart,
        reraise=True,
    )
    try:
        return retrying(_attempt, planned, engine)
    except ProcessLostError as loss:
        raise JobError(
            f"Gave up after {max_restarts} restart(s): {loss}. The last checkpoint is whole, and the same command "
            "resumes."
        ) from None


def _attempt(planned: Plan, engine: Engine) -> RunState:
    """Start new processes, and train with them from the last checkpoint to the end, or until one is lost."""
    job = planned.start.job
    layout = LayoutConfig.of(job)
    secret = JobSecret.make(engine.tls)
    with _supervised_processes(layout, engine, secret, planned.folder) as coordinator:
        try:
            cluster = Cluster(_RegisteredShards(coordinator), secret.client, seed=job.seed, timeout=layout.timeout)
            with closing(store_over(ShardedBackend(cluster))) as store:
                return planned.train(store, partial(DistributedRunner, planned, layout, coordinator))
        except ShardError as error:
            coordinator.fail(ProcessLostError(str(error).rstrip(".")))
            first_cause = coordinator.failure or error
            raise first_cause from None


@contextmanager
def _supervised_processes(
    layout: LayoutConfig, engine: Engine, secret: JobSecret, folder: CheckpointDirectory
) -> Iterator[Coordinator]:
    """Run the job's processes during the block, and yield their coordinator.

    They are all stopped at the first failure, which also ends any call that waits on one.
    """
    members: list[tuple[ProcessRole, int]] = []
    members += [("shard", number) for number in range(layout.num_shards)]
    members += [("worker", number) for number in range(layout.num_workers)]
    coordinator = Coordinator([process_name(role, number) for role, number in members], layout.timeout)

    with ExitStack() as stack:
        server = Server(coordinator.answer, Address(engine.host, 0), secret.server)
        stack.callback(server.stop)
        launch_spec = partial(
            LaunchSpec,
            coordinator=str(server.address),
            secret=secret,
            timeout=layout.timeout,
            threads=layout.threads,
            gpu=layout.gpu,
            roots=[str((folder.path / "checkpoints").resolve())],
        )
        processes = engine.start([launch_spec(role=role, number=number) for role, number in members])

        job_over = threading.Event()
        watchdog = threading.Thread(target=_watch, args=(coordinator, processes, job_over), daemon=True)
        watchdog.start()
        stack.callback(watchdog.join)
        stack.callback(job_over.set)
        yield coordinator


def _watch(coordinator: Coordinator, processes: Processes, job_over: threading.Event) -> None:
    """Look for a lost process until there is a failure or the job is over, and then stop all the processes."""
    try:
        while coordinator.failure is None and not job_over.wait(_WATCH_SECONDS):
            coordinator.check_heartbeats()
            how = processes.ended()
            if how:
                coordinator.fail(ProcessLostError(how))
    finally:
        coordinator.fail(ProcessLostError("the job is over"))
        processes.stop()


class _RegisteredShards(StaticDiscovery):
    """The `Discovery` of one attempt's shards. It raises once the attempt has failed, so no call is tried again."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__([str(address) for address in coordinator.shard_addresses()])
        self._coordinator = coordinator

    def addresses(self) -> list[Address]:
        return self._coordinator.shard_addresses()
