"""A run of many days, whose state stays small and whose older days are still known."""

import json
import shutil
from datetime import date, timedelta

import pytest
from support import click_table, command, summary, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory

DAYS = [str(date(2026, 1, 1) + timedelta(days=number)) for number in range(72)]


def run_days(folder, first, last, **options):
    days = f"{DAYS[first]}..{DAYS[last]}"
    return train(f"{folder}/{{day}}.csv", days=days, out=folder / "run", publish_anyway=True, **options)


def manifest_bytes(folder):
    latest = CheckpointDirectory(folder / "run").head().latest
    return (folder / "run/checkpoints" / latest / "manifest.json").stat().st_size


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of the logs and a run of 70 days, and the size of its manifest at 38."""
    folder = tmp_path_factory.mktemp("days")
    for number, day in enumerate(DAYS):
        write_csv(click_table(30, seed=number).select(["click", "user"]), folder / f"{day}.csv")
    run_days(folder, 0, 37, valid=folder / f"{DAYS[-1]}.csv", skip_days=DAYS[8])
    early_bytes = manifest_bytes(folder)
    run_days(folder, 38, 67)
    run_days(folder, 68, 68, no_report=False)
    run_days(folder, 69, 69, no_report=False)
    return folder, early_bytes


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def test_the_manifest_stops_growing(trained):
    folder, early_bytes = trained
    assert len(CheckpointDirectory(folder / "run").manifest("latest").run["days"]) == 38
    assert manifest_bytes(folder) < 1.25 * early_bytes


def test_inspect_and_the_metrics_still_have_every_day(folder):
    run_days(folder, 70, 70, no_report=False)  # This fills a page.
    assert [day["day"] for day in summary(folder / "run")["days"]] == DAYS[:71]
    metrics = folder / "run/metrics.jsonl"
    carried_over = metrics.read_text()
    events = [json.loads(line) for line in carried_over.splitlines()]
    assert [event["day"] for event in events if event["kind"] == "day"] == DAYS[:71]
    assert sum(event["kind"] == "validation" for event in events) == 70
    assert [event["step"] for event in events] == sorted(event["step"] for event in events)
    assert DAYS[0] in (folder / "run/report.html").read_text()

    metrics.unlink()
    run_days(folder, 71, 71, no_report=False)
    assert metrics.read_text().startswith(carried_over)


def test_a_new_day_reads_none_of_the_older_ones(folder, caplog):
    shutil.rmtree(folder / "run/history")
    run_days(folder, 70, 70)
    assert "history" not in caplog.text
    run_days(folder, 0, 70)
    assert "is missing or damaged" in caplog.text


@pytest.mark.parametrize("tool", [("reshard", "--shards=2"), ("evict", "--min-show=0.001"), ("merge", "run")])
def test_a_tools_copy_still_knows_the_older_days(folder, tool, monkeypatch, caplog):
    monkeypatch.chdir(folder)
    name, argument = tool
    command("table", name, "run", argument, "--out=new")
    shutil.rmtree("run")
    shutil.move("new", "run")
    assert [day["day"] for day in summary(folder / "run")["days"]] == DAYS[:70]
    with pytest.raises(sl.InputError, match=f"{DAYS[3]} has been trained on, so --skip-days can't"):
        run_days(folder, 70, 70, skip_days=DAYS[3])
    assert "is missing or damaged" not in caplog.text


def test_an_old_day_is_checked_when_it_is_named(folder):
    before = run_days(folder, 0, 69).fingerprint
    write_csv(click_table(30, seed=99).select(["click", "user"]), folder / f"{DAYS[16]}.csv")
    assert run_days(folder, 17, 69).fingerprint == before
    with pytest.raises(sl.InputError, match=f"{DAYS[16]} has been trained on.*no checkpoint is kept"):
        run_days(folder, 16, 70)
    with pytest.raises(sl.InputError, match=f"{DAYS[3]} has been trained on, so --skip-days can't"):
        run_days(folder, 70, 70, skip_days=DAYS[3])
    with pytest.raises(sl.InputError, match=f"This run began with {DAYS[0]}"):
        train(f"{folder}/{{day}}.csv", days="2025-12-31", out=folder / "run")


def test_a_backfill_that_is_given_up_leaves_the_older_days_as_they_were(folder):
    before = summary(folder / "run")["days"]
    write_csv(click_table(30, seed=99).select(["click", "user"]), folder / f"{DAYS[2]}.csv")
    run_days(folder, 0, 69, backfill=DAYS[2], max_steps=before[40]["last_step"])  # It has filled a page by then.
    command("rollback", f"{folder}/run@best")
    assert summary(folder / "run")["days"] == before
    with pytest.raises(sl.InputError, match=f"{DAYS[2]} has been trained on"):
        run_days(folder, 2, 70)
