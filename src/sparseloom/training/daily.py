"""Day by day: score the day, train on it once, then age, evict and save."""

import json
from dataclasses import dataclass
from functools import partial

from sparseloom.checkpoint.files import checksum
from sparseloom.errors import InputError
from sparseloom.store.eviction import Cutoff, ageing
from sparseloom.store.spec import DENSE, WAITING
from sparseloom.training.calendar import Calendar, Period
from sparseloom.training.later_days import more_data
from sparseloom.training.loop import Loop, brief
from sparseloom.training.plan import Plan, Stepper
from sparseloom.training.record import Day, Record
from sparseloom.training.stint import Stint

_FILES_LISTED = 10_000


@dataclass(frozen=True)
class DailyPlan(Plan):
    calendar: Calendar
    days: list[tuple[Period, bool]]
    """Those that were ahead when the run began, and whether each is skipped."""

    def _train(self, loop: Loop, stepper: Stepper) -> None:
        record = loop.record
        for period, skipped in self.days:
            if record.days and str(period) <= record.days[-1].day:  # Before a failure.
                continue
            if loop.at_max_steps:
                return
            if skipped:
                self._finish(period, Day(day=str(period), first_step=loop.step, skipped=True), loop)
            else:
                self._train_on(period, loop, stepper)

    def _train_on(self, period: Period, loop: Loop, stepper: Stepper) -> None:
        record, job, schema = loop.record, self.start.job, self.start.encoding
        paths = period.fill(self.calendar.patterns)
        with more_data(job, schema, paths, self.folder.path, self.progress) as (source, shelf):
            files = source.identity()
            digest = checksum(json.dumps([each["digest"] for each in files]).encode())
            if record.today is None:
                examples = (schema.encode(chunk, source.locate) for chunk in shelf.scan(lambda: schema.columns))
                scores, insight = loop.examine(examples)[1:3] if len(shelf) else ({}, None)
                record.today = Day(
                    day=str(period),
                    first_step=loop.step,
                    scores=scores,
                    rows=len(shelf),
                    file_count=len(files),
                    files=files,
                    digest=digest,
                )
                record.today.insight, record.position.epochs = insight, 0
                self.progress.note(f"{period}  before training: {brief(scores) or 'no rows'}")
            elif record.today.digest != digest:
                raise InputError(
                    f"The files of {period} have changed since it was begun. {record.undoing(self.folder)}"
                )
            today, finish = record.today, partial(self._finish, period, record.today, loop)
            if len(shelf):
                stint = Stint.of_day(job, schema, source, shelf, str(period))
                loop.run_day(stint, stepper(stint, loop.step, today.first_step), today, finish)
            else:
                finish()

    def _finish(self, period: Period, day: Day, loop: Loop) -> None:
        """Time passes on a skipped day too. Frozen tables stand outside it."""
        record, job, backend = loop.record, self.start.job, loop.store._backend
        specs = backend.specs
        names = [name for name in specs if not (name.startswith(DENSE) or specs[name.removeprefix(WAITING)].frozen)]
        backend.age(names, ageing(period.days, job.decay or 0.0))
        if job.min_show is not None or job.max_idle_days is not None:
            counts = backend.evict(names, Cutoff.of(job.min_show, job.max_idle_days, job.evict_both))
            day.evicted = sum(count for name, count in zip(names, counts, strict=True) if not name.startswith(WAITING))
        day.table_rows, day.last_step = sum(len(loop.store[name]) for name in loop.store), loop.step
        for earlier in record.days if day.insight else ():
            earlier.insight = None
        record.days.append(day)
        record.today = None
        _forget_old_files(record)
        loop.end_day(day)
        trained = "skipped" if day.skipped else f"trained on {day.rows:,} rows of {day.file_count:,} file(s)"
        self.progress.note(f"{period}  {trained}; the tables hold {day.table_rows:,} rows, {day.evicted:,} evicted")


def _forget_old_files(record: Record) -> None:
    """Every manifest has the whole record, which must stay small for years. The days' digests and counts stay."""
    listed = 0
    for day in reversed(record.days):
        if listed > _FILES_LISTED:
            day.files = []
        listed += day.file_count
