"""`sl.Callback`, and how a run's own events reach it as plain values."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sparseloom.errors import InputError, choices
from sparseloom.training import callbacks as internal
from sparseloom.training import history
from sparseloom.training.state import RunState, Validation


class StepEvent(NamedTuple):
    step: int
    epoch: int
    examples: int
    loss: float


class ValidationEvent(NamedTuple):
    step: int
    loss: float
    scores: dict[str, Any]


class CheckpointEvent(NamedTuple):
    step: int
    uri: str


class Callback:
    """Watches a run of `sl.train`, and may stop it. Override the methods that you need.

    A plain function among `callbacks` stands for `on_log`, and stops the run by returning True.

    No callback changes the model's bits. If one raises an exception, the run is saved as on Ctrl-C, and then `train`
    raises that exception.

    Example:
        class StopAtAuc(sl.Callback):
            auc = 0.0

            def on_validation(self, event):
                self.auc = event.scores["auc"]

            def should_stop(self):
                return self.auc > 0.8

        model = sl.train("clicks.csv", callbacks=[StopAtAuc(), print])
    """

    def on_train_begin(self, step: int) -> None:
        """Hear that training starts after so many steps. It starts again for a refit, or from a checkpoint."""

    def on_step(self, event: StepEvent) -> None:
        """Hear of a step: its `step` (from 1), `epoch` (from 0), `examples` and `loss`. The next one waits."""

    def on_validation(self, event: ValidationEvent) -> None:
        """Hear of a validation: its `step`, its `loss`, and `scores` as `Model.evaluate` returns them."""

    def on_log(self, entry: dict[str, Any]) -> None:
        """Hear each entry of `Model.history` as it is made."""

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        """Hear of a checkpoint: its `step`, and the `uri` by which `sl.load` opens it for as long as it is kept."""

    def on_train_end(self) -> None:
        """Hear that what `on_train_begin` began is over, for whatever reason."""

    def should_stop(self) -> bool:
        """Return True to end the run as `max_steps` would. Steps that workers have begun are finished first."""
        return False


class _Function(Callback):
    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self._function = function
        self._has_asked_to_stop = False

    def on_log(self, entry: dict[str, Any]) -> None:
        answer = self._function(entry)
        # Only a truth value: `file.write`, for one, returns a number.
        if isinstance(answer, bool | np.bool_) and answer:
            self._has_asked_to_stop = True

    def should_stop(self) -> bool:
        return self._has_asked_to_stop


class UserCallbacks(internal.Callback):
    """Passes a run's events on to a user's callbacks. One that raises hears no more, and the run is interrupted."""

    def __init__(self, given: Any) -> None:
        if given is None:
            given = ()
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise InputError(f"callbacks must be a list of sl.Callback objects or functions, not {given!r}.")
        self._callbacks = [_checked(callback) for callback in given]
        self._failure: Exception | None = None
        self._last_day: str | None = None

    def on_train_begin(self, state: RunState, step: int) -> None:
        self._last_day = state.days[-1].day if state.days else None
        self._tell(lambda callback: callback.on_train_begin(step))
        refit = state.position.refit
        if refit and refit.first_step == step:
            self._log(history.refit_event(refit))

    def on_step(self, event: internal.StepEvent) -> None:
        step = StepEvent(event.step, event.epoch, event.examples, float(event.loss))
        self._tell(lambda callback: callback.on_step(step))
        position = event.state.position
        if position.last_logged_step == event.step:
            self._log(history.training_event(*position.losses[-1]))

    def on_validation(self, validation: Validation) -> None:
        event = ValidationEvent(validation.step, validation.loss, dict(validation.scores))
        self._tell(lambda callback: callback.on_validation(event))
        self._log(history.validation_event(validation))

    def on_checkpoint(self, event: internal.CheckpointEvent) -> None:
        days = event.state.days
        if days and days[-1].day != self._last_day:
            self._last_day = days[-1].day
            self._log(history.day_event(days[-1]))
        checkpoint = CheckpointEvent(event.manifest.step, f"{event.folder.path.absolute()}@{event.manifest.id}")
        self._tell(lambda callback: callback.on_checkpoint(checkpoint))

    def on_train_end(self) -> None:
        self._tell(lambda callback: callback.on_train_end())

    def should_stop(self) -> bool:
        return any(self._tell(lambda callback: bool(callback.should_stop())))

    def failure(self) -> Exception | None:
        return self._failure

    def _log(self, entry: history.Event) -> None:
        self._tell(lambda callback: callback.on_log(dict(entry)))

    def _tell(self, call: Callable[[Callback], object]) -> list[object]:
        answers = []
        for callback in self._callbacks:
            try:
                answers.append(call(callback))
            except Exception as error:
                self._callbacks = [other for other in self._callbacks if other is not callback]
                if self._failure is None:
                    self._failure = error
                else:
                    self._failure.add_note(f"Another callback then raised {error!r}.")
        return answers


def _check_takes_one_argument(function: Callable[..., object]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind({})
    except TypeError:
        raise InputError(f"A function in callbacks must take one entry of the history, not {signature}.") from None


def _checked(callback: Any) -> Callback:
    """Return a callback as a `Callback`, or refuse one that would never be called as its author means."""
    if isinstance(callback, type):
        raise InputError(f"callbacks has the class {callback.__name__}. Give an object of it: {callback.__name__}().")
    if not isinstance(callback, Callback):
        if not callable(callback):
            raise InputError(f"callbacks must be sl.Callback objects or functions, not {type(callback).__name__}.")
        _check_takes_one_argument(callback)
        return _Function(callback)

    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in events and callable(getattr(type(callback), name)):
            raise InputError(f"{type(callback).__name__}.{name} would never be called. {choices(name, events)}")
    return callback
