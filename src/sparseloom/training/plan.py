"""A run that is ready to train, in this process or on any layout, and again after a failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data.schema import Schema
from sparseloom.errors import writing
from sparseloom.fs import files
from sparseloom.models.catalog import ModelFn
from sparseloom.report.progress import Progress
from sparseloom.runtime import factory
from sparseloom.runtime.predictor import Predictor
from sparseloom.store import checkpointing
from sparseloom.store.spec import TableSpec
from sparseloom.store.store import Store, backend_of
from sparseloom.training.daily import settling
from sparseloom.training.runner import LocalRunner, StepRunner
from sparseloom.training.segment import BatchFactory, TrainingSegment
from sparseloom.training.state import RunState
from sparseloom.training.step import TrainStep
from sparseloom.training.trainer import Trainer

Stepper = Callable[[TrainingSegment, int, int], StepRunner]
"""Takes a stint's steps, from the store's step now, given the one that has the stint's first batch."""


def untrained(record: RunState, own: ModelFn | None) -> tuple[Store, str]:
    """Return a store with the run's empty tables and first dense weights, and the digest of its model's constants."""
    store = Store()
    model = factory.on_cpu(record.job, record.encoding, own)
    model.check_trainable()
    TrainStep(record.job, record.encoding, model, store)
    return store, model.constants()


def write_settings(record: RunState, paths: Mapping[str, list[str]], folder: CheckpointDirectory) -> None:
    """Write the run's settings.toml. A role that a later day is yet to settle is left open there too."""
    columns = dict(record.job.columns)
    for name in record.guesses.unsettled:
        if record.job.days and name in record.guesses.roles:
            columns[name] = columns[name].model_copy(update={"role": None, "transform": None})
    text = record.job.model_copy(update={"columns": columns}).to_toml(paths)
    path = folder.path / "settings.toml"
    with writing(str(path)), files.replace(path) as file:
        file.write(text.encode(errors="replace"))


@dataclass
class Plan(ABC):
    start: RunState
    """The settings in force. How far the run has come is read from its latest checkpoint."""
    own: ModelFn | None
    specs: dict[str, TableSpec]
    """Of the tables and dense parameters that the job makes."""
    folder: CheckpointDirectory
    progress: Progress
    validation: BatchFactory | None

    def train(self, store: Store, workers: Stepper | None = None) -> RunState:
        """Train in an empty store from the latest checkpoint, if any."""
        record = self.start.model_copy(deep=True)
        head = self.folder.head()
        if head.latest:
            manifest = checkpointing.restore(backend_of(store), self.folder, "latest")
            saved = RunState.of(manifest, self.folder.path)
            record.continue_from(saved, head)
            self._fit_tables(store, saved.encoding)
            if manifest.step:
                self.progress.note(f"Resuming from step {manifest.step:,}.")
        self._train(record, store, workers)
        return record

    @abstractmethod
    def _train(self, record: RunState, store: Store, workers: Stepper | None) -> None: ...

    def _fit_tables(self, store: Store, trained_under: Schema) -> None:
        """Bring the store's tables in line with the settings in force."""
        backend = backend_of(store)
        saved = backend.specs
        backend.configure({name: spec for name, spec in self.specs.items() if saved.get(name, spec) != spec})
        settling.carry_rows(backend, self.start.job, trained_under, self.start.encoding)

    @contextmanager
    def _loop(self, record: RunState, store: Store, workers: Stepper | None) -> Iterator[tuple[Trainer, Stepper]]:
        job, schema = record.job, record.encoding
        # Scoring is always on the CPU, so it has the same bits here, on a driver without a GPU, and in eval.
        model = factory.on_cpu(job, schema, self.own)
        on_gpu = job.device == "cuda" and not workers
        trainer = TrainStep(job, schema, factory.on_device(job, schema, self.own) if on_gpu else model, store)
        predictor = Predictor(job, schema, model, backend_of(store))
        with closing(Trainer(record, store, predictor, self.validation, self.folder, self.progress)) as loop:
            yield loop, workers or partial(LocalRunner, trainer)


@dataclass
class EpochPlan(Plan):
    stint: TrainingSegment

    def _train(self, record: RunState, store: Store, workers: Stepper | None) -> None:
        with self._loop(record, store, workers) as (loop, stepper):
            loop.run_epochs(self.stint, stepper(self.stint, loop.step, 0))
