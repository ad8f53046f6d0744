"""What training would make of some data, from its first rows and without training."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.data.bad_rows import column_errors, shown
from sparseloom.data.cells.ids import as_lists, items_of, to_bags, to_id
from sparseloom.data.cells.numbers import numbers
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.joins import apply_joins
from sparseloom.data.schema import Feature, Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.notices import printable
from sparseloom.training.prepare import DataPreparer

_CELL_WIDTH = 24


class Preview(NamedTuple):
    facts: dict[str, str]
    columns: list[list[str]]
    """Each one's name, its role, and its cells as they are understood."""
    notices: list[str]


def preview(job: Job, data: Any, rows: int) -> Preview:
    with notices.collected(shown=False) as said:
        intake = DataPreparer(job, data, None, glance=True)
        source, look = intake.source, intake.look(None)
        chunk = _first_rows(source, look.schema, rows)
        source.report()

    if not look.schema.labels:
        said.insert(
            0, "No label was found. Name it with --label, and a file's columns, if it has no header, with --columns."
        )

    columns = []
    for name in dict.fromkeys([*intake.roles.everything, *intake.roles.columns]):
        role, cells = _role(look.schema, name), pa.nulls(len(chunk.rows))
        if role == "ignored" and name in intake.roles.left_out:
            role = f"ignored ({intake.roles.left_out[name]})"
        if name in chunk.batch.schema.names:
            with column_errors("column", name, chunk, source.locate) as array:
                cells = _understood(look.schema, name, array)
        columns.append([printable(name), role, *(shown(cell, _CELL_WIDTH) for cell in cells)])

    seen = len(look.seen)
    about = f"about {source.estimated_rows:,}" if source.estimated_rows else f"at least {seen:,}"
    count = f"{seen:,}" if seen < defaults.HEAD_ROWS else f"{about}; the roles go by the first {seen:,}"
    return Preview({"data": printable(source.name), "format": intake.formats, "rows": count}, columns, said)


def _first_rows(source: Source, schema: Schema, rows: int) -> Chunk:
    """Return them with the unused columns too, if those can be read. Training never tries them."""
    unused = [name for name in source.columns if all(each.keyed or each.has(name) for each in source.readers)]
    try:
        chunk = next(source.chunks(list(dict.fromkeys([*unused, *schema.columns]))))
    except InputError:
        chunk = next(source.chunks(schema.columns))
    chunk = Chunk(chunk.batch.slice(0, rows), chunk.rows[:rows])
    schema.encode(chunk, source.locate)
    return apply_joins(schema.joins, chunk, source.locate)


def _role(schema: Schema, name: str) -> str:
    roles = dict.fromkeys((join.key for join in schema.joins), "key")
    roles |= {column: role for role, column in (("group", schema.group), ("weight", schema.weight)) if column}
    roles |= {feature.name: feature.role for feature in schema.features}
    roles |= {label.name: f"label ({label.task})" for label in schema.labels}
    return roles.get(name, "ignored")


def _understood(schema: Schema, name: str, cells: pa.Array) -> pa.Array:
    for label in schema.labels:
        if label.name == name:
            return pa.array(label.encode(cells, True, schema.decimal), from_pandas=True)
    for feature in schema.features:
        if feature.name == name:
            return _as_read(feature, cells, schema)
    return (
        pa.array(numbers(cells, decimal_separator=schema.decimal), from_pandas=True) if name == schema.weight else cells
    )


def _as_read(feature: Feature, cells: pa.Array, schema: Schema) -> pa.Array:
    """Return a feature's cells as numbers or lists, and without what stands for no id."""
    if feature.role == "numeric":
        values = feature.numbers(cells, schema.decimal)
        flat = pa.array(values.reshape(-1), from_pandas=True)
        return as_lists(np.full(len(values), values.shape[1]), flat) if feature.vector_edges else flat
    if feature.role == "weighted":
        return feature.split(cells)
    if feature.role == "categorical":
        blank = to_id(cells, feature.rules).lengths == 0
        return cells.take(pa.array(np.arange(len(cells)), mask=blank))
    _, items = items_of(cells, feature.separator, feature.rules)
    lengths = to_bags(cells, feature.separator, feature.rules).lengths
    return as_lists(lengths, items.filter(to_id(items, feature.rules).lengths > 0))
