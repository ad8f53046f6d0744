"""All that a TensorNet checkpoint holds besides rows, as a store's dense parameters."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.checkpoint.damage import damaged, reading
from sparseloom.fs.files import Location
from sparseloom.store.running_stats import Statistics
from sparseloom.store.spec import DENSE
from sparseloom.store.store import Store, backend_of
from sparseloom.tools.tensornet import bundle, dense, layout, norms
from sparseloom.tools.tensornet.dense import DenseTable, Parameter, Shape
from sparseloom.tools.tensornet.optimizers import optimizer_of

LISTING = "dense_variables.json"
"""An export has this for a TensorFlow checkpoint: the `shapes` of the dense table's variables, and the `others`."""

_SCRATCH = re.compile(
    r"(.*/)?(embedding_weights|label_count.*|backward_count|batch_counter|local_(count|sum|squared_sum)|position_matrix)"
)
_NOT_THE_MODELS = ("keras_api/", "optimizer/", "save_counter/")
_STEPS = "optimizer/iter/"


class _Listing(BaseModel):
    shapes: dict[str, tuple[PositiveInt, ...]]
    others: dict[str, Any]


def read(folder: Location) -> tuple[dict[str, Parameter], int]:
    """Also returns the number of ranks that saved the dense table, or 0 if there is none."""
    listed, others = _listing(folder / LISTING)
    values = _values(folder) or others
    found = {DENSE + name: dense.make_parameter(name, dense.as_floats(value)) for name, value in values.items()}
    ranks = 0
    if (path := dense.latest_table_folder(folder)) is not None:
        table, ranks = DenseTable.read(path)
        if len(layout.numbered(path.parent)) > 1:
            notices.note(f"Of the dense tables in {path.parent}, only the last is read, as it is the one that trained.")
        if listed and sum(map(math.prod, listed.values())) != len(table.values):
            raise damaged(folder / LISTING, "doesn't fit the dense table")
        shapes = listed or _match(values, table)
        if not shapes and len(table.values):
            shapes = {dense.UNNAMED: (len(table.values),)}
            notices.note(f"Nothing names the variables in {path}, so they are one parameter until a model loads them.")
        for name, (spec, rows) in table.split(shapes, optimizer_of(table.kind, {}, dense=True)).items():
            if name in values:  # The table's text has only six digits.
                rows.weights[:] = values[name].reshape(rows.weights.shape)
            elif name != dense.UNNAMED:
                found[DENSE + name] = dense.make_parameter(name, rows.weights.reshape(shapes[name]))
            found[dense.trained_name(table.kind, name)] = spec, rows

    store = Store()
    for number, path in layout.numbered(folder / layout.NORMS).items():
        moments, pctrdnn = norms.read(path)
        Statistics(store, norms.name_of(number, pctrdnn), len(moments.mean)).assign(moments)
    return found | {
        name: (spec, backend_of(store).export(name)) for name, spec in backend_of(store).specs.items()
    }, ranks


def _values(folder: Location) -> dict[str, Array]:
    def wanted(name: str, key: str) -> bool:
        return key.startswith(_STEPS) or not (key.startswith(_NOT_THE_MODELS) or _SCRATCH.fullmatch(name))

    values: dict[str, Array] = {}
    for name, value in bundle.read_variables(folder, wanted) or ():
        if not np.isfinite(value).all():
            raise damaged(folder / bundle.PREFIX, f'has a value of "{name}" that isn\'t finite')
        if value.size:
            name = dense.ITERATIONS if name.endswith("/iter") and value.dtype == np.int64 else name
            values[dense.unique_name(name, values)] = value
    return values


def _match(values: Mapping[str, Array], table: DenseTable) -> dict[str, Shape]:
    """The variables that make up the table, or none if that can't be told."""
    names = dense.in_table_order(name for name, value in values.items() if value.dtype == np.float32)
    names = [name for name in names if not name.endswith(("/moving_mean", "/moving_variance"))]
    if sum(values[name].size for name in names) > len(table.values):
        # Some weren't trained. Those that were are in the table with the same values, or a few steps on.
        chosen, at = [], 0
        for name in names:
            value, there = values[name].reshape(-1), table.values[at : at + values[name].size, 0]
            if len(there) == len(value) and np.linalg.norm(there - value) <= 0.2 * np.linalg.norm(there):
                chosen.append(name)
                at += len(value)
        names = chosen
    fits = sum(values[name].size for name in names) == len(table.values)
    return {name: values[name].shape for name in names} if fits else {}


def _listing(path: Location) -> tuple[dict[str, Shape], dict[str, Array]]:
    with reading(path):
        if not path.is_file():
            return {}, {}
        data = path.read_bytes()
    try:
        listing = _Listing.model_validate_json(data)
        return listing.shapes, {name: np.array(value, np.float32) for name, value in listing.others.items()}
    except (ValueError, TypeError):
        raise damaged(path, "can't be parsed") from None
