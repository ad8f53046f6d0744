"""The embedding layers. They compute on the CPU and return their result on the device that the ids are on."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any, Literal

import numpy as np
import torch

from sparseloom.arrays import Ids, Indices
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.nn.layer import TableLayer
from sparseloom.store.arguments import as_ids
from sparseloom.store.settings import check_int
from sparseloom.store.store import Table
from sparseloom.store.unique_ids import GRADIENT_LIMIT


class Embedding(TableLayer):
    """Ids of any shape to [*ids.shape, dim]. In `eval()` mode an id without a row reads as zeros."""

    def __init__(self, table: Table) -> None:
        super().__init__([table])
        self.table = table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        checked = _ids(ids)
        return _beside(ids, self._pool(checked.reshape(-1), (*checked.shape, self.table.dim)))


class EmbeddingFields(TableLayer):
    """Ids [batch, fields] to [batch, fields, dim], where field f reads `tables[f]`: all tables in one pass.

    A table may stand for several fields.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        if not isinstance(tables, Iterable):
            raise InputError("EmbeddingFields takes a list of tables, one for each field.")
        fields = list(tables)
        super().__init__(fields)
        self.tables = tuple(fields)
        if len(dims := {table.dim for table in fields}) > 1:
            raise InputError(f"The tables of one EmbeddingFields must have one dim, not {sorted(dims)}.")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        checked, fields = _ids(ids), len(self.tables)
        if checked.ndim < 2 or checked.shape[-1] != fields:
            raise InputError(f"ids must have the shape [batch, {fields}], not {list(checked.shape)}.")
        return _beside(ids, self._pool(checked.reshape(-1), (*checked.shape, self.tables[0].dim)))


class EmbeddingBag(TableLayer):
    """Bags of ids to [bags, dim], called as `torch.nn.EmbeddingBag` is. An empty bag gives zeros.

    With weights w, which are 1 unless given, a bag is sum(w * row) divided by 1 for "sum", by sum(w) for "mean", and by
    sqrt(sum(w ** 2)) for "sqrtn".
    """

    def __init__(
        self, table: Table, mode: Literal["sum", "mean", "sqrtn"] = "mean", *, include_last_offset: bool = False
    ) -> None:
        super().__init__([table])
        if mode not in ("sum", "mean", "sqrtn"):
            raise InputError(f'mode must be "sum", "mean" or "sqrtn", not {mode!r}.')
        self.table, self.mode, self.include_last_offset = table, mode, include_last_offset

    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Either ids [bags, size], or flat ids with the offsets at which the bags start."""
        checked = _ids(ids)
        bounds = _bounds(checked, offsets, self.include_last_offset)
        weights = None if per_sample_weights is None else _weights(per_sample_weights, checked.shape)
        pooled = self._pool(checked.reshape(-1), (len(bounds) - 1, self.table.dim), bounds, weights)
        if self.mode != "sum":
            totals = sizes = torch.from_numpy(np.diff(bounds.astype(np.int64)))
            if weights is not None:
                terms = weights if self.mode == "mean" else weights.square()
                totals = terms.new_zeros(len(sizes)).index_add(0, torch.repeat_interleave(sizes), terms)
            totals = totals.masked_fill(totals == 0, 1).float()
            pooled = pooled / (totals if self.mode == "mean" else totals.sqrt())[:, None]
        return _beside(ids, pooled)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class SequenceEmbedding(TableLayer):
    """Histories, each oldest first, to their rows [histories, length, dim] and their lengths [histories].

    Only the newest `max_length` ids of each are kept, and zeros follow them. Without a `max_length`, the longest
    history sets the length. Give it the candidate item's table, and an id gets one update a step from both layers.
    """

    def __init__(self, table: Table, max_length: int | None = None, *, include_last_offset: bool = False) -> None:
        super().__init__([table])
        self.max_length = None if max_length is None else check_int("max_length", max_length, 1, 1 << 24)
        self.table, self.include_last_offset = table, include_last_offset

    def forward(
        self, ids: torch.Tensor | Sequence[Sequence[int]], offsets: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Either ids as for `EmbeddingBag`, or a list of lists."""
        if offsets is None and isinstance(ids, list | tuple) and all(isinstance(each, Sized) for each in ids):
            histories = [_ids(each if len(each) else []).reshape(-1) for each in ids]
            checked, bounds = np.concatenate([_ids([]), *histories]), np.cumsum([0, *map(len, histories)])
        else:
            checked = _ids(ids)
            bounds = _bounds(checked, offsets, self.include_last_offset).astype(np.int64)
        width = self.max_length or int(np.diff(bounds).max(initial=0))
        lengths = np.minimum(np.diff(bounds), width)
        filled = np.arange(width) < lengths[:, None]  # Each place is a bag, of one id or none.
        newest = checked.reshape(-1)[((bounds[1:] - lengths)[:, None] + np.arange(width))[filled]]
        places = np.append(0, np.cumsum(filled)).astype(np.uint32)
        padded = self._pool(newest, (*filled.shape, self.table.dim), places)
        return _beside(ids, padded), _beside(ids, torch.from_numpy(lengths))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, max_length={self.max_length}"


def _bounds(ids: Ids, offsets: torch.Tensor | None, include_last_offset: bool) -> Indices:
    """Where each bag starts and the last one ends."""
    if ids.ndim == 2 and offsets is None:
        return np.arange(len(ids) + 1, dtype=np.uint32) * np.uint32(ids.shape[1])
    if ids.ndim != 1 or offsets is None:
        given = "without" if offsets is None else "with"
        raise InputError(
            f"ids must be [bags, size] without offsets or flat with them, not {list(ids.shape)} {given} offsets."
        )
    starts = np.asarray(offsets.cpu() if isinstance(offsets, torch.Tensor) else offsets)
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise InputError(f"offsets must be a flat array of integers, not {starts.dtype} {list(starts.shape)}.")
    bounds = starts.astype(np.int64) if include_last_offset else np.append(starts.astype(np.int64), len(ids))
    if not len(bounds) or bounds[0] != 0 or bounds[-1] != len(ids) or (bounds[1:] < bounds[:-1]).any():
        end = "end at" if include_last_offset else "not pass"
        raise InputError(
            f"offsets must start at 0, never decrease and {end} the number of ids, {len(ids)}. "
            f"They are {np.array2string(starts, threshold=12, separator=', ')}."
        )
    return bounds.astype(np.uint32)


def _ids(ids: Any) -> Ids:
    if type(ids) is torch.Tensor and ids.dtype is torch.int64:
        return ids.contiguous().numpy(force=True).view(np.uint64)
    return as_ids(ids.cpu() if isinstance(ids, torch.Tensor) else ids)


def _beside(ids: Any, result: torch.Tensor) -> torch.Tensor:
    return result.to(ids.device) if isinstance(ids, torch.Tensor) and not ids.is_cpu else result


def _weights(given: Any, shape: tuple[int, ...]) -> torch.Tensor:
    weights = torch.as_tensor(given)
    if tuple(weights.shape) != shape or weights.is_complex():
        raise InputError(
            f"per_sample_weights must be real numbers in the ids' shape, {list(shape)}, "
            f"not {weights.dtype} {list(weights.shape)}."
        )
    weights = weights.to("cpu", torch.float32).reshape(-1)
    for position in torch.nonzero(~(weights.detach().abs() <= GRADIENT_LIMIT))[:1, 0].tolist():
        raise NonFiniteError(
            f"per_sample_weights[{position}] is {weights[position].item():g}. "
            f"Weights must be finite and at most {GRADIENT_LIMIT:g} in size."
        )
    return weights
