"""`sparseloom export`: which files a model becomes, and the order in which they are written."""

import json
from functools import partial
from typing import Any, Protocol

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.errors import InputError, choices, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location, Uri
from sparseloom.models.catalog import ModelFn
from sparseloom.training.state import RunState

DTYPES = ("float32", "float16", "int8")


class Export(Protocol):
    """A checkpoint's files, ready to be written."""

    def write(self, target: Location, dtype: str) -> dict[str, Any]:
        """Write all but model.json, and return what that is to hold."""


def export(run: Uri, out: Uri, dtype: str = "float32", model_fn: ModelFn | None = None) -> dict[str, Any]:
    """Write a run's best model as ONNX, Parquet and JSON, or a two-tower model's items' vectors.

    If that fails, nothing is left.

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
    return folder.read("best", write)


def _export_checkpoint(
    manifest: Manifest, path: Location, *, run_path: Location, target: Location, dtype: str, model_fn: ModelFn | None
) -> dict[str, Any]:
    state = RunState.of(manifest, run_path)
    exported: Export
    if state.encoding.retrieval is None:
        from sparseloom.export.network import NetworkExport  # It loads PyTorch, and needs an extra.

        exported = NetworkExport(state, manifest, path, run_path, model_fn)
    else:
        from sparseloom.export.items import ItemsExport

        exported = ItemsExport(state, manifest, path, run_path, model_fn)

    with writing(str(target)), files.filling(target):
        description = exported.write(target, dtype)
        with files.replace(target / "model.json") as file:  # Last, so a folder that has it is whole.
            file.write(json.dumps(description, indent=1).encode() + b"\n")
    return description
