"""Which files a resume reads when it names none, after the run or its project has moved."""

import os
import shutil
from pathlib import Path

import pytest
from support import click_table, command, summary, write_csv

import sparseloom as sl

QUICK = ["--model=lr", "--no-report", "--publish-anyway"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")


def write_day(folder, examples):
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_csv(click_table(examples, seed=examples), Path(folder, "part-0.csv"))


def examples_by_day(run):
    return [day["rows"] for day in summary(run)["days"]]


@pytest.mark.parametrize(("pattern", "prefix"), [("{day}", "2026-01-0"), ("{day:%Y/%m%d}", "2026/010")])
def test_a_copied_project_trains_on_its_own_logs(pattern, prefix, tmp_path, caplog):
    write_day(f"logs/{prefix}1", 600)
    write_day(f"logs/{prefix}2", 700)
    command("train", f"logs/{pattern}/part-*", "--days=2026-01-01", "--out=run", *QUICK)
    os.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    write_day(f"logs/{prefix}2", 900)

    command("train", "--days=2026-01-02", "--out=run")
    assert examples_by_day("run") == [600, 900]
    assert f"it reads {tmp_path / 'new' / 'logs'}" in caplog.text


def test_a_renamed_project_keeps_its_data_its_validation_and_its_joins(tmp_path):
    write_csv(click_table(600), "train.csv")
    write_csv(click_table(300, seed=1), "valid.csv")
    Path("items.csv").write_text("item,genre\n" + "".join(f"item-{n},g{n % 3}\n" for n in range(40)))
    flags = ["train.csv", "--valid=valid.csv", "--join=items.csv:item", "--epochs=2", *QUICK]
    command("train", *flags, "--out=whole")
    command("train", *flags, "--out=runs/a", "--max-steps=3")

    os.chdir(tmp_path)
    Path("old").rename("new")
    command("train", "--out=new/runs/a", "--max-steps=6")
    Path("new").rename("newer")
    command("train", "--out=newer/runs/a")
    assert summary("newer/runs/a@latest")["fingerprint"] == summary("newer/whole@latest")["fingerprint"]


def test_a_run_that_has_moved_alone_reads_where_it_did_and_says_so(tmp_path, capsys):
    write_day("logs/2026-01-01", 600)
    write_day("logs/2026-01-02", 700)
    command("train", "logs/{day}/part-*", "--days=2026-01-01", "--out=run", *QUICK)
    run = Path("run").rename(tmp_path / "run")

    sl.train(out=run, days="2026-01-02")
    assert examples_by_day(run) == [600, 700]
    assert str(tmp_path / "old" / "logs") in capsys.readouterr().err


def test_an_absolute_path_stays(tmp_path):
    write_day("logs/2026-01-01", 600)
    write_day("logs/2026-01-02", 700)
    command("train", tmp_path / "old/logs/{day}/part-*", "--days=2026-01-01", "--out=run", *QUICK)
    os.chdir(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    write_day("logs/2026-01-02", 900)

    command("train", "--days=2026-01-02", "--out=run")
    assert examples_by_day("run") == [600, 700]
