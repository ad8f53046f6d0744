"""`sparseloom shard` as a process: it listens, announces its address, registers in etcd, and waits for the end."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import InputError
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ServerAccess, check_access
from sparseloom.remote.discovery import Role
from sparseloom.remote.etcd import Etcd, Slot
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.remote.roots import Roots
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.store.settings import MOST_SHARDS, check_int
from sparseloom.store.share import Share


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    """The flags of `sparseloom shard`, with their files read."""

    listen: str | None = None
    access: ServerAccess = field(default_factory=ServerAccess)
    etcd: str | None = None
    shards: int | None = None
    """How many slots a new job in etcd has."""
    advertise: str | None = None
    read_only: str | None = None
    """The folder of checkpoints that a read-only shard holds."""
    share: str | None = None
    roots: Sequence[str] = ()
    metrics: str | None = None
    """The address for Prometheus."""
    metrics_token: str | None = field(default=None, repr=False)


def serve(settings: ShardSettings, announce: Callable[[str], None]) -> None:
    """Run a shard until a signal comes or, if the environment names a job's workers, until they have all left.

    `announce` is given each line of standard output, such as "listening on 127.0.0.1:7001".
    """
    address, num_workers = _address_and_workers(settings.listen)
    _check_flags(settings, address)
    slot = _open_slot(settings)
    check_access(address, settings.access)

    metrics_address = None
    if settings.metrics is not None:
        metrics_address = Address.parse(settings.metrics)
        from sparseloom.remote import metrics  # It needs an extra, which is better missed before rows are loaded.

    shard = _new_shard(settings, num_workers)
    with ExitStack() as stack:
        answer = shard.answer
        metrics_server = None
        if metrics_address is not None:
            instrumented = metrics.InstrumentedShard(shard)
            answer = instrumented.answer
            metrics_access = replace(settings.access, token=settings.metrics_token)
            metrics_server = metrics.MetricsServer(instrumented.registry, metrics_address, metrics_access)
            stack.callback(metrics_server.stop)

        server = Server(answer, address, settings.access)
        stack.callback(server.stop)
        announce(f"listening on {server.address}")
        if metrics_server is not None:
            announce(f"metrics on {metrics_server.address}")

        if slot is None:
            shard.finished.wait()
            return
        advertised = Address(settings.advertise or server.address.host, server.address.port)
        for number in slot.hold(Address.parse(str(advertised)), shard.finished):
            announce(f"holding slot {number} of {slot.num_shards}")


def _address_and_workers(listen: str | None) -> tuple[Address, int | None]:
    """Return where to listen and, if that comes from a job's variables, how many workers the job has."""
    is_in_a_job = "job_name" in os.environ or "JOB_NAME" in os.environ
    if listen is None and is_in_a_job:
        role = Role.from_environment("ps", "Give --listen")
        return Address.parse(role.shards[role.task_index] or "127.0.0.1:0"), role.num_workers
    return Address.parse(listen or "127.0.0.1:0"), None


def _check_flags(settings: ShardSettings, address: Address) -> None:
    is_read_only = settings.read_only is not None
    if settings.etcd is None and (settings.shards is not None or settings.advertise):
        raise InputError("--shards and --advertise go with --etcd.")
    if settings.share is not None and not is_read_only:
        raise InputError("--share goes with --read-only.")
    if settings.etcd and is_read_only:
        raise InputError("--read-only doesn't go with --etcd. Give --share, and list the shards in `serve --shards`.")
    if settings.roots and is_read_only:
        raise InputError("--root doesn't go with --read-only, which reads its own folder alone.")
    if settings.metrics_token and settings.metrics is None:
        raise InputError("--metrics-token-file goes with --metrics.")
    if settings.metrics and settings.access.token and not settings.metrics_token:
        raise InputError(
            "--metrics needs a token of its own, from --metrics-token-file, since the shard's would give Prometheus "
            "every row. Make one with `openssl rand -hex 32`."
        )
    if settings.etcd and address.is_wildcard and not settings.advertise:
        raise InputError(f"Clients can't find a shard at {address.host}. Give this machine's name with --advertise.")


def _open_slot(settings: ShardSettings) -> Slot | None:
    if not settings.etcd:
        return None
    etcd = Etcd(settings.etcd)
    if settings.shards is None:
        return Slot(etcd, None)
    return Slot(etcd, check_int("--shards", settings.shards, 1, MOST_SHARDS))


def _new_shard(settings: ShardSettings, num_workers: int | None) -> Shard | ReadOnlyShard:
    if settings.read_only is not None:
        return ReadOnlyShard(CheckpointDirectory(settings.read_only), _parse_share(settings.share or "0/1"))
    roots = Roots(settings.roots) if settings.roots else Roots.working_folder()
    return Shard(num_workers, roots)


def _parse_share(text: str) -> Share:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not match or not int(match[1]) < int(match[2]) <= MOST_SHARDS:
        raise InputError(f'--share is "{text}". Write N/OF, counting from 0: three shards are 0/3, 1/3 and 2/3.')
    return Share(int(match[1]), int(match[2]))
