"""A server's side of read-only shards: checkpoints whose rows are on them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats, Ids
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import InputError, ShardError
from sparseloom.fs.files import Location
from sparseloom.remote import read_only
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster, Hello, Result
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.wire import Message
from sparseloom.store import checkpointing
from sparseloom.store import read_only as snapshot
from sparseloom.store.spec import TableSpec

TIMEOUT = 5.0
"""Seconds of a shard's silence, after which a request fails."""
CHECKUP_SECONDS = 2.0
"""Seconds of a shard's silence, after which /health fails."""


class ReadOnlyShards(Cluster):
    """The shards keep a checkpoint for as long as any `RemoteSnapshot` of it is alive here."""

    def __init__(self, addresses: str | Sequence[str], access: ClientAccess) -> None:
        self._alive: list[tuple[str, weakref.ref[RemoteSnapshot]]] = []
        super().__init__(StaticDiscovery(addresses), access, None, TIMEOUT)

    def _numbers(self, links: list[RpcClient], hellos: list[Hello], cluster: str) -> list[int]:
        for link, hello in zip(links, hellos, strict=True):
            if not hello["member"] or hello["member"][0] != read_only.CLUSTER:
                raise ShardError(f"Shard {link.address} isn't read-only. Start it with --read-only DIR --share N/OF.")
        try:
            return super()._numbers(links, hellos, cluster)
        except ShardError:
            shares = ", ".join("{}/{}".format(*hello["member"][1:]) for hello in hellos)
            raise ShardError(f"The listed shards have the shares {shares}. List one for each share.") from None

    def open(self, manifest: Manifest, path: Location) -> "RemoteSnapshot":
        """Returns when every shard has read its share."""
        replies, opened = self.hold(manifest), RemoteSnapshot(self, manifest, path)
        sizes = {name: sum(reply["sizes"].get(name, 0) for reply in replies) for name in opened.specs}
        checkpointing.check_sizes(manifest, path, sizes)
        self._alive.append((manifest.id, weakref.ref(opened)))
        return opened

    def hold(self, manifest: Manifest) -> list[dict[str, Any]]:
        """Call this often: it renews the lease, and has a shard that was restarted read the checkpoint again."""
        self._alive = [(name, each) for name, each in self._alive if each()]
        keeps = [name for name, _ in self._alive]
        replies = [reply.header for reply in self.broadcast("hold", needs=manifest.id, keeps=keeps)]
        if any(reply["fingerprint"] != manifest.fingerprint for reply in replies):
            raise InputError(f"A shard has other rows for checkpoint {manifest.id}. Give them all the same folder.")
        return replies

    def can_answer(self, manifest: Manifest) -> bool:
        """Ask each shard once, for no rows of the checkpoint, and return whether they all answered."""
        header = {"call": "pull", "checkpoint": manifest.id, "tables": []}
        calls = [
            partial(link.call, Message({**header, "member": [self._id, number, len(self)]}), CHECKUP_SECONDS)
            for number, link in enumerate(self._links)
        ]
        try:
            self._at_once(calls)
        except ShardError:
            return False
        return True


class _Naming:
    """The shards, with one checkpoint's name on every call."""

    def __init__(self, shards: ReadOnlyShards, checkpoint: str) -> None:
        self._shards, self._name = shards, {"checkpoint": checkpoint}

    def __len__(self) -> int:
        return len(self._shards)

    def as_one_change(self, calls: Callable[[], Result]) -> Result:
        """A checkpoint never changes, so nothing need wait."""
        return calls()

    def call(self, call: str, requests: Mapping[int, Message]) -> list[Message]:
        named = {n: Message(request.header | self._name, request.arrays) for n, request in requests.items()}
        return self._shards._until_answered({"call": call}, named, False)


class RemoteSnapshot(ShardedBackend):
    """As `Snapshot`."""

    def __init__(self, shards: ReadOnlyShards, manifest: Manifest, path: Location) -> None:
        super().__init__(cast(Cluster, _Naming(shards, manifest.id)), None)
        self.manifest, self._specs = manifest, snapshot.specs_of(manifest, path)

    @property
    def specs(self) -> Mapping[str, TableSpec]:
        return self._specs

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        """`Store.dense` calls this even for a parameter that exists."""
        return []

    def has(self, name: str, ids: Ids) -> NDArray[np.bool_]:
        replies = self.cluster.call("has", dict.fromkeys(self._shards, Message({"table": name}, [ids])))
        return np.asarray(np.any([reply.arrays[0] for reply in replies], axis=0))
