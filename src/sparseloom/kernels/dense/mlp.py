"""The network of `models.layers.perceptron`, forwards and backwards, over a block of examples.

Its layers are an array of `LAYER` records. Every layer but the last has a bias and a ReLU, and the last has one output.
Each thread has a workspace of floats:

    the products' scratch | layer 0's outputs | their gradients | layer 1's outputs | their gradients | ...

Outputs and gradients are each [BLOCK_SIZE, the layer's row_stride].
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, ceil_div
from sparseloom.kernels.dense import gemm
from sparseloom.kernels.dense.gemm import Matrix, add_product, row_of, transposed
from sparseloom.kernels.jit import inline, kernel
from sparseloom.kernels.memory import FLOATS_PER_LINE
from sparseloom.kernels.simd import LANES, add_row, clear_row, copy_row, floats_at, if_positive, load, maximum, save
from sparseloom.kernels.work_queue import addresses

LAYER = np.dtype(
    [
        ("inputs", np.int64),
        ("outputs", np.int64),
        ("row_stride", np.int64),  # The floats between two examples' outputs.
        ("floats_before", np.int64),  # For one example, in all earlier layers' outputs and gradients.
        # The rest are addresses. Those of gradients are the first slice's.
        ("weight", np.int64),  # [outputs, inputs]
        ("transposed", np.int64),  # [inputs, outputs]
        ("bias", np.int64),  # [outputs]
        ("grad_weight", np.int64),  # [outputs, inputs]
        ("grad_bias", np.int64),  # [outputs]
    ]
)
FORWARD = 0
BACKWARD = 1
BLOCK_SIZE = 22 * gemm.TILE_ROWS
"""Examples at once, whose outputs stay in a core's own cache until the backward pass."""


class Block(NamedTuple):
    """What a pass over a block of examples reads and writes."""

    layers: Array
    inputs: Matrix  # [examples, the first layer's inputs]
    grad_inputs: Matrix  # The same. The backward pass adds to it.
    workspace: int  # The address of this thread's.
    slice_offset_bytes: int  # From the first slice's parameter gradients to those of this block's slice.


def lay_out(sizes: list[int]) -> tuple[Array, int]:
    """Return the layers between these sizes, still without addresses, and the floats of a workspace."""
    layers = np.zeros(len(sizes) - 1, LAYER)
    layers["inputs"] = sizes[:-1]
    layers["outputs"] = sizes[1:]
    # An odd number of cache lines, so that a column uses all the cache.
    layers["row_stride"] = [(ceil_div(size, FLOATS_PER_LINE) | 1) * FLOATS_PER_LINE for size in sizes[1:]]
    floats_per_example = 2 * layers["row_stride"]
    layers["floats_before"] = np.cumsum(floats_per_example) - floats_per_example
    return layers, gemm.SCRATCH_FLOATS + BLOCK_SIZE * int(floats_per_example.sum())


@inline
def outputs_of(block: Block, n: int) -> Matrix:
    """Return layer n's outputs."""
    layer = block.layers[n]
    address = block.workspace + 4 * (gemm.SCRATCH_FLOATS + BLOCK_SIZE * layer.floats_before)
    return Matrix(address, layer.row_stride, 1)


@inline
def grad_outputs_of(block: Block, n: int) -> Matrix:
    """Return the loss's gradient by layer n's outputs."""
    return gemm.submatrix(outputs_of(block, n), BLOCK_SIZE, 0)


@inline
def clear_gradients(layers: Array, slice_offset_bytes: int) -> None:
    """Zero one slice's gradients of the parameters."""
    for n in range(len(layers)):
        layer = layers[n]
        clear_row(floats_at(layer.grad_weight + slice_offset_bytes), 0, layer.outputs * layer.inputs)
        if n < len(layers) - 1:
            clear_row(floats_at(layer.grad_bias + slice_offset_bytes), 0, layer.outputs)


@inline
def _relu(outputs: Matrix, num_examples: int, size: int) -> None:
    for i in range(num_examples):
        values = row_of(outputs, i)
        for k in range(0, size, LANES):
            save(values, k, size - k, maximum(0, load(values, k, size - k)))  # NaN stays NaN.


@inline
def _forward(block: Block, num_examples: int) -> None:
    """Compute every layer's outputs."""
    inputs = block.inputs
    for n in range(len(block.layers)):
        layer = block.layers[n]
        size = layer.outputs
        is_hidden = n < len(block.layers) - 1
        outputs = outputs_of(block, n)
        for i in range(num_examples):
            if is_hidden:
                copy_row(row_of(outputs, i), 0, floats_at(layer.bias), 0, size)
            else:
                clear_row(row_of(outputs, i), 0, size)
        weight = Matrix(layer.transposed, size, 1)
        add_product(outputs, inputs, weight, num_examples, layer.inputs, size, block.workspace)
        if is_hidden:
            _relu(outputs, num_examples, size)
        inputs = outputs


@inline
def _backward_relu_and_bias(block: Block, n: int, num_examples: int) -> None:
    """Take the gradient of layer n's outputs back through its ReLU, in place, and add that to its bias's."""
    size = block.layers[n].outputs
    grad_bias = floats_at(block.layers[n].grad_bias + block.slice_offset_bytes)
    outputs = outputs_of(block, n)
    grad_outputs = grad_outputs_of(block, n)
    for i in range(num_examples):
        values = row_of(outputs, i)
        gradient = row_of(grad_outputs, i)
        for k in range(0, size, LANES):
            save(gradient, k, size - k, if_positive(load(values, k, size - k), load(gradient, k, size - k)))
        add_row(grad_bias, 0, gradient, 0, size)


@inline
def _backward(block: Block, num_examples: int) -> None:
    """From the gradient of the last layer's outputs, add to those of the parameters and of the inputs."""
    last = len(block.layers) - 1
    for n in range(last, -1, -1):
        if n < last:
            _backward_relu_and_bias(block, n, num_examples)
        if n == 0:
            inputs = block.inputs
            grad_inputs = block.grad_inputs
        else:
            inputs = outputs_of(block, n - 1)
            grad_inputs = grad_outputs_of(block, n - 1)
            clear_row(row_of(grad_inputs, 0), 0, num_examples * grad_inputs.row_stride)

        layer = block.layers[n]
        weight = Matrix(layer.weight, layer.inputs, 1)
        grad_weight = Matrix(layer.grad_weight + block.slice_offset_bytes, layer.inputs, 1)
        grad_outputs = grad_outputs_of(block, n)
        scratch = block.workspace
        add_product(grad_weight, transposed(grad_outputs), inputs, layer.outputs, num_examples, layer.inputs, scratch)
        add_product(grad_inputs, grad_outputs, weight, num_examples, layer.outputs, layer.inputs, scratch)


@inline
def _run(direction: int, num_examples: int, block: Block) -> None:
    if direction == FORWARD:
        _forward(block, num_examples)
    else:
        _backward(block, num_examples)


@kernel
def entry(layers: Array) -> int:
    """Return the address of a function for `work_queue.call(address, (block,), FORWARD or BACKWARD, num_examples)`.

    The network takes seconds to compile. Called by its address, it is compiled once, and only for a model with layers.
    """
    number = len(layers)  # Only the types of this block matter.
    matrix = Matrix(number, number, number)
    function_address, _ = addresses(_run, (Block(layers, matrix, matrix, number, number),))
    return int(function_address)
