"""`lr`, `fm` and `deepfm` without a framework: pooling, the forward pass, the loss and its gradient in one kernel.

An example's pooled features are its fields' vectors side by side. Each is a linear weight and then `dim - 1` factors,
so logistic regression is the case of dim 1. With two fields of dim 3:

    features    [w1, a1, b1,   w2, a2, b2]
    output      bias + (w1 + w2) + (a1 * a2 + b1 * b2)

That is the formula of `models.fm`. If the model has layers, their output for the same features is added.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.kernels.dense import mlp
from sparseloom.kernels.dense.gemm import Matrix, row_of
from sparseloom.kernels.embedding.pool import BagIndex, pool_table
from sparseloom.kernels.jit import Native, f32, i64, inline
from sparseloom.kernels.simd import LANES, broadcast, clear_row, floats_at, load, save, sum_lanes
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import call, parallel_kernel

# The columns of `Results.stats`.
LOSS = 0
SUM_ABS_OUTPUT = 1
GRAD_BIAS = 2

_FLOATS_PER_BLOCK = 1 << 16  # Pooled at once, so that they are still in the cache for the model.


class Target(NamedTuple):
    """What is predicted. The output stands for `offset + scale * output`, and its loss counts `weight` times."""

    binary: bool
    offset: float
    scale: float
    weight: float


class Model(NamedTuple):
    """The dense part of a model."""

    bias: Floats  # [1]
    factor_mask: Floats  # [dim], from `factor_mask`.
    layers: Array  # [layers] of `mlp.LAYER`. Only `deepfm` has any.
    mlp_entry: int  # With any layers, `mlp.entry(layers)`.
    workspace_floats: int  # From `mlp.lay_out`.
    target: Target


class Batch(NamedTuple):
    """A batch's bags, with their pulled rows, and its labels."""

    static_dim: StaticDim
    bag_index: BagIndex
    id_weights: Floats | None  # [ids]
    one_hot: bool
    rows: Floats  # The unique ids' rows, flat.
    slice_offsets: Ints  # [slices + 1]: slice s has the examples from slice_offsets[s] to slice_offsets[s + 1].
    labels: Floats  # [examples]
    loss_weights: Floats  # [examples]. To predict, leave this and the labels empty.


class Results(NamedTuple):
    """What `compute` writes. In training it also writes each slice's gradients of the layers."""

    grad_pooled: Floats  # [examples, fields * dim], in training.
    stats: Array  # [slices, 3] of float64, in training: each slice's totals.
    outputs: Floats  # [2, examples], in prediction: logits or values, and then predictions.
    slice_stride_bytes: int  # From one slice's gradients of the layers to the next one's.


class _SliceTotals(NamedTuple):
    loss: float
    sum_abs_output: float
    grad_bias: float


@cache
def factor_mask(dim: int) -> Floats:
    """Return a 1 for each position of a vector that is a factor, and a 0 for the linear weight."""
    return (np.arange(dim) > 0).astype(np.float32)


@inline
def _fm_forward(features: Native, width: int, dim: int, factor_mask: Floats, sums: Native) -> Native:
    """Return the output for one example's `features`, [width], less the bias. `sums`, [dim], gets the fields' sum."""
    terms = broadcast(0)
    if dim == 1:
        for start in range(0, width, LANES):
            terms = terms + load(features, start, width - start)
        return sum_lanes(terms)

    for k in range(0, dim, LANES):
        total = broadcast(0)
        squares = broadcast(0)
        for start in range(k, width, dim):
            vector = load(features, start, dim - k)
            total = total + vector
            squares = squares + vector * vector
        save(sums, k, dim - k, total)
        is_factor = load(factor_mask, k, dim - k)
        pairs = 0.5 * (total * total - squares)
        terms = terms + (1 - is_factor) * total + is_factor * pairs
    return sum_lanes(terms)


@inline
def _fm_backward(
    features: Native, width: int, dim: int, factor_mask: Floats, sums: Native, grad_output: Native, gradient: Native
) -> None:
    """Write the gradient by one example's features to `gradient`, [width], which may be the features themselves."""
    if dim == 1:
        for start in range(0, width, LANES):
            save(gradient, start, width - start, broadcast(grad_output))
        return

    for k in range(0, dim, LANES):
        total = load(sums, k, dim - k)
        is_factor = load(factor_mask, k, dim - k)
        for start in range(k, width, dim):
            other_fields = total - load(features, start, dim - k)
            save(gradient, start, dim - k, grad_output * (is_factor * other_fields + (1 - is_factor)))


@inline
def _sigmoid(logit: float) -> float:
    exponential = math.exp(-abs(logit))  # At most 1, so it never overflows.
    numerator = 1.0 if logit >= 0 else exponential
    return numerator / (1.0 + exponential)


@inline
def _loss_and_gradient(target: Target, output: float, label: float) -> tuple[float, float]:
    """Return one example's loss, and its derivative by the output."""
    if target.binary:
        logit = output + target.offset
        loss = max(logit, 0.0) - label * logit + math.log1p(math.exp(-abs(logit)))
        return loss, _sigmoid(logit) - label
    error = output - (label - target.offset) / target.scale
    return error * error, 2 * error


@inline
def _pool_block(batch: Batch, start: int, size: int, pooled: Matrix) -> None:
    """Pool the features of `size` examples, from example `start` on."""
    features = row_of(pooled, 0)
    if not batch.one_hot:
        clear_row(features, 0, size * pooled.row_stride)
    examples = (start, start + size)
    for table in range(len(batch.bag_index.dims)):
        pool_table(
            batch.static_dim, batch.bag_index, batch.id_weights, batch.one_hot, batch.rows, table, examples, features
        )


@inline
def _output(model: Model, block: mlp.Block, i: int, dim: int, sums: Native) -> Native:
    """Return the float32 output for a block's example i. Any layers must have run."""
    width = block.inputs.row_stride
    output = model.bias[0] + _fm_forward(row_of(block.inputs, i), width, dim, model.factor_mask, sums)
    if len(model.layers) > 0:
        output += row_of(mlp.outputs_of(block, len(model.layers) - 1), i)[0]
    return output


@inline
def _predict_block(
    model: Model, block: mlp.Block, start: int, size: int, dim: int, sums: Native, outputs: Floats
) -> None:
    target = model.target
    for i in range(size):
        raw = f32(target.offset) + f32(target.scale) * _output(model, block, i, dim, sums)
        outputs[0, start + i] = raw
        outputs[1, start + i] = _sigmoid(np.float64(raw)) if target.binary else raw


@inline
def _train_block(
    model: Model, batch: Batch, block: mlp.Block, start: int, size: int, dim: int, sums: Native, totals: _SliceTotals
) -> _SliceTotals:
    """Write the gradients by the block's features and by the last layer's outputs. Returns the totals with its own."""
    total_loss, sum_abs_output, grad_bias = totals
    width = block.inputs.row_stride
    for i in range(size):
        output = _output(model, block, i, dim, sums)
        loss, derivative = _loss_and_gradient(model.target, np.float64(output), np.float64(batch.labels[start + i]))
        loss_weight = model.target.weight * batch.loss_weights[start + i]
        grad_output = loss_weight * derivative

        features = row_of(block.inputs, i)
        _fm_backward(features, width, dim, model.factor_mask, sums, f32(grad_output), row_of(block.grad_inputs, i))
        if len(model.layers) > 0:
            row_of(mlp.grad_outputs_of(block, len(model.layers) - 1), i)[0] = grad_output

        total_loss += loss_weight * loss
        sum_abs_output += abs(output)
        grad_bias += grad_output
    return _SliceTotals(total_loss, sum_abs_output, grad_bias)


@parallel_kernel
def compute(slice_index: int, thread_id: int, model: Model, batch: Batch, results: Results, scratch: Floats) -> None:
    """Train on one slice, or predict it, a block of examples at a time.

    `scratch` is [threads, floats]. A thread's has the layers' workspace, then with any layers the features of
    `mlp.BLOCK_SIZE` examples, and then one vector.
    """
    dim = known_dim(batch.static_dim, len(model.factor_mask))
    width = results.grad_pooled.shape[1]
    is_deep = len(model.layers) > 0
    training = len(batch.loss_weights) > 0
    block_size = mlp.BLOCK_SIZE if is_deep else _FLOATS_PER_BLOCK // width + 1

    workspace = i64(scratch[thread_id].ctypes.data)
    after_workspace = workspace + 4 * model.workspace_floats
    scratch_features_floats = block_size * width if is_deep else 0
    sums = floats_at(after_workspace + 4 * scratch_features_floats)
    slice_offset_bytes = slice_index * results.slice_stride_bytes
    if training:
        mlp.clear_gradients(model.layers, slice_offset_bytes)

    totals = _SliceTotals(0.0, 0.0, 0.0)
    stop = batch.slice_offsets[slice_index + 1]
    for start in range(batch.slice_offsets[slice_index], stop, block_size):
        size = min(block_size, stop - start)
        grad_pooled = Matrix(i64(results.grad_pooled.ctypes.data) + 4 * start * width, width, 1)
        # The features lie where their gradient will, unless layers need them again for the backward pass.
        pooled = Matrix(after_workspace, width, 1) if is_deep else grad_pooled
        block = mlp.Block(model.layers, pooled, grad_pooled, workspace, slice_offset_bytes)

        _pool_block(batch, start, size, pooled)
        if is_deep:
            call(model.mlp_entry, (block,), mlp.FORWARD, size)
        if training:
            totals = _train_block(model, batch, block, start, size, dim, sums, totals)
            if is_deep:
                call(model.mlp_entry, (block,), mlp.BACKWARD, size)
        else:
            _predict_block(model, block, start, size, dim, sums, results.outputs)

    results.stats[slice_index, LOSS] = totals.loss
    results.stats[slice_index, SUM_ABS_OUTPUT] = totals.sum_abs_output
    results.stats[slice_index, GRAD_BIAS] = totals.grad_bias
