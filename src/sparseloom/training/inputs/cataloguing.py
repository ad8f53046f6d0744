"""Keeping a run's catalogue: one pass over a log adds its items, and eviction takes items away."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Ids
from sparseloom.data import spread
from sparseloom.data.bad_rows import column_errors
from sparseloom.data.cells.arrow_text import as_large_text, is_text
from sparseloom.data.cells.ids import Bags, to_id
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.arrow_types import is_list
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import apply_joins, source_columns
from sparseloom.data.schema import Schema
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.store.backend import RowReader
from sparseloom.store.reading import read_counts, read_rows

_ROWS_READ_AT_ONCE = 1 << 16


class _Entries(NamedTuple):
    """Some items, in the form of a `Catalogue`. Until they are merged, they are in any order and may repeat."""

    ids: Ids
    counts: Array
    cells: pa.RecordBatch


class _Pass(NamedTuple):
    dataset: IndexedDataset
    schema: Schema
    columns: list[str]
    """The item's, and then those that describe it."""


def catalogue_of(
    dataset: IndexedDataset,
    schema: Schema,
    columns: Sequence[str],
    joined_items: Sequence[pa.Array] = (),
    earlier: Catalogue | None = None,
) -> Catalogue:
    """Return the catalogue of a log. Workers read it, and memory follows the items, not the events.

    Args:
        dataset: The events, oldest first, without bad ones.
        schema: How they are read.
        columns: The item's column, and then the log's own columns that describe the item.
        joined_items: The keys of each file that is joined on the item.
        earlier: The catalogue of the events before these.
    """
    return spread.run(_catalogue_of, _Pass(dataset, schema, list(columns)), list(joined_items), earlier)


def without_evicted(catalogue: Catalogue, schema: Schema, rows: RowReader, tables: Sequence[str]) -> Catalogue:
    """Return a catalogue without the items that have no row in any of these tables, unless a joined file has them."""
    is_kept = _is_joined(catalogue.ids, schema, catalogue.cells.schema.names[0])
    for table in tables:
        for start in range(0, catalogue.size, _ROWS_READ_AT_ONCE):
            in_doubt = start + np.flatnonzero(~is_kept[start : start + _ROWS_READ_AT_ONCE])
            if len(in_doubt):
                is_kept[in_doubt] = _has_rows(rows, table, catalogue.ids[in_doubt])
    return catalogue.only(is_kept)


def _has_rows(rows: RowReader, table: str, ids: Ids) -> Array:
    """Mark the ids with a row. An imported row has no shows, and FTRL leaves rows at zero, so either will do."""
    has_row = read_counts(rows, table, ids).show > 0
    if not has_row.all():
        has_row[~has_row] = read_rows(rows, table, ids[~has_row]).any(axis=1)
    return has_row


def _is_joined(ids: Ids, schema: Schema, item: str) -> Array:
    is_joined = np.zeros(len(ids), bool)
    for join in schema.joins:
        if join.key == item:
            is_joined |= np.isin(ids, np.asarray(join.batch.column(0)))
    return is_joined


@spread.task
def _catalogue_of(log: _Pass, joined_items: list[pa.Array], earlier: Catalogue | None) -> Catalogue:
    item = log.columns[0]
    parts = [] if earlier is None else [_Entries(earlier.ids, earlier.counts, earlier.cells)]
    parts = _merged_as_they_come(parts, spread.stream(_entries_of_span, log, log.dataset.spans()), log)
    for keys in joined_items:
        listed = _entries(pa.record_batch([keys], [item]), to_id(keys, log.schema.rules_of(item)))
        parts.append(listed._replace(counts=np.zeros(len(listed.ids))))

    ids, counts, cells = _merged(parts, log)
    is_kept = (counts > 0) | _is_joined(ids, log.schema, item)  # A file may have dropped an item that had no event.
    return Catalogue.of(ids[is_kept], counts[is_kept], cells.filter(is_kept))


@spread.task
def _entries_of_span(log: _Pass, span: range) -> Iterator[_Entries]:
    schema = log.schema
    weights = [] if schema.weight is None else source_columns(schema.joins, [schema.weight])
    chunks = log.dataset.scan(span, list(dict.fromkeys([*log.columns, *weights])))
    yield _merged(_merged_as_they_come([], (_entries_of_chunk(log, chunk) for chunk in chunks), log), log)


def _entries_of_chunk(log: _Pass, chunk: Chunk) -> _Entries:
    """Return an entry for each event. A row whose weight is 0 is none."""
    schema = log.schema
    locate = log.dataset.source.locate
    if schema.weight is not None:
        with column_errors("weight", schema.weight, apply_joins(schema.joins, chunk, locate), locate) as cells:
            is_event = numbers(cells, truths=True, decimal_separator=schema.decimal) > 0
        chunk = Chunk(chunk.batch.filter(is_event), chunk.rows[is_event])

    item = log.columns[0]
    with column_errors("column", item, chunk, locate) as cells:
        bags = to_id(cells, schema.rules_of(item))
    return _entries(chunk.batch.select(log.columns), bags)


def _entries(cells: pa.RecordBatch, items: Bags) -> _Entries:
    """Return an entry for each row whose item isn't blank."""
    return _Entries(items.ids, np.ones(len(items.ids)), cells.filter(items.lengths > 0))


def _merged_as_they_come(parts: list[_Entries], more: Iterable[_Entries], log: _Pass) -> list[_Entries]:
    """Take in more parts, and merge them whenever the newer have grown as long as the first."""
    for part in more:
        parts.append(part)
        if sum(len(newer.ids) for newer in parts[1:]) >= len(parts[0].ids):
            parts = [_merged(parts, log)]
    return parts


def _merged(parts: Sequence[_Entries], log: _Pass) -> _Entries:
    """Return each item once: as it was first written, and with the last value that each other column had for it."""
    all_ids = np.concatenate([np.zeros(0, np.uint64), *(part.ids for part in parts)])
    ids, first_entries, inverse_indices = np.unique(all_ids, return_index=True, return_inverse=True)
    counts = np.bincount(inverse_indices, np.concatenate([np.zeros(0), *(part.counts for part in parts)]), len(ids))

    item, *features = log.columns
    columns = [_concatenate_items([part.cells[item] for part in parts]).take(first_entries)]
    for name in features:
        overlay = log.schema.overlay_of(name)
        cells = overlay.concatenate([_column_or_blanks(part.cells, name) for part in parts])
        given = np.flatnonzero(overlay.is_given(cells))
        last_given = np.full(len(ids), -1)
        np.maximum.at(last_given, inverse_indices[given], given)
        columns.append(cells.take(pa.array(last_given, mask=last_given < 0)))
    return _Entries(ids, counts, pa.record_batch(columns, names=log.columns))


def _column_or_blanks(cells: pa.RecordBatch, name: str) -> pa.Array:
    return cells[name] if name in cells.schema.names else pa.nulls(len(cells))


def _concatenate_items(parts: Sequence[pa.Array]) -> pa.Array:
    """Return the items in the type of the first, if all can be so written without a change, and else as text."""
    parts = [part.flatten().drop_null() if is_list(part.type) else part for part in parts if len(part)]
    if not parts:
        return pa.array([], pa.large_string())
    first_type = parts[0].type
    if all(part.type == first_type for part in parts) and not is_text(first_type):
        return pa.concat_arrays(parts)

    text = pa.concat_arrays([as_large_text(part) for part in parts])
    try:
        if pa.types.is_integer(first_type) and as_large_text(text.cast(first_type)).equals(text):
            return text.cast(first_type)
    except pa.ArrowInvalid:
        pass
    return _as_text_or_bytes(text)


def _as_text_or_bytes(text: pa.Array) -> pa.Array:
    try:
        text.validate(full=True)
    except pa.ArrowInvalid:  # Binary keys.
        return text.view(pa.large_binary())
    return text
