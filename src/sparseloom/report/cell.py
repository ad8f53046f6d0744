"""What a notebook shows: a run's progress, and a model as a cell's result. Neither needs a widget or a script."""

import sys
import threading
import time
from collections import deque
from typing import Any

from markupsafe import Markup

from sparseloom.notices import printable
from sparseloom.report import charts
from sparseloom.report.page import smoothed
from sparseloom.runtime.metrics import format_main_scores
from sparseloom.training.history import Event
from sparseloom.training.state import RunState

_SECONDS_PER_UPDATE = 0.25
_RECENT_MESSAGES = 5
_MOST_FEATURES_LISTED = 40


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. One has always loaded IPython, so nothing is imported."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class ProgressCell:
    """One output that is redrawn in place: the run's first message, its latest few, and a bar. Any thread may call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._handle: Any = None
        self._drawn_at = 0.0
        self._summary: list[str] = []
        self._messages: deque[str] = deque(maxlen=_RECENT_MESSAGES)
        self._line = ""
        self._bar = Markup()

    def say(self, text: str) -> None:
        with self._lock:
            is_summary = "\n" in text
            (self._summary if is_summary else self._messages).append(text)
            self._draw(urgent=is_summary)

    def move(self, line: str, done: int, total: int | None) -> None:
        with self._lock:
            self._line = line
            extent = Markup(' value="{}" max="{}"').format(done, total) if total else ""
            self._bar = Markup("<progress{}></progress> ").format(extent)
            self._draw(urgent=False)

    def close(self) -> None:
        """Leave the text, without the bar."""
        with self._lock:
            self._bar = Markup()
            if self._handle or self._line or self._messages:
                self._draw(urgent=True)

    def _draw(self, urgent: bool) -> None:
        now = time.monotonic()
        if not urgent and now - self._drawn_at < _SECONDS_PER_UPDATE:
            return
        self._drawn_at = now
        text = "".join(f"{message}\n" for message in (*self._summary, *self._messages))
        html = _plain(Markup('<pre style="white-space: pre-wrap">{}{}{}</pre>').format(text, self._bar, self._line))
        content = {"text/html": html, "text/plain": text + self._line}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)


def model_as_html(state: RunState, step: int, history: list[Event], rows: dict[str, int]) -> str:
    """Return a model's summary, its features and its learning curve. `rows` has the size of each table."""
    job = state.job
    facts = {
        "model": f"{job.model}, dim {job.dim}",
        **_purpose(state),
        "step": f"{step:,}",
        "rows": f"{sum(rows.values()):,} in {len(rows):,} table(s)",
    }
    for validation in state.position.all_validations:
        if validation.step == step:
            facts["validation"] = format_main_scores(validation.scores)

    features = [("feature", "role", "rows")]
    for name, column in list(job.columns.items())[:_MOST_FEATURES_LISTED]:
        features.append((name, str(column.role), f"{rows.get(column.table or name, 0):,}"))
    if len(job.columns) > _MOST_FEATURES_LISTED:
        features.append((f"and {len(job.columns) - _MOST_FEATURES_LISTED:,} more", "", ""))

    details = Markup("<details><summary>{} feature(s)</summary>{}</details>").format(len(job.columns), _table(features))
    return _plain(_table(list(facts.items())) + details + _learning_curve(history))


def _purpose(state: RunState) -> dict[str, str]:
    retrieval = state.encoding.retrieval
    if retrieval is None:
        return {"label": ", ".join(f"{label.name} ({label.task})" for label in state.encoding.labels)}
    return {"user": retrieval.user, "item": f"{retrieval.item}, of {state.catalogue.size if state.catalogue else 0:,}"}


def _table(rows: list[Any]) -> Markup:
    lines = []
    for title, *values in rows:
        cells = [Markup('<th style="text-align: left">{}</th>').format(printable(title))]
        cells += [Markup('<td style="text-align: left">{}</td>').format(printable(value)) for value in values]
        lines.append(Markup("<tr>{}</tr>").format(Markup().join(cells)))
    return Markup("<table>{}</table>").format(Markup().join(lines))


def _learning_curve(history: list[Event]) -> Markup:
    """Return the chart as an image, since a notebook that is opened anew strips inline SVG."""

    def losses(kind: str) -> list[tuple[int, float]]:
        return [(event["step"], event["loss"]) for event in history if event["kind"] == kind]

    if not losses("train"):
        return Markup()
    series = {"training": smoothed(losses("train")), "validation": losses("validation"), "updates": losses("update")}
    source = charts.as_data_uri(charts.lines(series, "step", "loss"))
    return Markup('<img alt="Loss by step" width="520" style="background: white" src="{}">').format(source)


def _plain(html: Markup) -> str:
    """Return the HTML with the classes that keep MathJax from reading a user's `$` as a formula."""
    return str(Markup('<div class="tex2jax_ignore mathjax_ignore">{}</div>').format(html))
