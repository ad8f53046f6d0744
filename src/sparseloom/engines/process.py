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

from sparseloom.engines import startup
from sparseloom.engines.base import LaunchSpec
from sparseloom.engines.coordinator import CoordinatorClient
from sparseloom.errors import JobError, ShardError, SparseloomError
from sparseloom.kernels import parallel
from sparseloom.remote import wire
from sparseloom.remote.address import Address
from sparseloom.remote.roots import Roots
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard

_HEARTBEAT_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def run(spec: LaunchSpec) -> None:
    """Be a job's shard or worker. This returns only after a failure, which it first reports to the driver."""
    coordinator = CoordinatorClient(spec)
    try:
        if spec.role == "shard":
            _run_shard(spec, coordinator)
        else:
            _run_worker(spec, coordinator)
    except (SparseloomError, MemoryError) as error:
        _report_failure(coordinator, error)
    except Exception:
        _report_failure(coordinator, JobError(traceback.format_exc()))


def _run_shard(spec: LaunchSpec, coordinator: CoordinatorClient) -> None:
    os.environ["OMP_NUM_THREADS"] = str(spec.threads or 1)  # Flight's threads have no limit of their own.
    shard = Shard(roots=Roots(spec.roots))
    host = Address.parse(spec.coordinator).local_host()
    server = Server(shard.answer, Address(host, 0), spec.secret.server)
    heartbeats = _register(coordinator, address=str(server.address))
    heartbeats.join()


def _run_worker(spec: LaunchSpec, coordinator: CoordinatorClient) -> None:
    _register(coordinator, address=None)
    from sparseloom.engines.worker import work  # Only now, as PyTorch is slow to load and shards need none.

    with parallel.limit(spec.threads):
        work(spec, coordinator)


def _register(coordinator: CoordinatorClient, address: str | None) -> threading.Thread:
    """Tell the driver that this process has started, and return the thread that goes on saying that it is alive."""
    coordinator.call("register", address=address)
    heartbeats = threading.Thread(target=_send_heartbeats, args=(coordinator,), daemon=True)
    heartbeats.start()
    return heartbeats


def _send_heartbeats(coordinator: CoordinatorClient) -> None:
    with suppress(ShardError):
        while not coordinator.call("heartbeat")["stop"]:
            time.sleep(_HEARTBEAT_SECONDS)
    os._exit(0)  # The main thread may be anywhere, and there is nothing here to save.


def _report_failure(coordinator: CoordinatorClient, error: Exception) -> None:
    with suppress(ShardError):
        coordinator.call("failed", **wire.error_reply(error).header)


def _main() -> None:
    """Run as one of `local.Subprocesses`, whose first line of input has its spec and its parent's import path."""
    if sys.platform == "linux":  # Unlike the pipe, this also ends a process that is stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM):  # The driver gets these too, and needs its processes to save.
        signal.signal(number, signal.SIG_IGN)
    os.dup2(2, 1)  # Standard output is for the driver's results.
    startup.speed_up_imports()

    first_line = sys.stdin.buffer.readline()
    if not first_line:
        return
    spec, import_path = json.loads(first_line)
    sys.path[:] = import_path
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run(LaunchSpec.from_json(spec))
    os._exit(1)


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent writes no more, so this returns when its end of the pipe is closed.
    os._exit(0)


if __name__ == "__main__":
    _main()
