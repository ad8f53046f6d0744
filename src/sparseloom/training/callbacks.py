"""Callbacks watch a run, and may ask it to stop. The progress bar, the report and TensorBoard are three.

These events hold the run's own objects. `user_callbacks` passes them on to users as plain values.

A callback never changes the bits, and never decides what is published. All that does is in `trainer`.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.manifest import Manifest
from sparseloom.training.clock import SecondsByWorker
from sparseloom.training.scoring import Examination
from sparseloom.training.state import Day, RunState, Validation


class StepEvent(NamedTuple):
    """A step that has just been taken."""

    state: RunState
    step: int  # How many have been taken, with this one.
    epoch: int  # The one that this step was in, from 0.
    examples: int
    loss: float
    segment_start_step: int  # Where the run, or the day, began.
    steps_per_epoch: int | None  # None for a stream.
    by_worker: SecondsByWorker


class Timing(NamedTuple):
    """Where this command's time has gone, in seconds by phase."""

    steps: int
    in_steps: Mapping[str, float]
    between_steps: Mapping[str, float]
    by_worker: SecondsByWorker


class CheckpointEvent(NamedTuple):
    """A checkpoint that has just become durable."""

    state: RunState
    folder: CheckpointDirectory
    manifest: Manifest
    sample: Examination | None  # How the model does on a sample of the training examples.
    timing: Timing


class RefusalEvent(NamedTuple):
    """A day that has been examined, and ends the command unpublished."""

    state: RunState
    folder: CheckpointDirectory
    day: Day
    reason: str


class Callback:
    """A watcher of one run. Override the methods that you need, and treat their arguments as read-only.

    >>> class StopAtLoss(Callback):
    ...     loss = float("inf")
    ...
    ...     def on_validation(self, validation):
    ...         self.loss = validation.loss
    ...
    ...     def should_stop(self):
    ...         return self.loss < 0.45
    """

    def on_message(self, text: str) -> None:
        """Hear a line of progress. What the user must hear even under --quiet is a notice instead."""

    def on_rows_read(self, rows: int) -> None:
        """Hear how many of the data's rows have been read so far, before any is trained on."""

    def on_compiling(self, kernels: int) -> None:
        """Hear, on any thread, how many kernels weren't in the cache so far. The last of them is being compiled."""

    def on_train_begin(self, state: RunState, step: int) -> None:
        """Hear that training starts from this step. It starts again after a restart, or if a day changes the model."""

    def on_step(self, event: StepEvent) -> None:
        """Hear of a step. The next one waits for this to return."""

    def on_validation(self, validation: Validation) -> None:
        """Hear the scores on the validation examples."""

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        """Hear of a checkpoint, published or not."""

    def on_refusal(self, event: RefusalEvent) -> None:
        """Hear of a day that is refused."""

    def on_train_end(self) -> None:
        """Hear that what `on_train_begin` began is over, for whatever reason."""

    def should_stop(self) -> bool:
        """Return True to end the run as --max-steps would. Steps that workers have begun are finished first."""
        return False

    def failure(self) -> Exception | None:
        """Return an error to end the run with. It is saved first, as on Ctrl-C."""
        return None

    def close(self) -> None:
        """Let go of any resources, as the command is over."""


class Callbacks(Callback):
    """Several callbacks as one. Each event reaches them in their order."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._callbacks = tuple(callbacks)

    def on_message(self, text: str) -> None:
        for callback in self._callbacks:
            callback.on_message(text)

    def on_rows_read(self, rows: int) -> None:
        for callback in self._callbacks:
            callback.on_rows_read(rows)

    def on_compiling(self, kernels: int) -> None:
        for callback in self._callbacks:
            callback.on_compiling(kernels)

    def on_train_begin(self, state: RunState, step: int) -> None:
        for callback in self._callbacks:
            callback.on_train_begin(state, step)

    def on_step(self, event: StepEvent) -> None:
        for callback in self._callbacks:
            callback.on_step(event)

    def on_validation(self, validation: Validation) -> None:
        for callback in self._callbacks:
            callback.on_validation(validation)

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        for callback in self._callbacks:
            callback.on_checkpoint(event)

    def on_refusal(self, event: RefusalEvent) -> None:
        for callback in self._callbacks:
            callback.on_refusal(event)

    def on_train_end(self) -> None:
        for callback in self._callbacks:
            callback.on_train_end()

    def should_stop(self) -> bool:
        return any(callback.should_stop() for callback in self._callbacks)

    def failure(self) -> Exception | None:
        failures = (callback.failure() for callback in self._callbacks)
        return next((failure for failure in failures if failure is not None), None)

    def raise_any_failure(self) -> None:
        failure = self.failure()
        if failure is not None:
            raise failure

    def close(self) -> None:
        for callback in self._callbacks:
            callback.close()
