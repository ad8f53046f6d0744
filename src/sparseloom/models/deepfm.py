"""DeepFM (Guo and others, 2017)."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from sparseloom.models.features import Features, Shapes, joined
from sparseloom.models.fm import FactorizationMachine


class DeepFM(torch.nn.Module):
    """A factorization machine, plus a ReLU network over the same rows side by side."""

    def __init__(self, shapes: Shapes, hidden: Sequence[int]) -> None:
        super().__init__()
        self.fm = FactorizationMachine(shapes)
        sizes = [len(shapes) * self.fm.dim, *hidden]
        layers = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
        self.deep = torch.nn.Sequential(*layers, torch.nn.Linear(sizes[-1], 1, bias=False))

    def forward(self, features: Features) -> torch.Tensor:
        output: torch.Tensor = self.fm(features) + self.deep(joined(features))[:, 0]
        return output
