"""`train --follow`: wait for days, and give each lot to an ordinary command.

So the bits are those of the days run one by one. While it waits, a follower holds no tables, workers or lock, and other
commands may change the run.
"""

import shlex
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from sparseloom import notices
from sparseloom.checkpoint.head import Head
from sparseloom.checkpoint.head_files import InUseError
from sparseloom.config.column_changes import CHANGE_FLAGS
from sparseloom.config.command import TrainCommand
from sparseloom.config.job import Job
from sparseloom.errors import InputError
from sparseloom.fs import files
from sparseloom.training import signals
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.daily import past_days
from sparseloom.training.daily.arrivals import Arrivals, Wait
from sparseloom.training.daily.calendar import Calendar
from sparseloom.training.request import request_of
from sparseloom.training.state import RunState

POLL_SECS = 1.0
_REMOTE_POLL_SECS = 3.0
_NAP_SECS = 0.05


def follow(command: TrainCommand, train: Callable[[TrainCommand], RunState], callbacks: Callbacks) -> RunState:
    """Train on days as they arrive, until a signal or an error. Only --max-steps or a callback makes this return.

    Args:
        command: The command with --follow.
        train: Carries out a command without it.
        callbacks: Those that hear of the waiting, and may end it.
    """
    if command.flags.backfill is not None:
        raise InputError("--backfill can't go with --follow. Give it as a command of its own, while a follower waits.")
    follower = _Follower(command, train, callbacks)
    while True:
        state = follower.take_turn()
        if state is not None and (callbacks.should_stop() or follower.has_taken_max_steps()):
            return state
        callbacks.raise_any_failure()
        _sleep(follower.poll_secs)  # After training too, as a backfill that waits for a day returns at once.


class _Follower:
    def __init__(self, command: TrainCommand, train: Callable[[TrainCommand], RunState], callbacks: Callbacks) -> None:
        self._command = command
        self._folder = command.folder
        self._train = train
        self._callbacks = callbacks
        self._settings = command.flags.given()
        self._settings.pop("follow")
        self._settings.pop("settle_secs", None)
        if command.flags.days is not None:
            self._settings["days"] = command.flags.days.strip().removesuffix("..")

        self._watch: _Watch | None = None
        self._last_said = ""
        self.poll_secs = POLL_SECS

    def take_turn(self) -> RunState | None:
        """Train on whatever is ready, and return the run's state. With nothing to train on, say why."""
        try:
            head = self._folder.head()
            days = self._ready_days(head)
        except OSError as error:
            self._say(f"Can't look for new days, and will keep trying. {error}", is_warning=True)
            return None
        if days is None:
            return None

        try:
            with self._folder.locked() if head.checkpoints else nullcontext():
                if self._folder.head() != head:
                    return None
                state = self._train(self._command_with(days, begins_a_day=head.backfill is None))
        except InUseError:
            self._say(f"Waiting for {self._folder.path}, which another command is using.")
            return None

        self._watch = None
        return state

    def has_taken_max_steps(self) -> bool:
        max_steps = self._command.flags.max_steps
        head = self._folder.head()
        return max_steps is not None and head.latest is not None and head.checkpoints[head.latest].step >= max_steps

    def _ready_days(self, head: Head) -> str | None:
        """Return the --days of the next command, if there is to be one now."""
        if head.backfill:  # Unless its command still runs, it has been killed, and any other finishes it.
            return head.backfill.last_day
        if self._watch is None or self._watch.head != head:
            self._watch = _Watch(self._command_with(None), head, self._command.flags.settle_secs)
            self.poll_secs = _REMOTE_POLL_SECS if self._watch.is_remote else POLL_SECS

        outlook = self._watch.arrivals.look()
        if isinstance(outlook, Wait):
            self._explain(outlook)
            return None
        first = self._watch.arrivals.first
        if self._watch.would_repeat_undone_day():
            out = shlex.quote(str(self._folder.path))
            self._say(
                f"A rollback has undone {first}, so the run waits for its files to change. To train on them as they "
                f"are, run `sparseloom train --days {first} --out {out}`. To leave the day out, add "
                f"--skip-days {first} to that.",
                is_warning=True,
            )
            return None
        return f"{min(max(first, self._watch.calendar.first_named), outlook)}..{outlook}"

    def _command_with(self, days: str | None, *, begins_a_day: bool = True) -> TrainCommand:
        settings = self._settings if days is None else self._settings | {"days": days}
        if not begins_a_day:
            settings = {name: value for name, value in settings.items() if name not in CHANGE_FLAGS}
        return replace(self._command, flags=Job.of(settings))

    def _explain(self, wait: Wait) -> None:
        text = f"Waiting for {wait.period}: {wait.reason}."
        if wait.overtaken_by is None:
            self._say(text)
            return
        self._say(
            f"{text} {wait.overtaken_by} has arrived, but days go in order. If {wait.period} will never come, give "
            f"this command --skip-days {wait.period}. With --skip-missing, it passes over any such day without files.",
            is_warning=True,
        )

    def _say(self, text: str, *, is_warning: bool = False) -> None:
        """Say something, unless it is what was said last."""
        if text == self._last_said:
            return
        self._last_said = text
        if is_warning:
            notices.warn(text)
        else:
            self._callbacks.on_message(text)


class _Watch:
    """What a follower knows of the run, for as long as its head stays the same."""

    def __init__(self, command: TrainCommand, head: Head, settle_secs: float | None) -> None:
        with notices.collected(shown=False):  # The command that trains gives them.
            request = request_of(command)
        if request.job.days is None:
            raise InputError("--follow goes with --days, and paths that hold {day}, as in 'logs/{day}/part-*'.")
        self.head = head
        self.calendar = Calendar(request.job, request.data, request.valid)
        self.arrivals = Arrivals(self.calendar, request.job, request.previous, settle_secs)

        places = [command.folder.path, *map(files.locate, self.arrivals.first.fill(self.calendar.patterns))]
        self.is_remote = not all(isinstance(place, Path) for place in places)

        self._undone_stamp = None
        undone = [name for name in head.checkpoints if name in head.undone and head.latest in set(head.lineage(name))]
        if undone:
            stamps = RunState.of(command.folder.manifest(undone[-1]), command.folder.path).stamps
            self._undone_stamp = stamps.get(str(self.arrivals.first))

    def would_repeat_undone_day(self) -> bool:
        """Return whether going on would just publish again what someone has rolled back."""
        first = self.arrivals.first
        if self._undone_stamp is None or self.calendar.is_skipped(first):
            return False
        return past_days.stamp_of(self.calendar.files(first)) == self._undone_stamp


def _sleep(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with signals.deferred() as received:
        while not received and time.monotonic() < deadline:
            time.sleep(_NAP_SECS)
