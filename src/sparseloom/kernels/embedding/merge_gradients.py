"""Adding up the gradients of several parts, such as those that workers send.

A run is one part's ids for one table. All the parts' ids, one after another, are deduplicated as a batch of a single
example with a field for each run. So in that batch's `pool.BagIndex`, `fields_by_table` lists each table's runs.

    run_offsets  [runs + 1]    run r has the ids from `run_offsets[r]` to `run_offsets[r + 1]`
    id_offsets   [tables + 1]  of the distinct ids of all the parts together
"""

from typing import NamedTuple

from sparseloom.arrays import Floats, Indices, Ints
from sparseloom.kernels.embedding.pool import BagIndex
from sparseloom.kernels.jit import i64, inline, kernel, u64
from sparseloom.kernels.simd import add_row, copy_row
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

# The words of a node, which is a subtree on an id's stack.
_BELOW = 0  # The node below it, or `_NO_NODE`.
_LEAF = 1  # Its first leaf.
_SUM_AT = 2  # Where its sum is in `terms`.
NODE_WORDS = 3

_NO_NODE = -1
_BEYOND_ALL_LEAVES = 1 << 62


@kernel
def add_counts(runs: BagIndex, run_offsets: Indices, counts: Indices, id_offsets: Ints, totals: Indices) -> None:
    """Add `counts` [the parts' ids] into `totals` [distinct ids], which starts as zeros."""
    occurrence = u64(0)
    for t in range(len(id_offsets) - 1):
        for run in runs.fields_by_table[runs.field_offsets[t] : runs.field_offsets[t + 1]]:
            for count in counts[run_offsets[run] : run_offsets[run + 1]]:
                totals[u64(id_offsets[t] + runs.inverse_indices[occurrence])] += count
                occurrence += u64(1)


class TreeSumArguments(NamedTuple):
    run_offsets: Indices
    run_leaves: Ints  # [runs]: the leaf number of each one's part. A table's runs ascend by leaf.
    term_offsets: Ints  # [runs]: where each one's gradients start in `terms`.
    terms: Floats  # The parts' flat arrays, one after another. It is overwritten.
    id_offsets: Ints
    static_dim: StaticDim
    stack_tops: Ints  # [distinct ids]: scratch.
    nodes: Ints  # [the parts' ids * NODE_WORDS]: scratch.
    sums: Floats  # The flat array of the distinct ids, written.


@inline
def _collapse(terms: Floats, nodes: Ints, top: int, next_leaf: int, dim: int) -> int:
    """Join the subtrees on a stack that are closer kin to each other than to `next_leaf`, and return the new top."""
    while top >= 0 and nodes[u64(top + _BELOW)] >= 0:
        below = nodes[u64(top + _BELOW)]
        leaf = nodes[u64(top + _LEAF)]
        if leaf ^ nodes[u64(below + _LEAF)] > leaf ^ next_leaf:
            break
        add_row(terms, nodes[u64(below + _SUM_AT)], terms, nodes[u64(top + _SUM_AT)], dim)
        top = below
    return top


@parallel_kernel
def tree_sum(t: int, thread_id: int, runs: BagIndex, args: TreeSumArguments) -> None:
    """Add up the terms of each of table t's ids in the binary tree over leaf numbers, skipping leaves that lack the id.

    Each id keeps a stack of its unfinished subtrees.
    """
    dim = known_dim(args.static_dim, runs.dims[t])
    nodes = args.nodes
    stack_tops = args.stack_tops[args.id_offsets[t] : args.id_offsets[t + 1]]
    for index in range(len(stack_tops)):
        stack_tops[index] = _NO_NODE

    occurrence = runs.occurrence_offsets[t]
    for run in runs.fields_by_table[runs.field_offsets[t] : runs.field_offsets[t + 1]]:
        leaf = args.run_leaves[run]
        for i in range(i64(args.run_offsets[run + 1]) - i64(args.run_offsets[run])):
            inverse_index = runs.inverse_indices[occurrence]
            node = NODE_WORDS * occurrence
            nodes[node + _BELOW] = _collapse(args.terms, nodes, stack_tops[inverse_index], leaf, dim)
            nodes[node + _LEAF] = leaf
            nodes[node + _SUM_AT] = args.term_offsets[run] + dim * i
            stack_tops[inverse_index] = node
            occurrence += 1

    for index in range(len(stack_tops)):
        root = _collapse(args.terms, nodes, stack_tops[index], _BEYOND_ALL_LEAVES, dim)
        copy_row(args.sums, runs.value_offsets[t] + dim * index, args.terms, nodes[root + _SUM_AT], dim)
