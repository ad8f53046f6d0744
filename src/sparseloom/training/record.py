"""What a run keeps in each checkpoint beside the store's rows, and whether a job may resume from it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from sparseloom.checkpoint.files import Location
from sparseloom.checkpoint.manifest import Manifest, damaged
from sparseloom.data.schema import Schema
from sparseloom.errors import CheckpointError, InputError
from sparseloom.training.job import FREE_ON_RESUME, Job, flag
from sparseloom.training.metrics import Scores

Identity = list[dict[str, str]]


class Validation(BaseModel):
    step: int
    loss: float
    scores: Scores


class Position(BaseModel):
    """How far the run has come. The step itself is the store's, and it fixes the place in the data."""

    epochs: int = 0
    examples: int = 0
    validations: list[Validation] = []
    best: Validation | None = None
    """Among `validations`, the scheduled ones, which alone steer early stopping."""
    stopped_early: bool = False
    final: Validation | None = None
    """Of the step at which the run last came to an end. A run that goes on from there forgets it."""
    ended: bool = False

    @property
    def chosen(self) -> Validation | None:
        """The one whose checkpoint `best` points at."""
        return min(filter(None, (self.best, self.final)), key=lambda each: each.loss, default=None)


class Record(BaseModel):
    job: Job
    encoding: Schema
    data: Identity
    valid: Identity
    constants: str = ""
    """A digest of the module's buffers and frozen parameters, which its function makes and the store doesn't hold."""
    position: Position = Position()

    @classmethod
    def of(cls, manifest: Manifest, folder: Location) -> Self:
        if manifest.run is None:
            raise CheckpointError(f"{folder} holds a store saved by store.save(), not a training run.")
        try:
            return cls.model_validate(manifest.run)
        except ValidationError as error:
            raise damaged(folder, f"has a run that can't be read ({error.errors()[0]['msg']})") from None

    def check_input(self, data: Identity, valid: Identity, folder: Location) -> None:
        for what, before, now in (("training data", self.data, data), ("validation data (--valid)", self.valid, valid)):
            if [each["digest"] for each in before] == [each["digest"] for each in now]:
                continue
            change = f"it had {len(before)} file(s) and now has {len(now)}"
            if len(before) == len(now):
                old, new = next(
                    pair for pair in zip(before, now, strict=True) if pair[0]["digest"] != pair[1]["digest"]
                )
                change = f"{new['name']} " + ("has changed" if old["name"] == new["name"] else f"is not {old['name']}")
            raise InputError(f"{folder} holds a run on other {what}: {change}. {_FIX}")

    def check_constants(self, constants: str, folder: Location) -> None:
        if constants != self.constants:
            raise InputError(f"The model's buffers or frozen parameters aren't those that {folder} was trained with.")

    def check_settings(self, job: Job, folder: Location) -> None:
        before, now = self.job.plain(), job.plain()
        for key in FREE_ON_RESUME:
            # Whether there is an --epochs at all decides how the run ends, so only its number may change.
            if key != "epochs" or (key in before) == (key in now):
                before.pop(key, None), now.pop(key, None)
        if changes := list(_differences(before, now, ())):
            raise InputError(f"{folder} holds a run with other settings: {'; '.join(changes[:6])}. {_FIX}")


_FIX = "To resume it, repeat its command. To start afresh, choose another --out."


def _differences(before: Any, now: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        # A column or label that only one side has shows in the lists of features and labels.
        keys = [key for key in before if key in now] if path in (("columns",), ("labels",)) else {**before, **now}
        for key in keys:
            yield from _differences(before.get(key), now.get(key), (*path, key))
    elif before != now:
        if path == ("features",) and set(before) != set(now):
            yield f"{flag(*path)} differs in {', '.join(sorted(set(before) ^ set(now))[:8])}"
        else:
            yield f"{flag(*path)} was {_shown(before)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else ",".join(map(str, value)) if isinstance(value, list) else str(value)
