"""What a model is trained for and judged by: its labels' loss, predictions and metrics, as one `Objective`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.data.examples import Examples
from sparseloom.data.label import Label
from sparseloom.runtime.diagnostics import Curves
from sparseloom.runtime.metrics import LabelBatch, Scorer, Scores, score_key
from sparseloom.runtime.tasks import TASKS, Task


class Outputs(NamedTuple):
    """What a model says of some examples."""

    raw: Floats
    """[examples, labels]: logits or values."""
    predictions: Floats
    """[examples, labels]: probabilities or values."""
    own_losses: Floats | None = None
    """[examples, labels, 2]: a module's own loss, of its outputs and of a constant's, if it has one and was asked."""


class LossEstimate(NamedTuple):
    """A mean loss over some examples, added up over the labels by their weights."""

    loss: float
    constant_loss: float | None
    """Of always predicting the training examples' mean. None if a module's own loss isn't defined for a constant."""
    standard_error: float
    """Of the difference between the two, were it truly 0. About their own mean, a few examples may show no spread."""
    own_loss: bool
    """Whether this is a module's own loss, and not the built-in one."""


class Objective:
    """A model's labels, each with its `Task`. The training step and the `Predictor` know labels only through this.

    It needs no PyTorch, and is all that a fused model has. `torch_objective` extends it with the same loss for
    autograd, and with a module's own.
    """

    def __init__(self, labels: Sequence[Label], weights: Sequence[float]) -> None:
        self.tasks = [TASKS[label.task](label, weight) for label, weight in zip(labels, weights, strict=True)]

    def clicks(self, labels: Floats) -> Array | None:
        """Return which examples count as clicks of their ids: the first label's positives, if it has such a thing."""
        if not self.tasks[0].predicts_probability:
            return None
        return np.asarray(labels[:, 0] == 1)

    def sum_abs_output(self, outputs: Outputs) -> float:
        """Return how far the examples' outputs are from the constant's, in all. Each is a mean over the labels."""
        offsets = np.array([task.label.offset for task in self.tasks])
        scales = np.array([task.label.scale for task in self.tasks])
        return float((np.abs(outputs.raw - offsets) / scales).mean(axis=1).sum())

    def new_metrics(self) -> "Metrics":
        return Metrics(self.tasks, [task.new_scorer() for task in self.tasks])

    def new_segment_metrics(self, is_small: bool) -> "Metrics":
        return Metrics(self.tasks, [task.new_segment_scorer(is_small) for task in self.tasks])

    def new_loss_meter(self) -> "LossMeter":
        return LossMeter(self.tasks)

    def new_curves(self) -> "DiagnosticsCollector":
        return DiagnosticsCollector(self.tasks)


class Metrics:
    """Adds up every label's scores, over batches that come in order."""

    def __init__(self, tasks: Sequence[Task], scorers: Sequence[Scorer]) -> None:
        self.examples = 0
        self._tasks = tasks
        self._scorers = scorers

    def add(self, examples: Examples, outputs: Outputs) -> None:
        for index, (task, scorer) in enumerate(zip(self._tasks, self._scorers, strict=True)):
            batch = _label_batch(examples, outputs, index)
            scorer.add(batch, task.losses(batch.raw.astype(np.float64), batch.labels))
        self.examples += len(examples)

    def scores(self) -> Scores:
        scores: Scores = {"examples": self.examples}
        for task, scorer in zip(self._tasks, self._scorers, strict=True):
            for metric, value in scorer.scores().items():
                scores[score_key(metric, task.label.name, len(self._tasks))] = value
        return scores


class DiagnosticsCollector:
    """Adds up every label's curves over batches."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._collectors = {task.label.name: task.new_curves() for task in tasks}

    def add(self, examples: Examples, outputs: Outputs) -> None:
        for index, collector in enumerate(self._collectors.values()):
            collector.add(_label_batch(examples, outputs, index))

    def result(self) -> dict[str, Curves]:
        """Return the curves by label, without the labels that no example had."""
        return {name: collector.curves() for name, collector in self._collectors.items() if collector.has_examples}


class LossMeter:
    """Adds up a `LossEstimate` over batches."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._sums = [(task, _LossSums()) for task in tasks]
        self._own_loss = False

    def add(self, outputs: Outputs, labels: Floats, weights: Floats) -> None:
        """Add a batch. `labels` is [examples, labels], with NaN for a blank, and `weights` is [examples]."""
        self._own_loss = outputs.own_losses is not None
        for index, (task, sums) in enumerate(self._sums):
            known = ~np.isnan(labels[:, index])
            if outputs.own_losses is None:
                raw = outputs.raw[known, index].astype(np.float64)
                losses = task.losses(raw, labels[known, index])
                constant_losses = task.losses(np.full_like(raw, task.label.offset), labels[known, index])
                excess_variances = task.excess_variance(raw)
            else:
                losses, constant_losses = outputs.own_losses[known, index].astype(np.float64).T
                excess_variances = np.zeros(len(losses))
            sums.add(weights[known].astype(np.float64), losses, constant_losses, excess_variances)

    def result(self) -> LossEstimate:
        terms = [(task.weight, sums) for task, sums in self._sums if sums.weight]
        loss = math.fsum(weight * sums.loss / sums.weight for weight, sums in terms)
        constant_loss = sum(weight * sums.constant_loss / sums.weight for weight, sums in terms)
        if not math.isfinite(constant_loss):
            return LossEstimate(loss, constant_loss=None, standard_error=0.0, own_loss=self._own_loss)
        variance = math.fsum(weight**2 * sums.variance_of_mean_excess() for weight, sums in terms)
        return LossEstimate(loss, constant_loss, standard_error=math.sqrt(variance), own_loss=self._own_loss)


class _LossSums:
    """One label's weighted sums. An example's excess is its loss less the constant's."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.loss = 0.0
        self.constant_loss = 0.0
        # The rest are by squared weights.
        self._squared_excess = 0.0
        self._expected_variance = 0.0

    def add(self, weights: Array, losses: Array, constant_losses: Array, excess_variances: Array) -> None:
        excess = losses - constant_losses
        self.weight += float(weights.sum())
        self.loss += float((weights * losses).sum())
        self.constant_loss += float((weights * constant_losses).sum())
        self._squared_excess += float(((weights * excess) ** 2).sum())
        self._expected_variance += float((weights**2 * excess_variances).sum())

    def variance_of_mean_excess(self) -> float:
        # A sample that happens to hold no click shows almost no spread, and would seem to settle the matter.
        return max(self._squared_excess, self._expected_variance) / self.weight**2


def _label_batch(examples: Examples, outputs: Outputs, index: int) -> LabelBatch:
    known = ~np.isnan(examples.labels[:, index])
    return LabelBatch(
        raw=outputs.raw[known, index],
        predictions=outputs.predictions[known, index],
        labels=examples.labels[known, index],
        weights=examples.weights[known],
        groups=None if examples.groups is None else examples.groups[known],
    )
