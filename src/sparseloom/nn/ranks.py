"""A store spread over the ranks of a `torch.distributed` job."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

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


def connect_ranks(seed: int = 0, *, timeout: float = 600.0) -> Store:
    """Start a shard in this rank, and return the store that all ranks' shards make. Every rank calls this.

    As with `DistributedDataParallel`, every rank takes each step, and the update comes from the mean of their
    gradients. A rank waits up to `timeout` seconds for the others, at a step and when it ends.
    """
    if not dist.is_initialized():
        raise InputError("Call torch.distributed.init_process_group() first, in a script started by torchrun.")
    rank, ranks, timeout = dist.get_rank(), dist.get_world_size(), check_float("timeout", timeout, least=0.1, below=1e6)
    one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    master = Address(os.environ.get("MASTER_ADDR", "127.0.0.1"), 1)
    host = "127.0.0.1" if one_machine else master.local_host()

    secret = JobSecret(**_gather(asdict(JobSecret.make(tls=not one_machine)) if rank == 0 else None)[0])
    shard = Shard(ranks)
    server = Server(shard.answer, Address(host, 0), secret.server)
    addresses = StaticDiscovery(_gather(str(server.address)))
    cluster = Cluster(addresses, secret.client, checked_seed(seed), min(timeout, 60))
    store = store_over(_Ranks(cluster, rank, ranks, timeout, shard, server))
    if store.seed != seed:
        raise InputError("Every rank must give connect_ranks the same seed.")
    close_at_exit(store.close)
    return store


class _Ranks(ShardedBackend):
    def __init__(self, cluster: Cluster, rank: int, ranks: int, patience: float, shard: Shard, server: Server) -> None:
        super().__init__(cluster, rank)
        self._rank, self._ranks, self._patience, self._shard, self._server = rank, ranks, patience, shard, server

    def push(self, updates: Sequence[SparseGradients]) -> None:
        ranks = np.float32(self._ranks)
        means = [
            SparseGradients(each.unique_ids, each.unique_ids.zero_padding(each.gradients) / ranks, each.learning_rates)
            for each in updates
        ]
        leaves = [(self._rank, mean) for mean in means]
        self.push_part(leaves, self._rank, self._ranks, self._patience)

    def close(self) -> None:
        """This rank's shard serves until all ranks are done with it."""
        if self.worker is not None:
            super().close()
            self._shard.finished.wait(self._patience)
            self._server.stop()


def _gather(value: Any) -> list[Any]:
    """Every rank's value. As JSON in tensors, since PyTorch's own way with objects is to unpickle them."""
    device = "cuda" if dist.get_backend() == "nccl" else "cpu"
    mine = torch.frombuffer(bytearray(json.dumps(value).encode().ljust(4096)), dtype=torch.uint8).to(device)
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return [json.loads(each.cpu().numpy().tobytes()) for each in everyones]
