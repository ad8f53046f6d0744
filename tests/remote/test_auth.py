"""A request that is unauthenticated, malformed or oversized is refused, and the shard goes on."""

import json
import os
import random
import socket
import struct
from contextlib import contextmanager

import numpy as np
import pytest
from support import cli, stored, unit_table

import sparseloom as sl
from sparseloom.remote import connection, server, wire
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ClientAccess, JobSecret, ServerAccess
from sparseloom.remote.rpc_client import RpcClient
from sparseloom.remote.server import Server
from sparseloom.remote.shard import Shard
from sparseloom.remote.wire import Message
from sparseloom.store.store import backend_of


@pytest.mark.parametrize("given", [{}, {"token": "t" * 16}, {"certificate": b"c", "key": b"k"}])
def test_off_loopback_a_shard_needs_both_tls_and_a_token(given):
    with pytest.raises(sl.InputError, match=r"needs TLS.*--insecure"):
        Server(Shard().answer, Address("0.0.0.0", 0), ServerAccess(**given))


def test_a_token_leaves_the_machine_only_over_tls_unless_the_network_is_trusted(monkeypatch, tmp_path):
    (tmp_path / "ca.pem").write_text(JobSecret.make(tls=True).certificate)
    dialled = []

    class Dialled(Exception):
        pass

    def dial(location, timeout):
        if location[0] != "shard.invalid":  # An earlier test's thread is still trying its own shard.
            raise ConnectionRefusedError
        dialled.append(location)
        raise Dialled

    monkeypatch.setattr(socket, "create_connection", dial)  # So nothing is sent anywhere.
    with pytest.raises(sl.InputError, match=r"shard\.invalid:1 in the clear.*tls_ca=.*insecure=True"):
        sl.connect("shard.invalid:1", token="t" * 16)
    with pytest.raises(sl.InputError, match="must name a PEM certificate"):
        sl.connect("shard.invalid:1", token="t" * 16, tls_ca=__file__)
    assert dialled == []
    for options in ({"insecure": True}, {"tls_ca": tmp_path / "ca.pem"}, {"token": None}):
        with pytest.raises(Dialled):
            sl.connect("shard.invalid:1", **{"token": "t" * 16, **options})
    monkeypatch.setenv("SPARSELOOM_INSECURE", "1")
    with pytest.raises(Dialled):
        sl.connect("shard.invalid:1", token="t" * 16)


def test_tls_and_a_token_from_the_command_line(shards, tmp_path):
    secret, other = JobSecret.make(tls=True), JobSecret.make(tls=True)
    for name, text in {
        "cert": secret.certificate,
        "key": secret.key,
        "token": secret.token + "\n",
        "other": other.certificate,
    }.items():
        (tmp_path / name).write_text(text)
    flags = ["--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key", "--token-file", tmp_path / "token"]
    address = shards.process("--listen", "127.0.0.1:0", *flags).address
    right = {"token": secret.token, "tls_ca": tmp_path / "cert", "tls_name": secret.client.tls_name}
    sl.connect(address, **right).table("t", 1)
    for change, message in [
        ({"token": None}, "refuses the token"),
        ({"token": other.token}, "refuses the token"),
        ({"tls_ca": None, "tls_name": None, "timeout": 2}, "expects TLS"),
        ({"tls_ca": tmp_path / "other", "timeout": 2}, "TLS handshake"),
        ({"tls_name": "elsewhere", "timeout": 2}, "TLS handshake"),
    ]:
        with pytest.raises(sl.ShardError, match=message) as error:
            sl.connect(address, **right | change)
        assert secret.token not in str(error.value)
    assert list(sl.connect(address, **right)) == ["t"]
    assert secret.token not in repr(secret) + repr(secret.server) + repr(secret.client)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--listen", "0.0.0.0:0"], {}, "needs TLS"),
        (["--listen", "7001"], {}, "HOST:PORT"),
        ([], {"SPARSELOOM_TOKEN": "short"}, "A token must be"),
        ([], {"job_name": "ps"}, "ps_hosts"),
    ],
)
def test_mistakes_in_starting_a_shard(arguments, variables, message):
    result = cli("shard", *arguments, env={**os.environ, **variables})
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.fixture
def recorded(shards):
    """A table on two shards, a client of one of those shards, and a real request of each kind that it was sent."""
    requests, shard = {}, Shard()

    def answer(request):
        requests.setdefault(
            request.header.get("call"), Message(request.header, [each.copy() for each in request.arrays])
        )
        return shard.answer(request)

    address = shards.thread(answer)
    table = sl.connect([address, shards.thread()]).table("t", 3)
    table.assign(np.arange(50), table.pull(np.arange(50)))
    table.push(np.arange(50), np.ones((50, 3)), clicks=np.ones(50))
    table.age()
    table.evict(min_show=0.5)
    table.frozen = False
    table.store.table("few", 1, max_rows=5).push(np.arange(50), np.ones((50, 1)))
    backend_of(table.store).replace("t", backend_of(table.store).export("t"))
    return table, RpcClient(Address.parse(address), ClientAccess()), dict(requests)


def test_requests_that_would_misdirect_a_kernel_are_refused(recorded):
    table, client, requests = recorded
    before, (header, (dims, bounds, ids, counts, clicks, gradients)) = stored(table), requests["push"]
    for number, (change, arrays) in enumerate(
        [
            ({}, [dims + 1, bounds, ids, counts, clicks, gradients]),
            ({}, [-dims, bounds, ids, counts, clicks, gradients]),
            ({}, [dims, bounds * 1000, ids, counts, clicks, gradients]),
            ({}, [dims, bounds, ids, counts[:-1], clicks, gradients]),
            ({}, [dims, bounds, ids, counts, clicks[:-1], gradients]),
            ({}, [dims, bounds, ids, counts, clicks, gradients[:-1]]),
            ({}, [dims, bounds, ids.astype(float), counts, clicks, gradients]),
            ({}, [dims, bounds, ids + np.uint64(1000), counts, clicks, gradients]),
            ({}, [dims, bounds, ids, counts, clicks, gradients * np.nan]),
            ({"tables": [["t"], ["t"]], "rated": [False, False]}, [dims, bounds, ids, counts, clicks, gradients] * 2),
            ({"rated": [True]}, [dims, bounds, ids, counts, clicks, gradients, np.float32([np.nan])]),
            ({"protocol": 99}, [dims, bounds, ids, counts, clicks, gradients]),
            ({"call": "save", "folder": ".", "base": None}, []),
        ]
    ):
        with pytest.raises(sl.SparseloomError):
            client.call(Message({**header, "client": f"other {number}", **change}, arrays), 60)
    assert stored(table) == before


def test_a_shard_survives_mutated_requests(recorded):
    table, client, requests = recorded
    rng, refused = random.Random(0), 0
    junk = [None, -1, 2**70, "", "x", [], [[]], [["t", "t"]], {}, {"t": 1}, 1.5]
    for number in range(400):
        header, arrays = rng.choice(list(requests.values()))
        header, arrays = {**header, "client": str(number)}, [each.copy() for each in arrays]
        if arrays and rng.random() < 0.7:
            at = rng.randrange(len(arrays))
            arrays[at].view(np.uint8)[rng.randrange(arrays[at].nbytes)] = rng.randrange(256)
            arrays[at] = arrays[at][: rng.choice([None, None, -1, 0])]
        else:
            header[rng.choice(list(header))] = rng.choice(junk)
        try:
            client.call(Message(header, arrays), 60)
        except sl.SparseloomError:
            refused += 1
    assert refused > 200
    table.assign([1, 2, 3], np.eye(3))
    assert table.pull([1, 2, 3]).tolist() == np.eye(3).tolist()


@contextmanager
def greeted(address):
    """A connection to a shard that has let it in."""
    with socket.create_connection(Address.parse(address), 60) as stream:
        stream.sendall(connection.greeting(None))
        assert stream.recv(1) == connection.WELCOME
        yield connection.Connection(stream, is_server=False)


def prefix(outline_bytes, body_bytes):
    return struct.pack("<4sIQ", connection.MAGIC, outline_bytes, body_bytes)


@pytest.mark.parametrize(
    "outline",
    [
        b"",
        b"[" * 100_000,
        [],
        {"header": [], "arrays": []},
        {"header": {}, "arrays": [["object", 1]]},
        {"header": {}, "arrays": [["float32", 17]]},
        {"header": {}, "arrays": [["float32", -1]]},
        {"header": {}, "arrays": [["uint8", 1], ["uint8", 1]]},
    ],
    ids=lambda outline: repr(outline)[:60],
)
def test_what_is_not_a_message_at_all(outline, shards):
    address = shards.thread()
    text = outline if isinstance(outline, bytes) else json.dumps(outline).encode()
    with greeted(address) as shard:
        shard.socket.sendall(prefix(len(text), 64) + text + bytes(64))
        assert "malformed" in shard.receive().header["message"]
    assert len(unit_table(store=sl.connect(address))) == 0


@pytest.mark.parametrize(
    ("sizes", "message"), [((9 << 20, 0), "settings can take 8,388,608 bytes"), ((2, 1 << 40), "One call can move")]
)
def test_a_request_that_is_too_large_is_refused_before_it_is_received(sizes, message, shards):
    with greeted(shards.thread()) as shard:
        shard.socket.sendall(prefix(*sizes))
        assert message in shard.receive().header["message"]


def test_a_client_that_stalls_is_dropped_and_one_that_is_idle_is_not(shards, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.5)
    address = shards.thread()
    with (
        greeted(address) as idle,
        greeted(address) as stalled,
        socket.create_connection(Address.parse(address)) as mute,
    ):
        stalled.socket.sendall(prefix(2, 0))
        assert (stalled.socket.recv(1), mute.recv(1)) == (b"", b"")
        idle.send(connection.encode(Message({"protocol": wire.PROTOCOL, "call": "hello"})))
        assert idle.receive().header["member"] is None


def test_a_client_refuses_a_header_that_is_too_long(shards):
    client = RpcClient(Address.parse(shards.thread()), ClientAccess())
    with pytest.raises(sl.InputError, match="names and settings can take 8,388,608 bytes"):
        client.call(Message({"call": "hello", "tables": "t" * (8 << 20)}), 60)
    assert client.call(Message({"call": "hello"}), 60).header["member"] is None


def test_a_shard_answers_with_a_bounded_number_of_rows_and_the_client_asks_in_parts(recorded, monkeypatch):
    table, client, requests = recorded
    ids = np.arange(1000)
    expected = table.pull(ids)
    monkeypatch.setattr(wire, "MAX_PULL_BYTES", 100)
    with pytest.raises(sl.InputError, match="One answer can hold 100 bytes"):
        client.call(requests["pull"], 60)
    monkeypatch.setattr(wire, "MAX_PULL_BYTES", 1000)
    np.testing.assert_array_equal(table.pull(ids), expected)


def test_an_oversized_call_changes_nothing(shards, monkeypatch):
    table = sl.connect(shards.thread()).table("t", 64)
    ids = np.arange(20_000)
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1 << 20)
    for call in (lambda: table.pull(ids), lambda: table.push(ids, np.ones((len(ids), 64)))):
        with pytest.raises(sl.InputError, match="One call can move 1,048,576 bytes"):
            call()
    assert len(table) == 0
