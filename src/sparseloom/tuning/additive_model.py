"""A model that is a sum of one weight for each column's or cross's value. It is fitted by boosting, on a sample.

It takes a moment to fit, and it knows no interaction but those that have been added to it. So what a cross gains on its
residuals is what the columns say only together.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.data.label import Label
from sparseloom.kernels import parallel
from sparseloom.kernels.cross_gains import Residuals, cross_gains

Term: TypeAlias = tuple[int, ...]
"""The columns of a cross, by their places in the sample, ascending. A single column is a term too."""

_PRIORS = np.array([2.0, 8.0, 32.0, 128.0])
"""Weights of a spread from 0.7 down to 0.09, in logits or in standard deviations of the residuals."""
_CELLS_PER_EXAMPLE = 4
_MOST_COLUMNS_IN_A_TERM = 3


class CodedExamples(NamedTuple):
    """Some examples in a random order, so that the first few are a fair sample too."""

    codes: Indices  # [columns + 1, examples]: each column's values, numbered from 0, and then a column of zeros
    labels: Floats  # [examples, labels], NaN for a blank
    weights: Floats  # [examples]


def numbered(values: Array) -> Indices:
    """Number the distinct values from 0, in order of first occurrence: [70, 9, 70] gives [0, 1, 0]."""
    return np.asarray(pa.array(values).dictionary_encode().indices).astype(np.uint32)


class _Outputs:
    """The model's outputs for one label of some examples."""

    def __init__(self, examples: CodedExamples, index: int, label: Label) -> None:
        self._codes = examples.codes
        self._is_binary = label.task == "binary"
        labels = examples.labels[:, index].astype(np.float64)
        is_known = ~np.isnan(labels)
        self._targets = np.where(is_known, labels, 0.0)
        self._weights = _as_counts(np.where(is_known, examples.weights.astype(np.float64), 0.0))
        self.raw = np.full(len(labels), label.offset)

    def noise(self) -> float:
        """Return the unit of a weight: a logit, or the residuals' standard deviation."""
        if self._is_binary or not self._weights.any():
            return 1.0
        return float(np.sqrt(np.average((self._targets - self.raw) ** 2, weights=self._weights))) or 1.0

    def residuals(self, noise: float) -> Residuals:
        if not self._is_binary:
            return Residuals(self._codes, self._weights * (self._targets - self.raw) / noise, self._weights)
        probabilities = 0.5 + 0.5 * np.tanh(self.raw / 2)
        gradients = self._weights * (self._targets - probabilities)
        return Residuals(self._codes, gradients, self._weights * probabilities * (1 - probabilities))


def _as_counts(weights: Array) -> Array:
    """Scale weights to add up to the number of equal examples that would be as strong evidence."""
    sum_of_squares = np.square(weights).sum()
    return np.asarray(weights * weights.sum() / sum_of_squares) if sum_of_squares else weights


class _LabelModel:
    """The part of the model for one label."""

    def __init__(self, fitted: _Outputs, held_out: _Outputs, sizes: Ints) -> None:
        self._fitted = fitted
        self._held_out = held_out
        self._sizes = sizes
        self._update_residuals()

    def _update_residuals(self) -> None:
        self._noise = self._fitted.noise()
        self._fitted_residuals = self._fitted.residuals(self._noise)
        self._held_out_residuals = self._held_out.residuals(self._noise)

    def gains(self, terms: Ints, most_examples: int | None = None) -> Array:
        """Return the gain of each of [terms, 3] under each prior, going by the first examples of both kinds."""
        fitted = _first(self._fitted_residuals, most_examples)
        held_out = _first(self._held_out_residuals, most_examples)

        def gains_of(share: Ints) -> Array:
            gains = np.zeros((len(share), len(_PRIORS)))
            sums = np.empty((_CELLS_PER_EXAMPLE * len(fitted.gradients), 2))
            cross_gains(fitted, held_out, self._sizes, share, _PRIORS, sums, gains)
            return gains

        shares = np.array_split(terms, min(parallel.count(), len(terms)))
        return np.concatenate(parallel.parallel_map(gains_of, shares))

    def add(self, term: Ints) -> float:
        """Take a Newton step on a term's weights if the held-out examples gain by that, and return the gain."""
        [gains] = self.gains(term[None])
        if gains.max() <= 0:
            return 0.0
        fitted = self._fitted_residuals
        combinations = np.zeros(len(self._fitted.raw) + len(self._held_out.raw), np.uint64)
        for column in term:
            combinations *= np.uint64(self._sizes[column])
            combinations += np.concatenate([fitted.codes[column], self._held_out_residuals.codes[column]])
        cells = numbered(combinations)
        fitted_cells, held_out_cells = np.split(cells, [len(fitted.gradients)])

        num_cells = int(cells.max()) + 1
        gradients = np.bincount(fitted_cells, fitted.gradients, num_cells)
        hessians = np.bincount(fitted_cells, fitted.hessians, num_cells)
        weights = self._noise * gradients / (hessians + _PRIORS[gains.argmax()])
        self._fitted.raw += weights[fitted_cells]
        self._held_out.raw += weights[held_out_cells]
        self._update_residuals()
        return float(gains.max())


def _first(residuals: Residuals, count: int | None) -> Residuals:
    return Residuals(residuals.codes, residuals.gradients[:count], residuals.hessians[:count])


class AdditiveModel:
    """Starts as the constant, and is given one term after another.

    A gain is the rise in the held-out examples' log-likelihood, added up over the labels. A term that knows nothing
    reaches a gain of t with a probability of about exp(-t) at most.

    Args:
        fitted: The examples that weights are estimated from.
        held_out: Those that they are judged on.
        labels: The labels to learn, by their places in the examples.
    """

    def __init__(self, fitted: CodedExamples, held_out: CodedExamples, labels: dict[int, Label]) -> None:
        self.num_columns = len(fitted.codes) - 1
        self.num_examples = max(len(fitted.weights), len(held_out.weights))
        self.sizes = np.maximum(fitted.codes.max(axis=1), held_out.codes.max(axis=1)).astype(np.int64) + 1
        """How many values each column has."""
        self._models = [
            _LabelModel(_Outputs(fitted, index, label), _Outputs(held_out, index, label), self.sizes)
            for index, label in labels.items()
        ]

    def padded(self, terms: Sequence[Term] | Ints) -> Ints:
        """Return terms of one length as [terms, 3], filled up with the column of zeros."""
        columns = np.asarray(terms, np.int64)
        missing = _MOST_COLUMNS_IN_A_TERM - columns.shape[1]
        return np.pad(columns, ((0, 0), (0, missing)), constant_values=self.num_columns)

    def gains(self, padded_terms: Ints, most_examples: int | None = None) -> Array:
        """Return what each term would gain if it were added now. `most_examples` trades precision for time."""
        by_label = [model.gains(padded_terms, most_examples).max(axis=1) for model in self._models]
        return np.asarray(np.sum(by_label, axis=0))

    def add(self, padded_term: Ints) -> float:
        """Add a term for the labels that gain by it, and return its gain."""
        return sum(model.add(padded_term) for model in self._models)
