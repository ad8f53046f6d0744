"""Events, and the sorted files that hold them."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Array, Ids
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.kernels.table.bulk_io import mix_ids

EVENT = np.dtype([("user", "<u8"), ("time", "<i8"), ("item", "<u8"), ("hour", "<i8")])
"""A record of a file. `hour` is how many hours of logs the run had been through when it took the event in."""

EARLIEST = -(2**63)
NOW = 2**63 - 1
"""The time of a query that sees every event."""


class SortedLog(BaseModel):
    """The events of one log, or of several that have been merged, in the order of their users' keys and then of time.

    Events of a user at one time keep the order of their rows. All of a user's are in one of the files.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    files: tuple[SharedFile, ...]
    newest_time: int

    @property
    def num_events(self) -> int:
        return sum(file.size for file in self.files) // EVENT.itemsize


def keys_of(users: Ids) -> Ids:
    """Return the hashes that users are sorted by, so that any equal ranges of them hold about as many users."""
    keys = np.array(users, np.uint64)
    mix_ids(keys, keys)
    return keys


def join(parts: Sequence[Array]) -> Array:
    """Return some arrays of events as one."""
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, EVENT), *parts])


def in_order(events: Array) -> Array:
    """Return events sorted as a file has them."""
    return events.take(np.lexsort((events["time"], keys_of(events["user"]))))
