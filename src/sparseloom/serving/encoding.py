"""Instances to ids, by training's own functions.

`Schema.encode` takes a column at a time, which for a few rows is nearly all overhead. Here the columns that are read
alike go through as one array.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparseloom.data.cell_rules import CellRules
from sparseloom.data.cells import Bags, to_id
from sparseloom.data.examples import Examples, interleave
from sparseloom.data.faults import BadCell, shown
from sparseloom.data.joins import needed
from sparseloom.data.schema import Schema
from sparseloom.kernels import memory
from sparseloom.kernels.buckets import bucketize_columns
from sparseloom.kernels.jit import Array, Floats, Indices, Ints
from sparseloom.serving.bodies import BadRequest, Instances


class _Group:
    """Columns that are read alike, by their numbers among the features."""

    def __init__(self, schema: Schema, fields: Sequence[int]) -> None:
        features = [schema.features[field] for field in fields]
        self.first, self.names = features[0], [feature.name for feature in features]
        self.edges: Floats = np.concatenate([feature._edges for feature in features])
        self.bounds: Ints = np.cumsum([0, *(len(feature.edges) for feature in features)])


def refusal(error: BadCell, array: pa.Array, field: str) -> BadRequest:
    """Without the advice that follows the fault, which is about files and flags."""
    return BadRequest(field, f'is "{shown(array[error.position])}", {error.fault.partition(". ")[0]}')


class Encoder:
    def __init__(self, schema: Schema) -> None:
        self._schema, self.columns = schema, schema.feature_columns
        self._weighted = any(feature.weighted for feature in schema.features)
        groups: dict[object, list[int]] = {}
        for field, feature in enumerate(schema.features):
            alike = feature.name in self.columns and not feature.is_list
            groups.setdefault((feature.role, feature.transform, feature.rules) if alike else field, []).append(field)
        self._groups = [_Group(schema, fields) for fields in groups.values()]
        self._places = np.argsort([field for fields in groups.values() for field in fields])
        """Each field's place in the groups' order."""

    def encode(self, instances: Instances) -> Examples:
        joined = self._joined(instances)
        parts = [self._encode(group, instances, joined) for group in self._groups]
        instances.require(self.columns)

        rows, fields = len(instances), len(self._places)
        lengths = np.concatenate([bags.lengths for bags, _ in parts], dtype=np.uint32).reshape(fields, rows)
        sizes = lengths.sum(axis=1, dtype=np.int64)
        starts, at = (sizes.cumsum() - sizes)[self._places], memory.address(lengths) + 4 * rows * self._places

        def by_row(by_group: Sequence[Array]) -> tuple[Array, Indices]:
            values = np.concatenate(by_group)
            return interleave(
                at, memory.address(values) + values.itemsize * starts, rows, len(values), values.dtype.type
            )

        weights = None
        if self._weighted:
            weights, _ = by_row([np.ones(len(bags.ids), np.float32) if w is None else w for bags, w in parts])
        ids, offsets = by_row([bags.ids for bags, _ in parts])
        return Examples(fields, ids, offsets, weights, np.empty((rows, 0), np.float32), np.ones(rows, np.float32))

    def _joined(self, instances: Instances) -> dict[str, pa.Array]:
        found: dict[str, pa.Array] = {}
        for join in self._schema.joins:
            if join.key in found or join.key in self.columns:
                keys = found[join.key] if join.key in found else instances.cells([join.key])
                try:
                    places = join.places(keys)
                except BadCell as error:
                    raise self._refusal(error, keys, [join.key], instances) from None
                found |= {name: join._index.batch[name].take(places) for name in join.columns}
        return found

    def _encode(self, group: _Group, instances: Instances, joined: dict[str, pa.Array]) -> tuple[Bags, Floats | None]:
        first, mark = group.first, self._schema.decimal
        if first.name in joined:
            array = joined[first.name]
        else:
            array = instances.lists(first) if first.is_list else instances.cells(group.names)
        try:
            if first.role != "numeric" or first.is_list:
                return first.encode(array, mark)
            values = first.numbers(array, mark)
        except BadCell as error:
            raise self._refusal(error, array, group.names, instances) from None
        bags = Bags(np.ones(len(values), np.uint32), np.empty(len(values), np.uint64))
        bucketize_columns(values, group.edges, group.bounds, bags.ids)
        return bags, np.nan_to_num(first._transformed(values), nan=1) if first.weighted else None

    def _refusal(self, error: BadCell, array: pa.Array, names: list[str], instances: Instances) -> BadRequest:
        column, row = divmod(error.position, len(instances))
        return refusal(error, array, instances.field(needed(self._schema.joins, [names[column]])[0], row))


def ids_of(array: pa.Array, field: str, rules: CellRules) -> Bags:
    try:
        return to_id(array, rules)
    except BadCell as error:
        raise refusal(error, array, f"{field}[{error.position}]") from None
