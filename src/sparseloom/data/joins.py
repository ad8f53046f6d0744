"""Side tables, whose columns are added to each row by a key. They are kept in the schema."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from sparseloom.checkpoint import files
from sparseloom.data.base import Chunk, Options
from sparseloom.data.cells import to_id
from sparseloom.data.faults import Locate, reading, shown
from sparseloom.data.source import Source
from sparseloom.errors import InputError

MOST_BYTES = 32 << 20
"""Compressed. Every checkpoint's manifest has a copy, and so does every worker."""
_MOST_BYTES_READ = 512 << 20


class _Index:
    def __init__(self, stream: bytes) -> None:
        self.batch = pa.ipc.open_stream(stream).read_next_batch()
        self.batch.validate(full=True)
        self.ids = np.asarray(self.batch.column(0))


class Join(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    key: str
    columns: tuple[str, ...]
    table: bytes
    """An Arrow stream with one batch: the keys' ids in ascending order, and then the columns."""

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.table)

    def places(self, keys: pa.Array) -> pa.Array:
        """Each key's row in the table, or null."""
        bags, ids = to_id(keys), self._index.ids
        nearest = np.minimum(np.searchsorted(ids, bags.ids), len(ids) - 1)
        places = np.full(len(keys), -1)
        places[bags.lengths > 0] = np.where(ids[nearest] == bags.ids, nearest, -1)
        return pa.array(places, mask=places < 0)

    def widen(self, chunk: Chunk, locate: Locate) -> Chunk:
        with reading("key", self.key, chunk, locate) as keys:
            added = self._index.batch.select(self.columns).take(self.places(keys))
        columns = {name: batch[name] for batch in (chunk.batch, added) for name in batch.schema.names}
        return Chunk(pa.record_batch(columns), chunk.rows)


def needed(joins: Sequence[Join], columns: Iterable[str]) -> list[str]:
    """The data's own columns from which these follow."""
    for join in reversed(joins):
        columns = [join.key if name in join.columns else name for name in columns]
    return list(dict.fromkeys(columns))


def widen(joins: Sequence[Join], chunk: Chunk, locate: Locate) -> Chunk:
    """With the columns of every table whose key it has."""
    for join in joins:
        if join.key in chunk.batch.schema.names:
            chunk = join.widen(chunk, locate)
    return chunk


class SideFile:
    """What `FILE:KEY` names; or `FILE:KEY,NAME,NAME`, for a file without a header."""

    def __init__(self, given: str, options: Options) -> None:
        path, _, columns = given.rpartition(":")
        self.key, *others = (name.strip() for name in columns.split(","))
        if not path or not self.key or columns.startswith(("/", "\\")):
            raise InputError(f'--join is "{given}", but it must be FILE:KEY, as in movies.csv:movieId.')
        names, known = [self.key, *others] if others else None, [self.key, *options.known]
        self.source = Source(path, Options(names=names, known=known, skip_bad_rows=options.skip_bad_rows))
        self.source.discover()
        self.source.require([self.key], "which --join names")
        self.columns = [name for name in self.source.columns if name != self.key]
        self.absolute = f"{files.locate(path).absolute()}:{columns}"

    def read(self, columns: Sequence[str]) -> tuple[Join, Chunk]:
        """These of its columns as a schema keeps them, and the same rows with their numbers in the file."""
        source, tables, size = self.source, [], 0
        source.require(columns, f"which {source.inputs[0].name} has")
        for chunk in source.chunks([self.key, *columns]):
            tables.append(pa.table(chunk.batch))
            if (size := size + chunk.batch.nbytes) > _MOST_BYTES_READ:
                raise self._too_large(f"{_MOST_BYTES_READ >> 20} MB in memory")
        if not tables:
            raise source.empty()
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"The parts of {source.name} have different types: {error}") from None
        everything = Chunk(pa.concat_batches(table.to_batches()), np.arange(len(table)))
        with reading("key", self.key, everything, source.locate) as keys:
            bags = to_id(keys)
        if not len(bags.ids):
            raise InputError(f'The key "{self.key}" is blank in every row of {source.name}. Check --join.')
        order = np.argsort(bags.ids, kind="stable")
        ids, rows = bags.ids[order], np.flatnonzero(bags.lengths)[order]
        for at in np.flatnonzero(ids[1:] == ids[:-1])[:1]:
            first, again = (source.locate(int(row)) for row in rows[at : at + 2])
            key = shown(everything.batch[self.key][rows[at]])
            raise InputError(f'{again}: key "{self.key}" is "{key}", as at {first}. --join needs one row for each key.')

        batch, stream = everything.batch.take(rows).set_column(0, self.key, pa.array(ids)), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_batch(batch)
        if len(packed := stream.getvalue()) > MOST_BYTES:
            raise self._too_large(f"{MOST_BYTES >> 20} MB compressed")
        return Join(key=self.key, columns=tuple(columns), table=packed.to_pybytes()), everything

    def _too_large(self, limit: str) -> InputError:
        return InputError(
            f"{self.source.name} is too large to keep with the model: the limit is {limit}. Name the columns that "
            "you don't need in --ignore, or join it to the data beforehand."
        )
