"""The common dims as compile-time constants, which halves the time of a loop over short rows.

A kernel takes a `width` from `width_of` and calls `known_dim(width, dim)`. Numba compiles it, and caches it on disk,
once for each common dim that is used and once for all the others.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.jit import Native

Width: TypeAlias = Array | None

# Numba specialises on types, and a record's size is part of its type.
_WIDTHS = {dim: np.zeros(0, [("bytes", np.uint8, (dim,))]) for dim in (1, 8, 16, 32, 64)}


def width_of(dims: Ints) -> Width:
    distinct = set(dims.tolist())
    return _WIDTHS.get(distinct.pop()) if len(distinct) == 1 else None


def _known_dim(_: Any, width: Any, dim: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return values[1] if width == types.none else context.get_constant(types.int64, width.dtype.size)

    return types.int64(width, types.int64), generate


known_dim: Native = intrinsic(_known_dim)
