"""The two-tower model: users' and items' vectors, and one slice's sampled softmax with all its gradients.

    inputs = dropout([weighted mean of the history + the user's features, newest item, plain mean of the history])
    user   = normalize(inputs[0] + relu(inputs @ hidden_weight + hidden_bias) @ output_weight + output_bias)
    item   = normalize(the sum of its id's row and its features' rows)
    loss   = -log softmax(user . item / temperature - log(chance that the item is a candidate))[target]

A slice's *candidates* are its distinct target items. Those in an example's history are left out of its softmax.
Every matrix here has rows of whole lines, padded with zeros. `width` is the dim in whole lines.
"""

import math
from typing import NamedTuple

import numpy as np

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.kernels.dense.lines import LINE, line_of, load_line, save_whole, sum_line, where_positive
from sparseloom.kernels.dense.matrix import Matrix, row_of, submatrix, transpose, transposed
from sparseloom.kernels.dense.operation import invoke
from sparseloom.kernels.embedding.pool import prefetch_values
from sparseloom.kernels.jit import Native, f32, i64, inline
from sparseloom.kernels.simd import LANES, broadcast, floats_at, load, save, sum_lanes
from sparseloom.kernels.work_queue import parallel_kernel

CHUNK = 128
"""The examples that go through the model together, so that their matrices stay in a core's cache."""
NUM_INPUTS = 3
LEAST_SQUARED_NORM = 1e-12

_SQUARINGS = 5
_AGES_AHEAD = 3


class Bags(NamedTuple):
    """Bag b is the weighted sum of the rows that start at `row_offsets[offsets[b] : offsets[b + 1]]`."""

    offsets: Ints
    row_offsets: Ints
    weights: Floats


class Users(NamedTuple):
    """What the user tower reads of each example."""

    history_offsets: Ints  # [examples + 1]
    history_rows: Ints  # [items in histories], oldest first: where each one's row starts.
    features: Bags


class Parameters(NamedTuple):
    """The dense parameters, or their gradients. A vector is a matrix whose rows are all the same one."""

    age_weights: Matrix  # [history length], newest first. As a gradient, that of their logarithms.
    hidden_weight: Matrix  # [NUM_INPUTS * width, hidden]
    hidden_bias: Matrix
    output_weight: Matrix  # [hidden, width]
    output_bias: Matrix


class Model(NamedTuple):
    dim: int
    width: int
    hidden: int  # In whole lines. It may be 0.
    parameters: Parameters
    multiply: int  # The address of `product.multiply`.


class Softmax(NamedTuple):
    """What training needs besides the users. Candidates are numbered through all the slices."""

    slice_offsets: Ints  # [slices + 1], of examples.
    candidate_offsets: Ints  # [slices + 1]
    items: Bags  # By candidate.
    corrections: Floats  # [candidates]: 1 / the chance of being one.
    targets: Ints  # [examples]: each one's place among its slice's candidates.
    seen: Ints  # [items in histories]: the same, or -1 for one that isn't a candidate.
    loss_weights: Floats  # [examples]
    dropout_offsets: Ints  # [examples]: where each one's mask starts in `Backward.dropout_masks`.
    sum_offsets: Ints  # [slices + 1], of the slices' distinct items in histories.
    sum_indices: Ints  # [items in histories]: each one's place among those.


class Backward(NamedTuple):
    """What only training needs of the model."""

    inverse_temperature: float
    dropout_masks: Floats
    hidden_weight_transposed: Matrix
    output_weight_transposed: Matrix


class Gradients(NamedTuple):
    """What training writes."""

    users: Matrix  # [examples, width], by the sum of the user's features.
    items: Matrix  # [candidates, width], by the sum of the item's rows.
    histories: Matrix  # [distinct items in each slice's histories, width]
    parameters: Parameters  # The first slice's. All slices' start as zeros.
    floats_per_slice: int
    stats: Array  # [slices, 2] of float64: the loss, and the sum of the squares of the first three.


class Scratch(NamedTuple):
    """Each is [threads, rows, row stride]."""

    inputs: Floats  # [CHUNK, NUM_INPUTS * width]. Last of all it takes their gradients.
    hidden: Floats  # [CHUNK, hidden]
    users: Floats  # [CHUNK, width]


class TrainingScratch(NamedTuple):
    """Each is [threads, rows, row stride]."""

    grad_hidden: Floats  # [CHUNK, hidden]
    grad_users: Floats  # [CHUNK, width]
    scores: Floats  # [CHUNK, candidates]. They become their own gradients.
    items: Floats  # [candidates, width]
    items_transposed: Floats
    corrections: Floats  # [1, candidates]
    inverse_norms: Floats  # [2, candidates or CHUNK]: the items', and the users'.
    age_slopes: Floats  # [1, history length]


# Rows.


@inline
def _matrix_of(scratch: Floats, thread_id: int) -> Matrix:
    return Matrix(i64(scratch.ctypes.data) + thread_id * scratch.strides[0], scratch.shape[2], 1)


@inline
def _at(floats: Floats, offset: int) -> Native:
    return floats_at(i64(floats.ctypes.data) + 4 * offset)


@inline
def _clear(target: Native, width: int) -> None:
    for k in range(0, width, LINE):
        save_whole(target, k, line_of(0))


@inline
def _write_scaled(target: Native, source: Native, factor: Native, width: int) -> None:
    for k in range(0, width, LINE):
        save_whole(target, k, load_line(source, k) * line_of(factor))


@inline
def _add_scaled(target: Native, source: Native, factor: Native, width: int) -> None:
    for k in range(0, width, LINE):
        save_whole(target, k, load_line(target, k) + load_line(source, k) * line_of(factor))


@inline
def _multiply_by(target: Native, factors: Native, width: int) -> None:
    for k in range(0, width, LINE):
        save_whole(target, k, load_line(target, k) * load_line(factors, k))


@inline
def _dot(left: Native, right: Native, width: int) -> Native:
    sums = line_of(0)
    for k in range(0, width, LINE):
        sums = sums + load_line(left, k) * load_line(right, k)
    return sum_line(sums)


@inline
def _add_embedding(target: Native, embedding: Native, factor: Native, dim: int) -> None:
    """Add a multiple of a table's row, which has no padding."""
    in_lines = dim - dim % LINE
    _add_scaled(target, embedding, factor, in_lines)
    for k in range(in_lines, dim, LANES):
        save(target, k, LANES, load(target, k, LANES) + load(embedding, k, dim - k) * factor)


@inline
def _dot_embedding(vector: Native, embedding: Native, dim: int) -> Native:
    in_lines = dim - dim % LINE
    sums = broadcast(0)
    for k in range(in_lines, dim, LANES):
        sums = sums + load(vector, k, LANES) * load(embedding, k, dim - k)
    return _dot(vector, embedding, in_lines) + sum_lanes(sums)


@inline
def _add_bag(target: Native, rows: Floats, bags: Bags, bag: int, dim: int) -> None:
    for n in range(bags.offsets[bag], bags.offsets[bag + 1]):
        _add_embedding(target, _at(rows, bags.row_offsets[n]), bags.weights[n], dim)


@inline
def _normalize(vector: Native, width: int) -> Native:
    """Scale a vector to length 1, and return the factor. Zeros stay zeros, and an overflow becomes NaN."""
    squared_norm = _dot(vector, vector, width)
    factor = f32(1) / f32(math.sqrt(squared_norm + f32(LEAST_SQUARED_NORM))) + f32(0) * squared_norm
    _write_scaled(vector, vector, factor, width)
    return factor


@inline
def _normalize_backward(gradient: Native, unit: Native, factor: Native, width: int) -> None:
    """Turn the gradient by a unit vector into that by the vector which `_normalize` scaled by this factor."""
    _add_scaled(gradient, unit, -_dot(gradient, unit, width), width)
    _write_scaled(gradient, gradient, factor, width)


@inline
def _exp(line: Native) -> Native:
    """Return the exponential of values from -20 to 20 to five digits, with the same bits on any processor."""
    x = line * line_of(1 / 2**_SQUARINGS)
    result = line_of(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        result = result * x + line_of(coefficient)
    for _ in range(_SQUARINGS):
        result = result * result
    return result


# Forwards.


@inline
def _total_age_weight(model: Model, length: int) -> Native:
    total = f32(0)
    for age in range(length):
        total += row_of(model.parameters.age_weights, 0)[age]
    return total


@inline
def _write_inputs(model: Model, rows: Floats, users: Users, example: int, inputs: Matrix) -> None:
    """Write one example's inputs to the first row of a matrix."""
    weighted = row_of(inputs, 0)
    newest = row_of(submatrix(inputs, 0, model.width), 0)
    mean = row_of(submatrix(inputs, 0, 2 * model.width), 0)
    _clear(weighted, NUM_INPUTS * model.width)

    stop = users.history_offsets[example + 1]
    length = stop - users.history_offsets[example]
    total = _total_age_weight(model, length)
    even_share = f32(1) / f32(length)
    for age in range(length):
        if age + _AGES_AHEAD < length:
            prefetch_values(_at(rows, users.history_rows[stop - 1 - age - _AGES_AHEAD]), 0, model.dim)
        embedding = _at(rows, users.history_rows[stop - 1 - age])
        _add_embedding(weighted, embedding, row_of(model.parameters.age_weights, 0)[age] / total, model.dim)
        _add_embedding(mean, embedding, even_share, model.dim)
        if age == 0:
            _add_embedding(newest, embedding, f32(1), model.dim)
    _add_bag(weighted, rows, users.features, example, model.dim)


@inline
def _residual_layer(model: Model, inputs: Matrix, hidden: Matrix, result: Matrix, count: int) -> None:
    """Write some users' vectors, not yet normalized, and the hidden layer's activations."""
    parameters = model.parameters
    for i in range(count):
        _write_scaled(row_of(result, i), row_of(inputs, i), f32(1), model.width)
        _add_scaled(row_of(result, i), row_of(parameters.output_bias, 0), f32(1), model.width)
    if model.hidden == 0:
        return

    num_inputs = NUM_INPUTS * model.width
    bias = parameters.hidden_bias
    invoke(model.multiply, (hidden, bias, inputs, parameters.hidden_weight, count, num_inputs, model.hidden))
    for i in range(count):
        for k in range(0, model.hidden, LINE):
            line = load_line(row_of(hidden, i), k)
            save_whole(row_of(hidden, i), k, where_positive(line, line))
    invoke(model.multiply, (result, result, hidden, parameters.output_weight, count, model.hidden, model.width))


@parallel_kernel
def user_vectors(
    chunk: int, thread_id: int, model: Model, rows: Floats, users: Users, scratch: Scratch, vectors: Floats
) -> None:
    """Write a chunk of `vectors` [examples, width]."""
    start = chunk * CHUNK
    count = min(CHUNK, len(vectors) - start)
    inputs = _matrix_of(scratch.inputs, thread_id)
    result = Matrix(i64(vectors.ctypes.data) + 4 * start * model.width, model.width, 1)
    for i in range(count):
        _write_inputs(model, rows, users, start + i, submatrix(inputs, i, 0))
    _residual_layer(model, inputs, _matrix_of(scratch.hidden, thread_id), result, count)
    for i in range(count):
        _normalize(row_of(result, i), model.width)


@inline
def _write_item(vector: Native, rows: Floats, items: Bags, item: int, dim: int, width: int) -> Native:
    """Write an item's unit vector, and return what its rows' sum was multiplied by."""
    _clear(vector, width)
    _add_bag(vector, rows, items, item, dim)
    return _normalize(vector, width)


@parallel_kernel
def item_vectors(chunk: int, thread_id: int, dim: int, rows: Floats, items: Bags, vectors: Floats) -> None:
    """Write a chunk of `vectors` [examples, width]."""
    width = vectors.shape[1]
    for item in range(chunk * CHUNK, min((chunk + 1) * CHUNK, len(vectors))):
        _write_item(_at(vectors, item * width), rows, items, item, dim, width)


# The loss, and backwards.


@inline
def _softmax_loss(
    scores: Native, corrections: Native, num_columns: int, users: Users, softmax: Softmax, example: int
) -> Native:
    """Return an example's weighted loss, and replace its row of scores by their gradients.

    Scores are bounded, so no maximum is taken off. Multiplying by a correction is adding its logarithm before.
    """
    for k in range(0, num_columns, LINE):
        save_whole(scores, k, _exp(load_line(scores, k)) * load_line(corrections, k))
    target = softmax.targets[example]
    of_target = scores[target]
    for n in range(users.history_offsets[example], users.history_offsets[example + 1]):
        if softmax.seen[n] >= 0:
            scores[softmax.seen[n]] = 0
    scores[target] = of_target

    sums = line_of(0)
    for k in range(0, num_columns, LINE):
        sums = sums + load_line(scores, k)
    total = sum_line(sums)
    loss_weight = softmax.loss_weights[example]
    _write_scaled(scores, scores, loss_weight / total, num_columns)
    scores[target] = loss_weight * (of_target / total - f32(1))
    return np.float64(loss_weight) * math.log(np.float64(total) / np.float64(of_target))


@inline
def _residual_layer_backward(
    model: Model,
    backward: Backward,
    grads: Parameters,
    inputs: Matrix,
    hidden: Matrix,
    grad_hidden: Matrix,
    grad_users: Matrix,
    count: int,
) -> None:
    """Add to the layer's gradients, and replace the inputs by theirs."""
    width = model.width
    num_inputs = NUM_INPUTS * width
    zeros = Matrix(0, 0, 0)
    if model.hidden:
        total = grads.output_weight
        invoke(model.multiply, (total, total, transposed(hidden), grad_users, model.hidden, count, width))
        weight = backward.output_weight_transposed
        invoke(model.multiply, (grad_hidden, zeros, grad_users, weight, count, width, model.hidden))
        for i in range(count):
            gradient = row_of(grad_hidden, i)
            for k in range(0, model.hidden, LINE):
                save_whole(gradient, k, where_positive(load_line(row_of(hidden, i), k), load_line(gradient, k)))
            _add_scaled(row_of(grads.hidden_bias, 0), gradient, f32(1), model.hidden)

        total = grads.hidden_weight
        invoke(model.multiply, (total, total, transposed(inputs), grad_hidden, num_inputs, count, model.hidden))
        weight = backward.hidden_weight_transposed
        invoke(model.multiply, (inputs, zeros, grad_hidden, weight, count, model.hidden, num_inputs))

    for i in range(count):
        if model.hidden == 0:
            _clear(row_of(inputs, i), num_inputs)
        _add_scaled(row_of(inputs, i), row_of(grad_users, i), f32(1), width)
        _add_scaled(row_of(grads.output_bias, 0), row_of(grad_users, i), f32(1), width)


@inline
def _history_backward(
    model: Model,
    rows: Floats,
    users: Users,
    softmax: Softmax,
    example: int,
    grad_inputs: Matrix,
    grad_histories: Matrix,
    grad_ages: Native,
    slopes: Native,
) -> None:
    """Add one example's share to the gradients of its history's rows and of the ages' weights."""
    width = model.width
    grad_weighted = row_of(grad_inputs, 0)
    grad_newest = row_of(submatrix(grad_inputs, 0, width), 0)
    grad_mean = row_of(submatrix(grad_inputs, 0, 2 * width), 0)
    age_weights = row_of(model.parameters.age_weights, 0)

    stop = users.history_offsets[example + 1]
    length = stop - users.history_offsets[example]
    total = _total_age_weight(model, length)
    even_share = line_of(f32(1) / f32(length))
    mean_slope = f32(0)
    for age in range(length):
        n = stop - 1 - age
        if age + _AGES_AHEAD < length:
            prefetch_values(_at(rows, users.history_rows[n - _AGES_AHEAD]), 0, model.dim)
            prefetch_values(row_of(grad_histories, softmax.sum_indices[n - _AGES_AHEAD]), 0, width)
        share = age_weights[age] / total
        gradient = row_of(grad_histories, softmax.sum_indices[n])
        for k in range(0, width, LINE):
            through_means = load_line(grad_weighted, k) * line_of(share) + load_line(grad_mean, k) * even_share
            save_whole(gradient, k, load_line(gradient, k) + through_means)
        if age == 0:
            _add_scaled(gradient, grad_newest, f32(1), width)
        slopes[age] = _dot_embedding(grad_weighted, _at(rows, users.history_rows[n]), model.dim)
        mean_slope += share * slopes[age]
    for age in range(length):
        grad_ages[age] += age_weights[age] / total * (slopes[age] - mean_slope)


@inline
def _shifted(matrix: Matrix, num_floats: int) -> Matrix:
    return Matrix(matrix.address + 4 * num_floats, matrix.row_stride, 1)


@inline
def _parameters_of_slice(gradients: Gradients, index: int) -> Parameters:
    first = gradients.parameters
    offset = index * gradients.floats_per_slice
    return Parameters(
        _shifted(first.age_weights, offset),
        _shifted(first.hidden_weight, offset),
        _shifted(first.hidden_bias, offset),
        _shifted(first.output_weight, offset),
        _shifted(first.output_bias, offset),
    )


@inline
def _sum_of_squares(matrix: Matrix, start: int, stop: int, width: int) -> Native:
    total = np.float64(0)
    for i in range(start, stop):
        total += _dot(row_of(matrix, i), row_of(matrix, i), width)
    return total


@parallel_kernel
def train(
    index: int,
    thread_id: int,
    model: Model,
    backward: Backward,
    rows: Floats,
    users: Users,
    softmax: Softmax,
    scratch: Scratch,
    training: TrainingScratch,
    gradients: Gradients,
) -> None:
    """Compute one slice's loss and gradients."""
    width = model.width
    zeros = Matrix(0, 0, 0)
    inputs = _matrix_of(scratch.inputs, thread_id)
    hidden = _matrix_of(scratch.hidden, thread_id)
    vectors = _matrix_of(scratch.users, thread_id)
    grad_hidden = _matrix_of(training.grad_hidden, thread_id)
    grad_vectors = _matrix_of(training.grad_users, thread_id)
    scores = _matrix_of(training.scores, thread_id)
    items = _matrix_of(training.items, thread_id)
    items_transposed = _matrix_of(training.items_transposed, thread_id)
    corrections = row_of(_matrix_of(training.corrections, thread_id), 0)
    item_factors = row_of(_matrix_of(training.inverse_norms, thread_id), 0)
    user_factors = row_of(_matrix_of(training.inverse_norms, thread_id), 1)
    slopes = row_of(_matrix_of(training.age_slopes, thread_id), 0)
    grads = _parameters_of_slice(gradients, index)

    # The candidates. Those that only fill up the last line are zeros, and their correction is 0.
    first_item = softmax.candidate_offsets[index]
    num_items = softmax.candidate_offsets[index + 1] - first_item
    num_columns = (num_items + LINE - 1) // LINE * LINE
    grad_items = submatrix(gradients.items, first_item, 0)
    for j in range(num_items):
        item_factors[j] = _write_item(row_of(items, j), rows, softmax.items, first_item + j, model.dim, width)
        corrections[j] = softmax.corrections[first_item + j]
        _clear(row_of(grad_items, j), width)
    for j in range(num_items, num_columns):
        _clear(row_of(items, j), width)
        corrections[j] = 0
    transpose(items_transposed, items, num_columns, width)
    for n in range(softmax.sum_offsets[index], softmax.sum_offsets[index + 1]):
        _clear(row_of(gradients.histories, n), width)

    loss = np.float64(0)
    sharpness = f32(backward.inverse_temperature)
    first_example = softmax.slice_offsets[index]
    stop_example = softmax.slice_offsets[index + 1]
    for start in range(first_example, stop_example, CHUNK):
        count = min(CHUNK, stop_example - start)

        # Forwards. The users' vectors are divided by the temperature.
        for i in range(count):
            _write_inputs(model, rows, users, start + i, submatrix(inputs, i, 0))
            mask = _at(backward.dropout_masks, softmax.dropout_offsets[start + i])
            _multiply_by(row_of(inputs, i), mask, NUM_INPUTS * width)
        _residual_layer(model, inputs, hidden, vectors, count)
        for i in range(count):
            user_factors[i] = _normalize(row_of(vectors, i), width)
            _write_scaled(row_of(grad_vectors, i), row_of(vectors, i), sharpness, width)
        sharpened = grad_vectors  # Their room is free until the scores' gradients are known.
        invoke(model.multiply, (scores, zeros, sharpened, items_transposed, count, width, num_columns))
        for i in range(count):
            loss += _softmax_loss(row_of(scores, i), corrections, num_columns, users, softmax, start + i)

        # Backwards.
        invoke(model.multiply, (grad_items, grad_items, transposed(scores), sharpened, num_items, count, width))
        invoke(model.multiply, (grad_vectors, zeros, scores, items, count, num_items, width))
        for i in range(count):
            _normalize_backward(row_of(grad_vectors, i), row_of(vectors, i), sharpness * user_factors[i], width)
        _residual_layer_backward(model, backward, grads, inputs, hidden, grad_hidden, grad_vectors, count)
        grad_ages = row_of(grads.age_weights, 0)
        for i in range(count):
            mask = _at(backward.dropout_masks, softmax.dropout_offsets[start + i])
            _multiply_by(row_of(inputs, i), mask, NUM_INPUTS * width)
            _write_scaled(row_of(gradients.users, start + i), row_of(inputs, i), f32(1), width)
            grad_inputs = submatrix(inputs, i, 0)
            _history_backward(
                model, rows, users, softmax, start + i, grad_inputs, gradients.histories, grad_ages, slopes
            )

    for j in range(num_items):
        _normalize_backward(row_of(grad_items, j), row_of(items, j), item_factors[j], width)

    squares = _sum_of_squares(gradients.users, first_example, stop_example, width)
    squares += _sum_of_squares(grad_items, 0, num_items, width)
    squares += _sum_of_squares(gradients.histories, softmax.sum_offsets[index], softmax.sum_offsets[index + 1], width)
    gradients.stats[index, 0] = loss
    gradients.stats[index, 1] = squares
