"""An embedding layer's table, and the way of its gradients.

Nothing happens in a backward pass, which a model may take several times. The pooled rows' gradient only travels to the
layer's anchor, a weight of no size, as `tf.IndexedSlices` whose indices are the lookup's ticket. The optimizer that is
handed it takes the step.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from sparseloom.arrays import Array, Floats
from sparseloom.errors import InputError
from sparseloom.store import guards
from sparseloom.store.eviction import ageing
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.spec import check_table_name
from sparseloom.store.store import backend_of
from sparseloom.store.unique_ids import SparseGradients
from sparseloom.tensornet._impl import graph
from sparseloom.tensornet._impl.bags import Bags
from sparseloom.tensornet._impl.graph import Tensor
from sparseloom.tensornet._impl.model_store import ModelStore, StoredState
from sparseloom.tensornet._impl.optimizer_settings import Settings
from sparseloom.tools.tensornet.dense import unique_name

_OPEN_TICKETS = 64

Prepare = Callable[..., tuple[Bags, Floats | None, Array | None]]
"""From a layer's arrays to its bags, their ids' weights, and which bags are clicks."""


class Table(StoredState):
    def __init__(self, settings: Settings, dim: int, name: str | None, share: str | None, keys: Hashable) -> None:
        super().__init__()
        if name is not None:
            check_table_name(name)
        self.settings, self.dim, self.share, self._given, self._keys = settings, dim, share, name, keys
        self._layout: FieldLayout | None = None
        self._lookups, self._tickets = dict[int, Lookup](), count()

    @property
    def signature(self) -> Hashable:
        return self._given, self._keys

    def _owner_in(self, home: ModelStore) -> "Table | None":
        tables = (other for other in home.members if isinstance(other, Table))
        return next((other for other in tables if self.share is not None and other.share == self.share), None)

    def _is_like(self, other: "Table") -> bool:
        return (self.dim, self.settings.kind) == (other.dim, other.settings.kind)

    def fits(self, home: ModelStore) -> bool:
        return super().fits(home) and self._is_like(self._owner_in(home) or self)

    def enter(self, home: ModelStore) -> None:
        if owner := self._owner_in(home):
            if not self._is_like(owner):
                raise InputError(f'The layers with embedding_share="{self.share}" must have one dim and optimizer.')
            self.name, self.settings = owner.name, owner.settings
            return
        taken = {other.name for other in home.members if isinstance(other, Table)}
        old, self.name = self.name, unique_name(self._given or str(len(taken)), taken)
        if self.home:
            home.copy(self.home, old, self.name)

    def forget(self) -> None:
        self._layout = None

    def opened(self) -> FieldLayout:
        if (layout := self._layout) is None:
            home = self.settled()
            home.declare({self.name: self.settings._for_rows(self.dim)}, {})
            layout = self._layout = FieldLayout([(self.name, self.dim)])
        return layout

    def decay(self, days: float) -> None:
        """Once, however many days have passed."""
        self.opened()
        once = ageing(days, 1.0)._replace(old=self.settings.show_decay_rate)
        guards.uninterrupted(backend_of(self.settled().store).age)([self.name], once)

    def evict(self) -> None:
        self.opened()
        if cutoff := self.settings._cutoff():
            guards.uninterrupted(backend_of(self.settled().store).evict)([self.name], cutoff)

    # A step

    def pool(
        self, prepare: Prepare, inputs: Sequence[Tensor], anchor: Tensor, training: bool, counted: bool
    ) -> list[Tensor]:
        """[bags, dim], and if `counted`, [bags, 2] of show and log click rate. No anchor, no gradient."""

        def pull(*arrays: Array) -> list[Any]:
            bags, weights, clicked = prepare(*arrays)
            lookup, ticket = Lookup(self.opened(), bags.ids, bags.offsets, weights), next(self._tickets) % 2**31
            if anchor is not None:
                if clicked is not None:
                    lookup.count_clicks(clicked)
                self._lookups[ticket] = lookup
                self._lookups.pop((ticket - _OPEN_TICKETS) % 2**31, None)
            requests = [lookup.unique_ids, lookup.unique_ids.for_counts()] if counted else [lookup.unique_ids]
            values, *counts = backend_of(self.settled().store).pull(requests, training)
            results = [np.int32(ticket), lookup.pool(values)]
            if counted:
                show, click, _ = requests[1].rows(counts[0], 0).view(np.float64).T
                results.append(_pool_pairs(lookup, bags, weights, show, np.log1p(click) - np.log1p(show)))
            return results

        ticket, pooled, *counts = graph.call(pull, inputs, [tf.int32, tf.float32, *[tf.float32] * counted])
        pooled = tf.ensure_shape(pooled, [None, self.dim])

        def attach(weight: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            def backward(gradient: Tensor) -> Tensor:
                dense = tf.convert_to_tensor(gradient)
                return tf.IndexedSlices(dense, tf.fill(tf.shape(dense)[:1], ticket), tf.constant([0, self.dim]))

            return tf.identity(pooled), backward

        attached = pooled if anchor is None else tf.custom_gradient(attach)(tf.convert_to_tensor(anchor))
        return [attached, *(tf.ensure_shape(each, [None, 2]) for each in counts)]

    def updates(self, tickets: Array, gradients: Floats) -> Iterator[SparseGradients]:
        """From the anchor's gradient, in which those of all the layer's calls follow each other."""
        starts = [0, *(np.flatnonzero(tickets[1:] != tickets[:-1]) + 1)] if len(tickets) else []
        sums: dict[int, Floats] = {}
        for start, stop in zip(starts, [*starts[1:], len(tickets)], strict=False):
            if (ticket := int(tickets[start])) not in self._lookups:
                raise InputError(f'A gradient for table "{self.name}" has been applied already, or is from long ago.')
            # Gradients that were added up, as for several losses, repeat a ticket.
            for part in gradients[start:stop].reshape(-1, *self._lookups[ticket].shape):
                sums[ticket] = sums[ticket] + part if ticket in sums else part
        for ticket, pooled in sums.items():
            lookup = self._lookups.pop(ticket)
            yield lookup.backward(pooled)


def distinct(members: Sequence[StoredState]) -> list[Table]:
    """One for each table in the store."""
    ordered = sorted(members, key=lambda member: member.order)
    return list({member.name: member for member in ordered if isinstance(member, Table)}.values())


def _pool_pairs(lookup: Lookup, bags: Bags, weights: Floats | None, *pair: Array) -> Floats:
    """Two numbers for each of the lookup's keys, pooled as its rows are."""
    each = np.stack(pair, axis=1).astype(np.float32).take(lookup.inverse_indices, axis=0)
    if bags.offsets is None:
        return each
    sizes = np.diff(bags.offsets)
    owners, terms = np.repeat(np.arange(len(sizes)), sizes), each.T if weights is None else each.T * weights
    return np.stack([np.bincount(owners, term, len(sizes)) for term in terms], axis=1).astype(np.float32)
