"""Encoded examples: what a model is trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints, ceil_div
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import encode

MOST_BATCH_IDS = 1 << 22
GROUP = np.dtype([("id", np.uint64), ("given", bool)])
"""An example's group for GAUC. It has a flag because no id is free to stand for a blank."""


@dataclass(frozen=True)
class Examples:
    """Some examples, each with a bag of ids for every field.

    Two examples with user = 7, 8 and tags = [3, 9], [] give:

        fields      2
        ids         [7, 3, 9, 8]
        offsets     [0, 1, 3, 4, 4]      bag b = example * fields + field has ids[offsets[b] : offsets[b + 1]]
        id_weights  [1, 0.5, 0.5, 1]     so that a bag's weighted sum is its mean
    """

    fields: int
    ids: Ids  # [ids]
    offsets: Indices  # [examples * fields + 1]
    id_weights: Floats | None  # [ids], or None if all are 1
    labels: Floats  # [examples, labels], NaN for a blank
    weights: Floats  # [examples]
    groups: Array | None = None  # [examples] of GROUP

    def __len__(self) -> int:
        return len(self.weights)

    def part(self, start: int, stop: int) -> Self:
        """Return the examples from `start` up to `stop`, which may lie beyond the end. Only the offsets are copied."""
        if start == 0 and stop >= len(self):
            return self
        stop = min(stop, len(self))
        offsets = self.offsets[start * self.fields : stop * self.fields + 1]
        id_range = slice(offsets[0], offsets[-1])
        return type(self)(
            fields=self.fields,
            ids=self.ids[id_range],
            offsets=offsets - offsets[0],
            id_weights=None if self.id_weights is None else self.id_weights[id_range],
            labels=self.labels[start:stop],
            weights=self.weights[start:stop],
            groups=None if self.groups is None else self.groups[start:stop],
        )

    def split(self, size: int) -> list[Self]:
        """Return the examples in parts of this size, of which the last may be shorter."""
        return [self.part(start, start + size) for start in range(0, len(self), size)]

    def take(self, indices: Ints) -> Self:
        """Return a copy of the examples at these indices, in their order."""
        labels = self.labels[indices]  # First, as NumPy checks the indices and the kernels don't.
        offsets = memory.empty(len(indices) * self.fields + 1, np.uint32)
        num_ids = encode.take_offsets(self.offsets, self.fields, indices, offsets)

        def take_values(values: Array) -> Array:
            taken = memory.empty(num_ids, values.dtype)
            encode.take_values(values, self.offsets, self.fields, indices, taken)
            return taken

        return type(self)(
            fields=self.fields,
            ids=take_values(self.ids),
            offsets=offsets,
            id_weights=None if self.id_weights is None else take_values(self.id_weights),
            labels=labels,
            weights=self.weights[indices],
            groups=None if self.groups is None else self.groups[indices],
        )


def interleave(
    length_addresses: Ints, value_addresses: Ints, num_examples: int, num_values: int, dtype: type[np.generic]
) -> tuple[Array, Indices]:
    """Turn bags that are stored field by field into the values and offsets of `Examples`.

    Args:
        length_addresses: [fields]. Where each field's uint32 bag lengths lie in memory.
        value_addresses: [fields]. Where its values lie. The kernel uses these up as its cursors.
        num_examples: The bags in each field.
        num_values: The values in all fields.
        dtype: That of the values: uint64 for ids, or float32 for their weights.
    """
    _check_offsets_fit(num_values)
    values = memory.empty(num_values + 1, dtype)  # The kernel may write one beyond the end.
    offsets = memory.empty(num_examples * len(length_addresses) + 1, np.uint32)
    encode.interleave(length_addresses, value_addresses, offsets, values)
    return values[:num_values], offsets


def concatenate(parts: list[Examples]) -> Examples:
    """Return the parts as one. They are taken out of the list as they are copied, so that memory doesn't double."""
    if len(parts) == 1:
        return parts.pop()
    num_ids = sum(len(part.ids) for part in parts)
    _check_offsets_fit(num_ids)

    fields = parts[0].fields
    weights = np.concatenate([part.weights for part in parts])
    groups = [part.groups for part in parts if part.groups is not None]
    joined = Examples(
        fields=fields,
        ids=np.empty(num_ids, np.uint64),
        offsets=np.zeros(len(weights) * fields + 1, np.uint32),
        id_weights=None if parts[0].id_weights is None else np.empty(num_ids, np.float32),
        labels=np.concatenate([part.labels for part in parts]),
        weights=weights,
        groups=np.concatenate(groups) if groups else None,
    )

    first_id = 0
    first_bag = 0
    while parts:
        part = parts.pop(0)
        id_range = slice(first_id, first_id + len(part.ids))
        joined.ids[id_range] = part.ids
        if joined.id_weights is not None:
            joined.id_weights[id_range] = part.id_weights
        joined.offsets[first_bag : first_bag + len(part.offsets)] = part.offsets + np.uint32(first_id)
        first_id += len(part.ids)
        first_bag += len(part.offsets) - 1
    return joined


def rebatch(
    chunks: Iterable[Examples], size: int, slice_size: int | None = None, most_ids: int = MOST_BATCH_IDS
) -> Iterator[Examples]:
    """Yield the same examples in batches of exactly `size`, but for the last.

    With a `slice_size`, a batch of long lists ends sooner: with the slice that takes it past `most_ids`.
    """
    pending: list[Examples] = []
    pending_examples = 0
    pending_ids = 0
    batch_size = size
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            part = chunk.part(start, start + batch_size - pending_examples)
            if slice_size and pending_ids <= most_ids < pending_ids + len(part.ids):
                ids_before_example = part.offsets[:: part.fields]
                examples_to_pass = int(np.searchsorted(ids_before_example, most_ids - pending_ids, side="right"))
                num_slices = ceil_div(pending_examples + examples_to_pass, slice_size)
                batch_size = min(num_slices * slice_size, size)
                part = part.part(0, batch_size - pending_examples)

            pending.append(part)
            start += len(part)
            pending_examples += len(part)
            pending_ids += len(part.ids)
            if pending_examples == batch_size:
                yield concatenate(pending)  # That empties the list.
                pending_examples = 0
                pending_ids = 0
                batch_size = size
    if pending:
        yield concatenate(pending)


def _check_offsets_fit(num_ids: int) -> None:
    if num_ids >= 2**32:
        raise InputError(
            f"The rows in memory at one time hold {num_ids:,} ids, and the limit is 2**32. Shorten the lists."
        )
