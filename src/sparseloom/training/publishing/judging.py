"""Which scores a run's `--require` is held to. They are always of examples that the model hasn't been trained on.

    A run with         The new model is scored on          The served one, on the same examples,
    validation rows    those                               as the command or the day begins
    days alone         the day's last batches, just        as the day begins
                       before they are trained on

Those batches are few, so alone they only judge a run's first day. A later one is first scored whole, by the served
model, and the batches say how far its training has moved that score. Both scores are kept in the run's state, so a
resumed run comes to the same verdict.

In a backfill, each day is compared with the replay's day before. With validation rows, its last day is compared with
the model that it is to replace.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np

from sparseloom import notices
from sparseloom.arrays import Ints, ceil_div
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.two_tower import most_ranked_events
from sparseloom.data.examples import Examples
from sparseloom.data.selection import AllExamples, Selection, Share
from sparseloom.errors import InputError
from sparseloom.runtime.metrics import Scores
from sparseloom.training.daily import replay
from sparseloom.training.publishing.requirements import Requirements, scores_of
from sparseloom.training.scoring import Examination
from sparseloom.training.segment import TrainingSegment
from sparseloom.training.state import Day, RunState, Validation

_PARTS_OF_A_DAY = 5
_MOST_LAST_EXAMPLES = 1 << 16
_MORE_VALIDATION = "Validate on more rows, with --holdout or --valid, or choose another metric."
_NONE_SERVED = "No model is served yet, so --require has none to compare this one with."


class LastBatches(Selection):
    """The examples of a day's last steps: a fifth of them at most, and one at least."""

    def __init__(self, segment: TrainingSegment, most_examples: int) -> None:
        sampler = segment.sampler
        assert sampler is not None
        assert segment.dataset is not None
        last_window = sampler.window(0, sampler.windows_per_epoch - 1)
        in_last_window = ceil_div(len(last_window), sampler.batch_size)
        wanted = min(sampler.steps_per_epoch // _PARTS_OF_A_DAY, most_examples // sampler.batch_size)
        is_last_short = sampler.batch_size_at(sampler.steps_per_epoch - 1) < sampler.batch_size
        least = 2 if is_last_short and sampler.steps_per_epoch > 2 else 1
        num_steps = min(max(wanted, least), in_last_window)

        self.schema = segment.schema
        self.steps_before = sampler.steps_per_epoch - num_steps
        self._all = AllExamples(segment.dataset, segment.schema)
        self._numbers: Ints = np.sort(last_window[(in_last_window - num_steps) * sampler.batch_size :])

    def shares(self, multiple: int = 1) -> list[Share]:
        parts = self._all.dataset.split(self._numbers, multiple)
        first_numbers = accumulate(map(len, parts), initial=0)
        return [Share(first_number, part) for first_number, part in zip(first_numbers, parts, strict=False)]

    def read(self, share: Share) -> Iterable[Examples]:
        return self._all.read(share)


class Judge:
    """Takes the scores that the requirements need, and says which are unmet. Without any, it scores nothing.

    Args:
        state: The run.
        examine: Scores the model as it is now.
        folder: The run's folder.
    """

    def __init__(
        self, state: RunState, examine: Callable[[Selection], Examination], folder: CheckpointDirectory
    ) -> None:
        self.requirements = Requirements(state.job)
        self.sync_step: int | None = None
        """The step after which the day's last batches are to be scored."""
        self._state = state
        self._examine = examine
        self._folder = folder
        self._last_batches: LastBatches | None = None

    # Before training.

    def begin_run(self, validation: Selection | None, step: int) -> None:
        """Find the served model's scores, and refuse requirements that the validation examples can't settle."""
        position = self._state.position
        if not self.requirements or validation is None:
            position.served = None
            return
        now = self._score(validation, step)
        self.requirements.check_defined(scores_of(now), "the validation rows", _MORE_VALIDATION)
        if position.chosen:
            advice = "A run's lists keep the length that they began with."
            self.requirements.check_defined(scores_of(position.chosen), "the run's earlier validations", advice)

        head = self._folder.head()
        served_step = head.checkpoints[head.best].step if head.best else None
        known = [now, position.served, *position.all_validations]
        position.served = next((scored for scored in known if scored and scored.step == served_step), None)
        if position.served or not self.requirements.are_relative:
            return
        if head.best is None:
            notices.note(_NONE_SERVED)
            return
        raise InputError(
            f"--require can't compare with the served model, as that of step {served_step:,} was never validated. Run "
            f"`sparseloom rollback {self._folder.pinned_uri('best')}`, and then this command again."
        )

    def begin_day(
        self, day: Day, segment: TrainingSegment, validation: Selection | None, step: int, has_model: bool
    ) -> None:
        """Score the model that the day begins with, and refuse requirements that its examples can't settle."""
        position = self._state.position
        is_resumed = step > day.first_step
        if not is_resumed:
            position.served = None
            position.on_last_batches = None
        self.sync_step = None
        if not self.requirements:
            return
        if validation is None:
            catalogue = self._state.catalogue
            most_examples = most_ranked_events(catalogue.size) if catalogue else _MOST_LAST_EXAMPLES
            self._last_batches = LastBatches(segment, most_examples)
            self.sync_step = day.first_step + self._last_batches.steps_before
        if day.accepted:
            if not is_resumed:  # The command that finishes the day may not overrule.
                self._score_served(day, validation, step, has_model)
            return

        if is_resumed:
            self._check_was_judged_from_its_start(day, step)
            return
        now = self._score_served(day, validation, step, has_model)
        if not has_model and self.requirements.are_relative and self._folder.head().backfill is None:
            notices.note(_NONE_SERVED)
        ways_on = f"Pass --skip-days {day.day} or --accept-days {day.day}"
        if validation is not None:
            self.requirements.check_defined(now, "the validation rows", f"{ways_on}, or give more of them.")
            return

        advice = f"{ways_on}, or give --valid, which suits small days."
        is_first = self._is_first(day)
        is_needed = (is_first and self.requirements.are_absolute) or (has_model and self.requirements.are_relative)
        if is_needed and self.sync_step == day.first_step:
            raise InputError(
                f"--require can't be checked, as {day.day} is a single batch, which leaves no unseen rows. {advice}"
            )
        last_batches = f"the last batches of {day.day}"
        self.requirements.check_defined(now, last_batches, advice, absolute=is_first, relative=has_model)

    def unmet_before_training(self, day: Day, examination: Examination, has_validation: bool) -> list[str]:
        """Return the bounds that the served model misses on a new day's examples, if it is those that judge it."""
        if has_validation or self._is_first(day) or day.accepted:
            return []
        scores = scores_of(Validation.of(examination, day.first_step, day.day, criterion=None))
        advice = f"Pass --skip-days {day.day} or --accept-days {day.day}, or give --valid, which suits small days."
        self.requirements.check_defined(scores, f"the rows of {day.day}", advice, relative=False)
        return self.requirements.unmet_bounds(scores)

    def _score_served(self, day: Day, validation: Selection | None, step: int, has_model: bool) -> Scores:
        examples = validation or self._last_batches
        assert examples is not None
        scored = self._score(examples, step)
        position = self._state.position
        position.served = scored if has_model else None
        if validation is not None:
            position.served = replay.validation_to_replace(self._state, day.day, self._folder) or position.served
        if self.sync_step == step:
            position.on_last_batches = scored
        return scores_of(scored)

    def _check_was_judged_from_its_start(self, day: Day, step: int) -> None:
        """Refuse requirements that were added to a half-done day, whose first model is gone."""
        position = self._state.position
        needs_served = self.requirements.are_relative or self.sync_step is not None
        lacks_served = needs_served and position.served is None and not self._is_first(day)
        lacks_last_batches = self.sync_step is not None and step >= self.sync_step and not position.on_last_batches
        if lacks_served or lacks_last_batches:
            advice = self._state.undoing(day.day, self._folder)
            raise InputError(f"{day.day} is half done, and was begun without this --require. {advice}")

    # During and after it.

    def after_step(self, step: int) -> None:
        if step == self.sync_step:
            assert self._last_batches is not None
            self._state.position.on_last_batches = self._score(self._last_batches, step)

    def failure(self, chosen: Validation | None, day: Day | None) -> str | None:
        """Return why a finished model misses the requirements, if it does, as the rest of "... not published, as"."""
        position = self._state.position
        served = scores_of(position.served) if position.served else None
        if day is None or self.sync_step is None:
            assert chosen is not None
            scores = scores_of(chosen)
            unmet = self.requirements.unmet_bounds(scores)
            if served:
                unmet += self.requirements.unmet_comparisons(scores, served)
            return f"on the validation rows {'; '.join(unmet)}" if unmet else None

        scores = scores_of(position.on_last_batches) if position.on_last_batches else {}
        examples = f"the day's last {scores.get('examples', 0):,} rows, before they were trained on,"
        unmet = self.requirements.unmet_comparisons(scores, served) if served else []
        if self._is_first(day):
            unmet += self.requirements.unmet_bounds(scores)
        if unmet:
            return f"on {examples} {'; '.join(unmet)}"
        if self._is_first(day) or day.drift is None:
            return None
        before = {**day.scores, "loss": day.drift.loss}
        unmet = self.requirements.unmet_bounds(_moved(before, served or {}, scores))
        return f"by the day's scores and by how far training moved them, {'; '.join(unmet)}" if unmet else None

    def _is_first(self, day: Day) -> bool:
        """Return whether no earlier day has been trained on. A model from --init-from may have fresh layers."""
        state = self._state
        return state.archive is None and not any(earlier.rows and earlier.day < day.day for earlier in state.days)

    def _score(self, examples: Selection, step: int) -> Validation:
        return Validation.of(self._examine(examples), step, day=None, criterion=None)


def _moved(scores: Scores, before: Scores, after: Scores) -> Scores:
    """Return the scores, each changed by as much as it differs between two models on a sample."""
    moved = dict(scores)
    for key, score in scores.items():
        old = before.get(key)
        new = after.get(key)
        if score is not None and old is not None and new is not None:
            moved[key] = score + new - old
    return moved
