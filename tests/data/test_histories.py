"""Sorting a log, and looking histories up in it, against plain Python."""

import numpy as np
import pyarrow as pa
import pytest
from support.logs import event_log, histories

from sparseloom.data import indexing
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.histories import reading, recording, sorting
from sparseloom.data.histories.history import History
from sparseloom.data.label import Label
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import CheckpointError


@pytest.fixture
def in_small_pieces(monkeypatch):
    """So that a small log takes many runs, sorts and files, as a large one does."""
    monkeypatch.setattr(sorting, "RUN_EVENTS", 300)
    monkeypatch.setattr(sorting, "SORTED_AT_ONCE", 200)
    monkeypatch.setattr(sorting, "SORTS_PER_FILE", 3)


def new_schema(timed=True, length=50, labelled=True, weight=None):
    time = TimeColumn(name="ts", is_ordinal=True) if timed else None
    both = [
        History(item="item", user="user", time=time, label=label, length=length, keeps_seen=not labelled)
        for label in ([None, "click"] if labelled else [None])
    ]
    return Schema(
        features=tuple(Feature(name=history.name, role="sequence", length=length) for history in both),
        labels=(Label(name="click", task="binary"),) if labelled else (),
        histories=tuple(both),
        weight=weight,
    )


def dataset_of(log, schema):
    return indexing.index(Source(pa.Table.from_batches(log.to_batches(256))), schema.columns)


def record(schema, log, folder):
    return recording.record(schema, dataset_of(log, schema), folder).schema


def as_lists(bags):
    return [part.tolist() for part in np.split(bags.ids, np.cumsum(bags.lengths)[:-1])]


def encoded(schema, log, field=0):
    selection = AllExamples(dataset_of(log, schema), schema)
    chunks = (examples for share in selection.shares() for examples in selection.read(share))
    return [history for examples in chunks for history in as_lists(examples.field(field))]


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("length", [1, 7, 300])
def test_each_row_has_its_users_earlier_items(timed, length, tmp_path, in_small_pieces):
    log = event_log(2500, blanks=0.05)
    schema = record(new_schema(timed, length), log, tmp_path)

    assert len(schema.histories[0].logs[0].files) > 1
    assert encoded(schema, log) == histories(log, timed=timed, length=length)
    assert encoded(schema, log, field=1) == histories(log, timed=timed, length=length, clicks=True)


def test_no_row_sees_itself_its_own_time_or_the_future(tmp_path):
    """Each item is its row's number, so a history shows exactly which rows it has."""
    log = event_log(2000, times=range(20)).set_column(1, "item", pa.array(range(2000)))
    rows = log.to_pylist()
    schema = record(new_schema(), log, tmp_path)
    twice = record(schema, log, tmp_path)  # As when the training file is scored.

    for field in (0, 1):
        seen = encoded(twice, log, field)
        assert seen == encoded(schema, log, field)
        assert sum(map(len, seen)) > 10_000
        for row, history in zip(rows, seen, strict=True):
            assert all(rows[other]["ts"] < row["ts"] and rows[other]["user"] == row["user"] for other in history)


def test_a_log_is_merged_with_stored_ones_that_it_overlaps_in_time(tmp_path, in_small_pieces):
    logs = [event_log(700, seed, items=10**9) for seed in range(4)]
    schema = new_schema(length=9)
    for number, log in enumerate(logs):
        schema = record(schema, log, tmp_path)
        assert encoded(schema, log) == histories(log, logs[:number], length=9)


def test_ids_and_times_may_be_any_numbers(tmp_path):
    users = [0, 2**64 - 1, 2**63] * 3
    log = pa.table(
        {
            "user": pa.array(users, pa.uint64()),
            "item": pa.array([2**64 - 1, 0, 1, 2, 3, 4, 5, 6, 7], pa.uint64()),
            "ts": [0.5, -1e300, 1e300, -0.5, 0.0, 7.0, 0.25, -3.0, 7.0],
            "click": [1] * 9,
        }
    )
    assert encoded(record(new_schema(), log, tmp_path), log) == histories(log)


@pytest.mark.parametrize("stretch", [slice(None), slice(0, 40), slice(900, 1300), slice(1000, None)])
def test_without_times_a_stretch_of_the_stored_log_is_recognised(stretch, tmp_path):
    """The last stretch goes on beyond it. Few items make chance matches common."""
    log = event_log(2000, items=3)
    stored = record(new_schema(timed=False), log[:1500], tmp_path)
    again = log[stretch]

    assert encoded(record(stored, again, tmp_path), again) == histories(log, timed=False)[stretch]


def test_without_times_a_new_log_comes_after_the_stored_one(tmp_path):
    first = event_log(1500, items=2, users=3)
    stored = record(new_schema(timed=False), first, tmp_path)
    for seed, rows in enumerate([1, 5, 40, 500], 1):
        later = event_log(rows, seed, items=2, users=3)
        assert encoded(record(stored, later, tmp_path), later) == histories(later, [first], timed=False)


def test_even_a_tiny_log_is_recognised_whole(tmp_path):
    log = event_log(5, users=1)
    stored = record(new_schema(timed=False), log, tmp_path)
    assert encoded(record(stored, log, tmp_path), log) == histories(log, timed=False)


@pytest.mark.parametrize("timed", [True, False])
def test_merging_bounds_the_events_and_changes_no_history(timed, tmp_path, in_small_pieces):
    days = [event_log(200, day, users=10, times=range(10 * day, 10 * day + 10)) for day in range(40)]
    schema = new_schema(timed, length=6)
    for number, day in enumerate(days):
        schema = record(recording.compacted(schema, tmp_path, most_idle_hours=0), day, tmp_path)
        assert len(schema.histories[0].logs) <= 3
        assert schema.histories[0].num_events <= 2 * 200 + 10 * 6
        if number % 13 == 0:
            assert encoded(schema, day) == histories(day, days[:number], timed=timed, length=6)
            assert encoded(schema, day, 1) == histories(day, days[:number], timed=timed, length=6, clicks=True)


def test_every_seen_item_outlasts_the_merges(tmp_path, in_small_pieces):
    days = [event_log(300, day, items=200, times=range(10 * day, 10 * day + 10)) for day in range(12)]
    schema = new_schema(length=3, labelled=False)
    for day in days:
        schema = record(recording.compacted(schema, tmp_path, most_idle_hours=0), day, tmp_path)

    [history] = schema.histories
    users = np.arange(42, dtype=np.uint64)
    rows = pa.concat_tables(days).to_pylist()
    expected = [{row["item"] for row in rows if row["user"] == user} for user in users]
    assert list(map(set, as_lists(history.seen(users)))) == expected
    assert history.num_events < len(rows)
    assert set(history.users(100).tolist()) == {row["user"] for row in rows}
    assert history.users(5).tolist() == history.users(100)[:5].tolist()

    asked_now = pa.table({"user": users, "item": pa.nulls(42, pa.int64()), "ts": [1000] * 42})
    assert as_lists(history.recent(users)) == histories(asked_now, days, length=3)


def test_a_user_who_is_asked_for_often_is_read_once_and_has_each_earlier_item_once(tmp_path, monkeypatch):
    days = [event_log(400, day, users=5, items=30, times=range(100)) for day in range(2)]
    schema = new_schema(labelled=False)
    for day in days:
        schema = record(schema, day, tmp_path)
    [history] = schema.histories
    rows = pa.concat_tables(days).to_pylist()
    rng = np.random.default_rng(0)
    users = rng.integers(7, size=200).astype(np.uint64)
    times = rng.integers(40, size=200)

    def noted(logs, some_users):
        read.extend(some_users.tolist())
        return all_events(logs, some_users)

    read = []
    all_events = reading.all_events
    monkeypatch.setattr(reading, "all_events", noted)
    monkeypatch.setattr(reading, "_MOST_READ_AT_ONCE", 300)
    expected = [
        sorted({row["item"] for row in rows if row["user"] == user and row["ts"] < time})
        for user, time in zip(users, times, strict=True)
    ]
    assert list(map(sorted, as_lists(history.seen(users, history.times(pa.array(times)))))) == expected
    assert read == list(range(7))


def test_the_newest_event_of_each_user_is_marked(tmp_path, in_small_pieces):
    log = event_log(1500, users=400, times=range(6), blanks=0.05)
    schema = new_schema(labelled=False, weight="click")
    recorded = recording.record(schema, dataset_of(log, schema), tmp_path)

    events = {}
    for number, row in enumerate(log.to_pylist()):
        if None not in row.values() and row["click"]:
            events.setdefault(row["user"], []).append((row["ts"], number, row["item"]))
    ends = [(min(of_user), max(of_user)) for of_user in events.values()]
    expected = [newest[1] for oldest, newest in ends if (oldest[0], oldest[2]) != (newest[0], newest[2])]
    assert recorded.newest_examples.tolist() == sorted(expected)
    assert encoded(recorded.schema, log) == histories(log, clicks=True)


@pytest.mark.parametrize("times", [range(2), range(200)])
def test_a_two_tower_model_trains_on_the_ties_before_an_events_first_row(times, tmp_path, in_small_pieces):
    """With two times, a user's ties fill several pages."""
    log = event_log(3000, users=6, items=2000, times=times)
    schema = record(new_schema(labelled=False, length=7), log, tmp_path)
    schema = schema.with_histories([schema.histories[0].as_trained_on()])

    rows = [(row["user"], row["ts"], row["item"]) for row in log.to_pylist()]
    by_user = {user: sorted((row for row in rows if row[0] == user), key=lambda row: row[1]) for user in range(6)}
    earlier = (by_user[row[0]][: by_user[row[0]].index(row)] for row in rows)
    assert encoded(schema, log) == [[item for _, _, item in events[-7:]] for events in earlier]


@pytest.mark.parametrize("damage", [lambda data: data[:-32], lambda data: data[:-1] + b"\x07"])
def test_a_damaged_file_is_refused(damage, tmp_path):
    schema = record(new_schema(), event_log(300), tmp_path)
    [file] = schema.histories[0].logs[0].files
    file.path.write_bytes(damage(file.path.read_bytes()))
    with pytest.raises(CheckpointError, match="damaged"):
        schema.histories[0].recent(np.arange(3, dtype=np.uint64))
