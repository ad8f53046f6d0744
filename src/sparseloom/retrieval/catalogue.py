"""The items that a model can recommend. Tables know only ids, so this is what turns those back into items."""

from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.cells.ids import Bags
from sparseloom.data.formats.chunks import CHUNK_ROWS
from sparseloom.retrieval.item_sets import ItemSets, places_in

_FIRST_COLUMN = 2
"""Where the log's own columns begin, after the ids and the counts."""


class _UnpackedTable:
    """A catalogue in memory. As an object of its own, it is no part of the comparison of two catalogues' fields."""

    def __init__(self, stream: bytes) -> None:
        batch = pa.ipc.open_stream(stream).read_next_batch()
        batch.validate(full=True)
        self.ids = np.asarray(batch.column(0))
        self.counts = np.asarray(batch.column(1))
        self.cells = batch.select(range(_FIRST_COLUMN, batch.num_columns))


class Catalogue(BaseModel):
    """Every item of the log and of the files that are joined on the item, in the order of their ids.

    An item's *index* is its place here. The log `item,brand` with the rows `9,acme`, `007,bolt` and `9,acme`, and a
    joined file that also has the item 12, give:

        id        count  item  brand
        9         2      9     acme
        12        0      12
        0x97c...  1      007   bolt

    Joined columns aren't repeated here, as the schema has them.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    size: int
    """The number of items."""
    table: bytes
    """An Arrow stream with one batch, as above."""

    @classmethod
    def of(cls, ids: Ids, counts: Array, cells: pa.RecordBatch) -> Self:
        """Pack the items with these distinct, ascending ids. The first column of `cells` has them as written."""
        columns = [pa.array(ids), pa.array(counts, pa.float64()), *cells.columns]
        batch = pa.record_batch(columns, names=["id", "count", *cells.schema.names])
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_batch(batch)
        return cls(size=len(ids), table=stream.getvalue().to_pybytes())

    @cached_property
    def _unpacked(self) -> _UnpackedTable:
        return _UnpackedTable(self.table)

    @property
    def ids(self) -> Ids:
        return self._unpacked.ids

    @property
    def counts(self) -> Array:
        """Each item's number of events. In a daily run they decay, as the tables' counts do."""
        return self._unpacked.counts

    @property
    def cells(self) -> pa.RecordBatch:
        """The item's column, and then the newest values of the log's other columns that describe it."""
        return self._unpacked.cells

    @property
    def items(self) -> pa.Array:
        """The items as they were first written."""
        return self.cells.column(0)

    def indices_of(self, ids: Ids) -> Ints:
        """Return each id's index, or `NO_ITEM`."""
        return places_in(self.ids, ids)

    def sets_of(self, bags: Bags) -> ItemSets:
        """Return the items of each bag that are in the catalogue."""
        return ItemSets.of(bags.lengths, self.indices_of(bags.ids))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the `cells`, some thousands of items at a time."""
        for start in range(0, self.size, CHUNK_ROWS):
            yield self.cells.slice(start, CHUNK_ROWS)

    def only(self, is_kept: Array) -> "Catalogue":
        """Return the catalogue of the marked items."""
        if is_kept.all():
            return self
        return Catalogue.of(self.ids[is_kept], self.counts[is_kept], self.cells.filter(is_kept))

    def decayed(self, factor: float) -> "Catalogue":
        """Return it with smaller counts. None reaches 0, which is for the items that have never had an event."""
        counts = np.where(self.counts > 0, np.maximum(self.counts * factor, np.finfo(np.float64).tiny), 0)
        return Catalogue.of(self.ids, counts, self.cells)
