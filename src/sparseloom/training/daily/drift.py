"""How each day's data looks, as figures to set beside the days before. Most fall out of scoring the day."""

import math
import statistics
from collections.abc import Mapping
from datetime import timedelta

import numpy as np

from sparseloom.arrays import Ids, Indices
from sparseloom.data import sampler, spread
from sparseloom.data.contents import Contents
from sparseloom.data.examples import concatenate
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples, Share
from sparseloom.runtime.diagnostics import Diagnostics, UnseenIds
from sparseloom.runtime.metrics import Scores, score_key
from sparseloom.store.backend import Backend
from sparseloom.store.unique_ids import UniqueIds
from sparseloom.training.daily.calendar import Period
from sparseloom.training.scoring import Examination
from sparseloom.training.state import Drift, LabelDrift, RunState

_ROLES_WITH_IDS = ("categorical", "multi", "weighted", "sequence", "text")
_EXAMPLES_SAMPLED = 4096
_SATURDAY = 5


def of_empty_day(state: RunState, period: Period) -> Drift:
    return Drift(usual_rows=usual_rows(state, period))


def measure(
    state: RunState, period: Period, examples: AllExamples, examination: Examination, backend: Backend, has_model: bool
) -> Drift:
    """Return a day's figures, from its examination by the model as it is before the day."""
    schema = examples.schema
    contents = examination.contents
    assert contents is not None

    labels = {}
    skills = skills_of(examination.scores, examination.diagnostics, len(schema.labels))
    for name, curves in examination.diagnostics.labels.items():
        labels[name] = LabelDrift(mean=curves.mean_label)
        if has_model and curves.mean_label and curves.mean_prediction is not None:
            labels[name].calibration = curves.mean_prediction / curves.mean_label
        if has_model:
            labels[name].skill = skills.get(name)

    new_ids = _new_id_shares(state, examples, examination.diagnostics.unseen, backend) if has_model else {}
    return Drift(
        usual_rows=usual_rows(state, period),
        loss=examination.estimate.loss,
        blank=blank_shares(contents, schema),
        new_ids=_rounded(new_ids),
        labels=labels,
    )


def blank_shares(contents: Contents, schema: Schema) -> dict[str, float]:
    """Return `Drift.blank` for some examples."""
    names = [*(feature.name for feature in schema.features), *(label.name for label in schema.labels)]
    filled = [*contents.filled.tolist(), *contents.labelled.tolist()]
    return _rounded({name: 1 - count / contents.examples for name, count in zip(names, filled, strict=True)})


def skills_of(scores: Scores, diagnostics: Diagnostics, num_labels: int) -> dict[str, float]:
    """Return `LabelDrift.skill` for each label that has one."""
    skills = {}
    for name, curves in diagnostics.labels.items():
        auc = scores.get(score_key("auc", name, num_labels))
        rmse = scores.get(score_key("rmse", name, num_labels))
        if auc is not None:
            skills[name] = 2 * auc - 1
        elif rmse is not None and curves.baseline["rmse"]:
            skills[name] = 1 - (rmse / curves.baseline["rmse"]) ** 2
    return skills


def usual_rows(state: RunState, period: Period) -> int | None:
    """Return the rows that such a day or hour has had, erring on the low side.

    For a day, that is the lesser of two medians: of the recent working days or weekends, and of its own weekday.
    """
    rows = recent_rows(state)
    if period.hourly:
        return _usual_rows_of_hour(rows, period)
    weekday = period.start.weekday()
    counts = [(Period.parse(day).start.weekday(), count) for day, count in rows.items()]
    on_weekday = [count for other, count in counts if other == weekday]
    alike = [count for other, count in counts if (other >= _SATURDAY) == (weekday >= _SATURDAY)] or list(rows.values())
    return min((statistics.median_low(of_days) for of_days in (alike, on_weekday) if of_days), default=None)


def _usual_rows_of_hour(rows: Mapping[str, int], hour: Period) -> int | None:
    """Return the hour's rows a week ago, less by as much as yesterday's have fallen in a week.

    Until those are known, it is the lesser of yesterday's and last week's, so a run's first 24 hours have none.
    """
    yesterday = rows.get(days_before(hour, 1))
    last_week = rows.get(days_before(hour, 7))
    week_before_yesterday = rows.get(days_before(hour, 8))
    if yesterday is not None and last_week is not None and week_before_yesterday:
        return round(last_week * min(yesterday / week_before_yesterday, 1))
    return min((count for count in (yesterday, last_week) if count is not None), default=None)


def days_before(period: Period, days: int) -> str:
    return str(period._replace(start=period.start - timedelta(days=days)))


def recent_rows(state: RunState) -> dict[str, int]:
    """Return the rows of the recent days, or of the last week's hours, but for those that were skipped."""
    archived = state.archive.hourly_rows if state.archive else {}
    return archived | {day.day: day.rows for day in state.days if not day.skipped}


def _new_id_shares(
    state: RunState, examples: AllExamples, unseen_by_table: Mapping[str, float], backend: Backend
) -> dict[str, float]:
    """Return, for each feature that holds ids, the share of its ids' occurrences that have no row.

    Scoring has counted those by table. A feature that shares its table, or is a two-tower model's, needs a sample.
    """
    features = examples.schema.features
    tables = [state.job.columns[feature.name].table or feature.name for feature in features]
    readers = dict(zip(*np.unique(tables, return_counts=True), strict=True))
    shares = {}
    to_sample = []
    for field, (feature, table) in enumerate(zip(features, tables, strict=True)):
        if feature.role not in _ROLES_WITH_IDS:
            continue
        if readers[table] > 1 or examples.schema.retrieval:
            to_sample.append(field)
        elif table in unseen_by_table:
            shares[feature.name] = unseen_by_table[table]
    if not to_sample:
        return shares

    specs = backend.specs
    for field, (ids, counts) in zip(to_sample, spread.run(_sampled_ids, examples, to_sample), strict=True):
        table = tables[field]
        if len(ids):
            unique_ids = UniqueIds((table,), np.array([specs[table].dim]), np.array([0, len(ids)]), ids, counts)
            [rows] = backend.pull([unique_ids], train=False)
            shares[features[field].name] = UnseenIds.among(unique_ids, rows, backend).shares()[table]
    return shares


@spread.task
def _sampled_ids(examples: AllExamples, fields: list[int]) -> list[tuple[Ids, Indices]]:
    """Return each field's distinct ids in a sample of the examples, with how often they occur."""
    rows = len(examples.dataset)
    numbers = sampler.stratified_sample(rows, min(rows, _EXAMPLES_SAMPLED), 0, "drift", sampler.FEW_BLOCKS_SAMPLED)
    sample = concatenate(list(examples.read(Share(0, numbers))))
    distinct = (np.unique(sample.field(field).ids, return_counts=True) for field in fields)
    return [(ids, counts.astype(np.uint32)) for ids, counts in distinct]


def _rounded(shares: Mapping[str, float]) -> dict[str, float]:
    """Keep a manifest small. A share that isn't 0 or 1 never becomes so."""
    rounded = {}
    for name, share in shares.items():
        nearest_end = min(share, 1 - share)
        digits = 3 - math.floor(math.log10(nearest_end)) if nearest_end else 0
        rounded[name] = round(share, digits)
    return rounded
