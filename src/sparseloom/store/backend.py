"""The line between a store's interface and the place where its rows live."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from sparseloom.checkpoint.manifest import Manifest, PartEntry
from sparseloom.checkpoint.parts import Rows
from sparseloom.kernels.jit import Floats
from sparseloom.store.keys import Keys, Update
from sparseloom.store.spec import TableSpec


class Digest(NamedTuple):
    """A table's content in three numbers. Those of its parts add up to the whole's, modulo 2**64."""

    rows: int
    first: int
    second: int


class Backend(Protocol):
    """Holds rows. Each call covers any number of tables, and one that refuses its arguments has changed nothing."""

    @property
    def seed(self) -> int: ...

    @property
    def step(self) -> int:
        """How many pushes have been applied."""

    @property
    def specs(self) -> Mapping[str, TableSpec]: ...

    @property
    def checkpoints(self) -> Mapping[str, str]:
        """The checkpoint that these rows were last saved as or restored from, by folder, the most recent last."""

    def remember(self, folder: str, checkpoint: str) -> None: ...

    def create(self, specs: Mapping[str, TableSpec], values: Mapping[str, Floats]) -> list[str]:
        """Add the tables that don't exist yet, and return their names. The others must have these settings.

        `values` has the first rows, [rows, dim], of those that are dense parameters.
        """

    def pull(self, requests: Sequence[Keys], train: bool) -> list[Floats]: ...

    def push(self, updates: Sequence[Update]) -> None:
        """One step. No table may be in two of the updates."""

    def assign(self, keys: Keys, values: Floats) -> None: ...

    def size(self, name: str) -> int: ...

    def digest(self, name: str) -> Digest: ...

    def export(self, name: str) -> Rows:
        """A copy of all of a table's rows."""

    def replace(self, name: str, rows: Rows) -> None:
        """Make these a table's only rows."""

    def save(self, folder: Path) -> tuple[list[PartEntry], dict[str, Digest], int]:
        """Write all rows into a checkpoint's folder. Returns the files, and the digests and step of the same moment."""

    def restore(self, manifest: Manifest, folder: Path, specs: Mapping[str, TableSpec]) -> None:
        """Become the checkpoint."""

    def close(self) -> None: ...
