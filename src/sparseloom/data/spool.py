"""A temporary Arrow copy of input that can't be read by row number."""

import base64
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any

import pyarrow as pa

from sparseloom.checkpoint import files
from sparseloom.data.base import Input, Piece
from sparseloom.data.order import BLOCK_ROWS
from sparseloom.errors import writing


class Spool:
    """Serialised batches, one after another in one file.

    Unless other processes must read it, the file has no name, so the system reclaims it however the process ends.
    """

    def __init__(self, folder: files.Location, report: Callable[[int], None], *, shared: bool = False) -> None:
        """`report` is told the number of rows so far."""
        folder = files.local_path(folder)
        self._folder, self._report = folder, report
        self.path = folder.absolute() / ".spool" if shared else None
        self._file: IO[bytes] | None = None
        self._rows = self._size = 0

    def add(self, source: Input, columns: Sequence[str]) -> dict[str, Any]:
        """Copy an input. Returns where it is, as JSON for `pieces`."""
        places, waiting = [], None
        for batch in source.batches(columns):
            waiting = batch if waiting is None else pa.concat_batches([waiting, batch])
            whole = waiting.num_rows - waiting.num_rows % BLOCK_ROWS
            places += [self._write(waiting.slice(start, BLOCK_ROWS)) for start in range(0, whole, BLOCK_ROWS)]
            waiting = waiting.slice(whole)
            self._report(self._rows)
        if waiting is not None and waiting.num_rows:
            places.append(self._write(waiting))
        schema = pa.schema([]) if waiting is None else waiting.schema
        return {"schema": base64.b64encode(schema.serialize()).decode(), "places": places}

    def _write(self, batch: pa.RecordBatch) -> tuple[int, int, int]:
        data = memoryview(batch.serialize())
        place = (batch.num_rows, self._size, len(data))
        self._rows, self._size = self._rows + batch.num_rows, self._size + len(data)
        with writing(f"a temporary copy of the data to {self._folder}"):
            if self._file is None and self.path:
                self._file = self.path.open("w+b", buffering=0)
            elif self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            while len(data):
                data = data[self._file.write(data) :]
        return place

    def pieces(self, copy: dict[str, Any]) -> list[Piece]:
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(copy["schema"])))
        return [Piece(rows, partial(self._read, start, size, schema)) for rows, start, size in copy["places"]]

    def _read(self, start: int, size: int, schema: pa.Schema, columns: Sequence[str]) -> list[pa.RecordBatch]:
        if self._file is None:  # Another process wrote it.
            assert self.path is not None
            self._file = self.path.open("rb", buffering=0)
        self._file.seek(start)
        return [pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), schema).select(columns)]

    def close(self) -> None:
        """By the writer, which also clears away a copy that a killed run left."""
        if self._file:
            self._file.close()
        (self._folder / ".spool").unlink(missing_ok=True)
