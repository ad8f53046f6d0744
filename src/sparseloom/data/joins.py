"""Side tables, whose columns are added to each row by a key. They are kept in the schema."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import Locate, column_errors, shown
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.options import Options
from sparseloom.data.join_overrides import Overlay
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices, storage_error
from sparseloom.fs import files

MOST_BYTES = 512 << 20
"""Of the columns that are used, in memory. Every checkpoint has a compressed copy, and every worker a whole one."""

_PORT = re.compile(r"^\w+://[^/:]*:\d+|[?&]endpoint_override=(\w+://)?[^:&]*:\d+")


class _Index:
    def __init__(self, stream: bytes) -> None:
        self.batch = pa.ipc.open_stream(stream).read_next_batch()
        self.batch.validate(full=True)
        self.ids = np.asarray(self.batch.column(0))


class Join(BaseModel):
    """A joined file's columns, by the id of the data's column `key`."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    key: str
    columns: tuple[str, ...]
    table: bytes
    """An Arrow stream with one batch: the keys' ids in ascending order, and then the columns."""
    rules: CellRules = DEFAULT_RULES
    """How a key becomes an id, in the file and in the data."""
    sent: tuple[Overlay, ...] = Field(default=(), exclude=True)
    """The columns that the data in hand may have itself."""

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.table)

    def match_keys(self, keys: pa.Array) -> pa.Array:
        """Each key's row in the table, or null."""
        bags, ids = to_id(keys, self.rules), self._index.ids
        nearest = np.minimum(np.searchsorted(ids, bags.ids), len(ids) - 1)
        places = np.full(len(keys), -1)
        places[bags.lengths > 0] = np.where(ids[nearest] == bags.ids, nearest, -1)
        return pa.array(places, mask=places < 0)

    def cells(self, keys: pa.Array) -> dict[str, pa.Array]:
        """Return the file's cells for these keys, with nulls where it has no row."""
        places = self.match_keys(keys)
        return {name: self._index.batch[name].take(places) for name in self.columns}

    def widen(self, chunk: Chunk, locate: Locate) -> Chunk:
        """Return the chunk with this file's columns. Where it has a value of its own for one, that value stays."""
        with column_errors("key", self.key, chunk, locate) as keys:
            added = self.cells(keys)
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        for overlay in self.sent:
            if overlay.name in columns:
                with column_errors("column", overlay.name, chunk, locate) as sent:
                    added[overlay.name] = overlay.apply(sent, added[overlay.name])
        return Chunk(pa.record_batch(columns | added), chunk.rows)


def source_columns(joins: Sequence[Join], columns: Iterable[str]) -> list[str]:
    """Return the data's own columns from which these follow."""
    for join in reversed(joins):
        sent = {overlay.name for overlay in join.sent}
        sources = {name: [join.key, name] if name in sent else [join.key] for name in join.columns}
        columns = [source for name in columns for source in sources.get(name, [name])]
    return list(dict.fromkeys(columns))


def apply_joins(joins: Sequence[Join], chunk: Chunk, locate: Locate) -> Chunk:
    """Return the chunk with the columns of every file whose key it has."""
    for join in joins:
        if join.key in chunk.batch.schema.names:
            chunk = join.widen(chunk, locate)
    return chunk


def still_to_make(joins: Sequence[Join], source: Source) -> tuple[Join, ...]:
    """Return the joins, less those that the data has been through already: it has all their columns and no key."""
    remaining: list[Join] = []
    for join in joins:
        [key] = source_columns(remaining, [join.key])
        if not source.has(key):
            source.discover()
        if source.has(key) or not all(map(source.has, join.columns)):
            remaining.append(join)
    return tuple(remaining)


def with_sent_columns(joins: Sequence[Join], source: Source, overlay_of: Callable[[str], Overlay]) -> tuple[Join, ...]:
    """Return the joins, set to prefer the data's own values."""
    may_have_any = any(each.keyed for each in source.readers)  # Any record may bring a column.
    result = []
    for join in joins:
        sent = tuple(overlay_of(name) for name in join.columns if may_have_any or source.has(name))
        join._index  # noqa: B018  Unpacked here, the copy shares it with the model and with later calls.
        result.append(join.model_copy(update={"sent": sent}))
    return tuple(result)


class JoinFlag(NamedTuple):
    """The parts of a --join: `bands.tsv:id=bandID` matches the file's `id` with the data's `bandID`."""

    path: str
    file_key: str
    key: str
    names: list[str] | None
    """The columns of a file without a header, from `FILE:KEY,NAME,NAME`."""


def parse_join(given: str) -> JoinFlag:
    """Split a --join. Where a path or a name has a colon of its own, the split is the one that names a file."""
    ports = [match.span() for match in _PORT.finditer(given)]
    colons = [
        match.start()
        for match in re.finditer(r":(?![/\\])", given)
        if match.start() and not any(start <= match.start() < stop for start, stop in ports)
    ]
    if len(colons) > 1:
        colons = [colon for colon in colons if _exists(given[:colon])] or colons[-1:]
    path, columns = (given[: colons[0]], given[colons[0] + 1 :]) if colons else (given, "")

    keys, *others = (name.strip() for name in columns.split(","))
    file_key, sign, key = (part.strip() for part in keys.partition("="))
    if not file_key or (sign and not key):
        raise InputError(
            f'--join is "{given}", but it must be FILE:KEY, as in movies.csv:movieId, or FILE:KEY=COLUMN if the data '
            "calls the key otherwise."
        )
    return JoinFlag(path, file_key, key or file_key, [file_key, *others] if others else None)


def _exists(path: str) -> bool:
    location = files.locate(path)
    try:
        return location.exists() or bool(files.matches(location))
    except OSError as error:
        raise storage_error(f"read {location}", error) from error


class SideFile:
    """The file that a --join names. `key` is the data's column."""

    def __init__(self, given: str, options: Options) -> None:
        flag = parse_join(given)
        self.key = flag.key
        self._file_key = flag.file_key
        known = [flag.file_key, *options.known]
        self.source = Source(flag.path, options._replace(format=None, names=flag.names, targets=(), known=known))
        self.source.discover()
        self._require_key(flag)
        self.columns = [name for name in self.source.columns if name != flag.file_key]
        self.absolute = f"{files.locate(flag.path).absolute()}{given.removeprefix(flag.path)}"

    def _require_key(self, flag: JoinFlag) -> None:
        source = self.source
        if source.has(flag.file_key):
            source.require([flag.file_key], "which --join names")
            return
        if source.readers[0].is_nameless:
            advice = f"It has no header: list its columns, key first, as in {flag.path}:{flag.key},NAME,NAME."
        elif source.has(flag.key):
            advice = f"The file's key comes first: write {flag.path}:{flag.key}={flag.file_key}."
        else:
            advice = (
                f"{choices(flag.file_key, source.columns)} If its key has another name than the data's, give both, as "
                f"in {flag.path}:{source.columns[0]}={flag.key}."
            )
        raise InputError(f'{source.name} has no column "{flag.file_key}", which --join names. {advice}')

    def read(self, columns: Sequence[str], rules: CellRules = DEFAULT_RULES) -> tuple[Join, Chunk]:
        """Return these of its columns as a schema keeps them, and all its rows, with the key first."""
        everything = self._read_all(columns)
        with column_errors("key", self._file_key, everything, self.source.locate) as keys:
            bags = to_id(keys, rules)
        if not len(bags.ids):
            raise InputError(f'The key "{self._file_key}" is blank in every row of {self.source.name}. Check --join.')
        ids, rows = self._one_row_a_key(everything.batch, bags.ids, np.flatnonzero(bags.lengths))

        batch = everything.batch.remove_column(0).take(rows).add_column(0, self.key, pa.array(ids))
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_batch(batch)
        del batch
        table = stream.getvalue().to_pybytes()
        return Join(key=self.key, columns=tuple(columns), table=table, rules=rules), everything

    def _read_all(self, columns: Sequence[str]) -> Chunk:
        source = self.source
        source.require(columns, f"which {source.readers[0].name} has")
        tables = []
        size = 0
        for chunk in source.chunks([self._file_key, *columns]):
            tables.append(pa.table(chunk.batch))
            size += chunk.batch.nbytes
            if size > MOST_BYTES:
                raise InputError(
                    f"{source.name} is too large to keep with the model: the limit is {MOST_BYTES >> 20} MiB in "
                    "memory. Name the columns that you don't need in --ignore, or join it to the data beforehand."
                )
        if not tables:
            raise source.no_rows_error()
        try:
            table = pa.concat_tables(tables, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"The parts of {source.name} have different types: {error}") from None
        return Chunk(pa.concat_batches(table.to_batches()), np.arange(len(table)))

    def _one_row_a_key(self, batch: pa.RecordBatch, ids: Ids, rows: Ints) -> tuple[Ids, Ints]:
        """Return the distinct ids in ascending order, and the first row of each. Its other rows must be the same."""
        order = np.argsort(ids, kind="stable")
        ids, rows = ids[order], rows[order]
        is_first = np.append(True, ids[1:] != ids[:-1])
        repeats = np.flatnonzero(~is_first)
        for name in batch.schema.names[1:]:
            differing = repeats[~_are_same(batch[name].take(rows[repeats - 1]), batch[name].take(rows[repeats]))]
            if len(differing):
                first, again = int(rows[differing[0] - 1]), int(rows[differing[0]])
                raise InputError(
                    f'{self.source.locate(again)}: key "{self._file_key}" is "{shown(batch[0][first])}", as at '
                    f'{self.source.locate(first)}, but "{name}" differs. --join needs one row for each key: remove '
                    "one, or name the column in --ignore."
                )
        return ids[is_first], rows[is_first]


def _are_same(one: pa.Array, other: pa.Array) -> Array:
    """Compare two arrays cell by cell. A null is the same as a null, and a NaN as a NaN."""
    if pa.types.is_null(one.type):
        return np.ones(len(one), bool)
    if pa.types.is_struct(one.type):
        return np.asarray(np.all(list(map(_are_same, one.flatten(), other.flatten())), axis=0))
    if is_list(one.type):
        lengths, other_lengths = (np.asarray(pc.list_value_length(each).fill_null(0)) for each in (one, other))
        same = lengths == other_lengths
        same_items = _are_same(one.filter(same).flatten(), other.filter(same).flatten())
        owners = np.repeat(np.flatnonzero(same), lengths[same])
        same[owners[~same_items]] = False
        return np.asarray(same)
    if isinstance(one, pa.ExtensionArray):
        return _are_same(one.storage, other.storage)
    both_blank = pc.and_(one.is_null(nan_is_null=True), other.is_null(nan_is_null=True))
    return np.asarray(pc.or_(pc.equal(one, other).fill_null(False), both_blank))
