"""Stochastic gradient descent. With momentum, a row's state is its velocity u [dim]. Without, it has none."""

from dataclasses import dataclass

from sparseloom.kernels.jit import Native
from sparseloom.kernels.simd import LANES, load
from sparseloom.store.optimizers.base import Optimizer, OptimizerKernelSpec, save_finite, update_rule

CODE = 0
MOMENTUM_CODE = 1


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as in `torch.optim.SGD`.

        u = momentum * u + g + weight_decay * w
        w -= lr * u

    A row's momentum and decay act only in the steps that touch it.

    Args:
        lr: The learning rate.
        momentum: From 0 to below 1. Any but 0 doubles a row's size.
        weight_decay: The factor of an L2 penalty.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=1, optimizer=sl.optim.SGD(lr=0.5), init=sl.init.Constant(1))
    >>> table.push([7], [[1.0]])
    >>> table.pull([7])
    array([[0.5]], dtype=float32)
    """

    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._check("lr")
        self._check("momentum", below=1)
        self._check("weight_decay")

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        settings = (self.weight_decay, self.momentum)
        if self.momentum:
            return OptimizerKernelSpec(MOMENTUM_CODE, state_size=dim, settings=settings)
        return OptimizerKernelSpec(CODE, state_size=0, settings=settings)


@update_rule(CODE)
def _update(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    weight_decay = settings[0]
    for k in range(0, dim, LANES):
        left = dim - k
        w = load(row, k, left)
        g = load(gradient, k, left) + weight_decay * w
        save_finite(row, k, left, w - lr * g)


@update_rule(MOMENTUM_CODE)
def _update_with_momentum(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    weight_decay = settings[0]
    momentum = settings[1]
    for k in range(0, dim, LANES):
        left = dim - k
        w = load(row, k, left)
        g = load(gradient, k, left) + weight_decay * w
        velocity = momentum * load(row, dim + k, left) + g
        save_finite(row, dim + k, left, velocity)
        save_finite(row, k, left, w - lr * velocity)
