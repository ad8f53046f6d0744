"""--negative-rate: training on a share of the first label's negatives.

Each one that is kept is weighted to stand in for those that aren't, so the loss is on average that of all the rows, and
a prediction needs no correction afterwards. Shifting the logit instead is a little more accurate row by row, but leaves
a regularised model's mean prediction too low, and has no equivalent for other labels or a module's own loss.
"""

import math
from dataclasses import replace

import numpy as np

from sparseloom.config.job import Job
from sparseloom.data.examples import Examples
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.repro import seeds


def downsample(examples: Examples, rate: float, key: np.uint64) -> Examples:
    kept = examples.take(np.flatnonzero((examples.labels[:, 0] != 0) | (seeds.uniform(len(examples), key) < rate)))
    return replace(kept, weights=np.where(kept.labels[:, 0] == 0, kept.weights / np.float32(rate), kept.weights))


def kept_share(job: Job, schema: Schema) -> float:
    """Of all rows, on average."""
    if job.negative_rate is None:
        return 1.0
    label = schema.labels[0]
    if label.task != "binary":
        raise InputError(f'--negative-rate needs a binary first label, and "{label.name}" is a number to predict.')
    positives = 1 / (1 + math.exp(-label.offset))
    return positives + job.negative_rate * (1 - positives)
