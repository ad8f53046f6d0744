"""The backend whose rows are on shards. A step is one pull and one push to each, however many tables there are."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.checkpoint.manifest import Ageing, Manifest
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import ShardError, SparseloomError
from sparseloom.fs.files import Location
from sparseloom.remote import wire
from sparseloom.remote.aggregator import Leaves
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.routing import Route
from sparseloom.remote.shard import SAVED
from sparseloom.remote.wire import Message
from sparseloom.store import checkpointing, guards
from sparseloom.store.backend import Digest, Lineage, Saved
from sparseloom.store.eviction import EvictionThreshold, coldest
from sparseloom.store.lookup import Lookup
from sparseloom.store.share import Share
from sparseloom.store.spec import TableSpec
from sparseloom.store.unique_ids import SparseGradients, UniqueIds


class ShardedBackend:
    """See `Backend`. Arguments are checked here before any shard sees them, so a bad call changes none."""

    def __init__(self, cluster: Cluster, worker: int | None) -> None:
        """`worker` is this process's number in a job whose shards wait for their workers to leave."""
        self.cluster, self.worker, self._shards = cluster, worker, range(len(cluster))
        self.lock = guards.Lock()

    def _state(self) -> dict[str, Any]:
        return self.cluster.call("state", {0: Message({})})[0].header

    @property
    def seed(self) -> int:
        return int(self._state()["seed"])

    @property
    def step(self) -> int:
        return int(self._state()["step"])

    @property
    def lineage(self) -> Lineage:
        first, *others = (reply.header for reply in self.cluster.broadcast("state"))
        agreed = all(each["changes"] == first["changes"] for each in others)
        return Lineage(first["checkpoints"], first["parent"], first["changes"][0] if agreed else None)

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        """Another client may be making a table just now. It counts once every shard has it."""
        first, *others = (reply.header["tables"] for reply in self.cluster.broadcast("state"))
        return {
            name: TableSpec.from_dict(plain) for name, plain in first.items() if all(name in each for each in others)
        }

    def remember(self, folder: str, latest: str | None, parent: str | None) -> None:
        self.cluster.directory.remember(folder)
        self.cluster.broadcast("remember", folder=folder, latest=latest, parent=parent)

    @guards.locked
    def set_clock(self, seed: int, step: int) -> None:
        self.cluster.broadcast("set_clock", seed=seed, step=step)

    @guards.locked
    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        return self.cluster.as_one_change(partial(self._create, specs, values))

    def _create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        tables = {name: spec.to_dict() for name, spec in specs.items()}
        proposal = Message({"tables": tables, "valued": list(values)}, list(values.values()))
        [decided] = self.cluster.call("create", {0: proposal})
        agreed = Message({"tables": tables, "valued": decided.header["valued"]}, decided.arrays)
        self.cluster.call("create", dict.fromkeys(self._shards[1:], agreed))
        return list(decided.header["made"])

    def configure(self, specs: Mapping[str, TableSpec]) -> None:
        tables = {name: spec.to_dict() for name, spec in specs.items()}
        self._write_and_cut_back("configure", [Message({"tables": tables})] * len(self._shards))

    def _route(self, keys: UniqueIds) -> Route:
        if not (isinstance(keys.lookup_cache, Route) and len(keys.lookup_cache.parts) == len(self._shards)):
            keys.lookup_cache = Route(keys, len(self._shards))
        route: Route = keys.lookup_cache
        return route

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        routes = [self._route(keys) for keys in requests]
        results = [keys.new_values() for keys in requests]
        most_bytes = max(sum(4 * route.parts[n].size for route in routes) for n in self._shards)
        rounds = math.ceil(most_bytes / wire.MOST_PULLED_BYTES)
        if rounds <= 1:
            self._pull_round(routes, 0, train, results)
            return results

        routes = [Route(keys, len(self._shards), rounds) for keys in requests]

        def pull_every_round() -> None:
            for number in range(rounds):
                self._pull_round(routes, number, train, results)

        self.cluster.as_one_change(pull_every_round)
        return results

    def _pull_round(self, routes: Sequence[Route], number: int, train: bool, results: Sequence[Floats]) -> None:
        """Fill in the rows of each shard's part of one round."""
        first = number * len(self._shards)
        header = {"tables": [route.parts[0].tables for route in routes], "train": bool(train)}
        # A shard that owns none of the ids isn't asked, but one always is: it knows whether the tables exist.
        asked = [n for n in self._shards if any(len(route.parts[first + n].ids) for route in routes)] or [0]
        messages = {
            n: Message(header, [array for route in routes for array in wire.pack_keys(route.parts[first + n], False)])
            for n in asked
        }
        for n, reply in zip(asked, self.cluster.call("pull", messages), strict=True):
            arrays = iter(reply.arrays)
            for route, values in zip(routes, results, strict=True):
                route.put_back(first + n, wire.take(arrays, np.float32, route.parts[first + n].size), values)

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        return lookup.pool(self.pull([lookup.unique_ids], train)[0])

    def push(self, updates: Sequence[SparseGradients]) -> None:
        self._write_and_cut_back("push", self._push_messages(updates, {}))

    @guards.locked
    def push_part(self, leaves: Leaves, worker: int, workers: int, patience: float) -> None:
        """One worker's part of a step, which may be empty. Returns when all have come and the sum is applied."""
        meeting = {"worker": worker, "workers": workers, "patience": patience}
        header = {"leaves": [leaf for leaf, _ in leaves], **meeting}
        messages = self._push_messages([update for _, update in leaves], header)

        def take_part() -> None:
            replies = self._write("push_part", messages)
            if _overfull(replies):  # Every worker has had the same replies.
                if worker == 0:
                    self._cut_back(replies)
                self.cluster.call("barrier", {0: Message(meeting)})

        self.cluster.as_one_change(take_part)

    def _push_messages(self, updates: Sequence[SparseGradients], extra: Mapping[str, Any]) -> list[Message]:
        """Return each shard's part of the updates."""
        for update in updates:
            update.check()

        def arrays(n: int, update: SparseGradients) -> list[Array]:
            route = self._route(update.unique_ids)
            rates = [] if update.learning_rates is None else [update.learning_rates]
            return [*wire.pack_keys(route.parts[n], True), route.cut(n, update.gradients), *rates]

        header = {
            "tables": [each.unique_ids.tables for each in updates],
            "rated": [each.learning_rates is not None for each in updates],
        }
        return [Message({**header, **extra}, [a for each in updates for a in arrays(n, each)]) for n in self._shards]

    def assign(self, keys: UniqueIds, values: Floats) -> None:
        keys.check_values(values, self.specs)
        route, header = self._route(keys), {"tables": [keys.tables]}
        parts = [[*wire.pack_keys(route.parts[n], True), route.cut(n, values)] for n in self._shards]
        self._write_and_cut_back("assign", [Message(header, arrays) for arrays in parts])

    @guards.locked
    def _write_and_cut_back(self, call: str, messages: list[Message]) -> None:
        self.cluster.as_one_change(lambda: self._cut_back(self._write(call, messages)))

    def _write(self, call: str, messages: list[Message]) -> list[Message]:
        wire.check_size(max(message.size for message in messages))
        return self.cluster.call(call, dict(enumerate(messages)))

    @guards.locked
    def age(self, names: Sequence[str], ageing: Ageing) -> None:
        self.cluster.broadcast("age", tables=list(names), ageing=ageing)

    @guards.locked
    def evict(self, names: Sequence[str], cutoff: EvictionThreshold) -> list[int]:
        return self._evict(names, cutoff)

    def _evict(self, names: Sequence[str], cutoff: EvictionThreshold) -> list[int]:
        replies = self.cluster.broadcast("evict", tables=list(names), cutoff=cutoff)
        return [sum(counts) for counts in zip(*(reply.header["counts"] for reply in replies), strict=True)]

    def _cut_back(self, replies: Sequence[Message]) -> None:
        def census(name: str, prefix: int, digits: int, listing: bool) -> list[Array]:
            answers = self.cluster.broadcast("census", table=name, prefix=prefix, digits=digits, listing=listing)
            return [answer.arrays[0] for answer in answers]

        for name, (size, most) in _overfull(replies).items():
            # The lock is held by the caller, which may be another thread than this.
            self._evict([name], coldest(size, most, partial(census, name)))

    def size(self, name: str) -> int:
        return sum(int(reply.header["rows"]) for reply in self.cluster.broadcast("size", table=name))

    def digest(self, name: str) -> Digest:
        return Digest.total([Digest(*reply.header["digest"]) for reply in self.cluster.broadcast("digest", table=name)])

    def export(self, name: str) -> Rows:
        replies = self.cluster.broadcast("export", table=name)
        spec = self.specs[name]
        return Rows.concatenate(wire.unpack_rows(iter(each.arrays), spec) for each in replies)

    @guards.locked
    def replace(self, name: str, rows: Rows) -> None:
        self.size(name)  # Raises if there is no such table.
        self.specs[name].check(name, rows)
        shares = (Share(n, len(self._shards)).filter(rows) for n in self._shards)
        self._write("replace", [Message({"table": name}, share.arrays) for share in shares])

    def _exactly(self, call: str, **header: Any) -> list[dict[str, Any]]:
        """A call to every shard, during which a replacement would mix two moments in one checkpoint or one store."""
        requests = dict.fromkeys(self._shards, Message(header))
        return [reply.header for reply in self.cluster.call(call, requests, may_replace=False)]

    def check_folder(self, folder: Location) -> None:
        self.cluster.broadcast("check_folder", folder=str(folder.resolve()))

    def save(self, folder: Location, base: str | None) -> Saved:
        replies = self._exactly("save", folder=str(folder.resolve()), base=base)
        return Saved.total([SAVED.validate_python(reply["saved"]) for reply in replies])

    def restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        self.cluster.as_one_change(partial(self._restore, manifest, folder, specs))

    def _restore(self, manifest: Manifest, folder: Location, specs: Mapping[str, TableSpec]) -> None:
        """Every shard reads its rows before any lets go of those that it has."""
        try:
            replies = self._exactly("read_checkpoint", folder=str(folder.resolve()))
            checkpointing.check_sizes(
                manifest, folder, {name: sum(each["sizes"][name] for each in replies) for name in specs}
            )
        except (SparseloomError, MemoryError) as error:
            if not isinstance(error, ShardError):
                self._exactly("finish_restore", commit=False)
            raise
        self._exactly("finish_restore", commit=True)

    def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            with suppress(ShardError):
                self.cluster.broadcast("leave", worker=worker)
        self.cluster.close()


def _overfull(replies: Sequence[Message]) -> dict[str, tuple[int, int]]:
    """The size and `max_rows` of the tables that are beyond it, from the shards' replies to a change."""
    shares = [reply.header["bounded"] for reply in replies]
    sizes = {name: sum(each[name][0] for each in shares if name in each) for name in shares[0]}
    return {name: (sizes[name], most) for name, (_, most) in shares[0].items() if sizes[name] > most}
