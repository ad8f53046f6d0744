"""With --on-bad-rows skip, a file gives the model of one that never had its bad rows."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SLICED, assert_same_bits, train, write_csv, writers

import sparseloom as sl
from sparseloom.inference.model import scorer_of
from sparseloom.training.callbacks import Callbacks
from sparseloom.training.inputs import rereading

BAD = ["1,2", "maybe,1,a,2,1.5", "7,1,a,2,1.5", "1,1.23E+18,a,2,1.5", "1,1,a,2,cheap", '0,1,"a,2,1.5', ",1,a,0.5,1.5"]


@pytest.fixture(scope="module")
def dirty(clicks_csv, tmp_path_factory):
    lines, path = clicks_csv.read_text().splitlines(), tmp_path_factory.mktemp("dirty") / "dirty.csv"
    for number, line in enumerate(BAD * 3):
        lines.insert(1 + 287 * number, line)
    path.write_text("\n".join([*lines, BAD[1]]))
    return path


@pytest.mark.parametrize(
    "options",
    [{}, {"no_shuffle": True, "epochs": 1}, {"no_shuffle": True, "epochs": 2}],
    ids=["shuffled", "streamed", "in order"],
)
def test_skipping_gives_the_clean_file_s_model_and_says_so(options, clicks, dirty, caplog, monkeypatch):
    monkeypatch.setattr("sparseloom.config.defaults.HEAD_ROWS", 2000)
    model, clean = (train(data, on_bad_rows="skip", max_steps=30, **SLICED, **options) for data in (dirty, clicks))
    assert model.fingerprint == clean.fingerprint
    [message] = caplog.messages
    assert f"Skipped 22 bad row(s) of {dirty}, such as {dirty} line 2 has 2 cells" in message


def test_evaluation_skips_as_training_did_but_prediction_only_when_asked(clicks, dirty, caplog):
    model = train(clicks, valid=dirty, on_bad_rows="skip", epochs=1)
    assert model.evaluate(dirty) == model.evaluate(clicks)
    assert caplog.text.count("Skipped 22") == 2
    for refusing in (lambda: model.predict(dirty), lambda: model.evaluate(dirty, on_bad_rows="error")):
        with pytest.raises(sl.InputError, match=r"line 2 .*--on-bad-rows skip"):
            refusing()
    assert len(model.predict(dirty, on_bad_rows="skip")) == len(clicks) + 10  # A bad label is no matter here.


def test_a_damaged_tfrecord_may_be_skipped(clicks, tmp_path, caplog):
    records = [writers.tfrecord([row]) for row in clicks[:300].to_pylist()]
    (tmp_path / "a").write_bytes(b"".join([*records[:7], records[7][:-1] + b"?", *records[7:]]))
    assert train(tmp_path / "a", on_bad_rows="skip").fingerprint == train(clicks[:300]).fingerprint
    assert "Skipped 1 bad row(s)" in caplog.text


def test_a_file_of_bad_rows_alone_is_an_error():
    with pytest.raises(sl.InputError, match=r"no rows.*Skipped 2 bad row.*not a number"):
        train({"label": ["a", "b"], "user": [1, 2]}, on_bad_rows="skip")


def test_workers_skip_and_join_as_one_process_does(clicks, dirty, tmp_path):
    labels = pa.array(clicks["click"].to_numpy(), mask=np.arange(len(clicks)) % 97 == 0)
    (tmp_path / "day=2").mkdir()
    pq.write_table(clicks.set_column(0, "CLICK", labels), tmp_path / "day=2" / "a.parquet", row_group_size=1000)
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1" / "a.csv").write_bytes(dirty.read_bytes())
    side = write_csv(pa.table({"site": range(-3, 3), "kind": list("aabbcc")}), tmp_path / "_sites.csv")
    options = {"on_bad_rows": "skip", "join": f"{side}:site", "categorical": "day", "epochs": 1, **SLICED}
    alone = train(tmp_path, **options)
    assert {"day", "kind"} < set(alone.store)
    assert train(tmp_path, workers=2, **options).fingerprint == alone.fingerprint


def test_more_data_is_read_by_the_stored_schema(clicks, dirty, tmp_path):
    model = train(clicks[:2000], epochs=1)
    schema, job, rows = (
        scorer_of(model).schema,
        scorer_of(model).job.model_copy(update={"on_bad_rows": "skip"}),
        np.arange(6000),
    )
    source = rereading.open_data(job, schema, dirty)
    with rereading.indexed(job, schema, source, tmp_path, Callbacks()) as everything:
        dataset = rereading.valid_rows(job, schema, everything)
        labels = [schema.encode(chunk, source.locate).labels for chunk in dataset.take(rows, schema.columns)]
        assert len(dataset) == len(rows)
        assert_same_bits(np.concatenate(labels)[:, 0], np.float32(clicks["click"]))
    assert not list(tmp_path.iterdir())
