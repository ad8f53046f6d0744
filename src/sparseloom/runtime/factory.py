"""Which `ModelRuntime` a model gets. PyTorch takes seconds to load, so only the models that need it import it."""

from contextlib import AbstractContextManager, nullcontext

from sparseloom.config.resolved import ModelConfig
from sparseloom.models.catalog import BUILT_IN, TWO_TOWER, ModelFn
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.factorization import FactorizationRuntime
from sparseloom.runtime.fused.models import NETWORKS
from sparseloom.runtime.fused.runtime import FusedRuntime
from sparseloom.runtime.position_bias import WithPositionBias


def on_cpu(config: ModelConfig, model_fn: ModelFn | None) -> ModelRuntime:
    """Build the model on the CPU, whatever its --device. `model_fn` is the user's own, or None for a built-in model."""
    return _with_positions(_model_on_cpu(config, model_fn))


def _model_on_cpu(config: ModelConfig, model_fn: ModelFn | None) -> ModelRuntime:
    if config.name in NETWORKS:
        return FusedRuntime(config)
    if config.name == "ffm":
        from sparseloom.runtime.field_aware import FieldAwareRuntime

        return FieldAwareRuntime(config)
    if config.name == TWO_TOWER:
        from sparseloom.runtime.two_tower.runtime import TwoTowerRuntime

        return TwoTowerRuntime(config)
    if _is_fused(config.name):
        return FactorizationRuntime(config)
    from sparseloom.runtime.torch_model import TorchRuntime

    return TorchRuntime(config, model_fn)


def on_device(config: ModelConfig, model_fn: ModelFn | None, worker: int = 0) -> ModelRuntime:
    """Build the model on its --device. A worker's number chooses among the GPUs."""
    if config.device == "cpu":
        return on_cpu(config, model_fn)
    from sparseloom.runtime import devices
    from sparseloom.runtime.torch_model import TorchRuntime

    runtime = TorchRuntime(config, model_fn, devices.gpu(worker))
    if config.name in NETWORKS:  # It starts from the same values on any device.
        runtime.load(list(FusedRuntime(config).weights().values()), [], training=True)
    return _with_positions(runtime)


def _with_positions(model: ModelRuntime) -> ModelRuntime:
    return WithPositionBias(model) if model.config.positions else model


def in_use(model: str, device: str) -> AbstractContextManager[None]:
    """Return a context for all use of a model, after which the caller's PyTorch settings are as they were."""
    if _is_fused(model) and device == "cpu":
        return nullcontext()
    from sparseloom.runtime.torch_modes import one_torch_thread

    return one_torch_thread()


def _is_fused(model: str) -> bool:
    return model == TWO_TOWER or (model in BUILT_IN and BUILT_IN[model].fused)
