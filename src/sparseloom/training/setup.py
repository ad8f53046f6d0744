"""Setting a run up, new or resumed: read the data, settle the settings, and make its plan."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config import defaults, schedules
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.config.resolved import SamplingConfig, check_life_cycle
from sparseloom.data.formats.dataframe import FrameReader
from sparseloom.data.source import Source
from sparseloom.errors import CheckpointError, InputError
from sparseloom.fs import files
from sparseloom.kernels import parallel
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime import factory
from sparseloom.store import checkpointing
from sparseloom.store.spec import TableSpec, describe
from sparseloom.store.store import backend_of
from sparseloom.training import rereading
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import past_days, settling
from sparseloom.training.daily.calendar import Calendar, PlannedDay
from sparseloom.training.daily.days import DailyPlan
from sparseloom.training.identity import identify
from sparseloom.training.plan import EpochPlan, Plan, untrained, write_settings
from sparseloom.training.prepare import DataPreparer, PreparedData
from sparseloom.training.request import Request, request_of
from sparseloom.training.resume import named_roles
from sparseloom.training.segment import TrainingSegment, validation_on
from sparseloom.training.state import Guesses, RunState


@contextmanager
def plan(command: TrainCommand, callbacks: Callbacks) -> Iterator[Plan]:
    """Yield the plan for a command's flags. The folder's lock, and any copy of the data, last until the block ends."""
    own, folder = command.model_fn, command.folder
    with ExitStack() as stack:
        # A new run takes the lock later, so that a mistake in its command leaves no folder behind.
        if folder.head().latest is not None:
            stack.enter_context(folder.locked())
        stack.enter_context(closing(callbacks))
        request = request_of(command.flags, own, command.data, command.valid, folder)
        job = request.job
        if job.device == "cuda" and job.engine == "local":
            from sparseloom.runtime.devices import require_gpu

            require_gpu()
        stack.enter_context(parallel.limit(job.threads))
        stack.enter_context(factory.in_use(job.model, job.device))

        planner = _Planner(request, own, folder, callbacks, stack)
        if job.days:
            yield planner.days()
        elif request.previous:
            yield planner.resumed_epochs(request.previous)
        else:
            yield planner.new_epochs()


class _Planner:
    def __init__(
        self, request: Request, own: ModelFn | None, folder: CheckpointDirectory, callbacks: Callbacks, stack: ExitStack
    ) -> None:
        self._request = request
        self._own = own
        self._folder = folder
        self._callbacks = callbacks
        self._stack = stack
        self._summary: list[str] = []

    def new_epochs(self) -> Plan:
        intake = self._open_new(self._request.data, self._request.valid)
        source, valid = intake.source, intake.valid
        identities = {"data": identify(source, self._folder), "valid": identify(valid, self._folder)}
        streams = _streams(self._request.job)
        found = self._stack.enter_context(intake.survey(self._folder.path, self._callbacks, streams))

        rows = None if found.dataset is None else len(found.dataset)
        start = self._new_record(intake, found, found.job, rows).model_copy(update=identities)
        if self._request.warm and found.dataset is not None:
            inherited = [name for name in start.guesses.roles if name not in found.guessed]
            settling.check_guesses(start, inherited, source, found.dataset)
        return self._epoch_plan(start, source, valid, found)

    def resumed_epochs(self, previous: RunState) -> Plan:
        request, job, schema = self._request, self._request.job, previous.encoding
        source = rereading.open_data(job, schema, request.data)
        source.joined = [side.source for side in rereading.joined_files(job)]
        valid = None if request.valid is None else rereading.open_data(job, schema, request.valid)
        identities = {"data": identify(source, self._folder), "valid": identify(valid, self._folder)}
        previous.check_input(identities["data"], identities["valid"], self._folder.path)

        reading = rereading.reread(job, schema, source, self._folder.path, self._callbacks, _streams(job))
        found = self._stack.enter_context(reading)
        if found.dataset is not None:
            old_span = defaults.span_of(previous.job, len(found.dataset))
            span = defaults.span_of(job, len(found.dataset))
            job = schedules.stretched(job, old_span, span)
            is_longer = old_span is not None and (span is None or span > old_span)
            if is_longer and not previous.position.stopped_early:
                schedules.check_not_spent(job, request.step)
        return self._epoch_plan(self._resumed_record(previous, job).model_copy(update=identities), source, valid, found)

    def days(self) -> Plan:
        request, previous = self._request, self._request.previous
        calendar = Calendar(request.job, request.data)
        surveyed = None
        if previous:
            days = calendar.ahead(previous.days, previous.today)
            start = self._later_days(previous, calendar, days)
        else:
            days = calendar.ahead([], None)
            first = next((day.period for day in days if not day.skipped), None)
            if first is None:
                raise InputError(
                    f"Every day of {request.job.days} is missing or skipped, so there is nothing to train on."
                )
            start = self._first_day(first.fill(calendar.patterns))
            surveyed = None if request.warm else first

        job = start.job
        joined = rereading.rejoined(start.encoding, job) if any(day.period != surveyed for day in days) else []
        if joined and previous and previous.today is None:
            start.encoding = start.encoding.model_copy(update={"joins": tuple(file.join for file in joined)})
        schema = start.encoding
        valid = None if request.valid is None else rereading.open_data(job, schema, request.valid)
        validation = validation_on(valid, schema) if valid else None
        start.valid = identify(valid, self._folder)
        self._say("days", f"{days[0].period} to {days[-1].period}" if days else "none that is new")
        self._say("eviction", _eviction(job))
        upcoming = [day.period for day in days if not day.skipped]
        repeats_labels = bool(request.warm and job.counts and request.warm.has_counted(start, calendar, upcoming))
        specs = self._begin(start, request.paths, repeats_labels)
        return DailyPlan(
            start, self._own, specs, self._folder, self._callbacks, validation, calendar, days, valid, joined, surveyed
        )

    def _first_day(self, data: list[str]) -> RunState:
        job = self._request.job
        intake = self._open_new(data, None)
        with intake.survey(self._folder.path, self._callbacks, streams=job.no_shuffle) as found:
            once = {"epochs": 1, "decay": defaults.DECAY if job.decay is None else job.decay}
            return self._new_record(intake, found, found.job.model_copy(update=once), None)

    def _later_days(self, previous: RunState, calendar: Calendar, days: list[PlannedDay]) -> RunState:
        job = self._request.job
        previous.check_day_in_hand(job, bool(days) and days[0].skipped, self._folder)
        if not days and not self._request.command.skip_days:
            past_days.check_asks_for_more_than_skipped_days(previous, calendar, self._folder)
        start = self._resumed_record(previous, job)
        start.stamps = past_days.check(previous, job, calendar, self._folder, has_new_days=bool(days))
        return start

    def _open_new(self, data: Any, valid: Any) -> DataPreparer:
        """Open a new run's data, and only then make and lock its folder."""
        job, warm = self._request.job, self._request.warm
        intake = DataPreparer(warm.with_columns(job, data) if warm else job, data, valid)
        self._stack.enter_context(self._folder.locked())
        if self._folder.head().latest is not None:
            raise CheckpointError(f"Another run has just saved to {self._folder.path}. Choose another folder.")
        return intake

    def _new_record(self, intake: DataPreparer, found: PreparedData, job: Job, rows: int | None) -> RunState:
        request, warm = self._request, self._request.warm
        self._summary += found.notes
        schema = found.schema
        guesses = Guesses(roles=found.guessed, unsettled=found.unsettled, rows=found.surveyed_rows)
        if warm:
            schema = warm.adopt(schema, request.given)
            guesses = warm.guesses_with(guesses, schema, named_roles(request.given))
        guesses.legacy_encoding = job.legacy_encoding is not None and "legacy_encoding" not in request.given
        job = defaults.resolve(job, schema, found.surveyed_rows, rows, has_valid=intake.valid is not None)
        columns = [*intake.roles.everything, *(name for each in intake.source.readers for name in each.columns)]
        return RunState(
            job=job,
            encoding=schema,
            data=[],
            valid=[],
            given=request.given,
            paths=request.paths,
            guesses=guesses,
            known_columns=list(dict.fromkeys(columns)),
        )

    def _resumed_record(self, previous: RunState, job: Job) -> RunState:
        """Return the stored record with this command's settings. Its history is read again as training begins."""
        return RunState(
            job=job,
            encoding=previous.encoding,
            data=[],
            valid=[],
            given=self._request.given,
            paths=self._request.paths,
            guesses=previous.guesses,
            known_columns=previous.known_columns,
        )

    def _epoch_plan(self, start: RunState, source: Source, valid: Source | None, found: PreparedData) -> Plan:
        job, schema = start.job, start.encoding
        stint = TrainingSegment.of_run(SamplingConfig.of(job), schema, source, found)
        validation = validation_on(valid, schema) if valid else stint.held_out
        held_out = f", {100 * job.holdout:.2g}% held out" if job.holdout else ""
        self._say("rows", "streamed" if found.dataset is None else f"{len(found.dataset):,}{held_out}")
        # Nothing can show that these rows, in whatever files or format, aren't among those that an old run counted.
        specs = self._begin(start, {"data": self._files(source), "valid": self._files(valid)}, repeats_labels=True)
        return EpochPlan(start, self._own, specs, self._folder, self._callbacks, validation, stint)

    def _begin(self, start: RunState, paths: dict[str, list[str]], repeats_labels: bool) -> dict[str, TableSpec]:
        """Return the tables' settings. Whatever can't be made or resumed shows here, before anything is written."""
        job, folder, previous, warm = start.job, self._folder, self._request.previous, self._request.warm
        check_life_cycle(job, has_rows=bool(previous or warm))
        fresh, start.constants = untrained(start, self._own)
        specs = dict(backend_of(fresh).specs)
        if previous:
            previous.check_constants(start.constants, folder.path)
            for name, saved in folder.read("latest", checkpointing.specs_of).items():
                if not saved.same_rows(specs.get(name, saved)):
                    raise InputError(
                        f"In {folder.path}, {describe(name)} has {saved.differences(specs[name])}. Use --init-from."
                    )

        self._say("model", f"{job.model}, dim {job.dim}, batches of {job.batch_size}")
        if job.negative_rate:
            self._say("negatives", f"{100 * job.negative_rate:g}% kept; predictions stay calibrated")
        if warm:
            self._summary += warm.write(start, self._own, fresh, folder, repeats_labels)
        command = self._request.command
        if previous and (command.keep is not None or "keep" in command.unset):
            folder.remember_keep(command.keep or "default")
        write_settings(start, {key: each for key, each in paths.items() if each}, folder)
        self._callbacks.on_message("\n".join(self._summary))
        return specs

    def _say(self, title: str, text: str) -> None:
        self._summary.append(f"{title:12}{text}")

    def _files(self, source: Source | None) -> list[str]:
        if source is None or source.name.startswith(str(self._folder.scratch)):
            return []
        return [str(files.locate(each.name).absolute()) for each in source.readers if not isinstance(each, FrameReader)]


def _streams(job: Job) -> bool:
    """Return whether the run can read its rows as it trains, with no need to count them or to come back to one."""
    return job.no_shuffle and job.epochs == 1 and not (job.holdout or job.distributed or schedules.need_span(job))


def _eviction(job: Job) -> str:
    tests = [f"show below {job.min_show:g}"] if job.min_show is not None else []
    tests += [f"idle over {job.max_idle_days:g} days"] if job.max_idle_days is not None else []
    return (" and " if job.evict_both else " or ").join(tests) or "none: see --min-show, --max-idle-days and --max-rows"
