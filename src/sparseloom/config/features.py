"""From a job's settings and a survey of its examples to the features of a schema."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sparseloom.config.job import ColumnSettings, Job
from sparseloom.config.whole_numbers import buckets_of, declared_readings
from sparseloom.data.cells.ids import SEPARATOR
from sparseloom.data.cells.rules import MISSING, CellRules
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.features.feature import Feature
from sparseloom.data.features.positions import Positions
from sparseloom.data.features.vectors import VectorScaling
from sparseloom.data.options import Role, Transform
from sparseloom.data.profiling.cell_forms import Form, dates_in, guess_form
from sparseloom.data.profiling.column_stats import ColumnStats
from sparseloom.data.profiling.profiler import Profiler
from sparseloom.data.profiling.quantities import DATES, Reading, read_dates, read_whole_numbers
from sparseloom.data.profiling.sample import quoted
from sparseloom.data.profiling.transforms import fit_transforms
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError

NO_PADDING = "none"
LIST_ROLES = ("multi", "weighted", "sequence")
PADDED_ROLES = ("multi", "sequence")
SEQUENCE_LENGTH = 50
_COLUMNS_NAMED = 8


class Finding(NamedTuple):
    """What a survey makes of one column."""

    feature: Feature
    varies: bool
    """Whether the column has shown what it holds, which blanks and a single number don't."""


def missing_words(job: Job) -> tuple[str, ...]:
    """Return the words of --missing as cells are compared with them, in ASCII lower case."""
    words = (word.encode(errors="replace").lower().decode() for word in job.missing)
    return tuple(dict.fromkeys(words))


def column_section(job: Job, name: str) -> ColumnSettings:
    """Return a column's `[columns.NAME]`, which is empty if the job has none."""
    return job.columns.get(name, ColumnSettings())


def declared_form(job: Job, name: str, role: Role | None, tables: Mapping[str, str]) -> Form:
    """Return what the settings say of a column's cells. `tables` has its table, and those of the folded columns."""
    section = column_section(job, name)
    words = missing_words(job)
    pad = section.pad or job.pad
    is_padded = pad is not None and pad.lower() != NO_PADDING
    rules = CellRules(
        missing_ids=words,
        missing_numbers=tuple(dict.fromkeys((*MISSING, *words))),
        # Columns that share a table must spell an id alike.
        fold=any(tables.get(folded) == tables[name] for folded in job.fold),
        pad=pad if is_padded else None,
    )
    return Form(
        name, role, section.separator or job.separator, rules, guesses_padding=pad is None, date_order=job.date_order
    )


class FeatureSurvey:
    """The features that some examples give: first their forms, from a sample, and then their roles, from counts.

    Args:
        job: The settings.
        declared: What those say of each feature.
        profiler: The examples.
        target_stats: Further statistics to collect in the same pass, by column.
        known_ids: The columns whose whole numbers a model has learnt as ids already.
    """

    def __init__(
        self,
        job: Job,
        declared: Sequence[Form],
        profiler: Profiler,
        target_stats: Mapping[str, ColumnStats],
        known_ids: Collection[str] = (),
    ) -> None:
        self._job = job
        self._profiler = profiler
        self.samples = profiler.sample_columns([form.name for form in declared], job.seed)
        self.forms = [guess_form(form, self.samples[form.name]) for form in declared]

        feature_stats = {}
        for form in self.forms:
            stats = _stats_for(form)
            if stats is not None:
                feature_stats[form.name] = stats
        profiler.collect_stats({**feature_stats, **target_stats})

        self.readings = self._read_quantities(known_ids)
        """Of the columns that would otherwise be ids, as far as the settings or their numbers say more."""
        self.decimal_separator = profiler.decimal_separator(job.decimal)
        of_columns = [self._feature_of(form) for form in self.forms]
        with_both = [name for name, reading in self.readings.items() if reading.kind == "both"]
        second_readings = [
            buckets_of(feature, dates_in(form, self.samples[form.name]))
            for form, feature in zip(self.forms, of_columns, strict=True)
            if form.name in with_both
        ]
        self.features = (*of_columns, *second_readings)
        """They still lack their bucket edges."""

    def _read_quantities(self, known_ids: Collection[str]) -> dict[str, Reading]:
        """Return the readings, and mark the statistics of the quantities."""
        profiler = self._profiler
        decimal_separator = profiler.decimal_separator(self._job.decimal)
        join_keys = [join.key for join in profiler.joins]
        declared = declared_readings(self._job, self.samples.keys(), profiler.columns, join_keys)
        readings = {}
        for form in self.forms:
            name = form.name
            if (form.role or profiler.stats[name].role(decimal_separator)) != "categorical":
                continue
            if name in declared and declared[name].kind == "both":
                readings[name] = declared[name]
            elif form.role is None and name not in known_ids:
                stats = profiler.stats[name]
                guess = read_whole_numbers(name, self.samples[name], stats, profiler.rows)
                if guess is None and stats["text"]:
                    guess = read_dates(self.samples[name], form.rules)
                if guess is not None:
                    readings[name] = declared.get(name, guess)
                    stats.holds_quantities = readings[name].kind == "quantity"
        return readings

    def notes(self) -> list[str]:
        """Return what the user is to be told of the guesses."""
        notes = [text for form in self.forms for text in form.notes]
        guessed = {form.name: self.readings.get(form.name) for form in self.forms if form.role is None}
        quantities = [name for name, reading in guessed.items() if reading and reading.kind == "quantity"]
        doubtful = [name for name, reading in guessed.items() if reading and reading.kind == "both"]
        dates = [name for name in doubtful if guessed[name] == DATES]
        whole_numbers = [name for name in doubtful if name not in dates]
        if quantities:
            notes.append(
                f"The whole numbers of {_some_of(quantities)} are read as quantities. If they are ids, name the column "
                "in --categorical."
            )
        for kind, names in (("whole numbers", whole_numbers), ("dates", dates)):
            if names:
                notes.append(
                    f"The {kind} of {_some_of(names)} are read both as ids and as quantities. For one reading, "
                    "name the column in --categorical or --numeric."
                )
        return notes

    def varies(self, name: str) -> bool:
        """Return whether a column has shown what it holds, which blanks and a single number don't."""
        if name in self._profiler.stats:
            return self._profiler.stats[name].varies
        sample = self.samples[name]
        return bool(len(sample.cells)) or sample.has_stored_lists

    def _feature_of(self, form: Form) -> Feature:
        section = column_section(self._job, form.name)
        role = form.role or self._profiler.stats[form.name].role(self.decimal_separator)

        rules = form.rules
        if role not in PADDED_ROLES:
            rules = rules.model_copy(update={"pad": None})
        if role in ("numeric", "vector"):
            rules = rules.model_copy(update={"missing_ids": (), "whole_numbers": False})

        separator = SEPARATOR
        if form.separator and (role in LIST_ROLES or form.vector_size):
            separator = form.separator

        length = None
        if role == "sequence":
            length = section.length or SEQUENCE_LENGTH

        return Feature(
            name=form.name,
            role=role,
            transform=self._transform(form.name, role, section.transform),
            vector_edges=((),) * form.vector_size if role == "numeric" else (),
            scaling=VectorScaling.unfitted(form.vector_size) if role == "vector" else None,
            positions=Positions() if role == "position" else None,
            dates=form.dates,
            length=length,
            separator=separator,
            rules=rules,
        )

    def _transform(self, name: str, role: Role, declared: Transform | None) -> Transform | None:
        if role == "numeric":
            return declared or "buckets"
        if role != "weighted":
            return None
        if declared == "buckets":
            raise InputError(f'[columns.{name}] transform must be "log" or "none" for weighted ids.')
        if declared is not None:
            return declared
        return "log" if self._profiler.stats[name]["large weight"] else "none"


def _some_of(names: Sequence[str]) -> str:
    more = len(names) - _COLUMNS_NAMED
    return quoted(names[:_COLUMNS_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _stats_for(form: Form) -> ColumnStats | None:
    """Return the empty statistics that are to be collected over all of a column's cells, if any are."""
    if form.role is None:
        return ColumnStats("undecided", rules=form.rules)
    if form.role == "weighted":
        return ColumnStats("weighted", form.separator or SEPARATOR, form.rules)
    if form.role == "numeric" and not form.vector_size:
        return ColumnStats("numbers", rules=form.rules)
    return None


def resurvey(
    job: Job, schema: Schema, dataset: IndexedDataset, names: Sequence[str], unsettled: Collection[str]
) -> dict[str, Finding]:
    """Return what a first survey of these examples would make of some of a stored schema's features.

    A column whose role in `job.columns` is None has it guessed, and any other is only fitted. Whole numbers
    may be found to be quantities only in the `unsettled` columns. Nothing is said.
    """
    second_readings = {feature.name: feature for feature in schema.features if feature.is_second_reading}
    columns = [name for name in names if name not in second_readings]
    tables = {name: column.table or name for name, column in job.columns.items()}
    dates = {feature.name: feature.dates for feature in schema.features}
    declared = []
    for name in columns:
        role = job.columns[name].role
        assert role != "ignore"
        declared.append(replace(declared_form(job, name, role, tables), dates=dates.get(name)))

    profiler = Profiler(dataset, schema.joins)
    job = job.model_copy(update={"decimal": schema.decimal})
    survey = FeatureSurvey(job, declared, profiler, target_stats={}, known_ids=set(columns).difference(unsettled))
    features = [feature for feature in survey.features if feature.name in columns]
    features += [second_readings[name] for name in names if name in second_readings]
    decimal_separator = schema.decimal or survey.decimal_separator
    fitted = profiler.fit_features(features, decimal_separator, job.seed)
    fitted = fit_transforms(fitted, profiler, decimal_separator, job.seed)
    return {
        feature.name: Finding(feature, feature.is_second_reading or survey.varies(feature.name)) for feature in fitted
    }
