"""`Model.save`, `update` and `history`."""

import copy
import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from support import STORED_RUNS, assert_same_bits, click_table, command, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.inference import updating
from sparseloom.inference.model import scorer_of


@pytest.fixture(scope="module")
def run(clicks_csv, tmp_path_factory):
    """It stops early, so its best checkpoint isn't its latest."""
    folder = tmp_path_factory.mktemp("run")
    train(clicks_csv, out=folder, no_report=False)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_history_is_the_whole_runs_metrics(run):
    model = sl.load(run)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert model.history == lines
    assert lines[-1]["step"] > model.step
    assert sl.load(f"{run}@{model.step}").history[-1]["step"] == model.step


def test_a_model_without_a_folder_is_saved_with_what_was_changed(clicks, clicks_csv, tmp_path):
    model = train(clicks)
    before = model.predict(clicks)
    model.store["item"].assign(sl.ids(["item-3"]), np.ones((1, 16)))
    assert (model.predict(clicks) != before).any()

    model.save(tmp_path / "saved")
    loaded = sl.load(tmp_path / "saved")
    assert_same_bits(loaded.predict(clicks), model.predict(clicks))
    assert (loaded.fingerprint, loaded.step, loaded.history) == (model.fingerprint, model.step, model.history)
    assert json.loads(command("eval", tmp_path / "saved", clicks_csv, "--json")) == model.evaluate(clicks)
    assert model.fingerprint in command("inspect", tmp_path / "saved", "--json")


def test_only_a_folder_that_is_kept_waits_for_the_disk(clicks, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    model = train(clicks, epochs=1)
    assert not synced
    model.save(tmp_path)
    assert synced


def test_saving_leaves_a_folder_that_another_is_writing_to(run, tmp_path):
    with CheckpointDirectory(tmp_path).locked():
        files = contents(tmp_path)
        with pytest.raises(sl.CheckpointError, match="in use"):
            sl.load(run).save(tmp_path)
        assert contents(tmp_path) == files


def test_saving_replaces_a_model_only_when_told(run, clicks, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    other = train(clicks, model="lr", epochs=1)
    with pytest.raises(sl.CheckpointError, match="overwrite=True"):
        other.save(folder)
    assert sl.load(folder).fingerprint == sl.load(run).fingerprint

    other.save(folder, overwrite=True)
    assert sl.load(folder).fingerprint == other.fingerprint
    assert not (folder / "report.html").exists()


def test_a_saved_model_resumes_its_run_unless_it_was_updated(clicks_csv, tmp_path):
    model = train(clicks_csv, epochs=1)
    model.save(tmp_path / "saved")
    assert train(None, out=tmp_path / "saved", epochs=2).fingerprint == train(clicks_csv, epochs=2).fingerprint

    model.update(clicks_csv).save(tmp_path / "updated")
    with pytest.raises(sl.InputError, match="--init-from"):
        train(clicks_csv, out=tmp_path / "updated")
    assert train(clicks_csv, init_from=tmp_path / "updated", epochs=1).evaluate(clicks_csv)["auc"] > 0.75


def test_a_model_of_the_first_format_is_saved_in_the_present_one(tmp_path):
    model = sl.load(STORED_RUNS / "v1" / "run")
    model.save(tmp_path)
    assert sl.load(tmp_path).fingerprint == model.fingerprint
    assert scorer_of(sl.load(tmp_path)).schema.model_dump() == scorer_of(model).schema.model_dump()


@pytest.mark.parametrize("name", ["fm", "deepfm"])
def test_an_update_takes_the_steps_that_a_longer_run_would(name, clicks):
    options = {"model": name, "no_shuffle": True, "batch_size": 500}
    updated = train(clicks, epochs=1, **options).update(clicks, epochs=2)
    longer = train(clicks, epochs=3, **options)
    assert (updated.fingerprint, updated.step) == (longer.fingerprint, longer.step)
    assert_same_bits(updated.predict(clicks), longer.predict(clicks))


def test_updates_repeat_across_formats_threads_and_a_save(run, tmp_path):
    files = contents(run)
    first = click_table(700, seed=1)
    second = click_table(700, seed=2)
    straight = sl.load(run, threads=1).update(first).update(second)

    sl.load(run, threads=2).update(write_csv(first, tmp_path / "first.csv")).save(tmp_path / "between")
    again = sl.load(tmp_path / "between").update(second)
    assert again.fingerprint == straight.fingerprint != sl.load(run).fingerprint
    assert again.history == straight.history
    assert [(entry["kind"], entry["examples"]) for entry in again.history[-2:]] == [("update", 700)] * 2
    assert contents(run) == files


def test_a_copy_is_updated_apart_and_a_pickle_is_refused(run, clicks):
    model = sl.load(run)
    assert copy.deepcopy(model).update(clicks).fingerprint == sl.load(run).update(clicks).fingerprint
    assert model.store.fingerprint() == sl.load(run).fingerprint
    with pytest.raises(TypeError, match=r"model\.save"):
        pickle.dumps(model)


def test_an_update_learns_new_ids_but_not_in_a_frozen_table(run):
    model = sl.load(run)
    model.store["user"].frozen = True
    users = model.store["user"].ids()
    rows = {"click": [1] * 300, "user": [5] * 300, "item": ["new"] * 300, "site": [1] * 300, "price": [3.5] * 300}
    before = model.predict(rows)[0]
    assert model.update(rows, epochs=3).predict(rows)[0] > before + 0.05
    assert sl.ids("new") in model.store["item"].ids()
    assert_same_bits(model.store["user"].ids(), users)


@pytest.mark.parametrize(
    "options", [{}, {"admit_after": 2}, {"max_rows": 300}, {"counts": "user"}, {"model": "wide-deep"}]
)
def test_an_interrupted_update_leaves_no_trace(options, monkeypatch):
    def rows(count, seed):
        users = np.random.default_rng(seed).integers(1000 + 1000 * seed, size=count)
        return click_table(count, seed).set_column(1, "user", pa.array(users))

    model, twin = (train(rows(3000, 0), epochs=1, batch_size=50, publish_anyway=True, **options) for _ in range(2))

    def interrupt(*_):
        assert model.store.fingerprint() != twin.fingerprint
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(updating, "check_not_diverged", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.update(rows(200, 1))
    assert (model.fingerprint, model.step, model.history) == (twin.fingerprint, twin.step, twin.history)
    assert model.update(rows(200, 2)).fingerprint == twin.update(rows(200, 2)).fingerprint


def test_a_refused_or_diverged_update_changes_nothing(run, clicks):
    model = sl.load(run)
    before = model.predict(clicks)
    bad_last_label = clicks.set_column(0, "click", pa.array([1] * (len(clicks) - 1) + [7]))
    refusals = [
        (bad_last_label, {}, "Row 5999"),
        (clicks.drop_columns("click"), {}, "label"),
        (clicks[:0], {}, "no rows"),
        (clicks, {"epochs": 0}, "epochs"),
        (clicks, {"workers": 2}, "workers"),
        (clicks, {"lr_factor": 999}, "diverged"),
    ]
    for rows, options, message in refusals:
        with pytest.raises(sl.InputError, match=message):
            model.update(rows, **options)
    assert_same_bits(model.predict(clicks), before)
    assert model.fingerprint == sl.load(run).fingerprint


def test_a_schedule_that_has_run_out_needs_a_factor(clicks):
    model = train(clicks, epochs=1, schedule="linear")
    with pytest.raises(sl.InputError, match="lr_factor"):
        model.update(clicks)
    before = model.predict(clicks)
    assert_same_bits(model.update(clicks, lr_factor=0).predict(clicks), before)
    assert (model.update(clicks, lr_factor=0.5).predict(clicks) != before).all()


def test_threads_predict_by_whole_updates(run, clicks):
    updates = [click_table(1000, seed) for seed in (1, 2, 3)]
    twin = sl.load(run)
    whole = {twin.predict(clicks).tobytes(), *(twin.update(rows).predict(clicks).tobytes() for rows in updates)}
    model = sl.load(run)
    is_done = threading.Event()

    def predict():
        seen = set()
        while not is_done.is_set():
            seen.add(model.predict(clicks).tobytes())
        return seen

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(predict) for _ in range(2)]
        try:
            for rows in updates:
                model.update(rows)
        finally:
            is_done.set()
    assert all(reader.result() <= whole for reader in readers)
    assert model.fingerprint == twin.fingerprint
