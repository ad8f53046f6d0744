"""`sl.connect`."""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from sparseloom.errors import InputError
from sparseloom.remote import auth, etcd
from sparseloom.remote.backend import ShardedBackend
from sparseloom.remote.cluster import Cluster
from sparseloom.remote.discovery import Discovery, Role, StaticDiscovery
from sparseloom.store.settings import check_float, checked_seed
from sparseloom.store.store import Store, store_over


def connect(
    shards: str | Sequence[str] | None = None,
    *,
    seed: int | None = None,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    tls_name: str | None = None,
    insecure: bool = False,
    timeout: float = 30.0,
    accept_older_rows: bool = False,
) -> Store:
    """A `Store` whose rows are on shards, each started with `sparseloom shard`.

    `shards` is "h1:7001,h2:7001" in any order, or "etcd://host:2379/job". Without it, the variables ps_hosts,
    worker_hosts, job_name and task_index are read. Blank shards take `seed` (0 if None); others must have it already.

    `token` and the certificate file `tls_ca` default to SPARSELOOM_TOKEN and SPARSELOOM_TLS_CA. `tls_name` is the name
    that the shards' certificate is for, if not their addresses. A token leaves this machine only over TLS, unless
    `insecure` or SPARSELOOM_INSECURE=1 says that the network protects it.

    A call is tried again, and applied once, until a shard has been silent for `timeout` seconds; then it raises
    `ShardError`. So does every call to a restarted shard that has lost updates, until `restore` has taken all shards
    back alike, unless `accept_older_rows` is set.
    """
    worker = None
    if shards is None:
        shards, _, worker = Role.from_environment("worker", "Give the shards' addresses")
    directory: Discovery = (
        etcd.Etcd(shards) if isinstance(shards, str) and shards.startswith(etcd.SCHEME) else StaticDiscovery(shards)
    )
    credentials = auth.ClientAccess(
        token=auth.find_token(token),
        ca_certificate=auth.find_ca_certificate(tls_ca),
        tls_name=tls_name,
        insecure=insecure or os.environ.get(auth.INSECURE_VARIABLE) == "1",
    )
    seed = None if seed is None else checked_seed(seed)
    timeout = check_float("timeout", timeout, least=0.1, below=1e6)
    cluster = Cluster(directory, credentials, seed, timeout, accept_older_rows=accept_older_rows)
    store = store_over(ShardedBackend(cluster, worker))
    if seed is not None and store.seed != seed:
        raise InputError(f"These shards have the seed {store.seed}, not {seed}. Leave the seed out to take theirs.")
    if worker is not None:
        close_at_exit(store.close)
    return store


def close_at_exit(close: Callable[[], None]) -> None:
    """Call `close` when this process ends, but not when a child that was forked from it does.

    A process that dies of an exception hasn't left its job, and may be started again, so then it isn't called either.
    """
    owner = os.getpid()

    def at_exit() -> None:
        if os.getpid() == owner and not hasattr(sys, "last_value"):
            close()

    # By the time of atexit, thread pools take no more work. This is the hook that shuts them, last come first served.
    threading._register_atexit(at_exit)  # type: ignore[attr-defined]
