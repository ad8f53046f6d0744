"""A user's data, of any number of files, as one run of numbered rows."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.arrays import Array, Ints, ceil_div
from sparseloom.data import discovery, spread
from sparseloom.data.bad_rows import BadRows, Locate
from sparseloom.data.cells.arrow_text import is_text, list_lengths
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.base import Reader, Skipped, shared_legacy_encoding
from sparseloom.data.formats.chunks import Chunk, regroup
from sparseloom.data.formats.dataframe import FrameReader, is_frame
from sparseloom.data.formats.delta import DeltaFile
from sparseloom.data.formats.detect import open_file, reader_of
from sparseloom.data.formats.jsonl import JsonlReader
from sparseloom.data.formats.options import Options
from sparseloom.data.formats.pipe_reader import PipeReader
from sparseloom.data.packing import Portable
from sparseloom.data.pipes import Pipe, pipes_in
from sparseloom.errors import InputError, choices
from sparseloom.fs import files
from sparseloom.kernels import parallel

Item = TypeVar("Item")

_MAX_BLANKS_BY_CHANCE = 20
"""A file that would have this many values in a column, going by the other files, doesn't lack them all by chance."""
_MOST_FILES_PER_TASK = 32


class Encoder(Protocol):
    """A schema, as far as a source needs it: to tell which rows are bad."""

    def encode(self, chunk: Chunk, locate: Locate) -> object: ...


class Refusal(NamedTuple):
    """Some rows that are skipped for one fault."""

    rows: Ints
    cause: str
    """What follows the first one's place in a message."""


class Source(Portable):
    """The files or the frame that a user gave, read in order. Its rows are numbered from 0 across all files.

    For example, `Source("logs/*.csv").chunks(["user", "click"])` yields those two columns of every file.

    Args:
        data: A frame, or paths of files, folders or globs.
        options: How to open the files. Threads or workers open them, so the caller itself only lists them.
    """

    local = ("on_chunk",)
    on_chunk: Callable[[Chunk], None] | None = None
    """Is shown every chunk that `drop_bad_rows` lets through."""

    def __init__(self, data: Any, options: Options = Options()) -> None:  # noqa: B008
        self._options = options
        self._all_readers: list[Reader] = _open(data, options)
        self.has_pipes = bool(pipes_in(data))
        self.name = self._all_readers[0].name
        if len(self._all_readers) > 1:
            self.name += f" and {len(self._all_readers) - 1} more"

        self.readers = [reader for reader in self._all_readers if reader.stored_columns]
        """One for each file that isn't empty."""
        self.legacy_encoding = shared_legacy_encoding(self.readers)
        self.starts = [0]
        """The number of each reader's first row, as far as reading has got."""
        self.joined: list[Source] = []
        """The sources of the files that are joined to this one."""
        self.encoder: Encoder | None = None
        """If bad rows are skipped, `chunks` leaves out those that this refuses."""

        self._refused = Skipped()
        self._warnings: list[str] = []
        self._reported: set[str] = set()
        if not self.readers:
            raise self.no_rows_error()

    @property
    def columns(self) -> list[str]:
        """The first file's columns, or if records name their own, all that any file has.

        One that the settings name in another case is spelled as they spell it.
        """
        names = self._names_in_files()
        known = self._options.known
        spelled_as_known = {name.casefold() for name in names if name in known}
        respellings = {name.casefold(): name for name in known if name.casefold() not in spelled_as_known}
        return list(dict.fromkeys(respellings.get(name.casefold(), name) for name in names))

    def _names_in_files(self) -> list[str]:
        if not self.readers[0].keyed:
            return self.readers[0].columns
        column_lists = [reader.columns for reader in self.readers if reader.keyed]
        names = max(column_lists, key=len).copy()
        for columns in column_lists:
            seen = {name.casefold() for name in names}
            names += [name for name in columns if name.casefold() not in seen]
        return names

    @property
    def estimated_rows(self) -> int | None:
        """About how many rows there are, or None if some file can't tell."""
        total = 0
        for reader in self.readers:
            if reader.estimated_rows is None:
                return None
            total += reader.estimated_rows
        return total

    def discover(self) -> None:
        """Read through the files whose records name their own columns, so that `columns` is complete."""
        self._discover(self.readers)

    def _discover(self, readers: Sequence[Reader]) -> None:
        undiscovered = [reader for reader in readers if not reader.is_discovered]
        _adopt(undiscovered, spread.map(_discovered, None, undiscovered))

    def has(self, column: str) -> bool:
        """Return whether any file is known to have the column."""
        return any(reader.has(column) for reader in self.readers)

    def require(self, columns: Sequence[str], why: str, *, blank_will_do: bool = False) -> None:
        """Refuse data that lacks one of these columns.

        Args:
            columns: Those that every file must have. Records that name their own columns may leave one out of a whole
                file if another file has it. JSON has null for a blank, so there chance must explain the absence.
            why: Ends the message, as in 'a.csv has no column "user", which the model was trained on'.
            blank_will_do: Whether a sparse format needs only one of the columns.
        """
        self._discover([reader for reader in self.readers if not all(map(reader.has, columns))])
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
            self._warnings.append(f"No row of {self.name} has {absent}, {why}. That is read as blank.")

    def _filled_share(self, column: str) -> float:
        """Estimate the share of examples with a value in a column, from the start of the first file that has it."""
        reader = next(reader for reader in self.readers if reader.has(column))
        return spread.run(_filled_share, reader, column)

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return every row that isn't skipped, in order."""
        return self.drop_bad_rows(self.all_chunks(columns))

    def chunks_as_they_come(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return the same rows as `chunks`, without waiting for more to join a small chunk."""
        return self.drop_bad_rows(self._numbered_batches(columns))

    def all_chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Return every row that the readers give, in order, even those that the `encoder` would refuse."""
        return regroup(self._numbered_batches(columns))

    def _numbered_batches(self, columns: Sequence[str]) -> Iterator[Chunk]:
        next_row = 0
        for index, reader in enumerate(self.readers):
            self.starts[index : index + 1] = [next_row]  # The first pass appends, and a later one replaces.
            for batch in reader.batches(columns):
                if batch.num_rows:
                    yield Chunk(batch, np.arange(next_row, next_row + batch.num_rows))
                    next_row += batch.num_rows

    def drop_bad_rows(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield one pass over this source's chunks without the rows to be skipped. The others keep their numbers."""
        num_dropped = 0
        for unchecked in chunks:
            chunk, refusals = self.check(unchecked)
            if refusals:
                num_dropped += sum(len(refusal.rows) for refusal in refusals)
                self._refused.note(num_dropped, partial(self._describe_first, refusals))
            if len(chunk.rows):
                if self.on_chunk:
                    self.on_chunk(chunk)
                yield chunk

    def check(self, chunk: Chunk) -> tuple[Chunk, list[Refusal]]:
        """Return a chunk without the rows to be skipped, and those rows. They aren't counted yet."""
        refusals = []
        while self.encoder and self._options.skip_bad_rows and len(chunk.rows):
            try:
                self.encoder.encode(chunk, lambda row: "")  # Finding a line is slow.
                break
            except BadRows as error:
                if error.wrong is None:  # It can't be skipped, so raise it again with its line.
                    self.encoder.encode(chunk, self.locate)
                    raise
                refusals.append(Refusal(chunk.rows[error.wrong], error.cause))
                chunk = error.without_them(chunk)
        return chunk, refusals

    def note_refusals(self, refusals: Sequence[Refusal]) -> None:
        """Count all that `check` has found in one pass."""
        if refusals:
            count = sum(len(refusal.rows) for refusal in refusals)
            self._refused.note(count, partial(self._describe_first, refusals))

    def _describe_first(self, refusals: Sequence[Refusal]) -> str:
        first = min(refusals, key=lambda refusal: refusal.rows[0])
        return spread.run(_locate, self, int(first.rows[0])) + first.cause

    def locate(self, row: int) -> str:
        """Return where a user would find a row that has been read, such as "b.csv line 12"."""
        index = bisect_right(self.starts, row) - 1
        return self.readers[index].locate(row - self.starts[index])

    def identity(self) -> list[dict[str, str]]:
        """Return the name and a digest of each file, and then of each joined one."""
        digested = [pair for share in spread.map(_digested, None, _in_shares(self.readers)) for pair in share]
        _adopt(self.readers, [reader for reader, _ in digested])
        identities = [{"name": reader.name, "digest": digest} for reader, digest in digested]
        for side in self.joined:
            identities += side.identity()
        return identities

    def no_rows_error(self) -> InputError:
        """Return the error for data without a usable row, which says how many were skipped."""
        return InputError(f"There are no rows in {self.name}. {self._describe_skips()}".strip())

    def report(self) -> None:
        """Warn of what reading has passed over or doubted since the last call. Even a quiet run says this much."""
        for text in (*self._warnings, self._describe_skips()):
            if text and text not in self._reported:
                self._reported.add(text)
                notices.warn(text)
        for side in self.joined:
            side.report()

    def _describe_skips(self) -> str:
        tallies = [*(reader.skipped for reader in self._all_readers), self._refused]
        tallies = [tally for tally in tallies if tally.count]
        if not tallies:
            return ""
        count = sum(tally.count for tally in tallies)
        return f"Skipped {count:,} bad row(s) of {self.name}, such as {tallies[0].first}"


def _open(data: Any, options: Options) -> list[Reader]:
    if isinstance(data, FrameReader):
        return [data]
    if is_frame(data):
        return [FrameReader(data)]
    if not pipes_in(data):
        return _open_paths(data, options)
    readers = []
    for item in data:
        readers += [reader_of(PipeReader(item, options), options)] if isinstance(item, Pipe) else _open([item], options)
    return readers


def _open_paths(data: Any, options: Options) -> list[Reader]:
    data_files = [(file, file.path.absolute()) for file in discovery.find(data, options.file_order)]
    readers = [reader for share in spread.map(_open_files, options, _in_shares(data_files)) for reader in share]
    _share_what_is_equal(readers)
    return readers


def _in_shares(files: Sequence[Item]) -> list[Sequence[Item]]:
    """Divide files among tasks. A task keeps several requests to a file server going at once."""
    size = min(ceil_div(len(files), spread.num_workers() or parallel.count()), _MOST_FILES_PER_TASK)
    return [files[start : start + size] for start in range(0, len(files), size)]


@spread.task
def _open_files(options: Options, data_files: Sequence[tuple[discovery.DataFile, files.Location]]) -> list[Reader]:
    """Open some files, each given with its absolute path, as a worker may have another working folder."""
    by_path = {path: file for file, path in data_files}

    def open_one(path: files.Location) -> Reader:
        file = by_path[path]
        reader = open_file(path, options, name=str(file.path))
        if file.delta is not None:
            reader = file.delta.apply(reader)
        reader.partitions = file.partitions
        return reader

    return files.map_paths(open_one, [path for _, path in data_files])


def _share_what_is_equal(readers: Sequence[Reader]) -> None:
    """Give files with the same columns the same lists and dicts of them, which are then held and packed only once."""
    for previous, reader in pairwise(readers):
        for name, value in vars(reader).items():
            earlier = vars(previous).get(name)
            if isinstance(value, list | set | dict | tuple) and _is_same(value, earlier):
                setattr(reader, name, earlier)


def _is_same(value: Any, other: Any) -> bool:
    if type(value) is not type(other) or isinstance(value, DeltaFile):
        return False
    return list(value.items()) == list(other.items()) if isinstance(value, dict) else bool(value == other)


@spread.task
def _discovered(_: None, reader: Reader) -> Reader:
    reader.discover()
    return reader


@spread.task
def _digested(_: None, readers: Sequence[Reader]) -> list[tuple[Reader, str]]:
    """Return each reader with its digest. It remembers that, to tell a file that was only touched from another."""
    return [(reader, reader.digest()) for reader in readers]


def _adopt(readers: Sequence[Reader], returned: Sequence[Reader]) -> None:
    """Give readers what their copies have learnt on workers."""
    for reader, copy in zip(readers, returned, strict=True):
        vars(reader).update(vars(copy))
    _share_what_is_equal(readers)


@spread.task
def _filled_share(reader: Reader, column: str) -> float:
    for batch in reader.batches([column]):
        if batch.num_rows:
            return float(np.mean(_is_filled(batch[0])))
    return 0.0


@spread.task
def _locate(source: Source, row: int) -> str:
    return source.locate(row)


def _is_filled(cells: pa.Array) -> Array:
    if is_list(cells.type):
        return list_lengths(cells) > 0
    if is_text(cells.type):
        return np.asarray(pc.binary_length(cells).fill_null(0)) > 0
    return np.asarray(cells.is_valid())


def _advice(reader: Reader, absent_column: str) -> str:
    if reader.is_nameless:
        return "It has no header: name its columns with --columns."
    advice = choices(absent_column, reader.columns)
    if reader.keyed and not reader.sparse:
        advice += " If it is blank in every row, give it a null or empty value in one."
    return advice
