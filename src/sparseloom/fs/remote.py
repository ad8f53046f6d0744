"""A path on S3 or HDFS, with as much of `pathlib.Path`'s interface as Sparseloom uses."""

import errno
import posixpath
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, BinaryIO, NamedTuple, Self, cast

from pyarrow import ArrowInvalid

from sparseloom.errors import InputError, SparseloomError, error_number
from sparseloom.fs import clients

_BLOCK = 8 << 20


class Status(NamedTuple):
    st_size: int
    st_mtime: float


@dataclass(frozen=True, order=True)
class RemotePath:
    """Any failure is an OSError with an errno, and so a PermissionError where access is denied."""

    scheme: str
    host: str
    """A bucket, or a NameNode's address."""
    key: str = ""
    """The rest, with no slash at either end."""
    query: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        scheme, _, rest = text.partition("://")
        if scheme not in ("s3", "s3a", "hdfs"):
            raise InputError(f"{scheme}:// isn't supported. Use a local path, s3:// or hdfs://.")
        rest, *query = re.split(r"\?(?=\w+=)", rest, maxsplit=1) if scheme != "hdfs" else [rest]
        host, _, key = rest.partition("/")
        if "@" in host or (scheme != "hdfs" and ":" in host):
            raise InputError("Paths are shown and stored, so they can't hold credentials. Use the environment.")
        if not host and scheme != "hdfs":
            raise InputError(f"{text} names no bucket.")
        return cls("hdfs" if scheme == "hdfs" else "s3", host, "", "".join(query)) / key

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}" + (self.query and f"?{self.query}")

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> Self:
        return self / ".."

    def absolute(self) -> Self:
        return self

    resolve = absolute

    @contextmanager
    def _system(self) -> Iterator[tuple[Any, str]]:
        name = f"{self.host}/{self.key}".rstrip("/") if self.scheme == "s3" else f"/{self.key}"
        try:
            yield clients.file_system(self.scheme, self.host, self.query), name
        except (NotADirectoryError, SparseloomError):
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(self)) from None
        except (OSError, ArrowInvalid, RuntimeError) as error:  # The last is how hdfs-native reports most failures.
            clients.forget()
            cause = " ".join(str(error).partition("\n\tat ")[0].split())  # Without Java's stack.
            raise OSError(error_number(error) or errno.EIO, cause, str(self)) from None

    def _info(self) -> Any:
        with self._system() as (system, name):
            return system.get_file_info(name)

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def stat(self) -> Status:
        if not (info := self._info()).is_file:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return Status(info.size, (info.mtime_ns or 0) / 1e9)

    def stamp(self) -> list[str]:
        """Return what changes whenever the file does. Times on S3 are whole seconds, so there it is the ETag."""
        if self.scheme == "s3":
            with self._system() as (system, name), system.open_input_file(name) as file:
                return [str(file.size()), file.metadata().get("ETag", b"").decode()]
        with self._system() as (system, name):
            info = system.handler.fs.info(name)
        return [str(info["size"]), str(info["modification_time"])]

    def iterdir(self) -> Iterator[Self]:
        from pyarrow.fs import FileSelector

        with self._system() as (system, name):
            found = system.get_file_info(FileSelector(name, allow_not_found=True))
        return iter([self / info.base_name for info in found])

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with self._system() as (system, name):
            if self.key and not self.is_dir():
                system.create_dir(name)

    def remove_tree(self) -> None:
        with self._system() as (system, name):
            system.delete_dir(name)

    def unlink(self, missing_ok: bool = True) -> None:
        if self.is_file():
            with self._system() as (system, name):
                system.delete_file(name)

    def open_input(self) -> Any:
        with self._system() as (system, name):
            return system.open_input_file(name)

    def read_bytes(self) -> bytes:
        with self._system() as (system, name), system.open_input_file(name) as file:
            return bytes(file.read())

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """If the block fails, part of the file may be left."""
        with self._system() as (system, name), system.open_output_stream(name, compression=None) as stream:
            yield stream

    @contextmanager
    def replace(self) -> Iterator[BinaryIO]:
        """The file is finished locally first. S3 shows an object only once it is whole, and HDFS renames at once."""
        with tempfile.SpooledTemporaryFile(_BLOCK) as content:
            yield cast(BinaryIO, content)
            content.seek(0)
            if threading.current_thread() is not threading.main_thread():
                self._upload(content)
                return
            # On a thread, where Ctrl-C can't come between two writes: closing the stream would publish the first.
            with ThreadPoolExecutor(1) as uploader:
                uploader.submit(self._upload, content).result()

    def _upload(self, content: IO[bytes]) -> None:
        target = self if self.scheme == "s3" else self.parent / f".{self.name}.{secrets.token_hex(4)}.part"
        with target.create() as stream:
            shutil.copyfileobj(content, stream, _BLOCK)
        if target != self:
            with target._system() as (system, name):
                system.handler.fs.mv(name, f"/{self.key}", overwrite=True)
