"""A checkpoint's manifest."""

import json
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sparseloom.checkpoint.damage import damaged, interpreting, reading
from sparseloom.checkpoint.migration import migrate
from sparseloom.errors import CheckpointError
from sparseloom.fs import files
from sparseloom.fs.files import Location

FORMAT_VERSION = 2
CHECKPOINT_ID = r"^[0-9]{6,18}-[0-9a-f]{8}$"

_LARGE_FILE = 64 << 20
"""Bytes. A larger file is read into memory only once it has passed its checksum."""
_LARGEST_FILE = 4 << 30
_MOST_VALUES = 5_000_000
"""In one document. Parsed, each takes up to a hundred bytes."""

CheckpointId = Annotated[str, Field(pattern=CHECKPOINT_ID)]


def read_whole(path: Location, expected_checksum: str | None) -> bytes:
    """Return a file's content, unless it is too large to be what it should. The caller verifies what it gets."""
    with reading(path), files.open_input(path) as file:
        size = file.size()
        if size > (_LARGEST_FILE if expected_checksum else _LARGE_FILE):
            raise damaged(path, f"is too large, with {size:,} bytes")
        if size > _LARGE_FILE:
            if files.checksum_of_file(file) != expected_checksum:
                raise damaged(path, "doesn't match its checksum")
            file.seek(0)
        return bytes(file.read(size))


def _has_too_many_values(document: bytes) -> bool:
    """Each value in JSON follows a comma or a bracket, so they can be counted without parsing."""
    return sum(map(document.count, b",[{")) > _MOST_VALUES


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Document(Entry):
    format_version: int = Field(ge=1)

    def encode(self) -> bytes:
        data = json.dumps(self.model_dump(mode="json"), indent=1, allow_nan=False).encode() + b"\n"
        if _has_too_many_values(data):  # It could never be read back.
            raise CheckpointError(
                f"A checkpoint's manifest holds up to {_MOST_VALUES:,} values, and this one needs more. Use fewer "
                "tables, or go on in a new folder with --init-from, which leaves the run's history behind."
            )
        return data

    @classmethod
    def read(cls, path: Location, expected_checksum: str | None = None) -> Self:
        data = read_whole(path, expected_checksum)
        if _has_too_many_values(data):
            raise damaged(path, f"has more than {_MOST_VALUES:,} values")
        with interpreting(path):
            try:
                content = json.loads(data)
            except ValueError:
                raise damaged(path, "can't be parsed" if data else "is empty") from None
            version = int(content["format_version"])
            if version > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade Sparseloom."
                )
            if expected_checksum not in (None, files.checksum(data)):
                raise damaged(path, "doesn't match its checksum")
            if version < FORMAT_VERSION:
                cls._migrate(content)
            return cls.model_validate(content)

    @staticmethod
    def _migrate(content: dict[str, Any]) -> None:
        """Bring an earlier format's content up to date. Only a manifest's has changed."""


class PartEntry(Entry):
    """A file with the rows, of every table, whose ids hash into the `range`th of `ranges` equal ranges."""

    name: str = Field(pattern=r"^rows-[\w-]+\.arrow$")
    range: int = Field(ge=0)
    ranges: int = Field(le=2**32)
    size: int = Field(ge=0)
    checksum: str

    @model_validator(mode="after")
    def _is_one_of_the_ranges(self) -> Self:
        if self.range >= self.ranges:
            raise ValueError("range must be below ranges")
        return self


class Ageing(NamedTuple):
    """The arguments of `kernels.table.eviction.age`, or with `fading` that of `kernels.table.eviction.fade`."""

    minutes: Annotated[int, Field(ge=0, lt=2**31)]
    old: Annotated[float, Field(ge=0, le=1)]
    new: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    fading: Annotated[int, Field(ge=0, le=255)] = 0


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
    step: int = Field(ge=0, lt=2**63)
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


def read_chain(manifest: Manifest, folder: Location) -> list[tuple[Manifest, Location]]:
    """The full checkpoint that this one rests on, then each increment up to it, with their folders."""
    links = [(manifest, folder)]
    while base := links[0][0].base:
        links.insert(
            0, (Manifest.read(folder.parent / base.id / "manifest.json", base.checksum), folder.parent / base.id)
        )
    # Readers make room for the stated rows before they read any. Each takes at least the bytes of its id.
    if 8 * sum(table.rows for table in manifest.tables.values()) > sum(link.size for link, _ in links):
        raise damaged(folder / "manifest.json", "states more rows than its files can hold")
    return links
