"""The columns that a request needn't send, as they are looked up in the model's joined files and histories."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparseloom.data.bad_rows import BadCell
from sparseloom.data.features.feature import Feature
from sparseloom.data.histories.events import NOW
from sparseloom.data.histories.history import History, Queries
from sparseloom.data.joins import Join, source_columns
from sparseloom.data.schema import Schema
from sparseloom.serving.limits import BadRequest, bad_cell
from sparseloom.serving.requests import Instances

Result = TypeVar("Result")


class Lookups:
    """Finds a request's joined columns and histories. A value that it sends for one is newer, and wins."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._columns = schema.feature_columns
        self._histories = schema.used_histories
        features = schema.column_features
        self._scored_columns = [feature.column for feature in features if feature.role != "position"]
        self._list_features = {feature.column: feature for feature in features if feature.is_list}

        joined_columns = [name for join in schema.joins for name in join.columns]
        self._overlays = {name: schema.overlay_of(name) for name in joined_columns}

        history_times = [history.time.name for history in self._histories if history.time]
        used = {*self._scored_columns, *(join.key for join in schema.joins)}
        used |= {*history_times, *(history.user for history in self._histories)}
        self.optional_columns = [name for name in joined_columns if name in used]
        """Those that a request may have, beside those that it needs."""
        for name in (*(history.name for history in self._histories), *history_times):
            if name not in (*self._columns, *self.optional_columns):
                self.optional_columns.append(name)

    def inputs_of(self, column: str) -> set[str]:
        """Return a column and those by which it is looked up."""
        keys = [join.key for join in self._schema.joins if column in join.columns]
        for history in self._histories:
            if history.name == column:
                keys += [history.user, history.time.name] if history.time else [history.user]
        return {column}.union(*(self.inputs_of(key) for key in keys if key != column))

    def joins_for(self, instances: Instances) -> list[Join]:
        """Return the joins that a request can't do without."""
        return [join for join in self._schema.joins if not self._is_replaced(join, instances)]

    def needed_columns(self, joins: Sequence[Join], instances: Instances) -> list[str]:
        """Return those that a request must have. A history's user stands for it, unless the request has a history."""
        if len(joins) == len(self._schema.joins) and not self._histories:
            return self._columns
        sent = {history.item for history in self._histories if instances.has(history.name)}
        names = [name for name in self._scored_columns if all(name != history.name for history in self._histories)]
        users = [history.user for history in self._histories if history.item not in sent]
        return source_columns(joins, [*names, *users])

    def columns(self, joins: Sequence[Join], instances: Instances, wanted: set[str]) -> dict[str, pa.Array]:
        """Return those of the `wanted` columns that are looked up."""
        columns = self._joined_columns(joins, instances, wanted)
        for history in self._histories:
            if history.name in wanted:
                columns[history.name] = self._history_column(history, instances, columns)
        return columns

    def refusal(self, error: BadCell, cells: pa.Array, names: list[str], instances: Instances) -> BadRequest:
        """Return the refusal of a bad cell in a group. A joined file's cell is blamed on the request's key."""
        column, instance = divmod(error.position, len(instances))
        name = names[column]
        if not instances.has(name):
            name = source_columns(self._schema.joins, [name])[0]
        return bad_cell(error, cells, instances.field(name, instance))

    # Histories

    def _history_column(self, history: History, instances: Instances, joined: dict[str, pa.Array]) -> pa.Array:
        """Return the histories that the request has, and else its users' stored ones, as of its time or else of now."""

        def read(name: str, convert: Callable[[pa.Array], Result], cells: pa.Array | None = None) -> Result:
            if cells is None:
                cells = joined[name] if name in joined else instances.cells([name])
            try:
                return convert(cells)
            except BadCell as error:
                raise self.refusal(error, cells, [name], instances) from None

        users = read(history.user, history.user_ids)
        times = np.full(len(instances), NOW)
        if history.time and (instances.has(history.time.name) or history.time.name in joined):
            times = read(history.time.name, history.times)
        queries = Queries(users.ids, users.present, times)

        if instances.has(history.name):
            sent = instances.lists(self._list_features[history.name])
            lists = read(history.name, partial(history.lists, queries), sent)
            looked_up = lists.filter(sent.is_null())
        else:
            lists = looked_up = history.lists(queries)
        instances.id_budget.spend(len(looked_up.values))
        return lists

    # Joined files

    def _is_replaced(self, join: Join, instances: Instances) -> bool:
        """Return whether the request has all that a file would bring, and so can do without its key."""
        if join.key not in self._columns or instances.has(join.key):
            return False
        return all(instances.has(name) for name in join.columns if name in self.optional_columns)

    def _joined_columns(self, joins: Sequence[Join], instances: Instances, wanted: set[str]) -> dict[str, pa.Array]:
        """Return those of some columns that files bring, with the request's own values where it has any."""
        joined: dict[str, pa.Array] = {}
        for join in joins:
            names = [name for name in join.columns if name in wanted and name in self.optional_columns]
            if not names:
                continue
            if join.key in joined:
                keys = joined[join.key]
            elif join.key in self._columns or join.key in self.optional_columns:
                keys = instances.cells([join.key])
            else:
                continue

            try:
                matches = join.match_keys(keys)
            except BadCell as error:
                raise self.refusal(error, keys, [join.key], instances) from None
            for name in names:
                joined[name] = self._joined_column(name, join.batch[name], matches, instances)
        return joined

    def _joined_column(self, name: str, file_column: pa.Array, matches: pa.Array, instances: Instances) -> pa.Array:
        """Return one joined column. `matches` has each instance's line in the file, or null."""
        feature = self._list_features.get(name)
        if feature is None:
            cells = file_column.take(matches)
        else:
            cells = _joined_lists(feature, file_column, matches, instances)
        if not instances.has(name):
            return cells
        sent = instances.cells([name]) if feature is None else instances.lists(feature)
        return self._overlays[name].apply(sent, cells)


def _joined_lists(feature: Feature, file_column: pa.Array, matches: pa.Array, instances: Instances) -> pa.Array:
    """Return a file's lists for the instances.

    One key can bring a long list to every instance, so the lists are counted before they are repeated.
    """
    distinct = matches.dictionary_encode()
    lists = feature.split(file_column.take(distinct.dictionary))
    lengths = pc.list_value_length(lists).take(distinct.indices)
    instances.id_budget.spend(pc.sum(lengths).as_py() or 0)
    return lists.take(distinct.indices)
