"""Random streams named by a seed and a purpose. Nothing here has state, so no order of calls can matter."""

import hashlib
import json

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.table import hashing


def stream(seed: int, *purpose: str | int) -> np.uint64:
    """64 bits that stand for (seed, *purpose), such as `stream(7, "table", "user")`."""
    name = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return np.uint64(int.from_bytes(name[:8], "little"))


def uniform(count: int, key: np.uint64) -> Array:
    """Numbers from 0 to just below 1."""
    bits = np.empty(count, np.uint64)
    hashing.draws(key, bits)
    return (bits >> np.uint64(11)) / 2.0**53


def shuffled(values: Ints, key: np.uint64) -> Ints:
    result = np.array(values, np.int64)
    hashing.shuffle(key, result)
    return result


def one_from_each_stratum(count: int, strata: int, key: np.uint64) -> Ints:
    """Cut `range(count)` into `strata` nearly equal runs and draw one number from each. Ascending."""
    edges = np.arange(strata + 1, dtype=np.int64) * count // max(strata, 1)
    bits = np.empty(strata, np.uint64)
    hashing.draws(key, bits)
    return edges[:-1] + (bits % np.diff(edges).astype(np.uint64)).astype(np.int64)
