"""What a model is given."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import torch

from sparseloom.models.shapes import Shapes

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


class Matrix(Columns):
    """The same for a built-in model without sequences. Most take the whole matrix, and never ask for a column."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes) -> None:
        self.matrix, self._shapes = matrix, shapes

    def __missing__(self, name: str) -> torch.Tensor:
        self.update(columns := Columns(self.matrix, self._shapes))
        return columns[name]


def concat_features(features: Features) -> torch.Tensor:
    """All the columns side by side, as [rows, their dims added up]."""
    return features.matrix if isinstance(features, Columns) else torch.cat(list(features.values()), dim=1)
