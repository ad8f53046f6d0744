"""Which shard owns an id. Each owns an equal range of a mixed hash of the id, so patterned ids spread evenly."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Ids
from sparseloom.checkpoint.manifest import PartEntry
from sparseloom.checkpoint.row_files import Rows
from sparseloom.kernels.table import bulk_io


def owners(ids: Ids, shards: int) -> Array:
    """Return the number of each id's shard, among this many."""
    shard_numbers = np.empty(len(ids), np.uint16 if shards <= 2**16 else np.uint32)
    bulk_io.find_ranges(np.require(ids, np.uint64, ("C", "A", "W")), shards, shard_numbers)
    return shard_numbers


class Share(NamedTuple):
    """The ids of one shard among some. `Share(0, 1)`, the default, has them all."""

    number: int = 0
    of: int = 1

    def overlaps(self, part: PartEntry) -> bool:
        """Return whether a checkpoint's file may hold any of these ids."""
        starts_before_its_end = self.number * part.ranges < (part.range + 1) * self.of
        ends_after_its_start = (self.number + 1) * part.ranges > part.range * self.of
        return starts_before_its_end and ends_after_its_start

    def filter(self, rows: Rows) -> Rows:
        """Return those of the rows that are in this share."""
        if self.of == 1:
            return rows
        is_owned = owners(rows.ids, self.of) == self.number
        return rows if is_owned.all() else rows[is_owned]
