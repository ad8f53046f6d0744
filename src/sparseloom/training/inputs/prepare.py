"""From a new job's data to what training needs of it: the examples by number, and the schema that encodes them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ints
from sparseloom.config import defaults, derived, two_tower
from sparseloom.config.features import FeatureSurvey
from sparseloom.config.histories import check_order, unused_times, with_histories
from sparseloom.config.job import Job
from sparseloom.config.labels import declared_task
from sparseloom.config.reading import reader_options
from sparseloom.config.roles import ROLES, Roles
from sparseloom.config.tower_columns import tower_features, with_towers
from sparseloom.data import indexing, sampler, spread
from sparseloom.data.bad_rows import column_errors
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.event_buffer import FEWEST_WINDOW_EVENTS
from sparseloom.data.features.feature import Feature
from sparseloom.data.formats.base import shared_legacy_encoding
from sparseloom.data.formats.chunks import Chunk
from sparseloom.data.histories.history import History
from sparseloom.data.join_checks import check_matches
from sparseloom.data.join_files import SideFile
from sparseloom.data.joins import Join, source_columns
from sparseloom.data.label import Label
from sparseloom.data.packing import Portable
from sparseloom.data.profiling.column_checks import LateFractions, check_features
from sparseloom.data.profiling.label_checks import check_label
from sparseloom.data.profiling.profiler import SAMPLE_ROWS, Profiler
from sparseloom.data.profiling.transforms import fit_transforms
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.data.spill import Spill
from sparseloom.errors import InputError, writing
from sparseloom.fs import files
from sparseloom.fs.files import Location
from sparseloom.notices import printable
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.inputs import histories

SANITY_ROWS = 1024
SPOOL = ".spool"
"""The folder of a run in which workers share their copies of the data."""
_MOST_SURVEYS = 3


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """A run's data, ready to be trained on."""

    job: Job
    """With every column's role and every label's task settled."""
    schema: Schema
    dataset: IndexedDataset | None
    """None for a stream."""
    window_rows: int
    surveyed_rows: int
    sanity_sample: list[Chunk]
    """A few examples from all over."""
    guessed: list[str] = field(default_factory=list)
    """The features whose role came from the data."""
    unsettled: list[str] = field(default_factory=list)
    """The features that show nothing yet: they are blank, or one number throughout."""
    newest_examples: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """For a log without labels: the ascending numbers of each user's newest event, if there is an older one."""
    valid_copy: IndexedDataset | None = None
    """The rows of --valid, if they have been copied."""


class Survey(NamedTuple):
    """What training and `peek` both make of some examples."""

    dataset: IndexedDataset
    """The examples, without any that are skipped."""
    profiler: Profiler
    features: FeatureSurvey
    schema: Schema
    unsettled: list[str]


class _JoinedFile(NamedTuple):
    source: Source
    join: Join
    content: Chunk
    """All of it, with the key as the first column."""


class DataPreparer(Portable):
    """Opens a new run's data and gives its columns their roles. That writes nothing, so a wrong name shows first.

    With `preview_only` it needs no label, and reads only the first examples. In a job with workers, one of them does
    whatever looks at examples, and this object takes over the source as that has left it.
    """

    old_histories: tuple[History, ...] = ()
    """Those of the run that this one starts from."""

    def __init__(
        self, job: Job, data: Any, valid: Any, *, preview_only: bool = False, needs_label: bool = True
    ) -> None:
        self._preview_only = preview_only
        job = two_tower.implied(job)
        options = reader_options(job)
        self.source = Source(data, options)
        if not preview_only or len(IndexedDataset.head(self.source, [], defaults.HEAD_ROWS)) < defaults.HEAD_ROWS:
            self.source.discover()
        sides = [SideFile(join, options) for join in job.join]
        self.source.joined = [side.source for side in sides]

        self._job = self._with_legacy_encoding(job)
        self.source, self.roles, self._joined_files = spread.run(
            _choose_columns, self._job, self.source, sides, needs_label and not preview_only
        )
        self._joins = [file.join for file in self._joined_files]
        self._unused_times = unused_times(self._job, self.roles.features, self.roles.left_out, self.source)
        self._columns = source_columns(self._joins, [*self.roles.used_columns, *self._unused_times])
        self.valid = None if valid is None else self._open_valid(valid)

    def _with_legacy_encoding(self, job: Job) -> Job:
        """A file with few characters beyond ASCII is easily misjudged, so have all later ones read as these were."""
        readers = [reader for source in (self.source, *self.source.joined) for reader in source.readers]
        encoding = shared_legacy_encoding(readers)
        return job.model_copy(update={"legacy_encoding": encoding}) if encoding else job

    def _open_valid(self, valid: Any) -> Source:
        source = Source(valid, reader_options(self._job)._replace(known=self._columns))
        why = "which the training data has"
        source.require(source_columns(self._joins, self.roles.labels), why)
        features = [name for name in self.roles.features if self.roles.declared.get(name) != "position"]
        source.require(source_columns(self._joins, features), why, blank_will_do=True)
        return source

    @contextmanager
    def prepare(
        self, folder: Location, callbacks: Callbacks, streams: bool, *, copies_all: bool = False
    ) -> Iterator[PreparedData]:
        """Yield the data, surveyed and checked. Any temporary copy of it is in `folder` until the block ends.

        With `copies_all`, that is of every file, and of --valid too, so that many runs needn't read any again.
        """
        with spill_in(folder, callbacks, takes_all=copies_all) as spill:
            dataset = None
            if not streams:
                window_rows = expected_window(self._job, len(self.roles.features))
                dataset = indexing.index(self.source, self._columns, spill, window_rows)
            self.source, prepared = spread.run(_survey_and_check, self, dataset)
            if not streams:
                self.source.report()
            prepared = replace(prepared, schema=histories.inherited(prepared.schema, self.old_histories))
            if copies_all and self.valid is not None:
                columns = prepared.schema.for_validation(self.valid).columns
                prepared = replace(prepared, valid_copy=indexing.index(self.valid, columns, spill))
            try:
                with with_own_events(prepared, folder, is_resumed=False) as recorded:
                    yield recorded
            finally:
                self.source.report()
                if self.valid is not None:
                    self.valid.report()

    def survey_and_check(self, dataset: IndexedDataset | None) -> PreparedData:
        """Do the work of `prepare` on the indexed examples, or for None on a stream's first."""
        job = self._job
        survey = self.survey(None if job.no_shuffle else dataset)
        if not job.no_shuffle:
            dataset = survey.dataset
        elif dataset is not None and job.on_bad_rows == "skip":
            dataset = dataset.without_bad_rows(self._columns)

        surveyed_rows = len(survey.dataset)
        sample = sanity_sample(survey.dataset, surveyed_rows, survey.schema, job.seed)
        if dataset is None or len(dataset) > surveyed_rows:
            only_ids = [name for name in self.roles.undecided if name not in survey.schema.read_both_ways]
            self._check_the_rest(LateFractions(self.source, survey.profiler, only_ids), dataset)
        return PreparedData(
            job=self.roles.settled_job(survey.schema),
            schema=survey.schema,
            dataset=dataset,
            window_rows=sampler.window_rows(len(self.roles.features)),
            surveyed_rows=surveyed_rows,
            sanity_sample=sample,
            guessed=self.roles.undecided,
            unsettled=survey.unsettled,
        )

    def survey(self, dataset: IndexedDataset | None) -> Survey:
        """Survey a dataset, or else the first examples. Refuse what would be misread, and say what was guessed."""
        job = self._job
        surveyed, profiler, features, schema = self._profile_until_stable(dataset)

        if job.on_bad_rows != "skip":
            self._check_joined_cells(schema)
        if not job.allow_unmatched:
            self._check_matches(profiler)
        profiler.check(schema)
        self._check_labels(schema, profiler, is_whole=dataset is not None or len(surveyed) < defaults.HEAD_ROWS)
        unsettled = [name for name in self.roles.features if not features.varies(name)]
        self.roles.check_use_of_flags(schema, unsettled)
        check_order(job, schema, self._unused_times, profiler)

        self.roles.note_choices()
        for text in features.notes():
            notices.note(text)
        # A daily run settles a column on the day that it first varies.
        guessed = [name for name in self.roles.undecided if not (job.days and name in unsettled)]
        check_features(schema, profiler, features.samples, guessed, job.seed)

        if schema.labels:
            schema = profiler.fit(schema, job.seed)
        else:
            fitted = profiler.fit_features(schema.features, schema.decimal, job.seed)
            schema = schema.model_copy(update={"features": fitted})
        fitted = fit_transforms(schema.features, profiler, schema.decimal, job.seed)
        schema = derived.crossed(schema.model_copy(update={"features": fitted}), job.cross)
        if job.item is not None:
            schema, left_out = with_towers(job, schema, profiler)
            self.roles.leave_out_of_towers(left_out)
            self.source.encoder = schema
            unsettled = [name for name in unsettled if name not in left_out]
        return Survey(surveyed, profiler, features, schema, unsettled)

    def _profile_until_stable(
        self, dataset: IndexedDataset | None
    ) -> tuple[IndexedDataset, Profiler, FeatureSurvey, Schema]:
        """Return the examples that were profiled, their profile, and the features and the schema that it gives.

        Which examples are bad depends on the roles, and the roles depend on the examples. So if bad ones are skipped,
        this goes on until the two agree.
        """
        source = self.source
        surveyed = self._first_examples() if dataset is None else dataset
        for surveys_left in reversed(range(_MOST_SURVEYS)):
            if not len(surveyed):
                raise source.no_rows_error()
            profiler = Profiler(surveyed, self._joins)
            features = FeatureSurvey(self._job, self.roles.declared_forms(), profiler, self.roles.target_stats())
            schema = profiler.complete(self.roles.schema(features.features, profiler.stats, self._joins))
            schema = derived.with_time(self._job, schema, profiler)
            schema = with_histories(self._job, schema, self.roles.key_rules)
            source.encoder = schema
            if self._job.on_bad_rows != "skip" or not surveys_left:
                break

            # The source now passes over what this schema can't encode.
            valid = self._first_examples() if dataset is None else dataset.without_bad_rows(self._columns)
            if valid.has_same_rows(surveyed):
                break
            surveyed = valid
        return surveyed, profiler, features, schema

    def _first_examples(self) -> IndexedDataset:
        return IndexedDataset.head(self.source, self._columns, defaults.HEAD_ROWS)

    def _check_labels(self, schema: Schema, profiler: Profiler, is_whole: bool) -> None:
        """Refuse a label that looks like a mistake. A declared task says that it is meant as it is."""
        extent = f"{'all' if is_whole else 'the first'} {profiler.rows:,} rows of {self.source.name}"
        training_sees_more = self._preview_only and not is_whole and not self._job.no_shuffle
        for label in schema.labels:
            if declared_task(self._job, label.name) is not None:
                continue
            try:
                check_label(label, profiler.stats[label.name], extent, is_daily=bool(self._job.days))
            except InputError as error:
                if not training_sees_more:
                    raise
                notices.warn(f"{error} Training goes by all the rows.")

    def _check_matches(self, profiler: Profiler) -> None:
        for source, join, content in self._joined_files:
            sample = profiler.sample([join.key], SAMPLE_ROWS, self._job.seed)
            check_matches(join, source.name, content.batch[0], (chunk.batch[join.key] for chunk in sample))

    def _check_joined_cells(self, schema: Schema) -> None:
        """Refuse a bad cell in a joined file at its own line, even if no example needs it until prediction."""
        for source, join, content in self._joined_files:
            for feature in schema.features:
                if feature.name in join.columns:
                    with column_errors("column", feature.name, content, source.locate) as cells:
                        feature.encode(cells, schema.decimal)

    def _check_the_rest(self, late: LateFractions, dataset: IndexedDataset | None) -> None:
        """Check an unshuffled run's examples beyond those surveyed: now if they are indexed, or else as they stream."""
        if dataset is None:
            self.source.on_chunk = late.check
        elif late.columns:
            spread.map(_check_for_fractions, (late, dataset), dataset.spans())

    def columns_of_any_file(self) -> list[str]:
        """Return every column of the data and its joined files, in each spelling that a file has."""
        in_files = [name for reader in self.source.readers for name in reader.columns]
        return list(dict.fromkeys([*self.roles.all_columns, *in_files]))

    def describe_formats(self) -> str:
        """Return the data's format, with the number of files in each if there are several."""
        counts = Counter(reader.format for reader in self.source.readers)
        if counts.total() == 1:
            return next(iter(counts))
        return "; ".join(f"{name} ({count:,})" for name, count in counts.items())

    def describe(self, schema: Schema) -> list[tuple[str, str]]:
        """Return the titled lines that show the format and the roles before training."""
        lines = {
            "format": self.describe_formats(),
            "label": ", ".join(map(_describe_label, schema.labels)),
            "weight": schema.weight,
            "time": self._job.time,
        }
        if schema.retrieval:
            lines |= {"user": schema.retrieval.user, "item": schema.retrieval.item}
            lines |= {f"{tower} tower": ", ".join(names) for tower, names in tower_features(schema).items()}
        for role in ROLES:
            lines[role] = ", ".join(_describe_feature(feature) for feature in schema.features if feature.role == role)

        used = {name.casefold() for name in self.roles.used_columns}
        unused = {name.casefold(): name for name in self.columns_of_any_file() if name.casefold() not in used}
        lines["ignored"] = ", ".join(unused.values())
        return [(title, printable(text)) for title, text in lines.items() if text]


def expected_window(job: Job, num_features: int) -> int | None:
    """Return the examples in a window of the shuffle, as far as is known before any is read. None if it has none."""
    if job.no_shuffle:
        return None
    return sampler.window_rows(num_features) if job.item is None else FEWEST_WINDOW_EVENTS


@spread.task
def _choose_columns(
    job: Job, source: Source, sides: list[SideFile], needs_label: bool
) -> tuple[Source, Roles, list[_JoinedFile]]:
    roles = Roles(job, source, sides, needs_label=needs_label)
    joined_files = []
    for side in sides:
        names = roles.brought_by(side)
        if names:
            join, content = side.read(names, roles.key_rules(side.key))
            joined_files.append(_JoinedFile(side.source, join, content))
    return source, roles, joined_files


@spread.task
def _survey_and_check(preparer: DataPreparer, dataset: IndexedDataset | None) -> tuple[Source, PreparedData]:
    return preparer.source, preparer.survey_and_check(dataset)


@spread.task
def _check_for_fractions(shared: tuple[LateFractions, IndexedDataset], span: range) -> None:
    late, dataset = shared
    for chunk in dataset.scan(span, late.columns):
        late.check(chunk)


@contextmanager
def with_own_events(prepared: PreparedData, folder: Location, is_resumed: bool) -> Iterator[PreparedData]:
    """Yield the data with its own events in its histories. A daily run records each day as it comes to it."""
    if prepared.dataset is None or prepared.job.days:
        yield prepared
        return
    with closing(histories.Recorder(folder / histories.TRAINING)) as recorder:
        schema = prepared.schema if is_resumed else recorder.compact(prepared.schema, prepared.job)
        schema, newest_examples = recorder.record(schema, prepared.dataset, again=is_resumed)
        if schema.histories and schema.labels and not is_resumed:
            spread.run(histories.warn_if_empty, schema, prepared.sanity_sample, prepared.dataset.source)
        yield replace(prepared, schema=schema, newest_examples=newest_examples)


@contextmanager
def spill_in(folder: Location, callbacks: Callbacks, *, takes_all: bool = False) -> Iterator[Spill]:
    """Yield the place for one dataset's copies in a run's folder, which must be locked. A killed run's are removed."""
    shared_folder = folder / SPOOL
    with writing(f"to {folder}"):
        if shared_folder.is_file():
            shared_folder.unlink()
    files.remove_tree(shared_folder)
    is_shared = spread.num_workers() > 0
    place = shared_folder if is_shared else folder
    with closing(Spill(place, callbacks.on_rows_read, shared=is_shared, takes_all=takes_all)) as spill:
        yield spill


@spread.task
def sanity_sample(dataset: IndexedDataset, rows: int, schema: Schema, seed: int) -> list[Chunk]:
    """Return a few examples from all over the dataset's first `rows`."""
    numbers = sampler.stratified_sample(rows, min(rows, SANITY_ROWS), seed, "probe", sampler.FEW_BLOCKS_SAMPLED)
    return dataset.gather(numbers, schema.columns)


def _describe_label(label: Label) -> str:
    if label.positive is None:
        return f"{label.name} ({label.task})"
    return f'{label.name} ({label.task}: "{label.positive}" against "{label.negative or "any other"}")'


def _describe_feature(feature: Feature) -> str:
    has_log_weights = feature.role == "weighted" and feature.transform == "log"
    return f"{feature.name} (log)" if has_log_weights else feature.name
