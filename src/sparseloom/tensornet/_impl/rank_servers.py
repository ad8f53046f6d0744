"""The servers in each rank of an `mpirun` job: its shard of each store, and one for what else ranks ask of it."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeAlias

from sparseloom.errors import JobError, ShardError
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message
from sparseloom.tensornet._impl.mpi import AllGather

Handler: TypeAlias = Callable[[Message], Message]

_CALL_TIMEOUT_SECS = 120.0  # Tracing a large model can keep a rank's interpreter busy for a while.


class RankServers:
    """This rank's servers, and its clients of every rank's. All ranks make theirs together."""

    def __init__(self, rank: int, all_gather: AllGather) -> None:
        self.rank = rank
        self.services: dict[str, Handler] = {"leave": self._on_leave, "shard": self._on_shard}
        """What this rank answers, by name. Other modules add to it."""
        self._lock = threading.Lock()
        self._shard_servers: dict[int, Server] = {}
        self._num_clusters = 0
        self._departed_ranks: set[int] = set()
        self._all_departed = threading.Event()

        hostname = socket.gethostname()
        hostnames = all_gather(hostname)
        other_hosts = [name for name in hostnames if name != hostname]
        self.num_ranks = len(hostnames)
        self.on_one_machine = not other_hosts

        new_secret = asdict(JobSecret.make(tls=not self.on_one_machine)) if rank == 0 else None
        self.secret = JobSecret(**all_gather(new_secret)[0])
        self._host = _local_host(other_hosts)
        self._server = self._start_server(self._answer)
        addresses = all_gather(str(self._server.address))
        self._clients = [RpcClient(Address.parse(address), self.secret.client) for address in addresses]

    def new_cluster(self, seed: int) -> Cluster:
        """Return a client of one more shard in each rank. Ranks run one program, so each one's nth is the same."""
        self._num_clusters += 1
        replies = [self.call(rank, "shard", number=self._num_clusters) for rank in range(self.num_ranks)]
        discovery = StaticDiscovery([reply.header["address"] for reply in replies])
        return Cluster(discovery, self.secret.client, seed, _CALL_TIMEOUT_SECS)

    def call(self, rank: int, service: str, **header: Any) -> Message:
        """Ask one of a rank's `services`. The reply says "pending" if that rank doesn't have it yet."""
        return self._clients[rank].call(Message({"service": service, **header}), _CALL_TIMEOUT_SECS)

    def close(self) -> None:
        """Stop serving once all ranks are done. If one dies instead, `mpirun` ends the rest."""
        for rank in range(self.num_ranks):
            with suppress(ShardError):
                self.call(rank, "leave", who=self.rank)
        self._all_departed.wait()
        for server in (*self._shard_servers.values(), self._server):
            server.stop()

    def _start_server(self, handler: Handler) -> Server:
        return Server(handler, Address(self._host, 0), self.secret.server)

    def _answer(self, request: Message) -> Message:
        service = self.services.get(request.header["service"])
        if service is None:
            return Message({"pending": True})
        return service(request)

    def _on_shard(self, request: Message) -> Message:
        """Give the address of this rank's shard of the nth cluster. The first rank to ask starts it."""
        number = request.header["number"]
        with self._lock:
            if number not in self._shard_servers:
                self._shard_servers[number] = self._start_server(partial(self._answer_as_shard, Shard()))
            return Message({"address": str(self._shard_servers[number].address)})

    def _answer_as_shard(self, shard: Shard, request: Message) -> Message:
        """Answer as the shard does, but fail a barrier that waits for a rank that has ended."""
        with self._lock:
            departed = sorted(self._departed_ranks)
        reply = shard.answer(request)
        if departed and request.header["call"] == "barrier" and reply.header.get("pending"):
            raise JobError(
                f"rank {departed[0]} has ended, and the others are waiting for it. Every rank must fit and save."
            )
        return reply

    def _on_leave(self, request: Message) -> Message:
        with self._lock:
            self._departed_ranks.add(request.header["who"])
            if len(self._departed_ranks) == self.num_ranks:
                self._all_departed.set()
        return Message({})


def _local_host(other_hosts: list[str]) -> str:
    """Return the address to listen on, from the route to another machine. A machine's own name often means loopback."""
    if not other_hosts:
        return "127.0.0.1"
    try:
        return Address(other_hosts[0], 1).local_host()
    except OSError as error:
        raise JobError(
            f"Can't find a route to {other_hosts[0]}: {error}. Each machine must know the others' names."
        ) from None
