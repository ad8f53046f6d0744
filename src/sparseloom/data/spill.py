"""A temporary Arrow copy of input that can't be read by row number."""

import base64
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from sparseloom.data.formats.base import Reader, RowGroup
from sparseloom.data.sampler import BLOCK_ROWS
from sparseloom.errors import writing
from sparseloom.fs import files


class _Extent(NamedTuple):
    """Where one serialised batch lies in the file."""

    rows: int
    offset: int
    size: int


class SpillFile:
    """Serialised batches, one after another in one file, which is all written and sealed before any is read.

    Unless other processes must read it, the file has no name, so the system reclaims it however the process ends.

    Args:
        folder: Where the file goes. One that isn't shared goes to the system's temporary folder if this is remote.
        report: Is told the number of examples copied so far.
        shared: Whether other processes read the file.
        name: That of a shared file. It is part of what `add` returns, so a reader needn't know it.
    """

    def __init__(
        self, folder: files.Uri, report: Callable[[int], None], *, shared: bool = False, name: str = ".spool"
    ) -> None:
        self.shared = shared
        self._folder = files.locate(folder)
        self._name = name
        self._report = report
        self._rows_written = 0
        self._bytes_written = 0

        self._writer: IO[bytes] | None = None
        self._reader: Any = None
        self._until_sealed = ExitStack()
        self._until_closed = ExitStack()
        self._read_lock = threading.Lock()
        weakref.finalize(self, self._until_closed.close)  # One that nobody closes lives as long as its row groups.

    def add(self, reader: Reader, columns: Sequence[str]) -> dict[str, Any]:
        """Copy a reader's examples, and return where they are, as JSON for `row_groups`.

        The types of a file's columns may change on the way, so each run of batches with one schema is listed apart.
        """
        runs = []
        for schema, batches in groupby(reader.batches(columns), lambda batch: batch.schema):
            extents = [tuple(self._write(block)) for block in self._in_blocks(batches)]
            runs.append({"schema": base64.b64encode(schema.serialize()).decode(), "extents": extents})
        return {"file": self._name, "runs": runs}

    def add_batch(self, batch: pa.RecordBatch) -> RowGroup:
        """Copy one batch, and return the row group that reads it back."""
        return self._row_group(self._name, batch.schema, self._write(batch))

    def seal(self) -> None:
        """End the writing, so that the file can be read."""
        with self._write_errors(), self._until_sealed:
            if self._writer:
                self._writer.flush()

    def row_groups(self, copy: dict[str, Any]) -> list[RowGroup]:
        """Return the row groups of what `add` has copied, in this process or another."""
        groups = []
        for run in copy["runs"]:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(run["schema"])))
            groups += [self._row_group(copy["file"], schema, _Extent._make(extent)) for extent in run["extents"]]
        return groups

    def close(self) -> None:
        """Remove the file, even one that a killed run has left. Only the writer calls this."""
        with suppress(OSError), self._until_closed:  # What couldn't be written has been reported.
            self._until_sealed.close()
        (self._folder / self._name).unlink(missing_ok=True)

    def _in_blocks(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Cut batches to the sampler's blocks, so that a window reads no more than it needs."""
        pending = None
        for batch in batches:
            if pending:
                missing = BLOCK_ROWS - len(pending)
                pending = pa.concat_batches([pending, batch.slice(0, missing)])
                if len(pending) < BLOCK_ROWS:
                    continue
                yield pending
                batch = batch[missing:]

            end_of_blocks = len(batch) - len(batch) % BLOCK_ROWS
            for start in range(0, end_of_blocks, BLOCK_ROWS):
                yield batch.slice(start, BLOCK_ROWS)
            pending = batch[end_of_blocks:]
            self._report(self._rows_written)
        if pending:
            yield pending

    def _write(self, batch: pa.RecordBatch) -> _Extent:
        data = memoryview(batch.serialize())
        extent = _Extent(batch.num_rows, offset=self._bytes_written, size=len(data))
        self._rows_written += extent.rows
        self._bytes_written += extent.size
        with self._write_errors():
            if self._writer is None:
                self._writer = self._create()
            self._writer.write(data)
        return extent

    def _create(self) -> IO[bytes]:
        if self.shared:
            return self._until_sealed.enter_context(files.create(self._folder / self._name))
        folder = self._folder if isinstance(self._folder, Path) else None
        nameless = self._until_closed.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._reader = nameless
        return nameless

    def _write_errors(self) -> AbstractContextManager[None]:
        is_in_folder = self.shared or isinstance(self._folder, Path)
        return writing(f"a temporary copy of the data to {self._folder if is_in_folder else tempfile.gettempdir()}")

    def _row_group(self, name: str, schema: pa.Schema, extent: _Extent) -> RowGroup:
        return RowGroup(extent.rows, partial(self._read, name, schema, extent))

    def _read(self, name: str, schema: pa.Schema, extent: _Extent, columns: Sequence[str]) -> list[pa.RecordBatch]:
        with self._read_lock:  # Validation reads while another thread reads ahead.
            if self._reader is None:
                self._reader = self._until_closed.enter_context(files.open_input(self._folder / name))
            self._reader.seek(extent.offset)
            data = self._reader.read(extent.size)
        return [pa.ipc.read_record_batch(pa.py_buffer(data), schema).select(columns)]
