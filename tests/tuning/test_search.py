"""`sparseloom tune` and `sl.tune`, on generated clicks in which a shop's effect differs from day to day."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import COMMAND, assert_same_bits, command, flags, write_csv
from support.own_models import Regularised
from support.services import running, wait_until

import sparseloom as sl
from sparseloom.checkpoint import replacing
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.trials import SearchLog
from sparseloom.tuning import search, space

SHOP = "<b>shop & co"
QUICK = {"batch_size": 512, "slice_size": 128, "patience": 3, "holdout": 0.25, "dim": 8, "threads": 1}
TRIALS = 14
"""Enough to go beyond the opening."""


def shop_log(rows, seed=0):
    rng = np.random.default_rng(seed)
    effects = np.random.default_rng(0)
    shop, day, user = rng.integers(12, size=rows), rng.integers(10, size=rows), rng.integers(30, size=rows)
    logits = 1.5 * effects.normal(size=(12, 10))[shop, day] + 0.5 * effects.normal(size=30)[user]
    return pa.table(
        {
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int64),
            SHOP: [f"s{each}" for each in shop],
            "user": [f"u{each}" for each in user],
            "day": [f"d{each}" for each in day],
        }
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_csv(shop_log(4000), tmp_path_factory.mktemp("tuning") / "log.csv")


@pytest.fixture(scope="module")
def tuned(data):
    """The folder of an unbroken search."""
    sl.tune(data, TRIALS, out=data.parent / "unbroken", quiet=True, **QUICK)
    return data.parent / "unbroken"


def tune(data, out, trials, **options):
    return sl.tune(data, trials, out=out, **{"quiet": True, "no_report": True, **QUICK, **options})


def trials_of(folder):
    """Without their times."""
    trials = json.loads((folder / "trials.json").read_text())["trials"]
    return [{key: value for key, value in trial.items() if key != "seconds"} for trial in trials]


def fingerprints(folder):
    directory = CheckpointDirectory(folder)
    return [directory.manifest(which).fingerprint for which in ("best", "latest")]


def assert_same_search(folder, other):
    assert trials_of(folder) == trials_of(other)
    assert fingerprints(folder) == fingerprints(other)
    assert not (folder / ".trials").exists()


def assert_config_repeats(folder, **options):
    again = folder.parent / f"{folder.name}-again"
    sl.train(config=folder / "settings.toml", out=again, quiet=True, no_report=True, **options)
    assert fingerprints(again) == fingerprints(folder)


def test_the_first_trial_is_train_and_the_best_is_better_on_new_rows(data, tuned, tmp_path):
    plain = sl.train(data, out=tmp_path / "plain", quiet=True, no_report=True, **QUICK)
    log = SearchLog.of(tuned)
    assert list(log.trials[0].costs) == [event["loss"] for event in plain.history if event["kind"] == "validation"]
    assert [cross.columns for cross in log.crosses] == [(SHOP, "day")]
    assert log.best.cost == min(trial.cost for trial in log.trials) < log.trials[0].cost

    new_rows = shop_log(20_000, seed=1)
    assert sl.load(tuned).evaluate(new_rows)["logloss"] < plain.evaluate(new_rows)["logloss"]


def test_trials_differ_in_every_open_setting_and_poor_ones_are_pruned(tuned):
    trials = trials_of(tuned)
    assert len({json.dumps(trial["settings"]) for trial in trials}) == TRIALS
    for name in ("model", "lr", "l2", "cross"):
        assert len({str(trial["settings"].get(name)) for trial in trials}) > 1
    assert not any("dim" in trial["settings"] for trial in trials)
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}


def test_the_folder_is_an_ordinary_run_that_its_config_repeats(data, tuned, tmp_path):
    assert_config_repeats(tuned, threads=2)
    copy = shutil.copytree(tuned, tmp_path / "copy")
    assert "Best validation" in command("train", "--out", copy)
    command("train", "--config", copy / "settings.toml", "--out", copy)
    assert fingerprints(copy) == fingerprints(tuned)
    assert json.loads(command("eval", copy, data, "--json"))["auc"] > 0.75

    command("train", "--out", copy, "--refit")
    assert "<h2>Trials</h2>" in (copy / "report.html").read_text()


def test_the_report_has_every_trial_and_a_columns_name_stays_text(tuned):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.row_classes, self.texts = [], []

        def handle_starttag(self, tag, attributes):
            if tag == "tr" and attributes:
                self.row_classes.append(dict(attributes)["class"])

        def handle_data(self, text):
            self.texts.append(text)

    page = Page()
    page.feed((tuned / "report.html").read_text())
    log = SearchLog.of(tuned)
    assert page.row_classes == ["best" if trial == log.best else trial.state for trial in log.trials]
    assert f"{SHOP}*day" in page.texts
    assert "<b>shop" not in (tuned / "report.html").read_text()


def test_more_trials_later_are_those_of_one_search_and_the_printed_flags_train_the_best(data, tuned, tmp_path):
    out = tmp_path / "run"
    command("tune", data, "--out", out, "--trials", 3, "--no-report", *flags(QUICK))
    assert trials_of(out) == trials_of(tuned)[:3]
    printed = command("tune", "--out", out, "--trials", TRIALS, "--threads", 2)
    assert_same_search(out, tuned)
    assert not (out / "report.html").exists()
    assert command("tune", "--out", out, "--trials", 2) == printed

    best_flags = shlex.split(printed.splitlines()[0].partition(": ")[2])
    command("train", data, "--out", tmp_path / "again", "--no-report", *flags(QUICK), *best_flags)
    assert fingerprints(tmp_path / "again") == fingerprints(tuned)


def test_a_search_that_is_killed_and_then_interrupted_ends_as_an_unbroken_one(data, tuned, tmp_path):
    out = tmp_path / "run"
    line = [*COMMAND, "tune", data, "--out", out, "--trials", TRIALS, "--no-report", *flags(QUICK)]

    def is_within_a_trial(number):
        later = [folder for folder in out.glob(".trials/*") if int(folder.name) >= number]
        return any(list(folder.glob("checkpoints/*/manifest.json")) for folder in later)

    with running(*line, stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: is_within_a_trial(2), 600)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert sl.load(out).step, "The best trial so far can be used."

    with running(*line, stderr=subprocess.PIPE) as process:
        wait_until(lambda: is_within_a_trial(6), 600)
        process.send_signal(signal.SIGINT)
        progress = process.communicate()[1]
        assert process.returncode == 130
    assert f"trial 5/{TRIALS}" in progress
    assert "best" in progress
    assert "Traceback" not in progress

    sl.tune(out=out, quiet=True, threads=1)
    assert_same_search(out, tuned)


@pytest.mark.parametrize(
    ("owner", "name"), [(replacing, "_append"), (search._Search, "_record")], ids=["publishing", "recording"]
)
def test_an_interrupt_between_any_two_writes_loses_nothing(data, tuned, tmp_path, monkeypatch, owner, name):
    function = getattr(owner, name)
    calls = []

    def sometimes_fails(*arguments):
        calls.append(name)
        if len(calls) % 3 == 2:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(owner, name, sometimes_fails)
    for _ in range(20):
        try:
            tune(data, tmp_path, 3)
            break
        except KeyboardInterrupt:
            pass
    monkeypatch.undo()
    assert len(calls) > 2
    assert trials_of(tmp_path) == trials_of(tuned)[:3]
    assert_config_repeats(tmp_path)


def test_workers_and_shards_on_a_table_in_memory_give_the_same_trials(tuned, tmp_path):
    model = tune(shop_log(4000), tmp_path / "workers", 4, workers=2, shards=2)
    assert trials_of(tmp_path / "workers") == trials_of(tuned)[:4]
    assert_config_repeats(tmp_path / "workers", data=shop_log(4000), workers=None, unset="workers,shards")
    assert model.trials[-1]["number"] == 4


@pytest.mark.parametrize("layout", [{}, {"workers": 1}], ids=["here", "on a worker"])
def test_a_trial_that_diverges_fails_alone(data, tmp_path, layout):
    fixed = {"model": "fm", "optimizer": "sgd", "max_crosses": 0, **layout}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(space._AXES, "lr_factor", space._Axis(0.1, 1e6, step=1e6))
        model = tune(data, tmp_path, 3, **fixed)
    first, diverged, third = model.trials
    assert (first["state"], diverged["state"]) == ("complete", "failed")
    assert "diverged" in diverged["failure"]
    assert third["costs"]


def test_a_search_in_which_every_trial_diverges_says_why(data, tmp_path):
    with pytest.raises(sl.RejectedModelError, match=r"No trial gave a model.*diverged"):
        tune(data, tmp_path, 2, model="fm", optimizer="sgd", lr=1e6)
    assert [trial["state"] for trial in trials_of(tmp_path)] == ["failed", "failed"]


def test_given_flags_are_held_fixed_and_an_exhausted_space_ends_the_search(data, caplog):
    model = tune(data, None, 9, model="fm", lr=0.1, l2=0.0, cross="user,day")
    assert [trial["settings"] for trial in model.trials] == [{"model": "fm"}]
    assert "only 1 setting(s) to try" in caplog.text
    assert set(model.store) == {SHOP, "user", "day", "user*day"}

    models = {trial["settings"]["model"] for trial in tune(data, None, 4, hidden="8").trials}
    assert "fm" not in models, "It can't use --hidden."


def test_a_number_to_predict_with_a_refit(tmp_path):
    rows = shop_log(4000)
    path = write_csv(rows.set_column(0, "rating", pa.array(3.5 * rows["click"].to_numpy())), tmp_path / "ratings.csv")
    out = tmp_path / "run"
    model = tune(path, out, 3, label="rating", task="regression", refit=True)
    assert model.settings["cross"] == [[SHOP, "day"]]
    assert model.trials[0]["scores"]["rmse"] > min(trial["scores"]["rmse"] for trial in model.trials)
    assert [event["kind"] for event in model.history].count("refit") == 1
    assert_config_repeats(out)

    before = fingerprints(out)
    sl.tune(out=out, quiet=True)
    assert fingerprints(out) == before
    with pytest.raises(sl.InputError, match="--refit was True and is now False"):
        sl.tune(out=out, refit=False)


def test_several_labels_fixed_epochs_and_another_metric(tmp_path):
    rows = shop_log(2000)
    path = write_csv(rows.append_column("buy", shop_log(2000, seed=1)["click"]), tmp_path / "two.csv")
    options = {"label": "click,buy", "epochs": 2, "hidden": "8", "best_by": "auc_click", "patience": None}
    model = tune(path, tmp_path / "run", 3, **options, holdout=None)
    assert {trial["settings"]["model"] for trial in model.trials} == {"mmoe"}
    best = SearchLog.of(tmp_path / "run").best
    assert best.scores["auc_click"] == max(trial["scores"]["auc_click"] for trial in model.trials)
    assert best.scores["examples"] == 200
    assert_config_repeats(tmp_path / "run")


def test_the_files_are_read_once(tmp_path, monkeypatch):
    paths = {"data": tmp_path / "train.parquet", "valid": tmp_path / "valid.csv"}
    pa.parquet.write_table(shop_log(3000), paths["data"])
    write_csv(shop_log(1000, seed=1), paths["valid"])
    next_trial = search._Search._next_trial

    def without_the_files(self):
        for path in paths.values():
            path.write_bytes(b"")
        return next_trial(self)

    monkeypatch.setattr(search._Search, "_next_trial", without_the_files)
    model = tune(paths["data"], tmp_path / "run", 3, valid=paths["valid"], holdout=None)
    assert [trial["scores"]["examples"] for trial in model.trials] == [1000] * 3
    assert model.settings["cross"] == [[SHOP, "day"]]


def test_a_two_tower_model_is_searched_and_keeps_its_refit(tmp_path):
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(200), 6)
    path = write_csv(
        pa.table({"user": users, "item": users % 5 * 10 + rng.integers(10, size=1200)}), tmp_path / "log.csv"
    )
    model = sl.tune(path, 2, out=tmp_path / "run", user="user", item="item", dim=16, patience=1, quiet=True, threads=1)
    first, second = (trial["settings"] for trial in model.trials)
    assert first["model"] == second["model"] == "two-tower"
    assert first["lr"] < second["lr"]
    assert [event["kind"] for event in model.history].count("refit") == 1
    assert model.recommend([0], top=3).num_rows == 3
    assert_config_repeats(tmp_path / "run")


def test_histories_times_and_a_joined_file_reach_the_folders_run(tmp_path):
    rows = shop_log(2000)
    rows = rows.append_column("when", pa.array(np.arange(2000) * 600 + 1_700_000_000))
    path = write_csv(rows, tmp_path / "log.csv")
    users = pa.table({"user": [f"u{each}" for each in range(30)], "city": ["a", "b", "c"] * 10})
    join = f"{write_csv(users, tmp_path / 'users.csv')}:user"
    model = tune(path, tmp_path / "run", 2, model="fm", time="when", history="day:user", join=join)
    assert model.settings["cross"] == [[SHOP, "day"]]
    assert_config_repeats(tmp_path / "run")
    assert_same_bits(model.predict(rows), sl.load(tmp_path / "run-again").predict(rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--days", "2026-01-01..2026-01-02"], "tune can't go with --days"),
        (["--init-from", "elsewhere"], "tune can't go with --init-from"),
        (["--holdout", "0"], "--holdout 0 has none"),
        (["--trials", "0"], "--trials"),
        (["--cross", "user,day", "--max-crosses", "2"], "Leave out --max-crosses"),
        (["--label", "clik"], 'Did you mean "click"'),
    ],
)
def test_what_cannot_be_searched_is_refused_before_any_folder_is_made(data, tmp_path, arguments, message):
    assert message in command("tune", data, "--out", tmp_path / "run", *arguments, code=2)
    assert not (tmp_path / "run").exists()


def test_no_search_or_run_is_replaced_by_another(data, tuned, tmp_path):
    out = shutil.copytree(tuned, tmp_path / "copy")
    assert "--seed was unset and is now 1" in command("tune", "--out", out, "--seed", 1, code=2)
    other = write_csv(shop_log(4000, seed=1), tmp_path / "other.csv")
    assert "a search on other training data" in command("tune", other, "--out", out, code=2)
    assert_same_search(out, tuned)

    plain = sl.train(data, out=tmp_path / "plain", model="lr", epochs=1, quiet=True, no_report=True)
    assert "holds a run that is no search" in command("tune", data, "--out", tmp_path / "plain", code=2)
    plain.save(out, overwrite=True)
    assert not (out / "trials.json").exists()

    tune(data, tmp_path / "longer", 1, model="lr", dim=None, epochs=1, patience=None)
    command("train", "--out", tmp_path / "longer", "--epochs", 2)
    assert "has changed since it was tuned" in command("tune", "--out", tmp_path / "longer", "--trials", 2, code=2)


def test_too_few_rows_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(sl.InputError, match="too few rows to hold some out"):
        sl.tune(shop_log(40), quiet=True)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match=r"pip install 'sparseloom\[tune\]'"):
        sl.tune(shop_log(40))


def test_a_model_of_ones_own_has_its_rates_searched_and_each_trial_its_events(data, tmp_path):
    options = {"model": Regularised, "epochs": 1, "patience": None, "tensorboard": tmp_path / "events"}
    model = tune(data, tmp_path / "run", 2, **options)
    assert set(model.settings) == {"model", "lr", "dense_lr", "l2"}
    assert model.settings["model"] is Regularised
    assert sorted(path.name for path in (tmp_path / "events").iterdir()) == ["trial-1", "trial-2"]
    with pytest.raises(sl.InputError, match="Give it again, as model="):
        sl.tune(out=tmp_path / "run", trials=3)
