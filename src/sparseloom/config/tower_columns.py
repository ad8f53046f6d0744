"""From a job's settings and a survey of its log to the columns of each tower."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparseloom import notices
from sparseloom.config.features import LIST_ROLES
from sparseloom.config.job import Job
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.arrow_text import as_large_text
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.examples import Examples, concatenate
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.base import LABEL_NAMES
from sparseloom.data.joins import source_columns
from sparseloom.data.profiling.column_names import plain_name
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.towers import Events, Tower
from sparseloom.data.retrieval import Retrieval, are_events
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices

# Why a column is left out of both towers.
OF_THE_EVENT = "of the event"
OF_ONE_USER = "of one user"

_FIRST_EXAMPLES = 2048
_YES_OR_NO = {"0", "1", "true", "false", "yes", "no"}
_OTHER_FLAGS = {"", "-1", "y", "n", "t", "f"}
_MOST_SAMPLED_CELLS = 1 << 21
_FEWEST_SAMPLED = 1 << 14
_MOST_SAMPLED_WITH_LISTS = 1 << 15


def event_flag(source: Source, taken: Collection[str]) -> str | None:
    """Return the column that says by 0 and 1 whether a row is an event at all, as `click` does, if there is one.

    Taking every row of such a log for an event would teach what was shown, and not what was chosen. `taken` are the
    columns for which the settings have another use.
    """
    names = [name for name in source.columns if plain_name(name) in LABEL_NAMES and name not in taken]
    if not names:
        return None
    head = IndexedDataset.head(source, names, _FIRST_EXAMPLES)
    chunks = list(head.take(np.arange(len(head)), names))
    flags = []
    for name in names:
        words = _words_of([chunk.batch[name] for chunk in chunks])
        if words and words <= _YES_OR_NO:
            flags.append(name)
        elif words - {""} and words <= _YES_OR_NO | _OTHER_FLAGS:
            raise InputError(
                f'"{name}" seems to say which rows of {source.name} are events, but not by 0 and 1 alone. Write it '
                f"so, or keep only the events. If every row is one, give --ignore {name}."
            )
    if len(flags) > 1:
        raise InputError(
            f'Both "{flags[0]}" and "{flags[1]}" seem to say which rows of {source.name} are events. Name one in '
            "--weight, or if every row is an event, both in --ignore."
        )
    return flags[0] if flags else None


def _words_of(parts: Sequence[pa.Array]) -> set[str]:
    try:
        cells = {cell for part in parts for cell in as_large_text(part).unique().to_pylist()}
    except BadCell:
        return set()
    return {(cell or "").strip().lower().removesuffix(".0") for cell in cells}


class Assignment(NamedTuple):
    """What `with_towers` makes of a schema."""

    schema: Schema
    left_out: dict[str, str]
    """The columns that feed neither tower, and so are no features any more, each with the reason."""


def with_towers(job: Job, schema: Schema, profiler: Profiler) -> Assignment:
    """Give each feature of a fitted schema to a tower, or leave it out."""
    assert job.user is not None
    assert job.item is not None
    [history] = schema.histories
    _check_named(job, schema)

    # The hour and the weekday of a request are seldom those of the user's next event, so they wait to be asked for.
    named = {*job.user_features, *job.item_features, *(job.features or ())}
    named |= {name for cross in job.cross for name in cross}
    features = [feature for feature in schema.features if feature.time_part is None or feature.name in named]
    schema = schema.model_copy(update={"features": tuple(features)})

    sample = _sample(schema, profiler, job.seed)
    item_field = [feature.name for feature in features].index(job.item)
    is_event = are_events(sample, item_field)
    if not is_event.any() and not job.days:
        fault = f'"{job.item}" is blank' + (f', or "{schema.weight}" is 0,' if schema.weight else "")
        raise InputError(f"{fault} in all the rows that were sampled, so there is no event to learn from.")
    events = Events(sample.take(np.flatnonzero(is_event)), item_field)
    if job.time is None and events.are_sorted_by_item():
        notices.warn(
            f'The rows of each "{job.user}" are sorted by "{job.item}". Their order is taken for the time, so the '
            "model will learn to recommend the next higher numbers. Unless that is so, give --time or shuffle the rows."
        )

    towers: dict[str, Tower | None] = {job.item: "item", history.name: "user"}
    reasons = {}
    for field, feature in enumerate(features):
        if feature.crossed:
            towers[feature.name] = _tower_of_cross(feature, towers)
        elif feature.name not in towers:
            # A column that is read in two ways feeds one tower.
            follows_column = feature.time_part is None and feature.column in towers
            tower = towers[feature.column] if follows_column else _tower_of(feature, field, job, schema, events)
            # Such an id's row would learn its few events by heart, in place of what the history shows.
            if tower == "user" and feature.name not in named and events.is_personal(feature, field):
                tower = None
                reasons[feature.name] = OF_ONE_USER
            towers[feature.name] = tower

    retrieval = Retrieval(
        user=job.user,
        item=job.item,
        history=history.name,
        item_features=tuple(name for name, tower in towers.items() if tower == "item" and name != job.item),
        event_share=float(is_event.mean()) or 1.0,
    )
    changes = {
        "features": tuple(feature for feature in features if towers[feature.name]),
        "retrieval": retrieval,
        "mean_weight": float(np.where(is_event, sample.weights, 0).mean(dtype=np.float64)) or 1.0,
    }
    left_out = [feature.name for feature in features if not towers[feature.name] and feature.source is None]
    return Assignment(schema.model_copy(update=changes), {name: reasons.get(name, OF_THE_EVENT) for name in left_out})


def _check_named(job: Job, schema: Schema) -> None:
    names = [feature.name for feature in schema.features]
    for option, named in (("--user-features", job.user_features), ("--item-features", job.item_features)):
        for name in named:
            if name not in names:
                raise InputError(f'{option} names "{name}", which is no feature. {choices(name, names)}')


def _sample(schema: Schema, profiler: Profiler, seed: int) -> Examples:
    """Return some rows from all over the log, encoded. Their histories are empty, as no event is recorded yet."""
    count = min(max(_MOST_SAMPLED_CELLS // len(schema.features), _FEWEST_SAMPLED), SAMPLE_ROWS)
    if sum(feature.weighted for feature in schema.features) > 1:
        count = min(count, _MOST_SAMPLED_WITH_LISTS)
    return concatenate(
        [schema.encode(chunk, profiler.locate) for chunk in profiler.sample(schema.columns, count, seed)]
    )


def _tower_of(feature: Feature, field: int, job: Job, schema: Schema, events: Events) -> Tower | None:
    """Go by the key that a column is joined on, or else by the flags, or else by the events."""
    name = feature.name
    [key] = source_columns(schema.joins, [feature.column])
    if key == job.item and name in job.user_features:
        raise InputError(f'--user-features names "{name}", which is joined on the item and would give it away.')
    if (key == job.user or feature.time_part) and name in job.item_features:
        raise InputError(f'--item-features names "{name}", which follows from "{key}", and not from the item.')

    if key == job.item or name in job.item_features:
        return "item"
    if feature.time_part:
        return "user"
    guess = "user" if key == job.user else events.tower_of(feature, field)
    lists_the_item = feature.role in LIST_ROLES and events.lists_the_item(field)
    if name not in job.user_features:
        return None if guess == "user" and lists_the_item else guess
    if guess == "item" or lists_the_item:
        notices.warn(
            f'"{name}" tells much of the item. Unless it is known before the item is chosen, take it out of '
            "--user-features, or the model will learn to read the answer from it."
        )
    return "user"


def _tower_of_cross(cross: Feature, towers: dict[str, Tower | None]) -> Tower:
    of_parts = {towers[name] for name in cross.crossed}
    tower = of_parts.pop()
    if of_parts or tower is None:
        raise InputError(
            f"--cross {','.join(cross.crossed)} must be of the user's features alone, or of the item's: the towers "
            "meet only in a dot product. See --user-features and --item-features."
        )
    return tower


def tower_features(schema: Schema) -> dict[Tower, list[str]]:
    """Return the features that each tower reads, beginning with the history and the item."""
    retrieval = schema.retrieval
    assert retrieval is not None
    of_item = [retrieval.item, *retrieval.item_features]
    of_user = [feature.name for feature in schema.features if feature.name not in (*of_item, retrieval.history)]
    return {"user": [retrieval.history, *of_user], "item": of_item}


def columns_to_remember(schema: Schema, tower: Tower) -> list[str]:
    """Return the column of a tower's users or items, and then the log's own columns that describe them."""
    retrieval = schema.retrieval
    assert retrieval is not None
    names = set(tower_features(schema)[tower]) - {retrieval.history}
    columns = [feature.column for feature in schema.column_features if feature.name in names and not feature.time_part]
    key = retrieval.item if tower == "item" else retrieval.user
    return source_columns(schema.joins, [key, *columns])
