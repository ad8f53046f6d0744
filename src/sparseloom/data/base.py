"""What every format provides, and the chunks in which rows travel."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from sparseloom.errors import InputError
from sparseloom.kernels.jit import Ints

CHUNK_ROWS = 1 << 15
_CHUNK_BYTES = 16 << 20


class Piece(NamedTuple):
    """Consecutive rows that can be read without reading those before them."""

    rows: int
    read: Callable[[Sequence[str]], Iterable[pa.RecordBatch]]


class Input(Protocol):
    """One file or frame."""

    name: str
    columns: list[str]
    """Empty if the input is."""
    estimated_rows: int | None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """All rows in order, with these columns in this order."""

    def pieces(self) -> list[Piece] | None:
        """None if the rows can only be read from the start."""

    def locate(self, row: int) -> str:
        """Where a user would find the row with this number, counted from 0."""

    def digest(self) -> str:
        """Changes when the content does."""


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
            rows >= CHUNK_ROWS // 2 or size >= _CHUNK_BYTES or chunk.batch.schema != waiting[0].batch.schema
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


def plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch without dictionaries, views or extension types, which are ways of storing and not kinds of value."""
    schema = pa.schema([(field.name, _plain_type(field.type)) for field in batch.schema])
    if batch.schema.types == schema.types:
        return batch
    return pa.record_batch([_decode(*pair) for pair in zip(batch.columns, schema.types, strict=True)], schema=schema)


def _decode(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return _decode(array.dictionary, kind).take(array.indices)
    return _decode(array.storage, kind) if isinstance(array, pa.ExtensionArray) else array.cast(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind) or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return pa.large_list(_plain_type(kind.value_type)) if is_list(kind) else kind


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def check_names(name: str, columns: Sequence[str], hint: str = "") -> None:
    seen: set[str] = set()
    for column in columns:
        if column in seen:
            raise InputError(f'{name} has two columns named "{column}". Rename one{hint}.')
        seen.add(column)


def file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
