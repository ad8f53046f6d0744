"""--position: where an item was shown, as the number of a bias. `runtime/position_bias.py` learns those."""

from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Ids
from sparseloom.data.cells.ids import IdColumn

NUM_SLOTS = 256
"""The biases of one column. It is always as many, since a daily run may first see its positions on a later day."""


class Positions(BaseModel):
    """The positions that have a bias of their own. A checkpoint's manifest stores these fields by name.

    With the ids (1, 2, 5), position 2 has slot 1 and position 5 has slot 2. All others share slot 3.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    ids: tuple[int, ...] = ()
    """Ascending."""
    counts: tuple[int, ...] = (0,)
    """For each slot, the sampled examples that it has."""

    @classmethod
    def of(cls, sampled_ids: Ids) -> Self:
        """Give a slot to each of the commonest positions in a sample."""
        ids, counts = np.unique(sampled_ids, return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: NUM_SLOTS - 1])
        others = len(sampled_ids) - int(counts[kept].sum())
        return cls(ids=ids[kept].tolist(), counts=(*counts[kept].tolist(), others))

    def to_slots(self, column: IdColumn) -> None:
        """Replace each position's id by its slot. A blank stays one, and has no bias."""
        ids = np.array([*self.ids, 0], np.uint64)
        slots = np.searchsorted(ids[:-1], column.ids)
        slots[ids[slots] != column.ids] = len(self.ids)
        column.ids[:] = slots * column.present
