"""Which rows leave a table: by thresholds, or the coldest beyond `max_rows`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.errors import InputError
from sparseloom.kernels.table.eviction import DIGIT_BITS, DIGITS, FADINGS_A_HALVING
from sparseloom.kernels.table.gather_update import MINUTES_A_DAY
from sparseloom.kernels.table.hash_index import IDLE
from sparseloom.store.settings import check_float

_LISTED_AT_ONCE = 1 << 16
_KEPT_FULL = 4096

WAITING_A_ROW = 4
"""How many ids may wait for admission, for each row of `max_rows`."""


def ageing(days: float, decay: float) -> Ageing:
    days, decay = check_float("days", days, below=1e6), check_float("decay", decay)
    if decay > 1:
        raise InputError(f"decay must be from 0 to 1, not {decay:g}.")
    return Ageing(round(days * MINUTES_A_DAY), decay**days, (1 - decay**days) / days if days else 1.0)


class EvictionThreshold(NamedTuple):
    """Rows go that rank below `rank`, the 128 bits of (show, id), or have been idle for more minutes than `idle`."""

    rank: int = 0
    idle: int = IDLE
    both: bool = False
    faded: bool = False
    """Whether rows rank by their faded shows, as they do for `max_rows`."""

    def fading(self, admit_after: int) -> int:
        """Return how much the rows that stay must fade.

        A new row has `admit_after` shows. If every row that stays ranks as high, new ids would be kept out for good.
        So the rows fade until some of those that are out of use rank lower.
        """
        lowest_show = np.uint64(self.rank >> 64).view(np.float64)
        if not self.faded or lowest_show < admit_after:
            return 0
        return 1 if lowest_show < 2 * admit_after else FADINGS_A_HALVING

    @classmethod
    def of(cls, min_show: float | None, max_idle_days: float | None, both: bool) -> Self:
        if min_show is None and max_idle_days is None:
            raise InputError("Give min_show, max_idle_days or both.")
        if both and None in (min_show, max_idle_days):
            raise InputError("To evict only rows that fail both tests, give both min_show and max_idle_days.")
        show = np.float64(0 if min_show is None else check_float("min_show", min_show) + 0.0)
        idle = (
            IDLE if max_idle_days is None else int(check_float("max_idle_days", max_idle_days) * MINUTES_A_DAY + 1e-6)
        )
        return cls(int(show.view(np.uint64)) << 64, min(idle, IDLE), bool(both))


Census = Callable[[int, int, bool], Sequence[Array]]
"""Of the rows whose ranks have a prefix of some digits, a shard's ranks if asked, else counts by the next digit."""


def coldest(rows: int, max_rows: int, census: Census) -> EvictionThreshold:
    """For a table of more than `max_rows`. Finding them reads every row, so a large table also makes room for more."""
    excess = rows - max_rows + max(max_rows - _KEPT_FULL, 0) // 16
    prefix = digits = 0
    while rows > _LISTED_AT_ONCE and digits < DIGITS:
        bins = np.sum(census(prefix, digits, False), axis=0)
        digit = min(int(np.searchsorted(np.cumsum(bins), excess, side="right")), len(bins) - 1)
        digits += 1
        prefix |= digit << (DIGITS - digits) * DIGIT_BITS
        rows, excess = int(bins[digit]), excess - int(bins[:digit].sum())
    ranks = np.concatenate(census(prefix, digits, True)).reshape(-1, 2)
    if not len(ranks):  # Another client has just evicted them.
        return EvictionThreshold()
    show, key = ranks[np.lexsort(ranks.T[::-1])[min(excess, len(ranks) - 1)]].tolist()
    return EvictionThreshold(show << 64 | key, faded=True)


def imported_show(spread: Sequence[int]) -> int:
    """Return the show that an imported row starts with: about the median of a table's, and at least 1.

    `spread` counts the table's rows with a show below 1, 2, 4 and so on.
    """
    median_bin = int(np.searchsorted(np.cumsum(spread), sum(spread) / 2))
    middle_of_bin = 3 * 2**median_bin // 4
    return int(np.clip(middle_of_bin, 1, np.iinfo(np.uint32).max))
