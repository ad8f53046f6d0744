"""Requests, good and bad, and who may send them."""

import json
import random
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pyarrow as pa
import pytest
from support import COMMAND, click_table, command, train
from support.served import client_of, predict, scrape, serving
from support.services import running

import sparseloom as sl
from sparseloom.remote.auth import JobSecret, ServerAccess
from sparseloom.serving.limits import Limits
from sparseloom.store.store import backend_of

BIG = 2**53
ROW = {"user.id": BIG + 1, "item": "item-3", "price": 2.5, "tags": ["a", "b"], "words": "x:2|y:0.5"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("http") / "run"
    table = click_table(800).select(["click", "item", "price"])
    table = table.append_column("user.id", pa.array(BIG + rng.integers(3, size=800)))
    table = table.append_column("tags", pa.array(rng.choice(["a|b", "b", "7|c"], 800)))
    table = table.append_column("words", pa.array(rng.choice(["x:1|y:2", "y:3", "x:0.2"], 800)))
    train(table, multi="tags", weighted="words", epochs=2, out=out)
    return out


@pytest.fixture(scope="module")
def client(run):
    with serving(run, limits=Limits(body_bytes=100_000, instances=300)) as started:
        yield started


def test_ids_beyond_a_floats_reach_stay_apart_as_numbers_or_text(client):
    ids = [BIG, BIG + 1, BIG + 2, str(BIG + 1), None, "unseen"]
    found = predict(client, [ROW | {"user.id": each} for each in ids])["predictions"]
    assert len({round(each, 6) for each in found}) == 4
    assert found[1] == pytest.approx(found[3], abs=1e-7)
    assert found[4] == pytest.approx(found[5], abs=1e-7)


@pytest.mark.parametrize(
    "change",
    [
        {"tags": "a|b"},
        {"tags": ["a", None, "b"]},
        {"words": {"x": 2, "y": 0.5}},
        {"words": [["x", 2], {"id": "y", "weight": "0.5"}]},
        {"words": ["x:2", "y:0.5"]},
        {"price": "2.5", "item": ["item-3"]},
        {"click": 1, "unused": {"deep": [1]}},
    ],
)
def test_a_cell_may_be_written_in_several_ways(client, change):
    first, second = predict(client, [ROW, ROW | change])["predictions"]
    assert first == pytest.approx(second, abs=1e-7)
    assert predict(client, [{}], context=ROW | change)["predictions"] == pytest.approx([first], abs=1e-7)


def test_names_go_by_the_rules_of_files(client):
    other = {"User": {"id": BIG + 1}, "ITEM": "item-3", **{key: ROW[key] for key in ("price", "tags", "words")}}
    assert predict(client, [other]) == predict(client, [ROW])


def test_a_context_is_what_each_instance_would_have_repeated(client):
    instances = [{"item": "item-1"}, {"item": "item-2", "tags": [7]}, {"user.id": None}, {}]
    answer = predict(client, instances, context=ROW)
    assert answer == predict(client, [ROW | each for each in instances])
    assert len(set(answer["predictions"])) == 4
    assert predict(client, [], context=ROW)["predictions"] == []


@pytest.mark.parametrize(
    ("body", "status", "field", "says"),
    [
        (b"", 400, "body", "not JSON"),
        (b'{"instances": [{"item": "\xff"}]}', 400, "body", "UTF-8"),
        (b"[" * 90_000, 400, "body", "nested"),
        ([ROW], 422, "body", "object"),
        ({}, 422, "instances", "missing"),
        ({"instance": [ROW]}, 422, "instance", 'Did you mean "instances"?'),
        ({"instances": ROW}, 422, "instances", "list"),
        ({"instances": [ROW, 3]}, 422, "instances[1]", "object"),
        ({"instances": [ROW], "context": []}, 422, "context", "object"),
        ({"instances": [ROW, ROW | {"price": "cheap"}]}, 422, "instances[1].price", '"cheap", not a number.'),
        ({"instances": [{}], "context": ROW | {"price": 1e30}}, 422, "context.price", "finite"),
        ({"instances": [ROW | {"price": True}]}, 422, "instances[0].price", "not a number"),
        ({"instances": [ROW, ROW | {"user.id": 1.5e19}]}, 422, "instances[1].user.id", "rounded"),
        ({"instances": [ROW | {"item": ["a", "b"]}]}, 422, "instances[0].item", "list"),
        ({"instances": [ROW | {"item": {"a": 1}}]}, 422, "instances[0].item", "object"),
        ({"instances": [ROW | {"item": "\ud800"}]}, 422, "instances[0].item", "surrogate"),
        ({"instances": [ROW, ROW | {"tags": [["a", "b"]]}]}, 422, "instances[1].tags", "list"),
        ({"instances": [ROW, ROW | {"words": {"x": "much"}}]}, 422, "instances[1].words", "not a number"),
        ({"instances": [{"iten": 1, "price": 1}]}, 422, "instances[0].item", 'Is it "iten"?'),
        ({"instances": [ROW] * 301}, 413, "instances", "limit is 300"),
        ({"instances": [ROW | {"item": "x" * 100_000}]}, 413, "body", "100,000"),
        ({"instances": [{}] * 300, "context": ROW | {"item": "x" * 5000}}, 413, "context", "800,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_its_field(client, body, status, field, says):
    response = client.post("/v1/predict", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, response.json()["field"]) == (status, field)
    assert response.json()["error"].startswith(field)
    assert says in response.json()["error"]
    assert response.json()["error"].count(".", -2) + response.json()["error"].count("?", -2) == 1


def test_a_body_without_a_length_is_limited_too(client):
    assert client.post("/v1/predict", content=iter([b" " * 60_000] * 2)).status_code == 413
    assert client.post("/v1/predict", content=iter([b'{"instances"', b": []}"])).status_code == 200


def test_a_client_that_sends_all_before_it_reads_still_gets_its_refusal(client):
    with closing(HTTPConnection(client.base_url.host, client.base_url.port, timeout=60)) as connection:
        connection.request("POST", "/v1/predict", b" " * (30 << 20), {"Connection": "close"})
        assert connection.getresponse().status == 413


def test_no_json_makes_a_server_error(client):
    rng = random.Random(0)
    atoms = [None, True, 0, -1, 2**70, 0.5, 1e300, 9e18, float("nan"), float("inf"), "", "a:b", "1,234", "\0", "\udc00"]

    def value(depth):
        kind = rng.random() if depth else 1
        if kind < 0.15:
            return {rng.choice(["id", "weight", "x", "\udc00"]): value(depth - 1) for _ in range(rng.randrange(3))}
        return [value(depth - 1) for _ in range(rng.randrange(3))] if kind < 0.4 else rng.choice(atoms)

    def row():
        return {rng.choice([*ROW, "user", "TAGS", "\udc00"]): value(3) for _ in range(rng.randrange(2))}

    statuses = set()
    for _ in range(250):
        body = {"instances": [row() for _ in range(rng.randrange(3))], "context": ROW | row()}
        statuses.add(client.post("/v1/predict", content=json.dumps(body)).status_code)
        body = {"table": rng.choice(["item", "item", value(1)]), "ids": value(2)}
        statuses.add(client.post("/v1/embeddings", content=json.dumps(body)).status_code)
    assert statuses == {200, 422}


def test_embeddings(client, run):
    ids = [BIG + 1, str(BIG), None, 5, BIG + 1]
    answer = client.post("/v1/embeddings", json={"table": "user.id", "ids": ids}).json()
    assert answer["found"] == [True, True, False, False, True]
    assert (
        answer["embeddings"] == sl.load(run).store["user.id"].pull([BIG + 1, BIG, 5, 5, BIG + 1], train=False).tolist()
    )
    for body, field in [({"table": "dense:bias", "ids": [0]}, "table"), ({"table": "item", "ids": [1, {}]}, "ids[1]")]:
        assert client.post("/v1/embeddings", json=body).json()["field"] == field


def test_the_model_is_described_and_has_no_optimizer_state(client, run):
    about, model = client.get("/v1/model").json(), sl.load(run)
    assert (about["step"], about["fingerprint"]) == (model.step, model.fingerprint)
    assert about["checkpoint"] == json.loads((run / "head.json").read_text())["best"]
    assert (set(about["columns"]), about["tables"]["user.id"]) == (set(ROW), {"rows": 3, "dim": 16})
    assert backend_of(model.store).export("item").state.size
    held = client.reloader.current.rows
    assert not any(held.table_memory.read(name).state.size for name in held.specs)

    described = client.get("/openapi.json").json()
    assert set(described["paths"]) == {
        "/v1/predict",
        "/v1/recommend",
        "/v1/embeddings",
        "/v1/model",
        "/health",
        "/metrics",
    }
    assert set(described["components"]["schemas"]["About"]["properties"]) == set(about)
    assert "context" in json.dumps(described["paths"]["/v1/predict"]["post"]["requestBody"])


def test_metrics_count_what_was_asked(run):
    with serving(run) as client:
        checkpoint = predict(client, [ROW] * 3)["checkpoint"]
        client.post("/v1/predict", json={})
        assert (client.get("/health/").status_code, client.get("/v1/predict").status_code) == (404, 405)
        found = scrape(client)
    requests = {key[1:]: count for key, count in found.items() if key[0] == "sparseloom_requests_total"}
    assert requests == {("other", "404"): 1, **{("/v1/predict", status): 1 for status in ("200", "422", "405")}}
    assert found["sparseloom_instances_total",] == found["sparseloom_request_seconds_count", "/v1/predict"] == 3
    assert any(key[0] == "sparseloom_model_info" and checkpoint in key for key in found)


def test_mistakes_in_starting(run, tmp_path, monkeypatch):
    monkeypatch.delenv("SPARSELOOM_TOKEN", raising=False)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sparseloom.serving.server._log_to_stderr", lambda: None)

    def refusal(folder, *flags):
        return command("serve", folder, "--listen=127.0.0.1:0", *flags, code=2)

    assert "needs a token" in refusal(tmp_path / "none", "--listen=0.0.0.0:0")
    (tmp_path / "token").write_text("t" * 16)
    exposed = ["--listen=0.0.0.0:0", "--token-file", tmp_path / "token"]  # Without a model, it never listens.
    assert re.search("in the clear.*--tls-cert.*--insecure", refusal(tmp_path / "none", *exposed))
    assert "doesn't exist" in refusal(tmp_path / "none", *exposed, "--insecure")
    assert "doesn't exist" in refusal(tmp_path / "none")
    assert "Leave model= or --model out" in refusal(run, "--model=support.own_models:Regularised")
    assert "go with --shards" in refusal(run, "--shard-tls-name=shards")
    assert "--max-instances" in refusal(run, "--max-instances=0")
    assert "PEM" in refusal(run, "--tls-cert", run / "head.json", "--tls-key", run / "head.json")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Can't listen" in refusal(run, f"--listen=127.0.0.1:{taken.getsockname()[1]}")
    monkeypatch.delitem(sys.modules, "sparseloom.serving.server")
    monkeypatch.delattr("sparseloom.serving.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install 'sparseloom[serve]'" in refusal(run)


def test_each_token_opens_its_own_routes(run):
    tokens = {job: job.ljust(16, "-") for job in ("scoring", "embeddings", "metrics", "wrong")}
    bodies = {"/v1/predict": {"instances": [ROW]}, "/v1/embeddings": {"table": "item", "ids": [1]}}

    def statuses(client, job):
        client.headers["Authorization"] = f"Bearer {tokens[job]}"
        posted = [client.post(path, json=body).status_code for path, body in bodies.items()]
        return [*posted, *(client.get(path).status_code for path in ("/v1/model", "/metrics", "/health"))]

    access = ServerAccess(tokens["scoring"])
    with serving(run, access=access, embeddings_token=tokens["embeddings"], metrics_token=tokens["metrics"]) as client:
        assert statuses(client, "scoring") == [200, 403, 200, 200, 200]
        assert statuses(client, "embeddings") == [403, 200, 403, 403, 200]
        assert statuses(client, "metrics") == [403, 403, 403, 200, 200]
        assert statuses(client, "wrong") == [401, 401, 401, 401, 200]
    with serving(run, access=access) as client:
        assert statuses(client, "scoring") == [200, 403, 200, 200, 200]
        assert "--embeddings-token-file" in client.post("/v1/embeddings").json()["error"]


def test_the_servers_token_is_not_passed_on_to_its_shards(run, shards, monkeypatch):
    monkeypatch.setenv("SPARSELOOM_TOKEN", token := "t" * 16)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("sparseloom.serving.server._log_to_stderr", lambda: None)
    address = shards.thread(access=ServerAccess(token))
    refusal = command("serve", run, "--listen=127.0.0.1:0", "--shards", address, code=2)
    assert "refuses the token. Give its own with --shard-token-file" in refusal


def test_the_command_with_a_token_and_tls(run, tmp_path):
    secret, flags = JobSecret.make(tls=True), []
    for flag, text in {"tls-cert": secret.certificate, "tls-key": secret.key, "token-file": secret.token}.items():
        (tmp_path / flag).write_text(text + "\n")
        flags += [f"--{flag}", tmp_path / flag]
    trust = ssl.create_default_context(cadata=secret.certificate)
    trust.check_hostname = False
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(*COMMAND, "serve", run, "--listen", "127.0.0.1:0", *flags, **pipes) as process:
        first = process.stdout.readline()
        assert first.startswith("listening on 127.0.0.1:")
        with client_of(first.split()[-1], trust) as client:
            assert client.get("/health").json() == {"status": "ok"}
            assert client.head("/health").status_code == 200
            for path in ("/v1/model", "/metrics", "/openapi.json"):
                assert client.get(path).status_code == 401
            client.headers["Authorization"] = f"Bearer {secret.token[:-1]}"
            assert client.post("/v1/predict", json={"instances": [ROW]}).status_code == 401
            client.headers["Authorization"] = f"Bearer {secret.token}"
            checkpoint = predict(client, [ROW])["checkpoint"]
        process.send_signal(signal.SIGTERM)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (143, "")
    assert errors.startswith(f"Serving checkpoint {checkpoint}")
    assert len(errors.splitlines()) == 1
