"""What every format provides, and the chunks in which rows travel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import pyarrow as pa

from sparseloom.data.formats.arrow_types import flat_names, leaf_names
from sparseloom.data.options import Role
from sparseloom.errors import InputError

LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "target", "rating")
UNNAMED = "unnamed column "
MAY_SKIP = "To pass over such rows, use --on-bad-rows skip."


class RowGroup(NamedTuple):
    """Consecutive rows that can be read without reading those before them."""

    rows: int
    read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]]


class Skipped:
    """The bad rows that were passed over. Data is read several times, so the longest pass counts."""

    def __init__(self) -> None:
        self.count, self.first = 0, ""

    def note(self, so_far: int, first: Callable[[], str]) -> None:
        self.count, self.first = max(self.count, so_far), self.first or first()


class Reader(ABC):
    """One file or frame. A format sets `stored` and gives those columns' batches."""

    format: str
    keyed = False
    """Whether each record names its own columns, so that one which is absent is blank."""
    sparse = False
    """Whether the format has no way to write a blank, so that even a column which no record has is one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.stored_columns = []
        self.estimated_rows: int | None = None
        self.constants: dict[str, str] = {}
        """Further columns, from folders named `column=value`."""
        self.partitions: list[str] = []
        """The constants that count among `columns`. The others are there for whoever names them."""
        self.skipped = Skipped()
        self.legacy_encoding: str | None = None
        """The encoding that a text file is taken to have, if it isn't Unicode and the user hasn't named one."""

        # What the format itself says of its columns.
        self.roles: dict[str, Role | Literal["weight", "ignore"]] = {}
        self.tables: dict[str, str] = {}

    @property
    def stored_columns(self) -> list[str]:
        """Empty if the input is."""
        return self._stored

    @stored_columns.setter
    def stored_columns(self, names: list[str]) -> None:
        self._stored = names
        self._spellings: dict[str, list[str]] = {}
        for name in names:
            self._spellings.setdefault(name.casefold(), []).append(name)

    def _take_columns_from(self, schema: pa.Schema) -> None:
        """Set `stored` from an Arrow schema. The fields of a Spark vector are there for whoever names them."""
        self.stored_columns = flat_names(schema)
        check_names(self.name, self.stored_columns)
        for name in leaf_names(schema):
            self._spellings.setdefault(name.casefold(), [name])

    @property
    def columns(self) -> list[str]:
        return [*self.stored_columns, *(name for name in self.partitions if self._find(name) is None)]

    def _find(self, column: str) -> str | None:
        """The stored column of this name, or else the only one that differs in case."""
        alike = self._spellings.get(column.casefold(), [])
        return column if column in alike else alike[0] if len(alike) == 1 else None

    def _constant(self, column: str) -> str | None:
        return next((value for name, value in self.constants.items() if name.casefold() == column.casefold()), None)

    @property
    def is_nameless(self) -> bool:
        return all(name.startswith(UNNAMED) for name in self.stored_columns)

    def has(self, column: str) -> bool:
        return self._find(column) is not None or self._constant(column) is not None

    def discover(self) -> None:  # noqa: B027
        """Read a keyed input through, since a column may first appear on its last line."""

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All rows in order, with these columns in this order. One that the input lacks is blank."""
        return self._named(self._batches, columns)

    def row_groups(self) -> list[RowGroup] | None:
        """None if the rows can only be read from the start."""
        pieces = self._pieces()
        return None if pieces is None else [RowGroup(rows, partial(self._named, read)) for rows, read in pieces]

    def _named(
        self, read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        found = {name: self._find(name) for name in columns}
        constants = {name: value for name in columns if not found[name] and (value := self._constant(name)) is not None}
        own = {name: found[name] or name for name in columns if name not in constants and (found[name] or self.keyed)}
        wanted = list(dict.fromkeys(own.values())) or self.stored_columns[:1]
        for batch in read(wanted):
            if wanted == list(columns) == list(own):
                yield batch
                continue
            arrays = [
                batch[own[name]] if name in own else pa.repeat(constants.get(name), len(batch)) for name in columns
            ]
            yield pa.record_batch(arrays, list(columns)) if columns else batch.select([])

    @abstractmethod
    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...

    def _pieces(self) -> list[RowGroup] | None:
        return None

    def long_cell_bytes(self, columns: Sequence[str]) -> list[int]:
        """Estimate for each piece what these columns take beyond `SHORT_CELL_BYTES` a cell, if that is known."""
        return []

    def locate(self, row: int) -> str:
        """Where a user would find the row with this number, counted from 0."""
        return f"{self.name} row {row + 1}"

    @abstractmethod
    def digest(self) -> str:
        """Changes when the content does."""


def shared_legacy_encoding(readers: Iterable[Reader]) -> str | None:
    """Return the encoding of the text files that aren't Unicode, if there are any.

    Guesses that differ are refused. One of them is probably wrong, and one word would then be two ids.
    """
    guessed = [reader for reader in readers if reader.legacy_encoding]
    if not guessed:
        return None
    first = guessed[0]
    for other in guessed:
        if other.legacy_encoding != first.legacy_encoding:
            raise InputError(
                f"{first.name} seems to be in {first.legacy_encoding}, but {other.name} in {other.legacy_encoding}. "
                "If the files have one encoding, name it with --encoding. Otherwise save them as UTF-8."
            )
    return first.legacy_encoding


def check_names(name: str, columns: Sequence[str], hint: str = "") -> None:
    seen: set[str] = set()
    for column in columns:
        if column in seen:
            raise InputError(f'{name} has two columns named "{column}". Rename one{hint}.')
        seen.add(column)
