"""Running statistics of features, which any number of workers add to.

They are kept as a count, a mean and a variance in float64. That says the same as a count, a sum and a sum of squares,
and doesn't lose a spread of 1 beside a mean of a million.

In the store they are a dense parameter with a row for each feature, so they are sharded, saved and fingerprinted as
one. A push has a slot for each slice of a step. Slices never share a slot, so the float32 sum of their pushes only
adds zeros, and the row's rule then merges the slots in order.
"""

import json
import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats
from sparseloom.errors import InputError, NonFiniteError, SparseloomError, choices, writing
from sparseloom.fs import files
from sparseloom.kernels.table.optimizers import LIMB_BITS, LIMBS, MERGE
from sparseloom.store import guards
from sparseloom.store.dense import DenseGroup
from sparseloom.store.optimizers import Merge, Optimizer
from sparseloom.store.settings import check_int
from sparseloom.store.spec import DENSE
from sparseloom.store.unique_ids import SparseGradients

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
            zeros = np.zeros((check_int("features", features, 1, 1 << 24), slots * _SLOT))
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

    def _update(self, slices: Sequence[Moments | None], first: int = 0) -> SparseGradients:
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
        return SparseGradients(self._keys, values)


class RunningStats:
    """One worker's view of the statistics in a loop of its own: what all had seen at its last sync, and its own since.

    Workers share them through `stored`, each at its own pace; or in step through `gather`, which returns every
    worker's array in one order. With neither, they are this worker's alone.
    """

    def __init__(self, features: int, sync_every: int, max_count: int | None, stored: Statistics | None) -> None:
        self._sync_every, self._max_count, self._stored = sync_every, max_count, stored
        self._synced = stored.read() if stored else Moments.none(features)
        self._unsent, self._batches = Moments.none(features), 0
        self._own_lock = guards.Lock()
        self._register()

    def _register(self) -> None:
        """Have the store flush this tally before it saves, and reload it when it has restored."""
        if self._stored:
            with self.lock:
                self._stored._store._tallies.add(self)

    @property
    def lock(self) -> guards.Lock:
        """A store calls its tallies and they call it, so with two locks each could wait for the other."""
        return self._stored._store._backend.lock if self._stored else self._own_lock

    @guards.locked
    def observe(self, batch: Moments, gather: Callable[[Doubles], list[Doubles]] | None = None) -> Moments:
        """Count a batch, and return what to normalize it by."""
        self._unsent, self._batches = self._unsent.merged(batch), self._batches + 1
        # One rank saves the store, and it can't gather from the others then. So ranks keep a store up to date.
        if self._batches >= self._sync_every or (gather and self._stored):
            self.sync(gather)
        return self._synced.merged(self._unsent, self._max_count)

    @guards.locked
    def sync(self, gather: Callable[[Doubles], list[Doubles]] | None = None) -> None:
        if gather:
            views = gather(np.stack([*self._shared(), *self._unsent]))
            unsent = Moments.none(len(self._unsent.mean))
            for view in views:
                unsent = unsent.merged(Moments(*view[3:]))
            self.assign(Moments(*views[0][:3]).merged(unsent, self._max_count))
        elif self._stored:
            self._send(self._stored)
        else:
            self._begin(self.read())

    def _send(self, stored: Statistics) -> None:
        unsent = self._unsent
        self._begin(self._synced)  # First, or an interrupt just after the push would have the batches sent again.
        try:
            stored.add(unsent)
        except SparseloomError:
            self._unsent, self._batches = unsent, self._sync_every
            raise
        self._begin(stored.read())

    @guards.locked
    def flush(self) -> None:
        """Send the store any batches that it hasn't had."""
        if self._stored and self._batches:
            self._send(self._stored)

    @guards.locked
    def reload(self, restored: Collection[str]) -> None:
        """Forget what came before the store restored these tables."""
        if self._stored and self._stored._keys.tables[0] in restored:
            self._begin(self._stored.read())

    @guards.locked
    def read(self) -> Moments:
        return self._shared().merged(self._unsent, self._max_count)

    @guards.locked
    def assign(self, moments: Moments) -> None:
        if self._stored:
            self._stored.assign(moments)
        self._begin(moments)

    @guards.locked
    def state(self) -> Doubles:
        """Return what `load_state` takes: the three moments, and between syncs those not yet sent and their batches."""
        if not self._batches:
            return np.stack(self.read())
        return np.stack([*self._shared(), *self._unsent, np.full(len(self._unsent.mean), self._batches)])

    @guards.locked
    def load_state(self, state: Doubles, in_step: bool) -> None:
        """Go on from a `state`. Workers that are `in_step` all load it, and must not each send its unsent batches."""
        shared = Moments(*state[:3])
        if len(state) == 3:
            self.assign(shared)
        elif in_step:
            self.assign(shared.merged(Moments(*state[3:6]), self._max_count))
        else:
            self.assign(shared)
            self._unsent, self._batches = Moments(*state[3:6]), int(state[6, 0])

    @guards.locked
    def __getstate__(self) -> dict[str, Any]:
        self.flush()  # Copying the store does too, and the two copies must agree on what has been sent.
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own_lock=guards.Lock())
        self._register()

    def _shared(self) -> Moments:
        return self._stored.read() if self._stored else self._synced

    def _begin(self, synced: Moments) -> None:
        self._synced, self._unsent, self._batches = synced, Moments.none(len(synced.mean)), 0
