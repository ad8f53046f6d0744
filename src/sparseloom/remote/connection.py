"""`sl.connect`."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from sparseloom.errors import InputError
from sparseloom.remote import access, etcd
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import Directory, Listed, Role
from sparseloom.store.settings import checked_seed, number
from sparseloom.store.store import Store


def connect(
    shards: str | Sequence[str] | None = None,
    *,
    seed: int | None = None,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    tls_name: str | None = None,
    timeout: float = 30.0,
) -> Store:
    """A `Store` whose rows are on shards, each started with `sparseloom shard`.

    `shards` is "h1:7001,h2:7001" in any order, or "etcd://host:2379/job". Without it, the variables ps_hosts,
    worker_hosts, job_name and task_index are read. Blank shards take `seed` (0 if None); others must have it already.

    `token` and the certificate file `tls_ca` default to SPARSELOOM_TOKEN and SPARSELOOM_TLS_CA. `tls_name` is the name
    that the shards' certificate is for, if not their addresses. A call is tried again, and applied once, until a shard
    has been silent for `timeout` seconds; then it raises `ShardError`.
    """
    worker = None
    if shards is None:
        shards, _, worker = Role.from_environment("worker", "Give the shards' addresses")
    directory: Directory = (
        etcd.Etcd(shards) if isinstance(shards, str) and shards.startswith(etcd.SCHEME) else Listed(shards)
    )
    credentials = access.ClientAccess(access.find_token(token), access.find_authority(tls_ca), tls_name)
    seed = None if seed is None else checked_seed(seed)
    cluster = Cluster(directory, credentials, seed, number("timeout", timeout, least=0.1, below=1e6))
    store = Store._over(ShardedBackend(cluster, worker))
    if seed is not None and store.seed != seed:
        raise InputError(f"These shards have the seed {store.seed}, not {seed}. Leave the seed out to take theirs.")
    if worker is not None:
        close_at_exit(store.close)
    return store


def close_at_exit(close: Callable[[], None]) -> None:
    """Unless the process dies of an exception: then it hasn't left its job, and may be started again."""
    # By the time of atexit, thread pools take no more work. This is the hook that shuts them, last come first served.
    threading._register_atexit(lambda: None if hasattr(sys, "last_value") else close())  # type: ignore[attr-defined]
