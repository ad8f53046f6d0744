"""The autograd step between a table and a tensor.

A forward pass pools rows from the store. A backward pass changes nothing there: it leaves the rows' gradients with the
layer's `RowsParameter`, from which `TableOptimizer.step` takes them.

A `Pooling` does both. Eager code reaches it through `_Pool`, and compiled code through two custom operators, whose
dispatch would cost an eager step several times as much.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node

from sparseloom.arrays import Floats, Ids, Indices, Ints
from sparseloom.errors import InputError
from sparseloom.kernels import memory, parallel
from sparseloom.kernels.embedding.dedupe_columns import Columns
from sparseloom.nn.compiling import module_of, outside_graph
from sparseloom.nn.rows import RowsParameter
from sparseloom.store.lookup import FieldLayout, Lookup
from sparseloom.store.store import backend_of


class Request(NamedTuple):
    """What a layer's `forward` asks for. Only the shapes and dtypes have been checked."""

    ids: torch.Tensor
    shape: Sequence[int]
    """That of the result."""
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    keys: Sequence[int] | None = None
    """For ids that are grouped by key, the key that each field reads."""


class Bags(NamedTuple):
    """A request's ids, checked and laid out as a `Lookup` takes them."""

    ids: Ids | Columns
    offsets: Indices | None = None
    weights: Floats | None = None
    sources: Ints | None = None
    """With weighted `Columns`, the place of each of their weights among the request's."""


class Layer(Protocol):
    """What this module needs of a `TableLayer`."""

    rows: RowsParameter
    training: bool
    _layout: FieldLayout
    _handle: torch.Tensor

    def _bags(self, request: Request) -> Bags: ...

    def _note_forward(self, lookup: Lookup, request: Request, training: bool, rows_need_grad: bool) -> None: ...


def pool(layer: Layer, request: Request) -> torch.Tensor:
    """Return the weighted sum of each bag's rows, as float32 on the CPU, attached to the graph."""
    rows = layer.rows
    weights = request.weights
    is_grad_enabled = torch.is_grad_enabled()
    rows_need_grad = is_grad_enabled and rows.requires_grad
    weights_need_grad = is_grad_enabled and weights is not None and weights.requires_grad
    pooled: torch.Tensor
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        if not torch.compiler.is_dynamo_compiling() or _is_exporting():
            raise InputError(
                "A table's rows can't be part of an exported or traced graph. Use torch.compile, or export only the "
                "part of the model that takes the looked-up rows."
            )
        pooled, _ = _pool_operator(
            rows,
            weights,
            layer._handle,
            request.ids,
            request.offsets,
            request.keys,
            request.shape,
            layer.training,
            rows_need_grad,
            weights_need_grad,
        )
        return pooled

    pooling = Pooling(layer, request, layer.training, rows_need_grad, weights_need_grad)
    if rows_need_grad or weights_need_grad:
        pooled = _Pool.apply(rows, weights, pooling)  # type: ignore[no-untyped-call]
        return pooled
    return pooling.take_result()


def _is_exporting() -> bool:
    # In PyTorch 2.8, the public function is true under `torch.compile` too.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


class Pooling:
    """One forward pass of a layer, with what its backward pass needs."""

    def __init__(
        self, layer: Layer, request: Request, training: bool, rows_need_grad: bool, weights_need_grad: bool
    ) -> None:
        self.rows = layer.rows
        if not isinstance(self.rows, RowsParameter):
            raise InputError(
                f"The parameter `rows` of {layer} has been replaced, as FSDP and torch.func do, and no longer stands "
                "for its tables. Leave it as it is. To train on several ranks, use DistributedDataParallel."
            )
        self.rows_need_grad = rows_need_grad
        self.weights_need_grad = weights_need_grad
        backend = backend_of(self.rows.pending.store)
        bags = layer._bags(request)
        with parallel.limit(torch.get_num_threads()):
            lookup = Lookup(layer._layout, bags.ids, bags.offsets, bags.weights)
            layer._note_forward(lookup, request, training, rows_need_grad)
            if request.weights is not None and weights_need_grad:  # Their gradient needs the rows themselves.
                [self._values] = backend.pull([lookup.unique_ids], training)
                self._sources = bags.sources
                self._num_weights = len(request.weights)
                pooled = lookup.pool(self._values)
            else:
                pooled = backend.pool(lookup, training)
        self._lookup = lookup
        self._result = pooled.reshape(request.shape)

    def take_result(self) -> torch.Tensor:
        """Return the pooled rows. They aren't kept, as the backward pass doesn't need them."""
        result = torch.from_numpy(self._result)
        del self._result
        return result

    def backward(self, gradient: torch.Tensor, accumulator: Node | None) -> torch.Tensor | None:
        """Leave the rows' gradients with the layer, and return that of the weights if they need one.

        Args:
            gradient: That of the result.
            accumulator: The autograd node of the layer's `rows`, if they need a gradient.
        """
        grad_pooled = _contiguous(gradient)
        if self.rows_need_grad and accumulator is not None and _will_accumulate(accumulator):
            with parallel.limit(torch.get_num_threads()):
                self.rows.add_gradients(self._lookup.backward(grad_pooled))
        if not self.weights_need_grad:
            return None
        grad_weights = self._weight_gradients(grad_pooled.reshape(self._lookup.shape))
        if self._sources is not None:
            grad_weights = np.bincount(self._sources, grad_weights, self._num_weights).astype(np.float32)
        return torch.from_numpy(grad_weights)

    def _weight_gradients(self, grad_pooled: Floats) -> Floats:
        """Return the product of each occurrence's row and its bag's gradient, field by field."""
        layout = self._lookup.layout
        index = self._lookup.bag_index
        examples, fields = np.divmod(index.bag_positions, np.int64(1 << layout.field_bits))
        products = np.empty(len(fields), np.float32)
        for t, (start, stop) in enumerate(itertools.pairwise(index.occurrence_offsets)):
            rows = self._lookup.unique_ids.rows(self._values, t)[index.inverse_indices[start:stop]]
            vectors = np.lib.stride_tricks.sliding_window_view(grad_pooled, int(layout.dims[t]), axis=1)
            gradients = vectors[examples[start:stop], layout.column_offsets[fields[start:stop]]]
            products[start:stop] = (rows * gradients).sum(axis=1)
        return products[np.argsort(fields, kind="stable")]


def _contiguous(tensor: torch.Tensor) -> Floats:
    if tensor.is_contiguous():
        return tensor.numpy(force=True)
    array = memory.empty(tuple(tensor.shape), np.float32)
    torch.from_numpy(array).copy_(tensor)
    return array


def _will_accumulate(accumulator: Node) -> bool:
    """Return whether this backward pass adds to the rows' gradient. One for certain other inputs doesn't."""
    if torch._C._current_graph_task_id() == -1:  # Compiled autograd has no engine to ask.
        return True
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # PyTorch's answer for an input of `torch.autograd.grad`.
        raise InputError(
            "torch.autograd.grad can't return the gradient of a table's rows. Call backward(), or leave them out of "
            "its inputs, with [p for p in model.parameters() if p.numel()]."
        ) from None


def _placeholder(rows: torch.Tensor) -> torch.Tensor:
    """Return the gradient that autograd gets for the rows. DDP waits for one from every parameter."""
    return rows.new_empty(0)


# Eager


class _Pool(torch.autograd.Function):
    """The autograd node of a `Pooling`. Its inputs with gradients are the layer's `rows` and the weights."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor | None, pooling: Pooling) -> torch.Tensor:
        ctx.pooling = pooling
        return pooling.take_result()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Only with `create_graph` is there a second derivative to refuse, and the decorator takes time.
        backward = _backward_once if torch.is_grad_enabled() else _backward
        return outside_graph(backward, ctx, gradient)  # Compiled autograd would trace it.


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    pooling: Pooling = ctx.pooling
    grad_weights = pooling.backward(gradient, accumulator=ctx.next_functions[0][0])
    return _placeholder(pooling.rows) if pooling.rows_need_grad else None, grad_weights, None


_backward_once = once_differentiable(_backward)


# Compiled

_numbers = itertools.count()
_poolings: dict[int, Pooling] = {}
"""By the number on its ticket, each `Pooling` whose backward pass may yet come."""


@torch.library.custom_op("sparseloom::pool", mutates_args=())
def _pool_operator(
    rows: torch.Tensor,
    weights: torch.Tensor | None,
    handle: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    keys: Sequence[int] | None,
    shape: Sequence[int],
    training: bool,
    rows_need_grad: bool,
    weights_need_grad: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pooled rows, and a ticket for the backward pass, which holds for as long as the graph keeps it."""
    request = Request(ids, shape, offsets, weights, keys)
    pooling = Pooling(module_of(handle), request, training, rows_need_grad, weights_need_grad)
    number = next(_numbers)
    ticket = np.array([number])
    if rows_need_grad or weights_need_grad:
        _poolings[number] = pooling
        weakref.finalize(ticket, _poolings.pop, number)
    return pooling.take_result(), torch.from_numpy(ticket)


@torch.library.custom_op("sparseloom::pool_backward", mutates_args=())
def _backward_operator(ticket: torch.Tensor, gradient: torch.Tensor, num_weights: int) -> torch.Tensor:
    """Do `Pooling.backward`. Where the weights need no gradient, `num_weights` is 0."""
    pooling = _poolings[int(ticket)]
    grad_weights = pooling.backward(gradient, _accumulator_of(pooling.rows))
    return gradient.new_empty(0) if grad_weights is None else grad_weights


class _Probe(torch.autograd.Function):
    """A node that only leads to its input's. Within an operator, PyTorch's own functions make no nodes."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> torch.Tensor:
        return rows.new_empty(0)


def _accumulator_of(rows: RowsParameter) -> Node | None:
    if not rows.requires_grad:
        return None
    with torch.enable_grad():
        probed = _Probe.apply(rows)  # type: ignore[no-untyped-call]
    accumulator: Node = probed.grad_fn.next_functions[0][0]
    return accumulator


@_pool_operator.register_fake
def _pool_shapes(
    rows: torch.Tensor, weights: Any, handle: torch.Tensor, ids: Any, offsets: Any, keys: Any, shape: Any, *flags: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    return handle.new_empty(shape, dtype=torch.float32), handle.new_empty(1)


@_backward_operator.register_fake
def _backward_shape(ticket: torch.Tensor, gradient: torch.Tensor, num_weights: int) -> torch.Tensor:
    return gradient.new_empty(num_weights)


def _save_ticket(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    rows, weights, *_, weights_need_grad = inputs
    ctx.rows = rows
    ctx.num_weights = weights.shape[0] if weights_need_grad else 0
    ctx.save_for_backward(output[1])


def _call_backward(ctx: Any, gradient: torch.Tensor, _: Any) -> tuple[Any, ...]:
    [ticket] = ctx.saved_tensors
    grad_weights = _backward_operator(ticket, gradient, ctx.num_weights)
    rows_need_grad, weights_need_grad, *others = ctx.needs_input_grad
    return (
        # Made from the operator's result, or compiled autograd would drop the call.
        grad_weights[:0].to(ctx.rows) if rows_need_grad else None,
        grad_weights if weights_need_grad else None,
        *[None] * len(others),
    )


_pool_operator.register_autograd(_call_backward, setup_context=_save_ticket)
# It changes something that the compiler can't see, so its calls must never be dropped or merged.
_register_effectful_op(torch.ops.sparseloom.pool_backward.default, _EffectType.ORDERED)
