"""A search's trials, as the report and the command line show them."""

import shlex
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from markupsafe import Markup

from sparseloom.config.job import flag
from sparseloom.data.features.crosses import cross_name
from sparseloom.report import charts
from sparseloom.runtime.metrics import Scores
from sparseloom.training.trials import SearchLog, Trial

_TELLING_METRICS = ("auc", "gauc", "rmse", "recall", "ndcg")
SETTINGS_SHOWN = ("model", "dim", "lr", "dense_lr", "l2")


def as_flags(settings: dict[str, Any]) -> str:
    """Return a trial's settings as they would be typed: `--model fm --dim 16 --cross month,day`."""
    words = [word for name in SETTINGS_SHOWN if name in settings for word in (flag(name), shown(settings[name]))]
    for columns in settings.get("cross", ()):
        words += [flag("cross"), ",".join(columns)]
    return shlex.join(words)


def shown(value: object) -> str:
    """Return a setting's value without the last digits of a float's rounding."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def telling_scores(trial: Trial) -> Scores:
    """Return a trial's loss, and the scores that people judge a model by."""
    if trial.loss is None:
        return {}
    return {"loss": trial.loss} | {key: trial.scores[key] for key in trial.scores if key.startswith(_TELLING_METRICS)}


class TrialLine(NamedTuple):
    trial: Trial
    settings: list[str]
    scores: list[float | None]


class SearchSection(NamedTuple):
    """What the report shows of a search."""

    log: SearchLog
    best_flags: str
    setting_names: list[str]
    score_names: list[str]
    lines: list[TrialLine]
    crosses: list[tuple[str, float, bool]]
    """Each one's name, its gain, and whether the best trial has it."""
    chart: Markup


def section_of(log: SearchLog) -> SearchSection | None:
    """Return the report's section, or None if no trial has given a model."""
    best = log.best
    if best is None:
        return None
    trials = log.finished
    setting_names = [name for name in SETTINGS_SHOWN if any(name in trial.settings for trial in trials)]
    score_names = list(telling_scores(best))
    lines = [
        TrialLine(
            trial=trial,
            settings=[shown(trial.settings.get(name, "")) for name in setting_names],
            scores=[telling_scores(trial).get(name) for name in score_names],
        )
        for trial in trials
    ]
    crosses = [
        (cross_name(cross.columns), cross.gain, place < best.point.crosses) for place, cross in enumerate(log.crosses)
    ]
    chart = _chart(trials, log.flags.get("best_by", "loss"))
    return SearchSection(log, as_flags(best.settings), setting_names, score_names, lines, crosses, chart)


def _chart(trials: Sequence[Trial], metric: str) -> Markup:
    """Draw the best value of the metric after each trial."""
    complete = [(trial.number, trial.cost) for trial in trials if trial.state == "complete" and trial.cost is not None]
    lowest = accumulate((cost for _, cost in complete), min)
    is_negated = metric.casefold() != "loss"
    points = [(number, abs(cost) if is_negated else cost) for (number, _), cost in zip(complete, lowest, strict=True)]
    points.append((trials[-1].number, points[-1][1]))
    names = [str(trial.number) for trial in trials]
    return charts.lines({metric: [(number - 1, value) for number, value in points]}, "trial", metric, x_names=names)
