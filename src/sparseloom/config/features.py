"""From a job's settings and a survey of its rows to the features of a schema."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparseloom.config.job import ColumnSettings, Job
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.rules import MISSING, CellRules
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.options import DecimalSeparator, Role, Transform
from sparseloom.data.profiling.cell_forms import Form, guess_form
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.profiler import Profiler
from sparseloom.data.schema import Feature, Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError

NO_PADDING = "none"
_SEQUENCE_LENGTH = 50


class Finding(NamedTuple):
    """What a survey makes of one column."""

    feature: Feature
    varies: bool
    """Whether the column has shown what it holds, which blanks and a single number don't."""


def missing_words(job: Job) -> tuple[str, ...]:
    """Return the words of --missing as cells are compared with them, in ASCII lower case."""
    words = (word.encode(errors="replace").lower().decode() for word in job.missing)
    return tuple(dict.fromkeys(words))


def declared_form(job: Job, name: str, role: Role | None, tables: Mapping[str, str]) -> Form:
    """Return what the settings say of a column. `tables` has each feature's table."""
    column = job.columns.get(name, ColumnSettings())
    words = missing_words(job)
    pad = column.pad or job.pad
    rules = CellRules(
        missing_ids=words,
        missing_numbers=tuple(dict.fromkeys((*MISSING, *words))),
        # Columns that share a table must spell an id alike.
        fold=any(tables.get(folded) == tables[name] for folded in job.fold),
        pad=None if pad is None or pad.lower() == NO_PADDING else pad,
    )
    return Form(name, role, column.separator or job.separator, rules, guesses_padding=pad is None)


def question(form: Form) -> ColumnStats | None:
    """Return what is to be counted over all of a column's rows, if anything is."""
    if form.role is None:
        return ColumnStats("undecided", rules=form.rules)
    if form.role == "weighted":
        return ColumnStats("weighted", form.separator or SEPARATOR, form.rules)
    if form.role == "numeric" and not form.vector_size:
        return ColumnStats("numbers", rules=form.rules)
    return None


def feature_of(job: Job, form: Form, facts: Mapping[str, ColumnStats], mark: DecimalSeparator | None) -> Feature:
    """Return a column's feature, which still lacks its bucket edges."""
    name, column = form.name, job.columns.get(form.name, ColumnSettings())
    role = form.role or facts[name].role(mark)
    transform: Transform | None = None
    if role == "numeric":
        transform = column.transform or "buckets"
    elif role == "weighted":
        if column.transform == "buckets":
            raise InputError(f'[columns.{name}] transform must be "log" or "none" for weighted ids.')
        transform = column.transform or ("log" if facts[name]["large weight"] else "none")

    rules = form.rules
    if role not in ("multi", "sequence"):
        rules = rules.model_copy(update={"pad": None})
    if role == "numeric":
        rules = rules.model_copy(update={"missing_ids": (), "whole_numbers": False})
    is_list = role in ("multi", "weighted", "sequence") or form.vector_size
    return Feature(
        name=name,
        role=role,
        transform=transform,
        vector_edges=((),) * form.vector_size,
        length=(column.length or _SEQUENCE_LENGTH) if role == "sequence" else None,
        separator=(form.separator or SEPARATOR) if is_list else SEPARATOR,
        rules=rules,
    )


class FeatureSurvey:
    """The features that a survey's rows give: first their forms, from a sample, and then their roles, from counts."""

    def __init__(
        self, job: Job, declared: Sequence[Form], survey: Profiler, targets: Mapping[str, ColumnStats]
    ) -> None:
        """`targets` has what else is to be counted in the same pass."""
        self._survey = survey
        self.samples = survey.sample_columns([form.name for form in declared], job.seed)
        self.forms = [guess_form(form, self.samples[form.name]) for form in declared]
        questions = {form.name: facts for form in self.forms if (facts := question(form)) is not None}
        survey.collect_stats({**questions, **targets})
        self.mark = survey.decimal_separator(job.decimal)
        self.features = tuple(feature_of(job, form, survey.stats, self.mark) for form in self.forms)

    def varies(self, name: str) -> bool:
        if name in self._survey.stats:
            return self._survey.stats[name].varies
        sample = self.samples[name]
        return bool(len(sample.cells)) or sample.has_stored_lists


def resurvey(
    job: Job, schema: Schema, source: Source, shelf: IndexedDataset, names: Sequence[str]
) -> dict[str, Finding]:
    """Return what a first survey of these rows would make of some of a stored schema's features.

    A column whose role in `job.columns` is None has it guessed, and any other is only fitted. Nothing is said.
    """
    tables = {name: column.table or name for name, column in job.columns.items()}
    declared = []
    for name in names:
        role = job.columns[name].role
        assert role != "ignore"
        declared.append(declared_form(job, name, role, tables))
    survey = Profiler(shelf, source.locate, schema.joins)
    found = FeatureSurvey(job.model_copy(update={"decimal": schema.decimal}), declared, survey, {})
    fitted = survey.fit_features(found.features, schema.decimal or found.mark, job.seed)
    return {feature.name: Finding(feature, found.varies(feature.name)) for feature in fitted}
