"""Gradient descent for ordinary weights whose gradients have only some rows."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from sparseloom.errors import InputError, NonFiniteError
from sparseloom.store import guards
from sparseloom.store.settings import check_float


class _Write(NamedTuple):
    """New values for some rows of a tensor, or with `...` for all."""

    target: torch.Tensor
    rows: Any
    values: torch.Tensor


class LazySGD(torch.optim.Optimizer):
    """Gradient descent with momentum that changes only the rows that a sparse gradient lists.

    With `g = clip(rescale * gradient)`, and `u` starting at 0:

        u = momentum * u - lr * (g + weight_decay * w)
        w += u

    Args:
        params: The parameters or their groups, as for any `torch.optim` optimizer.
        lr: The learning rate.
        momentum: How much of the last update is kept, from 0 to below 1.
        weight_decay: The L2 penalty.
        lazy: Whether only the listed rows change, even where the gradient lists zeros. The decay and momentum that the
            others miss are never made up. With False all rows change, as they do for a dense gradient.
        rescale: What the gradient is multiplied by.
        clip: If given, each value of the rescaled gradient is kept within this of 0.

    Examples:
        >>> import sparseloom as sl
        >>> items = sl.nn.SparseEmbedding(1000, 4)
        >>> optimizer = sl.nn.LazySGD(items.parameters(), lr=0.1, momentum=0.9)
        >>> items(torch.tensor([7, 3, 7])).sum().backward()
        >>> optimizer.step()  # Rows 3 and 7 change.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        lazy: bool = True,
        rescale: float = 1.0,
        clip: float | None = None,
    ) -> None:
        defaults = {
            "lr": check_float("lr", lr),
            "momentum": check_float("momentum", momentum, below=1),
            "weight_decay": check_float("weight_decay", weight_decay),
            "lazy": bool(lazy),
            "rescale": check_float("rescale", rescale),
            "clip": None if clip is None else check_float("clip", clip),
        }
        parameters: list[Any] = []
        if not isinstance(params, torch.nn.Module | torch.Tensor):
            parameters = list(params)
        if not parameters:
            raise InputError("LazySGD takes parameters, as from model.parameters(). For tables, use TableOptimizer.")
        super().__init__(parameters, defaults)
        self._lock = guards.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": self._lock}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients. If one isn't finite, raise and change nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock, torch.no_grad():
            writes = []
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        rows, gradient = _rows_and_values(weight.grad)
                        writes += self._plan_writes(group, weight, rows, gradient)
            guards.completion(partial(_apply_writes, writes))
        return loss

    def _plan_writes(
        self, group: dict[str, Any], weight: torch.Tensor, rows: torch.Tensor | None, gradient: torch.Tensor
    ) -> list[_Write]:
        """Work out a weight's new values and momentum, without changing either. `rows` is None for all."""
        gradient = gradient * group["rescale"]
        if group["clip"] is not None:
            gradient.clamp_(-group["clip"], group["clip"])
        unlisted_rows_change = not group["lazy"] and (group["momentum"] or group["weight_decay"])
        if rows is not None and unlisted_rows_change:
            gradient = torch.zeros_like(weight).index_copy_(0, rows, gradient)
            rows = None

        index: Any = ... if rows is None else rows
        values = weight[index]
        update = gradient.add_(values, alpha=group["weight_decay"]).mul_(-group["lr"])
        if not group["momentum"]:
            return [_Write(weight, index, update.add_(values))]

        state = self.state[weight]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(weight)
        update.add_(state["momentum"][index], alpha=group["momentum"])
        return [_Write(state["momentum"], index, update), _Write(weight, index, update + values)]


def _apply_writes(writes: list[_Write]) -> None:
    for write in writes:
        write.target[write.rows] = write.values


def _rows_and_values(gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Return the distinct rows that a gradient has, or None for all, and their values, which must be finite."""
    if gradient.is_sparse:
        if gradient.sparse_dim() != 1:
            raise InputError("LazySGD takes gradients that are sparse by row, and this one is sparse by element.")
        gradient = gradient.coalesce()
        rows = gradient.indices()[0]
        values = gradient.values()
    else:
        rows = None
        values = gradient
    if not values.isfinite().all():
        raise NonFiniteError(f"The gradient of a {list(gradient.shape)} weight is not finite. Nothing was changed.")
    return rows, values
