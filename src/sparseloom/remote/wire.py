"""The shard protocol's messages. A call is one Flight exchange, with one record batch of one row each way.

The batch's first column is a JSON header, and each further column is a list that holds one array. Nothing that arrives
is trusted: arrays are checked for type, and copied, since Flight's buffers lie at odd addresses.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from sparseloom import errors
from sparseloom.arrays import Array
from sparseloom.checkpoint.row_files import Rows, as_list_cell
from sparseloom.errors import InputError, ShardError
from sparseloom.kernels import memory
from sparseloom.store.spec import TableSpec
from sparseloom.store.unique_ids import UniqueIds

PROTOCOL = 2
MOST_BYTES = 1 << 30
MOST_PULLED_BYTES = 64 << 20
"""The limit on the rows in one answer, beyond the first of each table. A client asks for more in several rounds."""
MOST_HEADER_BYTES = 8 << 20
"""The limit on a request's JSON, which as Python objects can take 30 times the room. A table's settings take 300."""
SECONDS_A_POLL = 0.25
"""How long a call is held before it is answered "pending", and is then sent again."""


class WrongShardError(ShardError):
    """The shard at an address isn't the one that the caller took it for."""


_ERRORS = [
    WrongShardError,
    errors.NonFiniteError,
    errors.CheckpointError,
    errors.StorageError,
    errors.JobError,
    InputError,
    ShardError,
    MemoryError,
]


class Message(NamedTuple):
    header: dict[str, Any]
    arrays: Sequence[Array] = ()

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"One call can move {MOST_BYTES:,} bytes to or from a shard, and this one needs {size:,}. Split it, or for "
            "whole tables use store.save and store.restore."
        )


def encode(message: Message) -> pa.RecordBatch:
    check_size(message.size)
    header = np.frombuffer(json.dumps(message.header).encode(), np.uint8)
    columns = [as_list_cell(array) for array in (header, *message.arrays)]
    return pa.record_batch(columns, [str(number) for number in range(len(columns))])


def decode(batch: pa.RecordBatch) -> Message:
    header, *arrays = _arrays_of(batch)
    return _message(header, arrays)


def decode_request(batch: pa.RecordBatch) -> Message:
    header, *arrays = _arrays_of(batch)
    if header.nbytes > MOST_HEADER_BYTES:
        raise InputError(
            f"A call's names and settings can take {MOST_HEADER_BYTES:,} bytes, and this one's take "
            f"{header.nbytes:,}. Use fewer tables in one call."
        )
    return _message(header, arrays)


def _arrays_of(batch: pa.RecordBatch) -> list[Array]:
    check_size(batch.get_total_buffer_size() - (1 << 20))  # Beside the arrays, there is a header.
    if batch.num_rows != 1:  # Several rows could all be views of one array, which flattening would repeat.
        raise ValueError("a message has one row")
    batch.validate(full=True)
    return [column.flatten().to_numpy() for column in batch.columns]


def _message(header: Array, arrays: Sequence[Array]) -> Message:
    content = json.loads(header.tobytes())
    if not isinstance(content, dict):
        raise TypeError("the header is not an object")
    return Message(content, arrays)


def error_reply(error: Exception) -> Message:
    kind = next((each for each in _ERRORS if isinstance(error, each)), ShardError)
    return Message({"error": kind.__name__, "message": str(error)})


def error_from_reply(header: dict[str, Any], place: str = "") -> Exception:
    """What `failure` stood for. A bad argument is worded as in one process; anything else says its `place`."""
    kind = next((each for each in _ERRORS if each.__name__ == header["error"]), ShardError)
    return kind(("" if issubclass(kind, InputError) else place) + str(header["message"]))


def take(arrays: Iterator[Array], dtype: DTypeLike, size: int | None = None) -> Array:
    """An aligned copy of the next array, which must be of this type and size."""
    array = next(arrays, None)
    if array is None or array.dtype != dtype or size not in (None, array.size):
        raise ValueError(f"expected an array of {np.dtype(dtype)}" + ("" if size is None else f" of size {size}"))
    copy = memory.empty(array.size, dtype)
    copy[:] = array.reshape(-1)
    return copy


def pack_keys(keys: UniqueIds, counted: bool) -> list[Array]:
    return [keys.dims, keys.id_offsets, keys.ids, *[keys.counts, keys.clicks] * counted]


def unpack_keys(tables: Sequence[str], arrays: Iterator[Array], counted: bool) -> UniqueIds:
    dims, bounds = take(arrays, np.int64, len(tables)), take(arrays, np.int64, len(tables) + 1)
    ids = take(arrays, np.uint64)
    counts = take(arrays, np.uint32, len(ids)) if counted else np.zeros(0, np.uint32)
    clicks = take(arrays, np.uint32) if counted else counts
    if len(clicks) not in (0, len(ids)):
        raise ValueError("there must be a click count for each id, or none")
    if bounds[0] != 0 or bounds[-1] != len(ids) or (bounds[1:] < bounds[:-1]).any():
        raise ValueError("the bounds don't ascend from 0 to the number of ids")
    if ((dims < 1) | (dims > 1 << 28)).any():
        raise ValueError("a dim is out of range")
    keys = UniqueIds(tuple(tables), dims, bounds, ids, counts, clicks)
    check_size(4 * keys.size)
    return keys


def unpack_rows(arrays: Iterator[Array], spec: TableSpec) -> Rows:
    ids, (_, *others) = take(arrays, np.uint64), spec.columns.values()
    shapes = [(kind, (len(ids), *shape)) for kind, shape in others]
    return Rows(ids, *(take(arrays, kind, math.prod(shape)).reshape(shape) for kind, shape in shapes))
