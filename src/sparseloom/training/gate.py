"""Whether a model is fit to publish, that is, to become the checkpoint that `predict`, `serve` and `export` read."""

from sparseloom.runtime.objectives import LossEstimate
from sparseloom.store.store import Store

_CLEARLY_WORSE = 0.05
"""The share by which a loss must exceed the constant's."""
_BEYOND_CHANCE = 3
"""In standard errors. A handful of validation rows shouldn't cost a user their model."""
_BEYOND_DOUBT = 2.0
"""An excess in the built-in loss, where a constant scores 1 at most. Wild outputs have a wild standard error too."""
_REAL_GAIN = 2
"""In standard errors."""


def objection(store: Store, estimate: LossEstimate | None, examples: str) -> str | None:
    """Return why the model mustn't be published, if it mustn't. `examples` says what the estimate was taken on."""
    if not any(len(store[name]) for name in store):
        return "its tables hold no rows"
    if estimate is None or estimate.constant_loss is None:
        return None

    excess = estimate.loss - estimate.constant_loss
    if excess <= _CLEARLY_WORSE * abs(estimate.constant_loss):
        return None
    if excess > _BEYOND_CHANCE * estimate.standard_error or (excess > _BEYOND_DOUBT and not estimate.own_loss):
        return f"it is clearly worse than a constant. {_comparison(estimate, examples)}"
    return None


def lack_of_gain(estimate: LossEstimate, examples: str, held_out: bool) -> str | None:
    """Return the figures that show a model to be no better than a constant, if they do.

    A sample of the training rows is too small to prove a slight gain, so there any gain counts.
    """
    if estimate.constant_loss is None:
        return None
    least_gain = _REAL_GAIN * estimate.standard_error if held_out else 0.0
    if estimate.constant_loss - estimate.loss > least_gain:
        return None
    return _comparison(estimate, examples)


def _comparison(estimate: LossEstimate, examples: str) -> str:
    return f"On {examples} its loss is {estimate.loss:.4g}, and a constant's is {estimate.constant_loss:.4g}"
