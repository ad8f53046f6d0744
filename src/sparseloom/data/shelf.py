"""A source's rows by number, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from sparseloom.data.base import Chunk, Piece, regroup
from sparseloom.data.frame import FrameInput
from sparseloom.data.order import BLOCK_ROWS
from sparseloom.data.source import Source, open_file
from sparseloom.data.spool import Spool
from sparseloom.kernels.jit import Ints

MOST_REREADS = 4


class Shelf:
    def __init__(self, pieces: Sequence[Piece], recipe: Sequence[dict[str, Any]] = ()) -> None:
        self._pieces = pieces
        self.recipe = recipe
        """With a shared spool, how another process can `reopen` this, as JSON."""
        self._starts = np.cumsum([0, *(piece.rows for piece in pieces)])

    @classmethod
    def of(cls, source: Source, columns: Sequence[str], spool: Spool, window_rows: int | None) -> Self:
        """All of a source, in place where that is cheap and otherwise through the spool.

        A shuffle with windows of `window_rows` takes a few blocks from everywhere for each window. A Parquet row group
        can only be decoded from its start, so large groups in data of many windows would be decoded again and again.
        """
        windows = -(-(source.estimated_rows or 0) // window_rows) if window_rows else 1
        pieces: list[Piece] = []
        recipe, rows, source.starts = [], 0, []
        for each in source.inputs:
            source.starts.append(rows)
            own = each.pieces()
            if isinstance(each, FrameInput):
                in_place = spool.path is None
            else:
                rereads = min(windows, max((piece.rows for piece in own or ()), default=0) // BLOCK_ROWS)
                in_place = rereads <= MOST_REREADS
            if own is not None and in_place:
                recipe.append({"path": str(Path(each.name).absolute())})
            else:
                recipe.append(spool.add(each, columns))
                own = spool.pieces(recipe[-1])
            pieces += own
            rows += sum(piece.rows for piece in own)
        return cls(pieces, recipe)

    @classmethod
    def reopen(cls, recipe: Sequence[dict[str, Any]], spool: Spool) -> Self:
        inputs = (open_file(Path(each["path"])).pieces() if "path" in each else spool.pieces(each) for each in recipe)
        return cls([piece for pieces in inputs for piece in pieces or ()])

    @classmethod
    def head(cls, source: Source, columns: Sequence[str], rows: int) -> Self:
        """The first rows of a source, in memory."""
        pieces = []
        for batch, numbers in source.chunks(columns):
            kept = batch.slice(0, rows - numbers[0])
            pieces.append(Piece(kept.num_rows, partial(_select, kept)))
            if numbers[-1] + 1 >= rows:
                break
        return cls(pieces)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        """The rows with these numbers, which ascend."""
        return regroup(self._take(rows, columns))

    def _take(self, rows: Ints, columns: Sequence[str]) -> Iterator[Chunk]:
        cuts = np.searchsorted(rows, self._starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            wanted, start = rows[cuts[number] : cuts[number + 1]], self._starts[number]
            for batch in self._pieces[number].read(columns):
                here, wanted = np.split(wanted, [np.searchsorted(wanted, start + batch.num_rows)])
                if len(here):
                    yield Chunk(batch if len(here) == batch.num_rows else batch.take(here - start), here)
                if not len(wanted):
                    break
                start += batch.num_rows

    def scan(self, columns: Callable[[], Sequence[str]]) -> Iterator[Chunk]:
        """Every row in order, with the columns that are still wanted at each point."""

        def chunks() -> Iterator[Chunk]:
            for piece, start in zip(self._pieces, self._starts, strict=False):
                for batch in piece.read(columns()):
                    if batch.num_rows:
                        yield Chunk(batch, np.arange(start, start + batch.num_rows))
                        start += batch.num_rows

        return regroup(chunks())


def _select(batch: pa.RecordBatch, columns: Sequence[str]) -> list[pa.RecordBatch]:
    return [batch.select(columns)]
