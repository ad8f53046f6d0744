"""--negative-rate: training on a share of the first label's negatives.

Each one that is kept is weighted to stand in for those that aren't, so the loss is on average that of all the examples,
and a prediction needs no correction afterwards. Shifting the logit instead is a little more accurate for each example,
but leaves a regularised model's mean prediction too low, and has no equivalent for other labels or a module's own loss.
"""

from dataclasses import replace

import numpy as np

from sparseloom.data.examples import Examples
from sparseloom.repro import seeds


def downsample(examples: Examples, rate: float, key: np.uint64) -> Examples:
    """Return the positives, and the share `rate` of the negatives, drawn by `key` and weighted by 1 / `rate`."""
    is_positive = examples.labels[:, 0] != 0
    is_drawn = seeds.uniform(len(examples), key) < rate
    kept = examples.take(np.flatnonzero(is_positive | is_drawn))
    weights = np.where(kept.labels[:, 0] == 0, kept.weights / np.float32(rate), kept.weights)
    return replace(kept, weights=weights)
