"""Parquet, which can be read in place a row group at a time, and Arrow's own files and streams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.data.base import CHUNK_ROWS, Input, Options, Piece, check_names, flat_names, select
from sparseloom.data.content import Content

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"


class ParquetInput(Input):
    format = "Parquet"

    def __init__(self, content: Content, options: Options) -> None:
        super().__init__(content.name)
        self._content = content
        with content.seekable() as stream, pq.ParquetFile(stream) as file:
            self._metadata, schema = file.metadata, file.schema_arrow
        self._owners = {name: field.name for field in schema for name in flat_names([field])}
        self.stored, self.estimated_rows = flat_names(schema), self._metadata.num_rows
        check_names(self.name, self.stored)

    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._read(range(self._metadata.num_row_groups), columns)

    def _pieces(self) -> list[Piece] | None:
        groups = range(self._metadata.num_row_groups)
        pieces = [Piece(self._metadata.row_group(group).num_rows, partial(self._read, [group])) for group in groups]
        return None if self._content.compression else pieces

    def _read(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # With a buffer size, pages are read as they are needed, however large the row group.
        options = {"metadata": self._metadata, "buffer_size": 1 << 18, "pre_buffer": False}
        owners = list(dict.fromkeys(self._owners[name] for name in columns))
        with self._content.seekable() as stream:
            file = pq.ParquetFile(stream, page_checksum_verification=True, **options)
            for group in groups:
                for batch in file.iter_batches(CHUNK_ROWS, [group], owners, use_threads=False):
                    yield select(batch, columns)

    def digest(self) -> str:
        return self._content.digest()


class ArrowInput(Input):
    format = "Arrow"

    def __init__(self, content: Content, options: Options) -> None:
        super().__init__(content.name)
        self._content, self._is_file = content, content.start().startswith(ARROW_FILE)
        with self._open() as (schema, _):
            self.stored = flat_names(schema)
        check_names(self.name, self.stored)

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
        with self._open() as (_, batches):
            for batch in batches:
                batch.validate(full=True)  # Arrow trusts a file's offsets, and so do the kernels.
                for start in range(0, batch.num_rows, CHUNK_ROWS):
                    yield select(batch.slice(start, CHUNK_ROWS), columns)

    def digest(self) -> str:
        return self._content.digest()
