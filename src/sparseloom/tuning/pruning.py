"""When to give a trial up, by Optuna's pruners. That follows from its own validations and the earlier trials' alone."""

from collections.abc import Sequence
from itertools import accumulate

import optuna

from sparseloom.config.resolved import TrainerConfig
from sparseloom.training.callbacks import Callback
from sparseloom.training.state import RunState, Validation
from sparseloom.training.trials import Trial, best_of
from sparseloom.tuning.quiet import quietly

_MOST_VALIDATIONS = 400
"""Later ones aren't compared. A run that stops by validation takes no more."""


class PrunedError(Exception):
    """Ends a trial that has no prospect of being the best."""


class Pruner(Callback):
    """Follows a trial's validations, and ends it if it has stalled or lags.

    It has *stalled* if it is worse than the best trial, and hasn't gained for an epoch. It *lags* if it is worse than
    the median of its model's complete trials was an epoch earlier, or early on, at half as many steps. Other models
    don't count there, as a slow one often ends best.
    """

    def __init__(self, earlier: Sequence[Trial]) -> None:
        self._earlier = earlier
        self._rules: list[_Rule] = []
        self.validations: list[Validation] = []
        """Up to the one at which it was pruned."""
        self.is_pruned = False

    def on_train_begin(self, state: RunState, step: int) -> None:
        self.validations = []
        self.is_pruned = False
        per_epoch = TrainerConfig.of(state.job).validations_per_epoch
        with quietly():
            self._rules = [self._stalling(per_epoch), self._lagging(state.job.model, per_epoch)]
        for validation in state.position.all_validations:
            self.on_validation(validation)

    def _stalling(self, per_epoch: int) -> "_Rule":
        best = best_of(self._earlier)
        curves = [] if best is None else [[min(best.costs)] * _MOST_VALIDATIONS]
        is_behind = optuna.pruners.MedianPruner(n_startup_trials=1)
        return _Rule(optuna.pruners.PatientPruner(is_behind, patience=per_epoch - 1), curves)

    def _lagging(self, model: str, per_epoch: int) -> "_Rule":
        peers = [trial for trial in self._earlier if trial.state == "complete" and trial.point.model == model]
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=max(per_epoch - 1, 1))
        return _Rule(pruner, [_delayed(trial.costs, per_epoch) for trial in peers])

    def on_validation(self, validation: Validation) -> None:
        if not self.is_pruned:
            self.is_pruned = any(rule.prunes(validation.cost, len(self.validations)) for rule in self._rules)
            self.validations.append(validation)

    def failure(self) -> Exception | None:
        return PrunedError() if self.is_pruned else None


def _delayed(costs: Sequence[float], per_epoch: int) -> list[float]:
    """Return, for each validation, the lowest cost that a trial had an epoch earlier, or at half as many if later."""
    lowest = list(accumulate(costs, min))
    earlier = (max(index - per_epoch, (index - 1) // 2, 0) for index in range(_MOST_VALIDATIONS))
    return [lowest[min(index, len(lowest) - 1)] for index in earlier]


class _Rule:
    """One of Optuna's pruners, with a study of the curves that it compares a trial with."""

    def __init__(self, pruner: optuna.pruners.BasePruner, curves: Sequence[Sequence[float]]) -> None:
        study = optuna.create_study(pruner=pruner)
        for curve in curves:
            study.add_trial(optuna.trial.create_trial(value=curve[-1], intermediate_values=dict(enumerate(curve))))
        self._trial = study.ask()

    def prunes(self, cost: float, index: int) -> bool:
        self._trial.report(cost, index)
        return self._trial.should_prune()
