"""The sparse step (look up, backward, update) beside FBGEMM's. The method is in docs/performance.md.

python benchmarks/sparse_step.py --peers .venv-peers/bin/python
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import workloads
from workloads import BATCH, DIM, FIELDS, LR, STEPS

SLICE = 512


def tables():
    import sparseloom as sl

    store = sl.Store(seed=0)
    return store, [store.table(f"f{f}", DIM, sl.optim.Adagrad(LR, eps=1e-8, rowwise=True)) for f in range(FIELDS)]


def sparseloom(ids, gradient):
    """Through EmbeddingFields and TableOptimizer, as a user's own loop runs it."""
    import sparseloom as sl

    layer = sl.nn.EmbeddingFields(tables()[1])
    optimizer = sl.nn.TableOptimizer(layer)
    batches = torch.from_numpy(ids)

    def step(t):
        optimizer.zero_grad()
        layer(batches[t]).backward(gradient)
        optimizer.step()

    return step, lambda t: layer(batches[t]).detach()


def sliced(ids, gradient):
    """In slices of 512 rows with their gradients added in a tree, as `sparseloom train` runs it."""
    import sparseloom as sl
    from sparseloom.kernels import threads
    from sparseloom.store.keys import Update
    from sparseloom.store.lookup import Layout, Lookup

    store, fields = tables()
    layout = Layout([(table.name, DIM) for table in fields])
    gradients = gradient.numpy().reshape(BATCH // SLICE, SLICE, -1)

    def step(t):
        lookup = Lookup(layout, ids[t].view(np.uint64).reshape(-1))
        [values] = store._backend.pull([lookup.keys], True)
        threads.each(lambda first: lookup.pool(values, (first, first + SLICE)).shape, range(0, BATCH, SLICE))
        store._backend.push([Update(lookup.keys, lookup.sum_slices(gradients))])

    return step, lambda t: sl.nn.EmbeddingFields(fields)(torch.from_numpy(ids[t])).detach()


def fbgemm(ids, gradient, index_type):
    """One table shared by all fields, which is its fastest layout, with no bounds checks."""
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    layer = SplitTableBatchedEmbeddingBagsCodegen(
        [(int(ids.max()) + 1, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        feature_table_map=[0] * FIELDS,
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LR,
        eps=1e-8,
        stochastic_rounding=False,
        bounds_check_mode=BoundsCheckMode.NONE,
        embedding_table_index_type=index_type,
        embedding_table_offset_type=index_type,
    )
    batches = torch.from_numpy(ids).transpose(1, 2).reshape(len(ids), -1).to(index_type).contiguous()
    offsets = torch.arange(BATCH * FIELDS + 1, dtype=index_type)
    flat = gradient.reshape(BATCH, -1)
    return lambda t: layer(batches[t], offsets).backward(flat), lambda t: layer(batches[t], offsets).detach()


SIDES = {
    "Sparseloom": sparseloom,
    "Sparseloom, slices of 512": sliced,
    "FBGEMM, int64": lambda ids, gradient: fbgemm(ids, gradient, torch.int64),
    "FBGEMM, int32": lambda ids, gradient: fbgemm(ids, gradient, torch.int32),
}


def measure(side, ids_file):
    ids = np.load(ids_file)
    gradient = torch.randn(BATCH, FIELDS, DIM, generator=torch.Generator().manual_seed(0))
    SIDES[side](ids[:1] % 1000, gradient)[0](0)  # Loads the kernels, on a table that is thrown away.
    step, read = SIDES[side](ids, gradient)

    def loss():
        """The loss whose gradient the steps are given, on the first batch."""
        return float((read(0).reshape(gradient.shape).double() * gradient).sum())

    before, rates = loss(), []
    for _ in range(2):
        start = time.perf_counter()
        for t in range(STEPS):
            step(t)
        rates.append(ids.size / (time.perf_counter() - start) / 1e6)
    print(json.dumps({"first": rates[0], "second": rates[1], "fall": before - loss()}))


def run(side, folder, peers, threads):
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    python, ids_file = sys.executable, folder / "ids.npy"
    if side.startswith("FBGEMM"):
        python, ids_file = peers, folder / "renumbered.npy"
        environment |= {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    result = subprocess.run(
        [python, __file__, "--side", side, ids_file], env=environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{side} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def compare(workload, options):
    runs = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, ids in zip(("ids.npy", "renumbered.npy"), workloads.make(workload), strict=True):
            np.save(folder / file, ids)
        for _ in range(options.runs):
            for side in SIDES:
                runs[side].append(run(side, folder, options.peers, options.threads))
    falls = [result["fall"] for results in runs.values() for result in results]
    if not 0 < max(falls) < 1.001 * min(falls):
        sys.exit(f"The sides didn't do the same work. Their losses fell by {falls}.")
    medians = {side: statistics.median(result["second"] for result in runs[side]) for side in SIDES}
    best = max(rate for side, rate in medians.items() if side.startswith("FBGEMM"))
    print(f"\n{workload}, {options.threads} thread(s), million ids a second, median of {options.runs}")
    print(f"{'':28}{'first pass':>12}{'second pass':>13}{'range':>14}{'x best FBGEMM':>15}")
    for side, results in runs.items():
        first, seconds = statistics.median(r["first"] for r in results), [r["second"] for r in results]
        spread = f"{min(seconds):.1f}-{max(seconds):.1f}"
        print(f"{side:28}{first:12.1f}{medians[side]:13.1f}{spread:>14}{medians[side] / best:15.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python that has FBGEMM")
    parser.add_argument("--workloads", nargs="+", default=["skewed", "uniform"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        measure(*arguments.side)
    else:
        for each in arguments.workloads:
            compare(each, arguments)
