"""Tables in memory: Arrow, pandas, Polars, or a dict of columns."""

import numbers
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from sparseloom.data.formats import spark_vectors
from sparseloom.data.formats.arrow_types import leaf_names, select
from sparseloom.data.formats.base import Reader, RowGroup
from sparseloom.data.formats.chunks import CHUNK_ROWS, split_long
from sparseloom.errors import InputError

_REFUSALS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def is_frame(data: Any) -> bool:
    return isinstance(data, dict) or hasattr(data, "__arrow_c_stream__")


class FrameReader(Reader):
    format = "table in memory"

    def __init__(self, data: Any) -> None:
        super().__init__("the table")
        self._unreadable: dict[str, str] = {}
        pandas = sys.modules.get("pandas")
        try:
            if isinstance(data, dict) or (pandas and isinstance(data, pandas.DataFrame)):
                columns = [(str(name), self._convert(str(name), values)) for name, values in data.items()]
                self._table = pa.table([array for _, array in columns], [name for name, _ in columns])
            else:
                self._table = pa.table(data)
        except _REFUSALS as error:
            raise InputError(f"The table can't be read: {'; '.join(map(str, error.args))}") from None
        self._take_columns_from(self._table.schema)
        self.estimated_rows = self._table.num_rows

    def _convert(self, name: str, values: Any) -> Any:
        """Mixed numbers and text become text, which means the same. Other objects are an error only if used."""
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if _holds_intervals(values):
            # The categories keep their own type. With a blank among the values, (0, 30] would become (0.0, 30.0].
            values = sys.modules["pandas"].Categorical(values).rename_categories(str)
        try:
            return spark_vectors.from_objects(values) if spark_vectors.are_objects(values) else pa.array(values)
        except _REFUSALS:
            try:
                return pa.array([_as_text(value) for value in values])
            except _REFUSALS as error:
                self._unreadable[name] = str(error)
                return pa.nulls(len(values))

    def _batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for piece in self._pieces():
            yield from piece.read(columns)

    def _pieces(self) -> list[RowGroup]:
        parts = (self._table.slice(start, CHUNK_ROWS) for start in range(0, self._table.num_rows, CHUNK_ROWS))
        return [RowGroup(part.num_rows, partial(self._read, part)) for part in parts]

    def _read(self, table: pa.Table, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for name in self._unreadable.keys() & columns:
            raise InputError(
                f"The table's column \"{name}\" can't be read: {self._unreadable[name]}. Name it in --ignore."
            )
        for batch in table.to_batches():
            if batch.num_rows:
                yield from split_long(select(batch, columns))

    def locate(self, row: int) -> str:
        return f"Row {row} of the table (counting from 0)"

    def digest(self) -> str:
        columns = [name for name in leaf_names(self._table.schema) if name not in self._unreadable]
        digest = xxhash.xxh3_128(repr(columns).encode())
        for piece in self._pieces():
            # Joining and filtering leave only the values: not how they were chunked, or what lay under the nulls.
            batch = pa.concat_batches(list(piece.read(columns)))
            for column in batch.columns:
                values = column.filter(column.is_valid())
                for array in (np.asarray(column.is_valid()).tobytes(), pa.record_batch([values], ["_"]).serialize()):
                    digest.update(array)
        return digest.hexdigest()


def _holds_intervals(values: Any) -> bool:
    """Tell whether a column has the type of pandas' intervals, or of categories of them, as `cut` returns."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return False
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pandas.CategoricalDtype):
        dtype = dtype.categories.dtype
    return isinstance(dtype, pandas.IntervalDtype)


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_text(each) for each in value]
    if value is None or type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    if isinstance(value, str | numbers.Number | np.bool_) or type(value).__name__ == "Interval":
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
