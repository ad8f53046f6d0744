"""The gradients of rows that are one weight each, as a linear model's. The bits are those of `gradient_sums`.

A table's sums are then so few that they stay in the nearest cache. So each occurrence is added where its id's sum lies,
a slice at a time, and the occurrences needn't be grouped by id. That takes a quarter of the time.
"""

from typing import NamedTuple

from sparseloom.arrays import Floats, Indices, Ints
from sparseloom.kernels.embedding.pool import BagIndex, first_occurrence
from sparseloom.kernels.jit import Native, f32, i64, inline, u64
from sparseloom.kernels.simd import add_row, clear_row, copy_row
from sparseloom.kernels.work_queue import parallel_kernel


class Arguments(NamedTuple):
    bags: BagIndex
    weights: Floats  # [occurrences], or empty for all ones.
    id_offsets: Ints
    slice_offsets: Ints  # [slices + 1]: slice s has the examples from slice_offsets[s] to slice_offsets[s + 1].
    vectors: Floats  # As in `BagGradients`.
    vector_offsets: Indices  # [fields, examples]
    l2_factors: Floats  # [tables]
    rows: Floats  # The ids' flat array. Empty if no table has an l2 factor.
    sums: Floats  # The ids' flat array, written.
    scratch: Floats  # [threads, `scratch_rows`, the most ids of a table or more]


def scratch_rows(num_slices: int) -> int:
    """Return how many arrays a thread needs: one of counts, and a stack of the sums of unfinished subtrees."""
    return 1 + num_slices.bit_length()


@inline
def _add_slice(args: Arguments, t: int, first: int, last: int, num_ids: int, sums: Native, counts: Native) -> None:
    """Write the sum of each id's terms among table t's occurrences from `first` to `last`."""
    bags = args.bags
    field_mask = (1 << bags.field_bits) - 1
    clear_row(sums, 0, num_ids)
    clear_row(counts, 0, num_ids)
    for occurrence in range(u64(first), u64(last)):
        position = bags.bag_positions[occurrence]
        term = args.vectors[args.vector_offsets[u64(position & field_mask), u64(position >> bags.field_bits)]]
        if len(args.weights):
            term *= args.weights[occurrence]
        index = bags.inverse_indices[occurrence]
        sums[index] += term
        counts[index] += f32(1)

    l2_factor = args.l2_factors[t]
    if l2_factor != 0:
        rows = args.rows[bags.value_offsets[t] :]
        for index in range(u64(num_ids)):
            sums[index] += l2_factor * counts[index] * rows[index]


@parallel_kernel
def write_sums(t: int, thread_id: int, args: Arguments) -> None:
    """Write the gradients of table t's ids: in input order within a slice, and then in the tree over the slices."""
    num_ids = args.id_offsets[t + 1] - args.id_offsets[t]
    counts = args.scratch[thread_id, 0]
    stack = args.scratch[thread_id, 1:]
    num_slices = len(args.slice_offsets) - 1
    depth = 0
    first = args.bags.occurrence_offsets[t]
    for slices_done in range(1, num_slices + 1):
        last = first_occurrence(args.bags, t, args.slice_offsets[slices_done])
        _add_slice(args, t, first, last, num_ids, stack[depth], counts)
        first = last

        # The 4th slice completes a pair and a subtree of four. The last completes them all.
        subtree_size = 2
        while depth > 0 and (slices_done % subtree_size == 0 or slices_done == num_slices):
            add_row(stack[depth - 1], 0, stack[depth], 0, num_ids)
            depth -= 1
            subtree_size *= 2
        depth += 1
    copy_row(args.sums, i64(args.bags.value_offsets[t]), stack[0], 0, num_ids)
