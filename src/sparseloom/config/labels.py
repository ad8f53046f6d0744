"""From a job's settings and a survey of its examples to the labels of a schema."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparseloom.config.features import missing_words
from sparseloom.config.job import Job, LabelSettings
from sparseloom.data.cells.numbers import word
from sparseloom.data.cells.rules import MISSING, CellRules, numbers_among
from sparseloom.data.cells.spellings import has_only_digits
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.base import LABEL_NAMES
from sparseloom.data.label import Label
from sparseloom.data.options import Task
from sparseloom.data.profiling.column_names import plain_name
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.sample import ColumnSample, without_words
from sparseloom.data.profiling.units import find_unit
from sparseloom.data.source import Source
from sparseloom.errors import InputError, choices


def find_label(source: Source, is_needed: bool) -> list[str]:
    """Return the one column that has a label's name. If there isn't just one, refuse or else return nothing."""
    candidates = [name for name in source.columns if plain_name(name) == "label"]
    if not candidates:
        candidates = [name for name in source.columns if plain_name(name) in LABEL_NAMES]
    if not is_needed:
        return candidates if len(candidates) == 1 else []

    if source.readers[0].is_nameless:
        raise InputError(f"{source.name} has no header. Name its columns with --columns, and one with --label.")
    if not candidates and len(source.columns) == 1:
        raise InputError(
            f"{source.name} reads as one column, so it has no --label to predict. Separate its cells with commas "
            f"or tabs, or if it is libsvm or the like, pass --format. {choices('', source.columns)}"
        )
    if len(candidates) != 1:
        raise InputError(
            f"Say which column of {source.name} to predict with --label, and if it has no header, name its columns "
            f"with --columns. To recommend from a log without a label, give --user and --item. "
            f"{choices('', source.columns)}"
        )
    return candidates


def check_label_settings(job: Job, labels: Sequence[str]) -> None:
    """Refuse a `[labels.NAME]`, --task or --positive that doesn't fit these labels."""
    for name in job.labels:
        if name not in labels:
            raise InputError(f"[labels.{name}] is not among the labels. {choices(name, labels)}")
    for name, section in job.labels.items():
        earlier_labels = labels[: labels.index(name)]
        if section.only_if is not None and section.only_if not in earlier_labels:
            raise InputError(f'[labels.{name}] only_if is "{section.only_if}", which must come before it in --label.')
    for name in labels:
        if _positive_word(job, name) is not None and declared_task(job, name) == "regression":
            raise InputError(f'--positive makes the label "{name}" binary, so its --task can\'t be regression.')


def declared_task(job: Job, name: str) -> Task | None:
    """Return a label's task, if a setting gives it."""
    return job.task or _section(job, name).task


def find_label_units(job: Job, head: IndexedDataset, labels: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the spellings of the unit of each label that has one in the data's first examples, as `$39.61` does."""
    chunks = list(head.take(np.arange(len(head)), labels))
    units = {}
    for name in labels:
        sample = ColumnSample.of(chunks, name)
        if sample.has_text and not has_only_digits(sample.cells) and _positive_word(job, name) is None:
            cells = without_words(sample.cells, _cell_rules(job).missing_numbers)
            units[name] = _unit_of(name, cells)
    return {name: spellings for name, spellings in units.items() if spellings}


def stats_for_label(job: Job, name: str, units: tuple[str, ...]) -> ColumnStats:
    """Return the empty statistics that a survey is to collect of a label."""
    kind_is_open = _positive_word(job, name) is None
    rules = _cell_rules(job).model_copy(update={"units": units})
    return ColumnStats("label" if kind_is_open else "words", rules=rules)


def label_of(job: Job, name: str, stats: ColumnStats) -> Label:
    """Return a column's label, which still lacks its words, offset and scale."""
    return Label(
        name=name,
        task=declared_task(job, name) or stats.task,
        only_if=_section(job, name).only_if,
        positive=_positive_word(job, name),
        rules=stats.rules,
    )


def settled_section(job: Job, label: Label) -> LabelSettings:
    """Return a label's `[labels.NAME]` with what the flags and the data have said of it."""
    return _section(job, label.name).model_copy(update={"task": label.task, "positive": label.positive})


def _unit_of(name: str, cells: pa.Array) -> tuple[str, ...]:
    try:
        return find_unit(name, cells, is_declared_numeric=False)
    except InputError:  # Its advice is for a feature.
        raise InputError(f'The label "{name}" holds numbers in different units. Convert them to one.') from None


def _section(job: Job, name: str) -> LabelSettings:
    return job.labels.get(name, LabelSettings())


def _positive_word(job: Job, name: str) -> str | None:
    given = job.positive or _section(job, name).positive
    return None if given is None else word(given)


def _cell_rules(job: Job) -> CellRules:
    """Return what is blank in a label. A number in --missing, such as -1, is a value like any other there."""
    words = missing_words(job)
    numbers = numbers_among(words)
    return CellRules(missing_numbers=(*MISSING, *(text for text in words if text not in numbers)))
