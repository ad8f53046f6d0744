"""A context that is computed once, the unknown ids and the metrics of what is answered, each held to plain rows."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, command, train, write_csv
from support.served import NEVER, predict, scrape, serving

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.remote.read_only import ReadOnlyShard
from sparseloom.serving import predicting
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.reloader import ModelReloader
from sparseloom.store.share import Share

FEATURES = {
    "categorical": "user,item,maker",
    "multi": "tags,genres",
    "numeric": "price",
    "text": "query",
    "vector": "image",
    "position": "rank",
    "time": "time",
    "cross": ["user,tags", "user,item"],
    "counts": "item",
    "holdout": 0,
}


def log_of(count, seed, new=0):
    """With blanks in every column, and with `new` ids of each kind beyond those of `new=0`."""
    rng = np.random.default_rng(seed)

    def column(values):
        return [None if rng.random() < 0.15 else value for value in values]

    def lists(most):
        return [rng.integers(1, most + new, rng.integers(1, 5)).tolist() for _ in range(count)]

    return pa.table(
        {
            "click": rng.integers(2, size=count),
            "user": column(rng.integers(1, 9 + new, count).tolist()),
            "item": column(rng.integers(1, 9 + new, count).tolist()),
            "tags": column(lists(7)),
            "price": column(rng.uniform(1, 9, count).round(2).tolist()),
            "query": column([" ".join(f"w{word}" for word in words) for words in lists(4)]),
            "image": column(rng.normal(size=(count, 2)).round(2).tolist()),
            "rank": rng.integers(1, 4, count),
            "time": [f"2026-01-0{5 + row * 2 // count} {rng.integers(24):02}:00:00" for row in range(count)],
        }
    ).sort_by("time")


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    table = pa.table({"item": range(1, 12), "maker": [n % 3 + 1 for n in range(11)], "genres": ["a|b", *"abc" * 3, ""]})
    return f"{write_csv(table, tmp_path_factory.mktemp('makers') / 'makers.csv')}:item"


def requests_with_contexts(log):
    """The first has every column in its context, and the others some."""
    rng = np.random.default_rng(0)
    for trial in range(10):
        context = {name: log[name][trial].as_py() for name in log.column_names if trial == 0 or rng.random() < 0.6}
        instances = [{name: row[name] for name in row if name not in context} for row in log.to_pylist()]
        if trial % 4 == 3:  # One instance's own value makes a column of the context differ.
            instances[-1]["user"] = 2
        yield {"context": context, "instances": instances, "include_unknown": True}


def answer_of(served, request):
    return served.begin_predict(json.dumps(request).encode(), Limits())()


PROBE = log_of(40, 1, new=3).drop_columns(["click", "rank"])
SMALL = {"dim": 5, "slice_size": 16, "epochs": 1}


@pytest.mark.parametrize("model", ["deepfm", "wide-deep", "dcnv2", "dlrm", "fm"])
def test_whichever_columns_are_in_the_context_the_answer_is_that_of_predict(model, makers, tmp_path, monkeypatch):
    hidden = {} if model == "fm" else {"hidden": 8}
    train(log_of(400, 0), join=makers, model=model, out=tmp_path, **hidden, **SMALL, **FEATURES)
    trained = sl.load(tmp_path)
    served = ModelReloader(CheckpointDirectory(tmp_path)).current
    for trial, request in enumerate(requests_with_contexts(PROBE)):
        monkeypatch.setattr(predicting, "_IDS_AT_ONCE", 300 if trial % 3 == 2 else 1 << 18)
        answer = answer_of(served, request)
        rows = pa.Table.from_pylist([request["context"] | each for each in request["instances"]], PROBE.schema)
        expected = trained.predict(rows, unknown=True)
        assert_same_bits(np.float32(answer["predictions"]), expected["prediction"].to_numpy())
        assert ["|".join(names) for names in answer["unknown"]] == expected["unknown"].to_pylist()


def test_a_stored_history_is_shared_only_if_its_user_and_its_time_are(makers, tmp_path):
    """`predict` would take the rows for a log, whose later ones see the earlier, so each is asked for alone."""
    train(log_of(400, 0), join=makers, history="item:user", model="deepfm", hidden=8, out=tmp_path, **SMALL, **FEATURES)
    served = ModelReloader(CheckpointDirectory(tmp_path)).current
    for request in requests_with_contexts(PROBE):
        alone = [answer_of(served, request | {"instances": [each]}) for each in request["instances"]]
        answer = answer_of(served, request)
        assert answer["predictions"] == [each["predictions"][0] for each in alone]
        assert answer["unknown"] == [each["unknown"][0] for each in alone]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """FTRL's L1 leaves the rows of known ids at zero, which doesn't make them unknown."""
    out = tmp_path_factory.mktemp("plain")
    roles = {"categorical": "user,item", "multi": "tags", "numeric": "price", "vector": "image", "holdout": 0}
    sparse = {"user": {"optimizer": {"name": "ftrl", "l1": 4.0}}}
    train(log_of(400, 0), model="lr", ignore="query,rank,time", columns=sparse, epochs=1, out=out, **roles)
    assert not sl.load(out).store["user"].pull(range(1, 9), train=False).any()
    return out


def unknown_in(rows):
    """Training had the users and the items up to 8, and the tags up to 6."""
    return [
        {
            "user": [user for user in [row["user"]] if user and user > 8],
            "item": [item for item in [row["item"]] if item and item > 8],
            "tags": [tag for tag in row["tags"] or [] if tag > 6],
        }
        for row in rows
    ]


def test_predict_names_the_columns_with_unknown_ids(run, tmp_path):
    log = log_of(60, 1, new=3)
    expected = ["|".join(name for name, ids in row.items() if ids) for row in unknown_in(log.to_pylist())]
    assert {"", "user", "item|tags"} <= set(expected)
    found = sl.load(run).predict(log, unknown=True)
    assert found["unknown"].to_pylist() == expected
    assert_same_bits(found["prediction"].to_numpy(), sl.load(run).predict(log))

    pq.write_table(log, tmp_path / "rows.parquet")
    command("predict", run, tmp_path / "rows.parquet", "--unknown", "--keep", "rank", "--out", tmp_path / "out.csv")
    written = pa.csv.read_csv(tmp_path / "out.csv")
    assert (written.column_names, written["unknown"].to_pylist()) == (["rank", "prediction", "unknown"], expected)


def test_workers_and_shards_name_the_same_unknown_ids(run):
    log = log_of(60, 1, new=3)
    assert sl.load(run).predict(log, unknown=True, workers=1, shards=2) == sl.load(run).predict(log, unknown=True)


@pytest.mark.parametrize("num_shards", [0, 2])
def test_metrics_count_what_was_asked_and_answered(run, shards, num_shards):
    held = [ReadOnlyShard(CheckpointDirectory(run), Share(number, num_shards)) for number in range(num_shards)]
    addresses = ",".join(shards.thread(each.answer) for each in held) or None
    instances = log_of(50, 1, new=3).to_pylist()
    context = {"user": 99, "tags": [1, 50, 50], "price": None}
    candidates = [{"item": row["item"], "image": row["image"]} for row in instances]
    with serving(run, shards=addresses, poll_secs=NEVER) as client:
        answers = [predict(client, instances, include_unknown=True), predict(client, candidates, context=context)]
        assert client.post("/v1/predict", json={"instances": [instances[0] | {"price": "x"}]}).status_code == 422
        found = scrape(client)
    assert answers[0]["unknown"] == [[name for name, ids in row.items() if ids] for row in unknown_in(instances)]
    assert "unknown" not in answers[1]

    rows = instances + [context | candidate for candidate in candidates]
    for name in ("user", "item", "tags", "price", "image"):
        blanks = sum(row[name] is None for row in rows)
        assert found["sparseloom_column_cells_total", name] == 100
        assert found["sparseloom_column_blanks_total", name] == blanks
        assert found["sparseloom_column_blank_share", name] == blanks / 100
    for name in ("user", "item", "tags"):
        num_ids = sum(np.size(row[name]) for row in rows if row[name] is not None)
        num_unknown = sum(len(row[name]) for row in unknown_in(rows))
        assert found["sparseloom_column_ids_total", name] == num_ids
        assert found["sparseloom_column_unknown_ids_total", name] == num_unknown
        assert found["sparseloom_column_unknown_share", name] == num_unknown / num_ids

    values = np.concatenate([answer["predictions"] for answer in answers])
    buckets = {float(key[2]): count for key, count in found.items() if key[0] == "sparseloom_predictions_bucket"}
    assert buckets == {edge: np.count_nonzero(values <= edge) for edge in buckets}
    assert {0, 100} <= set(buckets.values())
    assert found["sparseloom_predictions_sum", "click"] == pytest.approx(values.sum())


def test_counters_go_on_under_a_new_checkpoint_and_shares_start_again(tmp_path):
    log = pa.table({"user": [1, 2, 3, 4] * 50, "minutes": [1000.0, 2000.0, 3000.0, 4000.0] * 50})
    job = {"label": "minutes", "categorical": "user", "model": "lr", "holdout": 0, "out": tmp_path}
    train(log, epochs=1, **job)
    with serving(tmp_path, poll_secs=NEVER) as client:
        first = predict(client, [{"user": 9}, {"user": None}])
        train(log, epochs=2, **job)
        client.reloader.refresh()
        assert predict(client, [{"user": 1}] * 3 + [{"user": 9}])["checkpoint"] != first["checkpoint"]
        found = scrape(client)
    assert (found["sparseloom_column_unknown_ids_total", "user"], found["sparseloom_column_ids_total", "user"]) == (
        2,
        5,
    )
    assert (found["sparseloom_column_unknown_share", "user"], found["sparseloom_column_blank_share", "user"]) == (
        0.25,
        0,
    )
    edges = [float(key[2]) for key in found if key[0] == "sparseloom_predictions_bucket"]
    assert edges == sorted(set(edges))
    assert edges[0] < 1000 < 4000 < edges[-2]


def test_a_context_that_is_read_once_is_refused_as_ever(run):
    served = ModelReloader(CheckpointDirectory(run)).current
    context = {"user": 1, "tags": [1, 2, 3], "price": 2, "image": None}
    for change, limits, message in [
        ({"context": context | {"price": "cheap"}}, Limits(), 'context.price is "cheap"'),
        ({"context": context | {"user": [1, 2]}}, Limits(), "context.user is a list"),
        ({"context": context | {"tags": list(range(100))}}, Limits(ids=20_000), "with the context counted for each"),
        ({"include_unknown": "yes"}, Limits(), "include_unknown must be true or false"),
    ]:
        request = {"context": context, "instances": [{"item": 1}] * 300} | change
        with pytest.raises(BadRequest, match=message):
            served.begin_predict(json.dumps(request).encode(), limits)()
