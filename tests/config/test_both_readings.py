"""Quantities and doubtful columns, from the survey through to resuming, days and scoring."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, command, train, write_csv

import sparseloom as sl
from sparseloom.data.formats import criteo
from sparseloom.inference.model import scorer_of

QUICK = {"model": "lr", "epochs": 2, "threads": 1}
GUESSED = {"user": "categorical", "age": "numeric", "c1": "categorical", "c2": "categorical"}
GUESSED |= {"c1:buckets": "numeric", "c2:buckets": "numeric"}


def log(rows, seed=0):
    """The label follows from the size of c1, which hardly recurs, and from the identity of c2."""
    rng = np.random.default_rng(seed)
    columns = {"user": rng.integers(50, size=rows), "age": rng.integers(18, 80, rows)}
    columns |= {"c1": rng.integers(100_000, size=rows), "c2": rng.integers(100, size=rows)}
    logits = (columns["c1"] - 50_000) / 15_000 + np.random.default_rng(9).normal(0, 2, 100)[columns["c2"]]
    return pa.table({"label": (rng.logistic(size=rows) < logits).astype(int), **columns})


def replaced(table, **columns):
    return pa.table({**table.to_pydict(), **columns})


def features(model):
    return {feature.name: feature for feature in scorer_of(model).schema.features}


def roles(model):
    return {name: feature.role for name, feature in features(model).items()}


TRAIN = log(3000)
TEST = log(2000, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    train(write_csv(TRAIN, folder / "a.csv"), out=folder / "run", **QUICK)
    return folder / "run"


def test_both_readings_learn_what_neither_does_alone(run):
    model = sl.load(run)
    assert roles(model) == GUESSED
    as_ids = train(TRAIN, categorical="c1,c2", **QUICK)
    as_numbers = train(TRAIN, numeric="c1,c2", **QUICK)
    assert list(roles(as_ids)) == list(roles(as_numbers)) == ["user", "age", "c1", "c2"]
    assert model.evaluate(TEST)["auc"] > max(each.evaluate(TEST)["auc"] for each in (as_ids, as_numbers)) + 0.05


def test_every_format_and_the_settings_give_the_same_model(run, tmp_path):
    pq.write_table(TRAIN, tmp_path / "a.parquet")
    TRAIN.to_pandas().to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    forms = [tmp_path / "a.parquet", tmp_path / "a.jsonl", TRAIN.to_pandas().astype(float)]
    fingerprints = {train(data, **QUICK).fingerprint for data in forms}
    fingerprints.add(sl.train(config=run / "settings.toml", out=tmp_path / "again", quiet=True).fingerprint)
    assert fingerprints == {sl.load(run).fingerprint}


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({"ignore": "c1:buckets"}, {"c1:buckets": None}),
        ({"ignore": "c1"}, {"c1": None, "c1:buckets": None}),
        (
            {"numeric": "user:buckets,age:buckets"},
            {"age": "categorical", "user:buckets": "numeric", "age:buckets": "numeric"},
        ),
        ({"features": "c1,age"}, {"user": None, "c2": None, "c2:buckets": None}),
        ({"group": "c2", "counts": "age"}, {"age": "categorical", "c2:buckets": None}),
        ({"cross": "c1:buckets,user"}, {"c1:buckets*user": "categorical"}),
    ],
)
def test_settings_choose_the_readings(options, changes):
    expected = {name: role for name, role in (GUESSED | changes).items() if role}
    assert roles(train(TRAIN, **QUICK, **options)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"numeric": "c1,c1:buckets"}, '"c1" is numeric'),
        ({"numeric": "c1:buckets", "ignore": "c1"}, '"c1" is no feature'),
        ({"numeric": "c9:buckets"}, 'no column "c9:buckets"'),
        ({"categorical": "c1:buckets"}, "which --categorical names"),
    ],
)
def test_buckets_that_cannot_be_made_are_refused(options, message):
    with pytest.raises(sl.InputError, match=message):
        train(TRAIN, **QUICK, **options)


def test_a_column_may_have_the_name_of_anothers_buckets():
    model = train(replaced(TRAIN, **{"c1:buckets": ["a", "b"] * 1500}), **QUICK)
    assert roles(model) == GUESSED | {"c1:buckets": "categorical"}


def test_a_frames_categories_are_ids():
    frame = TRAIN.to_pandas().astype({"age": "category", "c1": "category", "c2": "category"})
    assert set(roles(train(frame, **QUICK)).values()) == {"categorical"}


def test_criteos_tokens_stay_ids_once_they_are_numbered():
    columns = dict.fromkeys([*criteo.COUNTS, *criteo.TOKENS], TRAIN["c2"][:500])
    model = train({"label": TRAIN["label"][:500], **columns}, ignore="C1", **QUICK)
    assert list(roles(model).values()) == ["numeric"] * 13 + ["categorical"] * 25


def test_a_doubtful_column_still_takes_any_id(run):
    model = sl.load(run)
    rows = {"user": [1, 1], "age": [30, 30], "c2": [5, 5]}
    assert_same_bits(model.predict({**rows, "c1": ["guest", "1e30"]}), model.predict({**rows, "c1": ["", ""]}))


def test_workers_and_shards_give_the_same_bits(run, tmp_path):
    options = {"model": "lr", "epochs": 2, "workers": 2, "shards": 2}
    assert train(run.parent / "a.csv", out=tmp_path, **options).fingerprint == sl.load(run).fingerprint


def test_a_new_run_keeps_the_readings_of_the_one_that_it_starts_from(run):
    few_values = replaced(TEST, c1=np.arange(2000) % 5, user=TEST["c1"])
    assert features(train(few_values, init_from=run, **QUICK)) == features(sl.load(run))
    assert "c1:buckets" not in roles(train(TEST, init_from=run, categorical="c1", **QUICK))
    assert "c1:buckets" not in roles(train(TEST, init_from=run, ignore="c1:buckets", **QUICK))
    assert "c1:buckets" not in roles(train(TEST.drop_columns("c1"), init_from=run, **QUICK))


def test_a_resume_keeps_both_readings_and_refuses_to_drop_one(tmp_path):
    path = write_csv(TRAIN, tmp_path / "a.csv")
    train(path, out=tmp_path / "run", max_steps=5, **QUICK)
    with pytest.raises(sl.InputError, match='"c1" was read both as ids and as a quantity'):
        train(path, out=tmp_path / "run", categorical="c1", **QUICK)
    assert roles(train(path, out=tmp_path / "run", max_steps=10, features="user,age,c1,c2", **QUICK)) == GUESSED


def test_days_settle_a_quantity_and_refit_buckets_but_leave_ids_alone(tmp_path):
    first = replaced(log(400), age=[None] * 400, c2=np.arange(400) % 5, c3=[7] * 400)
    second = replaced(log(4000, seed=2), c3=np.random.default_rng(0).integers(900, size=4000))
    heights = np.random.default_rng(0).normal(170, 10, 4000).round()
    third = replaced(second, c1=np.asarray(second["c1"]) + 0.5, c2=heights)
    models = []
    for number, table in enumerate([first, second, third], 1):
        write_csv(table, tmp_path / f"2026-01-0{number}.csv")
        days = f"2026-01-01..2026-01-0{number}"
        model = train(tmp_path / "{day}.csv", days=days, out=tmp_path / "run", model="lr", publish_anyway=True)
        models.append(features(model))

    assert [each["age"].role for each in models] == ["categorical", "numeric", "numeric"]
    assert len(models[0]["c1:buckets"].edges) < len(models[1]["c1:buckets"].edges)
    assert models[2] == models[1]
    assert [name for name, each in models[2].items() if each.role == "numeric"] == ["age", "c1:buckets"]


def test_a_stream_may_bring_fractions_to_a_column_that_has_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloom.config.defaults.HEAD_ROWS", 2000)
    late = np.append(np.zeros(2900), np.full(100, 0.5))
    table = replaced(TRAIN, c1=TRAIN["c1"] + late, age=TRAIN["age"] + late)
    assert roles(train(write_csv(table, tmp_path / "a.csv"), shuffle=False, **QUICK)) == GUESSED


def test_a_quantity_may_have_thousands_marks_or_stand_beside_decimal_commas(tmp_path):
    prices = [f"{price:,}" for price in 37 * np.asarray(TRAIN["c1"])]
    edges = features(train({"label": TRAIN["label"], "price": prices}, **QUICK))["price"].edges
    assert (
        edges
        == features(train({"label": TRAIN["label"], "price": 37 * np.asarray(TRAIN["c1"])}, **QUICK))["price"].edges
    )
    table = replaced(TRAIN, x=[f"{number % 9},05" for number in range(3000)])
    assert roles(train(table, **QUICK)) == GUESSED | {"x": "numeric"}


@pytest.mark.parametrize(("size", "role"), [(15, "numeric"), (16, "vector")])
def test_long_lists_of_fractions_are_embeddings(size, role):
    vectors = np.random.default_rng(0).normal(size=(2000, size))
    frame = pd.DataFrame({"label": (vectors.sum(axis=1) > 0).astype(int), "v": list(vectors)})
    model = train(frame[:1500], model="lr", epochs=5)
    assert roles(model) == {"v": role}
    assert model.evaluate(frame[1500:])["auc"] > 0.93


def test_peek_gives_each_choice_a_reason_and_an_override(tmp_path):
    when = pd.date_range("2026-01-05 10:00", periods=3000, freq="min")
    table = replaced(TRAIN, ts=when, title=["Red Shoes", "Hat"] * 1500, slot=[1, 2, 3] * 1000)
    flags = ["--time", "ts", "--text", "title", "--position", "slot", "--cross", "age,c2", "--history", "c2:user"]
    printed = command("peek", write_csv(table, tmp_path / "a.csv"), "--rows", 1, *flags)
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in printed.splitlines() if line}
    assert lines["age"] == f"numeric {table['age'][0]} a quantity's name --categorical"
    assert lines["c1"] == f"categorical + numeric {table['c1'][0]} could be ids or a quantity --categorical, --numeric"
    assert lines["title"] == "text red shoes as given"
    assert lines["slot"] == "position 1 as given"
    assert lines["ts"].startswith("time 2026-01-05 10:00")
    assert lines["ts:hour"] == "categorical 10 made by --time --ignore"
    assert lines["c1:buckets"].endswith("its column's second reading --ignore")
    assert lines["c2:history"] == "sequence made by --history --ignore"
    assert lines["age*c2"].endswith("made by --cross")


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"features": "user,c2", "categorical": "c2"}, "fm"),
        ({"features": "user,c2"}, "fm"),
        ({"features": "user,c2", "hidden": [8]}, "deepfm"),
        ({"features": "user,c2", "model": "deepfm"}, "deepfm"),
        ({"features": "user,age"}, "deepfm"),
        ({"features": "user,c1,c2"}, "deepfm"),
    ],
)
def test_two_columns_of_ids_are_factorized_by_default(options, model):
    assert scorer_of(sl.train(TRAIN, quiet=True, epochs=1, publish_anyway=True, **options)).job.model == model
