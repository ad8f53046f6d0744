"""However large or slow its clients are, the server's memory is bounded and /health answers."""

import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support import COMMAND, assert_same_bits, click_table, train
from support.served import client_of, predict, serving
from support.services import running, wait_until

import sparseloom as sl
from sparseloom.serving import connections, lanes
from sparseloom.serving.limits import Limits
from sparseloom.serving.request_scanner import MIN_SCANNED_BYTES

ROW = {"item": "item-3", "tags": "a|b"}
HEAD = b"POST /v1/predict HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("limits") / "run"
    tags = np.random.default_rng(0).choice(["a|b", "b", "7|c"], 800)
    table = click_table(800).select(["click", "item"]).append_column("tags", pa.array(tags))
    train(table, multi="tags", epochs=1, out=out)
    return out


@pytest.fixture(scope="module")
def client(run):
    with serving(run) as started:
        yield started


@pytest.fixture
def connect():
    """Opens bare connections to a client's server, and sends each some bytes."""
    with ExitStack() as stack:

        def opened(client, sent):
            address = (client.base_url.host, client.base_url.port)
            connection = stack.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(sent)
            return connection

        yield opened


def is_dropped(connection):
    with suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


MANY = "|".join(["7"] * 3000)


@pytest.mark.parametrize(
    ("context", "instances"),
    [
        (MANY, [{}] * 10_000),
        (MANY, [{}] * 9_999 + [{"tags": "a"}]),
        (MANY, [{}] * 9_999 + [{"tags": ["a"]}]),
        (f"[{' '.join(['7'] * 3000)}]", [{}] * 10_000),
        ([7] * 300, [{}] * 10_000),
        (None, [{"tags": MANY}] * 700),
    ],
    ids=["text", "scanned", "mixed", "printed", "list", "own"],
)
def test_ids_are_counted_with_the_context_repeated(client, context, instances):
    response = client.post("/v1/predict", json={"context": {"item": 1, "tags": context}, "instances": instances})
    assert (response.status_code, "limit of 2,000,000 ids" in response.json()["error"]) == (413, True)


def test_the_contexts_text_is_limited_with_its_repeats(client):
    for column, value in (("tags", "|".join(["7"] * 6600)), ("item", "x" * 7000)):
        response = client.post("/v1/predict", json={"context": ROW | {column: value}, "instances": [{}] * 10_000})
        assert (response.status_code, "64,000,000 bytes" in response.json()["error"]) == (413, True)


def test_the_costliest_requests_keep_a_server_under_500_mb(run):
    distinct = [{"tags": "|".join(map(str, range(start, start + 197)))} for start in range(0, 1_970_000, 197)]
    requests = [
        (413, {"tags": "|".join(["7"] * 6600)}, [{}] * 10_000),
        (200, {"item": "é" + "x" * 6300}, [{}] * 10_000),
        (200, {}, distinct),
    ]
    with running(*COMMAND, "serve", run, "--listen", "127.0.0.1:0", stdout=subprocess.PIPE) as process:
        with client_of(process.stdout.readline().split()[-1]) as client:
            for status, context, instances in requests:
                body = {"context": dict.fromkeys(ROW) | context, "instances": instances}
                assert client.post("/v1/predict", json=body).status_code == status
        peak_kilobytes = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    assert int(peak_kilobytes) * 1024 < 500e6


def test_blank_cells_count_as_ids(run):
    with serving(run, limits=Limits(ids=100)) as client:
        for count, status in ((50, 200), (51, 413)):
            body = {"context": dict.fromkeys(ROW), "instances": [{}] * count}
            assert client.post("/v1/predict", content=json.dumps(body).ljust(MIN_SCANNED_BYTES)).status_code == status


def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(client):
    body = b'{"instances": [' + b"[]," * 5_000_000  # Parsing would find it cut off.
    for path in ("/v1/predict", "/v1/embeddings"):
        response = client.post(path, content=body)
        assert (response.status_code, "limit of 2,000,000" in response.json()["error"]) == (413, True)


def test_the_rows_in_an_answer_are_limited(run):
    with serving(run, limits=Limits(ids=1600)) as client:
        for count, status in ((100, 200), (101, 413)):
            assert client.post("/v1/embeddings", json={"table": "item", "ids": [1] * count}).status_code == status


def test_a_request_that_is_heavy_for_its_size_gives_predicts_bits(client, run):
    instances = [{"item": f"item-{number}"} for number in range(1100)]
    tags = "|".join(["a", "b", "c"] * 200)
    expected = sl.load(run).predict(pa.Table.from_pylist([row | {"tags": tags} for row in instances]))
    assert_same_bits(np.float32(predict(client, instances, context={"tags": tags})["predictions"]), expected)


def test_more_large_bodies_than_there_is_room_for_are_answered_in_turn(run):
    body = json.dumps({"instances": [ROW]}).encode().ljust(1 << 21)
    with serving(run, limits=Limits(body_bytes=len(body))) as client, ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda _: client.post("/v1/predict", content=body).status_code, range(16))
        assert set(statuses) == {200}


def test_bodies_are_not_read_while_the_room_for_them_is_full(run, connect, monkeypatch):
    size = 1 << 20
    body = json.dumps({"instances": [ROW]}).encode().ljust(size)
    with serving(run, limits=Limits(body_bytes=size)) as client:
        stalled = [connect(client, HEAD % size + body[:-1]) for _ in range(2)]
        # Only once those are being read, or they could time out themselves and leave the room empty.
        predict(client, [ROW])
        monkeypatch.setattr(lanes, "QUEUE_SECONDS", 0.2)
        wait_until(lambda: client.post("/v1/predict", content=body).status_code == 503)
        assert len(predict(client, [ROW])["predictions"]) == 1
        for connection in stalled:
            connection.close()
        wait_until(lambda: client.post("/v1/predict", content=body).status_code == 200)


def test_stalled_connections_are_dropped_and_an_idle_one_is_kept(client, connect, monkeypatch):
    body = json.dumps({"instances": [ROW]}).encode()
    request = HEAD % len(body) + body
    with monkeypatch.context() as patch:
        patch.setattr(connections, "MAX_STALL_SECONDS", 0.3)
        patch.setattr(connections, "_CHECK_SECONDS", 0.1)
        idle = connect(client, request)
        stalled = [connect(client, request[:end]) for end in (0, 20, -1) for _ in range(20)]
        assert all(map(is_dropped, stalled))
    idle.sendall(request.replace(b"Host", b"Connection: close\r\nHost"))
    with idle.makefile("rb") as answers:
        assert answers.read().count(b"200 OK") == 2


def test_a_new_connection_displaces_the_quietest(run, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(connections, "MAX_STALL_SECONDS", 1000)
    with serving(run) as client:
        stalled = [connect(client, b"") for _ in range(10)]
        assert client.get("/health").status_code == 200
        assert all(map(is_dropped, stalled[:8]))


def test_headers_without_an_end_are_refused(client, connect):
    with pytest.raises(ConnectionError):
        connect(client, b"GET /health HTTP/1.1\r\nPadding: " + b"x" * (32 << 20))
    assert client.get("/health").status_code == 200


@pytest.mark.parametrize("seconds", [0, 1000], ids=["threads", "event-loop"])
def test_an_answer_is_the_same_wherever_it_is_finished(client, run, monkeypatch, seconds):
    monkeypatch.setattr(lanes, "_HANDOVER_SECONDS", seconds)
    monkeypatch.setattr(lanes, "_QUICK_SECONDS", seconds)
    requests = [[ROW | {"item": f"item-{n}"} for n in range(size)] for size in range(1, 200, 9)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda instances: predict(client, instances), requests))
    expected = sl.load(run).predict(pa.Table.from_pylist(requests[-1]))
    for instances, answer in zip(requests, answers, strict=True):
        assert_same_bits(np.float32(answer["predictions"]), expected[: len(instances)])
    assert client.post("/v1/predict", json={"instances": [{"item": [1, 2], "tags": "a"}]}).status_code == 422
