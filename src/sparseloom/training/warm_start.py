"""`--init-from`: a new run's first checkpoint, made from an old model's rows."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sparseloom.checkpoint.folder import Folder
from sparseloom.checkpoint.parts import Rows
from sparseloom.data.schema import Schema
from sparseloom.errors import InputError
from sparseloom.kernels.jit import Array
from sparseloom.models.catalog import BUILT_IN, Builder
from sparseloom.store.arena import Arena
from sparseloom.store.share import Share
from sparseloom.store.spec import DENSE, RESERVED, WAITING, WIDE, TableSpec
from sparseloom.store.store import Store
from sparseloom.tools.ranges import Checkpoint, ranges_for, write_first
from sparseloom.training.inputs import Inputs
from sparseloom.training.job import ColumnSettings, Job
from sparseloom.training.models import on_cpu
from sparseloom.training.record import Record


def inherit(job: Job, old: Job) -> Job:
    """The old model's kind and sizes, where the command doesn't give its own."""
    unset = {"model", "dim", "hidden"} - job.model_fields_set
    if job.model != old.model and not ("model" in unset and old.model in BUILT_IN):
        unset &= {"dim"} if old.dim > 1 else set()
    return job.model_copy(update={key: getattr(old, key) for key in unset if getattr(old, key) is not None})


class WarmStart:
    def __init__(self, uri: str) -> None:
        self._old = Checkpoint.open(uri)
        self.record = None if self._old.manifest.run is None else Record.of(self._old.manifest, self._old.folder.path)

    def adopt(self, schema: Schema) -> Schema:
        """With the old bucket edges and label scales, under which alone the old weights mean what they did."""
        if self.record is None:
            return schema
        edges = {(each.name, each.transform): each.edges for each in self.record.encoding.features}
        scales = {
            (each.name, each.task): {"offset": each.offset, "scale": each.scale} for each in self.record.encoding.labels
        }
        features = [
            each.model_copy(update={"edges": edges.get((each.name, each.transform), each.edges)})
            for each in schema.features
        ]
        labels = [each.model_copy(update=scales.get((each.name, each.task))) for each in schema.labels]
        return Schema(**{**dict(schema), "features": [each.model_dump() for each in features], "labels": labels})

    def write(self, start: Record, own: Builder | None, fresh: Store, folder: Folder) -> list[str]:
        """`fresh` has the new run's tables, and its dense parameters' first values. Returns what to tell the user."""
        specs, old = dict(fresh._backend.specs), self._old
        kept = [name for name in specs if self._carries_over(name, specs[name], start.job)]
        source = old.only([*kept, *(name for name in specs if name.startswith(DENSE))])
        count, outcomes = ranges_for(source.size), dict.fromkeys(kept, "kept")
        dense = {name: fresh._backend.export(name) for name in specs if name.startswith(DENSE)}
        moves = _moves(Inputs(self.record.job).shapes, Inputs(start.job).shapes) if self.record else None
        grown = _shapes_with_another_column(start, own) if moves else {}
        for arena in old.only(dense).shares(1):
            for name in dense.keys() & arena.specs.keys():
                saved = arena.read(name, np.argsort(arena.ids(name)))
                if found := _dense(saved, old.specs[name], dense[name], specs[name], moves, grown.get(name)):
                    dense[name], outcomes[name] = found
        if not outcomes:
            raise InputError(f"{old.folder.path} has no table or parameter that this run has. Check --init-from.")

        def arenas() -> Iterator[Arena]:
            for number, before in enumerate(source.shares(count)):
                after = Arena.of(start.job.seed, specs)
                for name in (*kept, *(WAITING + name for name in kept)):
                    for rows in (
                        before.chunks(name, np.arange(before.size(name))) if name in specs.keys() & before.specs else ()
                    ):
                        after.write(name, _converted(rows, old.specs[name], specs[name]))
                for name, rows in dense.items():
                    after.write(name, Share(number, count).filter(rows))
                yield after
                after.clear()

        write_first(folder, arenas(), count, 0, start.model_dump(mode="json"))
        names = {
            "kept": [name for name in specs if outcomes.get(name) == "kept"],
            "refitted": [name for name in specs if outcomes.get(name) == "refitted"],
            "fresh": [name for name in specs if name not in outcomes and not name.startswith(WAITING)],
            "dropped": [name for name in old.specs if name not in specs and not name.startswith(WAITING)],
        }
        lines = [
            f"{title:12}{', '.join(name.removeprefix(DENSE) for name in each)}" for title, each in names.items() if each
        ]
        return [f"{'init from':12}{old.folder.path}, step {old.manifest.step:,}", *lines]

    def _carries_over(self, name: str, spec: TableSpec, job: Job) -> bool:
        if name.startswith(RESERVED) or name not in self._old.specs:
            return False
        if self.record and _meanings(self.record.job, name) != _meanings(job, name):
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


def _shapes_with_another_column(start: Record, own: Builder | None) -> dict[str, tuple[int, ...]]:
    """The axes that grow are those over the columns. Sizes alone can't tell: a layer may be as wide as its input."""
    job = start.job.model_copy(update={"columns": {**start.job.columns, "\0": ColumnSettings(role="categorical")}})
    try:
        return {DENSE + name: each.shape for name, each in on_cpu(job, start.encoding, own).weights().items()}
    except Exception:  # A user's module that takes only its own columns.
        return {}


def _meanings(job: Job, table: str) -> set[str | None]:
    """What the table's ids stand for: buckets of numbers, or the cells themselves."""
    columns = [column for name, column in job.columns.items() if (column.table or name) == table.removesuffix(WIDE)]
    return {column.transform if column.role == "numeric" else None for column in columns}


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
