"""Adagrad. A row's state is its sum of squared gradients G: [dim], or [1] if it is row-wise."""

import math
from dataclasses import dataclass

from sparseloom.errors import InputError
from sparseloom.kernels.jit import Native, f32
from sparseloom.kernels.simd import LANES, broadcast, load, maximum, sqrt, sum_lanes
from sparseloom.store.optimizers.base import (
    FLOAT32_MAX,
    LEAST_DIVISOR,
    Optimizer,
    OptimizerKernelSpec,
    save_finite,
    update_rule,
)

CODE = 2
ROWWISE_CODE = 3


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011).

        G += g ** 2                  # With rowwise=True, one G a row: G += mean(g ** 2)
        w -= lr * g / (sqrt(G) + eps)

    Args:
        lr: The learning rate.
        initial_accumulator: What G starts at.
        eps: Added to the divisor.
        rowwise: Whether a row keeps one G in place of one for each weight, which nearly halves its size.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=1, optimizer=sl.optim.Adagrad(lr=0.25), init=sl.init.Constant(1))
    >>> table.push([7], [[8.0]])
    >>> table.pull([7])
    array([[0.75]], dtype=float32)
    """

    lr: float = 0.05
    initial_accumulator: float = 0.0
    eps: float = 1e-10
    rowwise: bool = False

    def __post_init__(self) -> None:
        self._check("lr")
        self._check("initial_accumulator")
        self._check("eps")
        if not isinstance(self.rowwise, bool):
            raise InputError(f"Adagrad's rowwise must be True or False, not {self.rowwise!r}.")

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(
            code=ROWWISE_CODE if self.rowwise else CODE,
            state_size=1 if self.rowwise else dim,
            settings=(self.eps,),
            initial_state=self.initial_accumulator,
        )


@update_rule(CODE)
def _update(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[0]
    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradient, k, left)
        sum_of_squares = load(row, dim + k, left) + g * g
        save_finite(row, dim + k, left, sum_of_squares)
        step = lr * g / maximum(sqrt(sum_of_squares) + eps, LEAST_DIVISOR)
        save_finite(row, k, left, load(row, k, left) - step)


@update_rule(ROWWISE_CODE)
def _update_rowwise(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    eps = settings[0]
    squares = broadcast(0)
    for k in range(0, dim, LANES):
        g = load(gradient, k, dim - k)
        squares = squares + g * g
    row[dim] = min(row[dim] + sum_lanes(squares) / f32(dim), FLOAT32_MAX)

    divisor = max(f32(math.sqrt(row[dim])) + eps, LEAST_DIVISOR)
    rate = min(lr / divisor, FLOAT32_MAX)
    for k in range(0, dim, LANES):
        left = dim - k
        save_finite(row, k, left, load(row, k, left) - rate * load(gradient, k, left))
