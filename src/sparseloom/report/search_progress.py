"""What a search tells the person waiting for it."""

from collections.abc import Sequence

from sparseloom.data.features.crosses import cross_name
from sparseloom.report.progress import Progress
from sparseloom.report.trials import SETTINGS_SHOWN, shown, telling_scores
from sparseloom.runtime.metrics import format_scores
from sparseloom.training.callbacks import Callback, StepEvent
from sparseloom.training.state import RunState
from sparseloom.training.trials import Cross, SearchLog


class SearchProgress(Progress):
    """Shows a line for each trial, with the best so far, and the steps of the one in hand."""

    def for_summary(self) -> Callback:
        """Return what shows a plan's summary."""
        return _Messages(self)

    def for_steps(self, title: str) -> Callback:
        """Return what shows a run's steps under a title, and nothing else of it."""
        return _Steps(self, title)

    def on_crosses(self, crosses: Sequence[Cross]) -> None:
        names = ", ".join(cross_name(cross.columns) for cross in crosses)
        self.on_message(f"{'crosses':12}{names or 'none gains on the held-out rows'}")

    def on_trial(self, log: SearchLog) -> None:
        """Hear that the log's last trial has finished."""
        self.end_steps()
        trial = log.trials[-1]
        settings = trial.settings
        parts = [f"trial {trial.number}/{log.num_trials}", settings["model"]]
        parts += [f"{name} {shown(settings[name])}" for name in SETTINGS_SHOWN[1:] if name in settings]
        if log.crosses:
            parts.append(f"crosses {trial.point.crosses}")
        result = format_scores(telling_scores(trial))
        if trial.state != "complete":
            result = f"{trial.state}: {trial.failure}" if trial.failure else f"{result}, pruned"

        best = log.best
        if best == trial:
            result += ", the best so far"
        elif best is not None:
            result += f" (best: trial {best.number}, {format_scores(telling_scores(best))})"
        self.on_message(f"{'  '.join(parts)}  ->  {result}")


class _Messages(Callback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_message(self, text: str) -> None:
        self._progress.on_message(text)


class _Steps(Callback):
    def __init__(self, progress: Progress, title: str) -> None:
        self._progress = progress
        self._title = title

    def on_train_begin(self, state: RunState, step: int) -> None:
        self._progress.begin_steps(self._title)
        self._progress.on_train_begin(state, step)

    def on_step(self, event: StepEvent) -> None:
        self._progress.on_step(event)
