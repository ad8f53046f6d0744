"""A search's first trials. They change one thing at a time, beginning with what most often gains most.

A sampler that knows nothing needs dozens of trials to learn as much. Optuna's goes on from where the opening ends.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from sparseloom.training.trials import Point, Trial
from sparseloom.tuning.space import Space

_LINEAR = "lr"
_TRIFLE = 0.0015  # As a share of the cost.
_CLIMBED = ("lr_factor", "l2_factor", "dense_lr_factor", "dim_doublings")


def leader(space: Space, trials: Sequence[Trial]) -> Point:
    """Return the point that the search goes on from.

    That is never of the linear model while another has had a trial. It has little to gain, as it has only a rate.
    """
    scored = [trial for trial in trials if trial.cost is not None]
    return _clearly_best(space, [trial for trial in scored if trial.point.model != _LINEAR] or scored)


def _clearly_best(space: Space, trials: Sequence[Trial]) -> Point:
    """Return the point of the last trial to gain more than a trifle. Later ones are often dearer, and may be lucky."""
    best = space.start
    cost_to_beat = math.inf
    for trial in trials:
        if trial.cost is not None and trial.cost < cost_to_beat:
            best = trial.point
            cost_to_beat = trial.cost - _TRIFLE * abs(trial.cost)
    return best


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

    def points(self) -> Iterator[Point]:
        space = self._space
        yield space.start
        num_crosses = len(space.crosses)
        for model in space.first_models:
            yield Point(model=model, crosses=num_crosses)
        if self._best().model == _LINEAR and "lr_factor" in space.whole.bounds:
            yield from self._climb("lr_factor", self._best)

        yield self._leader().model_copy(update={"crosses": num_crosses // 2})
        for name in _CLIMBED:
            if name in space.whole.bounds:
                yield from self._climb(name, self._leader)

    def _leader(self) -> Point:
        return leader(self._space, self._trials)

    def _best(self) -> Point:
        return _clearly_best(self._space, self._trials)

    def _climb(self, name: str, best: Callable[[], Point]) -> Iterator[Point]:
        """Raise a setting for as long as that gains. If it doesn't at all, lower it likewise."""
        before = best()
        yield from self._go_on(name, best, steps=1)
        if best() == before:
            yield from self._go_on(name, best, steps=-1)

    def _go_on(self, name: str, best: Callable[[], Point], steps: int) -> Iterator[Point]:
        while True:
            before = best()
            yield before.model_copy(update={name: self._space.moved(before, name, steps)})
            if best() == before:
                return
