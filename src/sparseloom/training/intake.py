"""From a job's data to what training needs of it: the rows by number, and the schema that encodes them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, get_args

from sparseloom.checkpoint.files import Location
from sparseloom.data import order
from sparseloom.data.base import Chunk, Role
from sparseloom.data.doubts import LateFractions, doubts
from sparseloom.data.faults import reading
from sparseloom.data.joins import SideFile, needed
from sparseloom.data.matching import check_matches
from sparseloom.data.schema import Label, Schema
from sparseloom.data.shelf import Shelf
from sparseloom.data.source import Source
from sparseloom.data.spool import Spool
from sparseloom.data.survey import SAMPLE_ROWS, Survey
from sparseloom.notices import printable
from sparseloom.training.job import Job
from sparseloom.training.progress import Progress
from sparseloom.training.roles import Roles, options_of

PROBE_ROWS = 1024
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
    def __init__(self, job: Job, data: Any, valid: Any, *, glance: bool = False) -> None:
        """Writes nothing, so a wrong name shows first. A `glance` needs no label, and reads no data to its end."""
        self._job, options = job, options_of(job)
        self.source = Source(data, options)
        if not glance:
            self.source.discover()
        sides = [SideFile(each, options) for each in job.join]
        self.source.joined = [side.source for side in sides]
        self.roles = roles = Roles(job, self.source, sides, needs_label=not glance)
        self._sides = [(side.source, *side.read(names)) for side in sides if (names := roles.brought_by(side))]
        self._joins = [join for _, join, _ in self._sides]
        self._columns = needed(self._joins, roles.columns)
        self.valid = None if valid is None else Source(valid, options._replace(known=self._columns))
        if self.valid:
            self.valid.require(needed(self._joins, roles.labels), "which the training data has")
            self.valid.require(needed(self._joins, roles.features), "which the training data has", blank_will_do=True)

    @contextmanager
    def survey(self, folder: Location, progress: Progress, streams: bool) -> Iterator[Surveyed]:
        """Any temporary copy of the data is in `folder` until the block ends."""
        job, source, roles = self._job, self.source, self.roles
        window_rows = order.window_rows(len(roles.features))
        with closing(Spool(folder, progress.reading, shared=job.distributed)) as spool:
            shelf = None if streams else Shelf.of(source, self._columns, spool, None if job.no_shuffle else window_rows)
            seen, survey, schema = self.look(None if job.no_shuffle else shelf)
            if shelf is not None and job.on_bad_rows == "skip":
                shelf = shelf.sifted(source, self._columns) if job.no_shuffle else seen
            schema, rows = survey.fit(schema, job.seed), len(seen)
            probe = list(seen.take(order.scattered(rows, min(rows, PROBE_ROWS), job.seed, "probe"), schema.columns))
            notes = [*self._describe(schema), *self.warnings(schema, survey)]
            if job.no_shuffle and (shelf is None or len(shelf) > rows):
                self._watch_the_rest(LateFractions(source, survey, roles.undecided), shelf)
            del seen, survey
            if not streams:
                source.report()
            try:
                yield Surveyed(roles.settle(schema), schema, shelf, window_rows, rows, probe, notes)
            finally:
                for each in filter(None, (source, self.valid)):
                    each.report()

    def look(self, shelf: Shelf | None) -> tuple[Shelf, Survey, Schema]:
        """Survey a shelf, or else the first rows. Returns them without any that are skipped, and a schema to fit.

        Which rows are bad depends on the roles, and the roles depend on the rows, so this goes on until they agree.
        """
        source, skips = self.source, self._job.on_bad_rows == "skip"
        seen = Shelf.head(source, self._columns, HEAD_ROWS) if shelf is None else shelf
        for last_round in (False, False, True):
            if not len(seen):
                raise source.empty()
            survey = Survey(seen, source.locate, self._joins, self.roles.questions())
            schema = survey.complete(self.roles.schema(survey.facts, self._joins))
            source.check = schema.encode
            if not skips or last_round:
                break
            sound = (
                Shelf.head(source, self._columns, HEAD_ROWS) if shelf is None else shelf.sifted(source, self._columns)
            )
            if sound.has_the_rows_of(seen):
                break
            seen = sound
        if not skips:
            self._check_sides(schema)
        if not self._job.allow_unmatched:
            self._check_matches(survey)
        return seen, survey, schema

    def _check_matches(self, survey: Survey) -> None:
        for source, join, everything in self._sides:
            sample = survey.sample([join.key], SAMPLE_ROWS, self._job.seed)
            check_matches(join, source.name, everything.batch[0], (chunk.batch[join.key] for chunk in sample))

    def _check_sides(self, schema: Schema) -> None:
        """A bad cell in a joined file is reported at its own line, even if no row needs it until prediction."""
        for source, join, everything in self._sides:
            for feature in schema.features:
                if feature.name in join.columns:
                    with reading("column", feature.name, everything, source.locate) as array:
                        feature.encode(array, schema.decimal)

    def warnings(self, schema: Schema, survey: Survey) -> list[str]:
        found = (*self.roles.doubts(), *doubts(schema, survey, self.roles.undecided, self._job.seed))
        return [f"Warning: {each}" for each in found]

    def _watch_the_rest(self, late: LateFractions, shelf: Shelf | None) -> None:
        """Of an unshuffled run's rows: now if they are on a shelf, or else as they stream."""
        if shelf is None:
            self.source.watch = late.look
        elif late.columns:
            for chunk in shelf.scan(lambda: late.columns):
                late.look(chunk)
                if not late.columns:
                    break

    @property
    def formats(self) -> str:
        counts = Counter(each.format for each in self.source.inputs)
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
        everywhere = [*self.roles.everything, *(name for each in self.source.inputs for name in each.columns)]
        unused = {name.casefold(): name for name in everywhere if name.casefold() not in used}
        lines["ignored"] = ", ".join(unused.values())
        return [f"{title:12}{printable(text)}" for title, text in lines.items() if text]


def describe_label(label: Label) -> str:
    words = "" if label.positive is None else f': "{label.positive}" against "{label.negative or "any other"}"'
    return f"{label.name} ({label.task}{words})"
