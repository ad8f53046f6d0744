import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics
from support import click_table, command, train, write_csv
from support.logs_to_explain import rich_log, rich_model
from support.thread_engine import on_threads

from sparseloom.inference.explaining import importance


def rise_by_hand(model, rows, column, loss, repeats=6):
    """Shuffle the user's own column, and predict from that."""
    rng = np.random.default_rng(1)
    place = rows.schema.get_field_index(column)
    shuffled = [rows.set_column(place, column, rows[column].take(rng.permutation(len(rows)))) for _ in range(repeats)]
    return np.mean([loss(model.predict(each)) for each in shuffled]) - loss(model.predict(rows))


def test_a_column_takes_all_that_follows_from_it_along(tmp_path):
    model, rows = rich_model(tmp_path), rich_log(3000, seed=1)
    result = model.evaluate(rows, importance=True)

    def loss(predictions):
        return metrics.log_loss(rows["click"], predictions, sample_weight=rows["w"])

    assert set(result["importance"]) == {"user", "item", "price", "tags", "title", "ts", "noise", "brand"}
    assert list(result["importance"].values()) == sorted(result["importance"].values(), reverse=True)
    for column in set(result["importance"]) - {"brand"}:
        error = result["importance_error"][column]
        assert result["importance"][column] == pytest.approx(rise_by_hand(model, rows, column, loss), abs=3 * error)
    assert result["importance"]["item"] > result["importance"]["brand"] > 0
    assert abs(result["importance"]["noise"]) < 0.005 < 0.02 < result["importance"]["ts"]
    assert {name: result[name] for name in model.evaluate(rows)} == model.evaluate(rows)


@pytest.mark.parametrize("sorted_by", ["click", "user"])
def test_a_sample_in_rounds_is_right_on_a_sorted_file(clicks, tmp_path, monkeypatch, sorted_by):
    limits = {"_MOST_IDS": 32_000, "_IDS_PER_ROUND": 32_000, "_IDS_PER_BATCH": 4000, "_FEWEST_COLUMNS_PER_ROUND": 2}
    for name, value in limits.items():
        monkeypatch.setattr(importance, name, value)
    model, rows = train(clicks, model="lr", epochs=2), click_table(40_000, seed=2)
    pq.write_table(rows.sort_by(sorted_by), tmp_path / "sorted.parquet", row_group_size=3000)
    result = model.evaluate(tmp_path / "sorted.parquet", importance=True)
    assert result["importance_examples"] == 8000
    for column, rise in result["importance"].items():
        expected = rise_by_hand(model, rows, column, lambda each: metrics.log_loss(rows["click"], each), repeats=1)
        assert rise == pytest.approx(expected, abs=4 * result["importance_error"][column])
        assert result["importance_error"][column] < 0.015


def test_several_labels_add_up_as_in_the_loss(clicks):
    spend = np.random.default_rng(0).normal(size=6000) + 3 * clicks["site"].fill_null(0).to_numpy()
    rows = clicks.append_column("spend", pa.array(spend, mask=np.arange(6000) % 3 == 0))
    model = train(rows, label=["click", "spend"], model="mmoe", hidden=8, epochs=2, holdout=0)
    known = np.arange(6000) % 3 > 0

    def loss(predictions):
        squared_error = np.mean((predictions[known, 1] - spend[known]) ** 2) / spend[known].var()
        return metrics.log_loss(rows["click"], predictions[:, 0]) + squared_error

    rises = model.evaluate(rows, importance=True)["importance"]
    for column in ("site", "user"):
        assert rises[column] == pytest.approx(rise_by_hand(model, rows, column, loss), rel=0.1)


def test_a_history_goes_with_its_user_and_is_listed_too(clicks):
    model = train(clicks, history="item:user", ignore="user", epochs=1)
    rises = model.evaluate(clicks, importance=True)["importance"]
    assert set(rises) == {"user", "item", "site", "price", "item:history", "item:history:click"}
    assert 0 != rises["user"] != rises["item:history"] != 0


def test_every_layout_has_the_same_bits(tmp_path, monkeypatch):
    on_threads(monkeypatch)
    rich_model(tmp_path, slice_size=64)
    pq.write_table(rich_log(5000, seed=1), tmp_path / "test.parquet", row_group_size=700)
    asked = ["eval", tmp_path / "run", tmp_path / "test.parquet", "--json", "--importance", "--by=tags,brand,price,ts"]
    expected = command(*asked, "--threads=1")
    assert json.loads(expected)["importance"]["user"] > 0
    assert command(*asked, "--threads=2") == command(*asked, "--workers=2", "--shards=2") == expected

    asked = ["predict", tmp_path / "run", tmp_path / "test.parquet", "--explain", "--keep=user"]
    assert command(*asked, "--workers=2", "--shards=2") == command(*asked)


def test_the_table_has_the_largest_rise_first(clicks, tmp_path):
    train(clicks, out=tmp_path / "run", model="lr")
    data = write_csv(clicks, tmp_path / "clicks.csv")
    rises = json.loads(command("eval", tmp_path / "run", data, "--importance", "--json"))["importance"]
    lines = command("eval", tmp_path / "run", data, "--importance").splitlines()[3:]
    assert [line.split()[:2] for line in lines] == [[name, f"{rise:.5f}"] for name, rise in rises.items()]
    assert list(rises)[-1] == "site"
