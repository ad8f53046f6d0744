"""The Arrow IPC files that hold a checkpoint's rows.

Each record batch has a single cell in each column, a list that holds some rows of one table, flat. So tables of any dim
share a file and its schema, with no offset for each row. Two rows of dim 3 under row-wise Adagrad give:

    metadata   {"table": "user"}
    removed    [[]]                        in an increment, a batch with only this column lists deleted ids
    ids        [[7, 9]]
    counts     [[2, 1,  1, 0]]             show and click
    idle       [[0, 1440]]
    weights    [[.1, .2, .3,  .4, .5, .6]]
    halves     [[]]                        the weights instead, in a float16 table
    state      [[.01,  .02]]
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
from sparseloom.errors import SparseloomError
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.kernels.table.hash_index import MINUTES

_DTYPES = {
    "removed": np.uint64,
    "ids": np.uint64,
    "counts": np.float64,
    "idle": np.uint32,
    "weights": np.float32,
    "halves": np.float16,
    "state": np.float32,
}
SCHEMA = pa.schema([(name, pa.list_(pa.from_numpy_dtype(dtype))) for name, dtype in _DTYPES.items()])
_READ_AT_ONCE = 64 << 20
"""What a file server sends is held until it has been copied into place."""
_STREAMED_AT_ONCE = 1 << 20
_MAGIC_BYTES = 8
"""After these, an IPC file is an IPC stream and then a footer."""
_NOT_ROWS = (pa.ArrowException, ValueError, KeyError, TypeError)


@dataclass(frozen=True)
class Rows:
    """All that is stored about some rows of one table. Indexing it indexes each array, as NumPy would."""

    ids: Ids  # [rows]
    counts: NDArray[np.float64]  # [rows, 2]: show and click; in a table of averages, then both as last aged.
    idle: Indices  # [rows]: minutes in the bits of MINUTES, and above them the row's fading.
    weights: Array  # [rows, dim], float32 or float16
    state: Floats  # [rows, floats of optimizer state]

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Return the rows of all the parts, in order. There must be at least one part."""
        by_field = zip(*(part.arrays for part in parts), strict=True)
        return cls(*(np.concatenate(arrays) for arrays in by_field))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.ids[index], self.counts[index], self.idle[index], self.weights[index], self.state[index])

    @property
    def arrays(self) -> list[Array]:
        """The fields, in order."""
        return [self.ids, self.counts, self.idle, self.weights, self.state]

    @property
    def shows(self) -> NDArray[np.float64]:
        return self.counts[:, 0]

    @property
    def clicks(self) -> NDArray[np.float64]:
        return self.counts[:, 1]

    @property
    def idle_minutes(self) -> Indices:
        return self.idle & np.uint32(MINUTES)

    def differs(self, other: Self) -> NDArray[np.bool_]:
        """Return, for each row, whether any bit of it differs from the other's row in that place."""
        result = np.zeros(len(self), np.bool_)
        for array, other_array in zip(self.arrays, other.arrays, strict=True):
            unsigned = f"u{array.itemsize}"
            unequal = array.view(unsigned) != other_array.view(unsigned)
            result |= unequal.any(axis=tuple(range(1, array.ndim)))
        return result


class Chunk(NamedTuple):
    """Rows of a table, or ids that it has lost since the checkpoint's base. In a file, the latter come first."""

    table: str
    content: Rows | Ids


# Writing


def write_part(folder: Location, number: int, ranges: int, chunks: Iterable[Chunk]) -> PartEntry:
    """Write the file of hash range `number` of `ranges`, durably, and return its entry for the manifest."""
    name = f"rows-{number:05d}-of-{ranges:05d}.arrow"
    with files.create(folder / name) as file:
        sink = _HashingFile(file)
        with pa.ipc.new_file(sink, SCHEMA) as writer:
            for table, content in chunks:
                writer.write_batch(_encode(content), custom_metadata={"table": table})
    return PartEntry(name=name, range=number, ranges=ranges, size=sink.size, checksum=sink.hash.hexdigest())


def _encode(content: Rows | Ids) -> pa.RecordBatch:
    columns: dict[str, Array] = {name: np.zeros(0, dtype) for name, dtype in _DTYPES.items()}
    if isinstance(content, Rows):
        columns.update(ids=content.ids, counts=content.counts, idle=content.idle, state=content.state)
        columns["halves" if content.weights.dtype == np.float16 else "weights"] = content.weights
    else:
        columns["removed"] = content
    return pa.record_batch([as_list_cell(values) for values in columns.values()], SCHEMA)


class _HashingFile:
    """A file that hashes and counts what Arrow writes to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hash = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self._file.write(data)
        size = memoryview(data).nbytes
        self.size += size
        return size


def as_arrow(values: Array) -> pa.Array:
    """Return a flat, contiguous array of numbers as Arrow's, without a copy."""
    # pa.array would do, but it imports pandas wherever that is installed.
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def as_list_cell(values: Array) -> pa.Array:
    """Return a column of one cell, which holds all the values, flat."""
    flat = np.ascontiguousarray(values).reshape(-1)
    offsets = np.array([0, len(flat)], np.int32)
    return pa.ListArray.from_arrays(as_arrow(offsets), as_arrow(flat))


# Reading


def check_size(folder: Location, entry: PartEntry) -> None:
    """Raise a CheckpointError unless the file is there, with the size that the manifest states."""
    path = folder / entry.name
    with reading(path):
        size = path.stat().st_size
    if size != entry.size:
        raise damaged(path, f"has {size:,} bytes, not {entry.size:,}")


def read_verified(folder: Location, entry: PartEntry) -> NDArray[np.uint8]:
    """Return the file's bytes, if they have the size and the checksum that the manifest states."""
    check_size(folder, entry)
    path = folder / entry.name
    data = np.empty(entry.size, np.uint8)
    filled = 0
    with reading(path), files.open_input(path) as file:
        while filled < len(data):
            count = file.readinto(data[filled : filled + _READ_AT_ONCE])
            if not count:
                break
            filled += count
    if files.checksum(data[:filled]) != entry.checksum:
        raise damaged(path, "doesn't match its checksum")
    return data


def read_part(folder: Location, entry: PartEntry) -> list[Chunk]:
    """Return the file's chunks, none of them before the whole file has passed its checksum."""
    data = read_verified(folder, entry)
    try:
        return list(_read_chunks(pa.ipc.open_file(pa.py_buffer(data))))
    except _NOT_ROWS as error:
        raise damaged(folder / entry.name, f"doesn't hold rows ({error})") from None


def stream_part(folder: Location, entry: PartEntry) -> Iterator[Chunk]:
    """Yield the file's chunks with only one in memory. The checksum is tested at the end, so trust none until then."""
    check_size(folder, entry)
    path = folder / entry.name
    with reading(path), files.open_input(path) as file:
        source = _HashingReader(file, path, entry)
        try:
            source.read(_MAGIC_BYTES)
            reader = pa.ipc.open_stream(source)
            if reader.schema != SCHEMA:
                raise TypeError("it has other columns")
            for batch, metadata in reader.iter_batches_with_custom_metadata():
                yield Chunk(metadata[b"table"].decode(), _decode(batch))
        except SparseloomError:
            raise
        except (*_NOT_ROWS, OSError) as error:  # Arrow raises OSError for a bad message.
            source.verify()
            raise damaged(path, f"doesn't hold rows ({error})") from None
        source.verify()


class _HashingReader:
    """A file that hashes what Arrow reads from it."""

    closed = False

    def __init__(self, file: pa.NativeFile, path: Location, entry: PartEntry) -> None:
        self._file = pa.BufferedInputStream(file, _STREAMED_AT_ONCE)
        self._path = path
        self._checksum = entry.checksum
        self._bytes_left = entry.size
        self._hash = xxhash.xxh3_128()

    def read(self, size: int) -> bytes:
        with reading(self._path):
            data: bytes = self._file.read(max(min(size, self._bytes_left), 0))  # A damaged size may be anything.
        self._bytes_left -= len(data)
        self._hash.update(data)
        return data

    def verify(self) -> None:
        """Read the rest, and raise a CheckpointError unless the whole has its checksum."""
        while self.read(_STREAMED_AT_ONCE):
            pass
        if self._hash.hexdigest() != self._checksum:
            raise damaged(self._path, "doesn't match its checksum")


def _read_chunks(reader: Any) -> Iterator[Chunk]:
    if reader.schema != SCHEMA:
        raise TypeError("it has other columns")
    for number in range(reader.num_record_batches):
        batch, metadata = reader.get_batch_with_custom_metadata(number)
        yield Chunk(metadata[b"table"].decode(), _decode(batch))


def _decode(batch: pa.RecordBatch) -> Rows | Ids:
    batch.validate(full=True)
    columns = {name: batch[name].flatten().to_numpy() for name in _DTYPES}
    num_rows = len(columns["ids"])
    if not num_rows:
        removed: Ids = columns["removed"]
        return removed
    weights = columns["halves"] if len(columns["halves"]) else columns["weights"]
    return Rows(
        ids=columns["ids"],
        counts=columns["counts"].reshape(num_rows, -1),
        idle=columns["idle"],
        weights=weights.reshape(num_rows, -1),
        state=columns["state"].reshape(num_rows, -1),
    )
