"""The plain network that most models contain."""

from collections.abc import Sequence
from itertools import pairwise

import torch


def perceptron(inputs: int, hidden: Sequence[int], outputs: int | None, bias: bool = True) -> torch.nn.Sequential:
    """Linear layers that each end in a ReLU; then, with a number of `outputs`, one that doesn't."""
    sizes = [inputs, *hidden]
    layers = [part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True))]
    return torch.nn.Sequential(*layers, *([torch.nn.Linear(sizes[-1], outputs, bias)] if outputs else []))
