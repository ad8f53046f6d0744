"""Adding a log's events to a schema's histories, and keeping those within bounds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.arrays import Array, Ints
from sparseloom.data import spread
from sparseloom.data.bad_rows import BadCell, column_errors
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories import reading, sorting
from sparseloom.data.histories.events import EARLIEST, EVENT, NOW, join
from sparseloom.data.histories.history import History
from sparseloom.data.joins import apply_joins, source_columns
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.fs.files import Location

_PROBES = 128
_FEWEST_MATCHES = 16
_LEAST_MATCHING_SHARE = 0.9


class Recorded(NamedTuple):
    """What adding a log gives."""

    schema: Schema
    """The one to encode that log by."""
    newest_examples: Ints
    """For a schema without labels: the ascending numbers of each user's newest event, if there is an older one."""


class _Log(NamedTuple):
    """A dataset, read as the events of one history."""

    dataset: IndexedDataset
    schema: Schema
    history: History
    labels: tuple[Label, ...]
    """The model's, as far as the data has them."""
    folder: Location

    @property
    def columns(self) -> list[str]:
        names = [name for name in self.history.columns if name != self.history.name]
        if self.history.label:
            names += [label.name for label in self.labels]
        return source_columns(self.schema.joins, [*names, *self._weight])

    @property
    def _weight(self) -> list[str]:
        """The column in which 0 says that nothing happened. With a label it only says how much a row counts."""
        return [self.schema.weight] if self.schema.weight and self.history.keeps_seen else []

    def events(self, chunk: Chunk, example_numbers: Ints) -> Array:
        """Return a chunk's events, each with its example's number as its `hour`."""
        locate = self.dataset.source.locate
        chunk = apply_joins(self.schema.joins, chunk, locate)
        users, has_user, times, _ = self.history.queries(chunk, locate)
        with column_errors("column", self.history.item, chunk, locate) as cells:
            items = self.history.item_ids(cells)

        is_event = has_user & items.present & (times != EARLIEST) & (times != NOW)
        if self.history.label:
            is_event &= self._is_positive(self.history.label, chunk)
        for name in self._weight:
            with column_errors("weight", name, chunk, locate) as cells:
                is_event &= numbers(cells, truths=True, decimal_separator=self.schema.decimal) != 0

        events = np.empty(len(users), EVENT)
        events["user"] = users
        events["time"] = times
        events["item"] = items.ids
        events["hour"] = example_numbers
        return events if is_event.all() else events.compress(is_event)

    def _is_positive(self, name: str, chunk: Chunk) -> Array:
        """Return where a label is 1. A cell that is no label says nothing, as predicting doesn't need one."""
        [label] = [label for label in self.labels if label.name == name]
        cells = chunk.batch[name]
        while True:
            try:
                return np.asarray(label.encode(cells, may_be_blank=True, decimal_separator=self.schema.decimal) == 1)
            except BadCell as error:
                if not error.may_be_skipped or not (error.wrong & np.asarray(cells.is_valid())).any():
                    return np.zeros(len(cells), bool)
                cells = cells.take(pa.array(np.arange(len(cells)), mask=error.wrong))


def record(
    schema: Schema,
    dataset: IndexedDataset,
    folder: Location,
    *,
    labels: Sequence[Label] | None = None,
    again: bool = False,
) -> Recorded:
    """Add a log to the stored events, so that each example sees the earlier ones among both.

    Events that are stored already aren't added twice. Data that is no log of what happened, such as candidates to be
    scored, adds nothing: it lacks the item or the time, or where the rows' order is the time, the labels.

    Args:
        schema: Made for the dataset's source.
        dataset: The log.
        folder: A temporary one for the sorted events, which every worker can reach.
        labels: The model's, if the schema doesn't read them.
        again: Whether this is the log that was recorded last, as when a run is resumed.
    """
    labels = schema.labels if labels is None else labels
    known_labels = tuple(label for label in labels if schema.can_read(label.name, dataset.source))
    is_candidates = bool(labels) and not known_labels

    first_rows: dict[str, int | None] = {}
    histories = []
    newest_examples = np.empty(0, np.int64)
    for history in schema.histories:
        its_labels = tuple(label for label in known_labels if label.name == history.label)
        log = _Log(dataset, schema, history.model_copy(update={"is_recorded": False}), its_labels, folder)
        if history.item not in first_rows:  # A history of all rows comes first, and decides for that of the clicks.
            first_rows[history.item] = history.first_row if again else _first_row(log, is_candidates)
        first_row = first_rows[history.item]

        if first_row is None:
            histories.append(log.history)
            continue
        of_the_log = {"is_recorded": True, "lacks_labels": is_candidates, "first_row": first_row}
        # Events that are scored see the ties that training had, as `recommend` would, and none of their own log.
        recorded = history.as_trained_on().model_copy(update=of_the_log)
        if history.label is None or its_labels:
            recorded, newest = _add(log._replace(history=recorded))
            if history.keeps_seen and not histories:
                newest_examples = newest
        histories.append(recorded)
    return Recorded(schema.with_histories(histories), newest_examples)


def _first_row(log: _Log, is_candidates: bool) -> int | None:
    """Return the time that the log's first row has if it has no other, or None if it is no log."""
    history = log.history
    if history.absent or not len(log.dataset):
        return None
    if history.time is not None:
        return 0
    first_row = spread.run(_recognise, log) if history.logs else None
    if first_row is None and not is_candidates:
        return history.rows
    return first_row


@spread.task
def _recognise(log: _Log) -> int | None:
    """Return where a log without times begins among the stored events, if it is a stretch of those or goes on from one.

    Taken for a later log, its rows would see themselves. Each of some rows votes for every place at which its user
    had its item.
    """
    history = log.history
    log = log._replace(history=history.model_copy(update={"is_recorded": True, "first_row": 0}))
    size = len(log.dataset)
    probed = np.union1d(np.arange(min(size, _PROBES)), np.linspace(0, size - 1, _PROBES).astype(np.int64))
    probes = join([log.events(chunk, chunk.rows) for chunk in log.dataset.take(probed, log.columns)])

    votes = [np.empty(0, np.int64)]
    oldest_kept = np.zeros(len(probes), np.int64)
    is_stored = np.zeros(len(probes), bool)
    stored_by_chance = 0.0
    for user in np.unique(probes["user"]):
        _, stored = reading.all_events(history.logs, np.array([user]))
        is_users = probes["user"] == user
        votes += [stored["time"][stored["item"] == probe["item"]] - probe["time"] for probe in probes[is_users]]
        has_had = np.isin(probes["item"], stored["item"])
        is_stored |= is_users & has_had
        stored_by_chance += np.count_nonzero(is_users) * has_had.mean()
        if len(stored) >= history.length:  # Older ones may have been dropped.
            oldest_kept[is_users] = stored["time"].min()
    places, counts = np.unique(np.concatenate(votes), return_counts=True)
    if not len(places):
        return None

    best = len(places) - 1 - int(counts[::-1].argmax())
    times = probes["time"] + places[best]
    could_match = np.count_nonzero((times >= oldest_kept) & (times < history.rows))
    last_log = (history.first_row, history.rows)
    is_last_log = counts[best] == len(probes) and (places[best], places[best] + log.dataset.num_source_rows) == last_log
    is_beyond_chance = counts[best] >= max(_FEWEST_MATCHES, _LEAST_MATCHING_SHARE * could_match)
    if is_last_log or is_beyond_chance:
        return int(places[best])

    # Only the user knows whether these are old rows, or people who always take the same items.
    if is_stored.all() and len(probes) >= _FEWEST_MATCHES + stored_by_chance:
        notices.warn(
            f'In {log.dataset.source.name}, every "{history.user}" that was looked at has had that "{history.item}" '
            "before. If the model was trained on these very rows, in another order, each is now in its own history "
            "and scores too well. Train with --time to rule that out."
        )
    return None


def _add(log: _Log) -> tuple[History, Ints]:
    history = log.history
    dataset = log.dataset
    runs = [run for of_span in dataset.map(_write_runs, log, _shares(dataset)) for run in of_span]
    added, newest = sorting.sort(runs, history.logs, log.folder, hour=history.hours, finds_newest=history.keeps_seen)
    logs = (*history.logs, added) if added.files else history.logs
    rows = 0 if history.time else max(history.rows, history.first_row + dataset.num_source_rows)
    return history.model_copy(update={"logs": logs, "rows": rows}), newest


def _shares(dataset: IndexedDataset) -> list[list[range]]:
    """Group the spans, so that each task has enough examples for a run."""
    shares: list[list[range]] = []
    for span in dataset.spans():
        if not shares or span.start - shares[-1][0].start >= sorting.RUN_EVENTS:
            shares.append([])
        shares[-1].append(span)
    return shares


@spread.task
def _write_runs(log: _Log, spans: list[range]) -> list[sorting.Run]:
    def events() -> Iterator[Array]:
        number = spans[0].start
        for chunk in log.dataset.scan(range(number, spans[-1].stop), log.columns):
            yield log.events(chunk, np.arange(number, number + len(chunk.rows)))
            number += len(chunk.rows)

    return sorting.write_runs(events(), log.folder)


def compacted(schema: Schema, folder: Location, most_idle_hours: int) -> Schema:
    """Return the schema with its newest logs merged, wherever they have grown to half of the one before.

    So there are few logs, and an event is rewritten only a few times. A merge drops what no later example can see.
    One of all the logs also drops the users who have been idle for too long.
    """
    histories = []
    for history in schema.histories:
        logs = history.logs
        first = max(len(logs) - 1, 0)
        while first and logs[first - 1].num_events <= 2 * sum(log.num_events for log in logs[first:]):
            first -= 1
        if len(logs) - first > 1:
            active_since = EARLIEST if first else history.hours - most_idle_hours
            limits = sorting.Limits(history.length, each_item=history.keeps_seen, active_since=active_since)
            merged = sorting.merge(logs[first:], limits, folder)
            logs = (*logs[:first], merged) if merged.files else logs[:first]
        histories.append(history.model_copy(update={"logs": logs}))
    return schema.with_histories(histories)
