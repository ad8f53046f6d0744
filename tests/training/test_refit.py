"""A refit is the run that one would have started by hand, with no holdout and the length that validation found."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import click_table, command, train, write_csv
from support.thread_engine import on_threads

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.state import RunState

JOB = {"batch_size": 100, "slice_size": 40, "lr": 0.3, "threads": 1}
HOLDOUT = {"holdout": 0.2}
"""Of 1,000 rows, so that an epoch has 8 steps in the first fit and 10 in the refit."""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(click_table(1000), "train.csv")


def position(run):
    return RunState.of(CheckpointDirectory(run).manifest("latest"), Path(run)).position


def published(run):
    return CheckpointDirectory(run).manifest("best")


class Crash(BaseException):
    """Nothing catches it, so nothing is saved."""


class CrashAt(sl.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, event):
        if event.step == self.step:
            raise Crash


@pytest.mark.parametrize(
    "options", [{}, {"model": "deepfm", "hidden": "8"}, {"admit_after": 3, "counts": "item"}, {"no_shuffle": True}]
)
def test_it_trains_afresh_on_every_row_for_as_many_epochs_as_were_best(options):
    first = train("train.csv", out="first", **JOB, **HOLDOUT, **options)
    refitted = train("train.csv", out="run", refit=True, **JOB, **HOLDOUT, **options)

    steps = math.ceil(first.step * 10 / 8)
    by_hand = train("train.csv", epochs=100, max_steps=steps, **JOB, **options)
    assert refitted.fingerprint == by_hand.fingerprint
    assert refitted.step == CheckpointDirectory("first").manifest("latest").step + steps
    assert sl.load(f"run@{first.step}").fingerprint == first.fingerprint


def test_a_schedule_begins_again_and_takes_as_many_epochs():
    first = train("train.csv", epochs=3, schedule="linear,warmup=8", **JOB, **HOLDOUT)
    refitted = train("train.csv", epochs=3, schedule="linear,warmup=8", refit=True, **JOB, **HOLDOUT)
    by_hand = train("train.csv", epochs=3, schedule="linear,warmup=10", max_steps=math.ceil(first.step * 10 / 8), **JOB)
    assert refitted.fingerprint == by_hand.fingerprint


def test_an_update_goes_on_with_the_refits_schedule():
    first = train("train.csv", epochs=2, schedule="linear,steps=24", **JOB, **HOLDOUT)
    refitted = train("train.csv", epochs=2, schedule="linear,steps=24", refit=True, **JOB, **HOLDOUT)
    by_hand = train("train.csv", epochs=2, schedule="linear,steps=30", max_steps=math.ceil(first.step * 10 / 8), **JOB)
    one_row = click_table(1, seed=1)  # No shuffle can tell the two models' steps apart.
    assert refitted.update(one_row).fingerprint == by_hand.update(one_row).fingerprint


def test_it_begins_again_with_what_init_from_gave():
    train(click_table(500, seed=1), out="old", epochs=1, **JOB)
    first = train("train.csv", out="first", init_from="old", keep=1, **JOB, **HOLDOUT)
    refitted = train("train.csv", out="run", init_from="old", keep=1, refit=True, **JOB, **HOLDOUT)
    by_hand = train("train.csv", init_from="old", epochs=100, max_steps=math.ceil(first.step * 10 / 8), **JOB)
    assert refitted.fingerprint == by_hand.fingerprint
    assert not CheckpointDirectory("run").head().undone

    with pytest.raises(sl.InputError, match="no longer keeps the weights that it took from old"):
        train("train.csv", out="first", refit=True)


def test_a_crash_anywhere_leaves_a_whole_model_published_and_resumes_to_the_same_bits():
    options = {"refit": True, "epochs": 2, "schedule": "cosine", "dtype": "float16", "negative_rate": 0.8, **HOLDOUT}
    whole = train("train.csv", out="whole", **options, **JOB)
    refit = position("whole").refit
    first_fit = sl.load(f"whole@{position('whole').best.step}")

    for step in (refit.first_step, refit.first_step + 1, refit.first_step + 4, refit.last_step):
        with pytest.raises(Crash):
            train("train.csv", out="run", checkpoint_steps=3, keep=1, callbacks=[CrashAt(step)], **options, **JOB)
        if step > refit.first_step:
            assert published("run").fingerprint == first_fit.fingerprint
    resumed = train(None, out="run")
    assert (resumed.fingerprint, resumed.history) == (whole.fingerprint, whole.history)
    assert train(None, out="run").fingerprint == whole.fingerprint


def test_workers_and_shards_give_the_same_bits(monkeypatch):
    train(click_table(500, seed=1), out="old", epochs=1, **JOB)
    on_threads(monkeypatch)
    for options in ({"admit_after": 2}, {"init_from": "old"}):
        options |= {"refit": True, "epochs": 2, "schedule": "cosine", **HOLDOUT, **JOB}
        whole = train("train.csv", **options)
        shutil.rmtree("run", ignore_errors=True)
        train("train.csv", out="run", workers=2, shards=2, max_steps=18, **options)
        assert train(None, out="run", workers=1, shards=3).fingerprint == whole.fingerprint


def test_async_workers_refit_on_every_row_equally_often(monkeypatch):
    on_threads(monkeypatch)
    options = {"epochs": 1, "no_shuffle": True, "mode": "async", "workers": 2, **HOLDOUT, **JOB}
    users = train("train.csv", refit=True, **options).store["user"]
    assert users.counts(users.ids())[0].sum() == 1000


def test_it_can_be_added_later_and_says_when_it_is_not_done(caplog):
    whole = train("train.csv", out="whole", refit=True, **JOB, **HOLDOUT)
    first = train("train.csv", out="run", **JOB, **HOLDOUT)
    first_step = position("whole").refit.first_step

    caplog.set_level("INFO", "sparseloom")
    for max_steps, note in ((first_step, "before its refit"), (first_step + 1, "first fit's model stays published")):
        assert train(None, out="run", refit=True, max_steps=max_steps).fingerprint == first.fingerprint
        assert note in caplog.text
    assert train(None, out="run").fingerprint == whole.fingerprint

    train("train.csv", epochs=1, refit=True, **JOB)
    assert "--refit has nothing to add" in caplog.text


def test_the_scores_are_said_to_be_the_first_fits():
    logged = []
    model = train("train.csv", refit=True, callbacks=[logged.append], **JOB, **HOLDOUT)
    assert logged == model.history

    assert "Best validation of the first fit" in command("train", "train.csv", "--model=fm", "--refit", "--out=run")
    assert "of the first fit" in Path("run/report.html").read_text()
    events = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    [refit] = [event for event in events if event["kind"] == "refit"]
    assert max(event["step"] for event in events if event["kind"] == "validation") == refit["step"]
    assert published("run").step == refit["last_step"]


def test_what_cannot_be_refitted_is_refused():
    with pytest.raises(sl.InputError, match="--refit adds the rows that --holdout keeps back"):
        train("train.csv", valid="train.csv", refit=True, out="run")
    with pytest.raises(sl.InputError, match="With --days no row is held out"):
        train("{day}.csv", days="2024-01-01..2024-01-02", refit=True, out="run")
    assert not Path("run").exists()

    train("train.csv", out="run", epochs=1, refit=True, **JOB, **HOLDOUT)
    for change in ({"epochs": 2}, {"refit": False}, {"unset": "refit"}):
        with pytest.raises(sl.InputError, match="a run that has begun its --refit"):
            train(None, out="run", **change)


def test_it_knows_the_newest_rows_that_time_held_out():
    data = click_table(1000).append_column("at", pa.array(np.arange(1000)[::-1]))
    data = data.append_column("campaign", pa.array(["new"] * 200 + ["old"] * 800))
    first = train(data, time="at", **JOB, **HOLDOUT)
    refitted = train(data, time="at", refit=True, **JOB, **HOLDOUT)
    assert (len(first.store["campaign"]), len(refitted.store["campaign"])) == (1, 2)

    by_hand = train(data, time="at", epochs=100, max_steps=math.ceil(first.step * 10 / 8), **JOB)
    assert refitted.fingerprint == by_hand.fingerprint
