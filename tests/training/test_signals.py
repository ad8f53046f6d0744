"""A signal that comes during a step."""

import signal

import pytest
from support import click_table, summary, train, write_csv

from sparseloom.report.progress import Progress

STEPS_A_DAY = 3


def test_sigterm_on_a_days_last_step_finishes_that_day_and_begins_no_other(tmp_path, monkeypatch):
    for number in (1, 2):
        write_csv(click_table(100 * STEPS_A_DAY, seed=number), tmp_path / f"2026-01-0{number}.csv")
    job = {"data": tmp_path / "{day}.csv", "days": "2026-01-01..2026-01-02", "batch_size": 100, "decay": 0.5}
    unbroken = train(**job).fingerprint

    def stepped(progress, event):
        if event.step == STEPS_A_DAY:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Progress, "on_step", stepped)
    with pytest.raises(SystemExit, match="143"):
        train(**job, out=tmp_path / "run")
    saved = summary(tmp_path / "run")
    assert (saved["step"], saved["day"]) == (STEPS_A_DAY, "2026-01-01")
    assert train(**job, out=tmp_path / "run").fingerprint == unbroken
