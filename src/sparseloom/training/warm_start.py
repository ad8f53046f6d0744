"""`--init-from`: a new run's first checkpoint, made from an old model's rows."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Array
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.row_files import Rows
from sparseloom.config.job import ColumnSettings, Job, flag
from sparseloom.config.resolved import InputConfig, ModelConfig
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime.factory import on_cpu
from sparseloom.store.share import Share
from sparseloom.store.spec import DENSE, RESERVED, WAITING, WIDE, TableSpec
from sparseloom.store.store import Store, backend_of
from sparseloom.store.table_memory import TableMemory
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_first
from sparseloom.training import inheriting
from sparseloom.training.daily.calendar import Calendar, Period
from sparseloom.training.rereading import open_data
from sparseloom.training.state import Guesses, RunState

_RULES_FOR_CELLS = ("missing", "pad", "fold", "decimal")


class WarmStart:
    """An old model, and what a new run takes from it."""

    def __init__(self, uri: str, unset: Collection[str]) -> None:
        """`unset` names the settings that the new run is not to take over."""
        self._old = Checkpoint.open(uri)
        self._unset = unset
        self.record = None if self._old.manifest.run is None else RunState.of(self._old.manifest, self._old.folder.path)

    def job_for(self, command: Job) -> Job:
        return inheriting.job_for(command, self._unset, self.record) if self.record else command

    def with_columns(self, job: Job, data: Any) -> Job:
        return inheriting.with_columns(job, self._unset, self.record, data) if self.record else job

    def adopt(self, schema: Schema, given: Collection[str]) -> Schema:
        """Return the schema with the old buckets, rules and label scales, under which the old weights have meaning."""
        if self.record is None:
            return schema
        old_features = {
            (each.name, each.role, each.transform): each
            for each in self.record.encoding.features
            if each.name not in self.record.guesses.unsettled
        }
        kept = {"edges", "vector_edges"}
        if not any(key in given or key in self._unset for key in _RULES_FOR_CELLS):
            kept.add("rules")
        features = []
        for feature in schema.features:
            old = old_features.get((feature.name, feature.role, feature.transform), feature)
            features.append(feature.model_dump() | old.model_dump(include=kept))

        scales = {
            (each.name, each.task): {"offset": each.offset, "scale": each.scale} for each in self.record.encoding.labels
        }
        labels = [each.model_copy(update=scales.get((each.name, each.task))) for each in schema.labels]
        return Schema(**{**dict(schema), "features": features, "labels": labels})

    def guesses_with(self, guesses: Guesses, schema: Schema, named: Collection[str]) -> Guesses:
        """Return the new run's guesses with the old run's that it has taken over. What that one settled stays so."""
        if self.record is None:
            return guesses
        old = self.record.guesses
        inherited = [each.name for each in schema.features if each.name in old.roles and each.name not in named]
        settled = self.record.job.columns.keys() - old.unsettled
        return Guesses(
            roles=list(dict.fromkeys([*guesses.roles, *inherited])),
            unsettled=[name for name in guesses.unsettled if name not in settled],
            rows=guesses.rows,
        )

    def has_counted(self, start: RunState, calendar: Calendar, days: Sequence[Period]) -> bool:
        """Return whether the old rows' counts may hold the labels of any of these days."""
        old = self.record
        if old is None:
            return False
        trained = [Period.parse(day.day) for day in (*old.days, old.today) if day and not day.skipped]
        if trained and days[0].start < trained[-1].following().start:
            return True
        counted = {file["digest"] for files in (old.data, *(day.files for day in old.days)) for file in files}
        sources = (open_data(start.job, start.encoding, day.fill(calendar.patterns)) for day in days)
        return any(file["digest"] in counted for source in sources for file in source.identity())

    def write(
        self, start: RunState, own: ModelFn | None, fresh: Store, folder: CheckpointDirectory, repeats_labels: bool
    ) -> list[str]:
        """Write the new run's first checkpoint, and return the lines that say what it has of the old model.

        `fresh` has the new run's tables, and its dense parameters' first values. `repeats_labels` says that the old run
        may have counted the new one's examples, which must not be shown those counts.
        """
        specs, old, job = dict(backend_of(fresh).specs), self._old, start.job
        kept = [name for name in specs if self._carries_over(name, specs[name], start)]
        dense, outcomes = self._dense_rows(start, own, fresh)
        outcomes |= dict.fromkeys(kept, "kept")
        if not outcomes:
            raise InputError(f"{old.folder.path} has no table or parameter that this run has. Check --init-from.")

        counted = {job.columns[name].table or name for name in job.counts} if repeats_labels else set()
        source = old.only(kept)
        count = ranges_for(source.size)

        def arenas() -> Iterator[TableMemory]:
            for number, before in enumerate(source.read_ranges(count)):
                after = TableMemory.of(job.seed, specs)
                for name in (name for name in specs if name in before.specs):
                    for rows in before.chunks(name, np.arange(before.size(name))):
                        converted = _converted(rows, old.specs[name], specs[name])
                        if name in counted:
                            converted.counts[:] = 0
                        after.write(name, converted)
                for name, rows in dense.items():
                    after.write(name, Share(number, count).filter(rows))
                yield after
                after.clear()

        write_first(folder, arenas(), count, 0, start.model_dump(mode="json"))
        if cleared := [name for name in kept if name in counted]:
            notices.note(
                f"The counts of {', '.join(cleared)} start from 0, as those in {old.folder.path} may hold the labels "
                "of these very examples."
            )
        return self._summary(job, specs, outcomes)

    def _dense_rows(self, start: RunState, own: ModelFn | None, fresh: Store) -> tuple[dict[str, Rows], dict[str, str]]:
        """Return the first rows of each dense parameter, and whether those from the old model are kept or refitted."""
        specs, old = backend_of(fresh).specs, self._old
        dense = {name: backend_of(fresh).export(name) for name in specs if name.startswith(DENSE)}
        moves = (
            _moves(InputConfig.of(self.record.job).shapes, InputConfig.of(start.job).shapes) if self.record else None
        )
        grown = _shapes_with_another_column(start, own) if moves else {}
        outcomes = {}
        for arena in old.only(dense).read_ranges(1):
            for name in dense.keys() & arena.specs.keys():
                saved = arena.read(name, np.argsort(arena.ids(name)))
                if found := _dense(saved, old.specs[name], dense[name], specs[name], moves, grown.get(name)):
                    dense[name], outcomes[name] = found
        return dense, outcomes

    def _summary(self, job: Job, specs: Mapping[str, TableSpec], outcomes: Mapping[str, str]) -> list[str]:
        old = self._old
        kept = [name for name in specs if outcomes.get(name) == "kept"]
        names = {
            "kept": kept,
            "new state": [name for name in kept if specs[name].rule.code != old.specs[name].rule.code],
            "refitted": [name for name in specs if outcomes.get(name) == "refitted"],
            "fresh": [name for name in specs if name not in outcomes and not name.startswith(WAITING)],
            "dropped": [name for name in old.specs if name not in specs and not name.startswith(WAITING)],
        }
        if self.record and self.record.job.days and not job.days:
            unused = [flag(key) for key in ("min_show", "max_idle_days") if getattr(self.record.job, key) is not None]
            if unused:
                notices.note(f"Without --days nothing is evicted, so the old run's {' and '.join(unused)} ends here.")
        lines = [
            f"{title:12}{', '.join(name.removeprefix(DENSE) for name in each)}" for title, each in names.items() if each
        ]
        return [f"{'init from':12}{old.folder.path}, step {old.manifest.step:,}", *lines]

    def _carries_over(self, name: str, spec: TableSpec, start: RunState) -> bool:
        if name.startswith(RESERVED) or name not in self._old.specs:
            return False
        if self.record and _meanings(self.record, name) != _meanings(start, name):
            return False
        if (dim := self._old.specs[name].dim) != spec.dim:
            raise InputError(
                f'In {self._old.folder.path}, table "{name}" has dim {dim}, not {spec.dim}. Give the same --dim, or '
                f"to start it afresh, another name with [columns.{name}] table."
            )
        return True


class _Moves(NamedTuple):
    """Of the columns side by side: the old and new width, and where the common ones were and now are."""

    widths: tuple[int, int]
    places: tuple[Array, Array]


def _dense(
    saved: Rows, old: TableSpec, fresh: Rows, new: TableSpec, moves: _Moves | None, grown: tuple[int, ...] | None
) -> tuple[Rows, str] | None:
    """Along an axis that runs over the columns, each column's weights move to its new place."""
    before, after = saved.weights.reshape(old.shape or ()), fresh.weights.reshape(new.shape or ()).copy()
    if before.shape == after.shape and grown in (None, after.shape):
        return _converted(saved, old, new), "kept"
    if moves is None or grown is None or not before.ndim == after.ndim == len(grown):
        return None
    places = []
    for was, now, larger in zip(before.shape, after.shape, grown, strict=True):
        if (was, now) != (moves.widths if larger != now else (now, now)):
            return None
        places.append(moves.places if larger != now else (np.arange(now), np.arange(now)))
    after[np.ix_(*(to for _, to in places))] = before[np.ix_(*(at for at, _ in places))]
    return new.new_rows(fresh.ids, after.reshape(fresh.weights.shape)), "refitted"


def _shapes_with_another_column(start: RunState, own: ModelFn | None) -> dict[str, tuple[int, ...]]:
    """The axes that grow are those over the columns. Sizes alone can't tell: a layer may be as wide as its input."""
    job = start.job.model_copy(update={"columns": {**start.job.columns, "\0": ColumnSettings(role="categorical")}})
    try:
        return {
            DENSE + name: each.shape
            for name, each in on_cpu(ModelConfig.of(job, start.encoding), own).weights().items()
        }
    except Exception:  # A user's module that takes only its own columns.
        return {}


def _meanings(record: RunState, table: str) -> set[tuple[str | None, tuple[float, ...]] | None]:
    """Return what the table's ids stand for: buckets of numbers, or None for the cells themselves."""
    tables = {name: column.table or name for name, column in record.job.columns.items()}
    features = [each for each in record.encoding.features if tables[each.name] == table.removesuffix(WIDE)]
    return {(each.transform, each.edges) if each.role == "numeric" else None for each in features}


def _moves(old: Mapping[str, tuple[int, ...]], new: Mapping[str, tuple[int, ...]]) -> _Moves | None:
    if list(old.items()) == list(new.items()):
        return None
    spans = []
    for shapes in (old, new):
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if not name.endswith(WIDE)}
        spans.append(
            dict(zip(sizes, np.split(np.arange(sum(sizes.values())), np.cumsum([*sizes.values()])), strict=False))
        )
    common = [name for name in spans[0] if old[name] == new.get(name)]
    at, to = (np.concatenate([np.zeros(0, np.int64), *(each[name] for name in common)]) for each in spans)
    before, after = (sum(map(len, each.values())) for each in spans)
    return _Moves((before, after), (at, to))


def _converted(rows: Rows, old: TableSpec, new: TableSpec) -> Rows:
    """Optimizer state carries over only to the same kind of optimizer."""
    result = new.new_rows(rows.ids, rows.weights)
    result.idle[:], result.counts[:] = (
        rows.idle,
        rows.counts if old.average == new.average else np.tile(rows.counts[:, :2], 1 + new.average),
    )
    if old.rule.code == new.rule.code:
        result.state[:] = rows.state
    return result
