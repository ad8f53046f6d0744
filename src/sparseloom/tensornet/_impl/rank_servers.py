"""The servers in each rank of an `mpirun` job: its shard of each store, and one for what else ranks ask of it."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from sparseloom.errors import JobError, ShardError
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message

_SILENCE = 120.0  # Seconds. Tracing a large model can keep a rank's interpreter busy for a while.


class Peers:
    def __init__(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        self.rank = rank
        self.services = dict[str, Callable[[Message], Message]](leave=self._on_leave, shard=self._on_shard)
        self._shards, self._clusters = dict[int, Server](), 0
        self._left, self._all_left, self._lock = set[int](), threading.Event(), threading.Lock()
        hosts = gather(machine := socket.gethostname())
        others = [host for host in hosts if host != machine]
        self.one_machine, self._ranks = not others, len(hosts)
        secret = JobSecret(**gather(asdict(JobSecret.make(tls=bool(others))) if rank == 0 else None)[0])
        self._serve = partial(Server, listen=Address(_own_host(others), 0), access=secret.server)
        self._server, self._access = self._serve(self._answer), secret.client
        self._links = [RpcClient(Address.parse(address), self._access) for address in gather(str(self._server.address))]

    def new_cluster(self, seed: int) -> Cluster:
        """Ranks run one program, so each one's nth cluster is the same."""
        self._clusters += 1
        replies = [self.ask(rank, "shard", number=self._clusters) for rank in range(self._ranks)]
        return Cluster(StaticDiscovery([reply.header["address"] for reply in replies]), self._access, seed, _SILENCE)

    def ask(self, rank: int, service: str, **header: Any) -> Message:
        return self._links[rank].call(Message({"service": service, **header}), _SILENCE)

    def close(self) -> None:
        """This rank's shards serve until all ranks are done with them. If one dies instead, `mpirun` ends the rest."""
        for rank in range(self._ranks):
            with suppress(ShardError):
                self.ask(rank, "leave", who=self.rank)
        self._all_left.wait()
        for server in (*self._shards.values(), self._server):
            server.stop()

    def _answer(self, request: Message) -> Message:
        service = self.services.get(request.header["service"])
        return service(request) if service else Message({"pending": True})

    def _on_shard(self, request: Message) -> Message:
        """Started by whichever rank first needs it."""
        with self._lock:
            if (number := request.header["number"]) not in self._shards:
                self._shards[number] = self._serve(partial(self._answer_as, Shard()))
            return Message({"address": str(self._shards[number].address)})

    def _answer_as(self, shard: Shard, request: Message) -> Message:
        with self._lock:
            gone = sorted(self._left)
        reply = shard.answer(request)
        if gone and request.header["call"] == "barrier" and reply.header.get("pending"):
            raise JobError(
                f"rank {gone[0]} has ended, and the others are waiting for it. Every rank must fit and save."
            )
        return reply

    def _on_leave(self, request: Message) -> Message:
        with self._lock:
            self._left.add(request.header["who"])
            if len(self._left) == self._ranks:
                self._all_left.set()
        return Message({})


def _own_host(others: list[str]) -> str:
    """By the route to another machine, since a machine's own name often stands for loopback."""
    try:
        return Address(others[0], 1).local_host() if others else "127.0.0.1"
    except OSError as error:
        raise JobError(
            f"Can't find a route to {others[0]}: {error}. Each machine must know the others' names."
        ) from None
