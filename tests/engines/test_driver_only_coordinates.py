"""Workers read, digest and score, with the results of one process, while the driver opens no data and holds no row."""

import gzip
import json
import shutil
import stat
import tempfile
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, click_table, command, train, write_csv
from support.jobs import nodes

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.data import indexing
from sparseloom.data.formats.file_reader import FileReader
from sparseloom.inference import held_checkpoint, source_scorer
from sparseloom.inference import model as model_module
from sparseloom.inference.model import scorer_of
from sparseloom.store.local import LocalBackend
from sparseloom.training.scoring import Scorer

ROWS = 80_000
JOB = {"model": "deepfm", "hidden": 8, "dim": 4, "batch_size": 4000, "slice_size": 100, "group": "site"}
LAYOUT = {"workers": 2, "shards": 2}


def write_parts(table, folder):
    """The rows as plain text with a bad one, as row groups, and as compressed text."""
    folder.mkdir(parents=True)
    first, second = len(table) // 2 + 7, len(table) - 500
    lines = write_csv(table[:first], folder / "0.csv").read_text().split("\n")
    lines.insert(first - 50, "1,1,a,1,cheap")
    (folder / "0.csv").write_text("\n".join(lines))
    pq.write_table(table[first:second], folder / "1.parquet", row_group_size=11_000)
    (folder / "2.csv.gz").write_bytes(gzip.compress(write_csv(table[second:], folder / "2.csv.gz").read_bytes()))
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_parts(click_table(ROWS), tmp_path_factory.mktemp("logs") / "2026-01-01")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(data, out=out, max_steps=8, on_bad_rows="skip", **JOB)
    return out


@contextmanager
def only_coordinating():
    """In this process, data can't be opened or scored, and no checkpoint loaded."""

    def refuse(*arguments, **options):
        raise AssertionError("The driver only coordinates.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "FEWEST_PIECE_BYTES", 100_000)
        patch.setattr(model_module, "SMALL_MODEL_BYTES", 0)
        for owner, name in [(FileReader, "reading"), (FileReader, "__init__"), (Scorer, "score")]:
            patch.setattr(owner, name, refuse)
        patch.setattr(LocalBackend, "restore", refuse)
        yield


def record(out):
    stored = CheckpointDirectory(out).manifest("latest").run
    return {key: stored[key] for key in ("encoding", "data", "data_digest", "valid_digest", "days", "position")}


def test_a_run_on_workers_has_the_profile_digests_and_validations_of_one_process(data, run, tmp_path, caplog):
    with only_coordinating():
        model = train(data, out=tmp_path, max_steps=8, on_bad_rows="skip", **JOB, **LAYOUT)
    assert record(tmp_path) == record(run)
    assert record(run)["position"]["validations"]
    assert f"such as {data / '0.csv'} line {ROWS // 2 - 42}" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(path.name for path in run.iterdir())
    assert_same_bits(model.predict(data / "1.parquet"), sl.load(run).predict(data / "1.parquet"))


def test_days_on_workers_are_scored_checked_and_settled_as_in_one_process(data, tmp_path):
    write_parts(click_table(2000, seed=1), data.parent / "2025-12-31")
    (tmp_path / "sites.csv").write_text("site,kind\n" + "".join(f"{site},k{site % 2}\n" for site in range(-3, 4)))
    options = {"days": "2025-12-31..2026-01-01", "on_bad_rows": "skip", "valid": data / "2.csv.gz", **JOB}
    options["join"] = f"{tmp_path / 'sites.csv'}:site"
    alone = train(f"{data.parent}/{{day}}", out=tmp_path / "alone", **options)
    with only_coordinating():
        spread = train(f"{data.parent}/{{day}}", out=tmp_path / "spread", **options, **LAYOUT)
    assert spread.fingerprint == alone.fingerprint
    assert record(tmp_path / "spread") == record(tmp_path / "alone")


def test_eval_on_workers_gives_the_scores_of_one_process(data, run):
    expected = json.loads(command("eval", run, data, "--json"))
    assert expected["examples"] == ROWS
    with only_coordinating():
        assert json.loads(command("eval", run, data, "--json", "--workers=2", "--shards=3")) == expected


def test_predictions_keep_their_order_and_bits_when_processes_are_lost(data, run, caplog):
    options = {"on_bad_rows": "skip"}
    expected = list(scorer_of(sl.load(run)).predict(data, ["item"], options))
    parts = []
    with only_coordinating(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("sparseloom.engines.task_board._WAITING_BYTES", 0)  # So that the workers can't finish early.
        patch.setattr("sparseloom.engines.task_board._WAITING_BYTES_PER_WORKER", 1)
        for part in scorer_of(sl.load(run, **LAYOUT)).predict(data, ["item"], options):
            parts.append(part)
            if len(parts) == 3:
                nodes()["shard 1"].kill()
                nodes()["worker 0"].kill()
    assert "Restart 1" in caplog.text
    assert_same_bits(*(np.concatenate([part.values for part in each]) for each in (parts, expected)))
    assert pa.Table.from_batches(part.kept for part in parts) == pa.Table.from_batches(part.kept for part in expected)
    assert not nodes()


def test_workers_score_a_frame_by_a_pytorch_model_with_its_rows_as_they_are_now(clicks):
    model = train(clicks, model="dcnv2", max_steps=3, slice_size=100)
    before = model.predict(clicks)
    model.store["site"].assign([1], np.ones((1, model.store["site"].dim), np.float32))
    expected = model.predict(clicks)
    assert (expected != before).any()
    assert_same_bits(model.predict(clicks, workers=1), expected)


def test_a_model_that_is_not_loaded_yet_outlives_its_checkpoint(clicks, tmp_path, monkeypatch):
    expected = train(clicks, epochs=1).predict(clicks)
    monkeypatch.setattr(model_module, "SMALL_MODEL_BYTES", 0)
    restores = []
    restore = LocalBackend.restore
    monkeypatch.setattr(LocalBackend, "restore", lambda *arguments: restores.append(1) or restore(*arguments))

    first, without_out = train(clicks, epochs=1, out=tmp_path / "run"), train(clicks, epochs=1)
    again = sl.load(tmp_path / "run")
    assert first.fingerprint == without_out.fingerprint
    assert not restores
    train(clicks, epochs=3, checkpoint_steps=10, keep=1, out=tmp_path / "run")
    assert_same_bits(first.predict(clicks), expected)
    shutil.rmtree(tmp_path / "run")
    for model in (again, without_out):
        assert_same_bits(model.predict(clicks), expected)


def test_a_model_outlives_a_checkpoint_that_goes_while_it_is_being_read(clicks, tmp_path, monkeypatch):
    expected = train(clicks, epochs=1, out=tmp_path / "run").predict(clicks)
    monkeypatch.setattr(model_module, "SMALL_MODEL_BYTES", 0)
    restore = LocalBackend.restore

    def remove_and_restore(*arguments):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        restore(*arguments)

    monkeypatch.setattr(LocalBackend, "restore", remove_and_restore)
    assert_same_bits(sl.load(tmp_path / "run").predict(clicks), expected)


def test_workers_score_by_a_checkpoint_that_goes_once_they_have_started(clicks, tmp_path, monkeypatch):
    expected = train(clicks, epochs=1, out=tmp_path / "run").predict(clicks)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    index = source_scorer._index
    modes = []

    def remove_and_index(*arguments):
        shutil.rmtree(tmp_path / "run")
        modes.extend(stat.S_IMODE(folder.stat().st_mode) for folder in (tmp_path / "tmp").iterdir())
        return index(*arguments)

    monkeypatch.setattr(source_scorer, "_index", remove_and_index)
    assert_same_bits(sl.load(tmp_path / "run", workers=1).predict(clicks), expected)
    assert modes == [0o700]  # The frame's copy is there.
    assert not list((tmp_path / "tmp").iterdir())


def test_a_model_without_a_folder_is_loaded_if_its_files_are_too_many_to_hold(clicks, monkeypatch):
    expected = train(clicks, epochs=1).predict(clicks)
    monkeypatch.setattr(model_module, "SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr(held_checkpoint, "_MOST_OPEN_FILES", 1)
    assert_same_bits(train(clicks, epochs=1).predict(clicks), expected)
