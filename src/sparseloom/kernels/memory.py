"""Memory for kernels: aligned, on huge pages where Linux has them, and reused from step to step."""

import contextlib
import ctypes
import math
import mmap
import sys
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import DTypeLike

from sparseloom.arrays import Array

ALIGNMENT = 64
FLOATS_A_LINE = ALIGNMENT // 4
FLOATS_AHEAD = 1024  # To prefetch in an array that is read in order. The processor's own stops at each page's end.
BEYOND_THE_CACHE = 1 << 20  # Floats. Fetching such a matrix only to overwrite it would also push the rows out.
_HUGE_PAGE = 2 << 20
_REUSED = range(128 << 10, 64 << 20)  # Below, malloc keeps its pages. Above, keeping them would waste too much.
_SPARE_BYTES = 128 << 20  # For each size class.

_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
_lent: dict[int, tuple[object, mmap.mmap]] = {}
_NO_BYTES = ctypes.c_char * 0


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """An uninitialised array on a 64-byte boundary, since a matmul's bits depend on its inputs' alignment.

    A step's buffers go back to a free list when their last view dies. Left to malloc they would go back to the
    operating system, and faulting them in again costs more than the step itself.
    """
    kind = np.dtype(dtype)
    size = int(math.prod(shape) if isinstance(shape, tuple) else shape) * kind.itemsize
    if size not in _REUSED:
        raw = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, kind, raw, -address(raw) % ALIGNMENT)
    size_class = 1 << (size - 1).bit_length()
    try:
        mapping = _spare[size_class].pop()
    except IndexError:
        mapping = _map(size_class)
    array: Array = np.ndarray(shape, kind, mapping)
    watch = weakref.ref(array, _keep)
    _lent[id(watch)] = watch, mapping
    return array


def address(array: Array) -> int:
    """Of a contiguous array that can be written to. Several times as fast as asking NumPy."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def _keep(watch: object) -> None:
    mapping = _lent.pop(id(watch))[1]
    spare = _spare[len(mapping)]
    if len(spare) * len(mapping) < _SPARE_BYTES:
        spare.append(mapping)


class Region:
    """Zeroed memory that grows. Pages cost nothing until touched, and on Linux growing copies nothing."""

    def __init__(self, size: int) -> None:
        self._mapping = _map(_whole_pages(size))

    def __len__(self) -> int:
        return len(self._mapping)

    @property
    def address(self) -> int:
        """Where it starts, until it next grows."""
        return int(np.frombuffer(self._mapping, np.uint8).ctypes.data)

    def trim(self, size: int) -> None:
        """Give the pages beyond `size` bytes back to the system. They hold anything when next used."""
        if (start := _whole_pages(size)) < len(self._mapping) and sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED, start)

    def grow(self, size: int) -> None:
        size = _whole_pages(size)
        if sys.platform == "linux":
            try:
                self._mapping.resize(size)
            except OSError as error:
                raise MemoryError(f"No memory to grow a table to {size:,} bytes.") from error
            _ask_for_huge_pages(self._mapping)
        else:
            larger = _map(size)
            larger.write(self._mapping)
            self._mapping = larger


def _whole_pages(size: int) -> int:
    page = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    return max(1, -(-size // page)) * page


def _map(size: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"No memory for {size:,} more bytes.") from error
    _ask_for_huge_pages(mapping)
    return mapping


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "linux" and len(mapping) >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # A kernel built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
