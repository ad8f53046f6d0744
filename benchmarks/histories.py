"""What --history gains on public data, and what ten times the events cost.

The data folder's layout is in CONTRIBUTING.md.

python benchmarks/histories.py gain "$SPARSELOOM_DATA"
python benchmarks/histories.py scale [--events N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from harness import COMMAND

import sparseloom as sl

USERS = 50_000
ITEMS = 20_000
ROWS_AT_ONCE = 250_000
ONE_EPOCH = ["--history=item:user", "--time=ts", "--model=fm", "--epochs=1", "--quiet", "--publish-anyway"]


def movielens(folder):
    train, test = (pa.csv.read_csv(folder / f"movielens/ratings-{part}.csv") for part in ("train", "test"))
    return train, test, "rmse", "movieId:userId", {"time": "timestamp"}


def amazon_beauty(folder):
    """Each review is a click, beside an unclicked item that is drawn by popularity."""
    train, test = (pq.read_table(folder / f"amazon-beauty/events-{part}.parquet") for part in ("train", "test"))
    rng = np.random.default_rng(0)

    def as_clicks(events):
        drawn = train["item"].take(rng.integers(len(train), size=len(events)))
        both = pa.concat_tables(
            [events, events.drop_columns("item").append_column("item", drawn).select(events.schema.names)]
        )
        return both.append_column("click", pa.array(np.repeat([1, 0], len(events))))

    return as_clicks(train), as_clicks(test), "auc", "item:user", {"time": "position"}


def gain(folder, models):
    for read in (movielens, amazon_beauty):
        train, test, metric, history, settings = read(folder)
        for model in models:
            scores = [
                sl.train(train, model=model, refit=True, quiet=True, **settings, **more).evaluate(test)[metric]
                for more in ({}, {"history": history})
            ]
            print(f"{read.__name__:15}{model:8}{metric} {scores[0]:.4f}, with --history {scores[1]:.4f}", flush=True)


def write_log(path, events):
    """The times are in no order, and the users and the items are the same at any size."""
    rng = np.random.default_rng(0)
    schema = pa.schema(dict.fromkeys(["user", "item", "ts", "click"], pa.int64()))
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, events, ROWS_AT_ONCE):
            rows = min(ROWS_AT_ONCE, events - start)
            users = (USERS * rng.random(rows) ** 3).astype(np.int64)
            items = (ITEMS * rng.random(rows) ** 3).astype(np.int64)
            clicks = (rng.random(rows) < 0.1 + 0.3 * ((users + items) % 2)).astype(np.int64)
            writer.write_table(pa.table([users, items, rng.integers(10**6, size=rows), clicks], schema=schema))


def scale(events):
    for size in (events, 10 * events):
        with tempfile.TemporaryDirectory() as folder:
            write_log(f"{folder}/log.parquet", size)
            began = time.perf_counter()
            command = [*COMMAND, "train", f"{folder}/log.parquet", "--out", f"{folder}/run", *ONE_EPOCH]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("Training failed.")
            seconds = time.perf_counter() - began
            stored = sum(path.stat().st_size for path in Path(folder, "run/attachments").iterdir())
        print(
            f"{size:>12,} events {seconds:7.1f} s, {usage.ru_utime + usage.ru_stime:7.1f} core-seconds, "
            f"peak {usage.ru_maxrss / 1024:5.0f} MB, {stored / size:.0f} bytes stored an event",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["gain", "scale"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--models", nargs="+", default=["fm", "deepfm"])
    parser.add_argument("--events", type=int, default=1_000_000)
    given = parser.parse_args()
    if given.part == "gain":
        gain(given.folder, given.models)
    else:
        scale(given.events)
