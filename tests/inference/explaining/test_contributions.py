import io
import json
import math
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import cli, click_table, command, train, write_csv
from support.logs_to_explain import rich_log, rich_model

import sparseloom as sl

COLUMNS = ["user", "item", "site"]


def logit(probabilities):
    probabilities = np.asarray(probabilities, np.float64)
    return np.log(probabilities / (1 - probabilities))


def total(table, label=""):
    names = [name for name in table.column_names if name.startswith((f"base{label}", f"contribution{label}_"))]
    return sum(table[name].to_numpy().astype(np.float64) for name in names)


def shapley_values(model, rows):
    """By the definition, from the predictions for rows in which some columns are blank."""

    def score(kept):
        return logit(
            model.predict(pa.table({name: rows[name] if name in kept else [""] * len(rows) for name in COLUMNS}))
        )

    values = {}
    for column in COLUMNS:
        others = [name for name in COLUMNS if name != column]
        subsets = [subset for size in range(3) for subset in combinations(others, size)]
        values[column] = sum((score({*each, column}) - score(each)) / 3 / math.comb(2, len(each)) for each in subsets)
    return score(()), values


@pytest.mark.parametrize("name", ["lr", "fm"])
def test_each_column_has_its_weight_and_half_of_its_pairs(clicks, name):
    model = train(clicks, model=name, ignore="price", categorical="site", epochs=2)
    rows = click_table(200, seed=1).drop_null()
    pulled = {each: model.store[each].pull(sl.ids(rows[each]), train=False).astype(np.float64) for each in COLUMNS}
    explained = model.explain(rows)
    for column, own in pulled.items():
        pairs = sum((own[:, 1:] * other[:, 1:]).sum(axis=1) for each, other in pulled.items() if each != column)
        np.testing.assert_allclose(explained[f"contribution_{column}"], own[:, 0] + pairs / 2, atol=1e-6)
    np.testing.assert_array_equal(explained["prediction"], model.predict(rows))
    np.testing.assert_allclose(total(explained), logit(model.predict(rows)), atol=1e-5)


@pytest.mark.parametrize("name", ["fm", "ffm", "deepfm", "dcnv2"])
def test_they_are_the_shapley_values(clicks, name):
    model, rows = train(clicks, model=name, ignore="price", categorical="site", epochs=2), click_table(100, seed=1)
    base, values = shapley_values(model, rows)
    explained = model.explain(rows)
    np.testing.assert_allclose(explained["base"], base, atol=1e-5)
    for column in COLUMNS:
        np.testing.assert_allclose(explained[f"contribution_{column}"], values[column], atol=2e-5)
    assert not explained.filter(rows["item"].is_null())["contribution_item"].to_numpy().any()


@pytest.mark.parametrize("name", ["lr", "ffm", "wide-deep"])
def test_derived_features_count_for_their_columns_and_all_adds_up(tmp_path, name):
    model, rows = rich_model(tmp_path, model=name), rich_log(300, seed=1).drop_columns(["click", "slot", "w"])
    explained = model.explain(rows, keep="ts")
    columns = {f"contribution_{column}" for column in [*rows.column_names, "brand"]}
    assert set(explained.column_names) == {"ts", "prediction", "base", *columns}
    np.testing.assert_allclose(total(explained), logit(explained["prediction"]), atol=2e-5)
    assert len(explained["base"].unique()) == 1
    is_morning = rows["ts"].to_numpy() % 86400 < 43200
    assert np.corrcoef(is_morning, explained["contribution_ts"])[0, 1] > 0.8
    assert model.explain(rows[200:201], keep="ts") == explained[200:201]


def test_regression_several_labels_and_sequences_add_up(clicks):
    rows = clicks.append_column("spend", pa.array(100 + 30.5 * clicks["site"].fill_null(0).to_numpy()))
    explained = train(rows, label="spend", task="regression", ignore="click", epochs=1).explain(rows[:50])
    np.testing.assert_allclose(total(explained), explained["prediction"], atol=1e-3)

    model = train(rows, label=["click", "spend"], model="mmoe", hidden=4, epochs=1)
    explained = model.explain(rows[:50])
    np.testing.assert_allclose(total(explained, "_click"), logit(explained["prediction_click"]), atol=1e-5)
    np.testing.assert_allclose(total(explained, "_spend"), explained["prediction_spend"], atol=1e-3)

    explained = train(clicks, history="item:user", model="din", hidden=4, max_steps=3).explain(clicks[:50])
    np.testing.assert_allclose(total(explained), logit(explained["prediction"]), atol=1e-5)
    assert explained["contribution_item:history"].to_numpy().any()


def test_every_format_and_a_pipe_have_the_same_values(clicks, tmp_path):
    rows = clicks.rename_columns(["click", "user", '=cmd|"x",y', "site", "price"])
    model, data = (
        train(rows, out=tmp_path / "run", slice_size=8, max_steps=5),
        write_csv(rows[:700], tmp_path / "a.csv"),
    )
    expected = model.explain(data, keep="site")
    asked = ("predict", tmp_path / "run", data, "--explain", "--keep=site")
    for suffix in ("parquet", "jsonl", "csv"):
        command(*asked, "--out", tmp_path / f"out.{suffix}")
    assert pq.read_table(tmp_path / "out.parquet") == expected
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    for table in (pa.Table.from_pylist(list(map(json.loads, lines))), pa.csv.read_csv(tmp_path / "out.csv")):
        assert table.column_names == expected.column_names
        np.testing.assert_allclose(total(table), total(expected), atol=1e-6)

    piped = cli(*asked[:2], "-", *asked[3:], input=data.read_text())
    assert piped.stdout == (tmp_path / "out.csv").read_text()
    assert pa.csv.read_csv(io.BytesIO(piped.stdout.encode())).num_rows == 700
    with pytest.raises(sl.InputError, match='twice: "base"'):
        model.explain(rows.append_column("base", rows["site"]), keep="base")
