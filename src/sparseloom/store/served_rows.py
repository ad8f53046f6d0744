"""A server's rows, which go from one checkpoint to the next without a second copy in memory.

    new = ServedRows(manifest, path, earlier=old)    reads and verifies what differs, and changes nothing of `old`
    ...                                              both answer, each wholly for its own checkpoint
    del old
    new.settle()                                     applies it to the rows in memory, while `new` goes on answering

What differs is the increments since `old`'s checkpoint, or else all the rows. If that is much, it waits in a temporary
file.
"""

import time
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sparseloom.arrays import Floats, Ids
from sparseloom.checkpoint.manifest import ChainLink, Manifest, read_chain
from sparseloom.fs.files import Location
from sparseloom.kernels.memory import release_unused
from sparseloom.kernels.table.hash_index import ABSENT
from sparseloom.store import checkpointing, guards
from sparseloom.store.local import LocalReader
from sparseloom.store.lookup import Lookup
from sparseloom.store.read_only import specs_of
from sparseloom.store.share import Share
from sparseloom.store.spec import TableSpec
from sparseloom.store.staged_rows import StagedRows
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import UniqueIds

MOST_STAGED_SHARE = 0.05
"""Files up to this share of the rows in memory are staged in memory too."""
MOST_STAGED_BYTES = 8 << 20
"""So are files up to this size, however few the rows are."""

_SECONDS_A_TURN = 0.002
_SECONDS_BETWEEN_TURNS = 0.0005
"""A lock isn't fair: without a pause, a waiting request would never get it."""


class _Resident:
    """The rows in memory, which the readers of several checkpoints may share."""

    def __init__(self, memory: TableMemory, checkpoint: str | None = None) -> None:
        self.memory = memory
        self.checkpoint = checkpoint
        """The id of the checkpoint whose rows these are. None while they are on their way to one."""
        self.lock = guards.Lock()
        self.readers = weakref.WeakSet[ServedRows]()


class ServedRows(LocalReader):
    """A `RowReader` of one checkpoint, with weights and counts only. What it reads never changes.

    Any threads may read. Only one at a time may make one from an `earlier`, or `settle`.

    Args:
        manifest: The checkpoint's manifest.
        path: Its folder.
        share: The ids to read. By default, all.
        earlier: The reader of the same share that this one is to replace.
    """

    def __init__(
        self, manifest: Manifest, path: Location, share: Share | None = None, earlier: "ServedRows | None" = None
    ) -> None:
        share = share or Share()
        specs = specs_of(manifest, path)
        links = read_chain(manifest, path)
        increments = earlier._increments_among(links, specs) if earlier else None
        if earlier and increments is not None:
            resident = earlier._resident
            links = increments
        else:
            resident = _Resident(TableMemory.of(manifest.seed, specs))

        self._staged: StagedRows | None = None
        if links:
            spill = earlier is not None and sum(link.manifest.size for link in links) > earlier._most_staged_bytes
            self._staged = StagedRows(resident.memory, links, specs, share, spill)
        self.sizes = self._staged.sizes if self._staged else {name: resident.memory.size(name) for name in specs}
        """How many rows each table has here."""
        if share.of == 1:
            checkpointing.check_sizes(manifest, path, self.sizes)
        if self._staged and earlier is None:
            resident = _Resident(self._staged.memory, manifest.id)
            self._staged = None

        super().__init__(resident.memory, share, manifest.step)
        self.manifest: Manifest = manifest
        self.lock = resident.lock
        self._resident: _Resident = resident
        resident.readers.add(self)

    def _increments_among(self, links: list[ChainLink], specs: Mapping[str, TableSpec]) -> list[ChainLink] | None:
        """Return the links that lead on from the rows in memory, or None if the chain doesn't pass through those."""
        checkpoints = [link.manifest.id for link in links]
        if self._resident.checkpoint not in checkpoints or specs.keys() != self.specs.keys():
            return None
        # The counts of a table of averages can't be aged as they are read.
        if not all(spec.same_rows(self.specs[name]) and not spec.average for name, spec in specs.items()):
            return None
        return links[checkpoints.index(self._resident.checkpoint) + 1 :]

    @property
    def _most_staged_bytes(self) -> float:
        all_shares_bytes = self.table_memory.total_bytes * self.share.of
        return max(MOST_STAGED_SHARE * all_shares_bytes, MOST_STAGED_BYTES)

    @property
    def memories(self) -> list[TableMemory]:
        """Where its rows are: the memory that it may share, and any that is staged."""
        staged = self._staged
        return [self.table_memory, staged.memory] if staged else [self.table_memory]

    @property
    def is_settled(self) -> bool:
        """Whether all its rows are in place."""
        return self._staged is None

    def settle(self) -> None:
        """Apply what is staged to the rows in memory, unless another checkpoint's reader still needs those."""
        if self._staged is None or len(self._resident.readers) > 1:
            return
        self._resident.checkpoint = None
        steps = self._staged.apply()
        while self._staged is not None:
            asked_at = time.monotonic()
            with self.lock:
                # Staged rows are slow to read, so a busy server must not be left with them for long.
                seconds_waited = time.monotonic() - asked_at
                turn_ends = time.monotonic() + max(_SECONDS_A_TURN, seconds_waited)
                if not any(time.monotonic() > turn_ends for _ in steps):
                    self._resident.checkpoint = self.manifest.id
                    staged, self._staged = self._staged, None  # It is freed after the lock is.
            time.sleep(_SECONDS_BETWEEN_TURNS)
        del staged, steps
        release_unused()  # The buffers that rows were read through are far larger than any request's.
        pa.default_memory_pool().release_unused()

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        with self.lock:
            pulled = super().pull(requests, train=False)
            if self._staged:
                for request, values in zip(requests, pulled, strict=True):
                    self._staged.overlay(request, values)
            return pulled

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        if self._staged is None:
            return super().pool(lookup, train=False)
        [rows] = self.pull([lookup.unique_ids], train=False)
        return lookup.pool(rows)

    def has(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        """Return whether each id has a row."""
        with self.lock:
            if self._staged:
                return self._staged.has(name, ids)
            return np.asarray(self.table_memory.find(name, ids) != ABSENT)
