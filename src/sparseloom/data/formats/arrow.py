"""Parquet, which can be read in place a row group at a time, and Arrow's own files and streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.data.formats.arrow_types import flat_names, leaf_names, select
from sparseloom.data.formats.base import Reader, RowGroup
from sparseloom.data.formats.chunks import CHUNK_BYTES, CHUNK_ROWS, SHORT_CELL_BYTES, split_long
from sparseloom.data.formats.file_reader import LONGEST_RECORD, FileReader
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError
from sparseloom.kernels.parse.records import LONGEST_LIST

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

_ID_BYTES = 8
_UNCHECKED_BYTES = 128 << 20
"""A row group's column up to this size is decoded whatever it holds, so that a bad cell is reported at its row."""
_MOST_IDS_PER_BYTE = 1024
"""Before compression. Only runs of thousands of one id are stored so tightly."""


class ParquetReader(Reader):
    format = "Parquet"

    def __init__(self, content: FileReader, options: Options) -> None:
        super().__init__(content.name)
        self._content = content
        self._int96_unit = options.int96_unit
        with content.seekable() as stream, pq.ParquetFile(stream) as file:
            self._metadata, schema = file.metadata, file.schema_arrow
        self._take_columns_from(schema)
        self.estimated_rows = self._metadata.num_rows

        self._owners = {name: field.name for field in schema for name in (*flat_names([field]), *leaf_names([field]))}
        """The top-level field that holds each column."""
        self._leaves: dict[str, range] = {}
        """The numbers of each top-level field's column chunks."""
        first = 0
        for field in schema:
            self._leaves[field.name] = range(first, first + _count_leaves(field.type))
            first = self._leaves[field.name].stop

    def origin(self) -> dict[str, Any]:
        """Return what another process needs to read the same rows, as JSON."""
        return {
            "path": str(self._content.path.absolute()),
            "version": self._content.version,
            "constants": self.constants,
            "int96_unit": self._int96_unit,
        }

    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._read(range(self._metadata.num_row_groups), columns)

    def _pieces(self) -> list[RowGroup] | None:
        groups = range(self._metadata.num_row_groups)
        pieces = [RowGroup(self._metadata.row_group(group).num_rows, partial(self._read, [group])) for group in groups]
        return None if self._content.compression else pieces

    def _read(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        owners = self._owners_of(columns)
        with self._content.seekable() as stream:
            file = pq.ParquetFile(
                stream,
                metadata=self._metadata,
                buffer_size=1 << 18,  # So pages are read as they are needed, however large the row group.
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=self._int96_unit,
            )
            for group in groups:
                with _within_memory(self.name):
                    batches = file.iter_batches(self._batch_rows(group, owners), [group], owners, use_threads=False)
                    for batch in self._content.unchanged(batches):
                        yield from split_long(select(batch, columns))

    def _owners_of(self, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self._owners[name] for name in columns))

    def _batch_rows(self, group: int, owners: Sequence[str]) -> int:
        """Return how many of a row group's rows to decode at a time."""
        rows: int = self._metadata.row_group(group).num_rows
        size = self._long_cell_bytes(group, owners)
        return CHUNK_ROWS if size <= CHUNK_BYTES else max(min(rows * CHUNK_BYTES // size, CHUNK_ROWS), 1)

    def long_cell_bytes(self, columns: Sequence[str]) -> list[int]:
        owners = self._owners_of(list(filter(None, map(self._find, columns))))
        return [self._long_cell_bytes(group, owners) for group in range(self._metadata.num_row_groups)]

    def _long_cell_bytes(self, group: int, owners: Sequence[str]) -> int:
        """Go by the footer, and refuse cells that it shows to be too long: a few bytes can decode to gigabytes."""
        row_group = self._metadata.row_group(group)
        rows = row_group.num_rows
        total = 0
        for owner in owners:
            for leaf in self._leaves[owner]:
                chunk = row_group.column(leaf)
                ids, stored_bytes = chunk.num_values, chunk.total_uncompressed_size
                size = max(_ID_BYTES * ids, stored_bytes)
                if size > _UNCHECKED_BYTES and (fault := _oversize(rows, ids, stored_bytes)):
                    raise InputError(
                        f'{self.name} row group {group + 1}: column "{owner}" {fault}. Shorten its cells, or name it '
                        "in --ignore."
                    )
                total += max(size - SHORT_CELL_BYTES * rows, 0)
        return total

    def digest(self) -> str:
        return self._content.digest()


def _oversize(rows: int, ids: int, stored_bytes: int) -> str | None:
    """Return the limit that one column of a row group is beyond, if any."""
    if ids > rows * LONGEST_LIST:
        return f"has {ids:,} ids in {rows:,} row(s), and the limit for a list is {LONGEST_LIST:,}"
    if ids > rows * _MOST_IDS_PER_BYTE and ids > stored_bytes * _MOST_IDS_PER_BYTE:
        return f"has lists of {ids:,} ids in {stored_bytes:,} bytes, and the limit is {_MOST_IDS_PER_BYTE:,} a byte"
    if stored_bytes > rows * LONGEST_RECORD:
        return f"has {stored_bytes:,} bytes in {rows:,} row(s), and the limit for a cell is {LONGEST_RECORD:,}"
    return None


def _count_leaves(kind: pa.DataType) -> int:
    """Return the number of Parquet's own columns in which a type is stored."""
    if isinstance(kind, pa.BaseExtensionType):
        return _count_leaves(kind.storage_type)
    return sum(_count_leaves(kind.field(number).type) for number in range(kind.num_fields)) or 1


@contextmanager
def _within_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"There isn't memory to decode one batch of {name}. Write it in smaller batches, and check that no list "
            f"has more than the limit of {LONGEST_LIST:,} ids."
        ) from None


class ArrowReader(Reader):
    format = "Arrow"

    def __init__(self, content: FileReader, options: Options) -> None:
        super().__init__(content.name)
        self._content, self._is_file = content, content.start().startswith(ARROW_FILE)
        with self._open() as (schema, _):
            self._take_columns_from(schema)

    @contextmanager
    def _open(self) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
        with self._content.seekable() as stream:
            if self._is_file:
                file = pa.ipc.open_file(stream)
                yield file.schema, map(file.get_batch, range(file.num_record_batches))
            else:
                reader = pa.ipc.open_stream(stream)
                yield reader.schema, iter(reader)

    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as (_, batches), _within_memory(self.name):
            for batch in self._content.unchanged(batches):
                batch.validate(full=True)  # Arrow trusts a file's offsets, and so do the kernels.
                for start in range(0, batch.num_rows, CHUNK_ROWS):
                    yield from split_long(select(batch.slice(start, CHUNK_ROWS), columns))

    def digest(self) -> str:
        return self._content.digest()
