"""A user's data, of any number of files, as one run of numbered rows."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.data import discovery
from sparseloom.data.bad_rows import BadRows, Locate
from sparseloom.data.cells.numbers import is_text
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.base import Reader, Skipped, shared_legacy_encoding
from sparseloom.data.formats.chunks import Chunk, regroup
from sparseloom.data.formats.dataframe import FrameReader, is_frame
from sparseloom.data.formats.detect import open_file
from sparseloom.data.formats.jsonl import JsonlReader
from sparseloom.data.formats.options import Options
from sparseloom.errors import InputError, choices

_MAX_BLANKS_BY_CHANCE = 20
"""A file that would have this many values in a column, going by the other files, doesn't lack them all by chance."""


def _open_files(data: Any, options: Options) -> list[Reader]:
    inputs = []
    for found in discovery.find(data, options.file_order):
        opened = open_file(found.path, options)
        if found.delta is not None:
            opened = found.delta.apply(opened)
        opened.partitions = found.partitions
        inputs.append(opened)
    return inputs


def _is_filled(cells: pa.Array) -> pa.Array:
    if is_list(cells.type):
        return pc.greater(pc.list_value_length(cells).fill_null(0), 0)
    if is_text(cells.type):
        return pc.greater(pc.binary_length(cells).fill_null(0), 0)
    return cells.is_valid()


def _advice(lacking: Reader, column: str) -> str:
    if lacking.is_nameless:
        return "It has no header: name its columns with --columns."
    if lacking.keyed and not lacking.sparse:
        return f"{choices(column, lacking.columns)} If it is blank in every row, give it a null or empty value in one."
    return choices(column, lacking.columns)


class Source:
    def __init__(self, data: Any, options: Options = Options()) -> None:  # noqa: B008
        """`data` is a frame, or paths of files, folders or globs."""
        inputs: list[Reader] = [FrameReader(data)] if is_frame(data) else _open_files(data, options)
        self.name = inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
        self.readers, self._opened, self._options = [each for each in inputs if each.stored_columns], inputs, options
        self.legacy_encoding = shared_legacy_encoding(self.readers)
        self.starts = [0]
        """The number of each input's first row, as far as reading has got."""
        self.joined: list[Source] = []
        self.check_chunk: Callable[[Chunk, Locate], object] | None = None
        """If bad rows are skipped, `chunks` leaves out those that this refuses."""
        self.on_chunk: Callable[[Chunk], None] | None = None
        """Is shown every chunk that `sift` lets through."""
        self._refused = Skipped()
        self._warnings: list[str] = []
        self._reported: set[str] = set()
        if not self.readers:
            raise self.no_rows_error()

    @property
    def columns(self) -> list[str]:
        """The first file's. If records name their own columns, all that any file has."""
        lists = [each.columns for each in self.readers if each.keyed] if self.readers[0].keyed else []
        names = (max(lists, key=len) if lists else self.readers[0].columns).copy()
        for columns in lists:
            seen = {name.casefold() for name in names}
            names += [name for name in columns if name.casefold() not in seen]
        spellings = {name.casefold(): name for name in self._options.known if name not in names}
        clashing = {name.casefold() for name in names if name in self._options.known}
        return list(
            dict.fromkeys(
                name if name.casefold() in clashing else spellings.get(name.casefold(), name) for name in names
            )
        )

    @property
    def estimated_rows(self) -> int | None:
        estimates = [each.estimated_rows for each in self.readers]
        return None if None in estimates else sum(filter(None, estimates))

    def discover(self) -> None:
        for each in self.readers:
            each.discover()

    def no_rows_error(self) -> InputError:
        return InputError(f"There are no rows in {self.name}. {self._skips()}".strip())

    def has(self, column: str) -> bool:
        return any(each.has(column) for each in self.readers)

    def require(self, columns: Sequence[str], why: str, *, blank_will_do: bool = False) -> None:
        """Refuse data that lacks one of these columns.

        Args:
            columns: Those that every file must have. Records that name their own columns may leave one out of a whole
                file if another file has it. JSON has null for a blank, so there chance must explain the absence.
            why: Ends the message, as in 'a.csv has no column "user", which the model was trained on'.
            blank_will_do: Whether a sparse format needs only one of the columns.
        """
        for reader in self.readers:
            if not all(map(reader.has, columns)):
                reader.discover()
        present = set(filter(self.has, columns))
        filled_share = cache(self._filled_share)

        def may_lack(reader: Reader, column: str) -> bool:
            if column not in present:
                return reader.sparse and blank_will_do and bool(present)
            if isinstance(reader, JsonlReader):
                return (reader.estimated_rows or 0) * filled_share(column) < _MAX_BLANKS_BY_CHANCE
            return True

        for reader in self.readers:
            for column in columns:
                if not reader.has(column) and not (reader.keyed and may_lack(reader, column)):
                    raise InputError(f'{reader.name} has no column "{column}", {why}. {_advice(reader, column)}')

        absent = ", ".join(f'"{column}"' for column in columns if column not in present)
        if absent:
            self.warn(f"No row of {self.name} has {absent}, {why}. That is read as blank.")

    def _filled_share(self, column: str) -> float:
        """Estimate the share of examples with a value in a column, from the start of the first file that has it."""
        reader = next(reader for reader in self.readers if reader.has(column))
        for batch in reader.batches([column]):
            if batch.num_rows:
                return float(np.mean(_is_filled(batch[0])))
        return 0.0

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Every row that isn't skipped, in order."""
        return self.sift(self.unsifted(columns))

    def unsifted(self, columns: Sequence[str]) -> Iterator[Chunk]:
        return regroup(self._chunks(columns))

    def _chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        end = 0
        for number, each in enumerate(self.readers):
            self.starts[number : number + 1] = [end]
            for batch in each.batches(columns):
                if batch.num_rows:
                    yield Chunk(batch, np.arange(end, end + batch.num_rows))
                    end += batch.num_rows

    def sift(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """One pass over this source's rows, without those that are to be skipped. The others keep their numbers."""
        count = 0
        for chunk in chunks:
            while self.check_chunk and self._options.skip_bad_rows and len(chunk.rows):
                try:
                    self.check_chunk(chunk, lambda row: "")  # Finding a line is slow.
                    break
                except BadRows as error:
                    if error.wrong is None:
                        self.check_chunk(chunk, self.locate)
                        raise
                    count += int(error.wrong.sum())
                    self._refused.note(count, partial(self._place, int(chunk.rows[error.wrong.argmax()]), error.cause))
                    chunk = Chunk(chunk.batch.filter(~error.wrong), chunk.rows[~error.wrong])
            if len(chunk.rows):
                if self.on_chunk:
                    self.on_chunk(chunk)
                yield chunk

    def _place(self, row: int, cause: str) -> str:
        return self.locate(row) + cause

    def locate(self, row: int) -> str:
        number = bisect_right(self.starts, row) - 1
        return self.readers[number].locate(row - self.starts[number])

    def identity(self) -> list[dict[str, str]]:
        own = [{"name": each.name, "digest": each.digest()} for each in self.readers]
        return [*own, *(each for side in self.joined for each in side.identity())]

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def report(self) -> None:
        """Log what reading has passed over or doubted since the last call. Even a quiet run says this much."""
        for text in filter(None, (*self._warnings, self._skips())):
            if text not in self._reported:
                self._reported.add(text)
                notices.warn(text)
        for side in self.joined:
            side.report()

    def _skips(self) -> str:
        tallies = [each for each in (*(opened.skipped for opened in self._opened), self._refused) if each.count]
        count = sum(each.count for each in tallies)
        return f"Skipped {count:,} bad row(s) of {self.name}, such as {tallies[0].first}" if count else ""
