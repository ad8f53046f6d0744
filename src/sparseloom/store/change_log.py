"""What an incremental checkpoint needs beside the rows that are marked as changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.kernels.table.eviction import MAX_FADING

_MAX_AGEINGS = 1000
_MAX_REMOVED_BEYOND_ROWS = 1000


class ChangeLog:
    """How each table has aged, and which ids have left it, since the checkpoint `baseline`.

    Without a baseline, nothing is kept and the next save must be a full one.
    """

    def __init__(self, baseline: str | None = None) -> None:
        self.baseline = baseline
        self.ageing: defaultdict[str, list[Ageing]] = defaultdict(list)
        self.removed: defaultdict[str, list[Ids]] = defaultdict(list)
        self._num_removed = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Enclose a change to rows and its entry here. If an error parts the two, the baseline is given up."""
        baseline = self.baseline
        self.baseline = None
        yield
        self.baseline = baseline

    def add_removed(self, name: str, ids: Ids) -> None:
        self.removed[name].append(ids)
        self._num_removed += len(ids)

    def add_fading(self, name: str, steps: int) -> None:
        """Note that a table's rows have faded. A small full table does so at every step, so these are added up."""
        ageings = self.ageing[name]
        if ageings and ageings[-1].fading:
            steps += ageings.pop().fading
        ageings.append(Ageing(minutes=0, old=1.0, new=1.0, fading=min(steps, MAX_FADING)))

    def give_up_if_large(self, num_rows: int) -> None:
        """Drop the baseline once an increment wouldn't be small, so that a store that isn't saved doesn't grow."""
        too_many_removed = self._num_removed > num_rows + _MAX_REMOVED_BEYOND_ROWS
        too_many_ageings = any(len(ageings) > _MAX_AGEINGS for ageings in self.ageing.values())
        if too_many_removed or too_many_ageings:
            self.baseline = None
        if self.baseline is None:
            self.ageing.clear()
            self.removed.clear()
