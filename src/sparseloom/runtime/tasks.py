"""What differs between a binary label and a number to predict. Nothing else in the runtime asks which a label is.

A model's output for a label stands for `raw = label.offset + label.scale * output`: a logit, or a value. An output of 0
is therefore "the constant", which always predicts the training examples' mean.
"""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data.label import Label
from sparseloom.runtime.diagnostics import BinaryCurves, CurveCollector, RegressionCurves
from sparseloom.runtime.metrics import BinaryScorer, RegressionScorer, Scorer

if TYPE_CHECKING:
    from torch import Tensor


class Task(ABC):
    """The built-in loss, the metrics and the curves of one label. Arrays here are [examples]."""

    predicts_probability: ClassVar[bool]
    """Whether a prediction is the sigmoid of `raw`, and the label is 0 or 1. Otherwise it is `raw` itself."""

    def __init__(self, label: Label, weight: float) -> None:
        self.label = label
        self.weight = weight
        """What the label's loss is multiplied by in the model's."""

    @abstractmethod
    def losses(self, raw: Array, labels: Array) -> Array:
        """Return each example's loss."""

    @abstractmethod
    def torch_losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        """Return the same losses for autograd, from the model's outputs. Fused models have them in `dense.loss`."""

    @abstractmethod
    def excess_variance(self, raw: Array) -> Array:
        """Return the variance of each example's loss less the constant's, were its label unrelated to its features."""

    @abstractmethod
    def new_scorer(self) -> Scorer:
        """Return what adds up this label's metrics."""

    @abstractmethod
    def new_segment_scorer(self, is_small: bool) -> Scorer:
        """Return the same for a part of the examples, with calibration. One that `is_small` may round its AUC."""

    @abstractmethod
    def new_curves(self) -> CurveCollector:
        """Return what adds up this label's charts for the report."""


class BinaryTask(Task):
    """Log loss, judged by AUC and calibration."""

    predicts_probability = True

    def losses(self, raw: Array, labels: Array) -> Array:
        return np.asarray(np.logaddexp(0, np.where(labels == 1, -raw, raw)))

    def torch_losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits  # Fused models never load PyTorch.

        return binary_cross_entropy_with_logits(outputs + self.label.offset, labels, reduction="none")

    def excess_variance(self, raw: Array) -> Array:
        base_rate = 1 / (1 + math.exp(-self.label.offset))
        return (raw - self.label.offset) ** 2 * base_rate * (1 - base_rate)

    def new_scorer(self) -> Scorer:
        return BinaryScorer()

    def new_segment_scorer(self, is_small: bool) -> Scorer:
        return BinaryScorer(is_small)

    def new_curves(self) -> CurveCollector:
        return BinaryCurves(self.label)


class RegressionTask(Task):
    """Squared error in units of the label's variance, so that a constant scores about 1. It is judged by RMSE."""

    predicts_probability = False

    def losses(self, raw: Array, labels: Array) -> Array:
        return np.asarray(((raw - labels) / self.label.scale) ** 2)

    def torch_losses(self, outputs: "Tensor", labels: "Tensor") -> "Tensor":
        return (outputs - (labels - self.label.offset) / self.label.scale) ** 2

    def excess_variance(self, raw: Array) -> Array:
        return 4 * ((raw - self.label.offset) / self.label.scale) ** 2

    def new_scorer(self) -> Scorer:
        return RegressionScorer(self.label.scale)

    def new_segment_scorer(self, is_small: bool) -> Scorer:
        return RegressionScorer(self.label.scale, with_calibration=True)

    def new_curves(self) -> CurveCollector:
        return RegressionCurves(self.label)


TASKS: dict[str, type[Task]] = {"binary": BinaryTask, "regression": RegressionTask}
"""By the name that --task gives."""
