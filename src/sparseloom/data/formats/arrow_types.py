"""Arrow's types as columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.formats.spark_vectors import is_vector, to_weighted_ids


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
