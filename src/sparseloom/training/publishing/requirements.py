"""`--require`: the scores that a model needs in order to be published, besides passing the `gate`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sparseloom.config.job import Job
from sparseloom.config.requirement import Requirement
from sparseloom.errors import InputError, choices
from sparseloom.runtime.metrics import Scores, score_key
from sparseloom.training.publishing import best_by
from sparseloom.training.state import Validation

_LOSS = "loss"
_FURTHER_BINARY_METRICS = ("calibration", "mean_label", "mean_prediction")
_FROM_ZERO_TO_ONE = ("auc", "gauc", "recall", "ndcg", "mrr", "coverage", "mean")


class _Bound(NamedTuple):
    """A requirement on one of the scores. With several labels, `auc>=0.6` is one of these for each."""

    requirement: Requirement
    key: str


class Requirements:
    """A resolved job's requirements. One that the run could never measure or meet is refused."""

    def __init__(self, job: Job) -> None:
        self._bounds: list[_Bound] = []
        for requirement in map(Requirement.parse, job.require):
            keys = _keys_of(requirement, job)
            _check_can_be_met(requirement, keys[0])
            self._bounds += [_Bound(requirement, key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._bounds)

    @property
    def are_relative(self) -> bool:
        """Whether any is relative to the served model."""
        return any(bound.requirement.is_relative for bound in self._bounds)

    @property
    def are_absolute(self) -> bool:
        """Whether any has a plain number for its bound."""
        return any(not bound.requirement.is_relative for bound in self._bounds)

    def check_defined(
        self, scores: Scores, examples: str, advice: str, *, absolute: bool = True, relative: bool = True
    ) -> None:
        """Refuse examples on which the metrics of these kinds of requirement can't be computed."""
        for requirement, key in self._bounds:
            is_wanted = relative if requirement.is_relative else absolute
            if is_wanted and not _is_defined(scores.get(key)):
                raise InputError(
                    f"--require '{requirement.text}' can't be checked, as {examples} leave {key} undefined. A metric "
                    f"needs rows with its label, an AUC both classes, and GAUC both in one group. {advice}"
                )

    def unmet_bounds(self, scores: Scores) -> list[str]:
        """Return a phrase for each absolute requirement that the scores miss. An undefined score meets none."""
        unmet = []
        for requirement, key in self._of_kind(relative=False):
            score = scores.get(key)
            if score is None or not requirement.is_met(score):
                unmet.append(f"{key} is {_shown(score)}, which fails --require '{requirement.text}'")
        return unmet

    def unmet_comparisons(self, scores: Scores, served: Scores) -> list[str]:
        """Likewise for the relative ones, given the served model's scores on the same examples."""
        unmet = []
        for requirement, key in self._of_kind(relative=True):
            score = scores.get(key)
            served_score = served.get(key)
            if score is None or served_score is None or not requirement.is_met(score, served_score):
                unmet.append(
                    f"{key} is {_shown(score)} and the served model's {_shown(served_score)}, which fails --require "
                    f"'{requirement.text}'"
                )
        return unmet

    def _of_kind(self, relative: bool) -> Iterator[_Bound]:
        return (bound for bound in self._bounds if bound.requirement.is_relative == relative)


def check(job: Job, has_validation: bool) -> None:
    """Refuse a --require that a resolved job can't go by. A daily run has unseen rows in each new day."""
    if Requirements(job) and not (has_validation or job.days):
        raise InputError(
            "--require is checked on rows that aren't trained on, and this run has none. Give --valid, or --holdout "
            "with a new --out."
        )


def scores_of(validation: Validation) -> Scores:
    """Return all that a requirement may name."""
    return {**validation.scores, _LOSS: validation.loss} if validation.scores else {}


def _keys_of(requirement: Requirement, job: Job) -> list[str]:
    """Return the scores that a requirement's metric stands for."""
    metrics = {_LOSS: [_LOSS], **best_by.metrics_of(job)}
    if job.item is not None:
        coverage = f"coverage@{best_by.top_of(job)}"
        metrics[coverage] = [coverage]
    binary_labels = [name for name, label in job.labels.items() if (label.task or "binary") == "binary"]
    for metric in _FURTHER_BINARY_METRICS if binary_labels else ():
        metrics[metric] = [score_key(metric, name, len(job.labels)) for name in binary_labels]

    offered = metrics | {key: [key] for keys in metrics.values() for key in keys}
    for spelling in (requirement.metric, requirement.metric.lower()):
        if spelling in offered:
            return offered[spelling]
    name = requirement.metric.lower()
    if name.startswith("gauc") and "auc" in offered and job.group is None:
        raise InputError(f"--require '{requirement.text}' needs --group.")
    advice = choices(name, offered)
    if job.item is not None and "@" in name:
        advice = f"Its lists have one length, which is {best_by.top_of(job)}. {advice}"
    raise InputError(f"--require '{requirement.text}' names no metric of this run. {advice}")


def _check_can_be_met(requirement: Requirement, key: str) -> None:
    """Refuse a slip such as `auc>=60`."""
    is_a_share = key.partition("@")[0].partition("_")[0] in _FROM_ZERO_TO_ONE
    if is_a_share and not requirement.is_relative and not 0 <= requirement.offset <= 1:
        raise InputError(f"--require '{requirement.text}' needs a bound from 0 to 1, as that is the metric's range.")


def _is_defined(score: float | None) -> bool:
    return score is not None and math.isfinite(score)


def _shown(score: float | None) -> str:
    return "undefined" if score is None else f"{score:.5g}"
