"""From a source to an `IndexedDataset`. Threads or workers each take a piece of a file, and count or copy its rows.

Row groups are read where they lie, unless training would decode them over and over. Plain text is cut at line ends, in
the hope that none lies within a quoted cell. A file for which that fails is read again in one piece.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints, ceil_div
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.base import Reader, Skipped
from sparseloom.data.formats.blocks import BlockReader, Stretch
from sparseloom.data.formats.chunks import CHUNK_ROWS
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.parts import Part, RowGroupPart, WholePart
from sparseloom.data.sampler import BLOCK_ROWS, WINDOW_IDS
from sparseloom.data.source import Source
from sparseloom.data.spill import Spill
from sparseloom.errors import InputError
from sparseloom.kernels import parallel

MOST_REREADS = 4
"""A file is copied if an epoch would decode its row groups more often than this, on all workers together."""
_MOST_REREADS_OF_A_COPY = 8
"""Up to this, reading all of a copy for each window costs less than handling it in small blocks."""
FEWEST_PIECE_BYTES = 8 << 20
_MOST_PIECE_BYTES = 128 << 20
_PIECES_PER_THREAD = 4
_THREADS_PER_WORKER = 4
"""A guess, which only affects the size of the pieces."""
_FEWEST_PART_ROWS = CHUNK_ROWS
_FEWEST_COPIED_ROWS = 4 * CHUNK_ROWS
_BYTES_PER_ID = 8


class _Piece(NamedTuple):
    """What one task counts or copies: some row groups, a stretch of text, or else a whole file."""

    file: int
    """Its place among the source's readers."""
    groups: range | None = None
    stretch: Stretch | None = None
    first_row: int = 0
    """A guess at the number of its first example."""


class _Indexed(NamedTuple):
    """What a task has made of a piece."""

    rows: int
    copies: Sequence[Part]
    skipped: Skipped


class _Job(NamedTuple):
    readers: list[Reader]
    columns: list[str]
    spill: Spill | None
    cuts_into_blocks: bool


class _Rereads(NamedTuple):
    """How often an epoch comes back to the same part of the data, as each window takes a little from all over."""

    of_any_file: int
    by_file: list[int]
    """More where a single row group has lists for several windows."""


def index(
    source: Source, columns: Sequence[str], spill: Spill | None = None, window_rows: int | None = None
) -> IndexedDataset:
    """Index all of a source: in place where that is cheap, and otherwise through a copy.

    Args:
        source: The data. Its `starts` are filled in.
        columns: Those that will be read.
        spill: Takes the copies. Without one nothing is copied, and the dataset is only quick to read in its spans.
        window_rows: The examples in a window of the shuffle, or None if they won't be shuffled.
    """
    readers = source.readers
    is_in_place = [reader.row_group_sizes is not None for reader in readers]
    cuts_into_blocks = False
    if spill is not None and (spill.shared or not isinstance(readers[0], FrameReader)):
        rereads = _count_rereads(source, columns, window_rows)
        is_in_place = list(map(_is_cheap_in_place, readers, rereads.by_file))
        if spill.takes_all:
            is_in_place = [False] * len(readers)
        cuts_into_blocks = spill.shared or (window_rows is not None and not _is_few_windows(source, rereads))
    job = _Job(readers, list(columns), spill, cuts_into_blocks)
    pieces = _plan_pieces(readers, is_in_place)
    indexed = _index_pieces(job, pieces)

    torn_files = sorted({piece.file for piece, result in indexed if result is None})
    indexed = [(piece, result) for piece, result in indexed if piece.file not in torn_files]
    indexed += _index_pieces(job, [_Piece(file) for file in torn_files])

    parts_of = {file: _parts_in_place(readers[file]) for file in range(len(readers)) if is_in_place[file]}
    for file, of_file in groupby(indexed, lambda pair: pair[0].file):
        results = [(piece, result) for piece, result in of_file if result is not None]
        readers[file].skipped.note_pass([result.skipped for _, result in results])
        if spill is None:
            parts_of[file] = [WholePart(_reader_of(readers, piece), result.rows) for piece, result in results]
        else:
            parts_of[file] = [copy for _, result in results for copy in result.copies]

    parts = [parts_of.get(file, []) for file in range(len(readers))]
    source.starts = np.cumsum([0, *(sum(part.rows for part in of_file) for of_file in parts[:-1])]).tolist()
    return IndexedDataset(source, [part for of_file in parts for part in of_file if part.rows])


def _count_rereads(source: Source, columns: Sequence[str], window_rows: int | None) -> _Rereads:
    long_cells = [(0, 0)] * len(source.readers)
    if any(reader.row_group_sizes is not None for reader in source.readers):
        long_cells = spread.map(_measure_long_cells, list(columns), source.readers)
    num_windows = 1
    if window_rows:
        windows_by_rows = ceil_div(source.estimated_rows or 0, window_rows)
        num_windows = max(windows_by_rows, _windows_to_hold(sum(total for total, _ in long_cells)))
    num_workers = max(spread.num_workers(), 1)
    by_file = [num_workers * max(num_windows, _windows_to_hold(most_in_a_group)) for _, most_in_a_group in long_cells]
    return _Rereads(num_workers * num_windows, by_file)


def _is_cheap_in_place(reader: Reader, rereads: int) -> bool:
    """A row group can only be decoded from its start, but a small one isn't needed by every window."""
    sizes = reader.row_group_sizes
    return sizes is not None and min(rereads, sizes.max(initial=0) // BLOCK_ROWS) <= MOST_REREADS


def _is_few_windows(source: Source, rereads: _Rereads) -> bool:
    """Return whether the data is known to be so. Text may hold long lists, which only its size shows."""
    text_bytes = [_plain_text_bytes(reader) for reader in source.readers if reader.row_group_sizes is None]
    return all(text_bytes) and max(rereads.of_any_file, _windows_to_hold(sum(text_bytes))) <= _MOST_REREADS_OF_A_COPY


def _plain_text_bytes(reader: Reader) -> int:
    return reader.plain_text_bytes if isinstance(reader, BlockReader) else 0


@spread.task
def _measure_long_cells(columns: list[str], reader: Reader) -> tuple[int, int]:
    """Return the bytes of long cells in a whole file, and in the row group that has the most."""
    by_group = reader.long_cell_bytes(columns)
    return sum(by_group), max(by_group, default=0)


def _windows_to_hold(list_bytes: int) -> int:
    return ceil_div(list_bytes, _BYTES_PER_ID * WINDOW_IDS)


def _parts_in_place(reader: Reader) -> list[Part]:
    sizes = reader.row_group_sizes
    assert sizes is not None
    return [RowGroupPart(reader, groups, rows) for groups, rows in _in_runs(sizes, _FEWEST_PART_ROWS)]


def _in_runs(group_sizes: Ints, fewest_rows: int) -> Iterator[tuple[range, int]]:
    """Yield runs of row groups with their number of examples, which is at least `fewest_rows` but for the last."""
    first = 0
    rows = 0
    for group, size in enumerate(group_sizes.tolist()):
        rows += size
        if rows >= fewest_rows or group + 1 == len(group_sizes):
            yield range(first, group + 1), rows
            first = group + 1
            rows = 0


def _plan_pieces(readers: list[Reader], is_in_place: Sequence[bool]) -> list[_Piece]:
    """Cut the files that aren't read in place into pieces, in order."""
    stretches = _cut_text(readers)
    pieces = []
    first_row = 0
    for file, reader in enumerate(readers):
        sizes = reader.row_group_sizes
        if sizes is not None:
            for groups, rows in _in_runs(sizes, _FEWEST_COPIED_ROWS):
                if not is_in_place[file]:
                    pieces.append(_Piece(file, groups=groups, first_row=first_row))
                first_row += rows
        elif file in stretches:
            for stretch, rows in stretches[file]:
                pieces.append(_Piece(file, stretch=stretch, first_row=first_row))
                first_row += rows
        else:
            pieces.append(_Piece(file, first_row=first_row))
    return pieces


def _cut_text(readers: list[Reader]) -> dict[int, list[tuple[Stretch, int]]]:
    """Return the stretches of each large file of plain text, each with a guess at its number of examples."""
    num_threads = _THREADS_PER_WORKER * spread.num_workers() or parallel.count()
    if num_threads == 1:
        return {}
    sizes = list(map(_plain_text_bytes, readers))
    piece_bytes = min(max(sum(sizes) // (_PIECES_PER_THREAD * num_threads), FEWEST_PIECE_BYTES), _MOST_PIECE_BYTES)

    extents = []
    for file, size in enumerate(sizes):
        count = ceil_div(size, piece_bytes)
        if count > 1:
            extents += [(file, range(size * n // count, size * (n + 1) // count)) for n in range(count)]

    stretches: dict[int, list[tuple[Stretch, int]]] = {}
    lines_before = 0
    for (file, _), (extent, num_lines) in zip(extents, spread.map(_find_lines, readers, extents), strict=True):
        reader = readers[file]
        assert isinstance(reader, BlockReader)
        if file not in stretches:
            stretches[file] = []
            lines_before = 0
        num_examples = num_lines - max(reader.header_lines - lines_before, 0)
        stretches[file].append((Stretch(extent, lines_before), num_examples))
        lines_before += num_lines
    return stretches


@spread.task
def _find_lines(readers: list[Reader], item: tuple[int, range]) -> tuple[range, int]:
    file, extent = item
    reader = readers[file]
    assert isinstance(reader, BlockReader)
    return reader.lines_begun_in(extent)


def _index_pieces(job: _Job, pieces: list[_Piece]) -> list[tuple[_Piece, _Indexed | None]]:
    def report(result: _Indexed | None) -> None:
        if result and job.spill and job.spill.shared:
            job.spill.count_copied(result.rows)

    return list(zip(pieces, spread.map(_index_piece, job, pieces, report), strict=True))


@spread.task
def _index_piece(job: _Job, piece: _Piece) -> _Indexed | None:
    """Copy or count a piece. Return None if it is a stretch with a fault, which may be due to where it was cut."""
    reader = _reader_of(job.readers, piece)
    columns = job.columns if job.spill else []
    batches: Iterator[pa.RecordBatch]
    batches = reader.batches(columns) if piece.groups is None else reader.read_row_groups(piece.groups, columns)
    try:
        if job.spill is None:
            return _Indexed(sum(batch.num_rows for batch in batches), [], reader.skipped)
        copies = job.spill.add(batches, piece.first_row if job.cuts_into_blocks else None)
    except InputError:
        if piece.stretch is None:
            raise
        return None
    return _Indexed(sum(copy.rows for copy in copies), copies, reader.skipped)


def _reader_of(readers: list[Reader], piece: _Piece) -> Reader:
    reader = readers[piece.file]
    if piece.stretch is None:
        return reader
    assert isinstance(reader, BlockReader)
    return reader.only(piece.stretch)
