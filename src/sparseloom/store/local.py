"""The backend that holds its rows in this process."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.checkpoint.manifest import Ageing, Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs.files import Location
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import pool_from_table
from sparseloom.kernels.table import gather_update, hash_index
from sparseloom.store import guards, row_io
from sparseloom.store.backend import Digest, Lineage, Saved
from sparseloom.store.change_log import ChangeLog
from sparseloom.store.checkpointing import check_sizes
from sparseloom.store.dense import first_rows
from sparseloom.store.eviction import EvictionThreshold, coldest
from sparseloom.store.lookup import Lookup
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, TableSpec, describe, with_waiting
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import SparseGradients, UniqueIds


class _Found(NamedTuple):
    """What a pull learnt of its keys."""

    era: object
    rows: Ints
    absent: Ints
    """At most how many ids had no row, in equally many counts for each table."""


class _Located(NamedTuple):
    """Where a change to some keys goes."""

    table_numbers: Ints
    row_numbers: Ints
    claim: guards.KernelCall | None
    """It adds the rows that are missing, and fills in their numbers. There is room for them."""


class LocalReader:
    def __init__(self, memory: TableMemory, share: Share, step: int) -> None:
        self.memory, self.share, self.step = memory, share, step
        self.lock = guards.Lock()

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        return self.memory.specs

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        with self.lock:
            return [self._gather(keys, bool(train)) for keys in requests]

    def _gather(self, keys: UniqueIds, train: bool) -> Floats:
        arena, count = self.memory, len(keys.ids)
        found, values = memory.empty(count, np.int64), keys.new_values()
        request = (arena.which(keys), keys.ids, keys.id_offsets, keys.value_offsets)
        if keys.asks_for_counts:
            gather_update.gather_counts(arena.records, *request, values.view(np.float64))
            return values
        lanes = keys.tasks_per_table
        absent = np.empty(len(keys.tables) * lanes, np.int64)
        outputs = (found, absent, values)
        parallel.parallel_for(
            gather_update.gather,
            keys.num_threads,
            len(absent),
            lanes,
            keys.static_dim,
            arena.records,
            *request,
            train,
            *outputs,
        )
        keys.lookup_cache = _Found(arena.era, found, absent)
        return values

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        with self.lock:
            keys, arena = lookup.unique_ids, self.memory
            if arena.widest_half or not lookup.layout.cache_line_aligned:
                return lookup.pool(self._gather(keys, bool(train)))
            seats, lanes, pooled = lookup.num_threads, keys.tasks_per_table, memory.empty(lookup.shape, np.float32)
            found, absent = memory.empty(len(keys.ids), np.int64), np.empty(len(keys.tables) * lanes, np.int64)
            request = (len(absent), lanes, arena.records, arena.which(keys), keys.ids, keys.id_offsets, found, absent)
            parallel.parallel_for(pool_from_table.guess, seats, *request)
            bags = (keys.static_dim, lookup.bag_index, lookup.weights, lookup.one_hot)
            scratch = np.empty((seats, lookup.layout.row_stride), np.float32)
            parallel.parallel_for(pool_from_table.pool, seats, *request, *bags, bool(train), scratch, pooled)
            keys.lookup_cache = _Found(arena.era, found, absent)
            return pooled


class LocalBackend(LocalReader):
    """See `Backend`. Kernels run without the GIL, so a lock keeps users' threads out of each other's way.

    Ctrl-C leaves `push` and `assign` whole or absent. Callers make the other changes under `guards.uninterrupted`.
    """

    def __init__(self, seed: int, share: Share | None = None) -> None:
        """With a `share`, it is one shard's: callers bring only its ids, and it restores only its rows."""
        super().__init__(TableMemory(seed), share or Share(), 0)
        self.changes = ChangeLog()
        self._seen: dict[str, str] = {}
        self._parent: str | None = None

    @property
    def seed(self) -> int:
        return self.memory.seed

    @property
    def lineage(self) -> Lineage:
        return Lineage(self._seen, self._parent, self.changes.baseline)

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None:
        others = {key: each for key, each in self._seen.items() if key != folder}
        self._seen, self._parent = others if latest is None else {**others, folder: latest}, parent

    def set_clock(self, seed: int, step: int) -> None:
        with self.lock:
            self.memory.reseed(seed)
            self.step = step

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        specs = with_waiting(specs)
        with self.lock:
            for name, spec in specs.items():
                if self.specs.get(name, spec) != spec:
                    raise InputError(f"The {describe(name)} exists with {self.specs[name].differences(spec)}.")
            new = {name: spec for name, spec in specs.items() if name not in self.specs}
            first = {
                name: first_rows(name, spec, values.get(name)) for name, spec in new.items() if spec.shape is not None
            }
            for name, spec in new.items():
                self.memory.add(name, spec)
                if name in first:
                    self.memory.write(name, self.share.filter(first[name]))
            return list(new)

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        with self.lock:
            for name, spec in specs.items():
                self.memory.number(name)
                if not spec.same_rows(self.specs[name]):
                    raise InputError(f"The {describe(name)} exists with {self.specs[name].differences(spec)}.")
            self.create({name: spec for name, spec in with_waiting(specs).items() if name not in specs}, {})
            for name, spec in specs.items():
                self.memory.configure(name, spec)
            self._cut_back()

    def push(self, updates: Sequence[SparseGradients]) -> None:
        for update in updates:
            update.check()
        with self.lock:
            calls = []
            for update in updates:
                located = self._locate(update.unique_ids, force=False)
                if located.claim:
                    calls.append(located.claim)
                calls.append(self._optimizer_step(update, located))
            next_step = self.step + 1

            def apply() -> None:
                for call in calls:
                    call.run()
                self.step = next_step
                self._cut_back()

            guards.completion(apply)

    def _optimizer_step(self, update: SparseGradients, located: _Located) -> guards.KernelCall:
        """Prepare one optimizer step on each located row, which also adds to its show and click counts."""
        keys, arena = update.unique_ids, self.memory
        rates = arena.rates[located.table_numbers] if update.learning_rates is None else update.learning_rates
        num_threads, lanes = keys.num_threads, keys.tasks_per_table
        return guards.KernelCall(
            gather_update.update,
            num_threads,
            len(keys.tables) * lanes,
            lanes,
            keys.static_dim,
            arena.records,
            located.table_numbers,
            located.row_numbers,
            keys.counts,
            keys.clicks,
            keys.id_offsets,
            keys.value_offsets,
            rates,
            update.values,
            update.gradient_indices,
            self.step,  # Seeds float16's stochastic rounding.
            np.empty((num_threads, arena.widest_half), np.float32),
        )

    def assign(self, keys: UniqueIds, values: Floats) -> None:
        keys.check_values(values, self.specs)
        with self.lock:
            table_numbers, row_numbers, claim = self._locate(keys, force=True)
            records = self.memory.records
            written = False

            def apply() -> None:
                nonlocal written
                if claim:
                    claim.run()
                if not written:  # Once cutting back has begun, the row numbers no longer hold.
                    gather_update.overwrite(
                        records, table_numbers, row_numbers, keys.counts, keys.id_offsets, keys.value_offsets, values
                    )
                    written = True
                self._cut_back()

            guards.completion(apply)

    def _locate(self, keys: UniqueIds, force: bool) -> _Located:
        """Find what a pull has learnt of the keys' rows, and make room for the missing ones. No row changes yet."""
        if keys.asks_for_counts:
            raise InputError("Counts can only be read.")
        arena = self.memory
        which = arena.which(keys)
        memo = keys.lookup_cache
        if not (isinstance(memo, _Found) and memo.era is arena.era):
            memo = _Found(arena.era, np.full(len(keys.ids), hash_index.ABSENT, np.int64), np.diff(keys.id_offsets))
        if not np.count_nonzero(memo.absent):
            return _Located(which, memo.rows, None)

        absent = memo.absent.reshape(len(which), -1).sum(axis=1)
        arena.reserve(which, absent)
        waiting = arena.records["waiting"][which]
        admitting = waiting != hash_index.ABSENT
        if np.count_nonzero(admitting):
            arena.reserve(waiting[admitting], absent[admitting])
        asked = (keys.ids, keys.counts, keys.clicks, keys.id_offsets)
        claim = guards.KernelCall(
            gather_update.claim, keys.num_threads, len(which), arena.records, which, *asked, force, memo.rows
        )
        return _Located(which, memo.rows, claim)

    def age(self, names: Sequence[str], ageing: Ageing) -> None:
        with self.lock:
            for name in names:
                self.memory.number(name)
            with self.changes.unsettled():
                parallel.parallel_map(lambda name: self.memory.age(name, ageing), names)
                for name in names:
                    self.changes.ageing[name].append(ageing)
            self.changes.bound(int(self.memory.records["count"].sum()))

    def evict(self, names: Sequence[str], cutoff: EvictionThreshold) -> list[int]:
        with self.lock:
            before = [self.memory.size(name) for name in names]
            with self.changes.unsettled():
                for name in names:
                    self.changes.add_removed(name, self.memory.evict(name, cutoff))
                    if fading := cutoff.fading(self.specs[name].admit_after):
                        self.changes.add_fading(name, fading)
            self.changes.bound(int(self.memory.records["count"].sum()))
            return [size - self.memory.size(name) for name, size in zip(names, before, strict=True)]

    def bounded(self) -> dict[str, tuple[int, int]]:
        """Return the size and the bound of each table that has one."""
        with self.lock:
            return {name: (self.memory.size(name), most) for name, most in self.memory.row_limits.items()}

    def rank_histogram(self, name: str, prefix: int, digits: int, listing: bool) -> Array:
        with self.lock:
            return self.memory.census(name, prefix, digits, listing)

    def _cut_back(self) -> None:
        """One of several shards can't tell which rows are the whole table's coldest, so it leaves that to a client."""
        if not self.memory.row_limits or self.share.of > 1:
            return
        for name, (size, most) in self.bounded().items():
            if size > most:
                self.evict([name], coldest(size, most, lambda *asked, name=name: [self.rank_histogram(name, *asked)]))

    def size(self, name: str) -> int:
        with self.lock:
            return self.memory.size(name)

    def digest(self, name: str) -> Digest:
        with self.lock:
            return self.memory.digest(name)

    def export(self, name: str) -> Rows:
        with self.lock:
            return self.memory.read(name)

    def replace(self, name: str, rows: Rows) -> None:
        with self.lock:
            self.memory.number(name)
            fresh = TableMemory.of(self.seed, {name: self.specs[name]})
            fresh.write(name, rows)
            self.changes = ChangeLog()
            self.memory.adopt(name, fresh)
            if WAITING + (owner := name.removeprefix(WAITING)) in self.specs:
                self.memory.remove(WAITING + owner, self.memory.ids(owner))

    def check_folder(self, folder: Location) -> None:
        pass

    def save(self, folder: Location, base: str | None) -> Saved:
        with self.lock:
            if base not in (None, self.changes.baseline):
                raise CheckpointError("Another client has just saved or restored these rows. Save again.")
            changes, self.changes = self.changes, ChangeLog()  # Writing clears the marks, whether or not it succeeds.
            with ThreadPoolExecutor(1) as helper:  # The digests are worked out while the files wait for the disk.
                summing = helper.submit(lambda: {name: self.memory.digest(name) for name in self.specs})
                parts, digests = (
                    row_io.write(self.memory, self.share, folder, changes if base else None),
                    summing.result(),
                )
            self.changes = ChangeLog(folder.name)
            return Saved(parts, digests, dict(changes.ageing) if base else {}, self.step)

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        arena = row_io.read(manifest, folder, specs, self.share)
        check_sizes(manifest, folder, {name: arena.size(name) for name in specs})
        self.swap_in(arena, manifest)

    def swap_in(self, arena: TableMemory, manifest: Manifest) -> None:
        with self.lock:
            self.memory, self.step, self.changes = arena, manifest.step, ChangeLog(manifest.id)

    def close(self) -> None:
        pass
