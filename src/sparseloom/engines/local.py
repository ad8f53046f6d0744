"""The `local` engine: subprocesses that end when their parent does."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sparseloom.engines.base import LaunchSpec
from sparseloom.fs.files import Location
from sparseloom.kernels import parallel


class Subprocesses:
    def __init__(self, tickets: Sequence[LaunchSpec]) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for ticket in tickets:
                # The name is only for whoever reads `ps`. In its own session, a child is spared the terminal's Ctrl-C.
                command = [sys.executable, "-P", "-m", "sparseloom.engines.process", *ticket.name.split()]
                child = subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)
                self._children[ticket.name] = child
                assert child.stdin is not None
                with suppress(BrokenPipeError):  # It has died already, as `ended` will say.
                    child.stdin.write(json.dumps([ticket.encode(), sys.path]).encode() + b"\n")
        except BaseException:
            self.stop()
            raise

    def ended(self) -> str | None:
        codes = {name: code for name, child in self._children.items() if (code := child.poll()) is not None}
        for name, code in sorted(codes.items(), key=lambda pair: pair[1]):
            return f"{name} was killed by {signal.Signals(-code).name}" if code < 0 else f"{name} exited with {code}"
        return None

    def stop(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()
            if child.stdin:
                child.stdin.close()


class Local:
    host, tls = "127.0.0.1", False

    def start(self, tickets: Sequence[LaunchSpec]) -> Subprocesses:
        each = max(1, parallel.count() // sum(ticket.role == "worker" for ticket in tickets))
        return Subprocesses([replace(ticket, threads=ticket.threads or each) for ticket in tickets])

    def write_frame(self, data: Any, folder: Location) -> bool:
        return False
