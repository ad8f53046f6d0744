"""A task's arguments and results as bytes, for the way to a worker and back: JSON, followed by the arrays in it.

`Chunk(batch, rows)` becomes this JSON and then two buffers, the batch in Arrow's stream format and the array's bytes:

    {"record": "sparseloom.data.formats.chunks:Chunk", "given": [],
     "fields": {"batch": {"batch": [0, 424]}, "rows": {"array": [448, 24], "dtype": "<i8", "shape": [3]}}}

This is not pickle. The only objects that it makes are containers, arrays and this package's own records: its named
tuples, dataclasses, pydantic models and `Portable`s. It only sets their fields, and calls nothing that the bytes name.
"""

import dataclasses
import importlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from pydantic import BaseModel

from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.shared_files import SharedFile

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_PACKAGE = "sparseloom."
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "Counter": Counter}


class Portable:
    """A base for a plain class whose instances can be packed. Their attributes travel, but for the `local` ones."""

    local: ClassVar[tuple[str, ...]] = ()
    """Attributes that belong to one process, such as caches. A copy gets the class's default, or computes its own."""


def pack(value: Any) -> bytes:
    """Return a value as bytes. A container or record that occurs in it several times is written once."""
    packer = _Packer()
    text = json.dumps(packer.node(value)).encode()
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return b"".join([head, _padding(len(head)), *packer.buffers])


def unpack(data: bytes) -> Any:
    """Return the value that `pack` was given."""
    text_end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    buffers = memoryview(data)[text_end + len(_padding(text_end)) :]
    return _Unpacker(buffers).value(json.loads(data[_LENGTH_BYTES:text_end]))


def name_of(definition: Any) -> str:
    """Return the name by which another process can `find` a top-level class or function of this package."""
    return f"{definition.__module__}:{definition.__qualname__}"


def find(name: str) -> Any:
    """Return what `name_of` has named. Nothing outside this package is ever imported."""
    module, _, attribute = name.partition(":")
    if not module.startswith(_PACKAGE) or "__main__" in module:
        raise TypeError(f"{name} is not Sparseloom's own")
    return getattr(importlib.import_module(module), attribute)


class _Packer:
    def __init__(self) -> None:
        self.buffers: list[bytes | memoryview] = []
        self._size = 0
        self._written: dict[int, tuple[int, Any]] = {}
        """By `id`, each container's or record's number, and the thing itself so that its `id` isn't used again."""

    def node(self, value: Any) -> Any:
        """Return a value as JSON's types."""
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is bytes:
            return {"bytes": self._add(value)}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, SharedFile):
            return {"file": self.node(value.path), "size": value.size, "checksum": value.checksum}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return {"array": self._add(value.tobytes()), "dtype": npy.dtype_to_descr(value.dtype), "shape": value.shape}
        if isinstance(value, pa.RecordBatch):
            return {"batch": self._add(_as_stream(value))}
        if isinstance(value, pa.Array):
            return {"column": self._add(_as_stream(pa.record_batch([value], ["cells"])))}

        if id(value) in self._written:
            number, _ = self._written[id(value)]
            return {"again": number}
        node = self._container(value)
        self._written[id(value)] = (len(self._written), value)
        return node

    def _container(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return [self.node(item) for item in value]
        if kind in _COLLECTIONS.values():
            return {"collection": kind.__name__, "items": [self.node(item) for item in value]}
        if kind in _MAPPINGS.values():
            return {"mapping": kind.__name__, "items": [[self.node(key), self.node(value[key])] for key in value]}
        return self._record(value)

    def _record(self, record: Any) -> Any:
        fields = {name: self.node(value) for name, value in _fields_of(record).items()}
        given = sorted(record.model_fields_set) if isinstance(record, BaseModel) else []
        return {"record": name_of(type(record)), "fields": fields, "given": given}

    def _add(self, buffer: bytes | memoryview) -> list[int]:
        """Append a buffer, and return its offset and size."""
        extent = [self._size, len(buffer)]
        padding = _padding(len(buffer))
        self.buffers += [buffer, padding]
        self._size += len(buffer) + len(padding)
        return extent


class _Unpacker:
    def __init__(self, buffers: memoryview) -> None:
        self._buffers = buffers
        self._read: list[Any] = []

    def value(self, node: Any) -> Any:
        """Return the value that `_Packer.node` was given."""
        if not isinstance(node, list | dict):
            return node
        match node:
            case [*items]:
                return self._remember([self.value(item) for item in items])
            case {"collection": kind, "items": items}:
                return self._remember(_COLLECTIONS[kind](map(self.value, items)))
            case {"mapping": kind, "items": items}:
                return self._remember(_MAPPINGS[kind]({self.value(key): self.value(value) for key, value in items}))
            case {"record": name, "fields": fields, "given": given}:
                values = {field: self.value(value) for field, value in fields.items()}
                return self._remember(_record_with(find(name), values, given))
            case {"again": number}:
                return self._read[number]
            case {"range": bounds}:
                return range(*bounds)
            case {"bytes": extent}:
                return bytes(self._buffer(extent))
            case {"path": text}:
                return Path(text)
            case {"file": path, "size": size, "checksum": checksum}:
                return SharedFile(self.value(path), size, checksum)
            case {"array": extent, "dtype": dtype, "shape": shape}:
                return np.frombuffer(self._buffer(extent), npy.descr_to_dtype(dtype)).reshape(shape).copy()
            case {"batch": extent}:
                return _from_stream(self._buffer(extent))
            case {"column": extent}:
                return _from_stream(self._buffer(extent)).column(0)
        raise TypeError(f"can't unpack {list(node)}")

    def _remember(self, value: Any) -> Any:
        self._read.append(value)
        return value

    def _buffer(self, extent: list[int]) -> memoryview:
        offset, size = extent
        return self._buffers[offset : offset + size]


def _fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, Portable):
        return {name: value for name, value in vars(record).items() if name not in record.local}
    if isinstance(record, BaseModel):
        names = list(type(record).model_fields)
    elif dataclasses.is_dataclass(record):
        names = [field.name for field in dataclasses.fields(record)]
    elif isinstance(record, tuple) and hasattr(record, "_fields"):
        names = list(record._fields)
    else:
        raise TypeError(f"can't pack a {type(record).__name__}")
    return {name: getattr(record, name) for name in names}


def _record_with(kind: Any, fields: dict[str, Any], given: list[str]) -> Any:
    """Return a record with these fields, which were checked when the original was made."""
    if not isinstance(kind, type) or not kind.__module__.startswith(_PACKAGE):
        raise TypeError(f"{kind} is not one of Sparseloom's records")
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, [fields[name] for name in kind._fields])
    if issubclass(kind, BaseModel):
        model = kind.__new__(kind)
        unused = {"__pydantic_extra__": None, "__pydantic_private__": None}
        model.__setstate__({"__dict__": fields, "__pydantic_fields_set__": set(given), **unused})
        return model
    if not (issubclass(kind, Portable) or dataclasses.is_dataclass(kind)):
        raise TypeError(f"{kind} is not one of Sparseloom's records")
    record: Any = object.__new__(kind)
    vars(record).update(fields)
    return record


def _as_stream(batch: pa.RecordBatch) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue()).cast("B")


def _from_stream(data: memoryview) -> pa.RecordBatch:
    batch = pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()
    batch.validate()
    return batch


def _padding(size: int) -> bytes:
    return bytes(ceil_div(size, _ALIGNMENT) * _ALIGNMENT - size)
