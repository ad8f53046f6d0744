"""This process's place among the ranks, and where their rows live."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import cast

import tensorflow as tf

from sparseloom.errors import SparseloomError
from sparseloom.remote import wire
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.connect import close_at_exit, connect
from sparseloom.remote.discovery import Role
from sparseloom.remote.wire import Message
from sparseloom.store import guards
from sparseloom.store.store import Store, backend_of, store_over
from sparseloom.tensornet._impl import mpi
from sparseloom.tensornet._impl.rank_servers import Peers

PATIENCE = 86400.0

_starting = guards.Lock()


class Job:
    def __init__(self) -> None:
        self.seed: int | None = None
        self.patience = PATIENCE
        self.peers: Peers | None = None
        self._joined: Store | None = None
        self._failure: SparseloomError | None = None
        self._by_role = bool(os.environ.get("ps_hosts") or os.environ.get("PS_HOSTS"))  # noqa: SIM112
        if self._by_role:
            _, self.ranks, self.rank = Role.from_environment("worker", "Unset ps_hosts")
            self._joined = connect()
            return
        self.rank, self.ranks = mpi.place()
        if self.ranks > 1:
            with mpi.gathering(self.ranks) as gather:
                self.peers = Peers(self.rank, gather)
            self.peers.services["outcome"] = self._outcome
            self._meeting_place  # noqa: B018 (so that it is the first cluster on every rank)
            close_at_exit(self.peers.close)

    def join(self, shards: str | Sequence[str] | None) -> None:
        """Keep new models on these running shards. With None, on those of the environment or in the ranks."""
        if shards is not None or not self._by_role:
            self._joined = None if shards is None else connect(shards, seed=self.seed)

    @property
    def shares_a_disk(self) -> bool:
        """Whether every shard is known to see this machine's temporary folder."""
        return self._joined is None and (self.peers is None or self.peers.one_machine)

    def new_store(self) -> Store:
        """Running shards hold one store, so there every call returns the same."""
        if self._joined is not None:
            return self._joined
        with tf.init_scope():
            seed = tf.compat.v1.get_seed(1)[0] if self.seed is None else self.seed
        return store_over(ShardedBackend(self.peers.new_cluster(seed), None)) if self.peers else Store(seed)

    @cached_property
    def _meeting_place(self) -> Cluster:
        if self.peers:
            return self.peers.new_cluster(0)
        return cast(ShardedBackend, backend_of(self.new_store())).cluster

    def barrier(self) -> None:
        if self.ranks > 1:
            meeting = {"worker": self.rank, "workers": self.ranks, "patience": self.patience}
            self._meeting_place.call("barrier", {0: Message(meeting)})

    @contextmanager
    def pause(self) -> Iterator[bool]:
        """A block that every rank enters and leaves together. It gives True to the one that should do the work.

        Under `mpirun`, all raise that one's error, so a program that catches it stays in step.
        """
        self.barrier()
        self._failure = None
        try:
            yield self.rank == 0
        except SparseloomError as error:
            self._failure = error
            if self.peers:
                with suppress(SparseloomError):
                    self.barrier()
            raise
        self.barrier()
        if self.peers and self.rank and (failure := self.peers.ask(0, "outcome").header["failure"]):
            raise wire.error_from_reply(failure, "Rank 0: ")

    def _outcome(self, request: Message) -> Message:
        return Message({"failure": self._failure and wire.error_reply(self._failure).header})


def current() -> Job:
    """Return this process's job, which the first thread to ask starts."""
    with _starting:
        return _job()


@cache
def _job() -> Job:
    return Job()
