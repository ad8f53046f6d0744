"""Which models are published."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss
from support import cli, click_table, command, summary, train, unit_table, write_csv

import sparseloom as sl
from sparseloom.data.label import Label
from sparseloom.runtime.objectives import Objective, Outputs
from sparseloom.runtime.retrieval_objective import RetrievalObjective
from sparseloom.store.store import backend_of
from sparseloom.training.publishing import gate

TOO_FAST = {"lr": 1, "batch_size": 2000, "epochs": 1}


def flipped(table):
    return table.set_column(0, "click", pa.array(1 - table["click"].to_numpy()))


def write_days(folder, tables):
    for number, table in enumerate(tables, 1):
        write_csv(table, folder / f"2026-01-0{number}.csv")
    return folder / "{day}.csv"


def test_a_model_clearly_worse_than_a_constant_is_published_only_on_request(clicks, tmp_path):
    with pytest.raises(sl.RejectedModelError, match=r"clearly worse than a constant.*--publish-anyway"):
        train(clicks, out=tmp_path, **TOO_FAST)
    with pytest.raises(sl.CheckpointError):
        sl.load(tmp_path)

    model = train(clicks, out=tmp_path, publish_anyway=True, **TOO_FAST)
    labels = clicks["click"].to_numpy()
    assert log_loss(labels, model.predict(clicks)) > 1.1 * log_loss(labels, np.full(len(labels), labels.mean()))


def test_a_rejected_model_exits_with_3(clicks_csv, tmp_path):
    result = cli("train", clicks_csv, "--model=fm", "--lr=1", "--batch-size=2000", "--epochs=1", "--out", tmp_path)
    assert result.returncode == 3
    assert "was not published" in result.stderr


def test_a_bad_checkpoint_on_the_way_is_saved_but_not_published(clicks, tmp_path):
    with pytest.raises(sl.RejectedModelError):
        train(clicks, out=tmp_path, checkpoint_steps=1, **TOO_FAST)
    assert sl.load(f"{tmp_path}@latest").step == 2
    assert sl.load(tmp_path).step == 1  # Which was still as good as a constant.


def test_a_regression_is_held_to_the_same_bar(clicks):
    with pytest.raises(sl.RejectedModelError, match="validation rows"):
        train(clicks, valid=flipped(clicks), task="regression", epochs=1)


def test_tables_without_rows_are_not_published(clicks):
    with pytest.raises(sl.RejectedModelError, match=r"no rows.*--admit-after"):
        train(clicks, epochs=1, admit_after=10**6)


@pytest.mark.parametrize("examples", [60, 5000])
def test_a_model_that_is_merely_no_better_is_a_result(examples, caplog):
    noise = click_table(examples).set_column(0, "click", pa.array(np.random.default_rng(1).integers(2, size=examples)))
    assert train(noise).step > 0
    assert "no better than a constant" in caplog.text


def test_a_gain_on_a_handful_of_validation_rows_is_not_called_no_better(clicks, caplog):
    valid = click_table(12, seed=1)
    scores = train(clicks, valid=valid, epochs=2).evaluate(valid)
    constant = np.full(len(valid), clicks["click"].to_numpy().mean())
    assert scores["logloss"] < 0.95 * log_loss(valid["click"].to_numpy(), constant)
    assert "too few validation rows to tell it from a constant" in caplog.text
    assert "no better" not in caplog.text


def test_a_good_model_draws_no_remark(clicks, caplog):
    train(clicks)
    assert "constant" not in caplog.text


def test_a_day_that_scores_worse_on_a_fixed_validation_set_is_published(clicks, tmp_path):
    days, out = write_days(tmp_path, [clicks, flipped(click_table(900, seed=2))]), tmp_path / "run"
    valid = click_table(2000, seed=1)
    first = train(days, days="2026-01-01..2026-01-01", valid=valid, out=out)
    second = train(days, days="2026-01-01..2026-01-02", valid=valid, out=out)
    assert second.evaluate(valid)["logloss"] > first.evaluate(valid)["logloss"]
    assert second.fingerprint == sl.load(f"{out}@2026-01-02").fingerprint


def test_a_day_that_ruins_the_model_leaves_the_day_before_published(clicks, tmp_path):
    days = write_days(tmp_path, [clicks[:2000], flipped(click_table(20_000, seed=2)), click_table(500, seed=3)])
    valid, out = write_csv(click_table(2000, seed=1), tmp_path / "valid.csv"), tmp_path / "run"
    arguments = ["train", days, "--model=fm", "--days=2026-01-01..2026-01-03", "--valid", valid, "--out", out]
    assert "--skip-days 2026-01-02" in command(*arguments, code=3)
    assert summary(out)["day"] == "2026-01-01"
    command(*arguments, "--skip-days=2026-01-02")
    assert summary(out)["day"] == "2026-01-03"


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_standard_error_is_the_spread_over_samples(task):
    rng, excesses, errors = np.random.default_rng(0), [], []
    label = Label(name="y", task=task, offset=0.0, scale=1.0 if task == "binary" else 3.0)
    weights = rng.integers(1, 5, 400).astype(np.float32)
    for _ in range(300):
        raw = rng.normal(0, 0.3 * label.scale, (400, 1)).astype(np.float32)
        labels = rng.integers(2, size=(400, 1)) if task == "binary" else rng.normal(0, 3, (400, 1))
        meter = Objective([label], [2.0]).new_loss_meter()
        for part in (slice(0, 150), slice(150, 400)):
            meter.add(Outputs(raw[part], raw[part]), labels[part].astype(np.float32), weights[part])
        estimate = meter.result()
        excesses.append(estimate.loss - estimate.constant_loss)
        errors.append(estimate.standard_error)
    assert np.mean(errors) == pytest.approx(np.std(excesses), rel=0.15)


def is_refused(estimate, of_ranks=False):
    table = unit_table()
    table.assign([1], [[1.0]])
    return gate.objection(backend_of(table.store), gate.Evidence(estimate, False, of_ranks)) is not None


@pytest.mark.parametrize(("clicks", "expected"), [(1, False), (3, False), (50, True)])
def test_a_quiet_hours_few_clicks_do_not_show_that_a_model_is_worse_than_a_constant(clicks, expected):
    meter = Objective([Label(name="y", task="binary", offset=-4.0)], [1.0]).new_loss_meter()
    raw = np.full((clicks, 1), -4.5, np.float32)
    meter.add(Outputs(raw, raw), np.ones((clicks, 1), np.float32), np.ones(clicks, np.float32))
    assert is_refused(meter.result()) == expected


@pytest.mark.parametrize(("events", "expected"), [(1, False), (5, False), (50, True)])
def test_a_few_events_do_not_show_that_lists_are_worse_than_popularity(events, expected):
    estimate = RetrievalObjective.estimate(np.full(events, 30), popularity_ranks=np.full(events, 2))
    assert is_refused(estimate, of_ranks=True) == expected
