"""A folder goes by the last `keep` that was given for it."""

import json

import numpy as np
import pytest
from support import click_table, command, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory


@pytest.fixture
def run(tmp_path):
    for day in range(1, 6):
        write_csv(click_table(200, seed=day), tmp_path / f"2026-01-0{day}.csv")
    return tmp_path / "run"


def train_to(day, run, **options):
    train(str(run.parent / "{day}.csv"), days=f"2026-01-01..2026-01-0{day}", out=run, model="lr", **options)


def days_kept(run):
    head = CheckpointDirectory(run).head()
    return [int(head.checkpoints[name].day[-1]) for name in head.lineage(head.latest)]


def test_a_store_that_leaves_keep_out_has_the_folders(tmp_path):
    store = sl.Store()
    store.table("t", 2).push([1], np.ones((1, 2)))
    store.save(tmp_path)
    assert "keep" not in json.loads((tmp_path / "head.json").read_text())
    for _ in range(4):
        store.save(tmp_path, keep=10)

    later = sl.Store()
    later.restore(tmp_path)
    later.save(tmp_path)
    assert len(CheckpointDirectory(tmp_path).head().checkpoints) == 6

    later.save(tmp_path, keep=1)
    later.save(tmp_path)
    assert len(CheckpointDirectory(tmp_path).head().checkpoints) == 1


@pytest.mark.parametrize("later", [{"keep": 20}, {"unset": "keep"}])
def test_a_rollback_does_not_take_keep_back(run, later):
    train_to(1, run, keep=2)
    train_to(3, run, **later)
    command("rollback", f"{run}@2026-01-01")
    undone = CheckpointDirectory(run).head().undone
    train_to(4, run)
    assert days_kept(run) == [4, 3, 2, 1]
    assert CheckpointDirectory(run).head().undone == undone


def test_keep_is_remembered_from_a_command_that_trains_nothing(run):
    train_to(2, run, keep=2)
    train_to(2, run, keep=20)
    train_to(5, run)
    assert days_kept(run) == [5, 4, 3, 2, 1]
