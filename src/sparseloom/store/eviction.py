"""Which rows leave a table: those that fail a user's thresholds, or the coldest beyond `max_rows`.

`kernels.table.eviction` says what a row's rank and its fading are.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.errors import InputError
from sparseloom.kernels.table.eviction import DIGIT_BITS, DIGITS, FADINGS_PER_HALVING
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.kernels.table.hash_index import IDLE
from sparseloom.store.settings import check_float

_LISTED_AT_ONCE = 1 << 16
_KEPT_FULL = 4096
"""A table with a `max_rows` up to this is cut back to exactly that. Of the rows beyond it, one in 16 more goes."""

WAITING_PER_ROW = 4
"""How many ids may wait for admission, for each row of `max_rows`."""


def ageing(days: float, decay: float) -> Ageing:
    """Return what `Table.age` does to a row, from its arguments."""
    days = check_float("days", days, below=1e6)
    decay = check_float("decay", decay)
    if decay > 1:
        raise InputError(f"decay must be from 0 to 1, not {decay:g}.")
    kept = decay**days
    return Ageing(minutes=round(days * MINUTES_A_DAY), old=kept, new=(1 - kept) / days if days else 1.0)


class EvictionThreshold(NamedTuple):
    """Which rows to evict. By default, none."""

    rank: int = 0
    """Rows go that rank below these 128 bits of (show, id)."""
    idle: int = IDLE
    """Rows go that have been idle for more minutes than this."""
    both: bool = False
    """Whether a row must fail both tests."""
    faded: bool = False
    """Whether rows rank by their faded shows, as they do for `max_rows`."""

    @classmethod
    def of(cls, min_show: float | None, max_idle_days: float | None, both: bool) -> Self:
        """Return the threshold for the arguments of `Table.evict`."""
        if min_show is None and max_idle_days is None:
            raise InputError("Give min_show, max_idle_days or both.")
        if both and None in (min_show, max_idle_days):
            raise InputError("To evict only rows that fail both tests, give both min_show and max_idle_days.")

        rank = 0
        if min_show is not None:
            show = np.float64(check_float("min_show", min_show) + 0.0)  # Adding 0 clears the sign bit of -0.
            rank = int(show.view(np.uint64)) << 64
        idle = IDLE
        if max_idle_days is not None:
            minutes = check_float("max_idle_days", max_idle_days) * MINUTES_A_DAY
            idle = min(int(minutes + 1e-6), IDLE)  # The product may fall just short of a whole minute.
        return cls(rank, idle, bool(both))

    def fading(self, admit_after: int) -> int:
        """Return how much the rows that stay must fade.

        A new row has `admit_after` shows. If every row that stays ranks as high, new ids would be kept out for good.
        So the rows fade until some of those that are out of use rank lower.
        """
        lowest_show = np.uint64(self.rank >> 64).view(np.float64)
        if not self.faded or lowest_show < admit_after:
            return 0
        return 1 if lowest_show < 2 * admit_after else FADINGS_PER_HALVING


RankHistograms = Callable[[int, int, bool], Sequence[Array]]
"""A function of (prefix, digits, listing) that returns each shard's `TableMemory.rank_histogram` of one table."""


def coldest(num_rows: int, max_rows: int, rank_histograms: RankHistograms) -> EvictionThreshold:
    """Return the threshold that cuts a table back to `max_rows`, which it is beyond.

    Finding it reads every row, so a large table also makes room for more. It is a radix selection: each round fixes one
    more digit of the rank, until the rows with that prefix are few enough to list and sort.
    """
    num_to_evict = num_rows - max_rows + max(max_rows - _KEPT_FULL, 0) // 16
    prefix = 0
    digits = 0
    num_candidates = num_rows
    while num_candidates > _LISTED_AT_ONCE and digits < DIGITS:
        bins = np.sum(rank_histograms(prefix, digits, False), axis=0)
        digit = min(int(np.searchsorted(np.cumsum(bins), num_to_evict, side="right")), len(bins) - 1)
        digits += 1
        prefix |= digit << (DIGITS - digits) * DIGIT_BITS
        num_candidates = int(bins[digit])
        num_to_evict -= int(bins[:digit].sum())

    ranks = np.concatenate(rank_histograms(prefix, digits, True)).reshape(-1, 2)
    if not len(ranks):  # Another client has just evicted them.
        return EvictionThreshold()
    shows, ids = ranks.T
    lowest_kept = np.lexsort((ids, shows))[min(num_to_evict, len(ranks) - 1)]
    return EvictionThreshold(rank=int(shows[lowest_kept]) << 64 | int(ids[lowest_kept]), faded=True)


def imported_show(show_histogram: Sequence[int]) -> int:
    """Return the show that an imported row starts with: about the median of a table's, and at least 1.

    `show_histogram` counts the table's rows with a show below 1, 2, 4 and so on.
    """
    median_bin = int(np.searchsorted(np.cumsum(show_histogram), sum(show_histogram) / 2))
    middle_of_bin = 3 * 2**median_bin // 4
    return int(np.clip(middle_of_bin, 1, np.iinfo(np.uint32).max))
