"""Resident bytes a row, and the sparse step on uniform ids, as the tables grow. Linux only, and it needs 16 GB."""

import re
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from harness import Figure, Side, alternate, answer, seconds, show
from sparse_step import tables, through_pytorch
from workloads import BATCH, DIM, FIELDS, STEPS

MILLIONS = (10, 30, 100)


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text()).group(1))


def set_up(millions):
    import torch

    import sparseloom as sl

    each, rng, gradient = millions * 10**6 // FIELDS, np.random.default_rng(0), torch.randn(BATCH, FIELDS, DIM)

    def ids_of(numbers):
        """Random-looking 64-bit ids."""
        mixed = numbers * 0x2545F4914F6CDD1D
        return torch.from_numpy((mixed ^ (mixed >> 31 & 0xFFFFFFFF)) * 0x5851F42D4C957F2D)

    def filled(rows):
        step = through_pytorch(layer := sl.nn.EmbeddingFields(tables()), gradient)
        for first in range(0, rows, BATCH):
            step(ids_of(np.minimum(np.arange(first, first + BATCH), rows - 1)[:, None] * FIELDS + np.arange(FIELDS)))
        return step, layer

    _thrown_away = filled(3 * BATCH)  # Loads the kernels, and takes a step's buffers.
    before = resident("VmRSS")
    step, layer = filled(each)
    now, peak = ((resident(key) - before) / (each * FIELDS) for key in ("VmRSS", "VmHWM"))

    def rate():
        torch.set_num_threads(1)
        batches = ids_of(rng.integers(each, size=(STEPS, BATCH, FIELDS)) * FIELDS + np.arange(FIELDS))
        elapsed = seconds(lambda: list(map(step, batches)))
        if sum(map(len, layer.tables)) != each * FIELDS:
            sys.exit("The tables don't have the rows that they should.")
        return batches.numel() / elapsed / 1e6

    return {"bytes": lambda: (now, peak), "rate": rate}


def compare(runs):
    with ExitStack() as stack:
        sides, sizes = {}, {}
        for millions in MILLIONS:
            sides[millions] = stack.enter_context(Side(sys.executable, __file__, millions))
            sizes[millions] = sides[millions].ask("bytes")
        rates, ranges = alternate({f"{n} million rows": partial(side.ask, "rate") for n, side in sides.items()}, runs)
    show("The sparse step, uniform, 1 thread: million ids a second", rates, ranges, 1)
    for millions, (now, peak) in sizes.items():
        print(f"  {millions} million rows: {now:.1f} bytes a row, and {peak:.1f} at the peak")
    yield Figure("Bytes a row, the most at 10, 30 and 100 million", max(n for n, _ in sizes.values()), 110, "", True)
    yield Figure("The peak while growing, against that", max(p / n for n, p in sizes.values()), 1.25, "x", True)
    ratio = rates["100 million rows"] / rates["10 million rows"]
    yield Figure("Sparse step at 100 million rows, against 10", 100 * ratio, 70, "%")


if __name__ == "__main__":
    answer(lambda: set_up(int(sys.argv[1])))
