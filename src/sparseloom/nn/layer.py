"""What the layers share: the autograd step between a table and a tensor, and rows in `state_dict`."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from sparseloom.arrays import Floats, Ids, Indices
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.store import guards
from sparseloom.store.arguments import as_clicks
from sparseloom.store.lookup import FieldLayout, Lookup, merged
from sparseloom.store.reading import with_waiting_table
from sparseloom.store.settings import check_int, checked_seed
from sparseloom.store.store import Table, backend_of, table_spec
from sparseloom.store.unique_ids import SparseGradients

_MOST_PENDING = 64
_ENTRIES = ("ids", "counts", "idle", "weights", "state", "optimizer")
_PASSES_WITHOUT_AN_OPTIMIZER = 2
"""Backward passes that may come before the model's `TableOptimizer` is made."""


class _LastPass(threading.local):
    """What `count_clicks` needs of this thread's last forward pass in training mode."""

    lookup: Lookup | None = None
    examples = 0

    def __reduce__(self) -> tuple[type["_LastPass"], tuple[()]]:
        return _LastPass, ()


class PendingGradients:
    """A layer's gradients, from its backward passes until a step or `zero_grad` takes them."""

    def __init__(self) -> None:
        self.lock = guards.Lock()
        self.has_optimizer = False
        self.passes = 0
        """Until there is an optimizer, the number of backward passes. One may bring several updates."""
        self.forward_since_backward = True
        self._updates: list[SparseGradients] = []

    @guards.locked
    def add(self, update: SparseGradients) -> None:
        self.passes += self.forward_since_backward
        self.forward_since_backward = False
        self._updates.append(update)
        if len(self._updates) >= _MOST_PENDING:
            self._updates = [merged(self._updates)]

    @guards.locked
    def take(self) -> list[SparseGradients]:
        updates = self._updates
        self._updates, self.passes = [], 0
        return updates

    def __getstate__(self) -> dict[str, Any]:
        """A copy has an optimizer only if that is copied with it."""
        return {**vars(self), "has_optimizer": False}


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
        self._layout = FieldLayout([(table.name, table.dim) for table in fields])
        self._pending = PendingGradients()
        self._last = _LastPass()
        # This parameter of no size stands for the rows. Autograd calls backward only where an input needs a gradient,
        # and models are frozen through their parameters.
        self.rows = torch.nn.Parameter(torch.zeros(0))

    def count_clicks(self, clicks: torch.Tensor) -> None:
        """Say which examples of this thread's last forward pass were clicks, as zeros and ones, for the step."""
        lookup, examples = self._last.lookup, self._last.examples
        if lookup is None:
            raise InputError("count_clicks comes after a forward pass in training mode.")
        given = torch.as_tensor(clicks).cpu()
        given = given[:, 0] if given.shape == (examples, 1) else given
        lookup.count_clicks(as_clicks(given, (examples, lookup.shape[0] // max(examples, 1))))

    def _pool(
        self, ids: Ids, shape: tuple[int, ...], offsets: Indices | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if not self._pending.has_optimizer and torch.is_grad_enabled():
            self._check_for_optimizer()
        pooled: torch.Tensor = _Pool.apply(self.rows, weights, self, ids, offsets, shape)  # type: ignore[no-untyped-call]
        return pooled

    def _check_for_optimizer(self) -> None:
        """Refuse to go on training while nothing uses the rows' gradients."""
        pending = self._pending
        pending.forward_since_backward = True
        if pending.passes < _PASSES_WITHOUT_AN_OPTIMIZER:
            return
        if self.training and self.rows.requires_grad and not all(table.frozen for table in self._tables):
            raise InputError(
                f"No optimizer updates {self}, so its rows would never train. Make sl.nn.TableOptimizer(model) before "
                "the loop and step it too, or freeze the layer with requires_grad_(False)."
            )
        pending.take()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        backend = backend_of(self._store)
        with backend.lock:
            # In two halves, as neither int64 nor uint64 holds every seed.
            destination[f"{prefix}seed"] = torch.tensor(divmod(backend.seed, 2**32))
            destination[f"{prefix}step"] = torch.tensor(backend.step)
            for name in self._stored():
                ids, counts, idle, *values = backend.export(name).arrays
                rule = np.array(table_spec(self._store, name).rule.code)
                arrays = (ids.view(np.int64), counts, idle.view(np.int32), *values, rule)
                for entry, array in zip(_ENTRIES, arrays, strict=True):
                    destination[f"{prefix}{name}.{entry}"] = torch.from_numpy(array)

    def _stored(self) -> list[str]:
        return [name for table in self._tables for name in with_waiting_table(backend_of(table.store), table.name)]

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
        clock_keys = [f"{prefix}seed", f"{prefix}step"]
        expected = {key for group in (*keys.values(), clock_keys) for key in group}
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in expected]
        missing_keys += [key for group in keys.values() for key in group if key not in state_dict]
        present = {name: group for name, group in keys.items() if all(key in state_dict for key in group)}
        try:
            tables = {
                name: self._saved_rows(name, [state_dict[key] for key in group]) for name, group in present.items()
            }
            clock = _saved_clock(*map(state_dict.get, clock_keys))
        except InputError as error:
            error_msgs.append(str(error))
            return
        self._replace(tables, clock)

    @guards.uninterrupted
    def _replace(self, tables: Mapping[str, Rows], clock: tuple[int, int] | None) -> None:
        backend = backend_of(self._store)
        with backend.lock:
            for name, rows in tables.items():
                backend.replace(name, rows)
            if tables and clock:
                backend.set_clock(*clock)

    def _saved_rows(self, name: str, tensors: Sequence[torch.Tensor]) -> Rows:
        ids, counts, idle, weights, state, rule = (tensor.numpy(force=True) for tensor in tensors)
        ids, spec = ids.view(np.uint64) if ids.dtype == np.int64 else ids, table_spec(self._store, name)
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


def _saved_clock(seed: torch.Tensor | None, step: torch.Tensor | None) -> tuple[int, int] | None:
    """Return the seed and the step that a state dict holds, if it holds them."""
    if seed is None or step is None:
        return None
    if seed.shape != (2,) or step.shape != ():
        raise InputError(f"The seed and the step must be [2] and [], not {list(seed.shape)} and {list(step.shape)}.")
    high, low = seed.tolist()
    return checked_seed(high * 2**32 + low), check_int("step", step.item(), 0, 2**63 - 1)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weights: torch.Tensor | None,
        layer: TableLayer,
        ids: Ids,
        offsets: Indices | None,
        shape: tuple[int, ...],
    ) -> torch.Tensor:
        with parallel.limit(torch.get_num_threads()):
            lookup = Lookup(layer._layout, ids, offsets, None if weights is None else weights.numpy(force=True).copy())
            layer._last.lookup = lookup if layer.training else None
            layer._last.examples = shape[0] if len(shape) > 1 else 1
            ctx.pending, ctx.lookup, ctx.offsets, ctx.rows = layer._pending, lookup, offsets, rows
            if ctx.needs_input_grad[1]:
                [ctx.values] = backend_of(layer._store).pull([lookup.unique_ids], layer.training)
                return torch.from_numpy(lookup.pool(ctx.values).reshape(shape))
            return torch.from_numpy(backend_of(layer._store).pool(lookup, layer.training).reshape(shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        pooled = _contiguous(gradient)
        of_rows = None
        if ctx.needs_input_grad[0]:
            with parallel.limit(torch.get_num_threads()):
                ctx.pending.add(lookup.backward(pooled))
            of_rows = torch.empty_like(ctx.rows)  # Of no size, for code that expects a gradient for every parameter.
        of_weights = None
        if ctx.needs_input_grad[1]:
            rows = lookup.unique_ids.rows(ctx.values, 0)[lookup.inverse_indices]
            of_weights = torch.from_numpy((rows * np.repeat(pooled, np.diff(ctx.offsets), axis=0)).sum(axis=1))
        return of_rows, of_weights, None, None, None, None


def _contiguous(tensor: torch.Tensor) -> Floats:
    if tensor.is_contiguous():
        return tensor.numpy(force=True)
    array = memory.empty(tuple(tensor.shape), np.float32)
    torch.from_numpy(array).copy_(tensor)
    return array
