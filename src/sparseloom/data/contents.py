"""What some examples hold, and digests of them that are the same in any format and for any division into files.

Each example is hashed as it is encoded. A digest is a sum over the examples, so any share of them can be added apart.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import xxhash

from sparseloom.arrays import Ids, Ints
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples, Share

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
"""Any odd number with well-spread bits will do."""
_WORD = 2**64


class Contents(NamedTuple):
    """The sums over some consecutive examples."""

    examples: int
    hash_sum: int
    placed_hash_sum: int
    """Of hashes that also take in each example's number."""
    filled: Ints  # [fields]: the examples in which each has a value
    labelled: Ints  # [labels]: the examples in which each isn't blank

    @classmethod
    def of(cls, examples: Examples, first_number: int, schema: Schema) -> Self:
        hashes = examples.hashes()
        numbers = np.arange(first_number, first_number + len(examples), dtype=np.uint64)
        return cls(
            examples=len(examples),
            hash_sum=int(hashes.sum()),
            placed_hash_sum=int(_mix(hashes + numbers * _MULTIPLIER).sum()),
            filled=_count_filled(examples, schema),
            labelled=np.count_nonzero(~np.isnan(examples.labels), axis=0),
        )

    @classmethod
    def total(cls, parts: Iterable["Contents"], schema: Schema) -> "Contents":
        none = cls(0, 0, 0, np.zeros(len(schema.features), np.int64), np.zeros(len(schema.labels), np.int64))
        return reduce(_add, parts, none)

    @property
    def digest(self) -> str:
        """The same for the same examples in the same order."""
        return f"{self.placed_hash_sum:016x}"

    @property
    def digest_in_any_order(self) -> str:
        return f"{self.hash_sum:016x}"

    def blank_columns(self, schema: Schema) -> list[str]:
        return [feature.name for feature, filled in zip(schema.features, self.filled, strict=True) if not filled]


def contents_of(selection: AllExamples) -> Contents:
    """Read and encode every example, so a bad one shows now."""
    return Contents.total(selection.dataset.map(_add_up, selection, selection.shares()), selection.schema)


def digest_of_run(dataset: IndexedDataset, schema: Schema) -> str:
    """Return the digest of a run's examples. The sorted events stand for the histories, which are slow to look up."""
    digest = contents_of(AllExamples(dataset, schema.without_events())).digest
    checksums = [file.checksum for history in schema.histories for log in history.logs for file in log.files]
    return xxhash.xxh3_64_hexdigest("".join([digest, *checksums]).encode()) if checksums else digest


@spread.task
def _add_up(selection: AllExamples, share: Share) -> Contents:
    parts = []
    number = share.first_number
    for examples in selection.read(share):
        parts.append(Contents.of(examples, number, selection.schema))
        number += len(examples)
    return Contents.total(parts, selection.schema)


def _add(left: Contents, right: Contents) -> Contents:
    return Contents(
        examples=left.examples + right.examples,
        hash_sum=(left.hash_sum + right.hash_sum) % _WORD,
        placed_hash_sum=(left.placed_hash_sum + right.placed_hash_sum) % _WORD,
        filled=left.filled + right.filled,
        labelled=left.labelled + right.labelled,
    )


def _count_filled(examples: Examples, schema: Schema) -> Ints:
    one_hot = zip(examples.present, examples.ids, strict=True)
    bag_lengths = iter(examples.bag_lengths)
    filled = np.empty(examples.fields, np.int64)
    for field, feature in enumerate(schema.features):
        is_number = feature.role == "numeric" and not feature.is_list  # A missing number is the id 0.
        if not examples.is_bag[field]:
            present, ids = next(one_hot)
            filled[field] = np.count_nonzero(ids if is_number else present)
        else:
            lengths = next(bag_lengths)
            filled[field] = np.count_nonzero(examples.field(field).ids if is_number else lengths)
    return filled


def _mix(values: Ids) -> Ids:
    """Scramble the bits in place, so that sums of different values differ."""
    values ^= values >> np.uint64(32)
    values *= _MULTIPLIER
    values ^= values >> np.uint64(29)
    values *= _MULTIPLIER
    return values
