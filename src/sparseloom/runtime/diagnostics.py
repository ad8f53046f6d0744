"""What scoring shows beyond the scores, small enough to keep in a checkpoint: curves, and ids without a row."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from sparseloom.arrays import Array, Floats
from sparseloom.data.examples import Examples
from sparseloom.data.schema import Label
from sparseloom.runtime.base import Outputs
from sparseloom.store.unique_ids import UniqueIds

Points = list[tuple[float, float]]

_BINS, _REACH = 2048, 8.0  # Around the label's base rate or mean, in logits or standard deviations.
_GROUPS, _ROC_POINTS, _RESIDUAL_BINS = 12, 100, 64


class Curves(BaseModel):
    baseline: dict[str, float]
    """The scores of always predicting the training rows' mean."""
    calibration: Points
    """The mean prediction and mean label of about equally heavy groups, by prediction."""
    roc: Points = []
    residuals: Points = []
    """Label less prediction, and the share of examples near that."""


class Diagnostics(BaseModel):
    labels: dict[str, Curves]
    unseen: dict[str, float]
    """By table, the share of the ids' occurrences that had no row."""


class DiagnosticsCollector:
    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels = labels
        self._sums = np.zeros((len(labels), 4, _BINS))  # Weighted: of ones, labels, predictions and squared labels.
        self._residuals = np.zeros((len(labels), _RESIDUAL_BINS))
        self._unseen, self._asked = Counter[str](), Counter[str]()

    def add(self, part: Examples, outputs: Outputs) -> None:
        for n, label in enumerate(self._labels):
            known = ~np.isnan(part.labels[:, n])
            truth, predicted = part.labels[known, n].astype(np.float64), outputs.predictions[known, n]
            bins = _bins((outputs.raw[known, n] - label.offset) / label.scale, _REACH, _BINS)
            weights = part.weights[known]
            for sums, values in zip(self._sums[n], (1, truth, predicted, (truth - label.offset) ** 2), strict=True):
                sums += np.bincount(bins, weights * values, _BINS)
            if label.task == "regression":
                self._residuals[n] += np.bincount(
                    _bins((truth - predicted) / label.scale, 4, _RESIDUAL_BINS), weights, _RESIDUAL_BINS
                )

    def add_rows(self, keys: UniqueIds, rows: Floats, counts: Floats) -> None:
        """An imported row has no shows and FTRL leaves rows at zero, so only both together mean that there is none."""
        counted = keys.for_counts()
        for t, name in enumerate(keys.tables):
            absent = ~(keys.rows(rows, t).any(axis=1) | counted.rows(counts, t).view(np.float64).any(axis=1))
            occurrences = keys.counts[keys.id_offsets[t] : keys.id_offsets[t + 1]]
            self._unseen[name] += int(occurrences[absent].sum())
            self._asked[name] += int(occurrences.sum())

    def result(self) -> Diagnostics:
        curves = {label.name: self._curves(n, label) for n, label in enumerate(self._labels) if self._sums[n, 0].any()}
        return Diagnostics(labels=curves, unseen={name: self._unseen[name] / n for name, n in self._asked.items() if n})

    def _curves(self, n: int, label: Label) -> Curves:
        weights, truths, predictions, squares = self._sums[n]
        total, mean = weights.sum(), truths.sum() / weights.sum()
        groups = ((weights.cumsum() - weights / 2) / total * _GROUPS).astype(np.int64)
        mass, *sums = (np.bincount(groups, each) for each in (weights, predictions, truths))
        calibration = _points(*(each[mass > 0] / mass[mass > 0] for each in sums))
        if label.task == "regression":
            middles = ((np.arange(_RESIDUAL_BINS) + 0.5) / _RESIDUAL_BINS - 0.5) * 8 * label.scale
            residuals = _points(middles, self._residuals[n] / total)
            return Curves(
                baseline={"rmse": math.sqrt(squares.sum() / total)}, calibration=calibration, residuals=residuals
            )
        baseline, roc = {"auc": 0.5, "logloss": float(np.logaddexp(0, label.offset) - mean * label.offset)}, []
        if 0 < mean < 1:
            x, y = (np.append(0, each[::-1].cumsum() / each.sum()) for each in (weights - truths, truths))
            chosen = np.unique(np.searchsorted(x + y, np.linspace(0, 2, _ROC_POINTS)).clip(max=_BINS))
            roc = _points(x[chosen], y[chosen])
        return Curves(baseline=baseline, calibration=calibration, roc=roc)


def _bins(values: Array, reach: float, count: int) -> Array:
    return np.asarray(np.clip((values / reach + 1) * (count / 2), 0, count - 1), np.int64)


def _points(x: Array, y: Array) -> Points:
    return [(float(f"{a:.5g}"), float(f"{b:.5g}")) for a, b in zip(x, y, strict=True)]
