"""The life cycle of a job's rows, and their counts as features."""

from typing import Any

import numpy as np

from sparseloom.arrays import Array, Ids
from sparseloom.config.job import ColumnSettings, Job
from sparseloom.data.examples import Examples
from sparseloom.errors import InputError, choices
from sparseloom.store.backend import RowReader
from sparseloom.store.reading import read_counts

_DERIVED = (":show", ":rate")


def check(job: Job, has_rows: bool) -> None:
    """`has_rows` says whether the run starts from any."""
    for option, names in (("--frozen", job.frozen), ("--counts", job.counts)):
        for name in (name for name in names if name not in job.columns):
            raise InputError(f'{option} names "{name}", which isn\'t a feature. {choices(name, job.columns)}')
    for name in job.counts:
        if job.columns[name].role not in ("categorical", "numeric"):
            raise InputError(f'--counts takes columns of one id, and "{name}" is {job.columns[name].role}.')
        if taken := [name + suffix for suffix in _DERIVED if name + suffix in job.columns]:
            raise InputError(f'--counts needs the name "{taken[0]}" for itself. Rename that column.')
    if not has_rows and (job.frozen or any(column.frozen for column in job.columns.values())):
        raise InputError("A table that is frozen from the start stays empty. Give its rows with --init-from.")
    if job.evict_both and None in (job.min_show, job.max_idle_days):
        raise InputError("--evict-both needs both --min-show and --max-idle-days.")


def settings_of(job: Job, names: list[str]) -> dict[str, Any]:
    """For `Store.table`, of the table that these columns read. What one of them sets holds for them all."""
    columns = [job.columns[name] for name in names if name in job.columns]
    found: dict[str, Any] = {"average": job.average}
    for key in ("dtype", "admit_after", "max_rows", "frozen"):
        given = {value for column in columns if (value := getattr(column, key)) is not None}
        if len(given) > 1:
            raise InputError(f"The columns {', '.join(names)} share a table, and so need one {key}.")
        default = any(name in job.frozen for name in names) if key == "frozen" else getattr(job, key)
        found[key] = given.pop() if given else default
    return found


def with_count_columns(job: Job) -> Job:
    """The job as its model sees it: after the data's columns, two more for each of `counts`."""
    derived = {name + suffix: ColumnSettings(role="categorical") for name in job.counts for suffix in _DERIVED}
    return job.model_copy(update={"columns": {**job.columns, **derived}}) if derived else job


def add_counts(examples: Examples, job: Job, reader: RowReader) -> Examples:
    """The rows with the ids of `with_count_columns`, from the counts as they are before this step."""
    rows, fields, added = len(examples), examples.fields, []
    for name in job.counts:
        bags = np.arange(rows) * fields + list(job.columns).index(name)
        present, counts = examples.offsets[bags + 1] > examples.offsets[bags], np.zeros((2, rows))
        counts[:, present] = read_counts(
            reader, job.columns[name].table or name, examples.ids[examples.offsets[bags][present]]
        )[:2]
        added += [_bucket(counts[0] + 1, 2), _bucket((counts[0] + 2) / (counts[1] + 1), 4)]
    places = examples.offsets[fields::fields].astype(np.int64).repeat(len(added))
    sizes = np.hstack([np.diff(examples.offsets).reshape(rows, fields), np.ones((rows, len(added)), np.uint32)])
    return Examples(
        fields + len(added),
        np.insert(examples.ids, places, np.stack(added, axis=1).reshape(-1)),
        np.append(0, sizes.cumsum()).astype(np.uint32),
        None if examples.id_weights is None else np.insert(examples.id_weights, places, 1),
        examples.labels,
        examples.weights,
        examples.groups,
    )


def _bucket(values: Array, parts: int) -> Ids:
    """For values from 1 up: the power of two, and which of its equal `parts`. No logarithm, so no rounding."""
    fractions, exponents = np.frexp(np.maximum(values, 1))
    return np.asarray(parts * (exponents - 1) + (2 * fractions - 1) * parts, np.uint64)
