"""Gradients for one table's bags of many ids, without weights. Only those of the ids that repeat need adding up.

An id that occurs once has its bag's gradient, so it needs no copy of its own. `values` holds a vector for each bag and
then one for each id that repeats, and `places` says which of them is each id's. The entries are those of `dedupe`.
"""

from sparseloom.arrays import Floats, Indices
from sparseloom.kernels.embedding.pool import BagIndex, prefetch_values
from sparseloom.kernels.jit import i64, kernel, u32, u64
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import LANES, absolute, add_row, broadcast, clear_row, load, save, stack_words, sum_lanes
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

_RUN, _AT_ONCE, _AHEAD = 64, 1024, 8


@kernel
def place(counts: Indices, bags: int, places: Indices) -> int:
    """Give each id that repeats its place, and each other the next one's for now. Returns the number of places."""
    used = bags
    for i in range(len(counts)):
        places[i] = used
        used += counts[i] > 1
    return used


@parallel_kernel
def sum_gradients(
    lane: int,
    seat: int,
    lanes: int,
    width: StaticDim,
    grid: BagIndex,
    counts: Indices,
    pooled: Floats,
    places: Indices,
    values: Floats,
    sizes: Floats,
) -> None:
    """The ids are dealt to the `lanes`, a power of two, in runs, since the first ones tend to be the commonest.

    `places` has a cache line to spare for each lane. `sizes[lane]` gets the total size of a share of `pooled`.
    """
    dim, fields, entries = known_dim(width, grid.dims[0]), len(grid.by_table), len(grid.numbers)
    end, own_sizes = pooled.size * (lane + 1) // lanes, broadcast(0)
    for k in range(pooled.size * lane // lanes, end, LANES):
        term = load(pooled, k, end - k)
        save(values, k, end - k, term + 0)  # As in any sum, -0 becomes 0.
        own_sizes = own_sizes + absolute(term)
    sizes[lane] = sum_lanes(own_sizes)
    for run in range(lane * _RUN, len(counts), lanes * _RUN):
        repeated = 0
        for i in range(run, min(run + _RUN, len(counts))):
            repeated += counts[u64(i)] > 1
        clear_row(values, dim * i64(places[run]), dim * repeated)
    targets, bags, spare = stack_words(_AT_ONCE), stack_words(_AT_ONCE), u64(len(counts) + lane * FLOATS_PER_LINE)
    for top in range(0, entries, _AT_ONCE):
        count = 0
        for e in range(top, min(top + _AT_ONCE, entries)):  # Whether an id repeats is too random to branch on.
            number, spot = grid.numbers[u64(e)], i64(grid.spots[u64(e)])
            own, once = number // u32(_RUN) & (lanes - 1) == lane, counts[number] == 1
            bag = (spot >> grid.shift) * fields + (spot & ((1 << grid.shift) - 1))
            targets[count], bags[count] = places[u64(number) if own else spare], bag
            places[u64(number) if own & once else spare] = bag
            count += own & ~once
        for n in range(count):
            prefetch_values(values, dim * i64(targets[min(n + _AHEAD, count - 1)]), dim)
            add_row(values, dim * i64(targets[n]), pooled, dim * i64(bags[n]), dim)
