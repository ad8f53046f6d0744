"""A checkpoint's manifest."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from sparseloom.checkpoint.files import Location, checksum
from sparseloom.checkpoint.migration import migrate
from sparseloom.errors import CheckpointError, SparseloomError, StorageError

DAMAGED = "The checkpoint is damaged"
FORMAT_VERSION = 2
CHECKPOINT_ID = r"^\d{6,}-[0-9a-f]{8}$"

CheckpointId = Annotated[str, Field(pattern=CHECKPOINT_ID)]


def damaged(path: Location, cause: str) -> CheckpointError:
    return CheckpointError(f"{DAMAGED}: {path} {cause}. Restore it from a copy if there is one.")


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """A file that is missing is damage. One that can't be reached may be whole."""
    try:
        yield
    except SparseloomError:
        raise
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except OSError as error:
        raise StorageError(f"Can't read {path}: {error.strerror or error}") from None


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Document(Entry):
    format_version: int

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1, allow_nan=False).encode() + b"\n"

    @classmethod
    def read(cls, path: Location, expected_checksum: str | None = None) -> Self:
        with reading(path):
            data = path.read_bytes()
        try:
            content = json.loads(data)
            version = int(content["format_version"])
        except (ValueError, KeyError, TypeError):
            raise damaged(path, "can't be parsed") from None
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade Sparseloom."
            )
        if expected_checksum not in (None, checksum(data)):
            raise damaged(path, "doesn't match its checksum")
        try:
            if version < FORMAT_VERSION:
                cls._migrate(content)
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError):
            raise damaged(path, "doesn't hold what it should") from None

    @staticmethod
    def _migrate(content: dict[str, Any]) -> None:
        """Bring an earlier format's content up to date. Only a manifest's has changed."""


class PartEntry(Entry):
    """A file with the rows, of every table, whose ids hash into the `range`th of `ranges` equal ranges."""

    name: str = Field(pattern=r"^rows-[\w-]+\.arrow$")
    range: int
    ranges: int
    size: int
    checksum: str


class Ageing(NamedTuple):
    """The arguments of `kernels.life.age`."""

    minutes: Annotated[int, Field(ge=0, lt=2**31)]
    old: Annotated[float, Field(ge=0, le=1)]
    new: Annotated[float, Field(ge=0, allow_inf_nan=False)]


class TableEntry(Entry):
    rows: int = Field(ge=0)
    settings: dict[str, Any]
    shows: list[int]
    """How many rows have a show below 1, from 1 to below 2, from 2 to below 4, and so on."""
    ageing: list[Ageing]
    """What to apply to the base's rows before this checkpoint's own files."""


class Base(Entry):
    id: CheckpointId
    checksum: str


class Manifest(Document):
    id: CheckpointId
    parent: CheckpointId | None = None
    base: Base | None = None
    """Of an increment, whose files hold only what has changed since."""
    day: str | None = None
    """The day or hour that it finishes."""
    created: str
    environment: dict[str, str]
    step: int
    seed: int
    fingerprint: str
    tables: dict[str, TableEntry]
    parts: list[PartEntry]
    run: dict[str, Any] | None
    """What `train` needs to resume and `load` to predict. None for a store saved on its own."""

    @staticmethod
    def _migrate(content: dict[str, Any]) -> None:
        migrate(content)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def chain(manifest: Manifest, folder: Location) -> list[tuple[Manifest, Location]]:
    """The full checkpoint that this one rests on, then each increment up to it, with their folders."""
    links = [(manifest, folder)]
    while base := links[0][0].base:
        links.insert(
            0, (Manifest.read(folder.parent / base.id / "manifest.json", base.checksum), folder.parent / base.id)
        )
    return links
