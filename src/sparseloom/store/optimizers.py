"""The optimizers' settings. Their arithmetic is in `kernels.table.optimizers`."""

from abc import ABCMeta
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from sparseloom.errors import InputError
from sparseloom.kernels.table import optimizers
from sparseloom.store.settings import Setting, check_float


class OptimizerKernelSpec(NamedTuple):
    """An optimizer as the kernels see it."""

    code: int
    state_size: int  # Floats a row.
    settings: tuple[float, ...]
    state_start: float = 0.0


@dataclass(frozen=True)
class Optimizer(Setting, metaclass=ABCMeta):
    lr: float

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as in `torch.optim.SGD`.

        u = momentum * u + g + weight_decay * w
        w -= lr * u

    A row's momentum and decay act only in the steps that touch it.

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

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        settings = (self.momentum, self.weight_decay)
        return (
            OptimizerKernelSpec(optimizers.MOMENTUM, dim, settings)
            if self.momentum
            else OptimizerKernelSpec(optimizers.SGD, 0, settings)
        )


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011). G starts at `initial_accumulator`.

        G += g ** 2                  # With rowwise=True, one G a row: G += mean(g ** 2)
        w -= lr * g / (sqrt(G) + eps)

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
        for field in ("lr", "initial_accumulator", "eps"):
            self._check(field)
        if not isinstance(self.rowwise, bool):
            raise InputError(f"Adagrad's rowwise must be True or False, not {self.rowwise!r}.")

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        code, state_size = (optimizers.ROWWISE_ADAGRAD, 1) if self.rowwise else (optimizers.ADAGRAD, dim)
        return OptimizerKernelSpec(code, state_size, (self.eps,), self.initial_accumulator)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), where t counts the updates of this row, so a late id starts as an early one did.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w -= lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + eps)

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
        object.__setattr__(
            self, "betas", tuple(check_float("Each of Adam's betas", beta, below=1) for beta in self.betas)
        )

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        beta1, beta2 = self.betas
        return OptimizerKernelSpec(optimizers.ADAM, 2 * dim + 2, (beta1, 1 - beta1, beta2, 1 - beta2, self.eps))


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan and others, 2013), with `lr` for their alpha. z and n start at 0.

        z += g - (sqrt(n + g ** 2) - sqrt(n)) / lr * w
        n += g ** 2
        w = 0 if abs(z) <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(n)) / lr + l2)

    w follows from z and n, so a row's first update all but forgets how it started or what was assigned to it.

    >>> import sparseloom as sl
    >>> table = sl.Store().table("t", dim=2, optimizer=sl.optim.Ftrl(lr=1, l1=1), init=sl.init.Constant(0))
    >>> table.push([7], [[0.5, 3.0]])
    >>> table.pull([7])
    array([[ 0. , -0.5]], dtype=float32)
    """

    lr: float = 0.05
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for field in ("lr", "beta", "l1", "l2"):
            self._check(field)

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(optimizers.FTRL, 2 * dim, (self.beta, self.l1, self.l2))


@Optimizer.register
@dataclass(frozen=True)
class Merge(Setting):
    """How running statistics take in a push. It isn't a subclass, so that users aren't offered it for a table."""

    max_count: float = 0.0
    """0 for no limit."""
    lr = 1.0

    def __post_init__(self) -> None:
        self._check("max_count")

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(optimizers.MERGE, 0, (self.max_count,))


@dataclass(frozen=True)
class TensorNetAdam(Adam):
    """TensorNet's Adam for rows, which has no bias correction: w -= lr * m / (sqrt(v) + eps)."""

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(optimizers.TENSORNET_ADAM, 2 * dim, _rounded_first(self))


@dataclass(frozen=True)
class TensorNetDenseAdam(Adam):
    """w -= lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + eps)"""

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(optimizers.TENSORNET_DENSE_ADAM, 2 * dim + 2, _rounded_first(self))


def _rounded_first(adam: Adam) -> tuple[float, ...]:
    """TensorNet takes 1 - beta in float32, which for 0.999 differs in the fifth digit."""
    beta1, beta2 = np.array(adam.betas, np.float32).tolist()
    return beta1, 1 - beta1, beta2, 1 - beta2, adam.eps


@Optimizer.register
@dataclass(frozen=True)
class TensorNetDenseAdagrad(Setting):
    """D and m start at 0, and G at `initial_accumulator`. A row's state is m, G and one D.

    D = grad_decay * D + 1
    G = grad_decay * G + g ** 2
    m += (g - m) * (1 - momentum)
    w -= lr * m / (sqrt(G / D) + eps)
    """

    lr: float = 0.01
    initial_accumulator: float = 0.0
    eps: float = 1e-8
    grad_decay: float = 1.0
    momentum: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            self._check(field.name)

    def _rule(self, dim: int) -> OptimizerKernelSpec:
        settings = (self.grad_decay, 1 - self.momentum, self.eps, self.initial_accumulator)
        return OptimizerKernelSpec(optimizers.TENSORNET_DENSE_ADAGRAD, 2 * dim + 1, settings)


Optimizer._UNLISTED = (Merge, TensorNetAdam, TensorNetDenseAdam, TensorNetDenseAdagrad)
"""None is a direct subclass of `Optimizer`, so users are offered none by name."""
