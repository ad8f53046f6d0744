"""The variables in a TensorFlow checkpoint, which is the only place where TensorNet names its dense weights.

The index is a LevelDB table from each tensor's key to its place in the data files. One tensor, the object graph, gives
the variable's name for each key. Both are in protocol buffers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.kernels.parse.tfrecord import is_sound

PREFIX = "tf_checkpoint"

_GRAPH_KEY = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_NUMERIC_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8"}  # By TensorFlow's DataType.
_STRING_DTYPE = 7

# The numbers of the fields that are read, by message.
_HEADER_NUM_SHARDS = 1
_ENTRY_DTYPE = 1
_ENTRY_SHAPE = 2
_ENTRY_SHARD = 3
_ENTRY_OFFSET = 4
_ENTRY_SIZE = 5
_ENTRY_CHECKSUM = 6
_ENTRY_SLICES = 7
_SHAPE_DIMS = 2
_DIM_SIZE = 1
_GRAPH_NODES = 1
_NODE_ATTRIBUTES = 2
_ATTRIBUTE_FULL_NAME = 2
_ATTRIBUTE_KEY = 3

_WIRE_VARINT = 0
_WIRE_BYTES = 2
_WIRE_FIXED_SIZES = {1: 8, 5: 4}

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_TABLE_FOOTER_BYTES = 48
_CHECKSUM_BYTES = 4


def read_variables(folder: Location, is_wanted: Callable[[str, str], bool]) -> list[tuple[str, Array]]:
    """Return the names and values of the numeric variables that `is_wanted(name, key)` accepts.

    There are none if the folder has no TensorFlow checkpoint.
    """
    index_path = folder / f"{PREFIX}.index"
    if not index_path.exists() and not files.matches(folder / f"{PREFIX}.data-*"):
        return []
    with reading(index_path):
        index = index_path.read_bytes()
    try:
        return list(_Bundle(folder, index).variables(is_wanted))
    except (ValueError, LookupError, TypeError, OverflowError, pa.ArrowException):
        raise damaged(index_path, "and its data don't make a TensorFlow checkpoint") from None


class _Bundle:
    """A checkpoint's index, with the data files that it points into."""

    def __init__(self, folder: Location, index: bytes) -> None:
        self._folder = folder
        self._entries = {key: _Message(value) for key, value in _table_items(index)}
        [self._num_shards] = self._entries[b""].all(_HEADER_NUM_SHARDS)

    def variables(self, is_wanted: Callable[[str, str], bool]) -> Iterator[tuple[str, Array]]:
        for name, key in self._names_and_keys():
            entry = self._entries[key]
            dtype = _NUMERIC_DTYPES.get(entry.integer(_ENTRY_DTYPE))
            is_partitioned = bool(entry.all(_ENTRY_SLICES))
            if name and dtype and not is_partitioned and is_wanted(name, key.decode()):
                dims = _Message(entry.content(_ENTRY_SHAPE)).messages(_SHAPE_DIMS)
                shape = [dim.integer(_DIM_SIZE) for dim in dims]
                yield name, np.frombuffer(self._read_tensor(entry), dtype).reshape(shape)

    def _names_and_keys(self) -> Iterator[tuple[str, bytes]]:
        graph = _Message(self._read_tensor(self._entries[_GRAPH_KEY]))
        for node in graph.messages(_GRAPH_NODES):
            for attribute in node.messages(_NODE_ATTRIBUTES):
                yield attribute.content(_ATTRIBUTE_FULL_NAME).decode(), attribute.content(_ATTRIBUTE_KEY)

    def _read_tensor(self, entry: "_Message") -> bytes:
        """Return the verified bytes of a numeric tensor, or of a tensor that is one string."""
        offset = entry.integer(_ENTRY_OFFSET)
        size = entry.integer(_ENTRY_SIZE)
        path = self._folder / f"{PREFIX}.data-{entry.integer(_ENTRY_SHARD):05d}-of-{self._num_shards:05d}"
        with reading(path), files.open_input(path) as file:
            if file.size() < offset + size:
                raise damaged(path, "is cut off")
            stored = bytes(file.read_at(size, offset))

        content_start = 0
        if entry.all(_ENTRY_DTYPE) == [_STRING_DTYPE]:
            # It is a length, a checksum of that, and the bytes. The whole is summed with a length of four bytes.
            length, after_length = _varint(stored, 0)
            stored = (length % 2**32).to_bytes(4, "little") + stored[after_length:]
            content_start = 4 + _CHECKSUM_BYTES
        checksum = entry.content(_ENTRY_CHECKSUM).ljust(_CHECKSUM_BYTES, b"\0")
        if not _ends_in_its_checksum(stored + checksum):
            raise damaged(path, f"has a wrong checksum for the bytes from {offset:,} on")
        return stored[content_start:]


def _ends_in_its_checksum(data: bytes) -> bool:
    """Return whether the last four bytes are the masked CRC-32C of the others, as in a TFRecord file."""
    if len(data) < _CHECKSUM_BYTES:
        return False
    return is_sound(np.frombuffer(data, np.uint8), 0, len(data) - _CHECKSUM_BYTES)


# Protocol buffers


class _Message:
    """The fields of a protocol buffer, by number. One that is left out is zero or empty."""

    def __init__(self, data: bytes) -> None:
        self._fields: defaultdict[int, list[Any]] = defaultdict(list)
        position = 0
        while position < len(data):
            tag, position = _varint(data, position)
            number, wire_type = divmod(tag, 8)
            if wire_type == _WIRE_VARINT:
                value, position = _varint(data, position)
                self._fields[number].append(value)
                continue
            if wire_type == _WIRE_BYTES:
                size, position = _varint(data, position)
            else:
                size = _WIRE_FIXED_SIZES[wire_type]
            self._fields[number].append(data[position : position + size])
            position += size

    def all(self, number: int) -> list[Any]:
        """Return each occurrence of a field: integers for a varint, and bytes for all else."""
        return self._fields[number]

    def integer(self, number: int) -> int:
        return int(sum(self._fields[number]))

    def content(self, number: int) -> bytes:
        return b"".join(self._fields[number])

    def messages(self, number: int) -> list["_Message"]:
        return [_Message(data) for data in self._fields[number]]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the variable-length integer at a position, and the position after it."""
    value = 0
    shift = 0
    while True:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, position


# LevelDB's table


def _table_items(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a table's keys and values. Its footer points at a block whose values point at the blocks that hold them."""
    if not table.endswith(_TABLE_MAGIC):
        raise ValueError("no footer")
    footer = table[-_TABLE_FOOTER_BYTES:]
    _, position = _varint(footer, 0)  # The offset and the size of the metadata, which isn't needed.
    _, position = _varint(footer, position)
    for _, handle in _block_items(_read_block(table, footer[position:])):
        yield from _block_items(_read_block(table, handle))


def _read_block(table: bytes, handle: bytes) -> bytes:
    """Return the verified, decompressed block at the offset and size that `handle` starts with."""
    offset, position = _varint(handle, 0)
    size, _ = _varint(handle, position)
    end = offset + size
    # After the block come a byte that names its compression, and a checksum of both.
    if not _ends_in_its_checksum(table[offset : end + 1 + _CHECKSUM_BYTES]):
        raise ValueError("wrong checksum")
    block = table[offset:end]
    if table[end]:
        full_size, _ = _varint(block, 0)
        block = pa.decompress(block, full_size, "snappy", asbytes=True)
    return block


def _block_items(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. A key is stored without the prefix that it shares with the one before."""
    num_restart_points = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 - 4 * num_restart_points
    key = b""
    position = 0
    while position < end:
        prefix_size, position = _varint(block, position)
        suffix_size, position = _varint(block, position)
        value_size, position = _varint(block, position)
        key = key[:prefix_size] + block[position : position + suffix_size]
        position += suffix_size
        yield key, block[position : position + value_size]
        position += value_size
