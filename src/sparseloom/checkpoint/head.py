"""The document that lists a folder's checkpoints, and the rules for which are kept and how one is named."""

import re
from collections.abc import Collection, Iterable
from typing import Self

from pydantic import model_validator

from sparseloom.checkpoint.manifest import CHECKPOINT_ID, FORMAT_VERSION, CheckpointId, Document, Entry

SELECTOR = rf"latest|best|\d+|\d{{4}}-\d\d-\d\d(T\d\d)?|{CHECKPOINT_ID.strip('^$')}"
"""What may follow the @ in DIR@SELECTOR: one of the two pointers, a step, a finished day or hour, or an id."""


class Kept(Entry):
    step: int
    day: str | None
    base: CheckpointId | None
    checksum: str
    undone: bool = False
    """Whether a rollback went back past it."""


class Head(Document):
    """Replacing this file is what publishes a checkpoint."""

    latest: CheckpointId | None
    best: CheckpointId | None
    checkpoints: dict[CheckpointId, Kept]
    """Oldest first."""

    @model_validator(mode="after")
    def _points_at_kept_checkpoints(self) -> Self:
        if any(name not in (self.checkpoints or [None]) for name in (self.latest, self.best)):
            raise ValueError("latest and best must be among the checkpoints")
        for at, kept in enumerate(self.checkpoints.values()):
            if kept.base not in (None, *list(self.checkpoints)[:at]):
                raise ValueError("an increment must come after its base")
        return self

    @property
    def next_number(self) -> int:
        return max((int(name.split("-")[0]) for name in self.checkpoints), default=0) + 1

    def find(self, selector: str | int) -> str | None:
        """Of several with one step or day, the newest that hasn't been undone, or else the newest."""
        if selector in ("latest", "best"):
            return self.latest if selector == "latest" else self.best
        step = int(selector) if re.fullmatch(r"\d+", str(selector)) else None
        found = [name for name, kept in self.checkpoints.items() if selector in (name, kept.day) or kept.step == step]
        return max(reversed(found), key=lambda name: not self.checkpoints[name].undone, default=None)

    def with_bases(self, names: Iterable[str | None]) -> set[str]:
        needed: set[str] = set()
        for name in names:
            while name is not None and name not in needed:
                needed.add(name)
                name = self.checkpoints[name].base
        return needed

    def back_to(self, name: str, best: str | None = None) -> "Head":
        """With that checkpoint as the latest, and those after it undone."""
        later = list(self.checkpoints)[list(self.checkpoints).index(name) + 1 :]
        marked = {
            each: kept.model_copy(update={"undone": each in later or (kept.undone and each != name)})
            for each, kept in self.checkpoints.items()
        }
        return Head(format_version=FORMAT_VERSION, latest=name, best=best or name, checkpoints=marked)

    def adding(self, name: str, kept: Kept) -> "Head":
        return Head(format_version=FORMAT_VERSION, latest=name, best=name, checkpoints={**self.checkpoints, name: kept})

    def retaining(self, best: str, last: int, steps: Collection[int]) -> "Head":
        """The latest, the best, those of some steps, the last few, and all their bases.

        Where days are marked, only those count towards the last few. Undone ones stay while one before them does.
        """
        names = list(self.checkpoints)
        live = [name for name in names if not self.checkpoints[name].undone]
        recent = ([name for name in live if self.checkpoints[name].day] or live)[-last:]
        undone = [name for name in names[names.index(recent[0]) :] if name not in live][-last:]
        needed = self.with_bases([self.latest, best, *recent, *undone, *map(self.find, steps)])
        kept = {name: each for name, each in self.checkpoints.items() if name in needed}
        return Head(format_version=FORMAT_VERSION, latest=self.latest, best=best, checkpoints=kept)

    def describe(self, name: str) -> str:
        kept = self.checkpoints[name]
        return f"{name} (step {kept.step:,}" + (f", day {kept.day}" if kept.day else "") + ")"


NO_CHECKPOINTS = Head(format_version=FORMAT_VERSION, latest=None, best=None, checkpoints={})
