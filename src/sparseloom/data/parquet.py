"""Parquet files, which can be read in place a row group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.data.base import CHUNK_ROWS, Piece, check_names, file_digest, plain
from sparseloom.errors import InputError

MAGIC = b"PAR1"


class ParquetInput:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        with self._reading(), pq.ParquetFile(path) as file:
            self._metadata, names = file.metadata, file.schema_arrow.names
        self.columns: list[str] = [name for name in names if not name.startswith("__index_level_")]  # From pandas.
        self.estimated_rows: int | None = self._metadata.num_rows
        check_names(self.name, self.columns)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{self.name} is cut off or damaged ({cause}). Fetch or write it again.") from None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for piece in self.pieces():
            yield from piece.read(columns)

    def pieces(self) -> list[Piece]:
        groups = range(self._metadata.num_row_groups)
        return [Piece(self._metadata.row_group(group).num_rows, partial(self._read, group)) for group in groups]

    def _read(self, group: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # With a buffer size, pages are read as they are needed, however large the row group.
        options = {"metadata": self._metadata, "buffer_size": 1 << 18, "pre_buffer": False}
        with self._reading(), pq.ParquetFile(self._path, page_checksum_verification=True, **options) as file:
            for batch in file.iter_batches(CHUNK_ROWS, [group], list(columns), use_threads=False):
                yield plain(batch.select(columns))

    def locate(self, row: int) -> str:
        return f"{self.name} row {row + 1}"

    def digest(self) -> str:
        return file_digest(self._path)
