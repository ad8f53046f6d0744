"""Increments, retention, choosing a checkpoint, and going back."""

import numpy as np
import pytest
from support import command
from support.services import run_script

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import checkpointing
from sparseloom.store.store import backend_of
from sparseloom.tools.summary import summarise

pytestmark = pytest.mark.usefixtures("either_store")


@pytest.fixture
def table(either_store):
    table = sl.Store().table("t", 16, sl.optim.Adagrad(rowwise=True))
    table.push(np.arange(20_000), np.ones((20_000, 16)))
    return table


def touch(table, rows=200):
    table.push(np.random.default_rng(len(table)).choice(20_000, rows, replace=False), np.ones((rows, 16)))
    return table.store.fingerprint()


def fingerprint_of(uri):
    store = sl.Store()
    store.restore(uri)
    return store.fingerprint()


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_an_increment_of_one_row_in_a_hundred_after_ageing_is_under_three_percent(table, tmp_path):
    full = table.store.save(tmp_path / "a")
    touch(table)
    table.age(days=1, decay=0.98)
    increment = table.store.save(tmp_path / "a", incremental=True)
    assert size(tmp_path / "a/checkpoints" / increment) < 0.03 * size(tmp_path / "a/checkpoints" / full)
    table.store.save(tmp_path / "b", incremental=True)
    assert CheckpointDirectory(tmp_path / "b").manifest("latest").base is None
    assert fingerprint_of(tmp_path / "a") == fingerprint_of(tmp_path / "b") == table.store.fingerprint()


def test_increments_follow_new_tables_dense_parameters_restores_and_replaced_rows(table, tmp_path):
    store = table.store
    store.save(tmp_path)
    changes = [
        lambda: store.table("new", 2).push([1], [[1, 2]]),
        lambda: store.dense("w", np.ones((9, 2))).push(np.ones((9, 2))),
        lambda: (touch(table), store.restore(tmp_path), store["new"].assign([5], [[1, 2]])),
        lambda: (store.save(tmp_path / "elsewhere"), touch(table)),
        lambda: backend_of(store).replace("t", backend_of(store).export("t")[:10]),
    ]
    for change, is_increment in zip(changes, [True, True, True, False, False], strict=True):
        change()
        store.save(tmp_path, incremental=True)
        assert (CheckpointDirectory(tmp_path).manifest("latest").base is not None) == is_increment
        assert fingerprint_of(tmp_path) == store.fingerprint()


def test_increments_are_compacted(table, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "MOST_INCREMENTS", 3)
    counts = []
    for rows in [1] * 6 + [12_000] * 4:
        touch(table, rows)
        table.store.save(tmp_path, incremental=True, keep=1)
        counts.append(len(list((tmp_path / "checkpoints").iterdir())))
    assert counts == [1, 2, 3, 4, 1, 2, 3, 4, 1, 2]


def test_the_last_few_are_kept_and_one_can_be_chosen(table, tmp_path):
    saved = [(touch(table), table.store.save(tmp_path / "run", keep=3)) for _ in range(5)]
    assert list(CheckpointDirectory(tmp_path / "run").head().checkpoints) == [name for _, name in saved[2:]]
    assert fingerprint_of(f"{tmp_path}/run@4") == fingerprint_of(f"{tmp_path}/run@{saved[2][1]}") == saved[2][0]
    with pytest.raises(sl.CheckpointError, match=r"no checkpoint for @3. It keeps .*step 4"):
        fingerprint_of(f"{tmp_path}/run@3")
    with pytest.raises(sl.CheckpointError, match="names one checkpoint"):
        table.store.save(f"{tmp_path}/run@4")

    table.store.restore(f"{tmp_path}/run@4")
    branched = touch(table, 7)
    table.store.save(tmp_path / "run", incremental=True, keep=3)
    assert CheckpointDirectory(tmp_path / "run").manifest("latest").parent == saved[2][1]
    assert fingerprint_of(f"{tmp_path}/run@5") == branched
    assert fingerprint_of(f"{tmp_path}/run@{saved[3][1]}") == saved[3][0]


def test_a_damaged_newest_checkpoint_is_named_with_the_way_back(table, tmp_path):
    good, first = table.store.fingerprint(), table.store.save(tmp_path)
    later = [(touch(table), table.store.save(tmp_path, incremental=True))[1] for _ in range(2)]
    bad = next((tmp_path / "checkpoints" / later[0]).glob("*.arrow"))
    bad.write_bytes(bad.read_bytes()[:-1] + b"?")
    advice = f"{bad.name} doesn't match its checksum.*sparseloom rollback {tmp_path}@{first}$"
    for read in (fingerprint_of, summarise):
        with pytest.raises(sl.CheckpointError, match=advice):
            read(tmp_path)
    assert "doesn't match" in command("rollback", f"{tmp_path}@{later[1]}", code=2)
    assert later[1] in command("rollback", f"{tmp_path}@{first}")
    assert fingerprint_of(tmp_path) == good
    assert "undone" in command("inspect", tmp_path)
    assert bad.name in command("inspect", tmp_path, "--verify", code=2)
    with pytest.raises(sl.CheckpointError, match="Another writer"):
        table.store.save(tmp_path)


def test_a_save_does_not_rest_on_a_base_that_has_lost_a_file(table, tmp_path):
    next((tmp_path / "checkpoints" / table.store.save(tmp_path)).glob("*.arrow")).unlink()
    table.store.save(tmp_path, incremental=True)
    assert fingerprint_of(tmp_path) == table.store.fingerprint()


def test_changes_outlive_a_save_that_fails(table, tmp_path, monkeypatch):
    table.store.save(tmp_path)
    touch(table)
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointDirectory, "publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            table.store.save(tmp_path, incremental=True)
    table.store.save(tmp_path, incremental=True)
    assert fingerprint_of(tmp_path) == table.store.fingerprint()


@pytest.mark.parametrize("either_store", ["in process"], indirect=True)
def test_sigkill_at_a_hundred_moments_of_saving_always_leaves_a_whole_checkpoint(tmp_path):
    assert int(run_script("killed_saves.py", tmp_path, 100).stdout) > 10
