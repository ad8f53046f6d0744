"""The settings that say how data is read: the same whether they come as flags, keywords or TOML."""

import numbers
import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from sparseloom.data.options import DecimalSeparator, Escape, FileOrder, Format, Int96Unit, Role, Task, Transform


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, numbers.Integral) else value


def _listed(value: Any) -> Any:
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else value


Names = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
Separator = Annotated[str, Field(min_length=1)]
Word = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda value: str(value) if isinstance(value, numbers.Number) else value)
]
Words = Annotated[
    tuple[Word, ...], BeforeValidator(lambda value: [value] if isinstance(value, float) else split_commas(value))
]
OnBadRows = Literal["error", "skip"]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ColumnReading(Settings):
    role: Role | Literal["ignore"] | None = None
    transform: Transform | None = None
    table: Annotated[str, Field(min_length=1)] | None = None
    length: Annotated[int, Field(ge=1, le=4096)] | None = None
    """How many of a sequence's newest ids are kept."""
    separator: Separator | None = None
    pad: Word | None = None


class LabelReading(Settings):
    task: Task | None = None
    only_if: str | None = None
    """Another label. Where that isn't 1, this one counts as blank."""
    positive: Word | None = None


class Reading(Settings):
    label: Names = ()
    weight: str | None = None
    group: str | None = None
    task: Task | None = None
    positive: Word | None = None

    format: Format | None = None
    encoding: Annotated[str, Field(min_length=1)] | None = None
    legacy_encoding: Annotated[str, Field(min_length=1)] | None = None
    """Of the text files that turn out not to be Unicode. By default it is told from each one."""
    escape: Escape | None = None
    on_bad_rows: OnBadRows | None = None
    decimal: DecimalSeparator | None = None
    separator: Separator | None = None
    missing: Words = ()
    """Further words for a missing value."""
    pad: Word | None = None
    """The id that lists are padded with, or "none". By default each column's lists tell."""
    fold: Names = ()
    join: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Each is FILE:KEY or FILE:KEY=COLUMN."""
    allow_unmatched: bool = False
    file_order: FileOrder | None = None
    int96_unit: Int96Unit | None = None

    column_names: Names | None = None
    features: Names | None = None
    categorical: Names = ()
    numeric: Names = ()
    multi: Names = ()
    weighted: Names = ()
    sequence: Names = ()
    """Each is COLUMN or COLUMN:TABLE."""
    ignore: Names = ()
