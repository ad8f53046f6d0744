"""What a survey has made of each column and derived feature, why, and which flag overrides that."""

from typing import NamedTuple

from sparseloom.config.features import FeatureSurvey
from sparseloom.config.job import Job
from sparseloom.config.labels import declared_task
from sparseloom.config.reading import history_flags
from sparseloom.config.roles import Roles, named_roles
from sparseloom.config.tower_columns import OF_ONE_USER, OF_THE_EVENT, tower_features
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats import criteo
from sparseloom.data.formats.base import UNNAMED
from sparseloom.data.label import Label
from sparseloom.data.profiling.cell_forms import Form
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.left_out import DATES, ROW_NUMBERS, TIMESTAMPS
from sparseloom.data.schema import Schema
from sparseloom.training.inputs.prepare import Survey

_AS_GIVEN = "as given"


class Choice(NamedTuple):
    """Such as `Choice("numeric", "a quantity's name", "--categorical")`. What the user has chosen has no `override`."""

    role: str
    reason: str
    override: str = ""


def choices_of(job: Job, roles: Roles, survey: Survey) -> dict[str, Choice]:
    """Return the choice for each of the data's columns, in their order, and then for each derived feature."""
    schema = survey.schema
    choices = {name: _unused(name, job, roles) for name in (*roles.all_columns, *roles.used_columns)}

    # Of a column's several uses, the last one here is shown.
    choices |= {name: Choice("key", "--history goes by it") for flag in history_flags(job) for name in flag}
    choices |= {join.key: Choice("key", "--join goes by it") for join in schema.joins}
    if schema.group:
        choices[schema.group] = Choice("group", _AS_GIVEN)
    if schema.time:
        choices[schema.time.name] = Choice("time", _AS_GIVEN)
    if schema.weight:
        choices[schema.weight] = _weight(job)
    for feature in schema.features:
        is_column = feature.name in roles.features
        choices[feature.name] = _column(feature, job, roles, survey) if is_column else _derived(feature)
    choices |= {label.name: _label(label, job) for label in schema.labels}
    return choices | _towers(schema, job, choices)


def _unused(name: str, job: Job, roles: Roles) -> Choice:
    content = roles.left_out.get(name)
    role = f"ignored ({content})"
    if content in (DATES, TIMESTAMPS):
        return Choice(role, "later rows won't have them", "--time, --categorical")
    if content == ROW_NUMBERS:
        return Choice(role, "later rows won't have them", "--categorical, --numeric")
    if content == OF_THE_EVENT:
        return Choice(role, "of neither the user nor the item", "--user-features, --item-features")
    if content == OF_ONE_USER:
        return Choice(role, "it would be learnt by heart", "--user-features")
    if content is not None and job.item is not None:
        return Choice(role, "every row counts as an event", "--weight")
    if content is not None:
        return Choice(role, "it may give the label away", "--categorical, --numeric")

    if name in job.ignore or named_roles(job.given()).get(name) == "ignore":
        return Choice("ignored", _AS_GIVEN)
    if job.features is not None:
        return Choice("ignored", "not in --features")
    if name.startswith(UNNAMED):
        return Choice("ignored", "it has no name", "--columns")
    return Choice("ignored", "by the format", "--categorical, --numeric")


def _weight(job: Job) -> Choice:
    if job.weight is not None:
        return Choice("weight", _AS_GIVEN)
    return Choice("weight", "by the format" if job.item is None else "it says which rows are events", "--ignore")


def _label(label: Label, job: Job) -> Choice:
    role = f"label ({label.task})"
    if not (job.label or job.labels):
        return Choice(role, "a label's name", "--label, --task")
    is_all_given = label.positive is not None or declared_task(job, label.name) is not None
    return Choice(role, _AS_GIVEN, "" if is_all_given else "--task")


def _column(feature: Feature, job: Job, roles: Roles, survey: Survey) -> Choice:
    name = feature.name
    role = _role(feature, survey.features)
    if name in named_roles(job.given()) or (name in job.columns and job.columns[name].transform):
        return Choice(role, _AS_GIVEN)
    if any(name in flag for flag in history_flags(job)):
        return Choice(role, "--history goes by it")

    reading = survey.features.readings.get(name)
    if reading is not None:
        override = {"ids": "--numeric", "quantity": "--categorical", "both": "--categorical, --numeric"}[reading.kind]
        return Choice(role, reading.reason, override)
    if name in roles.declared:
        reason = "one of Criteo's counts" if name in criteo.counts_among(roles.all_columns) else "as it is stored"
        return Choice(role, reason, "--numeric" if feature.role == "categorical" else "--categorical")

    [form] = [form for form in survey.features.forms if form.name == name]
    return Choice(role, *_guess(feature, form, survey.profiler.stats.get(name)))


def _role(feature: Feature, features: FeatureSurvey) -> str:
    reading = features.readings.get(feature.name)
    if reading is not None and reading.kind == "both":
        return "categorical + numeric"
    return "numeric (vector)" if feature.vector_edges else feature.role


def _guess(feature: Feature, form: Form, stats: ColumnStats | None) -> tuple[str, str]:
    """Return the reason and the override for a role that follows from how the cells are written."""
    if feature.vector_size:
        other = "--numeric" if feature.role == "vector" else "--vector"
        return f"lists of {feature.vector_size:,} numbers", f"{other}, --multi"
    if feature.role == "weighted":
        return "lists of ids with weights", "--multi"
    if feature.role == "multi":
        return "lists", "--sequence, --categorical" if form.role else "--sequence"
    if feature.role == "numeric":
        return f'numbers in "{form.rules.units[0]}"' if form.rules.units else "fractions", "--categorical"

    assert stats is not None
    if not (stats["number"] or stats["text"]):
        return "blank so far", "--numeric"
    return ("text", "--text, --multi") if stats["text"] else ("whole numbers", "--numeric")


def _derived(feature: Feature) -> Choice:
    if feature.crossed:
        return Choice(feature.role, "made by --cross")
    if feature.time_part:
        return Choice(feature.role, "made by --time", "--ignore")
    if feature.is_second_reading:
        return Choice(feature.role, "its column's second reading", "--ignore")
    return Choice(feature.role, "made by --history", "--ignore")


def _towers(schema: Schema, job: Job, choices: dict[str, Choice]) -> dict[str, Choice]:
    """Return the choices of a two-tower model's features again, each with its tower."""
    if schema.retrieval is None:
        return {}
    changed = {}
    for tower, names in tower_features(schema).items():
        other_tower = "--item-features" if tower == "user" else "--user-features"
        for name in names:
            role, reason, override = choices[name]
            is_guessed = name in schema.columns and name not in (*job.user_features, *job.item_features)
            overrides = filter(None, [override, other_tower if is_guessed else ""])
            changed[name] = Choice(f"{role} ({tower} tower)", reason, ", ".join(overrides))
    changed[schema.retrieval.user] = Choice("user", _AS_GIVEN)
    changed[schema.retrieval.item] = Choice("item", _AS_GIVEN)
    return changed
