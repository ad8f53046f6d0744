"""Learning-rate schedules: functions of the step and of settings that are fixed when a run is made."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.config.job import Job, flag
from sparseloom.errors import InputError, choices
from sparseloom.store.settings import check_float, check_int

Plain = Mapping[str, Any]

_DECAYS: dict[str, Callable[[float, float], float]] = {
    "linear": lambda done, final: 1 - (1 - final) * done,
    "cosine": lambda done, final: final + (1 - final) * (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done, final: math.pow(final, done),
}
_USUAL_FINAL = {"linear": 0.0, "cosine": 0.0, "exponential": 0.01}
_ENDLESS = ("constant", "inverse-sqrt")
_KEYS = ("schedule", "dense_schedule")


class Schedule(NamedTuple):
    """A factor that rises evenly to 1 over `warmup` steps. A decay then takes it to `final` by step `steps`."""

    name: str = "constant"
    warmup: int = 0
    steps: int | None = None
    final: float | None = None

    @classmethod
    def of(cls, plain: Plain, where: str, span: int | None) -> Self:
        name = _name(plain)
        if name not in (*_DECAYS, *_ENDLESS):
            raise InputError(f'{where}: there is no schedule "{name}". {choices(name, [*_DECAYS, *_ENDLESS])}')
        known = cls._fields if name in _DECAYS else cls._fields[:2]
        if unknown := sorted(plain.keys() - known):
            raise InputError(f'{where}: {name} has no setting "{unknown[0]}". {choices(unknown[0], known[1:])}')
        warmup = check_int(f"{where}: warmup", plain.get("warmup", 1000 if name == "inverse-sqrt" else 0), 0, 2**53)
        if name in _ENDLESS:
            return cls(name, warmup)
        if (steps := plain.get("steps", span)) is None:
            raise InputError(f"{where}: {name} must know when to end. Give --epochs, or as in {name},steps=10000.")
        final = check_float(f"{where}: final", plain.get("final", _USUAL_FINAL[name]), below=1000)
        return cls(name, warmup, check_int(f"{where}: steps, counting the warmup,", steps, warmup + 1, 2**53), final)

    def factor(self, step: int) -> float:
        """Steps count from 0."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.steps is None or self.final is None:
            return math.sqrt(max(self.warmup, 1) / (step + 1)) if self.name == "inverse-sqrt" else 1.0
        return _DECAYS[self.name](min((step - self.warmup) / (self.steps - self.warmup), 1), self.final)


class LearningRates:
    """The learning rates of one update's tables, from each one's base rate and settled schedule."""

    def __init__(self, tables: Sequence[tuple[float, Plain | None]]) -> None:
        self._tables = [(lr, Schedule(**(plain or {}))) for lr, plain in tables]
        self._scheduled = any(plain for _, plain in tables)

    def at(self, step: int) -> Floats | None:
        if not self._scheduled:
            return None
        return np.array([lr * schedule.factor(step) for lr, schedule in self._tables], np.float32)


def need_span(job: Job) -> bool:
    """Whether some schedule leaves its last step to the size of the data."""
    return any(_name(plain) in _DECAYS and "steps" not in plain for plain in _given(job).values())


def resolve(job: Job, span: int | None, previous: Job | None) -> Job:
    """The job with its schedules checked and filled in. A decay ends where it did before, or else at step `span`."""
    before, settled = _given(previous) if previous else {}, {}
    for path, plain in _given(job).items():
        schedule = Schedule.of(plain, flag(*path), before.get(path, {}).get("steps", span))
        settled[path] = {key: value for key, value in schedule._asdict().items() if value is not None}
    return _with_schedules(job, settled)


def stretched(job: Job, old_span: int | None, span: int | None) -> Job:
    """Return the job of a run that has been made longer.

    A decay that was to die out with the run does so at its new end. One with a `final` of the user's own trains on at
    that rate.
    """
    if old_span is None or span is None or span <= old_span:
        return job
    schedules = _given(job)
    for path, plain in schedules.items():
        if plain.get("steps") == old_span and plain["final"] == _USUAL_FINAL[plain["name"]]:
            schedules[path] = {**plain, "steps": span}
    return _with_schedules(job, schedules)


def spent(job: Job, step: int) -> list[str]:
    """Return the job's schedules, by key, that have fallen to 0 for good by this step."""
    schedules = {key: getattr(job, key) or {} for key in _KEYS}
    return [key for key, plain in schedules.items() if plain.get("final") == 0 and step >= plain["steps"]]


def check_not_spent(job: Job, step: int) -> None:
    """Refuse to take on further rows at a learning rate of 0."""
    if keys := spent(job, step):
        option, plain = flag(keys[0]), getattr(job, keys[0])
        raise InputError(
            f"{option} has been at 0 since step {plain['steps']:,}, so further steps would learn nothing. Give it a "
            f"later end or a floor, as in {option} {plain['name']},final=0.1, or pass --unset {option[2:]}."
        )


def _with_schedules(job: Job, schedules: Mapping[tuple[str, ...], Plain]) -> Job:
    columns = {
        name: column.model_copy(update={"schedule": schedules.get(("columns", name, "schedule"))})
        for name, column in job.columns.items()
    }
    return job.model_copy(update={"columns": columns, **{key: schedules.get((key,)) for key in _KEYS}})


def _given(job: Job) -> dict[tuple[str, ...], Plain]:
    found: dict[tuple[str, ...], Plain | None] = {(key,): getattr(job, key) for key in _KEYS}
    found |= {("columns", name, "schedule"): column.schedule for name, column in job.columns.items()}
    return {path: plain for path, plain in found.items() if plain is not None}


def _name(plain: Plain) -> str:
    return str(plain.get("name", "constant")).lower().replace("_", "-")
