"""What training would make of some data, from its first rows and without training."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.data.cells import items_of
from sparseloom.data.faults import shown
from sparseloom.data.joins import widen
from sparseloom.data.numerals import numbers
from sparseloom.data.schema import Schema
from sparseloom.notices import printable
from sparseloom.training.intake import HEAD_ROWS, Intake
from sparseloom.training.job import Job

_CELL_WIDTH = 24


class Preview(NamedTuple):
    facts: dict[str, str]
    columns: list[list[str]]
    """Each one's name, its role, and its cells as they are understood."""
    warnings: list[str]


def preview(job: Job, data: Any, rows: int) -> Preview:
    intake = Intake(job, data, None, glance=True)
    source, (seen, survey, schema) = intake.source, intake.look(None)
    survey.check(schema)
    warnings = intake.warnings(schema, survey)
    if not schema.labels:
        warnings.insert(
            0, "No label was found. Name it with --label, and a file's columns, if it has no header, with --columns."
        )

    # A later file needn't have the columns that aren't used.
    own = [name for name in source.columns if all(each.keyed or each.has(name) for each in source.inputs)]
    chunk = widen(schema.joins, next(source.chunks(list(dict.fromkeys([*own, *schema.columns])))), source.locate)
    source.report()
    batch, columns = chunk.batch.slice(0, rows), []
    for name in dict.fromkeys([*intake.roles.everything, *intake.roles.columns]):
        role, cells = _understood(schema, name, batch[name] if name in batch.schema.names else pa.nulls(len(batch)))
        columns.append([printable(name), role, *(shown(cell, _CELL_WIDTH) for cell in cells)])

    about = f"about {source.estimated_rows:,}" if source.estimated_rows else f"at least {len(seen):,}"
    count = f"{len(seen):,}" if len(seen) < HEAD_ROWS else f"{about}; the roles go by the first {len(seen):,}"
    return Preview({"data": printable(source.name), "format": intake.formats, "rows": count}, columns, warnings)


def _understood(schema: Schema, name: str, cells: pa.Array) -> tuple[str, pa.Array]:
    for label in schema.labels:
        if label.name == name:
            return f"label ({label.task})", pa.array(label.encode(cells, True, schema.decimal), from_pandas=True)
    role = next((each.role for each in schema.features if each.name == name), None)
    if role == "numeric" or name == schema.weight:
        return role or "weight", pa.array(numbers(cells, "", mark=schema.decimal), from_pandas=True)
    if role in ("multi", "weighted", "sequence"):
        lengths, items = items_of(cells, next(each.separator for each in schema.features if each.name == name))
        return role, pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), items)
    keys = [join.key for join in schema.joins]
    return role or ("group" if name == schema.group else "key" if name in keys else "ignored"), cells
