"""The sparse step with nothing left but PyTorch's calls and the cache lines that it must touch.

Forwards, it reads each distinct id's slot and row and writes the output. Backwards, it reads the gradient, and the
optimizer writes each of those rows. The distinct ids, their slots and their rows are known beforehand, and nothing is
hashed, pooled, summed or checked. Its rate is what faster arithmetic and leaner Python could at best approach.
"""

import numpy as np
import torch

from sparseloom.kernels import memory, parallel
from sparseloom.kernels.jit import u64
from sparseloom.kernels.memory import FLOATS_PER_LINE, PREFETCH_FLOATS, STREAMING_FLOATS
from sparseloom.kernels.simd import LANES, broadcast, load, prefetch, prefetch_far, save, stream, sum_lanes
from sparseloom.kernels.table import hash_index
from sparseloom.kernels.work_queue import parallel_kernel

PIECES = 16


@parallel_kernel
def touch(task, thread_id, values, starts, size, write, results):
    """A word in each cache line of the `size` words from each start."""
    first, last, seen = len(starts) * task // PIECES, len(starts) * (task + 1) // PIECES, np.uint32(0)
    for top in hash_index.bursts(first, last):
        coming, due = hash_index.burst(top, first, last)
        for i in coming:
            for k in range(0, size, FLOATS_PER_LINE):
                prefetch_far(values, starts[u64(i)] + k)
        for i in due:
            for k in range(0, size, FLOATS_PER_LINE):
                seen ^= values[u64(starts[u64(i)] + k)]
                if write:
                    values[u64(starts[u64(i)] + k)] = i
    results[task] = seen


@parallel_kernel
def sweep(task, thread_id, values, write, results):
    sums = broadcast(0)
    for at in range(len(values) * task // PIECES, len(values) * (task + 1) // PIECES, LANES):
        if not write:
            prefetch(values, at + PREFETCH_FLOATS)
            sums = sums + load(values, at, LANES)
        elif len(values) >= STREAMING_FLOATS:
            stream(values, at, sums)
        else:
            save(values, at, LANES, sums)
    results[task] = sum_lanes(sums)


def run(kernel, *arguments):
    parallel.parallel_for(kernel, torch.get_num_threads(), PIECES, *arguments, np.empty(PIECES))


def side(batches, gradient):
    """The tables are laid out as the store's: rows in the order of their arrival, and slots at random."""
    ids, dim = batches.numpy().reshape(len(batches), -1), gradient.shape[-1]
    _, arrivals, numbers = np.unique(ids, return_index=True, return_inverse=True)
    numbers, stride = (
        arrivals.argsort().argsort()[numbers].reshape(ids.shape),
        hash_index.stride_for(4 * dim + 4, False) // 4,
    )
    rows, slots = (memory.empty(len(arrivals) * words, np.uint32) for words in (stride, 2))
    rows[:] = slots[:] = 1
    homes = np.random.default_rng(0).integers(len(slots), size=len(arrivals))
    distinct = [each[np.sort(np.unique(each, return_index=True)[1])] for each in numbers]
    anchor, pending = torch.zeros(0, requires_grad=True), []

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, anchor, own_slots, own_rows):
            output, ctx.rows = memory.empty(gradient.numel(), np.float32), own_rows
            run(touch, slots, own_slots, 1, False)
            run(touch, rows, own_rows, stride, False)
            run(sweep, output, True)
            return torch.from_numpy(output.reshape(gradient.shape))

        @staticmethod
        def backward(ctx, given):
            run(sweep, given.numpy().reshape(-1), False)
            pending.append(ctx.rows)
            return None, None, None

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            run(touch, rows, pending.pop(), stride, True)

    def step(batch):
        Layer.apply(anchor, *batch).backward(gradient)
        optimizer.step()

    optimizer = Optimizer([anchor], {})
    return [(homes[each], stride * each) for each in distinct], step, None
