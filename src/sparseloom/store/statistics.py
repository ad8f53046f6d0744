"""Running statistics of features, which any number of workers add to.

They are kept as a count, a mean and a variance in float64. That says the same as a count, a sum and a sum of squares,
and doesn't lose a spread of 1 beside a mean of a million.

In the store they are a dense parameter with a row for each feature, so they are sharded, saved and fingerprinted as
one. A push has a slot for each slice of a step. Slices never share a slot, so the float32 sum of their pushes only
adds zeros, and the row's rule then merges the slots in order.
"""

import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from sparseloom.checkpoint import files
from sparseloom.errors import InputError, NonFiniteError, choices, writing
from sparseloom.kernels.jit import Floats
from sparseloom.kernels.rules import LIMB_BITS, LIMBS, MERGE
from sparseloom.store.dense import DenseGroup
from sparseloom.store.keys import Update
from sparseloom.store.optimizers import Merge, Optimizer
from sparseloom.store.settings import whole
from sparseloom.store.spec import DENSE

if TYPE_CHECKING:
    from sparseloom.store.store import Store

Doubles: TypeAlias = NDArray[np.float64]

_SLOT = 3 * LIMBS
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


class Statistics:
    """The statistics that a store keeps under a name, as for a `GlobalNorm` layer.

    With a number of `features`, they are made unless they exist. Beyond `max_count` examples, the older ones fade so
    that all together count as that many.
    """

    def __init__(
        self, store: "Store", name: str, features: int | None = None, max_count: int | None = None, *, slots: int = 1
    ) -> None:
        if features is None:
            specs = store._backend.specs
            known = [key.removeprefix(DENSE) for key, spec in specs.items() if spec.rule.code == MERGE]
            if name not in known:
                raise InputError(f'The store has no statistics "{name}". {choices(str(name), known)}')
            parameter = store.dense(name)
        else:
            zeros = np.zeros((whole("features", features, 1, 1 << 24), slots * _SLOT))
            parameter = store.dense(name, zeros, cast(Optimizer, Merge(max_count or 0)))
        self._store, self._shape = store, parameter.shape
        self._keys = DenseGroup([parameter]).keys

    def read(self) -> Moments:
        return self._unpack(self._store._backend.pull([self._keys], True)[0])

    def add(self, moments: Moments) -> None:
        self._store._backend.push([self._update([moments])])

    def assign(self, moments: Moments) -> None:
        self._store._backend.assign(self._keys, self._update([moments]).gradients)

    def _unpack(self, values: Floats) -> Moments:
        limbs = self._keys.rows(values, 0)[:, :_SLOT].reshape(-1, 3, LIMBS).astype(np.uint64)
        return Moments(*(limbs << _SHIFTS).sum(axis=2).view(np.float64).T.copy())

    def _update(self, slices: Sequence[Moments | None], first: int = 0) -> Update:
        """The part of a step that brings the moments of some slices, from number `first` on."""
        values = self._keys.new_values()
        values[:] = 0
        slots = self._keys.rows(values, 0).reshape(self._shape[0], -1, 3, LIMBS)
        for number, moments in enumerate(slices, first):
            if moments is not None:
                if len(moments.mean) != self._shape[0]:
                    raise InputError(f"The statistics have {self._shape[0]} feature(s), not {len(moments.mean)}.")
                bits = np.stack(moments, axis=1, dtype=np.float64).view(np.uint64)
                slots[:, number] = (bits[..., None] >> _SHIFTS) & np.uint64((1 << LIMB_BITS) - 1)
        return Update(self._keys, values)


class Tally:
    """One worker's view of the statistics in a loop of its own: what all had seen at its last sync, and its own since.

    Workers share them through `stored`, each at its own pace; or in step through `gather`, which returns every
    worker's array in one order. With neither, they are this worker's alone.
    """

    def __init__(self, features: int, sync_every: int, max_count: int | None, stored: Statistics | None) -> None:
        self._sync_every, self._max_count, self._stored = sync_every, max_count, stored
        self._synced = stored.read() if stored else Moments.none(features)
        self._unsent, self._batches = Moments.none(features), 0

    def observe(self, batch: Moments, gather: Callable[[Doubles], list[Doubles]] | None = None) -> Moments:
        """Count a batch, and return what to normalize it by."""
        self._unsent, self._batches = self._unsent.merged(batch), self._batches + 1
        if self._batches >= self._sync_every:
            self.sync(gather)
        return self._synced.merged(self._unsent, self._max_count)

    def sync(self, gather: Callable[[Doubles], list[Doubles]] | None = None) -> None:
        if gather:
            views = gather(np.stack([*self._shared(), *self._unsent]))
            unsent = Moments.none(len(self._unsent.mean))
            for view in views:
                unsent = unsent.merged(Moments(*view[3:]))
            self.assign(Moments(*views[0][:3]).merged(unsent, self._max_count))
        elif self._stored:
            self._stored.add(self._unsent)
            self._begin(self._stored.read())
        else:
            self._begin(self.read())

    def read(self) -> Moments:
        return self._shared().merged(self._unsent, self._max_count)

    def assign(self, moments: Moments) -> None:
        if self._stored:
            self._stored.assign(moments)
        self._begin(moments)

    def _shared(self) -> Moments:
        return self._stored.read() if self._stored else self._synced

    def _begin(self, synced: Moments) -> None:
        self._synced, self._unsent, self._batches = synced, Moments.none(len(synced.mean)), 0
