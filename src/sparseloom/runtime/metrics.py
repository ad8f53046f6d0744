"""One label's log loss, RMSE, AUC, GAUC and calibration, weighted. All but GAUC take bounded memory."""

import math
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids
from sparseloom.runtime.tree_sum import TreeSum

Scores: TypeAlias = dict[str, float | int | None]
"""Metrics by name, such as `{"examples": 5000, "auc": 0.78}`. None is one that the examples leave undefined."""

EXACT_AUC_EXAMPLES = 10_000_000
_DROPPED_BITS = 8
_BITS_OF_ONE = 0x3F800000  # As a float32.
_ROUGH_AUC_EXAMPLES = 100_000
_ROUGH_DROPPED_BITS = 13


class LabelBatch(NamedTuple):
    """The examples of a batch for which one label isn't blank. Each array is [examples]."""

    raw: Floats
    predictions: Floats
    labels: Floats
    weights: Floats
    groups: Array | None  # As `Examples.groups`.


class Scorer(Protocol):
    """Adds up one label's metrics, over batches that come in order."""

    def add(self, batch: LabelBatch, losses: Array) -> None:
        """Add a batch, with each example's built-in loss."""

    def scores(self) -> Scores:
        """Return the metrics of all batches so far."""


class BinaryScorer:
    """The `Scorer` of a binary label: AUC, log loss, calibration, and with --group, GAUC.

    One that `is_small` takes 2 MB for its AUC, whatever the number of examples, as each of many segments has its own.
    """

    def __init__(self, is_small: bool = False) -> None:
        self._means = _WeightedMeans()
        self._auc = Auc(_ROUGH_AUC_EXAMPLES, _ROUGH_DROPPED_BITS) if is_small else Auc()
        self._group_auc: GroupAuc | None = None

    def add(self, batch: LabelBatch, losses: Array) -> None:
        self._means.add(batch, losses)
        self._auc.add(batch.predictions, batch.labels, batch.weights)
        if batch.groups is None:
            return
        if self._group_auc is None:
            self._group_auc = GroupAuc()
        given = batch.groups["given"]
        self._group_auc.add(
            batch.groups["id"][given], batch.predictions[given], batch.labels[given], batch.weights[given]
        )

    def scores(self) -> Scores:
        means = self._means.result()
        auc, auc_error = self._auc.result()
        scores: Scores = {"auc": auc, "logloss": means.loss}
        if auc_error:
            scores["auc_error"] = auc_error
        if self._group_auc is not None:
            scores["gauc"] = self._group_auc.result()
        return scores | means.calibration()


class RegressionScorer:
    """The `Scorer` of a number: RMSE, in the label's own unit. Its losses come in units of `scale` squared."""

    def __init__(self, scale: float, with_calibration: bool = False) -> None:
        self._scale = scale
        self._with_calibration = with_calibration
        self._means = _WeightedMeans()

    def add(self, batch: LabelBatch, losses: Array) -> None:
        self._means.add(batch, losses)

    def scores(self) -> Scores:
        means = self._means.result()
        scores: Scores = {"rmse": None if means.loss is None else self._scale * math.sqrt(means.loss)}
        return scores | means.calibration() if self._with_calibration else scores


class _Means(NamedTuple):
    loss: float | None = None
    label: float | None = None
    prediction: float | None = None

    def calibration(self) -> Scores:
        ratio = self.prediction / self.label if self.label and self.prediction is not None else None
        return {"mean_label": self.label, "mean_prediction": self.prediction, "calibration": ratio}


class _WeightedMeans:
    def __init__(self) -> None:
        self._sums: TreeSum[NDArray[np.float64]] = TreeSum()

    def add(self, batch: LabelBatch, losses: Array) -> None:
        weights = batch.weights.astype(np.float64)
        sums = [(values * weights).sum() for values in (losses, batch.labels, batch.predictions)]
        self._sums.add(np.array([*sums, weights.sum()]))

    def result(self) -> _Means:
        loss, label, prediction, weight = self._sums.total().tolist()
        if not weight:
            return _Means()
        return _Means(loss / weight, label / weight, prediction / weight)


class Auc:
    """The chance that a positive is scored above a negative, ties counting half. Scores are float32 from 0 to 1.

    Up to `exact_to` examples it is exact. Beyond, scores that differ only in their last `dropped_bits` count as tied,
    and `result` bounds what that can change.
    """

    def __init__(self, exact_to: int = EXACT_AUC_EXAMPLES, dropped_bits: int = _DROPPED_BITS) -> None:
        self._dropped_bits = dropped_bits
        self._exact_to = exact_to
        self._count = 0
        self._batches: list[tuple[Array, Array, Floats]] = []  # The scores' bits, the classes and the weights.
        self._bins: NDArray[np.float64] | None = None  # [bins, 2]: the weight of negatives and of positives.

    def add(self, scores: Floats, labels: Floats, weights: Floats) -> None:
        bits = np.abs(scores).view(np.uint32)  # Floats that aren't negative sort as their bits do.
        self._batches.append((bits, labels.astype(np.uint8), weights.copy()))
        self._count += len(scores)
        if self._count > self._exact_to:
            self._move_to_bins()

    def result(self) -> tuple[float | None, float]:
        """Return the AUC, which is None without both classes, and the most that it can be off by."""
        by_score = self._weights_by_score() if self._bins is None else self._bins
        negatives, positives = by_score.T
        pairs = float(negatives.sum() * positives.sum())
        if pairs == 0:
            return None, 0.0
        won_or_tied = float((positives * np.cumsum(negatives)).sum()) / pairs
        half_tied = float((positives * negatives).sum()) / 2 / pairs
        error = 0.0 if self._bins is None else half_tied
        return won_or_tied - half_tied, error

    def _move_to_bins(self) -> None:
        if self._bins is None:
            self._bins = np.zeros(((_BITS_OF_ONE >> self._dropped_bits) + 1, 2))
        for bits, classes, weights in self._batches:
            np.add.at(self._bins.reshape(-1), 2 * (bits >> self._dropped_bits) + classes, weights.astype(np.float64))
        self._batches.clear()

    def _weights_by_score(self) -> Array:
        """Return [distinct scores, 2]: the weight of negatives and of positives, from the lowest score up."""
        bits, classes, weights = (np.concatenate(arrays) for arrays in zip(*self._batches, strict=True))
        distinct, ranks = np.unique(bits, return_inverse=True)
        return np.bincount(2 * ranks + classes, weights, minlength=2 * len(distinct)).reshape(-1, 2)


class GroupAuc:
    """The mean of each group's own AUC, by the weight of its examples. Groups with one class are left out."""

    def __init__(self) -> None:
        self._batches: list[tuple[Ids, Floats, Array, Floats]] = []

    def add(self, groups: Ids, scores: Floats, labels: Floats, weights: Floats) -> None:
        self._batches.append((groups, scores, labels.astype(np.uint8), weights))

    def result(self) -> float | None:
        by_tie, starts_group = self._weights_by_tie()
        negatives, positives = by_tie.T
        group_of_tie = np.cumsum(starts_group) - 1

        # A positive beats its group's negatives with lower scores, and half of those that it ties with.
        negatives_before = np.cumsum(negatives) - negatives
        negatives_beaten = negatives_before - negatives_before[starts_group][group_of_tie] + negatives / 2

        pairs_won = np.bincount(group_of_tie, positives * negatives_beaten)
        group_negatives = np.bincount(group_of_tie, negatives)
        group_positives = np.bincount(group_of_tie, positives)
        has_both = (group_negatives > 0) & (group_positives > 0)
        if not has_both.any():
            return None
        aucs = pairs_won[has_both] / (group_negatives * group_positives)[has_both]
        return float(np.average(aucs, weights=(group_negatives + group_positives)[has_both]))

    def _weights_by_tie(self) -> tuple[Array, Array]:
        """Sort the examples into ties, which share a group and a score.

        Return [ties, 2], with the weight of their negatives and positives, and [ties], whether each is a group's first.
        """
        groups, scores, classes, weights = (np.concatenate(arrays) for arrays in zip(*self._batches, strict=True))
        order = np.lexsort((scores, groups))
        groups = groups[order]
        scores = scores[order]

        starts_group = np.ones(len(groups), bool)
        starts_group[1:] = groups[1:] != groups[:-1]
        starts_tie = starts_group | (scores != np.roll(scores, 1))
        ties = np.cumsum(starts_tie) - 1
        by_tie = np.bincount(2 * ties + classes[order], weights[order], minlength=2 * starts_tie.sum())
        return by_tie.reshape(-1, 2), starts_group[starts_tie]


def auc_of(scores: Array, labels: Array) -> float | None:
    """Return the AUC of some probabilities, with every example counting the same."""
    auc = Auc()
    auc.add(scores.astype(np.float32), labels.astype(np.float32), np.ones(len(scores), np.float32))
    value, _ = auc.result()
    return value


def score_key(metric: str, label: str, num_labels: int) -> str:
    """Return a metric's name in `Scores`: `auc`, or if the model has several labels, `auc_click`."""
    return f"{metric}_{label}" if num_labels > 1 else metric


def format_scores(scores: Scores) -> str:
    """Return the scores as one line, such as `examples 5,000  auc 0.78`."""
    return "  ".join(f"{key} {_format_score(value)}" for key, value in scores.items())


def format_main_scores(scores: Scores) -> str:
    """Return the line without the two means, whose ratio is there as calibration, and with one of popularity's."""
    minor = ("mean_", "popularity_ndcg", "popularity_mrr", "coverage")
    return format_scores({key: value for key, value in scores.items() if not key.startswith(minor)})


def _format_score(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
