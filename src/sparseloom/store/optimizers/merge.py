"""The rule by which running statistics take in a push. See `store.statistics`.

A row and its gradient are both a run of slots. A slot holds a count, a mean and a variance, and the row uses only its
first. Those are float64 and rows are float32, so the bits of each are held as `LIMBS` whole numbers.
"""

from dataclasses import dataclass

import numpy as np

from sparseloom.kernels.jit import Native, f32, inline, u64
from sparseloom.store.optimizers.base import Optimizer, OptimizerKernelSpec, update_rule

CODE = 6

LIMBS = 3
LIMB_BITS = 22
LIMB_MASK = (1 << LIMB_BITS) - 1
SLOT_FLOATS = 3 * LIMBS
_COUNT = 0
_MEAN = LIMBS
_VARIANCE = 2 * LIMBS


@dataclass(frozen=True)
class Merge(Optimizer):
    """Merges pushed moments into the row's. These count as `max_count` examples at most, unless it is 0."""

    _OFFERED = False
    lr = 1.0

    max_count: float = 0.0

    def __post_init__(self) -> None:
        self._check("max_count")

    def _kernel_spec(self, dim: int) -> OptimizerKernelSpec:
        return OptimizerKernelSpec(CODE, state_size=0, settings=(self.max_count,))


@inline
def _unpack(floats: Native, at: int) -> Native:
    bits = u64(0)
    for limb in range(LIMBS):
        bits |= u64(floats[at + limb]) << u64(LIMB_BITS * limb)
    return u64(bits).view(np.float64)


@inline
def _pack(floats: Native, at: int, value: Native) -> None:
    bits = np.float64(value).view(np.uint64)
    for limb in range(LIMBS):
        floats[at + limb] = f32((bits >> u64(LIMB_BITS * limb)) & u64(LIMB_MASK))


@update_rule(CODE)
def _update(row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
    if dim < SLOT_FLOATS:
        return
    max_count = settings[0]
    count = _unpack(row, _COUNT)
    mean = _unpack(row, _MEAN)
    variance = _unpack(row, _VARIANCE)

    for slot in range(0, dim - SLOT_FLOATS + 1, SLOT_FLOATS):
        new_count = _unpack(gradient, slot + _COUNT)
        if new_count > 0:  # As in `Moments.merged`.
            old_share = count / (count + new_count)
            new_share = new_count / (count + new_count)
            gap = _unpack(gradient, slot + _MEAN) - mean
            new_variance = _unpack(gradient, slot + _VARIANCE)
            variance = old_share * variance + new_share * new_variance + old_share * new_share * gap * gap
            mean += new_share * gap
            count += new_count

    _pack(row, _COUNT, min(count, max_count) if max_count else count)
    _pack(row, _MEAN, mean)
    _pack(row, _VARIANCE, variance)
