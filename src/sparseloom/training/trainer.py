"""The step loop: train, validate, save, stop."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from sparseloom import notices
from sparseloom.checkpoint.directory import KEEP, CheckpointDirectory
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.data.examples import Examples
from sparseloom.errors import NonFiniteError, RejectedModelError
from sparseloom.report import reporter
from sparseloom.report.events import TensorBoardWriter
from sparseloom.report.page import HeadlineScores, Timing
from sparseloom.report.progress import Progress
from sparseloom.runtime.metrics import Scores, format_scores
from sparseloom.runtime.objectives import LossEstimate
from sparseloom.runtime.predictor import Examination, Predictor
from sparseloom.store import checkpointing
from sparseloom.store.store import Store, backend_of
from sparseloom.training import gate, signals
from sparseloom.training.clock import Clock
from sparseloom.training.runner import Step, StepRunner
from sparseloom.training.segment import BatchFactory, TrainingSegment
from sparseloom.training.state import Day, RunState, Validation
from sparseloom.training.step import DIVERGED, diverged

_VALIDATIONS_AN_EPOCH = 4
_LEAST_GAIN = 1e-4  # Of the best loss.
_MOST_EPOCHS = 100  # Without --epochs.
_DAYS_KEPT = 8
_AS_PUBLISHED = "best"
"""As the checkpoint to publish, this leaves the one that is published, if any."""


def brief(scores: Scores) -> str:
    return format_scores({key: value for key, value in scores.items() if not key.startswith("mean_")})


class Trainer:
    def __init__(
        self,
        record: RunState,
        store: Store,
        predictor: Predictor,
        validation: BatchFactory | None,
        folder: CheckpointDirectory,
        progress: Progress,
    ) -> None:
        self.record, self.store, self.predictor, self.validation = record, store, predictor, validation
        self.folder, self.progress = folder, progress
        self.step = backend_of(store).step
        """How many have been taken."""
        self._origin, self._saved_at = 0, time.monotonic()
        self._length: int | None = None
        self._probe: Sequence[Examples] = ()
        self._first_step, self._clock = self.step, Clock()
        self._steps: StepRunner | None = None
        self._board = (
            None if record.job.tensorboard is None else TensorBoardWriter(record.job.tensorboard, record, self.step)
        )

    def close(self) -> None:
        if self._board:
            self._board.close()

    def run_epochs(self, stint: TrainingSegment, steps: StepRunner) -> None:
        position = self.record.position
        if not (self._over() and position.ended):
            position.ended, position.final = False, None
            self._run(stint, steps, self._end)

    def run_day(self, stint: TrainingSegment, steps: StepRunner, day: Day, finish: Callable[[], None]) -> None:
        """`finish` is called if the day's last step is taken, before any signal has its way."""
        position, self._origin = self.record.position, day.first_step
        self._run(stint, steps, lambda: finish() if position.epochs else self._save())

    def end_day(self, day: Day) -> None:
        """Publish the day, whatever the days before it scored: a model that stops moving goes stale unnoticed."""
        if day.skipped or not day.rows:
            has_rows = gate.objection(self.store, None, "") is None
            self._write(None if has_rows else _AS_PUBLISHED, None, day.day)
            return
        if self.validation:
            self.record.position.best = self._validate(day.day)
        self._save(finished=True, day=day.day)

    def _run(self, stint: TrainingSegment, steps: StepRunner, end: Callable[[], None]) -> None:
        self._length, self._probe, self._steps = stint.feed.steps_per_epoch, stint.probe, steps
        try:
            with signals.deferred() as stop, closing(steps):
                while not self._over():
                    self._clear_counts_between_epochs()
                    pausing = bool(stop) or self._save_is_due()
                    taken = steps.take(self.step + 1 if pausing else self._horizon())
                    self._count(taken)
                    improved = self._validation_is_due(taken) and self._improves(self._validate())
                    if self._over():
                        break
                    if taken.settled and (improved or stop or self._save_is_due() or self._is_checkpoint_step()):
                        self._save()
                        if stop:
                            self.progress.note(f"Stopped and saved at step {self.step:,}. The same command resumes.")
                            return
                end()
        except NonFiniteError as error:
            fix = "for this day" if self.record.days else "with a new --out"
            raise NonFiniteError(
                f"Training diverged after step {self.step:,}. {error} Lower --lr or --dense-lr, {fix}."
            ) from None

    def _clear_counts_between_epochs(self) -> None:
        """Under --counts an example would otherwise be shown counts that hold its own label, from the epoch before."""
        job = self.record.job
        if not job.counts or not self.record.position.epochs or (self.step - self._origin) % (self._length or 1):
            return
        tables = dict.fromkeys(job.columns[name].table or name for name in job.counts)
        counted = [name for name in tables if not self.store[name].frozen]
        backend_of(self.store).age(counted, Ageing(minutes=0, old=0.0, new=0.0))

    def _horizon(self) -> int:
        """The next step at which the loop is bound to look at the store."""
        job, length, done = self.record.job, self._length or 1, self.step - self._origin
        parts = _VALIDATIONS_AN_EPOCH if self.validation and not job.no_shuffle else 1
        stops = [self._origin - (-(done * parts // length + 1) * length // parts), job.max_steps]
        stops.append(job.checkpoint_steps and (self.step // job.checkpoint_steps + 1) * job.checkpoint_steps)
        return min(filter(None, stops))

    @property
    def at_max_steps(self) -> bool:
        return self.step >= (self.record.job.max_steps or self.step + 1)

    def _over(self) -> bool:
        position = self.record.position
        return (
            self.at_max_steps or position.stopped_early or position.epochs >= (self.record.job.epochs or _MOST_EPOCHS)
        )

    def _count(self, taken: Step) -> None:
        self.step += 1
        job, position, today, span = self.record.job, self.record.position, self.record.today, None
        title = today.day if today else f"epoch {position.epochs + 1}" + (f"/{job.epochs}" if job.epochs else "")
        if self._length:  # Early stopping can't be foreseen, so without --epochs the bar spans one.
            epochs = (0, job.epochs) if job.epochs else (position.epochs, position.epochs + 1)
            first, last = (self._origin + each * self._length for each in epochs)
            span = (first, min(last, job.max_steps or last))
        self.progress.stepped(title, self.step, span, taken.rows, taken.loss)
        position.log(self.step, taken.loss)
        if self._board and position.losses[-1:] and position.losses[-1][0] == self.step:
            self._board.update(self.record)
        position.examples += taken.rows
        position.epochs += taken.ends_epoch

    def _validation_is_due(self, taken: Step) -> bool:
        if self.validation is None or self.record.today:
            return False
        if taken.ends_epoch or self.record.job.no_shuffle:
            return taken.ends_epoch  # A stream doesn't know where its quarters are.
        length = self._length or 1
        return self.step * _VALIDATIONS_AN_EPOCH // length > (self.step - 1) * _VALIDATIONS_AN_EPOCH // length

    def examine(self, chunks: Iterable[Examples]) -> Examination:
        with self._clock("scoring"):
            return self.predictor.examine(chunks)

    def _measure(self, day: str | None = None) -> Validation:
        assert self.validation is not None
        estimate, scores, insight, _ = self.examine(self.validation())
        own_loss = f"  loss {estimate.loss:.5g}" if estimate.own_loss else ""
        self.progress.note(f"step {self.step:,}  validation: {brief(scores)}{own_loss}")
        self._forget_other_losses(estimate.own_loss)
        return Validation(step=self.step, day=day, scores=scores, insight=insight, **estimate._asdict())

    def _forget_other_losses(self, own_loss: bool) -> None:
        """A run may be resumed with a module that has gained or lost its `loss`, and the two can't be compared."""
        best = self.record.position.best
        if best and best.own_loss != own_loss:
            self.record.position.best = None

    def _validate(self, day: str | None = None) -> Validation:
        """Take a scheduled validation, and log it."""
        now = self._measure(day)
        self.record.position.validations.append(now.model_copy(update={"insight": None}))
        return now

    def _improves(self, now: Validation) -> bool:
        """Return whether this is the best validation so far, and stop early if it has been too long since that."""
        job, position = self.record.job, self.record.position
        if position.best is None or now.loss < position.best.loss - _LEAST_GAIN * abs(position.best.loss):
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

    def _save(self, finished: bool = False, day: str | None = None) -> None:
        """Save a checkpoint, and publish the run's best if the gate lets it. `finished` ends the run or the `day`."""
        record = self.record
        sample = self.examine(self._probe) if self._probe else None
        if sample and sample.magnitude >= DIVERGED:
            raise diverged(sample.estimate.loss, sample.magnitude)
        if record.today and record.days:  # Half a day never replaces a whole one.
            self._write(_AS_PUBLISHED, sample, None)
            return

        chosen = record.position.chosen
        if chosen:
            estimate = LossEstimate(chosen.loss, chosen.constant_loss, chosen.standard_error, chosen.own_loss)
            examples = "the validation rows"
        else:
            assert sample is not None
            estimate = sample.estimate
            examples = "a sample of the training rows"

        model = f"The model of {day}" if day else "The model"
        objection = None if record.job.publish_anyway else gate.objection(self.store, estimate, examples)
        if objection and finished:
            raise RejectedModelError(f"{model} was not published, as {objection}. {self._ways_past_gate(day)}")
        if objection:
            self._write(_AS_PUBLISHED, sample, None)
            return
        if finished and (figures := gate.lack_of_gain(estimate, examples, held_out=chosen is not None)):
            notices.note(f"{model} is no better than a constant. {figures}.")
        self._write(chosen.checkpoint if chosen else None, sample, day)

    def _ways_past_gate(self, day: str | None) -> str:
        if self.record.job.admit_after or self.record.job.min_show:
            suspects = "--lr, --admit-after and --min-show"
        else:
            suspects = "--lr and the data"
        skip = f", leave the day out with --skip-days {day}" if day else ""
        return f"Check {suspects}{skip}, or give --publish-anyway."

    def _write(self, publish: str | int | None, sample: Examination | None, day: str | None) -> None:
        """Write the checkpoint and the report. `publish` names a checkpoint by its day or step, or is None for this."""
        record = self.record
        daily = record.job.days is not None
        keep = record.job.keep or (_DAYS_KEPT if daily else KEEP)
        others = [record.position.best.checkpoint] if record.position.best else []
        run = record.model_dump()
        with self._clock("saving"):
            saved = checkpointing.save(
                backend_of(self.store), self.folder, run, publish, others, keep=keep, incremental=daily, day=day
            )
        if self._board:
            self._board.update(record)
        if not record.job.no_report:
            timing = Timing(
                self.step - self._first_step, self._steps.seconds() if self._steps else {}, self._clock.seconds
            )
            reporter.publish(self.folder, saved, record, self._judged(sample), timing)
        self._saved_at = time.monotonic()

    def _judged(self, sample: Examination | None) -> HeadlineScores | None:
        chosen = self.record.position.chosen
        if chosen and chosen.insight:
            return HeadlineScores(f"validation rows, at step {chosen.step:,}", chosen.scores, chosen.insight)
        for day in filter(None, (self.record.today, *reversed(self.record.days))):
            if day.insight:
                return HeadlineScores(f"rows of {day.day}, before training on them", day.scores, day.insight)
        if sample is None:
            return None
        on = "of the training rows, which flatters the model. For a fair figure, give --valid or --holdout"
        return HeadlineScores(on, sample.scores, sample.insight)

    def _end(self) -> None:
        position = self.record.position
        if self.validation is not None and self.step not in (each.step for each in position.validations):
            position.final = self._measure()
        position.ended = True
        self._save(finished=True)
