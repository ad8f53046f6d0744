"""Taking up new checkpoints, with the rows in the server or on read-only shards."""

import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, click_table, command, train, unit_table
from support.served import NEVER, client_of, predict, scrape, serving
from support.services import running, wait_until

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.remote import snapshots
from sparseloom.remote.auth import ClientAccess, ServerAccess
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.remote.shard import Shard
from sparseloom.store.share import Share

DAYS = 11
LIFE = {"max_idle_days": 2, "decay": 0.7, "admit_after": 2, "counts": "visitor"}


def rows_of(number, count):
    """With visitors that come for a few days and then never again."""
    visitors = np.random.default_rng(number).integers(60 * number, 60 * number + 150, count)
    return click_table(count, seed=number).append_column("visitor", pa.array(visitors))


PROBE = pa.concat_tables(rows_of(number, 5) for number in range(1, DAYS + 1))
INSTANCES = PROBE.to_pylist()


class History:
    """A daily run's checkpoints, published again one at a time in another folder."""

    def __init__(self, source, expected, path):
        self.source, self.expected, self.path, self.ids = source, expected, path, list(expected)
        shutil.copytree(source, path)
        self.publish(0)

    def publish(self, number):
        folder = CheckpointDirectory(self.path)
        with folder.locked():
            folder.replace_head(CheckpointDirectory(self.source).head().rolled_back_to(self.ids[number]))
        return self.ids[number]

    def rows_file(self, number):
        return next((self.path / "checkpoints" / self.ids[number]).glob("*.arrow"))

    def checked(self, client):
        """The checkpoint that answers, whose predictions these must be."""
        answer = predict(client, INSTANCES)
        assert_same_bits(np.float32(answer["predictions"]), self.expected[answer["checkpoint"]])
        return answer["checkpoint"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    for number in range(1, DAYS + 1):
        pq.write_table(rows_of(number, 300), folder / f"2026-01-{number:02d}.parquet")
    job = {"days": f"2026-01-01..2026-01-{DAYS}", "model": "deepfm", "hidden": 4, "dim": 4, "slice_size": 20}
    train(str(folder / "{day}.parquet"), out=folder / "run", keep=DAYS, **job, **LIFE)
    kept = CheckpointDirectory(folder / "run").head().checkpoints
    assert len(kept) == DAYS
    assert {each.base is None for each in list(kept.values())[1:]} == {True, False}
    expected = {name: sl.load(f"{folder / 'run'}@{name}").predict(PROBE) for name in kept}
    assert len({each.tobytes() for each in expected.values()}) == DAYS
    return folder / "run", expected


@pytest.fixture
def history(trained, tmp_path):
    return History(*trained, tmp_path / "run")


def read_only(shards, run, count, access=None):
    held = [ReadOnlyShard(CheckpointDirectory(run), Share(number, count)) for number in range(count)]
    return held, ",".join(shards.thread(each.answer, access) for each in reversed(held))


@pytest.fixture(params=["in the server", "on shards"])
def where(request, history, shards):
    return {"shards": read_only(shards, history.path, 3)[1]} if request.param == "on shards" else {}


def test_under_steady_load_ten_reloads_fail_no_request_and_mix_no_versions(history, where, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Slow in this process, whose heap isn't frozen as a server's is.
    with serving(history.path, poll_secs=0.02, **where) as client, ThreadPoolExecutor(3) as pool:
        done, seen = threading.Event(), [[], [], []]

        def load(mine):
            while not done.is_set():
                mine.append(history.checked(client))

        callers = [pool.submit(load, mine) for mine in seen]
        try:
            for number in range(DAYS):
                name = history.publish(number)
                wait_until(lambda n=name: all(n in mine[-1:] for mine in seen) or any(c.done() for c in callers))
        finally:
            done.set()
        for caller in callers:
            caller.result()
        found = scrape(client)
    assert all(mine == sorted(mine) and set(mine) == set(history.ids) for mine in seen)
    assert (found["sparseloom_reloads_total", "ok"], found["sparseloom_reloads_total", "failed"]) == (10, 0)


def test_damage_leaves_the_old_model_serving_until_it_is_mended(history, where, caplog):
    with serving(history.path, poll_secs=0.02, **where) as client:
        whole = history.rows_file(1).read_bytes()
        history.rows_file(1).write_bytes(whole[:-99] + bytes(99))
        history.publish(1)
        assert "checksum" in wait_until(lambda: client.get("/v1/model").json()["reload_error"])
        assert (history.checked(client), client.get("/health").status_code) == (history.ids[0], 200)
        assert scrape(client)["sparseloom_model_stale",] == 1
        assert f"Still serving checkpoint {history.ids[0]}" in caplog.text

        history.rows_file(1).write_bytes(whole)
        wait_until(lambda: history.checked(client) == history.ids[1])
        (history.path / "head.json").write_text("{")
        wait_until(lambda: "head.json" in (client.get("/v1/model").json()["reload_error"] or ""))
        shutil.rmtree(history.path)
        wait_until(lambda: "doesn't exist" in client.get("/v1/model").json()["reload_error"])
        assert history.checked(client) == history.ids[1]


def test_it_follows_jumps_and_rollbacks_and_frees_the_old_rows(history):
    with serving(history.path, poll_secs=NEVER) as client, serving(f"{history.path}@best", poll_secs=NEVER) as pinned:
        old = weakref.ref(client.reloader.current.rows)
        for number in (6, 2):
            history.publish(number)
            for each in (client, pinned):
                each.reloader.refresh()
            assert (history.checked(client), history.checked(pinned)) == (history.ids[number], history.ids[0])
        assert old() is None
        command("rollback", f"{history.path}@2026-01-02")
        client.reloader.refresh()
        assert history.checked(client) == history.ids[1]


def test_an_increment_is_taken_up_without_reading_its_base_again(history):
    assert CheckpointDirectory(history.path).manifest(history.ids[1]).base.id == history.ids[0]
    with serving(history.path, poll_secs=NEVER) as client:
        history.rows_file(0).unlink()
        history.publish(1)
        client.reloader.refresh()
        assert history.checked(client) == history.ids[1]


def test_shards_hold_a_checkpoint_while_any_server_needs_it(history, shards):
    held, addresses = read_only(shards, history.path, 2)
    settings = {"shards": addresses, "poll_secs": NEVER}
    with serving(history.path, **settings) as one, serving(history.path, **settings) as other:
        history.publish(1)
        for client, checkpoints in ((one, 2), (other, 1)):
            client.reloader.refresh()
            client.reloader.watch_shards()
            wait_until(lambda n=checkpoints: [len(each.contents()[1]) for each in held] == [n] * 2)
            assert history.checked(one) == history.ids[1]
            assert history.checked(other) == history.ids[client is other]
        table = sl.load(history.path).store["visitor"]
        assert all(0 < each.contents()[1][0].size("visitor") < len(table) for each in held)
        answer = one.post("/v1/embeddings", json={"table": "visitor", "ids": list(range(300))}).json()
        assert answer["embeddings"] == table.pull(range(300), train=False).tolist()
        assert sum(answer["found"]) == len(table)


def test_a_shard_that_is_down_gives_503_until_it_is_back(history, shards):
    place = [ReadOnlyShard(CheckpointDirectory(history.path), Share())]

    def answer(request):
        if not place:
            raise sl.ShardError("it is gone.")
        return place[0].answer(request)

    with serving(f"{history.path}@best", shards=shards.thread(answer), poll_secs=0.02) as client:
        place.clear()
        response = client.post("/v1/predict", json={"instances": INSTANCES})
        assert (response.status_code, "Shard 127.0.0.1" in response.json()["error"]) == (503, True)
        wait_until(lambda: client.get("/health").status_code == 503)
        history.publish(3)
        place.append(ReadOnlyShard(CheckpointDirectory(history.path), Share()))  # It starts with another checkpoint.
        wait_until(lambda: client.get("/health").status_code == 200)
        assert history.checked(client) == history.ids[0]


def test_health_fails_as_soon_as_a_shard_has_stopped(history, shards, monkeypatch):
    monkeypatch.setattr("sparseloom.serving.reloader.ModelReloader.watch_shards", lambda self: None)
    shard, running = ReadOnlyShard(CheckpointDirectory(history.path), Share()), threading.Event()
    running.set()
    address = shards.thread(lambda request: running.wait(60) and shard.answer(request))
    with serving(history.path, shards=address, poll_secs=NEVER) as client:
        assert client.get("/health").status_code == 200
        with monkeypatch.context() as patch:
            patch.setattr(snapshots, "CHECKUP_SECONDS", 0.1)
            running.clear()
            stopped = client.get("/health").status_code
            running.set()
        assert (stopped, client.get("/health").status_code) == (503, 200)


def test_wrong_shards_are_refused(history, shards):
    token = "t" * 16
    _, addresses = read_only(shards, history.path, 2, ServerAccess(token))
    _, pinned = read_only(shards, f"{history.path}@2026-01-02", 1)
    blank = Shard()
    for listed, message in [
        (addresses.split(",")[0], "have the shares 1/2"),
        (shards.thread(blank.answer), "isn't read-only"),
        (pinned, "is pinned to"),
    ]:
        with (
            pytest.raises(sl.ShardError, match=message),
            serving(history.path, shards=listed, shard_access=ClientAccess(token)),
        ):
            pass
    assert blank._cluster_id is None
    with pytest.raises(sl.ShardError, match="refuses the token"):
        snapshots.ReadOnlyShards(addresses, ClientAccess())
    with pytest.raises(sl.ShardError, match="is read-only"):
        sl.connect(addresses, token=token).table("t", 1)
    assert "counting from 0" in command("shard", "--read-only", history.path, "--share=2/2", code=2)
    assert "goes with --read-only" in command("shard", "--share=0/2", code=2)


def test_a_read_only_shard_as_a_process_has_metrics_and_no_pytorch(history):
    script = "import sys; sys.modules['torch'] = None; from sparseloom.cli.main import main; main()"
    flags = ["shard", "--read-only", history.path, "--metrics", "127.0.0.1:0"]
    with running(sys.executable, "-c", script, *flags, stdout=subprocess.PIPE) as process:
        address, scraped = (process.stdout.readline().split()[-1] for _ in range(2))
        with serving(history.path, shards=address) as client, client_of(scraped) as scraper:
            before = scrape(scraper)
            history.checked(client)
            after = scrape(scraper)
    pulls = ("sparseloom_shard_calls_total", "pull", "ok")
    assert after[pulls] - before[pulls] == 2  # The rows, and the counts.
    assert after["sparseloom_shard_rows", "visitor"] == len(sl.load(history.path).store["visitor"])


def test_a_training_shards_metrics_have_a_token_that_opens_nothing_else(shards, tmp_path):
    (tmp_path / "token").write_text(token := "t" * 16)
    (tmp_path / "scraper").write_text(scraper := "m" * 16)
    flags = ["--metrics", "127.0.0.1:0", "--token-file", tmp_path / "token"]
    assert "--metrics-token-file" in command("shard", *flags, code=2)
    process = shards.process(*flags, "--metrics-token-file", tmp_path / "scraper")
    with pytest.raises(sl.ShardError, match="refuses the token"):
        sl.connect(process.address, token=scraper)
    with sl.connect(process.address, token=token) as store, client_of(process.stdout.readline().split()[-1]) as client:
        unit_table(store=store).push([1, 2, 3], np.ones((3, 1)))
        assert client.get("/metrics").status_code == 401
        assert client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).status_code == 401
        found = scrape(client, headers={"Authorization": f"Bearer {scraper}"})
    assert (found["sparseloom_shard_step",], found["sparseloom_shard_rows", "t"]) == (1, 3)
    assert found["sparseloom_shard_calls_total", "push", "ok"] == 1
    assert found["sparseloom_shard_bytes_total", "in"] > 3 * 12
