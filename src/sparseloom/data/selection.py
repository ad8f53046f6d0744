"""Some examples that are to be scored or digested, in shares that any worker can read."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from sparseloom.arrays import Ints
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.formats.chunks import in_parts
from sparseloom.data.packing import Portable
from sparseloom.data.sampler import BLOCK_ROWS, Sampler
from sparseloom.data.schema import Schema
from sparseloom.kernels import parallel

JOINED_CHUNK_ROWS = 8 * BLOCK_ROWS
"""A join can bring long lists that the readers never saw, and so didn't allow for in a chunk's size."""


class Share(NamedTuple):
    """Consecutive examples of a selection."""

    first_number: int
    """The first one's place in the selection."""
    examples: range | Ints
    """Their numbers in the dataset."""


class Selection(ABC, Portable):
    """The same examples, in the same order, as often as they are asked for."""

    schema: Schema

    @abstractmethod
    def shares(self, multiple: int = 1) -> list[Share]:
        """Divide the examples, at places that are multiples of `multiple`."""

    @abstractmethod
    def read(self, share: Share) -> Iterable[Examples]: ...


class AllExamples(Selection):
    """A whole dataset."""

    def __init__(self, dataset: IndexedDataset, schema: Schema) -> None:
        self.dataset = dataset
        self.schema = schema

    def shares(self, multiple: int = 1) -> list[Share]:
        return [Share(span.start, span) for span in self.dataset.spans(multiple=multiple)]

    def read(self, share: Share) -> Iterator[Examples]:
        columns = self.schema.projection
        if isinstance(share.examples, range):
            chunks = self.dataset.scan(share.examples, columns)
        else:
            chunks = self.dataset.take(share.examples, columns)
        if self.schema.joins:
            chunks = in_parts(chunks, JOINED_CHUNK_ROWS)
        return (self.schema.encode(chunk, self.dataset.source.locate) for chunk in chunks)


_Kept = dict[int, list[Examples]]
"""Shares that have been read, by their first numbers."""

_kept_by_worker: dict[str, _Kept] = {}
"""What a worker has read of the latest `HeldOut`, by its token. Each validation brings a new copy of the object."""


class HeldOut(Selection):
    """The examples that a sampler keeps for validation. If they fit in a window, whoever reads some keeps them."""

    local = ("_kept",)
    _kept: _Kept | None = None

    def __init__(self, dataset: IndexedDataset, schema: Schema, sampler: Sampler) -> None:
        self.schema = schema
        self._all = AllExamples(dataset, schema)
        self._sampler = sampler
        self._fits = sampler.held_out <= sampler.window_rows
        self._token = secrets.token_hex(8)
        self._kept = {}

    def shares(self, multiple: int = 1) -> list[Share]:
        shares = _numbered(self._all.dataset.split(self._sampler.held_out_rows, multiple))
        if self._fits and self._kept == {}:  # This process will score them all, one share after another.
            parallel.parallel_map(self.read, shares)
        return shares

    def read(self, share: Share) -> Iterable[Examples]:
        if not self._fits:
            return self._all.read(share)
        kept = self._kept
        if kept is None:
            for token in _kept_by_worker.keys() - {self._token}:
                _kept_by_worker.pop(token, None)
            kept = _kept_by_worker.setdefault(self._token, {})
        if share.first_number not in kept:
            kept[share.first_number] = list(self._all.read(share))
        return kept[share.first_number]


class Sample(Selection):
    """A few examples that are in memory, and travel with this object."""

    def __init__(self, chunks: list[Examples], schema: Schema) -> None:
        self.schema = schema
        self._chunks = chunks

    def shares(self, multiple: int = 1) -> list[Share]:
        return [Share(0, range(sum(map(len, self._chunks))))]

    def read(self, share: Share) -> list[Examples]:
        return self._chunks


def _numbered(shares: list[Ints]) -> list[Share]:
    first_numbers = accumulate(map(len, shares), initial=0)
    return [Share(first_number, examples) for first_number, examples in zip(first_numbers, shares, strict=False)]
