"""What `sparseloom compare` found, as the terminal and its page show it. Both draw on what `sl.compare` returns."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from sparseloom.report import charts, page
from sparseloom.report.charts import Series
from sparseloom.report.explanations import shortened
from sparseloom.training.history import Event

_METRICS = ("auc", "logloss", "rmse", "recall", "ndcg")
_VERDICTS = {
    "better": "{run} is better than {first}, by more than noise.",
    "worse": "{run} is worse than {first}, by more than noise.",
    "mixed": "{run} is better than {first} on one label and worse on another, by more than noise.",
    "noise": "{run} and {first} differ by no more than noise.",
    "unknown": "There are too few rows to tell {run} from {first}.",
}


class Curve(NamedTuple):
    title: str
    by_run: list[Series]
    days: list[str]
    """If x counts days, their names. Otherwise it is the step."""


def curves(comparison: dict[str, Any]) -> Iterator[Curve]:
    """Yield each curve that some run has."""
    histories: list[list[Event]] = [run["history"] for run in comparison["runs"]]
    losses = [[(event["step"], event["loss"]) for event in events if event["kind"] == "train"] for events in histories]
    if any(losses):
        yield Curve("training loss", [page.smoothed(each) if each else [] for each in losses], [])

    for kind in ("validation", "day"):
        of_kind = [[event for event in events if event["kind"] == kind] for events in histories]
        days = sorted({event["day"] for events in of_kind for event in events}) if kind == "day" else []
        places = {day: place for place, day in enumerate(days)}
        for metric in dict.fromkeys(name for events in of_kind for event in events for name in event):
            if not metric.startswith(_METRICS) or "auc_error" in metric:
                continue
            by_run: list[Series] = []
            for events in of_kind:
                known = [event for event in events if event.get(metric) is not None]
                by_run.append([(places[event["day"]] if days else event["step"], event[metric]) for event in known])
            if any(by_run):
                yield Curve(f"each day's {metric}" if days else f"validation {metric}", by_run, days)


def verdicts(comparison: dict[str, Any]) -> list[str]:
    """Return a sentence for each run but the first."""
    first = comparison["runs"][0]["run"]
    return [_VERDICTS[each["verdict"]].format(run=each["run"], first=first) for each in comparison["differences"]]


def setting_text(value: Any) -> str:
    """Return a setting's value as it is shown."""
    if value is None:
        return "unset"
    return shortened(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def render(comparison: dict[str, Any]) -> str:
    """Return the page. Runs go by their numbers in its charts, as folders' names are long and alike."""
    figures = []
    for curve in curves(comparison):
        series = {f"run {number}": points for number, points in enumerate(curve.by_run, 1)}
        chart = charts.lines(series, "" if curve.days else "step", "", x_names=curve.days, keeps_colors=True)
        figures.append((curve.title[0].upper() + curve.title[1:], chart))
    return page.template("compare.html").render(
        **comparison, verdicts=verdicts(comparison), figures=figures, setting_text=setting_text
    )
