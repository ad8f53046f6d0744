"""The Arrow IPC files that hold a checkpoint's rows. Each record batch is from one table, named in its metadata."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from sparseloom.checkpoint import files
from sparseloom.checkpoint.manifest import PartEntry, damaged
from sparseloom.kernels.jit import Floats, Ids

SCHEMA = pa.schema(
    [
        ("id", pa.uint64()),
        ("show", pa.float64()),
        ("weights", pa.list_(pa.float32())),
        ("state", pa.list_(pa.float32())),
    ]
)


@dataclass(frozen=True)
class Rows:
    """All that is stored about some rows of one table."""

    ids: Ids
    shows: NDArray[np.float64]
    weights: Floats  # [rows, dim]
    state: Floats  # [rows, floats of optimizer state]

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.ids, self.shows, self.weights, self.state]


def write_part(folder: Path, number: int, ranges: int, chunks: Iterable[tuple[str, Rows]]) -> PartEntry:
    name = f"rows-{number:05d}-of-{ranges:05d}.arrow"
    with files.create(folder / name) as file:
        sink = _Hashing(file)
        with pa.ipc.new_file(sink, SCHEMA) as writer:
            for table, rows in chunks:
                columns = [wrap(rows.ids), wrap(rows.shows), _to_lists(rows.weights), _to_lists(rows.state)]
                writer.write_batch(pa.record_batch(columns, schema=SCHEMA), custom_metadata={"table": table})
        return PartEntry(name=name, range=number, ranges=ranges, size=file.tell(), checksum=sink.hash.hexdigest())


def check_size(folder: Path, entry: PartEntry) -> None:
    path = folder / entry.name
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    if size != entry.size:
        raise damaged(path, f"has {size:,} bytes, not {entry.size:,}")


def read_verified(folder: Path, entry: PartEntry) -> NDArray[np.uint8]:
    path = folder / entry.name
    check_size(folder, entry)
    try:
        data = np.fromfile(path, np.uint8)
    except FileNotFoundError:  # A running job has just retired it.
        raise damaged(path, "is missing") from None
    if files.checksum(data) != entry.checksum:
        raise damaged(path, "doesn't match its checksum")
    return data


def read_part(folder: Path, entry: PartEntry) -> Iterator[tuple[str, Rows]]:
    """The file's rows, none of them before the whole file has passed its checksum."""
    path, data = folder / entry.name, read_verified(folder, entry)
    try:
        reader = pa.ipc.open_file(pa.py_buffer(data))
        for number in range(reader.num_record_batches):
            batch, metadata = reader.get_batch_with_custom_metadata(number)
            batch.validate(full=True)
            ids, shows = batch["id"].to_numpy(), batch["show"].to_numpy()
            yield (
                metadata[b"table"].decode(),
                Rows(ids, shows, _to_matrix(batch["weights"]), _to_matrix(batch["state"])),
            )
    except (pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"doesn't hold rows ({error})") from None


def wrap(values: NDArray[Any]) -> pa.Array:
    # pa.array would do, but it imports pandas wherever that is installed.
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _to_lists(matrix: Floats) -> pa.Array:
    rows, width = matrix.shape
    return pa.ListArray.from_arrays(wrap(np.arange(rows + 1, dtype=np.int32) * width), wrap(matrix.reshape(-1)))


def _to_matrix(lists: pa.Array) -> Floats:
    values: Floats = lists.values.to_numpy()
    return values.reshape(len(lists), len(values) // max(len(lists), 1))


class _Hashing:
    """A file that hashes what Arrow writes to it."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.hash.update(data)
        return self._file.write(data)
