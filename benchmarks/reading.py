"""Files to encoded ids on one core, beside the readers that people use now. The files are generated. Linux only.

    python benchmarks/reading.py                  # rates
    python benchmarks/reading.py --parquet        # shuffled batches, beside PyArrow's decoding alone
    python benchmarks/reading.py --scaling        # time and memory at one size and at ten times that

Every figure is the best of several runs in processor time, so it holds on a busy machine.
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import logs
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from workloads import BATCH, FIELDS

from sparseloom.config.job import Job
from sparseloom.data import indexing
from sparseloom.data.formats import criteo
from sparseloom.data.loader import SampledLoader, StreamLoader
from sparseloom.data.sampler import Sampler, window_rows
from sparseloom.data.source import Source
from sparseloom.kernels import parallel
from sparseloom.training.inputs.prepare import DataPreparer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import writers

DISTINCT_ROWS = 10_000
NAMES = ["label", *criteo.COUNTS, *criteo.TOKENS]

TENSORFLOW = """
import sys, time
import tensorflow as tf
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.threading.set_intra_op_parallelism_threads(1)
kinds = {"label": tf.io.FixedLenFeature([], tf.int64)}
kinds |= {f"I{n}": tf.io.FixedLenFeature([], tf.float32, 0.0) for n in range(1, 14)}
kinds |= {f"C{n}": tf.io.FixedLenFeature([], tf.int64, 0) for n in range(1, 27)}
batches = tf.data.TFRecordDataset(sys.argv[1]).batch(4096).map(lambda records: tf.io.parse_example(records, kinds))
def once():
    start = time.process_time()
    for _ in batches:
        pass
    return time.process_time() - start
print(min(once() for _ in range(2)))
"""


def click_rows():
    [(clicks, columns)] = logs.criteo_like(DISTINCT_ROWS, 0)
    return pa.table([clicks.astype(np.int64), *columns], NAMES).to_pylist()


def contents(rows):
    def raw(row):
        return "\t".join(
            "" if cell is None else f"{cell:08x}" if name[0] == "C" else str(cell) for name, cell in row.items()
        )

    def libsvm(row):
        pairs = {n: f"{np.log1p(row[name]):.4g}" for n, name in enumerate(criteo.COUNTS) if row[name]}
        pairs |= {13 + row[name] % 10**6: "1" for name in criteo.TOKENS if row[name] is not None}
        return " ".join([str(row["label"]), *(f"{index}:{value}" for index, value in sorted(pairs.items()))])

    typed = [
        {name: float(cell) if name[0] == "I" and cell is not None else cell for name, cell in row.items()}
        for row in rows
    ]
    return {
        "criteo": "".join(raw(row) + "\n" for row in rows).encode(),
        "libsvm": "".join(libsvm(row) + "\n" for row in rows).encode(),
        "tfrecord": writers.tfrecord(typed),
        "jsonl": writers.json_lines(rows),
    }


def write(path, content, rows):
    with path.open("wb") as file:
        file.writelines([content] * (rows // DISTINCT_ROWS))
    return path


def best(run, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def schema_of(path):
    return DataPreparer(Job(), path, None).survey(None).schema


def ours(path, sample):
    """A function that reads a file to batches: ids hashed, numbers bucketed, labels checked."""
    schema = schema_of(sample)
    return lambda: sum(len(batch.examples) for batch in StreamLoader(Source(path), schema, BATCH).batches(0))


def shuffled(path):
    """A function that takes a file's first epoch of shuffled batches."""
    schema = schema_of(path)
    source = Source(path)
    dataset = indexing.index(source, schema.columns)
    order = Sampler(len(dataset), 0, BATCH, 512, window_rows(len(schema.features)), shuffle=True, seed=0)

    def epoch():
        batches = SampledLoader(source.locate, dataset, schema, order).batches(0)
        return sum(len(batch.examples) for batch in islice(batches, order.steps_per_epoch))

    return epoch


def parquet(folder, rows):
    rng = np.random.default_rng(0)
    [(clicks, columns)] = logs.criteo_like(min(rows, 250_000), 0)
    tokens = [column.cast(pa.string()) for column in columns[13:]]
    ids = {f"f{field}": rng.zipf(1.05, rows) for field in range(FIELDS)}
    wide = {f"f{field}": rng.integers(1000, size=rows // 10) for field in range(1000)}
    tables = {
        "integers": pa.table({"label": rng.integers(2, size=rows), **ids}),
        "criteo": pa.table([clicks, *columns[:13], *tokens], NAMES),
        "wide": pa.table({"label": rng.integers(2, size=rows // 10), **wide}),
    }
    for name, table in tables.items():
        path = folder / f"{name}.parquet"
        pq.write_table(table, path, row_group_size=1 << 16)
        seconds = best(shuffled(path))
        theirs = best(lambda path=path: sum(map(len, pq.ParquetFile(path).iter_batches(use_threads=False))))
        print(f"{name:9}{len(table) / seconds:12,.0f} rows/s   {seconds / theirs:.2f} times PyArrow's time", flush=True)


def pyarrow_alone(path):
    """Its fastest way on one core: streaming, with the types given."""
    types = {name: pa.string() if name[0] == "C" else pa.int64() for name in NAMES}
    options = pa.csv.ReadOptions(column_names=NAMES, use_threads=False), pa.csv.ParseOptions(delimiter="\t")
    return best(lambda: sum(map(len, pa.csv.open_csv(path, *options, pa.csv.ConvertOptions(column_types=types)))))


def scikit_learn(path):
    from sklearn.datasets import load_svmlight_file

    return best(lambda: load_svmlight_file(path), 1)


def tensorflow(path):
    if importlib.util.find_spec("tensorflow") is None:
        return None
    return float(subprocess.run([sys.executable, "-c", TENSORFLOW, path], capture_output=True, check=True).stdout)


def rates(folder, rows):
    peers = {"criteo": pyarrow_alone, "libsvm": scikit_learn, "tfrecord": tensorflow}
    for name, content in contents(click_rows()).items():
        path = write(folder / name, content, rows)
        seconds = best(ours(path, write(folder / "sample", content, DISTINCT_ROWS)))
        line = f"{name:9}{rows / seconds:12,.0f} rows/s {path.stat().st_size / seconds / 1e6:6.0f} MB/s"
        if name in peers and (theirs := peers[name](path)):
            line += f"   {theirs / seconds:.2f} times the rate of {peers[name].__name__}"
        print(line, flush=True)


def scaling(folder, rows):
    for name, content in contents(click_rows()).items():
        sample, found = write(folder / "sample", content, DISTINCT_ROWS), []
        for count in (rows, 10 * rows):
            command = [sys.executable, __file__, "--one", write(folder / "data", content, count), sample]
            found.append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
        (short, small), (long, large) = found
        print(
            f"{name:9}{short:.2f} s and {small} MB, then {long:.2f} s and {large} MB: {long / short:.1f} times as long",
            flush=True,
        )


def one(path, sample):
    seconds = best(ours(path, sample), 2)
    print(json.dumps([seconds, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--parquet", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    pa.set_cpu_count(1)
    with parallel.limit(1), tempfile.TemporaryDirectory() as name:
        if arguments.one:
            one(*arguments.one)
        elif arguments.scaling:
            scaling(Path(name), arguments.rows)
        else:
            (parquet if arguments.parquet else rates)(Path(name), arguments.rows)
