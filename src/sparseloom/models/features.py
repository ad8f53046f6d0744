"""What a model is given."""

from collections.abc import Mapping
from typing import TypeAlias

import torch

from sparseloom.errors import InputError

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
"""Each column's shape for one example: `(dim,)`."""

Features: TypeAlias = Mapping[str, torch.Tensor]


class Columns(dict[str, torch.Tensor]):
    """Features that are views of one matrix."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes) -> None:
        super().__init__(zip(shapes, matrix.split_with_sizes([dim for (dim,) in shapes.values()], 1), strict=True))
        self.matrix = matrix


def joined(features: Features) -> torch.Tensor:
    """All the columns side by side, as [rows, their dims added up]."""
    return features.matrix if isinstance(features, Columns) else torch.cat(list(features.values()), dim=1)


def common_dim(shapes: Shapes, model: str) -> int:
    dims = {dim for (dim,) in shapes.values()}
    if len(dims) > 1 or min(dims) < 2:
        raise InputError(f"{model} needs one --dim of at least 2 for all columns, not {sorted(dims)}.")
    return dims.pop()
