"""The document that lists a folder's checkpoints, and the rules for which are kept and how one is named."""

from collections.abc import Collection, Iterable, Iterator
from typing import Self

from pydantic import model_validator

from sparseloom.checkpoint.manifest import CHECKPOINT_ID, FORMAT_VERSION, CheckpointId, Document, Entry

SELECTOR = rf"latest|best|\d{{1,19}}|\d{{4}}-\d\d-\d\d(T\d\d)?|{CHECKPOINT_ID.strip('^$')}"
"""What may follow the @ in DIR@SELECTOR: one of the two pointers, a step, a finished day or hour, or an id."""

_LAST_HOUR = "T23"


def number_of(checkpoint_id: str) -> int:
    """Return a checkpoint's place in the order in which its folder's were saved."""
    return int(checkpoint_id.partition("-")[0])


class HeadEntry(Entry):
    parent: CheckpointId | None
    """The nearest of its ancestors that is kept."""
    step: int
    day: str | None
    base: CheckpointId | None
    checksum: str


class Head(Document):
    """Replacing this file is what publishes a checkpoint."""

    latest: CheckpointId | None
    best: CheckpointId | None
    """The published checkpoint, which is scored and served. There is none while every one has been rejected."""
    checkpoints: dict[CheckpointId, HeadEntry]
    """Oldest first."""

    @model_validator(mode="after")
    def _points_at_kept_checkpoints(self) -> Self:
        if self.latest not in (self.checkpoints or [None]) or self.best not in (None, *self.checkpoints):
            raise ValueError("latest and best must be among the checkpoints")
        earlier: set[str | None] = {None}
        for name, kept in self.checkpoints.items():
            if not {kept.base, kept.parent} <= earlier:
                raise ValueError("a checkpoint must come after its base and its parent")
            earlier.add(name)
        return self

    @property
    def next_number(self) -> int:
        return max(map(number_of, self.checkpoints), default=0) + 1

    def line(self, name: str | None) -> Iterator[str]:
        """Yield a checkpoint and then its ancestors."""
        while name is not None:
            yield name
            name = self.checkpoints[name].parent

    @property
    def undone(self) -> set[str]:
        """The checkpoints that a rollback has left aside."""
        return self.checkpoints.keys() - self.line(self.latest)

    def find(self, selector: str | int) -> str | None:
        """Of several with one step or day, the newest that hasn't been undone, or else the newest."""
        if selector in ("latest", "best"):
            return self.latest if selector == "latest" else self.best
        step, days = int(selector) if str(selector).isdecimal() else None, (selector, f"{selector}{_LAST_HOUR}")
        found = [
            name for name, kept in self.checkpoints.items() if name == selector or kept.day in days or kept.step == step
        ]
        undone = self.undone
        return max(reversed(found), key=lambda name: name not in undone, default=None)

    def with_bases(self, names: Iterable[str | None]) -> set[str]:
        needed: set[str] = set()
        for name in names:
            while name is not None and name not in needed:
                needed.add(name)
                name = self.checkpoints[name].base
        return needed

    def rolled_back_to(self, name: str) -> "Head":
        return Head(format_version=FORMAT_VERSION, latest=name, best=name, checkpoints=self.checkpoints)

    def adding(self, name: str, kept: HeadEntry) -> "Head":
        return Head(format_version=FORMAT_VERSION, latest=name, best=name, checkpoints={**self.checkpoints, name: kept})

    def retaining(self, best: str | None, last: int, others: Collection[str | int]) -> "Head":
        """The latest, the best, some others, the last few, and all their bases.

        Where days are marked, only those count towards the last few; and where hours are, as many days' ends too.
        Undone ones stay while one before them does.
        """
        live = list(self.line(self.latest))
        days = {name: day for name in live if (day := self.checkpoints[name].day)}
        recent = list(days or live)[:last] + [name for name in days if days[name].endswith(_LAST_HOUR)][:last]
        oldest = min(map(number_of, recent))
        undone = sorted((name for name in self.undone if number_of(name) > oldest), key=number_of)[-last:]
        needed = self.with_bases([self.latest, best, *recent, *undone, *map(self.find, others)])
        kept = {
            name: each.model_copy(update={"parent": next(filter(needed.__contains__, self.line(each.parent)), None)})
            for name, each in self.checkpoints.items()
            if name in needed
        }
        return Head(format_version=FORMAT_VERSION, latest=self.latest, best=best, checkpoints=kept)

    def describe(self, name: str) -> str:
        kept = self.checkpoints[name]
        return f"{name} (step {kept.step:,}" + (f", day {kept.day}" if kept.day else "") + ")"


NO_CHECKPOINTS = Head(format_version=FORMAT_VERSION, latest=None, best=None, checkpoints={})
