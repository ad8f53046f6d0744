"""The settings of a daily run's later days: those that it has, with whatever may change as the command now says."""

from collections.abc import Iterator, Mapping
from typing import Any

from sparseloom.checkpoint.files import Location
from sparseloom.errors import InputError
from sparseloom.store.optimizers import Optimizer
from sparseloom.training import schedules
from sparseloom.training.job import FREE_ON_RESUME, Job, flag
from sparseloom.training.record import Record, shown

_OPTIMIZERS = {"optimizer": "lr", "dense_optimizer": "dense_lr", "wide_optimizer": None}
_OF_TABLES = ("optimizer", "schedule", "l2", "admit_after", "max_rows", "frozen")
_BETWEEN_DAYS = (
    *_OF_TABLES,
    *_OPTIMIZERS,
    *("lr", "dense_lr", "dense_schedule", "batch_size", "slice_size", "no_shuffle", "negative_rate", "device"),
    *("decay", "min_show", "max_idle_days", "evict_both"),
)


def revise(previous: Record, job: Job, folder: Location) -> Job:
    """A setting that is left out stays as it was, except for those of the layout and the calendar."""
    given, settings = job.given(), previous.job.plain()
    if changes := list(_refused(given, [previous.given, settings], ())):
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:6])}. To go on from its model with those, "
            "start a new run with --init-from."
        )
    for key in FREE_ON_RESUME:
        settings.pop(key, None)
    settings |= {key: given[key] for key in FREE_ON_RESUME if key in given}
    _update(settings, given, _BETWEEN_DAYS)
    for name, column in given.get("columns", {}).items():
        if name in settings["columns"]:
            _update(settings["columns"][name], column, _OF_TABLES, settings["optimizer"])
    for key, rate in _OPTIMIZERS.items():
        if rate in given:
            settings[key] |= {"lr": settings.pop(rate)}
    return schedules.settle(Job.of({**settings, "epochs": 1}), None, previous.job)


def _update(settings: dict[str, Any], given: Mapping[str, Any], keys: tuple[str, ...], default: Any = None) -> None:
    for key in given.keys() & keys:
        if key not in _OPTIMIZERS:
            settings[key] = given[key]
        elif before := settings.get(key, default):
            same = str(given[key].get("name", before["name"])).lower() == before["name"]
            settings[key] = Optimizer._from_plain({**before, **given[key]} if same else given[key])._to_plain()


def _refused(given: Mapping[str, Any], before: list[Mapping[str, Any]], path: tuple[str, ...]) -> Iterator[str]:
    """Settings that are neither what the first command said nor what that came to."""
    for key, value in given.items():
        known = [each[key] for each in before if key in each]
        if len(path) != 1 and key in (_OF_TABLES if path else (*FREE_ON_RESUME, *_BETWEEN_DAYS)):
            continue
        if isinstance(value, Mapping) and len(path) < 2:
            yield from _refused(value, known, (*path, key))
        elif value not in known and (known or value not in (False, [])):
            yield f"{flag(*path, key)} was {shown(known[-1] if known else None)} and is now {shown(value)}"
