"""Learning-rate schedules: functions of the step and of settings that are fixed when a run is made."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from sparseloom.arrays import Floats, ceil_div
from sparseloom.config.job import SCHEDULES, Job, flag
from sparseloom.errors import InputError, choices
from sparseloom.store.settings import check_float, check_int

ScheduleDict: TypeAlias = Mapping[str, Any]
"""A schedule as a job stores it, such as `{"name": "cosine", "warmup": 100}`."""
_Place: TypeAlias = tuple[str, ...]
"""Where a schedule is in a job: `("dense_schedule",)`, or `("columns", "user", "schedule")`."""

_DECAYS: dict[str, Callable[[float, float], float]] = {
    "linear": lambda done, final: 1 - (1 - final) * done,
    "cosine": lambda done, final: final + (1 - final) * (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done, final: math.pow(final, done),
}
"""The factor, given the share of the decay that is done and the factor at its end."""
_USUAL_FINAL = {"linear": 0.0, "cosine": 0.0, "exponential": 0.01}
_NAMES = (*_DECAYS, "constant", "inverse-sqrt")
_INVERSE_SQRT_WARMUP = 1000
_MOST_STEPS = 2**53


class Schedule(NamedTuple):
    """A factor that rises evenly to 1 over `warmup` steps. A decay then takes it to `final` by step `steps`.

    `Schedule("linear", warmup=2, steps=6, final=0.0)` gives 0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0, and so on.
    """

    name: str = "constant"
    warmup: int = 0
    steps: int | None = None
    final: float | None = None
    start: int | None = None
    """The run's step from which `warmup` and `steps` count, if not 0. Only a refit has one."""

    @classmethod
    def of(cls, settings: ScheduleDict, option: str, last_step: int | None) -> Self:
        """Return the schedule with these settings, or refuse them in the name of `option`.

        A decay without `steps` ends at `last_step`.
        """
        name = name_of(settings)
        if name not in _NAMES:
            raise InputError(f'{option}: there is no schedule "{name}". {choices(name, _NAMES)}')
        known = ("warmup", "steps", "final") if name in _DECAYS else ("warmup",)
        unknown = sorted(settings.keys() - {"name", *known})
        if unknown:
            raise InputError(f'{option}: {name} has no setting "{unknown[0]}". {choices(unknown[0], known)}')

        usual_warmup = _INVERSE_SQRT_WARMUP if name == "inverse-sqrt" else 0
        warmup = check_int(f"{option}: warmup", settings.get("warmup", usual_warmup), 0, _MOST_STEPS)
        if name not in _DECAYS:
            return cls(name, warmup)

        steps = settings.get("steps", last_step)
        if steps is None:
            raise InputError(f"{option}: {name} must know when to end. Give --epochs, or as in {name},steps=10000.")
        final = check_float(f"{option}: final", settings.get("final", _USUAL_FINAL[name]), below=1000)
        steps = check_int(f"{option}: steps, counting the warmup,", steps, warmup + 1, _MOST_STEPS)
        return cls(name, warmup, steps, final)

    def factor(self, step: int) -> float:
        """Return what the learning rate is multiplied by in a step, counting from 0."""
        step -= self.start or 0
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.name == "inverse-sqrt":
            return math.sqrt(max(self.warmup, 1) / (step + 1))
        if self.steps is None or self.final is None:
            return 1.0
        done = min((step - self.warmup) / (self.steps - self.warmup), 1)
        return _DECAYS[self.name](done, self.final)

    def is_spent(self, step: int) -> bool:
        """Return whether the factor has fallen to 0 for good by this step."""
        return self.final == 0 and self.steps is not None and step - (self.start or 0) >= self.steps

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}


class LearningRates:
    """The learning rates of one update's tables, from each one's base rate and resolved schedule."""

    def __init__(self, tables: Sequence[tuple[float, ScheduleDict | None]]) -> None:
        self._tables = [(lr, Schedule(**(settings or {}))) for lr, settings in tables]
        self._is_scheduled = any(settings for _, settings in tables)

    def at(self, step: int) -> Floats | None:
        """Return each table's rate in a step. None means that they all keep their optimizers' own."""
        if not self._is_scheduled:
            return None
        return np.array([lr * schedule.factor(step) for lr, schedule in self._tables], np.float32)


def name_of(settings: ScheduleDict) -> str:
    """Return a schedule's name in its one stored spelling."""
    return str(settings.get("name", "constant")).lower().replace("_", "-")


def need_last_step(job: Job) -> bool:
    """Return whether some schedule leaves its end to the size of the data."""
    return any(name_of(settings) in _DECAYS and "steps" not in settings for settings in _schedules_of(job).values())


def resolve(job: Job, *, last_step: int | None, previous: Job | None) -> Job:
    """Return the job with its schedules checked and filled in.

    A decay without `steps` ends where it did in the `previous` job, or else at `last_step`.
    """
    earlier = _schedules_of(previous) if previous else {}
    resolved = {}
    for place, settings in _schedules_of(job).items():
        end = earlier.get(place, {}).get("steps", last_step)
        resolved[place] = Schedule.of(settings, flag(*place), end).to_dict()
    return _with_schedules(job, resolved)


def stretched(job: Job, old_last_step: int | None, last_step: int | None) -> Job:
    """Return the job of a run that has been made longer.

    A decay that was to die out with the run does so at its new end. One with a `final` of the user's own trains on at
    that rate.
    """
    if old_last_step is None or last_step is None or last_step <= old_last_step:
        return job
    schedules = _schedules_of(job)
    for place, settings in schedules.items():
        if settings.get("steps") == old_last_step and settings["final"] == _USUAL_FINAL[settings["name"]]:
            schedules[place] = {**settings, "steps": last_step}
    return _with_schedules(job, schedules)


def restarted(job: Job, start: int, old_steps_per_epoch: int, steps_per_epoch: int) -> Job:
    """Return the job with schedules that begin again at a step, and take as many of the longer epochs as before."""

    def scaled(steps: int) -> int:
        return ceil_div(steps * steps_per_epoch, old_steps_per_epoch)

    schedules = {}
    for place, settings in _schedules_of(job).items():
        old = Schedule(**settings)
        steps = None if old.steps is None else scaled(old.steps)
        schedules[place] = old._replace(warmup=scaled(old.warmup), steps=steps, start=start).to_dict()
    return _with_schedules(job, schedules)


def held_at(job: Job, factor: float) -> Job:
    """Return the job with every learning rate times a constant, from the second step on, in place of its schedules."""
    constant = Schedule("linear", steps=1, final=factor).to_dict()
    return _with_schedules(job, {(name,): constant for name in SCHEDULES})


def spent(job: Job, step: int) -> list[str]:
    """Return the fields of the job's schedules that have fallen to 0 for good by this step."""
    return [name for name in SCHEDULES if Schedule(**(getattr(job, name) or {})).is_spent(step)]


def check_not_spent(job: Job, step: int) -> None:
    """Refuse to take on further examples at a learning rate of 0."""
    names = spent(job, step)
    if not names:
        return
    option = flag(names[0])
    settings = getattr(job, names[0])
    raise InputError(
        f"{option} has been at 0 since step {settings['steps']:,}, so further steps would learn nothing. Give it a "
        f"later end or a floor, as in {option} {settings['name']},final=0.1, or pass --unset {option[2:]}."
    )


def _schedules_of(job: Job) -> dict[_Place, ScheduleDict]:
    schedules: dict[_Place, ScheduleDict | None] = {(name,): getattr(job, name) for name in SCHEDULES}
    for name, column in job.columns.items():
        schedules["columns", name, "schedule"] = column.schedule
    return {place: settings for place, settings in schedules.items() if settings is not None}


def _with_schedules(job: Job, schedules: Mapping[_Place, ScheduleDict]) -> Job:
    settings: dict[str, Any] = {name: schedules.get((name,)) for name in SCHEDULES}
    settings["columns"] = {
        name: column.model_copy(update={"schedule": schedules.get(("columns", name, "schedule"))})
        for name, column in job.columns.items()
    }
    return job.model_copy(update=settings)
