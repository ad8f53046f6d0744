"""Normalization by the statistics of every example that any worker has seen."""

import os
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from sparseloom.errors import InputError
from sparseloom.store.running_stats import RunningStats, Statistics
from sparseloom.store.settings import check_float, check_int
from sparseloom.store.statistics import Doubles, Moments, Summary
from sparseloom.store.store import Store


class GlobalNorm(torch.nn.Module):
    """weight * (x - mean) / sqrt(variance + eps) + bias, for x of the shape [..., num_features].

    In training a batch is first counted and then normalized; `eval()` counts nothing. No gradient flows through the
    statistics. Beyond `max_count` examples, the older ones fade so that all together count as that many.

    Workers exchange what they have seen every `sync_every` batches: the ranks of a `torch.distributed` job in step, and
    others through the `store`, which keeps the statistics under `name`. They are also in `state_dict()`, and
    `store.save` has every batch that this layer has seen. `sl.train` needs neither setting, as there they travel with
    every step's gradients.
    """

    def __init__(
        self,
        num_features: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        max_count: int | None = None,
        sync_every: int = 1,
        store: Store | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps = (
            check_int("num_features", num_features, 1, 1 << 24),
            check_float("eps", eps, least=1e-30),
        )
        self.max_count = None if max_count is None else check_int("max_count", max_count, 1, 2**53)
        if (store is None) != (name is None) or not isinstance(store, Store | None):
            raise InputError("To keep GlobalNorm's statistics in a store, give both the store and a name for them.")
        stored = None if store is None or name is None else Statistics(store, name, num_features, self.max_count)
        self._tally = RunningStats(num_features, check_int("sync_every", sync_every, 1, 2**53), self.max_count, stored)
        self.weight = torch.nn.Parameter(torch.ones(num_features)) if affine else None
        self.bias = torch.nn.Parameter(torch.zeros(num_features)) if affine else None

    @property
    def statistics(self) -> Summary:
        """`examples`, `mean` and `variance`, each float64 [num_features]."""
        return Summary(*self._tally.read())

    def sync(self) -> None:
        """Exchange statistics now. Under `torch.distributed`, every rank calls this."""
        self._tally.sync(_gatherer())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file with `count`, and for each feature its `mean`, `variance`, `sum` and `sum_of_squares`."""
        self.statistics.export(path)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if values.shape[-1:] != (self.num_features,):
            raise InputError(f"GlobalNorm takes [..., {self.num_features}] values, not {list(values.shape)}.")
        moments = self._tally.observe(self._measure(values), _gatherer()) if self.training else self._tally.read()
        scale = 1 / np.sqrt(np.where(moments.examples > 0, moments.variance + self.eps, 1))
        # The mean is taken off in two parts, since float32 holds a million only to the nearest sixteenth.
        coarse = moments.mean.astype(np.float32)
        kind = torch.promote_types(values.dtype, torch.float32)
        high, low, factor = torch.from_numpy(np.stack([coarse, moments.mean - coarse, scale])).to(values.device, kind)
        result: torch.Tensor = (values - high - low) * factor
        if self.weight is not None and self.bias is not None:
            result = result * self.weight + self.bias
        return result

    def _measure(self, values: torch.Tensor) -> Moments:
        rows = values.detach().reshape(-1, self.num_features).double()
        if not len(rows):
            return Moments.none(self.num_features)
        mean = rows.mean(dim=0)
        return Moments.checked(len(rows), *torch.stack([mean, (rows - mean).square_().mean(dim=0)]).numpy(force=True))

    def get_extra_state(self) -> torch.Tensor:
        return torch.from_numpy(self._tally.state())

    def set_extra_state(self, state: torch.Tensor) -> None:
        if state.shape not in ((3, self.num_features), (7, self.num_features)):
            raise InputError(f"GlobalNorm has {self.num_features} features, and the saved one had {state.shape[-1]}.")
        self._tally.load_state(state.numpy(force=True).astype(np.float64), in_step=_gatherer() is not None)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, max_count={self.max_count}"


def _gatherer() -> Callable[[Doubles], list[Doubles]] | None:
    return _gather if dist.is_available() and dist.is_initialized() else None


def _gather(array: Doubles) -> list[Doubles]:
    mine = torch.from_numpy(array).to("cuda" if dist.get_backend() == "nccl" else "cpu")
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return [each.numpy(force=True) for each in everyones]
