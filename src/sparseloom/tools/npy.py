"""The rows of an npy file, some megabytes at a time.

NumPy parses the header. `numpy.load` can't do the rest: it maps only a local, uncompressed file, and a mapped file
that is cut short meanwhile kills the process instead of raising an error.
"""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sparseloom.arrays import Array
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.errors import InputError

_MAGIC = b"\x93NUMPY"
_CHUNK_BYTES = 8 << 20


class _Header(NamedTuple):
    shape: tuple[int, ...]
    is_by_column: bool
    dtype: np.dtype[Any]


def is_npy(file: FileReader) -> bool:
    """Return whether the file starts as an npy file does, whatever its name."""
    return file.start().startswith(_MAGIC)


def read(file: FileReader, ndim: int) -> Iterator[Array]:
    """Yield consecutive parts of a flat array of integers (`ndim` 1) or of a matrix of numbers (`ndim` 2)."""
    with file.seekable() as stream:
        yield from file.unchanged(_read_chunks(stream, file.name, ndim))


def _read_chunks(stream: BinaryIO, name: str, ndim: int) -> Iterator[Array]:
    shape, is_by_column, dtype = _read_header(stream, name, ndim)
    num_rows = shape[0]
    width = shape[1] if ndim == 2 else 1
    data_start = stream.tell()
    if stream.seek(0, os.SEEK_END) < data_start + num_rows * width * dtype.itemsize:
        raise InputError(f"{name} is cut off. Fetch or write it again.")

    def read_values(first: int, count: int) -> Array:
        stream.seek(data_start + first * dtype.itemsize)
        data = stream.read(count * dtype.itemsize)
        if len(data) < count * dtype.itemsize:
            raise OSError("it ends early")
        return np.frombuffer(data, dtype)

    row_bytes = 4 * width + 64  # As it will be stored: float32 weights, and about this much besides.
    rows_per_chunk = max(_CHUNK_BYTES // row_bytes, 1)
    for first_row in range(0, num_rows, rows_per_chunk):
        rows = min(rows_per_chunk, num_rows - first_row)
        if is_by_column and ndim == 2:
            columns = [read_values(column * num_rows + first_row, rows) for column in range(width)]
            yield np.stack(columns, axis=1)
        else:
            yield read_values(first_row * width, rows * width).reshape(rows, *shape[1:])


def _read_header(stream: BinaryIO, name: str, ndim: int) -> _Header:
    try:
        if np.lib.format.read_magic(stream) == (1, 0):
            header = _Header(*np.lib.format.read_array_header_1_0(stream))
        else:
            header = _Header(*np.lib.format.read_array_header_2_0(stream))
    except ValueError as error:
        raise InputError(f"{name} isn't a whole npy file ({error}).") from None

    kinds = "iu" if ndim == 1 else "fiu"
    if len(header.shape) != ndim or header.dtype.kind not in kinds or 0 in header.shape[1:]:
        wanted = "a flat array of integers" if ndim == 1 else "a matrix of numbers, [ids, dim]"
        raise InputError(f"{name} must hold {wanted}, not {header.dtype} {list(header.shape)}.")
    return header
