"""Saving and restoring 20 million rows, beside writing and syncing as many raw bytes; and the tools' memory."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sparseloom as sl

CHUNK = 100_000


def resident(key):
    return 1024 * int(next(line for line in Path("/proc/self/status").open() if line.startswith(key)).split()[1])


def timed(action, *arguments, **options):
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def write_raw(path, size, block):
    with path.open("wb", buffering=0) as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        os.fsync(file.fileno())


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.arrow"))


def push(table, ids):
    for start in range(0, len(ids), CHUNK):
        table.push(ids[start : start + CHUNK], np.ones((len(ids[start : start + CHUNK]), 16), np.float32))


def compare(folder, rows, runs):
    rng, store = np.random.default_rng(0), sl.Store()
    table, ids = store.table("t", 16, sl.optim.Adagrad(rowwise=True)), rng.integers(2**64, size=rows, dtype=np.uint64)
    block = memoryview(rng.bytes(8 << 20))
    push(table, ids[:CHUNK])
    store.save(folder / "warm")  # Loads the kernels.
    store.restore(folder / "warm")
    empty = resident("VmRSS")
    push(table, ids[CHUNK:])
    held, times, peak = resident("VmRSS") - empty, {"raw": [], "save": [], "restore": []}, 0
    for _ in range(runs):
        shutil.rmtree(folder / "full", ignore_errors=True)
        os.sync()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        times["save"].append(timed(store.save, folder / "full"))
        peak = max(peak, resident("VmHWM") - before + held)
        times["raw"].append(timed(write_raw, folder / "raw", size_of(folder / "full"), block))
        (folder / "raw").unlink()
        times["restore"].append(timed((again := sl.Store()).restore, folder / "full"))
        assert again.fingerprint() == store.fingerprint()
        del again
    raw, save, restore = map(statistics.median, times.values())
    full = size_of(folder / "full")
    print(
        f"{rows:,} rows, {full / 1e6:,.0f} MB: raw write {raw:.2f} s, save {save:.2f} s ({raw / save:.0%} of its speed)"
    )
    print(f"peak memory {peak / held:.2f} x the table's; restore {restore:.2f} s ({restore / save:.2f} x the save)")
    push(table, ids[::100])
    table.age(days=1, decay=0.98)
    seconds = timed(store.save, folder / "full", incremental=True)
    print(f"increment after 1% updated and a day aged: {size_of(folder / 'full') / full - 1:.2%} in {seconds:.2f} s")


def tools(folder):
    report = (
        "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"
    )
    for command in (
        "table export full --table t --out rows.parquet",
        "table import rows.parquet --table t --out out",
        "table merge full full --out out",
        "table reshard full --shards 3 --out out",
        "table evict full --min-show 1 --out out",
        "inspect full --verify",
    ):
        started, code = time.perf_counter(), f"{report}; import sparseloom.__main__"
        result = subprocess.run(
            [sys.executable, "-c", code, *command.split()], cwd=folder, check=True, stdout=subprocess.PIPE
        )
        print(f"{command:50}{time.perf_counter() - started:6.1f} s{int(result.stdout.split()[-1]) / 1000:7.0f} MB")
        shutil.rmtree(folder / "out", ignore_errors=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), options.rows, options.runs)
        tools(Path(scratch))
