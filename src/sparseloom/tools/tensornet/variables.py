"""All that a TensorNet checkpoint holds besides rows, as a store's dense parameters.

The dense table has the trained values and their optimizer's state, but no names or shapes. Those come from the
TensorFlow checkpoint beside it, or from the listing that our export writes in its place.
"""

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

_SCRATCH_NAME = re.compile(
    r"(.*/)?(embedding_weights|label_count.*|backward_count|batch_counter|local_(count|sum|squared_sum)|position_matrix)"
)
_KEYS_OUTSIDE_THE_MODEL = ("keras_api/", "optimizer/", "save_counter/")
_ITERATIONS_KEY = "optimizer/iter/"
_MAX_RELATIVE_DRIFT = 0.2


class _Listing(BaseModel):
    shapes: dict[str, tuple[PositiveInt, ...]]
    others: dict[str, Any]


def read(folder: Location) -> tuple[dict[str, Parameter], int]:
    """Return a day's dense parameters, and the number of ranks that saved its dense table, or 0 if there is none."""
    listed_shapes, listed_values = _read_listing(folder / LISTING)
    values = _read_tensorflow_variables(folder) or listed_values
    parameters = {DENSE + name: dense.make_parameter(name, dense.as_floats(value)) for name, value in values.items()}

    ranks = 0
    path = dense.latest_table_folder(folder)
    if path is not None:
        table, ranks = DenseTable.read(path)
        if len(layout.numbered(path.parent)) > 1:
            notices.note(f"Of the dense tables in {path.parent}, only the last is read, as it is the one that trained.")
        if listed_shapes and sum(map(math.prod, listed_shapes.values())) != len(table.values):
            raise damaged(folder / LISTING, "doesn't fit the dense table")
        shapes = listed_shapes or _shapes_in_table(values, table)
        if not shapes and len(table.values):
            shapes = {dense.UNNAMED: (len(table.values),)}
            notices.note(f"Nothing names the variables in {path}, so they are one parameter until a model loads them.")
        parameters.update(_trained_parameters(table, shapes, values))

    parameters.update(_read_norms(folder))
    return parameters, ranks


def _trained_parameters(
    table: DenseTable, shapes: Mapping[str, Shape], values: Mapping[str, Array]
) -> dict[str, Parameter]:
    """Return the trained copy of each variable in the table, and the plain one of each that `values` lacks."""
    parameters = {}
    optimizer = optimizer_of(table.kind, {}, dense=True)
    for name, (spec, rows) in table.split(shapes, optimizer).items():
        if name in values:  # The table's text has only six digits.
            rows.weights[:] = values[name].reshape(rows.weights.shape)
        elif name != dense.UNNAMED:
            parameters[DENSE + name] = dense.make_parameter(name, rows.weights.reshape(shapes[name]))
        parameters[dense.trained_name(table.kind, name)] = (spec, rows)
    return parameters


def _read_norms(folder: Location) -> dict[str, Parameter]:
    """Return the normalization tables as parameters. They go through a store, which knows how to lay them out."""
    store = Store()
    for number, path in layout.numbered(folder / layout.NORMS).items():
        moments, pctrdnn = norms.read(path)
        Statistics(store, norms.name_of(number, pctrdnn), len(moments.mean)).assign(moments)
    backend = backend_of(store)
    return {name: (spec, backend.export(name)) for name, spec in backend.specs.items()}


def _read_tensorflow_variables(folder: Location) -> dict[str, Array]:
    """Return the model's variables and its count of steps, without the scratch space of TensorNet's layers."""

    def is_wanted(name: str, key: str) -> bool:
        if key.startswith(_ITERATIONS_KEY):
            return True
        return not key.startswith(_KEYS_OUTSIDE_THE_MODEL) and not _SCRATCH_NAME.fullmatch(name)

    values: dict[str, Array] = {}
    for name, value in bundle.read_variables(folder, is_wanted):
        if not np.isfinite(value).all():
            raise damaged(folder / bundle.PREFIX, f'has a value of "{name}" that isn\'t finite')
        if not value.size:
            continue
        if name.endswith("/iter") and value.dtype == np.int64:
            name = dense.ITERATIONS
        values[dense.unique_name(name, values)] = value
    return values


def _shapes_in_table(values: Mapping[str, Array], table: DenseTable) -> dict[str, Shape]:
    """Return the shapes of the variables that make up the table, in its order, or none if that can't be told."""
    names = dense.in_table_order(
        name
        for name, value in values.items()
        if value.dtype == np.float32 and not name.endswith(("/moving_mean", "/moving_variance"))
    )
    if sum(values[name].size for name in names) > len(table.values):
        names = _trained_only(names, values, table)
    if sum(values[name].size for name in names) != len(table.values):
        return {}
    return {name: values[name].shape for name in names}


def _trained_only(names: list[str], values: Mapping[str, Array], table: DenseTable) -> list[str]:
    """Leave out the variables that weren't trained. The others are in the table as they are, or a few steps on."""
    trained = []
    start = 0
    for name in names:
        value = values[name].reshape(-1)
        in_table = table.values[start : start + len(value), 0]
        if len(in_table) < len(value):
            continue
        if np.linalg.norm(in_table - value) <= _MAX_RELATIVE_DRIFT * np.linalg.norm(in_table):
            trained.append(name)
            start += len(value)
    return trained


def _read_listing(path: Location) -> tuple[dict[str, Shape], dict[str, Array]]:
    """Return the shapes of the dense table's variables, and the values of the others. Both are empty without one."""
    with reading(path):
        if not path.is_file():
            return {}, {}
        data = path.read_bytes()
    try:
        listing = _Listing.model_validate_json(data)
        return listing.shapes, {name: np.array(value, np.float32) for name, value in listing.others.items()}
    except (ValueError, TypeError):
        raise damaged(path, "can't be parsed") from None
