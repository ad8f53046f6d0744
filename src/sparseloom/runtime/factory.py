"""Which `ModelRuntime` a job gets. PyTorch takes seconds to load, so only those that need it import it."""

from contextlib import AbstractContextManager, nullcontext

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.job import Job
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.fused import FusedRuntime
from sparseloom.store.spec import DENSE
from sparseloom.training.state import RunState


def on_cpu(job: Job, schema: Schema, own: ModelFn | None) -> ModelRuntime:
    if _is_fused(job):
        return FusedRuntime(job, schema)
    from sparseloom.runtime.torch_model import TorchRuntime

    return TorchRuntime(job, schema, own)


def on_device(job: Job, schema: Schema, own: ModelFn | None, worker: int = 0) -> ModelRuntime:
    if job.device == "cpu":
        return on_cpu(job, schema, own)
    from sparseloom.runtime import devices
    from sparseloom.runtime.torch_model import TorchRuntime

    return TorchRuntime(job, schema, own, devices.gpu(worker))


def of_checkpoint(record: RunState, manifest: Manifest, own: ModelFn | None, folder: Location) -> ModelRuntime:
    """Still without its weights. This needs no rows, so a wrong model is refused before any are read."""
    if (own is None) != (record.job.model in BUILT_IN):
        fix = "Leave model= or --model out" if own else "Give that function again, as model= or --model"
        raise InputError(f"{folder} was trained with the model {record.job.model}. {fix}.")
    model = on_cpu(record.job, record.encoding, own)
    saved = {name.removeprefix(DENSE): table for name, table in manifest.tables.items() if name.startswith(DENSE)}
    weights = model.weights()
    different = saved.keys() ^ {*weights, *model.statistics()} or {
        name for name, value in weights.items() if saved[name].settings.get("shape") != list(value.shape)
    }
    if different:
        raise InputError(f"The model and {folder} don't have the same parameters: {', '.join(sorted(different))}.")
    record.check_constants(model.constants(), folder)
    return model


def in_use(job: Job) -> AbstractContextManager[None]:
    """Around all use of a job's model, so that the caller's PyTorch settings come back afterwards."""
    if _is_fused(job) and job.device == "cpu":
        return nullcontext()
    from sparseloom.runtime.torch_model import one_torch_thread

    return one_torch_thread()


def _is_fused(job: Job) -> bool:
    return job.model in BUILT_IN and BUILT_IN[job.model].fused
