"""An export's histories: each user's newest items, as the model is given them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.histories import reading, sorting
from sparseloom.data.histories.history import History
from sparseloom.fs import files
from sparseloom.fs.files import Location

_SCHEMA = pa.schema({"user": pa.uint64(), "items": pa.large_list(pa.uint64())})


def write_history(history: History, path: Location) -> None:
    """Write a line for each user who has events, some users at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.create(path) as file, pq.ParquetWriter(file, _SCHEMA) as writer:
        for cells in sorting.ranges_to_sort(history.num_events):
            users = np.unique(reading.events_with_keys(history.logs, *sorting.keys_in(cells))["user"])
            recent = history.recent(users)
            writer.write_table(pa.table([users, as_lists(recent.lengths, pa.array(recent.ids))], schema=_SCHEMA))
