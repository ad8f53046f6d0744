"""DeepFM (Guo and others, 2017).

On a CPU, `runtime.fused` computes this instead. This module serves a GPU and export, so change both.
"""

from collections.abc import Sequence

import torch

from sparseloom.models.features import Features, concat_features
from sparseloom.models.fm import FactorizationMachine
from sparseloom.models.layers import perceptron
from sparseloom.models.shapes import Shapes


class DeepFM(torch.nn.Module):
    """A factorization machine, plus a ReLU network over the same rows side by side."""

    def __init__(self, shapes: Shapes, hidden: Sequence[int]) -> None:
        super().__init__()
        self.fm = FactorizationMachine(shapes)
        self.deep = perceptron(len(shapes) * self.fm.dim, hidden, 1, bias=False)

    def forward(self, features: Features) -> torch.Tensor:
        output: torch.Tensor = self.fm(features) + self.deep(concat_features(features))[:, 0]
        return output
