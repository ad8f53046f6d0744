"""The field-aware factorization machine (Juan and others, 2016).

On a CPU, `runtime.field_aware` computes this instead. This module serves a GPU and export, so change both.
"""

import torch

from sparseloom.models.features import Features, concat_features
from sparseloom.models.shapes import Shapes


class FieldAwareFactorizationMachine(torch.nn.Module):
    """bias + sum_i w_i + sum_{i<j} <v_ij, v_ji>, where column i's row is (w_i, v_i1, v_i2, ...).

    v_ii meets nothing. It has its place so that columns which share a table agree on what each part of a row is for.
    """

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.num_fields = len(shapes)
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def forward(self, features: Features) -> torch.Tensor:
        rows = torch.unflatten(concat_features(features), 1, (self.num_fields, -1))
        factors = torch.unflatten(rows[:, :, 1:], 2, (self.num_fields, -1))  # [examples, i, j, dim]
        pairs = (factors * factors.transpose(1, 2)).sum(dim=3)
        return self.bias + rows[:, :, 0].sum(dim=1) + pairs.triu(1).sum(dim=(1, 2))
