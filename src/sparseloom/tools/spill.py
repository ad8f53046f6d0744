"""Records that arrive in any order, kept on disk to be read back a group of ids at a time."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.errors import writing
from sparseloom.store.share import Share, owners
from sparseloom.tools.ranges import ranges_for

_MAX_RANGES = 4096


def spill_ranges_for(size: int) -> int:
    """Return `ranges_for(size)`, but no more ranges than a `Spill` can be read in."""
    return min(ranges_for(size), _MAX_RANGES)


def _finest_range(ids: Ids) -> Array:
    return owners(ids, _MAX_RANGES)


class Spill:
    """A nameless temporary file of records, each of which falls into a bucket by its id.

    Each batch that is added is sorted by bucket and appended, so neighbouring buckets are one read from each batch.
    With three buckets and records of 10 bytes:

        buckets in the file   0 0 2 | 1 2
        offsets               [0, 20, 20, 30], [30, 30, 40, 50]

    Args:
        num_buckets: How many buckets there are.
        bucket_of: Gives the bucket of each id. By default the buckets are fine hash ranges, for `read_range`.
    """

    def __init__(self, num_buckets: int = _MAX_RANGES, bucket_of: Callable[[Ids], Array] = _finest_range) -> None:
        self._num_buckets = num_buckets
        self._bucket_of = bucket_of
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: list[Ints] = []  # For each batch, [num_buckets + 1] positions in the file.
        self._dtype = np.dtype([])
        self.size = 0
        """Bytes so far."""
        self.count = 0
        """Records so far."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, ids: Ids, *others: Array) -> None:
        """Append a record for each id, with its element of each other array. Every batch must have the same fields."""
        fields = {str(number): array for number, array in enumerate((ids, *others))}
        self._dtype = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in fields.items()])
        buckets = self._bucket_of(ids)
        order = np.argsort(buckets, kind="stable")
        records = np.empty(len(ids), self._dtype)
        for name, array in fields.items():
            records[name] = array[order]

        with writing(f"a temporary file to {tempfile.gettempdir()} (TMPDIR)"):
            self._file.write(records.view(np.uint8).data)
            self._file.flush()
        first_records = np.searchsorted(buckets[order], np.arange(self._num_buckets + 1))
        self._offsets.append(self.size + self._dtype.itemsize * first_records)
        self.size += records.nbytes
        self.count += len(records)

    def read_range(self, share: Share) -> list[Array]:
        """Return the ids and the other arrays of one hash range, out of a number that `spill_ranges_for` gave.

        Something must have been added, if only empty arrays.
        """
        width = self._num_buckets // share.of
        first_bucket = share.number * width
        return self._read([(offsets[first_bucket], offsets[first_bucket + width]) for offsets in self._offsets])

    def read_bucket(self, bucket: int) -> Iterator[list[Array]]:
        """Yield the ids and the other arrays of one bucket, a batch at a time, in the order in which they came."""
        for offsets in self._offsets:
            yield self._read([(offsets[bucket], offsets[bucket + 1])])

    def _read(self, spans: list[tuple[int, int]]) -> list[Array]:
        data = np.empty(sum(stop - start for start, stop in spans), np.uint8)
        filled = 0
        for start, stop in spans:
            self._file.seek(start)
            filled += self._file.readinto(data[filled : filled + stop - start].data)
        records = data.view(self._dtype)
        return [records[name] for name in self._dtype.names or ()]
