"""What training would make of some data, from its first examples and without training. `sparseloom peek` prints it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.config.tower_columns import tower_features
from sparseloom.data.bad_rows import column_errors, shown
from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.cells.ids import items_of, to_bags, to_id
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import apply_joins
from sparseloom.data.schema import Feature, Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.notices import printable
from sparseloom.training.prepare import DataPreparer

_CELL_WIDTH = 24
_NO_LABEL = "No label was found. Name it with --label, and a file's columns, if it has no header, with --columns."


class Preview(NamedTuple):
    """The text that `peek` shows."""

    facts: dict[str, str]
    """The data's name, format and size, by their titles."""
    columns: list[list[str]]
    """Each column's name, its role, and its first cells as they are understood."""
    notices: list[str]


def preview(job: Job, data: Any, examples: int) -> Preview:
    """Return how a job would read the data, with the cells of so many first examples."""
    with notices.collected(shown=False) as said:
        preparer = DataPreparer(job, data, valid=None, preview_only=True)
        source = preparer.source
        survey = preparer.survey(None)
        schema = survey.schema
        chunk = _first_examples(source, schema, examples)
        source.report()
    if not (schema.labels or schema.retrieval):
        said.insert(0, _NO_LABEL)

    roles = preparer.roles
    role_of = {name: f"ignored ({content})" for name, content in roles.left_out.items()} | _roles_in(schema)
    columns = [
        [printable(name), role_of.get(name, "ignored"), *_shown_cells(name, chunk, schema, source)]
        for name in dict.fromkeys([*roles.all_columns, *roles.used_columns])
    ]
    facts = {
        "data": printable(source.name),
        "format": preparer.describe_formats(),
        "rows": _describe_size(source, surveyed=len(survey.dataset)),
    }
    return Preview(facts, columns, said)


def _describe_size(source: Source, surveyed: int) -> str:
    if surveyed < defaults.HEAD_ROWS:
        return f"{surveyed:,}"
    size = f"about {source.estimated_rows:,}" if source.estimated_rows else f"at least {surveyed:,}"
    return f"{size}; the roles go by the first {surveyed:,}"


def _first_examples(source: Source, schema: Schema, count: int) -> Chunk:
    """Return the first examples, with the unused columns too if those can be read. Training never tries them."""
    in_every_file = [
        name for name in source.columns if all(reader.keyed or reader.has(name) for reader in source.readers)
    ]
    try:
        chunk = next(source.chunks(list(dict.fromkeys([*in_every_file, *schema.columns]))))
    except InputError:
        chunk = next(source.chunks(schema.columns))
    chunk = Chunk(chunk.batch.slice(0, count), chunk.rows[:count])
    schema.encode(chunk, source.locate)  # A bad cell is refused here as training would refuse it.
    return apply_joins(schema.joins, chunk, source.locate)


def _roles_in(schema: Schema) -> dict[str, str]:
    """Return the role of each column that the schema reads. Of two, the later one here is shown."""
    roles = {join.key: "key" for join in schema.joins}
    if schema.group:
        roles[schema.group] = "group"
    if schema.weight:
        roles[schema.weight] = "weight"
    roles |= {feature.name: feature.role for feature in schema.features}
    roles |= {label.name: f"label ({label.task})" for label in schema.labels}
    if schema.retrieval:
        for tower, names in tower_features(schema).items():
            roles |= {name: f"{roles[name]} ({tower} tower)" for name in names}
        roles |= {schema.retrieval.user: "user", schema.retrieval.item: "item"}
    return roles


def _shown_cells(name: str, chunk: Chunk, schema: Schema, source: Source) -> list[str]:
    cells = pa.nulls(len(chunk.rows))
    if name in chunk.batch.schema.names:
        with column_errors("column", name, chunk, source.locate) as written:
            cells = _as_understood(name, written, schema)
    return [shown(cell, _CELL_WIDTH) for cell in cells]


def _as_understood(name: str, cells: pa.Array, schema: Schema) -> pa.Array:
    for label in schema.labels:
        if label.name == name:
            return pa.array(label.encode(cells, True, schema.decimal), from_pandas=True)
    for feature in schema.features:
        if feature.name == name:
            return _feature_as_understood(feature, cells, schema)
    if name == schema.weight:
        return pa.array(numbers(cells, decimal_separator=schema.decimal), from_pandas=True)
    return cells


def _feature_as_understood(feature: Feature, cells: pa.Array, schema: Schema) -> pa.Array:
    """Return a feature's cells as numbers or lists, and without what stands for no id."""
    if feature.role == "numeric":
        values = feature.numbers(cells, schema.decimal)
        flat = pa.array(values.reshape(-1), from_pandas=True)
        if not feature.vector_edges:
            return flat
        return as_lists(np.full(len(values), values.shape[1]), flat)

    if feature.role == "weighted":
        return feature.split(cells)

    if feature.role == "categorical":
        is_blank = to_id(cells, feature.rules).lengths == 0
        return cells.take(pa.array(np.arange(len(cells)), mask=is_blank))

    _, items = items_of(cells, feature.separator, feature.rules)
    is_id = to_id(items, feature.rules).lengths > 0
    lengths = to_bags(cells, feature.separator, feature.rules).lengths
    return as_lists(lengths, items.filter(is_id))
