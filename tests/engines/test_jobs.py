"""Real workers and shards give the bits that one process gives, whatever befalls them."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import COMMAND, click_table, flags, stored, succeed, train, write_csv
from support.jobs import JOB, job_data, nodes
from support.services import can_isolate, need, ray_environment, run_script, running, spark_environment, wait_until

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.models.lr import Linear


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return job_data(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def expected(data):
    return train(data, **JOB).fingerprint


def fingerprint(out):
    return CheckpointDirectory(out).manifest("best").fingerprint


def is_saving(out):
    return len(list(out.glob("checkpoints/*"))) > len(CheckpointDirectory(out).head().checkpoints)


def start(data, out, **options):
    return running(*COMMAND, "train", data, "--out", out, *flags(JOB | options), stderr=subprocess.PIPE)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(gone, processes)), 60)


@pytest.mark.parametrize(("workers", "shards"), [(1, 1), (2, 1), (2, 3), (3, 2)])
def test_every_layout_gives_one_fingerprint(workers, shards, data, expected, tmp_path):
    log = succeed("train", data, "--out", tmp_path, *flags(JOB), "--workers", workers, "--shards", shards).stderr
    shares = json.loads(f"[{re.search('slices a worker: (.*)', log)[1]}]")
    assert (len(shares), sum(shares), min(shares) > 0) == (workers, 5, True)
    assert "Restart" not in log
    assert fingerprint(tmp_path) == expected
    assert sorted(path.name for path in tmp_path.iterdir() if path.name != ".lock") == [
        "checkpoints",
        "head.json",
        "metrics.jsonl",
        "report.html",
        "settings.toml",
    ]


def test_only_the_lost_process_is_replaced_and_progress_forgives_each_loss(data, expected, tmp_path):
    blows = [("worker 1", signal.SIGKILL, None), ("shard 0", signal.SIGKILL, None)]
    blows += [
        ("shard 1", signal.SIGKILL, lambda: is_saving(tmp_path)),
        ("worker 0", signal.SIGSTOP, None),
        ("shard 1", signal.SIGSTOP, None),
    ]

    def after_the_next_save():
        before = CheckpointDirectory(tmp_path).head().latest
        wait_until(lambda: CheckpointDirectory(tmp_path).head().latest != before)
        return nodes(job.pid)

    with start(data, tmp_path, workers=2, shards=2, checkpoint_steps=3, timeout=10, max_restarts=2) as job:
        processes = after_the_next_save()
        everyone = list(processes.values())
        for name, number, moment in blows:
            wait_until(moment or (lambda: True))
            processes[name].send_signal(number)
            line = next(line for line in job.stderr if "Restart" in line)
            assert name in line or "Shard 127.0.0.1" in line
            before, processes = processes, after_the_next_save()
            assert [each for each in before if processes[each] != before[each]] == [name]
            everyone.append(processes[name])
            sl.load(tmp_path)
        assert job.wait(300) == 0
    assert fingerprint(tmp_path) == expected
    assert all_gone(everyone)


def test_a_stopped_job_resumes_on_other_layouts(data, expected, tmp_path):
    with start(data, tmp_path, workers=2, shards=3, epochs=1000) as job:
        assert any("rows/s" in line for line in job.stderr)
        processes = list(nodes(job.pid).values())
        for process in [*processes, job]:  # As a scheduler does.
            process.terminate()
        assert "Stopped and saved" in job.stderr.read()
        assert job.wait() == 143
    assert all_gone(processes)
    step = CheckpointDirectory(tmp_path).manifest("latest").step
    succeed("train", data, "--out", tmp_path, *flags(JOB), "--workers", 1, "--shards", 2, "--max-steps", step + 5)
    assert train(data, out=tmp_path, **JOB).fingerprint == expected


def test_restarts_are_bounded(data, tmp_path):
    with start(data, tmp_path, model="lr", workers=1, max_restarts=1, epochs=1000) as job:

        def kill_any_shard():
            with suppress(KeyError, psutil.NoSuchProcess):
                nodes(job.pid)["shard 0"].kill()
            return job.poll() is not None

        wait_until(kill_any_shard)  # Two losses may not do, as the worker's survey between them is progress.
        assert job.returncode == 2
        assert "Gave up after 1 restart(s): shard 0 was killed by SIGKILL" in job.stderr.read()


def test_no_process_outlives_a_killed_driver_and_no_secret_is_on_show(data, tmp_path):
    with start(data, tmp_path, model="lr", workers=2, shards=1, epochs=1000) as job:
        assert any("rows/s" in line for line in job.stderr)
        processes = list(nodes(job.pid).values())
        assert len(processes) == 3
        assert not any(re.search("[0-9a-f]{64}", " ".join(each.cmdline())) for each in processes)
        listening = [link.laddr.ip for each in processes for link in each.net_connections() if link.status == "LISTEN"]
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        processes[0].suspend()
        job.kill()
    assert all_gone(processes)


def test_early_stopping_over_many_windows_of_a_frame_and_parquet(tmp_path):
    frame = click_table(6000)
    options = {"batch_size": 550, "slice_size": 50, "window_rows": 2500, "patience": 3, "lr": 0.3}
    frame.to_pandas().to_parquet(tmp_path / "a.parquet")
    train(frame, out=tmp_path / "alone", **options)
    train(frame, out=tmp_path / "frame", workers=3, checkpoint_secs=0.2, **options)
    train(tmp_path / "a.parquet", out=tmp_path / "parquet", workers=2, shards=2, **options)
    alone, *others = (CheckpointDirectory(tmp_path / name).manifest("latest") for name in ("alone", "frame", "parquet"))
    assert alone.run["position"]["stopped_early"]
    assert [(each.fingerprint, each.run["position"]) for each in others] == [
        (alone.fingerprint, alone.run["position"])
    ] * 2


def test_uneven_files_and_idle_workers_and_tables(tmp_path, caplog):
    rows = click_table(10).append_column("never", [[None] * 10]).append_column("late", [[None] * 8 + [1, 2]])
    files = [write_csv(rows[a:b], tmp_path / f"{a}.csv") for a, b in [(0, 9), (9, 10), (10, 10)]]
    options = {"model": Linear, "epochs": 1, "no_shuffle": True, "batch_size": 4, "slice_size": 2}
    model = train(files, workers=3, shards=2, quiet=False, **options)
    assert "1 worker(s) will be idle" in caplog.text
    assert sum(show for show, _, _ in stored(model.store["user"]).values()) == 10
    assert model.fingerprint == train(files, **options).fingerprint


def test_async_loses_no_row_and_learns_as_well(data):
    test = data.with_name("test.tsv") if data.suffix == ".tsv" else click_table(5000, seed=1)
    sync, loose = (
        train(data, model="deepfm", epochs=1, **each) for each in ({}, {"mode": "async", "workers": 2, "shards": 2})
    )
    for name in sync.store:
        shows = [{key: row[0] for key, row in stored(each.store[name]).items()} for each in (sync, loose)]
        assert shows[0] == shows[1]
    assert loose.fingerprint != sync.fingerprint
    assert loose.evaluate(test)["auc"] == pytest.approx(sync.evaluate(test)["auc"], abs=0.005)


def freeze_if_saving(job, worker, out):
    """During a save, no worker has been let through to push, and none is scoring."""
    driver = psutil.Process(job.pid)
    driver.suspend()
    wait_until(lambda: driver.status() == psutil.STATUS_STOPPED)
    is_frozen = is_saving(out)
    if is_frozen:
        worker.suspend()
    driver.resume()
    return is_frozen


def test_a_frozen_async_worker_holds_up_nobody(data, tmp_path):
    with start(data, tmp_path, model="fm", mode="async", workers=2, checkpoint_steps=4, timeout=600) as job:
        for _ in range(2):  # Frozen between being let through and pushing, it does hold things up. That is an instant.
            before = CheckpointDirectory(tmp_path).head().latest
            wait_until(lambda before=before: CheckpointDirectory(tmp_path).head().latest != before)
        worker = nodes(job.pid)["worker 1"]
        wait_until(lambda: freeze_if_saving(job, worker, tmp_path))
        assert job.wait(120) == 0
        assert "Restart" not in job.stderr.read()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lr": 1e9}, "diverged"), ({"model": lambda shapes: Linear(shapes)}, "Workers can't import")],
)
def test_a_users_mistake_is_not_retried(options, message, clicks):
    with pytest.raises(sl.InputError, match=message):
        train(clicks, workers=2, **options)
    assert not nodes()


def test_across_network_namespaces_with_tls_and_a_little_chaos():
    need("ip")
    if not (can_isolate() and os.access("/dev/net/tun", os.W_OK)):
        pytest.skip("network namespaces can't be joined here")
    kinds = ["reset", "cut", "slow_link", "long_cut", "pause"]
    said = run_script("chaos.py", "--scenarios", 1, "--timeout", 8, "--kinds", *kinds, isolated=False).stdout
    assert "5 faults in" in said


def test_on_two_ray_nodes_one_of_which_is_lost(data, expected, tmp_path):
    result = run_script("ray_job.py", data, tmp_path / "run", **ray_environment(tmp_path))
    assert "Restart 1 of" in result.stderr
    assert fingerprint(tmp_path / "run") == expected


def test_on_spark_with_a_shard_killed(data, expected, tmp_path):
    result = run_script("spark_job.py", data, tmp_path / "run", **spark_environment())
    assert "shard 1 was killed by SIGKILL. Restart 1 of" in result.stderr
    assert fingerprint(tmp_path / "run") == expected
