"""From a job's data to what training needs of it: the rows by number, and the schema that encodes them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from sparseloom.checkpoint.files import Location
from sparseloom.data import order
from sparseloom.data.base import Chunk
from sparseloom.data.schema import Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.data.spool import Spool
from sparseloom.data.survey import Survey
from sparseloom.training.job import Job
from sparseloom.training.progress import Progress
from sparseloom.training.roles import Roles

_PROBE_ROWS = 256
HEAD_ROWS = 1 << 18
"""An unshuffled run goes by this many first rows, so that it gives the same model whether or not it can stream."""


@dataclass(frozen=True)
class Surveyed:
    job: Job
    """With every column's role and every label's task settled."""
    schema: Schema
    shelf: Shelf | None
    """None for a stream."""
    window_rows: int
    surveyed_rows: int
    probe: list[Chunk]
    """A few rows from all over."""
    notes: list[str]
    """The roles and any warnings, to be shown before training."""


class Intake:
    def __init__(self, job: Job, data: Any, valid: Any) -> None:
        """Reads only the files' first lines, so a wrong name shows before anything is written."""
        self._job, self.source = job, Source(data, job.column_names)
        self._roles = Roles(job, self.source)
        self.valid = None if valid is None else Source(valid, job.column_names)
        if self.valid:
            self.valid.require([*self._roles.features, *self._roles.labels], "which the training data has")

    @contextmanager
    def survey(self, folder: Location, progress: Progress, streams: bool) -> Iterator[Surveyed]:
        """Any temporary copy of the data is in `folder` until the block ends."""
        job, source, roles = self._job, self.source, self._roles
        window_rows = order.window_rows(len(roles.features))
        with closing(Spool(folder, progress.reading, shared=job.distributed)) as spool:
            shelf = None if streams else Shelf.of(source, roles.columns, spool, None if job.no_shuffle else window_rows)
            seen = Shelf.head(source, roles.columns, HEAD_ROWS) if shelf is None or job.no_shuffle else shelf
            if not (rows := len(seen)):
                raise source.empty()
            survey = Survey(seen, source.locate, roles.surveyed, roles.labels, roles.undecided)
            schema = survey.fit(roles.schema(survey.facts), job.seed)
            probe = list(seen.take(order.scattered(rows, min(rows, _PROBE_ROWS), job.seed, "probe"), schema.columns))
            notes = [*_describe(schema, source), *survey.doubts(roles.undecided)]
            del seen, survey
            yield Surveyed(roles.settle(schema), schema, shelf, window_rows, rows, probe, notes)


def _describe(schema: Schema, source: Source) -> list[str]:
    lines = {"label": ", ".join(f"{label.name} ({label.task})" for label in schema.labels), "weight": schema.weight}
    for role in ("categorical", "numeric", "multi", "sequence"):
        lines[role] = ", ".join(feature.name for feature in schema.features if feature.role == role)
    everywhere = dict.fromkeys(name for each in source.inputs for name in each.columns)
    lines["ignored"] = ", ".join(name for name in everywhere if name not in schema.columns)
    return [f"{title:12}{text}" for title, text in lines.items() if text]
