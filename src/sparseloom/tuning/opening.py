"""A search's first trials. They change one thing at a time, beginning with what most often gains most.

A sampler that knows nothing needs dozens of trials to learn as much. Optuna's goes on from where the opening ends.
"""

from collections.abc import Iterator, Sequence

from sparseloom.training.trials import Point, Trial, best_of
from sparseloom.tuning.space import Space

_STEPS = {"lr_factor": 2.5, "l2_factor": 4.0, "dim_doublings": 1, "dense_lr_factor": 3.0}
"""In the order in which they are climbed. A factor is multiplied by its step, and a count has it added."""


def next_opening_point(space: Space, trials: Sequence[Trial]) -> Point | None:
    """Return the opening's next point after these finished trials, or None if it is over."""
    replayed: list[Trial] = []
    for point in _Opening(space, replayed).points():
        if space.settings_of(point) in [trial.settings for trial in replayed]:
            continue
        if len(replayed) == len(trials):
            return point
        replayed.append(trials[len(replayed)])
    return None


class _Opening:
    """The moves. Whoever takes a point from it adds that point's trial to `trials` before taking the next."""

    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space = space
        self._trials = trials

    @property
    def _best(self) -> Point:
        best = best_of(self._trials)
        return self._space.start if best is None else best.point

    def points(self) -> Iterator[Point]:
        space = self._space
        yield space.start
        num_crosses = len(space.crosses)
        for model in space.models:
            yield space.start.model_copy(update={"model": model, "crosses": num_crosses})
        yield self._best.model_copy(update={"crosses": num_crosses // 2})
        for name in _STEPS:
            if name in space.ranges:
                yield from self._climb(name)

    def _climb(self, name: str) -> Iterator[Point]:
        """Raise a setting for as long as that gains. If it doesn't at all, lower it likewise."""
        before = self._best
        yield from self._go_on(name, direction=1)
        if self._best == before:
            yield from self._go_on(name, direction=-1)

    def _go_on(self, name: str, direction: int) -> Iterator[Point]:
        low, high = self._space.ranges[name]
        step = _STEPS[name]
        while True:
            before = self._best
            value = getattr(before, name)
            moved = value + direction * step if isinstance(step, int) else value * step**direction
            yield before.model_copy(update={name: min(max(moved, low), high)})
            if self._best == before:
                return
