"""Default settings on public data, with the test files unseen until the score."""

import json

import pandas as pd
import pytest
from support import assert_same_bits, command, train

from sparseloom.data.formats import criteo


@pytest.mark.parametrize("model", ["lr", "fm", "wide-deep", "deepfm", "dcnv2", "dlrm"])
def test_criteo(model, real_data):
    scores = train(real_data / "criteo/train.tsv", model=model).evaluate(real_data / "criteo/test.tsv")
    assert scores["examples"] == 4536
    assert scores["auc"] >= 0.745


def test_din_on_amazon_beauty(real_data, tmp_path):
    folder = real_data / "amazon-beauty"
    command("train", folder / "train.parquet", "--model", "din", "--sequence", "history:item", "--out", tmp_path)
    assert json.loads(command("eval", tmp_path, folder / "test.parquet", "--json"))["auc"] >= 0.74


def test_movielens(real_data, tmp_path):
    data = real_data / "movielens/ratings-train.csv"
    command("train", data, "--label", "rating", "--ignore", "timestamp", "--model", "fm", "--out", tmp_path)
    scores = json.loads(command("eval", tmp_path, real_data / "movielens/ratings-test.csv", "--json"))
    assert scores["examples"] == 20167
    assert scores["rmse"] <= 0.865


def test_criteo_raw_as_csv_and_as_parquet_on_any_threads(real_data, tmp_path):
    raw, unlabelled = real_data / "criteo/train.tsv", real_data / "criteo/unlabelled.tsv"
    names, types = ["label", *criteo.COUNTS, *criteo.TOKENS], dict.fromkeys(criteo.TOKENS, str)
    frame = pd.read_csv(raw, sep="\t", names=names, dtype=types)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=5000)
    forms = {1: raw, 2: tmp_path / "a.csv", 3: tmp_path / "a.parquet"}
    first, *others = (train(data, model="deepfm", epochs=1, batch_size=2300, threads=n) for n, data in forms.items())
    assert len(first.predict(unlabelled)) == len(unlabelled.read_text().splitlines())
    for other in others:
        assert other.fingerprint == first.fingerprint
        assert_same_bits(other.predict(unlabelled), first.predict(unlabelled))
