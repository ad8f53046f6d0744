"""Log loss, RMSE and AUC, weighted, over any number of examples in bounded memory."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparseloom.data.schema import Label
from sparseloom.kernels.jit import Array, Floats
from sparseloom.training.tree import TreeSum

Scores: TypeAlias = dict[str, float | int | None]

EXACT_AUC_EXAMPLES = 10_000_000
_DROPPED_BITS = 8
_BINS = (0x3F800000 >> _DROPPED_BITS) + 1  # Up to the bits of 1.0.


class Auc:
    """The chance that a positive is scored above a negative, ties counting half. Scores are float32 from 0 to 1.

    Up to `exact_to` examples it is exact. Beyond, scores that agree in their first 16 significant bits count as tied,
    and `error` bounds what that can change.
    """

    def __init__(self, exact_to: int = EXACT_AUC_EXAMPLES) -> None:
        self._exact_to, self._count = exact_to, 0
        self._kept: list[tuple[Array, Array, Floats]] = []
        self._bins: NDArray[np.float64] | None = None  # [bins, 2]: the weight of negatives and of positives.

    def add(self, scores: Floats, labels: Floats, weights: Floats) -> None:
        # Floats that aren't negative sort as their bits do.
        self._kept.append((np.abs(scores).view(np.uint32), labels.astype(np.uint8), weights.copy()))
        self._count += len(scores)
        if self._count > self._exact_to:
            self._bins = np.zeros((_BINS, 2)) if self._bins is None else self._bins
            for bits, classes, masses in self._kept:
                np.add.at(self._bins.reshape(-1), 2 * (bits >> _DROPPED_BITS) + classes, masses.astype(np.float64))
            self._kept.clear()

    def result(self) -> tuple[float | None, float]:
        """The AUC, which is None without both classes, and the most that it can be off by."""
        groups: Array
        if self._bins is not None:
            groups = self._bins
        else:
            bits, classes, masses = map(np.concatenate, zip(*self._kept, strict=True))
            distinct, ranks = np.unique(bits, return_inverse=True)
            groups = np.bincount(2 * ranks + classes, masses, 2 * len(distinct)).reshape(-1, 2)
        negatives, positives = groups.T
        pairs = float(negatives.sum() * positives.sum())
        if pairs == 0:
            return None, 0.0
        tied = float((positives * negatives).sum()) / 2 / pairs
        return float((positives * np.cumsum(negatives)).sum()) / pairs - tied, 0.0 if self._bins is None else tied


def auc_of(scores: Array, labels: Array) -> float | None:
    auc = Auc()
    auc.add(scores.astype(np.float32), labels.astype(np.float32), np.ones(len(scores), np.float32))
    return auc.result()[0]


class Metrics:
    """Fed slice by slice, in order."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels, self.examples = labels, 0
        self._aucs = {number: Auc() for number, label in enumerate(labels) if label.task == "binary"}
        self._sums: TreeSum[NDArray[np.float64]] = TreeSum()

    def add(self, outputs: Floats, predictions: Floats, labels: Floats, weights: Floats) -> None:
        sums = np.zeros((len(self._labels), 2))
        for number in range(len(self._labels)):
            known = ~np.isnan(labels[:, number])
            output, label, weight = outputs[known, number].astype(np.float64), labels[known, number], weights[known]
            if number in self._aucs:
                self._aucs[number].add(predictions[known, number], label, weight)
                losses = np.logaddexp(0, np.where(label == 1, -output, output))
            else:
                losses = (output - label) ** 2
            sums[number] = (losses * weight).sum(), weight.sum(dtype=np.float64)
        self._sums.add(sums)
        self.examples += len(weights)

    def _means(self) -> list[float | None]:
        return [float(loss / weight) if weight else None for loss, weight in self._sums.total()]

    def loss(self, label_weights: Sequence[float]) -> float:
        """What training minimises, which validation goes by."""
        terms = zip(self._means(), self._labels, label_weights, strict=True)
        return math.fsum((mean or 0.0) / label.scale**2 * weight for mean, label, weight in terms)

    def scores(self) -> Scores:
        scores: Scores = {"examples": self.examples}
        for number, (label, mean) in enumerate(zip(self._labels, self._means(), strict=True)):
            if number in self._aucs:
                auc, error = self._aucs[number].result()
                own = {"auc": auc, "logloss": mean} | ({"auc_error": error} if error else {})
            else:
                own = {"rmse": None if mean is None else math.sqrt(mean)}
            scores |= {(f"{key}_{label.name}" if len(self._labels) > 1 else key): value for key, value in own.items()}
        return scores


def format_scores(scores: Scores) -> str:
    def shown(value: float | None) -> str:
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"

    return "  ".join(f"{key} {shown(value)}" for key, value in scores.items())
