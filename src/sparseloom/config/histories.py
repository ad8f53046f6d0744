"""From --history to the histories of a schema, and their features."""

from collections.abc import Callable, Sequence

from sparseloom.config.features import SEQUENCE_LENGTH, column_section
from sparseloom.config.job import Job
from sparseloom.config.reading import history_flags
from sparseloom.data.cells.rules import CellRules
from sparseloom.data.histories.history import History, history_name
from sparseloom.data.schema import Feature, Schema
from sparseloom.errors import InputError, choices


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
