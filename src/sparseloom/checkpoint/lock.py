"""One writer at a time in a folder."""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparseloom.fs import files
from sparseloom.fs.remote import RemotePath

SECONDS_A_BEAT = 2.0
_BEATS_MISSED = 5

_abandoned: set[object] = set()
"""The tokens of this process's leases that an outage kept it from giving back."""


class SystemLock:
    """The operating system's, which ends with the process however that ends."""

    def __init__(self, path: Path) -> None:
        import filelock  # It loads asyncio, which readers can do without.

        self._lock = filelock.FileLock(path)

    def acquire(self) -> bool:
        with suppress(TimeoutError):
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()


class Lease:
    """A file that its holder keeps rewriting. One that stays the same for a while is taken over, so no clocks need
    agree. A holder that was only slow is kept from doing harm by its term: see `head_files`."""

    def __init__(self, path: RemotePath) -> None:
        self._path, self._stop = path, threading.Event()
        self._own = {"token": secrets.token_hex(16), "host": socket.gethostname(), "process": os.getpid()}
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._taken = False

    def acquire(self) -> bool:
        first, deadline = self._read(), time.monotonic() + SECONDS_A_BEAT * _BEATS_MISSED
        while first is not None and not self._has_died(first) and time.monotonic() < deadline:
            time.sleep(SECONDS_A_BEAT / 4)
            if (now := self._read()) is None:
                break
            if now != first:
                return False
        self._taken = True  # First, as a write that fails may yet land.
        self._write()
        self._heart.start()
        return True

    def is_held(self) -> bool:
        return (self._read() or {}).get("token") == self._own["token"]

    def release(self) -> None:
        self._stop.set()
        if not self._taken:
            return
        if self._heart.is_alive():
            self._heart.join(SECONDS_A_BEAT * _BEATS_MISSED)
        try:
            if self.is_held():
                self._path.unlink()
        except OSError:
            _abandoned.add(self._own["token"])

    def _beat(self) -> None:
        while not self._stop.wait(SECONDS_A_BEAT):
            with suppress(OSError):
                if not self.is_held():
                    return
                self._write()

    def _write(self) -> None:
        with files.replace(self._path) as file:
            file.write(json.dumps({**self._own, "beat": secrets.token_hex(8)}).encode())

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    def _has_died(self, holder: dict[str, Any]) -> bool:
        if os.name == "posix" and holder.get("host") == self._own["host"] and isinstance(holder.get("process"), int):
            try:
                os.kill(holder["process"], 0)  # Sends nothing.
            except OSError as error:
                return isinstance(error, ProcessLookupError)
        return str(holder.get("token")) in _abandoned
