"""Callbacks watch a run, and may stop it."""

import pytest
from support import click_table, train, write_csv

from sparseloom import api
from sparseloom.training.callbacks import Callback


class Watcher(Callback):
    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        self.step = 0
        self.heard = []

    def on_train_begin(self, state, step):
        self.heard.append(("begin", step))

    def on_step(self, event):
        self.step = event.step
        self.heard.append(("step", event.step, event.epoch))

    def on_validation(self, validation):
        self.heard.append(("validation", validation.step))

    def on_checkpoint(self, event):
        self.heard.append(("checkpoint", event.manifest.step))

    def on_train_end(self):
        self.heard.append(("end",))

    def should_stop(self):
        return self.stop_at is not None and self.step >= self.stop_at

    def close(self):
        self.heard.append(("close",))


def train_watched(watcher, data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "Reporter", lambda: watcher)
        return train(data, **options)


def test_a_callback_hears_a_run_in_order_and_changes_no_bit(clicks):
    options = {"valid": clicks, "epochs": 1, "batch_size": len(clicks) // 2, "no_shuffle": True}
    watcher = Watcher()
    assert train_watched(watcher, clicks, **options).fingerprint == train(clicks, **options).fingerprint

    heard = [("begin", 0), ("step", 1, 0), ("step", 2, 0), ("validation", 2), ("checkpoint", 2), ("end",), ("close",)]
    assert watcher.heard == heard


@pytest.mark.parametrize("layout", [{}, {"workers": 2}])
def test_a_callback_stops_a_run_as_max_steps_would(layout, clicks_csv, tmp_path):
    options = {"epochs": 1, "batch_size": 100, "slice_size": 50}
    stopped = train_watched(Watcher(stop_at=5), clicks_csv, out=tmp_path, **options, **layout)
    assert 5 <= stopped.step <= (9 if layout else 5)  # Workers run up to four steps ahead.
    assert stopped.fingerprint == train(clicks_csv, max_steps=stopped.step, **options).fingerprint
    assert train(clicks_csv, out=tmp_path, **options).fingerprint == train(clicks_csv, **options).fingerprint


def test_a_callback_that_stops_a_day_begins_no_other(tmp_path):
    for number in (1, 2, 3):
        write_csv(click_table(300, seed=number), tmp_path / f"2026-01-0{number}.csv")
    options = {"data": tmp_path / "{day}.csv", "days": "2026-01-01..2026-01-03", "batch_size": 100}

    watcher = Watcher(stop_at=4)
    assert train_watched(watcher, out=tmp_path / "run", **options).step == 3  # Half a day is not published.
    assert watcher.step == 4
    assert train(out=tmp_path / "run", **options).fingerprint == train(**options).fingerprint
