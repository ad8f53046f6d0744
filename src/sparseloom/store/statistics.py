"""Running statistics of features, and how a store holds them.

They are kept as a count, a mean and a variance in float64. That says the same as a count, a sum and a sum of squares,
and doesn't lose a spread of 1 beside a mean of a million.

In the store they are a dense parameter with a row for each feature, so they are sharded, saved and fingerprinted as
one. A push has a slot for each slice of a step. Slices never share a slot, so the float32 sum of their pushes only
adds zeros, and the rule in `optimizers.merge` then merges the slots in order.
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
from sparseloom.store.backend import RowReader
from sparseloom.store.dense import DenseGroup, DenseShape
from sparseloom.store.optimizers.merge import LIMB_BITS, LIMB_MASK, LIMBS, SLOT_FLOATS, Merge
from sparseloom.store.spec import DENSE
from sparseloom.store.unique_ids import SparseGradients

Doubles: TypeAlias = NDArray[np.float64]

_LIMB_SHIFTS = np.arange(LIMBS, dtype=np.uint64) * np.uint64(LIMB_BITS)
_MAX_VARIANCE = 1e200


class Moments(NamedTuple):
    """The number of examples, their mean and their population variance. Each is [features]."""

    examples: Doubles
    mean: Doubles
    variance: Doubles

    @classmethod
    def none(cls, features: int) -> Self:
        """Return the moments of no examples."""
        return cls(*np.zeros((3, features)))

    @classmethod
    def checked(cls, examples: int, mean: Doubles, variance: Doubles) -> Self:
        """Return a batch's moments, or refuse them if its values weren't finite."""
        is_finite = variance < _MAX_VARIANCE
        if not is_finite.all():
            raise NonFiniteError(f"Feature {is_finite.argmin()} of the values to normalize is not finite.")
        return cls(np.full(len(mean), float(examples)), mean, variance)

    def merged(self, other: "Moments", max_count: float | None = None) -> "Moments":
        """Return the moments of both together (Chan, Golub and LeVeque), counting as `max_count` examples at most."""
        count = self.examples + other.examples
        old_share = self.examples / np.maximum(count, 1)
        new_share = other.examples / np.maximum(count, 1)
        gap = other.mean - self.mean
        return Moments(
            examples=np.minimum(count, max_count or np.inf),
            mean=self.mean + new_share * gap,
            variance=old_share * self.variance + new_share * other.variance + old_share * new_share * gap * gap,
        )


class Summary(NamedTuple):
    """Running statistics as users get them. Each is float64 [features], and the variance is the population's."""

    examples: Doubles
    mean: Doubles
    variance: Doubles

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file with `count`, and for each feature its `mean`, `variance`, `sum` and `sum_of_squares`."""
        content = {
            "count": int(self.examples[0]),
            "mean": self.mean.tolist(),
            "variance": self.variance.tolist(),
            "sum": (self.examples * self.mean).tolist(),
            "sum_of_squares": (self.examples * (self.variance + self.mean**2)).tolist(),
        }
        location = files.locate(path)
        if location.is_dir():
            raise InputError(f"{location} is a folder. Name the file to write, such as statistics.json.")
        with writing(str(location)):
            location.parent.mkdir(parents=True, exist_ok=True)
            with files.replace(location) as file:
                file.write(json.dumps(content, indent=2).encode() + b"\n")


class StatisticsLayout:
    """Converts between `Moments` and the dense parameter, [features, slots * SLOT_FLOATS], that holds them."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self.features = shape[0]
        self.unique_ids = DenseGroup([DenseShape(name, shape)]).unique_ids

    @classmethod
    def stored(cls, rows: RowReader, name: str) -> Self:
        """Return the layout of statistics that exist already."""
        specs = rows.specs
        known = [table.removeprefix(DENSE) for table, spec in specs.items() if isinstance(spec.optimizer, Merge)]
        if name not in known:
            raise InputError(f'The store has no statistics "{name}". {choices(str(name), known)}')
        return cls(name, specs[DENSE + name].shape or ())

    def read(self, rows: RowReader) -> Moments:
        [values] = rows.pull([self.unique_ids], train=True)
        return self.unpack(values)

    def unpack(self, values: Floats) -> Moments:
        """Return the moments in a pull of `unique_ids`."""
        first_slots = self.unique_ids.rows(values, 0)[:, :SLOT_FLOATS]
        limbs = first_slots.reshape(-1, 3, LIMBS).astype(np.uint64)
        by_feature = (limbs << _LIMB_SHIFTS).sum(axis=2).view(np.float64)
        return Moments(*by_feature.T.copy())

    def pack(self, slices: Sequence[Moments | None], first: int = 0) -> SparseGradients:
        """Return the part of a push that brings the moments of some slices, from slice number `first` on."""
        values = self.unique_ids.new_values()
        values[:] = 0
        slots = self.unique_ids.rows(values, 0).reshape(self.features, -1, 3, LIMBS)
        for slot, moments in enumerate(slices, first):
            if moments is None:
                continue
            if len(moments.mean) != self.features:
                raise InputError(f"The statistics have {self.features} feature(s), not {len(moments.mean)}.")
            bits = np.stack(moments, axis=1, dtype=np.float64).view(np.uint64)
            slots[:, slot] = (bits[..., None] >> _LIMB_SHIFTS) & np.uint64(LIMB_MASK)
        return SparseGradients(self.unique_ids, values)
