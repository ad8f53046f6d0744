"""An export's model.json: how columns become ids, and ids the graph's inputs."""

import math
import re
from typing import Any

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.data.numerals import MISSING
from sparseloom.data.schema import Feature
from sparseloom.serving.model import output_names
from sparseloom.store.spec import WIDE
from sparseloom.training.inputs import Inputs
from sparseloom.training.lifecycle import with_count_columns
from sparseloom.training.record import Record

EXPORT_VERSION = 1

RULES = {
    "names": "A column's name matches in any letter case, and the field b of an object or struct a is the column a.b.",
    "id": "Without the spaces, tabs and carriage returns around it, a cell that is null, empty, nan or NaN has no id. "
    r"One that matches -?(0|[1-9][0-9]*)(\.0+|,00?)? and is from -2^63 to 2^64-1 is that integer, modulo 2^64. So is a "
    "whole number up to 2^53 written with one digit, a fraction or a plus, and an exponent, as 1e+10 or 1.5E7. True "
    "and TRUE are read as true, and likewise false. Any other cell's id is the XXH64, with seed 0, of its UTF-8.",
    "number": "A float32. It is missing if null or, in any letter case, one of `missing`. Commas mark decimals or "
    "thousands, and `decimal` decides for a number such as 1,234.",
    "categorical": "The cell's id, with the weight 1.",
    "numeric": "One id: 0 if the number is missing, else 1 + how many of `edges`, as float32, are below it. Its weight "
    "is 1 if the number is missing or `transform` is buckets, else the transformed number.",
    "multi": "A list, or text split at `separator`. Of the items' ids, the last `length` are kept, or all if that is "
    "null. Each has the weight 1 / how many are kept.",
    "sequence": "As multi.",
    "weighted": "A list, or text split at `separator`. An item is an id and a number, as a pair or parted by its last "
    "colon. The id's weight is the transformed number, which is 1 if it is missing.",
    "transform": "log is sign(x) * ln(1 + |x|). Any other leaves x as it is.",
    "joins": "In order, each gives a row its `columns` from the line of `file` whose first column is the id of the "
    "row's `key`. Without such a line they are null.",
    "counts": "Each adds two columns of one id, from the show and click that `table` has for the id of `column`, or 0 "
    "without one. `show` is bucket(show + 1, 2), and `rate` is bucket((show + 2) / (click + 1), 4). With "
    "max(x, 1) = m * 2^e and 1 <= m < 2, bucket(x, parts) = floor(parts * e + parts * (m - 1)), in float64.",
    "tables": "An id's row is its `embedding`, times its `scale` in int8. An id that isn't there has a row of zeros.",
    "inputs": "Each fills the graph's float32 input `embedded`, [rows, width], from `start` on. If its `length` is "
    "null, with the weighted sum of its column's rows from `table`. Otherwise with `length` rows: its ids' rows in "
    "order, unweighted, and then zeros. The numbers of ids in those inputs make the int64 input `lengths`, "
    "[rows, such inputs], which the graph has only if there are any.",
    "outputs": "The graph's `predictions` is [rows, outputs]: probabilities for binary labels, and else values.",
}


def describe(record: Record, manifest: Manifest, dtype: str) -> dict[str, Any]:
    schema, job, inputs = record.encoding, record.job, Inputs(record.job)
    columns = with_count_columns(job).columns
    placed, start = [], 0
    for name, shape in inputs.shapes.items():
        column = name if name in columns else name.removesuffix(WIDE)
        length = inputs.sequences.get(name)
        placed.append({"column": column, "table": inputs.table_of[name], "start": start, "length": length})
        start += math.prod(shape)
    return {
        "export_version": EXPORT_VERSION,
        "checkpoint": manifest.id,
        "step": manifest.step,
        "day": manifest.day,
        "fingerprint": manifest.fingerprint,
        "model": job.model,
        "graph": "model.onnx",
        "needs": schema.feature_columns,
        "missing": MISSING,
        "decimal": schema.decimal,
        "joins": [
            {"key": join.key, "columns": list(join.columns), "file": _file("joins", number, join.key)}
            for number, join in enumerate(schema.joins)
        ],
        "columns": list(map(_column, schema.features)),
        "counts": [
            {"column": name, "table": inputs.table_of[name], "show": f"{name}:show", "rate": f"{name}:rate"}
            for name in job.counts
        ],
        "tables": {
            name: {
                "file": _file("tables", number, name),
                "rows": manifest.tables[name].rows,
                "dim": table.dim,
                "dtype": dtype,
            }
            for number, (name, table) in enumerate(inputs.tables.items())
        },
        "width": start,
        "inputs": placed,
        "outputs": [
            {"name": name, "label": label.name, "task": label.task}
            for name, label in zip(output_names(record), schema.labels, strict=True)
        ],
        "rules": RULES,
    }


def _column(feature: Feature) -> dict[str, Any]:
    keys = {"categorical": (), "numeric": ("transform", "edges"), "weighted": ("separator", "transform")}
    return feature.model_dump(mode="json", include={"name", "role", *keys.get(feature.role, ("separator", "length"))})


def _file(folder: str, number: int, name: str) -> str:
    """A column's name may be anything, so the number keeps files apart."""
    return f"{folder}/{number:03d}-{re.sub(r'[^A-Za-z0-9_]+', '-', name)[:40]}.parquet"
