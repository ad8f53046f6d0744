"""Encoded examples: what a model is trained on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from sparseloom.arrays import Array, Floats, Ids, Indices, Ints, ceil_div
from sparseloom.data.cells.ids import Bags
from sparseloom.data.one_hot import OneHotFields
from sparseloom.errors import InputError
from sparseloom.kernels import memory
from sparseloom.kernels.parse import example_hashes
from sparseloom.kernels.parse.bags import BagColumns, copy_bags, take_bags, take_offsets

MOST_BATCH_IDS = 1 << 22
GROUP = np.dtype([("id", np.uint64), ("given", bool)])
"""An example's group for GAUC. It has a flag because no id is free to stand for a blank."""


@dataclass(frozen=True)
class Examples:
    """Some examples, a field at a time. Every array is contiguous.

    A *one-hot* field has one id an example, or none, and is a plain column. A *bag* field has any number of ids, each
    with a weight. Three examples with user = 7, blank, 8 and tags = [3, 9], [], [4] give:

        is_bag       [False, True]
        ids          [[7, 0, 8]]
        present      [[True, False, True]]     no id is free to stand for a blank
        bag_offsets  [0, 2, 2, 3]              bag b = bag field * examples + example
        bag_ids      [3, 9, 4]                 bag b has bag_ids[bag_offsets[b] : bag_offsets[b + 1]]
        bag_weights  [0.5, 0.5, 1]             so that a bag's weighted sum is its mean
    """

    is_bag: Array  # [fields] bool. The fields of each kind keep their order.
    ids: Ids  # [one-hot fields, examples], 0 for a blank
    present: Array  # [one-hot fields, examples] bool
    bag_offsets: Indices  # [bag fields * examples + 1]
    bag_ids: Ids  # [ids in bags]
    bag_weights: Floats  # [ids in bags]
    labels: Floats  # [examples, labels], NaN for a blank
    weights: Floats  # [examples]
    groups: Array | None = None  # [examples] of GROUP

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def fields(self) -> int:
        """The number of fields, of both kinds."""
        return len(self.is_bag)

    @property
    def bag_fields(self) -> int:
        """The number of fields that are bags."""
        return len(self.is_bag) - len(self.ids)

    @property
    def num_ids(self) -> int:
        """The number of ids in all fields."""
        return int(np.count_nonzero(self.present)) + len(self.bag_ids)

    @property
    def bag_lengths(self) -> Indices:
        """[bag fields, examples]: the number of ids in each bag."""
        return np.diff(self.bag_offsets).reshape(self.bag_fields, len(self))

    @property
    def lengths(self) -> Indices:
        """[fields, examples]: the number of ids in each cell, of either kind."""
        lengths = np.empty((self.fields, len(self)), np.uint32)
        lengths[~self.is_bag] = self.present
        lengths[self.is_bag] = self.bag_lengths
        return lengths

    def field(self, field: int) -> Bags:
        """Return the ids in one field, of either kind."""
        bags_before = int(np.count_nonzero(self.is_bag[:field]))
        if not self.is_bag[field]:
            present = self.present[field - bags_before]
            return Bags(present.astype(np.uint32), self.ids[field - bags_before][present])
        offsets = self.bag_offsets[bags_before * len(self) : (bags_before + 1) * len(self) + 1]
        return Bags(np.diff(offsets), self.bag_ids[offsets[0] : offsets[-1]])

    def id_weights(self, field: int) -> Floats:
        """Return the weight of each id that `field` gives. In a one-hot field it is 1."""
        bags_before = int(np.count_nonzero(self.is_bag[:field]))
        if not self.is_bag[field]:
            return np.ones(np.count_nonzero(self.present[field - bags_before]), np.float32)
        start = self.bag_offsets[bags_before * len(self)]
        stop = self.bag_offsets[(bags_before + 1) * len(self)]
        return self.bag_weights[start:stop]

    def hashes(self) -> Ids:
        """Return a hash of each example's ids in their places, their weights, its labels and its weight."""
        hashes = np.zeros(len(self), np.uint64)
        numbers = np.vstack([self.labels.T, self.weights]).view(np.uint32).astype(np.uint64, order="C")
        example_hashes.absorb_one_hot(numbers, np.ones(numbers.shape, bool), hashes)
        example_hashes.absorb_one_hot(self.ids, self.present, hashes)
        if self.bag_fields and len(self):
            example_hashes.absorb_bags(self.bag_offsets, self.bag_ids, self.bag_weights.view(np.uint32), hashes)
        return hashes

    def with_one_hot_fields(self, ids: Ids) -> Self:
        """Return the examples with more fields at the end, which are never blank. `ids` is [new fields, examples]."""
        return replace(
            self,
            is_bag=np.append(self.is_bag, np.zeros(len(ids), bool)),
            ids=np.concatenate([self.ids, ids]),
            present=np.concatenate([self.present, np.ones(ids.shape, bool)]),
        )

    def part(self, start: int, stop: int) -> "Examples":
        """Return the examples from `start` up to `stop`, which may lie beyond the end."""
        return _join([_Span(self, min(start, len(self)), min(stop, len(self)))])

    def split(self, size: int) -> list["Examples"]:
        """Return the examples in parts of this size, of which the last may be shorter."""
        return [self.part(start, start + size) for start in range(0, len(self), size)]

    def take(self, indices: Ints) -> "Examples":
        """Return a copy of the examples at these indices, in their order."""
        weights = self.weights[indices]  # First, as NumPy checks the indices and the kernels don't.
        bags = empty_bags(np.zeros(1, np.uint32), len(indices), 0)
        if self.bag_fields:
            source = bag_columns(self)
            offsets = np.empty(self.bag_fields * len(indices) + 1, np.uint32)
            num_ids = take_offsets(source, self.bag_fields, indices, offsets)
            bags = empty_bags(offsets, len(indices), num_ids)
            take_bags(source, self.bag_fields, indices, bags)

        return Examples(
            is_bag=self.is_bag,
            ids=self.ids.take(indices, axis=1),
            present=self.present.take(indices, axis=1),
            bag_offsets=bags.offsets,
            bag_ids=bags.ids,
            bag_weights=bags.weights,
            labels=self.labels[indices],
            weights=weights,
            groups=None if self.groups is None else self.groups[indices],
        )


class PartlyEncoded(NamedTuple):
    """A chunk's examples, whose one-hot fields are yet to be written. `rebatch` writes them straight into batches."""

    unfinished: Examples
    """Its `ids` and `present` are those of `one_hot`."""
    one_hot: OneHotFields

    def finish(self) -> Examples:
        """Return the whole chunk's examples."""
        self.one_hot.write(0, len(self.unfinished), self.one_hot.ids, self.one_hot.present, 0)
        return self.unfinished


def join_bag_fields(fields: Sequence[tuple[Bags, Floats]]) -> tuple[Indices, Ids, Floats]:
    """Return the `bag_offsets`, `bag_ids` and `bag_weights` of `Examples`, from each field's bags and their weights."""
    if not fields:
        return np.zeros(1, np.uint32), np.empty(0, np.uint64), np.empty(0, np.float32)
    check_offsets_fit(sum(len(bags.ids) for bags, _ in fields))
    offsets = np.concatenate([np.zeros(1, np.uint32), *(bags.lengths for bags, _ in fields)], dtype=np.uint32)
    ids = np.concatenate([bags.ids for bags, _ in fields])
    weights = np.concatenate([weights for _, weights in fields], dtype=np.float32)
    return np.cumsum(offsets, out=offsets), ids, weights


class _Span(NamedTuple):
    """The examples from `start` up to `stop`, not yet copied."""

    examples: Examples
    start: int
    stop: int
    one_hot: OneHotFields | None = None
    """Their one-hot fields, if those are yet to be written."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    def ids_by_bag_field(self) -> Ints:
        first_bags = np.arange(self.examples.bag_fields) * len(self.examples)
        offsets = self.examples.bag_offsets
        return (offsets[first_bags + self.stop] - offsets[first_bags + self.start]).astype(np.int64)

    def room_for_ids(self) -> int:
        """Return the number of ids and of blanks in one-hot fields, which take as much memory."""
        return self.size * len(self.examples.ids) + int(self.ids_by_bag_field().sum())


def concatenate(parts: list[Examples]) -> Examples:
    """Return the parts as one. They are taken out of the list as they are copied, so that memory doesn't double."""
    spans = [_Span(part, 0, len(part)) for part in parts]
    parts.clear()
    return _join(spans)


def _join(spans: list[_Span]) -> Examples:
    """Return the spans' examples as one, and empty the list."""
    if len(spans) == 1 and spans[0].size == len(spans[0].examples):
        examples, _, _, one_hot = spans.pop()
        return examples if one_hot is None else PartlyEncoded(examples, one_hot).finish()
    joined, cursors = _room_for(spans)
    done = 0
    while spans:
        examples, start, stop, one_hot = spans.pop(0)
        target = slice(done, done + stop - start)
        if one_hot is None:
            joined.ids[:, target] = examples.ids[:, start:stop]
            joined.present[:, target] = examples.present[:, start:stop]
        else:
            one_hot.write(start, stop, joined.ids, joined.present, done)
        joined.labels[target] = examples.labels[start:stop]
        joined.weights[target] = examples.weights[start:stop]
        if joined.groups is not None and examples.groups is not None:
            joined.groups[target] = examples.groups[start:stop]
        if joined.bag_fields:
            copy_bags(bag_columns(examples), start, stop, bag_columns(joined), done, cursors)
        done = target.stop
    return joined


def _room_for(spans: list[_Span]) -> tuple[Examples, Ints]:
    """Return uninitialised examples of the spans' size, and where the ids of each of their bag fields start."""
    first = spans[0].examples
    size = sum(span.size for span in spans)
    field_offsets = np.zeros(first.bag_fields + 1, np.int64)
    if first.bag_fields:
        np.cumsum(np.sum([span.ids_by_bag_field() for span in spans], axis=0), out=field_offsets[1:])
    bags = empty_bags(np.empty(first.bag_fields * size + 1, np.uint32), size, int(field_offsets[-1]))
    bags.offsets[0] = 0

    room = Examples(
        is_bag=first.is_bag,
        ids=memory.empty((len(first.ids), size), np.uint64),
        present=np.empty((len(first.ids), size), bool),
        bag_offsets=bags.offsets,
        bag_ids=bags.ids,
        bag_weights=bags.weights,
        labels=np.empty((size, first.labels.shape[1]), np.float32),
        weights=np.empty(size, np.float32),
        groups=None if first.groups is None else np.empty(size, GROUP),
    )
    return room, field_offsets[:-1]


def bag_columns(examples: Examples) -> BagColumns:
    """Return the examples' bags as kernels take them."""
    return BagColumns(len(examples), examples.bag_offsets, examples.bag_ids, examples.bag_weights)


def empty_bags(offsets: Indices, num_examples: int, num_ids: int) -> BagColumns:
    """Return bags with these offsets, whose ids and weights are uninitialised."""
    check_offsets_fit(num_ids)
    if not num_ids:
        return BagColumns(num_examples, offsets, np.empty(0, np.uint64), np.empty(0, np.float32))
    return BagColumns(num_examples, offsets, memory.empty(num_ids, np.uint64), memory.empty(num_ids, np.float32))


def rebatch(
    chunks: Iterable[Examples | PartlyEncoded], size: int, slice_size: int | None = None, most_ids: int = MOST_BATCH_IDS
) -> Iterator[Examples]:
    """Yield the same examples in batches of exactly `size`, but for the last.

    With a `slice_size`, a batch of long lists is yielded in parts. Each ends with the slice that takes it past
    `most_ids`, or else where the batch does.
    """
    pending: list[_Span] = []
    pending_ids = 0
    done = 0
    part_end = size
    for chunk in chunks:
        examples, one_hot = chunk if isinstance(chunk, PartlyEncoded) else (chunk, None)
        start = 0
        while start < len(examples):
            span = _Span(examples, start, min(start + part_end - done, len(examples)), one_hot)
            if slice_size:
                span_ids = span.room_for_ids()
                if pending_ids <= most_ids < pending_ids + span_ids:
                    passed_at = done + _examples_to_pass(span, most_ids - pending_ids)
                    part_end = min(ceil_div(passed_at, slice_size) * slice_size, part_end)
                    span = span._replace(stop=min(span.stop, start + part_end - done))
                pending_ids += span_ids

            pending.append(span)
            start = span.stop
            done += span.size
            if done == part_end:
                yield _join(pending)  # That empties the list.
                pending_ids = 0
                part_end = (done // size + 1) * size
    if pending:
        yield _join(pending)


def _examples_to_pass(span: _Span, num_ids: int) -> int:
    """Return how many of a span's examples it takes to need room for more than this many ids."""
    examples, start, stop, _ = span
    ids_by_example = np.full(span.size, len(examples.ids))
    for first_bag in range(0, examples.bag_fields * len(examples), len(examples)):
        ids_by_example += np.diff(examples.bag_offsets[first_bag + start : first_bag + stop + 1])
    return int(np.searchsorted(ids_by_example.cumsum(), num_ids, side="right")) + 1


def check_offsets_fit(num_ids: int) -> None:
    """Refuse more ids than the 32-bit offsets of bags can count."""
    if num_ids >= 2**32:
        raise InputError(
            f"The rows in memory at one time hold {num_ids:,} ids, and the limit is 2**32. Shorten the lists."
        )
