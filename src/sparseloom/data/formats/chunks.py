"""The chunks in which examples travel from a reader to the schema that encodes them, and the limits on their size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Ints

CHUNK_ROWS = 1 << 15
CHUNK_BYTES = 16 << 20
SHORT_CELL_BYTES = 64
"""`CHUNK_ROWS` bounds a chunk's short cells. What lists and long text take beyond this counts against `CHUNK_BYTES`."""


class Chunk(NamedTuple):
    """Some examples as they were read, with the numbers by which a message can find each one's line.

    If the second of a source's first three examples is skipped, the batch has two and `rows` is [0, 2].
    """

    batch: pa.RecordBatch
    rows: Ints  # [examples]


def regroup(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Join small chunks, since each costs some Python for every column."""
    waiting: list[Chunk] = []
    num_examples = 0
    num_bytes = 0
    for chunk in chunks:
        is_full = num_examples >= CHUNK_ROWS // 4 or num_bytes >= CHUNK_BYTES
        if waiting and (is_full or chunk.batch.schema != waiting[0].batch.schema):
            yield _concatenate(waiting)
            waiting = []
            num_examples = 0
            num_bytes = 0
        waiting.append(chunk)
        num_examples += len(chunk.rows)
        num_bytes += chunk.batch.get_total_buffer_size()
    if waiting:
        yield _concatenate(waiting)


def _concatenate(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(
        batch=pa.concat_batches([chunk.batch for chunk in chunks]),
        rows=np.concatenate([chunk.rows for chunk in chunks]),
    )


def in_parts(chunks: Iterable[Chunk], most_rows: int) -> Iterator[Chunk]:
    """Yield the same examples in chunks of at most `most_rows`."""
    for batch, rows in chunks:
        for start in range(0, len(rows), most_rows):
            yield Chunk(batch.slice(start, most_rows), rows[start : start + most_rows])


def in_multiples(chunks: Iterable[Chunk], multiple: int) -> Iterator[list[Chunk]]:
    """Yield the examples as soon as they come, in lists that hold a multiple of so many. The last has the rest."""
    waiting: list[Chunk] = []
    for batch, rows in chunks:
        num_waiting = sum(len(chunk.rows) for chunk in waiting)
        num_ready = max(len(rows) - (num_waiting + len(rows)) % multiple, 0)
        if num_ready:
            yield [*waiting, Chunk(batch[:num_ready], rows[:num_ready])]
            waiting = []
        if num_ready < len(rows):
            waiting.append(Chunk(batch[num_ready:], rows[num_ready:]))
    if waiting:
        yield waiting


def split_long(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield a batch in parts whose lists and long text take at most about `CHUNK_BYTES`."""
    if len(batch) == 1 or batch.nbytes <= CHUNK_BYTES or _long_cell_bytes(batch) <= CHUNK_BYTES:
        yield batch
        return
    middle = len(batch) // 2
    yield from split_long(batch[:middle])
    yield from split_long(batch[middle:])


def _long_cell_bytes(batch: pa.RecordBatch) -> int:
    allowance = SHORT_CELL_BYTES * len(batch)
    return sum(max(int(column.nbytes) - allowance, 0) for column in batch.columns)
