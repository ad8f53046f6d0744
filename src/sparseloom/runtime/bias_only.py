"""What the runtimes of `lr`, `fm` and `ffm` share."""

from collections.abc import Mapping, Sequence

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.config.resolved import ModelConfig
from sparseloom.runtime.base import ModelRuntime, target_of
from sparseloom.runtime.objectives import Objective
from sparseloom.runtime.tree_sum import TreeSum
from sparseloom.store.statistics import Moments


class BiasOnlyRuntime(ModelRuntime):
    """A model whose one dense parameter is a bias, named as in the module for a GPU and export."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.objective = Objective(config.labels, config.label_weights)
        self._target = target_of(self.objective)
        self._bias = 0.0

    def weights(self) -> Mapping[str, Floats]:
        return {"bias": np.zeros(1, np.float32)}

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        [bias] = weights
        self._bias = bias.item()

    def _write_grad_bias(self, by_slice: Array, grad_dense: Sequence[Floats]) -> None:
        [grad_bias] = grad_dense
        with np.errstate(over="ignore", invalid="ignore"):  # The push refuses what isn't finite, by name.
            grad_bias[0] = TreeSum(by_slice.astype(np.float32)).total()
