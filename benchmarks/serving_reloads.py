"""Fifty clients ask while 20 checkpoints are published: their errors, their answers' bits and the memory of a reload.

python benchmarks/serving_reloads.py [--examples N] [--shards N]

The run is DeepFM over generated days. The first brings nearly all the rows, and the others change a hundredth of them,
but for one that changes a quarter. Rows are aged and evicted every day. The last publication is a rollback.

Memory is resident memory, with the pages of mapped files, of the processes that hold the rows. The model's is what
they take beyond the same processes over a model of a few rows. It needs Linux.
"""

import argparse
import json
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from serving import connected, started

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory

COLUMNS = [f"c{number}" for number in range(8)]
CLIENTS, DAYS, LARGE_DAY, ROLLED_BACK_TO = 50, 20, 8, 12
PROBES, CANDIDATES = 10, 100
TARGET = 1.2


def day_of(number, examples):
    """A fifth of a later day's ids are new. They are never seen again, and so are soon evicted."""
    rng = np.random.default_rng(number)
    if number == 1:
        ids = {name: rng.permutation(np.arange(examples).repeat(2)) for name in COLUMNS}
    else:
        size = examples // (3 if number == LARGE_DAY else 100) + 100
        ids = {name: rng.integers(examples, size=size) for name in COLUMNS}
        for column in ids.values():
            column[::5] += number * examples
    return pa.table({"click": (rng.random(len(ids["c0"])) < 0.2 + 0.3 * (ids["c0"] % 2)).astype(int), **ids})


def train(folder, examples, days):
    folder.mkdir()
    for number in range(1, days + 1):
        pq.write_table(day_of(number, examples), folder / f"2026-01-{number:02}.parquet")
    sl.train(
        str(folder / "{day}.parquet"),
        days=f"2026-01-01..2026-01-{days:02}",
        model="deepfm",
        hidden=32,
        categorical=COLUMNS,
        counts="c1",
        decay=0.97,
        min_show=0.9,
        keep=days,
        publish_anyway=True,
        out=folder / "run",
        quiet=True,
        no_report=True,
    )
    return folder / "run"


def publish(run, head, checkpoint):
    folder = CheckpointDirectory(run)
    with folder.locked():
        folder.replace_head(head.rolled_back_to(checkpoint))


class Servers:
    """A server, and its read-only shards if it has any."""

    def __init__(self, stack, run, num_shards):
        shards = [
            stack.enter_context(started("shard", "--read-only", run, "--share", f"{number}/{num_shards}"))
            for number in range(num_shards)
        ]
        flags = ["--shards", ",".join(f"127.0.0.1:{port}" for _, port in shards)] if shards else []
        server, self.port = stack.enter_context(started("serve", run, "--poll-secs", 0.2, *flags))
        self._holders = [process.pid for process, _ in shards] or [server.pid]

    def megabytes(self, kind):
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in self._holders)
        return sum(map(int, re.findall(rf"{kind}:\s+(\d+)", status))) * 1024 / 1e6

    def reset_peak(self):
        for pid in self._holders:
            Path(f"/proc/{pid}/clear_refs").write_text("5")

    def wait_for(self, checkpoint):
        """Until it is served, and any temporary file of its rows is gone."""
        while self._about()["checkpoint"] != checkpoint or self._has_temporary_file():
            assert not self._about()["reload_error"], self._about()
            time.sleep(0.05)
        time.sleep(0.3)

    def _about(self):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{self.port}/v1/model") as answer:
            return json.load(answer)

    def _has_temporary_file(self):
        mapped = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in self._holders)
        return bool(re.search(rf"{re.escape(tempfile.gettempdir())}/\S+ \(deleted\)", mapped))


class Clients:
    """Each asks for the probes in turn, and checks every answer against the checkpoint that it names."""

    def __init__(self, port, probes, expected):
        self._port, self._expected = port, expected
        self._bodies = [json.dumps({"instances": probe.to_pylist()}).encode() for probe in probes]
        self.stop = threading.Event()
        self.times = []

    def ask(self, client):
        outcomes = Counter()
        with connected(self._port) as post:
            while not self.stop.is_set():
                probe = (client + outcomes.total()) % PROBES
                start = time.perf_counter()
                try:
                    answer = json.loads(post(self._bodies[probe]))
                except (AssertionError, OSError):
                    outcomes["errors"] += 1
                    continue
                self.times.append(time.perf_counter() - start)
                expected = self._expected[answer["checkpoint"]][probe]
                outcomes["right" if np.array_equal(np.float32(answer["predictions"]), expected) else "wrong"] += 1
        return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=600_000, help="The rows of each of the eight tables.")
    parser.add_argument("--shards", type=int, default=0)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        with ExitStack() as small:
            empty = Servers(small, train(Path(folder, "small"), 1000, 1), arguments.shards).megabytes("VmRSS")
        run = train(Path(folder, "large"), arguments.examples, DAYS)
        head = CheckpointDirectory(run).head()
        names = list(head.checkpoints)
        days = [day_of(number, arguments.examples).drop_columns("click") for number in range(1, DAYS + 1)]
        rows = pa.concat_tables(day.slice(0, PROBES * CANDIDATES // DAYS) for day in days)
        rows = rows.take(np.random.default_rng(0).permutation(len(rows)))
        probes = [rows.slice(start, CANDIDATES) for start in range(0, len(rows), CANDIDATES)]
        expected = {name: sl.load(f"{run}@{name}").predict(rows).reshape(PROBES, -1) for name in names}
        assert len({each.tobytes() for each in expected.values()}) == DAYS

        publish(run, head, names[0])
        servers = Servers(stack, run, arguments.shards)
        model = servers.megabytes("VmRSS") - empty
        clients = Clients(servers.port, probes, expected)
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(clients.stop.set)
        callers = [pool.submit(clients.ask, client) for client in range(CLIENTS)]
        time.sleep(2)
        steady = 1000 * np.median(clients.times)

        print(f"The model takes {model:,.0f} MB. Between reloads, the median answer takes {steady:.0f} ms.\n")
        print("| Day | Kind | Files, MB | Seconds | Peak / model | Slowest answer, ms |\n|---|---|---|---|---|---|")
        ratios = []
        for day in [*range(2, DAYS + 1), ROLLED_BACK_TO]:
            name = names[day - 1]
            kind = "rollback" if len(ratios) == DAYS - 1 else "increment" if head.checkpoints[name].base else "full"
            size = sum(file.stat().st_size for file in (run / "checkpoints" / name).iterdir()) / 1e6
            before, answered, start = servers.megabytes("VmRSS"), len(clients.times), time.perf_counter()
            servers.reset_peak()
            publish(run, head, name)
            servers.wait_for(name)
            ratios.append(1 + (servers.megabytes("VmHWM") - before) / model)
            seconds, slowest = time.perf_counter() - start, 1000 * max(clients.times[answered:])
            print(f"| {day} | {kind} | {size:,.0f} | {seconds:.1f} | {ratios[-1]:.2f} | {slowest:,.0f} |", flush=True)

        clients.stop.set()
        outcomes = sum((caller.result() for caller in callers), Counter())
        at_the_end = (servers.megabytes("VmRSS") - empty) / model

    print(f"\n{outcomes['right']:,} answers had their checkpoint's bits, and {outcomes['wrong']} hadn't.")
    print(f"There were {outcomes['errors']} errors.")
    print(
        f"The highest peak is {max(ratios):.2f} of the model, and the target is {TARGET}. It ends at {at_the_end:.2f}."
    )
    if outcomes["wrong"] or outcomes["errors"] or max(ratios) > TARGET:
        sys.exit(1)


if __name__ == "__main__":
    main()
