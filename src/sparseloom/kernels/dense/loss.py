"""One example's prediction, loss and gradient, from a fused model's output. `runtime.tasks` has the same for arrays."""

import math
from typing import NamedTuple

from sparseloom.kernels.jit import inline


class Target(NamedTuple):
    """What is predicted. The output stands for `offset + scale * output`, and its loss counts `weight` times."""

    binary: bool
    offset: float
    scale: float
    weight: float


@inline
def sigmoid(logit: float) -> float:
    exponential = math.exp(-abs(logit))  # At most 1, so it never overflows.
    numerator = 1.0 if logit >= 0 else exponential
    return numerator / (1.0 + exponential)


@inline
def loss_and_gradient(target: Target, output: float, label: float) -> tuple[float, float]:
    """Return one example's loss, and its derivative by the output."""
    if target.binary:
        logit = output + target.offset
        loss = max(logit, 0.0) - label * logit + math.log(1.0 + math.exp(-abs(logit)))  # log1p is slower.
        return loss, sigmoid(logit) - label
    error = output - (label - target.offset) / target.scale
    return error * error, 2 * error
