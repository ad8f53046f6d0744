"""--history in runs. A history that is sent wins, so a plain Python one shows what the model was given."""

import copy
import json
import runpy
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support.logs import event_log, histories, with_histories
from support.served import predict, serving
from support.thread_engine import on_threads

import sparseloom as sl
from sparseloom import notices
from sparseloom.config.resolved import InputConfig
from sparseloom.data.histories import sorting
from sparseloom.export.exporter import export
from sparseloom.inference.model import scorer_of
from sparseloom.tools.rollback import rollback

JOB = {"model": "fm", "quiet": True, "no_report": True, "publish_anyway": True, "threads": 1}
HISTORY = {"history": "item:user", "time": "ts"}
LOG = event_log(1500, blanks=0.02)
LATER = event_log(300, seed=1, users=50, times=range(300, 330), blanks=0.02)
DAYS = [event_log(200, day, times=range(10 * day, 10 * day + 10)) for day in range(1, 7)]


def assert_sees(model, log, earlier, **options):
    expected = model.predict(with_histories(log, earlier, **options))
    np.testing.assert_array_equal(model.predict(log), expected)
    nothing = pa.array([[]] * len(log), pa.list_(pa.int64()))
    assert not np.array_equal(model.predict(log.append_column("item:history", nothing)), expected)


def shared_files(run):
    return {path.name: path.stat().st_ino for path in (run / "attachments").iterdir()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    pq.write_table(LOG, folder / "log.parquet", row_group_size=400)
    pq.write_table(LATER, folder / "later.parquet")
    for number, day in enumerate(DAYS, 1):
        pq.write_table(day, folder / f"2026-01-0{number}.parquet")
    return folder


@pytest.fixture(scope="module")
def run(files):
    sl.train(files / "log.parquet", out=files / "run", valid=files / "later.parquet", epochs=2, **HISTORY, **JOB)
    return files / "run"


def daily(files, out, last, **settings):
    days = f"2026-01-01..2026-01-0{last}"
    return sl.train(str(files / "{day}.parquet"), out=out, days=days, **(HISTORY | JOB | settings))


@pytest.mark.parametrize("timed", [True, False])
def test_training_is_that_on_histories_made_beforehand(timed):
    order = {"time": "ts"} if timed else {"ignore": "ts"}
    settings = JOB | order | {"epochs": 1, "categorical": "user,item", "l2": 0}
    sequences = ["item:history:item", "item:history:click:item"]
    expected = sl.train(with_histories(LOG, timed=timed), sequence=sequences, pad="none", **settings)
    model = sl.train(LOG, history="item:user", **settings)

    assert model.fingerprint == expected.fingerprint
    assert_sees(model, LOG, [], timed=timed)
    assert_sees(model, LATER, [LOG], timed=timed)


def test_no_label_leaks_through_a_history():
    """Each item comes once to each user, so a row would give its label away by being among its own clicks."""
    rng = np.random.default_rng(0)
    pairs = rng.permutation(300 * 12)
    log = pa.table({"user": pairs // 12, "item": pairs % 12, "click": rng.integers(2, size=len(pairs))})
    model = sl.train(log[:2400], history="item:user", cross=[["item", "item:history:click"]], epochs=2, **JOB)
    assert abs(model.evaluate(log[2400:])["auc"] - 0.5) < 0.06

    flipped = log.set_column(2, "click", pa.array(np.append(log["click"][:3000], 1 - log["click"][3000:].to_numpy())))
    before, after = model.predict(log[2400:]), model.predict(flipped[2400:])
    np.testing.assert_array_equal(before[:601], after[:601])
    assert not np.array_equal(before, after)


def test_validation_sees_the_training_log_and_itself(run):
    model = sl.load(run)
    [validation] = [line for line in model.history if line["kind"] == "validation" and line["step"] == model.step]
    assert validation["loss"] == pytest.approx(model.evaluate(with_histories(LATER, [LOG]))["logloss"], rel=1e-6)
    assert model.evaluate(LATER) == model.evaluate(with_histories(LATER, [LOG]))


def test_candidates_see_the_stored_events_and_not_each_other(run):
    candidates = LATER.select(["user", "item"])
    now = candidates.append_column("ts", pa.array([1000] * len(LATER)))
    expected = with_histories(now, [LOG]).drop_columns("ts")
    model = sl.load(run)
    np.testing.assert_array_equal(model.predict(candidates), model.predict(expected))
    with_blank_times = candidates.append_column("ts", pa.nulls(len(LATER), pa.int64()))
    np.testing.assert_array_equal(model.predict(with_blank_times), model.predict(expected))

    untimed = sl.train(LOG.drop_columns("ts"), history="item:user", epochs=1, **JOB)
    alone = [untimed.predict(candidates[row : row + 1])[0] for row in range(0, 300, 30)]
    np.testing.assert_array_equal(untimed.predict(candidates)[::30], alone)


def test_a_log_without_its_labels_still_has_its_items(run):
    unlabelled = LATER.drop_columns("click").filter(LATER["ts"].is_valid())
    assert_sees(sl.load(run), unlabelled, [LOG])
    unknown = unlabelled.append_column("click", pa.array(["later"] * len(unlabelled)))
    np.testing.assert_array_equal(sl.load(run).predict(unknown), sl.load(run).predict(unlabelled))


def test_eval_needs_the_time(run):
    with pytest.raises(sl.InputError, match='no column "ts"'):
        sl.load(run).evaluate(LOG.drop_columns("ts"))


def test_a_request_gets_the_stored_history_unless_it_sends_one(run):
    def by_file(**row):
        return pytest.approx(sl.load(run).predict(pa.Table.from_pylist([row]))[0], abs=1e-7)

    now = pa.table({"user": [3], "item": [5], "ts": [100]})
    [earlier] = histories(now, [LOG])
    instances = [
        {"item": 5},
        {"item": 5, "item:history": [1, 2]},
        {"item": 5, "item:history": []},
        {"item": 5, "ts": 100},
        {"item": 5, "user": "stranger"},
    ]
    with serving(run) as client:
        answers = predict(client, instances, context={"user": 3})["predictions"]
        many = predict(client, [{"item": 5, "item:history": "1|2"}, {"item": 5}] * 400, context={"user": 3})
        refused = client.post("/v1/predict", json={"instances": [{"item": 5, "user": 3, "ts": "soon"}]})

    assert len(set(answers)) == 5
    assert answers[0] == by_file(user=3, item=5)
    assert answers[1] == by_file(user=3, item=5, **{"item:history": [1, 2]})
    assert answers[3] == by_file(user=3, item=5, ts=100, **{"item:history": earlier})
    assert many["predictions"][-2:] == [answers[1], answers[0]]
    assert refused.status_code == 422
    assert "instances[0].ts" in refused.text


def test_an_export_has_the_histories(run, tmp_path):
    export(run, tmp_path)
    candidates = LATER.select(["user", "item"])
    exported = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "onnx_predict.py"))["Model"](tmp_path)
    np.testing.assert_allclose(
        exported.predict(candidates.to_pylist())[:, 0], sl.load(run).predict(candidates), atol=1e-5
    )


def test_a_history_doesnt_multiply_the_penalty_on_its_items(run):
    job = scorer_of(sl.load(run)).job
    tables = InputConfig.of(job).tables
    assert (tables["user"].l2, tables["item"].l2) == (job.l2, job.l2 / 50)


def test_a_linear_model_weighs_an_item_otherwise_in_a_history():
    model = sl.train(LOG, epochs=1, **HISTORY, **(JOB | {"model": "lr"}))
    assert set(model.store) == {"user", "item", "item:history", "item:history:click"}


def test_a_resume_has_the_same_bits_and_writes_no_history_again(files, run, tmp_path):
    settings = {"out": tmp_path, "valid": files / "later.parquet", "epochs": 2, **HISTORY, **JOB}
    sl.train(files / "log.parquet", max_steps=5, **settings)
    written = shared_files(tmp_path)
    (tmp_path / ".events").mkdir()
    (tmp_path / ".events" / "of a killed command").touch()

    assert sl.train(files / "log.parquet", **settings).fingerprint == sl.load(run).fingerprint
    assert shared_files(tmp_path) == written
    assert not list(tmp_path.glob(".*events"))


def test_the_settings_reproduce_the_run_and_are_inherited(files, tmp_path):
    sections = {"item:history:click": {"length": 3}}
    settings = {
        "ignore": ["item:history", "user"],
        "columns": sections,
        "cross": "item,item:history:click",
        "epochs": 1,
        **HISTORY,
        **JOB,
    }
    model = sl.train(files / "log.parquet", out=tmp_path / "a", **settings)
    names = [feature.name for feature in scorer_of(model).schema.features]
    assert names == ["item", "item:history:click", "item*item:history:click"]
    again = sl.train(config=tmp_path / "a" / "settings.toml", out=tmp_path / "b", **JOB)
    assert again.fingerprint == model.fingerprint

    heir = sl.train(LATER, init_from=tmp_path / "a", epochs=1, **JOB)
    assert scorer_of(heir).schema.features == scorer_of(model).schema.features


@pytest.mark.parametrize("order", [{}, {"time": None, "ignore": "ts"}])
def test_days_carry_their_histories_through_stops_and_a_rollback(order, files, tmp_path):
    timed = not order
    settings = {"valid": files / "later.parquet", **order}
    whole = daily(files, tmp_path / "whole", 6, **settings)
    assert_sees(whole, LATER, DAYS, timed=timed)
    assert_sees(whole, DAYS[-1], DAYS[:-1], timed=timed)
    last = [line for line in whole.history if line["kind"] == "validation"][-1]
    assert last["loss"] == pytest.approx(whole.evaluate(LATER)["logloss"], rel=1e-6)

    out = tmp_path / "stopped"
    daily(files, out, 6, max_steps=whole.step // 2 + 2, **settings)
    assert_sees(sl.load(out), LATER, DAYS[:3], timed=timed)
    daily(files, out, 5, **settings)
    rollback(f"{out}@2026-01-02")
    assert_sees(sl.load(out), LATER, DAYS[:2], timed=timed)
    assert daily(files, out, 6, **settings).fingerprint == whole.fingerprint


def test_a_day_that_is_written_anew_is_still_the_same_day(files, tmp_path):
    for path in files.glob("2026-*"):
        shutil.copy(path, tmp_path)
    daily(tmp_path, tmp_path / "run", 3)
    pq.write_table(DAYS[1], tmp_path / "2026-01-02.parquet", compression="zstd")
    assert_sees(daily(tmp_path, tmp_path / "run", 4), LATER, DAYS[:4])


def test_idle_users_are_forgotten_and_unused_files_removed(tmp_path):
    for day in range(1, 10):
        log = event_log(100, day, users=5, times=range(10 * day, 10 * day + 10))
        users = pa.array(log["user"].to_numpy() + 100 * day)
        pq.write_table(log.set_column(0, "user", users), tmp_path / f"2026-01-0{day}.parquet")
    model = daily(tmp_path, tmp_path / "run", 9, max_idle_days=1, keep=1)

    history = scorer_of(model).schema.histories[0]
    days_known = {user // 100 for user in history.users(100).tolist()}
    assert {7, 8, 9} <= days_known <= {6, 7, 8, 9}
    [head] = json.loads((tmp_path / "run" / "head.json").read_text())["checkpoints"].values()
    assert set(shared_files(tmp_path / "run")) == set(head["files"])


def test_a_new_run_takes_over_the_old_ones_histories(files, run, tmp_path):
    shutil.copytree(run, tmp_path / "old")
    model = sl.train(LATER, out=tmp_path / "new", init_from=tmp_path / "old", time="ts", epochs=1, **JOB)
    shutil.rmtree(tmp_path / "old")
    assert model.step
    assert_sees(sl.load(tmp_path / "new"), event_log(100, 5, times=range(400, 410)), [LOG, LATER])


def test_an_update_adds_its_rows_unless_it_fails(run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    model = sl.load(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    latest = event_log(100, 5, times=range(400, 410))
    with pytest.raises(sl.InputError, match="not 0 or 1"):
        model.update(LATER.set_column(3, "click", pa.array([1] * 299 + [7])))
    assert_sees(model, latest, [LOG])

    model.update(LATER).save(tmp_path / "saved")
    for updated in (model, copy.deepcopy(model), sl.load(tmp_path / "saved")):
        assert_sees(updated, latest, [LOG, LATER])


def test_workers_and_shards_give_the_same_bits(files, run, tmp_path, monkeypatch):
    on_threads(monkeypatch)
    monkeypatch.setattr(sorting, "SORTED_AT_ONCE", 200)
    monkeypatch.setattr(sorting, "SORTS_PER_FILE", 3)
    layout = {"workers": 2, "shards": 2}
    settings = {"valid": files / "later.parquet", "epochs": 2, **HISTORY, **JOB, **layout}
    model = sl.train(files / "log.parquet", out=tmp_path / "run", **settings)
    assert model.fingerprint == sl.load(run).fingerprint
    assert daily(files, tmp_path / "a", 4, **layout).fingerprint == daily(files, tmp_path / "b", 4).fingerprint

    model = sl.load(run).update(DAYS[0])
    np.testing.assert_array_equal(model.predict(files / "later.parquet", **layout), model.predict(LATER))


def test_the_items_may_come_from_a_joined_file(tmp_path):
    pq.write_table(pa.table({"item": range(60), "genre": [item % 7 for item in range(60)]}), tmp_path / "items.parquet")
    join = f"{tmp_path / 'items.parquet'}:item"
    model = sl.train(LOG, out=tmp_path / "run", join=join, history="genre:user", time="ts", epochs=1, **JOB)
    genres = [[item % 7 for item in history] for history in histories(LATER, [LOG])]
    sent = LATER.append_column("genre:history", pa.array(genres))
    np.testing.assert_array_equal(model.predict(LATER), model.predict(sent))
    with serving(tmp_path / "run") as client:
        answer = predict(client, [{"user": 3, "item": 5}])["predictions"]
    assert answer == pytest.approx(model.predict(pa.table({"user": [3], "item": [5]})), abs=1e-7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"history": "item"}, "Give two columns"),
        ({"history": "item:item"}, "Give two columns"),
        ({"history": "itme:user"}, 'no column "itme", which --history names. Did you mean "item"'),
        ({"history": "item:user,item:ts"}, "twice"),
        ({"history": "click:user"}, "both --label and --history"),
        ({"history": "item:user", "numeric": "item"}, "one id a row"),
        ({"history": "item:user", "ignore": "item:history,item:history:click"}, "without a column"),
        ({"history": "item:user", "task": "regression", "features": "item,item:history:click"}, "only a binary"),
    ],
)
def test_a_wrong_flag_is_refused(settings, message):
    with pytest.raises(sl.InputError, match=message):
        sl.train(LOG, **settings, **JOB)


def test_rows_that_a_timestamp_shows_to_be_out_of_order_are_refused():
    seconds = 1_700_000_000 + 977 * np.random.default_rng(0).permutation(len(LOG))
    log = LOG.drop_columns("ts").append_column("timestamp", pa.array(seconds))
    with pytest.raises(sl.InputError, match="Pass --time timestamp"):
        sl.train(log, history="item:user", epochs=1, **JOB)
    by_user = log.sort_by([("user", "ascending"), ("timestamp", "ascending")])
    assert sl.train(by_user, history="item:user", epochs=1, **JOB).step
    assert sl.train(log, history="item:user", ignore="timestamp", epochs=1, **JOB).step


def test_a_time_shows_that_too_where_it_is_a_feature_but_a_duration_does_not():
    with pytest.raises(sl.InputError, match="Pass --time ts"):
        sl.train(LOG, history="item:user", epochs=1, **JOB)
    ctimes = pa.array([time.asctime(time.gmtime(1_700_000_000 + 977 * (ts or 0))) for ts in LOG["ts"].to_pylist()])
    with pytest.raises(sl.InputError, match="Pass --time time"):
        sl.train(LOG.drop_columns("ts").append_column("time", ctimes), history="item:user", epochs=1, **JOB)
    assert sl.train(LOG.rename_columns({"ts": "time"}), history="item:user", epochs=1, **JOB).step


def test_without_times_a_shuffled_sample_of_the_training_log_is_warned_of():
    model = sl.train(LOG, history="item:user", ignore="ts", epochs=1, **JOB)
    sample = LOG.take(np.random.default_rng(0).permutation(len(LOG))[:300])
    for rows, is_warned_of in ((sample, True), (LOG[200:500], False), (LATER, False)):
        with notices.collected(shown=False) as said:
            model.evaluate(rows)
        assert any("in its own history" in text for text in said) == is_warned_of


def test_empty_histories_are_warned_of():
    with notices.collected(shown=False) as said:
        sl.train(LOG.set_column(0, "user", pa.array(range(len(LOG)))), epochs=1, **HISTORY, **JOB)
    assert any('"item:history" is empty' in text for text in said)


def test_a_file_without_a_header_or_labels_keeps_its_time(tmp_path):
    def without_header(log):
        pa.csv.write_csv(log, tmp_path / "log.csv", pa.csv.WriteOptions(include_header=False))
        return tmp_path / "log.csv"

    model = sl.train(without_header(LOG), columns="user,item,ts,click", epochs=1, **HISTORY, **JOB)
    unlabelled = LATER.drop_columns("click")
    np.testing.assert_array_equal(model.predict(without_header(unlabelled)), model.predict(unlabelled))


def test_batches_of_a_later_log_go_on_from_the_earlier_one():
    first = sl.batches(LOG, history="item:user", ignore="ts")
    [batch] = sl.batches(LATER, like=first, shuffle=False, batch_size=len(LATER))
    expected = [item for history in histories(LATER, [LOG], timed=False) for item in history]
    assert batch["item:history"].ids.tolist() == expected


def test_a_rollback_checks_the_histories(files, tmp_path):
    daily(files, tmp_path, 2)
    for path in (tmp_path / "attachments").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(sl.CheckpointError, match="doesn't match its checksum"):
        rollback(f"{tmp_path}@2026-01-01")
