"""The optimizers. One file holds an optimizer's settings, the layout of its state and its compiled update.

To add one, copy `adagrad.py`, give its `@update_rule` a free code, and export the class from `sparseloom.optim`.
Every module here is imported below, so checkpoints, shards and `--optimizer` know the class by its name in lower case,
and `store.optimizer_step` compiles its rule into the step. Subclass `Optimizer` directly. `train` uses the class's own
defaults, unless `config.defaults.table_defaults` has some that follow from the data.
"""

import importlib
from pathlib import Path

from sparseloom.store.optimizers.adagrad import Adagrad
from sparseloom.store.optimizers.adam import Adam
from sparseloom.store.optimizers.base import Optimizer
from sparseloom.store.optimizers.ftrl import Ftrl
from sparseloom.store.optimizers.merge import Merge
from sparseloom.store.optimizers.sgd import SGD
from sparseloom.store.optimizers.tensornet import TensorNetAdam, TensorNetDenseAdagrad, TensorNetDenseAdam

__all__ = [
    "SGD",
    "SOURCE_FILES",
    "Adagrad",
    "Adam",
    "Ftrl",
    "Merge",
    "Optimizer",
    "TensorNetAdam",
    "TensorNetDenseAdagrad",
    "TensorNetDenseAdam",
]

SOURCE_FILES = sorted(Path(__file__).parent.glob("[a-z]*.py"))

for _file in SOURCE_FILES:
    importlib.import_module(f"{__name__}.{_file.stem}")
