"""A factorization machine's sum over a matrix of rows, with a kernel where PyTorch would make eight passes over it."""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from sparseloom.kernels import factorization, memory


def interactions(matrix: torch.Tensor, dim: int) -> torch.Tensor:
    """sum_i w_i + sum_{i<j} <v_i, v_j>, for each row of vectors (w_i, v_i) side by side."""
    plain = type(matrix) is torch.Tensor and matrix.is_cpu and matrix.dtype == torch.float32
    if plain and not torch.compiler.is_compiling() and matrix.ndim == 2 and matrix.shape[1] % dim == 0:
        fused: torch.Tensor = _Interactions.apply(matrix, dim)  # type: ignore[no-untyped-call]
        return fused
    rows = torch.unflatten(matrix, 1, (-1, dim))  # [rows, columns, dim]
    sums, squares = rows.sum(dim=1), (rows * rows).sum(dim=1)
    return sums[:, 0] + 0.5 * (sums * sums - squares)[:, 1:].sum(dim=1)


class _Interactions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor, dim: int) -> torch.Tensor:
        ctx.save_for_backward(matrix)
        ctx.sums, outputs = np.empty((len(matrix), dim), np.float32), np.empty(len(matrix), np.float32)
        factorization.forward(matrix.contiguous().numpy(force=True), factorization.factors_of(dim), ctx.sums, outputs)
        return torch.from_numpy(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None]:
        matrix, given = (each.contiguous().numpy(force=True) for each in (*ctx.saved_tensors, slopes))
        gradient = memory.empty(matrix.shape, np.float32)
        factorization.backward(matrix, factorization.factors_of(ctx.sums.shape[1]), ctx.sums, given, gradient)
        return torch.from_numpy(gradient), None
