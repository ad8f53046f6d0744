"""Each fused network's share of one core's peak, and where the rest of its time goes. No rows are read or updated.

python benchmarks/networks.py [MODEL]...

The *plain* rate counts the multiplications of the model as it is written, and the *real* one those that are done once
first layers take each distinct id only once. Both count a multiply-add as two operations, forwards and twice backwards.
"""

import ctypes
import os
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import logs
import numba
import numpy as np
import pyarrow as pa
import workloads
from harness import seconds
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from workloads import BATCH, FIELDS

import sparseloom as sl
from sparseloom.config.resolved import ModelConfig
from sparseloom.data.loader import encode_all
from sparseloom.data.source import Source
from sparseloom.inference.model import scorer_of
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.dense.field_io import MOST_DISTINCT
from sparseloom.kernels.dense.operation import Operation
from sparseloom.kernels.dense.program import Program
from sparseloom.kernels.jit import target
from sparseloom.kernels.simd import int64s_at, splat
from sparseloom.kernels.work_queue import call
from sparseloom.runtime.fused.models import NETWORKS
from sparseloom.runtime.fused.runtime import FusedRuntime
from sparseloom.runtime.inputs import Inputs, slice_sizes

RUNS = 15
FIRST_LAYERS = ("deep.0.weight", "crosses.0.0.weight", "bottom.0.weight")
LANES = 16 if target().has("avx512f") else 8
PEAK_REGISTERS = 12  # So that no sum waits for its last term.
PEAK_TURNS = 2_000_000


@intrinsic
def _multiply_adds(_, factor):
    def generate(context, builder, signature, values):
        factors = splat(builder, values[0], LANES)
        function_type = ir.FunctionType(factors.type, [factors.type] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.fmuladd.v{LANES}f32")
        starts = [ir.Constant(factors.type, [float(n + k) for k in range(LANES)]) for n in range(PEAK_REGISTERS)]
        registers = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, cgutils.intp_t(PEAK_TURNS)):
            for sums in registers:
                builder.store(builder.call(function, [factors, factors, builder.load(sums)]), sums)
        total = reduce(builder.fadd, map(builder.load, registers))
        return reduce(builder.fadd, (builder.extract_element(total, cgutils.int32_t(k)) for k in range(LANES)))

    return numba.float32(numba.float32), generate


def peak_rate():
    """Operations a second, of nothing but multiply-adds in registers."""
    loop = numba.njit(lambda factor: _multiply_adds(factor))
    loop(0.5)
    return 2 * LANES * PEAK_REGISTERS * PEAK_TURNS / statistics.median(seconds(loop, 0.5) for _ in range(RUNS))


@Operation
def add_time(total: int, is_end: int, clock_gettime: int, clock: int) -> None:
    """Add the time in nanoseconds to the first of three int64s, or at a start take it away."""
    call(clock_gettime, clock, total + 8, 0)
    words = int64s_at(total)
    words[0] += (1 if is_end else -1) * (words[1] * 1_000_000_000 + words[2])


def timed_runtime(config):
    """Return a runtime whose programs time each operation, and where they add up each kind's nanoseconds."""
    totals = {}
    add = Program.add
    clock_gettime = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value

    def add_timed(program, operation, *arguments):
        total = memory.address(totals.setdefault(operation.name, np.zeros(3, np.int64)))
        add(program, add_time, total, 0, clock_gettime, time.CLOCK_MONOTONIC)
        add(program, operation, *arguments)
        add(program, add_time, total, 1, clock_gettime, time.CLOCK_MONOTONIC)

    with patch.object(Program, "add", add_timed):
        return FusedRuntime(config), totals


def multiply_adds(config, weights, block_ids):
    """Return those of one example's forward pass: in the plain model, and as they are done."""
    names = list(config.inputs.shapes)
    plain = sum(weight.size for weight in weights.values() if weight.ndim == 2)
    if config.name == "dlrm":
        dim = len(weights["bottom.2.weight"])
        plain += dim * (weights["top.0.weight"].shape[1] - dim)  # The dot products.
    if config.name == "dlrm" and config.numeric_columns:
        fields = [names.index(name) for name in config.numeric_columns]
    else:
        fields = range(len(config.inputs.columns))

    shares = block_ids.num_distinct[:, fields] / config.slice_size
    share = np.where((shares < 0) | (shares > MOST_DISTINCT), 1, shares).mean()
    return plain, plain - (1 - share) * sum(weights[name].size for name in FIRST_LAYERS if name in weights)


def measure(config, examples, peak):
    runtime, totals = timed_runtime(config)
    sizes = slice_sizes(BATCH, config.slice_size)
    slices = Inputs(config.inputs).slices(examples, sizes, np.full(BATCH, 1 / BATCH, np.float32), int)
    slices = slices._replace(model_plan=runtime.plan(slices))
    rows = np.random.default_rng(0).normal(0, 0.1, slices.lookup.unique_ids.size).astype(np.float32)
    weights = runtime.weights()
    gradients = [np.empty_like(weight) for weight in weights.values()]

    def step():
        runtime.load(list(weights.values()), [], training=True)
        runtime.gradients(rows, slices, gradients)

    step()
    for total in totals.values():
        total[0] = 0
    times = [seconds(step) for _ in range(RUNS)]
    shares = Counter({name: total[0] / 1e9 / sum(times) for name, total in totals.items()})
    shares["fields, loss, packing and summing"] = 1 - shares.total()

    secs = statistics.median(times)
    plain, real = (6 * BATCH * count / secs for count in multiply_adds(config, weights, slices.model_plan.ids))
    print(f"  {config.name:10}{1e3 * secs:6.1f} ms a batch.", end=" ")
    print(f"GFLOP/s: plain {plain / 1e9:.0f} ({plain / peak:.0%}), real {real / 1e9:.0f} ({real / peak:.0%})")
    print(" " * 13, ", ".join(f"{name} {share:.0%}" for name, share in shares.most_common() if share >= 0.02))


def data_sets():
    for name in ("skewed", "uniform"):
        ids = workloads.make(name, 1)[0].reshape(-1, FIELDS)
        columns = {f"f{f}": ids[:, f] for f in range(FIELDS)}
        yield f"{name} ids", pa.table({"label": logs.clicks_of(ids), **columns}), {"categorical": list(columns)}
    if "SPARSELOOM_DATA" in os.environ:
        yield "Criteo's rows", Path(os.environ["SPARSELOOM_DATA"], "criteo/train.tsv"), {}


def main(models):
    peak = peak_rate()
    print(f"One core's peak: {peak / 1e9:.0f} GFLOP/s")
    for title, data, options in data_sets():
        print(f"\n{title}")
        for model in models:
            trained = sl.train(data, model=model, max_steps=1, epochs=1, quiet=True, publish_anyway=True, **options)
            scorer = scorer_of(trained)
            config = replace(ModelConfig.of(scorer.job, scorer.schema), slice_size=512)
            examples = next(iter(encode_all(Source(data), scorer.schema))).part(0, BATCH)
            with parallel.limit(1):
                measure(config, examples, peak)


if __name__ == "__main__":
    main(sys.argv[1:] or NETWORKS)
