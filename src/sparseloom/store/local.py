"""The reader and the backend whose rows are in this process."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.checkpoint.manifest import Ageing, Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs.files import Location
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding import pool_from_table
from sparseloom.kernels.table import gather_update
from sparseloom.kernels.table.hash_index import ABSENT
from sparseloom.store import guards, row_io
from sparseloom.store.backend import Digest, Lineage, Saved
from sparseloom.store.change_log import ChangeLog
from sparseloom.store.checkpointing import check_sizes
from sparseloom.store.dense import first_rows
from sparseloom.store.eviction import EvictionThreshold, coldest
from sparseloom.store.lookup import Lookup
from sparseloom.store.moved_weights import NEW, with_moved_weights
from sparseloom.store.optimizer_step import apply_gradients
from sparseloom.store.share import Share
from sparseloom.store.spec import WAITING, TableSpec, describe, with_waiting
from sparseloom.store.table_memory import TableMemory
from sparseloom.store.unique_ids import SparseGradients, UniqueIds

_NO_FLOATS: Floats = np.zeros(0, np.float32)


class _LookupCache(NamedTuple):
    """What a pull learnt of its ids."""

    generation: object
    row_indices: Ints  # [distinct ids]
    num_absent: Ints
    """At most how many ids had no row, in equally many counts for each table."""
    pulled: Floats
    """The ids' flat array, if it has the initial rows of those that were absent. Else empty."""


class _LocatedRows(NamedTuple):
    """Where a change to some ids goes."""

    table_indices: Ints  # [tables]
    row_indices: Ints  # [distinct ids]
    insertion: guards.KernelCall | None
    """It adds the rows that are missing, and fills in their indices. There is room for them."""


class LocalReader:
    """A `RowReader` over a `TableMemory`. Kernels run without the GIL, so a lock keeps users' threads apart.

    With a `share` of the ids it is one shard's, and callers bring only those ids.
    """

    def __init__(self, table_memory: TableMemory, share: Share, step: int) -> None:
        self.table_memory = table_memory
        self.share = share
        self.step = step
        self.lock = guards.Lock()

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        return self.table_memory.specs

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        with self.lock:
            return [
                self._gather_counts(request) if request.asks_for_counts else self._gather(request, train)
                for request in requests
            ]

    def _gather(self, unique_ids: UniqueIds, train: bool) -> Floats:
        tasks_per_table = unique_ids.tasks_per_table
        num_tasks = len(unique_ids.tables) * tasks_per_table
        arguments = gather_update.GatherArguments(
            tables=self.table_memory.tables,
            table_indices=self.table_memory.table_indices(unique_ids),
            ids=unique_ids.ids,
            id_offsets=unique_ids.id_offsets,
            value_offsets=unique_ids.value_offsets,
            static_dim=unique_ids.static_dim,
            tasks_per_table=tasks_per_table,
            train=bool(train),
            row_indices=memory.empty(len(unique_ids.ids), np.int64),
            num_absent=np.empty(num_tasks, np.int64),
            values=unique_ids.new_values(),
        )
        parallel.parallel_for(gather_update.gather, unique_ids.num_threads, num_tasks, arguments)
        unique_ids.lookup_cache = _LookupCache(
            generation=self.table_memory.generation,
            row_indices=arguments.row_indices,
            num_absent=arguments.num_absent,
            pulled=arguments.values if train else _NO_FLOATS,
        )
        return arguments.values

    def _gather_counts(self, unique_ids: UniqueIds) -> Floats:
        values = unique_ids.new_values()
        gather_update.gather_counts(
            tables=self.table_memory.tables,
            table_indices=self.table_memory.table_indices(unique_ids),
            ids=unique_ids.ids,
            id_offsets=unique_ids.id_offsets,
            value_offsets=unique_ids.value_offsets,
            counts=values.view(np.float64),
        )
        return values

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        with self.lock:
            any_float16 = self.table_memory.float16_scratch_size > 0
            if any_float16 or not lookup.layout.cache_line_aligned:
                return lookup.pool(self._gather(lookup.unique_ids, train))
            return self._pool_from_tables(lookup, train)

    def _pool_from_tables(self, lookup: Lookup, train: bool) -> Floats:
        unique_ids = lookup.unique_ids
        tasks_per_table = unique_ids.tasks_per_table
        num_tasks = len(unique_ids.tables) * tasks_per_table
        search = pool_from_table.RowSearch(
            tables=self.table_memory.tables,
            table_indices=self.table_memory.table_indices(unique_ids),
            ids=unique_ids.ids,
            id_offsets=unique_ids.id_offsets,
            tasks_per_table=tasks_per_table,
            row_indices=memory.empty(len(unique_ids.ids), np.int64),
            num_absent=np.empty(num_tasks, np.int64),
            train=bool(train),
            value_offsets=unique_ids.value_offsets,
            absent_rows=unique_ids.new_values(),
            addresses=memory.empty(len(unique_ids.ids), np.int64),
        )
        parallel.parallel_for(pool_from_table.guess, lookup.num_threads, num_tasks, search)

        pooled = memory.empty(lookup.shape, np.float32)
        parallel.parallel_for(
            pool_from_table.pool,
            lookup.num_threads,
            num_tasks,
            search,
            unique_ids.static_dim,
            lookup.bag_index,
            lookup.weights,
            lookup.one_hot,
            pooled,
        )
        unique_ids.lookup_cache = _LookupCache(
            generation=self.table_memory.generation,
            row_indices=search.row_indices,
            num_absent=search.num_absent,
            pulled=search.absent_rows if train and search.num_absent.any() else _NO_FLOATS,
        )
        return pooled


class LocalBackend(LocalReader):
    """The `Backend` of this process, or with a `share` of one shard, which restores only that share's rows.

    Ctrl-C leaves `push` and `assign` whole or absent. Callers make the other changes under `guards.uninterrupted`.
    """

    def __init__(self, seed: int, share: Share | None = None) -> None:
        super().__init__(TableMemory(seed), share or Share(), step=0)
        self.changes = ChangeLog()
        self._seen: dict[str, str] = {}
        self._parent: str | None = None

    @property
    def seed(self) -> int:
        return self.table_memory.seed

    def set_clock(self, seed: int, step: int) -> None:
        with self.lock:
            self.table_memory.reseed(seed)
            self.step = step

    # A step

    def push(self, updates: Sequence[SparseGradients]) -> None:
        # All that may fail comes first, and changes no row.
        for update in updates:
            update.check()
        with self.lock:
            calls = []
            for update in updates:
                located = self._locate(update.unique_ids, force=False)
                if located.insertion:
                    calls.append(located.insertion)
                calls.append(self._optimizer_step(update, located))
            next_step = self.step + 1

            def apply() -> None:
                for call in calls:
                    call.run()
                self.step = next_step
                self._enforce_max_rows()

            guards.completion(apply)

    def _optimizer_step(self, update: SparseGradients, located: _LocatedRows) -> guards.KernelCall:
        """Prepare one optimizer step on each located row, which also adds to its show and click counts."""
        unique_ids = update.unique_ids
        learning_rates = update.learning_rates
        if learning_rates is None:
            learning_rates = self.table_memory.learning_rates[located.table_indices]

        num_threads = unique_ids.num_threads
        tasks_per_table = unique_ids.tasks_per_table
        arguments = gather_update.UpdateArguments(
            tables=self.table_memory.tables,
            table_indices=located.table_indices,
            row_indices=located.row_indices,
            id_offsets=unique_ids.id_offsets,
            value_offsets=unique_ids.value_offsets,
            static_dim=unique_ids.static_dim,
            tasks_per_table=tasks_per_table,
            counts=unique_ids.counts,
            clicks=unique_ids.clicks,
            gradients=update.gradients if update.terms is None else _NO_FLOATS,
            terms=update.terms,
            learning_rates=learning_rates,
            step=self.step,
            sums=memory.empty((num_threads, update.scratch_floats), np.float32),
            scratch=np.empty((num_threads, self.table_memory.float16_scratch_size), np.float32),
        )
        return guards.KernelCall(apply_gradients, num_threads, len(unique_ids.tables) * tasks_per_table, arguments)

    def assign(self, unique_ids: UniqueIds, values: Floats) -> None:
        unique_ids.check_values(values, self.specs)
        with self.lock:
            located = self._locate(unique_ids, force=True)
            written = False

            def apply() -> None:
                nonlocal written
                if located.insertion:
                    located.insertion.run()
                if not written:  # Once rows are being evicted, their indices no longer hold.
                    gather_update.overwrite(
                        tables=self.table_memory.tables,
                        table_indices=located.table_indices,
                        row_indices=located.row_indices,
                        shows=unique_ids.counts,
                        id_offsets=unique_ids.id_offsets,
                        value_offsets=unique_ids.value_offsets,
                        values=values,
                    )
                    written = True
                self._enforce_max_rows()

            guards.completion(apply)

    def _locate(self, unique_ids: UniqueIds, force: bool) -> _LocatedRows:
        """Take what a pull has learnt of the ids' rows, and make room for the missing ones. No row changes yet.

        With `force`, an id will get a row even if its table is frozen or wouldn't yet admit it.
        """
        if unique_ids.asks_for_counts:
            raise InputError("Counts can only be read.")
        table_indices = self.table_memory.table_indices(unique_ids)
        cache = unique_ids.lookup_cache
        if isinstance(cache, _LookupCache) and cache.generation is self.table_memory.generation:
            row_indices = cache.row_indices
            num_absent = cache.num_absent
            pulled = cache.pulled
            unique_ids.lookup_cache = cache._replace(pulled=_NO_FLOATS)  # A layer may keep its ids for long.
        else:
            row_indices = np.full(len(unique_ids.ids), ABSENT, np.int64)
            num_absent = np.diff(unique_ids.id_offsets)
            pulled = _NO_FLOATS
        if not np.count_nonzero(num_absent):
            return _LocatedRows(table_indices, row_indices, insertion=None)

        self._reserve(table_indices, num_absent.reshape(len(table_indices), -1).sum(axis=1))
        arguments = gather_update.InsertArguments(
            tables=self.table_memory.tables,
            table_indices=table_indices,
            ids=unique_ids.ids,
            id_offsets=unique_ids.id_offsets,
            counts=unique_ids.counts,
            clicks=unique_ids.clicks,
            force=force,
            value_offsets=unique_ids.value_offsets,
            pulled=pulled,
            row_indices=row_indices,
        )
        insertion = guards.KernelCall(
            gather_update.find_or_insert, unique_ids.num_threads, len(table_indices), arguments
        )
        return _LocatedRows(table_indices, row_indices, insertion)

    def _reserve(self, table_indices: Ints, num_new_ids: Ints) -> None:
        """Make room for new ids in some tables, and in those where they may have to wait."""
        self.table_memory.reserve(table_indices, num_new_ids)
        waiting_tables = self.table_memory.tables["waiting_table"][table_indices]
        has_waiting = waiting_tables != ABSENT
        if np.count_nonzero(has_waiting):
            self.table_memory.reserve(waiting_tables[has_waiting], num_new_ids[has_waiting])

    # Tables

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        specs = with_waiting(specs)
        with self.lock:
            for name, spec in specs.items():
                if self.specs.get(name, spec) != spec:
                    raise self._conflict(name, spec)
            new_specs = {name: spec for name, spec in specs.items() if name not in self.specs}
            dense_rows = {
                name: first_rows(name, spec, values.get(name))
                for name, spec in new_specs.items()
                if spec.shape is not None
            }

            for name, spec in new_specs.items():
                self.table_memory.add(name, spec)
                if name in dense_rows:
                    self.table_memory.write(name, self.share.filter(dense_rows[name]))
            return list(new_specs)

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        with self.lock:
            for name, spec in specs.items():
                self._require(name)
                if not spec.same_rows(self.specs[name]):
                    raise self._conflict(name, spec)
            waiting_specs = {name: spec for name, spec in with_waiting(specs).items() if name not in specs}
            self.create(waiting_specs, {})
            for name, spec in specs.items():
                self.table_memory.configure(name, spec)
            self._enforce_max_rows()

    def drop(self, names: Sequence[str]) -> None:
        with self.lock:
            for name in names:
                self._require(name)
            dropped = {*names, *(WAITING + name for name in names)}
            self._keep_tables({name: spec for name, spec in self.specs.items() if name not in dropped}, {})

    def move_weights(self, names: Sequence[str], sources: Ints) -> None:
        with self.lock:
            for name in names:
                self._require(name)
                spec = self.specs[name]
                if spec.shape is not None or not len(sources) or sources.min() < NEW or sources.max() >= spec.dim:
                    raise InputError(f"The {describe(name)} doesn't have the weights that are to be moved.")
            for name in names:  # One at a time, so that only one is in memory twice.
                spec = self.specs[name]
                moved = TableMemory.of(self.seed, {name: replace(spec, dim=len(sources))})
                for rows in self.table_memory.chunks(name, np.arange(self.table_memory.size(name))):
                    moved.write(name, with_moved_weights(rows, spec, sources))
                self._keep_tables({**self.specs, **moved.specs}, {name: moved})

    def _keep_tables(self, specs: Mapping[str, TableSpec], replacements: Mapping[str, TableMemory]) -> None:
        """Go on with only these tables. No row is copied."""
        kept = TableMemory.of(self.seed, specs)
        for name in specs:
            kept.adopt(name, replacements.get(name, self.table_memory))
        self.changes = ChangeLog()
        self.table_memory = kept

    def _require(self, name: str) -> None:
        """Refuse a table that doesn't exist."""
        self.table_memory.index_of(name)

    def _conflict(self, name: str, spec: TableSpec) -> InputError:
        return InputError(f"The {describe(name)} exists with {self.specs[name].differences(spec)}.")

    def size(self, name: str) -> int:
        with self.lock:
            return self.table_memory.size(name)

    def digest(self, name: str) -> Digest:
        with self.lock:
            return self.table_memory.digest(name)

    def ids(self, name: str) -> Ids:
        with self.lock:
            self._require(name)
            return self.table_memory.ids(name)

    def export(self, name: str) -> Rows:
        with self.lock:
            return self.table_memory.read(name)

    def replace(self, name: str, rows: Rows) -> None:
        with self.lock:
            self._require(name)
            replacement = TableMemory.of(self.seed, {name: self.specs[name]})
            replacement.write(name, rows)
            self.changes = ChangeLog()
            self.table_memory.adopt(name, replacement)

            owner = name.removeprefix(WAITING)
            if WAITING + owner in self.specs:  # An id that has a row doesn't wait as well.
                self.table_memory.remove(WAITING + owner, self.table_memory.ids(owner))

    def delete(self, name: str, ids: Ids) -> int:
        with self.lock:
            self._require(name)
            size_before = self.table_memory.size(name)
            self.changes = ChangeLog()  # An increment would list the ids, and keep the base that has their rows.
            self.table_memory.remove(name, ids)
            return size_before - self.table_memory.size(name)

    # Ageing and eviction

    def age(self, names: Sequence[str], ageing: Ageing) -> None:
        with self.lock:
            for name in names:
                self._require(name)
            with self.changes.recording():
                parallel.parallel_map(lambda name: self.table_memory.age(name, ageing), names)
                for name in names:
                    self.changes.ageing[name].append(ageing)
            self.changes.give_up_if_large(self.table_memory.total_rows)

    def evict(self, names: Sequence[str], threshold: EvictionThreshold) -> list[int]:
        with self.lock:
            sizes_before = [self.table_memory.size(name) for name in names]
            with self.changes.recording():
                for name in names:
                    self.changes.add_removed(name, self.table_memory.evict(name, threshold))
                    fading = threshold.fading(self.specs[name].admit_after)
                    if fading:
                        self.changes.add_fading(name, fading)
            self.changes.give_up_if_large(self.table_memory.total_rows)
            return [size - self.table_memory.size(name) for name, size in zip(names, sizes_before, strict=True)]

    def bounded(self) -> dict[str, tuple[int, int]]:
        """Return the size and the limit of each table whose rows have one."""
        with self.lock:
            return {name: (self.table_memory.size(name), limit) for name, limit in self.table_memory.row_limits.items()}

    def rank_histogram(self, name: str, prefix: int, digits: int, listing: bool) -> Array:
        with self.lock:
            return self.table_memory.rank_histogram(name, prefix, digits, listing)

    def _enforce_max_rows(self) -> None:
        # One of several shards can't tell which rows are the whole table's coldest, so it leaves that to a client.
        if not self.table_memory.row_limits or self.share.of > 1:
            return

        def rank_histograms(name: str, prefix: int, digits: int, listing: bool) -> list[Array]:
            return [self.rank_histogram(name, prefix, digits, listing)]

        for name, (size, limit) in self.bounded().items():
            if size > limit:
                self.evict([name], coldest(size, limit, partial(rank_histograms, name)))

    # Checkpoints

    @property
    def lineage(self) -> Lineage:
        return Lineage(seen=self._seen, parent=self._parent, baseline=self.changes.baseline)

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None:
        seen = dict(self._seen)  # A copy, as other threads may be reading it.
        seen.pop(folder, None)
        if latest is not None:
            seen[folder] = latest
        self._seen = seen
        self._parent = parent

    def check_folder(self, folder: Location) -> None:
        """Any folder will do, unlike for a shard."""

    def save(self, folder: Location, base: str | None) -> Saved:
        with self.lock:
            if base not in (None, self.changes.baseline):
                raise CheckpointError("Another client has just saved or restored these rows. Save again.")
            increment = self.changes if base else None
            self.changes = ChangeLog()  # Writing clears the rows' marks, whether or not it succeeds.
            with ThreadPoolExecutor(1) as helper:  # The digests are worked out while the files wait for the disk.
                digesting = helper.submit(lambda: {name: self.table_memory.digest(name) for name in self.specs})
                parts = row_io.write(self.table_memory, self.share, folder, increment)
                digests = digesting.result()
            self.changes = ChangeLog(baseline=folder.name)
            return Saved(parts, digests, ageing=dict(increment.ageing) if increment else {}, step=self.step)

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        restored = row_io.read(manifest, folder, specs, self.share)
        check_sizes(manifest, folder, {name: restored.size(name) for name in specs})
        self.swap_in(restored, manifest)

    def swap_in(self, restored: TableMemory, manifest: Manifest) -> None:
        """Replace all tables with those that `row_io.read` has read from a checkpoint."""
        changes = ChangeLog(baseline=manifest.id)
        with self.lock:
            self.table_memory = restored
            self.step = manifest.step
            self.changes = changes

    def close(self) -> None:
        """There is no connection to let go of."""
