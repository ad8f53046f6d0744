"""Where a numeric column's buckets end. They follow the examples, so each holds about as many as it can learn from."""

import math

import numpy as np

from sparseloom.arrays import Array, Floats, Ints

MIN_BUCKETS = 8
_MAX_BUCKETS = 256


def num_buckets_for(examples: int) -> int:
    """Return about the cube root of the examples: 10 for a thousand, and 100 for a million."""
    return min(max(round(math.cbrt(examples)), MIN_BUCKETS), _MAX_BUCKETS)


def bucket_edges(values: Floats, num_buckets: int) -> tuple[float, ...]:
    """Return the highest value of each bucket but the last.

    A value that fills a bucket gets its own, and the other buckets are shared among the remaining examples. So a column
    that is mostly 0 has as much detail in the rest as any other. In four buckets:

        0 to 99                            (15, 50, 84)
        the same, and 900 further zeros    (0, 26, 74)
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    has_own_bucket = _fills_a_bucket(counts, num_buckets)

    ends_a_bucket = has_own_bucket.copy()
    ends_a_bucket[:-1] |= has_own_bucket[1:]
    others = np.flatnonzero(~has_own_bucket)
    if len(others):
        buckets_left = num_buckets - int(np.count_nonzero(has_own_bucket))
        ends_a_bucket[others[_quantile_indices(counts[others], buckets_left)]] = True

    edges = distinct[:-1][ends_a_bucket[:-1]]
    return tuple((edges + 0).tolist())  # Adding 0 makes -0.0 into 0.0.


def _fills_a_bucket(counts: Ints, num_buckets: int) -> Array:
    """Return which values have at least an even share of the examples that the commoner ones leave."""
    commonest = np.argsort(-counts, kind="stable")[:num_buckets]
    sizes = counts[commonest]
    examples_left = counts.sum() - (np.cumsum(sizes) - sizes)
    buckets_left = num_buckets - np.arange(len(sizes))
    fills = np.zeros(len(counts), bool)
    fills[commonest] = np.logical_and.accumulate(sizes * buckets_left >= examples_left)
    return fills


def _quantile_indices(counts: Ints, num_buckets: int) -> Ints:
    """Return the values at quantiles that lie closer together towards both ends, where a heavy tail differs most."""
    even = np.arange(1, num_buckets) / num_buckets
    quantiles = even * even * (3 - 2 * even)
    ranks = (quantiles * counts.sum()).astype(np.int64)
    return np.asarray(np.searchsorted(np.cumsum(counts), ranks, side="right"))
