"""The days' drift, as the report's section and as the files in a run's `drift` folder."""

import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from sparseloom.fs.files import Location
from sparseloom.report import charts
from sparseloom.report.charts import Series
from sparseloom.training.callbacks import RefusalEvent
from sparseloom.training.state import Day, Drift, RunState

FOLDER = "drift"
LATEST = "latest.json"
_COLUMNS_DRAWN = 20
_LABELS_DRAWN = 6
_BAR_HEIGHT = 100


class Trend(NamedTuple):
    """One share of one column, over the days."""

    last: float | None
    usual: float | None
    """The median of the days before."""
    shares: list[float | None]

    @property
    def change(self) -> float:
        return 0.0 if self.last is None or self.usual is None else self.last - self.usual

    @property
    def bars(self) -> str:
        """An SVG path with a bar for each day, one unit apart."""
        return "".join(
            f"M{place}.1 {_BAR_HEIGHT}h.8v-{max(round(_BAR_HEIGHT * share), 3)}h-.8z"
            for place, share in enumerate(self.shares)
            if share is not None
        )


class ColumnLine(NamedTuple):
    name: str
    blank: Trend
    new_ids: Trend


class DriftSection(NamedTuple):
    """What the report shows. The columns that moved most on the last day come first, and are `drawn`."""

    days: list[str]
    alerts: list[tuple[str, str]]
    figures: list[tuple[str, Markup]]
    drawn: list[ColumnLine]
    listed: list[ColumnLine]


def as_json(day: Day, refusal: str | None = None) -> str:
    """Return a day's file. `refusal` is the message with which it was refused."""
    drift = day.drift or Drift()
    labels = {
        name: {"mean": label.mean, "calibration": label.calibration, "blank": drift.blank.get(name)}
        for name, label in drift.labels.items()
    }
    columns = {
        name: {"blank": blank, "new_ids": drift.new_ids.get(name)}
        for name, blank in drift.blank.items()
        if name not in labels
    }
    content: dict[str, Any] = {
        "day": day.day,
        "status": "refused" if refusal else "skipped" if day.skipped else "trained",
        "reason": refusal,
        "alerts": drift.alerts,
        "rows": day.rows if day.drift else None,
        "usual_rows": drift.usual_rows,
        "scores": day.scores,
        "labels": labels,
        "columns": columns,
    }
    return json.dumps(content, indent=1) + "\n"


def as_undone(day: str, path: Location) -> str | None:
    """Return a day's file as it is to be after a rollback to before it, or None if the file is to stay as it is."""
    try:
        content = json.loads(path.read_bytes())
        was_passed = content["day"] == day and content["status"] in ("trained", "skipped")
    except (ValueError, LookupError, TypeError, IsADirectoryError):  # Someone else has put it there.
        return None
    return json.dumps(content | {"status": "undone"}, indent=1) + "\n" if was_passed else None


def section_of(state: RunState, refusal: RefusalEvent | None) -> DriftSection | None:
    """Return the section for the run's recent days and any refused one, or None if none has been measured."""
    days = [*state.days, refusal.day] if refusal else state.days
    measured = [(day, day.drift) for day in days if day.drift]
    if not measured:
        return None
    drifts = [drift for _, drift in measured if drift.blank]
    lines = [
        ColumnLine(
            name,
            blank=_trend([drift.blank.get(name) for drift in drifts]),
            new_ids=_trend([drift.new_ids.get(name) for drift in drifts]),
        )
        for name in (drifts[-1].blank if drifts else ())
    ]
    lines.sort(key=lambda line: -max(abs(line.blank.change), abs(line.new_ids.change)))
    return DriftSection(
        days=[day.day for day, drift in measured if drift.blank],
        alerts=[(day.day, alert) for day, drift in reversed(measured) for alert in drift.alerts][:_COLUMNS_DRAWN],
        figures=list(_figures(measured)),
        drawn=lines[:_COLUMNS_DRAWN],
        listed=lines[_COLUMNS_DRAWN:],
    )


def _trend(shares: list[float | None]) -> Trend:
    earlier = [share for share in shares[:-1] if share is not None]
    return Trend(shares[-1], statistics.median(earlier) if earlier else None, shares)


def _figures(measured: Sequence[tuple[Day, Drift]]) -> Iterator[tuple[str, Markup]]:
    if len(measured) < 2:
        return
    names = [day.day for day, _ in measured]
    rows = _series([day.rows / 1000 for day, _ in measured])
    usual = _series([drift.usual_rows and drift.usual_rows / 1000 for _, drift in measured])
    chart = charts.lines({"rows": rows}, "", "thousands of rows", reference=usual, x_names=names)
    yield "Rows in the feed, and the usual", chart

    labels = dict.fromkeys(name for _, drift in measured for name in drift.labels)
    calibrations = {}
    for name in list(labels)[:_LABELS_DRAWN]:
        of_label = [drift.labels.get(name) for _, drift in measured]
        calibrations[name] = _series([label.calibration if label else None for label in of_label])
        means = _series([label.mean if label else None for label in of_label])
        yield f"Mean of {name}", charts.lines({"mean": means}, "", "mean label", x_names=names)
    if any(calibrations.values()):
        exact = [(0.0, 1.0), (len(names) - 1.0, 1.0)]
        chart = charts.lines(calibrations, "", "prediction \N{DIVISION SIGN} label", reference=exact, x_names=names)
        yield "Calibration, before training on the day", chart


def _series(values: Sequence[float | None]) -> Series:
    return [(place, value) for place, value in enumerate(values) if value is not None]
