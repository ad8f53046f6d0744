"""The `local` engine: subprocesses that end when their parent does."""

import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sparseloom.engines.base import LaunchSpec, count_workers
from sparseloom.fs.files import Location
from sparseloom.kernels import parallel


class LocalEngine:
    """An `Engine` on this machine, whose cores it divides among the workers."""

    host = "127.0.0.1"
    tls = False

    def start(self, specs: Sequence[LaunchSpec]) -> "Subprocesses":
        threads_per_worker = max(1, parallel.count() // count_workers(specs))
        return Subprocesses([replace(spec, threads=spec.threads or threads_per_worker) for spec in specs])

    def write_frame(self, data: Any, folder: Location) -> bool:
        return False


class Subprocesses:
    """`Processes` that are children of this one. Each reads its spec from its standard input."""

    def __init__(self, specs: Sequence[LaunchSpec]) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        try:
            for spec in specs:
                self._start(spec)
        except BaseException:
            self.stop()
            raise

    def _start(self, spec: LaunchSpec) -> None:
        # The role and the number are only for whoever reads `ps`.
        command = [sys.executable, "-P", "-m", "sparseloom.engines.process", spec.role, str(spec.number)]
        # In its own session, a child is spared the terminal's Ctrl-C.
        child = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        self._children[spec.name] = child
        assert child.stdin is not None
        with suppress(BrokenPipeError):  # It has died already, as `ended` will say.
            child.stdin.write(json.dumps([spec.to_json(), sys.path]).encode() + b"\n")

    def ended(self) -> str | None:
        exit_codes = {name: child.returncode for name, child in self._children.items() if child.poll() is not None}
        if not exit_codes:
            return None
        # A signal gives a negative code, and is the likelier cause of the other exits.
        name = min(exit_codes, key=exit_codes.__getitem__)
        code = exit_codes[name]
        if code < 0:
            return f"{name} was killed by {signal.Signals(-code).name}"
        return f"{name} exited with {code}"

    def stop(self) -> None:
        for child in self._children.values():
            child.kill()
        for child in self._children.values():
            child.wait()
            if child.stdin:
                child.stdin.close()
