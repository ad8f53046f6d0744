"""Learning-rate schedules: functions of the step and of settings that are fixed when a run is made."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from sparseloom.errors import InputError, choices
from sparseloom.kernels.jit import Floats
from sparseloom.store.settings import number, whole
from sparseloom.training.job import Job, flag

Plain = Mapping[str, Any]

_DECAYS: dict[str, Callable[[float, float], float]] = {
    "linear": lambda done, final: 1 - (1 - final) * done,
    "cosine": lambda done, final: final + (1 - final) * (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done, final: math.pow(final, done),
}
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
        for key in plain.keys() - known:
            raise InputError(f'{where}: {name} has no setting "{key}". {choices(key, known[1:])}')
        warmup = whole(f"{where}: warmup", plain.get("warmup", 1000 if name == "inverse-sqrt" else 0), 0, 2**53)
        if name in _ENDLESS:
            return cls(name, warmup)
        if (steps := plain.get("steps", span)) is None:
            raise InputError(f"{where}: {name} must know when to end. Give --epochs, or as in {name},steps=10000.")
        final = number(f"{where}: final", plain.get("final", 0.01 if name == "exponential" else 0.0), below=1000)
        return cls(name, warmup, whole(f"{where}: steps, counting the warmup,", steps, warmup + 1, 2**53), final)

    def factor(self, step: int) -> float:
        """Steps count from 0."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.steps is None or self.final is None:
            return math.sqrt(max(self.warmup, 1) / (step + 1)) if self.name == "inverse-sqrt" else 1.0
        return _DECAYS[self.name](min((step - self.warmup) / (self.steps - self.warmup), 1), self.final)


class Rates:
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


def settle(job: Job, span: int | None, previous: Job | None) -> Job:
    """The job with its schedules checked and filled in. A decay ends where it did before, or else at step `span`."""
    before, settled = _given(previous) if previous else {}, {}
    for path, plain in _given(job).items():
        schedule = Schedule.of(plain, flag(*path), before.get(path, {}).get("steps", span))
        settled[path] = {key: value for key, value in schedule._asdict().items() if value is not None}
    columns = {
        name: column.model_copy(update={"schedule": settled.get(("columns", name, "schedule"))})
        for name, column in job.columns.items()
    }
    return job.model_copy(update={"columns": columns, **{key: settled.get((key,)) for key in _KEYS}})


def _given(job: Job) -> dict[tuple[str, ...], Plain]:
    found: dict[tuple[str, ...], Plain | None] = {(key,): getattr(job, key) for key in _KEYS}
    found |= {("columns", name, "schedule"): column.schedule for name, column in job.columns.items()}
    return {path: plain for path, plain in found.items() if plain is not None}


def _name(plain: Plain) -> str:
    return str(plain.get("name", "constant")).lower().replace("_", "-")
