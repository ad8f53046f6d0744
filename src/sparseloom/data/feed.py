"""Training's batches, from any step on."""

from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple, Protocol

import numpy as np

from sparseloom.data.examples import Examples, join, rebatch
from sparseloom.data.order import Order
from sparseloom.data.schema import Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.kernels.jit import Ints


class Batch(NamedTuple):
    examples: Examples
    ends_epoch: bool


class Feed(Protocol):
    @property
    def steps_per_epoch(self) -> int | None:
        """A stream can only estimate this."""

    def batches(self, first_step: int) -> Iterator[Batch]: ...


def encode_all(source: Source, schema: Schema) -> Iterator[Examples]:
    return (schema.encode(chunk, source.locate) for chunk in source.chunks(schema.columns))


class OrderedFeed:
    """Epoch after epoch in an `Order`, holding one window in memory."""

    def __init__(self, source: Source, shelf: Shelf, schema: Schema, order: Order) -> None:
        self._source, self._shelf, self._schema, self._order = source, shelf, schema, order
        self.steps_per_epoch = order.steps_per_epoch
        self._loaded: tuple[Ints, Examples] | None = None

    def load(self, rows: Ints) -> Examples:
        """The rows with these numbers, which ascend."""
        chunks = self._shelf.take(rows, self._schema.columns)
        return join([self._schema.encode(chunk, self._source.locate) for chunk in chunks])

    def batches(self, first_step: int) -> Iterator[Batch]:
        order, size = self._order, self._order.batch_size
        window, positions = None, np.empty(0, np.int64)
        for step in count(first_step):
            epoch, within = divmod(step, order.steps_per_epoch)
            number, batch = divmod(within, order.steps_per_window)
            if window != (epoch, number):
                window, positions = (epoch, number), self._hold(order.window(epoch, number))
            assert self._loaded is not None
            examples = self._loaded[1].take(positions[batch * size : (batch + 1) * size])
            yield Batch(examples, within + 1 == order.steps_per_epoch)

    def _hold(self, rows: Ints) -> Ints:
        """Have the rows in memory, and return their positions there. Data of one window is read only once."""
        ascending, positions = np.unique(rows, return_inverse=True)
        if self._loaded is None or not np.array_equal(self._loaded[0], ascending):
            self._loaded = None
            self._loaded = ascending, self.load(ascending)
        return positions


class StreamFeed:
    """One pass in the data's own order, straight from the files."""

    def __init__(self, source: Source, schema: Schema, batch_size: int) -> None:
        self._source, self._schema, self._batch_size = source, schema, batch_size
        self.steps_per_epoch = source.estimated_rows and -(-source.estimated_rows // batch_size)

    def batches(self, first_step: int) -> Iterator[Batch]:
        ahead = islice(rebatch(encode_all(self._source, self._schema), self._batch_size), first_step, None)
        current = next(ahead, None)
        while current is not None:
            following = next(ahead, None)
            yield Batch(current, following is None)
            current = following
