"""What every optimizer is made of: a class of settings, and one or more compiled update rules."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from sparseloom.kernels.jit import Native, inline
from sparseloom.kernels.simd import maximum, minimum, save
from sparseloom.store.settings import Setting

UpdateRule: TypeAlias = Callable[[Native, Native, int, Native, Native], None]

UPDATE_RULES: dict[int, UpdateRule] = {}
"""Every optimizer's rules, by code."""

FLOAT32_MAX = np.finfo(np.float32).max
LEAST_DIVISOR = np.finfo(np.float32).tiny
"""With eps = 0, a zero gradient must still give a zero step."""


class OptimizerKernelSpec(NamedTuple):
    """An optimizer as the kernels see it, for a table of one dim."""

    code: int
    """Which update rule to run. State dicts store it, and rows whose codes differ have states of different meanings."""
    state_size: int
    """Floats of state that follow a row's weights."""
    settings: tuple[float, ...]
    """Up to five numbers, which the rule gets as float32s."""
    initial_state: float = 0.0
    """Every float of a new row's state."""


class Optimizer(Setting):
    """An optimizer's settings. A subclass is a frozen dataclass that checks its fields and defines `_kernel_spec`."""

    lr: float

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        raise NotImplementedError


def kernel_spec(optimizer: Optimizer, dim: int) -> OptimizerKernelSpec:
    """Return an optimizer's rule, state and settings for rows of `dim` weights."""
    return optimizer._kernel_spec(dim)


def update_rule(code: int) -> Callable[[UpdateRule], UpdateRule]:
    """Compile a function into the optimizer step, for the tables whose `OptimizerKernelSpec` has this code.

    The function takes `(row, gradient, dim, lr, settings)` and updates one row in place:

        row       [dim + state_size]  a pointer to the weights, which the state follows
        gradient  [dim]               a pointer to the sum of the row's gradients in this step
        lr                            this step's learning rate, as float32
        settings  [5]                 a tuple of the spec's settings

    It is written with `kernels.simd`, and nothing checks its bounds. A code must never change once it is released.
    """

    def register(function: UpdateRule) -> UpdateRule:
        if code in UPDATE_RULES:
            raise ValueError(f"The code {code} is taken. Give {function.__name__} {max(UPDATE_RULES) + 1} or more.")
        UPDATE_RULES[code] = inline(function)
        return UPDATE_RULES[code]

    return register


@inline
def clip(vector: Native, bound: Native) -> Native:
    return maximum(minimum(vector, bound), -bound)


@inline
def save_finite(row: Native, at: int, left: int, vector: Native) -> None:
    """Do `simd.save`, saturating at float32's largest value, so that no finite gradients make a row infinite."""
    save(row, at, left, clip(vector, FLOAT32_MAX))
