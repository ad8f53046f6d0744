"""Which examples make up each batch: a function of their number, the settings and the seed, and nothing else.

Examples are cut into *blocks* of 1,024, and an epoch into *windows* that fit in memory. The data is divided into as
many *strata* as a window has blocks, and each window takes one block from every stratum, so it is a fair sample even
of a file sorted by label. With twelve blocks and three windows:

    strata    [0 1 2] [3 4 5] [6 7 8] [9 10 11]
    window 0   7  2 10  3
    window 1   6  0  9  5
    window 2   8  1 11  4

Within a window, slice n of every batch draws at random from the same few blocks, its *shuffle group*. A batch mixes all
the groups, yet whoever computes a slice needs to read only that slice's blocks.

The words that name the random streams ("lane", "stretches" and the others) are hashed into every model's bits.
"""

import base64
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from sparseloom.arrays import Ints, ceil_div
from sparseloom.repro import seeds

BLOCK_ROWS = 1024
WINDOW_IDS = 1 << 24
"""The ids in a window. Encoded, they take 200 MB."""
_MIN_WINDOW_ROWS = 1 << 16
_MAX_WINDOW_ROWS = 1 << 20
BLOCKS_SAMPLED = 2048
FEW_BLOCKS_SAMPLED = 256
"""Enough for a glance at a few thousand examples."""


def window_rows(columns: int) -> int:
    """Return the examples in a window of data that has one id a cell."""
    return min(max(WINDOW_IDS // columns, _MIN_WINDOW_ROWS), _MAX_WINDOW_ROWS)


def window_rows_with_lists(window: int, rows: int, columns: int, ids_per_row: float) -> int:
    """Return the examples in a window once the ids in lists are counted.

    Lists that at most double a window leave it alone. Otherwise it shrinks to about `WINDOW_IDS`: with 1,000 ids an
    example, from a million examples to 16,777.

    Args:
        window: What `window_rows` gives.
        rows: The examples in the data.
        columns: The number of features.
        ids_per_row: The mean number of ids in an example.
    """
    usual_ids = max(WINDOW_IDS, window * columns)
    if min(window, rows) * ids_per_row <= 2 * usual_ids:
        return window
    return max(int(usual_ids / ids_per_row), 1)


def stratified_sample(rows: int, count: int, seed: int, purpose: str, num_blocks: int = BLOCKS_SAMPLED) -> Ints:
    """Return `count` of the numbers below `rows`, ascending: from all over, but from few enough blocks to read quickly.

    Each `purpose`, such as "held out", gives another sample for the same seed.
    """
    num_blocks = max(num_blocks, 2 * count // BLOCK_ROWS)
    examples_key = seeds.stream(seed, purpose, "rows")
    if rows <= num_blocks * BLOCK_ROWS:
        return seeds.one_from_each_stratum(rows, count, examples_key)

    blocks = seeds.one_from_each_stratum(rows // BLOCK_ROWS, num_blocks, seeds.stream(seed, purpose, "blocks"))
    positions = seeds.one_from_each_stratum(num_blocks * BLOCK_ROWS, count, examples_key)
    block_indices, within_block = np.divmod(positions, BLOCK_ROWS)
    return np.asarray(blocks[block_indices] * BLOCK_ROWS + within_block)


_SentNumbers = Annotated[
    Ints,
    PlainValidator(lambda text: np.frombuffer(base64.b64decode(text), "<i8")),
    PlainSerializer(lambda numbers: base64.b64encode(numbers.astype("<i8").tobytes()).decode()),
]
"""An array that can travel to the workers in JSON, as a sampler does."""


class _EpochOrder(NamedTuple):
    block_starts: Ints  # [blocks]: each block's first example, in the epoch's order
    block_ends: Ints  # [blocks]: how many of the epoch's examples have come by its end


@dataclass(frozen=True)
class Sampler:
    """The order of training. It holds no state, so any process can work out any step's examples."""

    rows: int
    """The examples in the data, with those that are held out."""
    held_out: int
    """How many examples are kept for validation."""
    batch_size: int
    slice_size: int
    window_rows: int
    shuffle: bool
    seed: int
    holds_out_last: bool = False
    """Otherwise single examples from all over are held out, as whole blocks of a sorted file would be whole users."""
    chosen: _SentNumbers | None = field(default=None, compare=False)
    """The numbers of the examples to hold out, ascending, if the data has decided them: by their times, say."""

    @cached_property
    def held_out_rows(self) -> Ints:
        """The numbers of the examples that are kept for validation, ascending."""
        if self.chosen is not None and self.held_out:
            return self.chosen
        if self.holds_out_last:
            return np.arange(self._training_rows, self.rows)
        return stratified_sample(self.rows, self.held_out, self.seed, "held out")

    @property
    def _training_rows(self) -> int:
        return self.rows - self.held_out

    @property
    def steps_per_epoch(self) -> int:
        """The batches in an epoch, of which the last may be short."""
        return ceil_div(self._training_rows, self.batch_size)

    @property
    def steps_per_window(self) -> int:
        """The batches in a window, except for an epoch's last. The windows are as even as can be."""
        return ceil_div(self.steps_per_epoch, ceil_div(self._training_rows, self.window_rows))

    @property
    def windows_per_epoch(self) -> int:
        """The windows in an epoch, which is also the number of blocks in a stratum."""
        return ceil_div(self.steps_per_epoch, self.steps_per_window)

    @property
    def slices(self) -> int:
        """The number of slices in a full batch."""
        return ceil_div(min(self.batch_size, self._training_rows), self.slice_size)

    def batch_size_at(self, step: int) -> int:
        """Return the size of a step's batch, counting steps from 0."""
        examples_done = step % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self._training_rows - examples_done)

    def window(self, epoch: int, index: int, slices: range | None = None) -> Ints:
        """Return the numbers of the examples in one of an epoch's windows, batch after batch.

        With `slices`, only those slices of each batch are there.
        """
        block_starts, block_ends = self._epoch_order(epoch)

        # The window is a stretch of the epoch's examples, and may begin or end within a block.
        window_size = self.steps_per_window * self.batch_size
        window_start = index * window_size
        first, last = np.searchsorted(block_ends, [window_start, window_start + window_size - 1], side="right")
        examples = self._training_rows_in(block_starts[first : last + 1])
        in_earlier_window = window_start - (block_ends[first - 1] if first else 0)
        examples = examples[in_earlier_window : in_earlier_window + window_size]
        return self._deal(examples, range(self.slices) if slices is None else slices, epoch, index)

    @cached_property
    def _orders(self) -> dict[int, _EpochOrder]:
        """The latest epoch's order. It takes a sort of all the blocks, which its windows share."""
        return {}

    def _epoch_order(self, epoch: int) -> _EpochOrder:
        order = self._orders.get(epoch)
        if order is None:
            block_starts = self._block_order(epoch) * BLOCK_ROWS
            order = _EpochOrder(block_starts, np.cumsum(self._count_training_rows(block_starts)))
            self._orders.clear()
            self._orders[epoch] = order
        return order

    def _training_rows_in(self, block_starts: Ints) -> Ints:
        """Return the examples of these blocks that aren't held out, block after block."""
        examples = block_starts[:, None] + np.arange(BLOCK_ROWS)
        is_trained_on = examples < self.rows
        firsts = np.searchsorted(self.held_out_rows, block_starts)
        counts = np.searchsorted(self.held_out_rows, block_starts + BLOCK_ROWS) - firsts
        blocks = np.repeat(np.arange(len(block_starts)), counts)
        held_out = self.held_out_rows[np.arange(len(blocks)) + (firsts - (np.cumsum(counts) - counts))[blocks]]
        is_trained_on[blocks, held_out % BLOCK_ROWS] = False
        return np.asarray(examples[is_trained_on])

    def _count_training_rows(self, block_starts: Ints) -> Ints:
        block_stops = np.minimum(block_starts + BLOCK_ROWS, self.rows)
        held_out = np.searchsorted(self.held_out_rows, block_stops) - np.searchsorted(self.held_out_rows, block_starts)
        return np.asarray(block_stops - block_starts - held_out)

    def _block_order(self, epoch: int) -> Ints:
        """Return the blocks in the epoch's order: one from each stratum, then another from each, and so on."""
        blocks = np.arange(ceil_div(self.rows, BLOCK_ROWS))
        if not self.shuffle:
            return blocks

        stratum_size = self.windows_per_epoch
        shuffled = seeds.shuffled(blocks, seeds.stream(self.seed, "blocks", epoch))
        shuffled_within_strata = shuffled[np.argsort(shuffled // stratum_size, kind="stable")]

        strata = np.arange(ceil_div(len(blocks), stratum_size))
        stratum_ranks = seeds.shuffled(strata, seeds.stream(self.seed, "stretches", epoch))
        stratum_of_position, window_of_position = np.divmod(blocks, stratum_size)
        return shuffled_within_strata[np.lexsort((stratum_ranks[stratum_of_position], window_of_position))]

    def _deal(self, examples: Ints, slices: range, epoch: int, window_index: int) -> Ints:
        """Return these slices of a window's batches.

        When shuffling, slice n of every batch draws on the nth run of the window's examples, in a random order.
        """
        num_full_batches, last_batch_size = divmod(len(examples), self.batch_size)
        num_batches = ceil_div(len(examples), self.batch_size)
        first_position = min(slices.start * self.slice_size, self.batch_size)
        stop_position = min(slices.stop * self.slice_size, self.batch_size)

        def count_before(position: int) -> int:
            """Return how many of the window's examples come before this position in their batch."""
            return num_full_batches * position + min(last_batch_size, position)

        dealt = np.empty((num_batches, stop_position - first_position), np.int64)
        if self.shuffle:
            for start in range(first_position, stop_position, self.slice_size):
                stop = min(start + self.slice_size, stop_position)
                key = seeds.stream(self.seed, "lane", epoch, window_index, start // self.slice_size)
                group = seeds.shuffled(examples[count_before(start) : count_before(stop)], key)
                dealt[:, start - first_position : stop - first_position] = _as_rows(group, num_batches, stop - start)
        else:
            dealt[:] = _as_rows(examples, num_batches, self.batch_size)[:, first_position:stop_position]
        return dealt.reshape(-1)[: count_before(stop_position) - count_before(first_position)]


def _as_rows(values: Ints, num_rows: int, row_size: int) -> Ints:
    """Return the values as a matrix, whose last row is filled up with zeros."""
    return np.pad(values, (0, num_rows * row_size - len(values))).reshape(num_rows, row_size)
