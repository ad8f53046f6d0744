"""A temporary Arrow copy of input that can't be read by row number. Any thread or worker may write a share of it."""

import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints
from sparseloom.data import packing
from sparseloom.data.packing import Portable
from sparseloom.data.parts import Placed, Wanted, blocks_holding, placed
from sparseloom.data.sampler import BLOCK_ROWS
from sparseloom.errors import InputError, reading, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location

_PART_ROWS = 64 * BLOCK_ROWS
_BYTES_READ_AT_ONCE = 1 << 20

_Append: TypeAlias = Callable[[memoryview], int]
"""Adds bytes to a file, and returns their offset."""
_ReadAt: TypeAlias = Callable[[int, int], pa.Buffer]
"""Returns a file's bytes, given their number and their offset."""


class _Storage(Protocol):
    """Where a copy's bytes are."""

    codec: str | None

    def writing(self) -> AbstractContextManager[tuple[str, _Append]]:
        """Yield the name of a file and the way to add to it. It can be read once the block has ended."""

    def reading(self, name: str) -> AbstractContextManager[_ReadAt]: ...

    def remove(self) -> None: ...


class _NamelessFile:
    """One file for all of a process's threads. The system reclaims it however the process ends."""

    codec: str | None = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._size = 0
        self._lock = threading.Lock()

    @contextmanager
    def writing(self) -> Iterator[tuple[str, _Append]]:
        yield "", self._append

    def _append(self, data: memoryview) -> int:
        with writing(f"a temporary copy of the data to {self._folder}"):
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self._file.close)  # If nobody removes it, it lives as long as its parts.
                offset = self._size
                self._size += len(data)
            written = 0
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], offset + written)
        return offset

    @contextmanager
    def reading(self, name: str) -> Iterator[_ReadAt]:
        yield self._read_at

    def _read_at(self, size: int, offset: int) -> pa.Buffer:
        assert self._file is not None
        buffer = pa.allocate_buffer(size)  # Arrow's pool has pages at hand, which Python would have to fault in.
        view = memoryview(buffer)
        with reading(f"the temporary copy of the data in {self._folder}"):
            while view:
                count = os.preadv(self._file.fileno(), [view], offset + size - len(view))
                assert count, "The copy ends too soon."
                view = view[count:]
        return buffer

    def remove(self) -> None:
        if self._file is not None:
            self._file.close()


class _SharedFolder(Portable):
    """A file for each task that writes, in a folder that every worker can read."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.codec: str | None = "lz4" if isinstance(folder, Path) else "zstd"

    @contextmanager
    def writing(self) -> Iterator[tuple[str, _Append]]:
        name = secrets.token_hex(8)  # A worker that was taken for lost may still be writing the same examples.
        path = self._folder / name
        with writing(f"a temporary copy of the data to {self._folder}"):
            if isinstance(path, Path) and not self._folder.is_dir():
                raise InputError(f"A worker can't see {self._folder}. All machines must share --out and the data.")
            with path.open("wb") if isinstance(path, Path) else files.create(path) as file:  # It needn't be durable.
                size = 0

                def append(data: memoryview) -> int:
                    nonlocal size
                    file.write(data)
                    size += len(data)
                    return size - len(data)

                yield name, append

    @contextmanager
    def reading(self, name: str) -> Iterator[_ReadAt]:
        path = self._folder / name
        with reading(f"the temporary copy of the data in {self._folder}"), files.open_input(path) as file:
            yield lambda size, offset: pa.py_buffer(file.read_at(size, offset))

    def remove(self) -> None:
        files.remove_tree(self._folder)


class _BlockIndex(NamedTuple):
    """Where a part's blocks lie. It is stored after them, so that only those who read the part ever hold it."""

    schema: bytes
    rows: Ints  # [blocks]
    offsets: Ints  # [blocks]
    stored_sizes: Ints  # [blocks]
    sizes: Ints  # [blocks], without compression


class CopiedPart(Portable):
    """Some blocks of the copy, which have one schema."""

    local = ("_index", "_schema")

    def __init__(self, storage: _Storage, name: str, rows: int, index_extent: tuple[int, int]) -> None:
        self.rows = rows
        self._storage = storage
        self._name = name
        self._index_extent = index_extent

    @cached_property
    def _index(self) -> _BlockIndex:
        offset, size = self._index_extent
        with self._storage.reading(self._name) as read_at:
            index: _BlockIndex = packing.unpack(read_at(size, offset).to_pybytes())
        return index

    @cached_property
    def _schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self._index.schema))

    def read(self, wanted: Wanted, columns: Sequence[str]) -> Iterator[Placed]:
        index = self._index
        first_rows = np.append(0, np.cumsum(index.rows))
        fields = [self._schema.get_field_index(name) for name in columns]
        is_whole = fields == list(range(len(self._schema)))
        with self._storage.reading(self._name) as read_at:
            for run in self._in_runs(blocks_holding(wanted, first_rows).tolist()):
                start = int(index.offsets[run[0]])
                data = read_at(int(index.stored_sizes[run].sum()), start)
                for block in run:
                    stored = data.slice(index.offsets[block] - start, index.stored_sizes[block])
                    if self._storage.codec:
                        stored = pa.decompress(stored, int(index.sizes[block]), self._storage.codec)
                    batch = pa.ipc.read_record_batch(stored, self._schema)
                    yield int(first_rows[block]), batch if is_whole else batch.select(fields)

    def _in_runs(self, blocks: list[int]) -> Iterator[list[int]]:
        """Group the blocks that lie next to each other, so that they take one request."""
        offsets = self._index.offsets.tolist()
        sizes = self._index.stored_sizes.tolist()
        run: list[int] = []
        for block in blocks:
            if run:
                is_next = offsets[block] == offsets[run[-1]] + sizes[run[-1]]
                if not is_next or offsets[block] - offsets[run[0]] >= _BYTES_READ_AT_ONCE:
                    yield run
                    run = []
            run.append(block)
        yield run


class Spill(Portable):
    """Takes the copies of one dataset, until it is closed.

    Args:
        folder: Where they go. Unless they are shared, a remote folder is replaced by the system's temporary one.
        report: Is told the number of examples copied so far.
        shared: Whether other processes write and read them. `folder` is then theirs alone, and goes with them.
        takes_all: Whether even the files that could be read in place are to be copied, so as to be read only once.
    """

    local = ("_report", "_rows_copied")
    _report: Callable[[int], None] | None = None
    _rows_copied = 0

    def __init__(
        self,
        folder: Location,
        report: Callable[[int], None] | None = None,
        *,
        shared: bool = False,
        takes_all: bool = False,
    ) -> None:
        self.shared = shared
        self.takes_all = takes_all
        self._report = report
        self._storage: _Storage
        if shared:
            with writing(f"a temporary copy of the data to {folder}"):
                folder.mkdir(parents=True, exist_ok=True)
            self._storage = _SharedFolder(folder.absolute())
        else:
            self._storage = _NamelessFile(folder if isinstance(folder, Path) else Path(tempfile.gettempdir()))

    def add(self, batches: Iterable[pa.RecordBatch], first_row: int | None = None) -> list[CopiedPart]:
        """Copy consecutive batches, whose columns' types may change on the way.

        Each is a block of the copy, which is quickest to read through. With `first_row`, the blocks are the sampler's
        instead, so that a window reads no more than it needs. That is the number which the first example will have,
        and a wrong one only costs time.
        """
        parts = []
        rows_before = 0
        with self._storage.writing() as (name, append):
            for schema, run in groupby(batches, lambda batch: batch.schema):
                blocks: Iterable[pa.RecordBatch] = run
                if first_row is not None:
                    blocks = _in_blocks(blocks, first_row + rows_before)
                numbered = placed(block for block in blocks if block.num_rows)
                for _, some in groupby(numbered, lambda pair: pair[0] // _PART_ROWS):
                    parts.append(self._write_part(name, append, schema, (block for _, block in some)))
                    rows_before += parts[-1].rows
                    self.count_copied(parts[-1].rows)
        return parts

    def count_copied(self, rows: int) -> None:
        """Add to the examples that have been copied, and report them. A worker's copy of this object tells nobody."""
        self._rows_copied += rows
        if self._report:
            self._report(self._rows_copied)

    def close(self) -> None:
        """Remove the copies. Only the process that made this object may."""
        self._storage.remove()

    def _write_part(
        self, name: str, append: _Append, schema: pa.Schema, blocks: Iterable[pa.RecordBatch]
    ) -> CopiedPart:
        entries = []
        for block in blocks:
            data = block.serialize()
            stored = pa.compress(data, self._storage.codec, asbytes=True) if self._storage.codec else data
            entries.append((block.num_rows, append(memoryview(stored)), len(stored), len(data)))
        index = _BlockIndex(schema.serialize().to_pybytes(), *np.array(entries, np.int64).T)
        packed = packing.pack(index)
        return CopiedPart(self._storage, name, int(index.rows.sum()), (append(memoryview(packed)), len(packed)))


def _in_blocks(batches: Iterable[pa.RecordBatch], first_row: int) -> Iterator[pa.RecordBatch]:
    """Cut and join batches so that each ends at a multiple of `BLOCK_ROWS`, counting from `first_row`."""
    pending: list[pa.RecordBatch] = []
    missing = BLOCK_ROWS - first_row % BLOCK_ROWS
    for batch in batches:
        start = 0
        while start < batch.num_rows:
            pending.append(batch.slice(start, missing))
            start += pending[-1].num_rows
            missing -= pending[-1].num_rows
            if not missing:
                yield _joined(pending)
                pending = []
                missing = BLOCK_ROWS
    if pending:
        yield _joined(pending)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
