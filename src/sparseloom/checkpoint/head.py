"""The document that lists a folder's checkpoints, and the rules for which are kept and how one is named."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import PositiveInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from sparseloom.checkpoint.document import FORMAT_VERSION, Document, Entry
from sparseloom.checkpoint.manifest import CHECKPOINT_ID, CheckpointId

SELECTOR = rf"latest|best|\d{{1,19}}|\d{{4}}-\d\d-\d\d(T\d\d)?|{CHECKPOINT_ID.strip('^$')}"
"""What may follow the @ in DIR@SELECTOR: one of the two pointers, a step, a finished day or hour, or an id."""

Keep: TypeAlias = PositiveInt | Literal["default"]
"""How many checkpoints a user has asked a folder to keep. "default" is what `--unset keep` asks for."""

_LAST_HOUR = "T23"


def number_of(checkpoint_id: str) -> int:
    """Return a checkpoint's place in the order in which its folder's were saved."""
    return int(checkpoint_id.partition("-")[0])


class HeadEntry(Entry):
    """What the head says of one checkpoint, so that it can be chosen without opening its manifest."""

    parent: CheckpointId | None
    """The nearest of its ancestors that is kept."""
    step: int
    day: str | None
    base: CheckpointId | None
    """The checkpoint that it is an increment on, if it is one."""
    checksum: str
    """Of its manifest."""
    files: tuple[str, ...] = ()
    """The names of the shared files that it needs."""
    former_ids: tuple[CheckpointId, ...] = ()
    """Those that it had before `forget` wrote it anew, oldest first. They still name it."""
    published: int | None = None
    """Its place, from 1, among those that have been published and not withdrawn, or else 0. Format 1 doesn't say."""

    @model_serializer(mode="wrap")
    def _without_empty_lists(self, serialize: SerializerFunctionWrapHandler) -> Any:
        content = serialize(self)
        if not self.files:
            del content["files"]
        if not self.former_ids:
            del content["former_ids"]
        if self.published is None:
            del content["published"]
        return content


class Successor(NamedTuple):
    """A checkpoint that has been written to take another's place."""

    id: str
    checksum: str
    files: tuple[str, ...]


class Backfill(Entry):
    """A replay of a daily run that has yet to catch up. Until it has, `best` stays as it is, with all its ancestors."""

    first_day: str
    last_day: str
    """The day whose checkpoint ends it, and is published."""
    flags: dict[str, Any]
    """The settings that its command gave, so that any later command can finish it."""


class Head(Document):
    """The list of a folder's checkpoints. Replacing this file is what publishes a checkpoint.

    After three saves, a rollback to the first and one more save (ids are shortened to their numbers):

        checkpoints    1 <- 2 <- 3     each points at its parent
                       1 <- 4
        latest, best   4
        lineage(4)     4, 1
        undone         {2, 3}
    """

    latest: CheckpointId | None
    best: CheckpointId | None
    """The published checkpoint, which is scored and served. There is none while every one has been rejected."""
    checkpoints: dict[CheckpointId, HeadEntry]
    """Oldest first."""
    keep: Keep | None = None
    """The last that was given. It is here and not in a checkpoint, where a rollback would take it back."""
    backfill: Backfill | None = None
    """If there is one, `latest` is how far it has come. That is nowhere as it begins at the run's first day."""

    @model_validator(mode="after")
    def _points_at_kept_checkpoints(self) -> Self:
        may_have_no_latest = not self.checkpoints or self.backfill is not None
        has_latest = may_have_no_latest if self.latest is None else self.latest in self.checkpoints
        has_best = self.best is None or self.best in self.checkpoints
        if not (has_latest and has_best):
            raise ValueError("latest and best must be among the checkpoints")

        earlier: set[str | None] = {None}
        for name, entry in self.checkpoints.items():
            if entry.base not in earlier or entry.parent not in earlier:
                raise ValueError("a checkpoint must come after its base and its parent")
            earlier.add(name)
        return self

    @model_serializer(mode="wrap")
    def _without_absent_fields(self, serialize: SerializerFunctionWrapHandler) -> Any:
        content = serialize(self)
        if self.keep is None:
            del content["keep"]
        if self.backfill is None:
            del content["backfill"]
        return content

    @property
    def next_number(self) -> int:
        """The number that the next checkpoint's id starts with."""
        return max(map(number_of, self.checkpoints), default=0) + 1

    @property
    def undone(self) -> set[str]:
        """The checkpoints that a rollback has left aside."""
        return self.checkpoints.keys() - self.lineage(self.latest)

    @property
    def files(self) -> set[str]:
        """The names of the shared files that any checkpoint needs."""
        return {name for entry in self.checkpoints.values() for name in entry.files}

    def lineage(self, name: str | None) -> Iterator[str]:
        """Yield a checkpoint and then its ancestors, nearest first."""
        while name is not None:
            yield name
            name = self.checkpoints[name].parent

    def find(self, selector: str | int) -> str | None:
        """Return the checkpoint that a selector names, if it is kept.

        Of several with one step or day, that is the newest that hasn't been undone, or else the newest.
        """
        if selector == "latest":
            return self.latest
        if selector == "best":
            return self.best

        step = int(selector) if str(selector).isdecimal() else None
        days = (selector, f"{selector}{_LAST_HOUR}")
        matches = [
            name
            for name, entry in self.checkpoints.items()
            if selector in (name, *entry.former_ids) or entry.day in days or entry.step == step
        ]
        undone = self.undone
        candidates = [name for name in matches if name not in undone] or matches
        return candidates[-1] if candidates else None

    def successor(self, name: str) -> str | None:
        """Return the id that a checkpoint has now, which `forget` changes, or None if it has been retired."""
        return next((now for now, entry in self.checkpoints.items() if name in (now, *entry.former_ids)), None)

    def with_bases(self, names: Iterable[str | None]) -> set[str]:
        """Return these checkpoints and all whose files are needed to read them."""
        needed: set[str] = set()
        for name in names:
            while name is not None and name not in needed:
                needed.add(name)
                name = self.checkpoints[name].base
        return needed

    def describe(self, name: str) -> str:
        """Return a checkpoint's id, step and day, for a message."""
        entry = self.checkpoints[name]
        day = f", day {entry.day}" if entry.day else ""
        return f"{name} (step {entry.step:,}{day})"

    @property
    def published_before(self) -> str | None:
        """The kept checkpoint that was published before `best`, if any. A skipped day's is the same model as before."""
        if self.best is None:
            return None
        step = self.checkpoints[self.best].step
        same_model = {name for name in self.lineage(self.best) if self.checkpoints[name].step == step}
        places = self._places
        return max(places.keys() - same_model, key=places.__getitem__, default=None)

    @property
    def _places(self) -> dict[str, int]:
        """`HeadEntry.published`, where it isn't 0. In format 1, every day was published."""
        undone = self.undone
        places = {}
        for name, entry in self.checkpoints.items():
            if entry.published:
                places[name] = entry.published
            elif entry.published is None and (name == self.best or (entry.day and name not in undone)):
                places[name] = number_of(name)
        return places

    def publishing(self, name: str | None, before: "Head") -> Self:
        """Return the head that notes a checkpoint as the newest to be published. `before` is the head that it follows.

        Going back to one that was published withdraws those since, so that no later rollback brings them back unasked.
        """
        if name is None or name == before.best:
            return self
        places = before._places
        place = places.get(name, max(places.values(), default=0) + 1)
        places = {other: at for other, at in places.items() if at < place} | {name: place}
        checkpoints = {
            other: entry.model_copy(update={"published": places.get(other, 0)})
            for other, entry in self.checkpoints.items()
        }
        return self._changed(checkpoints=checkpoints)

    def rolled_back_to(self, name: str) -> Self:
        """Return the head in which a kept checkpoint is the latest and the best. That gives up any backfill."""
        return self._changed(latest=name, best=name, backfill=None)

    def replaying_from(self, name: str | None, backfill: Backfill) -> Self:
        """Return the head in which a backfill goes on from a kept checkpoint, or from nothing, and `best` stays."""
        return self._changed(latest=name, backfill=backfill)

    def with_backfill(self, backfill: Backfill | None) -> Self:
        """Return the head with this backfill under way, or none."""
        return self._changed(backfill=backfill)

    def with_checkpoint(self, name: str, entry: HeadEntry) -> Self:
        """Return the head in which a new checkpoint is the latest and the best."""
        return self._changed(latest=name, best=name, checkpoints={**self.checkpoints, name: entry})

    def with_successors(self, successors: Mapping[str, Successor]) -> Self:
        """Return the head in which some checkpoints, given by their ids, have been replaced where they stand."""

        def renamed(name: str | None) -> str | None:
            return successors[name].id if name is not None and name in successors else name

        checkpoints = {}
        for name, entry in self.checkpoints.items():
            changes: dict[str, Any] = {"parent": renamed(entry.parent), "base": renamed(entry.base)}
            if name in successors:
                successor = successors[name]
                changes.update(checksum=successor.checksum, files=successor.files, former_ids=(*entry.former_ids, name))
            checkpoints[renamed(name)] = entry.model_copy(update=changes)
        return self._changed(latest=renamed(self.latest), best=renamed(self.best), checkpoints=checkpoints)

    def with_keep(self, keep: Keep) -> Self:
        """Return the head that remembers this `keep`. It drops no checkpoint."""
        return self._changed(keep=keep)

    def pruned(self, best: str | None, last: int, others: Collection[str | int]) -> Self:
        """Return the head with only the latest checkpoint, `best`, the `last` few, the `others`, and all their bases.

        Undone checkpoints stay while one before them does, up to `last` of them.
        """
        recent = self._recent(last)
        oldest = min(map(number_of, recent))
        undone = sorted((name for name in self.undone if number_of(name) > oldest), key=number_of)
        replaced = self.lineage(best) if self.backfill else ()
        needed = self.with_bases([self.latest, best, *recent, *undone[-last:], *replaced, *map(self.find, others)])

        checkpoints = {}
        for name, entry in self.checkpoints.items():
            if name in needed:
                kept_ancestors = (ancestor for ancestor in self.lineage(entry.parent) if ancestor in needed)
                checkpoints[name] = entry.model_copy(update={"parent": next(kept_ancestors, None)})
        return self._changed(best=best, checkpoints=checkpoints)

    def _recent(self, count: int) -> list[str]:
        """Return the last few checkpoints that haven't been undone.

        Where days are marked, only those count. Where hours are, as many ends of days are added.
        """
        lineage = list(self.lineage(self.latest))
        days = {name: day for name in lineage if (day := self.checkpoints[name].day)}
        if not days:
            return lineage[:count]
        last_hours = [name for name, day in days.items() if day.endswith(_LAST_HOUR)]
        return list(days)[:count] + last_hours[:count]

    def _changed(self, **changes: Any) -> Self:
        """Return a copy in the current format. Unlike pydantic's `model_copy`, this validates it."""
        return type(self)(**{**dict(self), "format_version": FORMAT_VERSION, **changes})


NO_CHECKPOINTS = Head(format_version=FORMAT_VERSION, latest=None, best=None, checkpoints={})
