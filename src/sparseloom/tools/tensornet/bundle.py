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

_MAGIC, _FOOTER = bytes.fromhex("57fb808b247547db"), 48
_TYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8"}
_STRING = 7
_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"

Fields = defaultdict[int, list[Any]]


def read_variables(folder: Location, wanted: Callable[[str, str], bool]) -> list[tuple[str, Array]] | None:
    """The numeric ones that `wanted(name, key)` accepts. None if the folder has no TensorFlow checkpoint."""
    index = folder / f"{PREFIX}.index"
    if not index.exists() and not files.matches(folder / f"{PREFIX}.data-*"):
        return None
    with reading(index):
        data = index.read_bytes()
    try:
        entries = {key: _fields(value) for key, value in _table(data)}
        [shards] = entries[b""][1]

        def content(entry: Fields) -> bytes:
            shard, offset, size = (sum(entry[number]) for number in (3, 4, 5))
            path = folder / f"{PREFIX}.data-{shard:05d}-of-{shards:05d}"
            with reading(path), files.open_input(path) as file:
                if file.size() < offset + size:
                    raise damaged(path, "is cut off")
                stored = bytes(file.read_at(size, offset))
            if is_string := entry[1] == [_STRING]:
                # It is a length, a checksum of that, and the bytes. The whole is summed with a length of four bytes.
                length, at = _varint(stored, 0)
                stored = (length % 2**32).to_bytes(4, "little") + stored[at:]
            if not _ends_in_its_checksum(stored + b"".join(entry[6]).ljust(4, b"\0")):
                raise damaged(path, f"has a wrong checksum for the bytes from {offset:,} on")
            return stored[8:] if is_string else stored

        found = []
        for node in _fields(content(entries[_GRAPH]))[1]:
            for attribute in map(_fields, _fields(node)[2]):
                name, key = b"".join(attribute[2]).decode(), b"".join(attribute[3])
                entry = entries[key]
                if name and sum(entry[1]) in _TYPES and not entry[7] and wanted(name, key.decode()):
                    shape = [sum(_fields(dim)[1]) for dim in _fields(b"".join(entry[2]))[2]]
                    found.append((name, np.frombuffer(content(entry), _TYPES[sum(entry[1])]).reshape(shape)))
    except (ValueError, LookupError, TypeError, OverflowError, pa.ArrowException):
        raise damaged(index, "and its data don't make a TensorFlow checkpoint") from None
    return found


def _ends_in_its_checksum(data: bytes) -> bool:
    return len(data) >= 4 and is_sound(np.frombuffer(data, np.uint8), 0, len(data) - 4)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def _fields(message: bytes) -> Fields:
    """By field number: integers, and bytes for all else."""
    found: Fields = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], at)
        found[tag >> 3].append(message[at : at + value] if tag & 7 else value)
        at += value if tag & 7 else 0
    return found


def _table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not data.endswith(_MAGIC):
        raise ValueError("no footer")
    footer = data[-_FOOTER:]
    _, at = _varint(footer, _varint(footer, 0)[1])  # Past the place of the metadata, to that of the list of blocks.
    for _, handle in _block(data, footer[at:]):
        yield from _block(data, handle)


def _block(data: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset, at = _varint(handle, 0)
    end = offset + _varint(handle, at)[0]
    if not _ends_in_its_checksum(data[offset : end + 5]):  # It covers the byte that names the compression.
        raise ValueError("wrong checksum")
    block = data[offset:end]
    if data[end]:
        block = pa.decompress(block, _varint(block, 0)[0], "snappy", asbytes=True)
    key, at, end = b"", 0, len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    while at < end:
        shared, at = _varint(block, at)
        own, at = _varint(block, at)
        size, at = _varint(block, at)
        key, at = key[:shared] + block[at : at + own], at + own + size
        yield key, block[at - size : at]
