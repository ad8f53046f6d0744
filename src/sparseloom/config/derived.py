"""The features that are no column of the data: the parts of --time, and the crosses."""

from collections.abc import Sequence
from typing import get_args

from sparseloom import notices
from sparseloom.config.features import column_section, missing_words
from sparseloom.config.job import Job
from sparseloom.data.cells.rules import MISSING, CellRules
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn, TimePart, part_name, parts_shown_by
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.time_forms import settle_time
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, choices


def derived_names(job: Job) -> list[str]:
    """Return the names that a job's settings may use beside those of the columns."""
    return [*time_parts(job), *map(cross_name, job.cross)]


def crossed_names(job: Job) -> set[str]:
    """Return the features that take part in a cross."""
    return {name for cross in job.cross for name in cross}


def time_parts(job: Job) -> dict[str, TimePart]:
    """Return the features that --time offers, by name."""
    if job.time is None:
        return {}
    return {part_name(job.time, part): part for part in get_args(TimePart)}


def with_time(job: Job, schema: Schema, profiler: Profiler) -> Schema:
    """Return the schema with the column of --time, and with its hour and weekday as far as they are wanted."""
    if job.time is None:
        return schema
    rules = CellRules(missing_numbers=tuple(dict.fromkeys((*MISSING, *missing_words(job)))))
    declared = TimeColumn(name=job.time, order=job.date_order, rules=rules)
    sample = list(profiler.sample([job.time], SAMPLE_ROWS, job.seed))
    time, instants = settle_time(declared, sample, profiler.locate)
    if time.is_ordinal:
        notices.note(f'"{job.time}" holds plain numbers, which give the rows an order, but no hour or weekday.')

    sees_only_first_rows = job.days is not None or job.no_shuffle  # Those may all be of the hour after midnight.
    shown_parts = get_args(TimePart) if sees_only_first_rows else parts_shown_by(instants)
    is_a_feature = any(feature.name == job.time for feature in schema.features)
    wants_all = job.features is None or (job.time in job.features and not is_a_feature)
    named = {*(job.features or ()), *job.columns, *job.counts, *crossed_names(job)}
    features = []
    for name, part in time_parts(job).items():
        is_ignored = name in job.ignore or column_section(job, name).role == "ignore"
        if is_ignored or not (wants_all or name in named):
            continue
        if time.is_ordinal and name in named:
            raise InputError(f'There is no "{name}", as "{job.time}" holds plain numbers and no dates or times.')
        if not time.is_ordinal and (part in shown_parts or name in named):
            features.append(Feature(name=name, role="categorical", source=job.time, time_part=part))
    return schema.model_copy(update={"time": time, "features": (*schema.features, *features)})


def crossed(schema: Schema, crosses: Sequence[Sequence[str]]) -> Schema:
    """Return the schema with these crosses after all its features, or refuse one that can't be made."""
    features = {feature.name: feature for feature in schema.features}
    for parts in crosses:
        for name in parts:
            _check_part(name, features)
        if any(set(parts) == set(feature.crossed) for feature in features.values()):
            raise InputError(f"--cross {','.join(parts)} is given twice. Give it once.")
        features[cross_name(parts)] = Feature.cross_of([features[name] for name in parts])
    return schema.model_copy(update={"features": tuple(features.values())})


def _check_part(name: str, features: dict[str, Feature]) -> None:
    column, _, part = name.rpartition(":")
    if name not in features and column and part in get_args(TimePart):
        raise InputError(
            f'--cross names "{name}", which is no feature. It takes --time {column}, and times that show the {part}.'
        )
    if name not in features:
        crossable = [feature.name for feature in features.values() if feature.may_be_crossed]
        raise InputError(f'--cross names "{name}", which is no feature. {choices(name, crossable)}')
    feature = features[name]
    if not feature.may_be_crossed:
        kind = "cross" if feature.crossed else "position" if feature.role == "position" else "vector"
        raise InputError(
            f'--cross names "{name}", which is a {kind}. Only ids, numbers, lists and text can be crossed.'
        )


def with_crosses(job: Job, schema: Schema, crosses: Sequence[Sequence[str]]) -> tuple[Job, Schema]:
    """Return a settled job and its schema as they would be with these further --cross flags. No data is read."""
    schema = crossed(schema, crosses)
    columns = dict(job.columns)
    for feature in schema.features[len(columns) :]:
        columns[feature.name] = column_section(job, feature.name).model_copy(update={"role": feature.role})
    settings = {"cross": (*job.cross, *map(tuple, crosses)), "features": tuple(columns), "columns": columns}
    return job.model_copy(update=settings), schema
