"""A shard as a process: listen, announce, register, and wait for the end."""

import os
from collections.abc import Callable

from sparseloom.errors import InputError
from sparseloom.remote.access import ServerAccess
from sparseloom.remote.address import Address
from sparseloom.remote.discovery import Role
from sparseloom.remote.etcd import Etcd, Slot
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.store.settings import whole
from sparseloom.store.share import MOST_SHARDS


def serve(
    listen: str | None,
    access: ServerAccess,
    etcd: str | None,
    shards: int | None,
    advertise: str | None,
    say: Callable[[str], None],
) -> None:
    """Returns when the job's workers have all left, if the environment names any, and otherwise only on a signal."""
    workers = None
    if listen is None and {"job_name", "JOB_NAME"} & set(os.environ):
        role = Role.from_environment("ps", "Give --listen")
        listen, workers = role.shards[role.number], role.workers
    address = Address.parse(listen or "127.0.0.1:0")
    if etcd is None and (shards is not None or advertise):
        raise InputError("--shards and --advertise go with --etcd.")
    if etcd and address.is_wildcard and not advertise:
        raise InputError(f"Clients can't find a shard at {address.host}. Give this machine's name with --advertise.")
    slot = Slot(Etcd(etcd), None if shards is None else whole("--shards", shards, 1, MOST_SHARDS)) if etcd else None

    shard = Shard(workers)
    server = Server(shard.answer, address, access)
    try:
        say(f"listening on {server.address}")
        if slot is None:
            shard.finished.wait()
        else:
            public = Address(advertise, server.address.port) if advertise else server.address
            for number in slot.hold(Address.parse(str(public)), shard.finished):
                say(f"holding slot {number} of {slot.shards}")
    finally:
        server.stop()
