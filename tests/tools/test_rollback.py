"""`sparseloom rollback DIR`, and a server that follows it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import STORED_RUNS, click_table, command, summary, train, write_csv
from support.served import predict, serving
from support.services import wait_until

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.daily import archive


@pytest.fixture(autouse=True)
def _three_days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2, 3):
        write_csv(click_table(400, number), f"2026-01-0{number}.csv")


def days(span, **options):
    return train("{day}.csv", days=span, out="run", **options)


def back():
    command("rollback", "run")
    return summary("run")["day"]


def test_a_running_server_follows_each_step_back():
    days("2026-01-01..2026-01-03")
    rows = click_table(5, 9).drop_columns("click")
    with serving("run", poll_secs=0.02) as client:
        for day in ("2026-01-02", "2026-01-01"):
            assert back() == day
            best = CheckpointDirectory("run").head().best
            wait_until(lambda best=best: predict(client, rows.to_pylist())["checkpoint"] == best)
            answer = predict(client, rows.to_pylist())["predictions"]
            np.testing.assert_array_equal(np.float32(answer), sl.load(f"run@{day}").predict(rows))
    assert "keeps no model that was published before" in command("rollback", "run", code=2)


def test_it_passes_over_half_days_skipped_days_and_what_was_withdrawn():
    days("2026-01-01..2026-01-02", checkpoint_steps=2)
    assert back() == "2026-01-01"
    days("2026-01-02..2026-01-04", skip_days="2026-01-02,2026-01-04")
    assert back() == "2026-01-02"
    assert sl.load("run").fingerprint == sl.load("run@2026-01-01").fingerprint


def test_it_takes_a_backfill_back():
    old = days("2026-01-01..2026-01-03").fingerprint
    write_csv(click_table(400, 7), "2026-01-02.csv")
    assert train(None, backfill="2026-01-02", out="run").fingerprint != old
    assert back() == "2026-01-03"
    assert sl.load("run").fingerprint == old


def test_the_drift_files_and_the_metrics_go_back_too(monkeypatch):
    def figures():
        return {path.name: path.read_text() for path in [*Path("run/drift").iterdir(), Path("run/metrics.jsonl")]}

    monkeypatch.setattr(archive, "RECENT_DAYS", 1)
    monkeypatch.setattr(archive, "_DAYS_PER_PAGE", 1)
    days("2026-01-01..2026-01-03", model="lr", no_report=False)
    old = figures()
    write_csv(click_table(300, 7), "2026-01-02.csv")
    sl.train(backfill="2026-01-02", out="run", quiet=True)
    assert figures()["2026-01-02.json"] != old["2026-01-02.json"]
    back()
    assert figures() == old

    back()
    assert figures()["latest.json"] == old["2026-01-02.json"]
    assert json.loads(figures()["2026-01-03.json"]) == json.loads(old["2026-01-03.json"]) | {"status": "undone"}
    assert "2026-01-03" not in figures()["metrics.jsonl"]

    shutil.rmtree("run/history")
    command("rollback", "run@2026-01-03")
    assert CheckpointDirectory("run").manifest("best").day == "2026-01-03"


def test_a_run_of_the_first_format_goes_back_a_day():
    [head] = (STORED_RUNS / "v1_daily").rglob("head.json")
    shutil.copytree(head.parent, "run")
    assert summary("run")["day"] > back()


def test_a_missing_folder_is_not_made(tmp_path):
    assert "doesn't exist" in command("rollback", "run", code=2)
    assert not (tmp_path / "run").exists()
