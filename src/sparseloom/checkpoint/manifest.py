"""The two JSON documents of the format: a checkpoint's manifest, and the head that points at checkpoints."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sparseloom.checkpoint.files import Location, checksum
from sparseloom.errors import CheckpointError

FORMAT_VERSION = 1
CHECKPOINT_ID = r"^\d{6,}-[0-9a-f]{8}$"

CheckpointId = Annotated[str, Field(pattern=CHECKPOINT_ID)]


def damaged(path: Location, cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {path} {cause}. Restore it from a copy, or train again.")


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Document(_Model):
    format_version: int

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1, allow_nan=False).encode() + b"\n"

    @classmethod
    def read(cls, path: Path, expected_checksum: str | None = None) -> Self:
        try:
            data = path.read_bytes()
            content = json.loads(data)
            version = int(content["format_version"])
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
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
            return cls.model_validate(content)
        except ValidationError:
            raise damaged(path, "doesn't hold what it should") from None


class PartEntry(_Model):
    """A file with the rows, of every table, whose ids hash into the `range`th of `ranges` equal ranges."""

    name: str = Field(pattern=r"^rows-[\w-]+\.arrow$")
    range: int
    ranges: int
    size: int
    checksum: str


class TableEntry(_Model):
    rows: int = Field(ge=0)
    settings: dict[str, Any]


class Manifest(Document):
    id: CheckpointId
    parent: CheckpointId | None
    created: str
    environment: dict[str, str]
    step: int
    seed: int
    fingerprint: str
    tables: dict[str, TableEntry]
    parts: list[PartEntry]
    run: dict[str, Any] | None
    """What `train` needs to resume and `load` to predict. None for a store saved on its own."""


class Kept(_Model):
    step: int
    checksum: str


class Head(Document):
    """Replacing this file is what publishes a checkpoint."""

    latest: CheckpointId | None
    best: CheckpointId | None
    checkpoints: dict[CheckpointId, Kept]

    @model_validator(mode="after")
    def _points_at_kept_checkpoints(self) -> Self:
        if any(name not in (self.checkpoints or [None]) for name in (self.latest, self.best)):
            raise ValueError("latest and best must be among the checkpoints")
        return self
