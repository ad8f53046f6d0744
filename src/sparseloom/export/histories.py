"""An export's histories: each user's newest items, as the model is given them."""

import numpy as np
import pyarrow as pa

from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.histories import reading, sorting
from sparseloom.data.histories.history import History
from sparseloom.export.parquet import open_writer
from sparseloom.fs.files import Location


def write_history(history: History, path: Location) -> None:
    """Write a line for each user who has events, some users at a time."""
    schema = pa.schema({history.user: pa.uint64(), history.name: pa.list_(pa.uint64())})
    with open_writer(path, schema) as writer:
        for cells in sorting.ranges_to_sort(history.num_events):
            users = np.unique(reading.events_with_keys(history.logs, *sorting.keys_in(cells))["user"])
            recent = history.recent(users)
            writer.write_table(pa.table([users, as_lists(recent.lengths, pa.array(recent.ids))], schema=schema))
