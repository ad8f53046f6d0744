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

NAME = re.compile(rf"{NORMS}/([0-9]+)(/pctrdnn)?")

_HEAD = struct.Struct("<?i")


def name_of(number: int, pctrdnn: bool) -> str:
    return f"{NORMS}/{number}{'/pctrdnn' * pctrdnn}"


def read(path: Location) -> tuple[Moments, bool]:
    """Also returns whether they are PCTRDNN's."""
    with layout.unzipped(path) as file:
        data = file.read()
    pctrdnn, features = _HEAD.unpack_from(data.ljust(_HEAD.size, b"\0"))
    if features < 1 or len(data) < _HEAD.size + 24 * features:
        raise damaged(path, "is cut off")
    totals = np.frombuffer(data, "<f8", 3 * features, _HEAD.size).reshape(-1, 3).T
    if not np.isfinite(totals).all() or (totals[1:] < 0).any():
        raise damaged(path, "has totals that are negative or not finite")
    count = totals[2].copy()
    mean, square = totals[:2] / np.where(count > 0, count, np.inf)
    if pctrdnn:
        return Moments(np.tile(count, 2), np.concatenate([mean, square]), np.zeros(2 * features)), True
    return Moments(count, mean, np.maximum(square - mean**2, 0)), False


def write(path: Location, moments: Moments, pctrdnn: bool) -> None:
    mean, square = np.split(moments.mean, 2) if pctrdnn else (moments.mean, moments.variance + moments.mean**2)
    count = moments.examples[: len(mean)]
    with layout.zipped(path) as file:
        file.write(_HEAD.pack(pctrdnn, len(mean)))
        file.write(np.stack([mean * count, square * count, count], axis=1).astype("<f8").tobytes())
