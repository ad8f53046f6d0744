"""Whether a day's labels have anything to do with its features, by a permutation test that needs no model."""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data import sampler, spread
from sparseloom.data.cells.ids import Bags
from sparseloom.data.examples import concatenate
from sparseloom.data.selection import AllExamples, Share
from sparseloom.repro import seeds

_EXAMPLES_SAMPLED = 1 << 14
_SHUFFLES = 99
"""Labels that are shuffled already beat all of these on one day in a hundred."""


@spread.task
def look_shuffled(examples: AllExamples, label: int) -> bool:
    """Return whether the features tell no more of a label, given by its place, than of some shuffle of it."""
    rows = len(examples.dataset)
    numbers = sampler.stratified_sample(rows, min(rows, _EXAMPLES_SAMPLED), 0, "drift", sampler.FEW_BLOCKS_SAMPLED)
    sample = concatenate(list(examples.read(Share(0, numbers))))
    labels = sample.labels[:, label].astype(np.float64)
    labelled = np.flatnonzero(~np.isnan(labels))
    if not len(labelled):
        return False

    # Column 0 has the day's own labels, and each other a shuffle. A blank label is taken for the mean.
    residuals = np.zeros((len(labels), 1 + _SHUFFLES))
    residuals[labelled, 0] = labels[labelled] - labels[labelled].mean()
    for shuffle in range(1, 1 + _SHUFFLES):
        order = seeds.shuffled(labelled, seeds.stream(0, "shuffled labels", shuffle))
        residuals[labelled, shuffle] = residuals[order, 0]

    dependence = np.zeros(1 + _SHUFFLES)
    for field in range(sample.fields):
        explained = _explained_by(sample.field(field), residuals)
        if not np.allclose(explained, explained[0]):  # As for a column with one value.
            dependence += (explained - explained.mean()) / explained.std()
    return bool(dependence[0] <= dependence[1:].max())


def _explained_by(bags: Bags, residuals: Array) -> Array:
    """Return each column's sum of squares between the groups of examples that share an id. A list's last id counts."""
    examples = np.flatnonzero(bags.lengths)
    ids = bags.ids[bags.lengths.cumsum()[examples] - 1]
    order = np.argsort(ids, kind="stable")
    _, starts, sizes = np.unique(ids[order], return_index=True, return_counts=True)
    sums = np.add.reduceat(residuals[examples[order]], starts)
    return np.asarray((sums**2 / sizes[:, None]).sum(axis=0))
