"""`--init-from`: a new run's first checkpoint, made from an old model's rows."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.row_files import Rows
from sparseloom.config.job import Job, flag
from sparseloom.config.resolved import InputConfig
from sparseloom.data.features.feature import Feature
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.models.catalog import BUILT_IN, ModelFn
from sparseloom.store.share import Share
from sparseloom.store.spec import DENSE, RESERVED, WAITING, WIDE, TableSpec
from sparseloom.store.store import Store, backend_of
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_first
from sparseloom.training import inheriting
from sparseloom.training.daily.calendar import Calendar, Period
from sparseloom.training.inputs.rereading import open_data
from sparseloom.training.rearranging import Rearranger
from sparseloom.training.state import Guesses, RunState

_RULES_FOR_CELLS = ("missing", "pad", "fold", "decimal")
"""The settings from which a feature's `rules` are made."""


class _DenseStart(NamedTuple):
    """The first rows of a new run's dense parameters, and the names of those that owe them to the old model."""

    rows: dict[str, Rows]
    kept: list[str]
    rearranged: list[str]


class WarmStart:
    """An old model, and what a new run takes from it.

    Args:
        uri: The old run or saved store.
        unset: The settings that the new run is not to take over.
    """

    def __init__(self, uri: str, unset: Collection[str]) -> None:
        self._checkpoint = Checkpoint.open(uri)
        self._path = self._checkpoint.folder.path
        self._unset = unset
        manifest = self._checkpoint.manifest
        self._old = None if manifest.run is None else RunState.of(manifest, self._path)
        """None for a saved store, which has rows and no settings."""
        self.histories = self._old.encoding.histories if self._old else ()

    @property
    def run(self) -> RunState | None:
        """The old run, unless the folder holds a saved store."""
        return self._old

    def job_for(self, flags: Job) -> Job:
        """Return the command's job, with what it inherits before the data is opened."""
        return inheriting.job_for(flags, self._unset, self._old) if self._old else flags

    def flags_for(self, job: Job) -> dict[str, Any]:
        """Return the old run's flags that count as given to the new one."""
        return inheriting.flags_for(job, self._old) if self._old else {}

    def with_columns(self, job: Job, data: Any) -> Job:
        """Return the job with what it inherits about the columns that this data has."""
        return inheriting.with_columns(job, self._unset, self._old, data) if self._old else job

    def adopt(self, schema: Schema, given: Collection[str]) -> Schema:
        """Return the schema with the old buckets, rules and label scales, under which the old weights have meaning."""
        if self._old is None:
            return schema
        adopted = {"edges", "vector_edges", "scaling", "positions"}
        if not any(name in given or name in self._unset for name in _RULES_FOR_CELLS):
            adopted.add("rules")

        old_features = {
            _kind_of(feature): feature
            for feature in self._old.encoding.features
            if feature.name not in self._old.guesses.unsettled
        }
        features = []
        for feature in schema.features:
            old_feature = old_features.get(_kind_of(feature), feature)
            features.append(feature.model_dump() | old_feature.model_dump(include=adopted))

        old_labels = {(label.name, label.task): label for label in self._old.encoding.labels}
        labels = []
        for label in schema.labels:
            old_label = old_labels.get((label.name, label.task), label)
            labels.append(label.model_copy(update={"offset": old_label.offset, "scale": old_label.scale}))

        return Schema(**{**dict(schema), "features": features, "labels": labels})

    def guesses_with(self, guesses: Guesses, schema: Schema, named: Collection[str]) -> Guesses:
        """Return the new run's guesses with the old run's that it has taken over. What that one settled stays so."""
        if self._old is None:
            return guesses
        old = self._old.guesses
        features = [feature.name for feature in schema.features]
        inherited = [name for name in features if name in old.roles and name not in named]
        settled = self._old.job.columns.keys() - old.unsettled
        return Guesses(
            roles=list(dict.fromkeys([*guesses.roles, *inherited])),
            unsettled=[name for name in guesses.unsettled if name not in settled],
            rows=guesses.rows,
        )

    def has_counted(self, start: RunState, calendar: Calendar, days: Sequence[Period]) -> bool:
        """Return whether the old rows' counts may hold the labels of any of these days."""
        old = self._old
        if old is None:
            return False
        trained = [Period.parse(day.day) for day in (*old.days, old.today) if day and not day.skipped]
        if trained and days[0].start < trained[-1].following().start:
            return True

        old_files = [*old.data, *(file for day in old.days for file in day.files)]
        old_digests = {file["digest"] for file in old_files}
        for day in days:
            source = open_data(start.job, start.encoding, day.fill(calendar.patterns))
            if any(file["digest"] in old_digests for file in source.identity()):
                return True
        return False

    def write(
        self, start: RunState, model_fn: ModelFn | None, fresh: Store, folder: CheckpointDirectory, repeats_labels: bool
    ) -> list[tuple[str, str]]:
        """Write the new run's first checkpoint, and return the titled lines that say what it has of the old model.

        Args:
            start: The new run.
            model_fn: Its model, if that is the user's own.
            fresh: A store with its tables, and its dense parameters' first values.
            folder: Its folder.
            repeats_labels: Whether the old run may have counted the new one's examples, which must not be shown those
                counts.
        """
        job = start.job
        self._check_field_aware_rows(job)
        specs = dict(backend_of(fresh).specs)
        tables = [name for name in specs if self._carries_over(name, specs[name], start)]
        dense = self._dense_start(start, model_fn, fresh)
        if not (tables or dense.kept or dense.rearranged):
            raise InputError(f"{self._path} has no table or parameter that this run has. Check --init-from.")

        counted = {job.columns[name].table or name for name in job.counts}
        cleared = [name for name in tables if repeats_labels and name in counted]
        source = self._checkpoint.only(tables)
        ranges = ranges_for(source.size)
        parts = _new_ranges(source, ranges, seed=job.seed, specs=specs, dense=dense.rows, cleared=cleared)
        write_first(folder, parts, ranges, 0, start.model_dump())

        if cleared:
            notices.note(
                f"The counts of {', '.join(cleared)} start from 0, as those in {self._path} may hold the labels of "
                "these very examples."
            )
        self._note_end_of_eviction(job)
        return self._summary(specs, kept={*tables, *dense.kept}, rearranged=dense.rearranged)

    def _check_field_aware_rows(self, job: Job) -> None:
        """Refuse rows of `ffm` whose factors would meet other columns than they were learnt for."""
        if self._old is None:
            return
        old = self._old.job
        if not any(model in BUILT_IN and BUILT_IN[model].field_aware for model in (old.model, job.model)):
            return
        if old.model != job.model:
            raise InputError(
                f"{self._path} holds {old.model}, whose rows mean something else to {job.model}. Leave out --model or "
                "--init-from."
            )
        old_columns = InputConfig.of(old).columns
        if old_columns != InputConfig.of(job).columns or old.dim != job.dim:
            raise InputError(
                f"A row of ffm has factors for each column in turn, so to start from {self._path} it needs --dim "
                f"{old.dim} and these columns in this order: {', '.join(old_columns)}. Or leave out --init-from."
            )

    def _carries_over(self, name: str, spec: TableSpec, start: RunState) -> bool:
        """Return whether a table takes the old rows, or refuse one that would but has another dim."""
        old_spec = self._checkpoint.specs.get(name)
        if old_spec is None or name.startswith(RESERVED):
            return False
        if self._old and _meanings_of_ids(self._old, name) != _meanings_of_ids(start, name):
            return False
        if old_spec.dim != spec.dim:
            raise InputError(
                f'In {self._path}, table "{name}" has dim {old_spec.dim}, not {spec.dim}. Give the same --dim, or to '
                f"start it afresh, another name with [columns.{name}] table."
            )
        return True

    def _dense_start(self, start: RunState, model_fn: ModelFn | None, fresh: Store) -> _DenseStart:
        backend = backend_of(fresh)
        rows = {name: backend.export(name) for name in backend.specs if name.startswith(DENSE)}
        rearranger = Rearranger(self._old, start, model_fn)
        kept = []
        rearranged = []
        for name, saved in self._saved_dense(list(rows)):
            old_spec = self._checkpoint.specs[name]
            spec = backend.specs[name]
            old_weights = saved.weights.reshape(old_spec.shape or ())
            fresh_weights = rows[name].weights.reshape(spec.shape or ())
            if rearranger.fits_as_it_is(name, old_weights.shape, fresh_weights.shape):
                rows[name] = _converted(saved, old_spec, spec)
                kept.append(name)
                continue
            weights = rearranger.rearrange(name, old_weights, fresh_weights)
            if weights is not None:
                rows[name] = spec.new_rows(rows[name].ids, weights.reshape(rows[name].weights.shape))
                rearranged.append(name)
        return _DenseStart(rows, kept, rearranged)

    def _saved_dense(self, names: Sequence[str]) -> Iterator[tuple[str, Rows]]:
        """Yield those of the dense parameters that the old model has, each with its rows in order."""
        for memory in self._checkpoint.only(names).read_ranges(1):
            for name in names:
                if name in memory.specs:
                    yield name, memory.read(name, np.argsort(memory.ids(name)))

    def _note_end_of_eviction(self, job: Job) -> None:
        if self._old is None or not self._old.job.days or job.days:
            return
        unused = [flag(name) for name in ("min_show", "max_idle_days") if getattr(self._old.job, name) is not None]
        if unused:
            notices.note(f"Without --days nothing is evicted, so the old run's {' and '.join(unused)} ends here.")

    def _summary(
        self, specs: Mapping[str, TableSpec], kept: Collection[str], rearranged: Collection[str]
    ) -> list[tuple[str, str]]:
        old_specs = self._checkpoint.specs
        names = [name for name in specs if not name.startswith(WAITING)]
        outcomes = {
            "kept": [name for name in names if name in kept],
            "new state": [name for name in names if name in kept and not _same_optimizer(old_specs[name], specs[name])],
            "rearranged": [name for name in names if name in rearranged],
            "fresh": [name for name in names if name not in kept and name not in rearranged],
            "dropped": [name for name in old_specs if name not in specs and not name.startswith(WAITING)],
        }
        lines = [("init from", f"{self._path}, step {self._checkpoint.manifest.step:,}")]
        for title, tables in outcomes.items():
            if tables:
                lines.append((title, ", ".join(name.removeprefix(DENSE) for name in tables)))
        return lines


def _new_ranges(
    source: Checkpoint,
    ranges: int,
    *,
    seed: int,
    specs: Mapping[str, TableSpec],
    dense: Mapping[str, Rows],
    cleared: Collection[str],
) -> Iterator[TableMemory]:
    """Yield the new run's rows, one range of ids at a time. The `cleared` tables lose their counts."""
    for number, old_memory in enumerate(source.read_ranges(ranges)):
        memory = TableMemory.of(seed, specs)
        for name, spec in specs.items():
            if name not in old_memory.specs:
                continue
            for old_rows in old_memory.chunks(name, np.arange(old_memory.size(name))):
                rows = _converted(old_rows, old_memory.specs[name], spec)
                if name in cleared:
                    rows.counts[:] = 0
                memory.write(name, rows)
        for name, rows in dense.items():
            memory.write(name, Share(number, ranges).filter(rows))
        yield memory
        memory.clear()


def _kind_of(feature: Feature) -> Hashable:
    """Return what two features must have in common for the new one to be fitted as the old one was."""
    return feature.name, feature.role, feature.transform, feature.scaling and feature.scaling.size


def _meanings_of_ids(state: RunState, table: str) -> set[Hashable]:
    """Return what a table's ids stand for: buckets, a vector's elements, or None for the cells themselves."""
    meanings: dict[str, Hashable] = {}
    for feature in state.encoding.features:
        if feature.crossed:
            meanings[feature.name] = tuple(meanings[name] for name in feature.crossed)
        elif feature.role == "numeric":
            meanings[feature.name] = (feature.transform, feature.edges)
        else:
            meanings[feature.name] = feature.vector_size or None
    columns = state.job.columns
    return {meanings[name] for name in meanings if (columns[name].table or name) == table.removesuffix(WIDE)}


def _same_optimizer(old: TableSpec, new: TableSpec) -> bool:
    return old.rule.code == new.rule.code


def _converted(old_rows: Rows, old: TableSpec, new: TableSpec) -> Rows:
    """Return rows in a new table's layout. Optimizer state carries over only to the same kind of optimizer."""
    rows = new.new_rows(old_rows.ids, old_rows.weights)
    rows.idle[:] = old_rows.idle
    if old.average == new.average:
        rows.counts[:] = old_rows.counts
    else:  # With --average a row has a second pair of show and click, which starts as the first.
        rows.counts[:] = np.tile(old_rows.counts[:, :2], 2 if new.average else 1)
    if _same_optimizer(old, new):
        rows.state[:] = old_rows.state
    return rows
