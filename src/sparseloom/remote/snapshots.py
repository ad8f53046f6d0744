"""A server's side of read-only shards: checkpoints whose rows are on them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Ids
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import InputError, ShardError
from sparseloom.fs.files import Location
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.membership import ListedShard
from sparseloom.remote.read_only import CLUSTER_ID
from sparseloom.remote.reader import ShardedReader
from sparseloom.remote.wire import Header, Message
from sparseloom.store import checkpointing, read_only
from sparseloom.store.spec import TableSpec

Result = TypeVar("Result")

TIMEOUT = 5.0
"""Seconds of a shard's silence, after which a request fails."""
CHECKUP_SECONDS = 2.0
"""Seconds of a shard's silence, after which /health fails."""


class ReadOnlyShards(Cluster):
    """A cluster of read-only shards. They keep a checkpoint for as long as any `RemoteSnapshot` of it is alive here."""

    def __init__(self, addresses: str | Sequence[str], access: ClientAccess) -> None:
        self._snapshots: list[tuple[str, weakref.ref[RemoteSnapshot]]] = []  # Each with its checkpoint's id.
        super().__init__(StaticDiscovery(addresses), access, seed=None, timeout=TIMEOUT)

    def number_shards(self, shards: Sequence[ListedShard], cluster_id: str) -> list[int]:
        shares = []
        for shard in shards:
            member = shard.member
            if member is None or member.cluster_id != CLUSTER_ID:
                raise ShardError(
                    f"Shard {shard.client.address} isn't read-only. Start it with --read-only DIR --share N/OF."
                )
            shares.append(f"{member.number}/{member.num_shards}")
        try:
            return super().number_shards(shards, cluster_id)
        except ShardError:
            raise ShardError(
                f"The listed shards have the shares {', '.join(shares)}. List one for each share."
            ) from None

    def open(self, manifest: Manifest, path: Location) -> "RemoteSnapshot":
        """Return a checkpoint's rows, once every shard has read its share of them."""
        replies = self.hold(manifest)
        snapshot = RemoteSnapshot(self, manifest, path)
        sizes = {name: sum(reply["sizes"].get(name, 0) for reply in replies) for name in snapshot.specs}
        checkpointing.check_sizes(manifest, path, sizes)
        self._snapshots.append((manifest.id, weakref.ref(snapshot)))
        return snapshot

    def hold(self, manifest: Manifest) -> list[Header]:
        """Have the shards hold a checkpoint, beside those still in use here, and return their replies.

        Call this often: it renews the lease, and has a shard that was restarted read the checkpoint again.
        """
        self._snapshots = [(checkpoint, snapshot) for checkpoint, snapshot in self._snapshots if snapshot()]
        in_use = [checkpoint for checkpoint, _ in self._snapshots]
        replies = [reply.header for reply in self.broadcast("hold", needs=manifest.id, keeps=in_use)]
        if any(reply["fingerprint"] != manifest.fingerprint for reply in replies):
            raise InputError(f"A shard has other rows for checkpoint {manifest.id}. Give them all the same folder.")
        return replies

    def can_answer(self, manifest: Manifest) -> bool:
        """Ask each shard once, for no rows of the checkpoint, and return whether they all answered."""
        try:
            self.ask_once({"call": "pull", "checkpoint": manifest.id, "tables": []}, CHECKUP_SECONDS)
        except ShardError:
            return False
        return True


class _CheckpointCaller:
    """A `ShardCaller` that names one checkpoint in every call. That never changes, so no thread waits for another."""

    def __init__(self, shards: ReadOnlyShards, checkpoint: str) -> None:
        self._shards = shards
        self._checkpoint = checkpoint

    def __len__(self) -> int:
        return len(self._shards)

    def call(self, call: str, requests: Mapping[int, Message]) -> list[Message]:
        return self._shards.send({"call": call, "checkpoint": self._checkpoint}, requests, may_replace=False)

    def as_one_change(self, calls: Callable[[], Result]) -> Result:
        return calls()


class RemoteSnapshot(ShardedReader):
    """A `RowReader` of one checkpoint on read-only shards. It stands in for a `ServedRows`."""

    def __init__(self, shards: ReadOnlyShards, manifest: Manifest, path: Location) -> None:
        self._shards = _CheckpointCaller(shards, manifest.id)
        super().__init__(self._shards)
        self.manifest = manifest
        self.specs: Mapping[str, TableSpec] = read_only.specs_of(manifest, path)

    def has(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        """Return which of the ids have rows in a table."""
        requests = dict.fromkeys(range(self.num_shards), Message({"table": name}, [ids]))
        replies = self._shards.call("has", requests)
        return np.asarray(np.any([reply.arrays[0] for reply in replies], axis=0))
