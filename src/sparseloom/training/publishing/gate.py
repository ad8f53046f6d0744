"""Whether a model is fit to publish, that is, to become the checkpoint that `predict`, `serve` and `export` read."""

import math
from typing import NamedTuple

from sparseloom.runtime.objectives import LossEstimate
from sparseloom.store.backend import Backend
from sparseloom.store.reading import table_names

_CLEARLY_WORSE = 0.05
"""The share by which a loss must exceed the constant's."""
_CLEARLY_LOWER_RANKS = math.log(1.5)
"""The same for ranks. Where there is nothing but popularity to learn, a sound model falls somewhat short of it."""
_BEYOND_CHANCE = 3
"""In standard errors. A handful of validation examples shouldn't cost a user their model."""
_BEYOND_DOUBT = 2.0
"""An excess in the built-in loss, where a constant scores 1 at most. Wild outputs have a wild standard error too."""
_REAL_GAIN = 2
"""In standard errors."""
_SLIGHT_GAIN = 0.02
"""As a share of the constant's loss. A larger gain that is within chance says more of the sample than of the model."""


class Evidence(NamedTuple):
    """A model's loss beside a constant's, on the validation examples or else on a sample of the training ones."""

    estimate: LossEstimate
    held_out: bool
    of_ranks: bool = False
    """Whether the loss is a two-tower model's mean logarithm of a rank. Popularity then stands for the constant."""

    @property
    def baseline(self) -> str:
        return "popularity" if self.of_ranks else "a constant"

    def __str__(self) -> str:
        examples = "the validation rows" if self.held_out else "a sample of the training rows"
        estimate = self.estimate
        return f"On {examples} its loss is {estimate.loss:.4g}, and {self.baseline}'s is {estimate.constant_loss:.4g}"


def has_rows(backend: Backend) -> bool:
    """Return whether any embedding table holds a row."""
    return any(backend.size(name) for name in table_names(backend))


def objection(backend: Backend, evidence: Evidence) -> str | None:
    """Return why the model mustn't be published, if it mustn't."""
    if not has_rows(backend):
        return "its tables hold no rows"
    estimate = evidence.estimate
    if estimate.constant_loss is None:
        return None

    excess = estimate.loss - estimate.constant_loss
    tolerated = _CLEARLY_LOWER_RANKS if evidence.of_ranks else _CLEARLY_WORSE * abs(estimate.constant_loss)
    if excess <= tolerated:
        return None
    is_beyond_chance = excess > _BEYOND_CHANCE * estimate.standard_error
    is_beyond_doubt = excess > _BEYOND_DOUBT and not (estimate.own_loss or evidence.of_ranks)
    if is_beyond_chance or is_beyond_doubt:
        return f"it is clearly worse than {evidence.baseline}. {evidence}"
    return None


def doubt(evidence: Evidence) -> str | None:
    """Return what to say of a model that isn't shown to beat a constant, as the rest of "The model ...".

    A sample of the training examples is too small to prove a slight gain, so there any gain counts.
    """
    estimate = evidence.estimate
    if estimate.constant_loss is None:
        return None
    gain = estimate.constant_loss - estimate.loss
    least_gain = _REAL_GAIN * estimate.standard_error if evidence.held_out else 0.0
    if gain > least_gain:
        return None
    if gain > _SLIGHT_GAIN * abs(estimate.constant_loss):
        return f"has too few validation rows to tell it from {evidence.baseline}. {evidence}"
    return f"is no better than {evidence.baseline}. {evidence}"
