"""A resume is the stored job, with the flags that were given laid over it."""

import gc
import os
import re
import signal
import tempfile
import tomllib
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import click_table, command, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.inference.model import Model
from sparseloom.models.lr import Linear
from sparseloom.report.progress import Progress


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(click_table(600), "train.csv")
    write_csv(click_table(300, seed=1), "valid.csv")
    Path("items.csv").write_text("item,genre\n" + "".join(f"item-{n},g{n % 3}\n" for n in range(40)))


def settings(out="run"):
    return tomllib.loads(Path(out, "settings.toml").read_text())


def test_a_flag_that_is_left_out_keeps_its_stored_value(tmp_path, monkeypatch):
    flags = ["--model=fm", "--dim=4", "--ignore=site", "--join=items.csv:item", "--optimizer=adam", "--lr=0.02"]
    flags += ["--batch-size=100", "--epochs=2", "--valid=valid.csv", "--keep=9", "--checkpoint-steps=1", "--no-report"]
    command("train", "train.csv", *flags, "--out=whole")
    command("train", "train.csv", *flags, "--out=run", "--max-steps=5")

    monkeypatch.chdir(tmp_path / "whole")
    command("train", "--out", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert (
        CheckpointDirectory("run").manifest("latest").fingerprint
        == CheckpointDirectory("whole").manifest("latest").fingerprint
    )
    assert len(CheckpointDirectory("run").head().checkpoints) >= 9
    assert settings() == settings("whole")


def test_a_flag_may_say_in_other_words_what_is_stored():
    whole = train("train.csv", out="whole", epochs=1, ignore="site", optimizer="adagrad,lr=0.05")
    train("train.csv", out="run", epochs=1, ignore="site", optimizer="adagrad,lr=0.05", max_steps=2)
    words = {"features": "user,item,price", "lr": 0.05, "numeric": "price", "task": "binary", "label": "click"}
    assert train("train.csv", out="run", **words).fingerprint == whole.fingerprint


def test_unset_puts_a_flag_back_to_its_default():
    train("train.csv", out="run", epochs=1, ignore="site", keep=9, checkpoint_steps=1, max_steps=5)
    for unset, message in [("kep", 'Did you mean "keep"'), ("ignore", "--ignore was site and is now unset")]:
        with pytest.raises(sl.InputError, match=message):
            train("train.csv", out="run", unset=unset)
    with pytest.raises(sl.InputError, match="--keep is both given and named in --unset"):
        train("train.csv", out="run", unset="keep", keep=3)

    command("train", "--config=run/settings.toml", "--out=run", "--unset=keep", "--unset=max-steps,features")
    assert len(CheckpointDirectory("run").head().checkpoints) == 2
    assert not settings().keys() & {"keep", "max-steps", "unset"}


def test_what_cannot_be_stored_is_asked_for_again():
    train("train.csv", out="run", valid=click_table(300, seed=1), max_steps=1)
    with pytest.raises(sl.InputError, match=r"validated on a table in memory, or a pipe. Give --valid again"):
        train("train.csv", out="run")
    train("train.csv", out="own", model=Linear, dim=1, epochs=1, max_steps=1)
    with pytest.raises(sl.InputError, match="Give that function again"):
        sl.train("train.csv", out="own")


def test_overruling_the_gate_is_for_one_command():
    train("train.csv", out="run", epochs=1, max_steps=1, publish_anyway=True)
    assert "publish-anyway" not in settings()
    train("train.csv", out="run")
    assert CheckpointDirectory("run").manifest("latest").run["job"]["publish_anyway"] is False


class Slope(Linear):
    def loss(self, outputs, labels):
        return outputs


@pytest.mark.parametrize(
    ("name", "factor"),
    [("linear", lambda done: 1 - done), ("cosine", lambda done: (1 + np.cos(np.pi * done)) / 2)],
)
def test_epochs_that_are_added_train_on_a_longer_schedule(name, factor):
    rows = {"label": [0, 1] * 4, "a": [7] * 8}
    options = {"model": Slope, "dim": 1, "batch_size": 2, "optimizer": "sgd,lr=1", "schedule": name, "out": "run"}
    first = train(rows, epochs=1, **options).store["a"].pull(7).item()
    train(rows, epochs=2, max_steps=5, **options)
    second = train(rows, epochs=2, **options).store["a"].pull(7).item()
    assert first - second == pytest.approx(factor(np.arange(4, 8) / 8).sum())


def test_further_epochs_take_a_new_rate_and_are_refused_a_rate_of_zero():
    train("train.csv", out="run", epochs=1, schedule="linear,steps=3")
    with pytest.raises(sl.InputError, match=r"--schedule has been at 0 since step 3.*--unset schedule"):
        train("train.csv", out="run", epochs=2)
    assert train("train.csv", out="run", epochs=2, unset="schedule", lr=0.01).store["user"].optimizer.lr == 0.01


def test_an_interrupted_call_without_a_folder_says_where_to_resume(tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    whole = train("train.csv", epochs=2)
    assert not list(temporary.iterdir())

    def interrupt(self, event):
        if event.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Progress, "on_step", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        train("train.csv", epochs=2)
    out = re.search("out='(.*)'", str(raised.value))[1]
    assert 3 <= CheckpointDirectory(out).manifest("latest").step < whole.step
    assert train("train.csv", epochs=2, out=out).fingerprint == whole.fingerprint


def test_the_trained_tables_are_freed_before_the_model_is_loaded(monkeypatch):
    backends, alive = [], []
    make_store, load = sl.Store.__init__, Model.__init__

    def make_and_watch(self, *arguments):
        make_store(self, *arguments)
        backends.append(weakref.ref(self._backend))

    def count_and_load(self, *arguments, **keywords):
        alive.append(sum(backend() is not None for backend in backends))
        load(self, *arguments, **keywords)

    monkeypatch.setattr(sl.Store, "__init__", make_and_watch)
    monkeypatch.setattr(Model, "__init__", count_and_load)
    gc.disable()
    try:
        train("train.csv", epochs=1)
    finally:
        gc.enable()
    assert alive == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "lr", "dim": 8}, "lr always has dim 1, so it can't use --dim"),
        ({"model": "lr", "columns": {"user": {"dim": 8}}}, r"can't use \[columns.user\] dim"),
        ({"model": "lr", "init_std": 0.1}, "can't use --init-std"),
        ({"model": "fm", "hidden": "8"}, "fm has no layers, so it can't use --hidden"),
        ({"model": Linear, "dim": 1, "hidden": "8"}, "takes no second argument, so it can't use --hidden"),
        ({"model": "deepfm", "wide_optimizer": "ftrl"}, "no wide part"),
        ({"epochs": 5, "valid": "valid.csv", "patience": 2}, "--patience is for stopping early"),
        ({"staleness": 2}, "--staleness goes with --mode async"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(options, message):
    with pytest.raises(sl.InputError, match=message):
        train("train.csv", out="run", **options)
    assert CheckpointDirectory("run").head().latest is None


@pytest.mark.parametrize("text", ["adam,betas=0.8,0.99,lr=0.01", "adam, lr=0.01, betas=(0.8, 0.99)"])
def test_a_setting_of_an_optimizer_may_have_several_numbers(text):
    command("train", "train.csv", "--model=fm", "--max-steps=1", "--optimizer", text, "--out=run", "--no-report")
    assert sl.load("run").store["user"].optimizer == sl.optim.Adam(lr=0.01, betas=(0.8, 0.99))
    with pytest.raises(sl.InputError, match="KEY=VALUE"):
        train("train.csv", optimizer="adagrad,rowwise")
