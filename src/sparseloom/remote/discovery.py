"""Where the shards are."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from sparseloom.errors import InputError
from sparseloom.remote.address import Address


class Discovery(Protocol):
    @property
    def numbered(self) -> bool:
        """Whether the order of the addresses is the shards' own, and not just one client's."""

    def addresses(self) -> list[Address]:
        """Raises NoAnswer while any is unknown."""

    def last_folder(self) -> str | None:
        """Where the shards last saved or restored, if the directory keeps that."""

    def remember(self, folder: str) -> None: ...


class StaticDiscovery:
    numbered = False

    def __init__(self, addresses: str | Sequence[str]) -> None:
        self._addresses = list(map(Address.parse, addresses.split(",") if isinstance(addresses, str) else addresses))
        self._folder: str | None = None
        if not self._addresses:
            raise InputError("The list of shards is empty.")

    def addresses(self) -> list[Address]:
        return self._addresses

    def last_folder(self) -> str | None:
        return self._folder

    def remember(self, folder: str) -> None:
        self._folder = folder


class Role(NamedTuple):
    """This process's place in a job, by the variables that TensorFlow's parameter servers were started with."""

    shards: list[str]
    num_workers: int
    task_index: int

    @classmethod
    def from_environment(cls, job_name: str, otherwise: str) -> Self:
        names = ("ps_hosts", "worker_hosts", "job_name", "task_index")
        found = {name: os.environ.get(name) or os.environ.get(name.upper()) or "" for name in names}
        if missing := [name for name in names if not found[name]]:
            raise InputError(f"{otherwise}, or set the variables {', '.join(missing)}.")
        if found["job_name"] != job_name:
            raise InputError(f'job_name is "{found["job_name"]}", and this is for "{job_name}".')
        shards, workers = found["ps_hosts"].split(","), found["worker_hosts"].split(",")
        count = len(shards if job_name == "ps" else workers)
        if not found["task_index"].isdecimal() or int(found["task_index"]) >= count:
            raise InputError(f'task_index is "{found["task_index"]}", and must be from 0 to {count - 1}.')
        return cls(shards, len(workers), int(found["task_index"]))
