"""The user tower's dense parameters: as they are stored, and padded as the kernels take them."""

import math
from collections.abc import Sequence

import numpy as np

from sparseloom.arrays import Array, Floats
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.dense.lines import LINE
from sparseloom.kernels.dense.matrix import Matrix, in_whole_lines
from sparseloom.kernels.dense.two_tower import NUM_INPUTS, Parameters
from sparseloom.repro import seeds

AGE_SCALE = 8.0
"""An age's weight is exp(this * its parameter), so that it can move as far as it must at the layers' learning rate.

It is a power of two, so scaling a sum of slices' gradients gives the bits of scaling each.
"""
_FIRST_DECAY = 1.0
_MOST_AGE_EXPONENT = 30.0


def row_stride(width: int) -> int:
    """Return the floats from one row of a matrix to the next: an odd number of lines, which uses all the cache."""
    return (in_whole_lines(width) // LINE | 1) * LINE


def zeros(shape: tuple[int, ...]) -> Floats:
    """Return zeros that start on a cache line."""
    array = memory.empty(shape, np.float32)
    array.fill(0)
    return array


class ParameterLayout:
    """Where each parameter, or its gradient, lies in a flat array with padding.

    The stored parameters are:

        ages            [history length], newest first
        output.bias     [dim]
        hidden.weight   [3 * dim, hidden]     these three only with a hidden layer
        hidden.bias     [hidden]
        output.weight   [hidden, dim]
    """

    def __init__(self, dim: int, hidden: int, history_length: int) -> None:
        self.dim = dim
        self.width = in_whole_lines(dim)
        self.hidden = hidden
        self.hidden_width = in_whole_lines(hidden)
        self.history_length = history_length

        self.shapes: dict[str, tuple[int, ...]] = {"ages": (history_length,), "output.bias": (dim,)}
        if hidden:
            self.shapes["hidden.weight"] = (NUM_INPUTS * dim, hidden)
            self.shapes["hidden.bias"] = (hidden,)
            self.shapes["output.weight"] = (hidden, dim)

        self._padded_shapes = {
            "ages": (1, row_stride(history_length)),
            "hidden.weight": (NUM_INPUTS * self.width, row_stride(hidden)),
            "hidden.bias": (1, row_stride(hidden)),
            "output.weight": (self.hidden_width, row_stride(dim)),
            "output.bias": (1, row_stride(dim)),
        }
        self._offsets = {}
        self.num_floats = 0
        for name, shape in self._padded_shapes.items():
            self._offsets[name] = self.num_floats
            self.num_floats += math.prod(shape)

    def first_values(self, seed: int) -> dict[str, Floats]:
        """Return what the parameters start as. The layer adds nothing at first, and an item counts less with age."""

        def uniform(name: str, bound: float) -> Floats:
            shape = self.shapes[name]
            draws = seeds.uniform(math.prod(shape), seeds.stream(seed, "dense", name))
            return np.asarray((2 * draws - 1) * bound, np.float32).reshape(shape)

        values: dict[str, Floats] = {name: np.zeros(shape, np.float32) for name, shape in self.shapes.items()}
        values["ages"][:] = [-_FIRST_DECAY * math.log(1 + age) / AGE_SCALE for age in range(self.history_length)]
        values["output.bias"] = uniform("output.bias", 0.01)  # It is all that a user without a history has.
        if self.hidden:
            values["hidden.weight"] = uniform("hidden.weight", 1 / math.sqrt(NUM_INPUTS * self.dim))
        return values

    def pack(self, weights: Sequence[Floats], flat: Floats) -> None:
        """Write the stored parameters to a flat array whose padding is zeros."""
        for (name, shape), array in zip(self.shapes.items(), weights, strict=True):
            if array.shape != shape:
                raise InputError(f'The model\'s "{name}" is {list(shape)}, but the stored one is {list(array.shape)}.')
            view = self._unpadded(flat, name)
            view[...] = array.reshape(view.shape)
        ages = self._unpadded(flat, "ages")
        exponents = np.clip(AGE_SCALE * ages, -_MOST_AGE_EXPONENT, _MOST_AGE_EXPONENT)
        ages[:] = [math.exp(exponent) for exponent in exponents.tolist()]  # NumPy's bits vary with the processor.

    def unpack_gradients(self, flat: Floats, gradients: Sequence[Floats]) -> None:
        """Write the stored parameters' gradients, from those that a kernel has given."""
        self._unpadded(flat, "ages")[:] *= AGE_SCALE
        for name, gradient in zip(self.shapes, gradients, strict=True):
            view = self._unpadded(flat, name)
            gradient.reshape(view.shape)[...] = view

    def matrices(self, flat: Floats) -> Parameters:
        """Return the parts of a flat array by their addresses."""
        address = memory.address(flat)
        matrices = []
        for name, (num_rows, stride) in self._padded_shapes.items():
            matrices.append(Matrix(address + 4 * self._offsets[name], stride if num_rows > 1 else 0, 1))
        return Parameters(*matrices)

    def padded(self, flat: Floats, name: str) -> Floats:
        """Return one parameter's part of a flat array, as [rows, row stride]."""
        shape = self._padded_shapes[name]
        return flat[self._offsets[name] :][: math.prod(shape)].reshape(shape)

    def _unpadded(self, flat: Floats, name: str) -> Array:
        padded = self.padded(flat, name)
        if name == "hidden.weight":
            return padded.reshape(NUM_INPUTS, self.width, -1)[:, : self.dim, : self.hidden]
        if name == "output.weight":
            return padded[: self.hidden, : self.dim]
        return padded[0, : self.shapes[name][0]]
