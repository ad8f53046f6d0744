"""What a run keeps in each checkpoint beside the store's rows, and whether a job may resume from it.

The fields of these models are stored by their names, so a renamed one could not be read from older checkpoints.
"""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.head import Head
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.job import FREE_ON_RESUME, Job, flag
from sparseloom.data.schema import Schema
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs.files import Location
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.runtime.diagnostics import Diagnostics
from sparseloom.runtime.metrics import Scores
from sparseloom.runtime.objectives import LossEstimate
from sparseloom.training.publishing.best_by import Criterion
from sparseloom.training.scoring import Examination

Identity = list[dict[str, str]]
"""Some files, in their order, each as `{"name": ..., "digest": ...}`. The digest is of its bytes, or blank."""

_CHANGES_NAMED = 6
_COLUMNS_NAMED = 8


class Validation(BaseModel):
    """How the model of one step did on the validation examples."""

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
    best_by_cost: float | None = None
    """The metric of --best-by, negated if higher is better."""
    insight: Diagnostics | None = None
    """Kept for the best and the final one only."""

    @classmethod
    def of(cls, examination: Examination, step: int, day: str | None, criterion: Criterion | None) -> Self:
        estimate = examination.estimate
        return cls(
            step=step,
            day=day,
            loss=estimate.loss,
            constant_loss=estimate.constant_loss,
            standard_error=estimate.standard_error,
            own_loss=estimate.own_loss,
            scores=examination.scores,
            best_by_cost=criterion.cost(examination.scores) if criterion else None,
            insight=examination.diagnostics,
        )

    @property
    def cost(self) -> float:
        """What a run's validations are compared by. Lower is better."""
        return self.loss if self.best_by_cost is None else self.best_by_cost

    @property
    def estimate(self) -> LossEstimate:
        return LossEstimate(self.loss, self.constant_loss, self.standard_error, self.own_loss)

    @property
    def checkpoint(self) -> str | int:
        """The name of its checkpoint. A skipped day has the step of the day before, so a step alone won't do."""
        return self.day or self.step


class LabelDrift(BaseModel):
    """One label on one day. Until there is a model, it has only a mean."""

    mean: float | None
    calibration: float | None = None
    """The mean prediction over the mean label."""
    skill: float | None = None
    """2 AUC - 1, or for a number the share of the constant's squared error that the model saves. Chance has 0."""


class Drift(BaseModel):
    """How a day's examples looked to the model that had not yet been trained on them."""

    usual_rows: int | None = None
    loss: float | None = None
    blank: dict[str, float] = {}
    """By feature and label, the share of the examples in which it has no value."""
    new_ids: dict[str, float] = {}
    """By feature, the share of its ids' occurrences that had no row."""
    labels: dict[str, LabelDrift] = {}
    alerts: list[str] = []
    """What the checks of the feed found, whether or not the day was accepted."""


class Day(BaseModel):
    """One day, or hour, of a run with --days."""

    day: str
    skipped: bool = False
    missing: bool = False
    """Whether it was skipped for want of files, and not by name."""
    accepted: bool = False
    """Whether --accept-days or --publish-anyway overruled its checks."""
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
    digest_in_order: str = ""
    """Of its examples in their order, for as long as it is half done."""
    blank_columns: list[str] = []
    """The features that were blank in every example."""
    scores: Scores = {}
    """On this day's rows, before they were trained on."""
    insight: Diagnostics | None = None
    """Kept for the last day only."""
    drift: Drift | None = None
    evicted: int = 0
    table_rows: int = 0
    """In all tables, at the day's end."""


class DayOutline(BaseModel):
    """What the report's charts show of a day."""

    number: int
    """Its place among the run's days, from 0."""
    scores: Scores
    table_rows: int


class Archive(BaseModel):
    """What the state keeps of the days that it has moved to the run's `history` folder."""

    first_day: str
    last_day: str
    last_step: int = 0
    days: int = 0
    last_page: str | None = None
    outline: list[DayOutline] = []
    """A few of them, evenly spaced."""
    hourly_rows: dict[str, int] = {}
    """In an hourly run, the rows of its last week's hours, to tell a quiet weekend from a broken feed."""


class Refit(BaseModel):
    """The steps of a run's second fit, which has the held-out examples too."""

    first_step: int
    """How many steps the first fit took."""
    last_step: int
    steps_per_epoch: int
    first_fit_steps_per_epoch: int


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
    served: Validation | None = None
    """Under --require, of the model that was served as the command or the day began. See `judging`."""
    on_last_batches: Validation | None = None
    """Likewise, of the new model on the day's last batches."""
    ended: bool = False
    refit: Refit | None = None
    """Once a refit has begun. The validations are all the first fit's, while `epochs` and `examples` count both."""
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
        """The better of `best` and `final`. Its checkpoint is the one to publish, until a refit has ended."""
        candidates = [validation for validation in (self.best, self.final) if validation]
        return min(candidates, key=lambda validation: validation.cost, default=None)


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


class EarlierReading(BaseModel):
    """How the days up to `last_day` were encoded. It has no joined files and no events."""

    last_day: str
    encoding: Schema


class RunState(BaseModel):
    """A run's settings, its data's identity and its history. Every checkpoint's manifest has it, as `run`."""

    job: Job
    encoding: Schema
    data: Identity
    valid: Identity
    data_digest: str = ""
    """Of the encoded examples in their order, whatever files hold them. A stream has none, as it is read only once."""
    valid_digest: str = ""
    constants: str = ""
    """A digest of the module's buffers and frozen parameters, which its function makes and the store doesn't hold."""
    position: TrainerState = TrainerState()
    given: dict[str, Any] = {}
    """The flags that the run's commands have given, each with its newest value."""
    paths: dict[str, list[str]] = {}
    """Of `data` and `valid`, as they were given. A table in memory has none."""
    relative_paths: dict[str, str] = {}
    """For each of those, and each joined file, that was written as relative: the way to it from the run's folder."""
    guesses: Guesses = Guesses()
    known_columns: list[str] = []
    """Every column that the data has had, whether or not the model reads it."""
    column_changes: list[ColumnChange] = []
    """Those that have been made, oldest first."""
    standing_refits: list[str] = []
    """What --refit-buckets named without a day when the last day began. While the flag stays, it does no more."""
    earlier_readings: list[EarlierReading] = []
    """Oldest first. A past day's digest is of its examples as they were encoded then."""
    stamps: dict[str, str] = {}
    """By day, a digest of its files' names, sizes and times. While that holds, they needn't be read to be compared."""
    archive: Archive | None = None
    days: list[Day] = []
    """The finished days that aren't in the `archive`."""
    today: Day | None = None
    """The day that has been begun and not finished."""
    catalogue: Catalogue | None = None
    """The items that a two-tower model can recommend."""
    user_profiles: Catalogue | None = None
    """Likewise its users, if the log has columns of its own for their tower."""
    later_events: list[dict[str, Any]] = []
    """Of a model that Python has saved: what its run did after this step, and then each of its updates."""

    @property
    def is_updated(self) -> bool:
        """Whether `Model.update` has taken steps that aren't the run's."""
        return any(event.get("kind") == "update" for event in self.later_events)

    @property
    def first_day(self) -> str:
        """The day with which a daily run began. It must have begun."""
        if self.archive:
            return self.archive.first_day
        first = self.days[0] if self.days else self.today
        assert first is not None
        return first.day

    @classmethod
    def of(cls, manifest: Manifest, folder: Location) -> Self:
        """Read the run from a checkpoint's manifest. `folder` is for the errors."""
        if manifest.run is None:
            raise CheckpointError(
                f"{folder} holds tables alone, not a training run. To train from them, use --init-from."
            )
        try:
            state = cls.model_validate(manifest.run)
        except ValidationError as error:
            raise damaged(folder, f"has a run that can't be read ({error.errors()[0]['msg']})") from None

        features = [feature.name for feature in state.encoding.features]
        labels = [label.name for label in state.encoding.labels]
        has_target = bool(labels) != (state.encoding.retrieval is not None)
        if not features or not has_target or features != list(state.job.columns) or labels != list(state.job.labels):
            raise damaged(folder, "has a run whose settings name other columns than its model reads")
        return state

    def continue_from(self, saved: Self, head: Head) -> None:
        """Take over the history of the run's latest checkpoint, and keep this command's settings."""
        self.position = saved.position
        self.archive = saved.archive
        self.days = saved.days
        self.today = saved.today
        self.column_changes = saved.column_changes
        self.standing_refits = saved.standing_refits
        self.earlier_readings = saved.earlier_readings
        if self.job.days:
            self.encoding = self.encoding.with_histories(saved.encoding.histories)
        self.catalogue = saved.catalogue or self.catalogue
        self.user_profiles = saved.user_profiles or self.user_profiles
        self.stamps = saved.stamps | self.stamps
        self.known_columns = list(dict.fromkeys([*saved.known_columns, *self.known_columns]))

        # A tool's copy of a run has just one of its checkpoints, and a daily run's --valid may change.
        best = self.position.best
        if best and (head.find(best.checkpoint) is None or not saved.has_same_valid(self)):
            self.position.best = None

    def has_same_valid(self, other: Self) -> bool:
        """Return whether the two states' --valid have the same files, or other files with the same examples."""
        return _are_the_same(self.valid, self.valid_digest, other.valid, other.valid_digest)

    def remember_reading(self) -> None:
        """Keep the way in which the finished days were encoded, as it is about to change."""
        if self.days and not any(reading.last_day == self.days[-1].day for reading in self.earlier_readings):
            encoding = self.encoding.without_events().model_copy(update={"joins": ()})
            self.earlier_readings = [
                *self.earlier_readings,
                EarlierReading(last_day=self.days[-1].day, encoding=encoding),
            ]

    def encoding_on(self, day: str) -> Schema:
        """Return the schema by which a finished day was read, with the joined files as they are now."""
        for reading in self.earlier_readings:
            if day <= reading.last_day:
                return reading.encoding.model_copy(update={"joins": self.encoding.joins})
        return self.encoding

    def undoing(self, day: str, folder: CheckpointDirectory, *flags: str) -> str:
        """Return a sentence with the command, which has these further flags, that replays the run from a day."""
        if not self.days:
            return f"To train on {day} afresh, start a new run with another --out."
        head = folder.head()
        kept_days = (head.checkpoints[name].day for name in head.lineage(head.best))
        is_kept = day == self.first_day or any(kept is not None and kept < day for kept in kept_days)
        start = "there" if is_kept else f"{self.first_day}, as no checkpoint is kept from before {day}"
        command = shlex.join(["sparseloom", "train", "--backfill", day, *flags, "--out", str(folder.path)])
        return f"`{command}` replays the run from {start}, and publishes at its end."

    def check_day_in_hand(self, job: Job, now_skipped: bool, folder: CheckpointDirectory) -> None:
        """Refuse to finish a day otherwise than it was begun."""
        if self.today is None:
            return
        changes = list(differences(_fixed_settings(self.job), _fixed_settings(job)))
        if now_skipped:
            changes.append("it is now skipped")
        if changes:
            day = self.today.day
            named = "; ".join(changes[:_CHANGES_NAMED])
            advice = self.undoing(day, folder, *(["--skip-days", day] if now_skipped else []))
            if self.days and changes != ["it is now skipped"]:
                advice += " Give it the new settings."
            raise InputError(f"{day} is half done, and {named}. {advice}")

    def check_input(self, now: Self, folder: Location) -> None:
        """Refuse to resume on other examples than the run's. Other files will do if they hold the same ones."""
        if not _are_the_same(self.data, self.data_digest, now.data, now.data_digest):
            raise _other_input("training data", self.data, now.data, folder)
        if not self.has_same_valid(now):
            raise _other_input("validation data (--valid)", self.valid, now.valid, folder)

    def check_constants(self, constants: str, folder: Location) -> None:
        """Refuse a module whose untrained tensors have another digest than the run's."""
        if constants != self.constants:
            raise InputError(f"The model's buffers or frozen parameters aren't those that {folder} was trained with.")


def differences(before: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield a phrase for each setting in which two jobs differ. They are given as `Job.to_dict` gives them."""
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        keys = list({**before, **now})
        if path in (("columns",), ("labels",)):  # One that only one side has shows in the lists of features and labels.
            keys = [key for key in before if key in now]
        for key in keys:
            yield from differences(before.get(key), now.get(key), (*path, key))
    elif path == ("features",) and set(before) != set(now):
        names = sorted(set(before) ^ set(now))
        yield f"{flag(*path)} differs in {', '.join(names[:_COLUMNS_NAMED])}"
    elif before != now:
        yield f"{flag(*path)} was {shown(before)} and is now {shown(now)}"


def shown(value: Any) -> str:
    """Return a setting's value as it is written in a flag."""
    if value is None or value == []:
        return "unset"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value)


def _fixed_settings(job: Job) -> dict[str, Any]:
    return {key: value for key, value in job.to_dict().items() if key not in FREE_ON_RESUME}


def are_the_same_files(before: Identity, now: Identity) -> bool:
    return _first_change(before, now) is None


def _are_the_same(files_before: Identity, digest_before: str, files: Identity, digest: str) -> bool:
    return are_the_same_files(files_before, files) or (digest != "" and digest == digest_before)


def _other_input(what: str, before: Identity, now: Identity, folder: Location) -> InputError:
    return InputError(
        f"{folder} holds a run on other {what}: {_first_change(before, now)}. To resume it, give it the data that it "
        "began with. To start afresh, choose another --out."
    )


def _first_change(before: Identity, now: Identity) -> str | None:
    if len(before) != len(now):
        return f"it had {len(before)} file(s) and now has {len(now)}"
    for old, new in zip(before, now, strict=True):
        if old["digest"] == new["digest"] != "":
            continue
        # A resume that names no data reads the stored path, which is absolute.
        if f"/{new['name']}".endswith(f"/{old['name'].removeprefix('./')}"):
            return f"{new['name']} has changed"
        return f"{new['name']} is not {old['name']}"
    return None
