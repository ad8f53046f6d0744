"""Spark ML's vectors (`VectorUDT`), which are read as weighted ids."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.errors import InputError

_STORED_AS = pa.struct(
    [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32())), ("values", pa.list_(pa.float64()))]
)
_DENSE = 1
"""The `type` of a vector that has no indices."""


def is_vector(arrow_type: pa.DataType) -> bool:
    """Tell whether this is the struct in which Spark stores a vector."""
    if not pa.types.is_struct(arrow_type):
        return False
    if [field.name for field in arrow_type] != [field.name for field in _STORED_AS]:
        return False
    index_type = _item_type(arrow_type["indices"])
    value_type = _item_type(arrow_type["values"])
    # A frame of dense vectors alone has no indices to take a type from.
    has_indices = pa.types.is_integer(index_type) or pa.types.is_null(index_type)
    return bool(pa.types.is_integer(arrow_type["type"].type) and has_indices and pa.types.is_floating(value_type))


def _item_type(field: pa.Field) -> pa.DataType:
    return getattr(field.type, "value_type", pa.null())


def are_objects(values: Any) -> bool:
    """Tell whether a column holds PySpark's vectors, as `toPandas` leaves them."""
    if "pyspark" not in sys.modules or getattr(values, "dtype", object) != np.dtype(object):
        return False
    first = next((value for value in values if value is not None), None)
    return type(getattr(first, "__UDT__", None)).__name__ == "VectorUDT"


def from_objects(vectors: Iterable[Any]) -> pa.Array:
    """Return PySpark's vectors as Spark stores them. Whatever else is among them is blank."""
    stored = [vector.__UDT__.serialize(vector) if hasattr(vector, "__UDT__") else None for vector in vectors]
    return pa.array(stored, _STORED_AS)


def to_weighted_ids(vectors: pa.Array) -> pa.Array:
    """Return each vector as a list of its indices and their values.

    Spark stores each vector in whichever form is smaller, so zeros are left out, and both forms give the same list.
    So are NaNs, which stand for missing values. Dense [0, 0.5, 2] becomes [(1, 0.5), (2, 2)].
    """
    forms, _, indices, values = vectors.cast(_STORED_AS).flatten()
    lengths = np.asarray(pc.list_value_length(values).fill_null(0), np.int64)
    is_sparse = np.asarray(forms.fill_null(_DENSE)) != _DENSE
    sparse_indices = indices.filter(is_sparse)
    if not np.array_equal(pc.list_value_length(sparse_indices).fill_null(0), lengths[is_sparse]):
        raise InputError("A sparse Spark vector has more or fewer indices than values. Write the data again.")

    offsets = np.append(0, np.cumsum(lengths))
    ids = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)  # A dense vector's are its positions.
    ids[np.repeat(is_sparse, lengths)] = sparse_indices.flatten().fill_null(0)
    weights = np.asarray(values.flatten())

    is_kept = (weights != 0) & ~np.isnan(weights)
    kept_before = np.append(0, np.cumsum(is_kept))
    pairs = pa.StructArray.from_arrays([pa.array(ids[is_kept]), pa.array(weights[is_kept])], ["id", "weight"])
    return pa.LargeListArray.from_arrays(kept_before[offsets], pairs)
