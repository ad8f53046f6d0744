"""The backend whose rows are on shards. A step is one pull and one push to each, however many tables there are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.checkpoint.manifest import Ageing, Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import ShardError, SparseloomError
from sparseloom.fs.files import Location
from sparseloom.remote import wire
from sparseloom.remote.aggregator import Leaves
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.reader import ShardedReader
from sparseloom.remote.routing import Route, route_of
from sparseloom.remote.spec_log import SpecCache
from sparseloom.remote.wire import Header, Message
from sparseloom.store import checkpointing, guards
from sparseloom.store.backend import Digest, Lineage, Saved
from sparseloom.store.eviction import EvictionThreshold, coldest
from sparseloom.store.share import Share, owners
from sparseloom.store.spec import TableSpec
from sparseloom.store.unique_ids import SparseGradients, UniqueIds


class ShardedBackend(ShardedReader):
    """A `Backend` over a cluster of shards. That protocol says what each method does.

    Arguments are checked here before any shard sees them, so a bad call changes none.
    """

    def __init__(self, cluster: Cluster, worker: int | None = None) -> None:
        """Use a cluster. `worker` is this process's number in a job whose shards wait for their workers to leave."""
        super().__init__(cluster)
        self.cluster = cluster
        self.worker = worker
        self.lock = guards.Lock()
        self._specs = SpecCache(self.num_shards)

    # The store as a whole

    @property
    def seed(self) -> int:
        return int(self._first_shards_clock()["seed"])

    @property
    def step(self) -> int:
        return int(self._first_shards_clock()["step"])

    def _first_shards_clock(self) -> Header:
        [reply] = self.cluster.call("clock", {0: Message({})})
        return reply.header

    @property
    def lineage(self) -> Lineage:
        first, *others = (reply.header for reply in self.cluster.broadcast("state"))
        baseline, _ = first["changes"]
        if any(state["changes"] != first["changes"] for state in others):
            baseline = None
        return Lineage(first["checkpoints"], first["parent"], baseline)

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None:
        self.cluster.discovery.remember(folder)
        self.cluster.broadcast("remember", folder=folder, latest=latest, parent=parent)

    @guards.locked
    def set_clock(self, seed: int, step: int) -> None:
        self.cluster.broadcast("set_clock", seed=seed, step=step)

    def close(self) -> None:
        worker = self.worker
        self.worker = None
        if worker is not None:
            with suppress(ShardError):
                self.cluster.broadcast("leave", worker=worker)
        self.cluster.close()

    # Tables

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        """The tables that every shard has. Another client may be making a further one just now."""
        requests = [Message({"known": known}) for known in self._specs.known()]
        replies = self.cluster.call("specs", dict(enumerate(requests)))
        return self._specs.update([reply.header for reply in replies])

    @guards.locked
    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        return self.cluster.as_one_change(partial(self._create, specs, values))

    def _create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        """Let shard 0 decide whose first values a dense parameter gets, and pass those to the other shards."""
        tables = wire.pack_specs(specs)
        proposal = Message({"tables": tables, "valued": list(values)}, list(values.values()))
        [decision] = self.cluster.call("create", {0: proposal})
        agreed = Message({"tables": tables, "valued": decision.header["valued"]}, decision.arrays)
        self.cluster.call("create", dict.fromkeys(range(1, self.num_shards), agreed))
        return list(decision.header["made"])

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        request = Message({"tables": wire.pack_specs(specs)})
        self._write_within_max_rows("configure", [request] * self.num_shards)

    @guards.locked
    def drop(self, names: Sequence[str]) -> None:
        self.cluster.broadcast("drop", tables=list(names))

    @guards.locked
    def move_weights(self, names: Sequence[str], sources: Ints) -> None:
        self.cluster.broadcast("move_weights", tables=list(names), sources=sources.tolist())

    def size(self, name: str) -> int:
        replies = self.cluster.broadcast("size", table=name)
        return sum(int(reply.header["rows"]) for reply in replies)

    def digest(self, name: str) -> Digest:
        replies = self.cluster.broadcast("digest", table=name)
        return Digest.total([Digest(*reply.header["digest"]) for reply in replies])

    def ids(self, name: str) -> Ids:
        replies = self.cluster.broadcast("ids", table=name)
        return np.concatenate([reply.arrays[0] for reply in replies], dtype=np.uint64)

    def export(self, name: str) -> Rows:
        replies = self.cluster.broadcast("export", table=name)
        spec = self.specs[name]
        return Rows.concatenate(wire.unpack_rows(iter(reply.arrays), spec) for reply in replies)

    @guards.locked
    def replace(self, name: str, rows: Rows) -> None:
        self.size(name)  # Raises if there is no such table.
        self.specs[name].check(name, rows)
        requests = []
        for shard in range(self.num_shards):
            owned = Share(shard, self.num_shards).filter(rows)
            requests.append(Message({"table": name}, owned.arrays))
        self._write("replace", requests)

    @guards.locked
    def delete(self, name: str, ids: Ids) -> int:
        self.size(name)  # Raises if there is no such table.
        shard_numbers = owners(ids, self.num_shards)
        requests = [Message({"table": name}, [ids[shard_numbers == shard]]) for shard in range(self.num_shards)]
        return sum(reply.header["count"] for reply in self._write("delete", requests))

    # Updates

    def push(self, updates: Sequence[SparseGradients]) -> None:
        self._write_within_max_rows("push", self._push_requests(updates, {}))

    @guards.locked
    def push_part(self, leaves: Leaves, worker: int, num_workers: int, timeout_secs: float) -> None:
        """Send one worker's part of a step, and return when every worker's has come and their sum is applied.

        Args:
            leaves: This worker's gradients, of which there may be none.
            worker: This worker's number, from 0.
            num_workers: How many take part in the step.
            timeout_secs: How long to wait for the others, after which the step is dropped.
        """
        header = {
            "leaves": [number for number, _ in leaves],
            "worker": worker,
            "workers": num_workers,
            "patience": timeout_secs,
        }
        requests = self._push_requests([update for _, update in leaves], header)

        def take_part() -> None:
            self.hold_to_max_rows(self._write("push_part", requests), worker, num_workers, timeout_secs)

        self.cluster.as_one_change(take_part)

    def hold_to_max_rows(self, replies: Sequence[Message], worker: int, num_workers: int, timeout_secs: float) -> bool:
        """After a step that workers share, cut back the tables that are overfull. Return whether there were any."""
        overfull = _overfull_tables(replies)
        if overfull:  # Every worker has had the same replies, so all come to the barrier.
            if worker == 0:
                self._enforce_max_rows(overfull)
            self.cluster.barrier(worker, num_workers, timeout_secs)
        return bool(overfull)

    def _push_requests(self, updates: Sequence[SparseGradients], extra_header: Header) -> list[Message]:
        """Check the updates, and return each shard's part of them."""
        for update in updates:
            update.check()
        header = {
            "tables": [update.unique_ids.tables for update in updates],
            "rated": [update.learning_rates is not None for update in updates],
            **extra_header,
        }
        arrays_by_shard: list[list[Array]] = [[] for _ in range(self.num_shards)]
        for update in updates:
            route = route_of(update.unique_ids, self.num_shards)
            gradients = route.divide_gradients(update)
            for shard, arrays in enumerate(arrays_by_shard):
                arrays += _ids_and_values(route, shard, gradients)
                if update.learning_rates is not None:
                    arrays.append(update.learning_rates)
        return [Message(header, arrays) for arrays in arrays_by_shard]

    def assign(self, unique_ids: UniqueIds, values: Floats) -> None:
        unique_ids.check_values(values, self.specs)
        route = route_of(unique_ids, self.num_shards)
        divided = route.divide(values)
        header = {"tables": [unique_ids.tables]}
        requests = [Message(header, _ids_and_values(route, shard, divided)) for shard in range(self.num_shards)]
        self._write_within_max_rows("assign", requests)

    @guards.locked
    def _write_within_max_rows(self, call: str, requests: list[Message]) -> None:
        def write() -> None:
            replies = self._write(call, requests)
            self._enforce_max_rows(_overfull_tables(replies))

        self.cluster.as_one_change(write)

    def _write(self, call: str, requests: list[Message]) -> list[Message]:
        """Send every shard its request, or none of them if any is too large."""
        wire.check_size(max(request.size for request in requests))
        return self.cluster.call(call, dict(enumerate(requests)))

    # Ageing and eviction

    @guards.locked
    def age(self, names: Sequence[str], ageing: Ageing) -> None:
        self.cluster.broadcast("age", tables=list(names), ageing=ageing)

    @guards.locked
    def evict(self, names: Sequence[str], threshold: EvictionThreshold) -> list[int]:
        return self._evict(names, threshold)

    def _evict(self, names: Sequence[str], threshold: EvictionThreshold) -> list[int]:
        replies = self.cluster.broadcast("evict", tables=list(names), cutoff=threshold)
        counts_by_shard = [reply.header["counts"] for reply in replies]
        return [sum(counts) for counts in zip(*counts_by_shard, strict=True)]

    def _enforce_max_rows(self, overfull: Sequence["_OverfullTable"]) -> None:
        """Evict each table's coldest rows, chosen over all shards so that their number makes no difference."""
        for table in overfull:
            threshold = coldest(table.rows, table.max_rows, partial(self._rank_histograms, table.name))
            # Not `evict`: the lock is held by the caller, which may be another thread than this.
            self._evict([table.name], threshold)

    def _rank_histograms(self, name: str, prefix: int, digits: int, listing: bool) -> list[Array]:
        replies = self.cluster.broadcast("census", table=name, prefix=prefix, digits=digits, listing=listing)
        return [reply.arrays[0] for reply in replies]

    # Checkpoints

    def check_folder(self, folder: Location) -> None:
        self.cluster.broadcast("check_folder", folder=str(folder.resolve()))

    def save(self, folder: Location, base: str | None) -> Saved:
        replies = self._broadcast_to_same_shards("save", folder=str(folder.resolve()), base=base)
        return Saved.total([wire.SAVED.validate_python(reply["saved"]) for reply in replies])

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        self.cluster.as_one_change(partial(self._restore, manifest, folder, specs))

    def _restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        """Restore in two phases: every shard reads its rows before any lets go of those that it has."""
        try:
            replies = self._broadcast_to_same_shards("read_checkpoint", folder=str(folder.resolve()))
            sizes = {name: sum(reply["sizes"][name] for reply in replies) for name in specs}
            checkpointing.check_sizes(manifest, folder, sizes)
        except ShardError:
            raise
        except (SparseloomError, MemoryError):
            self._broadcast_to_same_shards("finish_restore", commit=False)
            raise
        self._broadcast_to_same_shards("finish_restore", commit=True)

    def _broadcast_to_same_shards(self, call: str, **header: Any) -> list[Header]:
        """Broadcast a call during which a replacement would mix two moments in one checkpoint or one store."""
        requests = dict.fromkeys(range(self.num_shards), Message(header))
        return [reply.header for reply in self.cluster.call(call, requests, may_replace=False)]


def _ids_and_values(route: Route, shard: int, divided: Floats) -> list[Array]:
    """Return the arrays that carry a shard's ids, with their counts and their values."""
    return [*route.id_arrays(shard, with_counts=True), route.part_of(divided, shard)]


class _OverfullTable(NamedTuple):
    name: str
    rows: int
    max_rows: int


def _overfull_tables(replies: Sequence[Message]) -> list[_OverfullTable]:
    """Return the tables that are beyond their `max_rows`, going by the shards' replies to a change."""
    bounded_by_shard = [reply.header["bounded"] for reply in replies]  # Each has (rows, max_rows) by table.
    overfull = []
    for name, (_, max_rows) in bounded_by_shard[0].items():
        rows = sum(bounded[name][0] for bounded in bounded_by_shard if name in bounded)
        if rows > max_rows:
            overfull.append(_OverfullTable(name, rows, max_rows))
    return overfull
