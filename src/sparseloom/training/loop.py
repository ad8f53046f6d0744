"""The step loop: train, validate, save, stop."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sparseloom.checkpoint.folder import Folder
from sparseloom.data.examples import Examples
from sparseloom.data.feed import Batch, Feed
from sparseloom.errors import NonFiniteError
from sparseloom.store.store import Store
from sparseloom.training import signals
from sparseloom.training.learner import Learner
from sparseloom.training.metrics import format_scores
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record, Validation

_VALIDATIONS_AN_EPOCH = 4
_LEAST_GAIN = 1e-4  # Of the best loss.
_MOST_EPOCHS = 100  # Without --epochs.


@dataclass
class Loop:
    record: Record
    store: Store
    learner: Learner
    feed: Feed
    full_size: int
    """The rows in a batch, unless it is an epoch's last."""
    validation: Callable[[], Iterable[Examples]] | None
    folder: Folder
    progress: Progress
    _saved_at: float = field(default_factory=time.monotonic)

    def run(self) -> None:
        position = self.record.position
        if self._over() and position.ended:
            return
        position.ended, position.final = False, None
        try:
            with signals.deferred() as stop:
                batches = self.feed.batches(self.step)
                while not self._over():
                    batch = next(batches)
                    self._count(batch, self.learner.step(batch.examples, self.full_size))
                    improved = self._validation_is_due(batch) and self._validate()
                    if self._over():
                        break
                    if improved or stop or self._save_is_due():
                        self._save()
                    if stop:
                        self.progress.note(f"Stopped and saved at step {self.step:,}. The same command resumes.")
                        return
                self._end()
        except NonFiniteError as error:
            raise NonFiniteError(
                f"Training diverged at step {self.step + 1:,}. {error} Lower --lr or --dense-lr, with a new --out."
            ) from None

    @property
    def step(self) -> int:
        return self.store._backend.step

    def _over(self) -> bool:
        job, position = self.record.job, self.record.position
        if job.max_steps and self.step >= job.max_steps:
            return True
        return position.stopped_early or position.epochs >= (job.epochs or _MOST_EPOCHS)

    def _count(self, batch: Batch, loss: float) -> None:
        job, position, length = self.record.job, self.record.position, self.feed.steps_per_epoch
        title, span = f"epoch {position.epochs + 1}" + (f"/{job.epochs}" if job.epochs else ""), None
        if length:  # Early stopping can't be foreseen, so without --epochs the bar spans one.
            first, last = (0, job.epochs) if job.epochs else (position.epochs, position.epochs + 1)
            span = (first * length, min(last * length, job.max_steps or last * length))
        self.progress.stepped(title, self.step, span, len(batch.examples), loss)
        position.examples += len(batch.examples)
        position.epochs += batch.ends_epoch

    def _validation_is_due(self, batch: Batch) -> bool:
        if self.validation is None or batch.ends_epoch or self.record.job.no_shuffle:
            return self.validation is not None and batch.ends_epoch  # A stream doesn't know where its quarters are.
        length = self.feed.steps_per_epoch or 1
        return self.step * _VALIDATIONS_AN_EPOCH // length > (self.step - 1) * _VALIDATIONS_AN_EPOCH // length

    def _measure(self) -> Validation:
        assert self.validation is not None
        metrics = self.learner.evaluate(self.validation())
        loss = metrics.loss([label.weight for label in self.record.job.labels.values()])
        self.progress.note(f"step {self.step:,}  validation: {format_scores(metrics.scores())}")
        return Validation(step=self.step, loss=loss, scores=metrics.scores())

    def _validate(self) -> bool:
        """Returns whether this step's model is the best so far."""
        job, position = self.record.job, self.record.position
        now = self._measure()
        position.validations.append(now)
        if position.best is None or now.loss < position.best.loss * (1 - _LEAST_GAIN):
            position.best = now
            return True
        since = sum(each.step > position.best.step for each in position.validations)
        position.stopped_early = not job.epochs and position.epochs > 0 and since >= (job.patience or 1)
        return False

    def _save_is_due(self) -> bool:
        job = self.record.job
        by_steps = job.checkpoint_steps is not None and self.step % job.checkpoint_steps == 0
        return by_steps or time.monotonic() - self._saved_at >= job.checkpoint_secs

    def _save(self) -> None:
        position = self.record.position
        best_step = position.chosen.step if position.chosen else None
        keep_steps = [position.best.step] if position.best else []
        self.store._history.save(self.folder, self.record.model_dump(mode="json"), best_step, keep_steps)
        self._saved_at = time.monotonic()

    def _end(self) -> None:
        position = self.record.position
        if self.validation is not None and self.step not in (each.step for each in position.validations):
            position.final = self._measure()
        position.ended = True
        self._save()
