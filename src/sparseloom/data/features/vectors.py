"""--vector: a pretrained embedding as a bag, whose weighted sum is a learnt projection of it.

Element p is the id p, and its standardised value is that id's weight. So any model takes a vector as it takes a bag.
"""

import math
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Floats
from sparseloom.data.cells.ids import Bags

MOST_DEVIATIONS = 8
"""An element is clipped at this distance from its mean, since one that is nearly always 0 has next to no deviation."""


class _Arrays:
    """As an object of its own, this is no part of the comparison of two scalings' fields."""

    def __init__(self, scaling: "VectorScaling") -> None:
        self.means = np.array(scaling.means, np.float32)
        self.deviations = np.array(scaling.deviations, np.float32)


class VectorScaling(BaseModel):
    """The mean and the standard deviation of each element. A checkpoint's manifest stores these fields by name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    means: tuple[float, ...]
    deviations: tuple[float, ...]

    @classmethod
    def unfitted(cls, size: int) -> Self:
        return cls(means=(0.0,) * size, deviations=(1.0,) * size)

    @classmethod
    def of(cls, vectors: Floats) -> Self:
        """Fit a sample, [examples, size], with NaN for the missing. An element that never varies isn't scaled."""
        is_known = ~np.isnan(vectors)
        counts = np.maximum(is_known.sum(axis=0), 1)
        # Down the columns, NumPy adds in the examples' order, so the sums are the same on any machine.
        means = np.where(is_known, vectors, 0).sum(axis=0, dtype=np.float64) / counts
        squares = np.where(is_known, vectors - means, 0) ** 2
        deviations = np.sqrt(squares.sum(axis=0) / counts)
        deviations[deviations <= 1e-6 * np.abs(means) + 1e-30] = 1
        return cls(means=_as_float32s(means), deviations=_as_float32s(deviations))

    @property
    def size(self) -> int:
        return len(self.means)

    @cached_property
    def _arrays(self) -> _Arrays:
        return _Arrays(self)

    def encode(self, vectors: Floats) -> tuple[Bags, Floats]:
        """Return the bags of [examples, size] values, and their weights, whose squares add up to about 1.

        A missing element counts as its mean. A vector without any is the one id `size`, which a model learns too.
        """
        with np.errstate(over="ignore"):
            weights = vectors - self._arrays.means
            weights /= self._arrays.deviations
        np.clip(weights, -MOST_DEVIATIONS, MOST_DEVIATIONS, out=weights)
        weights *= np.float32(1 / math.sqrt(self.size))
        ids = np.tile(np.arange(self.size, dtype=np.uint64), (len(vectors), 1))
        lengths = np.full(len(vectors), self.size, np.uint32)

        is_missing = np.isnan(weights)
        if not is_missing.any():
            return Bags(lengths, ids.reshape(-1)), weights.reshape(-1)
        weights[is_missing] = 0
        is_blank = is_missing.all(axis=1)
        lengths[is_blank] = 1
        ids[is_blank, 0] = self.size
        weights[is_blank, 0] = 1
        is_kept = np.arange(self.size) < lengths[:, None]
        return Bags(lengths, ids[is_kept]), weights[is_kept]


def _as_float32s(values: Floats) -> tuple[float, ...]:
    """Return the shortest numbers that give these float32s, as a manifest holds hundreds."""
    return tuple(float(text) for text in values.astype(np.float32).astype(str))
