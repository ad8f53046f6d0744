"""The multi-gate mixture of experts (Ma and others, 2018)."""

from collections.abc import Sequence

import torch

from sparseloom.models.features import Features, concat_features
from sparseloom.models.layers import perceptron
from sparseloom.models.shapes import Shapes, width

_EXPERTS = 4
_TOWER_SIZE = 32


class MixtureOfExperts(torch.nn.Module):
    """For label t, tower_t(sum_e softmax(gate_t(x))_e * expert_e(x)), where x is the rows side by side."""

    def __init__(self, shapes: Shapes, hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        size = width(shapes)
        self.experts = torch.nn.ModuleList(perceptron(size, hidden, None) for _ in range(_EXPERTS))
        self.gates = torch.nn.Linear(size, labels * _EXPERTS)
        expert_size = hidden[-1] if hidden else size
        self.towers = torch.nn.ModuleList(perceptron(expert_size, [_TOWER_SIZE], 1) for _ in range(labels))

    def forward(self, features: Features) -> torch.Tensor:
        rows = concat_features(features)
        experts = torch.stack([expert(rows) for expert in self.experts], dim=1)  # [examples, experts, size]
        gates = torch.unflatten(self.gates(rows), 1, (-1, _EXPERTS)).softmax(dim=2)  # [examples, labels, experts]
        mixtures = (gates @ experts).unbind(1)  # For each label, [examples, size].
        return torch.cat([tower(mixture) for tower, mixture in zip(self.towers, mixtures, strict=True)], dim=1)
