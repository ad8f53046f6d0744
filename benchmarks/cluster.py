"""What workers and shards cost: DeepFM's rate beside one process's, and a step's bytes and CPU time by shard count.

python benchmarks/cluster.py
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import logs
import numpy as np
import psutil
import workloads
from harness import COMMAND
from workloads import BATCH, DIM, FIELDS, STEPS

import sparseloom as sl
from sparseloom.kernels import parallel
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.store import backend_of
from sparseloom.store.unique_ids import SparseGradients

LAYOUTS = {"one process, 2 threads": ["--threads", "2"], "2 workers, 2 shards": ["--workers", "2", "--shards", "2"]}


def train(data, out, layout):
    """The rate that the run reports, from its first step to its last; the whole command's; and the fingerprint."""
    start = time.perf_counter()
    flags = ["--model", "deepfm", "--batch-size", str(BATCH), "--epochs", "1", "--out", out, *layout]
    log = subprocess.run([*COMMAND, "train", data, *flags], capture_output=True, text=True, check=True).stderr
    whole = STEPS * BATCH / (time.perf_counter() - start)
    return float(re.findall(r"([\d,]+) rows/s", log)[-1].replace(",", "")), whole, sl.load(out).fingerprint


def compare_training(ids, runs):
    results = {name: [] for name in LAYOUTS}
    with tempfile.TemporaryDirectory() as folder:
        data = logs.write_parquet(Path(folder) / "rows.parquet", ids)
        for run in range(runs):
            for number, (name, layout) in enumerate(LAYOUTS.items()):
                results[name].append(train(data, Path(folder) / f"{run}-{number}", layout))
    if len({fingerprint for each in results.values() for *_, fingerprint in each}) != 1:
        sys.exit("The runs didn't train the same model.")
    medians = {name: [statistics.median(run[n] for run in each) for n in (0, 1)] for name, each in results.items()}
    alone = next(iter(medians.values()))
    print(f"DeepFM, rows a second, median of {runs}\n{'':26}{'training':>16}{'whole command':>18}")
    for name, (rate, whole) in medians.items():
        print(f"{name:26}{rate:10,.0f} {rate / alone[0]:5.0%}{whole:12,.0f} {whole / alone[1]:5.0%}", flush=True)


def step_costs(ids, count):
    """One client's pull and push of a batch's distinct ids, on the second pass."""
    traffic, call = [], RpcClient.call

    def counted(link, request, seconds):
        reply = call(link, request, seconds)
        traffic.append(request.size + reply.size)
        return reply

    with ExitStack() as stack:
        shards = [
            stack.enter_context(subprocess.Popen([*COMMAND, "shard"], stdout=subprocess.PIPE, text=True))
            for _ in range(count)
        ]
        for shard in shards:
            stack.callback(shard.terminate)
        store = sl.connect([shard.stdout.readline().split()[-1] for shard in shards], timeout=120)
        layout = FieldLayout(
            [(store.table(f"f{f}", DIM, sl.optim.Adagrad(rowwise=True)).name, DIM) for f in range(FIELDS)]
        )
        RpcClient.call = counted
        stack.callback(setattr, RpcClient, "call", call)
        processes = [psutil.Process(), *(psutil.Process(shard.pid) for shard in shards)]
        for _ in range(2):
            batches = [Lookup(layout, batch.view(np.uint64).reshape(-1)).unique_ids for batch in ids]
            traffic.clear()
            before, start = np.array([sum(each.cpu_times()[:2]) for each in processes]), time.perf_counter()
            for keys in batches:
                [rows] = backend_of(store).pull([keys], True)
                backend_of(store).push([SparseGradients(keys, rows)])
            wall = (time.perf_counter() - start) * 1000 / STEPS
            client, *cpu = (np.array([sum(each.cpu_times()[:2]) for each in processes]) - before) * 1000 / STEPS
    print(
        f"{count:6}{sum(traffic) / STEPS / 1e6:10.2f}{client:12.1f}{sum(cpu):12.1f}{max(cpu):12.1f}{wall:10.1f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs, skewed = parser.parse_args().runs, workloads.make("skewed")[0]
    if runs:
        compare_training(skewed, runs)
    print(
        f"\nA step's pull and push; times in ms\n{'shards':>6}{'MB':>10}{'client CPU':>12}"
        f"{'all shards':>12}{'one shard':>12}{'elapsed':>10}"
    )
    with parallel.limit(1):
        for shard_count in range(1, 9):
            step_costs(skewed, shard_count)
