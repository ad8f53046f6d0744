"""Adam. A row's state is m [dim], v [dim], and the two bias corrections 1 - beta1 ** t and 1 - beta2 ** t."""

import math
from dataclasses import dataclass

from sparseloom.errors import InputError
from sparseloom.kernels.jit import Native, f32, inline
from sparseloom.kernels.simd import LANES, load, maximum, sqrt
from sparseloom.store.optimizers.base import LEAST_DIVISOR, Optimizer, OptimizerKernelSpec, save_finite, update_rule
from sparseloom.store.settings import check_float

CODE = 4


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), where t counts the updates of this row, so a late id starts as an early one did.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w -= lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Args:
        lr: The learning rate.
        betas: beta1 and beta2, each from 0 to below 1.
        eps: Added to the divisor.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=1, optimizer=sl.optim.Adam(lr=0.25), init=sl.init.Constant(1))
    >>> table.push([7], [[8.0]])
    >>> table.pull([7]).round(5)
    array([[0.75]], dtype=float32)
    """

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        self._check("lr")
        self._check("eps")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"Adam's betas must be two numbers, not {self.betas!r}.")
        betas = tuple(check_float("Each of Adam's betas", beta, below=1) for beta in self.betas)
        object.__setattr__(self, "betas", betas)

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        beta1, beta2 = self.betas
        settings = (beta1, 1 - beta1, beta2, 1 - beta2, self.eps)
        return OptimizerKernelSpec(CODE, state_size=2 * dim + 2, settings=settings)


@inline
def advance_bias_corrections(row: Native, dim: int, lr: Native, settings: Native) -> tuple[Native, Native]:
    """Count one more update of a row. Return the factors of m and of sqrt(v) that correct their biases."""
    beta1, one_minus_beta1, beta2, one_minus_beta2, _ = settings
    # 1 - beta ** t is the same moving average taken of ones, so a row needs no step counter and no pow().
    correction1 = beta1 * row[3 * dim] + one_minus_beta1
    correction2 = beta2 * row[3 * dim + 1] + one_minus_beta2
    row[3 * dim] = correction1
    row[3 * dim + 1] = correction2
    return lr / correction1, f32(1) / f32(math.sqrt(correction2))


@inline
def adam_step(
    row: Native, gradient: Native, dim: int, settings: Native, rate: Native, scale: Native, eps: Native
) -> None:
    """Update m and v, and then w -= rate * m / (sqrt(v) * scale + eps)."""
    beta1, one_minus_beta1, beta2, one_minus_beta2, _ = settings
    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradient, k, left)
        m = beta1 * load(row, dim + k, left) + one_minus_beta1 * g
        v = beta2 * load(row, 2 * dim + k, left) + one_minus_beta2 * g * g
        save_finite(row, dim + k, left, m)
        save_finite(row, 2 * dim + k, left, v)
        step = rate * m / maximum(sqrt(v) * scale + eps, LEAST_DIVISOR)
        save_finite(row, k, left, load(row, k, left) - step)


@update_rule(CODE)
def _update(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[4]
    rate, scale = advance_bias_corrections(row, dim, lr, settings)
    adam_step(row, gradient, dim, settings, rate, scale, eps)
