"""Day-by-day training, and starting from an old model."""

import json
import shutil
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, click_table, command, stored, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory

LOGS = "logs/{day}/part-*"
JOB = {"batch_size": 110, "slice_size": 20, "dim": 4}
LIFE = {"min_show": 0.9, "max_idle_days": 2, "decay": 0.5, "admit_after": 2, "max_rows": 150, "dtype": "float16"}


def day(number):
    return f"2026-01-{number:02d}"


def rows_of(number, count=500):
    """With visitors that come for a few days and then never again."""
    visitors = np.random.default_rng(number).integers(100 * number, 100 * number + 250, count)
    return click_table(count, seed=number).append_column("visitor", pa.array(visitors))


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(1, 8):
        (folder := tmp_path / "logs" / day(number)).mkdir(parents=True)
        write_csv(rows_of(number)[:200], folder / "part-0")
        pq.write_table(rows_of(number)[200:], folder / "part-1")
        (folder / "_SUCCESS").touch()


def days(first, last, out="run", **options):
    return train(LOGS, **{"days": f"{day(first)}..{day(last)}", "out": out, **JOB, **options})


def record(out="run"):
    return CheckpointDirectory(out).manifest("latest").run


def test_seven_days_in_one_run_equal_seven_runs_on_any_layouts():
    options = {**LIFE, "counts": "item", "model": "deepfm", "hidden": 8}
    whole = days(1, 7, "whole", **options)
    for number, layout in enumerate([{}, {"shards": 2}, {}, {"threads": 3}, {"shards": 3}, {}, {}], 1):
        last = days(number, number, **options, **layout)
    assert last.fingerprint == whole.fingerprint == days(1, 7, "many", workers=2, shards=2, **options).fingerprint
    assert record()["days"] == record("whole")["days"] == record("many")["days"]
    assert 100 < len(whole.store["visitor"]) <= 150
    assert min(stored(whole.store["visitor"])) >= 400
    assert any(kept.base for kept in CheckpointDirectory("run").head().checkpoints.values())


def test_each_day_is_scored_then_trained_on_once_then_aged():
    before, after = days(1, 2, decay=0.5), days(1, 3)
    *_, third = record()["days"]
    assert third["scores"] == before.evaluate(f"logs/{day(3)}")
    assert (third["rows"], [each["name"] for each in third["files"]]) == (
        500,
        [f"logs/{day(3)}/part-{n}" for n in (0, 1)],
    )
    expected = np.zeros((2, 600))
    for rows in map(rows_of, (1, 2, 3)):
        expected = (expected + [np.bincount(rows["visitor"], each, 600) for each in (None, rows["click"])]) / 2
    np.testing.assert_array_equal(after.store["visitor"].counts(np.arange(600))[:2], expected)
    assert sl.load(f"run@{day(2)}").fingerprint == before.fingerprint
    assert day(3) in command("inspect", "run")


def test_old_days_are_not_needed_and_later_ones_may_have_other_rates_and_batches():
    first = days(1, 2)
    shutil.rmtree(f"logs/{day(1)}")
    assert days(1, 2).fingerprint == first.fingerprint
    third = days(1, 3, batch_size=250, lr=0.5, dense_lr=0, frozen="user")
    assert (third.step, third.store["item"].optimizer.lr) == (first.step + 2, 0.5)
    assert stored(third.store["user"]) == stored(first.store["user"])
    assert_same_bits(third.store.dense("bias").pull(), first.store.dense("bias").pull())
    fourth = train(LOGS, days=date(2026, 1, 4), out="run")
    assert (fourth.step, fourth.store["item"].optimizer.lr) == (third.step + 2, 0.5)
    assert train(None, config="run/settings.toml", out="run", days=day(5)).step == fourth.step + 2
    for change, message in [
        ({"dim": 5}, "--dim was 4"),
        ({"ignore": "site"}, "--ignore"),
        ({"optimizer": "adam"}, "Adam"),
    ]:
        with pytest.raises(sl.InputError, match=f"{message}.*--init-from"):
            days(1, 6, **change)


def test_a_half_done_day_resumes_while_the_last_whole_one_is_served():
    first, half = days(1, 1), days(1, 3, max_steps=7)
    assert (half.fingerprint, CheckpointDirectory("run").manifest("latest").step) == (first.fingerprint, 7)
    with pytest.raises(sl.InputError, match=f"{day(2)} is half done, and --batch-size was 110.*--backfill {day(2)}"):
        days(1, 3, batch_size=50)
    shutil.move(f"logs/{day(2)}/part-0", "aside")
    with pytest.raises(sl.InputError, match="have changed since it was begun"):
        days(1, 3)
    shutil.move("aside", f"logs/{day(2)}/part-0")
    assert days(1, 3).fingerprint == days(1, 3, "whole").fingerprint


def test_a_bad_day_can_be_undone():
    days(1, 4, **LIFE)
    with pytest.raises(sl.InputError, match=f"--backfill {day(3)} --skip-days {day(3)} --out run"):
        days(1, 5, skip_days=day(3), **LIFE)
    assert day(4) in command("rollback", f"run@{day(2)}")
    mended = days(1, 5, skip_days=day(3), **LIFE)
    assert mended.fingerprint == days(1, 5, "clean", skip_days=day(3), **LIFE).fingerprint
    assert [each["skipped"] for each in record()["days"]] == [False, False, True, False, False]


def test_a_missing_day_is_an_error_unless_skipped(tmp_path):
    shutil.rmtree(f"logs/{day(2)}")
    (tmp_path / f"logs/{day(4)}/_SUCCESS").unlink()
    with pytest.raises(sl.InputError, match=f"{day(2)} is missing: nothing matches"):
        days(1, 3)
    with pytest.raises(sl.InputError, match=f"{day(4)} has no _SUCCESS"):
        days(3, 4, require_success=True)
    days(1, 4, skip_missing=True, require_success=True)
    assert [each["day"] for each in record()["days"]] == [day(1), day(2), day(3)]
    with pytest.raises(sl.InputError, match=f"{day(4)} hasn't been trained on"):
        days(5, 5)


def test_hours_work_the_same_way(tmp_path):
    for number, name in enumerate(["20260131/22", "20260131/23", "20260201/00"]):
        (tmp_path / name).mkdir(parents=True)
        write_csv(rows_of(10 * number), tmp_path / name / "log.csv")
    flags = ["{day:%Y%m%d}/{hour}", "--days=2026-01-31T22..2026-02-01T00", "--model=lr", "--out=run", "--keep=2"]
    assert "1,500 examples" in command("train", *flags)
    assert sl.load("run").store["visitor"].counts(rows_of(0)["visitor"][0].as_py()).idle_days == 3 / 24
    assert sl.load("run@2026-01-31T23").step < sl.load("run").step


def test_async_workers_go_from_day_to_day():
    loose, exact = days(1, 3, workers=2, mode="async"), days(1, 3, "exact")
    assert_same_bits(*(each.store["visitor"].counts(np.arange(600)) for each in (loose, exact)))


def test_counts_tell_of_ids_whose_rows_do_not(tmp_path):
    rng = np.random.default_rng(0)
    rates = rng.beta(0.5, 1, 300)
    for number in range(1, 5):
        ids = rng.integers(300, size=4000)
        pq.write_table(pa.table({"click": rng.random(4000) < rates[ids], "ad": ids}), tmp_path / day(number))
    options = {"days": f"{day(1)}..{day(4)}", "model": "lr", "columns": {"ad": {"optimizer": {"lr": 0}}}}
    train("{day}", out="with", counts="ad", **options), train("{day}", out="without", **options)
    assert record("with")["days"][-1]["scores"]["auc"] > 0.8 > 0.55 > record("without")["days"][-1]["scores"]["auc"]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("logs/*/part-*", {"days": day(1)}, "must hold {day}"),
        (LOGS, {"days": "2026-1-1"}, "not a day"),
        (LOGS, {"days": "2026-02-30"}, "not a day"),
        (LOGS, {"days": f"{day(2)}..{day(1)}"}, "must go forwards"),
        (LOGS, {"days": f"{day(1)}T00"}, "needs {hour}"),
        (LOGS, {"days": day(1), "epochs": 2}, "trained on once"),
        (LOGS, {"days": day(1), "skip_days": day(1)}, "nothing to train on"),
        (LOGS, {"days": day(1), "frozen": "user"}, "--init-from"),
        (LOGS, {"days": day(1), "counts": "usr"}, 'Did you mean "user"'),
        (LOGS, {"days": day(1), "evict_both": True}, "needs both"),
        (LOGS, {"days": day(1), "schedule": "cosine"}, "when to end"),
        (LOGS, {"days": day(1), "max_idle_days": 0.5}, "would leave none"),
        (LOGS, {}, "--days FIRST..LAST"),
        (f"logs/{day(1)}", {"min_show": 0}, "--min-show goes with --days"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(sl.InputError, match=message):
        train(data, out="run", **options)
    assert CheckpointDirectory("run").head().latest is None


def test_init_from_keeps_tables_by_name_and_moves_each_columns_weights(capsys):
    old = train(rows_of(1, 3000), out="old", model="deepfm", dim=4, hidden=12, epochs=2, features="site,user,price")
    still = {"lr": 0, "dense_lr": 0, "l2": 0, "init_std": 0, "epochs": 1}
    data = rows_of(2).set_column(3, "site", pa.nulls(500, pa.int64()))
    new = sl.train(data, out="new", init_from="old", features="price,item,user", **still)
    np.testing.assert_allclose(new.predict(data), old.predict(data), atol=1e-6)
    report = dict(line.split(maxsplit=1) for line in capsys.readouterr().err.splitlines())
    assert report["kept"].startswith("price, user")
    assert (report["fresh"], report["dropped"], report["rearranged"]) == ("item", "site", "deep.0.weight")
    with pytest.raises(sl.InputError, match="began from old"):
        sl.train(data, out="new", init_from="other")
    shutil.rmtree("old")
    assert (
        sl.train(data, out="new", init_from="old", features="price,item,user", **{**still, "epochs": 2}).step > new.step
    )


def test_init_from_takes_imported_vectors_and_refuses_another_dim(tmp_path):
    (tmp_path / "vectors").write_text("item-1 1 2 3 4\nitem-2 0.5 0 0 0\n")
    command("table", "import", "vectors", "--table=item", "--out=imported")
    model = days(1, 2, init_from="imported", frozen="item", optimizer="adam", min_show=5, max_rows=1)
    assert sorted(row[1] for row in stored(model.store["item"]).values()) == [[0.5, 0, 0, 0], [1, 2, 3, 4]]
    with pytest.raises(sl.InputError, match='table "item" has dim 4, not 8'):
        days(1, 2, "other", init_from="imported", dim=8)
    assert CheckpointDirectory("other").head().latest is None


def test_diff_says_whether_and_where_runs_part(clicks):
    base = {"epochs": 1, "batch_size": 100}
    train(clicks, out="a", **base), train(clicks, out="b", threads=3, **base)
    assert command("diff", "a", "b").startswith("identical")
    train(clicks, out="c", no_shuffle=True, **base)
    train(clicks, out="d", no_shuffle=True, schedule="linear,steps=3", **base)
    found = json.loads(command("diff", "c", "d", "--json", code=1))
    assert (found["agreed_to"], found["parted_at"], list(found["settings"])) == (2, 3, ["schedule"])
    rows = [stored(sl.load(name).store["user"]) for name in "cd"]
    assert found["tables"]["user"]["changed"] == sum(rows[0][key] != rows[1][key] for key in rows[0])
    assert "setting no_shuffle: false and true" in command("diff", "a", "c", code=1)
    assert "doesn't exist" in command("diff", "a", "nowhere", code=2)


def test_a_skipped_day_does_not_pass_for_the_best():
    options = {"valid": f"logs/{day(7)}", "max_idle_days": 1}
    assert days(1, 2, **options).fingerprint == days(1, 3, skip_days=day(3), **options).fingerprint


def test_later_days_see_new_rows_of_a_joined_file(tmp_path):
    for last, rows in ((1, "item-1,a\n"), (2, "item-1,a\nitem-2,b\n")):
        (tmp_path / "items.csv").write_text("item,genre\n" + rows)
        assert len(days(1, last, join="items.csv:item").store["genre"]) == last


def test_taking_back_a_rollback_takes_back_its_history():
    second, third = days(1, 2).fingerprint, (days(1, 3), CheckpointDirectory("run").head().latest)[1]
    command("rollback", f"run@{day(1)}")
    days(1, 3, skip_days=day(2))
    command("rollback", f"run@{third}")
    assert sl.load(f"run@{day(2)}").fingerprint == second


def test_an_hourly_run_keeps_the_ends_of_days(tmp_path):
    for name in ("2026-01-01-23", "2026-01-02-00", "2026-01-02-01", "2026-01-02-02"):
        write_csv(rows_of(1, 50), tmp_path / name)
    train("{day}-{hour}", days=f"{day(1)}T23..{day(2)}T02", out="run", keep=1)
    assert CheckpointDirectory(f"run@{day(1)}").manifest("best").day == f"{day(1)}T23"
