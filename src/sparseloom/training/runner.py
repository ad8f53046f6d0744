"""Who takes the trainer's steps: this process, or workers (`engines.runner.DistributedRunner`)."""

from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import chain, count
from types import MappingProxyType
from typing import NamedTuple, Protocol

import pyarrow as pa

from sparseloom.data.examples import Examples
from sparseloom.data.loader import Batch
from sparseloom.kernels import memory, parallel
from sparseloom.training.clock import SecondsByWorker
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.step import StepPlan, TrainStep

_MOST_STEPS_AHEAD = 4
_MOST_TWO_TOWER_STEPS_AHEAD = 2  # Its plans are twice as large, and its steps long.
_IDS_AHEAD = 1 << 21  # A plan takes some 60 bytes an id.


class StepResult(NamedTuple):
    """What the trainer hears of a step."""

    examples: int
    loss: float
    ends_epoch: bool
    store_is_current: bool
    """Whether the store holds this step's state and will until the next is asked for. Workers run ahead."""
    by_worker: SecondsByWorker = MappingProxyType({})


class StepRunner(Protocol):
    """Takes the steps of one segment, in order."""

    def take(self, next_sync_step: int) -> StepResult:
        """Take the next step. None beyond `next_sync_step` may be begun, so the store is current after that one."""

    def seconds(self) -> Mapping[str, float]:
        """Return how long each phase of the steps has taken so far, on average over the workers."""

    def close(self) -> None:
        """Stop reading ahead."""


RunnerFactory = Callable[[TrainingSegment, int, int], StepRunner]
"""Makes a runner from a segment, the store's step now, and the step that has the segment's first batch."""


class LocalRunner:
    """A `StepRunner` that takes each step in this process, when it is asked for. Another thread plans the next ones."""

    def __init__(
        self, train_step: TrainStep, segment: TrainingSegment, first_step: int, segment_start_step: int
    ) -> None:
        train_step.item_counts = segment.item_counts
        self._train_step = train_step
        self._batches = segment.loader.batches(first_step - segment_start_step)
        self._pace = parallel.Pace()
        self._plans = _plan_epochs(train_step, self._batches, first_step, segment.nominal_batch_size, self._pace)

    def take(self, next_sync_step: int) -> StepResult:
        with self._train_step.clock("read and plan"):
            plan, ends_epoch = next(self._plans)
        # A push often leaves a core idle, while one thread waits for a table's new pages or rebuilds its index.
        totals = self._train_step.run(plan, before_push=self._pace.release)
        return StepResult(totals.examples, totals.loss, ends_epoch, store_is_current=True)

    def seconds(self) -> Mapping[str, float]:
        return self._train_step.clock.seconds

    def close(self) -> None:
        self._plans.close()
        self._batches.close()


def _plan_epochs(
    train_step: TrainStep, batches: Iterator[Batch], first_step: int, nominal_batch_size: int, pace: parallel.Pace
) -> Generator[tuple[StepPlan, bool], None, None]:
    """Yield each batch's plan, and whether it ends an epoch. No epoch is read before it is asked for."""
    steps = count(first_step)

    def plan_epoch(first_batch: Batch) -> Generator[tuple[StepPlan, bool], None, None]:
        for batch in chain([first_batch], batches):
            yield train_step.plan(batch.examples, next(steps), nominal_batch_size), batch.ends_epoch
            if batch.ends_epoch:
                return

    most_steps_ahead = _MOST_STEPS_AHEAD if train_step.item_counts is None else _MOST_TWO_TOWER_STEPS_AHEAD
    _release_unused_memory()  # The survey's, before the first window is read.
    for epoch, first_batch in enumerate(batches):
        if epoch == 0:
            _release_unused_memory()  # The readers', before the tables grow.
        plans = plan_epoch(first_batch)
        if train_step.plans_ahead:
            plans = parallel.prefetch(plans, _steps_ahead(first_batch.examples, most_steps_ahead), pace)
        yield from plans


def _release_unused_memory() -> None:
    """Let what comes next have the pages that the allocators keep for reuse."""
    memory.release_unused()
    pa.default_memory_pool().release_unused()


def _steps_ahead(examples: Examples, most: int) -> int:
    """Return how many steps of this size to plan ahead. Several plans of long lists would take gigabytes."""
    room_for_ids = examples.ids.size + len(examples.bag_ids)
    return min(_IDS_AHEAD // (room_for_ids + 1) + 1, most)
