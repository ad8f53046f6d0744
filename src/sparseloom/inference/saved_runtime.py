"""A checkpoint's dense model, built anew and checked against what the checkpoint holds."""

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.resolved import ModelConfig
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.runtime import factory
from sparseloom.runtime.base import ModelRuntime
from sparseloom.store.spec import DENSE
from sparseloom.training.state import RunState


def is_built_in(state: RunState) -> bool:
    """Return whether a run's model can be built without a function of the user's."""
    return state.job.model in BUILT_IN or state.encoding.retrieval is not None


def saved_runtime(state: RunState, manifest: Manifest, model_fn: ModelFn | None, folder: Location) -> ModelRuntime:
    """Build a checkpoint's model, without its weights. A wrong one is thus refused before any row is read."""
    if is_built_in(state) != (model_fn is None):
        fix = "Leave model= or --model out" if is_built_in(state) else "Give that function again, as model= or --model"
        raise InputError(f"{folder} was trained with the model {state.job.model}. {fix}.")

    runtime = factory.on_cpu(ModelConfig.of(state.job, state.encoding), model_fn)
    different = _different_parameters(runtime, manifest)
    if different:
        raise InputError(f"The model and {folder} don't have the same parameters: {', '.join(sorted(different))}.")
    state.check_constants(runtime.constants(), folder)
    return runtime


def _different_parameters(runtime: ModelRuntime, manifest: Manifest) -> set[str]:
    """Return the dense parameters that only one of the two has, or else those whose shapes differ."""
    saved = {name.removeprefix(DENSE): table for name, table in manifest.tables.items() if name.startswith(DENSE)}
    weights = runtime.weights()
    one_sided = saved.keys() ^ {*weights, *runtime.statistics()}
    if one_sided:
        return one_sided
    return {name for name, value in weights.items() if saved[name].settings.get("shape") != list(value.shape)}
