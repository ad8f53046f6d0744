"""The export of a model that predicts a label: its network as ONNX, and its tables and joined files as Parquet."""

from typing import Any

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.export import parquet
from sparseloom.export.histories import write_history
from sparseloom.export.model_json import describe
from sparseloom.export.onnx import to_onnx
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.inference.saved_runtime import saved_runtime
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.position_bias import WithPositionBias
from sparseloom.runtime.predictor import Predictor
from sparseloom.runtime.torch_model import TorchRuntime
from sparseloom.runtime.torch_modes import one_torch_thread
from sparseloom.store import read_only
from sparseloom.store.read_only import ReadOnlyBackend
from sparseloom.store.spec import DENSE
from sparseloom.training.state import RunState


class NetworkExport:
    """A checkpoint's files, ready to be written. A model that can't be exported is refused as this is made."""

    def __init__(
        self, state: RunState, manifest: Manifest, path: Location, run_path: Location, model_fn: ModelFn | None
    ) -> None:
        self._state = state
        self._manifest = manifest
        self._path = path
        self._specs = read_only.specs_of(manifest, path)
        dense_specs = {name: spec for name, spec in self._specs.items() if name.startswith(DENSE)}
        with one_torch_thread():
            runtime = _in_torch(saved_runtime(state, manifest, model_fn, run_path), model_fn)
            Predictor(runtime, ReadOnlyBackend(manifest, path, specs=dense_specs)).load_weights()
            self._graph = to_onnx(runtime, state.job.model)

    def write(self, target: Location, dtype: str) -> dict[str, Any]:
        """Write all but model.json, and return what that is to hold."""
        schema = self._state.encoding
        description = describe(self._state, self._manifest, dtype)
        counted = {entry["table"] for entry in description["counts"]}
        table_files = [
            parquet.TableFile(name, self._specs[name], target / entry["file"], dtype, with_counts=name in counted)
            for name, entry in description["tables"].items()
        ]
        for join, entry in zip(schema.joins, description["joins"], strict=True):
            parquet.write_join(join, schema, target / entry["file"])
        for history, entry in zip(schema.used_histories, description["histories"], strict=True):
            write_history(history, target / entry["file"])
        parquet.write_tables(self._manifest, self._path, table_files)
        with files.replace(target / description["graph"]) as file:
            file.write(self._graph)
        return description


def _in_torch(runtime: ModelRuntime, model_fn: ModelFn | None) -> TorchRuntime:
    """Return the model as PyTorch can trace it. One that runs in fused kernels has a PyTorch module too."""
    if isinstance(runtime, WithPositionBias):  # A prediction has no position.
        runtime = runtime.model
    if isinstance(runtime, TorchRuntime):
        return runtime
    return TorchRuntime(runtime.config, model_fn)
