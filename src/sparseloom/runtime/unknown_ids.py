"""Which ids have no row, and so read as zeros. `predict` and `serve` both ask here."""

from itertools import pairwise

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.config.resolved import InputConfig
from sparseloom.data.schema import Schema
from sparseloom.kernels.embedding.unknown_ids import Pulled, Tally, count_unknown
from sparseloom.runtime.base import Slices
from sparseloom.store.backend import RowReader


class UnknownIdFinder:
    """Looks among a model's `columns` of ids, which are all its features but numbers, vectors and positions."""

    def __init__(self, schema: Schema, inputs: InputConfig) -> None:
        self.columns = [each.name for each in schema.features if each.role not in ("numeric", "vector", "position")]
        numbers = {name: number for number, name in enumerate(self.columns)}
        self._column_of_field = np.repeat(
            np.array([numbers.get(name, -1) for name in inputs.table_of], np.int64),
            [inputs.sequences.get(name, 1) for name in inputs.table_of],
        )

    def pull(self, reader: RowReader, slices: Slices, *, by_example: bool) -> tuple[Floats, Tally]:
        """Return some slices' rows and the tally of their ids. On shards that takes one call, as the rows alone do."""
        unique_ids = slices.lookup.unique_ids
        for_counts = unique_ids.for_counts()
        rows, counts = reader.pull([unique_ids, for_counts], train=False)

        num_examples = len(slices.examples)
        totals = np.zeros((2, len(self.columns)), np.int64)
        tally = Tally(totals[0], totals[1], np.zeros((len(self.columns), num_examples if by_example else 0), np.bool_))
        pulled = Pulled(unique_ids.id_offsets, rows, counts.view(np.float64), for_counts.value_offsets)
        scratch = np.empty(len(unique_ids.ids), np.bool_)
        count_unknown(slices.lookup.bag_index, pulled, self._column_of_field, scratch, tally)

        if len(slices.shared_fields):  # The lookup has those ids for the first example only.
            shared = self._column_of_field[slices.shared_fields]
            shared = shared[shared >= 0]
            totals[:, shared] *= num_examples
            tally.has_unknown[shared] = tally.has_unknown[shared, :1]
        return rows, tally

    def names(self, has_unknown: Array) -> list[list[str]]:
        """Return each example's columns that have an unknown id, given a tally's [columns, examples]."""
        examples, columns = np.nonzero(has_unknown.T)
        names = np.array(self.columns, object)[columns].tolist()
        offsets = np.searchsorted(examples, np.arange(has_unknown.shape[1] + 1)).tolist()
        return [names[start:stop] for start, stop in pairwise(offsets)]
