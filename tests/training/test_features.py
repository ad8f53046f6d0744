"""--time, --cross, --text, --vector and --position in whole runs: what they gain, and that every path agrees."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import SLICED, assert_same_bits, command, train
from support.served import predict, serving
from support.thread_engine import on_threads

import sparseloom as sl
from sparseloom.data import dataset, newest
from sparseloom.export.exporter import export
from sparseloom.models.catalog import BUILT_IN

Exported = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "onnx_predict.py"))["Model"]

ALL = {
    "time": "ts",
    "text": "title,blurb",
    "vector": "image",
    "position": "slot",
    "cross": ["user,item", "price,tags,ts:hour", "title,user"],
    "categorical": "user,item",
    "dim": 4,
    "patience": 1,
    "publish_anyway": True,
    **SLICED,
}


def clicks(rng, logits):
    return (rng.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


def log(size, seed=0):
    """A log that is in no order of time, with a column for each feature."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "slot": rng.integers(1, 5, size),
            "user": rng.integers(30, size=size),
            "tags": [rng.choice(list("abcde"), rng.integers(3)).tolist() for _ in range(size)],
            "item": rng.integers(20, size=size),
            "price": rng.random(size).round(3),
            "ts": pd.Timestamp("2026-03-01") + pd.to_timedelta(rng.integers(30 * 1440, size=size), "min"),
            "title": [" ".join(rng.choice(["Red", "red", "shoe", "手机", "Été", "a-b"], 3)) for _ in range(size)],
            "image": rng.normal(3, 2, (size, 5)).round(3).tolist(),
        }
    )
    rows.loc[::17, ["ts", "title", "image"]] = None
    return rows.assign(click=clicks(rng, rows.user % 3 - rows.slot / 2 + rows.price))


def auc(data, split=0.8, **options):
    cut = int(split * len(data))
    model = train(data[:cut], publish_anyway=True, threads=1, **options)
    return roc_auc_score(data.click[cut:], model.predict(data[cut:]))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    items = pd.DataFrame({"item": range(18), "blurb": [f"Item {n % 4}, 好" for n in range(18)]})
    items.to_csv(folder / "items.csv", index=False)
    log(1500).to_parquet(folder / "log.parquet")
    return {"data": folder / "log.parquet", "join": f"{folder / 'items.csv'}:item", **ALL}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    train(**job, out=out)
    return out


# Every path agrees.


def test_predict_serve_and_the_export_agree(run, tmp_path):
    rows = log(120, seed=1)
    model = sl.load(run)
    expected = model.predict(rows)
    assert len(np.unique(expected)) == len(rows)

    rows = rows.drop(columns=["slot", "click"])
    rows.assign(ts=rows.ts.dt.strftime("%d %b %Y %I:%M %p")).to_csv(tmp_path / "rows.csv", index=False)
    assert_same_bits(model.predict(tmp_path / "rows.csv"), expected)

    in_tokyo = rows.ts.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo").dt.strftime("%Y-%m-%dT%H:%M:%S%z")
    rows = rows.assign(ts=in_tokyo).astype(object)
    instances = rows.where(rows.notna(), None).to_dict("records")
    with serving(run) as client:
        assert_same_bits(np.float32(predict(client, instances)["predictions"]), expected)
        refused = client.post("/v1/predict", json={"instances": [instances[1], instances[1] | {"ts": "soon"}]})
    assert refused.status_code == 422
    assert "instances[1].ts" in refused.text

    export(run, tmp_path / "out")
    np.testing.assert_allclose(Exported(tmp_path / "out").predict(instances)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("model", ["wide-deep", "din"])
def test_the_same_bits_on_shards_and_after_a_resume(model, job, tmp_path, monkeypatch):
    on_threads(monkeypatch)
    job = {**job, "model": model, "counts": "item", "negative_rate": 0.8}
    if model == "din":
        job |= {"sequence": "tags:item", "columns": {"tags": {"length": 3}}}
    expected = train(**job, threads=2).fingerprint
    train(**job, max_steps=2, out=tmp_path)
    assert train(**job, workers=2, shards=3, timeout=600, out=tmp_path).fingerprint == expected


def test_the_settings_repeat_the_run_in_another_format(run, job, tmp_path):
    pd.read_parquet(job["data"]).to_json(
        tmp_path / "log.jsonl", orient="records", lines=True, date_unit="ms", date_format="iso"
    )
    command(
        "train",
        tmp_path / "log.jsonl",
        "--config",
        run / "settings.toml",
        "--out",
        tmp_path / "again",
        "--publish-anyway",
    )
    assert sl.load(tmp_path / "again").fingerprint == sl.load(run).fingerprint


def test_init_from_keeps_the_features_and_what_they_mean(run, tmp_path):
    later = log(400, seed=2).query("slot > 1")
    later["image"] = [vector and [2 * value for value in vector] for vector in later.image]
    frozen = {"lr": 0, "init_std": 0, "dense_lr": 0, "epochs": 1, "publish_anyway": True}
    model = train(later, init_from=run, **frozen, out=tmp_path / "next")
    assert_same_bits(model.predict(later), sl.load(run).predict(later))

    without = train(later.drop(columns=["ts", "slot"]), init_from=run, **frozen)
    assert {"user*item", "title*user"} == {name for name in without.store if "*" in name or "ts" in name}


def test_days_and_updates(job, tmp_path):
    rows = log(900)
    for day in (1, 2, 3):
        part = rows[300 * day - 300 : 300 * day]
        part.assign(price=0.5 if day == 1 else part.price).to_parquet(tmp_path / f"2026-03-0{day}.parquet")
    job = {**job, "data": tmp_path / "{day}.parquet", "patience": None}
    train(**job, days="2026-03-01..2026-03-01", out=tmp_path / "run")
    resumed = train(**job, days="2026-03-01..2026-03-03", out=tmp_path / "run")
    assert resumed.fingerprint == train(**job, days="2026-03-01..2026-03-03", out=tmp_path / "once").fingerprint

    before = resumed.predict(rows)
    resumed.update(rows)
    assert roc_auc_score(rows.click, resumed.predict(rows)) > roc_auc_score(rows.click, before)


# --time


@pytest.mark.parametrize("spelling", ["%m/%d/%Y %H:%M", "%y%m%d%H", None])
def test_the_newest_rows_are_held_out(spelling, monkeypatch):
    monkeypatch.setattr(
        dataset.IndexedDataset, "spans", lambda self, *_, **__: [range(n, n + 100) for n in range(0, 1000, 100)]
    )
    monkeypatch.setattr(newest, "_SPANS_AT_ONCE", 3)
    rows = log(1000)[["click", "ts"]].assign(row=range(1000))
    if spelling == "%y%m%d%H":
        rows["ts"] = rows.ts.dt.floor("h")
    oldest = rows.sort_values("ts", kind="stable", na_position="first").row[:800]
    rows["ts"] = rows.ts.dt.strftime(spelling) if spelling else rows.ts.rank()
    model = train(rows, time="ts", categorical="row", holdout=0.2, epochs=1, batch_size=800, publish_anyway=True)
    assert sorted(model.store["row"].ids()) == sorted(oldest)
    assert ("ts:hour" in model.store) == bool(spelling)


def test_hours_and_weekdays_gain():
    rows = log(4000).dropna()[["ts", "user"]]
    rows["click"] = clicks(np.random.default_rng(1), 2.0 * (rows.ts.dt.hour > 17) - 2 * (rows.ts.dt.day_of_week > 4))
    assert auc(rows, time="ts") > 0.7
    assert 0.6 < auc(rows, time="ts", ignore="ts:hour") < 0.68


def test_a_bad_time_is_reported_or_skipped(tmp_path):
    rows = log(300)[["click", "user", "ts"]].astype({"ts": object})
    rows.loc[40, "ts"] = "2026-02-30"
    rows.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(sl.InputError, match=r'line 42: time "ts" is "2026-02-30", not a date'):
        train(tmp_path / "log.csv", time="ts")
    skipping = train(tmp_path / "log.csv", time="ts", on_bad_rows="skip", publish_anyway=True)
    assert (
        skipping.fingerprint
        == train(rows.drop(40).astype({"ts": "datetime64[s]"}), time="ts", publish_anyway=True).fingerprint
    )


# --cross, --text and --vector


def test_a_cross_gains():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"a": rng.choice(list("wxyz"), 3000), "size": rng.random(3000)})
    rows["click"] = clicks(rng, np.where(rows.a.isin(["w", "x"]) ^ (rows["size"] > 0.5), 2, -2))
    assert auc(rows, model="lr") < 0.6
    assert auc(rows, model="lr", cross="a,size") > 0.83


@pytest.mark.parametrize(("good", "bad", "gap"), [("not bad", "bad not", " "), ("好吃", "吃好", "")])
def test_pairs_of_words_gain(good, bad, gap):
    """Both phrases have the same words, so only their order tells."""
    rng = np.random.default_rng(0)
    others = [chr(0x4E00 + n) if not gap else f"w{n}" for n in range(300)]
    is_good = rng.random(2500) < 0.5
    texts = [gap.join([*rng.choice(others, 5), good if flag else bad, *rng.choice(others, 5)]) for flag in is_good]
    texts = [text.upper() if number >= 2000 else text for number, text in enumerate(texts)]
    assert auc(pd.DataFrame({"review": texts, "click": clicks(rng, 6.0 * is_good - 3)}), text="review", epochs=3) > 0.93


@pytest.mark.parametrize("model", ["lr", "fm", "deepfm"])
def test_a_long_vector_trains_about_as_well_as_logistic_regression(model):
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    latent = rng.normal(size=(3000, 48))
    vectors = 0.02 * (latent @ rng.normal(size=(48, 384)) / 7 + rng.normal(size=(3000, 384)) + rng.normal(size=384))
    rows = pd.DataFrame({"v": list(np.float32(vectors)), "click": clicks(rng, latent @ rng.normal(size=48) / 3)})
    reference = LogisticRegression().fit(vectors[:2400], rows.click[:2400]).decision_function(vectors[2400:])
    assert auc(rows, vector="v", model=model, epochs=6) > roc_auc_score(rows.click[2400:], reference) - 0.02


def test_vectors_that_numpy_has_cut_short_are_named():
    with pytest.raises(sl.InputError, match="cut short"):
        train(log(50).assign(image=str(np.linspace(0, 1, 1536))), vector="image")


# --position


@pytest.fixture(scope="module")
def biased():
    """A log in which the worse an item is, the higher it was mostly shown."""
    rng = np.random.default_rng(0)
    appeal = np.linspace(-1, 1, 12)
    item = rng.integers(12, size=12_000)
    slot = np.where(rng.random(len(item)) < 0.7, item // 3, rng.integers(4, size=len(item)))
    logits = appeal[item] - 1.3 * slot
    return pd.DataFrame({"item": item, "other": "x", "slot": slot, "click": clicks(rng, logits), "logit": logits})


@pytest.mark.parametrize("model", [name for name in BUILT_IN if name not in ("din", "two-tower")])
def test_a_position_is_not_taken_for_appeal(model, biased):
    options = {"model": model, "categorical": "item", "ignore": "logit", "threads": 1}
    trained = train(biased, position="slot", epochs=8, **options)
    items = pd.DataFrame({"item": range(12), "other": "x"})
    predictions = trained.predict(items)
    assert_same_bits(trained.predict(items.assign(slot=3)), predictions)

    at_any_position = (1 / (1 + np.exp(1.3 * np.arange(4) - np.linspace(-1, 1, 12)[:, None]))).mean(axis=1)
    assert np.corrcoef(predictions, at_any_position)[0, 1] > 0.9
    assert predictions.mean() == pytest.approx(at_any_position.mean(), rel=0.15)
    if model == "fm":
        naive = train(biased.drop(columns="slot"), **options)
        assert np.corrcoef(naive.predict(items), at_any_position)[0, 1] < 0


def test_a_position_beside_two_labels(biased):
    model = train(biased, label="click,logit", categorical="item", position="slot", model="mmoe", threads=1)
    predictions = model.predict(pd.DataFrame({"item": range(12), "other": "x"}))
    np.testing.assert_allclose(predictions[:, 1], np.linspace(-1, 1, 12) - 1.3 * biased.slot.mean(), atol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cross": "user"}, "two or more different"),
        ({"cross": "user,user"}, "two or more different"),
        ({"cross": "user,itme"}, 'no feature. Did you mean "item"'),
        ({"cross": "user,click"}, '"click", which is no feature'),
        ({"cross": ["user,item", "item,user"]}, "given twice"),
        ({"cross": "user,slot", "position": "slot"}, "is a position"),
        ({"cross": "user,image", "vector": "image"}, "is a vector"),
        ({"cross": "user,ts:hour"}, '"ts:hour", which is no feature. It takes --time ts'),
        ({"cross": "user,slot:hour", "time": "slot"}, "holds plain numbers"),
        ({"time": "title"}, "holds no dates"),
        ({"time": "when"}, 'no column "when"'),
        ({"time": "click"}, "both --label and --time"),
        ({"date_order": "dmy"}, "goes with --time"),
        ({"vector": "price"}, "two or more numbers"),
        ({"vector": "title"}, "two or more numbers"),
        ({"text": "title", "multi": "title"}, "Name it once"),
        ({"position": "slot", "features": "slot"}, "no column left"),
        ({"position": "slot", "frozen": "slot"}, "has no table"),
        ({"position": "slot", "columns": {"slot": {"dim": 3}}}, "has no table"),
    ],
    ids=str,
)
def test_refusals(options, message):
    with pytest.raises(sl.InputError, match=message):
        train(log(200), label="click", **options)
