"""POST /v1/recommend on a real server, against the lists that Python gives."""

import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.event_logs import events, walks
from support.served import NEVER, scrape, serving

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.remote.auth import ServerAccess
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.serving import recommending
from sparseloom.serving.limits import Limits
from sparseloom.store.share import Share


@pytest.fixture(scope="module")
def client(shop):
    with serving(shop.run, limits=Limits(instances=100, ids=1000), poll_secs=NEVER, threads=1) as client:
        yield client


def recommend(client, context, **more):
    response = client.post("/v1/recommend", json={"context": context, **more})
    assert response.status_code == 200, response.text
    return response.json()


def test_an_answer_has_the_bits_of_recommend(shop, client):
    history = {"item:history": shop.seen[2][:3]}
    contexts = [{"user": "u1"}, {"user": "u1", "country": "jp"}, history, history | {"user": "u1"}, {"user": None}]
    for context in contexts:
        for options in (
            {},
            {"top": 3, "include_seen": True},
            {"top": 10**6, "allowed": [*shop.seen[1], *shop.new_items]},
        ):
            answer = recommend(client, context, **options)
            table = shop.model.recommend({name: [value] for name, value in context.items()}, **options)

            assert answer.keys() == {"items", "scores", "popular", "checkpoint"}
            assert (answer["items"], answer["scores"]) == (table["item"].to_pylist(), table["score"].to_pylist())
            assert answer["popular"] == (context == {"user": None})

    assert recommend(client, {"Item:History": "|".join(shop.seen[2][:3])}) == recommend(client, history)
    assert recommend(client, {"user": "new", "item": shop.seen[2][:3]}) == recommend(client, history)
    assert recommend(client, {"user": "u1", "item": shop.seen[2][0]}) == recommend(client, {"user": "u1"})
    assert recommend(client, {"user": "u1"}, allowed=["no such item"])["items"] == []
    vector = recommend(client, {"user": "u1"}, include_vector=True)["vector"]
    assert vector == shop.model.user_vectors(["u1"])[0].tolist()
    assert scrape(client)["sparseloom_recommendations_total", "true"] == 3


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({}, 422, "context"),
        ({"context": {"usr": "u1"}}, 422, "context.user"),
        ({"context": {"user": ["u1", "u2"]}}, 422, "context.user"),
        ({"context": {"user": "1.23457E+11"}}, 422, "context.user"),
        ({"context": {"user": "u1", "country": "1.23457E+11"}}, 422, "context.country"),
        ({"context": {"item:history": {"a": 1}}}, 422, "context.item:history"),
        ({"context": {"item:history": "a|" * 2000}}, 413, "context"),
        ({"context": {"user": 1}, "k": 3}, 422, "k"),
        *(({"context": {"user": 1}, "top": top}, 422, "top") for top in (0, -1, 2.5, True, "many", [1])),
        ({"context": {"user": 1}, "top": 101}, 413, "top"),
        ({"context": {"user": 1}, "allowed": "a"}, 422, "allowed"),
        ({"context": {"user": 1}, "allowed": ["a", {}]}, 422, "allowed[1]"),
        ({"context": {"user": 1}, "allowed": list(range(2000))}, 413, "body"),
        ({"context": {"user": 1}, "include_seen": "yes"}, 422, "include_seen"),
    ],
)
def test_a_refusal_names_the_field(client, body, status, field):
    response = client.post("/v1/recommend", json=body)
    assert (response.status_code, response.json()["field"]) == (status, field), response.text


def test_the_model_is_described_and_has_no_predictions(shop, client):
    about = client.get("/v1/model").json()
    refusal = client.post("/v1/predict", json={"instances": [{"user": "u1"}]})

    assert (about["items"], about["search"]) == (len(shop.genre_of), "exact")
    assert list(about["columns"]) == ["user", "item:history", "country"]
    assert (refusal.status_code, "/v1/recommend" in refusal.json()["error"]) == (404, True)


def test_read_only_shards_give_the_same_answer(shop, client, shards):
    held = [ReadOnlyShard(CheckpointDirectory(shop.run), Share(number, 2)) for number in range(2)]
    with serving(shop.run, shards=",".join(shards.thread(each.answer) for each in held), poll_secs=NEVER) as sharded:
        assert recommend(sharded, {"user": "u1"}) == recommend(client, {"user": "u1"})


def test_it_takes_up_each_day_and_its_new_items(tmp_path):
    items = walks(100, 60, 5)
    days = [events(items[:, :4], int, int), events(items[:, 4:] + 1000, int, int, first_time=24)]
    options = {"user": "user", "item": "item", "time": "time", "dim": 16, "threads": 1, "quiet": True}

    def train_on(day):
        pq.write_table(days[day - 1], tmp_path / f"2026-01-0{day}.parquet")
        data = str(tmp_path / "{day}.parquet")
        sl.train(data, days=f"2026-01-01..2026-01-0{day}", out=tmp_path / "run", **options)

    train_on(1)
    with serving(tmp_path / "run", poll_secs=NEVER, access=ServerAccess(token="t" * 32)) as client:
        assert client.post("/v1/recommend", json={"context": {"user": 0}}).status_code == 401
        client.headers["Authorization"] = f"Bearer {'t' * 32}"
        before = recommend(client, {"user": 0}, top=1000)
        train_on(2)
        client.reloader.refresh()
        after = recommend(client, {"user": 0}, top=1000)

    assert "Each day&#39;s recall@10" in (tmp_path / "run/report.html").read_text()
    assert after["checkpoint"] != before["checkpoint"]
    assert set(before["items"]) == {*items[:, :4].flat} - {*items[0, :4]}
    assert set(after["items"]) == set(before["items"]) | {*items[:, 4] + 1000} - {items[0, 4] + 1000}


def test_a_large_catalogue_is_indexed_if_faiss_is_there(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recommending, "MOST_ITEMS_SEARCHED_EXACTLY", 1000)
    log = events(np.random.default_rng(0).integers(8000, size=(2000, 10)), int, int)
    options = {"user": "user", "item": "item", "time": "time", "dim": 16, "epochs": 1, "publish_anyway": True}
    model = sl.train(log, out=tmp_path, threads=1, quiet=True, no_report=True, **options)
    exact = model.recommend(range(30))["item"].to_numpy().reshape(30, 10)

    def served(**settings):
        with serving(tmp_path, poll_secs=NEVER, **settings) as client:
            lists = [recommend(client, {"user": user})["items"] for user in range(30)]
            return client.get("/v1/model").json()["search"], np.mean(list(map(np.isin, exact, lists)))

    assert served() == ("approximate", pytest.approx(1, abs=0.05))
    assert served(exact=True) == ("exact", 1)
    monkeypatch.delitem(sys.modules, "sparseloom.retrieval.approximate")
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert served() == ("exact", 1)
    assert "sparseloom[ann]" in caplog.text
