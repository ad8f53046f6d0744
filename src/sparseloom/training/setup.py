"""Setting a run up: lock its folder, take the threads and the device, and have its plan made."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.data import spread
from sparseloom.kernels import parallel
from sparseloom.runtime import factory
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily.planner import DailyPlanner
from sparseloom.training.plan import Plan
from sparseloom.training.planner import EpochPlanner
from sparseloom.training.request import request_of


@contextmanager
def plan(command: TrainCommand, callbacks: Callbacks) -> Iterator[Plan]:
    """Yield the plan for a command. The folder's lock, and any copy of the data, last until the block ends."""
    with ExitStack() as stack:
        # A new run takes the lock later, so that a mistake in its command leaves no folder behind.
        if command.folder.head().latest is not None:
            stack.enter_context(command.folder.locked())
        stack.enter_context(closing(callbacks))

        request = request_of(command)
        stack.enter_context(ready_for(request.job))
        if request.job.days:
            yield DailyPlanner(request, callbacks, stack).plan()
        else:
            yield EpochPlanner(request, callbacks, stack).plan()


@contextmanager
def ready_for(job: Job) -> Iterator[None]:
    """Give this process the threads and the device that a job asks for, until the block ends."""
    if job.device == "cuda" and job.engine == "local":
        from sparseloom.runtime.devices import require_gpu

        require_gpu()
    with ExitStack() as stack:
        if not job.distributed:  # It may have been started by a callback of a run that is.
            stack.enter_context(spread.on(None))
        stack.enter_context(parallel.limit(job.threads))
        stack.enter_context(factory.in_use(job.model, job.device))
        yield
