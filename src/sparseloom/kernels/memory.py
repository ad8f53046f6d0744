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

from sparseloom.arrays import Array, ceil_div

ALIGNMENT = 64
"""The bytes of a cache line."""
FLOATS_PER_LINE = ALIGNMENT // 4
PREFETCH_FLOATS = 1024
"""How far ahead to prefetch in an array that is read in order. The processor's own prefetch stops at a page's end."""
STREAMING_FLOATS = 1 << 20
"""A matrix this large is written past the cache. Fetching it only to overwrite it would also push the rows out."""

_HUGE_PAGE = 2 << 20
_REUSED_SIZES = range(128 << 10, 64 << 20)  # Below, malloc keeps its pages. Above, keeping them would waste too much.
_MAX_FREE_BYTES = 128 << 20  # For each size class.
_NO_BYTES = ctypes.c_char * 0

_free_lists: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
"""The unused mappings of each size class, which is a power of two."""
_in_use: dict[int, tuple[object, mmap.mmap]] = {}
"""A weak reference to each array that has a mapping, and that mapping, by the reference's `id`."""


def empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an uninitialised array on a 64-byte boundary, since a matmul's bits depend on its inputs' alignment.

    A step's buffers go back to a free list when their last view dies. Left to malloc they would go back to the
    operating system, and faulting them in again costs more than the step itself.
    """
    dtype = np.dtype(dtype)
    num_elements = math.prod(shape) if isinstance(shape, tuple) else shape
    size = int(num_elements) * dtype.itemsize
    if size not in _REUSED_SIZES:
        buffer = np.empty(size + ALIGNMENT, np.uint8)
        padding = -address(buffer) % ALIGNMENT
        return np.ndarray(shape, dtype, buffer, padding)

    size_class = 1 << (size - 1).bit_length()
    try:
        mapping = _free_lists[size_class].pop()
    except IndexError:
        mapping = _new_mapping(size_class)
    array: Array = np.ndarray(shape, dtype, mapping)
    reference = weakref.ref(array, _release)
    _in_use[id(reference)] = (reference, mapping)
    return array


def address(array: Array) -> int:
    """Return where a contiguous, writable array starts. This is several times as fast as asking NumPy."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def _release(reference: object) -> None:
    """Put the mapping of an array that has died on its free list, unless that is full."""
    _, mapping = _in_use.pop(id(reference))
    free_list = _free_lists[len(mapping)]
    if len(free_list) * len(mapping) < _MAX_FREE_BYTES:
        free_list.append(mapping)


def release_unused() -> None:
    """Give the free lists back to the operating system."""
    _free_lists.clear()


class Region:
    """Zeroed memory that grows. Pages cost nothing until touched, and on Linux growing copies nothing."""

    def __init__(self, size: int) -> None:
        self._mapping = _new_mapping(_round_up_to_pages(size))

    def __len__(self) -> int:
        return len(self._mapping)

    @property
    def address(self) -> int:
        """Where the region starts, until it next grows."""
        return int(np.frombuffer(self._mapping, np.uint8).ctypes.data)

    def trim(self, size: int) -> None:
        """Give the pages beyond `size` bytes back to the system. They hold anything when next used."""
        start = _round_up_to_pages(size)
        if start < len(self._mapping) and sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED, start)

    def grow(self, size: int) -> None:
        """Make the region at least `size` bytes long. It keeps its contents, but may move."""
        size = _round_up_to_pages(size)
        if sys.platform == "linux":
            try:
                self._mapping.resize(size)
            except OSError as error:
                raise MemoryError(f"No memory to grow a table to {size:,} bytes.") from error
            _ask_for_huge_pages(self._mapping)
        else:
            larger = _new_mapping(size)
            larger.write(self._mapping)
            self._mapping = larger


def _round_up_to_pages(size: int) -> int:
    page = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
    return max(1, ceil_div(size, page)) * page


def _new_mapping(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, size)
        else:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"No memory for {size:,} more bytes.") from error
    _ask_for_huge_pages(mapping)
    return mapping


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if sys.platform == "linux" and len(mapping) >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # Linux may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
