"""How the driver's trainer has workers take its steps."""

import base64
import time
from collections.abc import Callable, Mapping

from sparseloom import notices
from sparseloom.config.job import Job
from sparseloom.data import packing
from sparseloom.data.sampler import Sampler
from sparseloom.engines.base import process_name
from sparseloom.engines.lanes import Lanes
from sparseloom.engines.layout import LayoutConfig
from sparseloom.engines.pool import WorkerPool
from sparseloom.engines.scheduler import AsyncSchedule, Schedule
from sparseloom.engines.steps import SegmentOrder
from sparseloom.repro import environment
from sparseloom.training.callbacks import Callback, CheckpointEvent, StepEvent
from sparseloom.training.plan import Plan
from sparseloom.training.runner import StepResult
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.step import SliceStats, totals_of

_SYNC_STEPS_AHEAD = 5
_SECONDS_AHEAD = 0.3
"""Where steps are quick, the workers may run ahead by this long, so that they needn't report each one."""
_ASYNC_STEPS_AHEAD_PER_WORKER = 8


class DistributedRunner:
    """A `StepRunner` that hands a segment to the workers, and then follows their steps.

    The workers run a few steps ahead of the trainer, but never past its next sync step.
    """

    def __init__(
        self,
        plan: Plan,
        pool: WorkerPool,
        job: Job,
        segment: TrainingSegment,
        first_step: int,
        segment_start_step: int,
    ) -> None:
        assert segment.sampler is not None
        assert segment.dataset is not None
        layout = pool.layout
        coordinator = pool.coordinator
        self._coordinator = coordinator
        self._step = first_step
        self._first_step = first_step
        self._first_step_ended_at = 0.0
        self._segment_start_step = segment_start_step
        self._steps_per_epoch = segment.sampler.steps_per_epoch
        self._nominal_batch_size = segment.nominal_batch_size
        self._num_labels = len(plan.start.encoding.labels)
        if not coordinator.has_trained:
            _announce(plan, layout, segment.sampler.slices)

        if layout.mode == "sync":
            schedule = Schedule(first_step, layout.num_workers)
            self._fewest_steps_ahead = _SYNC_STEPS_AHEAD
        else:
            schedule = AsyncSchedule(
                first_step,
                layout.staleness,
                _ownership(segment.sampler, layout, segment_start_step),
                untrained_at=0 if job.days else segment_start_step,
            )
            self._fewest_steps_ahead = _ASYNC_STEPS_AHEAD_PER_WORKER * layout.num_workers

        order = SegmentOrder(
            job=job,
            data_schema=segment.schema.with_histories([]),
            sampler=segment.sampler,
            dataset=base64.b64encode(packing.pack(segment.dataset)),
            histories=base64.b64encode(packing.pack(segment.schema.histories)),
            item_counts=segment.item_counts,
            folder=str(plan.folder.path.absolute()),
            num_workers=layout.num_workers,
            nominal_batch_size=segment.nominal_batch_size,
            first_step=first_step,
            segment_start_step=segment_start_step,
        )
        coordinator.hand_out(order.model_dump(mode="json"), schedule)

    def take(self, next_sync_step: int) -> StepResult:
        step = self._step
        self._step += 1
        finished = self._coordinator.wait_for_step(step, limit=min(next_sync_step, step + self._steps_ahead(step)))
        if step == self._first_step:
            self._first_step_ended_at = time.monotonic()
        self._warn_of_other_environments()

        stats = [SliceStats(*fields) for fields in finished.stats]
        totals = totals_of(stats, self._nominal_batch_size, self._num_labels)
        ends_epoch = (self._step - self._segment_start_step) % self._steps_per_epoch == 0
        return StepResult(
            totals.examples, totals.loss, ends_epoch, finished.is_last_allowed, self._coordinator.phase_seconds
        )

    def _steps_ahead(self, step: int) -> int:
        steps_timed = max(step - self._first_step - 1, 0)
        seconds = max(time.monotonic() - self._first_step_ended_at, _SECONDS_AHEAD)
        return max(self._fewest_steps_ahead, int(_SECONDS_AHEAD * steps_timed / seconds))

    def _warn_of_other_environments(self) -> None:
        environments = self._coordinator.environments
        for worker in list(environments):
            changes = environment.changes(environments.pop(worker))
            if changes:
                notices.warn(f"From {worker} to here, {', '.join(changes)}. The bits may depend on the layout.")

    def seconds(self) -> Mapping[str, float]:
        by_worker = list(self._coordinator.phase_seconds.values())
        phases = max(by_worker, key=len, default={})  # An idle worker has fewer.
        return {phase: sum(seconds.get(phase, 0) for seconds in by_worker) / len(by_worker) for phase in phases}

    def close(self) -> None:
        """Do nothing: the workers wait for the next segment, or end with the job."""


class ProgressWatcher(Callback):
    """Tells the pool of a run's progress, so that losses which are far apart don't add up to its end."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def on_step(self, event: StepEvent) -> None:
        self._pool.note_step(event.step)

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        self._pool.note_progress()


def _ownership(sampler: Sampler, layout: LayoutConfig, segment_start_step: int) -> Callable[[str, int], bool]:
    """Return what says whether a step lies in an async worker's lane."""
    lanes = Lanes(sampler, layout.num_workers)
    lane_of = {process_name("worker", number): lanes.of_worker(number) for number in range(layout.num_workers)}
    return lambda worker, step: lane_of[worker] == lanes.of_step(step - segment_start_step)


def _announce(plan: Plan, layout: LayoutConfig, num_slices: int) -> None:
    plan.callbacks.on_message(layout.describe(num_slices))
    num_idle = layout.num_workers - num_slices
    if layout.mode == "sync" and num_idle > 0:
        notices.warn(f"{num_idle} worker(s) will be idle. Raise --batch-size or lower --slice-size.")
