"""--position: a bias for each place that an item may be shown in, around any model.

The bias is added to the model's output, so it can't interact with a feature. The biases are centred, so an example
without a position is scored as if it had been shown in a place of average effect.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.config.resolved import PositionColumn
from sparseloom.data.features.positions import NUM_SLOTS
from sparseloom.data.label import Label
from sparseloom.runtime.base import Gradients, ModelRuntime, Slices, StatisticsSpec
from sparseloom.runtime.objectives import Outputs
from sparseloom.runtime.tree_sum import TreeSum
from sparseloom.store.statistics import Moments

_NEWTON_STEPS = 4
_LARGEST_LOGIT = 30


class WithPositionBias(ModelRuntime):
    """A model with one more dense parameter for each column of positions: its biases, [labels, slots]."""

    def __init__(self, model: ModelRuntime) -> None:
        self.model = model
        self.config = model.config
        self.objective = model.objective
        self._biases = [_Biases(column, model.config.labels) for column in model.config.positions]

    def weights(self) -> Mapping[str, Floats]:
        shape = (len(self.config.labels), NUM_SLOTS)
        biases = {column.parameter: np.zeros(shape, np.float32) for column in self.config.positions}
        return {**self.model.weights(), **biases}

    def statistics(self) -> Mapping[str, StatisticsSpec]:
        return self.model.statistics()

    def constants(self) -> str:
        return self.model.constants()

    def check_trainable(self) -> None:
        self.model.check_trainable()

    def plan(self, slices: Slices) -> Any:
        return self.model.plan(slices)

    def load(self, weights: Sequence[Floats], moments: Sequence[Moments], training: bool) -> None:
        first_bias = len(weights) - len(self._biases)
        self.model.load(weights[:first_bias], moments, training)
        for biases, values in zip(self._biases, weights[first_bias:], strict=True):
            biases.load(values)

    def gradients(self, rows: Floats, slices: Slices, grad_dense: Sequence[Floats]) -> Gradients:
        first_bias = len(grad_dense) - len(self._biases)
        slots = [biases.slots_in(slices) for biases in self._biases]
        shifts = self._shifts(slots)
        gradients = self.model.gradients(rows, slices._replace(shifts=shifts), grad_dense[:first_bias])
        for biases, of_column, total in zip(self._biases, slots, grad_dense[first_bias:], strict=True):
            by_slice = (biases.gradient(of_column[start:stop], shifts[start:stop]) for start, stop in slices.ranges)
            with np.errstate(over="ignore", invalid="ignore"):  # The push refuses what isn't finite, by name.
                total[...] = TreeSum(by_slice).total()
        return gradients

    def outputs(self, rows: Floats, slices: Slices, with_losses: bool = False) -> Outputs:
        slots = [biases.slots_in(slices) for biases in self._biases]
        if any((of_column < NUM_SLOTS).any() for of_column in slots):
            slices = slices._replace(shifts=self._shifts(slots))
        return self.model.outputs(rows, slices, with_losses)

    def _shifts(self, slots: Sequence[Ints]) -> Floats:
        """Return what is added to each output, [examples, labels]."""
        shifts = np.zeros((len(slots[0]), len(self.config.labels)), np.float32)
        for biases, of_column in zip(self._biases, slots, strict=True):
            shifts += biases.centred[of_column]
        return shifts


class _Biases:
    """One column's biases. A blank position has the slot after the last, whose bias is always 0."""

    def __init__(self, column: PositionColumn, labels: Sequence[Label]) -> None:
        self._field = column.field
        self._labels = labels
        counts = np.array(column.counts if any(column.counts) else (1,), np.float64)
        self._shares = counts / counts.sum()
        self.centred: Floats = np.zeros((NUM_SLOTS + 1, len(labels)), np.float32)
        self._grad_centres = np.zeros((len(labels), NUM_SLOTS))
        """The derivative of each label's centre by each of its biases."""

    def slots_in(self, slices: Slices) -> Ints:
        examples = slices.examples
        place = int(np.count_nonzero(~examples.is_bag[: self._field]))
        return np.where(examples.present[place], examples.ids[place].astype(np.int64), NUM_SLOTS)

    def load(self, values: Floats) -> None:
        for index, label in enumerate(self._labels):
            sampled = values[index, : len(self._shares)].astype(np.float64)
            centre, self._grad_centres[index, : len(sampled)] = _centre(sampled, self._shares, label)
            self.centred[:NUM_SLOTS, index] = values[index] - centre

    def gradient(self, slots: Ints, grad_shifts: Floats) -> Floats:
        """Return the gradient of the biases, [labels, slots], from that of one slice's shifts, [examples, labels]."""
        sums = np.stack([np.bincount(slots, of_label, NUM_SLOTS + 1)[:NUM_SLOTS] for of_label in grad_shifts.T])
        return np.asarray(sums - sums.sum(axis=1, keepdims=True) * self._grad_centres, np.float32)


def _centre(biases: Array, shares: Array, label: Label) -> tuple[float, Array]:
    """Return the bias of an average position, and its derivatives by the biases.

    For a number, that is their mean. For a probability, it is what they must all lose so that an example with the
    training data's click rate keeps that rate over all positions. The mean would leave rare clicks underestimated.
    """
    centre = float(np.sum(shares * biases))
    if label.task != "binary":
        return centre, shares
    for _ in range(_NEWTON_STEPS):
        logits = np.clip(label.offset + biases - centre, -_LARGEST_LOGIT, _LARGEST_LOGIT)
        rates = 1 / (1 + np.exp(-logits))
        slopes = shares * rates * (1 - rates)
        rate = np.sum(shares * rates)
        centre += float((np.log(rate / (1 - rate)) - label.offset) * rate * (1 - rate) / slopes.sum())
    return centre, slopes / slopes.sum()
