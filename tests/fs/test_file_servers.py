"""Checkpoints, data and tools on real S3 and HDFS servers."""

import gc
import json
import multiprocessing
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from support import SLICED, assert_same_bits, click_table, command, summary, train
from support.file_servers import Hdfs
from support.logs import event_log
from support.services import can_isolate, run_script
from support.thread_engine import on_threads

import sparseloom as sl
from sparseloom.checkpoint import lock, row_files
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.checkpoint.document import read_whole
from sparseloom.data.formats.detect import open_file
from sparseloom.fs import clients, files
from sparseloom.fs import hdfs as hdfs_client
from sparseloom.ranks import Rank
from sparseloom.remote.rendezvous import Meeting
from sparseloom.serving.limits import Limits
from sparseloom.serving.reloader import ModelReloader
from sparseloom.training.daily import arrivals, following

pytestmark = pytest.mark.xdist_group("file servers")


@pytest.fixture(params=["s3", "hdfs"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def place(server):
    return f"{server.root}/a folder #1/{secrets.token_hex(4)}"


def filled(store):
    store.table("t", 8).push(np.arange(5000), np.ones((5000, 8)))
    return store


def fingerprint_of(uri):
    store = sl.Store()
    store.restore(uri)
    return store.fingerprint()


def test_shards_save_increments_that_one_process_restores(place, shards):
    with sl.connect(shards.threads(2)) as store:
        for _ in range(4):
            filled(store).save(place, incremental=True, keep=1)
        store.restore(place)
        assert fingerprint_of(place) == store.fingerprint()
    assert len(CheckpointDirectory(place)._on_disk()) == len(CheckpointDirectory(place).head().checkpoints) < 4
    assert "verified files" in command("inspect", place, "--verify")
    with pytest.raises(sl.CheckpointError, match="doesn't exist"):
        fingerprint_of(f"{place}/nothing")


def test_a_delta_table_is_read_by_its_log(place, clicks, tmp_path):
    rows = clicks.drop_columns("user")
    write_deltalake(tmp_path, rows[:100])
    write_deltalake(tmp_path, rows[100:300], mode="overwrite")
    for path in tmp_path.rglob("*.*"):
        with files.replace(files.locate(f"{place}/table/{path.relative_to(tmp_path)}")) as file:
            file.write(path.read_bytes())
    expected = train(rows[100:300], epochs=1).fingerprint
    assert train(place, epochs=1).fingerprint == train(f"{place}/table/*.parquet", epochs=1).fingerprint == expected


def test_training_scoring_and_tools_take_uris_everywhere(place, clicks, clicks_csv):
    with files.replace(files.locate(f"{place}/data/a.csv")) as file:
        file.write(clicks_csv.read_bytes())
    with files.replace(files.locate(f"{place}/data/b.parquet")) as file:
        pq.write_table(clicks, file)
    with files.replace(files.locate(f"{place}/job.toml")) as file:
        file.write(b"epochs = 1")
    options = {"config": f"{place}/job.toml", "out": f"{place}/run", **SLICED}
    train(f"{place}/data/*", max_steps=5, **options)
    remote, local = train(f"{place}/data", workers=2, **options), train([clicks_csv] * 2, epochs=1, **SLICED)
    assert remote.fingerprint == local.fingerprint
    command("predict", f"{place}/run", f"{place}/data/a.csv", "--out", f"{place}/scores.parquet")
    scores = pq.read_table(files.open_input(files.locate(f"{place}/scores.parquet")))
    assert_same_bits(scores["prediction"].to_numpy(), local.predict(clicks))
    command("table", "export", f"{place}/run", "--table=user", "--files=2", "--out", f"{place}/users")
    assert "60 rows" in command("table", "import", f"{place}/users", "--table=user", "--out", f"{place}/imported")
    body = json.dumps({"instances": clicks[:9].to_pylist()}).encode()
    served = ModelReloader(CheckpointDirectory(f"{place}/run")).current.begin_predict(body, Limits())()
    assert served["predictions"] == local.predict(clicks[:9]).tolist()
    assert "no such file" in command("eval", f"{place}/run", f"{place}/absent/*", code=2)


def test_histories_are_kept_on_a_file_server(place, tmp_path, monkeypatch):
    on_threads(monkeypatch)
    for day in range(1, 5):
        log = event_log(200, day, times=range(10 * day, 10 * day + 10))
        pq.write_table(log, tmp_path / f"2026-01-0{day}.parquet")

    def daily(out, last, **layout):
        options = {"history": "item:user", "time": "ts", "model": "fm", "publish_anyway": True, "keep": 1, **layout}
        return train(str(tmp_path / "{day}.parquet"), out=out, days=f"2026-01-01..2026-01-0{last}", **options)

    daily(place, 2)
    remote = daily(place, 4, workers=2)
    local = daily(tmp_path / "run", 4)
    assert remote.fingerprint == local.fingerprint
    assert_same_bits(remote.predict(log), local.predict(log))
    stored = {path.name for path in files.children(files.locate(place) / "attachments")}
    assert stored == CheckpointDirectory(place).head().files


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_follower_and_a_backfill_work_on_a_file_server(place, monkeypatch):
    def write(day, seed, marker="_SUCCESS"):
        with files.replace(files.locate(f"{place}/logs/2026-01-0{day}/part-0")) as file:
            pq.write_table(click_table(200, seed), file)
        with files.replace(files.locate(f"{place}/logs/2026-01-0{day}/{marker}")):
            pass

    def while_it_waits():
        write(1, seed=1)
        yield
        write(2, seed=2, marker="_STARTED")
        yield
        assert summary(f"{place}/run")["day"] == "2026-01-01"
        write(1, seed=11)
        command("train", "--backfill=2026-01-01", f"--out={place}/run")
        write(2, seed=2)
        yield

    script = while_it_waits()
    monkeypatch.setattr(arrivals, "MARKED_SETTLE_SECS", 0)
    monkeypatch.setattr(following, "_sleep", lambda seconds: next(script))
    logs = f"{place}/logs/{{day}}/part-*"
    followed = train(logs, days="2026-01-01", follow=True, batch_size=100, max_steps=4, out=f"{place}/run")
    assert followed.fingerprint == train(logs, days="2026-01-01..2026-01-02", batch_size=100).fingerprint


def test_a_live_writer_is_respected_and_a_stalled_one_is_fenced_off(place, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECS", 0.3)
    store, slow = filled(sl.Store()), CheckpointDirectory(place)
    store.save(place)
    with slow.locked():
        with pytest.raises(sl.CheckpointError, match="in use by another run"):
            store.save(place)
        stale = slow.head()
        slow._lock._stop.set()
        filled(store).save(place, keep=1)
        slow._writer.write(stale)  # As if it had stalled just after checking its lock.
        with pytest.raises(sl.CheckpointError, match="has taken over"):
            slow._sweep()
    assert fingerprint_of(place) == store.fingerprint()


def test_a_listing_that_fails_is_not_an_empty_folder(place, monkeypatch):
    def drop_connection(*_):
        raise ConnectionResetError("Connection reset by peer")

    files.locate(place).mkdir()
    monkeypatch.setenv("SPARSELOOM_STORAGE_TIMEOUT", "0")
    if place.startswith("hdfs"):
        monkeypatch.setattr("hdfs_native.Client.list_status", drop_connection)
    else:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(OSError, match=r"Connection reset|S3 answers 403"):
        files.matches(files.locate(f"{place}/*"))
    with pytest.raises(sl.StorageError, match=r"Connection reset.*server is back|Access is denied"):
        CheckpointDirectory(place).head()


def test_a_forked_child_works_or_is_told_to_use_spawn(server):
    def read_probe():
        clients._connect.cache_clear()
        gc.collect()  # Freeing what the parent was using mustn't wait for its threads.
        try:
            assert (files.locate(server.root) / "probe").read_bytes().startswith(b"ready")
        except sl.StorageError as error:
            sys.exit(7 if "spawn" in str(error) else 1)

    assert (files.locate(server.root) / "probe").exists()
    child = multiprocessing.get_context("fork").Process(target=read_probe, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == (7 if isinstance(server, Hdfs) else 0)


def test_sigkill_while_saving(place):
    run_script("killed_saves.py", place, 4, isolated=False)  # It checks each checkpoint that is left.


def test_an_outage_during_a_save_leaves_the_last_checkpoint(server, place, monkeypatch):
    store = filled(sl.Store())
    store.save(place)
    saved, encode = store.fingerprint(), row_files._encode
    monkeypatch.setenv("SPARSELOOM_STORAGE_TIMEOUT", "0")
    with monkeypatch.context() as patch:
        patch.setattr(row_files, "_encode", lambda rows: server.kill() or encode(rows))
        with pytest.raises(sl.StorageError, match="Can't write"):
            filled(store).save(place, incremental=True)
    with pytest.raises(sl.StorageError, match="Can't read"):
        fingerprint_of(place)
    server.start()
    assert fingerprint_of(place) == saved
    store.save(place, incremental=True)
    assert fingerprint_of(place) == store.fingerprint()


def test_a_file_that_is_replaced_by_one_of_its_size_is_not_read(place):
    path = files.locate(place) / "rows.csv"

    def write(label):
        with files.replace(path) as file:
            file.write(b"label,a\n%d,x\n" % label)

    write(0)
    opened = open_file(path)
    assert next(opened.batches(["label"])).to_pydict() == {"label": ["0"]}
    write(1)
    with pytest.raises(sl.InputError, match="changed or replaced"):
        next(opened.batches(["label"]))


def test_any_range_of_a_file_reads_as_from_memory(place, monkeypatch):
    monkeypatch.setattr("sparseloom.fs.server._RANGE_BYTES", 3000)
    rng = np.random.default_rng(0)
    content, path = rng.bytes(20_000), files.locate(place) / "bytes"
    with files.create(path) as file:
        file.write(np.frombuffer(content, np.float32).reshape(50, -1))
        assert file.tell() == len(content)
    with files.open_input(path) as file:
        for size in (2 ** rng.uniform(0, 14, 60)).astype(int) - 1:
            start = file.tell() if rng.random() < 0.6 else file.seek(rng.integers(20_001))
            assert file.read(size) == content[start : start + size]


def test_a_document_that_is_replaced_between_two_requests_is_read_again(place, monkeypatch):
    path, open_input = files.locate(place) / "head.json", files.open_input
    contents = [b"the second, which is longer", b"the first"]

    def write_next():
        with files.replace(path) as file:
            file.write(contents.pop())

    def open_and_replace(path):
        file = open_input(path)
        if contents:
            write_next()
        return file

    write_next()
    monkeypatch.setattr(files, "open_input", open_and_replace)
    assert read_whole(path, None) == b"the second, which is longer"


def test_a_lease_is_respected_from_another_pid_namespace(s3):
    if not can_isolate():
        pytest.skip("namespaces can't be made here")
    place = f"{s3.root}/{secrets.token_hex(4)}"
    script = f"from sparseloom.checkpoint.lock import *; print(Lease(RemotePath.parse('{place}/.lock')).acquire())"
    with CheckpointDirectory(place).locked():
        printed = subprocess.check_output(["unshare", "--pid", "--fork", sys.executable, "-c", script], text=True)
    assert printed == "False\n"


def test_hdfs_finds_the_port_as_hadoop_does(hdfs, monkeypatch, tmp_path):
    def read_probe(host):
        return files.locate(f"hdfs://{host}/probe").read_bytes()

    address = hdfs.root.removeprefix("hdfs://")
    with pytest.raises(sl.InputError, match="names no NameNode"):
        read_probe("")
    with monkeypatch.context() as patch:
        patch.setattr(hdfs_client, "_DEFAULT_PORT", int(address.split(":")[1]))
        assert read_probe("127.0.0.1").startswith(b"ready")

    settings = {"fs.defaultFS": hdfs.root, "dfs.ha.namenodes.main": "a", "dfs.namenode.rpc-address.main.a": address}
    properties = "".join(f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items())
    (tmp_path / "core-site.xml").write_text(f"<configuration>{properties}</configuration>")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    assert read_probe("") == read_probe("127.0.0.1") == read_probe("main") == read_probe(address)


def test_a_datanodes_failure_is_a_storage_error_and_a_short_one_is_waited_out(hdfs, monkeypatch):
    place = f"{hdfs.root}/{secrets.token_hex(4)}"
    store = filled(sl.Store())
    store.save(place)
    fingerprints = []
    reader = threading.Thread(target=lambda: fingerprints.append(fingerprint_of(place)))

    def while_it_is_down():
        with monkeypatch.context() as patch:
            patch.setenv("SPARSELOOM_STORAGE_TIMEOUT", "0")
            with pytest.raises(sl.StorageError, match=r"Can't read.*server is back"):
                fingerprint_of(place)
            with pytest.raises(sl.StorageError, match="Can't write"):
                store.save(f"{place}-2")
        reader.start()
        time.sleep(0.5)

    hdfs.restart_last(while_it_is_down)
    reader.join()
    assert fingerprints == [store.fingerprint()]


def test_ranks_meet_on_a_file_server(place):
    host, guest = (Meeting(files.locate(place), Rank("Kubernetes", number, 2, ""), 0, 60) for number in range(2))
    with ThreadPoolExecutor(1) as pool:
        joining = pool.submit(guest.join)
        host.invite(host.gather(), {"token": "a secret"})
        assert joining.result() == {"token": "a secret"}
    host.close()
    assert not files.children(files.locate(place))
