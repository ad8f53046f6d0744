"""FTRL-Proximal. A row's state is z [dim] and n [dim]."""

from dataclasses import dataclass

from sparseloom.kernels.jit import Native
from sparseloom.kernels.simd import LANES, load, maximum, minimum, save, sqrt
from sparseloom.store.optimizers.base import (
    FLOAT32_MAX,
    LEAST_DIVISOR,
    Optimizer,
    OptimizerKernelSpec,
    clip,
    save_finite,
    update_rule,
)

CODE = 5


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan and others, 2013). z and n start at 0.

        z += g - (sqrt(n + g ** 2) - sqrt(n)) / lr * w
        n += g ** 2
        w = 0 if abs(z) <= l1 else -(z - sign(z) * l1) / ((beta + sqrt(n)) / lr + l2)

    w follows from z and n, so a row's first update all but forgets how it started or what was assigned to it.

    Args:
        lr: The learning rate, which the paper calls alpha.
        beta: Keeps a row's first steps small.
        l1: The factor of an L1 penalty, which holds weights at exactly 0.
        l2: The factor of an L2 penalty.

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

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(CODE, state_size=2 * dim, settings=(self.beta, self.l1, self.l2))


@update_rule(CODE)
def _update(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    beta = settings[0]
    l1 = settings[1]
    l2 = settings[2]
    if lr == 0:  # As at the start of a warm-up. The formula divides by it.
        return
    for k in range(0, dim, LANES):
        left = dim - k
        g = load(gradient, k, left)
        n_before = load(row, 2 * dim + k, left)
        n = minimum(n_before + g * g, FLOAT32_MAX)
        sigma = (sqrt(n) - sqrt(n_before)) / lr
        z = clip(load(row, dim + k, left) + g - sigma * load(row, k, left), FLOAT32_MAX)
        save(row, dim + k, left, z)
        save(row, 2 * dim + k, left, n)

        divisor = maximum((beta + sqrt(n)) / lr + l2, LEAST_DIVISOR)
        save_finite(row, k, left, (clip(z, l1) - z) / divisor)
