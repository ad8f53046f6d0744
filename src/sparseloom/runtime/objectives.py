"""The loss that a model is judged by, and how it compares with always predicting the training rows' mean."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.data.schema import Label
from sparseloom.runtime.base import Outputs


class Objective(Protocol):
    """The built-in loss of one label. `raw` is logits or values, one for each example."""

    def losses(self, raw: Array, labels: Array) -> Array:
        """Return each example's loss, as training has it."""

    def excess_variance(self, raw: Array) -> Array:
        """Return the variance of each example's loss less the constant's, were its label unrelated to its features."""


class LogLoss:
    def __init__(self, label: Label) -> None:
        self._base_logit = label.offset

    def losses(self, raw: Array, labels: Array) -> Array:
        return np.asarray(np.logaddexp(0, np.where(labels == 1, -raw, raw)))

    def excess_variance(self, raw: Array) -> Array:
        base_rate = 1 / (1 + math.exp(-self._base_logit))
        return (raw - self._base_logit) ** 2 * base_rate * (1 - base_rate)


class SquaredError:
    """In units of the label's variance, so that a constant scores about 1."""

    def __init__(self, label: Label) -> None:
        self._mean = label.offset
        self._deviation = label.scale

    def losses(self, raw: Array, labels: Array) -> Array:
        return np.asarray(((raw - labels) / self._deviation) ** 2)

    def excess_variance(self, raw: Array) -> Array:
        return 4 * ((raw - self._mean) / self._deviation) ** 2


def objective_of(label: Label) -> Objective:
    return LogLoss(label) if label.task == "binary" else SquaredError(label)


class LossEstimate(NamedTuple):
    """A mean loss over some examples, added up over the labels by their weights."""

    loss: float
    constant_loss: float | None
    """Of always predicting the training rows' mean. None if a module's own loss isn't defined for a constant."""
    standard_error: float
    """Of the difference between the two."""
    own_loss: bool
    """Whether this is a module's own loss, and not the built-in one."""


class LossMeter:
    """Adds up a `LossEstimate` over batches."""

    def __init__(self, labels: Sequence[Label], label_weights: Sequence[float]) -> None:
        self._labels = labels
        self._label_weights = label_weights
        self._sums = [_LossSums() for _ in labels]
        self._own_loss = False

    def add(self, outputs: Outputs, labels: Floats, weights: Floats) -> None:
        """`labels` is [examples, labels], with NaN for a blank, and `weights` is [examples]."""
        self._own_loss = outputs.own_losses is not None
        for number, (label, sums) in enumerate(zip(self._labels, self._sums, strict=True)):
            known = ~np.isnan(labels[:, number])
            known_weights = weights[known].astype(np.float64)
            if outputs.own_losses is not None:
                of_model, of_constant = outputs.own_losses[known, number].astype(np.float64).T
                sums.add(known_weights, of_model, of_constant, np.zeros(len(known_weights)))
                continue
            objective = objective_of(label)
            raw = outputs.raw[known, number].astype(np.float64)
            of_model = objective.losses(raw, labels[known, number])
            of_constant = objective.losses(np.full_like(raw, label.offset), labels[known, number])
            sums.add(known_weights, of_model, of_constant, objective.excess_variance(raw))

    def result(self) -> LossEstimate:
        terms = [(weight, sums) for weight, sums in zip(self._label_weights, self._sums, strict=True) if sums.weight]
        loss = math.fsum(weight * sums.loss / sums.weight for weight, sums in terms)
        constant_loss = sum(weight * sums.constant_loss / sums.weight for weight, sums in terms)
        if not math.isfinite(constant_loss):
            return LossEstimate(loss, None, 0.0, self._own_loss)
        variance = math.fsum(weight**2 * sums.variance_of_mean_excess() for weight, sums in terms)
        return LossEstimate(loss, constant_loss, math.sqrt(variance), self._own_loss)


class _LossSums:
    """One label's weighted sums. An example's excess is its loss less the constant's."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.loss = 0.0
        self.constant_loss = 0.0
        # The rest are by squared weights.
        self._excess_moments = np.zeros(3)  # Of the excess to the powers 0, 1 and 2.
        self._expected_variance = 0.0

    def add(self, weights: Array, losses: Array, constant_losses: Array, excess_variances: Array) -> None:
        excess = losses - constant_losses
        self.weight += float(weights.sum())
        self.loss += float((weights * losses).sum())
        self.constant_loss += float((weights * constant_losses).sum())
        self._excess_moments += [(weights**2 * excess**power).sum() for power in range(3)]
        self._expected_variance += float((weights**2 * excess_variances).sum())

    def variance_of_mean_excess(self) -> float:
        mean = (self.loss - self.constant_loss) / self.weight
        zeroth, first, second = self._excess_moments.tolist()
        observed = second - 2 * mean * first + mean**2 * zeroth
        # A sample that happens to hold no click shows almost no spread, and would seem to settle the matter.
        return float(max(observed, self._expected_variance)) / self.weight**2
