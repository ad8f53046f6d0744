"""`--require`: what it is held to, and that a model which fails it is never published."""

import shlex
import subprocess

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from support import COMMAND, click_table, command, summary, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.config.requirement import Requirement

VALID = click_table(1500, seed=99)
SMALL = click_table(1500, seed=1)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_labels(table, labels):
    return table.set_column(0, "click", pa.array(labels))


def shuffled(table):
    return with_labels(table, np.random.default_rng(0).permutation(table["click"].to_numpy()))


def inverted(table):
    return with_labels(table, 1 - table["click"].to_numpy())


def write_days(*tables):
    for number, table in enumerate(tables, 1):
        write_csv(table, f"2026-01-0{number}.csv")


def days(first, last, **options):
    return train("{day}.csv", days=f"2026-01-0{first}..2026-01-0{last}", out=options.pop("out", "run"), **options)


def published(run="run"):
    return CheckpointDirectory(run).head().best


def auc_of(model, table):
    return roc_auc_score(table["click"].to_numpy(), model.predict(table))


class Watcher(sl.Callback):
    steps = 0

    def on_step(self, event):
        self.steps += 1


@pytest.mark.parametrize(
    ("text", "meets", "misses"),
    [
        ("auc>=0.6", 0.6, 0.59),
        (" auc > .6 ", 0.61, 0.6),
        ("'rmse<1e1'", 9.9, 10),
        ("auc\N{GREATER-THAN OR EQUAL TO}served", 0.5, 0.49),
        ("auc >= Served - 0.25", 0.25, 0.24),
        ("logloss<=served+50%", 0.75, 0.76),
        ("mrr>=served*0.5", 0.25, 0.24),
    ],
)
def test_the_forms(text, meets, misses):
    requirement = Requirement.parse(text)
    assert requirement.is_met(meets, served_score=0.5)
    assert not requirement.is_met(misses, served_score=0.5)
    assert not requirement.is_met(float("nan"), served_score=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "auc=>0.6"}, "one of >="),
        ({"require": "auc>=0,6"}, "no comparison"),
        ({"require": "auc>=nan"}, "must be a number"),
        ({"require": "auc>=servd"}, "must be a number"),
        ({"require": "auc>=60"}, "from 0 to 1"),
        ({"require": "loglos<=0.6"}, 'Did you mean "logloss"'),
        ({"require": "rmse<=0.6"}, "no metric of this run"),
        ({"require": "gauc>=0.6"}, "needs --group"),
        ({"require": "auc>=0.6", "holdout": 0, "epochs": 1}, "this run has none"),
        ({"require": "auc>=0.6", "valid": with_labels(VALID, [0] * len(VALID))}, "leave auc undefined"),
    ],
)
def test_what_cannot_be_checked_is_refused_before_any_step(options, message):
    watcher = Watcher()
    with pytest.raises(sl.InputError, match=message):
        train(SMALL, callbacks=[watcher], **options)
    assert watcher.steps == 0


def test_a_shell_that_eats_the_comparison_is_named():
    line = f"{shlex.join(COMMAND)} train x.csv --out run --require auc>=0.6"
    result = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "unquoted >" in result.stderr


def test_the_bound_is_held_to_the_validation_score_and_changes_no_bit():
    free = train(SMALL, valid=VALID, epochs=2)
    auc = auc_of(free, VALID)
    assert train(SMALL, valid=VALID, epochs=2, require=f"auc>={auc - 1e-4}").fingerprint == free.fingerprint

    options = {"valid": VALID, "epochs": 2, "out": "run", "checkpoint_steps": 3}
    with pytest.raises(sl.RejectedModelError, match=f"auc is {auc:.5g}.*--publish-anyway"):
        train(SMALL, require=["logloss<1", f"auc>={auc + 1e-4}"], **options)
    with pytest.raises(sl.RejectedModelError):  # The run remembers.
        train(SMALL, **options)
    assert published() is None
    assert train(SMALL, publish_anyway=True, **options).fingerprint == free.fingerprint


def test_the_flag_is_repeated_or_in_a_config_and_holds_rows_out(tmp_path, caplog):
    write_csv(SMALL, "log.csv")
    arguments = ["train", "log.csv", "--model=lr", "--epochs=1", "--no-report"]
    assert "auc>=0.99" in command(*arguments, "--require=auc>=0.99", "--require=logloss<9", "--out=a", code=3)
    assert "10% of the rows, which are held out" in caplog.text
    (tmp_path / "job.toml").write_text('require = ["calibration<0.1"]')
    assert "calibration is" in command(*arguments, "--config=job.toml", "--out=b", code=3)


def test_a_continued_run_is_compared_with_what_is_served(caplog):
    options = {"valid": VALID, "out": "run", "lr": 0.02, "checkpoint_steps": 7}
    first = train(SMALL, epochs=1, require="auc>served", **options)
    assert "No model is served yet" in caplog.text
    train(SMALL, epochs=1, require="auc>served", **options)  # It needn't beat itself.
    served = published()

    for _ in range(2):
        with pytest.raises(sl.RejectedModelError, match=f"served model's {auc_of(first, VALID):.5g}"):
            train(SMALL, epochs=3, require="auc>=served+0.3", **options)
        assert published() == served
    assert train(SMALL, epochs=3, require="auc>served", **options).step > first.step
    command("rollback", "run")
    assert published() == served


def test_a_bound_that_is_added_to_a_finished_run_is_checked():
    train(SMALL, valid=VALID, epochs=1, out="run")
    with pytest.raises(sl.RejectedModelError, match="An earlier command published"):
        train(SMALL, valid=VALID, out="run", require="auc>=0.99")


def test_a_refit_goes_by_its_first_fit():
    options = {"epochs": 1, "holdout": 0.2, "refit": True}
    for _ in range(2):
        with pytest.raises(sl.RejectedModelError):
            train(SMALL, require="auc>=0.99", out="run", **options)
    assert published() is None
    assert train(SMALL, require="auc>=0.55", out="run", **options).fingerprint == train(SMALL, **options).fingerprint


def test_each_label_is_held_to_a_metric_that_names_none():
    table = SMALL.append_column("buy", shuffled(SMALL)["click"]).append_column("spend", SMALL["click"].cast("float"))
    options = {"label": "click,buy,spend", "labels": {"spend": {"task": "regression"}}, "model": "mmoe", "epochs": 2}
    with pytest.raises(sl.RejectedModelError, match=r"rows auc_buy is [^;]*; rmse_spend is"):
        train(table, require=["auc>=0.6", "rmse<0.01"], holdout=0.3, **options)
    assert train(table, require=["auc_click>=0.6", "rmse_spend<1"], holdout=0.3, **options).step


def test_a_search_publishes_only_a_trial_that_meets_it():
    options = {"valid": VALID, "model": "lr", "max_crosses": 0, "quiet": True, "epochs": 1, "no_report": True}
    with pytest.raises(sl.RejectedModelError, match=r"No trial gave a model.*auc>=0.99"):
        sl.tune(SMALL, trials=2, require="auc>=0.99", out="run", **options)
    assert published() is None
    with pytest.raises(sl.InputError, match="--require was"):
        sl.tune(SMALL, trials=2, require="auc>=0.5", out="run", **options)
    assert auc_of(sl.tune(SMALL, trials=2, require="auc>=0.6", **options), VALID) >= 0.6


def test_a_two_tower_model_is_held_to_its_lists():
    rng = np.random.default_rng(0)

    def log():
        user = rng.integers(300, size=1500)
        return pa.table({"user": user, "item": user % 10 * 20 + rng.integers(20, size=1500)})

    options = {"user": "user", "item": "item", "model": None, "dim": 8}
    with pytest.raises(sl.RejectedModelError, match=r"recall@5 is 0\.\d+, which"):
        train(log(), require="recall@5>=0.99", valid=log(), epochs=1, **options)
    write_days(log(), log())
    days(1, 1, require="mrr>0", publish_anyway=True, **options)
    with pytest.raises(sl.RejectedModelError, match=r"mrr is 0\.\d+ and the served model's 0\.\d+"):
        days(2, 2, require="mrr>=served+0.9", **options)
    assert summary("run")["day"] == "2026-01-01"


@pytest.mark.parametrize("damage", [shuffled, inverted])
@pytest.mark.parametrize(
    "options", [{"require": "auc>=0.6"}, {"require": "auc>=served-0.05"}, {"require": "auc>=0.6", "valid": VALID}]
)
def test_a_day_with_wrong_labels_is_never_published(damage, options):
    write_days(click_table(3000, 1), damage(click_table(1000, 2)), click_table(1000, 3))
    for _ in range(2):
        with pytest.raises(sl.RejectedModelError, match=r"--skip-days 2026-01-02.*--accept-days 2026-01-02"):
            days(1, 3, **options)
    with pytest.raises(sl.InputError, match="2026-01-02 hasn't been trained on"):
        days(3, 3, **options)
    assert summary("run")["day"] == "2026-01-01"
    days(3, 3, skip_days="2026-01-02", **options)
    assert summary("run")["day"] == "2026-01-03"


def test_a_regression_with_shuffled_labels_is_never_published():
    write_days(click_table(3000, 1), shuffled(click_table(3000, 2)))
    with pytest.raises(sl.RejectedModelError, match="R²"):
        days(1, 2, task="regression", require="rmse<=served+5%")


def test_a_first_day_is_judged_on_rows_that_it_has_not_learnt_by_heart():
    noise = shuffled(click_table(2000)).append_column("visit", pa.array(np.arange(2000) % 1000).cast("string"))
    write_days(noise)
    with pytest.raises(sl.RejectedModelError, match="before they were trained on"):
        days(1, 1, require="auc>=0.6", checkpoint_steps=2)
    assert published() is None
    assert auc_of(days(1, 1, accept_days="2026-01-01"), noise) > 0.6


def test_a_good_day_that_is_trained_on_badly_is_refused_also_after_a_stop():
    write_days(click_table(3000, 1), click_table(3000, 2))
    before = days(1, 1)
    options = {"require": "logloss<=0.62", "lr": 3, "checkpoint_steps": 5}
    days(2, 2, max_steps=before.step + 3, **options)
    with pytest.raises(sl.RejectedModelError, match=r"how far training moved them.*also give --backfill 2026-01-02"):
        days(2, 2, **options)
    assert sl.load("run").fingerprint == before.fingerprint
    assert days(2, 2, skip_days="2026-01-02", backfill="2026-01-02").fingerprint == before.fingerprint
    assert summary("run")["day"] == "2026-01-02"


def test_a_comparison_cannot_be_added_to_half_a_day():
    write_days(SMALL, click_table(1500, 2))
    days(2, 2, max_steps=days(1, 1).step + 2)
    with pytest.raises(sl.InputError, match="half done, and was begun without this --require"):
        days(2, 2, require="auc>=served")


def test_workers_come_to_the_same_figures_and_verdict():
    write_days(click_table(2000, 1), click_table(2000, 2))
    options = {"require": "auc>=served+0.3", "slice_size": 32, "columns": {"site": {"table": "item"}}}
    files = []
    for out, layout in {"here": {}, "spread": {"workers": 2, "shards": 2}}.items():
        with pytest.raises(sl.RejectedModelError, match="served model's"):
            days(1, 2, out=out, no_report=False, **options, **layout)
        files.append((CheckpointDirectory(out).path / "drift/latest.json").read_text())
    assert files[0] == files[1]
    assert summary("here")["fingerprint"] == days(1, 1, **options | {"require": None}).fingerprint
