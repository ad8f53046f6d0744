"""From a job's data to what training needs of it: the rows by number, and the schema that encodes them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from sparseloom import notices
from sparseloom.config import defaults
from sparseloom.config.features import FeatureSurvey
from sparseloom.config.job import Job
from sparseloom.config.roles import Roles, options_of
from sparseloom.data import sampler
from sparseloom.data.bad_rows import column_errors
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.formats.base import shared_legacy_encoding
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.join_checks import check_matches
from sparseloom.data.joins import SideFile, source_columns
from sparseloom.data.options import Role
from sparseloom.data.profiling.column_checks import LateFractions, check_features
from sparseloom.data.profiling.label_checks import check_label
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.schema import Label, Schema
from sparseloom.data.source import Source
from sparseloom.data.spill import SpillFile
from sparseloom.errors import InputError
from sparseloom.fs.files import Location
from sparseloom.notices import printable
from sparseloom.training.callbacks import Callbacks

SANITY_ROWS = 1024


@dataclass(frozen=True)
class PreparedData:
    job: Job
    """With every column's role and every label's task settled."""
    schema: Schema
    dataset: IndexedDataset | None
    """None for a stream."""
    window_rows: int
    surveyed_rows: int
    sanity_sample: list[Chunk]
    """A few rows from all over."""
    notes: list[str]
    """The roles, to be shown before training."""
    guessed: list[str]
    """The features whose role came from the data."""
    unsettled: list[str]
    """The features that show nothing yet: they are blank, or one number throughout."""


class Look(NamedTuple):
    """What training and `peek` both make of some rows."""

    seen: IndexedDataset
    """The rows, without any that are skipped."""
    survey: Profiler
    schema: Schema
    unsettled: list[str]


class DataPreparer:
    def __init__(self, job: Job, data: Any, valid: Any, *, glance: bool = False) -> None:
        """Writes nothing, so a wrong name shows first. A `glance` needs no label, and reads only the first rows."""
        self._job, self._glance, options = job, glance, options_of(job)
        self.source = Source(data, options)
        if not glance or len(IndexedDataset.head(self.source, [], defaults.HEAD_ROWS)) < defaults.HEAD_ROWS:
            self.source.discover()
        sides = [SideFile(each, options) for each in job.join]
        self.source.joined = [side.source for side in sides]
        readers = [reader for source in (self.source, *self.source.joined) for reader in source.readers]
        if legacy_encoding := shared_legacy_encoding(readers):
            # A file with few such characters is easily misjudged, so all later ones are read as these were.
            job = self._job = job.model_copy(update={"legacy_encoding": legacy_encoding})
            options = options_of(job)
        self.roles = roles = Roles(job, self.source, sides, needs_label=not glance)
        self._sides = [
            (side.source, *side.read(names, roles.key_rules(side.key)))
            for side in sides
            if (names := roles.brought_by(side))
        ]
        self._joins = [join for _, join, _ in self._sides]
        self._columns = source_columns(self._joins, roles.columns)
        self.valid = None if valid is None else Source(valid, options._replace(known=self._columns))
        if self.valid:
            self.valid.require(source_columns(self._joins, roles.labels), "which the training data has")
            self.valid.require(
                source_columns(self._joins, roles.features), "which the training data has", blank_will_do=True
            )

    @contextmanager
    def survey(self, folder: Location, callbacks: Callbacks, streams: bool) -> Iterator[PreparedData]:
        """Any temporary copy of the data is in `folder` until the block ends."""
        job, source, roles = self._job, self.source, self.roles
        window_rows = sampler.window_rows(len(roles.features))
        with closing(SpillFile(folder, callbacks.on_rows_read, shared=job.distributed)) as spool:
            shelf = (
                None
                if streams
                else IndexedDataset.from_source(source, self._columns, spool, None if job.no_shuffle else window_rows)
            )
            seen, survey, schema, unsettled = self.look(None if job.no_shuffle else shelf)
            if shelf is not None and job.on_bad_rows == "skip":
                shelf = shelf.without_bad_rows(source, self._columns) if job.no_shuffle else seen
            rows = len(seen)
            probe = list(
                seen.take(sampler.stratified_sample(rows, min(rows, SANITY_ROWS), job.seed, "probe"), schema.columns)
            )
            notes = self._describe(schema)
            if job.no_shuffle and (shelf is None or len(shelf) > rows):
                self._watch_the_rest(LateFractions(source, survey, roles.undecided), shelf)
            del seen, survey
            if not streams:
                source.report()
            try:
                yield PreparedData(
                    job=roles.settle(schema),
                    schema=schema,
                    dataset=shelf,
                    window_rows=window_rows,
                    surveyed_rows=rows,
                    sanity_sample=probe,
                    notes=notes,
                    guessed=roles.undecided,
                    unsettled=unsettled,
                )
            finally:
                for each in filter(None, (source, self.valid)):
                    each.report()

    def look(self, shelf: IndexedDataset | None) -> Look:
        """Survey a shelf, or else the first rows; refuse what would be misread, and say what was guessed.

        Which rows are bad depends on the roles, and the roles depend on the rows, so this goes on until they agree.
        """
        job, source, roles = self._job, self.source, self.roles
        skips = job.on_bad_rows == "skip"
        seen = IndexedDataset.head(source, self._columns, defaults.HEAD_ROWS) if shelf is None else shelf
        for last_round in (False, False, True):
            if not len(seen):
                raise source.no_rows_error()
            survey = Profiler(seen, source.locate, self._joins)
            found = FeatureSurvey(job, roles.declared_forms(), survey, roles.target_questions())
            schema = survey.complete(roles.schema(found.features, survey.stats, self._joins))
            source.check_chunk = schema.encode
            if not skips or last_round:
                break
            sound = (
                IndexedDataset.head(source, self._columns, defaults.HEAD_ROWS)
                if shelf is None
                else shelf.without_bad_rows(source, self._columns)
            )
            if sound.has_same_rows(seen):
                break
            seen = sound
        if not skips:
            self._check_sides(schema)
        if not job.allow_unmatched:
            self._check_matches(survey)
        survey.check(schema)
        self._check_labels(schema, survey, is_whole=shelf is not None or len(seen) < defaults.HEAD_ROWS)
        unsettled = [name for name in roles.features if not found.varies(name)]
        roles.check_use_of_flags(schema, unsettled)

        roles.note_choices()
        for form in found.forms:
            for text in form.notes:
                notices.note(text)
        # A daily run settles a column on the day that it first varies.
        guessed = [name for name in roles.undecided if not (job.days and name in unsettled)]
        check_features(schema, survey, found.samples, guessed, job.seed)
        return Look(seen, survey, survey.fit(schema, job.seed) if schema.labels else schema, unsettled)

    def _check_labels(self, schema: Schema, survey: Profiler, is_whole: bool) -> None:
        """A declared task says that the label is meant as it is."""
        rows = f"{'all' if is_whole else 'the first'} {survey.rows:,} rows of {self.source.name}"
        for label in schema.labels:
            if self.roles.declared_task(label.name) is not None:
                continue
            try:
                check_label(label, survey.stats[label.name], rows, is_daily=bool(self._job.days))
            except InputError as error:
                if is_whole or not self._glance or self._job.no_shuffle:
                    raise
                notices.warn(f"{error} Training goes by all the rows.")

    def _check_matches(self, survey: Profiler) -> None:
        for source, join, everything in self._sides:
            sample = survey.sample([join.key], SAMPLE_ROWS, self._job.seed)
            check_matches(join, source.name, everything.batch[0], (chunk.batch[join.key] for chunk in sample))

    def _check_sides(self, schema: Schema) -> None:
        """A bad cell in a joined file is reported at its own line, even if no row needs it until prediction."""
        for source, join, everything in self._sides:
            for feature in schema.features:
                if feature.name in join.columns:
                    with column_errors("column", feature.name, everything, source.locate) as array:
                        feature.encode(array, schema.decimal)

    def _watch_the_rest(self, late: LateFractions, shelf: IndexedDataset | None) -> None:
        """Of an unshuffled run's rows: now if they are on a shelf, or else as they stream."""
        if shelf is None:
            self.source.on_chunk = late.check
        elif late.columns:
            for chunk in shelf.scan(lambda: late.columns):
                late.check(chunk)
                if not late.columns:
                    break

    @property
    def formats(self) -> str:
        counts = Counter(each.format for each in self.source.readers)
        return "; ".join(name if counts.total() == 1 else f"{name} ({count:,})" for name, count in counts.items())

    def _describe(self, schema: Schema) -> list[str]:
        lines = {
            "format": self.formats,
            "label": ", ".join(map(describe_label, schema.labels)),
            "weight": schema.weight,
        }
        for role in get_args(Role):
            lines[role] = ", ".join(
                each.name + (" (log)" if each.role == "weighted" and each.transform == "log" else "")
                for each in schema.features
                if each.role == role
            )
        used = {name.casefold() for name in self.roles.columns}
        everywhere = [*self.roles.everything, *(name for each in self.source.readers for name in each.columns)]
        unused = {name.casefold(): name for name in everywhere if name.casefold() not in used}
        lines["ignored"] = ", ".join(unused.values())
        return [f"{title:12}{printable(text)}" for title, text in lines.items() if text]


def describe_label(label: Label) -> str:
    words = "" if label.positive is None else f': "{label.positive}" against "{label.negative or "any other"}"'
    return f"{label.name} ({label.task}{words})"
