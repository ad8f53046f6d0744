"""Random streams named by a seed and a purpose. Nothing here has state, so no order of calls can matter."""

import hashlib
import json

import numpy as np

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.table import hashing


def stream(seed: int, *purpose: str | int) -> np.uint64:
    """Return the 64-bit key of a stream, such as `stream(7, "table", "user")`, for the functions below.

    The words of a purpose are hashed into every result, so to rename one is to change every model's bits.
    """
    digest = hashlib.sha256(json.dumps([seed, *purpose]).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def uniform(count: int, key: np.uint64) -> Array:
    """Return `count` float64 numbers from 0 to just below 1."""
    top_53_bits = _random_bits(count, key) >> np.uint64(11)
    return top_53_bits / 2.0**53


def shuffled(values: Ints, key: np.uint64) -> Ints:
    """Return a copy of the values in a random order."""
    result = np.array(values, np.int64)
    hashing.shuffle(key, result)
    return result


def one_from_each_stratum(count: int, strata: int, key: np.uint64) -> Ints:
    """Cut `range(count)` into `strata` nearly equal runs, and return one number from each, ascending."""
    edges = np.arange(strata + 1, dtype=np.int64) * count // max(strata, 1)
    lengths = np.diff(edges).astype(np.uint64)
    offsets = _random_bits(strata, key) % lengths
    return edges[:-1] + offsets.astype(np.int64)


def _random_bits(count: int, key: np.uint64) -> Array:
    bits = np.empty(count, np.uint64)
    hashing.draws(key, bits)
    return bits
