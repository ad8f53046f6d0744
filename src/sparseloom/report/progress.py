"""What a run tells the person waiting for it, on standard error: a bar on a terminal, plain lines otherwise."""

import sys
import time
from contextlib import suppress
from datetime import timedelta

from sparseloom import notices

_SECONDS_A_LINE = 10.0


class Progress:
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._bar = quiet, None
        if not quiet and sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console  # Only for a terminal, as it is slow to load.
            from rich.progress import BarColumn, TaskProgressColumn, TextColumn
            from rich.progress import Progress as RichProgress
            from rich.table import Column

            self._bar = RichProgress(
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
            self._task = self._bar.add_task("", total=None, figures="")
        self._last_line = time.monotonic()
        self._started = self._loss = self._steps = self._rows = 0.0
        self._unprinted: str | None = None

    def note(self, text: str) -> None:
        """Show a line of progress. Anything that the user must hear, even under --quiet, is a notice instead."""
        if self._quiet or sys.stderr is None:
            return
        text = notices.printable_lines(text)
        with suppress(OSError):  # A log on a full disk, or a reader that has left, is no reason to lose a run.
            if self._bar:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            else:
                print(text, file=sys.stderr, flush=True)

    def reading(self, rows: int) -> None:
        self._show("reading", f"{rows:,} rows", 0, None, urgent=False)

    def stepped(self, title: str, step: int, span: tuple[int, int] | None, rows: int, loss: float) -> None:
        """`span` is the steps at which the bar is empty and full, if they are known."""
        now = time.monotonic()
        self._steps += 1
        self._loss += (loss - self._loss) / min(self._steps, 50)
        if self._steps == 1:  # The clock starts here, since the first step also loads the kernels.
            self._started = now
            return
        self._rows += rows
        elapsed = max(now - self._started, 1e-9)
        figures = f"step {step:,}  loss {self._loss:.4f}  {self._rows / elapsed:,.0f} rows/s"
        if span:
            left = max(span[1] - step, 0) * elapsed / (self._steps - 1)
            figures += f"  {timedelta(seconds=round(left))} left"
        self._show(title, figures, step - span[0] if span else 0, span and span[1] - span[0], self._steps == 10)

    def _show(self, title: str, figures: str, done: int, total: int | None, urgent: bool) -> None:
        if self._bar:
            self._bar.update(self._task, description=title, figures=figures, completed=done, total=total)
            self._bar.start()
            return
        self._unprinted = f"{title}  {figures}" if self._steps else None
        if urgent or time.monotonic() - self._last_line >= _SECONDS_A_LINE:
            self.note(f"{title}  {figures}")
            self._last_line, self._unprinted = time.monotonic(), None

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        elif self._unprinted:
            self.note(self._unprinted)
            self._unprinted = None
