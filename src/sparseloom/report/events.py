"""A run's events as TensorBoard's scalars."""

from typing import Any

from sparseloom.errors import writing
from sparseloom.fs.files import local_path
from sparseloom.training.callbacks import Callback, CheckpointEvent, StepEvent
from sparseloom.training.history import events_of, key_of
from sparseloom.training.state import RunState


class TensorBoardWriter(Callback):
    """Writes each event's numbers as scalars, if the job has --tensorboard. Each of a search's has a `subfolder`."""

    def __init__(self, subfolder: str = "") -> None:
        self._subfolder = subfolder
        self._writer: Any = None
        self._written: set[object] = set()

    def on_train_begin(self, state: RunState, step: int) -> None:
        folder = state.job.tensorboard
        if folder is None:
            return
        from tensorboardX import SummaryWriter

        # With `purge_step`, TensorBoard forgets what an earlier process wrote beyond this step.
        with writing(f"TensorBoard's events to {folder}"):
            path = local_path(folder).absolute() / self._subfolder
            self._writer = SummaryWriter(str(path), purge_step=step + 1, flush_secs=10)
        self._written = {key_of(event) for event in events_of(state)}

    def on_step(self, event: StepEvent) -> None:
        if self._writer and event.state.position.last_logged_step == event.step:
            self._write_new_events(event.state)

    def on_checkpoint(self, event: CheckpointEvent) -> None:
        if self._writer:
            self._write_new_events(event.state)

    def on_train_end(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def _write_new_events(self, state: RunState) -> None:
        events = events_of(state)
        for event in events:
            kind = event["kind"]
            if key_of(event) in self._written:
                continue
            for name, value in event.items():
                if name != "step" and type(value) in (int, float):  # Not isinstance, which takes a bool for an int.
                    self._writer.add_scalar(f"{kind}/{name}", value, event["step"])
        self._written = {key_of(event) for event in events}
