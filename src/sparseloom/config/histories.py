"""From --history to the histories of a schema, and their features."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sparseloom import notices
from sparseloom.config.features import SEQUENCE_LENGTH, column_section
from sparseloom.config.job import Job
from sparseloom.config.reading import history_flags
from sparseloom.data.bad_rows import BadCell
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.cells.times import AMBIGUOUS
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.time import TimeColumn
from sparseloom.data.histories.history import History, history_name
from sparseloom.data.profiling.column_names import name_words
from sparseloom.data.profiling.left_out import DATES, TIMESTAMPS, names_the_log_s_time
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.time_forms import settle_time
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices

_MOST_GOING_BACK = 0.05
"""Even a log that is written as things happen has a few rows that arrive late."""
_STAMP_WORDS = {"timestamp", "ts", "date", "datetime"}
"""Under these names, even plain numbers are moments. A `time` may be how long something took."""


def items_by_history(job: Job, labels: Sequence[str]) -> dict[str, str]:
    """Return the names that a job's histories may come to have, each with the column of its items."""
    return {history_name(item, label): item for item, _ in history_flags(job) for label in (None, *labels)}


def with_histories(job: Job, schema: Schema, rules_of: Callable[[str], CellRules]) -> Schema:
    """Return the schema with the job's histories, which have no events yet.

    Each --history gives one of all rows. With a binary label it also gives one of the rows in which that is 1, as what
    a user was shown and what the user chose say different things.

    Args:
        job: The settings.
        schema: It has its labels and its time.
        rules_of: Gives the rules for the ids of a column that is no feature.
    """
    rules = {feature.name: feature.rules for feature in schema.features}
    binary_labels = [label.name for label in schema.labels if label.task == "binary"]
    histories = []
    features = []
    for item, user in history_flags(job):
        labels = {history_name(item, label): label for label in (None, *binary_labels)}
        wanted = _wanted(job, list(labels))
        length = column_section(job, history_name(item)).length or SEQUENCE_LENGTH
        for name, label in labels.items():
            if name not in wanted and label is not None:
                continue
            history = History(
                item=item,
                user=user,
                time=schema.time,
                label=label,
                length=column_section(job, name).length or length,
                item_rules=rules.get(item) or rules_of(item),
                user_rules=rules.get(user) or rules_of(user),
                keeps_seen=not schema.labels,
            )
            histories.append(history)
            if name in wanted:
                features.append(Feature(name=name, role="sequence", length=history.length, rules=history.item_rules))

    _check_no_other_is_named(job, schema, [history.name for history in histories])
    return schema.model_copy(update={"features": (*schema.features, *features), "histories": tuple(histories)})


def unused_times(job: Job, features: Sequence[str], left_out: Mapping[str, str], source: Source) -> list[str]:
    """Return the columns that may hold the log's time, if a history goes by the rows' order in their place."""
    if job.time is not None or not history_flags(job):
        return []
    times = [name for name, content in left_out.items() if content in (TIMESTAMPS, DATES)]
    times += [name for name in features if names_the_log_s_time(name_words(name))]
    return [name for name in times if all(reader.has(name) for reader in source.readers)]


def check_order(job: Job, schema: Schema, times: Sequence[str], profiler: Profiler) -> None:
    """Refuse to take the rows' order for the time where one of the `unused_times` shows that it isn't."""
    features = {feature.name for feature in schema.features}
    for name in times:
        may_be_a_duration = name in features and not _STAMP_WORDS.intersection(name_words(name))
        for history in (history for history in schema.histories if history.label is None):
            if _share_going_back(history, name, may_be_a_duration, profiler, job.seed) > _MOST_GOING_BACK:
                fault = (
                    f'The rows of each "{history.user}" are not in the order of "{name}", so their histories would '
                    f"hold later rows. Pass --time {name}, or if the rows' order is the time, --ignore {name}."
                )
                if job.item is None:
                    raise InputError(fault)
                notices.warn(fault)  # Without a label there is none to give away.


def _share_going_back(history: History, column: str, may_be_a_duration: bool, profiler: Profiler, seed: int) -> float:
    """Return the share of some rows whose time is before that of their user's row above."""
    sample = list(profiler.sample([history.user, column], SAMPLE_ROWS, seed))
    try:
        time, _ = settle_time(TimeColumn(name=column), sample, profiler.locate)
        times = np.concatenate([time.read(chunk.batch[column]) for chunk in sample])
        user_columns = [history.user_ids(chunk.batch[history.user]) for chunk in sample]
    except (InputError, BadCell):  # Then it shows nothing.
        return 0.0
    if may_be_a_duration and time.is_ordinal:
        return 0.0

    is_known = (times > AMBIGUOUS) & np.concatenate([users.present for users in user_columns])
    users = np.concatenate([users.ids for users in user_columns])[is_known]
    by_user = np.argsort(users, kind="stable")
    users = users[by_user]
    times = times[is_known][by_user]
    is_same_user = users[1:] == users[:-1]
    goes_back = is_same_user & (times[1:] < times[:-1])
    return int(goes_back.sum()) / max(int(is_same_user.sum()), 1)


def _wanted(job: Job, names: list[str]) -> list[str]:
    """Return those of one flag's columns that aren't left out. A --features that names none of them leaves none out."""
    listed = [name for name in names if name in (job.features or ())] or names
    wanted = [name for name in listed if name not in job.ignore and column_section(job, name).role != "ignore"]
    if not wanted:
        raise InputError(f'--ignore leaves --history without a column, such as "{names[0]}". Leave one of them out.')
    return wanted


def _check_no_other_is_named(job: Job, schema: Schema, made: list[str]) -> None:
    named = {*(job.features or ()), *(name for name, section in job.columns.items() if section.role != "ignore")}
    for name in items_by_history(job, [label.name for label in schema.labels]):
        if name in named and name not in made and name not in job.ignore:
            raise InputError(f'There is no "{name}", as only a binary label has a history. {choices(name, made)}')
