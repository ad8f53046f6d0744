"""A network's whole step for one *block*: the examples of a slice, or of a part of a very large one.

    load the fields        a vector for each distinct id                  field_io.py
    first layers           for the whole block, to share the most ids     first_layer.py, and fm_term.py
    for each chunk:        few enough examples to stay in a core's cache
        the other parts, the loss, and those parts backwards
    first layers, backwards

Which parts there are is up to the programs that `runtime.fused` writes for each model.
"""

from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.kernels.dense import program
from sparseloom.kernels.dense.field_io import Inputs, load_fields, point_at_gradients
from sparseloom.kernels.dense.lines import LINE, line_of, save_whole
from sparseloom.kernels.dense.loss import Target, loss_and_gradient, sigmoid
from sparseloom.kernels.dense.program import assign, resolve, run
from sparseloom.kernels.jit import Native, f32, i64, inline, u64
from sparseloom.kernels.simd import floats_at, int64s_at
from sparseloom.kernels.work_queue import parallel_kernel

MAX_EXAMPLES = 1024

# A workspace starts with a frame, and then has these, in bytes from its start.
OUTPUTS = 8 * program.FRAME_WORDS
"""The block's float32 outputs. They start as the bias, and each term of the model adds to them."""
GRAD_OUTPUTS = OUTPUTS + 4 * MAX_EXAMPLES
FIELD_RECORDS = GRAD_OUTPUTS + 4 * MAX_EXAMPLES

# The columns of `Results.stats`.
LOSS = 0
SUM_ABS_OUTPUT = 1
SUM_SQUARED_GRADIENTS = 2


class Model(NamedTuple):
    """A network, with its weights. Its programs are given by their addresses."""

    field_words: Ints  # The `Field`s, as a program's words.
    weights: int  # The address of the packed parameters.
    backward_weights: int
    bias_offset: int  # Of the output's bias among them, in floats.
    chunk_examples: int
    block_forward: int
    block_clearing: int  # Scoring needs neither this nor the backward ones.
    chunk_forward: int
    chunk_backward: int
    block_backward: int


class Batch(NamedTuple):
    """How a batch is cut into blocks, and in training its labels."""

    block_offsets: Ints  # [blocks + 1]: block b has the examples from block_offsets[b] to block_offsets[b + 1].
    labels: Floats  # [examples]
    loss_weights: Floats  # [examples]
    shifts: Floats  # [examples], or empty: as in `Slices`.


class Results(NamedTuple):
    """What `compute` writes. Scoring has only `outputs`, and training all the others."""

    outputs: Floats  # [2, examples]: logits or values, and then predictions.
    stats: Array  # [blocks, 3] of float64
    grad_weights: Floats  # [blocks, packed floats]
    grad_vectors: Floats  # `num_zeros` zeros, and then an equal share for each block.
    num_zeros: int
    vector_offsets: Indices  # [fields, examples], as in `BagGradients`.


@inline
def _predict(target: Target, outputs: Native, start: int, stop: int, results: Floats) -> None:
    for example in range(start, stop):
        raw = f32(target.offset) + f32(target.scale) * outputs[example - start]
        results[0, u64(example)] = raw
        results[1, u64(example)] = sigmoid(np.float64(raw)) if target.binary else raw


@inline
def _start_frame(workspace: int, model: Model, results: Results, block: int, num_examples: int) -> None:
    """Give the programs' variables their values for a block, and lay its `Field`s out."""
    num_blocks = max(len(results.stats), 1)
    vectors_before = results.num_zeros + block * ((len(results.grad_vectors) - results.num_zeros) // num_blocks)
    frame = int64s_at(workspace)
    assign(frame, 0, 0)
    assign(frame, program.WORKSPACE, workspace)
    assign(frame, program.WEIGHTS, model.weights)
    assign(frame, program.BACKWARD_WEIGHTS, model.backward_weights)
    assign(frame, program.GRAD_WEIGHTS, i64(results.grad_weights.ctypes.data) + block * results.grad_weights.strides[0])
    assign(frame, program.GRAD_VECTORS, i64(results.grad_vectors.ctypes.data) + 4 * vectors_before)
    assign(frame, program.NUM_EXAMPLES, num_examples)
    for k in range(len(model.field_words)):
        int64s_at(workspace + FIELD_RECORDS)[k] = resolve(frame, model.field_words[k])


@parallel_kernel
def compute(
    block: int,
    thread_id: int,
    model: Model,
    target: Target,
    inputs: Inputs,
    batch: Batch,
    results: Results,
    workspaces: Floats,
) -> None:
    """Train on one block, or score it. `workspaces` is [threads, floats]."""
    training = len(results.stats) > 0
    start = batch.block_offsets[block]
    stop = batch.block_offsets[block + 1]
    workspace = i64(workspaces.ctypes.data) + thread_id * workspaces.strides[0]
    _start_frame(workspace, model, results, block, stop - start)
    frame = int64s_at(workspace)
    outputs = floats_at(workspace + OUTPUTS)
    grad_weights = floats_at(resolve(frame, program.GRAD_WEIGHTS))

    if start == stop:  # Under --negative-rate, a slice may keep no examples.
        if training:
            for k in range(0, results.grad_weights.shape[1], LINE):
                save_whole(grad_weights, k, line_of(0))
        return

    load_fields(workspace + FIELD_RECORDS, inputs, block, start, stop, training)
    for i in range(stop - start):
        outputs[i] = floats_at(model.weights)[model.bias_offset]
        if len(batch.shifts):
            outputs[i] += batch.shifts[u64(start + i)]
    run(model.block_forward, workspace)
    if training:
        run(model.block_clearing, workspace)

    total_loss = 0.0
    sum_abs_output = 0.0
    grad_bias = 0.0
    for first in range(0, stop - start, model.chunk_examples):
        size = min(model.chunk_examples, stop - start - first)
        assign(frame, program.CHUNK_START, first)
        assign(frame, program.CHUNK_SIZE, size)
        run(model.chunk_forward, workspace)
        if not training:
            continue

        for i in range(first, first + size):
            label = np.float64(batch.labels[u64(start + i)])
            loss, derivative = loss_and_gradient(target, np.float64(outputs[i]), label)
            loss_weight = target.weight * batch.loss_weights[u64(start + i)]
            floats_at(workspace + GRAD_OUTPUTS)[i] = loss_weight * derivative
            total_loss += loss_weight * loss
            sum_abs_output += abs(outputs[i])
            grad_bias += loss_weight * derivative
            if len(batch.shifts):
                batch.shifts[u64(start + i)] = loss_weight * derivative
        run(model.chunk_backward, workspace)

    if not training:
        _predict(target, outputs, start, stop, results.outputs)
    else:
        run(model.block_backward, workspace)
        grad_weights[model.bias_offset] = grad_bias
        results.stats[block, LOSS] = total_loss
        results.stats[block, SUM_ABS_OUTPUT] = sum_abs_output
        results.stats[block, SUM_SQUARED_GRADIENTS] = point_at_gradients(
            workspace + FIELD_RECORDS, start, stop, results.grad_vectors, results.vector_offsets
        )
