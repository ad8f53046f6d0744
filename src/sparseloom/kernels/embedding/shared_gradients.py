"""Gradients for one table's bags of many ids, without weights. Only those of the ids that repeat need adding up.

An id that occurs once has its bag's gradient, so it needs no copy of its own.

    counts            [distinct ids]                 each id's occurrences
    vectors           [bags + ids that repeat, dim]  flat: each bag's gradient, and then each such id's sum
    gradient_indices  [distinct ids + spare]         which vector is each id's; a cache line is spare for each task
"""

from sparseloom.arrays import Floats, Indices
from sparseloom.kernels.embedding.pool import BagIndex, prefetch_values
from sparseloom.kernels.jit import Native, i64, inline, kernel, u32, u64
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import LANES, absolute, add_row, broadcast, clear_row, load, save, stack_words, sum_lanes
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

_IDS_PER_RUN = 64
_OCCURRENCES_AT_ONCE = 1024
_AHEAD = 8


@kernel
def assign_vectors(counts: Indices, num_bags: int, gradient_indices: Indices) -> int:
    """Give each id that repeats its vector, and each other the next such id's for now. Return the number of vectors."""
    num_vectors = num_bags
    for i in range(len(counts)):
        gradient_indices[i] = num_vectors
        num_vectors += counts[i] > 1
    return num_vectors


@inline
def _copy_bag_gradients(grad_pooled: Floats, start: int, stop: int, vectors: Floats) -> Native:
    """Copy a range of floats, and return the sum of their sizes."""
    abs_sum = broadcast(0)
    for k in range(start, stop, LANES):
        term = load(grad_pooled, k, stop - k)
        save(vectors, k, stop - k, term + 0)  # As in any sum, -0 becomes 0.
        abs_sum = abs_sum + absolute(term)
    return sum_lanes(abs_sum)


@inline
def _clear_sums(
    task: int, num_tasks: int, counts: Indices, gradient_indices: Indices, dim: int, vectors: Floats
) -> None:
    """Zero the vectors of a task's ids that repeat."""
    for start in range(task * _IDS_PER_RUN, len(counts), num_tasks * _IDS_PER_RUN):
        num_repeated = 0
        for i in range(start, min(start + _IDS_PER_RUN, len(counts))):
            num_repeated += counts[u64(i)] > 1
        clear_row(vectors, dim * i64(gradient_indices[start]), dim * num_repeated)


@parallel_kernel
def sum_gradients(
    task: int,
    thread_id: int,
    static_dim: StaticDim,
    bags: BagIndex,
    counts: Indices,
    grad_pooled: Floats,
    gradient_indices: Indices,
    vectors: Floats,
    abs_sums: Floats,
) -> None:
    """Fill `vectors` from `grad_pooled` [examples, fields * dim], and point each id that occurs once at its bag's.

    The ids are dealt to the tasks, a power of two, in runs, since the first ones tend to be the commonest. `abs_sums`
    [tasks] gets the sum of the sizes of each task's share of `grad_pooled`.
    """
    num_tasks = len(abs_sums)
    dim = known_dim(static_dim, bags.dims[0])
    num_fields = len(bags.fields_by_table)
    num_occurrences = len(bags.inverse_indices)

    share_start = grad_pooled.size * task // num_tasks
    share_stop = grad_pooled.size * (task + 1) // num_tasks
    abs_sums[task] = _copy_bag_gradients(grad_pooled, share_start, share_stop, vectors)
    _clear_sums(task, num_tasks, counts, gradient_indices, dim, vectors)

    # Whether an id repeats is too random to branch on. So the additions are listed first, and the reads and writes
    # that aren't wanted go to a spare word.
    targets = stack_words(_OCCURRENCES_AT_ONCE)
    sources = stack_words(_OCCURRENCES_AT_ONCE)
    spare = u64(len(counts) + task * FLOATS_PER_LINE)
    for start in range(0, num_occurrences, _OCCURRENCES_AT_ONCE):
        num_listed = 0
        for occurrence in range(start, min(start + _OCCURRENCES_AT_ONCE, num_occurrences)):
            index = bags.inverse_indices[u64(occurrence)]
            position = i64(bags.bag_positions[u64(occurrence)])
            bag = (position >> bags.field_bits) * num_fields + (position & ((1 << bags.field_bits) - 1))
            in_task = (index // u32(_IDS_PER_RUN)) & (num_tasks - 1) == task
            occurs_once = counts[index] == 1

            targets[num_listed] = gradient_indices[u64(index) if in_task else spare]
            sources[num_listed] = bag
            gradient_indices[u64(index) if in_task & occurs_once else spare] = bag
            num_listed += in_task & ~occurs_once

        for n in range(num_listed):
            prefetch_values(vectors, dim * i64(targets[min(n + _AHEAD, num_listed - 1)]), dim)
            add_row(vectors, dim * i64(targets[n]), grad_pooled, dim * i64(sources[n]), dim)
