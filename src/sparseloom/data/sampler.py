"""Which rows make up each batch: a function of the number of rows, the settings and the seed, and nothing else.

Rows are cut into blocks, and an epoch into windows that fit in memory. The data is divided into as many stretches as
a window has blocks, and each window takes one block from every stretch, so it is a fair sample even of a file sorted
by label. Within a window, slice n of every batch draws at random from the same few blocks, its lane. A batch mixes all
the lanes, yet whoever computes a slice needs to read only that slice's blocks.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sparseloom.arrays import Ints
from sparseloom.repro import seeds

BLOCK_ROWS = 1024
WINDOW_IDS = 1 << 24
"""Encoded, they take 200 MB."""
_MOST_BLOCKS_SAMPLED = 2048


def window_rows(columns: int) -> int:
    """Return the rows in a window of data that has one id a cell."""
    return min(max(WINDOW_IDS // columns, 1 << 16), 1 << 20)


def window_rows_with_lists(window: int, rows: int, columns: int, ids_per_row: float) -> int:
    """Return the rows in a window once the ids in lists are counted.

    Lists that at most double a window leave it alone. Otherwise it shrinks to about `WINDOW_IDS`: with 1,000 ids a row,
    from a million rows to 16,777.
    """
    usual_ids = max(WINDOW_IDS, window * columns)
    if min(window, rows) * ids_per_row <= 2 * usual_ids:
        return window
    return max(int(usual_ids / ids_per_row), 1)


def stratified_sample(rows: int, count: int, seed: int, purpose: str) -> Ints:
    """`count` row numbers, ascending, spread over the whole data but from few enough blocks to be quick to read."""
    blocks = max(_MOST_BLOCKS_SAMPLED, 2 * count // BLOCK_ROWS)
    key = seeds.stream(seed, purpose, "rows")
    if rows <= blocks * BLOCK_ROWS:
        return seeds.one_from_each_stratum(rows, count, key)
    chosen = seeds.one_from_each_stratum(rows // BLOCK_ROWS, blocks, seeds.stream(seed, purpose, "blocks"))
    block, within = np.divmod(seeds.one_from_each_stratum(blocks * BLOCK_ROWS, count, key), BLOCK_ROWS)
    return np.asarray(chosen[block] * BLOCK_ROWS + within)


@dataclass(frozen=True)
class Sampler:
    rows: int
    held_out: int
    """How many rows are kept for validation."""
    batch_size: int
    slice_size: int
    window_rows: int
    shuffle: bool
    seed: int
    holds_out_last: bool = False
    """Otherwise single rows from all over are held out, as whole blocks of a sorted file would be whole users."""

    @cached_property
    def held_out_rows(self) -> Ints:
        if self.holds_out_last:
            return np.arange(self.rows - self.held_out, self.rows)
        return stratified_sample(self.rows, self.held_out, self.seed, "held out")

    @property
    def steps_per_epoch(self) -> int:
        return -(-(self.rows - self.held_out) // self.batch_size)

    @property
    def slices(self) -> int:
        """In a full batch."""
        return -(-min(self.batch_size, self.rows - self.held_out) // self.slice_size)

    def batch_size_at(self, step: int) -> int:
        """The size of a step's batch, counting steps from 0."""
        return min(self.batch_size, self.rows - self.held_out - step % self.steps_per_epoch * self.batch_size)

    @property
    def steps_per_window(self) -> int:
        windows = -(-(self.rows - self.held_out) // self.window_rows)
        return -(-self.steps_per_epoch // windows)

    def window(self, epoch: int, number: int) -> Ints:
        """The numbers of the rows of an epoch's `number`th window, batch after batch."""
        blocks = self._blocks(epoch)
        starts = blocks * BLOCK_ROWS
        stops = np.minimum(starts + BLOCK_ROWS, self.rows)
        sizes = (
            stops - starts - np.searchsorted(self.held_out_rows, stops) + np.searchsorted(self.held_out_rows, starts)
        )
        ends, size = np.cumsum(sizes), self.steps_per_window * self.batch_size
        first, last = np.searchsorted(ends, [number * size, (number + 1) * size - 1], side="right")
        rows = (starts[first : last + 1, None] + np.arange(BLOCK_ROWS)).reshape(-1)
        rows = rows[(rows < self.rows) & ~np.isin(rows, self.held_out_rows, assume_unique=True)]
        skip = number * size - (ends[first] - sizes[first])
        rows = rows[skip : skip + size]
        return self._deal(rows, epoch, number) if self.shuffle else rows

    def _blocks(self, epoch: int) -> Ints:
        blocks = np.arange(-(-self.rows // BLOCK_ROWS))
        if not self.shuffle:
            return blocks
        length = -(-self.steps_per_epoch // self.steps_per_window)  # Of a stretch: one block for each window.
        mixed = seeds.shuffled(blocks, seeds.stream(self.seed, "blocks", epoch))
        mixed = mixed[np.argsort(mixed // length, kind="stable")]  # Each stretch in place, shuffled within.
        stretches = seeds.shuffled(np.arange(blocks[-1] // length + 1), seeds.stream(self.seed, "stretches", epoch))
        return mixed[np.lexsort((stretches[blocks // length], blocks % length))]

    def _deal(self, rows: Ints, epoch: int, number: int) -> Ints:
        lanes = np.arange(len(rows)) % self.batch_size // self.slice_size
        shares = np.split(rows, np.cumsum(np.bincount(lanes))[:-1])
        mixed = [
            seeds.shuffled(share, seeds.stream(self.seed, "lane", epoch, number, n)) for n, share in enumerate(shares)
        ]
        dealt = np.empty_like(rows)
        dealt[np.argsort(lanes, kind="stable")] = np.concatenate(mixed)
        return dealt
