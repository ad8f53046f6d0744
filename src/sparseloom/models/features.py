"""What a model is given."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

from sparseloom.models.shapes import Shapes

Features: TypeAlias = Mapping[str, torch.Tensor]
"""The embedded columns by name, each [examples, dim], or for a sequence, [examples, length, dim]."""


class Columns(dict[str, torch.Tensor]):
    """Features that are views of one matrix. A sequence's ids come oldest first, and are followed by zeros."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes, lengths: Features | None = None) -> None:
        parts = matrix.split_with_sizes([math.prod(shape) for shape in shapes.values()], 1)
        for (name, shape), part in zip(shapes.items(), parts, strict=True):
            self[name] = torch.unflatten(part, 1, shape) if len(shape) > 1 else part
        self.matrix = matrix
        self.lengths = lengths or {}
        """How many ids each sequence has, as int64 [examples]."""


class Matrix(Columns):
    """`Columns` that are cut only once one is asked for. Most built-in models take the whole matrix, and never ask."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes) -> None:
        self.matrix = matrix
        self._shapes = shapes

    def __missing__(self, name: str) -> torch.Tensor:
        columns = Columns(self.matrix, self._shapes)
        self.update(columns)
        return columns[name]


def concat_features(features: Features) -> torch.Tensor:
    """Return all the columns side by side, as [examples, their dims added up]."""
    if isinstance(features, Columns):
        return features.matrix
    return torch.cat(list(features.values()), dim=1)
