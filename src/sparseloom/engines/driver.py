"""A distributed run: start the processes, and train with them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sparseloom.config.command import TrainCommand
from sparseloom.data import pipes, spread
from sparseloom.data.formats.dataframe import FrameReader, is_frame
from sparseloom.data.frame_copy import FrameCopy
from sparseloom.data.spill import Spill
from sparseloom.engines.base import Engine
from sparseloom.engines.catalog import open_engine
from sparseloom.engines.layout import LayoutConfig
from sparseloom.engines.pool import WorkerPool
from sparseloom.engines.runner import DistributedRunner, ProgressWatcher
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.models import catalog
from sparseloom.models.catalog import ModelFn
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.plan import Plan
from sparseloom.training.request import request_of
from sparseloom.training.setup import plan
from sparseloom.training.state import RunState


def train(command: TrainCommand, callbacks: Callbacks) -> RunState:
    """Carry out a `train` command on workers and shards, and return the run's state at its end."""
    return as_the_driver(command, partial(_drive, command, callbacks))


def as_the_driver(command: TrainCommand, drive: Callable[[], RunState]) -> RunState:
    """Return the state that `drive` leaves the run in. Of a launcher's ranks, the first calls it and the rest serve."""
    if command.flags.engine != "launcher":
        return drive()
    from sparseloom.engines.launcher import FailedElsewhere, launch

    try:
        with launch(command.folder.path, command.flags.timeout) as is_rank_zero:
            if is_rank_zero:
                return drive()
    except FailedElsewhere as failure:
        raise failure.as_on_rank_zero() from None
    return RunState.of(command.folder.manifest("latest"), command.folder.path)


def _drive(command: TrainCommand, callbacks: Callbacks) -> RunState:
    with (
        with_processes(command) as (command, pool),
        plan(command, Callbacks([callbacks, ProgressWatcher(pool)])) as planned,
    ):
        return train_on(pool, planned)


def train_on(pool: WorkerPool, planned: Plan) -> RunState:
    """Carry out a plan on blank shards, and go back to its last checkpoint after each loss."""
    runners = partial(DistributedRunner, planned, pool)
    return pool.with_recovery(lambda store: planned.train(store, runners), seed=planned.start.job.seed)


@contextmanager
def with_processes(command: TrainCommand, trials: Location | None = None) -> Iterator[tuple[TrainCommand, WorkerPool]]:
    """Start a command's workers and shards, and yield them after the command as workers can read its data.

    For a search, `trials` is the folder under which its trials are saved.
    """
    job = command.flags
    if command.model_fn is not None:
        check_importable(job.model, command.model_fn)
    engine = open_engine(job.engine)
    roots = [str(folder.resolve()) for folder in (command.folder.path / "checkpoints", trials) if folder is not None]
    with ExitStack() as stack:
        if job.engine != "local" or any(
            is_frame(data) or pipes.pipes_in(data) for data in (command.data, command.valid)
        ):
            stack.enter_context(command.folder.locked())
            command = stack.enter_context(_with_frames_as_files(command, engine))
        layout = LayoutConfig.of(request_of(command, is_search=trials is not None).job)
        pool = WorkerPool(layout, engine, roots=roots, max_restarts=job.max_restarts)
        stack.enter_context(pool)
        stack.enter_context(spread.on(pool.workers))
        yield command, pool


def check_importable(name: str, model_fn: ModelFn) -> None:
    """Refuse a model that a worker couldn't find. Code is never sent to a worker, only its name."""
    try:
        is_importable = not name.startswith("__main__:") and catalog.find(name) is model_fn
    except InputError:
        is_importable = False
    if not is_importable:
        raise InputError(f"Workers can't import the model {name}. Define it at the top level of a module of its own.")


@contextmanager
def _with_frames_as_files(command: TrainCommand, engine: Engine) -> Iterator[TrainCommand]:
    """Yield the command with any frames and pipes replaced by temporary files, which workers can read."""
    scratch = command.folder.scratch
    files.remove_tree(scratch)
    try:
        data = readable_by_workers(command.data, engine, scratch / "data")
        valid = readable_by_workers(command.valid, engine, scratch / "valid")
        yield replace(command, data=data, valid=valid)
    finally:
        files.remove_tree(scratch)


def readable_by_workers(data: Any, engine: Engine, folder: Location) -> Any:
    """Return paths as they are. A pipe or a frame, even the engine's own, is first written to a new folder."""
    if pipes.pipes_in(data):
        return pipes.as_files(data, folder)
    with writing(f"a temporary copy of the data to {folder}"):
        if engine.write_frame(data, folder):
            return folder
    if is_frame(data):
        return FrameCopy(FrameReader(data), Spill(folder, shared=True))
    return data
