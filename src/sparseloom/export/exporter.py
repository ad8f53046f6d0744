"""`sparseloom export`: which files a model becomes, and the order in which they are written."""

import json
from functools import partial
from typing import Any

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import InputError, choices, writing
from sparseloom.export import parquet
from sparseloom.export.model_json import describe
from sparseloom.export.onnx import to_onnx
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.position_bias import WithPositionBias
from sparseloom.runtime.predictor import Predictor
from sparseloom.runtime.torch_model import TorchRuntime
from sparseloom.runtime.torch_modes import one_torch_thread
from sparseloom.store import read_only
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.spec import DENSE
from sparseloom.training.source_scorer import saved_runtime
from sparseloom.training.state import RunState

DTYPES = ("float32", "float16", "int8")


def export(run: Uri, out: Uri, dtype: str = "float32", model_fn: ModelFn | None = None) -> dict[str, Any]:
    """Write a run's best model as ONNX, Parquet and JSON. If that fails, nothing is left.

    Args:
        run: The run's folder, which may be pinned to one checkpoint.
        out: A new or empty folder.
        dtype: The type of the tables' weights, one of `DTYPES`.
        model_fn: The user's own model, if the run has one.

    Returns:
        The content of model.json.
    """
    if dtype not in DTYPES:
        raise InputError(f'There is no --dtype "{dtype}". {choices(dtype, DTYPES)}')
    folder = CheckpointDirectory(run)
    target = files.locate(out)
    files.require_empty(target)
    write = partial(_export_checkpoint, run_path=folder.path, target=target, dtype=dtype, model_fn=model_fn)
    with one_torch_thread():
        return folder.read("best", write)


def _export_checkpoint(
    manifest: Manifest, path: Location, *, run_path: Location, target: Location, dtype: str, model_fn: ModelFn | None
) -> dict[str, Any]:
    state = RunState.of(manifest, run_path)
    specs = read_only.specs_of(manifest, path)
    runtime = _in_torch(saved_runtime(state, manifest, model_fn, run_path), model_fn)
    dense_specs = {name: spec for name, spec in specs.items() if name.startswith(DENSE)}
    Predictor(runtime, ReadOnlyBackend(manifest, path, specs=dense_specs)).load_weights()
    graph = to_onnx(runtime, state.job.model)

    description = describe(state, manifest, dtype)
    counted_tables = {entry["table"] for entry in description["counts"]}
    table_files = [
        parquet.TableFile(name, specs[name], target / entry["file"], dtype, with_counts=name in counted_tables)
        for name, entry in description["tables"].items()
    ]
    with writing(str(target)), files.filling(target):
        for join, entry in zip(state.encoding.joins, description["joins"], strict=True):
            parquet.write_join(join, state.encoding, target / entry["file"])
        parquet.write_tables(manifest, path, table_files)
        with files.replace(target / description["graph"]) as file:
            file.write(graph)
        with files.replace(target / "model.json") as file:  # Last, so a folder that has it is whole.
            file.write(json.dumps(description, indent=1).encode() + b"\n")
    return description


def _in_torch(runtime: ModelRuntime, model_fn: ModelFn | None) -> TorchRuntime:
    """Return the model as PyTorch can trace it. One that runs in fused kernels has a PyTorch module too."""
    if isinstance(runtime, WithPositionBias):  # A prediction has no position.
        runtime = runtime.model
    if isinstance(runtime, TorchRuntime):
        return runtime
    return TorchRuntime(runtime.config, model_fn)
