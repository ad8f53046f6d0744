"""--add-columns, --drop-columns and --refit-buckets, on generated logs."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import click_table, command, stored, train, write_csv
from support.served import NEVER, predict, serving

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store.moved_weights import NEW
from sparseloom.store.store import backend_of

LOGS = "logs/{day}/part-*"
SMALL = {"batch_size": 100, "slice_size": 50}
MODELS = {
    "lr": {},
    "fm": {"dim": 4},
    "ffm": {"dim": 2},
    "deepfm": {"dim": 4, "hidden": 8},
    "wide-deep": {"dim": 4, "hidden": 8},
    "dcnv2": {"dim": 4, "hidden": 8},
    "dlrm": {"dim": 4, "hidden": 8},
    "din": {"dim": 4, "hidden": 8, "history": "item:user"},
    "mmoe": {"dim": 4, "hidden": 8},
}


def day(number):
    return f"2026-01-{number:02d}"


def rows_of(number, count=1500):
    """From the third day on, the log has `slot` and `size`. Half of the clicks follow `slot` on any day."""
    table = click_table(count, seed=number)
    rng = np.random.default_rng(100 + number)
    slot = rng.integers(4, size=count)
    clicks = np.where(rng.random(count) < 0.5, slot % 2, table["click"].to_numpy())
    table = table.set_column(0, "click", pa.array(clicks))
    if number < 3:
        return table
    table = table.append_column("slot", pa.array([f"s{each}" for each in slot]))
    return table.append_column("size", pa.array(rng.integers(100, size=count)))


def write_days(numbers, edit=lambda table: table):
    for number in numbers:
        (folder := Path("logs", day(number))).mkdir(parents=True, exist_ok=True)
        write_csv(edit(rows_of(number)), folder / "part-0")


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days(range(1, 7))


def days(first, last=None, out="run", model="fm", **options):
    settings = {"days": f"{day(first)}..{day(last or first)}", "out": out, "model": model, **SMALL, **MODELS[model]}
    return train(LOGS, **settings | options)


def record(out="run"):
    return CheckpointDirectory(out).manifest("latest").run


def scores(number, out="run"):
    return next(done["scores"] for done in record(out)["days"] if done["day"] == day(number))


def features(out="run"):
    return list(record(out)["job"]["columns"])


def fork(name):
    shutil.copytree("run", name)
    return name


@pytest.mark.parametrize("model", MODELS)
def test_a_new_column_starts_with_no_effect_and_then_learns(model):
    rates = {"dense_lr": 0.01} if "hidden" in MODELS[model] else {}
    days(1, 2, model=model, **rates)
    days(3, 5, fork("as-before"), model=model)
    days(3, 5, model=model, add_columns="slot,size", numeric="size", cross="slot,item")

    assert features()[-1] == "slot*item"
    assert record()["job"]["columns"]["size"]["role"] == "numeric"
    assert scores(3)["logloss"] == pytest.approx(scores(3, "as-before")["logloss"], abs=1e-6)
    assert scores(5)["auc"] > scores(5, "as-before")["auc"] + 0.08
    assert [done["day"] for done in record()["days"]] == [day(number) for number in range(1, 6)]


@pytest.mark.parametrize("model", MODELS)
def test_a_column_that_says_little_is_dropped_with_little_harm(model):
    """Its one value is as good as a bias, so its rows hold much that the model needs."""

    def with_realm(table):
        clicks = table["click"].to_numpy() * (np.arange(len(table)) % 3 == 0)
        return table.set_column(0, "click", pa.array(clicks)).add_column(1, "realm", pa.array(["eu"] * len(table)))

    write_days(range(1, 4), with_realm)
    days(1, 2, model=model, categorical="realm")
    days(3, out=fork("as-before"), model=model)
    write_days([3], lambda table: with_realm(table).drop_columns("realm"))
    after = days(3, model=model, drop_columns="realm")

    assert "realm" not in features()
    assert not [name for name in backend_of(after.store).specs if "realm" in name]
    tolerance = {"dlrm": 0.01, "dcnv2": 0.01}.get(model, 0.001)
    assert scores(3)["mean_prediction"] == pytest.approx(scores(3, "as-before")["mean_prediction"], abs=tolerance)
    assert scores(3)["logloss"] == pytest.approx(scores(3, "as-before")["logloss"], abs=2 * tolerance)


def test_the_other_columns_keep_their_rows_and_optimizer_state():
    before = stored(days(1, 2, model="deepfm").store["user"])
    after = days(3, model="deepfm", add_columns="slot", drop_columns="site", frozen="user")
    assert stored(after.store["user"]) == before
    assert len(after.store["slot"]) == 4
    assert after.predict(rows_of(4).drop_columns("site")).shape == (1500,)


def test_moved_weights_take_their_optimizer_state_along():
    store = sl.Store()
    table = store.table("t", dim=2, optimizer=sl.optim.Adam(), admit_after=2)
    store.table("other", dim=1).assign([1], [[3.0]])
    for _ in range(3):
        table.push([7], [[1.0, -2.0]])
    [(show, [a, b], [m_a, m_b, v_a, v_b, *corrections])] = stored(table).values()

    backend = backend_of(store)
    backend.move_weights(["t"], np.array([1, NEW, 0]))
    assert stored(table) == {7: [show, [b, 0, a], [m_b, 0, m_a, v_b, 0, v_a, *corrections]]}
    with pytest.raises(sl.InputError):
        backend.move_weights(["t"], np.array([3]))
    backend.drop(["t"])
    assert list(backend.specs) == ["other"]
    assert store["other"].pull([1]).tolist() == [[3.0]]


@pytest.mark.parametrize("model", ["ffm", "wide-deep"])
def test_changes_give_the_same_bits_in_one_command_or_nightly_and_on_shards(model):
    script = {
        "model": model,
        "counts": "item",
        "cross": ["price,item", "site,item", "slot,item"],
        "numeric": "size",
        "add_columns": f"slot@{day(3)},size@{day(4)}",
        "drop_columns": f"site@{day(4)}",
        "refit_buckets": f"price@{day(2)}",
    }
    layout = {"workers": 2, "shards": 2} if model == "ffm" else {"threads": 1}
    whole = days(1, 5, "whole", **script, **layout)
    for number in (1, 2, 3, 3, 4, 5):
        nightly = days(number, **script)
    assert nightly.fingerprint == whole.fingerprint
    assert features() == ["user", "item", "price", "slot", "size", "price*item", "slot*item"]
    assert [change["day"] for change in record()["column_changes"]] == [day(2), day(3), day(4)]


def test_a_change_survives_a_stop_and_is_made_again_after_a_rollback_or_in_a_backfill():
    change = {"add_columns": "slot", "cross": "slot,user", "drop_columns": "site", "refit_buckets": "price"}
    days(1, 2, cross="site,item")
    whole = days(3, 5, fork("whole"), **change).fingerprint

    days(3, 5, max_steps=33, **change)
    assert record()["today"]["day"] == day(3)
    assert days(3, 5, **change).fingerprint == whole

    for first in (2, 1):
        command("train", "--backfill", day(first), "--out", "run")
        assert sl.load("run").fingerprint == whole

    command("rollback", f"run@{day(2)}")
    assert "site" in features()
    assert days(3, 5, **change).fingerprint == whole


def test_a_change_that_was_never_saved_is_made_again(monkeypatch):
    """As after a lost worker, when the driver takes the same plan back to its last checkpoint."""
    from sparseloom.training.daily.days import DailyPlan

    change = {"add_columns": "slot", "drop_columns": "site", "refit_buckets": "price"}
    days(1, 2, model="deepfm")
    whole = days(3, 4, fork("whole"), model="deepfm", **change).fingerprint
    real_train = DailyPlan.train

    def lost(*arguments):
        raise ConnectionError

    def train_twice(plan, store, worker_runners=None):
        with monkeypatch.context() as patch:
            patch.setattr(DailyPlan, "_train_on", lost)
            with pytest.raises(ConnectionError):
                real_train(plan, sl.Store())
        return real_train(plan, store)

    monkeypatch.setattr(DailyPlan, "train", train_twice)
    assert days(3, 4, model="deepfm", **change).fingerprint == whole


@pytest.mark.parametrize("model", ["lr", "wide-deep"])
def test_refitted_buckets_fit_the_day_and_keep_the_scores(model):
    def dearer(table):
        return table.set_column(
            4, "price", pa.array(table["price"].to_numpy(zero_copy_only=False) * 20, from_pandas=True)
        )

    def edges():
        return next(feature["edges"] for feature in record()["encoding"]["features"] if feature["name"] == "price")

    days(1, 2, model=model, cross="price,site")
    old_edges = edges()
    write_days(range(3, 7), dearer)
    days(3, out=fork("as-before"), model=model)
    days(3, model=model, refit_buckets="price")
    new_edges = edges()
    assert 10 < np.median(new_edges) / np.median(old_edges) < 40
    assert scores(3)["logloss"] == pytest.approx(scores(3, "as-before")["logloss"], abs=0.002)

    days(4, model=model, refit_buckets="price")
    assert edges() == new_edges
    days(5, model=model, refit_buckets=f"price@{day(5)}")
    assert edges() != new_edges


def test_a_renamed_column_keeps_its_rows_and_its_crosses():
    script = {"model": "deepfm", "cross": "site,item", "categorical": "site"}
    days(1, 2, **script)
    as_before = days(3, 4, fork("as-before"), **script)
    write_days([3, 4], lambda table: rows_renamed(table.drop_columns(["slot", "size"])))
    with pytest.raises(sl.InputError, match=r"--drop-columns site\..*--add-columns domain=site"):
        days(3, **script)
    for number in (3, 4):
        renamed = days(number, add_columns="domain=site", **script)
    assert features() == ["user", "item", "domain", "price", "domain*item"]
    assert renamed.fingerprint == as_before.fingerprint

    Path("ids.txt").write_text("2\n")
    command("forget", "run", "--column", "domain", "ids.txt")
    assert set(stored(sl.load(f"run@{day(1)}").store["site"])) == set(stored(as_before.store["site"])) - {2}


def test_a_server_follows_a_change():
    days(1, 2, model="deepfm")
    requests = rows_of(4)[:5].drop_columns(["click", "user"]).append_column("user", pa.array([1] * 5))
    with serving("run", poll_secs=NEVER) as client:
        for number, change in enumerate([{"add_columns": "slot"}, {"drop_columns": "site"}, {}], 3):
            model = days(number, model="deepfm", **change)
            client.reloader.refresh()
            answer = predict(client, requests.select(features()).to_pylist())
            assert answer["predictions"] == pytest.approx(model.predict(requests), abs=1e-7)


def rows_renamed(table):
    return table.rename_columns(["domain" if name == "site" else name for name in table.column_names])


def test_joins_histories_and_shared_tables_come_and_go():
    items = [f"item-{number}" for number in range(40)]
    write_csv(pa.table({"item": items, "brand": ["a", "b"] * 20, "colour": ["r", "g", "b", "y"] * 10}), "items.csv")
    write_csv(pa.table({"slot": ["s0", "s1", "s2", "s3"], "side": ["l", "r", "l", "r"]}), "slots.csv")
    script = {"model": "din", "join": "items.csv:item", "ignore": "colour", "valid": "logs/2026-01-06/part-0"}
    days(1, 2, **script)
    days(3, out=fork("as-before"), **script)
    script |= {"join": ["items.csv:item", "slots.csv:slot"], "history": "item:user,site:user"}
    days(3, **script, add_columns="colour,side,site:history")
    assert {"brand", "colour", "side", "site:history"} <= set(features())
    assert scores(3)["logloss"] == pytest.approx(scores(3, "as-before")["logloss"], abs=1e-6)

    with pytest.raises(sl.InputError, match="din needs a candidate"):
        days(4, **script, drop_columns="site")
    Path("items.csv").unlink()
    for number in (4, 5):
        days(number, **script, drop_columns="brand,colour,item:history,item:history:click")
    assert features() == ["user", "item", "site", "price", "side", "site:history"]
    assert record()["job"]["history"] == ["site:user"]


def test_a_column_that_comes_back_starts_afresh_even_if_its_table_is_still_read():
    days(1, 2, history="item:user")
    write_days([3], lambda table: table.drop_columns("item"))
    with pytest.raises(sl.InputError, match="--drop-columns item,item:history,item:history:click"):
        days(3)
    write_days([3])
    days(3, drop_columns="item")
    days(4, out=fork("as-before"))
    days(4, add_columns="item")
    assert scores(4)["logloss"] == pytest.approx(scores(4, "as-before")["logloss"], abs=1e-6)


def test_two_towers_take_and_lose_columns():
    def events(table):
        makers = [f"m{int(item[5:]) % 3}" if item else None for item in table["item"].to_pylist()]
        return table.select(["user", "item"]).append_column("maker", pa.array(makers))

    write_days(range(1, 6), events)
    options = {"user": "user", "item": "item", "dim": 8, "quiet": True, "publish_anyway": True}
    sl.train(LOGS, days=f"{day(1)}..{day(2)}", ignore="maker", out="run", **options)
    sl.train(LOGS, days=day(3), out=fork("as-before"), **options)
    model = sl.train(LOGS, days=day(3), add_columns="maker", out="run", **options)
    assert scores(3) == scores(3, "as-before")
    assert record()["encoding"]["retrieval"]["item_features"] == ["maker"]
    assert np.abs(backend_of(model.store).export("maker").weights).min() > 0

    model = sl.train(LOGS, days=day(4), drop_columns="maker", out="run", **options)
    assert len(model.similar(["item-1"], top=3)) == 3
    with pytest.raises(sl.InputError, match="which is the --item"):
        sl.train(LOGS, days=day(5), drop_columns="item", out="run", **options)


def test_days_from_before_a_change_may_be_compressed_but_not_altered():
    days(1, 2)
    days(3, add_columns="slot", drop_columns="site", refit_buckets="price")
    part = Path("logs", day(2), "part-0")
    part.write_bytes(gzip.compress(part.read_bytes()))
    days(4)
    write_csv(rows_of(1).drop_columns("site").append_column("site", rows_of(2)["site"]), Path("logs", day(1), "part-0"))
    with pytest.raises(sl.InputError, match=f"{day(1)} has been trained on"):
        days(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"add_columns": "slto"}, 'no column "slto".*slot'),
        ({"add_columns": "click"}, "is a label"),
        ({"drop_columns": "sight"}, '"sight", which is no feature.*site'),
        ({"drop_columns": "click"}, "which is a label"),
        ({"drop_columns": "user,item,site,price"}, "no column to learn from"),
        ({"refit_buckets": "item"}, "has no buckets"),
        ({"add_columns": "slot", "drop_columns": "slot"}, "in both"),
        ({"add_columns": "slot", "valid": "logs/2026-01-01/part-0"}, "--unset valid"),
        ({"add_columns": "slot", "days": "2026-01-02"}, "next day's --days"),
        ({"numeric": "size"}, "--add-columns"),
    ],
)
def test_a_change_that_cant_be_made_is_refused_and_changes_nothing(options, message):
    before = days(2).fingerprint
    with pytest.raises(sl.InputError, match=message):
        days(3, **options)
    assert sl.load("run").fingerprint == before


def test_only_a_daily_run_changes_in_place():
    with pytest.raises(sl.InputError, match=r"with --days in place.*--init-from"):
        train(rows_of(3), epochs=1, add_columns="slot", out="run")
