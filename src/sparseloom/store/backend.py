"""The line between the code that uses rows and the place where they live.

    RowReader  reads rows                   `read_only.ReadOnlyBackend`, and `remote.snapshots` on shards
    Backend    also changes and saves them  `local.LocalBackend`, and `remote.backend` on shards

Code takes the one that it needs. `store.backend_of` gives that of a user's `Store`.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple, Protocol, Self

from sparseloom.arrays import Floats, Ids, Ints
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
    first_sum: int
    second_sum: int
    show_histogram: list[int]
    """How many rows have a show below 1, 2, 4 and so on, as in `TableEntry.shows`."""

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        bins = zip_longest(*(part.show_histogram for part in parts), fillvalue=0)
        return cls(
            rows=sum(part.rows for part in parts),
            first_sum=sum(part.first_sum for part in parts) % 2**64,
            second_sum=sum(part.second_sum for part in parts) % 2**64,
            show_histogram=[sum(counts) for counts in bins],
        )


class Saved(NamedTuple):
    """A checkpoint's files, with what the store was at the same moment."""

    parts: list[PartEntry]
    digests: dict[str, Digest]
    ageing: dict[str, list[Ageing]]
    """For an increment, how each table has aged since its base."""
    step: int

    @classmethod
    def total(cls, shares: Sequence[Self]) -> Self:
        """Put together what each shard has saved."""
        first = shares[0]
        if any(share.digests.keys() != first.digests.keys() or share.ageing != first.ageing for share in shares):
            raise CheckpointError("Another client was making or ageing a table during the save. Save again.")
        return cls(
            parts=[part for share in shares for part in share.parts],
            digests={name: Digest.total([share.digests[name] for share in shares]) for name in first.digests},
            ageing=first.ageing,
            step=max(share.step for share in shares),
        )


class Lineage(NamedTuple):
    """The checkpoints that a backend's rows know of."""

    seen: Mapping[str, str]
    """By folder, the most recent last: its latest checkpoint when these rows were last saved or restored there."""
    parent: str | None
    """The checkpoint that they were last saved as or restored from."""
    baseline: str | None
    """The checkpoint that an increment can rest on."""


class RowReader(Protocol):
    """Reads rows, wherever they are. Any thread may call it, and each call covers any number of tables."""

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        """The settings of every table, including those under the prefixes of `spec.RESERVED`."""

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        """Return the flat array of each request's rows.

        An id without a row reads as zeros, or with `train` as the row that a push would make for it. That push may
        take the row from these arrays, so the caller must not write to them.
        """

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        """Return `lookup.pool` of a pull of its ids, which may be done without copying the rows."""


class Backend(RowReader, Protocol):
    """Holds rows, and changes and saves them. A call that refuses its arguments has changed nothing."""

    @property
    def lock(self) -> guards.Lock:
        """While a thread holds this, no other thread changes anything through this backend."""

    @property
    def seed(self) -> int: ...

    @property
    def step(self) -> int:
        """How many pushes have been applied."""

    def set_clock(self, seed: int, step: int) -> None:
        """Take the seed and the step of the store that the rows were copied from. Random draws follow from the two."""

    # Tables

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        """Add the tables that don't exist yet, and return their names. The others must have these settings.

        `values` has the first rows, [rows, dim], of those that are dense parameters.
        """

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        """Give tables other settings that suit the same rows."""

    def drop(self, names: Sequence[str]) -> None:
        """Remove some tables, and the ids that wait for them. Even with none, the next save is a full one."""

    def move_weights(self, names: Sequence[str], sources: Ints) -> None:
        """Give some tables the dim `len(sources)`, and rows as `with_moved_weights` makes them."""

    def size(self, name: str) -> int:
        """Return how many rows a table has, or raise InputError if there is no such table."""

    def digest(self, name: str) -> Digest: ...

    def ids(self, name: str) -> Ids:
        """Return the ids that have a row in a table, in any order."""

    def export(self, name: str) -> Rows:
        """Return a copy of all of a table's rows."""

    def replace(self, name: str, rows: Rows) -> None:
        """Make these a table's only rows."""

    # Rows

    def push(self, updates: Sequence[SparseGradients]) -> None:
        """Take one step. No table may be in two of the updates. Tables that it takes beyond `max_rows` are cut back."""

    def assign(self, unique_ids: UniqueIds, values: Floats, /) -> None:
        """Set the rows' weights. Those that have no shows yet start with `unique_ids.counts`."""

    def delete(self, name: str, ids: Ids) -> int:
        """Drop these ids' rows and waits, and return how many rows went. The next save is a full one."""

    def age(self, names: Sequence[str], ageing: Ageing) -> None: ...

    def evict(self, names: Sequence[str], threshold: EvictionThreshold, /) -> list[int]:
        """Drop the rows that fail a threshold, and return how many each table lost."""

    # Checkpoints

    @property
    def lineage(self) -> Lineage: ...

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None:
        """Set the lineage's `seen[folder]`, which None removes, and its `parent`."""

    def check_folder(self, folder: Location) -> None:
        """Refuse a folder of checkpoints that these rows may not be saved to."""

    def save(self, folder: Location, base: str | None) -> Saved:
        """Write the rows into a checkpoint's folder: all, or those changed since `base`, which is the baseline."""

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        """Replace all tables with the checkpoint's."""

    def close(self) -> None: ...
