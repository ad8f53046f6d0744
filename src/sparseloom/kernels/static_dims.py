"""The common dims as compile-time constants, which halves the time of a loop over short rows.

A kernel takes a `static_dim` from `static_dim_of` and calls `known_dim(static_dim, dim)`. Numba compiles it, and caches
it on disk, once for each common dim that is used and once for all the others.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import intrinsic

from sparseloom.arrays import Array, Ints
from sparseloom.kernels.jit import Native

StaticDim: TypeAlias = Array | None
"""An empty array whose type stands for a dim, or None if the dim is only known when the kernel runs."""

# Numba specialises on types, and a record's size is part of its type.
_STATIC_DIMS = {dim: np.zeros(0, [("bytes", np.uint8, (dim,))]) for dim in (1, 8, 16, 32, 64)}


def static_dim_of(dims: Ints) -> StaticDim:
    """Return the static dim of tables with these dims, which is None unless all have the same common one."""
    distinct = set(dims.tolist())
    if len(distinct) != 1:
        return None
    return _STATIC_DIMS.get(distinct.pop())


def _known_dim(_: Any, static_dim: Any, dim: Any) -> Any:
    """Return `dim`, as a constant if there is a `static_dim`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if static_dim == types.none:
            return values[1]
        return context.get_constant(types.int64, static_dim.dtype.size)

    return types.int64(static_dim, types.int64), generate


known_dim: Native = intrinsic(_known_dim)
