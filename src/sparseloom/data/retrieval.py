"""What a log without labels means: who did something, to which item, and how often each item comes."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.examples import Examples


class Retrieval(BaseModel):
    """Which columns feed which tower. It is a part of the stored schema.

    The item is a feature, and so is the history. The user is no feature but the schema's `group`, so a user is known
    only by the history and by the features that aren't `item_features`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    user: str
    item: str
    history: str
    """The feature that has the user's earlier items."""
    item_features: tuple[str, ...] = ()
    """The item tower's features, besides the item itself."""
    event_share: float = 1.0
    """The share of the rows that are events, as `are_events` says."""


def are_events(examples: Examples, item_field: int) -> Array:
    """Return which examples are events: they have an item, and a weight above 0."""
    return np.asarray((examples.field(item_field).lengths > 0) & (examples.weights > 0))


class ItemCounts(BaseModel):
    """How many events each item has among the examples that are being trained on. It travels to the workers."""

    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    item_field: int
    """The item's place among the features."""
    id_bytes: bytes
    """The items' ids, ascending."""
    count_bytes: bytes

    @classmethod
    def of(cls, item_field: int, ids: Ids, counts: Ints) -> Self:
        return cls(item_field=item_field, id_bytes=ids.tobytes(), count_bytes=counts.astype(np.int64).tobytes())

    @cached_property
    def num_events(self) -> int:
        return int(np.frombuffer(self.count_bytes, np.int64).sum())

    def events_among(self, examples: Examples) -> Examples:
        """Return the examples that are events. Each one's label is now its item's share of all events."""
        is_event = are_events(examples, self.item_field)
        if not is_event.all():
            examples = examples.take(np.flatnonzero(is_event))
        places = np.searchsorted(np.frombuffer(self.id_bytes, np.uint64), examples.field(self.item_field).ids)
        counts = np.frombuffer(self.count_bytes, np.int64).take(places, mode="clip")
        return replace(examples, labels=(counts / self.num_events).astype(np.float32)[:, None])
