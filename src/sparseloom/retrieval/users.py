"""Users as the examples that their tower takes. The item's fields are left blank."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom.data.bad_rows import BadRows, Locate, column_errors
from sparseloom.data.cells.ids import Bags, to_bags
from sparseloom.data.examples import Examples
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.history import Queries
from sparseloom.data.joins import Join, source_columns
from sparseloom.data.schema import Schema
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.retrieval.item_sets import NO_ITEM


class Users(NamedTuple):
    """Some users, each as of some time."""

    examples: Examples
    recent: Bags
    """The items that their tower is given."""
    seen: Bags
    """All that they have had. Some may repeat."""


@contextmanager
def without_flags() -> Iterator[None]:
    """Keep a bad cell's error from advising flags that only a new run takes."""
    try:
        yield
    except BadRows as error:
        raise error.without_advice() from None


class UserEncoder:
    """Encodes users by a two-tower model's schema. For a column that isn't given, it takes what the model has stored.

    Args:
        schema: The model's.
        user_profiles: Each user's newest values of the log's own columns for the user's tower, if it has any.
    """

    def __init__(self, schema: Schema, user_profiles: Catalogue | None = None) -> None:
        assert schema.retrieval is not None
        self.retrieval = retrieval = schema.retrieval
        [self.history] = schema.histories
        self._user_profiles = user_profiles

        of_item = {retrieval.item, *retrieval.item_features}
        self._is_users_field = np.array([feature.name not in of_item for feature in schema.features])
        self._is_bag = np.array([feature.weighted for feature in schema.features])
        self._schema = _for_features(schema, [each for each in schema.features if each.name not in of_item])
        self._history_field = [feature.name for feature in self._schema.features].index(retrieval.history)

        own_columns = [feature.column for feature in self._schema.column_features]
        columns = [retrieval.user, retrieval.history, *own_columns, *source_columns(schema.joins, own_columns)]
        self.user_columns = list(dict.fromkeys(columns))
        """Those that may describe a user: the user's own, the history, and then the features and their keys."""
        joined = {name for join in schema.joins for name in join.columns}
        self._needed_columns = [name for name in self._schema.columns if name not in joined]

    @without_flags()
    def users(self, chunk: Chunk, locate: Locate) -> Users:
        """Encode rows of some of the `user_columns`, as of now. A blank cell stands for what the model has stored."""
        users = self.users_at(chunk, self._as_of_now(chunk, locate), locate)
        if self.retrieval.history not in chunk.batch.schema.names:
            return users
        with column_errors("column", self.retrieval.history, chunk, locate) as sent:
            return users._replace(seen=joined_bags(users.seen, to_bags(sent, rules=self.history.item_rules)))

    def in_parts(self, chunks: Iterable[Chunk], locate: Locate, num_items: int) -> Iterator[Chunk]:
        """Yield the same rows, so few at a time that all their users' seen items fit in bounded memory."""
        for chunk in chunks:
            for part in self.history.in_parts(self._as_of_now(chunk, locate).users, num_items):
                yield Chunk(chunk.batch[part], chunk.rows[part])

    @without_flags()
    def _as_of_now(self, chunk: Chunk, locate: Locate) -> Queries:
        names = [name for name in chunk.batch.schema.names if name == self.retrieval.user]
        return self.history.queries(Chunk(chunk.batch.select(names), chunk.rows), locate)

    def users_at(self, chunk: Chunk, queries: Queries, locate: Locate) -> Users:
        """Encode users as they were at the queries' times."""
        examples = self._examples_at(chunk, queries, locate)
        return Users(
            self._with_blank_item(examples), recent=examples.field(self._history_field), seen=self.seen(queries)
        )

    @without_flags()
    def encode(self, chunk: Chunk, locate: Locate) -> Examples:
        """Return only the users' own fields. A `Source` tells by this which of its rows are bad."""
        return self._examples_at(chunk, self._as_of_now(chunk, locate), locate)

    def _examples_at(self, chunk: Chunk, queries: Queries, locate: Locate) -> Examples:
        columns = dict(zip(chunk.batch.schema.names, chunk.batch.columns, strict=True))
        if self.retrieval.history in columns:
            with column_errors("column", self.retrieval.history, chunk, locate) as sent:
                columns[self.retrieval.history] = self.history.lists(queries, sent)
        else:
            columns[self.retrieval.history] = self.history.lists(queries)
        columns |= self._profile_columns(queries, columns)

        blanks = dict.fromkeys(self._needed_columns, pa.nulls(len(chunk.rows), pa.string()))
        return self._schema.encode(Chunk(pa.record_batch(blanks | columns), chunk.rows), locate)

    def seen(self, queries: Queries) -> Bags:
        """Return the distinct items of each user's stored events before the query's time."""
        found = self.history.seen(queries.users[queries.present], queries.times[queries.present])
        lengths = np.zeros(len(queries.users), np.uint32)
        lengths[queries.present] = found.lengths
        return Bags(lengths, found.ids)

    def _profile_columns(self, queries: Queries, sent: dict[str, pa.Array]) -> dict[str, pa.Array]:
        """Return the users' stored values, except where others have been sent."""
        if self._user_profiles is None:
            return {}
        indices = self._user_profiles.indices_of(queries.users)
        profiles = self._user_profiles.cells.take(pa.array(indices, mask=(indices == NO_ITEM) | ~queries.present))
        columns = {}
        for name in profiles.schema.names[1:]:
            stored = profiles[name]
            columns[name] = self._schema.overlay_of(name).apply(sent[name], stored) if name in sent else stored
        return columns

    def _with_blank_item(self, examples: Examples) -> Examples:
        """Return examples of the user's fields as examples of all the model's."""
        is_users_column = self._is_users_field[~self._is_bag]
        ids = np.zeros((len(is_users_column), len(examples)), np.uint64)
        ids[is_users_column] = examples.ids
        present = np.zeros(ids.shape, bool)
        present[is_users_column] = examples.present

        is_users_bag = self._is_users_field[self._is_bag]
        lengths = np.zeros((len(is_users_bag), len(examples)), np.uint32)
        lengths[is_users_bag] = examples.bag_lengths
        offsets = np.append(np.uint32(0), lengths.cumsum(dtype=np.uint32))
        return replace(examples, is_bag=self._is_bag, ids=ids, present=present, bag_offsets=offsets)


def _for_features(schema: Schema, features: list[Feature]) -> Schema:
    """Return the schema that reads only some features, and takes a history as a plain column.

    A request for one user is nearly all overhead, so it shouldn't pay for the item's fields.
    """
    needed = {feature.column for feature in features}
    joins: list[Join] = []
    for join in reversed(schema.joins):  # A join's key may itself come from an earlier one.
        if needed.intersection(join.columns):
            needed.add(join.key)
            joins.insert(0, join.with_sent(map(schema.overlay_of, join.columns)))
    time = schema.time if any(feature.time_part for feature in features) else None
    return Schema(features=tuple(features), labels=(), time=time, joins=tuple(joins), decimal=schema.decimal)


def joined_bags(first: Bags, second: Bags) -> Bags:
    """Return each bag of the first followed by that of the second."""
    bags = np.arange(len(first.lengths))
    order = np.argsort(np.append(bags.repeat(first.lengths), bags.repeat(second.lengths)), kind="stable")
    return Bags(first.lengths + second.lengths, np.append(first.ids, second.ids)[order])
