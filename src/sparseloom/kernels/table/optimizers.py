"""The optimizers' arithmetic on one row. The formulas are in the docstrings of `store.optimizers`.

`row` holds `dim` weights and then the rule's state; the gradient starts at `gradients[at]`. Whatever is stored
saturates at float32's largest value, so a row stays finite under any sequence of finite gradients.
"""

import math

import numpy as np

from sparseloom.arrays import Floats
from sparseloom.kernels.jit import Native, f32, inline, u64
from sparseloom.kernels.simd import LANES, broadcast, load, maximum, minimum, save, sqrt, sum_lanes

SGD, MOMENTUM, ADAGRAD, ROWWISE_ADAGRAD, ADAM, FTRL, MERGE = range(7)
TENSORNET_ADAM, TENSORNET_DENSE_ADAM, TENSORNET_DENSE_ADAGRAD = range(7, 10)

LIMBS, LIMB_BITS = 3, 22
"""Running statistics are float64 and rows are float32, so each one's bits are held as three whole numbers."""

_LARGEST = np.finfo(np.float32).max
_TINY = np.finfo(np.float32).tiny  # The least divisor: with eps = 0, a zero gradient must still give a zero step.


@inline
def _clip(value: Native, bound: Native) -> Native:
    return maximum(minimum(value, bound), -bound)


@inline
def _store(row: Native, at: int, left: int, value: Native) -> None:
    save(row, at, left, _clip(value, _LARGEST))


@inline
def _sgd(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native, heavy: bool) -> None:
    momentum, weight_decay = settings[0], settings[1]
    for k in range(0, dim, LANES):
        left = dim - k
        w = load(row, k, left)
        step = load(gradients, at + k, left) + weight_decay * w
        if heavy:
            step = momentum * load(row, dim + k, left) + step
            _store(row, dim + k, left, step)
        _store(row, k, left, w - lr * step)


@inline
def _adagrad(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[0]
    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradients, at + k, left)
        squares = load(row, dim + k, left) + g * g
        _store(row, dim + k, left, squares)
        _store(row, k, left, load(row, k, left) - lr * g / maximum(sqrt(squares) + eps, _TINY))


@inline
def _rowwise_adagrad(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[0]
    squares = broadcast(0)
    for k in range(0, dim, LANES):
        g = load(gradients, at + k, dim - k)
        squares = squares + g * g
    row[dim] = min(row[dim] + sum_lanes(squares) / f32(dim), _LARGEST)
    rate = min(lr / max(f32(math.sqrt(row[dim])) + eps, _TINY), _LARGEST)
    for k in range(0, dim, LANES):
        _store(row, k, dim - k, load(row, k, dim - k) - rate * load(gradients, at + k, dim - k))


@inline
def _adam(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native, rule: int) -> None:
    beta1, rest1, beta2, rest2, eps = settings[0], settings[1], settings[2], settings[3], settings[4]
    rate, scale = lr, f32(1)
    if rule != TENSORNET_ADAM:
        # 1 - beta ** t is the same moving average taken of ones, so a row needs no step counter and no pow().
        bias1 = row[3 * dim] = beta1 * row[3 * dim] + rest1
        bias2 = row[3 * dim + 1] = beta2 * row[3 * dim + 1] + rest2
        rate, scale = lr / bias1, f32(1) / f32(math.sqrt(bias2))
    if rule == TENSORNET_DENSE_ADAM:
        eps *= scale
    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradients, at + k, left)
        m = beta1 * load(row, dim + k, left) + rest1 * g
        v = beta2 * load(row, 2 * dim + k, left) + rest2 * g * g
        _store(row, dim + k, left, m)
        _store(row, 2 * dim + k, left, v)
        _store(row, k, left, load(row, k, left) - rate * m / maximum(sqrt(v) * scale + eps, _TINY))


@inline
def _dense_adagrad(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native) -> None:
    decay, rest, eps, start = settings[0], settings[1], settings[2], settings[3]
    first = row[3 * dim] == 0  # A new row's state is all one number, so G gets its start here.
    steps = row[3 * dim] = decay * row[3 * dim] + f32(1)
    scale = f32(1) / f32(math.sqrt(steps))
    for k in range(0, dim, LANES):
        left = dim - k
        g, m = load(gradients, at + k, left), load(row, dim + k, left)
        squares = decay * (broadcast(start) if first else load(row, 2 * dim + k, left)) + g * g
        m = m + (g - m) * rest
        _store(row, dim + k, left, m)
        _store(row, 2 * dim + k, left, squares)
        _store(row, k, left, load(row, k, left) - lr * m / maximum(sqrt(squares) * scale + eps, _TINY))


@inline
def _ftrl(row: Native, gradients: Floats, at: int, dim: int, lr: Native, settings: Native) -> None:
    beta, l1, l2 = settings[0], settings[1], settings[2]
    if lr == 0:  # As at the start of a warm-up. The formula divides by it.
        return
    for k in range(0, dim, LANES):
        left = dim - k
        g, before = load(gradients, at + k, left), load(row, 2 * dim + k, left)
        n = minimum(before + g * g, _LARGEST)
        z = _clip(load(row, dim + k, left) + g - (sqrt(n) - sqrt(before)) / lr * load(row, k, left), _LARGEST)
        save(row, dim + k, left, z)
        save(row, 2 * dim + k, left, n)
        _store(row, k, left, (_clip(z, l1) - z) / maximum((beta + sqrt(n)) / lr + l2, _TINY))


@inline
def _unpack(floats: Native, at: int) -> Native:
    bits = u64(0)
    for limb in range(LIMBS):
        bits |= u64(floats[at + limb]) << u64(LIMB_BITS * limb)
    return u64(bits).view(np.float64)


@inline
def _pack(row: Native, at: int, value: Native) -> None:
    bits = np.float64(value).view(np.uint64)
    for limb in range(LIMBS):
        row[at + limb] = f32((bits >> u64(LIMB_BITS * limb)) & u64((1 << LIMB_BITS) - 1))


@inline
def _merge(row: Native, gradients: Floats, at: int, dim: int, settings: Native) -> None:
    """The row begins with a (count, mean, variance), and the gradient is a run of them. See `store.statistics`."""
    count, mean, variance = _unpack(row, 0), _unpack(row, LIMBS), _unpack(row, 2 * LIMBS)
    for k in range(at, at + dim - 3 * LIMBS + 1, 3 * LIMBS):
        more = _unpack(gradients, k)
        if more > 0:
            old, new, gap = count / (count + more), more / (count + more), _unpack(gradients, k + LIMBS) - mean
            variance = old * variance + new * _unpack(gradients, k + 2 * LIMBS) + old * new * gap * gap
            count, mean = count + more, mean + new * gap
    if dim >= 3 * LIMBS:
        _pack(row, 0, min(count, settings[0]) if settings[0] else count)
        _pack(row, LIMBS, mean)
        _pack(row, 2 * LIMBS, variance)


@inline
def apply_rule(table: Native, lr: Native, row: Native, gradients: Floats, at: int) -> None:
    if table.rule == ROWWISE_ADAGRAD:
        _rowwise_adagrad(row, gradients, at, table.dim, lr, table.settings)
    elif table.rule == ADAGRAD:
        _adagrad(row, gradients, at, table.dim, lr, table.settings)
    elif table.rule == ADAM or table.rule == TENSORNET_ADAM or table.rule == TENSORNET_DENSE_ADAM:
        _adam(row, gradients, at, table.dim, lr, table.settings, table.rule)
    elif table.rule == TENSORNET_DENSE_ADAGRAD:
        _dense_adagrad(row, gradients, at, table.dim, lr, table.settings)
    elif table.rule == FTRL:
        _ftrl(row, gradients, at, table.dim, lr, table.settings)
    elif table.rule == MERGE:
        _merge(row, gradients, at, table.dim, table.settings)
    else:
        _sgd(row, gradients, at, table.dim, lr, table.settings, table.rule == MOMENTUM)
