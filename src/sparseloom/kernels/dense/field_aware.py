"""`ffm` without a framework: the forward pass, the loss and its gradient in one kernel.

A field's vector is a linear weight, and then `dim` factors for each field. Field i meets field j through the factors
that each keeps for the other. The kernel copies those that a field meets into its *partner*, laid out as its own
vector is. With three fields, where `a2` is the factors that a keeps for field 2:

    vectors   [wa, a0, a1, a2]   [wb, b0, b1, b2]   [wc, c0, c1, c2]
    partners  [ 1,  0, b0, c0]   [ 1, a1,  0, c1]   [ 1, a2, b2,  0]
    output    bias + (wa + wb + wc) + (a1 . b0 + a2 . c0 + b2 . c1)
    gradient  slope * partner      by each vector, where slope = d loss / d output

So after the copy, all the work is on whole cache lines, whatever the dim. `reference` is the same model in NumPy.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.kernels.dense.lines import LINE, line_of, load_line, save_whole, sum_line
from sparseloom.kernels.dense.loss import Target, loss_and_gradient, sigmoid
from sparseloom.kernels.embedding.pool import BagIndex, add_weighted_row, first_occurrence
from sparseloom.kernels.embedding.slice_ids import BLANK, SliceIds
from sparseloom.kernels.jit import Native, f32, i64, inline, u32, u64
from sparseloom.kernels.simd import (
    LANES,
    broadcast,
    clear_row,
    copy_bytes,
    copy_row,
    floats_at,
    int64s_at,
    load,
    sum_lanes,
)
from sparseloom.kernels.work_queue import parallel_kernel

# The columns of `Results.stats`.
LOSS = 0
SUM_ABS_OUTPUT = 1
GRAD_BIAS = 2
MAX_ABS_GRADIENT = 3
NUM_STATS = 4


def reference(vectors: Array) -> tuple[Array, Array]:
    """Return the outputs, less the bias, of some vectors [examples, fields, 1 + fields * dim], and their gradients."""
    num_examples, num_fields, _ = vectors.shape
    factors = vectors[:, :, 1:].reshape(num_examples, num_fields, num_fields, -1)
    outputs = vectors[:, :, 0].sum(axis=1)
    grad_factors = np.zeros_like(factors)
    for i in range(num_fields):
        for j in range(i + 1, num_fields):
            outputs += (factors[:, i, j] * factors[:, j, i]).sum(axis=1)
            grad_factors[:, i, j] = factors[:, j, i]
            grad_factors[:, j, i] = factors[:, i, j]

    gradients = np.ones_like(vectors)
    gradients[:, :, 1:] = grad_factors.reshape(num_examples, num_fields, -1)
    return outputs, gradients


class Model(NamedTuple):
    """All of a model but its rows."""

    bias: float
    target: Target
    num_fields: int
    dim: int  # The factors that a field keeps for one other.
    width: int  # Of a vector.
    stride: int  # The width, in whole lines.


class Batch(NamedTuple):
    """A batch's bags, with their rows, and its labels."""

    ids: SliceIds
    bags: BagIndex
    is_bag: Array  # [fields] of bool
    bag_tables: Ints  # The tables that some field reads in bags.
    id_weights: Floats  # [occurrences], or empty if there are no bags.
    rows: Floats  # The distinct ids' flat array.
    slice_offsets: Ints  # [slices + 1]: slice s has the examples from slice_offsets[s] to slice_offsets[s + 1].
    labels: Floats  # [examples]
    loss_weights: Floats  # [examples]. To predict, leave this and the labels empty.
    shifts: Floats  # [examples], or empty: as in `Slices`.


class Results(NamedTuple):
    """What `compute` writes, and where.

    In each slice, a one-hot field has a gradient for each distinct id, and a field of bags one for each example.
    """

    outputs: Floats  # [2, examples], in prediction: logits or values, and then predictions.
    stats: Array  # [slices, NUM_STATS] of float64, in training: each slice's totals.
    gradients: Floats  # Vectors of `stride` floats. The first is given as zeros.
    gradient_starts: Ints  # [slices, fields], given: where a field's first gradient is.
    vector_offsets: Indices  # [fields, examples], as in `gradient_sums.BagGradients`.


class Scratch(NamedTuple):
    """Each thread's memory."""

    words: Ints  # [threads, 3 * fields or more]
    floats: Floats  # [threads, (2 * fields + 1) * stride]


class _Workspace(NamedTuple):
    """A thread's `Scratch`, in its parts. The last three are addresses."""

    vectors: Native  # [fields]: the address of each of the example's vectors.
    cursors: Native  # [tables]: each table's next occurrence.
    num_seen: Native  # [fields]: how many distinct ids the slice has had so far.
    partners: int  # [fields, stride]
    pooled: int  # [fields, stride]: the vectors of the fields of bags.
    zeros: int  # [stride]: the vector of a blank.


@inline
def _workspace(model: Model, batch: Batch, scratch: Scratch, thread_id: int, first_example: int) -> _Workspace:
    """Return a thread's workspace, ready for a slice. What is constant in the partners is written only here."""
    words = i64(scratch.words[thread_id].ctypes.data)
    floats = i64(scratch.floats[thread_id].ctypes.data)
    matrix_bytes = 4 * model.num_fields * model.stride
    space = _Workspace(
        vectors=int64s_at(words),
        cursors=int64s_at(words + 8 * model.num_fields),
        num_seen=int64s_at(words + 16 * model.num_fields),
        partners=floats,
        pooled=floats + matrix_bytes,
        zeros=floats + 2 * matrix_bytes,
    )
    clear_row(floats_at(space.partners), 0, model.num_fields * model.stride)
    clear_row(floats_at(space.zeros), 0, model.stride)
    for field in range(model.num_fields):
        floats_at(space.partners)[field * model.stride] = 1
        space.num_seen[field] = 0
    for t in batch.bag_tables:
        space.cursors[t] = first_occurrence(batch.bags, t, first_example)
    return space


@inline
def _find_vectors(model: Model, batch: Batch, space: _Workspace, first_example: int, example: int) -> None:
    """Point to an example's rows where they lie, and to a vector of zeros for each of its bags."""
    for field in range(model.num_fields):
        number = batch.ids.numbers[u64(field), u64(example)]
        if batch.is_bag[u64(field)]:
            space.vectors[field] = space.pooled + 4 * field * model.stride
            clear_row(floats_at(space.vectors[field]), 0, model.stride)
        elif number == u32(BLANK):
            space.vectors[field] = space.zeros
        else:
            row_offset = batch.ids.row_offsets[u64(field), u64(first_example) + u64(number)]
            space.vectors[field] = i64(batch.rows.ctypes.data) + 4 * i64(row_offset)


@inline
def _pool_bags(model: Model, batch: Batch, space: _Workspace, example: int) -> None:
    """Add the rows of an example's bags to their vectors."""
    bags = batch.bags
    end_position = (example + 1) << bags.field_bits
    for t in batch.bag_tables:
        occurrence = space.cursors[t]
        while occurrence < bags.occurrence_offsets[t + 1] and bags.bag_positions[u64(occurrence)] < end_position:
            field = i64(bags.bag_positions[u64(occurrence)]) & ((1 << bags.field_bits) - 1)
            if batch.is_bag[field]:  # A one-hot field may share the table.
                at = bags.value_offsets[t] + model.width * i64(bags.inverse_indices[u64(occurrence)])
                pooled = floats_at(space.vectors[field])
                add_weighted_row(pooled, 0, batch.rows, at, model.width, batch.id_weights, occurrence)
            occurrence += 1
        space.cursors[t] = occurrence


@inline
def _copy_factors(target: int, source: int, dim: int, is_constant: bool) -> None:
    if is_constant:
        copy_bytes(target, source, 4 * dim)
    else:
        copy_row(floats_at(target), 0, floats_at(source), 0, dim)


@inline
def _fill_partners_of_dim(model: Model, space: _Workspace, training: bool, dim: int, is_constant: bool) -> None:
    for field in range(model.num_fields):
        partner = space.partners + 4 * (field * model.stride + 1)
        for_field = 4 * (1 + field * dim)
        for other in range(field if training else 0):  # The output needs each pair just once.
            _copy_factors(partner + 4 * other * dim, space.vectors[other] + for_field, dim, is_constant)
        for other in range(field + 1, model.num_fields):
            _copy_factors(partner + 4 * other * dim, space.vectors[other] + for_field, dim, is_constant)


@inline
def _fill_partners(model: Model, space: _Workspace, training: bool) -> None:
    """Copy into each field's partner what the others keep for it. At a constant dim, each copy is one move."""
    if model.dim == 4:
        _fill_partners_of_dim(model, space, training, 4, True)
    elif model.dim == 2:
        _fill_partners_of_dim(model, space, training, 2, True)
    else:
        _fill_partners_of_dim(model, space, training, model.dim, False)


@inline
def _forward(model: Model, space: _Workspace) -> Native:
    """Return the example's output, less the bias: each field's weight, and its pairs with the fields after it."""
    linear = f32(0)
    lines = line_of(0)
    remainders = broadcast(0)
    for field in range(model.num_fields):
        vector = floats_at(space.vectors[field])
        partner = floats_at(space.partners + 4 * field * model.stride)
        linear += vector[0]

        products = line_of(0)  # Apart from the total, so that the fields' sums needn't wait for each other.
        k = 1 + (field + 1) * model.dim
        while k + LINE <= model.width:
            products = products + load_line(vector, k) * load_line(partner, k)
            k += LINE
        lines = lines + products
        while k < model.width:
            remainders = remainders + load(vector, k, model.width - k) * load(partner, k, model.width - k)
            k += LANES
    return linear + (sum_line(lines) + sum_lanes(remainders))


@inline
def _add_gradient(gradient: Native, partner: Native, slope: Native, stride: int, is_first: bool) -> Native:
    """Add a partner times the slope to a gradient, which is unset if this is its first term. Return the squares."""
    slopes = line_of(slope)
    squares = line_of(0)
    for k in range(0, stride, LINE):
        values = load_line(partner, k)
        earlier = line_of(0) if is_first else load_line(gradient, k)
        save_whole(gradient, k, earlier + slopes * values)
        squares = squares + values * values
    return squares


@inline
def _backward(
    model: Model, batch: Batch, results: Results, space: _Workspace, slice_index: int, example: int, slope: Native
) -> Native:
    """Add an example's terms to the slice's gradients, and return a bound on their size."""
    squares = line_of(0)
    for field in range(model.num_fields):
        number = i64(batch.ids.numbers[u64(field), u64(example)])
        if batch.is_bag[u64(field)]:
            number = space.num_seen[field]
        elif number == BLANK:
            continue
        is_first = number == space.num_seen[field]
        space.num_seen[field] += is_first

        offset = results.gradient_starts[u64(slice_index), u64(field)] + number * model.stride
        results.vector_offsets[u64(field), u64(example)] = offset if is_first else 0
        gradient = floats_at(i64(results.gradients.ctypes.data) + 4 * offset)
        partner = floats_at(space.partners + 4 * field * model.stride)
        squares = squares + _add_gradient(gradient, partner, slope, model.stride, is_first)
    return abs(slope) * np.sqrt(sum_line(squares))


@parallel_kernel
def compute(slice_index: int, thread_id: int, model: Model, batch: Batch, results: Results, scratch: Scratch) -> None:
    """Train on one slice, or predict it, an example at a time."""
    target = model.target
    training = len(batch.loss_weights) > 0
    first = batch.slice_offsets[slice_index]
    space = _workspace(model, batch, scratch, thread_id, first)

    total_loss = sum_abs_output = grad_bias = max_abs_gradient = 0.0
    for example in range(first, batch.slice_offsets[slice_index + 1]):
        _find_vectors(model, batch, space, first, example)
        _pool_bags(model, batch, space, example)
        _fill_partners(model, space, training)
        output = f32(model.bias) + _forward(model, space)
        if len(batch.shifts):
            output += batch.shifts[example]
        if not training:
            raw = f32(target.offset) + f32(target.scale) * output
            results.outputs[0, example] = raw
            results.outputs[1, example] = sigmoid(np.float64(raw)) if target.binary else raw
            continue

        loss, derivative = loss_and_gradient(target, np.float64(output), np.float64(batch.labels[example]))
        loss_weight = target.weight * batch.loss_weights[example]
        slope = loss_weight * derivative
        max_abs_gradient += _backward(model, batch, results, space, slice_index, example, f32(slope))
        total_loss += loss_weight * loss
        sum_abs_output += abs(output)
        grad_bias += slope
        if len(batch.shifts):
            batch.shifts[example] = slope

    stats = results.stats[slice_index]
    stats[LOSS] = total_loss
    stats[SUM_ABS_OUTPUT] = sum_abs_output
    stats[GRAD_BIAS] = grad_bias
    stats[MAX_ABS_GRADIENT] = max_abs_gradient
