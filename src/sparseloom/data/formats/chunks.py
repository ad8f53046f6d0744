"""The chunks in which examples travel."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints

CHUNK_ROWS = 1 << 15
CHUNK_BYTES = 16 << 20
SHORT_CELL_BYTES = 64
"""A chunk's rows bound its short cells. What lists and long text take beyond this counts against `CHUNK_BYTES`."""


class Chunk(NamedTuple):
    batch: pa.RecordBatch
    rows: Ints
    """Each row's number in its source."""


def regroup(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Join small chunks, since each costs some Python for every column."""
    waiting: list[Chunk] = []
    rows = size = 0
    for chunk in chunks:
        if waiting and (
            rows >= CHUNK_ROWS // 4 or size >= CHUNK_BYTES or chunk.batch.schema != waiting[0].batch.schema
        ):
            yield _join(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(chunk)
        rows, size = rows + len(chunk.rows), size + chunk.batch.get_total_buffer_size()
    if waiting:
        yield _join(waiting)


def _join(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(pa.concat_batches([chunk.batch for chunk in chunks]), np.concatenate([chunk.rows for chunk in chunks]))


def in_parts(chunks: Iterable[Chunk], most_rows: int) -> Iterator[Chunk]:
    """Yield the same rows in chunks of at most this many."""
    for batch, rows in chunks:
        for start in range(0, len(rows), most_rows):
            yield Chunk(batch.slice(start, most_rows), rows[start : start + most_rows])


def split_long(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield a batch in parts whose lists and long text take at most about `CHUNK_BYTES`."""
    short = SHORT_CELL_BYTES * len(batch)
    fits = batch.nbytes <= CHUNK_BYTES or sum(max(each.nbytes - short, 0) for each in batch.columns) <= CHUNK_BYTES
    if fits or len(batch) == 1:
        yield batch
        return
    middle = len(batch) // 2
    yield from split_long(batch[:middle])
    yield from split_long(batch[middle:])
