"""How a batch's ids and their values are divided among the shards that own them."""

import numpy as np

from sparseloom.arrays import Floats, Indices
from sparseloom.kernels.embedding import packed_rows
from sparseloom.store.share import owners
from sparseloom.store.unique_ids import UniqueIds


class Route:
    """Some unique ids, divided into a part for each shard.

    Say that user has the ids 7, 8 and item has 3, 9, and that of two shards the first owns 8 and 3:

        part   ids      id_offsets   positions in the whole
        0      [8, 3]   [0, 1, 2]    [1, 2]
        1      [7, 9]   [0, 1, 2]    [0, 3]

    With several rounds, each shard's ids are dealt out among them, and its part of round r is number
    `r * num_shards + shard`.
    """

    def __init__(self, unique_ids: UniqueIds, num_shards: int, num_rounds: int = 1) -> None:
        owner_of_id = owners(unique_ids.ids, num_shards)
        # Stable, so that each part is still grouped by table.
        sorted_positions = np.argsort(owner_of_id, kind="stable").astype(np.uint32)
        shard_ends = np.cumsum(np.bincount(owner_of_id, minlength=num_shards))
        positions_by_shard = np.split(sorted_positions, shard_ends[:-1])

        self._positions = [
            np.ascontiguousarray(positions[round_number::num_rounds])
            for round_number in range(num_rounds)
            for positions in positions_by_shard
        ]
        # The row of table t's id at a position starts at `_origins[t] + dims[t] * position` in the whole flat array.
        self._origins = unique_ids.value_offsets[:-1] - unique_ids.id_offsets[:-1] * unique_ids.dims
        self.parts = [_subset(unique_ids, positions) for positions in self._positions]

    def gather(self, part: int, whole: Floats) -> Floats:
        """Return a part's flat array, copied out of the flat array of all the ids."""
        values = self.parts[part].new_values()
        self._copy_rows(part, values, whole, to_whole=False)
        return self.parts[part].zero_padding(values)

    def scatter(self, part: int, values: Floats, whole: Floats) -> None:
        """Copy a part's flat array into its places in the flat array of all the ids."""
        self._copy_rows(part, values, whole, to_whole=True)

    def _copy_rows(self, part: int, values: Floats, whole: Floats, *, to_whole: bool) -> None:
        part_ids = self.parts[part]
        packed_rows.move_rows(
            part_ids.static_dim,
            whole,
            self._positions[part],
            part_ids.id_offsets,
            part_ids.dims,
            self._origins,
            part_ids.value_offsets,
            values,
            to_whole,
        )


def route_of(unique_ids: UniqueIds, num_shards: int) -> Route:
    """Return the ids' route. It is kept with them, so that a push uses the one that its pull worked out."""
    cached = unique_ids.lookup_cache
    if isinstance(cached, Route) and len(cached.parts) == num_shards:
        return cached
    route = Route(unique_ids, num_shards)
    unique_ids.lookup_cache = route
    return route


def _subset(unique_ids: UniqueIds, positions: Indices) -> UniqueIds:
    clicks = unique_ids.clicks
    if len(clicks):
        clicks = clicks[positions]
    return UniqueIds(
        tables=unique_ids.tables,
        dims=unique_ids.dims,
        id_offsets=np.searchsorted(positions, unique_ids.id_offsets),
        ids=unique_ids.ids[positions],
        counts=unique_ids.counts[positions],
        clicks=clicks,
    )
