"""A normalization layer's running statistics."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.store import guards
from sparseloom.store.optimizers import Merge, Optimizer
from sparseloom.store.running_stats import Statistics
from sparseloom.store.spec import DENSE
from sparseloom.store.statistics import Moments
from sparseloom.store.store import backend_of
from sparseloom.tensornet._impl import ranks
from sparseloom.tensornet._impl.model_store import ModelStore, StoredState
from sparseloom.tools.tensornet import norms


class Norm(StoredState):
    """A rank normalizes by what all had seen at its last sync, and what it has seen since."""

    def __init__(self, pctrdnn: bool, momentum: float, max_count: int, sync_every: int | None) -> None:
        super().__init__()
        self.pctrdnn, self._momentum, self._max_count, self._sync_every = pctrdnn, momentum, max_count, sync_every
        self.features = self.number = 0
        self.pair: list[Any] = []
        """The layer's mean and variance for inference, once it is built."""
        self.forget()

    def enter(self, home: ModelStore) -> None:
        self.number, old = sum(isinstance(other, Norm) for other in home.members), self.name
        self.name = norms.name_of(self.number, self.pctrdnn)
        if self.home:
            home.copy(self.home, DENSE + old, DENSE + self.name)

    def forget(self) -> None:
        self._stored: Statistics | None = None

    @property
    def width(self) -> int:
        return self.features * (1 + self.pctrdnn)

    @property
    def lock(self) -> guards.Lock:
        return self.settled().lock

    @guards.locked
    def opened(self) -> Statistics:
        if self._stored is None:
            home = self.settled()
            most = self._max_count + 1 if self._max_count else 0  # One beyond, to show that it has been passed.
            if spec := backend_of(home.store).specs.get(key := DENSE + self.name):
                home.declare({key: replace(spec, optimizer=cast(Optimizer, Merge(most)))}, {})
            self._stored = Statistics(home.store, self.name, self.width, most)
            self._synced, self._unsent, self._batches = self._stored.read(), Moments.none(self.width), 0
        return self._stored

    @guards.locked
    def observe(self, count: Array, mean: Array, variance: Array) -> list[Floats]:
        """Count a batch. Returns the mean and variance to normalize it by, and then those for inference."""
        self.opened()
        before = self._pair()
        if count:
            batch = Moments.checked(int(count), mean.astype(np.float64), variance.astype(np.float64))
            if self.pctrdnn:
                squares = batch.variance + (batch.mean - before[0]) ** 2
                batch = Moments(np.tile(batch.examples, 2), np.concatenate([batch.mean, squares]), np.zeros(self.width))
            self._unsent, self._batches = self._unsent.merged(batch), self._batches + 1
        if ranks.current().ranks == 1 or self._batches >= (self._sync_every or np.inf):
            self.sync()
        after = self._pair()
        return [*(before if self.pctrdnn else after), *after]

    @guards.locked
    def sync(self) -> None:
        stored = self.opened()
        if self._batches:
            stored.add(self._faded())
        self._synced, self._unsent, self._batches = stored.read(), Moments.none(self.width), 0

    def refresh(self) -> None:
        """Give the layer what all ranks have sent, for inference."""
        with self.lock:
            self.sync()
            if not self._synced.examples.any():
                return
            values = self._pair()
        for variable, value in zip(self.pair, values, strict=True):
            variable.assign(value)

    def _faded(self) -> Moments:
        """Past `max_count`, an example counts as 1 - momentum, and the total stays."""
        if not self._max_count or self._synced.examples[0] <= self._max_count:
            return self._unsent
        return self._unsent._replace(examples=self._unsent.examples * (1 - self._momentum))

    def _pair(self) -> list[Floats]:
        count, mean, variance = self._synced.merged(self._faded())
        if self.pctrdnn:
            mean, variance = mean[: self.features], (mean * count)[self.features :]
        return [mean.astype(np.float32), variance.astype(np.float32)]
