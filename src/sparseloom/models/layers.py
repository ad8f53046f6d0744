"""The plain network that most models contain."""

from collections.abc import Sequence
from itertools import pairwise

import torch


def perceptron(inputs: int, hidden: Sequence[int], outputs: int | None, bias: bool = True) -> torch.nn.Sequential:
    """Return linear layers that each end in a ReLU; then, with a number of `outputs`, one that doesn't.

    `bias` says whether that last one has a bias. The others always do.
    """
    sizes = [inputs, *hidden]
    layers: list[torch.nn.Module] = []
    for size_in, size_out in pairwise(sizes):
        layers.append(torch.nn.Linear(size_in, size_out))
        layers.append(torch.nn.ReLU(inplace=True))
    if outputs:
        layers.append(torch.nn.Linear(sizes[-1], outputs, bias))
    return torch.nn.Sequential(*layers)
