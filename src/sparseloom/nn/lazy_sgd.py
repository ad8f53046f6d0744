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
    """With g = clip(rescale * gradient), each value kept within `clip` of 0 if that is given, and u starting at 0:

        u = momentum * u - lr * (g + weight_decay * w)
        w += u

    If `lazy`, only the rows that a sparse gradient lists change, even where it lists zeros, and the decay and momentum
    that the others miss are never made up. Otherwise all rows change, as they do for a dense gradient.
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
        settings = {
            "lr": check_float("lr", lr),
            "momentum": check_float("momentum", momentum, below=1),
            "weight_decay": check_float("weight_decay", weight_decay),
            "lazy": bool(lazy),
            "rescale": check_float("rescale", rescale),
            "clip": None if clip is None else check_float("clip", clip),
        }
        listed: list[Any] = [] if isinstance(params, torch.nn.Module | torch.Tensor) else list(params)
        if not listed:
            raise InputError("LazySGD takes parameters, as from model.parameters(). For tables, use TableOptimizer.")
        super().__init__(listed, settings)
        self._lock = guards.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lock": self._lock}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """If a gradient isn't finite, raise and change nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with self._lock, torch.no_grad():
            writes = []
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        writes += self._plan(group, weight, *_listed(weight.grad))
            guards.completion(partial(_write, writes))
        return loss

    def _plan(
        self, group: dict[str, Any], weight: torch.Tensor, rows: torch.Tensor | None, g: torch.Tensor
    ) -> list[_Write]:
        """Work out a weight's new values and momentum, without changing either."""
        g = g * group["rescale"]
        if group["clip"] is not None:
            g.clamp_(-group["clip"], group["clip"])
        if rows is not None and not group["lazy"] and (group["momentum"] or group["weight_decay"]):
            g, rows = torch.zeros_like(weight).index_copy_(0, rows, g), None
        chosen: Any = ... if rows is None else rows
        w = weight[chosen]
        u = g.add_(w, alpha=group["weight_decay"]).mul_(-group["lr"])
        if not group["momentum"]:
            return [_Write(weight, chosen, u.add_(w))]
        if "momentum" not in (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        u.add_(state["momentum"][chosen], alpha=group["momentum"])
        return [_Write(state["momentum"], chosen, u), _Write(weight, chosen, u + w)]


def _write(writes: list[_Write]) -> None:
    for target, rows, values in writes:
        target[rows] = values


def _listed(gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The distinct rows that a gradient has, or None for all, and their values."""
    rows, values = None, gradient
    if gradient.is_sparse:
        if gradient.sparse_dim() != 1:
            raise InputError("LazySGD takes gradients that are sparse by row, and this one is sparse by element.")
        gradient = gradient.coalesce()
        rows, values = gradient.indices()[0], gradient.values()
    if not values.isfinite().all():
        raise NonFiniteError(f"The gradient of a {list(gradient.shape)} weight is not finite. Nothing was changed.")
    return rows, values
