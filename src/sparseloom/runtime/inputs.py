"""How the examples' bags of ids are laid out as the matrix that a model is given."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.config.resolved import InputConfig
from sparseloom.data.examples import Examples
from sparseloom.kernels import memory
from sparseloom.kernels.embedding.dedupe_columns import Columns
from sparseloom.runtime.base import Slices
from sparseloom.store.lookup import FieldLayout, Lookup


class Inputs:
    """Turns examples into a `Lookup`, whose fields are the parts of the model's matrix.

    A column is one field, pooled into one vector. A padded sequence is a field for each of its positions, with one id
    or none. So `user`, and a `history` of length 3, are four fields.
    """

    def __init__(self, config: InputConfig) -> None:
        self._config = config
        fields = []
        for name, table in config.table_of.items():
            fields += [(table, config.tables[table].dim)] * config.sequences.get(name, 1)
        self._layout = FieldLayout(fields)

    def slices(
        self,
        examples: Examples,
        sizes: Sequence[int],
        loss_weights: Floats,
        seed: Callable[[int], int],
        is_shared: Array | None = None,
    ) -> Slices:
        """Dedupe the examples' ids, and cut the examples into slices of these sizes.

        `is_shared` [fields] says which fields are the same in all examples, and are to be looked up for the first only.
        """
        columns = Columns(
            is_bag=examples.is_bag,
            ids=examples.ids,
            present=examples.present,
            bag_offsets=examples.bag_offsets,
            bag_ids=examples.bag_ids,
            bag_weights=examples.bag_weights,
        )
        if is_shared is not None:
            columns = _first_only(columns, is_shared)
        if self._config.position_fields:
            columns = _without_one_hot(columns, self._config.position_fields)
        if self._config.wide:
            columns = _twice(columns)
        lengths = np.zeros((len(examples), 0), np.int64)
        if self._config.sequences:
            positions = [self._config.sequences.get(name, 0) for name in self._config.table_of]
            columns, lengths = _unpool(columns, np.array(positions))

        ranges = list(pairwise([0, *accumulate(sizes)]))
        slices = Slices(examples, ranges, Lookup(self._layout, columns), lengths, loss_weights, seed)
        return slices if is_shared is None else slices._replace(shared_fields=self._fields_among(is_shared))

    def _fields_among(self, is_chosen: Array) -> Ints:
        """Return the lookup's fields that come from some of the examples' fields. None may be a padded sequence."""
        if self._config.position_fields:
            is_chosen = np.delete(is_chosen, self._config.position_fields)
        return np.flatnonzero(np.tile(is_chosen, 2) if self._config.wide else is_chosen)


def _first_only(columns: Columns, is_shared: Array) -> Columns:
    """Return the columns with blanks in the shared fields of all examples but the first."""
    present = columns.present.copy()
    present[is_shared[~columns.is_bag], 1:] = False
    is_shared_bag = is_shared[columns.is_bag]
    if not is_shared_bag.any():
        return columns._replace(present=present)

    num_examples = present.shape[1]
    lengths = np.diff(columns.bag_offsets).reshape(-1, num_examples)
    lengths[is_shared_bag, 1:] = 0
    starts = columns.bag_offsets[:-1:num_examples].tolist()
    kept = [slice(start, start + size) for start, size in zip(starts, lengths.sum(axis=1).tolist(), strict=True)]
    offsets = np.zeros_like(columns.bag_offsets)
    np.cumsum(lengths, out=offsets[1:])
    return columns._replace(
        present=present,
        bag_offsets=offsets,
        bag_ids=np.concatenate([columns.bag_ids[span] for span in kept]),
        bag_weights=np.concatenate([columns.bag_weights[span] for span in kept]),
    )


def _without_one_hot(columns: Columns, fields: Sequence[int]) -> Columns:
    places = np.cumsum(~columns.is_bag)[list(fields)] - 1
    return columns._replace(
        is_bag=np.delete(columns.is_bag, fields),
        ids=np.delete(columns.ids, places, axis=0),
        present=np.delete(columns.present, places, axis=0),
    )


def _twice(columns: Columns) -> Columns:
    """Return the fields, and then all of them once more."""
    offsets = columns.bag_offsets
    ids = memory.empty((2 * len(columns.ids), columns.ids.shape[1]), np.uint64)
    return Columns(
        is_bag=np.tile(columns.is_bag, 2),
        ids=np.concatenate([columns.ids] * 2, out=ids),
        present=np.concatenate([columns.present] * 2),
        bag_offsets=np.concatenate([offsets[:-1], offsets + offsets[-1]]),
        bag_ids=np.tile(columns.bag_ids, 2),
        bag_weights=np.tile(columns.bag_weights, 2),
    )


def _unpool(columns: Columns, num_positions: Ints) -> tuple[Columns, Ints]:
    """Make each sequence a one-hot field for each position, and also return the lengths as [examples, sequences].

    `num_positions` [fields] is 0 for a field that is no sequence. The others are bags.
    """
    num_examples = columns.ids.shape[1]
    bags_shape = (int(columns.is_bag.sum()), num_examples)
    bag_starts = columns.bag_offsets[:-1].reshape(bags_shape)
    bag_lengths = np.diff(columns.bag_offsets).reshape(bags_shape)
    ids_or_blank = np.append(columns.bag_ids, np.uint64(0))

    ids = []
    present = []
    bags_so_far = np.cumsum(columns.is_bag)
    for field, num_bags in enumerate(bags_so_far):
        if not columns.is_bag[field]:
            ids.append(columns.ids[None, field - num_bags])
            present.append(columns.present[None, field - num_bags])
        else:
            positions = np.arange(num_positions[field])[:, None]
            has_id = positions < bag_lengths[num_bags - 1]
            ids.append(ids_or_blank[np.where(has_id, bag_starts[num_bags - 1] + positions, -1)])
            present.append(has_id)

    is_sequence = num_positions[columns.is_bag] > 0
    is_pooled_id = np.repeat(~is_sequence, bag_lengths.sum(axis=1, dtype=np.int64))
    unpooled = Columns(
        is_bag=np.repeat(columns.is_bag & (num_positions == 0), np.maximum(num_positions, 1)),
        ids=np.concatenate(ids),
        present=np.concatenate(present),
        bag_offsets=np.append(0, bag_lengths[~is_sequence].cumsum(dtype=np.int64)).astype(np.uint32),
        bag_ids=columns.bag_ids[is_pooled_id],
        bag_weights=columns.bag_weights[is_pooled_id],
    )
    return unpooled, np.array(bag_lengths[is_sequence].T, np.int64, order="C")


def slice_sizes(num_examples: int, slice_size: int) -> list[int]:
    """Return the sizes of the slices that some examples are cut into. Only the last may be short."""
    return [min(slice_size, num_examples - start) for start in range(0, num_examples, slice_size)]
