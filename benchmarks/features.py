"""What each feature costs: rows a second of training on one thread, and the time to score one request.

python benchmarks/features.py [--rows N] [--model NAME]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.synthetic import click_log
from sparseloom.serving.limits import Limits
from sparseloom.serving.reloader import ModelReloader

WORDS_PER_TEXT = 12
REQUESTS = 200
FEWER_VECTORS = 10
"""Vectors get this many times fewer rows, as they are large."""


def cases(rows):
    """Yield a name, a column to add to the demo's log, and the options that make use of it."""
    rng = np.random.default_rng(0)
    yield "none", None, {}
    yield "two crosses", None, {"cross": ["user,item", "site,price,device"]}
    yield "position", pa.array(rng.integers(10, size=rows)), {"position": "x"}

    moments = pa.array(1_767_225_600 + rng.integers(30 * 86_400, size=rows), pa.timestamp("s"))
    yield "time, ISO 8601", pc.strftime(moments, "%Y-%m-%dT%H:%M:%SZ"), {"time": "x"}
    yield "time, 1/31/26 AM", pc.strftime(moments, "%m/%d/%y %I:%M:%S %p"), {"time": "x"}

    words = pa.array((50_000 ** rng.random(rows * WORDS_PER_TEXT)).astype(np.int64)).cast(pa.string())
    lists = pa.ListArray.from_arrays(np.arange(0, len(words) + 1, WORDS_PER_TEXT), words)
    yield f"text of {WORDS_PER_TEXT} words", pc.binary_join(lists, " "), {"text": "x"}

    for size in (384, 768):
        values = rng.standard_normal(rows // FEWER_VECTORS * size, np.float32)
        yield f"vector of {size}", pa.FixedSizeListArray.from_arrays(values, size), {"vector": "x"}


def measure(log, options, folder):
    """Return the rows a second of a whole run of two epochs, and the milliseconds of a request for one row."""
    options = {**options, "epochs": 2, "threads": 1, "quiet": True, "no_report": True, "publish_anyway": True}
    sl.train(log[:2000], **options)  # It loads the kernels.
    pq.write_table(log, folder / "log.parquet")
    started = time.process_time()
    sl.train(folder / "log.parquet", out=folder / "run", **options)
    rate = 2 * len(log) / (time.process_time() - started)

    served = ModelReloader(CheckpointDirectory(folder / "run")).current
    body = json.dumps({"instances": log[:1].drop_columns("click").to_pylist()}).encode()
    started = time.process_time()
    for _ in range(REQUESTS):
        served.begin_predict(body, Limits())()
    return rate, 1000 * (time.process_time() - started) / REQUESTS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--model", default="fm")
    given = parser.parse_args()
    plain, _ = click_log(given.rows)
    print(f"{'feature':20}{'rows/s':>12}{'ms a request':>14}")
    for name, column, options in cases(given.rows):
        log = plain if column is None else plain[: len(column)].append_column("x", column)
        with tempfile.TemporaryDirectory() as folder:
            rate, milliseconds = measure(log, {"model": given.model, **options}, Path(folder))
        print(f"{name:20}{rate:12,.0f}{milliseconds:14.2f}", flush=True)
