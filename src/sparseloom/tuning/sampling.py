"""Which point to try next. That follows from the seed and the finished trials alone.

Nothing of Optuna's is stored. Each choice gets a new study in memory, with the finished trials added to it, so a search
that is resumed chooses as an unbroken one does.
"""

import math
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sparseloom.repro import seeds
from sparseloom.training.trials import Point, Trial
from sparseloom.tuning.opening import leader, next_opening_point
from sparseloom.tuning.quiet import quietly
from sparseloom.tuning.space import Region, Space

_DRAWS_BY_TPE = 5
_DRAWS = 30
"""If this many draws give only what has been tried, the space counts as exhausted."""
_TRIALS_PER_WIDENING = 20


def next_point(space: Space, trials: Sequence[Trial], seed: int) -> Point | None:
    """Return the next move of the opening, then the choice of Optuna's TPE, or None if all has been tried.

    With few trials to go by, TPE's choices are nearly random. So it is kept near the best point, in a region that
    widens as the search goes on. If it only finds what has been tried, points are drawn at random from the whole space.
    """
    point = next_opening_point(space, trials)
    if point is not None:
        return point
    reach = 1 + len(trials) // _TRIALS_PER_WIDENING
    near = space.around(leader(space, trials), reach, _most_promising_models(space, trials)[:reach])
    tried = [trial.settings for trial in trials]
    for draw in range(_DRAWS):
        short_seed = int(seeds.stream(seed, "trial", len(trials), draw)) >> 32
        with quietly():
            if draw < _DRAWS_BY_TPE:
                sampler = optuna.samplers.TPESampler(seed=short_seed, n_startup_trials=1, multivariate=True)
                point = _draw(sampler, near, trials)
            else:
                point = _draw(optuna.samplers.RandomSampler(short_seed), space.whole, trials=[])
        if space.settings_of(point) not in tried:
            return point
    return None


def _most_promising_models(space: Space, trials: Sequence[Trial]) -> list[str]:
    """Return the leader's model, then those that are yet to be tried, and then the others by their best trials."""

    def lowest_cost(model: str) -> float:
        return min((_cost_of(trial) for trial in trials if trial.point.model == model), default=-math.inf)

    return list(dict.fromkeys([leader(space, trials).model, *sorted(space.whole.models, key=lowest_cost)]))


def _draw(sampler: optuna.samplers.BaseSampler, region: Region, trials: Sequence[Trial]) -> Point:
    """Return a sampler's choice within a region, once it has seen the trials that lie there."""
    distributions: dict[str, BaseDistribution] = {"model": CategoricalDistribution(region.models)}
    for name, (low, high) in region.bounds.items():
        if isinstance(low, int) and isinstance(high, int):
            distributions[name] = IntDistribution(low, high)
        else:
            distributions[name] = FloatDistribution(low, high, log=True)

    study = optuna.create_study(sampler=sampler)
    for trial in trials:
        if region.has(trial.point):
            params = {name: getattr(trial.point, name) for name in distributions}
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=distributions, value=_cost_of(trial))
            )
    return Point(**study.ask(distributions).params)


def _cost_of(trial: Trial) -> float:
    """Return the best that a trial reached, even if it was pruned. One that failed is the worst."""
    return math.inf if trial.cost is None else trial.cost
