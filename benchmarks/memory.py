"""Resident bytes a row at dim 16 with row-wise Adagrad, and the peak on the way there. Linux only.

python benchmarks/memory.py --rows 20000000
"""

import argparse
import re
from pathlib import Path

import numpy as np

import sparseloom as sl

PUSH = 100_000


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text()).group(1))


def fill(rows, gradients):
    table = sl.Store().table("t", dim=16, optimizer=sl.optim.Adagrad(rowwise=True))
    rng = np.random.default_rng(0)
    while len(table) < rows:
        count = min(PUSH, rows - len(table))
        table.push(rng.integers(2**64, size=count, dtype=np.uint64), gradients[:count])
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    rows = parser.parse_args().rows
    gradients = np.ones((PUSH, 16), np.float32)
    fill(10, gradients)  # Loads the kernels.
    before = resident("VmRSS")
    table = fill(rows, gradients)
    now, peak = ((resident(key) - before) / len(table) for key in ("VmRSS", "VmHWM"))
    print(f"{len(table):,} rows: {now:.1f} bytes a row, {peak:.1f} at the peak")
