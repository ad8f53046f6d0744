"""What training would make of some data, from its first examples and without training. `sparseloom peek` prints it."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.data.bad_rows import column_errors, shown
from sparseloom.data.cells.arrow_text import as_lists
from sparseloom.data.cells.ids import Bags, items_of, to_bags, to_id
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.cells.times import BLANK, SECOND
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.text import folded
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import apply_joins
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.notices import printable
from sparseloom.training.inputs.choices import Choice, choices_of
from sparseloom.training.inputs.histories import Recorder
from sparseloom.training.inputs.prepare import DataPreparer

_CELL_WIDTH = 24
_NO_LABEL = "No label was found. Name it with --label, and a file's columns, if it has no header, with --columns."


class Column(NamedTuple):
    """A column of the data, or a feature that is made from some."""

    name: str
    choice: Choice
    cells: list[str]
    """The first cells as they are understood, or a derived feature's ids."""


class Preview(NamedTuple):
    """The text that `peek` shows."""

    facts: dict[str, str]
    """The data's name, format and size, by their titles."""
    columns: list[Column]
    notices: list[str]


def preview(job: Job, data: Any, examples: int) -> Preview:
    """Return how a job would read the data, with the cells of so many first examples."""
    with notices.collected(shown=False) as said:
        preparer = DataPreparer(job, data, valid=None, preview_only=True)
        source = preparer.source
        survey = preparer.survey(None)
        schema, _ = Recorder().record(survey.schema, survey.dataset)
        chunk = _first_examples(source, schema, examples)
        source.report()
    if not (schema.labels or schema.retrieval):
        said.insert(0, _NO_LABEL)

    encoded = schema.encode(chunk, source.locate)  # A bad cell is refused here as training would refuse it.
    joined = apply_joins(schema.joins, chunk, source.locate)
    fields = {feature.name: field for field, feature in enumerate(schema.features)}
    columns = []
    for name, choice in choices_of(job, preparer.roles, survey).items():
        if name in fields and name not in preparer.roles.features:
            cells = _ids_of(encoded.field(fields[name]))
        else:
            cells = _cells_of(name, joined, schema, source)
        columns.append(Column(printable(name), choice, [shown(cell, _CELL_WIDTH) for cell in cells]))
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
    return Chunk(chunk.batch.slice(0, count), chunk.rows[:count])


def _ids_of(bags: Bags) -> pa.Array:
    return as_lists(bags.lengths, pa.array(bags.ids))


def _cells_of(name: str, chunk: Chunk, schema: Schema, source: Source) -> pa.Array:
    if name not in chunk.batch.schema.names:
        return pa.nulls(len(chunk.rows))
    with column_errors("column", name, chunk, source.locate) as written:
        return _as_understood(name, written, schema)


def _as_understood(name: str, cells: pa.Array, schema: Schema) -> pa.Array:
    for label in schema.labels:
        if label.name == name:
            return pa.array(label.encode(cells, True, schema.decimal), from_pandas=True)
    for feature in schema.features:
        if feature.name == name:
            return _feature_as_understood(feature, cells, schema)
    if schema.time and name == schema.time.name and not schema.time.is_ordinal:
        instants = schema.time.instants(cells)
        return pa.array(instants // SECOND, pa.timestamp("s"), mask=instants == BLANK)
    if name == schema.weight:
        return pa.array(numbers(cells, decimal_separator=schema.decimal), from_pandas=True)
    return cells


def _feature_as_understood(feature: Feature, cells: pa.Array, schema: Schema) -> pa.Array:
    """Return a feature's cells as numbers or lists, and without what stands for no id."""
    if feature.role in ("numeric", "vector"):
        values = feature.numbers(cells, schema.decimal)
        flat = pa.array(values.reshape(-1), from_pandas=True)
        if not feature.vector_size:
            return flat
        return as_lists(np.full(len(values), values.shape[1]), flat)

    if feature.role == "weighted":
        return feature.split(cells)

    if feature.role == "text":
        return folded(cells, feature.rules)

    if feature.role in ("categorical", "position"):
        is_blank = to_id(cells, feature.rules).lengths == 0
        return cells.take(pa.array(np.arange(len(cells)), mask=is_blank))

    _, items = items_of(cells, feature.separator, feature.rules)
    is_id = to_id(items, feature.rules).lengths > 0
    lengths = to_bags(cells, feature.separator, feature.rules).lengths
    return as_lists(lengths, items.filter(is_id))
