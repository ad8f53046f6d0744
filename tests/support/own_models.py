"""Modules as users write them, where workers can import them."""

import random

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

import sparseloom as sl


class Regularised(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        width = sum(int(np.prod(shape)) for shape in shapes.values())
        self.norm = sl.nn.GlobalNorm(width, max_count=3000)
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def inputs(self, features):
        return self.norm(torch.cat([each.flatten(1) for each in features.values()], dim=1))

    def forward(self, features):
        return self.layers(self.inputs(features))


class Checkpointed(Regularised):
    def forward(self, features):
        return checkpoint(self.layers, self.inputs(features), use_reentrant=False)


class EveryGenerator(Regularised):
    def forward(self, features):
        return super().forward(features) + 0.1 * (random.random() + np.random.rand())  # noqa: NPY002


class SeldomRandom(Regularised):
    """It draws nothing in a trial on a few rows."""

    def forward(self, features):
        hidden = self.layers[0](self.inputs(features))
        return self.layers[2](self.layers[1](hidden) if len(hidden) > 60 else hidden)


class LeavesNotes(Regularised):
    def forward(self, features):
        self.hidden = self.layers[0](self.inputs(features))
        return self.layers[2](self.hidden)

    def loss(self, outputs, labels):
        return (outputs.sigmoid() - labels).square() + 0.1 * self.hidden.square().mean(dim=1, keepdim=True)
