"""Which shard owns an id."""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Ids
from sparseloom.checkpoint.manifest import PartEntry
from sparseloom.checkpoint.row_files import Rows
from sparseloom.kernels.table import bulk_io


def owners(ids: Ids, shards: int) -> Array:
    """Each shard owns an equal range of a mixed hash of the id, so patterned ids spread evenly."""
    numbers = np.empty(len(ids), np.uint16 if shards <= 2**16 else np.uint32)
    bulk_io.find_ranges(np.require(ids, np.uint64, ("C", "A", "W")), shards, numbers)
    return numbers


class Share(NamedTuple):
    """The ids of one shard among some. One of one has them all."""

    number: int = 0
    of: int = 1

    def overlaps(self, part: PartEntry) -> bool:
        starts_before_its_end = self.number * part.ranges < (part.range + 1) * self.of
        return starts_before_its_end and part.range * self.of < (self.number + 1) * part.ranges

    def filter(self, rows: Rows) -> Rows:
        if self.of == 1 or (own := owners(rows.ids, self.of) == self.number).all():
            return rows
        return rows[own]
