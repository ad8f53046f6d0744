"""Instances to ids, by training's own functions.

`Schema.encode` takes a column at a time, which for a few rows is nearly all overhead. Here the columns that are read
alike go through as one array.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.arrays import Array, Floats, Indices, Ints
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.ids import Bags, to_id
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.examples import Examples, interleave
from sparseloom.data.joins import Join, source_columns
from sparseloom.data.schema import Schema
from sparseloom.kernels import memory
from sparseloom.kernels.parse.encode import bucketize_columns
from sparseloom.serving.limits import BadRequest, bad_cell
from sparseloom.serving.requests import Instances


class _Group:
    """Columns that are read alike, by their numbers among the features."""

    def __init__(self, schema: Schema, fields: Sequence[int]) -> None:
        features = [schema.features[field] for field in fields]
        self.first, self.names = features[0], [feature.name for feature in features]
        self.edges: Floats = np.concatenate([feature._edges for feature in features])
        self.bounds: Ints = np.cumsum([0, *(len(feature.edges) for feature in features)])


class Encoder:
    def __init__(self, schema: Schema) -> None:
        self._schema, self.columns = schema, schema.feature_columns
        used = {*(feature.name for feature in schema.features), *(join.key for join in schema.joins)}
        self.optional_columns = [name for join in schema.joins for name in join.columns if name in used]
        """Those that joined files bring. A value that a request sends for one is newer than the file's, and wins."""
        self._overlays = {name: schema.overlay_of(name) for join in schema.joins for name in join.columns}
        self._list_features = {feature.name: feature for feature in schema.features if feature.is_list}
        self._weighted = any(feature.weighted for feature in schema.features)
        groups: dict[object, list[int]] = {}
        for field, feature in enumerate(schema.features):
            alike = feature.name in self.columns and not feature.is_list
            groups.setdefault((feature.role, feature.transform, feature.rules) if alike else field, []).append(field)
        self._groups = [_Group(schema, fields) for fields in groups.values()]
        self._places = np.argsort([field for fields in groups.values() for field in fields])
        """Each field's place in the groups' order."""

    def encode(self, instances: Instances) -> Examples:
        instances.ids.add(len(instances) * len(self._places))
        joins = [join for join in self._schema.joins if not self._is_replaced(join, instances)]
        joined = self._joined(joins, instances)
        parts = [self._encode(group, instances, joined) for group in self._groups]
        is_plain = len(joins) == len(self._schema.joins)
        instances.require(
            self.columns if is_plain else source_columns(joins, [each.name for each in self._schema.features])
        )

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

    def _is_replaced(self, join: Join, instances: Instances) -> bool:
        """Return whether the request has all that a file would bring, and so can do without its key."""
        if join.key not in self.columns or instances.has(join.key):
            return False
        return all(instances.has(name) for name in join.columns if name in self.optional_columns)

    def _joined(self, joins: Sequence[Join], instances: Instances) -> dict[str, pa.Array]:
        """Return the columns that files bring, with the request's own values where it has any."""
        columns: dict[str, pa.Array] = {}
        for join in joins:
            names = [name for name in join.columns if name in self.optional_columns]
            if not names or not (join.key in columns or join.key in self.columns or join.key in self.optional_columns):
                continue
            keys = columns[join.key] if join.key in columns else instances.cells([join.key])
            try:
                places = join.match_keys(keys)
            except BadCell as error:
                raise self._refusal(error, keys, [join.key], instances) from None
            for name in names:
                columns[name] = self._joined_column(name, join._index.batch[name], places, instances)
        return columns

    def _joined_column(self, name: str, in_file: pa.Array, places: pa.Array, instances: Instances) -> pa.Array:
        feature = self._list_features.get(name)
        if feature is None:
            cells = in_file.take(places)
            return self._overlays[name].apply(instances.cells([name]), cells) if instances.has(name) else cells

        # One key can bring a long list to every instance, so the lists are counted before they are repeated.
        distinct = places.dictionary_encode()
        lists = feature.split(in_file.take(distinct.dictionary))
        instances.ids.add(pc.sum(pc.list_value_length(lists).take(distinct.indices)).as_py() or 0)
        cells = lists.take(distinct.indices)
        return self._overlays[name].apply(instances.lists(feature), cells) if instances.has(name) else cells

    def _encode(self, group: _Group, instances: Instances, joined: dict[str, pa.Array]) -> tuple[Bags, Floats | None]:
        first, mark = group.first, self._schema.decimal
        if first.name in joined:
            array = joined[first.name]
        else:
            array = instances.lists(first) if first.is_list else instances.cells(group.names)
        if first.vector_edges:  # A blank one has as many ids as any other.
            instances.ids.add(max(len(array) * len(first.vector_edges) - len(array.values), 0))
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
        name = names[column] if instances.has(names[column]) else source_columns(self._schema.joins, [names[column]])[0]
        return bad_cell(error, array, instances.field(name, row))


def ids_of(array: pa.Array, field: str, rules: CellRules) -> Bags:
    try:
        return to_id(array, rules)
    except BadCell as error:
        raise bad_cell(error, array, f"{field}[{error.position}]") from None
