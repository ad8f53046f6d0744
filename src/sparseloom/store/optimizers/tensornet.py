"""TensorNet's optimizers, where their arithmetic differs from ours. Users reach them through `sparseloom.tensornet`."""

import math
from dataclasses import dataclass, fields

import numpy as np

from sparseloom.kernels.jit import Native, f32
from sparseloom.kernels.simd import LANES, broadcast, load, maximum, sqrt
from sparseloom.store.optimizers.adam import Adam, adam_step, advance_bias_corrections
from sparseloom.store.optimizers.base import LEAST_DIVISOR, Optimizer, OptimizerKernelSpec, save_finite, update_rule

ADAM_CODE = 7
DENSE_ADAM_CODE = 8
DENSE_ADAGRAD_CODE = 9


@dataclass(frozen=True)
class TensorNetAdam(Adam):
    """TensorNet's Adam for rows, which has no bias correction. A row's state is m [dim] and v [dim].

    w -= lr * m / (sqrt(v) + eps)
    """

    _OFFERED = False

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(ADAM_CODE, state_size=2 * dim, settings=_adam_settings(self))


@update_rule(ADAM_CODE)
def _update_adam(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[4]
    adam_step(row, gradient, dim, settings, lr, f32(1), eps)


@dataclass(frozen=True)
class TensorNetDenseAdam(Adam):
    """TensorNet's Adam for dense weights, which adds eps before it corrects v's bias. A row's state is `Adam`'s.

    w -= lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + eps)
    """

    _OFFERED = False

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(DENSE_ADAM_CODE, state_size=2 * dim + 2, settings=_adam_settings(self))


@update_rule(DENSE_ADAM_CODE)
def _update_dense_adam(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[4]
    rate, scale = advance_bias_corrections(row, dim, lr, settings)
    adam_step(row, gradient, dim, settings, rate, scale, eps * scale)


def _adam_settings(adam: Adam) -> tuple[float, ...]:
    # TensorNet takes 1 - beta in float32, which for 0.999 differs in the fifth digit.
    beta1, beta2 = np.array(adam.betas, np.float32).tolist()
    return beta1, 1 - beta1, beta2, 1 - beta2, adam.eps


@dataclass(frozen=True)
class TensorNetDenseAdagrad(Optimizer):
    """TensorNet's Adagrad for dense weights. A row's state is m [dim], G [dim] and one D.

    D and m start at 0, and G at `initial_accumulator`.

        D = grad_decay * D + 1
        G = grad_decay * G + g ** 2
        m += (g - m) * (1 - momentum)
        w -= lr * m / (sqrt(G / D) + eps)
    """

    _OFFERED = False

    lr: float = 0.01
    initial_accumulator: float = 0.0
    eps: float = 1e-8
    grad_decay: float = 1.0
    momentum: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            self._check(field.name)

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        settings = (self.grad_decay, 1 - self.momentum, self.eps, self.initial_accumulator)
        return OptimizerKernelSpec(DENSE_ADAGRAD_CODE, state_size=2 * dim + 1, settings=settings)


@update_rule(DENSE_ADAGRAD_CODE)
def _update_dense_adagrad(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    grad_decay, one_minus_momentum, eps, initial_accumulator, _ = settings
    is_first_step = row[3 * dim] == 0  # A new row's state is all one number, so G gets its start here.
    decayed_steps = grad_decay * row[3 * dim] + f32(1)
    row[3 * dim] = decayed_steps
    scale = f32(1) / f32(math.sqrt(decayed_steps))

    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradient, k, left)
        squares_before = broadcast(initial_accumulator) if is_first_step else load(row, 2 * dim + k, left)
        sum_of_squares = grad_decay * squares_before + g * g
        m = load(row, dim + k, left)
        m = m + (g - m) * one_minus_momentum
        save_finite(row, dim + k, left, m)
        save_finite(row, 2 * dim + k, left, sum_of_squares)
        step = lr * m / maximum(sqrt(sum_of_squares) * scale + eps, LEAST_DIVISOR)
        save_finite(row, k, left, load(row, k, left) - step)
