"""`lr` and `fm` as the step loop sees them. One kernel computes a slice, and PyTorch is never loaded."""

from collections.abc import Mapping, Sequence

import numpy as np

from sparseloom.data.schema import Schema
from sparseloom.kernels import factorization, memory, threads
from sparseloom.kernels.jit import Array, Floats
from sparseloom.models.shapes import common_dim
from sparseloom.store.statistics import Moments
from sparseloom.training.computation import Gradients, Outputs, Slices, Watched
from sparseloom.training.inputs import Inputs
from sparseloom.training.job import Job

_NONE: Floats = np.zeros(0, np.float32)


class Fused:
    """See `Computation`. It has the parameters of the PyTorch modules in `models`, which a GPU and export use."""

    def __init__(self, job: Job, schema: Schema) -> None:
        dim = 1 if job.model == "lr" else common_dim(Inputs(job).shapes, "A factorization machine")
        [label] = schema.labels
        self._factors, self._bias = factorization.factors_of(dim), np.zeros(1, np.float32)
        numbers = map(float, (label.offset, label.scale, job.labels[label.name].weight))
        self._target = factorization.Target(label.task == "binary", *numbers)

    def weights(self) -> Mapping[str, Floats]:
        return {"bias": np.zeros(1, np.float32)}

    def statistics(self) -> Mapping[str, Watched]:
        return {}

    def constants(self) -> str:
        return ""

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        [self._bias] = weights

    def gradients(self, rows: Floats, slices: Slices, dense: Sequence[Floats]) -> Gradients:
        matrix, _, figures = self._compute(rows, slices, slices.examples.labels.reshape(-1), slices.shares)
        with np.errstate(over="ignore"):  # The push refuses what isn't finite, by name.
            dense[0][:, 0] = figures[:, factorization.OF_BIAS]
        losses, magnitudes = figures[:, factorization.LOSS].tolist(), figures[:, factorization.MAGNITUDE].tolist()
        return Gradients([matrix[first:last] for first, last in slices.ranges], losses, magnitudes, [])

    def outputs(self, rows: Floats, slices: Slices) -> Outputs:
        return Outputs(*self._compute(rows, slices, _NONE, _NONE)[1][:, :, None])

    def _compute(self, rows: Floats, slices: Slices, labels: Floats, shares: Floats) -> tuple[Floats, Floats, Array]:
        lookup, count = slices.lookup, len(slices.ranges)
        seats, cuts = threads.worth(len(lookup.numbers)), np.array([0, *(last for _, last in slices.ranges)])
        scratch = np.empty((seats, len(self._factors) + memory.ALIGNMENT), np.float32)
        results = memory.empty(lookup.shape, np.float32), np.empty((2, cuts[-1]), np.float32), np.empty((count, 3))
        pooling = (lookup.keys.width, lookup.grid, lookup.weights, lookup.single, rows)
        model = (self._bias, self._factors, self._target)
        threads.split(factorization.compute, seats, count, *pooling, *model, cuts, labels, shares, scratch, *results)
        return results
