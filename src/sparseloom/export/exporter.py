"""A model as files that need no Sparseloom: ONNX, Parquet and JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.arrays import Array
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.checkpoint.row_files import Rows, as_arrow
from sparseloom.data.bad_rows import column_errors
from sparseloom.data.cells.ids import to_bags, to_id, to_weighted
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import Join
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError, choices, writing
from sparseloom.export.model_json import describe
from sparseloom.export.onnx import to_onnx
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime.predictor import Predictor
from sparseloom.runtime.torch_model import TorchRuntime
from sparseloom.runtime.torch_modes import one_torch_thread
from sparseloom.store import checkpointing, read_only
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.share import Share
from sparseloom.store.spec import DENSE, TableSpec
from sparseloom.tools.ranges import ranges_for, rows_in_hash_order
from sparseloom.training.model import saved_runtime
from sparseloom.training.state import RunState

DTYPES = ("float32", "float16", "int8")
_FILES_AT_ONCE = 128


def export(run: Uri, out: Uri, dtype: str = "float32", own: ModelFn | None = None) -> dict[str, Any]:
    """Returns the description, which is written last. If it fails, nothing is left."""
    if dtype not in DTYPES:
        raise InputError(f'There is no --dtype "{dtype}". {choices(dtype, DTYPES)}')
    folder, target = CheckpointDirectory(run), files.locate(out)
    files.require_empty(target)

    def write(manifest: Manifest, path: Location) -> dict[str, Any]:
        record, specs = RunState.of(manifest, folder.path), read_only.specs_of(manifest, path)
        model = saved_runtime(record, manifest, own, folder.path)
        network = model if isinstance(model, TorchRuntime) else TorchRuntime(model.config, own)
        dense = {name: spec for name, spec in specs.items() if name.startswith(DENSE)}
        rows = ReadOnlyBackend(manifest, path, specs=dense)
        Predictor(network, rows).load_weights()
        graph, about = to_onnx(network, model.config.inputs, record.job.model), describe(record, manifest, dtype)
        with writing(str(target)), files.filling(target):
            for join, entry in zip(record.encoding.joins, about["joins"], strict=True):
                with _parquet(target / entry["file"], (table := _joined(join, record.encoding)).schema) as writer:
                    writer.write_table(table)
            names = list(about["tables"])
            for at in range(0, len(names), _FILES_AT_ONCE):
                _write_tables(manifest, path, {n: specs[n] for n in names[at : at + _FILES_AT_ONCE]}, about, target)
            for name, data in ((about["graph"], graph), ("model.json", json.dumps(about, indent=1).encode() + b"\n")):
                with files.replace(target / name) as file:
                    file.write(data)
        return about

    with one_torch_thread():
        return folder.read("best", write)


@contextmanager
def _parquet(path: Location, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Parquet holds an int8 in four bytes, unless a dictionary numbers the values.
    small = ["embedding.list.element"] if "scale" in schema.names else False
    with (
        files.create(path) as file,
        pq.ParquetWriter(file, schema, use_dictionary=small, compression="none", write_page_checksum=True) as writer,
    ):
        yield writer


def _write_tables(
    manifest: Manifest, path: Location, specs: Mapping[str, TableSpec], about: dict[str, Any], target: Location
) -> None:
    """A hash range at a time, so they may be larger than memory."""
    counted, sizes = {each["table"] for each in about["counts"]}, Counter[str]()
    ranges = ranges_for(sum(manifest.tables[name].rows * spec.stride for name, spec in specs.items()))

    def as_table(name: str, rows: Rows) -> pa.Table:
        counts = {"show": rows.counts[:, 0], "click": rows.counts[:, 1]} if name in counted else {}
        weights, more = _narrowed(name, rows.weights, about["tables"][name]["dtype"])
        others = {key: as_arrow(np.ascontiguousarray(values)) for key, values in (more | counts).items()}
        embedding = _lists(np.full(len(rows), weights.shape[1]), as_arrow(weights.reshape(-1)))
        return pa.table({"id": as_arrow(rows.ids), "embedding": embedding, **others})

    with ExitStack() as stack:
        writers = {}
        for name, spec in specs.items():
            schema = as_table(name, spec.no_rows()).schema
            writers[name] = stack.enter_context(_parquet(target / about["tables"][name]["file"], schema))
        for number in range(ranges):
            arena = ReadOnlyBackend(manifest, path, Share(number, ranges), specs=specs).memory
            for name, writer in writers.items():
                sizes[name] += arena.size(name)
                for rows in rows_in_hash_order(arena, name):
                    writer.write_table(as_table(name, rows))
            arena.clear()
    checkpointing.check_sizes(manifest, path, sizes)


def _narrowed(name: str, weights: Array, dtype: str) -> tuple[Array, dict[str, Array]]:
    if dtype == "int8":
        scales = np.abs(weights).max(axis=1).astype(np.float32) / np.float32(127)
        steps = np.rint(weights / np.where(scales > 0, scales, 1)[:, None])
        return steps.clip(-127, 127).astype(np.int8), {"scale": scales}
    if (largest := np.abs(weights).max(initial=0)) > np.finfo(dtype).max:
        raise InputError(f'Table "{name}" has a weight of {largest:g}, too large for {dtype}. Choose another --dtype.')
    return weights.astype(dtype), {}


def _joined(join: Join, schema: Schema) -> pa.Table:
    """Its cells as ids and numbers, so that a reader needs no rules for the types that a file may have had."""
    batch, features = join._index.batch, {feature.name: feature for feature in schema.features}
    chunk, columns = Chunk(batch, np.arange(len(batch))), {join.key: batch.column(0)}
    for name in join.columns:
        feature = features.get(name)
        with column_errors("column", name, chunk, lambda row: f'The file joined on "{join.key}"') as array:
            if feature is None or feature.role == "categorical":
                bags = to_id(array, schema.rules_of(name))
                columns[name] = as_arrow(bags.ids).take(pa.array(bags.lengths.cumsum() - 1, mask=bags.lengths == 0))
            elif feature.vector_edges:
                vectors = feature.numbers(array, schema.decimal)
                values = pa.array(vectors.reshape(-1), from_pandas=True)
                columns[name] = _lists(np.full(len(vectors), vectors.shape[1]), values)
            elif feature.role == "numeric":
                is_key = any(name == each.key for each in schema.joins)
                values = feature.numbers(array, schema.decimal)
                columns[name] = array if is_key else pa.array(values, mask=np.isnan(values))
            elif feature.role == "weighted":
                bags, weights = to_weighted(array, feature.separator, schema.decimal, feature.rules)
                pairs = pa.StructArray.from_arrays([as_arrow(bags.ids), as_arrow(weights)], ["id", "weight"])
                columns[name] = _lists(bags.lengths, pairs)
            else:
                bags = to_bags(array, feature.separator, feature.rules)
                columns[name] = _lists(bags.lengths, as_arrow(bags.ids))
    return pa.table(columns)


def _lists(lengths: Array, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(as_arrow(np.append(0, lengths.cumsum()).astype(np.int32)), values)
