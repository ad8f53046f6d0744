"""The driver's books of which steps workers may take and have taken. Steps count from 0, and callers hold a lock."""

import math
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_PATIENCE_SECONDS = 0.5
"""How long a worker waits for others before it reads their examples to take their steps."""
_IDLE_SHARE = 0.05
"""The share of its time for which it may wait without ever doing so."""


class _WorkersPart(NamedTuple):
    """What one worker has reported of a step."""

    first_slice: int
    stats: list[Any]


class Schedule:
    """The steps of sync mode, each of which is done when every worker has reported its slices."""

    def __init__(self, first_step: int, num_workers: int) -> None:
        self.limit = first_step
        """No step from this one on may be begun."""
        self.has_begun = False
        """Whether a step has been finished. The first may take long, as workers load and compile."""
        self._parts_per_step = num_workers
        self._parts: defaultdict[int, dict[str, _WorkersPart]] = defaultdict(dict)  # By step, and then by worker.

    def report(self, step: int, worker: str, first_slice: int, stats: list[Any]) -> None:
        """Note that a worker's slices of a step have been applied. `stats` has an item for each."""
        self._parts[step][worker] = _WorkersPart(first_slice, stats)

    def lets_begin(self, step: int) -> bool:
        """Return whether a worker that has come to this step has anything to do."""
        return step < self.limit

    def is_done(self, step: int) -> bool:
        return len(self._parts.get(step, ())) == self._parts_per_step

    def collect(self, step: int) -> Sequence[Any]:
        """Return the stats of a finished step's slices, in their order, and forget the step."""
        parts = sorted(self._parts.pop(step).values(), key=lambda part: part.first_slice)
        return [slice_stats for part in parts for slice_stats in part.stats]


class _OpenStep(NamedTuple):
    """A step that has been handed out and not yet let through."""

    workers: set[str]
    since: float


class _Idleness:
    """The time that a worker has lately gone without work while others' steps were to be had."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.is_idle = False
        self._counted_to: float | None = None

    def count_to(self, now: float) -> None:
        elapsed = 0.0 if self._counted_to is None else now - self._counted_to
        self.seconds = max(self.seconds + (elapsed if self.is_idle else -_IDLE_SHARE * elapsed), 0.0)
        self.is_idle = False
        self._counted_to = now


class AsyncSchedule(Schedule):
    """The steps of async mode, each of which is one worker's, and is applied exactly once.

    A worker asks before it pushes. If more than `staleness` updates have been let through since those that its pull is
    sure to have seen, the step goes back to be computed afresh.

    A worker keeps to its own steps, whose examples it has read. But a slow one holds up nobody for long: a worker that
    has often been idle takes others' steps too, and a step that is overdue goes to a second worker as well. Whoever
    asks first pushes it.

    Less staleness is allowed at first. The common ids of all columns push the output the same way, so while their steps
    are large a delay makes them swing. Adagrad's steps shrink as 1 / sqrt(t), and the allowance grows to match.

    Args:
        first_step: The store's step now.
        staleness: The most updates that a gradient may miss.
        is_own: Says whether a step is among a worker's own.
        clock: Gives the time in seconds.
        untrained_at: The step at which the model had its first weights. A refit has them again.
    """

    def __init__(
        self,
        first_step: int,
        staleness: int,
        is_own: Callable[[str, int], bool],
        clock: Callable[[], float] = time.monotonic,
        untrained_at: int = 0,
    ) -> None:
        super().__init__(first_step, num_workers=1)
        self._max_staleness = staleness
        self._steps_trained = first_step - untrained_at
        self._next_step = first_step
        self._is_own = is_own
        self._clock = clock
        self._unclaimed: list[int] = []  # The steps before the next that nobody is on, ascending.
        self._open_steps: dict[int, _OpenStep] = {}
        self._idleness: defaultdict[str, _Idleness] = defaultdict(_Idleness)
        self._num_granted = 0
        self._num_applied = 0

    @property
    def _allowed_staleness(self) -> int:
        steps = self._steps_trained + self._num_granted + len(self._open_steps)
        return min(self._max_staleness, math.isqrt(steps) // 6)

    def lets_begin(self, step: int) -> bool:
        return True  # It is in `claim` that an async worker waits.

    def claim(self, worker: str) -> dict[str, int] | None:
        """Give a worker a step to compute, with the number of updates that its pull will have `seen`, or else None."""
        step = self._choose_step(worker)
        if step is None:
            return None
        self._open_steps.setdefault(step, _OpenStep(set(), since=self._clock())).workers.add(worker)
        return {"step": step, "seen": self._num_applied}

    def _choose_step(self, worker: str) -> int | None:
        """Return a step that nobody is on, or else for an idle worker one that others are on."""
        now = self._clock()
        idleness = self._idleness[worker]
        idleness.count_to(now)
        self._unclaimed += range(self._next_step, self.limit)
        self._next_step = self.limit

        is_busy = any(worker in open_step.workers for open_step in self._open_steps.values())
        in_flight = len(self._open_steps) + self._num_granted - self._num_applied
        if self._unclaimed and in_flight <= self._allowed_staleness:
            step = next((step for step in self._unclaimed if self._is_own(worker, step)), None)
            if step is None and idleness.seconds >= _PATIENCE_SECONDS:
                step = self._unclaimed[0]
            if step is not None:
                self._unclaimed.remove(step)
                return step
            idleness.is_idle = not is_busy
        if is_busy:
            return None

        shareable = [
            (len(workers), step)
            for step, (workers, since) in self._open_steps.items()
            if self._is_own(worker, step) or now - since >= 2 * _PATIENCE_SECONDS * len(workers)
        ]
        return min(shareable)[1] if shareable else None

    def commit(self, worker: str, step: int, seen: int) -> bool:
        """Return whether a worker may push the step that it has computed."""
        if step not in self._open_steps:  # Another worker was first.
            return False
        if self._num_granted - seen > self._allowed_staleness:
            self._open_steps[step].workers.discard(worker)
            if not self._open_steps[step].workers:
                del self._open_steps[step]
                insort(self._unclaimed, step)
            return False
        del self._open_steps[step]
        self._num_granted += 1
        return True

    def report(self, step: int, worker: str, first_slice: int, stats: list[Any]) -> None:
        super().report(step, worker, first_slice, stats)
        self._num_applied += 1
