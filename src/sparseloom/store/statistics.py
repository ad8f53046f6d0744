"""Running statistics of features, which any number of workers add to.

They are kept as a count, a mean and a variance in float64. That says the same as a count, a sum and a sum of squares,
and doesn't lose a spread of 1 beside a mean of a million.

In the store they are a dense parameter with a row for each feature, so they are sharded, saved and fingerprinted as
one. A push has a slot for each slice of a step. Slices never share a slot, so the float32 sum of their pushes only
adds zeros, and the row's rule then merges the slots in order.
"""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats
from sparseloom.errors import InputError, NonFiniteError, choices, writing
from sparseloom.fs import files
from sparseloom.kernels.table.optimizers import LIMB_BITS, LIMBS, MERGE
from sparseloom.store.backend import RowReader
from sparseloom.store.dense import DenseGroup, DenseShape
from sparseloom.store.spec import DENSE
from sparseloom.store.unique_ids import SparseGradients

Doubles: TypeAlias = NDArray[np.float64]

SLOT_FLOATS = 3 * LIMBS
_SHIFTS = np.arange(LIMBS, dtype=np.uint64) * np.uint64(LIMB_BITS)


class Moments(NamedTuple):
    """Each is [features]. The variance is the population's."""

    examples: Doubles
    mean: Doubles
    variance: Doubles

    @classmethod
    def none(cls, features: int) -> Self:
        return cls(*np.zeros((3, features)))

    @classmethod
    def checked(cls, examples: int, mean: Doubles, variance: Doubles) -> Self:
        for feature in np.flatnonzero(~(variance < 1e200))[:1]:
            raise NonFiniteError(f"Feature {feature} of the values to normalize is not finite.")
        return cls(np.full(len(mean), float(examples)), mean, variance)

    def merged(self, other: "Moments", max_count: float | None = None) -> "Moments":
        """Of both lots together (Chan, Golub and LeVeque), counting as `max_count` examples at most."""
        count, gap = self.examples + other.examples, other.mean - self.mean
        old, new = self.examples / np.maximum(count, 1), other.examples / np.maximum(count, 1)
        variance = old * self.variance + new * other.variance + old * new * gap * gap
        return Moments(np.minimum(count, max_count or np.inf), self.mean + new * gap, variance)


class Summary(NamedTuple):
    """Running statistics as users get them. Each is float64 [features], and the variance is the population's."""

    examples: Doubles
    mean: Doubles
    variance: Doubles

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file with `count`, and for each feature its `mean`, `variance`, `sum` and `sum_of_squares`."""
        by_feature = {
            "mean": self.mean,
            "variance": self.variance,
            "sum": self.examples * self.mean,
            "sum_of_squares": self.examples * (self.variance + self.mean**2),
        }
        plain = {"count": int(self.examples[0]), **{key: values.tolist() for key, values in by_feature.items()}}
        place = files.locate(path)
        if place.is_dir():
            raise InputError(f"{place} is a folder. Name the file to write, such as statistics.json.")
        with writing(str(place)):
            place.parent.mkdir(parents=True, exist_ok=True)
            with files.replace(place) as file:
                file.write(json.dumps(plain, indent=2).encode() + b"\n")


class StatisticsLayout:
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.features = shape[0]
        self.unique_ids = DenseGroup([DenseShape(name, shape)]).unique_ids

    @classmethod
    def stored(cls, rows: RowReader, name: str) -> Self:
        specs = rows.specs
        known = [key.removeprefix(DENSE) for key, spec in specs.items() if spec.rule.code == MERGE]
        if name not in known:
            raise InputError(f'The store has no statistics "{name}". {choices(str(name), known)}')
        return cls(name, specs[DENSE + name].shape or ())

    def read(self, rows: RowReader) -> Moments:
        return self.unpack(rows.pull([self.unique_ids], True)[0])

    def unpack(self, values: Floats) -> Moments:
        limbs = self.unique_ids.rows(values, 0)[:, :SLOT_FLOATS].reshape(-1, 3, LIMBS).astype(np.uint64)
        return Moments(*(limbs << _SHIFTS).sum(axis=2).view(np.float64).T.copy())

    def pack(self, slices: Sequence[Moments | None], first: int = 0) -> SparseGradients:
        """The part of a step that brings the moments of some slices, from number `first` on."""
        values = self.unique_ids.new_values()
        values[:] = 0
        slots = self.unique_ids.rows(values, 0).reshape(self.features, -1, 3, LIMBS)
        for number, moments in enumerate(slices, first):
            if moments is not None:
                if len(moments.mean) != self.features:
                    raise InputError(f"The statistics have {self.features} feature(s), not {len(moments.mean)}.")
                bits = np.stack(moments, axis=1, dtype=np.float64).view(np.uint64)
                slots[:, number] = (bits[..., None] >> _SHIFTS) & np.uint64((1 << LIMB_BITS) - 1)
        return SparseGradients(self.unique_ids, values)
