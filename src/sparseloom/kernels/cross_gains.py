"""How much a weight for each combination of some columns' values would lower a model's loss on held-out examples."""

from typing import NamedTuple

from sparseloom.arrays import Array, Indices, Ints
from sparseloom.kernels.jit import Native, inline, kernel, u64
from sparseloom.kernels.table.hashing import mix


class Residuals(NamedTuple):
    """Some examples, and the derivatives of their log-likelihood by a model's output."""

    codes: Indices  # [columns, at least as many examples]: each column's values, numbered from 0
    gradients: Array  # [examples] float64
    hessians: Array  # [examples] float64, negated


@inline
def _cell(codes: Indices, sizes: Ints, cross: Ints, example: Native, num_cells: Native, is_hashed: Native) -> Native:
    cell = u64(codes[u64(cross[0]), example]) * u64(sizes[u64(cross[1])]) + u64(codes[u64(cross[1]), example])
    cell = cell * u64(sizes[u64(cross[2])]) + u64(codes[u64(cross[2]), example])
    if is_hashed:
        return (mix(cell) >> u64(32)) * num_cells >> u64(32)
    return cell


@kernel
def cross_gains(
    fitted: Residuals, held_out: Residuals, sizes: Ints, crosses: Ints, priors: Array, sums: Array, gains: Array
) -> None:
    """Give each cell of each cross one Newton step on the fitted examples, and add up its gain on the held-out ones.

    Args:
        fitted: The examples that the weights are estimated from.
        held_out: Those that they are judged on.
        sizes: [columns]: how many values each has.
        crosses: [crosses, 3]: columns. A pair is filled up with a column of one value.
        priors: [priors]: the inverse variances of the weights, each of which is tried.
        sums: [cells, 2] of scratch. A cross with more cells is hashed into these.
        gains: [crosses, priors]: the rise in log-likelihood, to second order, is added to this.
    """
    for index in range(len(crosses)):
        cross = crosses[index]
        combinations = float(sizes[cross[0]]) * float(sizes[cross[1]]) * float(sizes[cross[2]])
        is_hashed = combinations > len(sums)
        num_cells = u64(len(sums)) if is_hashed else u64(combinations)
        for cell in range(num_cells):
            sums[cell, 0] = 0.0
            sums[cell, 1] = 0.0

        for example in range(u64(len(fitted.gradients))):
            cell = _cell(fitted.codes, sizes, cross, example, num_cells, is_hashed)
            sums[cell, 0] += fitted.gradients[example]
            sums[cell, 1] += fitted.hessians[example]

        for example in range(u64(len(held_out.gradients))):
            cell = _cell(held_out.codes, sizes, cross, example, num_cells, is_hashed)
            for prior in range(u64(len(priors))):
                weight = sums[cell, 0] / (sums[cell, 1] + priors[prior])
                slope = held_out.gradients[example] - 0.5 * held_out.hessians[example] * weight
                gains[index, prior] += weight * slope
