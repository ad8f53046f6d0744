"""Day by day: score the day, train on it once, then age, evict and save."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from sparseloom import notices
from sparseloom.config import schedules
from sparseloom.config.job import Job
from sparseloom.config.resolved import SamplingConfig, check_life_cycle
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError
from sparseloom.runtime.metrics import format_main_scores
from sparseloom.store.backend import Backend
from sparseloom.store.eviction import EvictionThreshold, ageing
from sparseloom.store.reading import table_names
from sparseloom.store.spec import DENSE, WAITING, WIDE
from sparseloom.store.store import Store, backend_of
from sparseloom.training import rereading
from sparseloom.training.daily import past_days, settling
from sparseloom.training.daily.calendar import Calendar, Period, PlannedDay
from sparseloom.training.daily.contents import DayContents
from sparseloom.training.plan import Plan, untrained, write_settings
from sparseloom.training.runner import RunnerFactory
from sparseloom.training.segment import TrainingSegment, validation_on
from sparseloom.training.state import Day, RunState
from sparseloom.training.trainer import Trainer

_FILES_LISTED = 10_000
_COLUMNS_NAMED = 20
_TOO_MANY_TO_MISS = 20
"""By chance, none of this many expected examples would come on one day in 500 million."""
_ENOUGH_TO_DOUBT = 100
"""Rows. In fewer, a sparse column may well be blank."""


@dataclass
class DailyPlan(Plan):
    calendar: Calendar
    days: list[PlannedDay]
    """Those that were ahead when the run began."""
    valid: Source | None
    joined: list[rereading.Rejoined]
    surveyed: Period | None
    """The day from which this command has just chosen the roles and the defaults."""

    def _train(self, record: RunState, store: Store, workers: RunnerFactory | None) -> None:
        with ExitStack() as current:
            loop, stepper = current.enter_context(self._trainer(record, store, workers))
            for planned in self.days:
                name = str(planned.period)
                if record.days and name <= record.days[-1].day:  # Before a failure.
                    continue
                if loop.must_stop:
                    return
                if planned.skipped:
                    day = Day(day=name, first_step=loop.step, skipped=True, missing=planned.missing)
                    self._finish(planned.period, day, loop)
                    continue

                # The stamp is taken first, so that a file which changes while it is read shows as changed.
                stamp = past_days.stamp_of(self.calendar.files(planned.period))
                source = rereading.open_data(record.job, record.encoding, planned.period.fill(self.calendar.patterns))
                with rereading.indexed(record.job, record.encoding, source, self.folder.path, self.callbacks) as shelf:
                    is_new = record.today is None and planned.period != self.surveyed
                    if is_new and len(shelf) and self._settle(record, store, source, shelf, name):
                        current.close()
                        loop, stepper = current.enter_context(self._trainer(record, store, workers))
                    record.stamps[name] = stamp
                    sound = rereading.valid_rows(record.job, record.encoding, source, shelf)
                    self._train_on(planned, source, sound, loop, stepper)

    def _settle(self, record: RunState, store: Store, source: Source, shelf: IndexedDataset, day: str) -> bool:
        """Take what a new day shows of the columns into the record. Return whether the model is now made otherwise."""
        _note_new_columns(record, source, day)
        if not record.job.allow_unmatched:
            rereading.check_joins(self.joined, source, shelf)
        settled = settling.settled(record, source, shelf, day)
        has_changed = (settled.job, settled.encoding) != (record.job, record.encoding)
        if has_changed:
            self._remake(settled, day)

        trained_under = record.encoding
        for each in (self.start, record):
            each.job, each.encoding, each.guesses = settled.job, settled.encoding, settled.guesses
        if has_changed:
            self._fit_tables(store, trained_under)
            write_settings(record, record.paths, self.folder)
        return has_changed

    def _remake(self, settled: RunState, day: str) -> None:
        """Make the tables' settings and the validation rows anew, unless the model's parameters would be others."""
        check_life_cycle(settled.job, has_rows=True)
        fresh, constants = untrained(settled, self.model_fn)
        specs = dict(backend_of(fresh).specs)
        has_same_rows = specs.keys() == self.specs.keys() and all(specs[n].same_rows(self.specs[n]) for n in specs)
        if not has_same_rows or constants != settled.constants:
            pairs = zip(self.start.encoding.features, settled.encoding.features, strict=True)
            old, new = next((old, new) for old, new in pairs if old.role != new.role)
            raise InputError(
                f'"{new.name}" can\'t become {new.role} on {day}, as {settled.job.model} would need other parameters. '
                f"Name it in --{old.role}, or start a new run with --init-from and --{new.role}."
            )
        self.specs = specs
        self.validation = validation_on(self.valid, settled.encoding) if self.valid else None

    def _train_on(
        self, planned: PlannedDay, source: Source, shelf: IndexedDataset, loop: Trainer, stepper: RunnerFactory
    ) -> None:
        record, name = loop.state, str(planned.period)
        files = source.identity()
        if record.today is None:
            schedules.check_not_spent(record.job, loop.step)
            record.today = self._begin(planned, source, shelf, loop)
            record.today.file_count, record.today.files = len(files), files
            record.today.digest = past_days.digest_of(files)
            record.position.epochs = 0
        elif record.today.digest != past_days.digest_of(files):
            raise InputError(
                f"The files of {name} have changed since it was begun. {record.undoing(name, self.folder)}"
            )

        today = record.today
        finish = partial(self._finish, planned.period, today, loop)
        if len(shelf):
            stint = TrainingSegment.of_day(SamplingConfig.of(record.job), record.encoding, source, shelf, name)
            loop.run_day(stint, stepper(stint, loop.step, today.first_step), today, finish)
        else:
            finish()

    def _begin(self, planned: PlannedDay, source: Source, shelf: IndexedDataset, loop: Trainer) -> Day:
        """Score a day before it is trained on. That reads every row, so a bad one shows before the model changes."""
        schema = loop.state.encoding.for_training(source)
        day = Day(day=str(planned.period), marked=list(planned.marked), first_step=loop.step, rows=len(shelf))
        if len(shelf):
            contents = DayContents(schema)
            examples = (schema.encode(chunk, source.locate) for chunk in shelf.scan(lambda: schema.columns))
            examination = loop.examine(contents.watch(examples))
            day.scores = examination.scores
            day.insight = examination.diagnostics
            day.examples_digest = contents.digest
            day.blank_columns = contents.blank_columns
            if not loop.state.job.publish_anyway:
                _check_both_classes(schema, day, contents)
            _warn_of_blank_columns(loop.state, day)
        self.callbacks.on_message(f"{day.day}  before training: {format_main_scores(day.scores) or 'no rows'}")
        return day

    def _finish(self, period: Period, day: Day, loop: Trainer) -> None:
        """End a day. One without data says nothing of which ids are still in use, so no row ages by it."""
        record = loop.state
        if day.rows:
            day.evicted = _age_and_evict(loop.backend, record.job, day, period)
        day.table_rows = sum(loop.backend.size(name) for name in table_names(loop.backend))
        day.last_step = loop.step
        if day.insight:
            for earlier in record.days:
                earlier.insight = None
        record.days.append(day)
        record.today = None
        _forget_old_files(record)
        loop.end_day(day)
        trained = "skipped" if day.skipped else f"trained on {day.rows:,} rows of {day.file_count:,} file(s)"
        self.callbacks.on_message(
            f"{period}  {trained}; the tables hold {day.table_rows:,} rows, {day.evicted:,} evicted"
        )


def _check_both_classes(schema: Schema, day: Day, contents: DayContents) -> None:
    """Refuse a day without positives, or without negatives, where the model expects many. A log has failed."""
    for label, labelled in zip(schema.labels, contents.labelled, strict=True):
        suffix = f"_{label.name}" if len(schema.labels) > 1 else ""
        mean_label = day.scores.get(f"mean_label{suffix}")
        mean_prediction = day.scores.get(f"mean_prediction{suffix}")
        if mean_label not in (0, 1) or mean_prediction is None:
            continue
        expected = labelled * abs(mean_prediction - mean_label)
        if expected >= _TOO_MANY_TO_MISS:
            missing = "negatives" if mean_label else "positives"
            raise InputError(
                f'"{label.name}" has no {missing} in the {labelled:,} rows of {day.day}, where about {expected:,.0f} '
                f"would be usual. Mend the day's log, pass --skip-days {day.day}, or if it is right, --publish-anyway."
            )


def _warn_of_blank_columns(state: RunState, day: Day) -> None:
    gone_blank = [name for name in day.blank_columns if name not in state.guesses.unsettled]
    if gone_blank and state.days and day.rows >= _ENOUGH_TO_DOUBT:
        names = ", ".join(f'"{name}"' for name in gone_blank[:_COLUMNS_NAMED])
        notices.warn(f"{names} is blank in every row of {day.day}. Check the log. Its ids don't age by this day.")


def _idle_tables(job: Job, day: Day) -> set[str]:
    """Return the tables all of whose columns were blank. Such a day says nothing of which ids are still in use."""
    table_of = {name: column.table or name for name, column in job.columns.items()}
    used = {table for name, table in table_of.items() if name not in day.blank_columns}
    idle = set(table_of.values()) - used
    return idle | {table + WIDE for table in idle}


def _age_and_evict(backend: Backend, job: Job, day: Day, period: Period) -> int:
    """Let a day pass in the tables that it has used and that aren't frozen. Return how many rows that evicts."""
    specs = backend.specs
    idle = _idle_tables(job, day)
    names = []
    for name in specs:
        table = name.removeprefix(WAITING)
        if not (name.startswith(DENSE) or specs[table].frozen or table in idle):
            names.append(name)
    backend.age(names, ageing(period.days, job.decay or 0.0))
    if job.min_show is None and job.max_idle_days is None:
        return 0
    counts = backend.evict(names, EvictionThreshold.of(job.min_show, job.max_idle_days, job.evict_both))
    return sum(count for name, count in zip(names, counts, strict=True) if not name.startswith(WAITING))


def _note_new_columns(record: RunState, source: Source, day: str) -> None:
    source.discover()
    known = {name.casefold() for name in (*record.known_columns, *record.encoding.columns)}
    known |= {name.casefold() for name in record.given.get("ignore", ())}
    new = {name.casefold(): name for each in source.readers for name in each.columns if name.casefold() not in known}
    if new:
        names = ", ".join(f'"{name}"' for name in list(new.values())[:20])
        more = f" and {len(new) - 20:,} more" if len(new) > 20 else ""
        notices.note(
            f"{day} has the new column(s) {names}{more}, which the model leaves out. To learn from them, start a new "
            "run with --init-from."
        )
        record.known_columns += new.values()


def _forget_old_files(record: RunState) -> None:
    """Every manifest has the whole record, which must stay small for years. The days' digests and counts stay."""
    listed = 0
    for day in reversed(record.days):
        if listed > _FILES_LISTED:
            day.files = []
        listed += day.file_count
