"""A checkpoint's manifest: its tables, its files of rows, and the checkpoint that it is an increment on."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from sparseloom.checkpoint import migration
from sparseloom.checkpoint.damage import damaged
from sparseloom.checkpoint.document import FORMAT_VERSION as FORMAT_VERSION
from sparseloom.checkpoint.document import Document, Entry
from sparseloom.fs.files import Location

MANIFEST_FILE = "manifest.json"
CHECKPOINT_ID = r"^[0-9]{6,18}-[0-9a-f]{8}$"
"""A checkpoint's number within its folder, and a random part that tells it from another writer's."""

CheckpointId = Annotated[str, Field(pattern=CHECKPOINT_ID)]

_ID_BYTES = 8


class PartEntry(Entry):
    """A file with the rows, of every table, whose ids hash into the `range`th of `ranges` equal ranges."""

    name: str = Field(pattern=r"^rows-[\w-]+\.arrow$")
    range: int = Field(ge=0)
    ranges: int = Field(le=2**32)
    size: int = Field(ge=0)
    """In bytes."""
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
    """One table as of this checkpoint, with the rows that its bases hold."""

    rows: int = Field(ge=0)
    settings: dict[str, Any]
    """The table's `TableSpec`, as a dict."""
    shows: list[int]
    """How many rows have a show below 1, from 1 to below 2, from 2 to below 4, and so on."""
    ageing: list[Ageing]
    """What to apply to the base's rows before this checkpoint's own files."""


class Base(Entry):
    """The checkpoint that an increment rests on, and the checksum of that one's manifest."""

    id: CheckpointId
    checksum: str


class Manifest(Document):
    """All of one checkpoint but its rows and its attachments."""

    id: CheckpointId
    parent: CheckpointId | None = None
    """The checkpoint that its store last saved or restored."""
    base: Base | None = None
    """Of an increment, whose files hold only what has changed since."""
    day: str | None = None
    """The day or hour that it finishes."""
    created: str
    environment: dict[str, str]
    """As `repro.environment.describe` gave it."""
    step: int = Field(ge=0, lt=2**63)
    seed: int
    fingerprint: str
    tables: dict[str, TableEntry]
    parts: list[PartEntry]
    run: dict[str, Any] | None
    """What `train` needs to resume and `load` to predict. None for a store saved on its own."""

    @staticmethod
    def migrate(content: dict[str, Any]) -> None:
        migration.migrate(content)

    @property
    def size(self) -> int:
        """The bytes of its own files of rows, without its bases'."""
        return sum(part.size for part in self.parts)


class ChainLink(NamedTuple):
    """One of the checkpoints whose files together hold an increment's rows."""

    manifest: Manifest
    folder: Location


def read_chain(manifest: Manifest, folder: Location) -> list[ChainLink]:
    """Return the full checkpoint that this one rests on, and then each increment up to this one."""
    chain = [ChainLink(manifest, folder)]
    base = manifest.base
    while base is not None:
        base_folder = folder.parent / base.id
        base_manifest = Manifest.read(base_folder / MANIFEST_FILE, base.checksum)
        chain.insert(0, ChainLink(base_manifest, base_folder))
        base = base_manifest.base

    # Readers make room for the stated rows before they read any. Each takes at least the bytes of its id.
    stated_rows = sum(table.rows for table in manifest.tables.values())
    if _ID_BYTES * stated_rows > sum(link.manifest.size for link in chain):
        raise damaged(folder / MANIFEST_FILE, "states more rows than its files can hold")
    return chain
