"""Encoded rows: what a model is trained on."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import encode

MOST_BATCH_IDS = 1 << 22
GROUP = np.dtype([("id", np.uint64), ("given", bool)])
"""No id is free to stand for a blank."""


@dataclass(frozen=True)
class Examples:
    """A grid of bags, row by row: bag `row * fields + field` is `ids[offsets[bag] : offsets[bag + 1]]`."""

    fields: int
    ids: Ids
    offsets: Indices
    id_weights: Floats | None
    labels: Floats  # [rows, labels], NaN for a blank
    weights: Floats  # [rows]
    groups: Array | None = None  # [rows] of GROUP, for GAUC

    def __len__(self) -> int:
        return len(self.weights)

    def part(self, start: int, stop: int) -> Self:
        if start == 0 and stop >= len(self):
            return self
        stop = min(stop, len(self))
        offsets = self.offsets[start * self.fields : stop * self.fields + 1]
        ids = slice(offsets[0], offsets[-1])
        id_weights = None if self.id_weights is None else self.id_weights[ids]
        rows = slice(start, stop)
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(
            self.fields, self.ids[ids], offsets - offsets[0], id_weights, self.labels[rows], self.weights[rows], groups
        )

    def split(self, size: int) -> list[Self]:
        return [self.part(start, start + size) for start in range(0, len(self), size)]

    def take(self, rows: Ints) -> Self:
        labels, weights = self.labels[rows], self.weights[rows]  # First, as these check the numbers.
        offsets = memory.empty(len(rows) * self.fields + 1, np.uint32)
        count = encode.take_offsets(self.offsets, self.fields, rows, offsets)

        def values(of: Array) -> Array:
            taken = memory.empty(count, of.dtype)
            encode.take_values(of, self.offsets, self.fields, rows, taken)
            return taken

        id_weights = None if self.id_weights is None else values(self.id_weights)
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(self.fields, values(self.ids), offsets, id_weights, labels, weights, groups)


def check_size(ids: int) -> None:
    if ids >= 2**32:
        raise InputError(f"The rows in memory at one time hold {ids:,} ids, and the limit is 2**32. Shorten the lists.")


def interleave(lengths: Ints, values: Ints, rows: int, count: int, kind: type[np.generic]) -> tuple[Array, Indices]:
    """A grid's `count` values and its offsets, from the addresses of each field's uint32 lengths and of its values."""
    check_size(count)
    dealt, offsets = memory.empty(count + 1, kind), memory.empty(rows * len(lengths) + 1, np.uint32)
    encode.interleave(lengths, values, offsets, dealt)
    return dealt[:count], offsets


def join(parts: list[Examples]) -> Examples:
    """The parts as one. They are taken out of the list as they are copied, so that memory doesn't double."""
    if len(parts) == 1:
        return parts.pop()
    first, count = parts[0], sum(len(part.ids) for part in parts)
    check_size(count)
    labels, weights = np.concatenate([part.labels for part in parts]), np.concatenate([part.weights for part in parts])
    fields, ids, offsets = (
        first.fields,
        np.empty(count, np.uint64),
        np.zeros(len(weights) * first.fields + 1, np.uint32),
    )
    id_weights = None if first.id_weights is None else np.empty(count, np.float32)
    groups = None if first.groups is None else np.concatenate([p.groups for p in parts if p.groups is not None])
    at = bag = 0
    while parts:
        part = parts.pop(0)
        ids[at : at + len(part.ids)] = part.ids
        if id_weights is not None:
            id_weights[at : at + len(part.ids)] = part.id_weights
        offsets[bag : bag + len(part.offsets)] = part.offsets + np.uint32(at)
        at, bag = at + len(part.ids), bag + len(part.offsets) - 1
    return Examples(fields, ids, offsets, id_weights, labels, weights, groups)


def rebatch(
    chunks: Iterable[Examples], size: int, slice_size: int | None = None, most_ids: int = MOST_BATCH_IDS
) -> Iterator[Examples]:
    """Yield the same rows in batches of exactly `size`, but for the last.

    With a `slice_size`, a batch of long lists ends sooner: with the slice that takes it past `most_ids`.
    """
    waiting: list[Examples] = []
    rows = ids = 0
    wanted = size
    for chunk in chunks:
        start = 0
        while start < len(chunk):
            part = chunk.part(start, start + wanted - rows)
            if slice_size and ids <= most_ids < ids + len(part.ids):
                ids_before_row = part.offsets[:: part.fields]
                rows_to_pass = rows + int(np.searchsorted(ids_before_row, most_ids - ids, side="right"))
                wanted = min(math.ceil(rows_to_pass / slice_size) * slice_size, size)
                part = part.part(0, wanted - rows)
            waiting.append(part)
            start += len(part)
            rows += len(part)
            ids += len(part.ids)
            if rows == wanted:
                yield join(waiting)
                rows = ids = 0
                wanted = size
    if waiting:
        yield join(waiting)
