"""Where one checkpoint can hold the ids of a column."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sparseloom.data.cells.rules import DEFAULT_RULES, CellRules
from sparseloom.data.features.feature import Feature
from sparseloom.data.schema import Schema
from sparseloom.errors import choices
from sparseloom.store.spec import RESERVED, WIDE
from sparseloom.training.state import RunState

_ID_ROLES = ("categorical", "multi", "weighted", "sequence")
_KINDS = {"numeric": "numbers", "vector": "vectors", "text": "the words of a text", "position": "positions"}


class Cross(NamedTuple):
    """A cross that has the column as one of its parts."""

    table: str
    part_tables: tuple[str, ...]
    part: int
    """Which of the parts that is."""
    rules: CellRules


class Places(NamedTuple):
    """For `user`, in a run with `--sequence friends:user --cross user,item`:

    columns   {"user", "friends"}
    tables    {("user", RULES)}
    crosses   {Cross("user*item", ("user", "item"), 0, RULES)}
    """

    columns: set[str]
    """The column and all that have the same ids. Joined files, catalogues and histories go by these."""
    tables: set[tuple[str, CellRules]]
    """Each with the rules of a column that reads it. Its wide twin and its waiting ids go with it."""
    crosses: set[Cross]
    has_sample_lists: bool = False
    """Whether the diagnostics may show their items, as a two-tower model's do."""

    @property
    def table_names(self) -> set[str]:
        return {name for name, _ in self.tables} | {cross.table for cross in self.crosses}

    @property
    def is_empty(self) -> bool:
        return not (self.columns or self.tables)


def names_of(column: str, states: Iterable[RunState | None]) -> list[str]:
    """Return a column's name, and then the others that its ids have in any of a run's checkpoints, the nearest first.

    Those come from renamings, and from a shared table, which outlasts a column that is dropped.
    """
    pairs: list[tuple[str, str]] = []
    for state in filter(None, states):
        pairs += [pair for change in state.column_changes for pair in change.renamed.items()]
        pairs += [(name, settings.table) for name, settings in state.job.columns.items() if settings.table]
    same_ids = dict.fromkeys(pairs)

    names = [column]
    for name in names:  # It grows meanwhile.
        for pair in same_ids:
            if _named(name, pair):
                names += [other for other in pair if other not in names]
    return names


def places_of(names: Sequence[str], state: RunState | None, tables: Collection[str]) -> Places:
    """Return the places of a column, by the first of its names that this checkpoint knows.

    `state` is None for a store that was saved alone.
    """
    candidates = [_places_by_name(name, state, tables) for name in names]
    return next((places for places in candidates if not places.is_empty), candidates[0])


def _places_by_name(column: str, state: RunState | None, tables: Collection[str]) -> Places:
    """Return the places of a column, or of a table by that name."""
    if state is None:
        return Places(set(), {(name, DEFAULT_RULES) for name in _named(column, _own_tables(tables))}, set())

    schema = state.encoding
    table_of = {name: settings.table or name for name, settings in state.job.columns.items()}
    id_features = [feature for feature in schema.features if _has_ids(feature)]
    columns = _named(column, _id_columns(schema))
    if not columns:
        shared = _named(column, table_of.values())
        columns = {feature.name for feature in id_features if table_of[feature.name] in shared}
    columns = _with_like_columns(columns, schema, {feature.name: table_of[feature.name] for feature in id_features})

    own_features = {feature.name: feature for feature in id_features if feature.name in columns}
    own_tables = {(table_of[name], feature.rules) for name, feature in own_features.items()}
    unread_tables = set(_own_tables(tables)) - set(table_of.values())
    own_tables |= {(name, schema.rules_of(name)) for name in _named(column, unread_tables)}

    crosses = {
        Cross(table_of[cross.name], tuple(table_of[name] for name in cross.crossed), part, own_features[name].rules)
        for cross in schema.features
        for part, name in enumerate(cross.crossed)
        if name in own_features
    }
    retrieval = schema.retrieval
    has_sample_lists = retrieval is not None and not columns.isdisjoint([retrieval.user, retrieval.item])
    return Places(columns, own_tables, crosses, has_sample_lists)


def why_none(column: str, state: RunState | None, tables: Collection[str]) -> str:
    """Return what follows a folder's name in the error for a column that has no places."""
    if state is None:
        return f'has no table "{column}". {choices(column, _own_tables(tables))}'

    histories = {history.name for history in state.encoding.histories}
    id_columns = [name for name in _id_columns(state.encoding) if name not in histories]
    advice = f"Name a column of ids. {choices('', id_columns)}"
    for feature in state.encoding.features:
        if not _named(column, [feature.name]):
            continue
        if feature.crossed:
            return f'makes "{column}" from {" and ".join(feature.crossed)}. Name the one that has the ids.'
        kind = _KINDS.get(feature.role, "a part of the time")
        return f'reads "{column}" as {kind}, so it keeps nothing by that column\'s cells. {advice}'
    if _named(column, [*state.known_columns, *state.encoding.columns]):
        return f"doesn't read \"{column}\" as ids, so it keeps nothing by that column's cells. {advice}"
    return f'has no column "{column}". {choices(column, id_columns)}'


def _has_ids(feature: Feature) -> bool:
    """Return whether a feature's ids are those of its cells."""
    return feature.role in _ID_ROLES and not feature.crossed and feature.time_part is None


def _id_columns(schema: Schema) -> list[str]:
    names = [feature.name for feature in schema.features if _has_ids(feature)]
    names += [join.key for join in schema.joins]
    names += [name for history in schema.histories for name in (history.user, history.item)]
    return list(dict.fromkeys(names))


def _with_like_columns(columns: set[str], schema: Schema, table_of: dict[str, str]) -> set[str]:
    """Add the columns that share a table with these, and those that are their histories or whose histories they are."""
    groups = [{name for name in table_of if table_of[name] == table} for table in set(table_of.values())]
    groups += [{history.name, history.item} for history in schema.histories]
    while True:
        grown = columns.union(*(group for group in groups if group & columns))
        if grown == columns:
            return columns
        columns = grown


def _own_tables(tables: Collection[str]) -> list[str]:
    """Return the tables that a user can name, without the wide twins."""
    is_twin = {name: name.endswith(WIDE) and name.removesuffix(WIDE) in tables for name in tables}
    return [name for name in tables if not name.startswith(RESERVED) and not is_twin[name]]


def _named(given: str, names: Iterable[str]) -> set[str]:
    """Return the name that was meant: this very one, or else this in another case."""
    matches = {name for name in names if name.casefold() == given.casefold()}
    return {given} if given in matches else matches
