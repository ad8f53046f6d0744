"""How a client learns where the shards are: from a list, or from a job's variables. See `etcd` for a third way."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from sparseloom.errors import InputError
from sparseloom.remote.address import Address

_ROLE_VARIABLES = ("ps_hosts", "worker_hosts", "job_name", "task_index")


class Discovery(Protocol):
    """A source of the shards' addresses."""

    @property
    def numbered(self) -> bool:
        """Whether the order of the addresses is the shards' own, and not just one client's."""

    def addresses(self) -> list[Address]:
        """Return every shard's address, or raise `RetryableError` while any is unknown."""

    def last_folder(self) -> str | None:
        """Return the folder in which the shards last saved or restored, if it is known."""

    def remember(self, folder: str) -> None:
        """Keep the answer to `last_folder`."""


class StaticDiscovery:
    """The `Discovery` of shards that the user has listed, as in "h1:7001,h2:7001"."""

    numbered = False

    def __init__(self, addresses: str | Sequence[str]) -> None:
        if isinstance(addresses, str):
            addresses = addresses.split(",")
        self._addresses = [Address.parse(address) for address in addresses]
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
    """This process's number among the shards or among the workers."""

    @classmethod
    def from_environment(cls, job_name: str, alternative: str) -> Self:
        """Read the variables, whose names may be in lower or upper case.

        Args:
            job_name: What this process is: "ps" for a shard, or "worker".
            alternative: What the user can do in place of setting them, such as "Give --listen".
        """
        variables = {name: os.environ.get(name) or os.environ.get(name.upper()) or "" for name in _ROLE_VARIABLES}
        missing = [name for name, value in variables.items() if not value]
        if missing:
            raise InputError(f"{alternative}, or set the variables {', '.join(missing)}.")
        if variables["job_name"] != job_name:
            raise InputError(f'job_name is "{variables["job_name"]}", and this is for "{job_name}".')

        shards = variables["ps_hosts"].split(",")
        workers = variables["worker_hosts"].split(",")
        num_tasks = len(shards) if job_name == "ps" else len(workers)
        task_index = variables["task_index"]
        if not task_index.isdecimal() or int(task_index) >= num_tasks:
            raise InputError(f'task_index is "{task_index}", and must be from 0 to {num_tasks - 1}.')
        return cls(shards, len(workers), int(task_index))
