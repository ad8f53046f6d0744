"""Data that can be read only once: standard input, written `-`, and named pipes such as the shell's `<(...)`.

Telling a format and training both read their input several times, so what has come is kept in a temporary file, which
has no name and so can't outlive the process. `predict` stops keeping it once the format is known.
"""

import io
import os
import select
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparseloom.errors import InputError, reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

STANDARD_INPUT = ("-", "/dev/stdin")
_BLOCK_BYTES = 1 << 20
_PATIENCE_SECS = 0.2
"""How long a stream waits for more bytes, when it has some."""


class Pipe:
    """One pipe's bytes, which any thread may read from any position for as long as they are kept."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path in STANDARD_INPUT else path
        self.is_stream = False
        """Whether it will be read to its end only once, so that nothing need wait for that end."""
        if path in STANDARD_INPUT and sys.stdin is None:
            raise InputError("The data is -, but standard input is closed.")
        self._path = path
        self._source: io.FileIO | None = None
        with writing(f"a temporary copy of {self.name}"):
            self._kept = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._num_kept = 0
        self._num_read = 0
        self._keeps = True
        self._has_ended = False

    @property
    def can_be_read_again(self) -> bool:
        return self._keeps or (self._has_ended and self._num_kept == self._num_read)

    def stop_keeping(self) -> None:
        """Allow just one more reading from the start. It is given what has come, even if that is less than it asks."""
        self._keeps = False

    def size(self) -> int:
        """Wait for the pipe's end, and return its number of bytes."""
        with self._lock:
            self._keep_up_to(sys.maxsize)
            return self._num_read

    def read_at(self, position: int, size: int) -> bytes:
        with self._lock:
            self._keep_up_to(position + size)
            if position < self._num_kept:
                self._kept.seek(position)
                return self._kept.read(size)
            assert self._keeps or position == self._num_read, "A stream was read twice."
            return self._read_what_comes(size)

    def save(self, path: Location) -> None:
        """Write all the bytes to a new file."""
        self.size()
        self._kept.seek(0)
        with writing(f"a temporary copy of {self.name} to {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replace(path) as file:
                shutil.copyfileobj(self._kept, file, _BLOCK_BYTES)

    def _keep_up_to(self, position: int) -> None:
        while self._keeps and self._num_kept < position and not self._has_ended:
            block = self._read(_BLOCK_BYTES)
            with writing(f"a temporary copy of {self.name}"):
                self._kept.seek(self._num_kept)
                self._kept.write(block)
                self._kept.flush()
            self._num_kept += len(block)

    def _read_what_comes(self, size: int) -> bytes:
        blocks = [self._read(size)]
        wanted = size - len(blocks[0])
        deadline = time.monotonic() + _PATIENCE_SECS
        while wanted and not self._has_ended and self._has_more_by(deadline):
            blocks.append(self._read(wanted))
            wanted -= len(blocks[-1])
        return b"".join(blocks)

    def _has_more_by(self, deadline: float) -> bool:
        if sys.platform == "win32":  # It can't wait for a pipe with a timeout.
            return True
        assert self._source is not None, "A pipe is opened by its first read."
        seconds = deadline - time.monotonic()
        return seconds > 0 and bool(select.select([self._source], [], [], seconds)[0])

    def _read(self, size: int) -> bytes:
        """Return the next bytes, which are none only at the end."""
        if self._has_ended:
            return b""
        with reading(self.name):
            if self._source is None:
                is_standard = self._path in STANDARD_INPUT
                self._source = io.FileIO(sys.stdin.fileno() if is_standard else self._path, closefd=not is_standard)
            block = os.read(self._source.fileno(), size)
        self._num_read += len(block)
        self._has_ended = not block
        return block


class PipeFile(io.RawIOBase):
    """A pipe as a file with a position of its own."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._pipe.size()
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        block = self._pipe.read_at(self._position, self._pipe.size() if size < 0 else size) if size else b""
        self._position += len(block)
        return block


def with_pipes(paths: Sequence[str]) -> list[str | Pipe]:
    """Return a command's paths, with a `Pipe` for each that is one."""
    _check_is_read_once(paths)
    return [Pipe(path) if is_pipe(path) else path for path in paths]


def options_with_pipes(options: dict[str, Any]) -> dict[str, Any]:
    """Do that to the `data` and `valid` among the options of `train`, where those are lists of paths."""
    lists = {name: options[name] for name in ("data", "valid") if isinstance(options.get(name), list)}
    _check_is_read_once([path for paths in lists.values() for path in paths])
    return options | {name: with_pipes(paths) for name, paths in lists.items()}


def pipes_in(data: Any) -> list[Pipe]:
    """Return the pipes among some data, which may be of any kind."""
    return [item for item in data if isinstance(item, Pipe)] if isinstance(data, list) else []


def is_one_pipe(data: Any) -> bool:
    return bool(pipes_in(data)) and len(data) == 1


def as_files(data: Sequence[Any], folder: Location) -> list[Any]:
    """Return the paths with each pipe saved under a new folder, where other processes can read it."""
    paths = list(data)
    for index, item in enumerate(data):
        if isinstance(item, Pipe):
            paths[index] = folder / f"pipe-{index + 1}"
            item.save(paths[index])
    return paths


def is_pipe(path: object) -> bool:
    with suppress(OSError):  # Whoever opens it as a file says what is wrong.
        return isinstance(path, str) and (path in STANDARD_INPUT or Path(path).is_fifo())
    return False


def _check_is_read_once(paths: Sequence[object]) -> None:
    if sum(path in STANDARD_INPUT for path in paths) > 1:
        raise InputError("Standard input can be read only once, but - is given twice. Save one of the two to a file.")
