"""What each format version saved still opens whole, and predicts what it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits

import sparseloom as sl
from sparseloom.checkpoint.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def saved(request):
    folder = Path(__file__).parent / "formats" / f"v{request.param}"
    return folder, json.loads((folder / "expected.json").read_text())


def test_it_loads_and_predicts(saved):
    folder, expected = saved
    model = sl.load(folder / "run")
    assert model.store.fingerprint() == expected["fingerprint"]
    np.testing.assert_allclose(model.predict(folder / "rows.csv"), expected["predictions"], atol=1e-6)
    assert_same_bits(model.store["user"].pull([2**63 + 5])[0], np.float32(expected["new_row"]))


def test_it_resumes(saved, tmp_path, monkeypatch):
    folder, expected = saved
    monkeypatch.chdir(folder)
    run = shutil.copytree(folder / "run", tmp_path / "run")
    paths = expected.get("resume_with", {})
    model = sl.train("rows.csv", config=run / "settings.toml", out=run, epochs=3, quiet=True, **paths)
    np.testing.assert_allclose(model.predict(folder / "rows.csv"), expected["predictions_after_3_epochs"], atol=1e-4)
