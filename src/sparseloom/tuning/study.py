"""Which point to try next, and when to give a trial up. Both follow from the seed and the finished trials alone.

Nothing of Optuna's is stored. Each decision gets a new study in memory, with the finished trials added to it, so a
search that is resumed decides as an unbroken one does.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from sparseloom.repro import seeds
from sparseloom.training.callbacks import Callback
from sparseloom.training.state import RunState, Validation
from sparseloom.training.trials import Point, Trial
from sparseloom.tuning.opening import next_opening_point
from sparseloom.tuning.space import Space

_DRAWS = 30
"""If this many draws give only what has been tried, the space counts as exhausted."""
_DRAWS_BY_TPE = 5
_STALLED_VALIDATIONS = 2
_WARM_UP_VALIDATIONS = 6
_PERCENTILE = 50.0
_MOST_VALIDATIONS = 400


def next_point(space: Space, trials: Sequence[Trial], seed: int) -> Point | None:
    """Return the next move of the opening, then the choice of Optuna's TPE, or None if all has been tried."""
    point = next_opening_point(space, trials)
    if point is not None:
        return point
    distributions = _distributions(space)
    tried = [trial.settings for trial in trials]
    for draw in range(_DRAWS):
        with _quietly():
            study = optuna.create_study(sampler=_sampler(seed, len(trials), draw))
            study.add_trials(_for_sampling(trial, distributions) for trial in trials)
            point = space.start.model_copy(update=study.ask(distributions).params)
        if space.settings_of(point) not in tried:
            return point
    return None


def _sampler(seed: int, num_trials: int, draw: int) -> optuna.samplers.BaseSampler:
    """Return TPE, or after several draws a random sampler, as TPE keeps coming back to the best of a small space."""
    short_seed = int(seeds.stream(seed, "trial", num_trials, draw)) >> 32
    if draw >= _DRAWS_BY_TPE:
        return optuna.samplers.RandomSampler(short_seed)
    return optuna.samplers.TPESampler(seed=short_seed, n_startup_trials=1, multivariate=True)


class PrunedError(Exception):
    """Ends a trial that has no prospect of being the best."""


class Pruner(Callback):
    """Follows a trial's validations, and ends it once it lags behind the complete trials.

    That is when it is worse than their median at the same validation, or has stalled at worse than their best.
    """

    def __init__(self, earlier: Sequence[Trial]) -> None:
        self._complete = [trial for trial in earlier if trial.state == "complete"]
        self.validations: list[Validation] = []
        """Up to the one at which it was pruned."""
        self.is_pruned = False

    def on_train_begin(self, state: RunState, step: int) -> None:
        self.validations = []
        self.is_pruned = False
        with _quietly():
            self._study = optuna.create_study()
            self._study.add_trials(map(_for_pruning, self._complete))
            self._trial = self._study.ask()
        for validation in state.position.all_validations:
            self.on_validation(validation)

    def on_validation(self, validation: Validation) -> None:
        if self.is_pruned:
            return
        self._trial.report(validation.cost, len(self.validations))
        self.validations.append(validation)
        trial = self._study.get_trials(deepcopy=False)[-1]
        with _quietly():
            lagging = optuna.pruners.PercentilePruner(_PERCENTILE, 1, n_warmup_steps=_WARM_UP_VALIDATIONS)
            behind_the_best = optuna.pruners.PercentilePruner(0.0, 1)
            stalled = optuna.pruners.PatientPruner(behind_the_best, patience=_STALLED_VALIDATIONS - 1)
        self.is_pruned = lagging.prune(self._study, trial) or stalled.prune(self._study, trial)

    def failure(self) -> Exception | None:
        return PrunedError() if self.is_pruned else None


def _distributions(space: Space) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {"model": CategoricalDistribution(space.models)}
    for name, (low, high) in space.ranges.items():
        if isinstance(low, int) and isinstance(high, int):
            distributions[name] = IntDistribution(low, high)
        else:
            distributions[name] = FloatDistribution(low, high, log=True)
    return distributions


def _for_sampling(trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """Return a trial as TPE is to see it: a pruned one by the best that it reached, and a failed one as the worst."""
    params: dict[str, Any] = {name: getattr(trial.point, name) for name in distributions}
    value = float("inf") if trial.cost is None else trial.cost
    return optuna.trial.create_trial(params=params, distributions=distributions, value=value)


def _for_pruning(trial: Trial) -> FrozenTrial:
    """Return a complete trial with its best cost so far at each validation, and at any that it didn't live to take."""
    lowest = list(accumulate(trial.costs, min))
    lowest += lowest[-1:] * (_MOST_VALIDATIONS - len(lowest))
    curve = dict(enumerate(lowest))
    return optuna.trial.create_trial(state=TrialState.COMPLETE, value=trial.cost, intermediate_values=curve)


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep Optuna's own messages back, and leave its settings as the caller has them."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
