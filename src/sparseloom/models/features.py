"""What a model is given."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

from sparseloom.errors import InputError

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""Each column's shape for one example: `(dim,)`, or `(length, dim)` for a sequence."""

Features: TypeAlias = Mapping[str, torch.Tensor]


class Columns(dict[str, torch.Tensor]):
    """Features that are views of one matrix. A sequence's ids come oldest first, and are followed by zeros."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes, lengths: Features | None = None) -> None:
        parts = matrix.split_with_sizes([math.prod(shape) for shape in shapes.values()], 1)
        for (name, shape), part in zip(shapes.items(), parts, strict=True):
            self[name] = torch.unflatten(part, 1, shape) if len(shape) > 1 else part
        self.matrix = matrix
        self.lengths = lengths or {}
        """How many ids each sequence has, as int64 [rows]."""


def joined(features: Features) -> torch.Tensor:
    """All the columns side by side, as [rows, their dims added up]."""
    return features.matrix if isinstance(features, Columns) else torch.cat(list(features.values()), dim=1)


def width(shapes: Shapes) -> int:
    """Of the joined columns."""
    return sum(map(math.prod, shapes.values()))


def common_dim(shapes: Shapes, model: str) -> int:
    dims = {dim for (dim,) in shapes.values()}
    if len(dims) > 1 or min(dims) < 2:
        raise InputError(f"{model} needs one --dim of at least 2 for all columns, not {sorted(dims)}.")
    return dims.pop()
