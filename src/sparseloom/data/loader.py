"""Training's batches, from any step on."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import count, islice, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from sparseloom.arrays import Ints, ceil_div
from sparseloom.data.bad_rows import Locate
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.event_buffer import EventBuffer, defers_history
from sparseloom.data.examples import Examples, rebatch
from sparseloom.data.formats.chunks import CHUNK_ROWS, Chunk, in_parts
from sparseloom.data.sampler import BLOCK_ROWS, Sampler
from sparseloom.data.schema import Schema
from sparseloom.data.shuffle_buffer import ShuffleBuffer
from sparseloom.data.source import Source
from sparseloom.kernels import parallel

_CHUNKS_AHEAD = 4
_WINDOWS_IN_MEMORY = 2  # The current one, and the one that is read meanwhile.
_MAX_THREADS_PER_WINDOW = 4  # Each may have to decode the same row group up to its own examples.


class Batch(NamedTuple):
    """The examples of one training step."""

    examples: Examples
    ends_epoch: bool


class DataLoader(Protocol):
    """What a trainer takes its batches from."""

    @property
    def steps_per_epoch(self) -> int | None:
        """The batches in an epoch. A stream can only estimate this, if that."""

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        """Yield the batches from a step on, counting from 0. Another thread reads ahead, until this is closed."""


def encode_all(source: Source, schema: Schema) -> Iterator[Examples]:
    """Return all of a source's examples in their order, a chunk at a time."""
    return (schema.encode(chunk, source.locate) for chunk in source.chunks(schema.projection))


class _Window(NamedTuple):
    """One of the sampler's windows, read and encoded.

    For the batches [7, 2] and [5, 9], `numbers` is [2, 5, 7, 9] and `batch_order` is [2, 0, 1, 3].
    """

    epoch: int
    index_in_epoch: int
    numbers: Ints
    """Those of the examples in the buffer, ascending. It may have other windows' too."""
    batch_order: Ints
    buffer: ShuffleBuffer


class SampledLoader:
    """Loads epoch after epoch in a sampler's order, a window at a time.

    Args:
        locate: Says where a bad example is in the user's files.
        dataset: The examples.
        schema: Encodes them.
        sampler: Orders them.
        slices: The slices of each batch that are loaded. A worker needs only its own, and by default all are.
    """

    def __init__(
        self, locate: Locate, dataset: IndexedDataset, schema: Schema, sampler: Sampler, slices: range | None = None
    ) -> None:
        self.steps_per_epoch = sampler.steps_per_epoch
        self._locate = locate
        self._dataset = dataset
        self._schema = schema
        self._sampler = sampler
        self._window: _Window | None = None

        self._slices = range(sampler.slices) if slices is None else slices
        first_position = self._slices.start * sampler.slice_size
        stop_position = min(self._slices.stop * sampler.slice_size, sampler.batch_size)
        self._loaded_per_batch = max(stop_position - first_position, 0)
        self._holds_all = len(self._slices) >= sampler.slices and sampler.windows_per_epoch <= _WINDOWS_IN_MEMORY
        """Whether the data takes no more memory than reading ahead would, so that it is read only once."""
        self._keeps_window = self._holds_all or sampler.windows_per_epoch == 1
        """Whether the next window may have the same examples."""
        self._spare_buffers: deque[ShuffleBuffer] = deque(maxlen=1)

        self._max_chunk_rows = sampler.window_rows
        if schema.joins:  # They can bring long lists that the readers never saw, but the window's size allows for them.
            self._max_chunk_rows = max(sampler.window_rows // 8, BLOCK_ROWS)

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        """Yield whole batches from a step on, without end."""
        with closing(self.iter_steps(first_step)) as steps:
            for step, examples in enumerate(steps, first_step):
                assert examples is not None
                yield Batch(examples, ends_epoch=(step + 1) % self.steps_per_epoch == 0)

    def iter_steps(self, first_step: int) -> Generator[Examples | None, None, None]:
        """Yield `examples_at` every step from one on. The epoch's next window is read meanwhile."""
        num_threads = parallel.count()  # If a `prefetch` calls this, it allows only one after the first step.
        steps_per_window = self._sampler.steps_per_window
        first_epoch, first_batch = divmod(first_step, self.steps_per_epoch)
        for epoch in count(first_epoch):
            indices = range(first_batch // steps_per_window, self._sampler.windows_per_epoch)
            with closing(self._move_through(epoch, indices, num_threads)) as current_indices:
                for index in current_indices:
                    start = max(first_batch, index * steps_per_window)
                    stop = min((index + 1) * steps_per_window, self.steps_per_epoch)
                    for batch_index in range(start, stop):
                        yield self.examples_at(epoch * self.steps_per_epoch + batch_index)
            first_batch = 0

    def _move_through(self, epoch: int, indices: range, num_threads: int) -> Generator[int, None, None]:
        """Make each of these windows the current one in turn, and yield its index.

        The first is read here and with all threads, so that a caller who is itself reading ahead can give it up when
        the run ends. One other thread reads the rest.
        """

        def later_windows() -> Iterator[_Window | None]:
            yield None  # The item that `prefetch` would put all threads on.
            yield from map(partial(self._read_window, epoch), indices[1:])

        with closing(parallel.prefetch(later_windows(), depth=1)) as windows:
            self._release_window()
            with parallel.limit(num_threads):
                self._window = self._read_window(epoch, indices[0])
                next(windows)
            yield indices[0]
            for index in indices[1:]:
                self._release_window()
                self._window = next(windows)
                yield index

    def examples_at(self, step: int) -> Examples | None:
        """Return this loader's slices of a step's batch, counting steps from 0, or None if a short batch has none."""
        epoch, batch_in_epoch = divmod(step, self.steps_per_epoch)
        index, batch_in_window = divmod(batch_in_epoch, self._sampler.steps_per_window)
        if self._window is None or self._window.epoch != epoch or self._window.index_in_epoch != index:
            self._release_window()
            self._window = self._read_window(epoch, index)

        size = self._loaded_per_batch
        positions = self._window.batch_order[batch_in_window * size : (batch_in_window + 1) * size]
        return self._window.buffer.take(positions) if len(positions) else None

    def _chunks(self, numbers: Ints) -> Iterator[Chunk]:
        chunks = in_parts(self._dataset.take(numbers, self._schema.projection), self._max_chunk_rows)
        return parallel.while_wanted(chunks)

    def _release_window(self) -> None:
        """Give the window's memory to the next that is read. Faulting new memory in takes as long as filling it."""
        if self._window is not None and not self._keeps_window:
            self._window.buffer.clear()
            self._spare_buffers.append(self._window.buffer)
            self._window = None

    def _read_window(self, epoch: int, index: int) -> _Window:
        in_batch_order = self._sampler.window(epoch, index, self._slices)
        previous = self._window if self._keeps_window else None
        if self._holds_all:
            is_trained_on = np.ones(self._sampler.rows, bool)
            is_trained_on[self._sampler.held_out_rows] = False
            numbers = np.flatnonzero(is_trained_on) if previous is None else previous.numbers
            batch_order = is_trained_on.cumsum().take(in_batch_order) - 1 if self._sampler.held_out else in_batch_order
        else:
            numbers, batch_order = _sorted_with_ranks(in_batch_order)

        if previous is not None and np.array_equal(previous.numbers, numbers):
            return _Window(epoch, index, numbers, batch_order, previous.buffer)
        return _Window(epoch, index, numbers, batch_order, self._buffered(numbers))

    def _empty_buffer(self, size: int) -> ShuffleBuffer:
        with suppress(IndexError):  # Another thread may add one at any time.
            spare = self._spare_buffers.pop()
            if len(spare) >= size:
                return spare
        kind = EventBuffer if defers_history(self._schema) else ShuffleBuffer
        return kind(self._schema, size)

    def _buffered(self, numbers: Ints) -> ShuffleBuffer:
        buffer = self._empty_buffer(len(numbers))

        def fill(share: slice) -> None:
            position = share.start
            for chunk in self._chunks(numbers[share]):
                buffer.put_chunk(position, chunk, self._locate)
                position += len(chunk.rows)
            assert position == share.stop

        parallel.parallel_map(fill, _shares(len(numbers)))
        return buffer


def _shares(num_examples: int) -> list[slice]:
    """Cut some examples into a run for each thread that is to read them."""
    num_threads = min(parallel.count(), num_examples // CHUNK_ROWS + 1, _MAX_THREADS_PER_WINDOW)
    cuts = [num_examples * thread // num_threads for thread in range(num_threads + 1)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def _sorted_with_ranks(numbers: Ints) -> tuple[Ints, Ints]:
    """Return distinct numbers in order, and where each has gone. NumPy sorts much faster than it argsorts."""
    index_bits = len(numbers).bit_length()
    indices = np.arange(len(numbers))
    with_indices = np.sort(numbers << index_bits | indices)
    ranks = np.empty_like(indices)
    ranks[with_indices & ((1 << index_bits) - 1)] = indices
    return with_indices >> index_bits, ranks


class StreamLoader:
    """Loads one pass in the data's own order, straight from the files."""

    def __init__(self, source: Source, schema: Schema, batch_size: int) -> None:
        self._source = source
        self._schema = schema
        self._batch_size = batch_size
        estimated_rows = source.estimated_rows
        self.steps_per_epoch = None if estimated_rows is None else ceil_div(estimated_rows, batch_size)

    def batches(self, first_step: int) -> Generator[Batch, None, None]:
        """Yield the batches from a step on. Those before it are read and thrown away."""
        read = self._source.chunks(self._schema.projection)
        encoded = (self._schema.partly_encode(chunk, self._source.locate) for chunk in read)
        with closing(parallel.prefetch(encoded, _CHUNKS_AHEAD)) as chunks:
            remaining = islice(rebatch(chunks, self._batch_size), first_step, None)
            current = next(remaining, None)
            while current is not None:
                following = next(remaining, None)
                yield Batch(current, ends_epoch=following is None)
                current = following
