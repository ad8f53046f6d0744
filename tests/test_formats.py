"""What each format version saved still opens whole, and predicts what it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits

import sparseloom as sl
from sparseloom.checkpoint.manifest import FORMAT_VERSION

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def saved(request):
    folder = FORMATS / f"v{request.param}"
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


@pytest.fixture
def daily_with_every_feature(tmp_path, monkeypatch):
    """Two days of ffm, with a time, crosses, text, a vector, a position, histories and a column that was added."""
    monkeypatch.chdir(shutil.copytree(FORMATS / "v2_features", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_every_kind_of_feature_is_read_as_it_was(daily_with_every_feature):
    predictions = sl.load("run").predict("logs/2026-01-03.csv")
    np.testing.assert_allclose(predictions, daily_with_every_feature["predictions"], atol=1e-6)


def test_a_daily_run_with_every_kind_of_feature_goes_on(daily_with_every_feature):
    predictions = sl.train(out="run", days="2026-01-03", quiet=True).predict("logs/2026-01-03.csv")
    np.testing.assert_allclose(predictions, daily_with_every_feature["predictions_after_a_day"], atol=1e-4)


def test_a_two_tower_model_recommends_what_it_did_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "v2_two_tower", tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    lists = sl.load("run").recommend(expected["users"], top=3).to_pydict()
    assert lists["item"] == expected["items"]
    assert lists["score"] == pytest.approx(expected["scores"], abs=1e-6)

    lists = sl.train(out="run", epochs=3, quiet=True).recommend(expected["users"], top=3).to_pydict()
    assert lists["score"] == pytest.approx(expected["scores_after_3_epochs"], abs=1e-4)
