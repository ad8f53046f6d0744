"""Saving a checkpoint without publishing it."""

import numpy as np
import pytest

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.errors import CheckpointError
from sparseloom.store import checkpointing
from sparseloom.store.store import backend_of
from sparseloom.tools.rollback import rollback
from sparseloom.tools.summary import summarise


def step_and_save(store, folder, best):
    store["t"].push([1], np.ones((1, 16)))
    return checkpointing.save(backend_of(store), folder, best=best, keep=1).id


@pytest.fixture
def store():
    store = sl.Store()
    store.table("t", 16)
    return store


def test_the_previous_best_outlasts_unpublished_checkpoints(store, tmp_path):
    folder = CheckpointDirectory(tmp_path)
    published = step_and_save(store, folder, None)
    for _ in range(3):
        latest = step_and_save(store, folder, "best")
    assert list(folder.head().checkpoints) == [published, latest]
    assert folder.manifest("best").id == published


def test_a_folder_without_a_published_checkpoint_says_how_to_use_its_latest(store, tmp_path):
    folder = CheckpointDirectory(tmp_path)
    for _ in range(2):
        latest = step_and_save(store, folder, "best")
    with pytest.raises(CheckpointError, match=f"no published model.*give {tmp_path}@latest"):
        folder.manifest("best")
    assert CheckpointDirectory(f"{tmp_path}@latest").manifest("best").id == latest
    summary = summarise(tmp_path, verify=True)
    assert (summary["checkpoint"], summary["published"]) == (latest, False)

    rollback(f"{tmp_path}@latest")
    assert folder.manifest("best").id == latest
