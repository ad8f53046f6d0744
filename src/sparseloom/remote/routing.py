"""Keys and their values, cut by the shard that owns each id."""

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.kernels.embedding import packed_rows
from sparseloom.store.share import owners
from sparseloom.store.unique_ids import UniqueIds


class Route:
    """Each shard's part of some keys. In several `rounds`, shard n's part of round r is number `r * shards + n`."""

    def __init__(self, keys: UniqueIds, shards: int, rounds: int = 1) -> None:
        owner = owners(keys.ids, shards)
        by_owner = np.argsort(owner, kind="stable").astype(np.uint32)  # Stable, so each part is still table by table.
        by_shard = np.split(by_owner, np.cumsum(np.bincount(owner, minlength=shards))[:-1])
        self._positions = [np.ascontiguousarray(own[first::rounds]) for first in range(rounds) for own in by_shard]
        self._origins = keys.value_offsets[:-1] - keys.id_offsets[:-1] * keys.dims
        self.parts = [
            UniqueIds(
                keys.tables,
                keys.dims,
                np.searchsorted(own, keys.id_offsets),
                keys.ids[own],
                keys.counts[own],
                keys.clicks[own] if len(keys.clicks) else keys.clicks,
            )
            for own in self._positions
        ]

    def cut(self, shard: int, whole: Floats) -> Floats:
        part = self.parts[shard].new_values()
        self._move(shard, whole, part, back=False)
        return self.parts[shard].zero_padding(part)

    def put_back(self, shard: int, part: Floats, whole: Floats) -> None:
        self._move(shard, whole, part, back=True)

    def _move(self, shard: int, whole: Floats, part: Floats, back: bool) -> None:
        keys, positions = self.parts[shard], self._positions[shard]
        packed_rows.move_rows(
            keys.static_dim, whole, positions, keys.id_offsets, keys.dims, self._origins, keys.value_offsets, part, back
        )
