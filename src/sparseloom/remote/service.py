"""A shard as a process: listen, announce, register, and wait for the end."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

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
from sparseloom.store.settings import check_int
from sparseloom.store.share import MOST_SHARDS, Share


def serve(
    listen: str | None,
    access: ServerAccess,
    etcd: str | None,
    shards: int | None,
    advertise: str | None,
    say: Callable[[str], None],
    *,
    read_only: str | None = None,
    share: str | None = None,
    roots: Sequence[str] = (),
    metrics: str | None = None,
    metrics_token: str | None = None,
) -> None:
    """Returns when the job's workers have all left, if the environment names any, and otherwise only on a signal."""
    workers = None
    if listen is None and {"job_name", "JOB_NAME"} & set(os.environ):
        role = Role.from_environment("ps", "Give --listen")
        listen, workers = role.shards[role.number], role.workers
    address = Address.parse(listen or "127.0.0.1:0")
    if etcd is None and (shards is not None or advertise):
        raise InputError("--shards and --advertise go with --etcd.")
    if share is not None and read_only is None:
        raise InputError("--share goes with --read-only.")
    if etcd and read_only is not None:
        raise InputError("--read-only doesn't go with --etcd. Give --share, and list the shards in `serve --shards`.")
    if roots and read_only is not None:
        raise InputError("--root doesn't go with --read-only, which reads its own folder alone.")
    if metrics_token and metrics is None:
        raise InputError("--metrics-token-file goes with --metrics.")
    if metrics and access.token and not metrics_token:
        raise InputError(
            "--metrics needs a token of its own, from --metrics-token-file, since the shard's would give Prometheus "
            "every row. Make one with `openssl rand -hex 32`."
        )
    if etcd and address.is_wildcard and not advertise:
        raise InputError(f"Clients can't find a shard at {address.host}. Give this machine's name with --advertise.")
    slot = Slot(Etcd(etcd), None if shards is None else check_int("--shards", shards, 1, MOST_SHARDS)) if etcd else None

    check_access(address, access)
    scraped = None if metrics is None else Address.parse(metrics)
    if scraped:
        from sparseloom.remote.metrics import InstrumentedShard, MetricsServer

    shard: Shard | ReadOnlyShard
    if read_only is None:
        shard = Shard(workers, Roots(roots) if roots else Roots.working_folder())
    else:
        shard = ReadOnlyShard(CheckpointDirectory(read_only), _share(share or "0/1"))
    with ExitStack() as stack:
        answer = shard.answer
        if scraped:
            measured = InstrumentedShard(shard)
            answer = measured.answer
            exposed = MetricsServer(measured.registry, scraped, replace(access, token=metrics_token))
            stack.callback(exposed.stop)
        server = Server(answer, address, access)
        stack.callback(server.stop)
        say(f"listening on {server.address}")
        if scraped:
            say(f"metrics on {exposed.address}")
        if slot is None:
            shard.finished.wait()
        else:
            public = Address(advertise, server.address.port) if advertise else server.address
            for number in slot.hold(Address.parse(str(public)), shard.finished):
                say(f"holding slot {number} of {slot.shards}")


def _share(text: str) -> Share:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not match or not int(match[1]) < int(match[2]) <= MOST_SHARDS:
        raise InputError(f'--share is "{text}". Write N/OF, counting from 0: three shards are 0/3, 1/3 and 2/3.')
    return Share(int(match[1]), int(match[2]))
