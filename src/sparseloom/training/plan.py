"""A run that is ready to train, in this process or on any layout, and again after a failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from sparseloom.checkpoint.folder import Folder
from sparseloom.models.catalog import Builder
from sparseloom.store import saving
from sparseloom.store.spec import TableSpec
from sparseloom.store.store import Store
from sparseloom.training import models
from sparseloom.training.learner import Learner
from sparseloom.training.loop import Loop
from sparseloom.training.predictor import Predictor
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record
from sparseloom.training.steps import OwnSteps, Steps
from sparseloom.training.stint import Rereadable, Stint

Stepper = Callable[[Stint, int, int], Steps]
"""Takes a stint's steps, from the store's step now, given the one that has the stint's first batch."""


@dataclass(frozen=True)
class Plan(ABC):
    start: Record
    own: Builder | None
    specs: dict[str, TableSpec]
    """Of the tables and dense parameters that the job makes."""
    folder: Folder
    progress: Progress
    validation: Rereadable | None

    def train(self, store: Store, workers: Stepper | None = None) -> Record:
        """Train in an empty store from the latest checkpoint, if any."""
        record, job, schema = self.start.model_copy(deep=True), self.start.job, self.start.encoding
        if (head := self.folder.head()).latest:
            manifest = saving.restore(store._backend, self.folder, "latest")
            record.continue_from(Record.of(manifest, self.folder.path), head)
            saved = store._backend.specs
            store._backend.configure({name: spec for name, spec in self.specs.items() if saved.get(name, spec) != spec})
            if manifest.step:
                self.progress.note(f"Resuming from step {manifest.step:,}.")
        # Scoring is always on the CPU, so it has the same bits here, on a driver without a GPU, and in eval.
        model = models.on_cpu(job, schema, self.own)
        on_gpu = job.device == "cuda" and not workers
        trainer = Learner(job, schema, models.on_device(job, schema, self.own) if on_gpu else model, store)
        predictor = Predictor(job, schema, model, store)
        with closing(Loop(record, store, predictor, self.validation, self.folder, self.progress)) as loop:
            self._train(loop, workers or partial(OwnSteps, trainer))
        return record

    @abstractmethod
    def _train(self, loop: Loop, stepper: Stepper) -> None: ...


@dataclass(frozen=True)
class EpochPlan(Plan):
    stint: Stint

    def _train(self, loop: Loop, stepper: Stepper) -> None:
        loop.run_epochs(self.stint, stepper(self.stint, loop.step, 0))
