"""trials.json: what a search was asked, and what it has tried. The search resumes from it, and the report shows it.

The fields of these models are stored by their names, so none may be renamed.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

from sparseloom.checkpoint.damage import reading
from sparseloom.checkpoint.document import Document, Entry
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.runtime.metrics import Scores

SEARCH_FILE = "trials.json"
TRIALS_FOLDER = ".trials"
"""It has the trial in hand, as a run of its own."""


class Cross(Entry):
    """A cross that has been proposed."""

    columns: tuple[str, ...]
    gain: float
    """How far it lowered an additive model's loss on the held-out examples, in nats an example."""


class Point(Entry):
    """A place in the search space. It is relative to the defaults, so that what suits one model carries to another."""

    model: str
    dim_doublings: int = 0
    lr_factor: float = 1.0
    dense_lr_factor: float = 1.0
    l2_factor: float = 1.0
    crosses: int = 0
    """How many of the proposed ones it has, from the first on."""


class Trial(Entry):
    """One run of a search."""

    number: int
    """From 1."""
    point: Point
    settings: dict[str, Any]
    """What the point comes to, as keywords of `sl.train`, such as `{"model": "fm", "dim": 16, "lr": 0.05}`."""
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    costs: tuple[float, ...] = ()
    """Of each validation in turn: the loss, or the metric of --best-by, negated if higher is better."""
    cost: float | None = None
    """Of its best validation, which `loss` and `scores` are from too."""
    loss: float | None = None
    scores: Scores = {}  # noqa: RUF012
    steps: int = 0
    """How many it took, up to its last validation."""
    seconds: float = 0.0
    """How long the command that finished it spent on it."""
    failure: str | None = None


class SearchLog(Document):
    """A search's whole state, but for the checkpoints of the trial in hand."""

    flags: dict[str, Any]
    """The settings that its commands have given."""
    paths: dict[str, list[str]]
    relative_paths: dict[str, str]
    """These two are as in a run's state."""
    data_digest: str
    valid_digest: str
    num_trials: int
    """How many were last asked for."""
    max_crosses: int
    crosses: tuple[Cross, ...]
    trials: tuple[Trial, ...] = ()

    @classmethod
    def of(cls, folder: Location) -> Self | None:
        """Return the search in a run's folder, if it has one."""
        path = folder / SEARCH_FILE
        with reading(path):
            if not path.exists():
                return None
        return cls.read(path)

    def write(self, folder: Location) -> None:
        path = folder / SEARCH_FILE
        with writing(str(path)), files.replace(path) as file:
            file.write(self.encode())

    def with_trial(self, trial: Trial) -> Self:
        """Return the log with a new trial, or with a newer state of its last."""
        return self.model_copy(update={"trials": (*self.trials[: trial.number - 1], trial)})

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state != "running"]

    @property
    def best(self) -> Trial | None:
        return best_of(self.trials)


def best_of(trials: Sequence[Trial]) -> Trial | None:
    """Return the complete trial with the lowest cost. Of equals, that is the first."""
    complete = [trial for trial in trials if trial.state == "complete"]
    return min(complete, key=lambda trial: trial.cost or 0.0, default=None)
