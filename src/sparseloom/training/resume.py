"""The one way to resume: the stored job, with the flags that were given laid over it."""

from collections.abc import Collection, Mapping
from typing import Any

from sparseloom.config import schedules
from sparseloom.config.job import FREE_ON_RESUME, NOT_REMEMBERED, Job, flag
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.numbers import word
from sparseloom.errors import InputError
from sparseloom.fs.files import Location, locate
from sparseloom.store.optimizers import Optimizer
from sparseloom.store.settings import from_dict, to_dict
from sparseloom.training.state import RunState, differences, shown

Plain = dict[str, Any]

LIST_ROLES = ("multi", "weighted", "sequence")
ROLES = ("categorical", "numeric", *LIST_ROLES)

_OF_FILES = ("format", "encoding", "legacy_encoding", "escape", "column_names")
"""These say how files are saved, and have no bearing on what an id means."""

_OPTIMIZERS = ("optimizer", "dense_optimizer", "wide_optimizer")
_SCHEDULES = ("schedule", "dense_schedule")
_RATE_OF = {"lr": "optimizer", "dense_lr": "dense_optimizer"}
_BETWEEN_DAYS = (
    *_OPTIMIZERS,
    *_RATE_OF,
    *_SCHEDULES,
    *_OF_FILES,
    *("l2", "batch_size", "slice_size", "no_shuffle", "negative_rate", "device", "pad"),
    *("admit_after", "max_rows", "frozen", "decay", "min_show", "max_idle_days", "evict_both"),
)
_FOUND_IN_DATA = ("features", "label", "labels")
_CHOSEN_FROM_DATA = (*_OPTIMIZERS, *_RATE_OF, "l2", "batch_size", "slice_size", "decay", "epochs")


def resumed_job(previous: RunState, step: int, command: Job, folder: Location) -> Job:
    """Return the stored job with the command's flags laid over it, or refuse a change that the run can't take."""
    stored = previous.job
    changeable = {*FREE_ON_RESUME, *_changeable(previous, step, command)}
    settings = stored.model_dump(mode="json", exclude=set(NOT_REMEMBERED))
    given = _without_repeats(command.given(), previous.given, changeable if stored.days else FREE_ON_RESUME)

    changes = _unset(settings, command.unset, previous.given, changeable)
    changes += _lay_over(settings, given, previous)
    job = schedules.resolve(Job.of(settings), None, stored)

    if (job.epochs is None) != (stored.epochs is None):  # That decides how the run ends, so only the number is free.
        changes.append(f"--epochs was {shown(stored.epochs)} and is now {shown(job.epochs)}")
    if _join_keys(job) != _join_keys(stored):  # A joined file may move.
        changes.append(f"--join was {shown(list(stored.join))} and is now {shown(list(job.join))}")
    changes += differences(_fixed(stored, changeable), _fixed(job, changeable))
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:6])}. To resume it, leave those out. To go "
            "on from its model with them, give it as --init-from, with another --out."
        )
    return job


def flags_so_far(earlier: Mapping[str, Any], command: Job) -> Plain:
    """Return the flags that a run's commands have given, each with its newest value."""
    flags = {**earlier, **command.given()}
    return {key: value for key, value in flags.items() if key not in (*NOT_REMEMBERED, *command.unset)}


def named_roles(flags: Mapping[str, Any]) -> dict[str, str]:
    """Return the role of each column that the flags or a config's `[columns]` give one."""
    roles = {name: column["role"] for name, column in flags.get("columns", {}).items() if column.get("role")}
    for role in ROLES:
        for name in flags.get(role, ()):
            roles[name.partition(":")[0] if role == "sequence" else name] = role
    return roles


def _changeable(previous: RunState, step: int, command: Job) -> Collection[str]:
    """Return the settings that shape the model and may still change, as nothing is half done with them."""
    if previous.job.days:
        return _BETWEEN_DAYS
    changeable = schedules.spent(previous.job, step)
    epochs = previous.job.epochs
    if epochs and previous.position.epochs >= epochs and (command.epochs or 0) > epochs:
        changeable += [*_OPTIMIZERS, *_RATE_OF]
    return changeable


def _without_repeats(given: Plain, earlier: Mapping[str, Any], changeable: Collection[str]) -> Plain:
    """Drop what an earlier command said in the same words, since the stored job is what that came to."""
    return {key: value for key, value in given.items() if key in (*changeable, "columns") or value != earlier.get(key)}


def _unset(
    settings: Plain, names: Collection[str], earlier: Mapping[str, Any], changeable: Collection[str]
) -> list[str]:
    """Put these settings back to their defaults. Return a line for each that was given and is fixed."""
    refused = []
    for key in names:
        if key in _CHOSEN_FROM_DATA:
            raise InputError(f"A run that has begun always has its {flag(key)}. Give it a value in place of --unset.")
        if key in earlier and key not in changeable:
            refused.append(f"{flag(key)} was {shown(earlier[key])} and is now unset")
        elif key not in _FOUND_IN_DATA:
            settings.pop(key, None)
    return refused


def _lay_over(settings: Plain, given: Plain, previous: RunState) -> list[str]:
    """Put the given flags into the settings, in the stored form. Return a line for each that has no place there."""
    given = dict(given)
    refused = _lay_over_features(settings, given, previous)
    _lay_over_labels(settings, given)

    for key in (*_OPTIMIZERS, *_SCHEDULES):
        if key in given:
            settings[key] = _merged(key, settings.get(key), given.pop(key))
    for rate, key in _RATE_OF.items():
        if rate in given:
            settings[key] = _merged(key, settings[key], {"lr": given.pop(rate)})
    refused += _lay_over_columns(settings, given, previous)

    if "join" in given:
        given["join"] = [join if "://" in join else str(locate(join).absolute()) for join in given["join"]]
    if given.get("negative_rate") == 1:
        given["negative_rate"] = None
    given.pop("unset", None)
    settings.update(given)
    return refused


def _lay_over_features(settings: Plain, given: Plain, previous: RunState) -> list[str]:
    ignored = set(given.get("ignore", ()))
    ignored |= {name for name, role in named_roles(given).items() if role == "ignore"}
    features = given.pop("features", settings["features"])
    settings["features"] = [name for name in features if name not in ignored]

    ignore = given.pop("ignore", None)
    returning = [] if ignore is None else [name for name in previous.given.get("ignore", ()) if name not in ignored]
    return [f"--ignore no longer names {', '.join(returning[:8])}"] if returning else []


def _lay_over_labels(settings: Plain, given: Plain) -> None:
    for name, label in given.pop("labels", {}).items():
        if name in settings["labels"]:
            settings["labels"][name].update(label)
        elif "label" not in given:
            given["label"] = [*settings["label"], name]
    shared = {key: given.pop(key) for key in ("task", "positive") if key in given}
    for label in settings["labels"].values():
        label.update(shared)
        label["positive"] = label["positive"] and word(label["positive"])


def _lay_over_columns(settings: Plain, given: Plain, previous: RunState) -> list[str]:
    columns = settings["columns"]
    flagged = {key: given.pop(key) for key in (*ROLES, "columns") if key in given}

    if separator := given.pop("separator", None):
        for column in columns.values():
            if column["role"] in LIST_ROLES:
                column["separator"] = separator
    for name, section in flagged.get("columns", {}).items():
        if name in columns:
            _lay_over_column(columns[name], section, previous.given.get("columns", {}).get(name, {}), settings)
    for column in columns.values():
        if column["separator"] == SEPARATOR:
            column["separator"] = None

    for sequence in flagged.get("sequence", ()):
        name, _, shared = sequence.partition(":")
        if name in columns and shared:
            shared = next((other for other in columns if other.casefold() == shared.casefold()), shared)
            columns[name]["table"] = columns.get(shared, {}).get("table") or shared

    refused = []
    earlier_roles = named_roles(previous.given)
    for name, role in named_roles(flagged).items():
        # A daily run takes a role in place of a guess as its next day begins.
        replaces_guess = previous.job.days and name in previous.guesses.roles and role != "sequence"
        if replaces_guess or role in ("ignore", earlier_roles.get(name)):
            continue
        if name in columns:
            columns[name]["role"] = role
        else:
            refused.append(f'"{name}" was no feature and is now {role}')
    return refused


def _lay_over_column(column: Plain, section: Plain, earlier: Mapping[str, Any], settings: Plain) -> None:
    for key, value in section.items():
        is_repeat = value == earlier.get(key) and not (settings["days"] and key in _BETWEEN_DAYS)
        if key == "role" or is_repeat:
            continue
        if key == "optimizer":
            column[key] = _merged(key, column[key] or settings[key], value)
        elif key == "schedule":
            column[key] = _merged(key, column[key], value)
        else:
            column[key] = value


def _merged(key: str, stored: Plain | None, given: Plain) -> Plain:
    """Return an optimizer or a schedule with the given settings. Under the same name it keeps its others."""
    stored = stored or {}
    name = str(given.get("name", stored.get("name", "constant"))).lower().replace("_", "-")
    merged = {**(stored if name == stored.get("name") else {}), **given, "name": name}
    return merged if key in _SCHEDULES or not stored else to_dict(from_dict(Optimizer, merged))


def _join_keys(job: Job) -> list[str]:
    return [join.rpartition(":")[2].casefold() for join in job.join]


def _fixed(job: Job, changeable: Collection[str]) -> Plain:
    """Return the job's settings without those that may change, for the whole job or for one column."""
    settings = {key: value for key, value in job.to_dict().items() if key not in changeable}
    settings["columns"] = {
        name: {key: value for key, value in column.items() if key not in changeable}
        for name, column in settings["columns"].items()
    }
    return settings
