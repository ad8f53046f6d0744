"""The training loop: step, validate, save, stop.

Everything that changes the bits or publishes a model is decided here. `runner` takes the steps, and callbacks watch.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from sparseloom import notices
from sparseloom.arrays import ceil_div
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Ageing
from sparseloom.config.resolved import TrainerConfig
from sparseloom.data.selection import Selection
from sparseloom.errors import NonFiniteError, RejectedModelError
from sparseloom.store import checkpointing
from sparseloom.store.backend import Backend
from sparseloom.training import signals
from sparseloom.training.callbacks import Callbacks, CheckpointEvent, StepEvent, Timing
from sparseloom.training.clock import Clock, SecondsByWorker
from sparseloom.training.publishing import gate, requirements
from sparseloom.training.publishing.best_by import Criterion
from sparseloom.training.publishing.judging import Judge
from sparseloom.training.refit import FIRST_CHECKPOINT
from sparseloom.training.runner import StepResult, StepRunner
from sparseloom.training.scoring import Examination, Examiner
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.state import Day, RunState, Validation
from sparseloom.training.step import check_not_diverged

_MAX_EPOCHS = 100  # Without --epochs.
_AS_PUBLISHED = "best"
"""As the checkpoint to publish, this leaves the one that is published, if any."""


def _examine(scorer: Examiner, clock: Clock, examples: Selection, *, with_contents: bool = False) -> Examination:
    """Score the model, as it is now, on some labelled examples."""
    with clock("scoring"):
        return scorer.examine(examples, with_contents=with_contents)


class Trainer:
    """Trains the model in a backend over one segment after another: a run's epochs, its refit, or its days."""

    def __init__(
        self,
        config: TrainerConfig,
        *,
        state: RunState,
        backend: Backend,
        scorer: Examiner,
        validation: Selection | None,
        criterion: Criterion | None,
        folder: CheckpointDirectory,
        callbacks: Callbacks,
    ) -> None:
        self.state = state
        self.backend = backend
        self.step = backend.step
        """How many steps have been taken."""
        self._clock = Clock()
        # No method, or the judge would hold the trainer in a circle, and its tables until the next collection.
        self.examine = partial(_examine, scorer, self._clock)
        self.judge = Judge(state, self.examine, folder)
        self._config = config
        self._validation = validation
        self._criterion = criterion
        self._folder = folder
        self._callbacks = callbacks

        self._first_step = self.step
        self._by_worker: SecondsByWorker = {}
        self._saved_at = time.monotonic()
        self._stopped_by_callback = False

        # These belong to the segment in hand.
        self._runner: StepRunner | None = None
        self._segment_start_step = 0
        self._steps_per_epoch: int | None = None
        self._sanity_sample: Selection | None = None

    @property
    def must_stop(self) -> bool:
        """Whether this command may take no further step, by --max-steps or at a callback's request."""
        max_steps = self._config.max_steps
        return self._stopped_by_callback or (max_steps is not None and self.step >= max_steps)

    @property
    def has_finished(self) -> bool:
        """Whether the fit in hand has come to its own end, so that no later command would take it further."""
        position = self.state.position
        if position.refit:
            return self.step >= position.refit.last_step
        return position.stopped_early or position.epochs >= (self._config.epochs or _MAX_EPOCHS)

    def run_epochs(self, segment: TrainingSegment, runner: StepRunner) -> None:
        """Train to the run's end, and publish its best model."""
        position = self.state.position
        if position.ended and self._is_done():
            self._check_what_is_published()
            return
        self.judge.begin_run(self._validation, self.step)
        position.ended = False
        position.final = None
        if self._criterion and self._validation and not position.validations:
            self._criterion.cost(self.examine(self._validation).scores)  # It refuses a metric that is undefined.
        self._run(segment, runner, self._end_run)

    def run_refit(self, segment: TrainingSegment, runner: StepRunner) -> None:
        """Take the refit's steps. The first fit's model stays published until the last of them is taken."""
        refit = self.state.position.refit
        assert refit is not None
        self._check_what_is_published()
        if self._is_done():
            return
        self._segment_start_step = refit.first_step
        self._run(segment, runner, lambda: self._save(finished=self.has_finished))

    def run_day(self, segment: TrainingSegment, runner: StepRunner, day: Day, finish: Callable[[], None]) -> None:
        """Train once on a day. `finish` is called if its last step is taken, before any signal has its way."""

        def finish_or_save() -> None:
            if self.state.position.epochs:
                finish()
            else:
                self._save()

        self.judge.begin_day(day, segment, self._validation, self.step, gate.has_rows(self.backend))
        self._segment_start_step = day.first_step
        self._run(segment, runner, finish_or_save)

    def end_day(self, day: Day) -> None:
        """Publish the day, whatever the days before it scored: a model that stops moving goes stale unnoticed."""
        if day.skipped or not day.rows:
            publish = None if gate.has_rows(self.backend) else _AS_PUBLISHED
            self._write_checkpoint(publish, sample=None, day=day.day)
            return
        if self._validation:
            self.state.position.best = self._validate(day.day)
        self._save(finished=True, day=day.day)

    def validate_on(self, examples: Selection) -> None:
        """Take other validation examples, from the next day on."""
        self._validation = examples

    # The loop.

    def _run(self, segment: TrainingSegment, runner: StepRunner, at_end: Callable[[], None]) -> None:
        self._runner = runner
        self._steps_per_epoch = segment.loader.steps_per_epoch
        self._sanity_sample = segment.sanity_sample
        try:
            with signals.deferred() as interrupts, closing(runner):
                reached_end = self._loop(runner, interrupts)
                if reached_end:
                    at_end()
        except NonFiniteError as error:
            where = "for this day" if self.state.days else "with a new --out"
            raise NonFiniteError(
                f"Training diverged after step {self.step:,}. {error} Lower --lr or --dense-lr, {where}."
            ) from None
        self._callbacks.raise_any_failure()

    def _loop(self, runner: StepRunner, interrupts: Sequence[int]) -> bool:
        """Take steps until the segment is done, and return True; or until an interrupt: then save, and return False."""

        def is_interrupted() -> bool:
            return bool(interrupts) or self._callbacks.failure() is not None

        while not self._is_done():
            self._clear_counts_between_epochs()

            wants_pause = is_interrupted() or self._save_is_overdue() or self._callbacks.should_stop()
            result = runner.take(self.step + 1 if wants_pause else self._next_sync_step())
            self._record_step(result)
            self.judge.after_step(self.step)

            improved = False
            if self._validation_is_due(result):
                improved = self._update_early_stopping(self._validate())

            if not result.store_is_current:  # Workers have run ahead, so there is no whole state to save.
                continue
            self._stopped_by_callback = self._callbacks.should_stop()
            if self._is_done():
                break

            if improved or is_interrupted() or self._save_is_overdue() or self._is_checkpoint_step():
                self._save()
                if is_interrupted():
                    self._callbacks.on_message(f"Stopped and saved at step {self.step:,}. The same command resumes.")
                    return False
        return True

    def _is_done(self) -> bool:
        return self.must_stop or self.has_finished

    def _clear_counts_between_epochs(self) -> None:
        """Zero the counts that are features, or an example would be shown counts that hold its own label."""
        if not self._config.counted_tables or not self.state.position.epochs:
            return
        steps_into_epoch = (self.step - self._segment_start_step) % (self._steps_per_epoch or 1)
        if steps_into_epoch:
            return
        specs = self.backend.specs
        tables = [name for name in self._config.counted_tables if not specs[name].frozen]
        self.backend.age(tables, Ageing(minutes=0, old=0.0, new=0.0))

    def _next_sync_step(self) -> int:
        """Return the next step after which the trainer may validate, save or stop.

        Workers run ahead of the trainer, but never past this step, so the store then holds exactly its state.
        """
        config = self._config
        steps_per_epoch = self._steps_per_epoch or 1
        checks_per_epoch = config.validations_per_epoch if self._validation else 1

        checks_done = (self.step - self._segment_start_step) * checks_per_epoch // steps_per_epoch
        next_check = self._segment_start_step + ceil_div((checks_done + 1) * steps_per_epoch, checks_per_epoch)

        candidates = [next_check]
        if self.state.position.refit:
            candidates.append(self.state.position.refit.last_step)
        if self.judge.sync_step is not None and self.judge.sync_step > self.step:
            candidates.append(self.judge.sync_step)
        if config.max_steps is not None:
            candidates.append(config.max_steps)
        if config.checkpoint_steps is not None:
            candidates.append((self.step // config.checkpoint_steps + 1) * config.checkpoint_steps)
        return min(candidates)

    def _record_step(self, result: StepResult) -> None:
        position = self.state.position
        epoch = position.epochs
        self.step += 1
        self._by_worker = result.by_worker
        position.log_loss(self.step, result.loss)
        position.examples += result.examples
        if result.ends_epoch:
            position.epochs += 1

        event = StepEvent(
            state=self.state,
            step=self.step,
            epoch=epoch,
            examples=result.examples,
            loss=result.loss,
            segment_start_step=self._segment_start_step,
            steps_per_epoch=self._steps_per_epoch,
            by_worker=result.by_worker,
        )
        self._callbacks.on_step(event)

    def _end_run(self) -> None:
        position = self.state.position
        is_validated = any(validation.step == self.step for validation in position.validations)
        if self._validation is not None and not is_validated:
            position.final = self._score_validation_examples()
        position.ended = True
        self._save(finished=True)

    # Validation and early stopping.

    def _validation_is_due(self, result: StepResult) -> bool:
        if self._validation is None or self.state.today:  # A day is validated at its end, by `end_day`.
            return False
        checks_per_epoch = self._config.validations_per_epoch
        if result.ends_epoch or checks_per_epoch == 1:
            return result.ends_epoch
        steps_per_epoch = self._steps_per_epoch or 1
        checks_before = (self.step - 1) * checks_per_epoch // steps_per_epoch
        checks_now = self.step * checks_per_epoch // steps_per_epoch
        return checks_now > checks_before

    def _validate(self, day: str | None = None) -> Validation:
        """Take a scheduled validation, and add it to the run's history."""
        validation = self._score_validation_examples(day)
        self.state.position.validations.append(validation.model_copy(update={"insight": None}))
        return validation

    def _score_validation_examples(self, day: str | None = None) -> Validation:
        assert self._validation is not None
        validation = Validation.of(self.examine(self._validation), self.step, day, self._criterion)
        self._callbacks.on_validation(validation)

        # A run may be resumed with a module that has gained or lost its `loss`, and the two can't be compared.
        position = self.state.position
        if position.best and position.best.own_loss != validation.own_loss:
            position.best = None
        return validation

    def _update_early_stopping(self, latest: Validation) -> bool:
        """Return whether this is the best validation so far, and stop early if it has been too long since that."""
        position = self.state.position
        best = position.best
        if best is None or latest.cost < best.cost - self._config.min_improvement * abs(best.cost):
            position.best = latest
            return True

        since_best = sum(validation.step > best.step for validation in position.validations)
        may_stop = self._config.epochs is None and position.epochs > 0
        position.stopped_early = may_stop and since_best >= self._config.patience
        return False

    # Checkpoints and publishing.

    def _save_is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.checkpoint_secs

    def _is_checkpoint_step(self) -> bool:
        interval = self._config.checkpoint_steps
        return interval is not None and self.step % interval == 0

    def _save(self, finished: bool = False, day: str | None = None) -> None:
        """Save a checkpoint, and publish the run's best if the gate lets it. `finished` ends the run or the `day`."""
        sample = None
        if self._sanity_sample:
            sample = self.examine(self._sanity_sample)
            check_not_diverged(sample.estimate.loss, sample.mean_abs_output)

        # Half a day or half a refit never replaces a whole model.
        position = self.state.position
        is_mid_day = bool(self.state.today and self.state.days)
        is_mid_refit = position.refit is not None and not finished
        chosen = None if position.refit else position.chosen
        if is_mid_day or is_mid_refit or not self._passes_gate(chosen, sample, finished, day):
            self._write_checkpoint(_AS_PUBLISHED, sample, day=None)
            return
        self._write_checkpoint(chosen.checkpoint if chosen else None, sample, day)

    def _passes_gate(
        self, chosen: Validation | None, sample: Examination | None, finished: bool, day: str | None
    ) -> bool:
        """Return whether the `chosen` model, or else this one, may be published. If `finished`, a refusal raises."""
        of_ranks = self._config.ranks_items
        if chosen:
            evidence = gate.Evidence(chosen.estimate, held_out=True, of_ranks=of_ranks)
        else:
            assert sample is not None
            evidence = gate.Evidence(sample.estimate, held_out=False, of_ranks=of_ranks)

        model = f"The model of {day}" if day else "The model"
        if self.state.position.refit:
            model = "The refitted model"
        ended_day = self.state.days[-1] if day else None
        is_overruled = self._config.publish_anyway or (ended_day is not None and ended_day.accepted)
        if self.judge.requirements and not self.state.position.refit:
            if not finished:  # It may yet fail, and a run that fails must have published nothing.
                return False
            failure = self.judge.failure(chosen, ended_day)
            if failure and not is_overruled:
                raise RejectedModelError(f"{model} was not published, as {failure}. {self._ways_past_gate(day)}")
            if failure:
                notices.warn(f"{model} is published as asked, though {failure}.")

        objection = None if is_overruled else gate.objection(self.backend, evidence)
        # An untrained model scores as a constant does, but ranks far below popularity.
        is_cut_short = of_ranks and not (self.has_finished or day)
        if objection and finished and is_cut_short and gate.has_rows(self.backend):
            notices.warn(f"The run stopped at step {self.step:,}, and so far {objection}. Resume it to go on.")
            return True
        if objection and finished:
            raise RejectedModelError(f"{model} was not published, as {objection}. {self._ways_past_gate(day)}")
        if objection:
            return False

        doubt = gate.doubt(evidence)
        if doubt and finished:
            notices.note(f"{model} {doubt}.")
        return True

    def _check_what_is_published(self) -> None:
        """Hold a finished fit to any bounds that have been added since, so that a command's success means the same."""
        chosen = self.state.position.chosen
        if chosen is None or self._config.publish_anyway:
            return
        unmet = self.judge.requirements.unmet_bounds(requirements.scores_of(chosen))
        if unmet:
            raise RejectedModelError(
                f"On the validation rows {'; '.join(unmet)}. An earlier command published this model, and it stays so. "
                "To withdraw it, use `sparseloom rollback`. To accept it, give --publish-anyway or --unset require."
            )

    def _ways_past_gate(self, day: str | None) -> str:
        suspects = "--lr, --admit-after and --min-show" if self._config.withholds_rows else "--lr and the data"
        if day is None:
            return f"Check {suspects}, or give --publish-anyway."
        ways = (
            f"Check {suspects}, leave the day out with --skip-days {day}, or accept it with --accept-days {day} or "
            "--publish-anyway."
        )
        head = self._folder.head()
        if head.latest is None or head.checkpoints[head.latest].step <= self.state.days[-1].first_step:
            return ways
        if head.best is None or len(self.state.days) == 1:
            return f"{ways} Part of the day has been saved, so unless you accept it, choose another --out."
        first = head.backfill.first_day if head.backfill else day
        return f"{ways} Part of the day has been saved, so unless you accept it, also give --backfill {first}."

    def _write_checkpoint(self, publish: str | int | None, sample: Examination | None, day: str | None) -> None:
        """Write a checkpoint. `publish` names the one to publish by its day or step, or is None for this one."""
        position = self.state.position
        others = [position.best.checkpoint] if position.best else []
        if position.served and not self.state.job.days:  # So that there is a model to roll back to.
            others.append(position.served.step)
        if self._config.keeps_first_checkpoint and position.refit is None:
            others.append(FIRST_CHECKPOINT)
        with self._clock("saving"):
            manifest = checkpointing.save(
                self.backend,
                self._folder,
                run=self.state.model_dump(),
                best=publish,
                others=others,
                keep=self._config.keep,
                incremental=self._config.incremental,
                day=day,
            )

        timing = Timing(
            steps=self.step - self._first_step,
            in_steps=self._runner.seconds() if self._runner else {},
            between_steps=self._clock.seconds,
            by_worker=self._by_worker,
        )
        self._callbacks.on_checkpoint(CheckpointEvent(self.state, self._folder, manifest, sample, timing))
        self._saved_at = time.monotonic()
