"""Tables in memory: Arrow, pandas, Polars, or a dict of columns."""

import numbers
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from sparseloom.arrays import ceil_div
from sparseloom.data.formats import spark_vectors
from sparseloom.data.formats.arrow_types import leaf_names, select
from sparseloom.data.formats.base import Reader
from sparseloom.data.formats.chunks import CHUNK_ROWS, split_long
from sparseloom.data.formats.dictionaries import hash_dictionaries
from sparseloom.errors import InputError

_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


def is_frame(data: Any) -> bool:
    """Tell whether a user's data is a table in memory, and not paths."""
    return isinstance(data, dict) or hasattr(data, "__arrow_c_stream__")


def _is_coded(column_type: pa.DataType) -> bool:
    """Return whether whole numbers are stored as categories, by which their owner says that they are no quantity."""
    return bool(pa.types.is_dictionary(column_type) and pa.types.is_integer(column_type.value_type))


class FrameReader(Reader):
    """A table in memory, which is converted to Arrow once. A column that can't be is an error only if it is used."""

    format = "table in memory"

    def __init__(self, data: Any) -> None:
        super().__init__("the table")
        self._unreadable: dict[str, str] = {}
        """The columns that couldn't be converted, with the reason."""
        try:
            self._table = self._to_table(data)
        except _CONVERSION_ERRORS as error:
            raise InputError(f"The table can't be read: {'; '.join(map(str, error.args))}") from None
        self._take_columns_from(self._table.schema)
        self.roles = {field.name: "categorical" for field in self._table.schema if _is_coded(field.type)}
        self._leaf_names = leaf_names(self._table.schema)
        self.estimated_rows = self._table.num_rows
        self.row_group_sizes = np.diff([*range(0, self._table.num_rows, CHUNK_ROWS), self._table.num_rows])

    @property
    def readable_columns(self) -> list[str]:
        """All that can be named, but for those that couldn't be converted."""
        return [
            name for name in dict.fromkeys([*self.stored_columns, *self._leaf_names]) if name not in self._unreadable
        ]

    @property
    def groups(self) -> range:
        """The numbers of its row groups."""
        return range(ceil_div(self.estimated_rows or 0, CHUNK_ROWS))

    def _to_table(self, data: Any) -> pa.Table:
        pandas = sys.modules.get("pandas")
        is_pandas = pandas is not None and isinstance(data, pandas.DataFrame)
        if not (is_pandas or isinstance(data, dict)):
            return pa.table(data)

        names = []
        arrays = []
        for key, values in data.items():
            name = str(key)
            names.append(name)
            arrays.append(self._to_array(name, values))
        return pa.table(arrays, names)

    def _to_array(self, name: str, values: Any) -> pa.Array | pa.ChunkedArray:
        """Convert one column. Mixed numbers and text become text, which means the same."""
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if _holds_intervals(values):
            # The categories keep their own type. With a blank among the values, (0, 30] would become (0.0, 30.0].
            values = sys.modules["pandas"].Categorical(values).rename_categories(str)

        with suppress(*_CONVERSION_ERRORS):
            if spark_vectors.are_objects(values):
                return spark_vectors.from_objects(values)
            return pa.array(values)
        try:
            return pa.array([_as_text(value) for value in values])
        except _CONVERSION_ERRORS as error:
            self._unreadable[name] = str(error)
            return pa.nulls(len(values))

    def _read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._read_groups(self.groups, columns)

    def _read_groups(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for name in columns:
            if name in self._unreadable:
                raise InputError(
                    f"The table's column \"{name}\" can't be read: {self._unreadable[name]}. Name it in --ignore."
                )
        for group in groups:
            yield from self._read_group(group, columns)

    def _read_group(self, group: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in self._table.slice(group * CHUNK_ROWS, CHUNK_ROWS).to_batches():
            if batch.num_rows:
                yield from split_long(select(hash_dictionaries(batch, columns), columns))

    def locate(self, row: int) -> str:
        return f"Row {row} of the table (counting from 0)"

    def digest(self) -> str:
        columns = [name for name in self._leaf_names if name not in self._unreadable]
        digest = xxhash.xxh3_128(repr(columns).encode())
        for group in self.groups:
            # Joining and filtering leave only the values: not how they were chunked, or what lay under the nulls.
            batch = pa.concat_batches(list(self._read_groups([group], columns)))
            for column in batch.columns:
                is_valid = column.is_valid()
                digest.update(np.asarray(is_valid).tobytes())
                digest.update(pa.record_batch([column.filter(is_valid)], ["_"]).serialize())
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
    """Return a cell as text, a list of text, or None. pandas' types go by their names, as it may not be installed."""
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_text(item) for item in value]
    type_name = type(value).__name__
    if value is None or type_name in ("NAType", "NaTType") or value != value:
        return None
    if isinstance(value, str | numbers.Number | np.bool_) or type_name == "Interval":
        return str(value)
    raise TypeError(f"it holds a {type_name}")
