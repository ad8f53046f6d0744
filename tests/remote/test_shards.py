"""What is particular to shards. The store's own contract is tested on them in tests/store and tests/nn."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_same_bits, cli, stored, unit_table
from support.services import free_port, running

import sparseloom as sl
from sparseloom.remote.rpc_client import RetryableError, RpcClient
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import POLL_SECONDS
from sparseloom.store import row_io
from sparseloom.store.local import LocalBackend
from sparseloom.store.share import owners
from sparseloom.store.store import backend_of

IDS = np.arange(300)


def train_a_little(store):
    rng = np.random.default_rng(0)
    dense, tables = store.dense("w", rng.normal(size=(7, 3))), [store.table(f"t{dim}", dim) for dim in (3, 16)]
    for _ in range(5):
        dense.push(rng.normal(size=(7, 3)))
        for table in tables:
            ids = rng.integers(-200, 200, 500)
            table.push(ids, table.pull(ids) + rng.normal(size=(500, table.dim)))
    return store.fingerprint()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_number_of_shards_gives_the_bits_of_one_process(count, shards):
    assert train_a_little(sl.connect(shards.threads(count), seed=3)) == train_a_little(sl.Store(seed=3))


@pytest.mark.parametrize("step", [1, 8, 2**32, 2**52])
def test_patterned_ids_spread_evenly(step):
    counts = np.bincount(owners(np.arange(4000, dtype=np.uint64) * np.uint64(step), 8))
    assert 400 < counts.min() <= counts.max() < 600


def test_a_checkpoint_passes_through_any_layouts(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(row_io, "PART_BYTES", 20_000)
    edges = [0, 1, 2**63 - 1, 2**63, 2**64 - 3, 2**64 - 2, 2**64 - 1]
    store = sl.connect(shards.threads(2), seed=9)
    train_a_little(store)
    unit_table(store=store).push([7], [[1]])
    store["t"].assign(edges, np.arange(1, 8)[:, None])
    for layout in (3, 0, 5, 1, 3):
        store.save(tmp_path)
        fingerprint, store = store.fingerprint(), sl.connect(shards.threads(layout)) if layout else sl.Store()
        store.restore(tmp_path)
        assert (store.fingerprint(), store.seed) == (fingerprint, 9)
    store["t"].push([7], [[1]])
    assert store["t"].pull([*edges, 7])[:, 0].tolist() == [1, 2, 3, 4, 5, 6, 7, pytest.approx(0.829289, abs=1e-6)]


def test_a_shard_reads_only_its_own_files(shards, tmp_path, monkeypatch):
    first = sl.connect(shards.threads(4))
    train_a_little(first)
    first.save(tmp_path)
    read, read_part = [], row_io.read_part
    monkeypatch.setattr(row_io, "read_part", lambda folder, entry: read.append(entry.range) or read_part(folder, entry))
    sl.connect(shards.threads(2)).restore(tmp_path)
    assert sorted(read) == [0, 1, 2, 3]


def test_a_step_is_one_pull_and_one_push_of_distinct_ids_to_all_shards_at_once(shards):
    calls, together = [], threading.Barrier(2, timeout=60)

    def watched(shard):
        def answer(request):
            if request.header["call"] in ("pull", "push") and request.arrays:
                calls.append((request.header["call"], len(request.arrays[2])))
                together.wait()
            return shard.answer(request)

        return answer

    store = sl.connect([shards.thread(watched(Shard())) for _ in range(2)])
    layer = sl.nn.EmbeddingFields([store.table(f"t{n}", 4) for n in range(10)])
    layer(torch.arange(1000).reshape(100, 10) % 70).sum().backward()
    sl.nn.TableOptimizer(layer).step()
    assert [call for call, _ in calls] == ["pull", "pull", "push", "push"]
    assert sum(count for _, count in calls) == 2 * 70


def test_a_push_whose_answer_is_lost_is_sent_again_and_applied_once(shards, monkeypatch):
    table, call, pushes = unit_table(sl.optim.SGD(lr=1), store=sl.connect(shards.threads(2))), RpcClient.call, []

    def lossy(client, request, seconds):
        reply = call(client, request, seconds)
        if request.header["call"] == "push":
            pushes.append(client.address)
            if pushes.count(client.address) < 3:
                raise RetryableError("lost")
        return reply

    monkeypatch.setattr(RpcClient, "call", lossy)
    table.push(IDS, np.ones((300, 1)))
    assert len(pushes) >= 6
    assert stored(table) == {key: [1, [0], []] for key in IDS}


def test_clients_in_any_order_share_tables_and_lose_no_update(shards):
    addresses = shards.threads(3)

    def work(turn):
        with sl.connect(addresses[turn:] + addresses[:turn], seed=0) as store:
            table = unit_table(sl.optim.SGD(lr=1), store=store)
            for _ in range(20):
                table.push(IDS, IDS[:, None])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    np.testing.assert_array_equal(sl.connect(addresses[::-1])["t"].pull(IDS)[:, 0], 1 - 60 * IDS)


def test_clients_of_one_set_of_shards_may_take_turns_to_save(shards, tmp_path):
    addresses = shards.threads(2)
    ids = [sl.connect(addresses).save(tmp_path) for _ in range(3)]
    assert [each[:6] for each in ids] == ["000001", "000002", "000003"]


def test_a_wrong_list_of_shards_is_refused_and_scrambles_nothing(shards):
    (a, b, c), others, blank = shards.threads(3), shards.threads(3), shards.thread()
    store = sl.connect([a, b, c], seed=1)
    fingerprint = train_a_little(store)
    sl.connect(others)
    for addresses, message in [
        ([a, b], "one of 3, but 2 are listed"),
        ([a, b, c, blank], "one of 3, but 4 are listed"),
        ([a, b, others[0]], "another set of shards"),
        ([a, b, b], "twice"),
        ([a, b, blank], "List them all"),
        ("a;b", "not an address"),
    ]:
        with pytest.raises(sl.SparseloomError, match=message):
            sl.connect(addresses)
    with pytest.raises(sl.InputError, match="seed 1, not 2"):
        sl.connect([a, b, c], seed=2)
    assert store.fingerprint() == fingerprint


def test_a_listed_shard_cannot_be_swapped_while_it_lives(shards, tmp_path):
    a, b = shards.threads(2)
    store = sl.connect([a, b])
    fingerprint = train_a_little(store)
    store.save(tmp_path)
    with pytest.raises(sl.ShardError, match="List them all"):
        sl.connect([a, shards.thread()])
    assert store.fingerprint() == fingerprint


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_shard_is_an_error_that_names_it_and_the_last_checkpoint_loads(number, shards, tmp_path):
    victim = shards.process("--listen", "127.0.0.1:0")
    store, restored = sl.connect([*shards.threads(2), victim.address], timeout=60), sl.Store()
    fingerprint = train_a_little(store)
    store.save(tmp_path)
    backend_of(store).cluster._timeout = 2  # Only now: the shard may have had kernels to compile.
    victim.send_signal(number)
    for call in (lambda: store["t3"].pull(IDS), lambda: store.save(tmp_path)):
        with pytest.raises(sl.ShardError, match=victim.address):
            call()
    restored.restore(tmp_path)
    assert restored.fingerprint() == fingerprint


def test_a_shard_restarted_with_nothing_saved_is_an_error_not_an_empty_table(shards):
    victim = shards.process("--listen", f"127.0.0.1:{free_port()}")
    table = unit_table(store=sl.connect(victim.address))
    victim.kill()
    victim.wait()
    shards.process("--listen", victim.address)
    with pytest.raises(sl.ShardError, match="no checkpoint with its rows"):
        table.pull([1])


def test_a_shard_restarted_at_its_address_restores_its_part(shards, tmp_path):
    victim = shards.process("--listen", f"127.0.0.1:{free_port()}")
    store = sl.connect([shards.thread(), victim.address])
    train_a_little(store)
    store.save(tmp_path)
    later, expected = store.table("later", 2), store["t3"].pull(IDS)
    victim.kill()
    victim.wait()
    shards.process("--listen", victim.address)
    assert_same_bits(store["t3"].pull(IDS), expected)
    later.push(IDS, np.ones((300, 2)))
    assert len(later) == 300


def test_a_replacement_takes_the_checkpoint_that_the_others_went_back_to(shards, tmp_path):
    second = [Shard()]
    store = sl.connect([shards.thread(), shards.thread(lambda request: second[-1].answer(request))])
    fingerprint, older = train_a_little(store), store.save(tmp_path)
    store["t3"].push(IDS, np.ones((300, 3)))
    store.save(tmp_path)
    store.restore(f"{tmp_path}@{older}")
    second.append(Shard())
    assert store.fingerprint() == fingerprint


def test_a_fingerprint_may_take_longer_than_a_calls_deadline(shards, monkeypatch):
    timeout, shard, digest = 3, Shard(), LocalBackend.digest
    waits, begun, outlasted = [], [], threading.Event()

    def answer(request):
        reply = shard.answer(request)
        waits.extend([POLL_SECONDS] * (request.header["call"] == "digest"))
        if sum(waits) > timeout / 2:
            outlasted.set()
        return reply

    def slow(backend, name):
        begun.append(name)
        outlasted.wait(2 * timeout)
        return digest(backend, name)

    tables = [unit_table(store=store) for store in (sl.Store(), sl.connect(shards.thread(answer)))]
    for table in tables:
        table.push(IDS, IDS[:, None])
    expected, store = tables[0].store.fingerprint(), tables[1].store
    backend_of(store).cluster._timeout = timeout  # Only now: there may have been kernels to compile.
    monkeypatch.setattr(LocalBackend, "digest", slow)
    assert (store.fingerprint(), begun, outlasted.is_set()) == (expected, ["t"], True)


def test_parameter_server_variables_and_shards_that_exit_with_their_job(shards):
    variables = {
        **os.environ,
        "ps_hosts": f"127.0.0.1:{free_port()},127.0.0.1:{free_port()}",
        "worker_hosts": "a:1,b:1",
    }
    servers = [shards.process(env={**variables, "job_name": "ps", "task_index": str(n)}) for n in range(2)]
    script = "import sparseloom as sl; t = sl.connect().table('t', 1); t.push([{}], [[1]]); print(len(t)); assert {}"
    for index, key, succeeds in [(0, 1, True), (1, 2, False), (1, 3, True)]:
        assert [server.poll() for server in servers] == [None, None]
        environment = {**variables, "job_name": "worker", "task_index": str(index)}
        with running(
            sys.executable, "-c", script.format(key, succeeds), env=environment, stdout=subprocess.PIPE
        ) as worker:
            assert worker.communicate()[0] == f"{key}\n"
    assert [server.wait(60) for server in servers] == [0, 0]


def test_a_shard_loads_no_framework_and_ends_on_sigterm(shards, tmp_path):
    with (tmp_path / "imports").open("w") as log:
        shard = shards.process(env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}, stderr=log)
    train_a_little(sl.connect(shard.address, timeout=120))
    second = cli("shard", "--listen", shard.address)
    assert (second.returncode, second.stderr.count("\n")) == (2, 1)
    assert "Can't listen" in second.stderr
    shard.terminate()
    assert shard.wait() == 143
    imported = {line.split()[-1] for line in (tmp_path / "imports").read_text().splitlines()}
    assert imported & {"numba", "torch", "tensorflow"} == {"numba"}
