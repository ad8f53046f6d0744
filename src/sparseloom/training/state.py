"""What a run keeps in each checkpoint beside the store's rows, and whether a job may resume from it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Head
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.job import FREE_ON_RESUME, Job, flag
from sparseloom.data.schema import Schema
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs.files import Location
from sparseloom.runtime.diagnostics import Diagnostics
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.objectives import LossEstimate
from sparseloom.runtime.predictor import Examination

Identity = list[dict[str, str]]


class Validation(BaseModel):
    step: int
    day: str | None = None
    loss: float
    constant_loss: float | None = None
    """The loss of the best constant prediction on the same rows."""
    standard_error: float = 0.0
    """The standard error of the difference between `loss` and `constant_loss`."""
    own_loss: bool = False
    """Whether `loss` is the one that the user's module defines."""
    scores: Scores
    insight: Diagnostics | None = None
    """Kept for the best and the final one only."""

    @classmethod
    def of(cls, examination: Examination, step: int, day: str | None) -> Self:
        estimate = examination.estimate
        return cls(
            step=step,
            day=day,
            loss=estimate.loss,
            constant_loss=estimate.constant_loss,
            standard_error=estimate.standard_error,
            own_loss=estimate.own_loss,
            scores=examination.scores,
            insight=examination.diagnostics,
        )

    @property
    def estimate(self) -> LossEstimate:
        return LossEstimate(self.loss, self.constant_loss, self.standard_error, self.own_loss)

    @property
    def checkpoint(self) -> str | int:
        """A skipped day has the step of the day before, so a step alone won't do."""
        return self.day or self.step


class Day(BaseModel):
    day: str
    skipped: bool = False
    missing: bool = False
    """Whether it was skipped for want of files, and not by name."""
    marked: list[int] = []
    """The places, among the data's paths, of those that had `_SUCCESS`."""
    first_step: int
    last_step: int = 0
    rows: int = 0
    file_count: int = 0
    files: Identity = []
    digest: str = ""
    """Of the files' digests."""
    examples_digest: str = ""
    """Of its examples, which stays the same when the files are compressed or compacted."""
    blank_columns: list[str] = []
    """The features that were blank in every example."""
    scores: Scores = {}
    """On this day's rows, before they were trained on."""
    insight: Diagnostics | None = None
    """Kept for the last day only."""
    evicted: int = 0
    table_rows: int = 0
    """In all tables, at the day's end."""


class TrainerState(BaseModel):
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
    losses: list[tuple[int, float]] = []
    """The mean training loss since the entry before, at 32 steps for each doubling of the step."""
    unlogged: float = 0.0
    """The sum of the losses since the last entry."""

    def log_loss(self, step: int, loss: float) -> None:
        """Take a step's loss into `losses`, which has every step up to 64, every second one up to 128, and so on."""
        self.unlogged += loss
        interval = 1 << max(step.bit_length() - 6, 0)
        if step % interval == 0:
            num_steps = max(step - self.last_logged_step, 1)
            self.losses.append((step, self.unlogged / num_steps))
            self.unlogged = 0.0

    @property
    def last_logged_step(self) -> int:
        return self.losses[-1][0] if self.losses else 0

    @property
    def all_validations(self) -> list[Validation]:
        """The scheduled validations, and then the final one."""
        return [*self.validations, self.final] if self.final else self.validations

    @property
    def chosen(self) -> Validation | None:
        """The one whose checkpoint `best` points at."""
        return min(filter(None, (self.best, self.final)), key=lambda each: each.loss, default=None)


class Guesses(BaseModel):
    """What was chosen from the data so far, and a later day may show to be wrong."""

    roles: list[str] = []
    """The features whose role no flag has named."""
    unsettled: list[str] = []
    """The features that have been blank, or had one value, in every row."""
    rows: int | None = None
    """The rows that the default batch and the buckets were sized for."""
    legacy_encoding: bool = False
    """Whether the job's `legacy_encoding` was told from data: this run's, or that of the run which it started from."""


class RunState(BaseModel):
    job: Job
    encoding: Schema
    data: Identity
    valid: Identity
    constants: str = ""
    """A digest of the module's buffers and frozen parameters, which its function makes and the store doesn't hold."""
    position: TrainerState = TrainerState()
    given: dict[str, Any] = {}
    """The flags that the run's commands have given, each with its newest value."""
    paths: dict[str, list[str]] = {}
    """Of `data` and `valid`, as they were given. A table in memory has none."""
    guesses: Guesses = Guesses()
    known_columns: list[str] = []
    """Every column that the data has had, whether or not the model reads it."""
    stamps: dict[str, str] = {}
    """By day, a digest of its files' names, sizes and times. While that holds, they needn't be read to be compared."""
    days: list[Day] = []
    today: Day | None = None
    """The day that has been begun and not finished."""

    @classmethod
    def of(cls, manifest: Manifest, folder: Location) -> Self:
        if manifest.run is None:
            raise CheckpointError(
                f"{folder} holds tables alone, not a training run. To train from them, use --init-from."
            )
        try:
            record = cls.model_validate(manifest.run)
        except ValidationError as error:
            raise damaged(folder, f"has a run that can't be read ({error.errors()[0]['msg']})") from None
        features = [feature.name for feature in record.encoding.features]
        labels = [label.name for label in record.encoding.labels]
        if not (features and labels) or (features, labels) != (list(record.job.columns), list(record.job.labels)):
            raise damaged(folder, "has a run whose settings name other columns than its model reads")
        return record

    def continue_from(self, saved: Self, head: Head) -> None:
        self.position, self.days, self.today = saved.position, saved.days, saved.today
        self.stamps = saved.stamps | self.stamps
        self.known_columns = list(dict.fromkeys([*saved.known_columns, *self.known_columns]))
        best, digests = self.position.best, ([each["digest"] for each in record.valid] for record in (self, saved))
        # A tool's copy of a run has just one of its checkpoints, and a daily run's --valid may change.
        if best and (head.find(best.checkpoint) is None or next(digests) != next(digests)):
            self.position.best = None

    def undoing(self, day: str, folder: CheckpointDirectory) -> str:
        """Return a sentence that says how to go back to before a day, so that it can be trained on afresh."""
        earlier = [each.day for each in self.days if each.day < day]
        if not earlier:
            return f"To train on {day} afresh, start a new run with another --out."
        if folder.head().find(earlier[-1]) is None:
            return f"The checkpoint before {day} is no longer kept, so to train on it afresh, choose another --out."
        last = max(day, (self.today or self.days[-1]).day)
        return (
            f"To train on {day} afresh, run `sparseloom rollback {folder.pinned_uri(earlier[-1])}` and then this "
            f"command with --days {day}..{last}."
        )

    def check_day_in_hand(self, job: Job, now_skipped: bool, folder: CheckpointDirectory) -> None:
        """Refuse to finish a day otherwise than it was begun."""
        if self.today is None:
            return
        before, now = (
            {key: value for key, value in each.to_dict().items() if key not in FREE_ON_RESUME}
            for each in (self.job, job)
        )
        changes = list(differences(before, now))
        if now_skipped:
            changes.append("it is now skipped")
        if changes:
            day = self.today.day
            raise InputError(f"{day} is half done, and {'; '.join(changes[:6])}. {self.undoing(day, folder)}")

    def check_input(self, data: Identity, valid: Identity, folder: Location) -> None:
        for what, before, now in (("training data", self.data, data), ("validation data (--valid)", self.valid, valid)):
            if [each["digest"] for each in before] == [each["digest"] for each in now]:
                continue
            change = f"it had {len(before)} file(s) and now has {len(now)}"
            if len(before) == len(now):
                old, new = next(
                    pair for pair in zip(before, now, strict=True) if pair[0]["digest"] != pair[1]["digest"]
                )
                # A resume that names no data reads the stored path, which is absolute.
                is_same_file = f"/{new['name']}".endswith(f"/{old['name'].removeprefix('./')}")
                change = f"{new['name']} " + ("has changed" if is_same_file else f"is not {old['name']}")
            raise InputError(f"{folder} holds a run on other {what}: {change}. {_FIX}")

    def check_constants(self, constants: str, folder: Location) -> None:
        if constants != self.constants:
            raise InputError(f"The model's buffers or frozen parameters aren't those that {folder} was trained with.")


_FIX = "To resume it, repeat its command. To start afresh, choose another --out."


def differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield a phrase for each setting in which two plain jobs differ."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        # A column or label that only one side has shows in the lists of features and labels.
        keys = [key for key in before if key in now] if path in (("columns",), ("labels",)) else {**before, **now}
        for key in keys:
            yield from differences(before.get(key), now.get(key), (*path, key))
    elif before != now:
        if path == ("features",) and set(before) != set(now):
            yield f"{flag(*path)} differs in {', '.join(sorted(set(before) ^ set(now))[:8])}"
        else:
            yield f"{flag(*path)} was {shown(before)} and is now {shown(now)}"


def shown(value: Any) -> str:
    """Return a setting's value as it is written in a flag."""
    if value is None or value == []:
        return "unset"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
