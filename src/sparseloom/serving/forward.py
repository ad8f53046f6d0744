"""`Network.outputs` without what a built-in model doesn't need, which for one row takes longer than the model."""

import torch

from sparseloom.kernels.jit import Floats
from sparseloom.models.features import Columns, Shapes
from sparseloom.training.computation import Slice
from sparseloom.training.network import Network


class _OnDemand(Columns):
    """Most built-in models take the whole matrix, and never ask for a column."""

    def __init__(self, matrix: torch.Tensor, shapes: Shapes) -> None:
        self.matrix, self._shapes = matrix, shapes

    def __missing__(self, name: str) -> torch.Tensor:
        self.update(columns := Columns(self.matrix, self._shapes))
        return columns[name]


def predictions(network: Network, rows: Floats, part: Slice) -> Floats:
    # The full path also sets a new thread's number of PyTorch threads.
    if network._own or network._inputs.sequences or torch.get_num_threads() != 1:
        return network.outputs(rows, part).predictions
    with torch.inference_mode():
        outputs = network.module(_OnDemand(torch.from_numpy(part.lookup.pool(rows)), network._inputs.shapes))
        return network._head.predict(outputs.reshape(-1, network._labels))[1].numpy()
