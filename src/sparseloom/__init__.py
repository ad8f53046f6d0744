"""Click-through and recommendation models over embedding tables keyed by raw 64-bit ids."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from sparseloom.errors import (
    CheckpointError,
    InputError,
    JobError,
    NonFiniteError,
    RejectedModelError,
    ShardError,
    SparseloomError,
    StorageError,
)
from sparseloom.version import __version__

if TYPE_CHECKING:
    from sparseloom import init, nn, optim
    from sparseloom.api import Model, compare, load, train, tune
    from sparseloom.estimators.supervised import Classifier as Classifier
    from sparseloom.estimators.supervised import Regressor as Regressor
    from sparseloom.forgetting.erase import forget
    from sparseloom.own_loop import batches, ids
    from sparseloom.remote.connect import connect
    from sparseloom.repro.determinism import DeterminismError, enable_determinism
    from sparseloom.repro.seeder import Seeder
    from sparseloom.store.store import DenseParameter, Store, Table
    from sparseloom.training.user_callbacks import Callback

__all__ = [
    "Callback",
    "CheckpointError",
    "DenseParameter",
    "DeterminismError",
    "InputError",
    "JobError",
    "Model",
    "NonFiniteError",
    "RejectedModelError",
    "Seeder",
    "ShardError",
    "SparseloomError",
    "StorageError",
    "Store",
    "Table",
    "__version__",
    "batches",
    "compare",
    "connect",
    "enable_determinism",
    "forget",
    "ids",
    "init",
    "load",
    "nn",
    "optim",
    "train",
    "tune",
]

# Imported on first use, so that `import sparseloom` is instant and only those who need PyTorch load it.
_MODULES = ("init", "nn", "optim")
_HOMES = {
    "connect": "remote.connect",
    "DeterminismError": "repro.determinism",
    "enable_determinism": "repro.determinism",
    "Seeder": "repro.seeder",
    "DenseParameter": "store.store",
    "Store": "store.store",
    "Table": "store.store",
    "Model": "api",
    "compare": "api",
    "load": "api",
    "train": "api",
    "tune": "api",
    "forget": "forgetting.erase",
    "Callback": "training.user_callbacks",
    "batches": "own_loop",
    "ids": "own_loop",
    "Classifier": "estimators.supervised",
    "Regressor": "estimators.supervised",
}
_ESTIMATORS = ("Classifier", "Regressor")
"""These need an extra, so `from sparseloom import *` leaves them out."""


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_ESTIMATORS] if find_spec("sklearn") else __all__
