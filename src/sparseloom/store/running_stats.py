"""Adding to the running statistics that a store keeps, from any number of workers."""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from sparseloom.errors import SparseloomError
from sparseloom.store import guards
from sparseloom.store.optimizers.merge import SLOT_FLOATS, Merge
from sparseloom.store.settings import check_int
from sparseloom.store.statistics import Doubles, Moments, StatisticsLayout
from sparseloom.store.store import Store, add_listener, backend_of

AllGather: TypeAlias = Callable[[Doubles], list[Doubles]]
"""Takes this worker's array, and returns every worker's in one order."""

_MAX_FEATURES = 1 << 24

# The rows of a worker's state, which is [3, 6 or 7, features].
_SHARED = slice(0, 3)
_UNSENT = slice(3, 6)
_UNSENT_BATCHES = 6


class Statistics:
    """The statistics that a store keeps under a name, as for a `GlobalNorm` layer.

    Args:
        store: The store.
        name: That of their dense parameter.
        features: With a number, they are made unless they exist. Without, they must exist.
        max_count: Beyond this many examples, the older ones fade so that all together count as that many.
        slots: How many slices' moments one push can bring.
    """

    def __init__(
        self, store: Store, name: str, features: int | None = None, max_count: int | None = None, *, slots: int = 1
    ) -> None:
        self.store = store
        if features is None:
            self.layout = StatisticsLayout.stored(backend_of(store), name)
        else:
            shape = (check_int("features", features, 1, _MAX_FEATURES), slots * SLOT_FLOATS)
            store.dense(name, np.zeros(shape), Merge(max_count or 0))
            self.layout = StatisticsLayout(name, shape)

    def read(self) -> Moments:
        return self.layout.read(backend_of(self.store))

    def add(self, moments: Moments) -> None:
        backend_of(self.store).push([self.layout.pack([moments])])

    def assign(self, moments: Moments) -> None:
        backend_of(self.store).assign(self.layout.unique_ids, self.layout.pack([moments]).gradients)


class RunningStats:
    """One worker's view of the statistics in a loop of its own: what all had seen at its last sync, and its own since.

    Workers share them through `stored`, each at its own pace, or in step through a `gather` function. With neither,
    they are this worker's alone. It syncs every `sync_every` batches.
    """

    def __init__(self, features: int, sync_every: int, max_count: int | None, stored: Statistics | None) -> None:
        self._sync_every = sync_every
        self._max_count = max_count
        self._stored = stored
        self._synced = stored.read() if stored else Moments.none(features)
        self._unsent = Moments.none(features)
        self._unsent_batches = 0
        self._own_lock = guards.Lock()
        self._listen_to_store()

    def _listen_to_store(self) -> None:
        if self._stored:
            with self.lock:
                add_listener(self._stored.store, self)

    @property
    def lock(self) -> guards.Lock:
        """The store's lock, if there is a store. The two call each other, so with a lock each they could deadlock."""
        return backend_of(self._stored.store).lock if self._stored else self._own_lock

    @guards.locked
    def observe(self, batch: Moments, gather: AllGather | None = None) -> Moments:
        """Count a batch, and return what to normalize it by."""
        self._unsent = self._unsent.merged(batch)
        self._unsent_batches += 1
        # One rank saves the store, and it can't gather from the others then. So ranks keep a store up to date.
        if self._unsent_batches >= self._sync_every or (gather and self._stored):
            self.sync(gather)
        return self._synced.merged(self._unsent, self._max_count)

    @guards.locked
    def sync(self, gather: AllGather | None = None) -> None:
        """Share this worker's unsent batches, and learn of the others'."""
        if gather:
            states = gather(np.stack([*self._shared(), *self._unsent]))
            all_unsent = Moments.none(len(self._unsent.mean))
            for state in states:
                all_unsent = all_unsent.merged(Moments(*state[_UNSENT]))
            self.assign(Moments(*states[0][_SHARED]).merged(all_unsent, self._max_count))
        elif self._stored:
            self._send(self._stored)
        else:
            self._start_from(self.read())

    def _send(self, stored: Statistics) -> None:
        unsent = self._unsent
        self._start_from(self._synced)  # First, or an interrupt just after the push would have the batches sent again.
        try:
            stored.add(unsent)
        except SparseloomError:
            self._unsent = unsent
            self._unsent_batches = self._sync_every
            raise
        self._start_from(stored.read())

    @guards.locked
    def flush(self) -> None:
        """Send the store any batches that it hasn't had."""
        if self._stored and self._unsent_batches:
            self._send(self._stored)

    @guards.locked
    def reload(self, restored: Collection[str]) -> None:
        """Forget what came before the store restored these tables."""
        if self._stored and self._stored.layout.unique_ids.tables[0] in restored:
            self._start_from(self._stored.read())

    @guards.locked
    def read(self) -> Moments:
        """Return what the workers have shared by now, with this one's unsent batches."""
        return self._shared().merged(self._unsent, self._max_count)

    @guards.locked
    def assign(self, moments: Moments) -> None:
        if self._stored:
            self._stored.assign(moments)
        self._start_from(moments)

    @guards.locked
    def state(self) -> Doubles:
        """Return what `load_state` takes: the three moments, and between syncs those not yet sent and their batches."""
        if not self._unsent_batches:
            return np.stack(self.read())
        return np.stack([*self._shared(), *self._unsent, np.full(len(self._unsent.mean), self._unsent_batches)])

    @guards.locked
    def load_state(self, state: Doubles, in_step: bool) -> None:
        """Go on from a `state`. Workers that are `in_step` all load it, and must not each send its unsent batches."""
        shared = Moments(*state[_SHARED])
        if len(state) == len(shared):
            self.assign(shared)
            return
        unsent = Moments(*state[_UNSENT])
        if in_step:
            self.assign(shared.merged(unsent, self._max_count))
        else:
            self.assign(shared)
            self._unsent = unsent
            self._unsent_batches = int(state[_UNSENT_BATCHES, 0])

    @guards.locked
    def __getstate__(self) -> dict[str, Any]:
        self.flush()  # Copying the store does too, and the two copies must agree on what has been sent.
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own_lock=guards.Lock())
        self._listen_to_store()

    def _shared(self) -> Moments:
        return self._stored.read() if self._stored else self._synced

    def _start_from(self, synced: Moments) -> None:
        nothing = Moments.none(len(synced.mean))  # First, as an interrupt can come in any call.
        self._synced = synced
        self._unsent = nothing
        self._unsent_batches = 0
