"""TensorNet's normalization tables, which hold each feature's sum, sum of squares and count.

PCTRDNN's sum of squares is taken around the mean of the moment. So in a store, its statistics have twice the features:
the values, and then those squares.
"""

import re
import struct

import numpy as np

from sparseloom.checkpoint.damage import damaged
from sparseloom.fs.files import Location
from sparseloom.store.statistics import Moments
from sparseloom.tools.tensornet import layout
from sparseloom.tools.tensornet.layout import NORMS

NAME = re.compile(rf"{NORMS}/(?P<number>[0-9]+)(?P<pctrdnn>/pctrdnn)?")
"""Matches what `name_of` returns."""

_HEADER = struct.Struct("<?i")  # Whether it is PCTRDNN's, and the number of features.
_BYTES_PER_FEATURE = 3 * 8


def name_of(number: int, pctrdnn: bool) -> str:
    """Return the name that a normalization table's statistics have in a store."""
    return f"{NORMS}/{number}/pctrdnn" if pctrdnn else f"{NORMS}/{number}"


def read(path: Location) -> tuple[Moments, bool]:
    """Return a table's statistics, and whether they are PCTRDNN's."""
    with layout.unzipped(path) as file:
        data = file.read()
    pctrdnn, features = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
    if features < 1 or len(data) < _HEADER.size + _BYTES_PER_FEATURE * features:
        raise damaged(path, "is cut off")

    totals = np.frombuffer(data, "<f8", count=3 * features, offset=_HEADER.size).reshape(features, 3)
    sums, sums_of_squares, counts = totals.T
    if not np.isfinite(totals).all() or (sums_of_squares < 0).any() or (counts < 0).any():
        raise damaged(path, "has totals that are negative or not finite")

    divisor = np.where(counts > 0, counts, np.inf)
    mean = sums / divisor
    mean_square = sums_of_squares / divisor
    if pctrdnn:
        moments = Moments(np.tile(counts, 2), mean=np.concatenate([mean, mean_square]), variance=np.zeros(2 * features))
    else:
        moments = Moments(counts.copy(), mean=mean, variance=np.maximum(mean_square - mean**2, 0))
    return moments, pctrdnn


def write(path: Location, moments: Moments, pctrdnn: bool) -> None:
    """Write statistics as `read` takes them."""
    if pctrdnn:
        mean, mean_square = np.split(moments.mean, 2)
    else:
        mean = moments.mean
        mean_square = moments.variance + moments.mean**2
    counts = moments.examples[: len(mean)]
    totals = np.stack([mean * counts, mean_square * counts, counts], axis=1)
    with layout.zipped(path) as file:
        file.write(_HEADER.pack(pctrdnn, len(mean)))
        file.write(totals.astype("<f8").tobytes())
