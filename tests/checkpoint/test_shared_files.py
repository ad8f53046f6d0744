"""Files that are written once for all of a run's checkpoints."""

import pytest

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.shared_files import SharedFile
from sparseloom.errors import CheckpointError
from sparseloom.store import checkpointing
from sparseloom.store.store import backend_of


@pytest.fixture
def save(tmp_path):
    store = sl.Store()
    store.table("t", 4)

    def with_files(*contents):
        run = {"files": [SharedFile.write(tmp_path, [content]) for content in contents]}
        checkpointing.save(backend_of(store), CheckpointDirectory(tmp_path / "run"), run, keep=2)
        return {path.read_bytes(): path for path in (tmp_path / "run" / "attachments").iterdir()}

    return with_files


def test_a_file_is_written_once_and_goes_with_the_last_checkpoint_that_needs_it(save, tmp_path):
    first = save(b"old", b"kept", b"kept")
    [held, *_] = CheckpointDirectory(tmp_path / "run").manifest("latest").run["files"]
    held.open()
    assert len(list((tmp_path / "run" / "attachments").iterdir())) == 2
    assert save(b"kept", b"new").keys() == {b"old", b"kept", b"new"}

    last = save(b"kept")
    assert last.keys() == {b"kept", b"new"}
    assert last[b"kept"] == first[b"kept"]
    assert b"".join(held.blocks(2)) == b"old"


def test_a_killed_saves_file_is_removed_and_nobody_elses(save, tmp_path):
    folder = save(b"a")[b"a"].parent
    (folder / f"{'0' * 32}-{'0' * 8}").write_bytes(b"left over")
    (folder / "notes.txt").write_bytes(b"a user's")
    assert save(b"a").keys() == {b"a", b"a user's"}


def test_a_lost_file_is_reported_and_written_again(save, tmp_path):
    save(b"a")[b"a"].unlink()
    [file] = CheckpointDirectory(tmp_path / "run").manifest("latest").run["files"]
    for check in (file.verify, file.check_size):
        with pytest.raises(CheckpointError, match="is missing"):
            check()
    assert save(b"a").keys() == {b"a"}
