"""A path on S3 or HDFS, with as much of `pathlib.Path`'s interface as Sparseloom uses.

This is not `universal-pathlib`, whose `exists`, `is_dir`, `is_file` and `iterdir` take a failed request for a missing
file or folder. A checkpoint's writer would then take a full folder for a new one.
"""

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

_BLOCK_BYTES = 8 << 20
_QUERY_START = re.compile(r"\?(?=\w+=)")  # Any other question mark is a wildcard.


class Status(NamedTuple):
    """The fields of `os.stat_result` that a file server can fill."""

    st_size: int
    st_mtime: float


@dataclass(frozen=True, order=True)
class RemotePath:
    """A file or a folder on a file server.

    "s3://logs/2026/day-1.csv?region=eu-west-1" has:

        scheme   "s3"
        host     "logs"
        key      "2026/day-1.csv"
        query    "region=eu-west-1"

    Any failure is an OSError with an errno, and so a PermissionError where access is denied.
    """

    scheme: str
    host: str
    """A bucket, or a NameNode's address."""
    key: str = ""
    """The rest, with no slash at either end."""
    query: str = ""
    """Options for S3's client: see `clients.S3_OPTIONS`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the path that an s3://, s3a:// or hdfs:// URI names."""
        scheme, _, rest = text.partition("://")
        if scheme not in ("s3", "s3a", "hdfs"):
            raise InputError(f"{scheme}:// isn't supported. Use a local path, s3:// or hdfs://.")
        is_s3 = scheme != "hdfs"

        query = ""
        if is_s3 and _QUERY_START.search(rest):
            rest, query = _QUERY_START.split(rest, maxsplit=1)
        host, _, key = rest.partition("/")
        if "@" in host or (is_s3 and ":" in host):
            raise InputError("Paths are shown and stored, so they can't hold credentials. Use the environment.")
        if is_s3 and not host:
            raise InputError(f"{text} names no bucket.")
        return cls(scheme="s3" if is_s3 else "hdfs", host=host, query=query) / key

    def __str__(self) -> str:
        text = f"{self.scheme}://{self.host}/{self.key}"
        return f"{text}?{self.query}" if self.query else text

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=posixpath.normpath(f"/{self.key}/{name}").strip("/"))

    # As in pathlib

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

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return bool(self._info().type.name != "NotFound")

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def is_file(self) -> bool:
        return bool(self._info().is_file)

    def stat(self) -> Status:
        info = self._info()
        if not info.is_file:
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        return Status(st_size=info.size, st_mtime=(info.mtime_ns or 0) / 1e9)

    def iterdir(self) -> Iterator[Self]:
        from pyarrow.fs import FileSelector

        with self._client() as client:
            listing = client.get_file_info(FileSelector(self._client_path, allow_not_found=True))
        return iter([self / info.base_name for info in listing])

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Make the folder and its parents, unless they are there. The arguments only match pathlib's."""
        with self._client() as client:
            if self.key and not self.is_dir():
                client.create_dir(self._client_path)

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete the file, if it is there. The argument only matches pathlib's."""
        if self.is_file():
            with self._client() as client:
                client.delete_file(self._client_path)

    def read_bytes(self) -> bytes:
        with self._client() as client, client.open_input_file(self._client_path) as file:
            return bytes(file.read())

    # The remote half of the functions in `files`

    def stamp(self) -> list[str]:
        """Return what changes whenever the file does. Times on S3 are whole seconds, so there it is the ETag."""
        with self._client() as client:
            if self.scheme == "s3":
                with client.open_input_file(self._client_path) as file:
                    return [str(file.size()), file.metadata().get("ETag", b"").decode()]
            info = client.handler.fs.info(self._client_path)
        return [str(info["size"]), str(info["modification_time"])]

    def remove_tree(self) -> None:
        """Delete the folder and all that it holds."""
        with self._client() as client:
            client.delete_dir(self._client_path)

    def open_input(self) -> Any:
        """Open the file for reading at any position, as a `pyarrow.NativeFile`."""
        with self._client() as client:
            return client.open_input_file(self._client_path)

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """Write the file as the block goes. If the block fails, part of the file may be left."""
        with self._client() as client, client.open_output_stream(self._client_path, compression=None) as stream:
            yield stream

    @contextmanager
    def replace(self) -> Iterator[BinaryIO]:
        """Write a file that appears whole or not at all. It is finished locally first."""
        with tempfile.SpooledTemporaryFile(_BLOCK_BYTES) as content:
            yield cast(BinaryIO, content)
            content.seek(0)
            if threading.current_thread() is not threading.main_thread():
                self._upload(content)
                return
            # On a thread, where Ctrl-C can't come between two writes: closing the stream would publish the first.
            with ThreadPoolExecutor(1) as uploader:
                uploader.submit(self._upload, content).result()

    def _upload(self, content: IO[bytes]) -> None:
        if self.scheme == "s3":  # It shows an object only once it is whole.
            with self.create() as stream:
                shutil.copyfileobj(content, stream, _BLOCK_BYTES)
            return

        # HDFS shows a file as it grows, but renames at once.
        unfinished = self.parent / f".{self.name}.{secrets.token_hex(4)}.part"
        with unfinished.create() as stream:
            shutil.copyfileobj(content, stream, _BLOCK_BYTES)
        with unfinished._client() as client:
            client.handler.fs.mv(unfinished._client_path, self._client_path, overwrite=True)

    @property
    def _client_path(self) -> str:
        """This path as Arrow's file system spells it."""
        if self.scheme == "s3":
            return f"{self.host}/{self.key}".rstrip("/")
        return f"/{self.key}"

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Yield Arrow's file system, and turn any failure in the block into an OSError with an errno and this path."""
        try:
            yield clients.file_system(self.scheme, self.host, self.query)
        except (NotADirectoryError, SparseloomError):
            raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(self)) from None
        except (OSError, ArrowInvalid, RuntimeError) as error:  # The last is how hdfs-native reports most failures.
            clients.forget()
            without_java_stack = str(error).partition("\n\tat ")[0]
            cause = " ".join(without_java_stack.split())
            raise OSError(error_number(error) or errno.EIO, cause, str(self)) from None

    def _info(self) -> Any:
        with self._client() as client:
            return client.get_file_info(self._client_path)
