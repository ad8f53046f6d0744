"""The embedding layers. They compute on the CPU and return their result on the device that the ids are on."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any, Literal

import numpy as np
import torch

from sparseloom.arrays import Ids, Indices, Ints
from sparseloom.errors import InputError, NonFiniteError
from sparseloom.nn.layer import TableLayer
from sparseloom.store.arguments import as_ids
from sparseloom.store.settings import check_int
from sparseloom.store.store import Table
from sparseloom.store.unique_ids import GRADIENT_LIMIT


class Embedding(TableLayer):
    """Looks up a row for each id. In `eval()` mode, an id without a row reads as zeros.

    Args:
        table: A table from `Store.table`.

    Examples:
        >>> import sparseloom as sl
        >>> users = sl.nn.Embedding(sl.Store().table("user", dim=8))
        >>> users(torch.tensor([7, 2**62, -1])).shape
        torch.Size([3, 8])
    """

    def __init__(self, table: Table) -> None:
        super().__init__([table])
        self.table = table

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the rows, [*ids.shape, dim], of ids of any shape."""
        id_array = _as_id_array(ids)
        rows = self._pool(id_array.reshape(-1), shape=(*id_array.shape, self.table.dim))
        return _to_device_of(ids, rows)


class EmbeddingFields(TableLayer):
    """Looks up one id in each of several tables, all in one pass. This is the fastest of the layers.

    Args:
        tables: A table for each field, all of one dim and in one store. A table may stand for several fields.

    Examples:
        >>> import sparseloom as sl
        >>> store = sl.Store()
        >>> fields = sl.nn.EmbeddingFields([store.table("user", dim=8), store.table("item", dim=8)])
        >>> fields(torch.tensor([[7, 3], [7, 9], [8, 3]])).shape
        torch.Size([3, 2, 8])
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        if not isinstance(tables, Iterable):
            raise InputError("EmbeddingFields takes a list of tables, one for each field.")
        fields = list(tables)
        super().__init__(fields)
        self.tables = tuple(fields)
        dims = {table.dim for table in fields}
        if len(dims) > 1:
            raise InputError(f"The tables of one EmbeddingFields must have one dim, not {sorted(dims)}.")

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the rows, [batch, fields, dim], of ids [batch, fields]. Field f reads `tables[f]`."""
        id_array = _as_id_array(ids)
        num_fields = len(self.tables)
        if id_array.ndim < 2 or id_array.shape[-1] != num_fields:
            raise InputError(f"ids must have the shape [batch, {num_fields}], not {list(id_array.shape)}.")
        rows = self._pool(id_array.reshape(-1), shape=(*id_array.shape, self.tables[0].dim))
        return _to_device_of(ids, rows)


class EmbeddingBag(TableLayer):
    """Pools the rows of each bag of ids, and is called as `torch.nn.EmbeddingBag` is. An empty bag gives zeros.

    Args:
        table: A table from `Store.table`.
        mode: With weights w, which are 1 unless given, a bag is `sum(w * row)` divided by 1 for "sum", by `sum(w)` for
            "mean", and by `sqrt(sum(w ** 2))` for "sqrtn".
        include_last_offset: Whether the offsets end with the number of ids.

    Examples:
        >>> import sparseloom as sl
        >>> table = sl.Store().table("tag", dim=2, init=sl.init.Constant(1))
        >>> tags = sl.nn.EmbeddingBag(table, mode="sum")
        >>> tags(torch.tensor([4, 5, 6]), offsets=torch.tensor([0, 2, 2])).tolist()
        [[2.0, 2.0], [0.0, 0.0], [1.0, 1.0]]
    """

    def __init__(
        self, table: Table, mode: Literal["sum", "mean", "sqrtn"] = "mean", *, include_last_offset: bool = False
    ) -> None:
        super().__init__([table])
        if mode not in ("sum", "mean", "sqrtn"):
            raise InputError(f'mode must be "sum", "mean" or "sqrtn", not {mode!r}.')
        self.table = table
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the pooled rows, [bags, dim].

        Args:
            ids: Either [bags, size], or flat.
            offsets: With flat ids, where each bag starts.
            per_sample_weights: A weight for each id, in the shape of `ids`. They may need gradients.
        """
        id_array = _as_id_array(ids)
        bag_offsets = _bag_offsets(id_array, offsets, self.include_last_offset)
        weights = None
        if per_sample_weights is not None:
            weights = _checked_weights(per_sample_weights, id_array.shape)

        shape = (len(bag_offsets) - 1, self.table.dim)
        pooled = self._pool(id_array.reshape(-1), shape, offsets=bag_offsets, weights=weights)
        if self.mode != "sum":
            pooled = pooled / self._divisors(bag_offsets, weights)[:, None]
        return _to_device_of(ids, pooled)

    def _divisors(self, bag_offsets: Indices, weights: torch.Tensor | None) -> torch.Tensor:
        """Return what "mean" or "sqrtn" divides each bag's sum by, with 1 in place of 0."""
        sizes = torch.from_numpy(np.diff(bag_offsets.astype(np.int64)))
        if weights is None:
            totals = sizes
        else:
            terms = weights if self.mode == "mean" else weights.square()
            bag_of_id = torch.repeat_interleave(sizes)
            totals = terms.new_zeros(len(sizes)).index_add(0, bag_of_id, terms)
        totals = totals.masked_fill(totals == 0, 1).float()
        return totals if self.mode == "mean" else totals.sqrt()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class SequenceEmbedding(TableLayer):
    """Looks up the rows of histories, each oldest first, and pads them with zeros to one length.

    Give it the candidate item's table, and an id gets one update a step from both layers.

    Args:
        table: A table from `Store.table`.
        max_length: How many of each history's newest ids are kept. With None, the longest history sets the length.
        include_last_offset: Whether the offsets end with the number of ids.

    Examples:
        >>> import sparseloom as sl
        >>> history = sl.nn.SequenceEmbedding(sl.Store().table("item", dim=8), max_length=3)
        >>> rows, lengths = history([[1, 2, 3, 4], [5]])
        >>> rows.shape, lengths.tolist()
        (torch.Size([2, 3, 8]), [3, 1])
    """

    def __init__(self, table: Table, max_length: int | None = None, *, include_last_offset: bool = False) -> None:
        super().__init__([table])
        self.max_length = None if max_length is None else check_int("max_length", max_length, 1, 1 << 24)
        self.table = table
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: torch.Tensor | Sequence[Sequence[int]], offsets: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the padded rows, [histories, length, dim], and the number of ids kept of each, [histories].

        Args:
            ids: A list of lists, or ids as for `EmbeddingBag`.
            offsets: With flat ids, where each history starts.
        """
        flat_ids, history_offsets = self._flatten(ids, offsets)
        full_lengths = np.diff(history_offsets)
        padded_length = self.max_length or int(full_lengths.max(initial=0))
        lengths = np.minimum(full_lengths, padded_length)

        # Each position of the result is a bag, of one id or none.
        positions = np.arange(padded_length)
        is_filled = positions < lengths[:, None]
        first_kept = history_offsets[1:] - lengths
        kept_ids = flat_ids[(first_kept[:, None] + positions)[is_filled]]
        bag_offsets = np.append(0, np.cumsum(is_filled)).astype(np.uint32)

        padded = self._pool(kept_ids, shape=(*is_filled.shape, self.table.dim), offsets=bag_offsets)
        return _to_device_of(ids, padded), _to_device_of(ids, torch.from_numpy(lengths))

    def _flatten(self, ids: Any, offsets: torch.Tensor | None) -> tuple[Ids, Ints]:
        """Return the histories end to end, and where each starts and the last one ends."""
        if offsets is None and isinstance(ids, list | tuple) and all(isinstance(item, Sized) for item in ids):
            no_ids = _as_id_array([])
            histories = [_as_id_array(history).reshape(-1) if len(history) else no_ids for history in ids]
            return np.concatenate([no_ids, *histories]), np.cumsum([0, *map(len, histories)])
        id_array = _as_id_array(ids)
        return id_array.reshape(-1), _bag_offsets(id_array, offsets, self.include_last_offset).astype(np.int64)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, max_length={self.max_length}"


def _as_id_array(ids: Any) -> Ids:
    if type(ids) is torch.Tensor and ids.dtype is torch.int64:  # The usual case, which needs no checks.
        return ids.contiguous().numpy(force=True).view(np.uint64)
    if isinstance(ids, torch.Tensor):
        ids = ids.cpu()
    return as_ids(ids)


def _to_device_of(ids: Any, result: torch.Tensor) -> torch.Tensor:
    if isinstance(ids, torch.Tensor) and not ids.is_cpu:
        return result.to(ids.device)
    return result


def _bag_offsets(ids: Ids, offsets: torch.Tensor | None, include_last_offset: bool) -> Indices:
    """Return where each bag starts and the last one ends, [bags + 1]."""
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
    bag_offsets = starts.astype(np.int64)
    if not include_last_offset:
        bag_offsets = np.append(bag_offsets, len(ids))

    covers_the_ids = len(bag_offsets) > 0 and bag_offsets[0] == 0 and bag_offsets[-1] == len(ids)
    if not covers_the_ids or (bag_offsets[1:] < bag_offsets[:-1]).any():
        end = "end at" if include_last_offset else "not pass"
        raise InputError(
            f"offsets must start at 0, never decrease and {end} the number of ids, {len(ids)}. "
            f"They are {np.array2string(starts, threshold=12, separator=', ')}."
        )
    return bag_offsets.astype(np.uint32)


def _checked_weights(per_sample_weights: Any, ids_shape: tuple[int, ...]) -> torch.Tensor:
    """Return the weights as flat float32 on the CPU, still attached to their graph."""
    weights = torch.as_tensor(per_sample_weights)
    if tuple(weights.shape) != ids_shape or weights.is_complex():
        raise InputError(
            f"per_sample_weights must be real numbers in the ids' shape, {list(ids_shape)}, "
            f"not {weights.dtype} {list(weights.shape)}."
        )
    weights = weights.to("cpu", torch.float32).reshape(-1)
    is_valid = weights.detach().abs() <= GRADIENT_LIMIT  # False for NaN too.
    if not is_valid.all():
        position = int(torch.nonzero(~is_valid)[0, 0])
        raise NonFiniteError(
            f"per_sample_weights[{position}] is {weights[position].item():g}. "
            f"Weights must be finite and at most {GRADIENT_LIMIT:g} in size."
        )
    return weights
