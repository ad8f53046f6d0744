"""What the layers share: the autograd step between a table and a tensor, and rows in `state_dict`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from sparseloom.checkpoint.parts import Rows
from sparseloom.errors import InputError
from sparseloom.kernels import memory, threads
from sparseloom.kernels.jit import Floats, Ids, Indices
from sparseloom.store.arguments import as_clicks
from sparseloom.store.keys import Update
from sparseloom.store.lookup import Layout, Lookup, merged
from sparseloom.store.table import Table

_MOST_PENDING = 64
_ENTRIES = ("ids", "counts", "idle", "weights", "state", "optimizer")


class TableLayer(torch.nn.Module):
    """A layer whose weights are rows of tables. Backward passes leave their gradients here for `TableOptimizer`."""

    def __init__(self, fields: Sequence[Table]) -> None:
        super().__init__()
        if not fields or not all(isinstance(table, Table) for table in fields):
            raise InputError(f"{type(self).__name__} takes tables from store.table(), not {fields!r}.")
        if any(table.store is not fields[0].store for table in fields):
            raise InputError(f"The tables of one {type(self).__name__} must be in one store.")
        self._store = fields[0].store
        self._tables = list(dict.fromkeys(fields))
        self._layout = Layout([(table.name, table.dim) for table in fields])
        self._pending: list[Update] = []
        self._last: tuple[Lookup, int] | None = None
        # Autograd calls backward only where an input needs a gradient. This isn't a Parameter, so that optimizers,
        # clipping and DistributedDataParallel see only the model's dense weights.
        self._anchor = torch.zeros(0, requires_grad=True)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """With False, this layer stops training its tables."""
        self._anchor.requires_grad_(requires_grad)
        return self

    def count_clicks(self, clicks: torch.Tensor) -> None:
        """Say which examples of the last forward pass were clicks, as zeros and ones, for the step to count."""
        if self._last is None:
            raise InputError("count_clicks comes after a forward pass in training mode.")
        lookup, examples = self._last
        given = torch.as_tensor(clicks).cpu()
        given = given[:, 0] if given.shape == (examples, 1) else given
        lookup.count_clicks(as_clicks(given, (examples, lookup.shape[0] // max(examples, 1))))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}  # type: ignore[no-untyped-call]

    def _pool(
        self, ids: Ids, shape: tuple[int, ...], offsets: Indices | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        pooled: torch.Tensor = _Pool.apply(self._anchor, weights, self, ids, offsets, shape)  # type: ignore[no-untyped-call]
        return pooled

    def _accumulate(self, update: Update) -> None:
        self._pending.append(update)
        if len(self._pending) >= _MOST_PENDING:
            self._pending[:] = [merged(self._pending)]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._stored():
            ids, counts, idle, *values = self._store._backend.export(name).arrays
            arrays = (
                ids.view(np.int64),
                counts,
                idle.view(np.int32),
                *values,
                np.array(self._store._spec(name).rule.code),
            )
            for entry, array in zip(_ENTRIES, arrays, strict=True):
                destination[f"{prefix}{name}.{entry}"] = torch.from_numpy(array)

    def _stored(self) -> list[str]:
        return [name for table in self._tables for name in table._with_waiting()]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {name: [f"{prefix}{name}.{entry}" for entry in _ENTRIES] for name in self._stored()}
        expected = {key for group in keys.values() for key in group}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in expected]
        missing_keys += [key for group in keys.values() for key in group if key not in state_dict]
        present = {name: group for name, group in keys.items() if all(key in state_dict for key in group)}
        try:
            tables = {
                name: self._saved_rows(name, [state_dict[key] for key in group]) for name, group in present.items()
            }
        except InputError as error:
            error_msgs.append(str(error))
            return
        for name, rows in tables.items():
            self._store._backend.replace(name, rows)

    def _saved_rows(self, name: str, tensors: Sequence[torch.Tensor]) -> Rows:
        ids, counts, idle, weights, state, rule = (tensor.numpy(force=True) for tensor in tensors)
        ids, spec = ids.view(np.uint64) if ids.dtype == np.int64 else ids, self._store._spec(name)
        rows = Rows(ids, counts, idle.astype(np.uint32), weights, state)
        if rule.tolist() != spec.rule.code:
            raise InputError(
                f'The rows for table "{name}" were saved with another kind of optimizer than {spec.optimizer}.'
            )
        spec.check(name, rows)
        if len(np.unique(ids)) < ids.size:
            raise InputError(f'The ids for table "{name}" must be distinct.')
        return rows

    def extra_repr(self) -> str:
        return ", ".join([*(repr(table.name) for table in self._tables), f"dim={self._tables[0].dim}"])


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        weights: torch.Tensor | None,
        layer: TableLayer,
        ids: Ids,
        offsets: Indices | None,
        shape: tuple[int, ...],
    ) -> torch.Tensor:
        with threads.limit(torch.get_num_threads()):
            lookup = Lookup(layer._layout, ids, offsets, None if weights is None else weights.numpy(force=True).copy())
            last = (lookup, shape[0] if len(shape) > 1 else 1) if layer.training else None
            vars(layer)["_last"] = last  # A module's own way to set an attribute is slow.
            ctx.layer, ctx.lookup, ctx.offsets = layer, lookup, offsets
            if ctx.needs_input_grad[1]:
                [ctx.values] = layer._store._backend.pull([lookup.keys], layer.training)
                return torch.from_numpy(lookup.pool(ctx.values).reshape(shape))
            return torch.from_numpy(layer._store._backend.pool(lookup, layer.training).reshape(shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        pooled = _contiguous(gradient)
        if ctx.needs_input_grad[0]:
            with threads.limit(torch.get_num_threads()):
                ctx.layer._accumulate(lookup.update(pooled))
        of_weights = None
        if ctx.needs_input_grad[1]:
            rows = lookup.keys.rows(ctx.values, 0)[lookup.numbers]
            of_weights = torch.from_numpy((rows * np.repeat(pooled, np.diff(ctx.offsets), axis=0)).sum(axis=1))
        return None, of_weights, None, None, None, None


def _contiguous(tensor: torch.Tensor) -> Floats:
    if tensor.is_contiguous():
        return tensor.numpy(force=True)
    array = memory.empty(tuple(tensor.shape), np.float32)
    torch.from_numpy(array).copy_(tensor)
    return array
