"""One file as it was when it was opened: its bytes without their compression, and its text as UTF-8 lines."""

import copy
import re
import socket
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Self, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from sparseloom import errors, machine, notices
from sparseloom.data.formats import decoding
from sparseloom.data.formats.options import Options
from sparseloom.data.packing import Portable
from sparseloom.errors import InputError, SparseloomError, StorageError, storage_error, writing
from sparseloom.fs import files

LONGEST_RECORD = 16 << 20
HEAD_BYTES = 1 << 17
"""A text file's encoding and layout are told from about this much of it."""
_START_BYTES = 4096
"""A binary format and a compression are told from this much."""
_LINE_BYTES = 1 << 14

# Logs shrink by a factor of 3 to 30. One byte over and over shrinks by 1,000 in gzip, and by more in the others.
_MOST_EXPANSION = 800
_ALWAYS_EXPANDED = 256 << 20

_COMPRESSIONS = {
    "gzip": (b"\x1f\x8b\x08",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
    "bz2": tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)),
}
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}".encode()
_END_OF_FILE_MARK = b"\x1a"
"""What `copy a+b` leaves at the end of a file on Windows."""
_SHARE_THE_DATA = "All machines must share the data, at one path."

Item = TypeVar("Item")


class Version(TypedDict):
    """What tells a file from another under the same name. It can travel as JSON."""

    stamp: list[str]
    digest: str | None


class LongLine(Exception):
    """A line is longer than `LONGEST_RECORD`. The caller reports it, as only the caller counts lines."""


class FileReader(Portable):
    """A file that is read several times, and gives the same bytes each time or an error.

    Data may be more files than a process can hold open, so each reading opens the file again. What it has read is
    handed on only after the file's stamp, such as its size and times, has been found unchanged. A file with a new stamp
    still passes if its digest has been taken and its bytes are the same. On a file server each read is tied to the
    stamp, so one look at the start of a reading is enough.

    Each mount of a shared disk may number the files by itself, as those of object stores do. So a reader that comes to
    another machine compares only the size and the time of modification, and from then on that machine's whole stamp.
    """

    local = ("raw_start",)
    _extent: range | None = None
    """The bytes that `blocks` gives, if not all."""

    def __init__(
        self,
        path: files.Location,
        options: Options = Options(),  # noqa: B008
        version: Version | None = None,
        name: str | None = None,
    ) -> None:
        """Open a file. With the `version` that another process has opened, any other is refused."""
        self.path = path
        self.name = name or str(path)
        self._options = options
        self._stamped_by = _mounts()
        try:
            if not path.is_file():
                if not path.exists():
                    raise InputError(f"{socket.gethostname()} has no {self.name}. {_SHARE_THE_DATA}")
                raise InputError(f"{self.name} is not a regular file. Save a pipe's content to a file first.")
            self._stamp = version["stamp"] if version else _stamp(path)
            opened = files.open_input(path) if isinstance(path, Path) or version else path.open_input(self._stamp)
            with opened as file:
                self.size: int = file.size()
                self._read_start(file)
        except OSError as error:
            raise storage_error(f"read {self.name}", error) from None
        self._digest: str | None = None
        if version:
            self._digest = version["digest"]
            self.verify()

    def _read_start(self, file: pa.NativeFile) -> None:
        self.raw_start: bytes = file.read(_START_BYTES)
        self.compression = _compression(self.raw_start)
        self._has_line_feeds = _line_end_of(self.raw_start) == b"\n"

    @property
    def can_be_read_again(self) -> bool:
        """Whether another reading may begin. A pipe that is being streamed allows none."""
        return True

    @property
    def _seeks_cheaply(self) -> bool:
        return isinstance(self.path, Path)

    @property
    def version(self) -> Version:
        """What another process needs in order to open this same file, and no other."""
        return Version(stamp=self._stamp, digest=self._digest)

    def verify(self) -> None:
        """Raise an error unless the file is still the one that was opened."""
        try:
            if self._is_unchanged():
                return
            change = "changed or replaced"
        except FileNotFoundError:
            change = "moved or deleted"
        except OSError as error:
            raise storage_error(f"read {self.name}", error) from None
        if self._is_from_other_mounts:
            raise InputError(
                f"{socket.gethostname()} doesn't have the {self.name} that another machine has opened. "
                f"{_SHARE_THE_DATA} If it has just been {change}, run this again."
            )
        raise InputError(f"{self.name} was {change} while it was in use. Run this again once the file is complete.")

    def _verify_what_was_read(self) -> None:
        if isinstance(self.path, Path):
            self.verify()

    def _open(self) -> pa.NativeFile:
        if isinstance(self.path, Path):
            return files.open_input(self.path)
        self.verify()
        return self.path.open_input(self._stamp)

    def _open_as_it_is_now(self) -> pa.NativeFile:
        return files.open_input(self.path)

    @property
    def _is_from_other_mounts(self) -> bool:
        return isinstance(self.path, Path) and self._stamped_by != _mounts()

    def _is_unchanged(self) -> bool:
        stamp = _stamp(self.path)
        if self._is_from_other_mounts and stamp[:2] == self._stamp[:2]:
            self._take_stamp(stamp)
        if stamp == self._stamp:
            return True
        if self._digest is None or self._hash() != self._digest:
            return False
        if _stamp(self.path) != stamp:  # It changed again while it was hashed.
            return False
        self._take_stamp(stamp)
        return True

    def _take_stamp(self, stamp: list[str]) -> None:
        self._stamp = stamp
        self._stamped_by = _mounts()

    def unchanged(self, items: Iterable[Item]) -> Iterator[Item]:
        """Hand on each thing that is read from the file, once it is known to be from the one that was opened."""
        for item in items:
            self._verify_what_was_read()
            yield item

    def start(self) -> bytes:
        """Return enough bytes to tell the format by, without their compression."""
        if not self.compression:
            return self.raw_start
        return next(self.blocks(_START_BYTES), b"")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a decoder's errors in the block as damage, unless the file has changed or can't be reached."""
        try:
            with errors.reading(self.name):
                yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            with suppress(StorageError):  # The first failure says more.
                self.verify()
            if isinstance(error, SparseloomError):
                raise
            cause = " ".join(str(error).split())
            raise InputError(f"{self.name} is cut off or damaged ({cause}). Fetch or write it again.") from None
        self._verify_what_was_read()

    def blocks(self, size: int, *, to_line_ends: bool = False) -> Iterator[bytes]:
        """Yield the bytes without their compression, `size` at a time.

        With `to_line_ends`, a block goes on to the next line feed where looking for it is cheap. Then no copy has to
        join a line's two parts.
        """
        with self.reading(), self._open() as file:
            stream = pa.CompressedInputStream(file, self.compression) if self.compression else file
            looks_ahead = to_line_ends and not self.compression and self._seeks_cheaply and size > HEAD_BYTES

            if self._extent is not None:
                file.seek(self._extent.start)

            def read() -> bytes:
                count = size + _bytes_to_line_end(file, size) if looks_ahead else size
                if self._extent is not None:
                    count = min(count, self._extent.stop - file.tell())
                return bytes(stream.read(count))

            expanded = 0
            for block in self.unchanged(iter(read, b"")):
                expanded += len(block)
                if expanded > _ALWAYS_EXPANDED and expanded > _MOST_EXPANSION * file.tell():
                    raise InputError(
                        f"{self.name} expands to more than the limit of {_MOST_EXPANSION} times its size. If that is "
                        "meant, unpack it first."
                    )
                yield block

    def only(self, extent: range) -> Self:
        """Return a reader of some of the bytes of a file that isn't compressed."""
        part = copy.copy(self)
        part._extent = extent
        return part

    def lines_begun_in(self, extent: range) -> tuple[range, int]:
        """Return the bytes of the whole lines that begin among these, and how many line feeds they have."""
        with self.reading(), self._open() as file:
            lines = range(_next_line_start(file, extent.start), _next_line_start(file, extent.stop))
        blocks = self.only(lines).blocks(1 << 20)
        return lines, sum(int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))) for block in blocks)

    @contextmanager
    def seekable(self) -> Iterator[pa.NativeFile]:
        """Open the file for a format that is read from its end. Pass what is read through `unchanged`."""
        if not self.compression:
            with self.reading(), self._open() as file:
                self._verify_what_was_read()
                yield file
            return
        with tempfile.TemporaryFile() as unpacked:
            with writing(f"a temporary copy of {self.name}"):
                unpacked.writelines(self.blocks(1 << 20))
                unpacked.seek(0)
            with self.reading():
                yield pa.PythonFile(unpacked, "r")

    def digest(self) -> str:
        """Return a digest of the file's bytes as they are stored."""
        with self.reading():
            digest = self._digest or self._hash()
        self.verify()
        self._digest = digest  # Only now, as it is known to be of the file that was opened.
        return digest

    def _hash(self) -> str:
        digest = xxhash.xxh3_128()
        with self._open_as_it_is_now() as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    @cached_property
    def encoding(self) -> str:
        """The encoding that the user has named, or else the one that the file's head shows."""
        if self._options.encoding:
            return decoding.codec_name(self._options.encoding)
        head = next(self.blocks(HEAD_BYTES), b"")
        return decoding.detect(head, self._options.legacy_encoding)

    @property
    def legacy_encoding(self) -> str | None:
        """The encoding if it is a guess, as any but Unicode's is unless the user has named it."""
        if self._options.encoding or self.encoding.startswith("utf"):
            return None
        return self.encoding

    @property
    def is_plain_text(self) -> bool:
        """Whether every line feed among the file's bytes ends a line, and what follows it can be decoded alone."""
        return not self.compression and self.encoding in ("ascii", "utf-8", "utf-8-sig") and self._has_line_feeds

    def note_encoding(self) -> None:
        """Tell the user if the encoding is a guess."""
        if self.legacy_encoding:
            notices.note(f"{self.name} is read as {self.encoding}. If it is in another encoding, pass --encoding.")

    def lines(self, size: int) -> Iterator[bytes]:
        """Yield blocks of whole lines, of about this size, in UTF-8 and with every line ending in a line feed.

        A line with bytes that don't fit the encoding has `decoding.UNDECODABLE` in their place.
        """
        line_end = b""
        unfinished = b""
        for block, is_tidy in self._decoded(size):
            if not block:
                continue
            if not line_end:
                line_end = _line_end_of(block)
            whole_bytes = block.rfind(line_end) + 1
            finishing_bytes = block.find(line_end) if whole_bytes else len(block)
            if len(unfinished) + finishing_bytes > LONGEST_RECORD:
                raise LongLine
            if whole_bytes == len(block) and not unfinished:
                yield block if is_tidy else _tidy(block, line_end)
            elif whole_bytes:
                lines = b"".join((unfinished, memoryview(block)[:whole_bytes]))
                yield _tidy(lines, line_end)
                unfinished = block[whole_bytes:]
            else:
                unfinished += block

        last_line = unfinished.removesuffix(_END_OF_FILE_MARK)
        if last_line:
            yield _tidy(last_line + line_end, line_end)

    def _decoded(self, size: int) -> Iterator[decoding.Utf8]:
        try:
            yield from decoding.to_utf8(self.blocks(size, to_line_ends=True), self.encoding)
        except UnicodeError as error:  # A codec's complaint about the whole file, such as UTF-16 without its mark.
            raise InputError(f"{self.name} isn't {self.encoding} ({error}). Check --encoding.") from None


def _bytes_to_line_end(file: pa.NativeFile, distance: int) -> int:
    """Return the bytes that are left of the line at this distance from a file's position, or 0 if they are many."""
    position = file.tell()
    file.seek(position + distance)
    ahead: bytes = file.read(_LINE_BYTES)
    file.seek(position)
    return ahead.find(b"\n") + 1


def _next_line_start(file: pa.NativeFile, position: int) -> int:
    """Return the first position from this one on at which a line begins, or else the file's end."""
    if not position:
        return 0
    position -= 1
    while ahead := file.read_at(_LINE_BYTES, position):
        if b"\n" in ahead:
            return position + int(ahead.index(b"\n")) + 1
        position += len(ahead)
    return position


def _stamp(path: files.Location) -> list[str]:
    """Return what the file system says of a file that changes when the file does."""
    if not isinstance(path, Path):
        return path.stamp()
    status = path.stat()
    # A program can set the time of modification back, but not the time of change.
    return [str(number) for number in (status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)]


@cache
def _mounts() -> str:
    """Return a name that processes share if they see their files through the same mounts."""
    return machine.namespace("mnt") or socket.gethostname()


def _compression(start: bytes) -> str | None:
    """Return the name of Arrow's codec for a file with these first bytes."""
    for name, magics in _COMPRESSIONS.items():
        if start.startswith(magics):
            return name
    # The header of zlib, which TensorFlow and Hadoop write, is two bytes that text may also start with. Some text
    # even goes on as a stream might, but it never ends as one or has these control characters.
    trial = zlib.decompressobj()
    try:
        trial.decompress(start)
    except zlib.error:
        return None
    if trial.eof or re.search(rb"[\x00\x03-\x08]", start):
        return "gzip"  # Arrow's codec of that name also reads zlib.
    return None


def _line_end_of(block: bytes) -> bytes:
    """Return the byte that ends a file's lines: a line feed, unless most end in a carriage return alone."""
    carriage_returns = block.count(b"\r", 0, HEAD_BYTES)
    line_feeds = block.count(b"\n", 0, HEAD_BYTES)
    return b"\r" if carriage_returns > 2 * line_feeds else b"\n"


def _tidy(text: bytes, line_end: bytes) -> bytes:
    """Return whole lines with line feeds, and without the mark that each of several files joined by `cat` may have."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(line_end, b"\n")
    if _BYTE_ORDER_MARK[:1] in text:  # A search for one byte is much the quicker.
        text = text.removeprefix(_BYTE_ORDER_MARK).replace(b"\n" + _BYTE_ORDER_MARK, b"\n")
    return text
