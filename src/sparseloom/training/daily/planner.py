"""Making the plan of a run with --days."""

from contextlib import ExitStack

from sparseloom.config import defaults
from sparseloom.config.job import Job
from sparseloom.errors import InputError
from sparseloom.training.daily import archive, past_days
from sparseloom.training.daily.calendar import Calendar, Period, PlannedDay
from sparseloom.training.daily.columns import changing
from sparseloom.training.daily.day_reader import DayData, DayReader
from sparseloom.training.daily.days import DailyPlan
from sparseloom.training.inputs import rereading
from sparseloom.training.inputs.identity import identify
from sparseloom.training.planner import Planner
from sparseloom.training.publishing import requirements
from sparseloom.training.state import RunState


class DailyPlanner(Planner):
    """Sets up a run with --days."""

    def plan(self) -> DailyPlan:
        request = self._request
        previous = request.previous
        calendar = Calendar(request.job, request.data, request.valid)
        reader = DayReader(calendar, self._folder.path, self._callbacks)
        if previous:
            days = calendar.ahead(previous)
            start = self._state_for_later_days(previous, calendar, days)
            changing.check_can_be_made(request.column_changes, previous, days, self._folder)
            surveyed = None
        else:
            days = calendar.ahead(None)
            first = self._first_to_train_on(days)
            start = self._state_from_first_day(first, calendar, reader)
            surveyed = None if request.warm_start else first

        self._stack.callback(reader.close)  # Only now that the folder is locked, so that it comes before unlocking.

        # The joined files and --valid may lack a column that is about to go, so then they are read after that.
        loses_columns = changing.lets_go_at_once(request.column_changes, previous, days)
        joined = []
        if not loses_columns and (start.job.item is not None or any(day.period != surveyed for day in days)):
            joined = rereading.rejoined(start.encoding, start.job)
        # A day that is half done keeps the joins that it began with.
        if joined and previous and previous.today is None:
            start.encoding = start.encoding.model_copy(update={"joins": tuple(file.join for file in joined)})

        valid = None if calendar.valid_patterns else self._open_valid(start.job, start.encoding)
        start.valid = identify(valid, self._folder, has_no_digest=previous is not None and not previous.valid_digest)
        validation = None if loses_columns else self._validation(start, valid)
        if previous and calendar.valid_patterns:  # Until the next day opens its own.
            start.valid = previous.valid
            start.valid_digest = previous.valid_digest
        requirements.check(start.job, has_validation=valid is not None)

        self._say("days", f"{days[0].period} to {days[-1].period}" if days else "none that is new")
        self._say("eviction", _describe_eviction(start.job))
        specs = self._begin(start, request.paths, self._repeats_labels(start, calendar, days))
        return DailyPlan(
            start=start,
            model_fn=self._model_fn,
            specs=specs,
            folder=self._folder,
            callbacks=self._callbacks,
            validation=validation,
            reader=reader,
            days=days,
            valid=valid,
            valid_data=request.valid,
            valid_patterns=calendar.valid_patterns,
            joined=joined,
            surveyed=surveyed,
            column_changes=request.column_changes,
        )

    def _first_to_train_on(self, days: list[PlannedDay]) -> Period:
        for day in days:
            if not day.skipped:
                return day.period
        raise InputError(
            f"Every day of {self._request.job.days} is missing or skipped, so there is nothing to train on."
        )

    def _state_from_first_day(self, first: Period, calendar: Calendar, reader: DayReader) -> RunState:
        """Return a new run's state, with the roles and the defaults that its first day suggests."""
        stamp = reader.stamp(first)
        preparer = self._open_new(first.fill(calendar.patterns), valid=None)
        files = preparer.source.identity()[: len(preparer.source.readers)]
        with ExitStack() as stack:
            streams = self._request.job.no_shuffle
            prepared = stack.enter_context(preparer.prepare(self._folder.path, self._callbacks, streams))
            decay = defaults.DECAY if prepared.job.decay is None else prepared.job.decay
            job = prepared.job.model_copy(update={"epochs": 1, "decay": decay})
            start = self._new_state(job, preparer, prepared, examples=None)
            if prepared.dataset is not None and not self._request.warm_start:
                reader.keep(DayData(first, stamp, files, prepared.dataset), stack.pop_all())
        return start

    def _state_for_later_days(self, previous: RunState, calendar: Calendar, days: list[PlannedDay]) -> RunState:
        job = self._request.job
        skips_next_day = bool(days) and days[0].skipped
        previous.check_day_in_hand(job, skips_next_day, self._folder)
        skip_days = self._request.command.flags.skip_days
        recalled = archive.with_days_since(previous, str(calendar.earliest_named(skip_days)), self._folder.path)
        if not days and not skip_days:
            past_days.check_asks_for_more_than_skipped_days(recalled, calendar, self._folder)
        start = self._resumed_state(job, previous)
        stamps = past_days.check(recalled, job, calendar, self._folder, has_new_days=bool(days))
        start.stamps = {day.day: stamps[day.day] for day in previous.days if day.day in stamps}
        return start

    def _repeats_labels(self, start: RunState, calendar: Calendar, days: list[PlannedDay]) -> bool:
        """Return whether --counts would show the model counts that hold the labels of these days."""
        warm_start = self._request.warm_start
        if warm_start is None or not start.job.counts:
            return False
        return warm_start.has_counted(start, calendar, [day.period for day in days if not day.skipped])


def _describe_eviction(job: Job) -> str:
    tests = []
    if job.min_show is not None:
        tests.append(f"show below {job.min_show:g}")
    if job.max_idle_days is not None:
        tests.append(f"idle over {job.max_idle_days:g} days")
    if not tests:
        return "none: see --min-show, --max-idle-days and --max-rows"
    conjunction = " and " if job.evict_both else " or "
    return conjunction.join(tests)
