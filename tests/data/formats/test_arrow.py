"""What is particular to Parquet, Arrow and frames: Spark's types, files that are replaced, and long lists."""

from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import assert_same_bits, train

import sparseloom as sl
from sparseloom.data import dataset, examples, indexing, loader, packing, sampler
from sparseloom.data.cells.ids import to_id
from sparseloom.data.formats import arrow, chunks
from sparseloom.data.source import Source
from sparseloom.inference.model import scorer_of
from sparseloom.training import scoring
from sparseloom.training.step import TrainStep

PAIRS = [[(0, 1.0), (3, 0.5)], [(1, 2.0), (2, -1.0)], [], [], [(2, 4.0)]]
LABELS = [1, 0, 1, 0, 1]


@pytest.fixture(scope="module")
def vectors():
    from pyspark.ml.linalg import Vectors

    return [
        Vectors.sparse(4, {0: 1.0, 3: 0.5}),
        Vectors.dense(0, 2, -1, np.nan),
        None,
        Vectors.sparse(4, {}),
        Vectors.sparse(4, {1: 0.0, 2: 4.0}),
    ]


def as_spark_stores(vectors):
    from pyspark.ml.linalg import VectorUDT
    from pyspark.sql.pandas.types import to_arrow_type

    stored = [None if vector is None else VectorUDT().serialize(vector) for vector in vectors]
    return pa.table({"label": LABELS, "features": pa.array(stored, to_arrow_type(VectorUDT.sqlType()))})


def test_spark_vectors_are_weighted_ids(vectors, tmp_path):
    pairs = pa.array(PAIRS, pa.list_(pa.struct([("id", pa.int64()), ("weight", pa.float32())])))
    expected = train({"label": LABELS, "features": pairs}, epochs=2)
    pq.write_table(as_spark_stores(vectors), tmp_path / "rows.parquet")
    objects = pd.DataFrame({"label": LABELS, "features": pd.Series(vectors, dtype=object)})
    for data in (tmp_path / "rows.parquet", as_spark_stores(vectors), objects):
        assert train(data, epochs=2).fingerprint == expected.fingerprint

    (tmp_path / "rows.svm").write_text("1 0:1 3:0.5\n0 1:2 2:-1\n1\n0\n1 2:4\n")
    assert_same_bits(expected.predict(tmp_path / "rows.parquet"), expected.predict(tmp_path / "rows.svm"))


def test_the_fields_of_a_spark_vector_can_still_be_named(vectors, tmp_path):
    pq.write_table(as_spark_stores(vectors), tmp_path / "rows.parquet")
    source = Source(tmp_path / "rows.parquet")
    assert source.columns == ["label", "features"]
    assert next(source.chunks(["features.size"])).batch[0].to_pylist() == [4, None, None, 4, 4]


def test_a_far_int96_date_is_the_id_of_its_text(tmp_path):
    dates = [datetime(9999, 12, 31, 23, 59, 59), datetime(1, 1, 1), datetime(2026, 1, 1, 10, 0, 0, 250)]
    pq.write_table(pa.table({"until": dates}), tmp_path / "rows.parquet", use_deprecated_int96_timestamps=True)
    stored = next(Source(tmp_path / "rows.parquet").chunks(["until"])).batch[0]
    text = pa.array(["9999-12-31 23:59:59", "0001-01-01 00:00:00", "2026-01-01 10:00:00.00025"])
    assert_same_bits(to_id(stored).ids, to_id(text).ids)


def replace(path, write, in_place=False):
    """Put other rows of the same shape under a file's name."""
    other = path if in_place else path.with_name("other")
    write(pa.table({"label": [1, 0] * 50, "user": range(100, 200)}), other)
    other.rename(path)


ROWS = pa.table({"label": [0, 1] * 50, "user": range(100)})


@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_file_that_is_replaced_after_it_was_opened_is_an_error(write, in_place, tmp_path):
    write(ROWS, tmp_path / "rows")
    source = Source(tmp_path / "rows")
    source.identity()
    replace(tmp_path / "rows", write, in_place)
    with pytest.raises(sl.InputError, match="rows was changed or replaced"):
        next(source.chunks(["user"]))


def test_validation_data_that_is_replaced_during_training_is_an_error(tmp_path, monkeypatch):
    pq.write_table(ROWS, tmp_path / "valid")
    create = TrainStep.__init__

    def replacing(*arguments):
        create(*arguments)
        replace(tmp_path / "valid", pq.write_table)

    monkeypatch.setattr(TrainStep, "__init__", replacing)
    with pytest.raises(sl.InputError, match="valid was changed or replaced"):
        train(ROWS, valid=tmp_path / "valid")


def test_a_worker_gets_the_file_that_another_opened(tmp_path):
    pq.write_table(ROWS, tmp_path / "rows")
    copy = packing.unpack(packing.pack(indexing.index(Source(tmp_path / "rows"), ["user"])))
    assert sum(len(chunk.rows) for chunk in copy.scan(range(100), ["user"])) == 100
    replace(tmp_path / "rows", pq.write_table)
    with pytest.raises(sl.InputError, match="rows was changed or replaced"):
        list(copy.scan(range(100), ["user"]))


def lists(lengths, ids):
    offsets = np.append(0, np.cumsum(lengths))
    return pa.table({"label": np.arange(len(lengths)) % 2, "seen": pa.LargeListArray.from_arrays(offsets, ids)})


@pytest.mark.parametrize(("short_rows", "limit"), [(0, "limit for a list is 1,000,000"), (50, "1,024 a byte")])
def test_a_huge_list_in_a_tiny_file_is_refused_without_being_decoded(short_rows, limit, tmp_path, monkeypatch):
    table = lists([1] * short_rows + [17_000_000], np.zeros(17_000_000 + short_rows, np.int8))
    pq.write_table(table, tmp_path / "rows.parquet")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("decoded"))
    with pytest.raises(sl.InputError, match=f'row group 1: column "seen" .*{limit}'):
        train(tmp_path / "rows.parquet")


@pytest.fixture(scope="module")
def long_lists():
    return lists([100] * 3000, np.random.default_rng(0).integers(500, size=300_000))


@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather, None])
def test_chunks_of_long_lists_have_few_rows(write, long_lists, tmp_path, monkeypatch):
    for module in (chunks, arrow):
        monkeypatch.setattr(module, "CHUNK_BYTES", 100_000)
    if write:
        write(long_lists, tmp_path / "rows")
    batches = list(Source(tmp_path / "rows" if write else long_lists).readers[0].batches(["label", "seen"]))
    assert max(batch.nbytes for batch in batches) < 120_000
    assert pa.Table.from_batches(batches) == long_lists


def test_a_window_counts_ids_and_the_model_is_the_same_in_any_format(long_lists, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "window_rows", lambda columns: 30_000)
    monkeypatch.setattr(sampler, "WINDOW_IDS", 30_000)
    loaded, load = [], loader.SampledLoader._buffered
    monkeypatch.setattr(
        loader.SampledLoader, "_buffered", lambda self, rows: loaded.append(len(rows)) or load(self, rows)
    )
    pq.write_table(long_lists, tmp_path / "rows.parquet")
    options = {"epochs": 1, "batch_size": 100, "model": "lr"}
    assert train(tmp_path / "rows.parquet", **options).fingerprint == train(long_lists, **options).fingerprint
    assert max(loaded) == 300


def test_batches_to_score_count_ids_however_the_rows_arrive(long_lists, monkeypatch):
    model = train(long_lists, max_steps=3, slice_size=64, model="lr")
    expected = model.predict(long_lists)
    monkeypatch.setattr(scoring, "rebatch", partial(examples.rebatch, most_ids=15_000))
    assert_same_bits(model.predict(long_lists), expected)
    [encoded] = loader.encode_all(Source(long_lists), scorer_of(model).schema)
    for size in (7, 150, 3000):
        batches = examples.rebatch(encoded.split(size), 2048, 64, most_ids=15_000)
        assert list(map(len, batches)) == [192] * 10 + [128] + [192] * 4 + [184]


def test_short_lists_leave_the_window_as_it_is():
    assert sampler.window_rows_with_lists(sampler.window_rows(20), 10**9, 20, 30.5) == sampler.window_rows(20)
    assert sampler.window_rows_with_lists(sampler.window_rows(3), 500_000, 3, 52) == sampler.window_rows(3)
    assert sampler.window_rows_with_lists(sampler.window_rows(1000), 10**9, 1000, 1100) == sampler.window_rows(1000)
    assert sampler.window_rows_with_lists(sampler.window_rows(1), 120_000, 1, 1000) == 16_777


def test_first_rows_that_do_not_fit_in_memory_are_read_back(long_lists, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(dataset, "_MOST_HEAD_BYTES", 500_000)
    head = dataset.IndexedDataset.head(Source(long_lists), ["label", "seen"], 2500)
    assert (
        pa.Table.from_batches(chunk.batch for chunk in head.scan(range(len(head)), ["label", "seen"]))
        == long_lists[:2500]
    )


@pytest.mark.parametrize("stored_as", [pd.Series, pd.arrays.IntervalArray, partial(pd.Series, dtype=object)])
def test_intervals_in_a_frame_are_the_ids_of_their_text_in_a_csv(stored_as, tmp_path):
    ages = pd.cut([20, 40, np.nan, 70, 45], [0, 30, 50, 99])
    frame = pd.DataFrame({"label": LABELS, "age": stored_as(ages)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert train(frame).fingerprint == train(tmp_path / "a.csv").fingerprint
