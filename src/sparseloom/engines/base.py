"""What an engine does, and what it hands to each process."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol, Self

from sparseloom.fs.files import Location
from sparseloom.remote.auth import JobSecret


@dataclass(frozen=True)
class LaunchSpec:
    """All that a process needs to join a job. It holds the job's secret, so it never goes on a command line."""

    role: Literal["shard", "worker"]
    number: int
    control: str
    secret: JobSecret
    timeout: float
    threads: int | None
    gpu: bool = False
    """Whether the job's workers each need one."""
    roots: Sequence[str] = ()
    """The folders under which a shard may read and write."""

    @property
    def name(self) -> str:
        return f"{self.role} {self.number}"

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**{**fields, "secret": JobSecret(**fields["secret"])})


class Processes(Protocol):
    def ended(self) -> str | None:
        """How one of them has ended, if any has."""

    def stop(self) -> None:
        """End them all, however they are stuck. May be called again, and from any thread."""


class Engine(Protocol):
    host: str
    """Where the processes can reach this one."""
    tls: bool

    def start(self, tickets: Sequence[LaunchSpec]) -> Processes:
        """Run `node.run(ticket)` for each, in a process of its own."""

    def write_frame(self, data: Any, folder: Location) -> bool:
        """If `data` is this engine's kind of frame, write its rows in order to Parquet files in a new folder."""
