"""The network of `models.layers.perceptron`, forwards and backwards, over a block of rows.

Its layers are an array of `LAYER` records. Each thread has a workspace, which holds the scratch of the products and
then, for each layer, its outputs and their gradients. The last layer has one output, and no bias or ReLU.
"""

import numpy as np

from sparseloom.arrays import Array
from sparseloom.kernels.dense import gemm
from sparseloom.kernels.dense.gemm import Matrix, add_product
from sparseloom.kernels.jit import inline, kernel
from sparseloom.kernels.simd import LANES, add_row, clear_row, copy_row, floats_at, if_positive, load, maximum, save
from sparseloom.kernels.work_queue import addresses

LAYER = np.dtype(
    [
        ("inputs", np.int64),
        ("outputs", np.int64),
        ("pitch", np.int64),  # Floats a row of its outputs.
        ("at", np.int64),  # Floats a row of all earlier layers' outputs and gradients.
        ("weight", np.int64),  # The address of [outputs, inputs].
        ("transposed", np.int64),
        ("bias", np.int64),
        ("of_weight", np.int64),  # The address of the first slice's gradient.
        ("of_bias", np.int64),
    ]
)
FORWARD, BACKWARD = range(2)
BLOCK = 22 * gemm.TILE_ROWS
"""Rows at once, whose outputs stay in a core's own cache until the backward pass."""


def lay_out(sizes: list[int]) -> tuple[Array, int]:
    """The layers between these sizes, still without addresses, and the floats of a workspace."""
    layers = np.zeros(len(sizes) - 1, LAYER)
    layers["inputs"], layers["outputs"] = sizes[:-1], sizes[1:]
    layers["pitch"] = (-(-layers["outputs"] // 16) | 1) * 16  # Odd cache lines, so that a column uses all the cache.
    layers["at"] = 2 * (np.cumsum(layers["pitch"]) - layers["pitch"])
    return layers, gemm.SCRATCH + 2 * BLOCK * int(layers["pitch"].sum())


@inline
def outputs_of(layers: Array, n: int, work: int) -> Matrix:
    return Matrix(work + 4 * (gemm.SCRATCH + BLOCK * layers[n].at), layers[n].pitch, 1)


@inline
def slopes_of(layers: Array, n: int, work: int) -> Matrix:
    """The loss's gradient by those outputs."""
    return Matrix(outputs_of(layers, n, work).address + 4 * BLOCK * layers[n].pitch, layers[n].pitch, 1)


@inline
def _forward(layers: Array, inputs: Matrix, rows: int, work: int) -> None:
    for n in range(len(layers)):
        layer, result, hidden = layers[n], outputs_of(layers, n, work), n < len(layers) - 1
        size, values = layer.outputs, floats_at(result.address)
        for r in range(rows):
            if hidden:
                copy_row(values, r * result.pitch, floats_at(layer.bias), 0, size)
            else:
                clear_row(values, r * result.pitch, size)
        add_product(result, inputs, Matrix(layer.transposed, size, 1), rows, layer.inputs, size, work)
        for r in range(rows * hidden):
            for k in range(0, size, LANES):
                at = r * result.pitch + k
                save(values, at, size - k, maximum(0, load(values, at, size - k)))  # NaN stays NaN.
        inputs = result


@inline
def clear_gradients(layers: Array, offset: int) -> None:
    """Those of the parameters, which for this slice lie `offset` bytes after the first's."""
    for n in range(len(layers)):
        clear_row(floats_at(layers[n].of_weight + offset), 0, layers[n].outputs * layers[n].inputs)
        if n < len(layers) - 1:
            clear_row(floats_at(layers[n].of_bias + offset), 0, layers[n].outputs)


@inline
def _backward(layers: Array, inputs: Matrix, of_inputs: Matrix, rows: int, work: int, offset: int) -> None:
    """From the last layer's slopes, add to the gradients of the parameters and of the inputs."""
    for n in range(len(layers) - 1, -1, -1):
        layer, slopes, size = layers[n], slopes_of(layers, n, work), layers[n].outputs
        own, values = floats_at(slopes.address), floats_at(outputs_of(layers, n, work).address)
        for r in range(rows * (n < len(layers) - 1)):
            for k in range(0, size, LANES):
                at = r * slopes.pitch + k
                save(own, at, size - k, if_positive(load(values, at, size - k), load(own, at, size - k)))
            add_row(floats_at(layer.of_bias + offset), 0, own, r * slopes.pitch, size)
        below, of_below = inputs, of_inputs
        if n:
            below, of_below = outputs_of(layers, n - 1, work), slopes_of(layers, n - 1, work)
            clear_row(floats_at(of_below.address), 0, rows * of_below.pitch)
        of_weight, transposed = (
            Matrix(layer.of_weight + offset, layer.inputs, 1),
            Matrix(slopes.address, 1, slopes.pitch),
        )
        add_product(of_weight, transposed, below, size, rows, layer.inputs, work)
        add_product(of_below, slopes, Matrix(layer.weight, layer.inputs, 1), rows, size, layer.inputs, work)


@inline
def _run(way: int, rows: int, layers: Array, inputs: Matrix, of_inputs: Matrix, work: int, offset: int) -> None:
    if way == FORWARD:
        _forward(layers, inputs, rows, work)
    else:
        _backward(layers, inputs, of_inputs, rows, work, offset)


@kernel
def entry(layers: Array) -> int:
    """The address of `_run`. It takes seconds to compile, which is then done once, and only for a model with layers."""
    some = len(layers)
    return int(addresses(_run, (layers, Matrix(some, some, some), Matrix(some, some, some), some, some))[0])
