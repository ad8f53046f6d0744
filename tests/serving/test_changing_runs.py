"""A running server follows whatever is done to its run, and answers as the model does when it is loaded afresh."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import STORED_RUNS, assert_same_bits, click_table, command, train
from support.event_logs import events, walks
from support.served import NEVER, predict, scrape, serving
from support.services import wait_until

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.serving import reloader
from sparseloom.serving.limits import Limits
from sparseloom.store import served_rows
from sparseloom.store.share import Share

SMALL = {"model": "deepfm", "hidden": 4, "dim": 4, "keep": 9, "publish_anyway": True}


@pytest.fixture(params=["in the server", "on shards"])
def serve(request, shards, monkeypatch):
    """Starts a server of a run, which takes up a checkpoint only when `follows` has it look."""
    monkeypatch.setattr("gc.collect", lambda: 0)  # Slow in this process, whose heap isn't frozen as a server's is.
    if request.param == "in the server":  # New rows then go through a file, as a large model's do.
        monkeypatch.setattr(served_rows, "MOST_STAGED_BYTES", 0)
        monkeypatch.setattr(served_rows, "MOST_STAGED_SHARE", 0)

    def start(run):
        if request.param != "on shards":
            return serving(run, poll_secs=NEVER)
        held = [ReadOnlyShard(CheckpointDirectory(run), Share(number, 2)) for number in range(2)]
        return serving(run, poll_secs=NEVER, shards=",".join(shards.thread(each.answer) for each in held))

    return start


def follows(client, run, rows):
    """Return the answer for some rows, which must be that of the run's published model."""
    client.reloader.refresh()
    client.reloader.watch_shards()
    assert client.reloader.reload_error is None
    answer = predict(client, rows.to_pylist(), include_unknown=True)
    expected = sl.load(run).predict(rows, unknown=True)
    assert answer["checkpoint"] == CheckpointDirectory(run).manifest("best").id
    assert_same_bits(np.float32(answer["predictions"]), expected["prediction"].to_numpy())
    assert ["|".join(names) for names in answer["unknown"]] == expected["unknown"].to_pylist()
    return answer


def rows_of(number, count=300):
    rng = np.random.default_rng(number)
    table = click_table(count, seed=number)
    table = table.append_column("visitor", pa.array(rng.integers(40 * number, 40 * number + 60, count)))
    return table.append_column("slot", pa.array(rng.integers(4, size=count)))


def train_on(number, folder, **options):
    pq.write_table(rows_of(number), folder / f"2026-01-0{number}.parquet")
    train(str(folder / "{day}.parquet"), days=f"2026-01-01..2026-01-0{number}", out=folder / "run", **SMALL, **options)


PROBE = pa.concat_tables(rows_of(number, 12) for number in range(1, 6))


def test_it_follows_float16_rows_through_eviction_other_columns_and_a_rollback(serve, tmp_path):
    run = tmp_path / "run"
    train_on(1, tmp_path, dtype="float16", ignore="slot", categorical="visitor", max_idle_days=1, counts="visitor")
    with serve(run) as client:
        follows(client, run, PROBE)
        for number, change in enumerate([{}, {"add_columns": "slot"}, {"drop_columns": "site"}, {}], start=2):
            train_on(number, tmp_path, **change)
            follows(client, run, PROBE)
        columns = {key[1] for key in scrape(client) if key[0] == "sparseloom_column_cells_total"}
        assert columns == {"user", "item", "price", "visitor", "slot"}

        command("rollback", f"{run}@2026-01-02")
        follows(client, run, PROBE)
        assert client.get("/v1/model").json()["columns"].keys() == {"user", "item", "site", "price", "visitor"}


@pytest.mark.parametrize("pin", ["", "@2026-01-01"])
def test_a_person_who_is_forgotten_becomes_unknown_even_to_a_pinned_server(serve, pin, tmp_path):
    train_on(1, tmp_path, categorical="visitor", history="item:visitor")
    train_on(2, tmp_path)
    run = f"{tmp_path / 'run'}{pin}"
    row = rows_of(1).drop_columns("click")[:1]
    with serve(run) as client:
        before = follows(client, run, row)
        sl.forget(tmp_path / "run", "visitor", row["visitor"])
        after = follows(client, run, row)
    assert (before["unknown"], after["unknown"]) == ([[]], [["visitor"]])


def test_a_two_tower_server_forgets_too(serve, tmp_path):
    log = events(walks(100, 60, 5), int, int)
    sl.train(log, user="user", item="item", time="time", dim=16, epochs=1, out=tmp_path, quiet=True, no_report=True)
    with serve(tmp_path) as client:

        def lists():
            return [client.post("/v1/recommend", json={"context": {"user": user}}).json() for user in (0, 1)]

        before = lists()
        sl.forget(tmp_path, "user", [0])
        client.reloader.refresh()
        after = lists()
    assert [each["popular"] for each in (*before, *after)] == [False, False, True, False]
    assert after[1]["scores"] == before[1]["scores"]


def test_it_follows_a_run_of_format_1_into_the_present_format(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_RUNS / "v1_daily", tmp_path / "daily"))
    rows = pa.csv.read_csv("valid.csv")
    with serve("run") as client:
        follows(client, "run", rows)
        command("train", "logs/{day}", "--days", "2026-01-01..2026-01-04", "--valid", "valid.csv", "--out", "run")
        answer = follows(client, "run", rows)
    expected = json.loads((STORED_RUNS / "v1_daily/expected.json").read_text())
    np.testing.assert_allclose(answer["predictions"], expected, atol=1e-6)


def test_a_model_that_fails_its_trial_leaves_the_rows_to_the_old_one_and_is_tried_again(tmp_path, monkeypatch):
    def failing(state, runtime, rows, exact):
        assert rows.table_memory is served.current.rows.table_memory
        raise RuntimeError("It is no good.")

    def predictions():
        body = json.dumps({"instances": PROBE.to_pylist()}).encode()
        return np.float32(served.current.begin_predict(body, Limits())()["predictions"])

    train_on(1, tmp_path, decay=0.5, counts="visitor", categorical="visitor")
    served = reloader.ModelReloader(CheckpointDirectory(tmp_path / "run"))
    before = predictions()
    train_on(2, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(reloader, "LoadedModel", failing)
        patch.setattr(reloader, "_FIRST_BACKOFF_SECONDS", 0.01)
        served.refresh()
    assert "It is no good" in served.reload_error
    assert_same_bits(predictions(), before)

    wait_until(lambda: served.refresh() or served.reload_error is None)
    assert served.current.rows.is_settled
    assert_same_bits(predictions(), sl.load(tmp_path / "run").predict(PROBE))
