"""A request's instances as ids, by training's own functions.

`Schema.encode` takes a column at a time, which for a few examples is nearly all overhead. Here one kernel takes the
columns whose cells are all plain, as a file's reader does, and the others go through in groups that are read alike. A
feature that is made only from the context is encoded once, and its ids repeated.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.arrays import Array, Floats, Ints
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.arrow_text import buffers
from sparseloom.data.cells.ids import Bags, IdColumn, write_ids
from sparseloom.data.examples import Examples, join_bag_fields
from sparseloom.data.features.crosses import append_crosses, count_pairs
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.text import count_words_and_pairs
from sparseloom.data.features.time import write_part
from sparseloom.data.joins import Join
from sparseloom.data.schema import Schema
from sparseloom.kernels.parse.buckets import bucketize_columns
from sparseloom.kernels.parse.encode import Use
from sparseloom.kernels.parse.request_cells import PlainFields, encode_plain
from sparseloom.serving.lookups import Lookups
from sparseloom.serving.requests import Instances

MIN_SHARING_INSTANCES = 32
"""With fewer, encoding the context by itself costs more than it saves."""
_MOST_CACHED_SPLITS = 64


class Encoded(NamedTuple):
    """A request's instances as examples without labels."""

    examples: Examples
    is_shared: Array | None
    """[fields] of bool: those that are known to be the same in all examples. None if there are none."""


class _ColumnGroup:
    """Some columns' names, places and edges. If they are read alike, the first one's feature can stand for all."""

    def __init__(self, features: Sequence[Feature], places: Ints) -> None:
        self.feature = features[0]
        self.places = places
        """Each column's place among the fields of its kind, which is one-hot or bag."""
        self.names = [feature.column for feature in features]
        # Numeric column c has the bucket edges `edges[edge_offsets[c] : edge_offsets[c + 1]]`.
        self.edges: Floats = np.concatenate([feature.edge_array for feature in features])
        self.edge_offsets: Ints = np.cumsum([0, *(len(feature.edges) for feature in features)])


class _PlainGroup:
    """One-hot fields of any rules, which need no look at those while their cells are plain."""

    def __init__(self, features: Sequence[Feature], places: Ints) -> None:
        group = _ColumnGroup(features, places)
        uses = np.array([_plain_use(feature) for feature in features], np.int64)
        self._names = group.names
        self._fields = PlainFields(uses, places, group.edges, group.edge_offsets)

    def write(self, instances: Instances, fields: "_Fields", is_written: Array) -> bool:
        """Write the fields whose cells are all plain, and mark their places. Return whether that was all of them."""
        content, offsets = buffers(instances.cells(self._names))
        scratch = np.empty(len(instances), np.float32)
        present = fields.present.view(np.uint8)
        num_written = encode_plain(content, offsets, self._fields, scratch, fields.ids, present, is_written)
        return num_written == len(self._names)


def _plain_use(feature: Feature) -> Use | None:
    """Return what a one-hot field's plain cells become, or None if even those depend on its rules."""
    if feature.weighted or feature.drops_values or feature.dates is not None:
        return None
    return Use.NUMBER if feature.is_second_reading else feature.use


class _Reading(NamedTuple):
    """Some fields that are encoded in one pass."""

    plain: _PlainGroup | None
    plain_groups: list[_ColumnGroup]
    """The same fields, for when a cell isn't plain."""
    other_groups: list[_ColumnGroup]
    inputs: set[str]
    """The columns that they are made from, whether a request, a joined file or a history brings those."""


class _Split(NamedTuple):
    """A model's fields, by whether a request's instances can differ in them."""

    shared: _Reading
    varying: _Reading
    is_shared: Array | None


class _Fields(NamedTuple):
    """Where encoded fields are put. Those of one instance stand for all."""

    ids: Array  # [one-hot fields, instances]
    present: Array
    bags: dict[int, tuple[Bags, Floats]]  # By their places among the bag fields.


class Encoder:
    """Turns `Instances` into the `Examples` that a model's schema would make of the same cells in a file."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.columns = schema.feature_columns
        """The columns that a request needs."""
        self._features = schema.column_features
        self._crosses = schema.crosses
        self._lookups = Lookups(schema)
        self.optional_columns = self._lookups.optional_columns
        """Those that it may have too."""

        self._is_bag = np.array([feature.weighted for feature in self._features])
        self._bag_fields = int(self._is_bag.sum())
        self._places = np.where(self._is_bag, self._is_bag.cumsum(), (~self._is_bag).cumsum()) - 1
        self._inputs = [self._lookups.inputs_of(feature.column) for feature in self._features]
        self._may_be_plain = [each.column in self.columns and _plain_use(each) is not None for each in self._features]
        self._unsplit = _Split(self._reading([]), self._reading(range(len(self._features))), is_shared=None)
        self._splits: dict[frozenset[str], _Split] = {}

    def _split(self, instances: Instances) -> _Split:
        """Return which fields to encode once. Clients send few kinds of request, so that is seldom worked out."""
        if len(instances) < MIN_SHARING_INSTANCES:
            return self._unsplit
        varying_columns = instances.varying_columns
        split = self._splits.get(varying_columns)
        if split is None:
            is_shared = [inputs.isdisjoint(varying_columns) for inputs in self._inputs]
            shared = self._reading(field for field, flag in enumerate(is_shared) if flag)
            varying = self._reading(field for field, flag in enumerate(is_shared) if not flag)
            is_shared += [all(is_shared[field] for field in fields) for fields in self._crosses]
            split = _Split(shared, varying, np.array(is_shared) if shared.inputs else None)
            if len(self._splits) >= _MOST_CACHED_SPLITS:
                self._splits.clear()
            self._splits[varying_columns] = split
        return split

    def _reading(self, fields: Iterable[int]) -> _Reading:
        read = [field for field in fields if self._features[field].role != "position"]
        plain = [field for field in read if self._may_be_plain[field]]
        others = [field for field in read if not self._may_be_plain[field]]
        return _Reading(
            plain=_PlainGroup([self._features[field] for field in plain], self._places[plain]) if plain else None,
            plain_groups=self._groups(plain),
            other_groups=self._groups(others),
            inputs=set().union(*(self._inputs[field] for field in read)),
        )

    def _groups(self, fields: Iterable[int]) -> list[_ColumnGroup]:
        """Return some fields in groups that are read alike. A list, a text or a joined column is alone."""
        groups: dict[object, list[int]] = {}
        for field in fields:
            feature = self._features[field]
            key: object = field
            if feature.column in self.columns and not feature.is_list and feature.role != "text":
                key = (feature.role, feature.transform, feature.rules, feature.source is None, feature.dates)
            if feature.time_part is not None:
                key = "time"
            groups.setdefault(key, []).append(field)
        return [_ColumnGroup([self._features[field] for field in each], self._places[each]) for each in groups.values()]

    def encode(self, instances: Instances) -> Encoded:
        """Return the instances as examples, or raise `BadRequest`."""
        instances.id_budget.spend(len(instances) * len(self._schema.features))
        joins = self._lookups.joins_for(instances)
        shape = (len(self._is_bag) - self._bag_fields, len(instances))
        fields = _Fields(np.zeros(shape, np.uint64), np.zeros(shape, bool), {})  # A position stays blank.

        split = self._split(instances)
        if split.is_shared is not None:
            self._write(split.shared, instances.context_alone(), joins, fields)
            for place, (bags, weights) in fields.bags.items():
                repeated = Bags(bags.lengths.repeat(len(instances)), np.tile(bags.ids, len(instances)))
                fields.bags[place] = (repeated, np.tile(weights, len(instances)))
        self._write(split.varying, instances, joins, fields)
        instances.require(self._lookups.needed_columns(joins, instances))

        bag_offsets, bag_ids, bag_weights = join_bag_fields([fields.bags[place] for place in range(self._bag_fields)])
        examples = Examples(
            is_bag=self._is_bag,
            ids=fields.ids,
            present=fields.present,
            bag_offsets=bag_offsets,
            bag_ids=bag_ids,
            bag_weights=bag_weights,
            labels=np.empty((len(instances), 0), np.float32),
            weights=np.ones(len(instances), np.float32),
        )
        for crossed in self._crosses:
            instances.id_budget.spend(count_pairs(examples, crossed))
        return Encoded(append_crosses(examples, self._crosses) if self._crosses else examples, split.is_shared)

    def _write(self, reading: _Reading, instances: Instances, joins: Sequence[Join], fields: _Fields) -> None:
        """Encode some of the fields."""
        joined = self._lookups.columns(joins, instances, reading.inputs)
        groups = reading.other_groups
        is_written = np.zeros(len(fields.ids), np.bool_)
        if reading.plain and not reading.plain.write(instances, fields, is_written):
            groups = [group for group in reading.plain_groups if not is_written[group.places].all()] + groups

        for group in groups:
            cells = self._cells(group, instances, joined)
            try:
                if group.feature.weighted:
                    encoded = self._encode_bags(group, cells, instances)
                    fields.bags.update(zip(group.places.tolist(), encoded, strict=True))
                else:
                    column = self._encode_time(cells) if group.feature.time_part else self._encode_one_hot(group, cells)
                    fields.ids[group.places] = column.ids.reshape(-1, len(instances))
                    fields.present[group.places] = column.present.reshape(-1, len(instances))
            except BadCell as error:
                raise self._lookups.refusal(error, cells, group.names, instances) from None

    def _cells(self, group: _ColumnGroup, instances: Instances, joined: dict[str, pa.Array]) -> pa.Array:
        """Return a group's cells, with all instances' for one column before those for the next."""
        feature = group.feature
        if feature.column in joined:
            cells = joined[feature.column]
        elif feature.is_list:
            cells = instances.lists(feature)
        elif feature.time_part is not None:  # All the parts are of one column, which is read once.
            cells = instances.cells([feature.column])
        else:
            cells = instances.cells(group.names)

        if feature.vector_size:  # A blank vector takes as much room as any other.
            uncounted = len(cells) * feature.vector_size - len(cells.values)
            instances.id_budget.spend(max(uncounted, 0))
        return cells

    def _encode_time(self, cells: pa.Array) -> IdColumn:
        """Return the hour and the weekday, or whichever of them the model has, as [parts, instances]."""
        assert self._schema.time is not None
        instants = self._schema.time.instants(cells)
        parts = [feature.time_part for feature in self._features if feature.time_part]
        columns = IdColumn(np.zeros((len(parts), len(cells)), np.uint64), np.zeros((len(parts), len(cells)), bool))
        for place, part in enumerate(parts):
            write_part(instants, part, IdColumn(columns.ids[place], columns.present[place]))
        return columns

    def _encode_one_hot(self, group: _ColumnGroup, cells: pa.Array) -> IdColumn:
        column = IdColumn(np.empty(len(cells), np.uint64), np.empty(len(cells), bool))
        if group.feature.role == "categorical":
            write_ids(cells, group.feature.rules, column)
        else:  # The numbers are parsed together, but each column has its own buckets.
            values = group.feature.numbers(cells, self._schema.decimal)
            bucketize_columns(values, group.edges, group.edge_offsets, column.ids)
            column.present.fill(True)
        return column

    def _encode_bags(self, group: _ColumnGroup, cells: pa.Array, instances: Instances) -> list[tuple[Bags, Floats]]:
        """Return each column's bags and weights. Only numbers, which have one id a cell, are grouped with others."""
        feature = group.feature
        if feature.role == "text":  # A joined file's text may come in every instance.
            instances.id_budget.spend(count_words_and_pairs(cells, feature.rules))
        if feature.is_list or feature.role == "text":
            bags, id_weights = feature.encode(cells, self._schema.decimal)
            assert id_weights is not None
            return [(bags, id_weights)]

        values = feature.numbers(cells, self._schema.decimal)
        ids = np.empty((len(group.names), len(values) // len(group.names)), np.uint64)
        bucketize_columns(values, group.edges, group.edge_offsets, ids.reshape(-1))
        weights = np.nan_to_num(feature.transform_values(values), nan=1).reshape(ids.shape)
        lengths = np.ones(ids.shape[1], np.uint32)
        return [
            (Bags(lengths, column_ids), column_weights) for column_ids, column_weights in zip(ids, weights, strict=True)
        ]
