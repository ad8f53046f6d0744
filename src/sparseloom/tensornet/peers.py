"""The server in each rank of an `mpirun` job: its shard of every store, and what else ranks ask of each other."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from sparseloom.errors import JobError, ShardError
from sparseloom.remote.access import ClientAccess, JobSecret
from sparseloom.remote.address import Address
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import Listed
from sparseloom.remote.link import Link
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message

_SILENCE = 120.0  # Seconds. Tracing a large model can keep a rank's interpreter busy for a while.


class Peers:
    def __init__(self, rank: int, gather: Callable[[Any], list[Any]]) -> None:
        self.rank, self.services = rank, dict[str, Callable[[Message], Message]](leave=self._on_leave)
        self._shards, self._clusters = dict[int, Shard](), 0
        self._left, self._all_left, self._lock = set[int](), threading.Event(), threading.Lock()
        hosts = gather(machine := socket.gethostname())
        others = [host for host in hosts if host != machine]
        self.one_machine, self._ranks = not others, len(hosts)
        secret = JobSecret(**gather(asdict(JobSecret.make(tls=bool(others))) if rank == 0 else None)[0])
        self._server = Server(self._answer, Address(_own_host(others), 0), secret.server)
        self._addresses, self._access = gather(str(self._server.address)), secret.client
        self._links = [Link(Address.parse(address), self._access) for address in self._addresses]

    def new_cluster(self, seed: int) -> Cluster:
        """Ranks run one program, so each one's nth cluster is the same."""
        self._clusters += 1
        return _Numbered(self._clusters, self._addresses, self._access, seed)

    def ask(self, rank: int, service: str, **header: Any) -> Message:
        return self._links[rank].call(Message({"service": service, **header}), _SILENCE)

    def close(self) -> None:
        """This rank's shards serve until all ranks are done with them. If one dies instead, `mpirun` ends the rest."""
        for rank in range(self._ranks):
            with suppress(ShardError):
                self.ask(rank, "leave", who=self.rank)
        self._all_left.wait()
        self._server.stop()

    def _answer(self, request: Message) -> Message:
        if (service := request.header.get("service")) is not None:
            return self.services[service](request) if service in self.services else Message({"pending": True})
        with self._lock:
            if (number := request.header["cluster"]) not in self._shards:
                self._shards[number] = Shard()
            gone = sorted(self._left)
        reply = self._shards[number].answer(request)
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


class _Numbered(Cluster):
    def __init__(self, number: int, addresses: list[str], access: ClientAccess, seed: int) -> None:
        self._number = number
        super().__init__(Listed(addresses), access, seed, _SILENCE)

    def _ask(self, link: Link, request: Message) -> Message:
        return super()._ask(link, Message({**request.header, "cluster": self._number}, request.arrays))


def _own_host(others: list[str]) -> str:
    """By the route to another machine, since a machine's own name often stands for loopback."""
    try:
        return Address(others[0], 1).own_host() if others else "127.0.0.1"
    except OSError as error:
        raise JobError(
            f"Can't find a route to {others[0]}: {error}. Each machine must know the others' names."
        ) from None
