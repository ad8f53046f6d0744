"""What a daily run's first day left open, settled by the days that follow.

A column that was blank or had one value gets its role and buckets when it varies. The default batch and the buckets are
sized again by a day with several times the rows. A day that contradicts a guessed role is refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.features import NO_PADDING, Finding, resurvey
from sparseloom.config.job import Job
from sparseloom.config.roles import named_roles
from sparseloom.data import spread
from sparseloom.data.bad_rows import BadCell, shown
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.features.feature import Feature
from sparseloom.data.joins import apply_joins, source_columns
from sparseloom.data.profiling.left_out import find_left_out
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.store.backend import Backend
from sparseloom.training.daily import carrying
from sparseloom.training.inputs import prepare
from sparseloom.training.state import Guesses, RunState

_GROWTH = 4
"""A day with this many times the rows doubles the default batch."""

_READ_AS = {
    "categorical": "ids",
    "numeric": "numbers",
    "multi": "lists of ids",
    "weighted": "weighted ids",
    "vector": "vectors",
}


def settled(state: RunState, dataset: IndexedDataset, day: str) -> RunState:
    """Return the state with the job, schema and guesses under which this day is to be trained on."""
    source = dataset.source
    job = state.job
    schema = state.encoding
    guesses = state.guesses
    rows = min(len(dataset), defaults.HEAD_ROWS) if job.no_shuffle else len(dataset)
    has_grown = guesses.rows is not None and rows >= _GROWTH * guesses.rows
    named = named_roles(state.given)

    still_guessed = [name for name in guesses.roles if name not in named]
    _check_numbers(schema, still_guessed, dataset, day)
    _check_times(state, [name for name in still_guessed if has_grown or name in guesses.unsettled], dataset, day)
    questions = _questions(state, named, has_grown)
    only_checked = [name for name, role in questions.items() if role is None and name not in guesses.unsettled]
    for name in _typed_as_integers(only_checked, dataset):
        del questions[name]
    findings = _findings(state, dataset, questions)
    features: list[Feature] = []
    for feature in schema.features:
        now = feature
        if feature.crossed:  # A part may have become a list.
            by_name = {earlier.name: earlier for earlier in features}
            now = Feature.cross_of([by_name[name] for name in feature.crossed])
        elif feature.name in findings:
            now = _feature_after(findings[feature.name], feature, state, feature.name in named, day)
        if now is not feature:
            job = _with_feature(job, now)
        features.append(now)

    if has_grown:
        assert guesses.rows is not None
        job = defaults.resized(job, schema, guesses.rows, rows, state.given)
        if job.batch_size != state.job.batch_size:
            notices.note(
                f"{day} is much larger than the days before, so from now on a batch is {job.batch_size:,} rows."
            )

    shows_encoding = job.legacy_encoding is None and source.legacy_encoding is not None
    if shows_encoding:
        job = job.model_copy(update={"legacy_encoding": source.legacy_encoding})

    still_open = Guesses(
        roles=still_guessed,
        unsettled=[name for name in guesses.unsettled if not (name in findings and findings[name].varies)],
        rows=rows if has_grown else guesses.rows,
        legacy_encoding=guesses.legacy_encoding or shows_encoding,
    )
    schema = schema.model_copy(update={"features": tuple(features)})
    return state.model_copy(update={"job": job, "encoding": schema, "guesses": still_open})


@spread.task
def check_guesses(state: RunState, inherited: Sequence[str], dataset: IndexedDataset) -> None:
    """Refuse data that contradicts a role which an old run guessed, and this one has taken over."""
    guessed_ids = [name for name in inherited if state.job.columns[name].role == "categorical"]
    findings = _findings(state, dataset, dict.fromkeys(guessed_ids))
    for finding in findings.values():
        if finding.feature.role != "categorical" and not _is_read_as_numbers_too(finding.feature, state.encoding):
            raise _contradiction(finding.feature, dataset.source.name)


def carry_rows(backend: Backend, job: Job, before: Schema, after: Schema) -> None:
    """Fit the tables to features whose ids have changed their meaning.

    A new bucket starts with the weights of the old one that held its numbers. Between ids and numbers nothing carries,
    and nor does anything in a cross.
    """
    changed: set[str] = set()
    for old, new in zip(before.features, after.features, strict=True):
        if (_is_numeric(old), old.edges) == (_is_numeric(new), new.edges) and changed.isdisjoint(new.crossed):
            continue
        changed.add(new.name)
        table = job.columns[new.name].table or new.name
        pairs = carrying.bucket_pairs(old, new) if _is_numeric(old) and _is_numeric(new) else carrying.NO_PAIRS
        carrying.carry_rows(backend, table, carrying.Overlap.of(pairs))


def _questions(state: RunState, named: Mapping[str, str], has_grown: bool) -> dict[str, str | None]:
    """Return the features to look at again, each with the role to fit it to, or None to guess that afresh."""
    questions: dict[str, str | None] = {}
    histories = {history.name for history in state.encoding.histories}  # A day's files have no such column.
    for feature in state.encoding.column_features:
        name = feature.name
        if name in histories:
            continue
        is_guess = name in state.guesses.roles
        if is_guess and named.get(name, feature.role) != feature.role:
            questions[name] = named[name]
        elif is_guess and name not in named and feature.role == "categorical":
            questions[name] = None
        elif name in state.guesses.unsettled or (has_grown and feature.edges) or _padding_may_change(state, feature):
            questions[name] = feature.role
    return questions


def _declared_padding(job: Job, name: str) -> str | None:
    return job.columns[name].pad or job.pad


def _padding_may_change(state: RunState, feature: Feature) -> bool:
    """Return whether a list column follows a flag, or has shown no padding yet in a run that goes on guessing."""
    if feature.role not in ("multi", "sequence"):
        return False
    declared = _declared_padding(state.job, feature.name)
    if declared is not None:
        return feature.rules.pad != (None if declared.lower() == NO_PADDING else declared)
    return feature.rules.pad is None and state.guesses.rows is not None


def _note_padding(before: Feature, after: Feature, day: str) -> None:
    if after.rules.pad not in (None, before.rules.pad):
        notices.note(
            f'From {day} on, the padding "{after.rules.pad}" in "{after.name}" is dropped. To keep it, pass --pad none.'
        )


def _check_times(state: RunState, names: Sequence[str], dataset: IndexedDataset, day: str) -> None:
    """Refuse a day that shows a feature to hold what a first day would have left out, such as timestamps."""
    names = [name for name in names if all(reader.has(name) for reader in dataset.source.readers)]
    if not names or "features" in state.given:
        return
    contents = find_left_out(lambda columns, count: dataset, names)
    useless = list(contents)
    if useless and len(useless) < len(state.encoding.features):
        name = useless[0]
        raise InputError(
            f'{day} shows that "{name}" holds {contents[name]}, which later rows won\'t have. To leave it out, pass '
            f"--drop-columns {name}. To go on with it, pass --categorical {name}."
        )


def _typed_as_integers(names: Sequence[str], dataset: IndexedDataset) -> list[str]:
    """Return the columns that have an integer type in every file. Those hold ids, and needn't be read to tell."""
    names = [name for name in names if all(not reader.keyed and reader.has(name) for reader in dataset.source.readers)]
    if not names:
        return []
    first_rows = np.unique([start for start in dataset.source.starts if start < len(dataset)])
    schemas = [chunk.batch.schema for chunk in dataset.gather(first_rows, names)]
    return [name for name in names if all(pa.types.is_integer(schema.field(name).type) for schema in schemas)]


def _findings(state: RunState, dataset: IndexedDataset, questions: Mapping[str, str | None]) -> dict[str, Finding]:
    """Profile the columns of `questions` in these rows, each under the role that it is asked for."""
    if not questions:
        return {}
    columns = dict(state.job.columns)
    for name, role in questions.items():
        if role != columns[name].role:
            columns[name] = columns[name].model_copy(update={"role": role, "transform": None})
    job = state.job.model_copy(update={"columns": columns})
    return resurvey(job, state.encoding, dataset, list(questions), state.guesses.unsettled)


def _check_numbers(schema: Schema, guessed: Sequence[str], dataset: IndexedDataset, day: str) -> None:
    """Refuse a day on which a column that was taken for numbers is mostly text. A few such cells are just bad rows."""
    features = [feature for feature in schema.features if feature.name in guessed and _is_numeric(feature)]
    if not features:
        return
    first_rows = np.arange(min(len(dataset), prepare.SANITY_ROWS))
    chunk = next(dataset.take(first_rows, source_columns(schema.joins, [feature.name for feature in features])))
    batch = apply_joins(schema.joins, chunk, dataset.source.locate).batch
    for feature in features:
        name = feature.name
        try:
            feature.numbers(batch[name], schema.decimal)
        except BadCell as error:
            if error.wrong.mean() > 0.5:
                raise InputError(
                    f'"{name}" was taken for numbers, but most of it in {day} can\'t be read as before, such as '
                    f'"{shown(batch[name][error.position])}". Mend the data, or to read it as ids from there on, pass '
                    f"--categorical {name}."
                ) from None


def _feature_after(finding: Finding, feature: Feature, state: RunState, is_named: bool, day: str) -> Feature:
    """Return the feature as it is to be read from this day on, and say if that changes. Refuse a contradiction."""
    name = feature.name
    surveyed = finding.feature
    is_unsettled = name in state.guesses.unsettled
    may_change = has_own_rows(state.job, name)

    if surveyed.role == feature.role:
        if is_unsettled and finding.varies and not _is_numeric(feature):
            _note_padding(feature, surveyed, day)
            return surveyed
        if _padding_may_change(state, feature) and surveyed.rules.pad != feature.rules.pad:
            _note_padding(feature, surveyed, day)
            return Feature(**{**dict(feature), "rules": feature.rules.model_copy(update={"pad": surveyed.rules.pad})})
        if not (may_change and finding.varies and _is_numeric(feature)):
            return feature
        if is_unsettled:
            return surveyed
        is_crossed = any(name in other.crossed for other in state.encoding.features)
        if len(surveyed.edges) > len(feature.edges) and not is_crossed:  # A cross would lose what it has learnt.
            return Feature(**{**dict(feature), "edges": surveyed.edges})
        return feature

    if not is_named and _is_read_as_numbers_too(surveyed, state.encoding):
        return feature
    if not (is_named or is_unsettled):
        raise _contradiction(surveyed, day)
    if not may_change:
        raise InputError(
            f'"{name}" can\'t become {surveyed.role} on {day}, as its table is shared or frozen. Name it in '
            f"--{feature.role}, or start a new run with --init-from and --{surveyed.role}."
        )
    why = f"as --{surveyed.role} says" if is_named else "as it showed nothing before"
    notices.note(f'From {day} on, "{name}" is read as {_READ_AS.get(surveyed.role, surveyed.role)}, {why}.')
    return surveyed


def _is_read_as_numbers_too(surveyed: Feature, schema: Schema) -> bool:
    """Return whether the fractions that a survey has found are in a column that has buckets beside its ids."""
    return _is_numeric(surveyed) and not surveyed.is_list and surveyed.name in schema.read_both_ways


def _contradiction(surveyed: Feature, where: str) -> InputError:
    name = surveyed.name
    read_as = _READ_AS.get(surveyed.role, surveyed.role)
    held = "fractions" if surveyed.role == "numeric" else read_as
    return InputError(
        f'"{name}" was taken for ids, but in {where} it holds {held}. To read it as {read_as} from there on, pass '
        f"--{surveyed.role} {name}. To go on reading ids, pass --categorical {name}."
    )


def has_own_rows(job: Job, name: str) -> bool:
    """Return whether the column's table may be changed for its sake."""
    column = job.columns[name]
    readers = [other for other, settings in job.columns.items() if (settings.table or other) == (column.table or name)]
    return readers == [name] and not column.frozen and name not in job.frozen


def _with_feature(job: Job, feature: Feature) -> Job:
    reading: dict[str, Any] = feature.model_dump(include={"role", "transform", "length"})
    reading["separator"] = None if feature.separator == SEPARATOR else feature.separator
    column = job.columns[feature.name].model_copy(update=reading)
    return job.model_copy(update={"columns": {**job.columns, feature.name: column}})


def _is_numeric(feature: Feature) -> bool:
    return feature.role == "numeric"
