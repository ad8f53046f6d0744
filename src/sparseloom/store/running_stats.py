"""Adding to the running statistics that a store keeps."""

from collections.abc import Callable, Collection
from typing import Any, cast

import numpy as np

from sparseloom.errors import SparseloomError
from sparseloom.store import guards
from sparseloom.store.optimizers import Merge, Optimizer
from sparseloom.store.settings import check_int
from sparseloom.store.statistics import SLOT_FLOATS, Doubles, Moments, StatisticsLayout
from sparseloom.store.store import Store, add_listener, backend_of


class Statistics:
    """The statistics that a store keeps under a name, as for a `GlobalNorm` layer.

    With a number of `features`, they are made unless they exist. Beyond `max_count` examples, the older ones fade so
    that all together count as that many.
    """

    def __init__(
        self, store: Store, name: str, features: int | None = None, max_count: int | None = None, *, slots: int = 1
    ) -> None:
        self.store = store
        if features is None:
            self.layout = StatisticsLayout.stored(backend_of(store), name)
            store.dense(name)
        else:
            zeros = np.zeros((check_int("features", features, 1, 1 << 24), slots * SLOT_FLOATS))
            parameter = store.dense(name, zeros, cast(Optimizer, Merge(max_count or 0)))
            self.layout = StatisticsLayout(name, parameter.shape)

    def read(self) -> Moments:
        return self.layout.read(backend_of(self.store))

    def add(self, moments: Moments) -> None:
        backend_of(self.store).push([self.layout.pack([moments])])

    def assign(self, moments: Moments) -> None:
        backend_of(self.store).assign(self.layout.unique_ids, self.layout.pack([moments]).gradients)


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
                add_listener(self._stored.store, self)

    @property
    def lock(self) -> guards.Lock:
        """A store calls its tallies and they call it, so with two locks each could wait for the other."""
        return backend_of(self._stored.store).lock if self._stored else self._own_lock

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
        if self._stored and self._stored.layout.unique_ids.tables[0] in restored:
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
