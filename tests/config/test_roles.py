"""Which columns are learned from, which labels are refused, and what `peek`, `eval` and `predict` say of them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import command, train, write_csv

import sparseloom as sl

ROWS = 100
rng = np.random.default_rng(0)
TABLE = {"label": rng.integers(2, size=ROWS), "item": rng.integers(9, size=ROWS)}
SECONDS = 1_767_225_600 + rng.integers(86_400, size=ROWS)
QUICK = {"model": "lr", "epochs": 1, "publish_anyway": True}


@pytest.mark.parametrize(
    ("labels", "options"),
    [([1] * ROWS, {}), ([0] * ROWS, {}), ([4.5] * ROWS, {}), (["won"] * ROWS, {"positive": "won"})],
)
def test_a_label_with_one_value_is_refused(labels, options, tmp_path):
    with pytest.raises(sl.InputError, match=r"only one value.*negatives.*--task"):
        train({**TABLE, "label": labels}, out=tmp_path / "run", **QUICK, **options)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_a_declared_task_says_that_the_label_is_meant():
    assert train({**TABLE, "label": [1] * ROWS}, task="binary", **QUICK).step > 0


def test_a_binary_label_with_many_strays_is_refused():
    table = {**TABLE, "label": np.where(np.arange(ROWS) % 10, TABLE["label"], 2)}
    with pytest.raises(sl.InputError, match=r"10 of 100 have other numbers.*--task regression"):
        train(table, **QUICK)
    assert "rmse" in train(table, task="regression", **QUICK).evaluate(table)
    assert train(table, task="binary", on_bad_rows="skip", **QUICK).evaluate(table)["examples"] == 90


@pytest.mark.parametrize("labels", [np.arange(ROWS) % 6, [0] * 79 + [1, *np.arange(20) + 2.5]], ids=["stars", "spend"])
def test_numbers_that_are_now_and_then_0_or_1_are_a_regression(labels):
    table = {**TABLE, "label": labels}
    assert "rmse" in train(table, **QUICK).evaluate(table)


@pytest.mark.parametrize(
    ("name", "cells", "content"),
    [
        ("Rating", TABLE["label"] * 4 + 0.5, "a label's name"),
        ("n", np.arange(ROWS), "row numbers"),
        ("Unnamed: 0", rng.permutation(10 * ROWS)[:ROWS], "row numbers"),
        ("ts", SECONDS // 3600 * 3600, "timestamps"),
        ("seen", SECONDS * 1000, "timestamps"),
        ("event_time", SECONDS + 0.5, "timestamps"),
        ("x", pa.array(SECONDS, pa.timestamp("s", "UTC")), "timestamps"),
        ("dt", ["2026-01-01", "2026-01-02"] * (ROWS // 2), "dates"),
        ("date", [46023, 46024] * (ROWS // 2), "dates"),
    ],
)
def test_a_column_that_would_leak_or_never_recur_is_left_out_unless_named(name, cells, content, tmp_path, caplog):
    path = write_csv(pa.table({**TABLE, name: cells}), tmp_path / "a.csv")
    assert f"ignored ({content})" in command("peek", path)
    assert train(path, **QUICK).fingerprint == train(TABLE, **QUICK).fingerprint
    assert f'"{name}" is left out' in caplog.text
    assert name in train(path, categorical=[name], **QUICK).store
    assert name in train(path, features=["item", name], **QUICK).store


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("user_id", np.arange(ROWS)),
        ("position", np.arange(ROWS) % 10),
        ("day", np.arange(ROWS) % 28),
        ("shop", 1_700_000_000 + np.arange(ROWS) % 7),
        ("released", ["1999-03-31", "1995-12-15"] * (ROWS // 2)),
    ],
)
def test_columns_that_only_look_so_stay(name, cells):
    assert name in train({**TABLE, name: cells}, **QUICK).store


def test_a_folder_s_day_is_left_out_and_its_country_is_not(tmp_path):
    for day in (1, 2):
        folder = tmp_path / f"day={day}" / f"country={day}"
        folder.mkdir(parents=True)
        write_csv(pa.table(TABLE), folder / "a.csv")
    assert set(train(tmp_path, **QUICK).store) == {"item", "country"}


def test_names_with_colons_in_a_sequence():
    table = {"label:float": TABLE["label"], "item_id:token": TABLE["item"], "seen:token_seq": ["1 2", "3"] * 50}
    shared = train(table, sequence="seen:token_seq:item_id:token", separator=" ", **QUICK)
    assert set(shared.store) == {"item_id:token"}
    assert len(train(table, sequence="seen:token_seq", separator=" ", **QUICK).store["seen:token_seq"]) == 3


@pytest.mark.parametrize("purpose", ["weight", "group"])
def test_scoring_without_the_weight_or_the_group_is_refused(purpose, tmp_path):
    table = {**TABLE, "w": 1 + np.arange(ROWS) % 3}
    options = {purpose: "w", "features": "item", **QUICK}
    train(table, out=tmp_path / "run", **options)
    path = write_csv(pa.table(TABLE), tmp_path / "a.csv")
    assert "pass --ignore w" in command("eval", tmp_path / "run", path, code=2)
    assert "examples 100" in command("eval", tmp_path / "run", path, "--ignore", "w")
    with pytest.raises(sl.InputError, match=f'no column "w", which --{purpose} names'):
        train(table, valid=path, **options)


@pytest.mark.parametrize(("item", "price"), [(1, "cheap"), ([1, 2], 1.5), ("1.23457E+11", 1.5)])
def test_predict_advises_no_flag_that_only_train_takes(item, price):
    model = train({**TABLE, "price": rng.random(ROWS)}, **QUICK)
    with pytest.raises(sl.InputError) as error:
        model.predict({"item": [item], "price": [price]})
    assert [word for word in str(error.value).split() if word.startswith("--")] == ["--on-bad-rows"]


def test_peek_and_train_refuse_unnamed_columns_alike(tmp_path):
    (tmp_path / "a.tsv").write_text("1\t5\t0.25\n0\t6\t1.25\n")
    flags = (tmp_path / "a.tsv", "--label", "unnamed column 1")
    refusal = command("peek", *flags, code=2)
    assert "--columns" in refusal
    assert command("train", *flags, "--out", tmp_path / "run", code=2) == refusal


def test_peek_sees_a_column_that_first_appears_late(tmp_path):
    early = '{"label": 0, "item": "' + 200 * "a" + '"}\n'
    (tmp_path / "a.jsonl").write_text(20_000 * early + '{"label": 1, "late": 2}\n')
    assert "late" in command("peek", tmp_path / "a.jsonl")


def test_peek_shows_values_that_python_has_no_object_for(tmp_path):
    odd = {
        "far": pa.array([2**31 - 1] * ROWS, pa.date32()),
        "nanos": pa.array([1] * ROWS, pa.time64("ns")),
        "span": pa.array([2**62] * ROWS, pa.duration("s")),
        "zone": pa.array([1] * ROWS, pa.timestamp("ms", "Mars/Olympus")),
        "bytes": pa.array([b"\xff\x1b"] * ROWS).view(pa.string()),
        "half": pa.array(np.ones(ROWS, np.float16)),
        "nested": pa.array([[[1], [2]]] * ROWS),
    }
    pq.write_table(pa.table({**TABLE, **odd}), tmp_path / "a.parquet")
    train(tmp_path / "a.parquet", ignore="zone,nested", **QUICK)
    shown = command("peek", tmp_path / "a.parquet", "--ignore", "zone,nested")
    assert all(name in shown for name in odd)
    assert "\x1b" not in shown


def test_a_separator_that_no_column_follows_is_refused():
    with pytest.raises(sl.InputError, match=r"--separator is given, but no column holds lists.*--multi"):
        train(TABLE, separator=";", **QUICK)
    with_lists = {**TABLE, "tags": ["a;b", "c;a"] * (ROWS // 2)}
    assert len(train(with_lists, separator=";", **QUICK).store["tags"]) == 3


LABEL = TABLE["label"]
AMOUNTS = rng.normal(size=ROWS).round(3)


@pytest.mark.parametrize(
    ("label", "name", "cells"),
    [
        (LABEL, "was_opened", LABEL),
        (LABEL, "skipped", 1.0 - LABEL),
        (LABEL, "outcome", np.where(LABEL, "bought", "")),
        (LABEL, "event", np.where(LABEL, "click", "view")),
        (LABEL, "label_y", rng.integers(2, size=ROWS)),
        (LABEL, "label.1", rng.integers(2, size=ROWS)),
        (AMOUNTS, "paid", AMOUNTS),
    ],
)
def test_a_copy_of_the_label_is_left_out_unless_it_is_named(label, name, cells, caplog):
    table = {**TABLE, "label": label, name: cells}
    assert set(train(table, **QUICK).store) == {"item"}
    assert f'"{name}" is left out' in caplog.text
    assert set(train(table, features=["item", name], **QUICK).store) == {"item", name}


@pytest.mark.parametrize(
    ("label", "cells"),
    [
        (LABEL, np.where(np.arange(ROWS) < 3, 1 - LABEL, LABEL)),
        (np.arange(ROWS) == 7, np.arange(ROWS) == 7),
        (np.arange(ROWS) * 1.5, [f"user {number}" for number in range(ROWS)]),
    ],
    ids=["a strong feature", "too few positives to tell", "a key beside a label without repeats"],
)
def test_a_feature_that_only_resembles_the_label_stays(label, cells):
    assert "x" in train({**TABLE, "label": label, "x": cells}, **QUICK).store


def test_a_feature_that_tells_the_label_in_words_of_its_own_stays_with_a_warning(caplog):
    assert "colour" in train({**TABLE, "label": LABEL, "colour": np.where(LABEL, "red", "blue")}, **QUICK).store
    assert '"colour" tells "label" without fail' in caplog.text
