"""`--best-by`: the one number by which validations are compared, for early stopping and for the best checkpoint."""

import re
import statistics
from typing import NamedTuple, Self

from sparseloom.config.job import Job
from sparseloom.config.requirement import Requirement
from sparseloom.errors import InputError
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.runtime.metrics import Scores, score_key

_LOSS = "loss"
_METRICS_BY_TASK = {"binary": ("auc", "logloss", "gauc"), "regression": ("rmse",)}
_LONGEST_LIST = 1000
_HIGHER_IS_BETTER = frozenset({"auc", "gauc", "recall", "ndcg", "mrr"})


class Criterion(NamedTuple):
    """A metric to choose by, as the mean of some of a validation's scores.

    With the labels click and buy, `--best-by auc_buy` has the keys ("auc_buy",), and `--best-by auc` has
    ("auc_click", "auc_buy").
    """

    name: str
    keys: tuple[str, ...]
    higher_is_better: bool

    @classmethod
    def of(cls, job: Job) -> Self | None:
        """Return a resolved job's criterion, or None if that is the loss. Refuse one that the run can't give."""
        if job.best_by is None or job.best_by.casefold() == _LOSS:
            return None
        offered: dict[str, Self] = {}
        for metric, keys in metrics_of(job).items():
            higher_is_better = metric.partition("@")[0] in _HIGHER_IS_BETTER
            offered[metric] = cls(metric, tuple(keys), higher_is_better)
            offered |= {key: cls(key, (key,), higher_is_better) for key in keys}

        for spelling in (job.best_by, job.best_by.lower()):
            if spelling in offered:
                return offered[spelling]
        lacks_group = job.best_by.lower().startswith("gauc") and "auc" in offered and job.group is None
        reason = "needs --group" if lacks_group else "is not among this run's metrics"
        raise InputError(f"--best-by {job.best_by} {reason}. Choose from: {', '.join([_LOSS, *offered])}.")

    def cost(self, scores: Scores) -> float:
        """Return the number to minimise, or refuse scores that leave it undefined."""
        values = []
        for key in self.keys:
            value = scores.get(key)
            if value is None:
                raise InputError(
                    f"--best-by {self.name} can't be used, as the validation rows leave {key} undefined. A metric "
                    "needs rows with its label, an AUC both classes, and GAUC both in one group. Validate on more "
                    "rows, with --holdout or --valid, or choose another metric."
                )
            values.append(value)
        mean = statistics.fmean(values)
        return -mean if self.higher_is_better else mean


def top_of(job: Job) -> int:
    """Return the length of the lists that a retrieval run is scored on: the first K of a --best-by or a --require."""
    named = [("--best-by", job.best_by or "")]
    named += [("--require", Requirement.parse(text).metric) for text in job.require]
    for flag, metric in named:
        if match := re.fullmatch(r"(?:recall|ndcg|coverage)@([0-9]{1,18})", metric.lower()):
            top = int(match[1])
            if not 1 <= top <= _LONGEST_LIST:
                raise InputError(f"{flag} {metric} needs a number from 1 to {_LONGEST_LIST:,} after the @.")
            return top
    return DEFAULT_TOP


def metrics_of(job: Job) -> dict[str, list[str]]:
    """Return the metrics that a run's validations have, each with its keys in `Scores`."""
    if job.item is not None:
        top = top_of(job)
        return {metric: [metric] for metric in (f"recall@{top}", f"ndcg@{top}", "mrr")}
    keys: dict[str, list[str]] = {}
    for name, label in job.labels.items():
        for metric in _METRICS_BY_TASK[label.task or "binary"]:
            if metric != "gauc" or job.group is not None:
                keys.setdefault(metric, []).append(score_key(metric, name, len(job.labels)))
    return keys


def check(job: Job, has_validation: bool) -> None:
    """Refuse a --best-by that a resolved job can't go by."""
    if job.best_by is not None and not has_validation:
        raise InputError("--best-by chooses among validations, and this run has none. Give --holdout or --valid.")
    Criterion.of(job)
