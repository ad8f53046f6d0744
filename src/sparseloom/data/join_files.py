"""From a --join, and the file that it names, to the `Join` that a schema keeps."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Ids, Ints
from sparseloom.data.bad_rows import column_errors, shown
from sparseloom.data.cells.arrow_text import list_lengths
from sparseloom.data.cells.ids import to_id
from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.formats.options import Options
from sparseloom.data.joins import Join
from sparseloom.data.packing import Portable
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices, storage_error
from sparseloom.fs import files

MOST_BYTES = 512 << 20
"""The limit on the used columns in memory. Every checkpoint has a compressed copy, and every worker a whole one."""

_UP_TO_PORT = re.compile(r"^\w+://[^/:]*:\d+|[?&]endpoint_override=(\w+://)?[^:&]*:\d+")
_COLON_OUTSIDE_SCHEME = re.compile(r":(?![/\\])")


class JoinFlag(NamedTuple):
    """The parts of a --join: `bands.tsv:id=bandID` matches the file's `id` with the data's `bandID`."""

    path: str
    file_key: str
    key: str
    names: list[str] | None
    """The columns of a file without a header, from `FILE:KEY,NAME,NAME`."""


def parse_join(given: str) -> JoinFlag:
    """Split a --join. Where a path or a name has a colon of its own, the split is the one that names a file."""
    end_of_path = _end_of_path(given)
    keys, *other_names = (name.strip() for name in given[end_of_path + 1 :].split(","))
    file_key, equals_sign, key = (part.strip() for part in keys.partition("="))
    if not file_key or (equals_sign and not key):
        raise InputError(
            f'--join is "{given}", but it must be FILE:KEY, as in movies.csv:movieId, or FILE:KEY=COLUMN if the data '
            "calls the key otherwise."
        )
    return JoinFlag(
        path=given[:end_of_path],
        file_key=file_key,
        key=key or file_key,
        names=[file_key, *other_names] if other_names else None,
    )


def _end_of_path(given: str) -> int:
    """Return the position of the colon after the path, or the text's length if there is none."""
    ports = [range(*match.span()) for match in _UP_TO_PORT.finditer(given)]
    colons = [match.start() for match in _COLON_OUTSIDE_SCHEME.finditer(given, 1)]
    colons = [colon for colon in colons if not any(colon in port for port in ports)]
    if not colons:
        return len(given)
    if len(colons) > 1:
        for colon in colons:
            if _exists(given[:colon]):
                return colon
    return colons[-1]


def _exists(path: str) -> bool:
    location = files.locate(path)
    try:
        return location.exists() or bool(files.matches(location))
    except OSError as error:
        raise storage_error(f"read {location}", error) from error


class SideFile(Portable):
    """The file that a --join names, opened but not yet read."""

    def __init__(self, given: str, options: Options) -> None:
        flag = parse_join(given)
        self._file_key = flag.file_key
        options = options._replace(format=None, names=flag.names, targets=(), known=[flag.file_key, *options.known])
        self.source = Source(flag.path, options)
        self.source.discover()
        self._require_key(flag)

        self.key = flag.key
        """The data's column that is looked up in the file."""
        self.columns = [name for name in self.source.columns if name != flag.file_key]
        """The columns that the file can bring."""
        self.absolute = f"{files.locate(flag.path).absolute()}{given.removeprefix(flag.path)}"
        """The --join with an absolute path, as a run stores it."""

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
        """Return the join that brings these columns, and all the file's rows, with the key first.

        `rules` says how a key becomes an id.
        """
        content = self._read_all(columns)
        with column_errors("key", self._file_key, content, self.source.locate) as keys:
            bags = to_id(keys, rules)
        if not len(bags.ids):
            raise InputError(f'The key "{self._file_key}" is blank in every row of {self.source.name}. Check --join.')

        ids, rows = self._one_row_per_key(content.batch, bags.ids, np.flatnonzero(bags.lengths))
        stream = compress(content.batch.remove_column(0).take(rows).add_column(0, self.key, pa.array(ids)))
        return Join(key=self.key, columns=tuple(columns), table=stream.to_pybytes(), rules=rules), content

    def _read_all(self, columns: Sequence[str]) -> Chunk:
        source = self.source
        source.require(columns, f"which {source.readers[0].name} has")
        tables = []
        total_bytes = 0
        for chunk in source.chunks([self._file_key, *columns]):
            tables.append(pa.table(chunk.batch))
            total_bytes += chunk.batch.nbytes
            if total_bytes > MOST_BYTES:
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

    def _one_row_per_key(self, batch: pa.RecordBatch, ids: Ids, rows: Ints) -> tuple[Ids, Ints]:
        """Return the distinct ids in ascending order, and the first row of each. Its other rows must be the same."""
        order = np.argsort(ids, kind="stable")
        ids = ids[order]
        rows = rows[order]
        is_first = np.append(True, ids[1:] != ids[:-1])
        repeats = np.flatnonzero(~is_first)
        earlier_rows = rows[repeats - 1]
        later_rows = rows[repeats]

        for name in batch.schema.names[1:]:
            is_same = _are_same(batch[name].take(earlier_rows), batch[name].take(later_rows))
            if not is_same.all():
                earlier = int(earlier_rows[~is_same][0])
                later = int(later_rows[~is_same][0])
                raise InputError(
                    f'{self.source.locate(later)}: key "{self._file_key}" is "{shown(batch[0][earlier])}", as at '
                    f'{self.source.locate(earlier)}, but "{name}" differs. --join needs one row for each key: remove '
                    "one, or name the column in --ignore."
                )
        return ids[is_first], rows[is_first]


def compress(batch: pa.RecordBatch) -> pa.Buffer:
    """Return a batch as the stream that a `Join` keeps."""
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


def _are_same(one: pa.Array, other: pa.Array) -> Array:
    """Compare two arrays cell by cell. A null is the same as a null, and a NaN as a NaN."""
    if pa.types.is_null(one.type):
        return np.ones(len(one), bool)
    if pa.types.is_struct(one.type):
        same_by_field = list(map(_are_same, one.flatten(), other.flatten()))
        return np.asarray(np.all(same_by_field, axis=0))
    if is_list(one.type):
        return _are_same_lists(one, other)
    if isinstance(one, pa.ExtensionArray):
        return _are_same(one.storage, other.storage)
    both_blank = pc.and_(one.is_null(nan_is_null=True), other.is_null(nan_is_null=True))
    return np.asarray(pc.or_(pc.equal(one, other).fill_null(False), both_blank))


def _are_same_lists(one: pa.Array, other: pa.Array) -> Array:
    lengths = list_lengths(one)
    is_same: Array = lengths == list_lengths(other)
    same_items = _are_same(one.filter(is_same).flatten(), other.filter(is_same).flatten())
    list_indices = np.repeat(np.flatnonzero(is_same), lengths[is_same])
    is_same[list_indices[~same_items]] = False
    return is_same
