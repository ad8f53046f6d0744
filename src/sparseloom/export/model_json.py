"""An export's model.json: how columns become ids, and ids the graph's inputs."""

import math
import re
from typing import Any

from sparseloom.checkpoint.manifest import Manifest
from sparseloom.config.resolved import InputConfig
from sparseloom.data.cells import lists, spellings, times
from sparseloom.data.features import crosses, text, vectors
from sparseloom.data.features.feature import IDS_PER_POSITION, Feature
from sparseloom.data.predictions import prediction_names
from sparseloom.data.schema import Schema
from sparseloom.store.spec import WIDE
from sparseloom.training.state import RunState

EXPORT_VERSION = 2

# These are written into every export, for whoever writes a reader in another language.
RULES = {
    "names": "A column's name matches in any letter case, and the field b of an object or struct a is the column a.b.",
    "rules": "Each column and each join has its own `rules`, which the entries below go by. Words are compared with a "
    "cell in ASCII lower case, without the white space around it.",
    "spelling": "If `normalize`, a stored UUID is its text in lower case, with dashes, and otherwise its 16 bytes. "
    "Also if `normalize`, text that matches `patterns.timestamp` becomes its first group, a space and its other "
    "groups, and then, if it matches `patterns.midnight`, its first group alone. Likewise, "
    "text that matches `patterns.decimal_zero` becomes 0, no-break spaces become spaces, and all text is put "
    "in NFC. If `whole_numbers`, text that matches `patterns.thousands` then keeps only its sign and digits. Last, if "
    "`fold`, text is put in NFKC and case-folded, its white space becomes single spaces between words, and unless "
    "nothing would be left, it loses any spaces and .,;:!? at its end.",
    "id": "A cell that is one of `missing_ids` has no id. Otherwise, after `spelling`, and without the spaces, tabs "
    "and carriage returns around it, a cell that is null, empty, nan or NaN has none. "
    r"One that matches -?(0|[1-9][0-9]*)(\.0+|,00?)? and is from -2^63 to 2^64-1 is that integer, modulo 2^64. So is a "
    "whole number up to 2^53 written with one digit, a fraction or a plus, and an exponent, as 1e+10 or 1.5E7. True "
    "and TRUE are read as true, and likewise false. Any other cell's id is the XXH64, with seed 0, of its UTF-8. "
    "The id of `pad`, and of each number in `missing_ids`, is dropped.",
    "number": "A float32, perhaps with one of `units` before or after it, and perhaps in full-width digits. It is "
    "missing if null, one of `missing_numbers` with or without a unit, or equal to a number among those. It is "
    "negative in parentheses, or with a minus at its end. Spaces and apostrophes mark "
    "thousands. Commas mark decimals or thousands, and `decimal` decides for a number such as 1,234.",
    "list": "A list, or text split at `separator`. But text between the two `brackets`, if there are any, is a "
    "printed list. If its inside matches `patterns.numbers`, that is split at commas and white space, and an item "
    "loses a point at its end. Otherwise each match of `patterns.item` is an item: a string literal of JSON or Python "
    "in the first group, or text in another. None, null and NULL in the third are blank.",
    "source": "A column with a `source` is made from the cell of that name. If it is numeric, a cell that is no "
    "number, or one above 1e19 in size, is missing.",
    "categorical": "The cell's id, with the weight 1.",
    "numeric": "One id: 0 if the number is missing, else 1 + how many of `edges`, as float32, are below it. Its weight "
    "is 1 if the number is missing or `transform` is buckets, else the transformed number.",
    "dates": "In a numeric column with `dates`, a cell is read as a time is for `time_part`, but by `dates` in place "
    "of `time`. Its number is the whole seconds since 1970, divided by 86,400.",
    "vector_edges": "A numeric column with `vector_edges` holds a `list` of that many numbers, or else all are "
    "missing. The one at position p, from 0, is read as numeric with `vector_edges[p]`. Its id is raised by "
    f"{IDS_PER_POSITION} * p, and its weight is divided by the square root of their number.",
    "vector": "A `list` of as many numbers as there are `scaling.means`. The one at position p, from 0, is the id p. "
    f"Its weight is (number - means[p]) / deviations[p], clipped to {vectors.MOST_DEVIATIONS} in size, over the square "
    "root of their number, or 0 if it is missing. If all are, the cell has one id, which is their number, with the "
    "weight 1.",
    "text": "A cell that is one of `missing_ids` has no id, and a list's items are joined by spaces. The text is put "
    "in NFKD and in lower case, a character at a time, and `text.folds` are replaced. A character in the ranges of "
    "`text.whole_words` is a word, and so is each longest run of characters that are neither there nor in "
    "`text.gaps`. A word's id is its XXH64. Each word after the first is followed by the `pair` of the word before it "
    "and itself. Each id has the weight 1 / the square root of their number.",
    "pair": "The pair of the ids a and b is mix(mix(a + 0x9E3779B97F4A7C15) + b), modulo 2^64, where mix is the "
    "finaliser of SplitMix64.",
    "crossed": "A column with `crossed` has no cell. The bags of those columns are crossed two at a time, from the "
    f"left. Beside a bag of n ids, a bag keeps its last floor({crosses.MOST_PAIRS} / min(n, {crosses.SIDE})). Each "
    "left id in turn then gives its `pair` with each right id, with the product of their weights.",
    "time_part": "A column with `time_part` has one id, from the time in its source: the hour, from 0 to 23, or the "
    "weekday, from 0 for Monday to 6. A time with a zone, and a count since 1970, are taken in UTC. Such a count is "
    "of seconds below 1e11, and else of milliseconds below 1e14, microseconds below 1e17, or nanoseconds. But a "
    "number of 8, 12 or 14 digits that begins with a year from 1900 to 2199 is the start of YYYYMMDDHHMMSS, and one "
    "with at most as many as `time.digits` is in that form. Without those digits, a number from "
    f"{times.SERIAL_DAYS.start} to below {times.SERIAL_DAYS.stop} counts the days since 1899-12-30, to the nearest "
    "second. `time.order` is that of day, month and year in a date "
    "such as 03/04/26. A cell that is null or one of `time.rules.missing_numbers` has no id.",
    "multi": "A `list`. Of the items' ids, the last `length` are kept, or all if that is null. Each has the weight "
    "1 / how many are kept.",
    "sequence": "As multi.",
    "weighted": "A `list`. An item is an id and a number, as a pair or parted by its last colon. "
    "The id's weight is the transformed number, which is 1 if it is missing.",
    "transform": "log is sign(x) * ln(1 + |x|). Any other leaves x as it is.",
    "joins": "In order, each gives a row its `columns` from the line of `file` whose first column is the id of the "
    "row's `key`. Without such a line they are null.",
    "histories": "As `joins`, after those. A line has a user's newest items as of this checkpoint, oldest first. Newer "
    "ones may be added at its end.",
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
_PATTERNS = {
    "timestamp": spellings.TIMESTAMP,
    "midnight": spellings.MIDNIGHT,
    "decimal_zero": spellings.DECIMAL_ZERO,
    "thousands": spellings.THOUSANDS,
    "numbers": lists.NUMBERS,
    "item": lists.ITEM,
}


def identify(state: RunState, manifest: Manifest) -> dict[str, Any]:
    """Return what every model.json begins with."""
    return {
        "export_version": EXPORT_VERSION,
        "checkpoint": manifest.id,
        "step": manifest.step,
        "day": manifest.day,
        "fingerprint": manifest.fingerprint,
        "model": state.job.model,
    }


def describe(state: RunState, manifest: Manifest, dtype: str) -> dict[str, Any]:
    """Return the content of model.json for a checkpoint whose tables are written as `dtype`."""
    schema = state.encoding
    inputs = InputConfig.of(state.job)
    return {
        **identify(state, manifest),
        "graph": "model.onnx",
        "needs": schema.feature_columns,
        "decimal": schema.decimal,
        "joins": _joins(schema),
        "histories": _histories(schema),
        "columns": [_column(feature) for feature in schema.features if feature.role != "position"],
        "time": schema.time and schema.time.model_dump(mode="json"),
        "counts": [
            {"column": name, "table": inputs.table_of[name], "show": f"{name}:show", "rate": f"{name}:rate"}
            for name in state.job.counts
        ],
        "tables": _tables(inputs, manifest, dtype),
        "width": sum(math.prod(shape) for shape in inputs.shapes.values()),
        "inputs": _inputs(inputs),
        "outputs": _outputs(schema),
        "patterns": _PATTERNS,
        "text": {"gaps": text.GAPS, "whole_words": text.WHOLE_WORDS, "folds": text.FOLDS},
        "rules": RULES,
    }


def _joins(schema: Schema) -> list[dict[str, Any]]:
    entries = []
    for number, join in enumerate(schema.joins):
        entry = join.model_dump(mode="json", include={"key", "columns", "rules"})
        entry["file"] = _file_name("joins", number, join.key)
        entries.append(entry)
    return entries


def _histories(schema: Schema) -> list[dict[str, Any]]:
    return [
        {
            "key": history.user,
            "columns": [history.name],
            "rules": history.user_rules.model_dump(mode="json"),
            "file": _file_name("histories", number, history.name),
        }
        for number, history in enumerate(schema.used_histories)
    ]


def _column(feature: Feature) -> dict[str, Any]:
    """Return those of a feature's settings that its role has any use for."""
    if feature.crossed:
        return feature.model_dump(mode="json", include={"name", "role", "crossed"})
    keys = {"name", "role", "rules"}
    keys |= {key for key in ("source", "time_part", "dates", "scaling") if getattr(feature, key) is not None}
    if feature.is_list:
        keys.add("separator")
    if feature.role == "numeric":
        keys.add("transform")
        keys.add("vector_edges" if feature.vector_edges else "edges")
    elif feature.role == "weighted":
        keys.add("transform")
    elif feature.role in ("multi", "sequence"):
        keys.add("length")
    return feature.model_dump(mode="json", include=keys)


def _tables(inputs: InputConfig, manifest: Manifest, dtype: str) -> dict[str, Any]:
    entries = {}
    for number, (name, table) in enumerate(inputs.tables.items()):
        entries[name] = {
            "file": _file_name("tables", number, name),
            "rows": manifest.tables[name].rows,
            "dim": table.dim,
            "dtype": dtype,
        }
    return entries


def _inputs(inputs: InputConfig) -> list[dict[str, Any]]:
    """Return where each column's rows go in the graph's input `embedded`."""
    entries = []
    start = 0
    for name, shape in inputs.shapes.items():
        column = name if name in inputs.columns else name.removesuffix(WIDE)
        entries.append(
            {"column": column, "table": inputs.table_of[name], "start": start, "length": inputs.sequences.get(name)}
        )
        start += math.prod(shape)
    return entries


def _outputs(schema: Schema) -> list[dict[str, Any]]:
    names = prediction_names([label.name for label in schema.labels])
    return [
        {"name": name, "label": label.name, "task": label.task}
        for name, label in zip(names, schema.labels, strict=True)
    ]


def _file_name(folder: str, number: int, name: str) -> str:
    """Return a safe path for a table or a join. A column's name may be anything, so the number keeps files apart."""
    safe_name = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:40]
    return f"{folder}/{number:03d}-{safe_name}.parquet"
