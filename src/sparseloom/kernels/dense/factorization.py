"""`lr` and `fm` without a framework: the forward pass, the loss and its gradient in one kernel.

Each field's vector is a linear weight and then `dim - 1` factors, so logistic regression is the case of dim 1. With two
fields of dim 3:

    vectors   [w1, a1, b1]   [w2, a2, b2]
    output    bias + (w1 + w2) + (a1 * a2 + b1 * b2)
    gradient  slope * [1, a1 + a2, b1 + b2] - slope * [0, a1, b1]      by the first, where slope = d loss / d output

That is the formula of `models.fm`. The gradient's first term is the same for all of an example's fields, and is all
that is written for the *pairwise* tables of `gradient_sums.BagGradients`, whose rows are read without being pooled.
Only a table that some field reads in bags is pooled, and gets a gradient for each bag.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.kernels.dense.loss import Target, loss_and_gradient, sigmoid
from sparseloom.kernels.embedding.pool import BagIndex, add_weighted_row, first_occurrence, pooled_offset
from sparseloom.kernels.jit import Native, f32, i64, inline, u64
from sparseloom.kernels.simd import LANES, absolute, broadcast, clear_row, floats_at, load, prefetch, save, sum_lanes
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import parallel_kernel

# The columns of `Results.stats`.
LOSS = 0
SUM_ABS_OUTPUT = 1
GRAD_BIAS = 2
SUM_ABS_GRADIENT = 3
NUM_STATS = 4

_FLOATS_PER_BLOCK = 2048  # Of the examples' sums, which with their squares stay in the first cache.
_AHEAD = 16
_FACTOR_MASK: Floats = (np.arange(LANES + 1) > 0).astype(np.float32)


class Model(NamedTuple):
    """All of a model but its rows."""

    bias: float
    target: Target
    static_dim: StaticDim
    pairwise: Array  # [tables] of bool


class Batch(NamedTuple):
    """A batch's bags, with their rows, and its labels."""

    bags: BagIndex  # Its `column_offsets` are those of `Results.pooled`, where a pairwise table's fields take none.
    id_weights: Floats  # [occurrences], or empty if all tables are pairwise.
    rows: Floats  # The distinct ids' flat array.
    slice_offsets: Ints  # [slices + 1]: slice s has the examples from slice_offsets[s] to slice_offsets[s + 1].
    labels: Floats  # [examples]
    loss_weights: Floats  # [examples]. To predict, leave this and the labels empty.
    shifts: Floats  # [examples], or empty: as in `Slices`.


class Results(NamedTuple):
    """What `compute` writes."""

    shared: Floats  # [examples * dim]: the sum of an example's vectors, and then the term that its gradients share.
    pooled: Floats  # [examples * pooled fields * dim]: the pooled fields' vectors, and then their gradients.
    stats: Array  # [slices, NUM_STATS] of float64, in training: each slice's totals.
    outputs: Floats  # [2, examples], in prediction: logits or values, and then predictions.


class Scratch(NamedTuple):
    """Each thread's memory."""

    cursors: Ints  # [threads, tables or more]: each table's next occurrence.
    squares: Floats  # [threads, `block_floats`]: the sums of the squares of a block of examples' vectors.


def block_floats(dim: int) -> int:
    """Return the most floats that the sums of a block of examples have."""
    return max(_FLOATS_PER_BLOCK, dim)


@inline
def _at(array: Floats, index: int) -> int:
    return int(i64(array.ctypes.data) + 4 * index)


@inline
def _add_vector(sums: Native, squares: Native, at: int, vector: Native, dim: int) -> None:
    """Add a vector to `sums[at:]`, and its squares to `squares[at:]`, which a linear model doesn't need."""
    if dim == 1:
        sums[at] += vector[0]
        return
    for k in range(0, dim, LANES):
        values = load(vector, k, dim - k)
        save(sums, at + k, dim - k, load(sums, at + k, dim - k) + values)
        save(squares, at + k, dim - k, load(squares, at + k, dim - k) + values * values)


@inline
def _add_table(batch: Batch, t: int, first: int, examples: range, dim: int, sums: Native, squares: Native) -> int:
    """Add table t's rows to a block's `sums` and `squares`, from its `first` occurrence there. Return the next one."""
    bags = batch.bags
    origin = _at(batch.rows, bags.value_offsets[t])
    end_position = examples.stop << bags.field_bits
    last = bags.occurrence_offsets[t + 1]
    occurrence = first
    while occurrence < last and bags.bag_positions[u64(occurrence)] < end_position:
        if dim >= LANES:
            prefetch(floats_at(origin), dim * i64(bags.inverse_indices[u64(min(occurrence + _AHEAD, last - 1))]))
        row = floats_at(origin + 4 * dim * i64(bags.inverse_indices[u64(occurrence)]))
        example = bags.bag_positions[u64(occurrence)] >> bags.field_bits
        _add_vector(sums, squares, dim * (example - examples.start), row, dim)
        occurrence += 1
    return occurrence


@inline
def _pool_table(batch: Batch, t: int, first: int, examples: range, dim: int, width: int, pooled: Floats) -> int:
    """Add table t's rows to their bags in a block, from its `first` occurrence there. Return the next one."""
    bags = batch.bags
    end_position = examples.stop << bags.field_bits
    occurrence = first
    while occurrence < bags.occurrence_offsets[t + 1] and bags.bag_positions[u64(occurrence)] < end_position:
        at = bags.value_offsets[t] + dim * i64(bags.inverse_indices[u64(occurrence)])
        to = pooled_offset(bags, width, occurrence)
        add_weighted_row(pooled, to, batch.rows, at, dim, batch.id_weights, occurrence)
        occurrence += 1
    return occurrence


@inline
def _add_block(
    model: Model, batch: Batch, results: Results, examples: range, dim: int, width: int, cursors: Ints, squares: Native
) -> None:
    """Write the sums of a block of examples' vectors to `results.shared`, and those of their squares to `squares`."""
    sums = floats_at(_at(results.shared, examples.start * dim))
    clear_row(sums, 0, len(examples) * dim)
    clear_row(squares, 0, len(examples) * dim)
    clear_row(results.pooled, examples.start * width, len(examples) * width)
    for t in range(len(model.pairwise)):
        if model.pairwise[t]:
            cursors[t] = _add_table(batch, t, cursors[t], examples, dim, sums, squares)
        else:
            cursors[t] = _pool_table(batch, t, cursors[t], examples, dim, width, results.pooled)
    for example in examples:
        for at in range(example * width, (example + 1) * width, dim):
            _add_vector(sums, squares, dim * (example - examples.start), floats_at(_at(results.pooled, at)), dim)


@inline
def _forward(sums: Native, squares: Native, at: int, dim: int) -> Native:
    """Return an example's output, less the bias, from its `sums` [dim] and `squares[at:]`."""
    if dim == 1:
        return sums[0]
    terms = broadcast(0)
    for k in range(0, dim, LANES):
        total = load(sums, k, dim - k)
        is_factor = load(_FACTOR_MASK, min(k, 1), LANES)
        pairs = 0.5 * (total * total - load(squares, at + k, dim - k))
        terms = terms + (1 - is_factor) * total + is_factor * pairs
    return sum_lanes(terms)


@inline
def _backward(slope: Native, dim: int, sums: Native, pooled: Native, width: int) -> Native:
    """Turn an example's `sums` [dim] and `pooled` [width] into their gradients, and return the sum of those' sizes."""
    sum_abs = broadcast(0)
    for k in range(0, dim, LANES):
        left = dim - k
        is_factor = load(_FACTOR_MASK, min(k, 1), LANES)
        shared = slope * (is_factor * load(sums, k, left) + (1 - is_factor))
        save(sums, k, left, shared)
        sum_abs = sum_abs + absolute(shared)
        for at in range(k, width, dim):
            gradient = shared - slope * (is_factor * load(pooled, at, left))
            save(pooled, at, left, gradient)
            sum_abs = sum_abs + absolute(gradient)
    return sum_abs


@parallel_kernel
def compute(slice_index: int, thread_id: int, model: Model, batch: Batch, results: Results, scratch: Scratch) -> None:
    """Train on one slice, or predict it, a block of examples at a time."""
    bags = batch.bags
    target = model.target
    dim = known_dim(model.static_dim, bags.dims[0])
    width = bags.column_offsets[len(bags.column_offsets) - 1]
    block_size = max(_FLOATS_PER_BLOCK // dim, 1)
    first = batch.slice_offsets[slice_index]
    last = batch.slice_offsets[slice_index + 1]

    cursors = scratch.cursors[thread_id]
    squares = floats_at(i64(scratch.squares[thread_id].ctypes.data))
    for t in range(len(bags.dims)):
        cursors[t] = first_occurrence(bags, t, first)

    total_loss = sum_abs_output = grad_bias = 0.0
    sum_abs_gradient = broadcast(0)
    for start in range(first, last, block_size):
        examples = range(start, min(start + block_size, last))
        _add_block(model, batch, results, examples, dim, width, cursors, squares)
        for example in examples:
            sums = floats_at(_at(results.shared, example * dim))
            output = f32(model.bias) + _forward(sums, squares, (example - start) * dim, dim)
            if len(batch.shifts):
                output += batch.shifts[example]
            if not len(batch.loss_weights):
                raw = f32(target.offset) + f32(target.scale) * output
                results.outputs[0, example] = raw
                results.outputs[1, example] = sigmoid(np.float64(raw)) if target.binary else raw
                continue

            loss, derivative = loss_and_gradient(target, np.float64(output), np.float64(batch.labels[example]))
            loss_weight = target.weight * batch.loss_weights[example]
            slope = loss_weight * derivative
            pooled = floats_at(_at(results.pooled, example * width))
            sum_abs_gradient = sum_abs_gradient + _backward(f32(slope), dim, sums, pooled, width)
            total_loss += loss_weight * loss
            sum_abs_output += abs(output)
            grad_bias += slope
            if len(batch.shifts):
                batch.shifts[example] = slope

    results.stats[slice_index, LOSS] = total_loss
    results.stats[slice_index, SUM_ABS_OUTPUT] = sum_abs_output
    results.stats[slice_index, GRAD_BIAS] = grad_bias
    results.stats[slice_index, SUM_ABS_GRADIENT] = sum_lanes(sum_abs_gradient)
