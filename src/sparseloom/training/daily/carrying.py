"""Giving a table's rows to other ids, as when a column's buckets have moved."""

from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.features.feature import Feature
from sparseloom.store.backend import Backend
from sparseloom.store.optimizers.ftrl import Ftrl
from sparseloom.store.spec import WAITING, WIDE

NO_PAIRS: Ids = np.zeros((0, 2), np.uint64)


class Overlap(NamedTuple):
    """How many examples have each pair of a new id and an old one."""

    new_ids: Ids
    old_ids: Ids
    examples: Ints

    @classmethod
    def of(cls, pairs: Ids) -> Self:
        """Count some examples' (new id, old id)."""
        distinct, examples = np.unique(pairs, axis=0, return_counts=True)
        return cls(distinct[:, 0].copy(), distinct[:, 1].copy(), examples)


def bucket_pairs(old: Feature, new: Feature) -> Ids:
    """Pair each new bucket's id with that of an old bucket with some of its numbers. Id 0 is a missing number."""
    edges = np.array(new.edges or [0], np.float32)
    members = np.append(edges, np.nextafter(edges[-1], np.float32(np.inf)))[: len(new.edges) + 1]
    old_ids = np.append(0, 1 + np.searchsorted(np.array(old.edges, np.float32), members))
    return np.stack([np.arange(len(old_ids)), old_ids], axis=1).astype(np.uint64)


def carry_rows(backend: Backend, table: str, overlap: Overlap) -> None:
    """Make the new ids a table's only ones, and its wide twin's. Each gets the mean of its examples' old rows."""
    for name in (table, table + WIDE):
        if name in backend.specs:
            _carry(backend, name, overlap)


def _carry(backend: Backend, table: str, overlap: Overlap) -> None:
    spec = backend.specs[table]
    old = backend.export(table)
    order = np.argsort(old.ids)
    has_row = np.isin(overlap.old_ids, old.ids)
    sources = order[np.searchsorted(old.ids[order], overlap.old_ids[has_row])]
    new_ids, destinations = np.unique(overlap.new_ids[has_row], return_inverse=True)

    def share_of(ids: Ids) -> Array:
        """Return each pair's share of the examples of one of its ids."""
        _, inverse_indices = np.unique(ids, return_inverse=True)
        return np.asarray(overlap.examples / np.bincount(inverse_indices, overlap.examples)[inverse_indices])

    def summed(values: Array, shares: Array) -> Array:
        sums = np.zeros((len(new_ids), values.shape[1]))
        np.add.at(sums, destinations, shares[has_row, None] * values[sources])
        return sums

    rows = spec.new_rows(new_ids, summed(old.weights, share_of(overlap.new_ids)))
    rows.counts[:] = summed(old.counts, share_of(overlap.old_ids))
    # FTRL works its weights out from its state. Any other optimizer starts afresh, so that new buckets part quickly.
    if isinstance(spec.optimizer, Ftrl):
        rows.state[:] = summed(old.state, share_of(overlap.new_ids))
    backend.replace(table, rows)
    if WAITING + table in backend.specs:
        backend.replace(WAITING + table, backend.specs[WAITING + table].no_rows())
