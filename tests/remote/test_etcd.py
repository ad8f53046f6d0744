"""Discovery through a real etcd."""

import signal
import subprocess

import numpy as np
import pytest
from support import assert_same_bits, cli, command
from support.services import free_port, need, running, wait_until

import sparseloom as sl
from sparseloom import notices
from sparseloom.remote.etcd import Etcd

IDS = np.arange(200)


@pytest.fixture
def job(tmp_path):
    need("etcd")
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    urls = {"listen-client-urls": client, "advertise-client-urls": client, "listen-peer-urls": peer}
    urls |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}", "data-dir": tmp_path / "etcd"}
    with running("etcd", *(f"--{key}={value}" for key, value in urls.items()), stderr=subprocess.DEVNULL):
        uri = f"etcd://{client.removeprefix('http://')}/job"

        def answers():
            try:
                return Etcd(uri).read() == {}
            except sl.ShardError:
                return False

        wait_until(answers)
        yield uri


def start(shards, job, *arguments, slot=None):
    process = shards.process("--etcd", job, *arguments, stderr=subprocess.PIPE)
    if slot is not None:
        assert process.stdout.readline() == f"holding slot {slot} of 2\n"
    return process


def filled(job, folder):
    store = sl.connect(job, seed=4, timeout=60)
    store.table("t", 3).push(IDS, np.ones((200, 3)))
    store.save(folder)
    return store, store["t"].pull(IDS)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_spare_takes_a_lost_shards_slot_and_restores_it_and_clients_follow(number, shards, job, tmp_path):
    start(shards, job, "--shards", 2, slot=0)
    victim, spare = start(shards, job, slot=1), start(shards, job)
    store, expected = filled(job, tmp_path / "saved")
    other = sl.connect(job, timeout=20)
    victim.send_signal(number)
    assert spare.stdout.readline() == "holding slot 1 of 2\n"
    with notices.collected() as told:
        assert_same_bits(other["t"].pull(IDS), expected)
    assert f"Shard {spare.address} has taken the place" in told[0]
    if number == signal.SIGSTOP:
        victim.send_signal(signal.SIGCONT)
        assert victim.wait(60) == 2
        assert "another has taken slot 1" in victim.stderr.read()
    assert_same_bits(store["t"].pull(IDS), expected)


def test_shards_that_are_all_started_again_restore_themselves(shards, job, tmp_path):
    old = [start(shards, job, "--shards", 2, slot=slot) for slot in range(2)]
    fingerprint = filled(job, tmp_path / "saved")[0].fingerprint()
    for process in old:
        process.terminate()
        process.wait()
    assert set(Etcd(job).read()) == {"shards", "folder"}  # A shard that is told to stop gives up its lease at once.
    for slot in range(2):
        start(shards, job, slot=slot)
    assert sl.connect(job).fingerprint() == fingerprint


def test_an_etcd_that_requires_a_login_says_so(job):
    client = Etcd(job).client
    for path, content in [
        ("auth/user/add", {"name": "root", "password": "a test's own"}),
        ("auth/user/grant", {"user": "root", "role": "root"}),
        ("auth/enable", {}),
    ]:
        client.post(client.get_url(path), json=content)
    with pytest.raises(sl.ShardError, match=r"requires authentication: .*user name is empty"):
        sl.connect(job)
    assert "requires authentication" in command("shard", "--etcd", job, "--shards", 1, code=2)


def test_mistakes(shards, job):
    with pytest.raises(sl.ShardError, match="No shard has registered"):
        sl.connect(job, timeout=1)
    assert "--shards" in cli("shard", "--etcd", job).stderr
    start(shards, job, "--shards", 2, slot=0)
    assert "has 2 shards, not 3" in cli("shard", "--etcd", job, "--shards", 3).stderr
    with pytest.raises(sl.ShardError, match="No shard holds slot 1 of 2"):
        sl.connect(job, timeout=1)
    with pytest.raises(sl.InputError, match="etcd://HOST:PORT/JOB"):
        sl.connect(job.removesuffix("/job"))
