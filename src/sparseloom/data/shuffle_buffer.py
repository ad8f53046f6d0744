"""Encoded examples in a form from which batches can be drawn at random."""

import numpy as np

from sparseloom.arrays import Array, Ints, ceil_div
from sparseloom.data.bad_rows import Locate
from sparseloom.data.examples import GROUP, Examples, bag_columns, empty_bags
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.schema import Schema
from sparseloom.kernels import memory
from sparseloom.kernels.parse import transpose


class ShuffleBuffer:
    """Room for some examples, each of which lies in one piece.

    Drawing an example from columns would miss the cache once for every field. Here it takes a line for eight fields,
    and those lines are fetched together.
    """

    def __init__(self, schema: Schema, size: int) -> None:
        self._schema = schema
        self._is_bag = np.array([feature.weighted for feature in schema.features])
        self._bag_fields = int(self._is_bag.sum())
        self._one_hot_fields = len(self._is_bag) - self._bag_fields

        words = self._one_hot_fields + ceil_div(self._one_hot_fields, transpose.FIELDS_PER_WORD)
        self._records = np.empty((size, words), np.uint64)
        self._bags = transpose.BagsByExample(
            lengths=np.empty((size, self._bag_fields), np.uint32),
            addresses=np.empty((size if self._bag_fields else 0, 2), np.int64),
        )
        self._bag_memory: list[Array] = []
        """What the addresses point into."""
        self._labels = np.empty((size, len(schema.labels)), np.float32)
        self._weights = np.empty(size, np.float32)
        self._groups = None if schema.group is None else np.empty(size, GROUP)

    def __len__(self) -> int:
        return len(self._weights)

    def clear(self) -> None:
        """Forget the examples, and keep the room for others."""
        self._bag_memory.clear()

    def put_chunk(self, start: int, chunk: Chunk, locate: Locate) -> None:
        """Encode some rows, and `put` them."""
        self.put(start, self._schema.encode(chunk, locate))

    def put(self, start: int, examples: Examples) -> None:
        """Store examples from a position on. Threads may fill different positions at once."""
        positions = slice(start, start + len(examples))
        self._weights[positions] = examples.weights  # First, as NumPy checks that they fit and the kernels don't.
        self._labels[positions] = examples.labels
        if self._groups is not None:
            self._groups[positions] = examples.groups
        transpose.pack_one_hot(examples.ids, examples.present, self._records[positions])

        if self._bag_fields:
            ids = np.empty_like(examples.bag_ids)
            weights = np.empty_like(examples.bag_weights)
            self._bag_memory += [ids, weights]
            target = transpose.BagsByExample(self._bags.lengths[positions], self._bags.addresses[positions])
            transpose.pack_bags(bag_columns(examples), ids, weights, target)

    def take(self, positions: Ints) -> Examples:
        """Return the examples at these positions, in their order. They must have been `put`."""
        weights = self._weights.take(positions)  # First, as NumPy checks the positions and the kernels don't.
        ids = memory.empty((self._one_hot_fields, len(positions)), np.uint64)
        present = np.empty(ids.shape, bool)
        transpose.take_one_hot(self._records, positions, ids, present)

        bags = empty_bags(np.zeros(1, np.uint32), len(positions), 0)
        if self._bag_fields:
            offsets = memory.empty(self._bag_fields * len(positions) + 1, np.uint32)
            num_ids = transpose.take_bag_offsets(self._bags.lengths, positions, offsets)
            bags = empty_bags(offsets, len(positions), num_ids)
            transpose.take_bags(self._bags, positions, bags)

        return Examples(
            is_bag=self._is_bag,
            ids=ids,
            present=present,
            bag_offsets=bags.offsets,
            bag_ids=bags.ids,
            bag_weights=bags.weights,
            labels=self._labels.take(positions, axis=0),
            weights=weights,
            groups=None if self._groups is None else self._groups[positions],
        )
