"""Rows whose weights take other places, in a table of another dim."""

from dataclasses import replace

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.checkpoint.row_files import Rows
from sparseloom.store.optimizers.base import kernel_spec
from sparseloom.store.spec import TableSpec

NEW = -1
"""In place of the source of a weight that has none."""


def with_moved_weights(rows: Rows, spec: TableSpec, sources: Ints) -> Rows:
    """Return rows of the table `spec` whose weight j is their weight `sources[j]`, with its optimizer state.

    A `NEW` weight is 0. With the sources [2, NEW, 0], the weights [5, 6, 7] become [7, 0, 5].
    """
    new_spec = replace(spec, dim=len(sources))
    moved = new_spec.new_rows(rows.ids, np.zeros((len(rows), len(sources))))
    moved.counts[:] = rows.counts
    moved.idle[:] = rows.idle

    destinations = np.flatnonzero(sources != NEW)
    origins = sources[destinations]
    moved.weights[:, destinations] = rows.weights[:, origins]

    # An optimizer's state is some arrays as long as the weights, and then some numbers for the whole row.
    num_arrays = kernel_spec(spec.optimizer, spec.dim + 1).state_size - spec.rule.state_size
    for array in range(num_arrays):
        moved.state[:, array * new_spec.dim + destinations] = rows.state[:, array * spec.dim + origins]
    moved.state[:, num_arrays * new_spec.dim :] = rows.state[:, num_arrays * spec.dim :]
    return moved
