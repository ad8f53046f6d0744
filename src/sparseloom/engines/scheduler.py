"""The driver's books of which steps workers may take and have taken. Steps count from 0, and callers hold a lock."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Reports = list[Any]


class Schedule:
    def __init__(self, first: int, workers: int) -> None:
        self.limit = first
        """No step from this one on may be begun."""
        self._workers, self.has_begun = workers, False
        self._reports: defaultdict[int, dict[str, tuple[int, Reports]]] = defaultdict(dict)

    def report(self, step: int, worker: str, first_slice: int, reports: Reports) -> None:
        self._reports[step][worker] = (first_slice, reports)

    def is_done(self, step: int) -> bool:
        return len(self._reports.get(step, ())) == self._workers

    def collect(self, step: int) -> Sequence[Any]:
        """The step's slices' reports, in order."""
        parts = sorted(self._reports.pop(step).values(), key=lambda part: part[0])
        return [report for _, reports in parts for report in reports]


class AsyncSchedule(Schedule):
    """Each step is one worker's, and is applied exactly once.

    A worker asks before it pushes. If more than `staleness` updates have been let through since those that its pull is
    sure to have seen, the step goes back to be computed afresh. An idle worker also takes over a step that another is
    still on, so a slow worker holds up nobody: whoever asks first pushes it.

    Less staleness is allowed at first. The common ids of all columns push the output the same way, so while their steps
    are large a delay makes them swing. Adagrad's steps shrink as 1 / sqrt(t), and the allowance grows to match.
    """

    def __init__(self, first: int, staleness: int) -> None:
        super().__init__(first, workers=1)
        self._staleness, self._next = staleness, first
        self._open: dict[int, set[str]] = {}  # The workers on each step that has been handed out and not let through.
        self._granted = self._applied = 0

    @property
    def _allowed(self) -> int:
        return min(self._staleness, math.isqrt(self._next) // 6)

    def claim(self, worker: str) -> dict[str, int] | None:
        step = next((step for step, workers in self._open.items() if not workers), None)
        in_flight = len(self._open) + self._granted - self._applied
        if step is None and self._next < self.limit and in_flight <= self._allowed:
            step, self._next = self._next, self._next + 1
        if step is None and not any(worker in workers for workers in self._open.values()):
            step = min(self._open, key=lambda each: (len(self._open[each]), each), default=None)
        if step is None:
            return None
        self._open.setdefault(step, set()).add(worker)
        return {"step": step, "seen": self._applied}

    def commit(self, worker: str, step: int, seen: int) -> bool:
        if step in self._open and self._granted - seen <= self._allowed:
            del self._open[step]
            self._granted += 1
            return True
        self._open.get(step, set()).discard(worker)
        return False

    def report(self, step: int, worker: str, first_slice: int, reports: Reports) -> None:
        super().report(step, worker, first_slice, reports)
        self._applied += 1
