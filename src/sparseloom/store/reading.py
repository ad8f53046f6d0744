"""Reading one table of a `RowReader` by ids, which may repeat."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparseloom.arrays import Floats, Ids
from sparseloom.store.backend import RowReader
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.spec import COUNTS_DIM, RESERVED, WAITING


class Counts(NamedTuple):
    """How often some ids occurred, how often with a click, and how many days ago they last did."""

    show: NDArray[np.float64]
    click: NDArray[np.float64]
    idle_days: NDArray[np.float64]


def table_names(rows: RowReader) -> list[str]:
    """Return the names of the embedding tables, without the dense parameters and the tables of waiting ids."""
    return [name for name in rows.specs if not name.startswith(RESERVED)]


def with_waiting_table(rows: RowReader, name: str) -> list[str]:
    """Return a table's name, and then that of the ids that wait for admission to it, if there is such a table."""
    if WAITING + name in rows.specs:
        return [name, WAITING + name]
    return [name]


def read_rows(rows: RowReader, name: str, ids: Ids) -> Floats:
    """Return the weights of some ids, as [ids, dim]. An id without a row reads as zeros."""
    layout = FieldLayout([(name, rows.specs[name].dim)])
    return rows.pool(Lookup(layout, np.require(ids, np.uint64, ("C", "A", "W"))), train=False)


def read_counts(rows: RowReader, name: str, ids: Ids) -> Counts:
    """Return the counts of some ids, each in the ids' shape. An id without a row reads as zeros."""
    lookup = Lookup(FieldLayout([(name, COUNTS_DIM)]), ids.reshape(-1))
    request = lookup.unique_ids.for_counts()
    [values] = rows.pull([request], train=False)
    counts = request.rows(values, 0).view(np.float64)[lookup.inverse_indices]
    show, click, idle_days = (column.reshape(ids.shape) for column in counts.T)
    return Counts(show, click, idle_days)
