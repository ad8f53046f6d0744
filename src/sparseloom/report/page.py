"""report.html: one file, with no script and nothing fetched."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from sparseloom import notices
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.report.charts import Series, bars, lines
from sparseloom.runtime.diagnostics import Curves, Diagnostics
from sparseloom.runtime.metrics import Scores
from sparseloom.store.spec import DENSE, RESERVED, WAITING, TableSpec
from sparseloom.training.state import RunState

if TYPE_CHECKING:
    from jinja2 import Template

_MOST_DAYS_LISTED = 60


class HeadlineScores(NamedTuple):
    """The scores that a report leads with."""

    on: str
    scores: Scores
    insight: Diagnostics


class Timing(NamedTuple):
    steps: int
    phases: Mapping[str, float]
    """Seconds within those steps."""
    between: Mapping[str, float]


def render(
    name: str,
    manifest: Manifest,
    published: Manifest | None,
    record: RunState,
    judged: HeadlineScores | None,
    timing: Timing,
) -> str:
    specs = {table: TableSpec.from_dict(entry.settings) for table, entry in manifest.tables.items()}
    sizes = {table: manifest.tables[table].rows * spec.stride for table, spec in specs.items()}
    tables = [
        {
            "name": table,
            "rows": manifest.tables[table].rows,
            "dim": spec.dim,
            "bytes": sizes[table] + sizes.get(WAITING + table, 0),
            "unseen": judged.insight.unseen.get(table) if judged else None,
        }
        for table, spec in specs.items()
        if not table.startswith(RESERVED)
    ]
    labels = judged.insight.labels if judged else {}
    figures = [*_learning(record), *(each for label in labels for each in _of_label(label, labels[label]))]
    if timing.steps:
        phases = {phase: 1000 * seconds / timing.steps for phase, seconds in timing.phases.items()}
        figures.append(("Where a step's time goes", bars(phases, "milliseconds a step")))
    return _template().render(
        name=name,
        manifest=manifest,
        published=published,
        notices=notices.so_far(),
        record=record,
        judged=judged,
        scores=list(_beside_baseline(record, judged)) if judged else [],
        figures=[*figures, *_by_day(record)],
        days=record.days[-_MOST_DAYS_LISTED:],
        tables=sorted(tables, key=lambda table: -sizes[str(table["name"])]),
        dense_bytes=sum(size for table, size in sizes.items() if table.startswith(DENSE)),
        between=timing.between,
        settings=record.job.to_toml({}),
    )


def _key(record: RunState, metric: str, label: str) -> str:
    return metric if len(record.encoding.labels) == 1 else f"{metric}_{label}"


def _beside_baseline(record: RunState, judged: HeadlineScores) -> Iterator[tuple[str, str, Any, float | None]]:
    for label, curves in judged.insight.labels.items():
        for metric in (*curves.baseline, "gauc", "calibration"):
            if (key := _key(record, metric, label)) in judged.scores:
                yield label, metric, judged.scores[key], curves.baseline.get(metric)


def _learning(record: RunState) -> Iterator[tuple[str, Markup]]:
    position = record.position
    validations = [*position.validations, *filter(None, [position.final])]
    validation = [(each.step, each.loss) for each in validations]
    if position.losses:
        series: dict[str, Series] = {"training": _smoothed(position.losses), "validation": validation}
        yield "Loss", lines(series, "step", "loss")
    for metric in ("auc", "rmse"):
        scored = {label.name: _key(record, metric, label.name) for label in record.encoding.labels}
        by_label = {
            label: [(each.step, score) for each in validations if (score := each.scores.get(key)) is not None]
            for label, key in scored.items()
        }
        if any(by_label.values()):
            yield f"Validation {metric.upper()}", lines(by_label, "step", metric.upper())


def _smoothed(losses: list[tuple[int, float]]) -> list[tuple[float, float]]:
    """Means over about equal stretches, since the log is densest where single steps are noisiest."""
    points: list[tuple[float, float]] = []
    start, before, total = 0, 0, 0.0
    for step, loss in losses:
        total, before = total + loss * (step - before), step
        if step - start >= losses[-1][0] / 80 or step == losses[-1][0]:
            points.append((step, total / max(step - start, 1)))
            start, total = step, 0.0
    return points


def _of_label(label: str, curves: Curves) -> Iterator[tuple[str, Markup]]:
    if curves.roc:
        diagonal = [(0.0, 0.0), (1.0, 1.0)]
        yield f"ROC of {label}", lines({"model": curves.roc}, "false positive rate", "true positive rate", diagonal)
    if curves.residuals:
        yield f"Residuals of {label}", lines({"model": curves.residuals}, "label - prediction", "share of examples")
    values = [value for point in curves.calibration for value in point]
    ideal = [(min(values), min(values)), (max(values), max(values))]
    yield f"Calibration of {label}", lines({"model": curves.calibration}, "mean prediction", "mean label", ideal)


def _by_day(record: RunState) -> Iterator[tuple[str, Markup]]:
    names = [day.day for day in record.days]
    for metric in ("auc", "logloss", "rmse"):
        series = {
            label.name: [
                (n, score)
                for n, day in enumerate(record.days)
                if (score := day.scores.get(_key(record, metric, label.name))) is not None
            ]
            for label in record.encoding.labels
        }
        if any(series.values()):
            yield f"Each day's {metric}, before training on it", lines(series, "", metric, names=names)
    if names:
        rows = [(n, day.table_rows / 1000) for n, day in enumerate(record.days)]
        yield "Rows in all tables", lines({"rows": rows}, "", "thousands of rows", names=names)


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.3g} TB"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


@cache
def _template() -> "Template":
    import jinja2  # Not for a run with --no-report, nor for scoring.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"size": _size, "number": _number}
    return environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
