"""What a run keeps in its checkpoints."""

import pytest
from support import STORED_RUNS

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.training.state import RunState


@pytest.mark.parametrize("section", ["columns", "labels"])
def test_a_run_whose_parts_disagree_is_called_damaged(section):
    folder = CheckpointDirectory(STORED_RUNS / "v2" / "run")
    manifest = folder.manifest("best")
    manifest.run["job"][section] = {}
    with pytest.raises(sl.CheckpointError, match="other columns"):
        RunState.of(manifest, folder.path)
