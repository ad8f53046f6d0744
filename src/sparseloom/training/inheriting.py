"""The settings of a run that starts from an old one: the old job's, with the flags that were given laid over them.

Most settings follow the `Inherit` that their field declares. The model, the optimizers, the labels and the columns have
rules of their own here.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from sparseloom.config.about import Inherit
from sparseloom.config.derived import crossed_names, time_parts
from sparseloom.config.histories import items_by_history
from sparseloom.config.job import OPTIMIZERS, RATES, SETTINGS, ColumnReading, ColumnSettings, Job
from sparseloom.config.reading import reader_options
from sparseloom.config.roles import named_roles
from sparseloom.config.whole_numbers import BUCKETS, ignored_buckets
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.histories.history import history_name
from sparseloom.data.join_files import SideFile
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.models.catalog import TWO_TOWER, is_built_in
from sparseloom.training.state import RunState

_Settings: TypeAlias = dict[str, Any]

_OF_A_COLUMNS_TABLE = ("dim", "dtype", "admit_after", "max_rows")
"""What a column inherits whatever its new role."""


def job_for(flags: Job, unset: Collection[str], old: RunState) -> Job:
    """Return the command's job, with the old run's value for each setting that is about no column in particular."""
    stored = old.job.to_dict()
    inherited = _with_rule(Inherit.ALWAYS, stored) | _with_rule(Inherit.IF_GIVEN, old.given)
    if old.guesses.legacy_encoding:
        inherited["legacy_encoding"] = old.job.legacy_encoding
    if flags.days and old.job.days:
        inherited |= _with_rule(Inherit.IF_DAILY, stored)

    if not (flags.label or flags.labels) and flags.given().get("model", TWO_TOWER) == TWO_TOWER:
        inherited |= {name: stored[name] for name in ("user", "item") if name in stored}

    inherited |= _model_and_sizes(flags, old.job)
    if inherited.get("model", flags.model) == old.job.model:
        inherited |= _with_rule(Inherit.IF_GIVEN_AND_SAME_MODEL, old.given)
        inherited |= _optimizers(flags, old)
    return _filled_in(flags, unset, inherited)


def flags_for(job: Job, old: RunState) -> _Settings:
    """Return the old run's flags that hold in this job, so that they aren't taken for defaults and chosen anew."""
    settings = job.given()
    candidates = _with_rule(Inherit.IF_GIVEN, settings) | _with_rule(Inherit.IF_GIVEN_AND_SAME_MODEL, settings)
    candidates |= {name: settings[name] for name in OPTIMIZERS if name in settings}
    return {name: value for name, value in candidates.items() if name in old.given or RATES.get(name) in old.given}


def with_columns(job: Job, unset: Collection[str], old: RunState, data: Any) -> Job:
    """Return the job with the old run's label, roles and choice of features, as far as the data has those columns."""
    present = _columns_of(data, job, old)
    job = _filled_in(job, unset, _targets(job, old, present))
    targets = {name for name in (*job.label, *job.labels, job.weight, job.user) if name}

    features = [name for name in old.job.columns if name in present and name not in (*job.ignore, *targets)]
    if job.features is not None:
        features = [name for name in features if name in job.features]
    features += _second_readings(job, old, features)
    job = _filled_in(job, unset, _time(job, unset, old, present))
    features += _time_parts(job, old)
    features += [name for name in _histories(job, old) if name in old.job.columns and name not in job.ignore]
    job = _filled_in(job, unset, _crosses(old, features))
    features += [name for name in map(cross_name, job.cross) if name in old.job.columns]

    old_lists = _with_rule(Inherit.FOR_SHARED_COLUMNS, dict(old.job))
    shared_lists = {key: [name for name in names if name in features] for key, names in old_lists.items()}
    settings = _filled_in(job, unset, shared_lists | _towers(job, old, features)).given()
    if job.item is not None and job.item == old.job.item:
        features.append(history_name(job.item))
    settings["columns"] = settings.get("columns", {}) | {name: _column(job, old, name) for name in features}

    if _keeps_choice_of_features(job, unset, old):
        wanted = {*old.job.columns, *targets, *named_roles(settings)}
        wanted |= {name for name in (old.job.user, job.item, *job.user_features, *job.item_features) if name}
        # A run from before `known_columns` was stored may have left out any column.
        old_columns = old.known_columns or present
        left_out = [name for name in old_columns if name in present and name not in wanted]
        if job.time == old.job.time:
            left_out += [name for name in time_parts(job) if name not in wanted and name not in crossed_names(job)]
        left_out += _histories_left_out(job, old, wanted)
        settings["ignore"] = list(dict.fromkeys([*job.ignore, *left_out]))
    return Job.of(settings)


def _with_rule(rule: Inherit, settings: Mapping[str, Any]) -> _Settings:
    """Return those of the settings that are inherited by this rule."""
    return {name: settings[name] for name, about in SETTINGS.items() if about.inherit is rule and name in settings}


def _filled_in(job: Job, unset: Collection[str], inherited: _Settings) -> Job:
    """Return the job with the inherited settings that it neither gives nor unsets."""
    wanted = {name: value for name, value in inherited.items() if name not in unset}
    return Job.of(wanted | job.given())


def _model_and_sizes(flags: Job, old: Job) -> _Settings:
    """Return the old model's kind and sizes, as far as they apply to the new one."""
    # What a checkpoint names is never imported, so only a built-in model is taken over unasked.
    names_a_model = "model" in flags.model_fields_set
    is_same_kind = flags.model == old.model if names_a_model else is_built_in(old.model)
    if old.item is not None:
        is_same_kind = is_same_kind and not (flags.label or flags.labels)
    elif flags.item is not None:
        is_same_kind = False
    if not is_same_kind:
        return {"dim": old.dim} if old.dim > 1 else {}
    settings: _Settings = {"model": old.model, "dim": old.dim}
    if old.hidden is not None:
        settings["hidden"] = old.hidden
    return settings


def _optimizers(flags: Job, old: RunState) -> _Settings:
    """Return each old optimizer's kind, and what it was told. Its defaults are chosen anew, for the new data."""
    inherited = {}
    for name in OPTIMIZERS:
        stored = getattr(old.job, name)
        if stored is None or getattr(flags, name) is not None:
            continue
        kind = {key: stored[key] for key in ("name", "rowwise") if key in stored}
        optimizer = old.given.get(name, {}) | kind
        if RATES.get(name) in old.given:
            optimizer["lr"] = stored["lr"]
        inherited[name] = optimizer
    return inherited


def _columns_of(data: Any, job: Job, old: RunState) -> Sequence[str]:
    """Return the columns of the data and its joined files, spelled as the old run spells them."""
    options = reader_options(job)
    options = options._replace(known=[*options.known, *old.known_columns, *old.job.columns, *old.job.label])
    source = Source(data, options)
    source.discover()
    try:
        sides = [SideFile(join, options) for join in job.join]
    except InputError as error:
        if job.join != old.job.join:
            raise
        raise InputError(f"{error} The old run joined that file. Give another --join, or --unset join.") from None
    return [*source.columns, *(name for side in sides for name in side.columns)]


def _targets(job: Job, old: RunState, present: Collection[str]) -> _Settings:
    """Return the old run's labels, weight and group, unless the command has other uses for those columns."""
    inherited: _Settings = {"group": None if job.item else old.job.group}
    used_otherwise = {*job.ignore, *job.label, *(job.features or ()), *named_roles(job.given())}
    if old.job.weight not in used_otherwise:
        inherited["weight"] = old.job.weight

    labels = job.label or tuple(job.labels) or old.job.label
    if job.item is not None or labels != old.job.label or not all(name in present for name in labels):
        return inherited
    inherited["label"] = labels

    if job.task is None and job.positive is None:
        sections = {name: label.model_dump(exclude_none=True) for name, label in old.job.labels.items()}
        for section in sections.values():
            if section["task"] == "binary":  # The data shows this, and naming it would turn off the label's checks.
                del section["task"]
        inherited["labels"] = sections
    return inherited


def _second_readings(job: Job, old: RunState, features: Collection[str]) -> list[str]:
    """Return the old run's buckets of the columns that stay ids, unless the command now asks for one reading."""
    named = named_roles(job.given())
    columns = [name for name in old.encoding.read_both_ways if name in features and name not in named]
    names = [name + BUCKETS for name in columns if old.job.columns[name].role == "categorical"]
    return [name for name in names if name not in ignored_buckets(job)]


def _time(job: Job, unset: Collection[str], old: RunState, present: Collection[str]) -> _Settings:
    """Return the old run's --time if the data has that column, with the order of day and month that it had."""
    time = old.encoding.time
    if time is None or "time" in unset or time.name not in present or job.time not in (None, time.name):
        return {}
    return {"time": time.name, "date_order": time.order}


def _time_parts(job: Job, old: RunState) -> list[str]:
    """Return the old run's hour and weekday, as far as the new one has them."""
    names = [name for name in time_parts(job) if name in old.job.columns and name not in job.ignore]
    return [name for name in names if job.features is None or name in job.features]


def _histories(job: Job, old: RunState) -> list[str]:
    """Return the columns that a --history of both runs can give."""
    shared = old.job.model_copy(update={"history": tuple(text for text in old.job.history if text in job.history)})
    binary_labels = [label.name for label in old.encoding.labels if label.task == "binary" and label.name in job.label]
    return list(items_by_history(shared, binary_labels))


def _histories_left_out(job: Job, old: RunState, wanted: Collection[str]) -> list[str]:
    """Return those that the old run did without. With other labels the choice is made anew."""
    if job.label != old.job.label:
        return []
    return [name for name in _histories(job, old) if name not in wanted and name not in crossed_names(job)]


def _crosses(old: RunState, features: Collection[str]) -> _Settings:
    """Return the old run's crosses whose features the new one still has."""
    crosses = [cross for cross in old.job.cross if set(cross) <= set(features)]
    return {"cross": crosses} if crosses else {}


def _towers(job: Job, old: RunState, features: Collection[str]) -> _Settings:
    """Return the lists that keep each feature in the tower that its rows were trained for."""
    if job.item is None:
        return {"user_features": [], "item_features": []}
    retrieval = old.encoding.retrieval
    if retrieval is None:
        return {"counts": []}
    placed = {job.item, retrieval.history, *job.user_features, *job.item_features}
    kept = [name for name in features if name not in placed]
    of_item = [name for name in kept if name in retrieval.item_features]
    return {"item_features": of_item, "user_features": [name for name in kept if name not in of_item]}


def _keeps_choice_of_features(job: Job, unset: Collection[str], old: RunState) -> bool:
    """Return whether the columns that the old run left out stay out. A new `--ignore` replaces the old one."""
    if job.features is not None or "features" in unset or "ignore" in unset:
        return False
    return "ignore" not in job.model_fields_set or "features" in old.given


def _column(job: Job, old: RunState, name: str) -> _Settings:
    """Return a column's old settings with its new ones laid over them. With another role, it is read afresh."""
    stored = old.job.columns[name]
    keeps_role = named_roles(job.given()).get(name, stored.role) == stored.role
    was_blank_guess = name in old.guesses.unsettled and name in old.guesses.roles

    kept = set(_OF_A_COLUMNS_TABLE)
    if keeps_role and not was_blank_guess:
        kept |= ColumnReading.model_fields.keys()
    if job.separator is not None:
        kept.discard("separator")

    section = job.columns.get(name, ColumnSettings())
    return stored.model_dump(include=kept, exclude_none=True) | section.model_dump(exclude_none=True)
