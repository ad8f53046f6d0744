"""Tables in memory: Arrow, pandas, Polars, or a dict of columns."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from sparseloom.data.base import CHUNK_ROWS, Piece, check_names, plain
from sparseloom.errors import InputError


def is_frame(data: Any) -> bool:
    return isinstance(data, dict) or hasattr(data, "__arrow_c_stream__")


class FrameInput:
    name = "the table"

    def __init__(self, data: Any) -> None:
        pandas = sys.modules.get("pandas")
        try:
            if pandas and isinstance(data, pandas.DataFrame):
                self._table = pa.Table.from_pandas(data.rename(columns=str), preserve_index=False)
            else:
                self._table = pa.table(data)
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"The table can't be read: {'; '.join(map(str, error.args))}") from None
        self.columns: list[str] = self._table.column_names
        self.estimated_rows: int | None = self._table.num_rows
        check_names("The table", self.columns)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for piece in self.pieces():
            yield from piece.read(columns)

    def pieces(self) -> list[Piece]:
        parts = (self._table.slice(start, CHUNK_ROWS) for start in range(0, self._table.num_rows, CHUNK_ROWS))
        return [Piece(part.num_rows, partial(_read, part)) for part in parts]

    def locate(self, row: int) -> str:
        return f"Row {row} of the table (counting from 0)"

    def digest(self) -> str:
        digest = xxhash.xxh3_128(repr(self.columns).encode())
        for piece in self.pieces():
            # Joining and filtering leave only the values: not how they were chunked, or what lay under the nulls.
            batch = pa.concat_batches(list(piece.read(self.columns)))
            for column in batch.columns:
                values = column.filter(column.is_valid())
                for array in (np.asarray(column.is_valid()).tobytes(), pa.record_batch([values], ["_"]).serialize()):
                    digest.update(array)
        return digest.hexdigest()


def _read(table: pa.Table, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    return (plain(batch) for batch in table.select(columns).to_batches())
