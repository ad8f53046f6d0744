"""What every format provides, and the chunks in which rows travel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Ints
from sparseloom.data.formats.spark_vectors import is_vector, to_weighted_ids
from sparseloom.data.options import Escape, FileOrder, Format, Int96Unit, Role
from sparseloom.errors import InputError

CHUNK_ROWS = 1 << 15
CHUNK_BYTES = 16 << 20
SHORT_CELL_BYTES = 64
"""A chunk's rows bound its short cells. What lists and long text take beyond this counts against `CHUNK_BYTES`."""

LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "target", "rating")
UNNAMED = "unnamed column "
MAY_SKIP = "To pass over such rows, use --on-bad-rows skip."


class Options(NamedTuple):
    """How to open files."""

    format: Format | None = None
    names: Sequence[str] | None = None
    """The columns of a file without a header."""
    targets: Sequence[str] = ()
    """When a model is applied, the columns that a file may lack: labels, weight and group."""
    known: Sequence[str] = ()
    """Names that the settings use. They show which line is the header, and their case is preferred to a file's."""
    skip_bad_rows: bool = False
    encoding: str | None = None
    """Of text files. By default each one's is told from its first bytes."""
    file_order: FileOrder = "natural"
    """Within a folder or a glob. In natural order, `part-2` comes before `part-10`."""
    int96_unit: Int96Unit = "us"
    """Of Spark's and Hive's timestamps in Parquet. Nanoseconds overflow before 1677 and after 2262."""
    legacy_encoding: str | None = None
    """Of the text files that turn out not to be Unicode, if a model's training has settled that."""
    escape: Escape | None = None
    """What comes before a quote inside a quoted cell. By default it is told from each file."""
    vectors: bool = False
    """Whether each row is an id and a vector, and may have no header."""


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
        self.stored = []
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
    def stored(self) -> list[str]:
        """Empty if the input is."""
        return self._stored

    @stored.setter
    def stored(self, names: list[str]) -> None:
        self._stored = names
        self._spellings: dict[str, list[str]] = {}
        for name in names:
            self._spellings.setdefault(name.casefold(), []).append(name)

    def _take_columns_from(self, schema: pa.Schema) -> None:
        """Set `stored` from an Arrow schema. The fields of a Spark vector are there for whoever names them."""
        self.stored = flat_names(schema)
        check_names(self.name, self.stored)
        for name in leaf_names(schema):
            self._spellings.setdefault(name.casefold(), [name])

    @property
    def columns(self) -> list[str]:
        return [*self.stored, *(name for name in self.partitions if self._find(name) is None)]

    def _find(self, column: str) -> str | None:
        """The stored column of this name, or else the only one that differs in case."""
        alike = self._spellings.get(column.casefold(), [])
        return column if column in alike else alike[0] if len(alike) == 1 else None

    def _constant(self, column: str) -> str | None:
        return next((value for name, value in self.constants.items() if name.casefold() == column.casefold()), None)

    @property
    def is_nameless(self) -> bool:
        return all(name.startswith(UNNAMED) for name in self.stored)

    def has(self, column: str) -> bool:
        return self._find(column) is not None or self._constant(column) is not None

    def discover(self) -> None:  # noqa: B027
        """Read a keyed input through, since a column may first appear on its last line."""

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All rows in order, with these columns in this order. One that the input lacks is blank."""
        return self._named(self._batches, columns)

    def pieces(self) -> list[RowGroup] | None:
        """None if the rows can only be read from the start."""
        pieces = self._pieces()
        return None if pieces is None else [RowGroup(rows, partial(self._named, read)) for rows, read in pieces]

    def _named(
        self, read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        found = {name: self._find(name) for name in columns}
        constants = {name: value for name in columns if not found[name] and (value := self._constant(name)) is not None}
        own = {name: found[name] or name for name in columns if name not in constants and (found[name] or self.keyed)}
        wanted = list(dict.fromkeys(own.values())) or self.stored[:1]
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


class Chunk(NamedTuple):
    batch: pa.RecordBatch
    rows: Ints
    """Each row's number in its source."""


def regroup(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Join small chunks, since each costs some Python for every column."""
    waiting: list[Chunk] = []
    rows = size = 0
    for chunk in chunks:
        if waiting and (
            rows >= CHUNK_ROWS // 4 or size >= CHUNK_BYTES or chunk.batch.schema != waiting[0].batch.schema
        ):
            yield _join(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(chunk)
        rows, size = rows + len(chunk.rows), size + chunk.batch.get_total_buffer_size()
    if waiting:
        yield _join(waiting)


def _join(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(pa.concat_batches([chunk.batch for chunk in chunks]), np.concatenate([chunk.rows for chunk in chunks]))


def in_parts(chunks: Iterable[Chunk], most_rows: int) -> Iterator[Chunk]:
    """Yield the same rows in chunks of at most this many."""
    for batch, rows in chunks:
        for start in range(0, len(rows), most_rows):
            yield Chunk(batch.slice(start, most_rows), rows[start : start + most_rows])


def split_long(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield a batch in parts whose lists and long text take at most about `CHUNK_BYTES`."""
    short = SHORT_CELL_BYTES * len(batch)
    fits = batch.nbytes <= CHUNK_BYTES or sum(max(each.nbytes - short, 0) for each in batch.columns) <= CHUNK_BYTES
    if fits or len(batch) == 1:
        yield batch
        return
    middle = len(batch) // 2
    yield from split_long(batch[:middle])
    yield from split_long(batch[middle:])


def is_record(kind: pa.DataType) -> bool:
    """Say whether this is a struct whose fields are columns of their own, such as `user.id`."""
    return bool(pa.types.is_struct(kind)) and not is_vector(kind)


def flat_names(fields: Iterable[pa.Field]) -> list[str]:
    """Return the names of the columns that these fields hold."""
    return _names(fields, is_record)


def leaf_names(fields: Iterable[pa.Field]) -> list[str]:
    """Return the `flat_names`, but with each Spark vector's fields in its place."""
    return _names(fields, pa.types.is_struct)


def _names(fields: Iterable[pa.Field], has_columns: Callable[[pa.DataType], bool]) -> list[str]:
    names = []
    for field in fields:
        if has_columns(field.type):
            names += _names(field.flatten(), has_columns)
        elif not field.name.startswith("__index_level_"):  # From pandas.
            names.append(field.name)
    return names


def select(batch: pa.RecordBatch, columns: Sequence[str]) -> pa.RecordBatch:
    """Return some of the `flat_names` or `leaf_names`, in `plain` types."""
    arrays = dict(_with_fields(batch.schema, batch.columns))
    chosen = [to_weighted_ids(arrays[name]) if is_vector(arrays[name].type) else arrays[name] for name in columns]
    return plain(pa.record_batch(chosen, list(columns)))


def _with_fields(fields: Iterable[pa.Field], arrays: Iterable[pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    for field, array in zip(fields, arrays, strict=True):
        if not is_record(field.type):
            yield field.name, array
        if pa.types.is_struct(field.type):
            yield from _with_fields(field.flatten(), array.flatten())


def plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch without dictionaries, views or extension types, which are ways of storing and not kinds of value."""
    schema = pa.schema([(field.name, _plain_type(field.type)) for field in batch.schema])
    if batch.schema.types == schema.types:
        return batch
    return pa.record_batch([_decode(*pair) for pair in zip(batch.columns, schema.types, strict=True)], schema=schema)


def _decode(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if pa.types.is_dictionary(array.type):
        return _decode(array.dictionary, kind).take(array.indices)
    if pa.types.is_list_view(array.type) or pa.types.is_large_list_view(array.type):
        ends = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0)))
        return pa.LargeListArray.from_arrays(ends, _decode(array.flatten(), kind.value_type))
    return _decode(array.storage, kind) if isinstance(array, pa.ExtensionArray) else array.cast(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():  # A UUID's id is that of its text.
        return _plain_type(kind.storage_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if pa.types.is_map(kind):
        return _plain_type(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    listed = is_list(kind) or pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind)
    return pa.large_list(_plain_type(kind.value_type)) if listed else kind


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def check_names(name: str, columns: Sequence[str], hint: str = "") -> None:
    seen: set[str] = set()
    for column in columns:
        if column in seen:
            raise InputError(f'{name} has two columns named "{column}". Rename one{hint}.')
        seen.add(column)
