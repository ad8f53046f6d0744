"""The line between a store's interface and the place where its rows live."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple, Protocol, Self

from sparseloom.arrays import Floats
from sparseloom.checkpoint.manifest import Ageing, Manifest, PartEntry
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError
from sparseloom.fs.files import Location
from sparseloom.store import guards
from sparseloom.store.eviction import EvictionThreshold
from sparseloom.store.lookup import Lookup
from sparseloom.store.spec import TableSpec
from sparseloom.store.unique_ids import SparseGradients, UniqueIds


class Digest(NamedTuple):
    """A table's content in a few numbers. Those of its parts add up to the whole's, modulo 2**64."""

    rows: int
    first: int
    second: int
    spread: list[int]
    """As `TableEntry.shows`."""

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        rows, first, second = (sum(part[n] for part in parts) % 2**64 for n in range(3))  # type: ignore[misc]
        return cls(rows, first, second, list(map(sum, zip_longest(*(part.spread for part in parts), fillvalue=0))))


class Saved(NamedTuple):
    """A checkpoint's files, with what the store was at the same moment."""

    parts: list[PartEntry]
    digests: dict[str, Digest]
    ageing: dict[str, list[Ageing]]
    step: int

    @classmethod
    def total(cls, shares: Sequence[Self]) -> Self:
        first = shares[0]
        if any(each.digests.keys() != first.digests.keys() or each.ageing != first.ageing for each in shares):
            raise CheckpointError("Another client was making or ageing a table during the save. Save again.")
        digests = {name: Digest.total([each.digests[name] for each in shares]) for name in first.digests}
        parts = [part for each in shares for part in each.parts]
        return cls(parts, digests, first.ageing, max(each.step for each in shares))


class Lineage(NamedTuple):
    seen: Mapping[str, str]
    """By folder, the most recent last: its latest checkpoint when these rows were last saved or restored there."""
    parent: str | None
    """The checkpoint that they were last saved as or restored from."""
    baseline: str | None
    """The checkpoint that an increment can rest on."""


class RowReader(Protocol):
    """Reads rows, wherever they are. Any thread may call it, and each call covers any number of tables."""

    @property
    def specs(self) -> Mapping[str, TableSpec]: ...

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]: ...

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        """`lookup.pool` of a pull of its keys."""


class Backend(RowReader, Protocol):
    """Holds rows. Each call covers any number of tables, and one that refuses its arguments has changed nothing."""

    @property
    def lock(self) -> guards.Lock:
        """While a thread holds this, no other thread changes anything through this backend."""

    @property
    def seed(self) -> int: ...

    @property
    def step(self) -> int:
        """How many pushes have been applied."""

    @property
    def lineage(self) -> Lineage: ...

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None: ...

    def set_clock(self, seed: int, step: int) -> None:
        """Take the seed and the step of the store that the rows were copied from. Random draws follow from the two."""

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        """Add the tables that don't exist yet, and return their names. The others must have these settings.

        `values` has the first rows, [rows, dim], of those that are dense parameters.
        """

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        """Give tables other settings that suit the same rows."""

    def push(self, updates: Sequence[SparseGradients]) -> None:
        """One step. No table may be in two of the updates. Tables that it takes beyond `max_rows` are cut back."""

    def assign(self, keys: UniqueIds, values: Floats) -> None:
        """Set the rows' weights. Those that have no shows yet start with `keys.counts`."""

    def age(self, names: Sequence[str], ageing: Ageing) -> None: ...

    def evict(self, names: Sequence[str], cutoff: EvictionThreshold) -> list[int]:
        """Returns how many rows each table lost."""

    def size(self, name: str) -> int: ...

    def digest(self, name: str) -> Digest: ...

    def export(self, name: str) -> Rows:
        """A copy of all of a table's rows."""

    def replace(self, name: str, rows: Rows) -> None:
        """Make these a table's only rows."""

    def check_folder(self, folder: Location) -> None:
        """Refuse a folder of checkpoints that these rows may not be saved to."""

    def save(self, folder: Location, base: str | None) -> Saved:
        """Write the rows into a checkpoint's folder: all, or those changed since `base`, which is the baseline."""

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        """Become the checkpoint."""

    def close(self) -> None: ...
