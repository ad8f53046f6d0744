"""--history: the transform from a user and a time to the user's earlier items."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import Locate, column_errors
from sparseloom.data.cells.arrow_text import as_lists, as_text, is_text
from sparseloom.data.cells.ids import Bags, IdColumn, to_bags, write_ids
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.cells.times import BLANK
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.events import EARLIEST, NOW, SortedLog


class Queries(NamedTuple):
    """Whose history each of some examples has, and as of when."""

    users: Ids
    present: Array  # bool: whether it has a user
    times: Ints
    items: Ids | None = None
    """For a two-tower model's events: each one's own item, which marks its place among others at its time."""

    def take(self, chosen: Array) -> "Queries":
        """Return those that a mask or some indices choose."""
        items = None if self.items is None else self.items[chosen]
        return Queries(self.users[chosen], self.present[chosen], self.times[chosen], items)


class History(BaseModel):
    """One column of histories, with the events that they are taken from. It is stored with the model.

    An example sees the events of its user that are strictly earlier. With these five, and any of them asked for:

        user  time  item    history
        ann   1     a       []
        ann   2     b       [a]
        ann   2     c       [a]
        bob   3     a       []
        ann   4     d       [a, b, c]

    So a history depends on neither the order in which examples are read nor their batch.

    A two-tower model has no label that an event at the same time could give away, and where times are whole days, it
    would otherwise learn from hardly any history. So in its `tied_logs` the rows' order breaks ties, and c sees [a, b].
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    item: str
    user: str
    time: TimeColumn | None = None
    """Without it, an event's time is the number of its row among all that the run has been given."""
    label: str | None = None
    """If there is one, only the rows in which it is 1 are events."""
    length: int
    item_rules: CellRules = DEFAULT_RULES
    user_rules: CellRules = DEFAULT_RULES
    keeps_seen: bool = False
    """Whether every item that a user has had is remembered, and not only the newest `length`."""

    logs: tuple[SortedLog, ...] = ()
    """Oldest first. No event is in two of them."""
    rows: int = 0
    """Without a `time`: that of a further log's first row."""
    first_row: int = 0
    """Without a `time`: that of the newest log's first row."""
    hours: int = 0
    """How many hours of logs a daily run has been through."""

    # These are about the data in hand.
    is_recorded: bool = Field(default=False, exclude=True)
    """Whether it is the newest log. Otherwise an example without a time comes after every event."""
    lacks_labels: bool = Field(default=False, exclude=True)
    """Whether it is such a log, but without the model's labels. Its rows that have no time are then candidates."""
    is_sent: bool = Field(default=False, exclude=True)
    """Whether it may have this column itself."""
    absent: tuple[str, ...] = Field(default=(), exclude=True)
    """The columns that it lacks."""
    tied_logs: int = Field(default=0, exclude=True)
    """In how many of the `logs` an event also sees those at its own time, unless they come after it."""

    @property
    def name(self) -> str:
        return history_name(self.item, self.label)

    @property
    def columns(self) -> list[str]:
        """The columns that are read for it."""
        names = [self.user, self.item]
        if self.time:
            names.append(self.time.name)
        if self.is_sent:
            names.append(self.name)
        return [name for name in names if name not in self.absent]

    @property
    def num_events(self) -> int:
        return sum(log.num_events for log in self.logs)

    def for_data(self, has: Callable[[str], bool]) -> Self:
        """Return the history for some data, given what says whether that has a column."""
        unbound = self.model_copy(update={"is_sent": False, "absent": ()})
        absent = tuple(name for name in unbound.columns if not has(name))
        return self.model_copy(update={"is_sent": has(self.name), "absent": absent})

    def as_trained_on(self) -> Self:
        """Return the history as training sees it. A two-tower model's has the ties of all its logs."""
        return self.model_copy(update={"tied_logs": len(self.logs)}) if self.keeps_seen else self

    # Looking users up

    def recent(self, users: Ids, before: Ints | None = None, own_items: Ids | None = None) -> Bags:
        """Return each user's newest items, oldest first. With `before`, only events before those times count."""
        from sparseloom.data.histories import reading

        users = np.array(users, np.uint64)
        times = _times(before, len(users))
        if own_items is None:
            return reading.newest_items(self.logs, users, times, self.length)
        return reading.newest_items(self.logs, users, times, self.length, own_items, self.tied_logs)

    def items(self, users: Ids) -> Bags:
        """Return the item of each of a user's stored events, one log's after another's."""
        from sparseloom.data.histories import reading

        counts, events = reading.all_events(self.logs, users)
        return Bags(counts.astype(np.uint32), events["item"].copy())

    def seen(self, users: Ids, before: Ints | None = None) -> Bags:
        """Return the distinct items of each user's stored events, or of those before these times, in any order."""
        from sparseloom.data.histories import reading

        return reading.distinct_items(self.logs, users, _times(before, len(users)))

    def in_parts(self, users: Ids, num_items: int | None = None) -> list[slice]:
        """Divide some users into runs whose `items` take bounded memory, unless one user alone has more events.

        Given how many items there are, it is their `seen` ones that do.
        """
        from sparseloom.data.histories import reading

        return reading.bounded_runs(reading.count_events(self.logs, users).clip(0, num_items))

    def users(self, most: int) -> Ids:
        """Return a fair sample of the users who have events, which is the same every time."""
        from sparseloom.data.histories import reading

        return reading.first_users(self.logs, most)

    # Reading examples

    def user_ids(self, cells: pa.Array) -> IdColumn:
        return _ids(cells, self.user_rules)

    def item_ids(self, cells: pa.Array) -> IdColumn:
        return _ids(cells, self.item_rules)

    def times(self, cells: pa.Array) -> Ints:
        """Return the times in the `time` column. In a log, a row without one might be the first, so it sees nothing."""
        assert self.time is not None
        instants = self.time.instants(cells)
        if_blank = EARLIEST if self.is_recorded and not self.lacks_labels else NOW
        return np.where(instants == BLANK, if_blank, np.minimum(instants, NOW - 1))

    def queries(self, chunk: Chunk, locate: Locate) -> Queries:
        """Return the users and the times of a chunk that has been through any joins."""
        names = chunk.batch.schema.names
        users = IdColumn(np.zeros(len(chunk.rows), np.uint64), np.zeros(len(chunk.rows), bool))
        if self.user in names:
            with column_errors("user", self.user, chunk, locate) as cells:
                users = self.user_ids(cells)

        times = np.full(len(chunk.rows), NOW)
        if self.time is None and self.is_recorded:
            times = self.first_row + chunk.rows
        elif self.time is not None and self.time.name in names:
            with column_errors("time", self.time.name, chunk, locate) as cells:
                times = self.times(cells)

        items = None
        if self.keeps_seen and self.item in names:
            with column_errors("column", self.item, chunk, locate) as cells:
                own = self.item_ids(cells)
            items = np.where(own.present, own.ids, np.uint64(0))
        return Queries(users.ids, users.present, times, items)

    def lists(self, queries: Queries, sent: pa.Array | None = None) -> pa.Array:
        """Return the column as lists of ids. A cell that is `sent` wins unless it is blank, which `[]` is not."""
        is_sent = np.zeros(len(queries.users), bool) if sent is None else _is_given(sent)
        is_looked_up = queries.present & ~is_sent
        looked_up = queries.take(is_looked_up)
        found = self.recent(looked_up.users, looked_up.times, looked_up.items)
        lengths = np.zeros(len(is_sent), np.uint32)
        lengths[is_looked_up] = found.lengths
        if sent is None or not is_sent.any():
            return as_lists(lengths, pa.array(found.ids))

        given = to_bags(sent, rules=self.item_rules)
        both = as_lists(np.append(given.lengths, lengths), pa.array(np.append(given.ids, found.ids)))
        return both.take(np.arange(len(sent)) + np.where(is_sent, 0, len(sent)))

    def apply(self, chunk: Chunk, locate: Locate) -> Chunk:
        """Return the chunk with this column."""
        queries = self.queries(chunk, locate)
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        if self.name in columns:
            with column_errors("column", self.name, chunk, locate) as sent:
                columns[self.name] = self.lists(queries, sent)
        else:
            columns[self.name] = self.lists(queries)
        return Chunk(pa.record_batch(columns), chunk.rows)


def history_name(item: str, label: str | None = None) -> str:
    """Return the name of a history's column: `item:history`, or for the clicked items, `item:history:click`."""
    return f"{item}:history" if label is None else f"{item}:history:{label}"


def _times(before: Ints | None, count: int) -> Ints:
    if before is None:
        return np.full(count, NOW)
    assert len(before) == count
    return np.array(before, np.int64)


def _ids(cells: pa.Array, rules: CellRules) -> IdColumn:
    column = IdColumn(np.empty(len(cells), np.uint64), np.empty(len(cells), bool))
    write_ids(cells, rules, column)
    return column


def _is_given(cells: pa.Array) -> Array:
    if is_text(cells.type):
        return np.asarray(pc.binary_length(as_text(cells)).fill_null(0)) > 0
    return ~np.asarray(cells.is_null(nan_is_null=True))
