"""`lr`, `fm` and `deepfm` as the step loop sees them. One kernel computes a slice, and PyTorch is never loaded."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.config.resolved import ModelConfig
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense import fm, mlp
from sparseloom.models.shapes import common_dim, width
from sparseloom.repro import seeds
from sparseloom.runtime.base import Gradients, Slices, StatisticsSpec
from sparseloom.runtime.objectives import Objective, Outputs
from sparseloom.store.statistics import Moments

_NONE: Floats = np.zeros(0, np.float32)


class FusedRuntime:
    """See `Computation`. It has the parameters of the PyTorch modules in `models`, which a GPU and export use."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.objective = Objective(config.labels, config.label_weights)
        shapes, [task] = config.inputs.shapes, self.objective.tasks
        dim = 1 if config.name == "lr" else common_dim(shapes, "A factorization machine")
        self._seed, self._factors = config.seed, fm.factors_of(dim)
        self._layers, self._workspace = mlp.lay_out(
            [width(shapes), *([] if config.hidden is None else [*config.hidden, 1])]
        )
        block = mlp.BLOCK * width(shapes) if len(self._layers) else 0
        self._scratch = (self._workspace + block + dim | memory.FLOATS_PER_LINE - 1) + 1
        numbers = map(float, (task.label.offset, task.label.scale, task.weight))
        self._target = fm.Target(task.predicts_probability, *numbers)
        self._loaded: list[Floats] = []

    def weights(self) -> Mapping[str, Floats]:
        """A layer's are uniform within 1 / sqrt(inputs), as PyTorch's are."""
        found = {"fm.bias" if len(self._layers) else "bias": np.zeros(1, np.float32)}
        for n, (inputs, outputs) in enumerate(self._layers[["inputs", "outputs"]].tolist()):
            shapes = {"weight": (outputs, inputs), **({"bias": (outputs,)} if n < len(self._layers) - 1 else {})}
            for kind, shape in shapes.items():
                draws = seeds.uniform(math.prod(shape), seeds.stream(self._seed, "dense", n, kind)).reshape(shape)
                found[f"deep.{2 * n}.{kind}"] = ((2 * draws - 1) / math.sqrt(inputs)).astype(np.float32)
        return found

    def statistics(self) -> Mapping[str, StatisticsSpec]:
        return {}

    def constants(self) -> str:
        return ""

    def check_trainable(self) -> None:
        pass

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        own = [np.require(each, np.float32, ("C", "W")) for each in weights]
        transposed = [each.T.copy() for each in own[1::2]]
        self._loaded = [*own, *transposed]  # The layers only point at them.
        for field, arrays in (("weight", own[1::2]), ("bias", own[2::2]), ("transposed", transposed)):
            self._layers[field][: len(arrays)] = list(map(memory.address, arrays))

    def gradients(self, rows: Floats, slices: Slices, dense: Sequence[Floats]) -> Gradients:
        for field, arrays in (("of_weight", dense[1::2]), ("of_bias", dense[2::2])):
            self._layers[field][: len(arrays)] = [memory.address(each[0]) for each in arrays]
        labels, apart = slices.examples.labels.reshape(-1), dense[0].strides[0]
        matrix, _, figures = self._compute(rows, slices, labels, slices.loss_weights, apart)
        with np.errstate(over="ignore"):  # The push refuses what isn't finite, by name.
            dense[0][:, 0] = figures[:, fm.OF_BIAS]
        losses, magnitudes = figures[:, fm.LOSS].tolist(), figures[:, fm.MAGNITUDE].tolist()
        return Gradients([matrix[first:last] for first, last in slices.ranges], losses, magnitudes, [])

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        raw, predictions = self._compute(rows, slices, _NONE, _NONE, 0)[1]
        return Outputs(raw[:, None], predictions[:, None])

    def _compute(
        self, rows: Floats, slices: Slices, labels: Floats, shares: Floats, apart: int
    ) -> tuple[Floats, Floats, Array]:
        lookup, count = slices.lookup, len(slices.ranges)
        seats = min(parallel.count() if len(self._layers) else parallel.threads_for(len(lookup.inverse_indices)), count)
        cuts = np.array([0, *(last for _, last in slices.ranges)])
        scratch = memory.empty((seats, self._scratch), np.float32), self._workspace
        results = memory.empty(lookup.shape, np.float32), np.empty((2, cuts[-1]), np.float32), np.empty((count, 3))
        pooling = (lookup.unique_ids.static_dim, lookup.bag_index, lookup.weights, lookup.one_hot, rows)
        network = mlp.entry(self._layers) if len(self._layers) else 0
        model = (self._loaded[0], self._factors, network, self._layers, apart, self._target)
        parallel.parallel_for(fm.compute, seats, count, *pooling, *model, cuts, labels, shares, *scratch, *results)
        return results
