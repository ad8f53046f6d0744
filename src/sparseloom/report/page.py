"""report.html: one file, with no script and nothing fetched. Its template is page.html."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from sparseloom import notices
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.inference.source_scorer import SourceScorer
from sparseloom.report import charts, drift, workers
from sparseloom.report.charts import Series
from sparseloom.report.explanations import Explanations, explanations_of, format_score
from sparseloom.report.trials import SearchSection
from sparseloom.retrieval import DEFAULT_TOP
from sparseloom.runtime.diagnostics import Curves, Diagnostics
from sparseloom.runtime.metrics import Scores, score_key
from sparseloom.store.spec import DENSE, RESERVED, WAITING, TableSpec
from sparseloom.training.callbacks import CheckpointEvent, RefusalEvent, Timing
from sparseloom.training.daily.calendar import Period
from sparseloom.training.publishing.best_by import top_of
from sparseloom.training.scoring import Examination
from sparseloom.training.state import DayOutline, RunState

if TYPE_CHECKING:
    from jinja2 import Template

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Characters that a browser hides, or that turn the text after them around."""

_MAX_DAYS_LISTED = 60
_LOSS_POINTS = 80
_RECALL = f"recall@{DEFAULT_TOP}"
_REMARKS = {"gauc": "within each group", "calibration": "mean prediction \N{DIVISION SIGN} mean label"}
_ON_TRAINING_SAMPLE = "of the training rows, which flatters the model. For a fair figure, give --valid or --holdout"


class HeadlineScores(NamedTuple):
    """The scores that a report leads with."""

    on: str  # What they were taken on, as the rest of "On 5,000 ...".
    scores: Scores
    diagnostics: Diagnostics


class _Card(NamedTuple):
    """One score, with what to compare it to or what it means."""

    title: str
    score: float | None
    remark: str


class _Figure(NamedTuple):
    title: str
    chart: Markup


class _TableLine(NamedTuple):
    name: str
    rows: int
    dim: int
    bytes: int
    unseen: float | None


def evaluation_page(scorer: SourceScorer, data_name: str, result: dict[str, Any]) -> str:
    """Return the page of a model's checkpoint, led by what `Model.evaluate` has returned."""
    event = CheckpointEvent(scorer.state, scorer.folder, scorer.manifest, sample=None, timing=Timing(0, {}, {}, {}))
    return render(event, scorer.manifest, explanations=explanations_of(result), data_name=data_name)


def render(
    event: CheckpointEvent,
    published: Manifest | None,
    search: SearchSection | None = None,
    refusal: RefusalEvent | None = None,
    *,
    explanations: Explanations | None = None,
    data_name: str = "",
) -> str:
    """Return the page for a checkpoint. `published` is the one that scoring and serving use, if any."""
    state = event.state
    headline = _headline_scores(state, event.sample)
    specs = {name: TableSpec.from_dict(entry.settings) for name, entry in event.manifest.tables.items()}
    sizes = {name: event.manifest.tables[name].rows * spec.stride for name, spec in specs.items()}

    tables = [
        _TableLine(
            name=name,
            rows=event.manifest.tables[name].rows,
            dim=specs[name].dim,
            bytes=sizes[name] + sizes.get(WAITING + name, 0),
            unseen=headline.diagnostics.unseen.get(name) if headline else None,
        )
        for name in sorted(specs, key=lambda name: -sizes[name])
        if not name.startswith(RESERVED)
    ]

    figures = list(_learning_figures(state))
    if headline:
        for label, curves in headline.diagnostics.labels.items():
            figures += _label_figures(label, curves)
    if event.timing.steps:
        figures.append(_timing_figure(event.timing))
    figures += _daily_figures(state)
    if search:
        figures.append(_Figure("The best trial so far", search.chart))

    return template("page.html").render(
        name=event.folder.path.absolute().name,
        manifest=event.manifest,
        published=published,
        notices=notices.so_far(),
        state=state,
        headline=headline,
        ranking=headline.diagnostics.ranking if headline else None,
        cards=list(_cards(state, headline)) if headline else [],
        figures=figures,
        search=search,
        explanations=explanations,
        data_name=data_name,
        refusal=refusal,
        drift=drift.section_of(state, refusal),
        days=state.days[-_MAX_DAYS_LISTED:],
        tables=tables,
        dense_bytes=sum(size for name, size in sizes.items() if name.startswith(DENSE)),
        between_steps=event.timing.between_steps,
        by_worker=workers.splits(event.timing.by_worker) if event.timing.steps else {},
        steps_timed=event.timing.steps,
        settings=state.job.to_toml({}),
    )


def _headline_scores(state: RunState, sample: Examination | None) -> HeadlineScores | None:
    """Return the fairest scores that there are: the validation's, the last day's, or else the training sample's."""
    chosen = state.position.chosen
    if chosen and chosen.insight and chosen.scores:
        on = f"validation rows, at step {chosen.step:,}"
        if state.position.refit:
            on += f" of the first fit. The refit, from step {state.position.refit.first_step:,}, trains on them too"
        return HeadlineScores(on, chosen.scores, chosen.insight)
    for day in (state.today, *reversed(state.days)):
        if day and day.insight and day.scores:  # A two-tower model's first day has no catalogue to rank.
            return HeadlineScores(f"rows of {day.day}, before training on them", day.scores, day.insight)
    if sample and sample.scores:
        return HeadlineScores(_ON_TRAINING_SAMPLE, sample.scores, sample.diagnostics)
    return None


def _cards(state: RunState, headline: HeadlineScores) -> Iterator[_Card]:
    for label, curves in headline.diagnostics.labels.items():
        for metric in (*curves.baseline, "gauc", "calibration"):
            key = score_key(metric, label, len(state.encoding.labels))
            if key in headline.scores:
                remark = _REMARKS.get(metric) or f"constant: {_format_number(curves.baseline[metric])}"
                yield _Card(f"{metric} of {label}", headline.scores[key], remark)

    ranking = headline.diagnostics.ranking
    if ranking:
        scores = headline.scores
        for metric in (f"recall@{ranking.top}", f"ndcg@{ranking.top}", "mrr"):
            yield _Card(metric, scores[metric], f"popularity: {_format_number(scores[f'popularity_{metric}'])}")
        coverage = f"coverage@{ranking.top}"
        remark = f"{ranking.recommended_items:,} of the {ranking.items:,} items are in a list"
        yield _Card(coverage, scores[coverage], remark)


def _series_by_label(state: RunState, metric: str, history: Sequence[tuple[int, Scores]]) -> dict[str, Series]:
    """Return each label's values of a metric, from scores that each come with their place on the x axis.

    A two-tower model has no label, and gets its own values and popularity's.
    """
    labels = state.encoding.labels
    keys = {label.name: score_key(metric, label.name, len(labels)) for label in labels}
    series: dict[str, Series] = {}
    for name, key in (keys or {"model": metric, "popularity": f"popularity_{metric}"}).items():
        values = [(x, scores.get(key)) for x, scores in history]
        series[name] = [(x, value) for x, value in values if value is not None]
    return series


def _learning_figures(state: RunState) -> Iterator[_Figure]:
    position = state.position
    if position.losses:
        losses: dict[str, Series] = {
            "training": smoothed(position.losses),
            "validation": [(validation.step, validation.loss) for validation in position.all_validations],
        }
        yield _Figure("Loss", charts.lines(losses, "step", "loss"))

    history = [(validation.step, validation.scores) for validation in position.all_validations]
    recall = f"recall@{top_of(state.job)}"
    for metric, title in {"auc": "AUC", "rmse": "RMSE", recall: recall}.items():
        series = _series_by_label(state, metric, history)
        if any(series.values()):
            yield _Figure(f"Validation {title}", charts.lines(series, "step", title))


def smoothed(losses: list[tuple[int, float]]) -> Series:
    """Return means over about equal stretches, since the log is densest where single steps are noisiest."""
    last_step = losses[-1][0]
    points = []
    stretch_start = 0
    previous_step = 0
    total = 0.0
    for step, loss in losses:
        total += loss * (step - previous_step)
        previous_step = step
        if step - stretch_start >= last_step / _LOSS_POINTS or step == last_step:
            points.append((step, total / max(step - stretch_start, 1)))
            stretch_start = step
            total = 0.0
    return points


def _label_figures(label: str, curves: Curves) -> Iterator[_Figure]:
    if curves.roc:
        diagonal = [(0.0, 0.0), (1.0, 1.0)]
        chart = charts.lines({"model": curves.roc}, "false positive rate", "true positive rate", reference=diagonal)
        yield _Figure(f"ROC of {label}", chart)
    if curves.residuals:
        chart = charts.lines({"model": curves.residuals}, "label - prediction", "share of examples")
        yield _Figure(f"Residuals of {label}", chart)

    values = [value for point in curves.calibration for value in point]
    diagonal = [(min(values), min(values)), (max(values), max(values))]
    chart = charts.lines({"model": curves.calibration}, "mean prediction", "mean label", reference=diagonal)
    yield _Figure(f"Calibration of {label}", chart)


def _timing_figure(timing: Timing) -> _Figure:
    milliseconds = {phase: 1000 * seconds / timing.steps for phase, seconds in timing.in_steps.items()}
    return _Figure("Where a step's time goes", charts.bars(milliseconds, "milliseconds a step"))


def _daily_figures(state: RunState) -> Iterator[_Figure]:
    if not state.days:
        return
    points: list[DayOutline] = []
    num_archived = 0
    if state.archive:
        points += state.archive.outline
        num_archived = state.archive.days
    for number, day in enumerate(state.days, num_archived):
        points.append(DayOutline(number=number, scores=day.scores, table_rows=day.table_rows))

    first = Period.parse(state.archive.first_day if state.archive else state.days[0].day)
    names = [str(period) for period in first.up_to(Period.parse(state.days[-1].day))]
    history = [(point.number, point.scores) for point in points]
    for metric in ("auc", "logloss", "rmse", _RECALL):
        series = _series_by_label(state, metric, history)
        if any(series.values()):
            chart = charts.lines(series, "", metric, x_names=names)
            yield _Figure(f"Each day's {metric}, before training on it", chart)

    rows = [(point.number, point.table_rows) for point in points]
    yield _Figure("Rows in all tables", charts.lines({"rows": rows}, "", "rows", x_names=names))


def _format_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.3g} TB"


def _format_number(value: float | None) -> str:
    return "" if value is None else charts.format_number(value)


def _with_visible_controls(value: Any) -> Any:
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _CONTROLS.sub(lambda match: notices.printable(match[0]), value)


@cache
def template(name: str) -> "Template":
    """Return one of this folder's pages. It escapes every value that isn't `Markup`."""
    import jinja2  # Not for a run with --no-report, nor for scoring.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=_with_visible_controls,
    )
    environment.filters |= {"size": _format_size, "number": _format_number, "score": format_score}
    return environment.get_template(name)
