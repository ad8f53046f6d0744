"""Reading rows from shards. A pull is one call to each shard, however many tables there are."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from sparseloom.arrays import Array, Floats, ceil_div
from sparseloom.remote import wire
from sparseloom.remote.routing import Route, route_of
from sparseloom.remote.wire import Message
from sparseloom.store.lookup import Lookup
from sparseloom.store.unique_ids import UniqueIds

Result = TypeVar("Result")


class ShardCaller(Protocol):
    """What a reader needs of a `Cluster`."""

    def __len__(self) -> int:
        """Return the number of shards."""

    def call(self, call: str, requests: Mapping[int, Message]) -> list[Message]:
        """Send some shards a request each, and return their replies in the same order."""

    def as_one_change(self, calls: Callable[[], Result]) -> Result:
        """Run a function that makes calls, with no change by another thread in between."""


class ShardedReader:
    """The `pull` and `pool` of a `RowReader` whose rows are on shards."""

    def __init__(self, caller: ShardCaller) -> None:
        self._caller = caller
        self.num_shards = len(caller)

    def pull(self, requests: Sequence[UniqueIds], train: bool) -> list[Floats]:
        """Return each request's rows, as its flat array. Rows that don't fit in one reply take several rounds."""
        routes = [route_of(request, self.num_shards) for request in requests]
        results = [request.new_values() for request in requests]

        reply_sizes = [sum(route.parts[shard].size for route in routes) for shard in range(self.num_shards)]
        num_rounds = ceil_div(wire.FLOAT_BYTES * max(reply_sizes), wire.MAX_PULL_BYTES)
        if num_rounds <= 1:
            self._pull_round(routes, 0, train, results)
        else:
            self._caller.as_one_change(partial(self._pull_in_rounds, requests, num_rounds, train, results))
        return results

    def pool(self, lookup: Lookup, train: bool) -> Floats:
        """Pull a lookup's rows, and return them pooled."""
        [rows] = self.pull([lookup.unique_ids], train)
        return lookup.pool(rows)

    def _pull_in_rounds(
        self, requests: Sequence[UniqueIds], num_rounds: int, train: bool, results: Sequence[Floats]
    ) -> None:
        routes = [Route(request, self.num_shards, num_rounds) for request in requests]
        for round_number in range(num_rounds):
            self._pull_round(routes, round_number, train, results)

    def _pull_round(self, routes: Sequence[Route], round_number: int, train: bool, results: Sequence[Floats]) -> None:
        """Fill in the rows of each shard's part of one round."""
        first_part = round_number * self.num_shards
        asked = [
            shard
            for shard in range(self.num_shards)
            if any(len(route.parts[first_part + shard].ids) for route in routes)
        ]
        if not asked:  # One shard always is, as it knows whether the tables exist.
            asked = [0]

        header = {"tables": [route.parts[0].tables for route in routes], "train": bool(train)}
        requests = {}
        for shard in asked:
            id_arrays: list[Array] = []
            for route in routes:
                id_arrays += wire.pack_ids(route.parts[first_part + shard], with_counts=False)
            requests[shard] = Message(header, id_arrays)

        replies = self._caller.call("pull", requests)
        for shard, reply in zip(asked, replies, strict=True):
            part = first_part + shard
            arrays = iter(reply.arrays)
            for route, values in zip(routes, results, strict=True):
                rows = wire.take_array(arrays, np.float32, route.parts[part].size)
                route.scatter(part, rows, values)
