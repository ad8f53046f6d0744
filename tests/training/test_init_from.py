"""A run that starts from an old one reads its data as that one did."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import click_table, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store.store import backend_of

STILL = {"lr": 0, "dense_lr": 0, "l2": 0, "init_std": 0}


def rows_of(seed):
    table = click_table(400, seed).rename_columns(["bought", "user", "item", "site", "price"])
    return table.append_column("leak", table["bought"]).append_column("tags", pa.array(["a;b", "b;c"] * 200))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        write_csv(rows_of(number), f"2026-01-0{number}")
    Path("items.csv").write_text("item,genre\n" + "".join(f"item-{n},g{n % 3}\n" for n in range(40)))


def job(out):
    return CheckpointDirectory(out).manifest("latest").run["job"]


OLD = {"label": "bought", "ignore": "leak", "numeric": "site", "multi": "tags", "separator": ";"}


def test_roles_joins_and_eviction_are_kept():
    life = {"max_idle_days": 7, "decay": 0.9, "max_rows": 500, "optimizer": "adam"}
    old = train("{day}", days="2026-01-01", out="old", join="items.csv:item", dim=4, **OLD, **life)
    new = sl.train("{day}", days="2026-01-02", out="new", init_from="old", quiet=True, no_report=True, **STILL)
    np.testing.assert_array_equal(new.predict("2026-01-01"), old.predict("2026-01-01"))
    for key in ("model", "label", "columns", "join", "max_idle_days", "decay", "max_rows"):
        assert job("new")[key] == job("old")[key]
    assert job("new")["optimizer"]["name"] == "adam"


def test_flags_are_laid_over_the_old_job_and_the_summary_is_true(capsys):
    train("2026-01-01", out="old", epochs=1, join="items.csv:item", max_rows=500, **OLD)
    data = rows_of(2).drop_columns("price").append_column("weather", pa.array(["sun", "rain"] * 200))
    changes = {"categorical": "site", "optimizer": "adam", "unset": "join,max-rows"}
    sl.train(data, out="new", init_from="old", epochs=1, no_report=True, **changes)
    summary = {line[:12].strip(): line[12:] for line in capsys.readouterr().err.splitlines()}
    assert (summary["kept"], summary["new state"]) == ("user, item, tags, bias", "user, item, tags")
    assert (summary["fresh"], summary["dropped"], summary["ignored"]) == ("site, weather", "price, genre", "leak")
    assert job("new")["max_rows"] is None


def test_another_label_does_not_make_the_old_one_a_feature():
    train("2026-01-01", out="old", epochs=1, group="user", **OLD)
    data = rows_of(2).append_column("liked", rows_of(3)["bought"])
    train(data, out="new", init_from="old", epochs=1, label="liked", categorical="user")
    assert (job("new")["features"], job("new")["group"]) == (job("old")["features"], "user")


def test_data_that_contradicts_an_old_guess_is_refused():
    train("2026-01-01", out="old", epochs=1, label="bought", ignore="leak,tags")
    data = rows_of(2).set_column(3, "site", rows_of(2)["price"])
    with pytest.raises(sl.InputError, match=r'"site" was taken for ids.*--numeric site'):
        train(data, out="new", init_from="old", epochs=1)
    assert len(train(data, out="new", init_from="old", epochs=1, numeric="site").store["site"]) < 12


def test_no_example_is_shown_counts_that_hold_its_own_label():
    def shows(model):
        return model.store["item"].counts(backend_of(model.store).export("item").ids).show.sum()

    first, second = (400 - rows_of(number)["item"].null_count for number in (1, 2))
    train("{day}", days="2026-01-01", out="old", counts="item", decay=1, **OLD)
    pq.write_table(rows_of(1), "same.parquet")
    shutil.copy("2026-01-01", "2026-01-03")
    assert shows(train("same.parquet", out="converted", init_from="old", epochs=1)) == first
    assert shows(train("{day}", days="2026-01-01", out="replayed", init_from="old")) == first
    assert shows(train("{day}", days="2026-01-03", out="renamed", init_from="old")) == first
    assert shows(train("{day}", days="2026-01-02", out="next", init_from="old")) == first + second
