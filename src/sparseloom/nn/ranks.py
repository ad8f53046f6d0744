"""A store spread over the ranks of a `torch.distributed` job."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sparseloom.arrays import Array
from sparseloom.errors import InputError
from sparseloom.remote.address import Address
from sparseloom.remote.auth import JobSecret
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.connect import close_at_exit
from sparseloom.remote.discovery import StaticDiscovery
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.store.settings import check_float, checked_seed
from sparseloom.store.store import Store, store_over
from sparseloom.store.unique_ids import SparseGradients

_JSON_BYTES = 4096  # Every rank must send as many, and a job's secret fits.
_MAX_CALL_TIMEOUT_SECS = 60


def connect_ranks(seed: int = 0, *, timeout: float = 600.0) -> Store:
    """Start a shard in this rank, and return the store that all ranks' shards make. Every rank calls this.

    As with `DistributedDataParallel`, every rank takes each step, and the update comes from the mean of their
    gradients.

    Args:
        seed: The store's seed, which must be the same on every rank.
        timeout: The seconds that a rank waits for the others, at a step and when it ends.

    Example:
        ```python
        torch.distributed.init_process_group("gloo")  # In a script that torchrun starts.
        store = sl.nn.connect_ranks(seed=0)
        users = sl.nn.Embedding(store.table("user", dim=16))
        ```
    """
    if not dist.is_initialized():
        raise InputError("Call torch.distributed.init_process_group() first, in a script started by torchrun.")
    timeout = check_float("timeout", timeout, least=0.1, below=1e6)
    rank = dist.get_rank()
    num_ranks = dist.get_world_size()
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(num_ranks)
    master = Address(os.environ.get("MASTER_ADDR", "127.0.0.1"), 1)
    host = "127.0.0.1" if one_machine else master.local_host()

    new_secret = asdict(JobSecret.make(tls=not one_machine)) if rank == 0 else None
    secret = JobSecret(**_all_gather_json(new_secret)[0])
    shard = Shard(num_ranks)
    server = Server(shard.answer, Address(host, 0), secret.server)
    discovery = StaticDiscovery(_all_gather_json(str(server.address)))
    cluster = Cluster(discovery, secret.client, checked_seed(seed), min(timeout, _MAX_CALL_TIMEOUT_SECS))

    backend = _RankBackend(cluster, rank=rank, num_ranks=num_ranks, timeout_secs=timeout, shard=shard, server=server)
    store = store_over(backend)
    if store.seed != seed:
        raise InputError("Every rank must give connect_ranks the same seed.")
    close_at_exit(store.close)
    return store


class _RankBackend(ShardedBackend):
    """One rank's client of all the shards. It also owns that rank's shard."""

    def __init__(
        self, cluster: Cluster, *, rank: int, num_ranks: int, timeout_secs: float, shard: Shard, server: Server
    ) -> None:
        super().__init__(cluster, rank)
        self._rank = rank
        self._num_ranks = num_ranks
        self._timeout_secs = timeout_secs
        self._shard = shard
        self._server = server

    def push(self, updates: Sequence[SparseGradients]) -> None:
        """Send this rank's share of the mean gradient, and wait until the shards have applied all ranks'."""
        leaves = []
        for update in updates:
            share = update.unique_ids.zero_padding(update.gradients) / np.float32(self._num_ranks)
            leaves.append((self._rank, SparseGradients(update.unique_ids, share, update.learning_rates)))
        self.push_part(leaves, self._rank, self._num_ranks, self._timeout_secs)

    def close(self) -> None:
        """Leave the job. This rank's shard serves until all ranks are done with it."""
        if self.worker is not None:
            super().close()
            self._shard.finished.wait(self._timeout_secs)
            self._server.stop()


def all_gather(array: Array) -> list[Array]:
    """Return every rank's array, in the order of the ranks. All must give one shape and type."""
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    tensor = torch.from_numpy(array).to(device)
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)
    return [received.numpy(force=True) for received in gathered]


def _all_gather_json(value: Any) -> list[Any]:
    """Return every rank's value. They travel as JSON, since PyTorch's own way with objects is to unpickle them."""
    padded = bytearray(json.dumps(value).encode().ljust(_JSON_BYTES))
    return [json.loads(received.tobytes()) for received in all_gather(np.frombuffer(padded, np.uint8))]
