"""Day by day: score the day, train on it once, then age, evict and save."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sparseloom import notices
from sparseloom.config import schedules
from sparseloom.config.column_changes import ColumnChange
from sparseloom.config.resolved import SamplingConfig, check_life_cycle
from sparseloom.data import spread
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.schema import Schema
from sparseloom.data.selection import AllExamples
from sparseloom.data.source import Source
from sparseloom.errors import InputError, RejectedModelError
from sparseloom.runtime.metrics import format_main_scores
from sparseloom.store.reading import table_names
from sparseloom.store.store import Store, backend_of
from sparseloom.training import two_tower_run
from sparseloom.training.callbacks import RefusalEvent
from sparseloom.training.daily import archive, checks, drift, feed_checks, past_days, settling, shuffled_labels
from sparseloom.training.daily.ageing import age_and_evict
from sparseloom.training.daily.calendar import Period, PlannedDay
from sparseloom.training.daily.columns import changing
from sparseloom.training.daily.columns.parameters import fit_store
from sparseloom.training.daily.day_reader import DayReader
from sparseloom.training.inputs import histories, rereading
from sparseloom.training.inputs.identity import identify
from sparseloom.training.plan import Plan, WorkerRunners, untrained, write_settings
from sparseloom.training.publishing import gate
from sparseloom.training.runner import RunnerFactory
from sparseloom.training.scoring import Examination
from sparseloom.training.segment import TrainingSegment, validation_on
from sparseloom.training.state import Day, Identity, RunState
from sparseloom.training.trainer import Trainer

_FIELDS_OF_THE_COLUMNS = (
    "job",
    "encoding",
    "guesses",
    "constants",
    "known_columns",
    "column_changes",
    "valid_digest",
    "catalogue",
    "user_profiles",
)
"""What a change of columns alters in a run's state."""


@dataclass
class DailyPlan(Plan):
    """A run that trains on each of some days once."""

    reader: DayReader
    days: list[PlannedDay]
    """The days that were ahead when the command began."""
    valid: Source | None
    valid_data: Any
    """What `valid` was opened from."""
    valid_patterns: list[str]
    """The paths of --valid, if they hold `{day}`. Then `valid` and `validation` are those of the day in hand."""
    joined: list[rereading.Rejoined]
    """The joined files, as they are now."""
    surveyed: Period | None
    """The day from which this command has just chosen the roles and the defaults."""
    column_changes: Sequence[ColumnChange]
    _unchanged: "tuple[str | None, DailyPlan] | None" = None
    """The checkpoint after which the columns last changed, and this plan as it was then."""
    _in_hand: Day | None = None

    def train(self, store: Store, worker_runners: WorkerRunners | None = None) -> RunState:
        """Train from the latest checkpoint. If a lost process has undone a change of columns, it is made again."""
        if self._unchanged and self._unchanged[0] == self.folder.head().latest:
            vars(self).update(vars(self._unchanged[1]))
            self.reader.close()
        return super().train(store, worker_runners)

    def _train(self, state: RunState, store: Store, worker_runners: WorkerRunners | None) -> None:
        recorder = histories.Recorder(self.folder.path / histories.TRAINING)
        with closing(recorder), ExitStack() as open_trainer:
            trainer, new_runner = open_trainer.enter_context(self._trainer(state, store, worker_runners))
            for planned in self.days:
                name = str(planned.period)
                if state.days and name <= state.days[-1].day:  # It was finished before a restart.
                    continue
                if trainer.must_stop:
                    return
                if planned.skipped:
                    day = Day(day=name, first_step=trainer.step, skipped=True, missing=planned.missing)
                    self._finish(planned.period, day, trainer)
                    continue

                with self._reporting_refusal(state, name):
                    if self.valid_patterns:
                        self.valid = None
                    if state.today is None and self._change_columns(state, store, planned.period):
                        open_trainer.close()  # It was made for the old columns.
                        trainer, new_runner = open_trainer.enter_context(self._trainer(state, store, worker_runners))
                    day_data = self.reader.open(planned.period, state)
                    is_new = state.today is None and planned.period != self.surveyed
                    if is_new and len(day_data.dataset) and self._settle(state, store, day_data.dataset, name):
                        open_trainer.close()  # It was made for the old settings.
                        trainer, new_runner = open_trainer.enter_context(self._trainer(state, store, worker_runners))
                    if self.valid_patterns and len(day_data.dataset):
                        trainer.validate_on(self._open_days_valid(planned.period, state))
                    state.stamps[name] = day_data.stamp
                    dataset = rereading.valid_rows(state.job, state.encoding, day_data.dataset)
                    schema = self._with_days_events(state, planned.period, dataset, recorder)
                    self._train_on(planned, day_data.files, AllExamples(dataset, schema), trainer, new_runner)

    def _open_days_valid(self, period: Period, state: RunState) -> AllExamples:
        """Return the day's own validation examples, which are the run's from now on."""
        self.valid = rereading.open_data(state.job, state.encoding, period.fill(self.valid_patterns))
        state.valid = identify(self.valid, self.folder)
        examples, state.valid_digest = validation_on(self.valid, state.encoding, state.job.on_bad_rows == "skip")
        self.validation = examples
        self.start.valid = state.valid  # For a restart on workers.
        self.start.valid_digest = state.valid_digest
        return examples

    def _with_days_events(
        self, state: RunState, period: Period, dataset: IndexedDataset, recorder: histories.Recorder
    ) -> Schema:
        """Return the schema for a day, with the day in its histories. The state gets those once the day is done."""
        if not state.encoding.histories or not len(dataset):
            return state.encoding
        recorder.remove_all_but(state.encoding)
        earlier = recorder.compact(state.encoding, state.job)
        schema, _ = recorder.record(histories.after_days(earlier, period.days), dataset)
        if self.valid:
            assert isinstance(self.validation, AllExamples)
            of_valid = histories.inherited(self.validation.schema, schema.histories)
            self.validation.schema, _ = recorder.record(of_valid, self.validation.dataset)
        return schema

    def _change_columns(self, state: RunState, store: Store, period: Period) -> bool:
        """Make the changes that are due as a day begins, and return whether there were any. They wait for rows."""
        due = [change for change in self.column_changes if change.day <= str(period)]
        has_changed = False
        for change in due:
            left = changing.outstanding(change, state)
            if left.is_empty:
                continue
            if not spread.run(changing.has_rows, self.reader.source(period, state)):
                return False
            self._adopt(changing.work_out(left, state, period, self.reader), state, store)
            has_changed = True
        state.standing_refits = changing.standing_refits(due)
        return has_changed

    def _adopt(self, changed: changing.Changed, state: RunState, store: Store) -> None:
        """Put the store, the state and this plan in line with other columns. A refusal comes before any of that."""
        after = changed.after
        fresh, after.constants = untrained(after, self.model_fn)
        valid = None
        validation = self.validation
        if self.valid:
            valid = rereading.open_data(after.job, after.encoding, self.valid_data)
            try:
                validation, after.valid_digest = validation_on(valid, after.encoding, after.job.on_bad_rows == "skip")
            except InputError as error:
                raise InputError(f"{error} Give a --valid with the run's new columns, or --unset valid.") from None

        self._before_change(state)
        fit_store(backend_of(store), changed.before, after, backend_of(fresh), self.model_fn)
        changed.carry_buckets(backend_of(store))
        for outdated in (self.start, state):
            for field in _FIELDS_OF_THE_COLUMNS:
                setattr(outdated, field, getattr(after, field))
        self.specs = dict(backend_of(fresh).specs)
        self.joined = changed.joined
        self.valid = valid
        self.validation = validation
        write_settings(state, state.paths, self.folder)
        notices.note(changing.describe(changed))

    def _before_change(self, state: RunState) -> None:
        """Remember how the columns have been read: for past days' digests, and for a restart before the next save."""
        state.remember_reading()
        latest = self.folder.head().latest
        if self._unchanged is None or self._unchanged[0] != latest:
            self._unchanged = (latest, replace(self, start=self.start.model_copy(), _unchanged=None))

    def _settle(self, state: RunState, store: Store, dataset: IndexedDataset, day: str) -> bool:
        """Take what a new day shows of the columns into the state. Return whether the model is now made otherwise."""
        checks.note_new_columns(state, dataset.source, day)
        settled = spread.run(_check_and_settle, state, self.joined, dataset, day)
        has_changed = (settled.job, settled.encoding) != (state.job, state.encoding)
        if has_changed:
            self._before_change(state)
            self._remake(settled, day)

        trained_under = state.encoding
        for outdated in (self.start, state):
            outdated.job = settled.job
            outdated.encoding = settled.encoding
            outdated.guesses = settled.guesses
        if has_changed:
            self._fit_tables(store, trained_under)
            write_settings(state, state.paths, self.folder)
        return has_changed

    def _remake(self, settled: RunState, day: str) -> None:
        """Make the tables' settings and the validation rows anew, unless the model's parameters would be others."""
        check_life_cycle(settled.job, has_rows=True)
        fresh, constants = untrained(settled, self.model_fn)
        specs = dict(backend_of(fresh).specs)
        has_same_tables = specs.keys() == self.specs.keys()
        has_same_rows = has_same_tables and all(spec.same_rows(self.specs[name]) for name, spec in specs.items())
        if not has_same_rows or constants != settled.constants:
            pairs = zip(self.start.encoding.features, settled.encoding.features, strict=True)
            old, new = next((old, new) for old, new in pairs if old.role != new.role)
            raise InputError(
                f'"{new.name}" can\'t become {new.role} on {day}, as {settled.job.model} would need other parameters. '
                f"Name it in --{old.role}, or start a new run with --init-from and --{new.role}."
            )
        self.specs = specs
        if self.valid:
            self.validation = validation_on(self.valid, settled.encoding, settled.job.on_bad_rows == "skip").examples

    def _train_on(
        self, planned: PlannedDay, files: Identity, examples: AllExamples, trainer: Trainer, new_runner: RunnerFactory
    ) -> None:
        """Train on a day, from its start or from where a stopped command left it."""
        state = trainer.state
        name = str(planned.period)
        dataset = examples.dataset
        if state.today is None:
            schedules.check_not_spent(state.job, trainer.step)
            state.today = self._begin(planned, examples, trainer)
            state.position.epochs = 0
            if len(dataset):
                two_tower_run.remember(state, dataset, self.joined, planned.period.days)
        elif state.today.digest != past_days.digest_of(files):
            contents = past_days.contents_of_day(dataset, state.encoding)
            if contents.digest != state.today.digest_in_order:
                advice = state.undoing(name, self.folder)
                raise InputError(f"The files of {name} have changed since it was begun. {advice}")

        today = state.today
        today.accepted = feed_checks.is_accepted(state.job, planned.period)
        today.file_count = len(files)
        today.files = files
        today.digest = past_days.digest_of(files)

        def finish() -> None:
            state.encoding = examples.schema
            self._finish(planned.period, today, trainer)

        if not len(dataset):
            finish()
            return
        segment = TrainingSegment.of_day(SamplingConfig.of(state.job), examples.schema, dataset, name)
        runner = new_runner(segment, trainer.step, today.first_step)
        trainer.run_day(segment, runner, today, finish)

    @contextmanager
    def _reporting_refusal(self, state: RunState, name: str) -> Iterator[None]:
        """Tell the callbacks if the block refuses the day, with whatever is known of it by then."""
        self._in_hand = state.today or Day(day=name, first_step=0)
        try:
            yield
        except (InputError, RejectedModelError) as error:
            if error is not self.callbacks.failure():  # That comes once the day is saved.
                self.callbacks.on_refusal(RefusalEvent(state, self.folder, self._in_hand, str(error)))
            raise

    def _begin(self, planned: PlannedDay, examples: AllExamples, trainer: Trainer) -> Day:
        """Score a day before it is trained on. That reads every row, so a bad one shows before the model changes."""
        dataset = examples.dataset
        schema = examples.schema.for_training(dataset.source)
        of_day = AllExamples(dataset, schema)
        day = Day(day=str(planned.period), marked=list(planned.marked), first_step=trainer.step, rows=len(dataset))
        day.accepted = feed_checks.is_accepted(trainer.state.job, planned.period)
        day.drift = drift.of_empty_day(trainer.state, planned.period)
        examination = None
        if len(dataset):
            examination = trainer.examine(of_day, with_contents=True)
            contents = examination.contents
            assert contents is not None
            day.scores = examination.scores
            day.insight = examination.diagnostics
            own_contents = past_days.contents_of_day(dataset, schema) if schema.histories else contents
            day.examples_digest = own_contents.digest_in_any_order
            day.digest_in_order = own_contents.digest
            day.blank_columns = contents.blank_columns(schema)
            has_model = gate.has_rows(trainer.backend)
            day.drift = drift.measure(trainer.state, planned.period, of_day, examination, trainer.backend, has_model)
        unscored = "nothing to rank yet" if len(dataset) else "no rows"
        self.callbacks.on_message(f"{day.day}  before training: {format_main_scores(day.scores) or unscored}")
        self._in_hand = day
        self._check(day, of_day, examination, trainer)
        return day

    def _check(self, day: Day, examples: AllExamples, examination: Examination | None, trainer: Trainer) -> None:
        """Refuse a day that mustn't be trained on. One without rows has no examination."""
        state = trainer.state
        schema = examples.schema
        feed_checks.check(state, day, schema, partial(self._blank_on, trainer, day))
        if examination is None:
            return
        assert examination.contents is not None
        if not day.accepted:
            checks.check_both_classes(schema, day, examination.contents)
        unmet = trainer.judge.unmet_before_training(day, examination, has_validation=self.validation is not None)
        if unmet:
            raise feed_checks.refusal(day, f"the served model's {'; '.join(unmet)}")
        feed_checks.check_labels(state, day, lambda label: spread.run(shuffled_labels.look_shuffled, examples, label))
        checks.warn_of_blank_columns(state, day)

    def _blank_on(self, trainer: Trainer, today: Day, earlier: Day) -> dict[str, float]:
        """Return the shares of blanks in the files of a day that has no drift, as format 1 stored none.

        If those are gone, a column that has had values and has none today is taken to have been full.
        """
        state = trainer.state
        schema = state.encoding
        with suppress(InputError), notices.collected(shown=False):
            source = self.reader.source(Period.parse(earlier.day), state)
            contents = past_days.contents_of_files(source, state.job, schema)
            if contents.examples:
                return drift.blank_shares(contents, schema)

        had_values = [label.name for label in schema.labels]
        for feature in schema.features:
            table = state.job.columns[feature.name].table or feature.name
            rows_of_blanks = 1 if feature.role == "numeric" else 0
            if trainer.backend.size(table) > rows_of_blanks:
                had_values.append(feature.name)
        assert today.drift is not None
        return {name: 0.0 for name in had_values if today.drift.blank[name] == 1}

    def _finish(self, period: Period, day: Day, trainer: Trainer) -> None:
        """End a day. One without data says nothing of which ids are still in use, so no row ages by it."""
        state = trainer.state
        if day.rows:
            day.evicted = age_and_evict(trainer.backend, state.job, day, period)
            two_tower_run.forget_evicted(state, trainer.backend)
        day.table_rows = sum(trainer.backend.size(name) for name in table_names(trainer.backend))
        day.last_step = trainer.step
        if day.insight:
            for earlier in state.days:
                earlier.insight = None
        day.digest_in_order = ""
        state.days.append(day)
        state.today = None
        archive.put_away_old_days(state, self.folder.path)
        trainer.end_day(day)
        trained = "skipped" if day.skipped else f"trained on {day.rows:,} rows of {day.file_count:,} file(s)"
        self.callbacks.on_message(
            f"{period}  {trained}; the tables hold {day.table_rows:,} rows, {day.evicted:,} evicted"
        )


@spread.task
def _check_and_settle(state: RunState, joined: list[rereading.Rejoined], dataset: IndexedDataset, day: str) -> RunState:
    if not state.job.allow_unmatched:
        rereading.check_joins(joined, dataset)
    return settling.settled(state, dataset, day)
