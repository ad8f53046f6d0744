"""`recommend` and `similar`: reading a user's files or values by a two-tower model's rules, and listing items."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom import notices
from sparseloom.arrays import Array, Floats, Ids, Ints
from sparseloom.data.bad_rows import column_errors, shown
from sparseloom.data.formats.csv import CsvReader
from sparseloom.data.formats.dataframe import FrameReader, is_frame
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.data.formats.options import Options
from sparseloom.data.pipes import Pipe
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.retrieval import tables
from sparseloom.retrieval.item_sets import NO_ITEM
from sparseloom.retrieval.recommender import Candidates, Recommender
from sparseloom.retrieval.users import UserEncoder, without_flags
from sparseloom.runtime.base import ModelRuntime
from sparseloom.runtime.towers import Towers
from sparseloom.store.backend import RowReader
from sparseloom.tools.id_files import read_lines
from sparseloom.training.inputs.cataloguing import without_evicted
from sparseloom.training.state import RunState


class Paths(NamedTuple):
    """Files, as the command line names them. In Python, a list holds users or items themselves."""

    paths: Sequence[str | Pipe]


def recommender_of(state: RunState, runtime: ModelRuntime, rows: RowReader) -> Recommender:
    """Return a two-tower run's model over its rows. This computes the vector of every item."""
    schema = state.encoding
    assert schema.retrieval is not None
    if state.catalogue is None:
        raise InputError("The model has no items yet, as it has been trained on no events.")
    catalogue = state.catalogue
    columns = {name: state.job.columns[name] for name in (schema.retrieval.item, schema.retrieval.history)}
    if state.job.max_rows or any(column.max_rows for column in columns.values()):  # That evicts at any step.
        catalogue = without_evicted(catalogue, schema, rows, [column.table or name for name, column in columns.items()])

    towers = Towers(runtime, rows)
    towers.load_weights()
    return Recommender(catalogue, schema, towers, state.user_profiles)


def recommend(
    recommender: Recommender, users: Any, options: Options, *, top: int, allowed: Any, include_seen: bool
) -> Iterator[pa.Table]:
    """Yield the lists of the rows of some data, in its order. There is at least one table, which may be empty."""
    encoder = recommender.encoder
    user = encoder.retrieval.user
    candidates = _candidates(recommender, allowed, options, top)
    source, columns = _open_users(encoder, users, options)

    user_type = None
    num_users = 0
    num_popular = 0
    batches = tables.in_batches(source.chunks(columns), min(top, recommender.catalogue.size))
    for chunk in encoder.in_parts(batches, source.locate, recommender.catalogue.size):
        lists = recommender.recommend(encoder.users(chunk, source.locate), top, candidates, include_seen)
        cells = chunk.batch[user] if user in columns else pa.nulls(len(chunk.rows), pa.string())
        user_type = user_type or cells.type
        yield tables.of_recommendations(recommender, _as_type(cells, user_type, source), lists)
        num_users += len(chunk.rows)
        num_popular += int(lists.is_popular.sum())

    if not num_users:
        yield tables.no_recommendations(recommender)
    source.report()
    if num_popular:
        advice = ' A history\'s items are separated by "|".' if encoder.retrieval.history in columns else ""
        notices.note(
            f"{num_popular:,} of the {num_users:,} user(s) are unknown to the model. They get the most popular "
            f'items, marked as "popular".{advice}'
        )


def user_vectors(recommender: Recommender, users: Any, options: Options) -> Floats:
    """Return [rows, dim]: the vectors whose dot products with the items' are the scores."""
    encoder = recommender.encoder
    source, columns = _open_users(encoder, users, options)
    parts = [np.zeros((0, recommender.item_vectors.shape[1]), np.float32)]
    batches = tables.in_batches(source.chunks(columns), 1)
    for chunk in encoder.in_parts(batches, source.locate, recommender.catalogue.size):
        parts.append(recommender.user_tower.vectors(encoder.users(chunk, source.locate).examples))
    source.report()
    return np.concatenate(parts)


def similar(recommender: Recommender, items: Any, options: Options, *, top: int, allowed: Any) -> Iterator[pa.Table]:
    """Yield the lists of some items, in their order. There is at least one table, which may be empty."""
    candidates = _candidates(recommender, allowed, options, top)
    name = recommender.encoder.retrieval.item
    source = Source(_as_data([items] if isinstance(items, str) else items, name, "items"), options)
    source.require([name], "which has the items")

    known, unknown = _look_up_items(recommender, source, name, recommender.has_learnt)
    if unknown:
        _refuse_if_none(known, f"The model knows nothing of {unknown}.")
        notices.warn(f"The model knows nothing of {unknown}, for which there is no list.")

    step = tables.lists_at_once(min(top, recommender.catalogue.size))
    for start in range(0, max(len(known), 1), step):
        queries = known[start : start + step]
        lists = recommender.similar(queries, top, candidates)
        yield tables.of_similar_items(recommender, recommender.catalogue.items.take(queries), lists)


def _candidates(recommender: Recommender, allowed: Any, options: Options, top: int) -> Candidates:
    candidates = recommender.all_items
    if allowed is not None:
        candidates = recommender.only(_allowed_ids(recommender, allowed, options))
    if top > candidates.size:
        notices.note(f"There are {candidates.size:,} item(s) to choose from, so no list has {top:,}.")
    return candidates


def _allowed_ids(recommender: Recommender, allowed: Any, options: Options) -> Ids:
    """Read the item's column of some data, or else its lines or its only column."""
    name = recommender.encoder.retrieval.item
    data = _as_data(allowed, name, "allowed")
    options = Options(known=[name], legacy_encoding=options.legacy_encoding)
    source = Source(data, options)
    if not source.has(name):
        texts = [reader.file for reader in source.readers if isinstance(reader, CsvReader)]
        if len(texts) == len(source.readers):
            source = Source(FrameReader({name: _items_on_lines(texts)}))
        elif len(source.columns) == 1:
            [name] = source.columns
    source.require([name], "which would have the allowed items")

    known, unknown = _look_up_items(recommender, source, name)
    if unknown:
        fault = f"Of the allowed items, the catalogue lacks {unknown}."
        _refuse_if_none(known, fault)
        notices.warn(fault)
    return recommender.catalogue.ids[known]


def _items_on_lines(files: list[FileReader]) -> pa.ChunkedArray:
    """Return each line as an item, whatever spaces or commas it has. One in quotes is read as CSV's cell would be."""
    lines = pa.chunked_array([block for file in files for block, _ in read_lines(file)], pa.string())
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(lines, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(lines, '^"([^"]|"")*"$'), unquoted, lines)


def _look_up_items(
    recommender: Recommender, source: Source, column: str, is_usable: Callable[[Ints], Array] | None = None
) -> tuple[Ints, str | None]:
    """Return the indices of a column's known items, and words for the others: '3 items, such as "a"'."""
    known = [np.zeros(0, np.int64)]
    num_unknown = 0
    example = ""
    for chunk in source.chunks([column]):
        with without_flags(), column_errors("column", column, chunk, source.locate) as cells:
            ids = recommender.encoder.history.item_ids(cells)
        indices = recommender.catalogue.indices_of(ids.ids)
        is_known = ids.present & (indices != NO_ITEM)
        if is_usable:
            is_known[is_known] = is_usable(indices[is_known])
        known.append(indices[is_known])

        unknown = np.flatnonzero(ids.present & ~is_known)
        if len(unknown) and not num_unknown:
            example = f'"{shown(cells[int(unknown[0])])}"'
        num_unknown += len(unknown)
    words = f"{num_unknown:,} items, such as {example}" if num_unknown > 1 else example
    return np.concatenate(known), words or None


def _refuse_if_none(known: Ints, fault: str) -> None:
    if not len(known):
        raise InputError(f"{fault} Write items as the training data does.")


def _open_users(encoder: UserEncoder, users: Any, options: Options) -> tuple[Source, list[str]]:
    """Open some data, and return it with the columns that it has of those that may describe a user."""
    retrieval = encoder.retrieval
    data = _as_data(users, retrieval.user, "users")
    try:
        source = Source(data, options._replace(known=[*encoder.user_columns, *options.known]))
    except InputError as error:
        if isinstance(users, str):
            raise InputError(f"{error} To name a user and not a file, give a list: [{users!r}].") from None
        raise
    source.discover()
    source.require([retrieval.history if source.has(retrieval.history) else retrieval.user], "which has the users")
    source.encoder = encoder
    return source, [name for name in encoder.user_columns if source.has(name)]


def _as_data(given: Any, column: str, argument: str) -> Any:
    """Return paths or a table as they are, and one or more values as a table with this column."""
    if isinstance(given, Paths):
        return given.paths
    if isinstance(given, str | os.PathLike):
        return given
    is_column = isinstance(given, pa.ChunkedArray) or type(given).__name__ == "Series"
    if is_frame(given) and not is_column:
        return given

    if given is None:
        raise InputError(f"{argument} must be a list of values, a table or a path, not None.")
    if isinstance(given, set | frozenset | range | Iterator):
        given = list(given)
    elif type(given).__name__ == "Tensor":
        given = given.reshape(-1).tolist()
    elif isinstance(given, bytes) or not hasattr(given, "__len__"):
        given = [given]
    return FrameReader({column: given})


def _as_type(cells: pa.Array, data_type: pa.DataType, source: Source) -> pa.Array:
    try:
        return cells.cast(data_type)
    except pa.ArrowException as error:
        raise InputError(f"The users have different types in the files of {source.name}: {error}") from None
