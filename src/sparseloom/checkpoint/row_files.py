"""The Arrow IPC files that hold a checkpoint's rows.

Each record batch has a single row, whose lists hold some rows of one table, flat. So tables of any dim share a file and
its schema with no offset for each row.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from sparseloom.arrays import Array, Floats, Ids, Indices
from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.checkpoint.manifest import PartEntry
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.kernels.table.hash_index import MINUTES

_COLUMNS = {
    "removed": np.uint64,
    "ids": np.uint64,
    "counts": np.float64,
    "idle": np.uint32,
    "weights": np.float32,
    "halves": np.float16,
    "state": np.float32,
}
SCHEMA = pa.schema([(name, pa.list_(pa.from_numpy_dtype(kind))) for name, kind in _COLUMNS.items()])


@dataclass(frozen=True)
class Rows:
    """All that is stored about some rows of one table."""

    ids: Ids
    counts: NDArray[np.float64]  # [rows, 2]: show and click; in a table of averages, then both as last aged.
    idle: Indices  # Minutes in the bits of MINUTES, and above them the row's fading.
    weights: Array  # [rows, dim], float32 or float16
    state: Floats  # [rows, floats of optimizer state]

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Of at least one."""
        return cls(*map(np.concatenate, zip(*(part.arrays for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def idle_minutes(self) -> Indices:
        return self.idle & np.uint32(MINUTES)

    def __getitem__(self, which: Any) -> Self:
        return type(self)(*(array[which] for array in self.arrays))

    def differs(self, other: Self) -> NDArray[np.bool_]:
        """For each row, whether any bit of it differs from the other's row in that place."""
        found = np.zeros(len(self), np.bool_)
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            bits = f"u{mine.itemsize}"
            found |= (mine.view(bits) != theirs.view(bits)).any(axis=tuple(range(1, mine.ndim)))
        return found

    @property
    def shows(self) -> NDArray[np.float64]:
        return self.counts[:, 0]

    @property
    def arrays(self) -> list[Array]:
        return [self.ids, self.counts, self.idle, self.weights, self.state]


class Chunk(NamedTuple):
    """Rows of a table, or ids that it has lost since the checkpoint's base. In a file, the latter come first."""

    table: str
    content: Rows | Ids


def write_part(folder: Location, number: int, ranges: int, chunks: Iterable[Chunk]) -> PartEntry:
    name = f"rows-{number:05d}-of-{ranges:05d}.arrow"
    with files.create(folder / name) as file:
        sink = _Hashing(file)
        with pa.ipc.new_file(sink, SCHEMA) as writer:
            for table, content in chunks:
                writer.write_batch(_encode(content), custom_metadata={"table": table})
    return PartEntry(name=name, range=number, ranges=ranges, size=sink.size, checksum=sink.hash.hexdigest())


def _encode(content: Rows | Ids) -> pa.RecordBatch:
    given: dict[str, Array] = {"removed": content} if isinstance(content, np.ndarray) else {}
    if isinstance(content, Rows):
        names = ("ids", "counts", "idle", "halves" if content.weights.dtype == np.float16 else "weights", "state")
        given = dict(zip(names, content.arrays, strict=True))
    return pa.record_batch(
        [as_list_cell(given.get(name, np.zeros(0, kind))) for name, kind in _COLUMNS.items()], SCHEMA
    )


def _decode(batch: pa.RecordBatch) -> Rows | Ids:
    batch.validate(full=True)
    found = {name: batch[name].flatten().to_numpy() for name in _COLUMNS}
    if not (count := len(found["ids"])):
        removed: Ids = found["removed"]
        return removed
    weights = found["halves" if len(found["halves"]) else "weights"]
    counts, weights, state = (each.reshape(count, -1) for each in (found["counts"], weights, found["state"]))
    return Rows(found["ids"], counts, found["idle"], weights, state)


def check_size(folder: Location, entry: PartEntry) -> None:
    with reading(path := folder / entry.name):
        size = path.stat().st_size
    if size != entry.size:
        raise damaged(path, f"has {size:,} bytes, not {entry.size:,}")


def read_verified(folder: Location, entry: PartEntry) -> NDArray[np.uint8]:
    check_size(folder, entry)
    data = np.empty(entry.size, np.uint8)
    with reading(path := folder / entry.name), files.open_input(path) as file:
        done = 0
        while done < len(data) and (count := file.readinto(data[done:])):
            done += count
    if files.checksum(data[:done]) != entry.checksum:
        raise damaged(path, "doesn't match its checksum")
    return data


def read_part(folder: Location, entry: PartEntry) -> list[Chunk]:
    """The file's chunks, none of them before the whole file has passed its checksum."""
    data = read_verified(folder, entry)
    try:
        return list(_chunks(pa.ipc.open_file(pa.py_buffer(data))))
    except (pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise damaged(folder / entry.name, f"doesn't hold rows ({error})") from None


def _chunks(reader: Any) -> Iterator[Chunk]:
    if reader.schema != SCHEMA:
        raise TypeError("it has other columns")
    for number in range(reader.num_record_batches):
        batch, metadata = reader.get_batch_with_custom_metadata(number)
        yield Chunk(metadata[b"table"].decode(), _decode(batch))


def as_arrow(values: Array) -> pa.Array:
    # pa.array would do, but it imports pandas wherever that is installed.
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def as_list_cell(values: Array) -> pa.Array:
    """A column of one cell, which holds all the values."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return pa.ListArray.from_arrays(as_arrow(np.array([0, len(flat)], np.int32)), as_arrow(flat))


class _Hashing:
    """A file that hashes what Arrow writes to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.size = file, xxhash.xxh3_128(), 0

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self._file.write(data)
        self.size += (size := memoryview(data).nbytes)
        return size
