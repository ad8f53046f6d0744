"""The step loop: train, validate, save, stop."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from sparseloom.checkpoint.folder import Folder
from sparseloom.data.examples import Examples
from sparseloom.errors import NonFiniteError
from sparseloom.store import saving
from sparseloom.store.store import Store
from sparseloom.training import signals
from sparseloom.training.learner import Learner
from sparseloom.training.metrics import format_scores
from sparseloom.training.progress import Progress
from sparseloom.training.record import Record, Validation
from sparseloom.training.steps import Step, Steps

_VALIDATIONS_AN_EPOCH = 4
_LEAST_GAIN = 1e-4  # Of the best loss.
_MOST_EPOCHS = 100  # Without --epochs.


@dataclass
class Loop:
    record: Record
    store: Store
    learner: Learner
    steps: Steps
    step: int
    """How many have been taken."""
    steps_per_epoch: int | None
    validation: Callable[[], Iterable[Examples]] | None
    probe: Sequence[Examples]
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
                while not self._over():
                    pausing = bool(stop) or self._save_is_due()
                    taken = self.steps.take(self.step + 1 if pausing else self._horizon())
                    self._count(taken)
                    improved = self._validation_is_due(taken) and self._validate()
                    if self._over():
                        break
                    if taken.settled and (improved or stop or self._save_is_due() or self._is_checkpoint_step()):
                        self._save()
                        if stop:
                            self.progress.note(f"Stopped and saved at step {self.step:,}. The same command resumes.")
                            return
                self._end()
        except NonFiniteError as error:
            raise NonFiniteError(
                f"Training diverged after step {self.step:,}. {error} Lower --lr or --dense-lr, with a new --out."
            ) from None

    def _horizon(self) -> int:
        """The next step at which the loop is bound to look at the store."""
        job, length = self.record.job, self.steps_per_epoch or 1
        parts = _VALIDATIONS_AN_EPOCH if self.validation and not job.no_shuffle else 1
        stops = [-(-(self.step * parts // length + 1) * length // parts), job.max_steps]
        stops.append(job.checkpoint_steps and (self.step // job.checkpoint_steps + 1) * job.checkpoint_steps)
        return min(filter(None, stops))

    def _over(self) -> bool:
        job, position = self.record.job, self.record.position
        if job.max_steps and self.step >= job.max_steps:
            return True
        return position.stopped_early or position.epochs >= (job.epochs or _MOST_EPOCHS)

    def _count(self, taken: Step) -> None:
        self.step += 1
        job, position, length = self.record.job, self.record.position, self.steps_per_epoch
        title, span = f"epoch {position.epochs + 1}" + (f"/{job.epochs}" if job.epochs else ""), None
        if length:  # Early stopping can't be foreseen, so without --epochs the bar spans one.
            first, last = (0, job.epochs) if job.epochs else (position.epochs, position.epochs + 1)
            span = (first * length, min(last * length, job.max_steps or last * length))
        self.progress.stepped(title, self.step, span, taken.rows, taken.loss)
        position.examples += taken.rows
        position.epochs += taken.ends_epoch

    def _validation_is_due(self, taken: Step) -> bool:
        if self.validation is None or taken.ends_epoch or self.record.job.no_shuffle:
            return self.validation is not None and taken.ends_epoch  # A stream doesn't know where its quarters are.
        length = self.steps_per_epoch or 1
        return self.step * _VALIDATIONS_AN_EPOCH // length > (self.step - 1) * _VALIDATIONS_AN_EPOCH // length

    def _measure(self) -> Validation:
        assert self.validation is not None
        metrics = self.learner.evaluate(self.validation())
        loss = metrics.loss([label.weight for label in self.record.job.labels.values()])
        scores = metrics.scores()
        brief = {key: value for key, value in scores.items() if not key.startswith("mean_")}
        self.progress.note(f"step {self.step:,}  validation: {format_scores(brief)}")
        return Validation(step=self.step, loss=loss, scores=scores)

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
        return time.monotonic() - self._saved_at >= self.record.job.checkpoint_secs

    def _is_checkpoint_step(self) -> bool:
        interval = self.record.job.checkpoint_steps
        return interval is not None and self.step % interval == 0

    def _save(self) -> None:
        position = self.record.position
        best_step = position.chosen.step if position.chosen else None
        self.learner.check(self.probe, finished=position.ended and best_step in (None, self.step))
        keep_steps = [position.best.step] if position.best else []
        saving.save(self.store._backend, self.folder, self.record.model_dump(mode="json"), best_step, keep_steps)
        self._saved_at = time.monotonic()

    def _end(self) -> None:
        position = self.record.position
        if self.validation is not None and self.step not in (each.step for each in position.validations):
            position.final = self._measure()
        position.ended = True
        self._save()
