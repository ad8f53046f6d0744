"""What an increment needs beside the rows that are marked as changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.kernels.table.eviction import MOST_FADING

_MOST_AGEINGS = 1000


class ChangeLog:
    """Since the checkpoint `baseline`. Without one, nothing is kept and the next save must be a full one."""

    def __init__(self, baseline: str | None = None) -> None:
        self.baseline = baseline
        self.ageing: defaultdict[str, list[Ageing]] = defaultdict(list)
        self.removed: defaultdict[str, list[Ids]] = defaultdict(list)
        self._removed_count = 0

    @contextmanager
    def unsettled(self) -> Iterator[None]:
        """Around a change to rows and its record here. If an error parts the two, the baseline is given up."""
        baseline, self.baseline = self.baseline, None
        yield
        self.baseline = baseline

    def add_removed(self, name: str, ids: Ids) -> None:
        self.removed[name].append(ids)
        self._removed_count += len(ids)

    def add_fading(self, name: str, steps: int) -> None:
        """Record that a table's rows have faded. A small full table does so at every step, so these are added up."""
        ageings = self.ageing[name]
        if ageings and ageings[-1].fading:
            steps += ageings.pop().fading
        ageings.append(Ageing(0, 1.0, 1.0, fading=min(steps, MOST_FADING)))

    def bound(self, rows: int) -> None:
        """Give up once an increment would no longer be small, so that a store that isn't saved doesn't grow."""
        if self._removed_count > rows + 1000 or max(map(len, self.ageing.values()), default=0) > _MOST_AGEINGS:
            self.baseline = None
        if self.baseline is None:
            self.ageing.clear()
            self.removed.clear()
