"""A temporary Arrow copy of input that can't be read by row number."""

import base64
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from sparseloom.data.formats.base import Reader, RowGroup
from sparseloom.data.sampler import BLOCK_ROWS
from sparseloom.errors import writing
from sparseloom.fs import files


class SpillFile:
    """Serialised batches, one after another in one file, which is all written and sealed before any is read.

    Unless other processes must read it, the file has no name, so the system reclaims it however the process ends.
    """

    def __init__(
        self, folder: files.Uri, report: Callable[[int], None], *, shared: bool = False, name: str = ".spool"
    ) -> None:
        """`report` is told the number of rows so far. The `name` goes into the recipe, so readers needn't know it."""
        self._folder, self._report, self._name, self.shared = files.locate(folder), report, name, shared
        self._writing, self._reading = ExitStack(), ExitStack()
        self._writer: IO[bytes] | None = None
        self._reader: Any = None
        self._rows = self._size = 0
        self._turn = threading.Lock()
        weakref.finalize(self, self._reading.close)  # For one that lives as long as its pieces do.

    def _failures(self) -> Any:
        place = self._folder if self.shared or isinstance(self._folder, Path) else tempfile.gettempdir()
        return writing(f"a temporary copy of the data to {place}")

    def add(self, source: Reader, columns: Sequence[str]) -> dict[str, Any]:
        """Copy an input. Returns where it is, as JSON for `pieces`. Its types may change from one run to the next."""
        runs = []
        for schema, batches in groupby(source.batches(columns), lambda batch: batch.schema):
            places = [self._write(block) for block in self._blocks(batches)]
            runs.append({"schema": base64.b64encode(schema.serialize()).decode(), "places": places})
        return {"spool": self._name, "runs": runs}

    def keep(self, batch: pa.RecordBatch) -> RowGroup:
        """Copy one batch, and return the piece that reads it back."""
        rows, start, size = self._write(batch)
        return RowGroup(rows, partial(self._read, self._name, batch.schema, start, size))

    def _blocks(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        waiting = None
        for batch in batches:
            if waiting:
                wanted = BLOCK_ROWS - len(waiting)
                waiting, batch = pa.concat_batches([waiting, batch.slice(0, wanted)]), batch[wanted:]
                if len(waiting) < BLOCK_ROWS:
                    continue
                yield waiting
            whole = len(batch) - len(batch) % BLOCK_ROWS
            yield from (batch.slice(start, BLOCK_ROWS) for start in range(0, whole, BLOCK_ROWS))
            waiting = batch[whole:]
            self._report(self._rows)
        if waiting:
            yield waiting

    def _write(self, batch: pa.RecordBatch) -> tuple[int, int, int]:
        data = memoryview(batch.serialize())
        place = (batch.num_rows, self._size, len(data))
        self._rows, self._size = self._rows + batch.num_rows, self._size + len(data)
        with self._failures():
            if self._writer is None and self.shared:
                self._writer = self._writing.enter_context(files.create(self._folder / self._name))
            elif self._writer is None:
                folder = self._folder if isinstance(self._folder, Path) else None
                self._writer = self._reader = self._reading.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            self._writer.write(data)
        return place

    def seal(self) -> None:
        with self._failures(), self._writing:
            if self._writer:
                self._writer.flush()

    def pieces(self, copy: dict[str, Any]) -> list[RowGroup]:
        pieces = []
        for run in copy["runs"]:
            read = partial(self._read, copy["spool"], pa.ipc.read_schema(pa.py_buffer(base64.b64decode(run["schema"]))))
            pieces += [RowGroup(rows, partial(read, start, size)) for rows, start, size in run["places"]]
        return pieces

    def _read(
        self, name: str, schema: pa.Schema, start: int, size: int, columns: Sequence[str]
    ) -> list[pa.RecordBatch]:
        with self._turn:  # Validation reads while another thread reads ahead.
            if self._reader is None:
                self._reader = self._reading.enter_context(files.open_input(self._folder / name))
            self._reader.seek(start)
            data = self._reader.read(size)
        return [pa.ipc.read_record_batch(pa.py_buffer(data), schema).select(columns)]

    def close(self) -> None:
        """By the writer, which also clears away a copy that a killed run left."""
        with suppress(OSError), self._reading:  # What couldn't be written has been reported.
            self._writing.close()
        (self._folder / self._name).unlink(missing_ok=True)
