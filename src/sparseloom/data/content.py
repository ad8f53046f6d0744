"""A file's bytes without their compression, and its text as UTF-8 lines, however it was saved."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import pyarrow as pa
import xxhash

from sparseloom.checkpoint import files
from sparseloom.errors import InputError, writing

LONGEST_RECORD = 16 << 20
HEAD = 1 << 17
_START = 4096

_COMPRESSIONS = {
    "gzip": (b"\x1f\x8b\x08", b"\x78\x01", b"\x78\x9c", b"\x78\xda"),  # And zlib, which TensorFlow can write.
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),
    "bz2": tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)),
}
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# As browsers read it: the five bytes that Windows leaves undefined stand for themselves.
_WINDOWS_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


class LongLine(Exception):
    """For the caller, who counts lines, to report."""


class Content:
    def __init__(self, path: files.Location, may_be_compressed: bool = True) -> None:
        self.path, self.name = path, str(path)
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save a pipe's content to a file first.")
        try:
            with files.open_input(path) as file:
                self.size: int = file.size()
                self.raw_start: bytes = file.read(_START)
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror or error}.") from None
        known = (name for name, magics in _COMPRESSIONS.items() if self.raw_start.startswith(magics))
        self.compression = next(known, None) if may_be_compressed else None
        self.windows_1252 = False
        """Whether any line so far was read as that."""

    def start(self) -> bytes:
        """Enough to tell the format by."""
        return next(self.blocks(_START), b"") if self.compression else self.raw_start

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{self.name} is cut off or damaged ({cause}). Fetch or write it again.") from None

    def blocks(self, size: int) -> Iterator[bytes]:
        with self.reading(), files.open_input(self.path) as file:
            stream = pa.CompressedInputStream(file, self.compression) if self.compression else file
            while block := stream.read(size):
                yield block

    @contextmanager
    def seekable(self) -> Iterator[pa.NativeFile]:
        """For a format that is read from its end. Arrow's errors in the block are reported as damage."""
        if not self.compression:
            with self.reading(), files.open_input(self.path) as file:
                yield file
            return
        with tempfile.TemporaryFile() as copy:
            with writing(f"a temporary copy of {self.name}"):
                copy.writelines(self.blocks(1 << 20))
                copy.seek(0)
            with self.reading():
                yield pa.PythonFile(copy, "r")

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.reading(), files.open_input(self.path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    def lines(self, size: int) -> Iterator[bytes]:
        """Blocks of whole lines, of about this size, in UTF-8 and with every line ending in a line feed."""
        rest, end = b"", b""
        for block in self._narrow(size):
            end = end or (b"\r" if block.count(b"\r", 0, HEAD) > 2 * block.count(b"\n", 0, HEAD) else b"\n")
            first, cut = block.find(end), block.rfind(end) + 1
            if len(rest) + (first if cut else len(block)) > LONGEST_RECORD:
                raise LongLine
            if cut:
                yield self._tidy(b"".join((rest, memoryview(block)[:cut])), end)
            rest = block[cut:] if cut else rest + block
        if rest := rest.removesuffix(b"\x1a"):  # Which `copy a+b` leaves on Windows.
            yield self._tidy(rest + end, end)

    def _narrow(self, size: int) -> Iterator[bytes]:
        """Blocks without a byte-order mark, and UTF-16 or UTF-32 as UTF-8."""
        blocks = self.blocks(size)
        first = next(blocks, b"")
        if encoding := _wide_encoding(first):
            with self.reading():
                yield from (text.encode() for text in codecs.iterdecode(chain([first], blocks), encoding))
        else:
            yield first.removeprefix(codecs.BOM_UTF8)
            yield from blocks

    def _tidy(self, text: bytes, end: bytes) -> bytes:
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(end, b"\n")
        if text.isascii():
            return text
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")  # Files joined by `cat`.
        if _is_utf8(text):
            return text
        self.windows_1252 = True
        return b"\n".join(line if _is_utf8(line) else _from_windows(line) for line in text.split(b"\n"))


def _wide_encoding(start: bytes) -> str | None:
    for encoding, marks in _BYTE_ORDER_MARKS.items():
        if start.startswith(marks):
            return encoding
    even, odd = start[0:256:2], start[1:256:2]
    for encoding, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if 0 not in low and 4 * high.count(0) > 3 * len(high):
            return encoding
    return None


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def _from_windows(line: bytes) -> bytes:
    return line.decode("latin-1").translate(_WINDOWS_1252).encode()
