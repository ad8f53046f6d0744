"""A path on S3 or HDFS, with as much of `pathlib.Path`'s interface as Sparseloom uses."""

import errno
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

from sparseloom.errors import InputError

SCHEMES = ("s3", "hdfs")


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True, order=True)
class RemotePath:
    """Any failure is an OSError."""

    root: str
    """`s3://BUCKET` or `hdfs://HOST:PORT`."""
    key: str
    """The rest, with no slash at either end."""

    def __str__(self) -> str:
        return f"{self.root}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.root, posixpath.normpath(f"/{self.key}/{name}").strip("/"))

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
        scheme, _, host = self.root.partition("://")
        try:
            yield _file_system(self.root), f"{host}/{self.key}".rstrip("/") if scheme == "s3" else f"/{self.key}"
        except RuntimeError as error:  # How hdfs-native reports most failures.
            raise OSError(str(error)) from None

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
        return Status(info.size)

    def iterdir(self) -> Iterator[Self]:
        from pyarrow.fs import FileSelector

        with self._system() as (system, name):
            return iter([self / info.base_name for info in system.get_file_info(FileSelector(name))])

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with self._system() as (system, name):
            system.create_dir(name)

    def unlink(self, missing_ok: bool = True) -> None:
        if self.is_file():
            with self._system() as (system, name):
                system.delete_file(name)

    def open_input(self) -> Any:
        with self._system() as (system, name):
            return system.open_input_file(name)

    def read_bytes(self) -> bytes:
        with self.open_input() as file:
            return bytes(file.read())


@cache
def _file_system(root: str) -> Any:
    raise InputError(f"{root} isn't supported. Use a local or mounted path.")
