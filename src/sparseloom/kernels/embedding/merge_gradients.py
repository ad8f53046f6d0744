"""Adding up the gradients of several sets of keys, such as those that workers send.

Run r is one set's ids for one table: entries `offsets[r]` to `offsets[r + 1]`. Table t has the runs
`runs[run_bounds[t] : run_bounds[t + 1]]`, and `numbers` has their entries' distinct ids in that order, from
`regions[t]` on.
"""

from sparseloom.arrays import Floats, Indices, Ints
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.simd import add_row, copy_row
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel


@kernel
def add_counts(
    counts: Indices, numbers: Indices, offsets: Indices, runs: Ints, run_bounds: Ints, bounds: Ints, totals: Indices
) -> None:
    """`totals` starts as zeros."""
    at = u64(0)
    for t in range(len(bounds) - 1):
        for r in runs[run_bounds[t] : run_bounds[t + 1]]:
            for count in counts[offsets[r] : offsets[r + 1]]:
                totals[u64(bounds[t] + numbers[at])] += count
                at += u64(1)


@parallel_kernel
def tree_sum(
    t: int,
    seat: int,
    width: StaticDim,
    terms: Floats,
    numbers: Indices,
    regions: Ints,
    offsets: Indices,
    run_starts: Ints,
    run_leaves: Ints,
    runs: Ints,
    run_bounds: Ints,
    bounds: Ints,
    dims: Ints,
    starts: Ints,
    tops: Ints,
    stacks: Ints,
    sums: Floats,
) -> None:
    """Add up each id's terms in the binary tree over leaf numbers, skipping the leaves that lack the id.

    A table's runs ascend by leaf, and run r's rows start at `terms[run_starts[r]]`. Each id keeps a stack of unfinished
    subtrees, linked from `tops` through `stacks`, which has three words an entry: the entry below, its leaf and its
    place in `terms`. `terms` is overwritten.
    """
    dim, e, own = known_dim(width, dims[t]), regions[t], tops[bounds[t] : bounds[t + 1]]
    for number in range(len(own)):
        own[number] = -1
    for r in runs[run_bounds[t] : run_bounds[t + 1]]:
        leaf = run_leaves[r]
        for i in range(i64(offsets[r + 1]) - i64(offsets[r])):
            top = _collapse(terms, stacks, own[numbers[e]], leaf, dim)
            stacks[3 * e], stacks[3 * e + 1], stacks[3 * e + 2] = top, leaf, run_starts[r] + dim * i
            own[numbers[e]] = 3 * e
            e += 1
    for number in range(len(own)):
        root = _collapse(terms, stacks, own[number], 1 << 62, dim)
        copy_row(sums, starts[t] + dim * number, terms, stacks[root + 2], dim)


@inline
def _collapse(terms: Floats, stacks: Ints, top: int, leaf: int, dim: int) -> int:
    """Join the subtrees on a stack that are closer kin to each other than to `leaf`, and return the new top."""
    while top >= 0 and stacks[u64(top)] >= 0:
        below, own = stacks[u64(top)], stacks[u64(top + 1)]
        if own ^ stacks[u64(below + 1)] > own ^ leaf:
            break
        add_row(terms, stacks[u64(below + 2)], terms, stacks[u64(top + 2)], dim)
        top = below
    return top
