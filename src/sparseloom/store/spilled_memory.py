"""Tables whose rows lie in a temporary file, so that the system needn't keep them in memory."""

import mmap
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.row_files import Rows
from sparseloom.errors import InputError, writing
from sparseloom.kernels import memory
from sparseloom.store.spec import TableSpec, describe
from sparseloom.store.table_memory import TableMemory

_PURPOSE = "a new checkpoint's rows to the temporary folder, which TMPDIR names"
_ZEROS_AT_ONCE = 64 << 10
"""Linux may cache what one call writes as a single large page, all of which is mapped when one row is touched."""


class _Extent(memory.Region):
    """One table's part of the file's mapping. It has room for all the table's rows, so it never grows."""

    def __init__(self, mapping: mmap.mmap, start: int, size: int) -> None:
        self._mapping = mapping
        self._size = size
        self.start = start
        self.allocated = 0
        """The bytes at its start that have blocks on the disk."""

    def __len__(self) -> int:
        return self._size

    @property
    def address(self) -> int:
        return super().address + self.start


class SpilledMemory(TableMemory):
    """A `TableMemory` that has only its indexes in memory. The file has no name, so it is gone when this is.

    Args:
        seed: The tables' seed.
        specs: Their settings.
        most_rows: For each table, the most rows that will be written to it.
    """

    def __init__(self, seed: int, specs: Mapping[str, TableSpec], most_rows: Mapping[str, int]) -> None:
        super().__init__(seed)
        sizes = {name: _in_whole_pages(most_rows[name] * spec.stride) for name, spec in specs.items()}
        with writing(_PURPOSE):
            self._file = tempfile.TemporaryFile(prefix="sparseloom-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(sum(sizes.values()))
            self._mapping = mmap.mmap(self._file.fileno(), 0)

        self._extents: dict[str, _Extent] = {}
        start = 0
        for name, spec in specs.items():
            self.add(name, spec)
            index = self.index_of(name)
            self._extents[name] = self._row_regions[index] = _Extent(self._mapping, start, sizes[name])
            self.tables["rows"][index] = self._extents[name].address
            start += sizes[name]

    def reserve_rows(self, name: str, num_rows: int) -> None:
        """Make a table's index large enough for some more rows, or for as many as it can ever have."""
        room = len(self._extents[name]) // self.specs[name].stride - self.size(name)
        self.reserve(np.array([self.index_of(name)]), np.array([min(num_rows, room)]))

    def write(self, name: str, rows: Rows, changed: bool = True) -> None:
        needed = (self.size(name) + len(rows)) * self.specs[name].stride
        extent = self._extents[name]
        if needed > len(extent):
            raise InputError(f"The {describe(name)} has more rows than are stated")

        # Through the mapping, a full disk would end the process with a signal.
        with writing(_PURPOSE):
            self._file.seek(extent.start + extent.allocated)
            while extent.allocated < needed:
                extent.allocated += self._file.write(bytes(min(needed - extent.allocated, _ZEROS_AT_ONCE)))
            self._file.flush()
        super().write(name, rows, changed)

    def _reindex(self, index: int, num_rows: int, fill: Callable[[int, int], None]) -> None:
        """Move to an empty index, and add the rows again where they lie. `fill` would map them all at once."""
        name = list(self.specs)[index]
        row_ranges = self.row_ranges(name)
        self.tables["num_rows"][index] = 0
        super()._reindex(index, num_rows, fill)
        for rows in row_ranges:
            super().write(name, self.read(name, np.arange(rows.start, rows.stop)), changed=False)
            self.release_pages()

    def release_pages(self) -> None:
        """Leave the pages that have been touched to the file system's cache, from which the next use takes them."""
        if sys.platform != "win32":
            self._mapping.madvise(mmap.MADV_DONTNEED)


def _in_whole_pages(size: int) -> int:
    return max(ceil_div(size, mmap.PAGESIZE), 1) * mmap.PAGESIZE
