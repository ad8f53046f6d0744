"""Side tables, whose columns are added to each example by a key. They are kept in the schema."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from sparseloom.arrays import Ids
from sparseloom.data.bad_rows import Locate, column_errors
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.join_overrides import Overlay
from sparseloom.data.source import Source
from sparseloom.kernels.table.bulk_io import mix_ids


class _UnpackedTable:
    """A join's table in memory. As an object of its own, it is no part of the comparison of two joins' fields."""

    def __init__(self, stream: bytes) -> None:
        self.batch = pa.ipc.open_stream(stream).read_next_batch()
        self.batch.validate(full=True)
        self.ids = np.asarray(self.batch.column(0))


class Join(BaseModel):
    """A joined file's columns, by the id of the data's column `key`.

    `--join movies.csv:movie` gives the key "movie", the columns ("year", "genres") and a table such as:

        movie  year  genres
        1      1995  Comedy
        7      1999  Drama|War
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    key: str
    columns: tuple[str, ...]
    table: bytes
    """An Arrow stream with one batch: the keys' ids in ascending order, and then the columns."""
    rules: CellRules = DEFAULT_RULES
    """How a key becomes an id, in the file and in the data."""
    forgotten: tuple[int, ...] = ()
    """The `key_hashes` of lines that `forget` has erased, for as long as the user's own file still has those."""
    sent: tuple[Overlay, ...] = Field(default=(), exclude=True)
    """The columns that the data in hand may have itself."""

    @cached_property
    def _unpacked(self) -> _UnpackedTable:
        return _UnpackedTable(self.table)

    @property
    def batch(self) -> pa.RecordBatch:
        """The `table`, unpacked."""
        return self._unpacked.batch

    def key_hashes(self) -> Ids:
        """Return a hash of each line's key, from which that can't be worked out but by trying ids."""
        hashes = self._unpacked.ids.copy()
        mix_ids(hashes, hashes)
        hashes ^= self._unpacked.ids  # The mix alone could be undone.
        return hashes

    def match_keys(self, keys: pa.Array) -> pa.Array:
        """Return each key's index in the table, or null if it is blank or not there."""
        bags = to_id(keys, self.rules)
        table_ids = self._unpacked.ids
        if not len(table_ids):  # All its keys have been forgotten.
            return pa.nulls(len(keys), pa.int64())
        nearest = np.minimum(np.searchsorted(table_ids, bags.ids), len(table_ids) - 1)
        indices = np.full(len(keys), -1)
        indices[bags.lengths > 0] = np.where(table_ids[nearest] == bags.ids, nearest, -1)
        return pa.array(indices, mask=indices < 0)

    def apply(self, chunk: Chunk, locate: Locate) -> Chunk:
        """Return the chunk with this file's columns. Where it has a value of its own for one, that value stays."""
        with column_errors("key", self.key, chunk, locate) as keys:
            indices = self.match_keys(keys)
        joined = {name: self.batch[name].take(indices) for name in self.columns}

        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        for overlay in self.sent:
            if overlay.name in columns:
                with column_errors("column", overlay.name, chunk, locate) as sent:
                    joined[overlay.name] = overlay.apply(sent, joined[overlay.name])
        return Chunk(pa.record_batch(columns | joined), chunk.rows)

    def with_sent(self, sent: Iterable[Overlay]) -> "Join":
        """Return a copy that prefers the data's own values in these columns."""
        self._unpacked  # noqa: B018  Unpacked first, the table is shared with the model and with later copies.
        return self.model_copy(update={"sent": tuple(sent)})


def source_columns(joins: Sequence[Join], columns: Iterable[str]) -> list[str]:
    """Return the data's own columns from which these follow: "movie" for "genres", if that is joined by it.

    A join's key may itself come from an earlier join.
    """
    for join in reversed(joins):
        sent = {overlay.name for overlay in join.sent}
        before_join = []
        for name in columns:
            if name in join.columns:
                before_join.append(join.key)
            if name not in join.columns or name in sent:
                before_join.append(name)
        columns = before_join
    return list(dict.fromkeys(columns))


def apply_joins(joins: Sequence[Join], chunk: Chunk, locate: Locate) -> Chunk:
    """Return the chunk with the columns of every file whose key it has."""
    for join in joins:
        if join.key in chunk.batch.schema.names:
            chunk = join.apply(chunk, locate)
    return chunk


def joins_still_needed(joins: Sequence[Join], source: Source) -> tuple[Join, ...]:
    """Return the joins, less those that the data has been through already: it has all their columns and no key."""
    needed: list[Join] = []
    for join in joins:
        [key] = source_columns(needed, [join.key])
        if not source.has(key):
            source.discover()
        if source.has(key) or not all(map(source.has, join.columns)):
            needed.append(join)
    return tuple(needed)


def with_sent_columns(joins: Sequence[Join], source: Source, overlay_of: Callable[[str], Overlay]) -> tuple[Join, ...]:
    """Return the joins, set to prefer the source's own values."""
    may_have_any = any(reader.keyed for reader in source.readers)  # Any record may bring a column.
    return tuple(
        join.with_sent(overlay_of(name) for name in join.columns if may_have_any or source.has(name)) for join in joins
    )
