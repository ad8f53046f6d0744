"""What scoring shows beyond the scores, small enough to keep in a checkpoint: curves, and ids without a row."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from sparseloom.arrays import Array, Floats
from sparseloom.data.label import Label
from sparseloom.runtime.metrics import LabelBatch
from sparseloom.store.backend import RowReader
from sparseloom.store.unique_ids import UniqueIds

Points = list[tuple[float, float]]

_OUTPUT_BINS = 2048
_OUTPUT_REACH = 8.0  # To each side of the label's base rate or mean, in logits or standard deviations.
_RESIDUAL_BINS = 64
_RESIDUAL_REACH = 4  # To each side of 0, in standard deviations.
_CALIBRATION_GROUPS = 12
_ROC_POINTS = 100


class Curves(BaseModel):
    """The report's charts for one label."""

    baseline: dict[str, float]
    """The scores of always predicting the training examples' mean."""
    calibration: Points
    """The mean prediction and mean label of about equally heavy groups, by prediction."""
    roc: Points = []
    residuals: Points = []
    """Label less prediction, and the share of examples near that."""
    mean_label: float | None = None
    mean_prediction: float | None = None


class HistoryGroup(BaseModel):
    """The scores of the events whose users had seen from `shortest` to `longest` items."""

    shortest: int
    longest: int | None
    examples: int
    recall: float
    ndcg: float
    popularity_recall: float


class ExampleList(BaseModel):
    """What one user would be given. The items are as they were written, if perhaps cut short."""

    recent: list[str]
    recommended: list[str]
    target: str
    """The item that came next. It is blank if the catalogue lacks it."""
    rank: int


class RankingDiagnostics(BaseModel):
    """What the report shows of one pass over some events, besides the scores."""

    top: int
    items: int
    recommended_items: int
    """How many of them are in any list."""
    unknown_items: int
    """The events whose item the catalogue lacks. They count as misses."""
    seen_items: int
    """The events whose item was left out, as the user had seen it. They count as misses too."""
    by_history: list[HistoryGroup]
    examples: list[ExampleList]


class Diagnostics(BaseModel):
    """What the report shows of one pass over some labelled examples, besides the scores."""

    labels: dict[str, Curves]
    unseen: dict[str, float]
    """By table, the share of the ids' occurrences that had no row."""
    ranking: RankingDiagnostics | None = None
    """A two-tower model has these, and no labels."""


class CurveCollector(ABC):
    """Adds up one label's `Curves` over batches, in histograms over the model's output."""

    def __init__(self, label: Label) -> None:
        self._label = label
        self._weights = np.zeros(_OUTPUT_BINS)
        self._label_sums = np.zeros(_OUTPUT_BINS)
        self._prediction_sums = np.zeros(_OUTPUT_BINS)

    @property
    def has_examples(self) -> bool:
        return bool(self._weights.any())

    def add(self, batch: LabelBatch) -> None:
        bins = _bin_indices((batch.raw - self._label.offset) / self._label.scale, _OUTPUT_REACH, _OUTPUT_BINS)
        self._weights += np.bincount(bins, batch.weights, _OUTPUT_BINS)
        self._label_sums += np.bincount(bins, batch.weights * batch.labels.astype(np.float64), _OUTPUT_BINS)
        self._prediction_sums += np.bincount(bins, batch.weights * batch.predictions, _OUTPUT_BINS)

    @abstractmethod
    def curves(self) -> Curves:
        """Return the curves of all batches so far."""

    def _mean(self, sums: Array) -> float:
        return float(sums.sum() / self._weights.sum())

    def _calibration(self) -> Points:
        quantiles = (self._weights.cumsum() - self._weights / 2) / self._weights.sum()
        groups = (quantiles * _CALIBRATION_GROUPS).astype(np.int64)
        weights = np.bincount(groups, self._weights)
        filled = weights > 0
        mean_predictions = np.bincount(groups, self._prediction_sums)[filled] / weights[filled]
        mean_labels = np.bincount(groups, self._label_sums)[filled] / weights[filled]
        return _points(mean_predictions, mean_labels)


class BinaryCurves(CurveCollector):
    """Calibration and the ROC curve."""

    def curves(self) -> Curves:
        positive_rate = self._label_sums.sum() / self._weights.sum()
        base_logit = self._label.offset
        constant_logloss = float(np.logaddexp(0, base_logit) - positive_rate * base_logit)
        return Curves(
            baseline={"auc": 0.5, "logloss": constant_logloss},
            calibration=self._calibration(),
            roc=self._roc() if 0 < positive_rate < 1 else [],
            mean_label=self._mean(self._label_sums),
            mean_prediction=self._mean(self._prediction_sums),
        )

    def _roc(self) -> Points:
        positives = self._label_sums
        negatives = self._weights - positives
        false_rates = np.append(0, negatives[::-1].cumsum() / negatives.sum())
        true_rates = np.append(0, positives[::-1].cumsum() / positives.sum())
        # The sum of the two rates runs from 0 to 2, and spaces the points evenly along the curve.
        nearest = np.searchsorted(false_rates + true_rates, np.linspace(0, 2, _ROC_POINTS))
        chosen = np.unique(nearest.clip(max=_OUTPUT_BINS))
        return _points(false_rates[chosen], true_rates[chosen])


class RegressionCurves(CurveCollector):
    """Calibration and a histogram of the residuals."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self._constant_squared_error = 0.0
        self._residual_weights = np.zeros(_RESIDUAL_BINS)

    def add(self, batch: LabelBatch) -> None:
        super().add(batch)
        labels = batch.labels.astype(np.float64)
        self._constant_squared_error += float((batch.weights * (labels - self._label.offset) ** 2).sum())
        bins = _bin_indices((labels - batch.predictions) / self._label.scale, _RESIDUAL_REACH, _RESIDUAL_BINS)
        self._residual_weights += np.bincount(bins, batch.weights, _RESIDUAL_BINS)

    def curves(self) -> Curves:
        total_weight = self._weights.sum()
        middles = ((np.arange(_RESIDUAL_BINS) + 0.5) / _RESIDUAL_BINS - 0.5) * 2 * _RESIDUAL_REACH * self._label.scale
        return Curves(
            baseline={"rmse": math.sqrt(self._constant_squared_error / total_weight)},
            calibration=self._calibration(),
            residuals=_points(middles, self._residual_weights / total_weight),
            mean_label=self._mean(self._label_sums),
            mean_prediction=self._mean(self._prediction_sums),
        )


class UnseenIds(NamedTuple):
    """By table, the occurrences of ids that have no row, and of all ids."""

    unseen: Counter[str]
    total: Counter[str]

    @classmethod
    def none(cls) -> Self:
        return cls(Counter(), Counter())

    @classmethod
    def among(cls, unique_ids: UniqueIds, rows: Floats, reader: RowReader) -> Self:
        """Count a batch's ids, given the rows that were pulled for them."""
        tally = cls.none()
        request = unique_ids.for_counts()
        [counts] = reader.pull([request], train=False)
        for index, table in enumerate(unique_ids.tables):
            # An imported row has no shows and FTRL leaves rows at zero, so only both together mean that there is none.
            has_weights = unique_ids.rows(rows, index).any(axis=1)
            has_counts = request.rows(counts, index).view(np.float64).any(axis=1)
            occurrences = unique_ids.counts[unique_ids.id_offsets[index] : unique_ids.id_offsets[index + 1]]
            tally.unseen[table] += int(occurrences[~(has_weights | has_counts)].sum())
            tally.total[table] += int(occurrences.sum())
        return tally

    def add(self, other: "UnseenIds") -> None:
        self.unseen.update(other.unseen)
        self.total.update(other.total)

    def shares(self) -> dict[str, float]:
        return {table: self.unseen[table] / total for table, total in self.total.items() if total}


def _bin_indices(values: Array, reach: float, num_bins: int) -> Array:
    """Return each value's place among equal bins from -`reach` to `reach`. The outermost take all that is beyond."""
    return np.asarray(np.clip((values / reach + 1) * (num_bins / 2), 0, num_bins - 1), np.int64)


def _points(xs: Array, ys: Array) -> Points:
    """Pair up the values, to five digits, which keeps a checkpoint's manifest small."""
    return [(float(f"{x:.5g}"), float(f"{y:.5g}")) for x, y in zip(xs, ys, strict=True)]
