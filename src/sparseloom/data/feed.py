"""Training's batches, from any step on."""

from collections.abc import Callable, Iterator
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
    """Epoch after epoch in an `Order`, holding one window in memory; or of that, only what some slices need."""

    def __init__(
        self, locate: Callable[[int], str], shelf: Shelf, schema: Schema, order: Order, slices: range | None = None
    ) -> None:
        self._locate, self._shelf, self._schema, self._order = locate, shelf, schema, order
        self.steps_per_epoch = order.steps_per_epoch
        slices = range(order.slices) if slices is None else slices
        self._own = range(order.batch_size)[slices.start * order.slice_size : slices.stop * order.slice_size]
        self._window: tuple[int, int] | None = None
        self._positions = self._rows = np.empty(0, np.int64)
        self._examples: Examples | None = None

    def load(self, rows: Ints) -> Examples:
        """The rows with these numbers, which ascend."""
        return join(
            [self._schema.encode(chunk, self._locate) for chunk in self._shelf.take(rows, self._schema.columns)]
        )

    def at(self, step: int) -> Examples | None:
        """This feed's rows of a step's batch, counting steps from 0. None if a short batch has none for it."""
        epoch, within = divmod(step, self.steps_per_epoch)
        number, batch = divmod(within, self._order.steps_per_window)
        if self._window != (epoch, number):
            self._hold(self._order.window(epoch, number))
            self._window = (epoch, number)
        positions = self._positions[batch * len(self._own) : (batch + 1) * len(self._own)]
        return self._examples.take(positions) if self._examples is not None and len(positions) else None

    def _hold(self, window: Ints) -> None:
        """Data of one window is read only once."""
        places = np.arange(len(window)) % self._order.batch_size
        rows, self._positions = np.unique(
            window[(places >= self._own.start) & (places < self._own.stop)], return_inverse=True
        )
        if not np.array_equal(self._rows, rows):
            self._examples = None
            self._rows, self._examples = rows, self.load(rows) if len(rows) else None

    def batches(self, first_step: int) -> Iterator[Batch]:
        for step in count(first_step):
            examples = self.at(step)
            assert examples is not None
            yield Batch(examples, (step + 1) % self.steps_per_epoch == 0)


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
