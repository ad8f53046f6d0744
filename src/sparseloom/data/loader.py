"""Training's batches, from any step on."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count, islice
from typing import NamedTuple, Protocol

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples, join, rebatch
from sparseloom.data.formats.chunks import CHUNK_ROWS, in_parts
from sparseloom.data.sampler import BLOCK_ROWS, Sampler
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.kernels import parallel

_CHUNKS_AHEAD = 4
_MOST_READERS = 4  # Of one window. Each may have to decode the same row group up to its own rows.


class Batch(NamedTuple):
    examples: Examples
    ends_epoch: bool


class DataLoader(Protocol):
    @property
    def steps_per_epoch(self) -> int | None:
        """A stream can only estimate this."""

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        """Another thread reads ahead, until this is closed."""


def encode_all(source: Source, schema: Schema) -> Iterator[Examples]:
    return (schema.encode(chunk, source.locate) for chunk in source.chunks(schema.columns))


class _Window(NamedTuple):
    epoch: int
    number: int
    rows: Ints
    positions: Ints
    """In `rows`, batch after batch."""
    examples: Examples | None


class SampledLoader:
    """Epoch after epoch in an `Sampler`, a window at a time; or of that, only what some slices need."""

    def __init__(
        self,
        locate: Callable[[int], str],
        shelf: IndexedDataset,
        schema: Schema,
        order: Sampler,
        slices: range | None = None,
    ) -> None:
        self._locate, self._shelf, self._schema, self._order = locate, shelf, schema, order
        self.steps_per_epoch = order.steps_per_epoch
        slices = range(order.slices) if slices is None else slices
        self._own = range(order.batch_size)[slices.start * order.slice_size : slices.stop * order.slice_size]
        self._held: _Window | None = None
        # A join can bring long lists that the readers never saw, but the window's size allows for them.
        self._most_chunk_rows = max(order.window_rows // 8, BLOCK_ROWS) if schema.joins else order.window_rows

    def load(self, rows: Ints) -> Examples:
        """The rows with these numbers, which ascend."""
        shares = np.array_split(rows, min(parallel.count(), len(rows) // CHUNK_ROWS + 1, _MOST_READERS))
        return join([part for parts in parallel.parallel_map(self._encode, shares) for part in parts])

    def _encode(self, rows: Ints) -> list[Examples]:
        chunks = in_parts(self._shelf.take(rows, self._schema.columns), self._most_chunk_rows)
        return [self._schema.encode(chunk, self._locate) for chunk in parallel.while_wanted(chunks)]

    def examples_at(self, step: int) -> Examples | None:
        """This feed's rows of a step's batch, counting steps from 0. None if a short batch has none for it."""
        epoch, within = divmod(step, self.steps_per_epoch)
        number, batch = divmod(within, self._order.steps_per_window)
        if self._held is None or self._held[:2] != (epoch, number):
            self._make_room()
            self._held = self._read(epoch, number)
        positions, examples = self._held.positions[batch * len(self._own) :][: len(self._own)], self._held.examples
        return examples.take(positions) if examples is not None and len(positions) else None

    def _make_room(self) -> None:
        """Data of one window is read only once."""
        if self._order.steps_per_window < self.steps_per_epoch:
            self._held = None

    def _read(self, epoch: int, number: int) -> _Window:
        window, held = self._order.window(epoch, number), self._held
        if len(self._own) < self._order.batch_size:
            places = np.arange(len(window)) % self._order.batch_size
            window = window[(places >= self._own.start) & (places < self._own.stop)]
        rows, positions = np.unique(window, return_inverse=True)
        if held and np.array_equal(held.rows, rows):
            return _Window(epoch, number, rows, positions, held.examples)
        return _Window(epoch, number, rows, positions, self.load(rows) if len(rows) else None)

    def iter_steps(self, first_step: int) -> Generator[Examples | None, None, None]:
        """`at` every step from one on. The epoch's next window is read meanwhile."""
        length, size = self.steps_per_epoch, self._order.steps_per_window
        first_epoch, start = divmod(first_step, length)
        for epoch in count(first_epoch):
            numbers = range(start // size, -(-length // size))
            with closing(parallel.prefetch(map(partial(self._read, epoch), numbers), 1)) as windows:
                for number in numbers:
                    self._make_room()
                    self._held = next(windows)
                    for within in range(max(start, number * size), min((number + 1) * size, length)):
                        yield self.examples_at(epoch * length + within)
            start = 0

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        with closing(self.iter_steps(first_step)) as each:
            for step, examples in enumerate(each, first_step):
                assert examples is not None
                yield Batch(examples, (step + 1) % self.steps_per_epoch == 0)


class StreamLoader:
    """One pass in the data's own order, straight from the files."""

    def __init__(self, source: Source, schema: Schema, batch_size: int) -> None:
        self._source, self._schema, self._batch_size = source, schema, batch_size
        self.steps_per_epoch = source.estimated_rows and -(-source.estimated_rows // batch_size)

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        with closing(parallel.prefetch(encode_all(self._source, self._schema), _CHUNKS_AHEAD)) as chunks:
            rest = islice(rebatch(chunks, self._batch_size), first_step, None)
            current = next(rest, None)
            while current is not None:
                following = next(rest, None)
                yield Batch(current, following is None)
                current = following
