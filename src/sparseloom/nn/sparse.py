"""An embedding of a fixed number of rows, whose gradient has only the rows that were used."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

from sparseloom.errors import InputError
from sparseloom.nn.embedding import Embedding
from sparseloom.store.arguments import as_ids
from sparseloom.store.settings import check_int
from sparseloom.store.store import Table

_HOOKED = WeakIdKeyDictionary()


class _OutOfRange(InputError, IndexError):
    """Also what `torch.nn.Embedding` raises."""


class SparseEmbedding(torch.nn.Module):
    """Ids of any shape, from 0 to `num_embeddings` - 1, to [*ids.shape, dim].

    `weight` is an ordinary parameter on any device, drawn from Normal(0, 1). Its gradient is a coalesced sparse tensor:
    the distinct ids in ascending order, each with the sum over its occurrences. If `deterministic`, that sum is in
    input order on every device; otherwise a GPU adds in any order.

    With a store's `table`, the rows are the table's and take memory only once trained. There is then no `weight`, and
    `TableOptimizer` updates them.
    """

    def __init__(
        self,
        num_embeddings: int,
        dim: int,
        deterministic: bool = True,
        *,
        table: Table | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = check_int("num_embeddings", num_embeddings, 1, 2**63 - 1)
        self.dim = check_int("dim", dim, 1, 1 << 24)
        if not isinstance(deterministic, bool):
            raise InputError(f"deterministic must be True or False, not {deterministic!r}. A table is given as table=.")
        self.deterministic, self.stored = deterministic, None if table is None else Embedding(table)
        if table is None:
            self.weight = torch.nn.Parameter(torch.randn(self.num_embeddings, self.dim, device=device, dtype=dtype))
        elif table.dim != dim:
            raise InputError(f'The table "{table.name}" has dim {table.dim}, not {dim}.')
        elif device is not None or dtype is not None:
            raise InputError("A table has its own dtype, and its rows come back on the ids' device. Leave both out.")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = self._checked(ids)
        if self.stored is not None:
            return self.stored.forward(ids)
        weight = self.weight
        if weight.requires_grad and weight.is_leaf and weight not in _HOOKED:  # Here, since a copy loses its hooks.
            _HOOKED[weight] = weight.register_post_accumulate_grad_hook(_coalesce)  # type: ignore[no-untyped-call]
        rows: torch.Tensor = _Gather.apply(weight, ids.to(weight.device), self.deterministic)  # type: ignore[no-untyped-call]
        return rows

    def _checked(self, ids: Any) -> torch.Tensor:
        if not isinstance(ids, torch.Tensor):
            ids = torch.from_numpy(as_ids(ids).view("int64"))
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise InputError(f"ids must be integers, not {ids.dtype}.")
        signed: torch.Tensor = ids.long()
        wrong = (signed < 0) | (signed >= self.num_embeddings)
        if wrong.any():  # On a GPU, the look-up itself would fail later and leave the device unusable.
            raise _OutOfRange(
                f"The id {ids.reshape(-1)[int(wrong.reshape(-1).nonzero()[0])].item()} is out of range: this layer has "
                f"the ids 0 to {self.num_embeddings - 1}. For raw ids, use sl.nn.Embedding."
            )
        return signed

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dim}, deterministic={self.deterministic}"


def _coalesce(weight: torch.Tensor) -> None:
    """Autograd forgets that a gradient is coalesced when it stores it, and may repeat rows when it adds two."""
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = weight.grad.coalesce()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, ids: torch.Tensor, deterministic: bool) -> torch.Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.deterministic = weight.shape, deterministic
        return torch.nn.functional.embedding(ids, weight).detach()  # Not a view, so that it may be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ids, dim = ctx.saved_tensors[0].reshape(-1), ctx.shape[1]
        terms = gradient.reshape(-1, dim).to(torch.promote_types(gradient.dtype, torch.float32))
        if ctx.deterministic and len(ids):
            ascending, order = ids.sort(stable=True)
            distinct, counts = ascending.unique_consecutive(return_counts=True)
            sums = torch.segment_reduce(terms[order], "sum", lengths=counts, unsafe=True)  # One thread adds up a run.
        else:
            distinct, places = ids.unique(return_inverse=True)
            sums = terms.new_zeros(len(distinct), dim).index_add_(0, places, terms)
        parts = (distinct[None], sums.to(gradient.dtype), ctx.shape)
        return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False), None, None
