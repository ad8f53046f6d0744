"""The shapes of what a model is given."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from sparseloom.errors import InputError

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""Each column's shape for one example: `(dim,)`, or `(length, dim)` for a sequence."""

# The sizes that no flag sets, which a model's module and its fused step share.
NUM_CROSSES = 3
CROSS_RANK = 64
DLRM_BOTTOM_SIZE = 64

_MOST_FIELD_AWARE_FLOATS = 1 << 18
"""In one example's rows. They then fill a core's cache, and a batch of 4,096 can take 4 GB for them alone."""


def width(shapes: Shapes) -> int:
    """Return how many values an example has, with its columns side by side."""
    return sum(map(math.prod, shapes.values()))


def common_dim(shapes: Shapes, model: str) -> int:
    """Return the dim that all columns have. Refuse any other shapes, in the name of `model`."""
    dims = {dim for (dim,) in shapes.values()}
    if len(dims) > 1 or min(dims) < 2:
        raise InputError(f"{model} needs one --dim of at least 2 for all columns, not {sorted(dims)}.")
    return dims.pop()


def field_aware_row_size(num_fields: int, dim: int) -> int:
    """Return the weights in a row of `ffm`: a linear one, and `dim` factors for each field. Refuse too many."""
    row_size = 1 + num_fields * dim
    if num_fields * row_size <= _MOST_FIELD_AWARE_FLOATS:
        return row_size
    largest_dim = (_MOST_FIELD_AWARE_FLOATS // num_fields - 1) // num_fields
    lower_dim = f"Lower --dim to {largest_dim}, choose" if largest_dim > 0 else "Choose"
    raise InputError(
        f"ffm pairs every column with every other, so {num_fields:,} columns at --dim {dim} give an example "
        f"{num_fields * row_size:,} weights, and it can take {_MOST_FIELD_AWARE_FLOATS:,}. {lower_dim} fewer columns "
        "with --features, or use --model fm."
    )
