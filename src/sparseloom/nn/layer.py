"""What the embedding layers share: the autograd step between a table and a tensor.

A forward pass pools rows from the store. A backward pass changes nothing there: it leaves the rows' gradients in the
layer's `PendingGradients`, from which `TableOptimizer.step` takes them.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from sparseloom.arrays import Floats, Ids, Indices
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.nn.state_dict import TableEntries
from sparseloom.store import guards
from sparseloom.store.arguments import as_clicks
from sparseloom.store.lookup import FieldLayout, Lookup, merged
from sparseloom.store.store import Table, backend_of
from sparseloom.store.unique_ids import SparseGradients

_MAX_PENDING = 64
"""Sets of gradients that a layer holds before it merges them into one."""
_PASSES_WITHOUT_AN_OPTIMIZER = 2
"""Backward passes that may come before the model's `TableOptimizer` is made."""


class _LastForward(threading.local):
    """What `count_clicks` needs of this thread's last forward pass in training mode."""

    lookup: Lookup | None = None
    num_examples = 0

    def __reduce__(self) -> tuple[type["_LastForward"], tuple[()]]:
        return _LastForward, ()


class PendingGradients:
    """A layer's gradients, from its backward passes until a step or `zero_grad` takes them."""

    def __init__(self) -> None:
        self.lock = guards.Lock()
        self.has_optimizer = False
        self.num_passes = 0
        """Until there is an optimizer, the number of backward passes. One may bring several sets of gradients."""
        self.forward_since_backward = True
        self._gradients: list[SparseGradients] = []

    @guards.locked
    def add(self, gradients: SparseGradients) -> None:
        if self.forward_since_backward:
            self.num_passes += 1
        self.forward_since_backward = False
        self._gradients.append(gradients)
        if len(self._gradients) >= _MAX_PENDING:
            self._gradients = [merged(self._gradients)]

    @guards.locked
    def take(self) -> list[SparseGradients]:
        gradients = self._gradients
        self._gradients = []
        self.num_passes = 0
        return gradients

    def __getstate__(self) -> dict[str, Any]:
        # A copy has an optimizer only if that is copied with it.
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
        self._last_forward = _LastForward()
        # This parameter of no size stands for the rows. Autograd calls backward only where an input needs a gradient,
        # and models are frozen through their parameters.
        self.rows = torch.nn.Parameter(torch.zeros(0))

    def count_clicks(self, clicks: torch.Tensor) -> None:
        """Say which examples of this thread's last forward pass were clicks. The next step adds them to the counts.

        Args:
            clicks: A zero or a one for each example.
        """
        lookup = self._last_forward.lookup
        if lookup is None:
            raise InputError("count_clicks comes after a forward pass in training mode.")
        num_examples = self._last_forward.num_examples
        clicks = torch.as_tensor(clicks).cpu()
        if clicks.shape == (num_examples, 1):
            clicks = clicks[:, 0]
        bags_per_example = lookup.shape[0] // max(num_examples, 1)
        lookup.count_clicks(as_clicks(clicks, (num_examples, bags_per_example)))

    def _pool(
        self, ids: Ids, shape: tuple[int, ...], offsets: Indices | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the sum of each bag's rows, in `shape`. Without `offsets`, each of the flat `ids` is a bag."""
        if not self._pending.has_optimizer and torch.is_grad_enabled():
            self._check_for_optimizer()
        pooled: torch.Tensor = _Pool.apply(self.rows, weights, self, ids, offsets, shape)  # type: ignore[no-untyped-call]
        return pooled

    def _check_for_optimizer(self) -> None:
        """Refuse to go on training while nothing uses the rows' gradients."""
        self._pending.forward_since_backward = True
        if self._pending.num_passes < _PASSES_WITHOUT_AN_OPTIMIZER:
            return
        if self.training and self.rows.requires_grad and not all(table.frozen for table in self._tables):
            raise InputError(
                f"No optimizer updates {self}, so its rows would never train. Make sl.nn.TableOptimizer(model) before "
                "the loop and step it too, or freeze the layer with requires_grad_(False)."
            )
        self._pending.take()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        TableEntries(self._store, self._tables, prefix).save(destination)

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
        entries = TableEntries(self._store, self._tables, prefix)
        unexpected_keys += entries.unexpected_keys(state_dict)
        missing_keys += entries.missing_keys(state_dict)
        entries.load(state_dict, error_msgs)

    def extra_repr(self) -> str:
        names = ", ".join(repr(table.name) for table in self._tables)
        return f"{names}, dim={self._tables[0].dim}"


# These two are functions because every plain member of a layer is public for good.


def tables_of(layer: TableLayer) -> list[Table]:
    """Return the distinct tables that a layer reads, which are all in one store."""
    return layer._tables


def pending_gradients(layer: TableLayer) -> PendingGradients:
    """Return where a layer's backward passes leave their gradients."""
    return layer._pending


class _Pool(torch.autograd.Function):
    """The autograd node of `TableLayer._pool`. Its inputs with gradients are the layer's `rows` and the `weights`."""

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
        backend = backend_of(layer._store)
        id_weights = None if weights is None else weights.numpy(force=True).copy()
        with parallel.limit(torch.get_num_threads()):
            lookup = Lookup(layer._layout, ids, offsets, id_weights)
            layer._last_forward.lookup = lookup if layer.training else None
            layer._last_forward.num_examples = shape[0] if len(shape) > 1 else 1

            ctx.pending = layer._pending
            ctx.lookup = lookup
            ctx.offsets = offsets
            ctx.rows = rows
            weights_need_grad = ctx.needs_input_grad[1]
            if weights_need_grad:  # Their gradient needs the rows themselves.
                [ctx.values] = backend.pull([lookup.unique_ids], layer.training)
                pooled = lookup.pool(ctx.values)
            else:
                pooled = backend.pool(lookup, layer.training)
        return torch.from_numpy(pooled.reshape(shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        lookup: Lookup = ctx.lookup
        grad_pooled = _contiguous(gradient)
        rows_need_grad, weights_need_grad = ctx.needs_input_grad[:2]

        grad_rows = None
        if rows_need_grad:
            with parallel.limit(torch.get_num_threads()):
                ctx.pending.add(lookup.backward(grad_pooled))
            grad_rows = torch.empty_like(ctx.rows)  # Of no size, for code that expects a gradient for every parameter.

        grad_weights = None
        if weights_need_grad:
            row_per_id = lookup.unique_ids.rows(ctx.values, 0)[lookup.inverse_indices]
            gradient_per_id = np.repeat(grad_pooled, np.diff(ctx.offsets), axis=0)
            grad_weights = torch.from_numpy((row_per_id * gradient_per_id).sum(axis=1))
        return grad_rows, grad_weights, None, None, None, None


def _contiguous(tensor: torch.Tensor) -> Floats:
    if tensor.is_contiguous():
        return tensor.numpy(force=True)
    array = memory.empty(tuple(tensor.shape), np.float32)
    torch.from_numpy(array).copy_(tensor)
    return array
