"""One process of a job. It reports to the driver, and ends as soon as the driver is gone or says so."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from sparseloom.engines import startup
from sparseloom.engines.base import LaunchSpec
from sparseloom.errors import JobError, ShardError, SparseloomError
from sparseloom.kernels import parallel
from sparseloom.remote import wire
from sparseloom.remote.address import Address
from sparseloom.remote.roots import Roots
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message

_SECONDS_A_BEAT = 0.25


class CoordinatorClient:
    """To the driver's `Control`. A call isn't tried again: if one fails, the job recovers as from a lost process."""

    def __init__(self, ticket: LaunchSpec) -> None:
        self._ticket, self._link = ticket, RpcClient(Address.parse(ticket.control), ticket.secret.client)

    def call(self, call: str, **header: Any) -> dict[str, Any]:
        request = Message({"call": call, "name": self._ticket.name, **header})
        while (reply := self._link.call(request, self._ticket.timeout).header).get("pending"):
            request = Message({**request.header, "again": True})
        return reply


def run(ticket: LaunchSpec) -> None:
    line = CoordinatorClient(ticket)
    try:
        address = None
        if ticket.role == "shard":
            os.environ["OMP_NUM_THREADS"] = str(ticket.threads or 1)  # Flight's threads have no limit of their own.
            host = Address.parse(ticket.control).local_host()
            server = Server(Shard(roots=Roots(ticket.roots)).answer, Address(host, 0), ticket.secret.server)
            address = str(server.address)
        line.call("enter", address=address)
        heart = threading.Thread(target=_beat, args=(line,), daemon=True)
        heart.start()
        if ticket.role == "worker":
            from sparseloom.engines.worker import work  # Only now, as PyTorch is slow to load and shards need none.

            with parallel.limit(ticket.threads):
                work(ticket, line)
        heart.join()
    except Exception as error:
        known = error if isinstance(error, SparseloomError | MemoryError) else JobError(traceback.format_exc())
        with suppress(ShardError):
            line.call("failed", **wire.error_reply(known).header)


def _beat(line: CoordinatorClient) -> None:
    with suppress(ShardError):
        while not line.call("beat")["stop"]:
            time.sleep(_SECONDS_A_BEAT)
    os._exit(0)  # The main thread may be anywhere, and there is nothing here to save.


def _main() -> None:
    """As a subprocess, whose first line of input has its ticket and its parent's import path."""
    if sys.platform == "linux":  # PR_SET_PDEATHSIG, which unlike the pipe also ends a process that is stopped.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):  # The driver gets these too, and needs its processes to save.
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # Standard output is for results.
    startup.speed_up_imports()
    first = sys.stdin.buffer.readline()
    if not first:
        return
    ticket, sys.path[:] = json.loads(first)

    def follow_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    run(LaunchSpec.decode(ticket))
    os._exit(1)


if __name__ == "__main__":
    _main()
