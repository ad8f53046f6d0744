"""`sparseloom compare`: how some runs differ, and whether their scores on the same rows differ by more than noise.

The rows are dealt into folds, and every model is scored on each. How much a difference varies from fold to fold gives
its noise, for any metric. As both models have the same rows, what makes a row hard for both cancels out.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError
from sparseloom.inference.explaining.evaluation import Evaluation, Questions
from sparseloom.inference.explaining.segments import Folds
from sparseloom.runtime.metrics import Scores
from sparseloom.tools import diff
from sparseloom.training.daily import archive
from sparseloom.training.history import Event, events_of
from sparseloom.training.state import RunState

CONFIDENCE = 0.99
_FOLDS = 64
_FEWEST_FOLDS = 8
_LOWER_IS_BETTER = ("logloss", "rmse")
_DECIDING = (*_LOWER_IS_BETTER, "ndcg")
_COMPARED = (*_DECIDING, "auc", "gauc", "recall", "mrr")

Verdict = Literal["better", "worse", "mixed", "noise", "unknown"]


class Run(NamedTuple):
    """What a run's folder says of it. No row is read for this."""

    name: str
    state: RunState
    step: int
    settings: dict[str, Any]
    """By dotted path, such as `optimizer.lr`."""
    history: list[Event]

    @classmethod
    def open(cls, name: str) -> Self:
        folder = CheckpointDirectory(name)
        if folder.path.is_file():
            raise InputError(f"{name} is a file, and not a run. To score the runs on it, pass it as --data.")
        manifest = folder.manifest("best")
        state = RunState.of(manifest, folder.path)
        latest = state if folder.pin else RunState.of(folder.manifest("latest"), folder.path)
        history = events_of(archive.with_days_since(latest, "", folder.path))
        settings = dict(_flattened(diff.settings_of(manifest)))
        del settings["step"]
        return cls(name, state, manifest.step, settings, history)


class Gap(NamedTuple):
    """One metric of a run, less the first run's."""

    difference: float
    margin: float | None
    """What noise can account for, to either side. None if too few folds have the metric."""
    verdict: Verdict


class Difference(NamedTuple):
    """How a run does beside the first."""

    run: str
    verdict: Verdict
    """By each label's loss, or for a two-tower model, NDCG. It is "mixed" if one label gains and another loses."""
    gaps: dict[str, Gap]


class Comparison(NamedTuple):
    runs: list[Run]
    evaluations: list[Evaluation]
    """One for each run, if there is data."""
    differences: list[Difference]

    @property
    def settings(self) -> dict[str, list[Any]]:
        """The settings that differ, with each run's value. Those of single columns and days come last."""
        names = dict.fromkeys(name for run in self.runs for name in run.settings)
        ordered = sorted(names, key=lambda name: name.startswith(("columns.", "day.")))
        values = {name: [run.settings.get(name) for run in self.runs] for name in ordered}
        return {name: each for name, each in values.items() if any(value != each[0] for value in each)}

    def as_json(self) -> dict[str, Any]:
        """Return what `sl.compare` does."""
        runs: list[dict[str, Any]] = [{"run": run.name, "step": run.step, "history": run.history} for run in self.runs]
        for run, evaluation in zip(runs, self.evaluations, strict=False):
            run["scores"] = evaluation.scores
        differences = [
            {"run": run, "verdict": verdict, "metrics": {metric: gap._asdict() for metric, gap in gaps.items()}}
            for run, verdict, gaps in self.differences
        ]
        return {"runs": runs, "settings": self.settings, "differences": differences}


def on_data(runs: list[Run], questions: Questions, evaluate: Callable[[Run, Questions], Evaluation]) -> Comparison:
    """Score one run after another, and hold each against the first."""
    _check_comparable(runs, questions.ignore)

    def evaluate_all(by_group: bool) -> list[Evaluation]:
        evaluations = []
        for run in runs:
            ignore = [name for name in questions.ignore if name in _weight_and_group(run)]
            evaluations.append(evaluate(run, questions._replace(ignore=ignore, folds=Folds(_FOLDS, by_group))))
        return evaluations

    # One user's rows are alike, so they count as one piece of evidence, unless there are too few users to tell by.
    groups = {run.state.encoding.group for run in runs}
    by_group = len(groups) == 1 and not groups & {None, *questions.ignore}
    evaluations = evaluate_all(by_group)
    if by_group and not (_have_same_folds(evaluations) and np.count_nonzero(_sizes(evaluations[0])) >= _FEWEST_FOLDS):
        evaluations = evaluate_all(by_group=False)
    if not _have_same_folds(evaluations):
        raise InputError(
            f"The runs skip different rows of {evaluations[0].data_name}, so their scores can't be compared. Mend or "
            "remove the bad rows."
        )

    first, *others = evaluations
    metrics = [metric for metric in first.scores if metric.startswith(_COMPARED) and "auc_error" not in metric]
    metrics = [metric for metric in metrics if len(groups) == 1 or not metric.startswith("gauc")]
    num_tests = len(others) * sum(metric.startswith(_DECIDING) for metric in metrics)
    differences = []
    for run, evaluation in zip(runs[1:], others, strict=True):
        defined = [metric for metric in metrics if None not in (first.scores[metric], evaluation.scores[metric])]
        gaps = {metric: _gap(metric, first, evaluation, num_tests) for metric in defined}
        differences.append(Difference(run.name, _verdict(gaps), gaps))
    return Comparison(runs, evaluations, differences)


def _check_comparable(runs: Sequence[Run], ignore: Sequence[str]) -> None:
    for name in ignore:
        if not any(name in _weight_and_group(run) for run in runs):
            raise InputError(f'--ignore names "{name}", which is neither the weight nor the group of any of the runs.')
    first, *others = runs
    for run in others:
        if _target(run) != _target(first):
            raise InputError(
                f"{first.name} predicts {_target(first)} and {run.name} {_target(run)}, so their scores can't be "
                "compared. To see their settings and curves, leave the data out."
            )
        weights = {
            None if each.state.encoding.weight in ignore else each.state.encoding.weight for each in (first, run)
        }
        if len(weights) > 1:
            names = ",".join(sorted(filter(None, weights)))
            raise InputError(
                f"{first.name} and {run.name} weigh rows differently. To score both without weights, pass --ignore "
                f"{names}."
            )


def _weight_and_group(run: Run) -> tuple[str | None, str | None]:
    return run.state.encoding.weight, run.state.encoding.group


def _target(run: Run) -> str:
    """Describe what a run's scores are of."""
    schema = run.state.encoding
    if schema.retrieval:
        return f'the next "{schema.retrieval.item}" of a "{schema.retrieval.user}"'
    described = []
    for label in schema.labels:
        positive = f' = "{label.positive}"' if label.positive else ""
        condition = f', if "{label.only_if}"' if label.only_if else ""
        described.append(f'"{label.name}"{positive} ({label.task}{condition})')
    return ", ".join(sorted(described))


def _sizes(evaluation: Evaluation) -> list[Any]:
    return [fold["examples"] for fold in evaluation.folds]


def _have_same_folds(evaluations: Sequence[Evaluation]) -> bool:
    return all(_sizes(each) == _sizes(evaluations[0]) for each in evaluations)


def _gap(metric: str, first: Evaluation, other: Evaluation, num_tests: int) -> Gap:
    difference = _difference(metric, first.scores, other.scores)
    assert difference is not None
    by_fold = [_difference(metric, *pair) for pair in zip(first.folds, other.folds, strict=True)]
    known = [(value, size) for value, size in zip(by_fold, _sizes(first), strict=True) if value is not None]
    if len(known) < _FEWEST_FOLDS:
        return Gap(difference, None, "unknown")

    values, sizes = np.array(known).T
    shares = sizes / sizes.sum()
    variance = ((shares * (values - (shares * values).sum())) ** 2).sum() * len(known) / (len(known) - 1)
    margin = _t_quantile(1 - (1 - CONFIDENCE) / 2 / num_tests, len(known) - 1) * math.sqrt(variance)
    if abs(difference) <= margin:
        return Gap(difference, margin, "noise")
    return Gap(difference, margin, "better" if (difference < 0) == metric.startswith(_LOWER_IS_BETTER) else "worse")


def _difference(metric: str, first: Scores, other: Scores) -> float | None:
    before = first.get(metric)
    after = other.get(metric)
    return None if before is None or after is None else after - before


def _verdict(gaps: Mapping[str, Gap]) -> Verdict:
    verdicts = {gap.verdict for metric, gap in gaps.items() if metric.startswith(_DECIDING)}
    if {"better", "worse"} <= verdicts:
        return "mixed"
    by_strength: tuple[Verdict, ...] = ("better", "worse", "noise")
    return next((verdict for verdict in by_strength if verdict in verdicts), "unknown")


def _t_quantile(probability: float, degrees: int) -> float:
    """Return a quantile of Student's t by its expansion in 1 / degrees, which is within 1% from 7 degrees up."""
    z = NormalDist().inv_cdf(probability)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return float(sum(term / degrees**power for power, term in enumerate(terms)))


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
