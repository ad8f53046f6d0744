"""Setting a run up, new or resumed: read the data, settle the settings, and make its plan."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from sparseloom.checkpoint import files
from sparseloom.checkpoint.folder import Folder
from sparseloom.data.frame import FrameInput
from sparseloom.data.schema import Schema
from sparseloom.data.source import Source
from sparseloom.errors import InputError, writing
from sparseloom.kernels import threads
from sparseloom.models.catalog import Builder
from sparseloom.repro import environment
from sparseloom.store import saving
from sparseloom.store.spec import TableSpec, describe
from sparseloom.store.store import Store
from sparseloom.training import defaults, lifecycle, models, revising, schedules, warm_start
from sparseloom.training.calendar import Calendar, as_texts
from sparseloom.training.daily import DailyPlan
from sparseloom.training.identity import identify
from sparseloom.training.intake import Intake, Surveyed
from sparseloom.training.job import Job
from sparseloom.training.later_days import rejoined
from sparseloom.training.learner import Learner
from sparseloom.training.plan import EpochPlan, Plan
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record
from sparseloom.training.roles import options_of
from sparseloom.training.stint import Stint, validation_on


@contextmanager
def plan(job: Job, own: Builder | None, data: Any, valid: Any, folder: Folder, progress: Progress) -> Iterator[Plan]:
    """Holds the folder's lock, and any temporary copy of the data, until the block ends."""
    if job.device == "cuda" and job.engine == "local":
        from sparseloom.training.devices import require_gpu

        require_gpu()
    job.check()
    if not job.days and any("{day}" in each or "{day:" in each for each in as_texts(data)):
        raise InputError("The data's path holds {day}. Say which days to train on, with --days FIRST..LAST.")
    opened = Calendar(job, data) if job.days else Intake(job, data, valid)
    with folder.locked(), closing(progress), threads.limit(job.threads), models.in_use(job), ExitStack() as stack:
        planner = _Planner(job, own, folder, progress)
        yield planner.days(opened, valid) if isinstance(opened, Calendar) else planner.epochs(opened, stack)


class _Planner:
    def __init__(self, job: Job, own: Builder | None, folder: Folder, progress: Progress) -> None:
        self._job, self._own, self._folder, self._progress = job, own, folder, progress
        self._previous, self._warm, self._notes = None, None, list[str]()
        if folder.head().latest is not None:
            manifest = folder.manifest("latest")
            self._previous = Record.of(manifest, folder.path)
            if changes := environment.changes(manifest.environment):
                progress.note(
                    f"Since this run was saved, {', '.join(changes)}. Its bits may differ from an unbroken run's."
                )
            if (self._previous.job.days is None) != (job.days is None):
                raise InputError(
                    f"{folder.path} holds a run {'without' if job.days else 'with'} --days. To go on from its model, "
                    "give it as --init-from, with a new --out."
                )
            if job.init_from not in (None, before := self._previous.job.init_from):
                raise InputError(
                    f"{folder.path} holds a run that began {f'from {before}' if before else 'afresh'}. To start from "
                    f"{job.init_from}, choose another --out."
                )
            self._job = job.model_copy(update={"init_from": before}) if before else job
        elif job.init_from is not None:
            self._warm = warm_start.WarmStart(job.init_from)

    def epochs(self, intake: Intake, stack: ExitStack) -> Plan:
        job, previous, source, valid = self._job, self._previous, intake.source, intake.valid
        identities = identify(source, self._folder), identify(valid, self._folder)
        if previous:
            previous.check_input(*identities, self._folder.path)
        streams = (
            job.no_shuffle and job.epochs == 1 and not (job.holdout or job.distributed or schedules.need_span(job))
        )
        found = stack.enter_context(intake.survey(self._folder.path, self._progress, streams))
        rows = None if found.shelf is None else len(found.shelf)
        job, schema = self._settle(found, found.job, rows, valid is not None)
        if previous:
            previous.check_settings(job, self._folder.path)
            schema = previous.encoding
        stint = Stint.of_run(job, schema, source, found)
        validation = validation_on(valid, schema) if valid else stint.held_out
        held_out = f", {100 * job.holdout:.2g}% held out" if job.holdout else ""
        self._notes.append(f"{'rows':12}" + ("streamed" if rows is None else f"{rows:,}{held_out}"))
        start = Record(job=job, encoding=schema, data=identities[0], valid=identities[1])
        specs = self._begin(start, {"data": self._paths(source), "valid": self._paths(valid)})
        return EpochPlan(start, self._own, specs, self._folder, self._progress, validation, stint)

    def days(self, calendar: Calendar, valid_data: Any) -> Plan:
        """Roles, buckets and defaults come from the run's first day, and hold from then on."""
        job, previous, given = self._job, self._previous, self._job.given()
        done = [(day.day, day.skipped) for day in (previous.days if previous else ())]
        days = calendar.ahead(done, previous.today.day if previous and previous.today else None)
        if late := calendar.late(day for day, skipped in done if skipped):
            self._notes.append(f"Warning: {', '.join(late)} was skipped. To train on it, roll back to the day before.")
        if previous:
            job, schema, given = revising.revise(previous, job, self._folder.path), previous.encoding, previous.given
            previous.check_day_in_hand(job, days[:1], self._folder)
            if self._job.join and previous.today is None:
                schema = rejoined(schema, job)
        else:
            first = next((period for period, skipped in days if not skipped), None)
            if first is None:
                raise InputError(f"Every day of {job.days} is missing or skipped, so there is nothing to train on.")
            intake = Intake(job, first.fill(calendar.patterns), None)
            with intake.survey(self._folder.path, self._progress, streams=job.no_shuffle) as found:
                once = {"epochs": 1, "decay": defaults.DECAY if job.decay is None else job.decay}
                job, schema = self._settle(found, found.job.model_copy(update=once), None, has_valid=False)
        valid = None if valid_data is None else Source(valid_data, options_of(job)._replace(known=schema.columns))
        validation = validation_on(valid, schema) if valid else None
        self._notes.append(f"{'days':12}" + (f"{days[0][0]} to {days[-1][0]}" if days else "none that is new"))
        self._notes.append(f"{'eviction':12}{_eviction(job)}")
        start = Record(job=job, encoding=schema, data=[], valid=identify(valid, self._folder), given=given)
        specs = self._begin(start, {"data": list(map(_absolute, calendar.patterns)), "valid": self._paths(valid)})
        return DailyPlan(start, self._own, specs, self._folder, self._progress, validation, calendar, days)

    def _settle(self, found: Surveyed, job: Job, rows: int | None, has_valid: bool) -> tuple[Job, Schema]:
        previous, warm = self._previous, self._warm
        self._notes += [*found.notes, *defaults.unused(job)]
        job = job.model_copy(update={"init_from": self._job.init_from})
        if job.init_from is not None and (old := previous or (warm.record if warm else None)):
            job = warm_start.inherit(job, old.job)
        schema = warm.adopt(found.schema) if warm else found.schema
        return defaults.resolve(
            job, schema, found.surveyed_rows, rows, has_valid, previous.job if previous else None
        ), schema

    def _begin(self, start: Record, paths: dict[str, list[str]]) -> dict[str, TableSpec]:
        """Whatever can't be made or resumed shows here, before anything is written or started."""
        job, schema, folder, fresh = start.job, start.encoding, self._folder, Store()
        lifecycle.check(job, has_rows=bool(self._previous or self._warm))
        model = models.on_cpu(job, schema, self._own)
        model.check_trainable()
        Learner(job, schema, model, fresh)
        start.constants, specs = model.constants(), dict(fresh._backend.specs)
        if self._previous:
            self._previous.check_constants(start.constants, folder.path)
            for name, saved in folder.read("latest", saving.specs_of).items():
                if not saved.same_rows(specs.get(name, saved)):
                    raise InputError(
                        f"In {folder.path}, {describe(name)} has {saved.differences(specs[name])}. Use --init-from."
                    )
        self._notes.append(f"{'model':12}{job.model}, dim {job.dim}, batches of {job.batch_size}")
        if job.negative_rate:
            self._notes.append(f"{'negatives':12}{100 * job.negative_rate:g}% kept; predictions stay calibrated")
        if self._warm:
            self._notes += self._warm.write(start, self._own, fresh, folder)
        with writing(str(path := folder.path / "settings.toml")), files.replace(path) as file:
            file.write(job.to_toml({key: each for key, each in paths.items() if each}).encode(errors="replace"))
        self._progress.note("\n".join(self._notes))
        return specs

    def _paths(self, source: Source | None) -> list[str]:
        inputs: Sequence[Any] = (
            source.inputs if source and not source.name.startswith(str(self._folder.scratch)) else ()
        )
        return [_absolute(each.name) for each in inputs if not isinstance(each, FrameInput)]


def _absolute(path: str) -> str:
    return str(files.locate(path).absolute())


def _eviction(job: Job) -> str:
    tests = [f"show below {job.min_show:g}"] if job.min_show is not None else []
    tests += [f"idle over {job.max_idle_days:g} days"] if job.max_idle_days is not None else []
    return (" and " if job.evict_both else " or ").join(tests) or "none: see --min-show, --max-idle-days and --max-rows"
