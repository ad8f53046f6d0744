"""Both ways of reading a request follow a model's rules for cells, and prefer a value that is sent to a joined one."""

import json
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from support import assert_same_bits, train, write_csv

import sparseloom as sl
from sparseloom.checkpoint.directory import CheckpointDirectory
from sparseloom.serving.limits import BadRequest, Limits
from sparseloom.serving.reloader import ModelReloader
from sparseloom.serving.request_scanner import MIN_SCANNED_BYTES, ScannedInstances
from sparseloom.serving.requests import ParsedInstances

CLEAN = {"user": 3, "city": "paris", "shop": "Café", "mass": "2.5 kg", "history": "4|8", "movie": 1}
MOVIES = pa.table(
    {
        "movie": [1, 2, 3, 4],
        "genres": ["comedy|drama", "drama", "horror|war", "war"],
        "studio": [10, 20, 30, 30],
        "budget": [0.5, 1.5, 2.5, 3.5],
    }
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng, rows = tmp_path_factory.mktemp("rules"), np.random.default_rng(0), 600
    users = rng.integers(8, size=rows)
    table = pa.table(
        {
            "click": (rng.random(rows) < users / 8).astype(int),
            "user": [str(user) if user else "NULL" for user in users],
            "city": rng.choice(["Paris", "paris", "Rome"], rows),
            "shop": rng.choice(["Café", "Bar", "unknown"], rows),
            "mass": [f"{mass:.1f} kg" for mass in rng.uniform(1, 9, rows)],
            "history": rng.choice(["4|8|0|0", "8|2|4|0", "2|0|0|0"], rows),
            "movie": rng.integers(1, 5, rows),
        }
    )
    roles = {"sequence": "history", "multi": "genres", "numeric": "mass,budget", "ignore": "movie"}
    rules = {"fold": "city", "missing": "unknown", "pad": "0"}
    join = f"{write_csv(MOVIES, folder / 'movies.csv')}:movie"
    train(write_csv(table, folder / "rows.csv"), join=join, epochs=2, out=folder / "run", **roles, **rules)
    return folder / "run"


@pytest.fixture(scope="module")
def served(run):
    return ModelReloader(CheckpointDirectory(run)).current


@pytest.fixture(params=[ParsedInstances, ScannedInstances])
def ask(request, served):
    """Sends instances by one of the two ways, as far as that way takes them, and returns the predictions."""

    def predictions(instances, context=None):
        body = json.dumps({"instances": instances, "context": context or {}}, ensure_ascii=False).encode()
        if request.param is ScannedInstances:
            body = body.ljust(MIN_SCANNED_BYTES)
        if not context and not any(isinstance(value, list) for row in instances for value in row.values()):
            assert type(served._route._reader.read(body, Limits())) is request.param
        return np.float32(served.begin_predict(body, Limits())()["predictions"])

    return predictions


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"user": "NULL"}, {"user": None}),
        ({"shop": "unknown"}, {"shop": None}),
        ({"shop": unicodedata.normalize("NFD", "Café")}, {}),
        ({"city": "PARIS."}, {}),
        ({"mass": 2.5}, {}),
        ({"mass": "\N{EM DASH}"}, {"mass": None}),
        ({"history": "4|8|0|0"}, {}),
        ({"history": [4, 8, 0]}, {}),
        ({"history": "[4, 8]"}, {}),
        ({"history": "['4' '8' '0']"}, {}),
        ({"genres": "horror|war", "studio": 30, "budget": 2.5}, {"movie": 3}),
        ({"genres": ["drama"], "studio": "20", "budget": "1.5", "movie": "new"}, {"movie": 2}),
        ({"genres": "", "studio": None, "budget": ""}, {}),
        ({"genres": []}, {}),
    ],
    ids=repr,
)
def test_a_cell_means_what_it_does_in_a_file(run, ask, written, meant):
    other = CLEAN | {"history": "2", "movie": 4}
    expected = sl.load(run).predict(pa.Table.from_pylist([CLEAN | meant, other]))
    assert_same_bits(ask([CLEAN | written, other]), expected)
    assert_same_bits(ask([{}, other | dict.fromkeys(written.keys() - other)], CLEAN | written), expected)


def test_one_sent_column_wins_and_the_rest_are_joined_as_in_predict(run, ask):
    rows = [CLEAN | {"genres": genres, "budget": budget} for genres, budget in [("war", None), (None, 3.5), ("", None)]]
    found = ask(rows)
    assert_same_bits(found, sl.load(run).predict(pa.Table.from_pylist(rows)))
    assert len(set(found)) == 3


def test_a_request_with_all_of_a_files_columns_needs_no_key(served):
    row = {name: value for name, value in CLEAN.items() if name != "movie"} | {"genres": "war", "studio": 30}

    def answer(instance):
        return served.begin_predict(json.dumps({"instances": [instance]}).encode(), Limits())()

    assert answer(row | {"budget": 3.5}) == answer(CLEAN | {"movie": 4})
    with pytest.raises(BadRequest, match=r"instances\[0\]\.movie is missing"):
        answer(row)


def test_a_bad_value_for_a_joined_column_is_refused_by_its_own_name(ask):
    with pytest.raises(BadRequest, match=r'instances\[1\]\.budget is "vast"'):
        ask([CLEAN, CLEAN | {"budget": "vast"}])


def test_a_joined_list_counts_towards_the_limit_on_ids(served):
    def answer(movie):
        body = json.dumps({"context": CLEAN | {"history": None, "movie": movie}, "instances": [{}] * 100})
        return served.begin_predict(body.encode(), Limits(ids=950))()

    assert len(answer(2)["predictions"]) == 100
    with pytest.raises(BadRequest, match="limit of 950 ids"):
        answer(1)
