"""`lr`, `fm` and `deepfm` without a framework: pooling, the forward pass, the loss and its gradient in one kernel.

A row of the pooled matrix is the fields' vectors side by side. Each is a linear weight and then `dim - 1` factors, so
logistic regression is the case of dim 1. The formula is that of `models.fm`, plus a network if there are layers.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.kernels.dense import mlp
from sparseloom.kernels.dense.gemm import Matrix
from sparseloom.kernels.embedding.pool import BagIndex, pool_table
from sparseloom.kernels.jit import Native, f32, i64, inline
from sparseloom.kernels.simd import LANES, broadcast, clear_row, floats_at, load, save, sum_lanes
from sparseloom.kernels.static_dims import StaticDim, known_dim
from sparseloom.kernels.work_queue import call, parallel_kernel

LOSS, MAGNITUDE, OF_BIAS = range(3)
_FLOATS_AT_ONCE = 1 << 16  # Of the matrix, so that they are still in the cache for the model.


class Target(NamedTuple):
    """The output stands for `offset + scale * output`, and its loss counts `weight` times."""

    binary: bool
    offset: float
    scale: float
    weight: float


@cache
def factors_of(dim: int) -> Floats:
    """Which places of a vector are factors, as zeros and ones."""
    return (np.arange(dim) > 0).astype(np.float32)


@inline
def _forward(row: Native, pitch: int, dim: int, factors: Floats, sums: Native) -> Native:
    """Without the bias. `sums` gets the sum of the row's vectors."""
    terms = broadcast(0)
    if dim == 1:
        for at in range(0, pitch, LANES):
            terms = terms + load(row, at, pitch - at)
        return sum_lanes(terms)
    for k in range(0, dim, LANES):
        plain, squares, paired = broadcast(0), broadcast(0), load(factors, k, dim - k)
        for at in range(k, pitch, dim):
            vector = load(row, at, dim - k)
            plain, squares = plain + vector, squares + vector * vector
        save(sums, k, dim - k, plain)
        terms = terms + (1 - paired) * plain + paired * (0.5 * (plain * plain - squares))
    return sum_lanes(terms)


@inline
def _backward(
    row: Native, pitch: int, dim: int, factors: Floats, sums: Native, slope: Native, gradient: Native
) -> None:
    """`gradient` may be the row itself."""
    if dim == 1:
        for at in range(0, pitch, LANES):
            save(gradient, at, pitch - at, broadcast(slope))
        return
    for k in range(0, dim, LANES):
        plain, paired = load(sums, k, dim - k), load(factors, k, dim - k)
        for at in range(k, pitch, dim):
            save(gradient, at, dim - k, slope * (paired * (plain - load(row, at, dim - k)) + (1 - paired)))


@inline
def _row(matrix: Matrix, r: int) -> Native:
    return floats_at(matrix.address + 4 * r * matrix.pitch)


@inline
def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))
    return (1.0 if logit >= 0 else small) / (1.0 + small)


@inline
def _loss(target: Target, output: float, label: float) -> tuple[float, float]:
    """With its derivative by the output."""
    if target.binary:
        logit = output + target.offset
        return max(logit, 0.0) - label * logit + math.log1p(math.exp(-abs(logit))), _sigmoid(logit) - label
    error = output - (label - target.offset) / target.scale
    return error * error, 2 * error


@parallel_kernel
def compute(
    s: int,
    seat: int,
    width: StaticDim,
    grid: BagIndex,
    weights: Floats | None,
    single: bool,
    values: Floats,
    bias: Floats,
    factors: Floats,
    network: int,
    layers: Array,
    apart: int,
    target: Target,
    cuts: Ints,
    labels: Floats,
    shares: Floats,
    scratch: Floats,
    workspace: int,
    matrix: Floats,
    outputs: Floats,
    figures: Array,
) -> None:
    """Slice s, which is the rows from `cuts[s]` to `cuts[s + 1]`.

    With `shares`, `matrix` gets the loss's gradient by the pooled matrix, `figures[s]` the slice's totals, and the
    layers their gradients, with the slices' `apart` by so many bytes. Without, `outputs[0]` gets logits or values and
    `outputs[1]` predictions. `scratch[seat]` has the layers' `workspace`, then a block of rows, then one vector.
    With any layers, `network` is `perceptron.entry`.
    """
    dim, pitch, work = known_dim(width, len(factors)), matrix.shape[1], i64(scratch[seat].ctypes.data)
    deep, learning, losses, magnitude, of_bias = len(layers) > 0, len(shares) > 0, 0.0, 0.0, 0.0
    height = mlp.BLOCK if deep else _FLOATS_AT_ONCE // pitch + 1
    sums = floats_at(work + 4 * (workspace + deep * height * pitch))
    if learning:
        mlp.clear_gradients(layers, s * apart)
    for top in range(cuts[s], cuts[s + 1], height):
        rows, gradient = min(height, cuts[s + 1] - top), Matrix(i64(matrix.ctypes.data) + 4 * top * pitch, pitch, 1)
        pooled = Matrix(work + 4 * workspace, pitch, 1) if deep else gradient  # A network needs its inputs again.
        if not single:
            clear_row(_row(pooled, 0), 0, rows * pitch)
        for t in range(len(grid.dims)):
            pool_table(width, grid, weights, single, values, t, (top, top + rows), _row(pooled, 0))
        block = (layers, pooled, gradient, work, s * apart)
        if deep:
            call(network, block, mlp.FORWARD, rows)
        for r in range(rows):
            output = bias[0] + _forward(_row(pooled, r), pitch, dim, factors, sums)
            if deep:
                output += _row(mlp.outputs_of(layers, len(layers) - 1, work), r)[0]
            if not learning:
                raw = outputs[0, top + r] = f32(target.offset) + f32(target.scale) * output
                outputs[1, top + r] = _sigmoid(raw * 1.0) if target.binary else raw
                continue
            loss, slope = _loss(target, output * 1.0, labels[top + r] * 1.0)
            share = target.weight * shares[top + r]
            _backward(_row(pooled, r), pitch, dim, factors, sums, f32(share * slope), _row(gradient, r))
            losses, magnitude, of_bias = losses + share * loss, magnitude + abs(output), of_bias + share * slope
            if deep:
                _row(mlp.slopes_of(layers, len(layers) - 1, work), r)[0] = share * slope
        if deep and learning:
            call(network, block, mlp.BACKWARD, rows)
    figures[s, LOSS], figures[s, MAGNITUDE], figures[s, OF_BIAS] = losses, magnitude, of_bias
