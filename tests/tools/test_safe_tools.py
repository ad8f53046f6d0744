"""The tools lose nothing without a word, and show names as text."""

import numpy as np
import pytest
from support import command

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.store import checkpointing
from sparseloom.store.store import backend_of
from sparseloom.tools import ranges

ESCAPE = "\x1b]0;owned\x07\x9b2J\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store_with(ids, name="t"):
    store = sl.Store()
    store.table(name, 16, sl.optim.SGD(momentum=0.9)).push(ids, np.ones((len(ids), 16)))
    return store


def test_rows_that_agree_merge_without_a_rule():
    store_with([1, 2]).save("a")
    store_with([2, 3]).save("b")
    command("table", "merge", "a", "b", "--out=merged")
    assert CheckpointDirectory("merged").manifest("best").fingerprint == store_with([1, 2, 3]).fingerprint()


def test_no_command_passes_a_names_escape_codes_to_the_terminal():
    for folder, ids in {"a": [1], "b": [2]}.items():
        store = store_with(ids, f"t{ESCAPE}")
        store.dense(f"w{ESCAPE}", np.ones(2))
        checkpointing.save(backend_of(store), CheckpointDirectory(folder), day=f"d{ESCAPE}")
    store = store_with([1])
    checkpointing.save(backend_of(store), CheckpointDirectory("c"), day=f"d{ESCAPE}")
    outputs = [
        command("inspect", "a"),
        command("diff", "a", "b", code=1),
        command("rollback", "a@latest"),
        command("tensornet", "export", "c", "--out=exported"),
    ]
    for output in outputs:
        assert r"\x1b]0;owned\x07\x9b2J\n" in output
        assert output.replace("\n", "").isprintable()


def test_a_tool_that_fails_leaves_what_others_wrote_meanwhile(tmp_path):
    def hash_ranges():
        (tmp_path / "out/notes.txt").write_text("mine")
        raise MemoryError
        yield

    with pytest.raises(MemoryError):
        ranges.write_new("out", hash_ranges(), count=1, step=0, run=None)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]


def test_evicting_every_row_is_a_warning(caplog):
    store_with([1]).save("a")
    command("table", "evict", "a", "--min-show=100", "--out=none")
    assert 'No row of table "t" is left' in caplog.text


def test_an_export_to_tensornet_says_what_it_cannot_hold(caplog):
    store = store_with([1])
    store.dense("w", np.ones(2))
    store.save("a")
    command("tensornet", "export", "a", "--out=exported")
    assert "1 dense parameter(s) are left out" in caplog.text
    assert "without its full optimizer state" in caplog.text
