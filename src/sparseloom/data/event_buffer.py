"""The shuffle buffer of a two-tower model, which looks up its events' histories only as they are drawn."""

from dataclasses import replace

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data.bad_rows import Locate
from sparseloom.data.examples import Examples, join_bag_fields
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.history import Queries
from sparseloom.data.joins import apply_joins
from sparseloom.data.schema import Schema
from sparseloom.data.shuffle_buffer import ShuffleBuffer

FEWEST_WINDOW_EVENTS = 1 << 17
"""The events in the shuffle's smallest window. They take about 10 MB."""
_BATCHES_PER_WINDOW = 64
"""A slice then draws on 32 blocks, and so on many users, even if the log is sorted by those."""


def window_events(batch_size: int) -> int:
    """Return how many events need to be shuffled together."""
    return max(_BATCHES_PER_WINDOW * batch_size, FEWEST_WINDOW_EVENTS)


def defers_history(schema: Schema) -> bool:
    """Return whether an `EventBuffer` can hold a schema's examples: nothing but the stored events makes the history."""
    if schema.retrieval is None:
        return False
    [history] = schema.histories
    return not history.is_sent and not any(history.name in feature.crossed for feature in schema.features)


class EventBuffer(ShuffleBuffer):
    """Gives the examples that a `ShuffleBuffer` would, but keeps a query in place of each history.

    Fifty items would take ten times the room of the rest, and histories fill up as a log grows.
    """

    def __init__(self, schema: Schema, size: int) -> None:
        super().__init__(schema.without_events(), size)
        [self._history] = schema.histories
        self._history_field = [feature.name for feature in schema.features].index(self._history.name)
        self._queries = [np.empty(size, dtype) for dtype in (np.uint64, bool, np.int64, np.uint64)]
        """The arrays of a `Queries`."""

    def put_chunk(self, start: int, chunk: Chunk, locate: Locate) -> None:
        super().put_chunk(start, chunk, locate)
        queries = self._history.queries(apply_joins(self._schema.joins, chunk, locate), locate)
        for stored, values in zip(self._queries, queries, strict=True):
            stored[start : start + len(chunk.rows)] = values

    def take(self, positions: Ints) -> Examples:
        examples = super().take(positions)
        lists = self._history.lists(Queries._make(stored[positions] for stored in self._queries))
        histories, weights = self._schema.features[self._history_field].encode(lists, self._schema.decimal)
        assert weights is not None

        fields = {
            field: (examples.field(field), examples.id_weights(field))
            for field in np.flatnonzero(examples.is_bag).tolist()
        }
        fields[self._history_field] = (histories, weights)
        bag_offsets, bag_ids, bag_weights = join_bag_fields(list(fields.values()))
        return replace(examples, bag_offsets=bag_offsets, bag_ids=bag_ids, bag_weights=bag_weights)
