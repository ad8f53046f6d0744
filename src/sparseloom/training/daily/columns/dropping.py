"""A run's settings and schema without some columns, or with one under another name. No data is read."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sparseloom.config.histories import items_by_history
from sparseloom.config.job import Job
from sparseloom.config.whole_numbers import BUCKETS
from sparseloom.data.features.crosses import cross_name
from sparseloom.data.features.feature import Feature
from sparseloom.data.join_files import parse_join
from sparseloom.data.joins import Join
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.retrieval.catalogue import Catalogue
from sparseloom.training.daily.columns.flags import STORED_LISTS
from sparseloom.training.state import RunState

_LISTS = (*STORED_LISTS, "frozen")


def dropped(state: RunState, names: Collection[str], source: Source) -> RunState:
    """Return the state without these features, and without the buckets, parts of a time and crosses made of them.

    A column that a join or a history needs goes on being read for that. So does the group, if `source` has it.
    """
    schema = state.encoding
    job = state.job
    for name in names:
        _check_may_go(name, schema)

    gone = {feature.name for feature in schema.features if feature.name in names or feature.column in names}
    gone |= {feature.name for feature in schema.features if not gone.isdisjoint(feature.crossed)}
    features = tuple(feature for feature in schema.features if feature.name not in gone)
    kept = {feature.name for feature in features}

    history_flags = tuple(text for text in job.history if not kept.isdisjoint(_histories_of(job, text)))
    items = {item for text in history_flags for item in _histories_of(job, text).values()}
    histories = tuple(
        history
        for history in schema.histories
        if history.name in kept or (history.label is None and history.item in items)
    )
    changes: dict[str, Any] = {"features": features, "histories": histories}
    settings: dict[str, Any] = {"history": history_flags}
    if job.time in names:
        changes["time"] = None
        settings |= {"time": None, "date_order": None}
    if job.group is not None and job.group in names and not schema.can_read(job.group, source):
        changes["group"] = None
        settings["group"] = None
    if schema.retrieval is not None:
        of_item = tuple(name for name in schema.retrieval.item_features if name in kept)
        changes["retrieval"] = schema.retrieval.model_copy(update={"item_features": of_item})
    schema = schema.model_copy(update=changes)

    joins = _joins_in_use(schema)
    keys = {*(join.key for join in joins), *(name for history in histories for name in history.columns)}
    settings |= {key: tuple(name for name in getattr(job, key) if name not in gone) for key in _LISTS}
    settings["fold"] = tuple(name for name in job.fold if name in kept or name in keys)
    settings["join"] = _join_flags_in_use(job.join, schema.joins, joins)
    settings["columns"] = {name: column for name, column in job.columns.items() if name in kept}
    return with_features(state, job.model_copy(update=settings), schema.model_copy(update={"joins": joins}))


def with_features(state: RunState, job: Job, schema: Schema) -> RunState:
    """Return the state with this schema, and with the job's lists and the guesses made to follow its features."""
    names = [feature.name for feature in schema.features]
    settings = {
        "features": tuple(names),
        "columns": {name: job.columns[name] for name in names},
        "cross": tuple(feature.crossed for feature in schema.features if feature.crossed),
    }
    guesses = {key: [name for name in getattr(state.guesses, key) if name in names] for key in ("roles", "unsettled")}
    return state.model_copy(
        update={
            "job": job.model_copy(update=settings),
            "encoding": schema,
            "guesses": state.guesses.model_copy(update=guesses),
        }
    )


def _check_may_go(name: str, schema: Schema) -> None:
    needed = {label.name: "a label" for label in schema.labels}
    if schema.weight is not None:
        needed[schema.weight] = "the examples' weight"
    if schema.retrieval is not None:
        retrieval = schema.retrieval
        needed |= {retrieval.user: "the --user", retrieval.item: "the --item", retrieval.history: "the user's tower"}
    needed |= {history.time.name: "the time of the histories" for history in schema.histories if history.time}
    if name in needed:
        raise InputError(f'--drop-columns names "{name}", which is {needed[name]}. Only a new run can do without it.')


def _histories_of(job: Job, text: str) -> dict[str, str]:
    return items_by_history(job.model_copy(update={"history": (text,)}), job.label)


def _joins_in_use(schema: Schema) -> tuple[Join, ...]:
    """Return the joins with only the columns that are still read. Their tables are yet to be read again."""
    used = set(schema.model_copy(update={"joins": ()}).columns)
    joins: list[Join] = []
    for join in reversed(schema.joins):
        columns = tuple(name for name in join.columns if name in used)
        if columns:
            joins.insert(0, join.model_copy(update={"columns": columns}))
            used.add(join.key)
    return tuple(joins)


def _join_flags_in_use(flags: Sequence[str], before: Sequence[Join], now: Sequence[Join]) -> tuple[str, ...]:
    """Return the flags but for those whose key no longer brings anything, so that their files may be deleted."""
    unused_keys = {join.key.casefold() for join in before} - {join.key.casefold() for join in now}
    return tuple(text for text in flags if parse_join(text).key.casefold() not in unused_keys)


def renamed(state: RunState, new_names: Mapping[str, str]) -> RunState:
    """Return the state with some columns under new names. They and what is made of them keep their tables."""
    schema = state.encoding
    job = state.job
    for old, new in new_names.items():
        _check_may_be_renamed(old, new, state)

    names = dict(new_names) | {old + BUCKETS: new + BUCKETS for old, new in new_names.items()}
    features = []
    columns = {}
    for feature in schema.features:
        crossed = tuple(names.get(part, part) for part in feature.crossed)
        name = cross_name(crossed) if crossed else names.get(feature.name, feature.name)
        names[feature.name] = name
        source = feature.source and names.get(feature.source, feature.source)
        features.append(Feature(**{**dict(feature), "name": name, "source": source, "crossed": crossed}))
        column = job.columns[feature.name]
        if name != feature.name:
            column = column.model_copy(update={"table": column.table or feature.name})
        columns[name] = column

    def under_new_names(old_names: Sequence[str]) -> tuple[str, ...]:
        return tuple(names.get(name, name) for name in old_names)

    def with_new_names(catalogue: Catalogue | None) -> Catalogue | None:
        if catalogue is None:
            return None
        cells = catalogue.cells.rename_columns(list(under_new_names(catalogue.cells.schema.names)))
        return Catalogue.of(catalogue.ids, catalogue.counts, cells)

    settings: dict[str, Any] = {key: under_new_names(getattr(job, key)) for key in _LISTS}
    settings |= {"columns": columns, "group": job.group and names.get(job.group, job.group)}
    changes: dict[str, Any] = {
        "features": tuple(features),
        "group": schema.group and names.get(schema.group, schema.group),
    }
    if schema.retrieval is not None:
        of_item = under_new_names(schema.retrieval.item_features)
        changes["retrieval"] = schema.retrieval.model_copy(update={"item_features": of_item})
    guesses = {key: list(under_new_names(getattr(state.guesses, key))) for key in ("roles", "unsettled")}
    state = state.model_copy(
        update={
            "guesses": state.guesses.model_copy(update=guesses),
            "catalogue": with_new_names(state.catalogue),
            "user_profiles": with_new_names(state.user_profiles),
        }
    )
    return with_features(state, job.model_copy(update=settings), schema.model_copy(update=changes))


def _check_may_be_renamed(old: str, new: str, state: RunState) -> None:
    schema = state.encoding
    if new in schema.columns or new in state.job.columns:
        raise InputError(f'--add-columns would rename "{old}" to "{new}", but the run reads that column already.')
    uses = {feature.name: "made from other columns" for feature in schema.features if feature.crossed or feature.source}
    uses |= {feature.name: "a position" for feature in schema.features if feature.role == "position"}
    uses |= dict.fromkeys(state.job.counts, "in --counts")
    uses |= {name: "part of a --join" for join in schema.joins for name in (join.key, *join.columns)}
    uses |= {name: "part of a history" for history in schema.histories for name in (history.name, *history.columns)}
    if schema.time is not None:
        uses[schema.time.name] = "the --time"
    if old in uses:
        raise InputError(
            f'"{old}" can\'t be renamed in place, as it is {uses[old]}. Keep its old name in the data, or put it in '
            "--drop-columns and the new one in --add-columns."
        )
