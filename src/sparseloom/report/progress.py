"""What a run tells the person waiting for it: a bar on a terminal or in a notebook, and plain lines otherwise."""

import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from sparseloom import notices
from sparseloom.report import cell, workers
from sparseloom.runtime.metrics import format_main_scores
from sparseloom.training.callbacks import Callback, StepEvent
from sparseloom.training.clock import SecondsByWorker
from sparseloom.training.state import RunState, Validation

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_PER_LINE = 10.0
_FIRST_LINE_STEP = 10  # Without a terminal, a line this early shows that training is under way.
_FIRST_LINE_KERNEL = 2  # One kernel is too short a wait to speak of.
_SECONDS_PER_SPLIT = 2.0  # The workers' split is of about this long, so that a new straggler shows at once.
_LOSS_WINDOW = 50  # The steps that the loss is smoothed over.


class Progress(Callback):
    """Shows messages, validations, and how fast and how far training is."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar: Bar | None = None
        self._cell: cell.ProgressCell | None = None
        if not quiet and cell.is_in_notebook():
            self._cell = cell.ProgressCell()
        elif not quiet and sys.stderr is not None and sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task("", total=None, figures="")

        self._last_line_at = time.monotonic()
        self._unprinted_line: str | None = None
        self._heading = ""
        self._started_at = 0.0
        self._steps = 0
        self._examples = 0
        self._smoothed_loss = 0.0

        self._by_worker: SecondsByWorker = {}
        self._split = ""
        self._split_since: SecondsByWorker = {}
        self._split_at = 0.0

    def on_message(self, text: str) -> None:
        if self._quiet or sys.stderr is None:
            return
        text = notices.printable_lines(text)
        with suppress(OSError):  # A log on a full disk, or a reader that has left, is no reason to lose a run.
            if self._cell:
                self._cell.say(text)
            elif self._bar:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                print(text, file=sys.stderr, flush=True)

    def on_rows_read(self, rows: int) -> None:
        self._show("reading", f"{rows:,} rows")

    def on_compiling(self, kernels: int) -> None:
        last_step_line = self._unprinted_line
        self._show("compiling", f"kernel {kernels}, once for this processor", urgent=kernels == _FIRST_LINE_KERNEL)
        self._unprinted_line = last_step_line

    def begin_steps(self, heading: str) -> None:
        """Count steps afresh, for one of several runs. The heading goes before its epoch."""
        self._heading = f"{heading}  "
        self._steps = 0
        self._examples = 0

    def end_steps(self) -> None:
        """Say no more of the steps of one of several runs."""
        self._last_line_at = time.monotonic()
        self._unprinted_line = None
        self._by_worker = {}

    def on_train_begin(self, state: RunState, step: int) -> None:
        self._split_since = {}  # The workers' clocks start again.

    def on_step(self, event: StepEvent) -> None:
        now = time.monotonic()
        self._steps += 1
        self._by_worker = event.by_worker
        self._smoothed_loss += (event.loss - self._smoothed_loss) / min(self._steps, _LOSS_WINDOW)
        if self._steps == 1:  # The clock starts here, since the first step also loads the kernels.
            self._started_at = now
            return

        self._examples += event.examples
        elapsed = max(now - self._started_at, 1e-9)
        figures = f"step {event.step:,}  loss {self._smoothed_loss:.4f}  {self._examples / elapsed:,.0f} rows/s"
        title = self._heading + _title(event)
        urgent = self._steps == _FIRST_LINE_STEP and not self._heading
        if not event.steps_per_epoch:
            self._show(title, figures, urgent=urgent)
            return

        first, last = _bar_ends(event, event.steps_per_epoch)
        seconds_left = max(last - event.step, 0) * elapsed / (self._steps - 1)
        figures += f"  {timedelta(seconds=round(seconds_left))} left{self._recent_split(now, urgent)}"
        self._show(title, figures, done=event.step - first, total=last - first, urgent=urgent)

    def _recent_split(self, now: float, urgent: bool) -> str:
        is_due = urgent or now - self._split_at >= _SECONDS_PER_SPLIT
        if is_due and self._by_worker and self._by_worker is not self._split_since:
            self._split = "  " + workers.in_brief(workers.splits(self._by_worker, self._split_since))
            self._split_since = self._by_worker
            self._split_at = now
        return self._split

    def on_validation(self, validation: Validation) -> None:
        own_loss = f"  loss {validation.loss:.5g}" if validation.own_loss else ""
        self.on_message(f"step {validation.step:,}  validation: {format_main_scores(validation.scores)}{own_loss}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        elif self._unprinted_line:
            self.on_message(self._unprinted_line)
            self._unprinted_line = None
        if self._by_worker:
            self.on_message(workers.in_lines(workers.splits(self._by_worker)))
            self._by_worker = {}
        if self._cell:
            self._cell.close()

    def _show(self, title: str, figures: str, *, done: int = 0, total: int | None = None, urgent: bool = False) -> None:
        """Move the bar, or without one, print a line now and then."""
        if self._bar:
            self._bar.update(self._task, description=title, figures=figures, completed=done, total=total)
            self._bar.start()
            return

        line = f"{title}  {figures}"
        if self._cell:
            self._cell.move(line, done, total)
        elif urgent or time.monotonic() - self._last_line_at >= _SECONDS_PER_LINE:
            self.on_message(line)
            self._last_line_at = time.monotonic()
            self._unprinted_line = None
        elif self._steps:
            self._unprinted_line = line


def _title(event: StepEvent) -> str:
    if event.state.today:
        return event.state.today.day
    if event.state.position.refit:
        return "refit"
    epochs = event.state.job.epochs
    return f"epoch {event.epoch + 1}/{epochs}" if epochs else f"epoch {event.epoch + 1}"


def _bar_ends(event: StepEvent, steps_per_epoch: int) -> tuple[int, int]:
    """Return the steps at which the bar is empty and full."""
    job = event.state.job
    refit = event.state.position.refit
    if refit:
        first = refit.first_step
        last = refit.last_step
    elif job.epochs:
        first = event.segment_start_step
        last = first + job.epochs * steps_per_epoch
    else:  # Early stopping can't be foreseen, so the bar spans one epoch.
        first = event.segment_start_step + event.epoch * steps_per_epoch
        last = first + steps_per_epoch
    return first, min(last, job.max_steps or last)


def _new_bar() -> "Bar":
    # Imported only for a terminal, as rich is slow to load.
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn
    from rich.progress import Progress as Bar
    from rich.table import Column

    return Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TextColumn("{task.fields[figures]}", markup=False, table_column=Column(no_wrap=True)),
        console=Console(stderr=True),
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
