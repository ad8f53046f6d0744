"""Log loss, RMSE, AUC, GAUC and calibration, weighted. All but GAUC take bounded memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids
from sparseloom.data.schema import Label
from sparseloom.runtime.objectives import objective_of
from sparseloom.runtime.tree_sum import TreeSum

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


class GroupAuc:
    """The mean of each group's own AUC, by the weight of its examples. Groups with one class are left out."""

    def __init__(self) -> None:
        self._kept: list[tuple[Ids, Floats, Array, Floats]] = []

    def add(self, groups: Ids, scores: Floats, labels: Floats, weights: Floats) -> None:
        self._kept.append((groups, scores, labels.astype(np.uint8), weights))

    def result(self) -> float | None:
        groups, scores, classes, masses = map(np.concatenate, zip(*self._kept, strict=True))
        order = np.lexsort((scores, groups))
        groups, scores = groups[order], scores[order]
        new_group = np.concatenate([[True], groups[1:] != groups[:-1]])[: len(groups)]
        new_tie = new_group | (scores != np.roll(scores, 1))
        by_tie = np.bincount(2 * (np.cumsum(new_tie) - 1) + classes[order], masses[order], 2 * new_tie.sum())
        (negatives, positives), starts = by_tie.reshape(-1, 2).T, new_group[new_tie]
        group, before = np.cumsum(starts) - 1, np.cumsum(negatives) - negatives
        below = before - before[starts][group] + negatives / 2
        won, bad, good = (np.bincount(group, each) for each in (positives * below, negatives, positives))
        both = (bad > 0) & (good > 0)
        return float(np.average(won[both] / (bad * good)[both], weights=(bad + good)[both])) if both.any() else None


def auc_of(scores: Array, labels: Array) -> float | None:
    auc = Auc()
    auc.add(scores.astype(np.float32), labels.astype(np.float32), np.ones(len(scores), np.float32))
    return auc.result()[0]


class Metrics:
    """Adds up the scores of batches that come in order."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels, self.examples = labels, 0
        self._aucs = {number: Auc() for number, label in enumerate(labels) if label.task == "binary"}
        self._group_aucs: defaultdict[int, GroupAuc] = defaultdict(GroupAuc)
        self._sums: TreeSum[NDArray[np.float64]] = TreeSum()

    def add(
        self, outputs: Floats, predictions: Floats, labels: Floats, weights: Floats, groups: Array | None = None
    ) -> None:
        sums = np.zeros((len(self._labels), 4))
        for number in range(len(self._labels)):
            known = ~np.isnan(labels[:, number])
            output, label, weight = outputs[known, number].astype(np.float64), labels[known, number], weights[known]
            prediction = predictions[known, number]
            if number in self._aucs:
                self._aucs[number].add(prediction, label, weight)
                if groups is not None:
                    given = groups["given"][known]
                    grouped = (each[given] for each in (groups["id"][known], prediction, label, weight))
                    self._group_aucs[number].add(*grouped)
            losses = objective_of(self._labels[number]).losses(output, label)
            exact = weight.astype(np.float64)
            sums[number] = [(each * exact).sum() for each in (losses, label, prediction, 1)]
        self._sums.add(sums)
        self.examples += len(weights)

    def _means(self) -> list[list[float | None]]:
        """Of each label's losses, values and predictions."""
        return [[float(each / weight) if weight else None for each in sums] for *sums, weight in self._sums.total()]

    def scores(self) -> Scores:
        scores: Scores = {"examples": self.examples}
        for number, (label, (mean, truth, predicted)) in enumerate(zip(self._labels, self._means(), strict=True)):
            if number in self._aucs:
                auc, error = self._aucs[number].result()
                own = {"auc": auc, "logloss": mean} | ({"auc_error": error} if error else {})
                if number in self._group_aucs:
                    own["gauc"] = self._group_aucs[number].result()
                ratio = predicted / truth if truth and predicted is not None else None
                own |= {"mean_label": truth, "mean_prediction": predicted, "calibration": ratio}
            else:
                own = {"rmse": None if mean is None else label.scale * math.sqrt(mean)}
            scores |= {(f"{key}_{label.name}" if len(self._labels) > 1 else key): value for key, value in own.items()}
        return scores


def format_scores(scores: Scores) -> str:
    def shown(value: float | None) -> str:
        return "undefined" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"

    return "  ".join(f"{key} {shown(value)}" for key, value in scores.items())
