"""A run that is ready to train, in this process or on any layout, and again after a failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from sparseloom import notices
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.job import Job
from sparseloom.config.resolved import ModelConfig, StepConfig, TrainerConfig
from sparseloom.data.schema import Schema
from sparseloom.data.selection import Selection
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.models.catalog import ModelFn
from sparseloom.runtime import factory
from sparseloom.store import checkpointing
from sparseloom.store.spec import TableSpec
from sparseloom.store.store import Store, backend_of
from sparseloom.training import refit
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import settling
from sparseloom.training.publishing.best_by import Criterion
from sparseloom.training.runner import LocalRunner, RunnerFactory, StepRunner
from sparseloom.training.scoring import Scorer
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.state import RunState
from sparseloom.training.step import TrainStep, declare_parameters
from sparseloom.training.trainer import Trainer
from sparseloom.training.two_tower_run import examiner_of

WorkerRunners = Callable[[Job, TrainingSegment, int, int], StepRunner]
"""As a `RunnerFactory`, after the job that the workers are to train by."""


@dataclass
class Plan(ABC):
    """What `setup.plan` has made of a command: an `EpochPlan`, or with --days a `DailyPlan`."""

    start: RunState
    """The settings in force. How far the run has come is read from its latest checkpoint."""
    model_fn: ModelFn | None
    specs: dict[str, TableSpec]
    """The settings of the tables and dense parameters that the job makes."""
    folder: CheckpointDirectory
    callbacks: Callbacks
    validation: Selection | None

    def train(self, store: Store, worker_runners: WorkerRunners | None = None) -> RunState:
        """Train in an empty store, from any latest checkpoint. Without `worker_runners`, do so in this process."""
        state = self.start.model_copy(deep=True)
        head = self.folder.head()
        if head.latest:
            manifest = checkpointing.restore(backend_of(store), self.folder, "latest")
            saved = RunState.of(manifest, self.folder.path)
            state.continue_from(saved, head)
            self._fit_tables(store, saved.encoding)
            if manifest.step:
                self.callbacks.on_message(f"Resuming from step {manifest.step:,}.")
        self._train(state, store, worker_runners)
        return state

    @abstractmethod
    def _train(self, state: RunState, store: Store, worker_runners: WorkerRunners | None) -> None:
        """Train on from this state, which the store is in, and keep the state up to date."""

    def _fit_tables(self, store: Store, trained_under: Schema) -> None:
        """Bring the store's tables in line with the settings in force."""
        backend = backend_of(store)
        saved = backend.specs
        changed = {name: spec for name, spec in self.specs.items() if name in saved and saved[name] != spec}
        backend.configure(changed)
        settling.carry_rows(backend, self.start.job, trained_under, self.start.encoding)

    @contextmanager
    def _trainer(
        self, state: RunState, store: Store, worker_runners: WorkerRunners | None
    ) -> Iterator[tuple[Trainer, RunnerFactory]]:
        """Cut the job into its configs, and yield a trainer with what makes the runners of its steps."""
        job = refit.job_in_force(state.job, state.position)
        backend = backend_of(store)
        model_config = ModelConfig.of(job, state.encoding)

        # Scoring is always on the CPU, so it has the same bits here, on a worker without a GPU, and in eval.
        scoring_model = factory.on_cpu(model_config, self.model_fn)
        training_model = scoring_model
        if model_config.device == "cuda" and worker_runners is None:
            training_model = factory.on_device(model_config, self.model_fn)
        train_step = TrainStep(StepConfig.of(job, state.encoding), training_model, backend)

        trainer = Trainer(
            TrainerConfig.of(job),
            state=state,
            backend=backend,
            scorer=examiner_of(Scorer(state.job, state.encoding, scoring_model, store), state),
            validation=None if state.position.refit else self.validation,
            criterion=Criterion.of(job),
            folder=self.folder,
            callbacks=self.callbacks,
        )
        self.callbacks.on_train_begin(state, trainer.step)
        try:
            yield trainer, partial(worker_runners, job) if worker_runners else partial(LocalRunner, train_step)
        finally:
            self.callbacks.on_train_end()


@dataclass
class EpochPlan(Plan):
    """A run that goes over the same examples, epoch after epoch."""

    segment: TrainingSegment

    def _train(self, state: RunState, store: Store, worker_runners: WorkerRunners | None) -> None:
        if state.position.refit is None:
            with self._trainer(state, store, worker_runners) as (trainer, new_runner):
                trainer.run_epochs(self.segment, new_runner(self.segment, trainer.step, 0))
            if not state.job.refit or self.segment.held_out is None:
                return
            if trainer.must_stop:
                notices.note(f"The run stopped at step {trainer.step:,}, before its refit. Resume it to go on.")
                return
        self._refit(state, store, worker_runners)

    def _refit(self, state: RunState, store: Store, worker_runners: WorkerRunners | None) -> None:
        """Begin the refit, or go on with it."""
        segment = self.segment.with_held_out()
        position = state.position
        if position.refit is None:
            position.refit = refit.after(
                position,
                backend_of(store).step,
                first_fit_steps_per_epoch=self.segment.steps_per_epoch,
                steps_per_epoch=segment.steps_per_epoch,
            )
            self.callbacks.on_message(f"Refitting with the held-out rows, up to step {position.refit.last_step:,}.")
            self._reset(state, store)

        with self._trainer(state, store, worker_runners) as (trainer, new_runner):
            trainer.run_refit(segment, new_runner(segment, trainer.step, position.refit.first_step))
        if not trainer.has_finished:
            notices.note(
                f"The refit stopped at step {trainer.step:,} of {position.refit.last_step:,}, so the first fit's model "
                "stays published. Resume the run to finish it."
            )

    def _reset(self, state: RunState, store: Store) -> None:
        """Put the store's rows back to what they were before the run's first step."""
        if state.job.init_from:
            refit.reset_to_first_checkpoint(backend_of(store), self.folder)
            self._fit_tables(store, state.encoding)
        else:
            fresh, _ = untrained(state, self.model_fn)
            refit.reset_to_untrained(backend_of(store), backend_of(fresh))


def untrained(state: RunState, model_fn: ModelFn | None) -> tuple[Store, str]:
    """Return a store with the run's empty tables and first dense weights, and the digest of its model's constants."""
    model = factory.on_cpu(ModelConfig.of(state.job, state.encoding), model_fn)
    model.check_trainable()
    store = Store()
    declare_parameters(StepConfig.of(state.job, state.encoding), model, backend_of(store))
    return store, model.constants()


def write_settings(state: RunState, paths: Mapping[str, list[str]], folder: CheckpointDirectory) -> None:
    """Write the run's settings.toml. A role that a later day is yet to settle is left open there too."""
    columns = dict(state.job.columns)
    for name in state.guesses.unsettled:
        if state.job.days and name in state.guesses.roles:
            columns[name] = columns[name].model_copy(update={"role": None, "transform": None})
    text = state.job.model_copy(update={"columns": columns}).to_toml(paths)
    path = folder.path / "settings.toml"
    with writing(str(path)), files.replace(path) as file:
        file.write(text.encode(errors="replace"))
