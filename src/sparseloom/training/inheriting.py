"""The settings of a run that starts from an old one: the old job's, with the flags that were given laid over them."""

from collections.abc import Collection, Sequence
from typing import Any

from sparseloom.config.job import ColumnReading, ColumnSettings, Job
from sparseloom.config.roles import options_of
from sparseloom.data.joins import SideFile
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN
from sparseloom.training.resume import named_roles
from sparseloom.training.state import RunState

Plain = dict[str, Any]

_READING = ("format", "encoding", "column_names", "on_bad_rows", "decimal", "join", "missing", "pad")
_LIFE_OF_ROWS = ("dtype", "admit_after", "max_rows")
_BY_DAY = ("decay", "average", "min_show", "max_idle_days", "evict_both", "keep", "require_success")
_RATE_OF = {"optimizer": "lr", "dense_optimizer": "dense_lr", "wide_optimizer": None}
_OF_THE_LOSS = ("l2", "init_std", "batch_size", "slice_size", "negative_rate", "no_shuffle")
_UNLESS_DEFAULTED = ("legacy_encoding", "escape", "allow_unmatched")
_ABOUT_COLUMNS = ("counts", "fold")


def job_for(command: Job, unset: Collection[str], old: RunState) -> Job:
    """Return the command's job, with the old run's value for each setting that is about no column in particular."""
    stored = old.job.to_dict()
    inherited = {key: stored[key] for key in (*_READING, *_LIFE_OF_ROWS) if key in stored}
    inherited |= {key: old.given[key] for key in _UNLESS_DEFAULTED if key in old.given}
    if old.guesses.legacy_encoding:
        inherited["legacy_encoding"] = old.job.legacy_encoding
    if command.days and old.job.days:
        inherited |= {key: stored[key] for key in _BY_DAY if key in stored}
    inherited |= _sizes(command, old.job)
    if inherited.get("model", command.model) == old.job.model:
        inherited |= _training(command, old)
    return _under(command, unset, inherited)


def flags_for(job: Job, old: RunState | None) -> Plain:
    """Return the old run's flags that hold in this job, so that they aren't taken for defaults and chosen anew."""
    if old is None:
        return {}
    given = job.given()
    told = {*old.given, *(key for key, rate in _RATE_OF.items() if rate in old.given)}
    return {key: given[key] for key in (*_UNLESS_DEFAULTED, *_OF_THE_LOSS, *_RATE_OF) if key in told and key in given}


def with_columns(job: Job, unset: Collection[str], old: RunState, data: Any) -> Job:
    """Return the job with the old run's label, roles and choice of features, as far as the data has those columns."""
    present = _columns_of(job, old, data)
    job = _under(job, unset, _targets(job, old, present))
    targets = {*job.label, *job.labels, job.weight}

    features = [name for name in old.job.columns if name in present and name not in (*job.ignore, *targets)]
    if job.features is not None:
        features = [name for name in features if name in job.features]
    inherited: Plain = {key: [name for name in getattr(old.job, key) if name in features] for key in _ABOUT_COLUMNS}
    settings = _under(job, unset, inherited).given()
    settings["columns"] = settings.get("columns", {}) | {name: _column(job, old, name) for name in features}

    if _keeps_choice_of_features(job, unset, old):
        wanted = {*old.job.columns, *targets, *named_roles(settings)}
        # A run from before `known_columns` was stored may have left out any column.
        left_out = [name for name in old.known_columns or present if name in present and name not in wanted]
        settings["ignore"] = list(dict.fromkeys([*job.ignore, *left_out]))
    return Job.of(settings)


def _under(job: Job, unset: Collection[str], inherited: Plain) -> Job:
    """Return the job with the inherited settings that it neither gives nor unsets."""
    return Job.of({key: value for key, value in inherited.items() if key not in unset} | job.given())


def _targets(job: Job, old: RunState, present: Collection[str]) -> Plain:
    """Return the old run's labels, weight and group, unless the command has other uses for those columns."""
    inherited: Plain = {"group": old.job.group}
    if old.job.weight not in (*job.ignore, *job.label, *(job.features or ()), *named_roles(job.given())):
        inherited["weight"] = old.job.weight

    labels = job.label or tuple(job.labels) or old.job.label
    if labels != old.job.label or not all(name in present for name in labels):
        return inherited
    inherited["label"] = labels
    if job.task is None and job.positive is None:
        inherited["labels"] = {name: label.model_dump(exclude_none=True) for name, label in old.job.labels.items()}
        for label in inherited["labels"].values():
            if label["task"] == "binary":  # The data shows this, and naming it would turn off the checks on the label.
                del label["task"]
    return inherited


def _sizes(command: Job, old: Job) -> Plain:
    """Return the old model's kind and sizes, as far as they apply to the new one."""
    is_same_kind = command.model == old.model if "model" in command.model_fields_set else old.model in BUILT_IN
    if is_same_kind:
        sizes = {"model": old.model, "dim": old.dim, "hidden": old.hidden}
    else:
        sizes = {"dim": old.dim if old.dim > 1 else None}
    return {key: value for key, value in sizes.items() if value is not None}


def _training(command: Job, old: RunState) -> Plain:
    """Return the optimizers and what the old run was told of its loss. Defaults are chosen anew, for the new data."""
    inherited = {key: old.given[key] for key in _OF_THE_LOSS if key in old.given}
    for key, rate in _RATE_OF.items():
        stored, given = getattr(old.job, key), getattr(command, key)
        if stored is None or given is not None:
            continue
        kind = {name: stored[name] for name in ("name", "rowwise") if name in stored}
        inherited[key] = old.given.get(key, {}) | kind
        if rate in old.given:
            inherited[key]["lr"] = stored["lr"]
    return inherited


def _columns_of(job: Job, old: RunState, data: Any) -> Sequence[str]:
    """Return the columns of the data and its joined files, spelled as the old run spells them."""
    options = options_of(job)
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


def _keeps_choice_of_features(job: Job, unset: Collection[str], old: RunState) -> bool:
    """Return whether the columns that the old run left out stay out. A new `--ignore` replaces the old one."""
    if job.features is not None or "features" in unset or "ignore" in unset:
        return False
    return "ignore" not in job.model_fields_set or "features" in old.given


def _column(job: Job, old: RunState, name: str) -> Plain:
    """Return a column's old settings under its new ones. With another role, it is read afresh."""
    stored = old.job.columns[name]
    kept = {"dim", *_LIFE_OF_ROWS}
    is_blank_guess = name in old.guesses.unsettled and name in old.guesses.roles
    if named_roles(job.given()).get(name, stored.role) == stored.role and not is_blank_guess:
        kept |= ColumnReading.model_fields.keys()
    if job.separator is not None:
        kept.discard("separator")
    section = job.columns.get(name, ColumnSettings())
    return stored.model_dump(include=kept, exclude_none=True) | section.model_dump(exclude_none=True)
