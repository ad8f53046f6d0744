"""Logs of who did what and when, and their histories worked out in plain Python."""

import numpy as np
import pyarrow as pa


def event_log(rows, seed=0, users=40, items=60, times=range(1, 300), blanks=0.0):
    """Rows in no order, with many ties in time."""
    rng = np.random.default_rng(seed)
    user = (users * rng.random(rows) ** 2).astype(np.int64)
    columns = {
        "user": user,
        "item": rng.integers(items, size=rows),
        "ts": rng.choice(np.array(times), size=rows),
        "click": (rng.random(rows) < 0.2 + 0.5 * (user % 2)).astype(np.int64),
    }
    return pa.table(
        {
            name: pa.array(values, mask=rng.random(rows) < (0 if name == "click" else blanks))
            for name, values in columns.items()
        }
    )


def histories(log, earlier=(), *, timed=True, clicks=False, length=50):
    """Each row's history. `earlier` are the logs that a run has been through."""
    rows = [row for table in (*earlier, log) for row in table.to_pylist()]
    for number, row in enumerate(rows):
        row["when"] = row["ts"] if timed else number

    events = {}
    for row in rows:
        is_event = None not in (row["user"], row["item"], row["when"]) and (not clicks or row.get("click") == 1)
        if is_event:
            events.setdefault(row["user"], []).append(row)
    for of_user in events.values():
        of_user.sort(key=lambda event: event["when"])

    def history(row):
        if row["when"] is None:
            return []
        return [event["item"] for event in events.get(row["user"], []) if event["when"] < row["when"]][-length:]

    return [history(row) for row in rows[len(rows) - len(log) :]]


def with_histories(log, earlier=(), **options):
    """The log with both columns that `--history item:user` makes."""
    for name, clicks in {"item:history": False, "item:history:click": True}.items():
        lists = histories(log, earlier, clicks=clicks, **options)
        log = log.append_column(name, pa.array(lists, pa.list_(pa.int64())))
    return log
