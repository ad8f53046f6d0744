"""An export's Parquet files: its tables, and its joined files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.arrays import Array, Floats
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.row_files import Rows, as_arrow
from sparseloom.data.bad_rows import column_errors
from sparseloom.data.cells.ids import to_bags, to_id, to_weighted
from sparseloom.data.cells.times import BLANK
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import Join
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.store import checkpointing
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.share import Share
from sparseloom.store.spec import TableSpec
from sparseloom.tools.ranges import ranges_for, rows_in_hash_order

_FILES_AT_ONCE = 128
_MAX_INT8 = 127


class TableFile(NamedTuple):
    """Where and how one table is written.

    The file has the columns `id` and `embedding`, then `scale` in int8, and `show` and `click` if it has counts.
    """

    name: str
    spec: TableSpec
    path: Location
    dtype: str
    with_counts: bool


def write_tables(manifest: Manifest, checkpoint: Location, tables: Sequence[TableFile]) -> None:
    """Write some of a checkpoint's tables. They are read a hash range at a time, so they may be larger than memory."""
    for start in range(0, len(tables), _FILES_AT_ONCE):
        _write_side_by_side(manifest, checkpoint, tables[start : start + _FILES_AT_ONCE])


def _write_side_by_side(manifest: Manifest, checkpoint: Location, tables: Sequence[TableFile]) -> None:
    specs = {table.name: table.spec for table in tables}
    num_ranges = ranges_for(sum(manifest.tables[name].rows * spec.stride for name, spec in specs.items()))
    rows_written = Counter[str]()
    with ExitStack() as stack:
        writers = []
        for table in tables:
            schema = _rows_as_arrow(table, table.spec.no_rows()).schema
            writers.append(stack.enter_context(open_writer(table.path, schema)))

        for number in range(num_ranges):
            memory = ReadOnlyBackend(manifest, checkpoint, Share(number, num_ranges), specs=specs).table_memory
            for table, writer in zip(tables, writers, strict=True):
                rows_written[table.name] += memory.size(table.name)
                for rows in rows_in_hash_order(memory, table.name):
                    writer.write_table(_rows_as_arrow(table, rows))
            memory.clear()
    checkpointing.check_sizes(manifest, checkpoint, rows_written)


def _rows_as_arrow(table: TableFile, rows: Rows) -> pa.Table:
    columns = {"id": as_arrow(rows.ids), **embedding_columns(table.name, rows.weights, table.dtype)}
    if table.with_counts:
        columns["show"] = as_arrow(np.ascontiguousarray(rows.counts[:, 0]))
        columns["click"] = as_arrow(np.ascontiguousarray(rows.counts[:, 1]))
    return pa.table(columns)


def embedding_columns(table: str, weights: Array, dtype: str) -> dict[str, pa.Array]:
    """Return some of a table's vectors as the column `embedding`, and in int8 also `scale`."""
    if dtype != "int8":
        weights = _cast(table, weights, dtype)
        return {"embedding": _matrix_as_lists(weights, as_arrow(weights.reshape(-1)))}
    levels, scales = _quantize(weights)
    return {"embedding": _matrix_as_lists(levels, as_arrow(levels.reshape(-1))), "scale": as_arrow(scales)}


def _quantize(weights: Array) -> tuple[Array, Floats]:
    """Return rows as int8, and the scale by which to multiply each. A row's largest weight becomes 127 or -127."""
    scales = np.abs(weights).max(axis=1).astype(np.float32) / np.float32(_MAX_INT8)
    divisors = np.where(scales > 0, scales, 1)
    levels = np.rint(weights / divisors[:, None])
    return levels.clip(-_MAX_INT8, _MAX_INT8).astype(np.int8), scales


def _cast(table: str, weights: Array, dtype: str) -> Array:
    largest = np.abs(weights).max(initial=0)
    if largest > np.finfo(dtype).max:
        raise InputError(f'Table "{table}" has a weight of {largest:g}, too large for {dtype}. Choose another --dtype.')
    return weights.astype(dtype)


def write_join(join: Join, schema: Schema, path: Location) -> None:
    """Write a joined file with its cells as ids and numbers, so that a reader needs no rules for the types it had."""
    batch = join.batch
    chunk = Chunk(batch, np.arange(len(batch)))
    columns = {join.key: batch.column(0)}
    for name in join.columns:
        with column_errors("column", name, chunk, lambda _: f'The file joined on "{join.key}"') as cells:
            columns[name] = _encode_joined_column(name, cells, schema)

    write_row_groups(path, iter([pa.table(columns)]))


def write_row_groups(path: Location, tables: Iterator[pa.Table]) -> None:
    """Write one or more tables to a file, one after another."""
    first = next(tables)
    with open_writer(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _encode_joined_column(name: str, cells: pa.Array, schema: Schema) -> pa.Array:
    features = [feature for feature in schema.column_features if feature.column == name]
    if features and all(feature.time_part or feature.dates for feature in features):
        time = features[0].dates or schema.time
        assert time is not None
        instants = time.instants(cells)
        return pa.array(instants // 1000, pa.timestamp("us"), mask=instants == BLANK)
    if len(features) > 1 or any(feature.role == "text" for feature in features):  # No one encoding serves them.
        return cells

    feature = features[0] if features else None
    if feature is None or feature.role in ("categorical", "position"):  # One that is no feature is another join's key.
        bags = to_id(cells, schema.rules_of(name))
        positions = pa.array(bags.lengths.cumsum() - 1, mask=bags.lengths == 0)
        return as_arrow(bags.ids).take(positions)

    if feature.vector_size:
        vectors = feature.numbers(cells, schema.decimal)
        return _matrix_as_lists(vectors, pa.array(vectors.reshape(-1), from_pandas=True))  # NaN becomes null.

    if feature.role == "numeric":
        numbers = feature.numbers(cells, schema.decimal)
        if any(join.key == name for join in schema.joins):  # As float32, a key might become another id.
            return cells
        return pa.array(numbers, mask=np.isnan(numbers))

    if feature.role == "weighted":
        bags, weights = to_weighted(cells, feature.separator, schema.decimal, feature.rules)
        pairs = pa.StructArray.from_arrays([as_arrow(bags.ids), as_arrow(weights)], ["id", "weight"])
        return _lists(bags.lengths, pairs)

    bags = to_bags(cells, feature.separator, feature.rules)
    return _lists(bags.lengths, as_arrow(bags.ids))


def _matrix_as_lists(matrix: Array, values: pa.Array) -> pa.Array:
    """Return a matrix's flat `values` as a list for each of its rows."""
    num_rows, width = matrix.shape
    return _lists(np.full(num_rows, width), values)


def _lists(lengths: Array, values: pa.Array) -> pa.Array:
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(as_arrow(offsets), values)


@contextmanager
def open_writer(path: Location, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Parquet holds an int8 in four bytes, unless a dictionary numbers the values.
    dictionary_columns = ["embedding.list.element"] if "scale" in schema.names else False
    with (
        files.create(path) as file,
        pq.ParquetWriter(
            file, schema, use_dictionary=dictionary_columns, compression="none", write_page_checksum=True
        ) as writer,
    ):
        yield writer
