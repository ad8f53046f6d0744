import json
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics
from support import click_table, command, event_logs, train, write_csv
from support.logs_to_explain import brand_of, rich_log, rich_model

import sparseloom as sl
from sparseloom.inference.explaining import segment_scores, segments


def assert_scores(segment, is_in, labels, predictions, weights=None):
    labels, predictions = np.asarray(labels)[is_in], predictions[is_in].astype(np.float64)
    weights = None if weights is None else np.asarray(weights)[is_in]
    assert segment["examples"] == len(labels) > 0
    logloss = metrics.log_loss(labels, predictions, sample_weight=weights, labels=[0, 1])
    assert segment["logloss"] == pytest.approx(logloss, rel=1e-4)
    if len(set(labels)) == 2:
        assert segment["auc"] == pytest.approx(metrics.roc_auc_score(labels, predictions, sample_weight=weights))
    else:
        assert segment["auc"] is None
    rate, predicted = np.average(labels, weights=weights), np.average(predictions, weights=weights)
    assert segment["calibration"] == (pytest.approx(predicted / rate) if rate else None)


def in_range(name, values):
    if name[0] == "[":
        low, high = map(np.float32, name[1:-1].split(", "))
        return (low <= values) & (values < high)
    return values < np.float32(name[2:]) if name[0] == "<" else values >= np.float32(name[3:])


def test_every_kind_of_column_agrees_with_scikit_learn(tmp_path):
    model, rows = rich_model(tmp_path, slice_size=32), rich_log(3000, seed=1)
    shop = np.random.default_rng(0).choice(["Zürich", "007", "=1+1", "", "a, b"], 3000)
    rows = rows.append_column("shop", pa.array(shop))
    times = [datetime.fromtimestamp(each, UTC) for each in rows["ts"].to_pylist()]
    tags = [each.split("|") for each in rows["tags"].to_pylist()]
    values = {
        "user": rows["user"].to_pylist(),
        "shop": shop,
        "click": [str(each) for each in rows["click"].to_pylist()],
        "slot": [str(each) for each in rows["slot"].to_pylist()],
        "brand": brand_of(rows["item"].to_pylist()),
        "ts": [f"{time:%Y-%m-%d}" for time in times],
        "ts:hour": [str(time.hour) for time in times],
        "ts:weekday": [f"{time:%A}" for time in times],
    }
    by = model.evaluate(rows, by=[*values, "tags", "price", "w", "user*item"])["by"]
    scored = (rows["click"], model.predict(rows), rows["w"])

    for column, names in values.items():
        assert sorted(segment["segment"] for segment in by[column]) == sorted(set(names))
        for segment in by[column]:
            assert segment["kind"] == ("value" if segment["segment"] else "blank")
            assert_scores(segment, np.array(names) == segment["segment"], *scored)
    assert [segment["segment"] for segment in by["ts:hour"]] == [str(hour) for hour in range(24)]
    assert by["ts:weekday"][0]["segment"] == "Monday"

    assert len(by["tags"]) == 5
    for segment in by["tags"]:
        assert_scores(segment, np.array([segment["segment"] in each for each in tags]), *scored)
    for column in ("price", "w"):
        numbers = rows[column].to_numpy().astype(np.float32)
        assert sum(segment["examples"] for segment in by[column]) == 3000
        for segment in by[column][:10]:
            assert 260 <= segment["examples"] <= 310
            assert segment["examples"] == pytest.approx(in_range(segment["segment"], numbers).sum(), abs=1)
    for segment in by["price"][:10]:
        assert_scores(segment, in_range(segment["segment"], rows["price"].to_numpy().astype(np.float32)), *scored)
    assert_scores(by["price"][-1], np.asarray(rows["price"].is_null()), *scored)

    pairs = np.array([f"{row['user']} * {row['item']}" for row in rows.to_pylist()])
    assert_scores(by["user*item"][0], pairs == by["user*item"][0]["segment"], *scored)


def test_the_commonest_of_many_values_are_found_wherever_they_are(clicks, monkeypatch):
    monkeypatch.setattr(segments, "_EXAMPLES_PER_COUNT", 500)
    monkeypatch.setattr(segments, "_MOST_VALUES_COUNTED", 100)
    requests = np.arange(6000) + 2**60
    requests[-30:], requests[::100], requests[1000:1020] = 7, 8, 9
    model = train(clicks, max_steps=5)
    *named, other = model.evaluate(clicks.append_column("request_id", [requests]), by="request_id", segments=3)["by"][
        "request_id"
    ]
    assert [(each["segment"], each["examples"]) for each in named] == [("8", 59), ("7", 30), ("9", 20)]
    assert other["kind"] == "other"
    assert_scores(other, requests > 9, clicks["click"], model.predict(clicks))


def test_a_number_that_is_mostly_zero_keeps_its_ranges_and_its_spellings_agree(clicks, tmp_path):
    spend = np.where(np.arange(6000) % 20, 0, np.arange(6000))
    size = np.array(["1", "1.0", "2", "n/a"])[np.arange(6000) % 4]
    data = write_csv(clicks.append_column("spend", [spend]).append_column("size", [size]), tmp_path / "a.csv")
    by = train(clicks, max_steps=5).evaluate(data, by="spend,size")["by"]
    assert (len(by["spend"]), by["spend"][0]["segment"], by["spend"][0]["examples"]) == (10, "< 20", 5701)
    assert [(each["segment"], each["examples"]) for each in by["size"]] == [("1", 3000), ("2", 1500), ("", 1500)]


def test_much_data_gets_an_auc_that_is_within_its_stated_error(clicks, monkeypatch):
    model = train(clicks, epochs=1)
    exact = model.evaluate(clicks, by="site")["by"]["site"]
    monkeypatch.setattr(segment_scores, "EXACT_AUC_EXAMPLES", 100)
    monkeypatch.setattr("sparseloom.runtime.metrics._ROUGH_AUC_EXAMPLES", 100)
    for rough, segment in zip(model.evaluate(clicks, by="site")["by"]["site"], exact, strict=True):
        assert abs(rough["auc"] - segment["auc"]) <= rough["auc_error"] + 1e-12 < 0.002


def test_regression_has_its_error_and_its_means(clicks):
    rows = clicks.append_column("rating", pa.array(3.0 + clicks["click"].to_numpy() + np.arange(6000) % 3))
    model = train(rows, label="rating", task="regression", ignore="click", epochs=1)
    for segment in model.evaluate(rows, by="click")["by"]["click"]:
        is_in = rows["click"].to_numpy() == int(segment["segment"])
        labels, predictions = rows["rating"].to_numpy()[is_in], model.predict(rows)[is_in]
        assert segment["rmse"] == pytest.approx(metrics.root_mean_squared_error(labels, predictions), rel=1e-5)
        assert segment["calibration"] == pytest.approx(predictions.mean() / labels.mean(), rel=1e-5)


def test_skipped_rows_are_in_no_segment(clicks, tmp_path):
    rows = click_table(300, seed=3)
    labels = np.where(np.arange(300) % 7, rows["click"].to_numpy().astype(str), "maybe")
    dirty = write_csv(rows.set_column(0, "click", [labels]), tmp_path / "dirty.csv")
    model = train(clicks, max_steps=5)
    clean = model.evaluate(rows.filter(labels != "maybe"), by="site", importance=True)
    assert model.evaluate(dirty, by="site", importance=True, on_bad_rows="skip") == clean


def test_a_two_tower_model_s_segments_have_the_scores_of_their_own_events(tmp_path):
    items = event_logs.walks(120, 120, 7)
    sl.train(event_logs.events(items[:, :-1]), user="user", item="item", time="time", out=tmp_path, quiet=True)
    later = event_logs.events(items[:, -1:], first_time=6)
    later = later.append_column("device", [np.array(["tv", "phone", "phone"])[np.arange(120) % 3]])
    model = sl.load(tmp_path)
    by = model.evaluate(later, by="device,item:history", top=5)["by"]
    for segment in by["device"]:
        alone = model.evaluate(later.filter(later["device"].to_numpy() == segment["segment"]), top=5)
        for metric in ("examples", "recall@5", "ndcg@5", "mrr", "popularity_mrr"):
            assert segment[metric] == pytest.approx(alone[metric], abs=1e-8)
    assert [(each["segment"], each["examples"]) for each in by["item:history"]] == [("6", 120)]
    with pytest.raises(sl.InputError, match="--importance needs a label"):
        model.evaluate(later, importance=True)


def test_the_command_keeps_text_as_text_and_names_what_is_wrong(clicks, tmp_path):
    train(clicks, out=tmp_path / "run", max_steps=5)
    names = np.array(["\x1b[2Jred", "two\nlines", "(blank)"])[np.arange(6000) % 3]
    data = write_csv(clicks.append_column("Shop", [names]), tmp_path / "a.csv")
    asked = ("eval", tmp_path / "run", data)
    text = command(*asked, "--by=Shop")
    assert (len(text.splitlines()), "\x1b" in text, "two\\nlines" in text) == (6, False, True)
    assert {each["segment"] for each in json.loads(command(*asked, "--by=shop", "--json"))["by"]["shop"]} == set(names)

    assert 'no column "shpo", which --by names' in command(*asked, "--by=shpo", code=2)
    assert "--by" in command(*asked, "--segments=5", code=2)
    assert "segments" in command(*asked, "--by=shop", "--segments=0", code=2)
