"""Making a run's plan, new or resumed: read the data, and resolve the settings. `daily/planner.py` adds the days."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from sparseloom import notices
from sparseloom.config import defaults, schedules
from sparseloom.config.job import Job
from sparseloom.config.resolved import SamplingConfig, check_life_cycle
from sparseloom.config.roles import named_roles
from sparseloom.data import indexing, spread
from sparseloom.data.contents import digest_of_run
from sparseloom.data.dataset import IndexedDataset
from sparseloom.data.schema import Schema
from sparseloom.data.selection import Selection
from sparseloom.data.source import Source
from sparseloom.errors import CheckpointError, InputError
from sparseloom.notices import printable
from sparseloom.runtime import factory
from sparseloom.store import checkpointing
from sparseloom.store.spec import TableSpec, describe
from sparseloom.store.store import backend_of
from sparseloom.training import two_tower_run
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import settling
from sparseloom.training.daily.columns.flags import without_later_columns
from sparseloom.training.inputs import histories, input_paths, rereading
from sparseloom.training.inputs.identity import identify, joined_files_of
from sparseloom.training.inputs.prepare import DataPreparer, PreparedData
from sparseloom.training.plan import EpochPlan, untrained, write_settings
from sparseloom.training.publishing import best_by, requirements
from sparseloom.training.request import Request
from sparseloom.training.segment import TrainingSegment, validation_on
from sparseloom.training.state import Guesses, Identity, RunState, are_the_same_files


class RunData(NamedTuple):
    """A new run's data, read and surveyed. A search plans all its trials on one."""

    preparer: DataPreparer
    prepared: PreparedData
    identity: Identity
    valid_identity: Identity
    digest: str = ""
    """Of the encoded examples, if an earlier trial has taken it."""


class Planner:
    """The steps that both kinds of run share. What must last while the run trains is entered on `stack`."""

    def __init__(self, request: Request, callbacks: Callbacks, stack: ExitStack) -> None:
        self._request = request
        self._folder = request.command.folder
        self._model_fn = request.command.model_fn
        self._callbacks = callbacks
        self._stack = stack
        self._summary: list[tuple[str, str]] = []
        """The titled lines that are shown before training."""

    def _open_new(self, data: Any, valid: Any) -> DataPreparer:
        """Open a new run's data, and only then make and lock its folder."""
        job = self._request.job
        if self._request.warm_start:
            job = self._request.warm_start.with_columns(job, data)
        preparer = DataPreparer(without_later_columns(job, self._request.column_changes, data), data, valid)
        if self._request.warm_start:
            preparer.old_histories = self._request.warm_start.histories

        self._stack.enter_context(self._folder.locked())
        if self._folder.head().latest is not None and not self._request.is_search:
            raise CheckpointError(f"Another run has just saved to {self._folder.path}. Choose another folder.")
        return preparer

    def _open_valid(self, job: Job, schema: Schema) -> Source | None:
        valid = self._request.valid
        return None if valid is None else rereading.open_data(job, schema, valid)

    def _validation(
        self, start: RunState, valid: Source | None, copy: IndexedDataset | None = None
    ) -> Selection | None:
        """Return the examples of --valid, and give the state their digest."""
        if valid is None:
            return None
        examples, start.valid_digest = validation_on(valid, start.encoding, start.job.on_bad_rows == "skip", copy)
        if not start.job.days:
            recorder = self._stack.enter_context(closing(histories.Recorder(self._folder.path / histories.VALIDATION)))
            examples.schema, _ = recorder.record(examples.schema, examples.dataset)
        return examples

    def _new_state(self, job: Job, preparer: DataPreparer, prepared: PreparedData, examples: int | None) -> RunState:
        """Return a new run's state, in which the job is resolved. `examples` is None if the data's size isn't known."""
        request = self._request
        self._summary += preparer.describe(prepared.schema)

        schema = prepared.schema
        guesses = Guesses(roles=prepared.guessed, unsettled=prepared.unsettled, rows=prepared.surveyed_rows)
        if request.warm_start:
            schema = request.warm_start.adopt(schema, request.given)
            guesses = request.warm_start.guesses_with(guesses, schema, named_roles(request.given))
        guesses.legacy_encoding = job.legacy_encoding is not None and "legacy_encoding" not in request.given

        has_valid = preparer.valid is not None
        state = self._state(job, schema, guesses, known_columns=preparer.columns_of_any_file())
        two_tower_run.inherit(state, request.warm_start.run if request.warm_start else None)
        if schema.retrieval and not job.days:
            assert prepared.dataset is not None
            two_tower_run.remember(state, prepared.dataset, rereading.rejoined(schema, job))
            assert state.catalogue is not None
            job = two_tower_run.sized_for_log(job, prepared, state.catalogue, has_valid)

        state.job = defaults.resolve(job, schema, prepared.surveyed_rows, examples, has_valid)
        # Several labels may only now have chosen a model that needs PyTorch.
        self._stack.enter_context(factory.in_use(state.job.model, job.device))
        return state

    def _resumed_state(self, job: Job, previous: RunState) -> RunState:
        """Return the stored state with this command's settings. Its history is read again as training begins."""
        if self._request.command.data is None:
            self._say("data", printable(", ".join(self._request.data)))
        return self._state(job, previous.encoding, previous.guesses, previous.known_columns)

    def _state(self, job: Job, schema: Schema, guesses: Guesses, known_columns: list[str]) -> RunState:
        return RunState(
            job=job,
            encoding=schema,
            data=[],
            valid=[],
            given=self._request.given,
            paths=self._request.paths,
            relative_paths=self._request.relative_paths,
            guesses=guesses,
            known_columns=known_columns,
        )

    def _begin(self, start: RunState, paths: Mapping[str, list[str]], repeats_labels: bool) -> dict[str, TableSpec]:
        """Check that the model can be made or resumed, then write the run's first files, and return its tables' specs.

        Args:
            start: The run's state.
            paths: The `data` and `valid` for settings.toml.
            repeats_labels: Whether the run that this one starts from may have counted the same examples.
        """
        job = start.job
        previous = self._request.previous
        warm_start = self._request.warm_start
        check_life_cycle(job, has_rows=bool(previous or warm_start))
        fresh_store, start.constants = untrained(start, self._model_fn)
        specs = dict(backend_of(fresh_store).specs)
        if previous:
            previous.check_constants(start.constants, self._folder.path)
            self._check_saved_tables(specs)

        self._say("model", f"{job.model}, dim {job.dim}, batches of {job.batch_size}")
        if job.negative_rate:
            self._say("negatives", f"{100 * job.negative_rate:g}% kept; predictions stay calibrated")
        if warm_start:
            self._summary += warm_start.write(start, self._model_fn, fresh_store, self._folder, repeats_labels)

        flags = self._request.command.flags
        if previous and (flags.keep is not None or "keep" in flags.unset):
            self._folder.remember_keep(flags.keep or "default")
        write_settings(start, {name: paths[name] for name in paths if paths[name]}, self._folder)
        self._callbacks.on_message("\n".join(f"{title:12}{text}" for title, text in self._summary))
        return specs

    def _check_saved_tables(self, specs: Mapping[str, TableSpec]) -> None:
        """Refuse a saved table whose rows aren't laid out as the model now needs them."""
        for name, saved in self._folder.read("latest", checkpointing.specs_of).items():
            if name in specs and not saved.same_rows(specs[name]):
                differences = saved.differences(specs[name])
                raise InputError(f"In {self._folder.path}, {describe(name)} has {differences}. Use --init-from.")

    def _say(self, title: str, text: str) -> None:
        self._summary.append((title, text))


class EpochPlanner(Planner):
    """Sets up a run that goes over the same data, epoch after epoch."""

    def plan(self) -> EpochPlan:
        previous = self._request.previous
        return self.plan_new(self.read()) if previous is None else self._plan_resumed(previous)

    def read(self) -> RunData:
        """Lock a new run's folder, and read its data."""
        request = self._request
        preparer = self._open_new(request.data, request.valid)
        data_identity = identify(preparer.source, self._folder)
        valid_identity = identify(preparer.valid, self._folder)

        streams = _can_stream(request.job) and not request.is_search
        preparing = preparer.prepare(self._folder.path, self._callbacks, streams, copies_all=request.is_search)
        return RunData(preparer, self._stack.enter_context(preparing), data_identity, valid_identity)

    def plan_new(self, data: RunData) -> EpochPlan:
        """Return the plan of a new run on data that has been read."""
        request = self._request
        preparer = data.preparer
        prepared = data.prepared
        dataset = prepared.dataset
        start = self._new_state(prepared.job, preparer, prepared, None if dataset is None else len(dataset))
        start.data = data.identity
        start.valid = data.valid_identity

        if request.warm_start and dataset is not None:
            inherited = [name for name in start.guesses.roles if name not in prepared.guessed]
            spread.run(settling.check_guesses, start, inherited, dataset)
        if dataset is not None:
            start.data_digest = data.digest or digest_of_run(dataset, start.encoding)
        validation = self._validation(start, preparer.valid, prepared.valid_copy)
        return self._epoch_plan(start, preparer.source, preparer.valid, prepared, validation)

    def _plan_resumed(self, previous: RunState) -> EpochPlan:
        job = self._request.job
        schema = previous.encoding
        source = rereading.open_data(job, schema, self._request.data)
        source.joined = [side.source for side in rereading.joined_files(job)]
        valid = self._open_valid(job, schema)
        start = self._resumed_state(job, previous)
        start.data = identify(source, self._folder, has_no_digest=not previous.data_digest)
        start.valid = identify(valid, self._folder, has_no_digest=not previous.valid_digest)

        with self._refusing_other_input(previous, start, source):
            streams = _can_stream(job)
            reading = rereading.reread(job, schema, source, self._folder.path, self._callbacks, streams)
            prepared = self._stack.enter_context(reading)
            start.encoding = prepared.schema
            start.data_digest = _digest_on_resume(previous, start, source, prepared)
            validation = self._validation(start, valid)
        if prepared.dataset is not None:
            start.job = self._with_schedules_stretched(job, previous, len(prepared.dataset))
        return self._epoch_plan(start, source, valid, prepared, validation)

    @contextmanager
    def _refusing_other_input(self, previous: RunState, start: RunState, source: Source) -> Iterator[None]:
        """Refuse input that isn't the run's. The block gives `start` its digests, by which other files may pass."""
        joined = joined_files_of(source)
        has_same_joins = are_the_same_files(previous.data[len(previous.data) - len(joined) :], joined)
        hopeful = start.model_copy(
            update={
                "data_digest": previous.data_digest if has_same_joins else "",
                "valid_digest": previous.valid_digest if start.valid else "",
            }
        )
        previous.check_input(hopeful, self._folder.path)
        try:
            yield
        except InputError:  # The run's own files could be read.
            previous.check_input(start, self._folder.path)
            raise
        previous.check_input(start, self._folder.path)

    def _with_schedules_stretched(self, job: Job, previous: RunState, examples: int) -> Job:
        """Fit the schedules to a run that has been made longer, or refuse further steps that would learn nothing."""
        old_last_step = defaults.last_step(previous.job, examples)
        last_step = defaults.last_step(job, examples)
        job = schedules.stretched(job, old_last_step, last_step)
        is_longer = old_last_step is not None and (last_step is None or last_step > old_last_step)
        if is_longer and not previous.position.stopped_early:
            schedules.check_not_spent(job, self._request.step)
        return job

    def _epoch_plan(
        self,
        start: RunState,
        source: Source,
        valid: Source | None,
        prepared: PreparedData,
        validation: Selection | None,
    ) -> EpochPlan:
        job = start.job
        segment = TrainingSegment.of_run(SamplingConfig.of(job), start.encoding, source, prepared)
        validation = validation or segment.held_out
        best_by.check(job, has_validation=validation is not None)
        requirements.check(job, has_validation=validation is not None)
        if job.require and job.holdout and "epochs" in start.given and "holdout" not in start.given:
            notices.note(f"--require is checked on {100 * job.holdout:.2g}% of the rows, which are held out.")
        if job.refit and segment.held_out is None:
            notices.note("No row is held out, so the run trains on them all and --refit has nothing to add.")

        if prepared.dataset is None:
            self._say("rows", "streamed")
        else:
            held_out = f", {100 * job.holdout:.2g}% held out" if job.holdout else ""
            if job.holdout and job.time and job.holdout_rows is None:
                held_out = f", the newest {100 * job.holdout:.2g}% held out"
            if job.item is not None and segment.sampler and segment.sampler.held_out:
                held_out = f", with the newest event of {segment.sampler.held_out:,} users held out"
            self._say("rows", f"{len(prepared.dataset):,}{held_out}")

        paths = {"data": input_paths.files_of(source, self._folder), "valid": input_paths.files_of(valid, self._folder)}
        # Nothing can show that these examples, in whatever files or format, aren't among those that an old run counted.
        specs = self._begin(start, paths, repeats_labels=True)
        return EpochPlan(
            start=start,
            model_fn=self._model_fn,
            specs=specs,
            folder=self._folder,
            callbacks=self._callbacks,
            validation=validation,
            segment=segment,
        )


def _digest_on_resume(previous: RunState, start: RunState, source: Source, prepared: PreparedData) -> str:
    """Return the digest of a resumed run's examples. They are only read for it if their files are others."""
    dataset = prepared.dataset
    if are_the_same_files(previous.data, start.data) and (previous.data_digest or dataset is None):
        return previous.data_digest
    if dataset is None:
        dataset = rereading.valid_rows(start.job, start.encoding, indexing.index(source, start.encoding.columns))
    return digest_of_run(dataset, start.encoding)


def _can_stream(job: Job) -> bool:
    """Return whether the run can read its examples as it trains, with no need to count them or come back to one."""
    is_one_pass_in_order = job.no_shuffle and job.epochs == 1
    has_histories = bool(job.history or job.item)
    return is_one_pass_in_order and not (
        job.holdout or job.require or has_histories or job.distributed or schedules.need_last_step(job)
    )
