"""A model of your own, with dropout and GlobalNorm, trained on Ray. It has the bits that one process would give.

    python examples/ray_model.py clicks.csv runs/ray

It joins the cluster that RAY_ADDRESS names, or starts one here. Every node must see this file, the data and the run.
"""

import sys

import torch

import sparseloom as sl

SETTINGS = {"epochs": 3, "batch_size": 1024, "slice_size": 200}


class Ranker(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        width = sum(dim for (dim,) in shapes.values())
        self.layers = torch.nn.Sequential(
            sl.nn.GlobalNorm(width, max_count=10_000),
            torch.nn.Linear(width, 64),
            torch.nn.ReLU(),
            torch.nn.Dropout(0.1),
            torch.nn.Linear(64, 1),
        )

    def forward(self, features):
        return self.layers(torch.cat(list(features.values()), dim=1))


if __name__ == "__main__":
    data, out = sys.argv[1:]
    # Workers are sent the model's name and import it, which they couldn't from __main__.
    model = sl.train(data, out=out, model="ray_model:Ranker", engine="ray", workers=2, shards=2, **SETTINGS)
    print(f"fingerprint {model.fingerprint}")
